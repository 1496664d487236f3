//! Measures how often a schedule brings its failure back in new processes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Judge, Judgement};
use crate::checks::Fate;
use crate::finding::Rate;
use crate::hunt::example::Example;
use crate::scenario::Schedule;
use crate::supervise::Outcome;

const REPLAYS: u64 = 20;
const SLOW_RUN: Duration = Duration::from_millis(500);
/// Where all those would take longer than this, fewer will do.
const LONGEST_MEASURING: Duration = Duration::from_secs(30);
const SLOW_REPLAYS: u64 = 5;
/// How long to wait for luck to strike again.
const LONGEST_WAIT_FOR_LUCK: Duration = Duration::from_secs(3);

/// One at a time, as `replay` runs them, unless that would take long. Side by side, a schedule that
/// depends on luck may fail more often than it will for the user.
fn at_once(run: Duration, workers: usize) -> usize {
    if run > SLOW_RUN { workers.max(1) } else { 1 }
}

/// Twice what they should take, since runs slow each other down and a second schedule may be tried.
pub fn time_for_replays(run: Duration, workers: usize) -> Duration {
    2 * run * (REPLAYS as u32).div_ceil(at_once(run, workers) as u32)
}

impl Judge<'_> {
    pub(super) fn is_over(&self) -> bool {
        Instant::now() > self.allowance.ends
    }

    /// Also gives the trials that failed. Gives up early on a schedule that plainly does not force the fault.
    pub(super) fn measure(&self, known: &Example) -> Result<(Example, Vec<Arc<Outcome>>)> {
        let started = Instant::now();
        self.replay(known, |rate| {
            let is_slow = rate.trials >= SLOW_REPLAYS && started.elapsed() > LONGEST_MEASURING;
            rate.trials >= REPLAYS || rate.trials - rate.failed > 2 || is_slow
        })
    }

    pub(super) fn measure_luck(&self, known: &Example) -> Result<Example> {
        let started = Instant::now();
        let is_done = |rate: Rate| {
            rate.trials >= REPLAYS && rate.failed > 0 || started.elapsed() > LONGEST_WAIT_FOR_LUCK
        };
        Ok(self.replay(known, is_done)?.0)
    }

    fn replay(
        &self,
        known: &Example,
        is_done: impl Fn(Rate) -> bool,
    ) -> Result<(Example, Vec<Arc<Outcome>>)> {
        let (mut latest, mut failures, mut rate) = (known.clone(), Vec::new(), Rate::new(0, 0));
        let at_once = at_once(
            known.outcome.elapsed.max(self.first_runs.outcome.elapsed),
            self.lab.width(),
        );
        while !is_done(rate) && !self.is_over() {
            let missing = (REPLAYS - rate.trials % REPLAYS) as usize;
            let trials = vec![self.new_process(known, &known.schedule); at_once.min(missing)];
            for outcome in self.run(trials)? {
                if outcome.fate == Fate::CutOff {
                    continue;
                }
                if let Some(again) = known.again_in(&known.schedule, &outcome) {
                    failures.push(outcome);
                    // A crash may strike too late for the other threads to be looked at.
                    if again.explains_itself() || !latest.explains_itself() {
                        latest = again;
                    }
                }
                rate = Rate::new(failures.len() as u64, rate.trials + 1);
            }
        }
        latest.rate = match rate.trials {
            // The trial that it came from is then all that is known.
            0 => known
                .rate
                .or(Some(Rate::new(1, 1)).filter(|_| known.is_forced() && known.cause.is_some())),
            _ => Some(rate),
        };
        Ok((latest, failures))
    }

    /// The last word on a fault that no schedule was found to force.
    pub fn settle(&self, known: &Example) -> Result<Judgement> {
        if self.is_over() {
            return Ok(Judgement::OutOfTime(Box::new(known.clone())));
        }
        let measured = self.measure_luck_both_ways(known)?;
        self.learn_variables(&measured)?;
        // A schedule that did not come back when it was judged has been through no experiment.
        let is_new = measured.is_confirmed() && !known.is_confirmed();
        let excused = if is_new {
            self.excuse(&measured)?
        } else {
            None
        };
        Ok(
            match excused.map_or_else(|| self.interruption(&measured), |found| Ok(Some(found)))? {
                Some(excused) => Judgement::Excused(excused),
                None => Judgement::Fault(Box::new(measured)),
            },
        )
    }

    /// A command's luck differs with tracing, so its replays run in the way that fails more often.
    /// What is shown is a traced run if there is one, since that has stacks.
    fn measure_luck_both_ways(&self, known: &Example) -> Result<Example> {
        let has_two_ways = self.first_runs.traced
            && known.schedule.is_free_command()
            && !known.outcome.has_children
            && !known.finding.kind.is_of_registration();
        if !has_two_ways {
            return self.measure_luck(known);
        }
        let measure = |untraced: bool| {
            let schedule = Schedule::free(untraced);
            self.measure_luck(&Example {
                schedule,
                ..known.clone()
            })
        };
        let traced = measure(false)?;
        if traced.is_steady() || self.is_over() {
            return Ok(traced);
        }
        let untraced = measure(true)?;
        if untraced.quality() <= traced.quality() {
            return Ok(traced);
        }
        Ok(Example {
            schedule: untraced.schedule,
            rate: untraced.rate,
            ..traced
        })
    }
}
