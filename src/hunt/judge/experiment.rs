//! The one kind of experiment: take a trial that fails, change one thing, and see whether it still does.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};

use super::Judge;
use crate::checks::Fate;
use crate::hunt::example::Example;
use crate::hunt::trial::{Trial, Watch};
use crate::interrupt::{self, Interrupted};
use crate::scenario::{Layer, Schedule};
use crate::supervise::{Outcome, Recording, Scope, Site};

/// How often a recording is tried. It slows the threads down, so a turn can end too soon, and they
/// take another path.
pub const RECORDINGS: usize = 3;

/// What the failure has to do with the thing that was taken away.
pub enum Answer {
    Needed,
    /// With a trial that failed without it.
    Irrelevant(Box<Example>),
    Undecided,
}

/// By how many trials one result must lead.
#[derive(Clone, Copy)]
pub enum Margin {
    /// For a step of a search, whose end is then tested again.
    Hint = 1,
    Usual = 2,
    /// For an excuse.
    Sure = 3,
}

/// The trials so far. A run that ends otherwise than by passing or by the known failure counts for neither.
#[derive(Default)]
struct Score {
    lead_of_failures: i32,
    trials: i32,
}

impl Score {
    /// How many more trials it takes at least; 0 once there is an answer, or no hope of one.
    fn missing(&self, margin: Margin) -> i32 {
        let missing = margin as i32 - self.lead_of_failures.abs();
        if self.trials + missing > 3 * margin as i32 {
            0
        } else {
            missing
        }
    }
}

impl Answer {
    pub fn is_needed(&self) -> bool {
        matches!(self, Answer::Needed)
    }

    pub fn failure(self) -> Option<Example> {
        match self {
            Answer::Irrelevant(example) => Some(*example),
            Answer::Needed | Answer::Undecided => None,
        }
    }
}

impl Judge<'_> {
    /// A trial that a verdict depends on, and that may use all the time there is.
    pub(super) fn trial(&self, known: &Example, schedule: &Schedule) -> Trial {
        let point = self.first_runs.fork_point().filter(|_| self.may_fork);
        Trial {
            fresh: !point.is_some_and(|point| point.serves(schedule)),
            ..self.new_process(known, schedule)
        }
    }

    pub(super) fn new_process(&self, known: &Example, schedule: &Schedule) -> Trial {
        Trial {
            stall: known.outcome.stall_rules_after(),
            deadline: Some(self.allowance.ends),
            ..Trial::new(schedule.clone())
        }
    }

    /// One that only makes a finding better, and ends with the time for that.
    pub(super) fn optional_trial(&self, known: &Example, schedule: &Schedule) -> Trial {
        Trial {
            deadline: Some(self.allowance.explaining_ends),
            call_off: self.call_off.clone(),
            ..self.trial(known, schedule)
        }
    }

    pub(super) fn is_late(&self) -> bool {
        Instant::now() > self.allowance.explaining_ends || self.call_off.has_come()
    }

    pub(super) fn run(&self, trials: Vec<Trial>) -> Result<Vec<Arc<Outcome>>> {
        let outcomes = self.lab.run(trials)?;
        if interrupt::requested() {
            return Err(Interrupted.into());
        }
        Ok(outcomes.into_iter().map(Arc::new).collect())
    }

    pub(super) fn run_one(&self, trial: Trial) -> Result<Arc<Outcome>> {
        self.run(vec![trial])?.pop().context("a trial was lost")
    }

    /// What a recording of it should see. The first is the quickest, and mostly enough.
    pub(super) fn scopes_for(&self, known: &Example) -> Vec<Scope> {
        let (all, holds) = (self.background().scope, known.schedule.holds());
        let has_shortcut = self.first_runs.profile.is_slow_command()
            && !holds.is_empty()
            && known.schedule.layer() == Layer::Native;
        let near = has_shortcut.then(|| all.near(holds));
        near.into_iter().chain([all.around(holds)]).collect()
    }

    /// With stacks for the holds, and for the visits to `stacks_at`.
    pub(super) fn recording(
        &self,
        known: &Example,
        schedule: &Schedule,
        scope: &Scope,
        stacks_at: Vec<Site>,
    ) -> Trial {
        let recording = Recording {
            scope: scope.clone(),
            orders_everything: false,
            stacks_at,
        };
        Trial {
            watch: Watch::Visits(recording),
            ..self.optional_trial(known, schedule)
        }
    }

    /// A sequential test: runs `changed` until failures or passes lead by the margin. Only the
    /// trials count of which `is_valid` says that they had the change.
    pub(super) fn test_if(
        &self,
        known: &Example,
        changed: &Trial,
        margin: Margin,
        is_valid: impl Fn(&Outcome) -> bool,
    ) -> Result<Answer> {
        let (mut score, mut failure) = (Score::default(), None);
        while let missing @ 1.. = score.missing(margin) {
            if changed.deadline.is_some_and(|end| Instant::now() > end)
                || changed.call_off.has_come()
            {
                break;
            }
            for outcome in self.run(vec![changed.clone(); missing as usize])? {
                score.trials += 1;
                if outcome.fate == Fate::CutOff || !is_valid(&outcome) {
                    continue;
                }
                let again = known.again_in(&changed.schedule, &outcome);
                score.lead_of_failures +=
                    i32::from(again.is_some()) - i32::from(outcome.findings.is_empty());
                failure = again.or(failure);
            }
        }
        Ok(match failure {
            _ if score.lead_of_failures.abs() < margin as i32 => Answer::Undecided,
            Some(example) if score.lead_of_failures > 0 => Answer::Irrelevant(Box::new(example)),
            _ => Answer::Needed,
        })
    }

    pub(super) fn test(&self, known: &Example, changed: &Trial, margin: Margin) -> Result<Answer> {
        self.test_if(known, changed, margin, |_| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lead at which the test stops, and after how many of the results.
    fn stop(results: &[i32]) -> (i32, i32) {
        let mut score = Score::default();
        while score.missing(Margin::Usual) > 0 {
            score.lead_of_failures += results[score.trials as usize];
            score.trials += 1;
        }
        (score.lead_of_failures, score.trials)
    }

    #[test]
    fn a_steady_result_is_soon_believed_and_a_flaky_one_never() {
        assert_eq!(stop(&[1, 1]), (2, 2));
        assert_eq!(stop(&[1, -1, -1, -1]), (-2, 4));
        assert_eq!(stop(&[1, -1, 1, -1, 1, -1]), (0, 6));
    }
}
