//! What the judge excuses, and what it does not.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::{site, verdict};
use crate::checks::Fate;
use crate::hunt::judge::Judgement;
use crate::hunt::schedule_in_words;
use crate::hunt::trial::{Company, Lab, Trial};
use crate::report::Reason;
use crate::scenario::{Actor, Crowd, Hold, Schedule, Turns};
use crate::supervise::{Catch, Forcing, HoldEnding, HoldOutcome, Manner, Outcome, Trace};

/// A subject whose held threads stall for this long, and that fails in the trials which `fails` picks.
struct Scripted {
    stall: Duration,
    fails: fn(&Trial) -> bool,
    /// It takes a file or an address, which is when a copy of it is run.
    makes_claims: bool,
    /// Its holds time out beside threads that are at work, and not beside idle ones.
    is_busy: bool,
}

impl Scripted {
    fn outcome(&self, trial: &Trial, has_failed: bool) -> Outcome {
        let (ending, longest_idling) = match self.is_busy {
            true => (HoldEnding::TimedOut, Duration::ZERO),
            false => (HoldEnding::AllBlocked, self.stall),
        };
        let catch = HoldOutcome::Caught(Catch {
            thread: Actor::TestThread(0),
            at: 0,
            release: Some((self.stall.as_nanos() as u64, ending)),
            partner: None,
            was_first: false,
        });
        let forcing = Forcing {
            holds: vec![catch; trial.schedule.holds().len()],
            longest_idling,
            ..Forcing::default()
        };
        let mut outcome =
            Outcome::imagined(Fate::Exited(has_failed.into()), forcing, Trace::default());
        outcome.was_beside_copy = self.makes_claims && trial.company == Company::Copy;
        outcome.lasting(self.stall)
    }

    /// Why a trial with one hold that has failed is excused, if it is.
    fn excuse(&self, is_strict: bool) -> Option<Reason> {
        let mut turns = Turns::new(0, Duration::from_secs(5));
        turns.holds.push(Hold {
            until: vec![site(1).place()],
            ..site(0).place().hold(Actor::AnyOf(Crowd::Mains), 1)
        });
        let trial = Trial::new(Schedule::default().with_turns(turns));
        let outcome = Arc::new(self.outcome(&trial, true));
        match verdict(self, trial, outcome, is_strict) {
            Judgement::Excused(excused) => Some(excused.reason),
            Judgement::Fault(_) => None,
            Judgement::OutOfTime(_) => {
                unreachable!("it has an hour, and forks nothing")
            }
        }
    }
}

impl Lab for Scripted {
    fn width(&self) -> usize {
        1
    }

    fn run(&self, trials: Vec<Trial>) -> Result<Vec<Outcome>> {
        let run = |trial: &Trial| self.outcome(trial, (self.fails)(trial));
        Ok(trials.iter().map(run).collect())
    }
}

fn scripted(stall_ms: u64, fails: fn(&Trial) -> bool) -> Scripted {
    Scripted {
        stall: Duration::from_millis(stall_ms),
        fails,
        makes_claims: true,
        is_busy: false,
    }
}

fn is_overtaken(trial: &Trial) -> bool {
    !trial.schedule.holds().is_empty() && trial.manner == Manner::AsScheduled
}

#[test]
fn a_failure_that_never_comes_back_is_a_fault() {
    assert_eq!(scripted(100, |_| false).excuse(false), None);
}

#[test]
fn one_that_comes_only_beside_other_trials_is_a_fault_until_a_copy_shows_why() {
    assert_eq!(
        scripted(0, |trial| trial.company == Company::Any).excuse(false),
        None
    );
    let colliding = scripted(0, |trial| trial.company != Company::Nothing);
    assert_eq!(colliding.excuse(false), Some(Reason::Collision));
    let unlucky = Scripted {
        makes_claims: false,
        ..colliding
    };
    assert_eq!(unlucky.excuse(false), None);
}

#[test]
fn a_stall_is_a_watchdogs_only_from_a_second_on() {
    assert_eq!(scripted(400, is_overtaken).excuse(false), None);
    assert_eq!(
        scripted(1500, is_overtaken).excuse(false),
        Some(Reason::Watchdog)
    );
    assert_eq!(scripted(1500, is_overtaken).excuse(true), None);
}

#[test]
fn a_hold_that_lasted_only_because_it_missed_its_other_side_is_made_to_last_again() {
    let fails = |trial: &Trial| is_overtaken(trial) && trial.schedule.holds()[0].until.is_empty();
    assert_eq!(scripted(1500, fails).excuse(false), Some(Reason::Watchdog));
}

#[test]
fn a_hold_that_timed_out_beside_busy_threads_is_made_to_last_again() {
    let is_timed = |trial: &Trial| match trial.manner {
        Manner::PausedInLoop { pause, .. } => pause > Duration::from_millis(50),
        _ => is_overtaken(trial) && trial.schedule.holds()[0].until.is_empty(),
    };
    let busy = Scripted {
        is_busy: true,
        ..scripted(100, is_timed)
    };
    assert_eq!(busy.excuse(false), Some(Reason::TimeLimit));
}

#[test]
fn a_long_stall_that_the_failure_does_not_need_excuses_nothing() {
    let fails = |trial: &Trial| is_overtaken(trial) || trial.manner == Manner::Impatient;
    assert_eq!(scripted(1500, fails).excuse(false), None);
}

#[test]
fn a_failure_that_a_long_pause_of_all_threads_brings_about_is_a_time_limit() {
    let timed = |trial: &Trial| match trial.manner {
        Manner::Paused(length) => length > Duration::from_millis(50),
        _ => is_overtaken(trial),
    };
    assert_eq!(scripted(100, timed).excuse(false), Some(Reason::TimeLimit));
    assert_eq!(scripted(100, timed).excuse(true), None);
    let looping = |trial: &Trial| match trial.manner {
        Manner::PausedInLoop { pause, .. } => pause > Duration::from_millis(50),
        _ => is_overtaken(trial),
    };
    assert_eq!(
        scripted(100, looping).excuse(false),
        Some(Reason::TimeLimit)
    );
    let whatever_the_pause = |trial: &Trial| !trial.schedule.holds().is_empty();
    assert_eq!(scripted(100, whatever_the_pause).excuse(false), None);
}

#[test]
fn a_failure_that_only_a_pause_in_a_loop_brings_back_is_a_time_limit() {
    let looping = |trial: &Trial| match trial.manner {
        Manner::PausedInLoop { pause, .. } => pause > Duration::from_millis(50),
        _ => false,
    };
    assert_eq!(
        scripted(100, looping).excuse(false),
        Some(Reason::TimeLimit)
    );
    let whatever_the_pause = |trial: &Trial| matches!(trial.manner, Manner::PausedInLoop { .. });
    assert_eq!(scripted(100, whatever_the_pause).excuse(false), None);
}

#[test]
fn only_holds_that_were_each_tried_without_are_said_to_be_needed() {
    let words = |independent: bool| {
        let lab = scripted(1, |trial| {
            is_overtaken(trial) && trial.schedule.holds().len() == 2
        });
        let mut turns = Turns::new(0, Duration::from_secs(5));
        turns.holds.extend([0, 1].map(|offset| Hold {
            independent,
            ..site(offset).place().hold(Actor::AnyOf(Crowd::Mains), 1)
        }));
        let trial = Trial::new(Schedule::default().with_turns(turns));
        let outcome = Arc::new(lab.outcome(&trial, true));
        let Judgement::Fault(example) = verdict(&lab, trial, outcome, true) else {
            panic!("nothing excuses it");
        };
        let schedule = schedule_in_words(&example.schedule, &example.outcome);
        (
            example.cause.and_then(|cause| cause.delays),
            schedule.unwrap(),
        )
    };
    let (delays, schedule) = words(true);
    assert!(delays.is_none() && schedule.starts_with("one or more of 2 holds"));
    let (delays, schedule) = words(false);
    assert!(delays.is_some() && schedule.contains("; then "));
}
