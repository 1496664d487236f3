//! What becomes of the failures that wait for the judge.

use std::sync::Arc;
use std::time::Duration;

use super::site;
use crate::checks::Fate;
use crate::hunt::failures::Failures;
use crate::hunt::trial::Trial;
use crate::report::{Excused, Reason};
use crate::scenario::{Actor, Hold, Schedule, Turns};
use crate::supervise::{Catch, Forcing, HoldEnding, HoldOutcome, Outcome};

fn record(failures: &mut Failures, fresh: bool) {
    let trial = Trial {
        fresh,
        ..Trial::new(Schedule::default())
    };
    let outcome = Outcome::imagined(Fate::Exited(1), Default::default(), Default::default());
    failures.record(&trial, &Arc::new(outcome), None, true);
}

#[test]
fn once_forks_do_harm_only_failures_of_new_processes_are_left() {
    for fresh in [false, true] {
        let mut failures = Failures::default();
        record(&mut failures, false);
        record(&mut failures, fresh);
        failures.forget_forked_trials();
        let left = usize::from(fresh);
        assert_eq!((failures.all.len(), failures.waiting()), (left, left));
    }
}

#[test]
fn an_excuse_may_hold_for_a_later_failure_unless_it_was_the_fork() {
    for (reason, may_hold) in [(Reason::TimeLimit, true), (Reason::Forking, false)] {
        let mut failures = Failures::default();
        record(&mut failures, true);
        let failed_trial = failures.next_to_judge(false, None).unwrap();
        assert!(!failures.is_like_excused(&failed_trial));
        let excused = Excused {
            summary: String::new(),
            reason,
            evidence: String::new(),
            output: Vec::new(),
        };
        failures.excuse(&failed_trial, excused);
        assert_eq!(failures.is_like_excused(&failed_trial), may_hold);
    }
}

/// A run that failed, with a hold for each of these endings.
fn record_run_with(failures: &mut Failures, endings: &[HoldEnding]) {
    let (mut turns, mut forcing) = (Turns::new(0, Duration::ZERO), Forcing::default());
    for (&ending, at) in endings.iter().zip(0..) {
        turns.holds.push(Hold {
            independent: endings.len() > 1,
            ..site(at).place().hold(Actor::TestThread(0), 1)
        });
        forcing.holds.push(HoldOutcome::Caught(Catch {
            thread: Actor::TestThread(0),
            at,
            release: Some((at, ending)),
            partner: None,
            was_first: false,
        }));
    }
    let trial = Trial::new(Schedule::default().with_turns(turns));
    let outcome = Outcome::imagined(Fate::Exited(1), forcing, Default::default());
    failures.record(&trial, &Arc::new(outcome), None, true);
}

#[test]
fn a_single_hold_that_did_not_give_up_is_judged_first() {
    use HoldEnding::{BlockedBy, Met, TimedOut};
    let best_last: [&[HoldEnding]; 3] = [&[TimedOut], &[Met, BlockedBy], &[BlockedBy]];
    let mut failures = Failures::default();
    for endings in best_last {
        record_run_with(&mut failures, endings);
    }
    for endings in best_last.into_iter().rev() {
        let next = failures.next_to_judge(false, None).unwrap();
        let catches = next.example.outcome.forcing.catches();
        assert_eq!(Vec::from_iter(catches.filter_map(Catch::ending)), endings);
    }
}
