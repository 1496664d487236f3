//! Decides what a failure is, by experiment: is it the subject's, how small a schedule brings it
//! about, why, and how well does that replay in new processes?
//!
//! A failure that was seen is a fault, unless an experiment shows that regtest made it.

mod cause;
mod early_read;
mod excuses;
mod experiment;
mod replays;
mod shrink;
mod side_by_side;
mod time_limits;
mod variables;
mod window;

use std::sync::{Arc, Mutex};

use anyhow::Result;

pub use replays::time_for_replays;

use super::budget::Allowance;
use super::example::Example;
use super::first_runs::FirstRuns;
use super::model::Model;
use super::plan::LeadUps;
use super::trial::{CallOff, Company, Lab, Trial};
use crate::finding::Rate;
use crate::report::Excused;
use crate::scenario::Schedule;
use crate::supervise::{HoldEnding, Outcome, Scope};
use crate::workers::lock;

/// How often a schedule is tried before it is given up.
const RECALLS: u64 = 3;

/// A failing trial that has yet to be judged.
#[derive(Clone)]
pub struct FailedTrial {
    pub example: Example,
    pub trial: Trial,
    /// No other trial ran beside it.
    pub was_alone: bool,
    /// A failure with its id has been excused before.
    pub is_familiar: bool,
}

/// What the search has learned that the judge needs.
#[derive(Clone)]
pub struct Background {
    pub scope: Scope,
    /// A recording without holds that would take long to repeat.
    pub large_recording: Option<Arc<Outcome>>,
    pub reads_own_code: bool,
}

impl Background {
    pub fn new(scope: Scope) -> Self {
        Self {
            scope: scope.unwatched(),
            large_recording: None,
            reads_own_code: false,
        }
    }
}

pub enum Judgement {
    Fault(Box<Example>),
    Excused(Excused),
    /// The experiments that might have excused it could not be finished.
    OutOfTime(Box<Example>),
}

/// What the judge says of one failure, in this order.
pub enum JudgeMessage {
    /// It is a fault and has a schedule, in case there is no time for the rest.
    SoFar(Box<Example>),
    /// Only the replays are left.
    HasCause,
    Last(Result<Judgement>),
}

pub struct Judge<'a> {
    pub lab: &'a dyn Lab,
    pub first_runs: &'a FirstRuns,
    /// The search keeps it up to date.
    pub background: &'a Mutex<Background>,
    pub allowance: Allowance,
    pub is_strict: bool,
    /// The failure came in a forked trial, so experiments in a command may be forked too.
    pub may_fork: bool,
    /// Ends the experiments that only make a finding better.
    pub call_off: &'a CallOff,
    pub tell: &'a (dyn Fn(JudgeMessage) + Sync),
}

impl Judge<'_> {
    fn background(&self) -> Background {
        lock(self.background).clone()
    }

    pub fn judge(&self, failed_trial: &FailedTrial) -> Result<Judgement> {
        log::debug!("examining {}", failed_trial.example.finding.summary);
        if failed_trial.is_familiar
            && let Some(excused) = self.excuse(&failed_trial.example)?
        {
            return Ok(Judgement::Excused(excused));
        }
        let Some(recalled) = self.recall(failed_trial)? else {
            return Ok(match self.excuse_unrepeated(failed_trial)? {
                Some(excused) => Judgement::Excused(excused),
                None if self.is_over() => {
                    Judgement::OutOfTime(Box::new(failed_trial.example.clone()))
                }
                None => Judgement::Fault(Box::new(failed_trial.example.clone())),
            });
        };
        let smallest = self.shrink(recalled.clone())?;
        let can_explain = smallest.is_forced() && !smallest.explains_itself();
        let (verdict, head_start) = self.with_head_start(
            || self.confirm(smallest.clone(), &recalled),
            |verdict| matches!(verdict, Judgement::Fault(example) if example.schedule == smallest.schedule),
            |judge| can_explain.then(|| judge.find_accesses(&smallest)).transpose(),
        )?;
        let confirmed = match verdict {
            Judgement::Fault(example) if example.is_forced() => example,
            other => return Ok(other),
        };
        let explained = self.beside(
            || self.learn_variables(&confirmed),
            || self.explain_and_measure(&confirmed, &recalled, head_start.flatten()),
        )?;
        Ok(Judgement::Fault(Box::new(explained)))
    }

    /// Tries the excuses. `recalled` is the same failure before it was shrunk.
    fn confirm(&self, mut smallest: Example, recalled: &Example) -> Result<Judgement> {
        // Shrinking may stray from a fault to a time limit that fails in the same words.
        if let Some(excused) = self.excuse(&smallest)? {
            if smallest.schedule == recalled.schedule || self.excuse(recalled)?.is_some() {
                return Ok(Judgement::Excused(excused));
            }
            smallest = recalled.clone();
        }
        smallest.rate = smallest.rate.or(recalled.rate);
        if self.is_over() {
            return Ok(match self.own_wait_ran_out(&smallest)? {
                Some(excused) => Judgement::Excused(excused),
                None => Judgement::OutOfTime(Box::new(smallest)),
            });
        }
        (self.tell)(JudgeMessage::SoFar(Box::new(smallest.clone())));
        Ok(Judgement::Fault(Box::new(smallest)))
    }

    /// Brings the failure back in a new process, with nothing else running and nothing recorded.
    fn recall(&self, failed_trial: &FailedTrial) -> Result<Option<Example>> {
        let known = &failed_trial.example;
        let own = known.schedule.clone();
        let is_left_to_itself = own.is_of_command()
            && own
                .turns
                .as_ref()
                .is_some_and(|turns| turns.actors().next().is_none());
        // A thread may have been kept back for longer than its schedule says: on a busy machine, in a
        // recording, or because the other one had passed already and was waiting for it.
        let forcing = &known.outcome.forcing;
        let has_lasted = !forcing.longest_idling.is_zero()
            || (forcing.catches())
                .any(|catch| matches!(catch.ending(), None | Some(HoldEnding::TimedOut)));
        let (first, second, patient) = match order_taken(known) {
            Some(taken) if is_left_to_itself => (taken.clone(), None, taken.with_more_patience()),
            taken => (own, taken, known.lasting_schedule()),
        };
        let schedules = [Some(first), second, has_lasted.then_some(patient)];
        for schedule in schedules.into_iter().flatten() {
            for trials in 1..=RECALLS {
                let trial = Trial {
                    company: Company::Nothing,
                    ..self.new_process(known, &schedule)
                };
                if let Some(again) = known.again_in(&schedule, &self.run_one(trial)?) {
                    let rate = Some(Rate::new(1, trials));
                    return Ok(Some(Example { rate, ..again }));
                }
            }
        }
        Ok(None)
    }
}

/// The schedule that lists the turns as a recorded trial had them.
fn order_taken(known: &Example) -> Option<Schedule> {
    let model = Model::of(&known.outcome.trace);
    let (last, _) = model.visits().next_back()?;
    Some(Schedule::clone(
        &LeadUps::of(&model, &known.schedule).to(last),
    ))
}
