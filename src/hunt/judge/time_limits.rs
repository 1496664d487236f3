//! The experiments that tell a race from a time limit which ran out because regtest held a thread.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;

use super::excuses::excused;
use super::experiment::Margin;
use super::{FailedTrial, Judge};
use crate::hunt::example::Example;
use crate::hunt::model::Model;
use crate::hunt::plan::LeadUps;
use crate::hunt::trial::{Trial, Watch};
use crate::report::{Excused, Reason, time_in_words};
use crate::scenario::{Actor, Schedule};
use crate::supervise::{HoldOutcome, Manner, Outcome, Overrun, WATCHDOG_STALL, Waits};

/// A pause that no time limit is meant to notice.
const SHORT_PAUSE: Duration = Duration::from_millis(1);
const SHORTEST_LIMIT: Duration = SHORT_PAUSE.saturating_mul(5);

/// A thread whose time was up in a failing trial while another was kept back, and is not in passing runs.
struct Overdue {
    thread: Actor,
    overrun: Overrun,
    waits: Waits,
    usual: Waits,
}

impl Overdue {
    fn is_unforced_in(&self, again: &Example) -> bool {
        let waits = again.outcome.waits.get(&self.thread);
        waits.is_some_and(|waits| waits.is_unforced(self.overrun, self.waits, self.usual))
    }
}

impl fmt::Display for Overdue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let thread = &self.thread;
        match self.overrun {
            Overrun::TimedWait => write!(
                f,
                "a timed wait of {thread} ran out that succeeds in passing runs"
            ),
            Overrun::Retries { made, usual } => write!(
                f,
                "{thread} tried again {made} times, and at most {usual} in passing runs"
            ),
        }
    }
}

impl Judge<'_> {
    pub(super) fn may_be_time_limit(&self, known: &Example) -> bool {
        // The program goes on without a word, however long it took to lose a table.
        !self.is_strict
            && known.outcome.fate.may_be_giving_up()
            && !known.finding.kind.is_of_registration()
    }

    /// A wait that always runs out is only a sleep, so it must have succeeded in runs that pass.
    pub(super) fn wait_ran_out(&self, known: &Example) -> Result<Option<Excused>> {
        if known.outcome.forcing.longest_idling.is_zero() {
            return Ok(None);
        }
        let counting = |schedule: &Schedule| Trial {
            watch: Watch::Waits,
            ..self.trial(known, schedule)
        };
        // A hold that gives up just as the wait does fails only now and then.
        let schedules = [known.schedule.clone(), known.lasting_schedule()];
        let failure = |schedule: &Schedule| {
            let trial = counting(schedule);
            Ok(self.test(known, &trial, Margin::Hint)?.failure())
        };
        let Some((_, failed)) = self.first_of(&schedules, failure)? else {
            return Ok(None);
        };
        self.waited_in_vain(known, &failed, &counting(&failed.schedule))
    }

    /// `failed` came of `trial`, which counts the waits.
    fn waited_in_vain(
        &self,
        known: &Example,
        failed: &Example,
        trial: &Trial,
    ) -> Result<Option<Excused>> {
        let overdue = self.overruns(failed)?;
        let Some(first) = overdue.first() else {
            return Ok(None);
        };
        let brisk = |manner: Manner, margin: Margin| {
            self.test(
                known,
                &Trial {
                    manner,
                    ..trial.clone()
                },
                margin,
            )
        };
        let threads = overdue.iter().map(|each| each.thread.clone()).collect();
        if !brisk(Manner::Brisk(threads), Margin::Sure)?.is_needed() {
            return Ok(None);
        }
        // That also cut short the sleeps on the way to a race, after which a thread may only be
        // trying again with what it got.
        let last_hold = failed.outcome.forcing.holds.last();
        let is_race = match last_hold.and_then(HoldOutcome::milestone) {
            Some(milestone) => brisk(Manner::BriskOnce(milestone), Margin::Usual)?
                .failure()
                .is_some_and(|again| overdue.iter().all(|each| each.is_unforced_in(&again))),
            None => false,
        };
        let evidence = format!(
            "{first}; the same schedule passes when no thread is kept back while another waits"
        );
        Ok((!is_race).then(|| excused(known, Reason::TimeLimit, evidence)))
    }

    fn overruns(&self, failed: &Example) -> Result<Vec<Overdue>> {
        let waits = failed.outcome.waits.iter();
        let suspects = waits.filter(|(thread, waits)| {
            may_have_given_up(failed, thread) && waits.overrun(Waits::default()).is_some()
        });
        let suspects = suspects.collect_vec();
        if suspects.is_empty() {
            return Ok(Vec::new());
        }
        // A false alarm is worse than two runs more.
        let plain = Trial {
            watch: Watch::Waits,
            deadline: None,
            ..self.trial(failed, &failed.schedule.without_holds())
        };
        let mut passes = self.run(vec![plain; Margin::Usual as usize])?;
        passes.retain(|run| run.has_passed());
        let overruns = suspects.into_iter().filter_map(|(thread, waits)| {
            let own = passes
                .iter()
                .map(|run| run.waits.get(thread).copied().unwrap_or_default());
            let usual = own.max_by_key(|usual| (usual.expired.all, usual.sleeps.all))?;
            Some(Overdue {
                thread: thread.clone(),
                overrun: waits.overrun(usual)?,
                waits: *waits,
                usual,
            })
        });
        Ok(overruns.collect())
    }

    /// For a failure that cannot be run again, what its own trial shows of a timed wait.
    pub(super) fn own_wait_ran_out(&self, known: &Example) -> Result<Option<Excused>> {
        let has_expired = (known.outcome.waits.values()).any(|waits| waits.expired.all > 0);
        if !has_expired || !self.may_be_time_limit(known) {
            return Ok(None);
        }
        let first = self.overruns(known)?.into_iter().next();
        let evidence =
            first.map(|first| format!("{first}, while regtest kept another thread back"));
        Ok(evidence.map(|evidence| excused(known, Reason::TimeLimit, evidence)))
    }

    /// For a failure that no schedule brings back without a recording.
    pub(super) fn unrepeated_time_limit(
        &self,
        failed_trial: &FailedTrial,
    ) -> Result<Option<Excused>> {
        let known = &failed_trial.example;
        if !self.may_be_time_limit(known) {
            return Ok(None);
        }
        // A recording keeps threads back that no schedule knows of yet.
        let trial = Trial {
            watch: failed_trial.trial.watch.clone(),
            ..self.trial(known, &known.schedule)
        };
        if trial.recording().is_some()
            && !known.outcome.forcing.longest_idling.is_zero()
            && let Some(failed) = self.test(known, &trial, Margin::Hint)?.failure()
            && let Some(excused) = self.waited_in_vain(known, &failed, &trial)?
        {
            return Ok(Some(excused));
        }
        let length = known.outcome.elapsed;
        let pause = |schedule: &Schedule| match self.pause(known, schedule, length)? {
            None => self.pause_in_loop(known, schedule, length),
            excused => Ok(excused),
        };
        let found = self.first_of(&places_to_pause(known), pause)?;
        Ok(found.map(|(_, excused)| excused))
    }

    /// A sleep orders nothing, but a thread that must stall for a second has met a watchdog.
    pub(super) fn watchdog(&self, known: &Example) -> Result<Option<Excused>> {
        let stall = known.outcome.forcing.longest_idling;
        let impatient = self.in_manner(known, &known.schedule, Manner::Impatient);
        let is_needed =
            stall >= WATCHDOG_STALL && self.test(known, &impatient, Margin::Sure)?.is_needed();
        let evidence = format!(
            "it takes a thread that stalls for {} while another sleeps, and the same schedule \
             passes when no stall lasts a second",
            time_in_words(stall)
        );
        Ok(is_needed.then(|| excused(known, Reason::Watchdog, evidence)))
    }

    pub(super) fn hold_alone(&self, known: &Example) -> Result<Option<Excused>> {
        match up_to_longest_hold(known) {
            Some((schedule, length)) => self.pause(known, &schedule, length),
            None => Ok(None),
        }
    }

    pub(super) fn loop_ran_out(&self, known: &Example) -> Result<Option<Excused>> {
        match up_to_longest_hold(known) {
            Some((schedule, length)) => self.pause_in_loop(known, &schedule, length),
            None if known.schedule.holds().is_empty() && known.outcome.elapsed > SHORTEST_LIMIT => {
                self.pause_in_loop(known, &known.schedule, known.outcome.elapsed)
            }
            None => Ok(None),
        }
    }

    /// A loop that never sleeps for long can tell only by the clock that its time is up. If two
    /// rounds of it are enough, it is not the number of rounds that matters.
    fn pause_in_loop(
        &self,
        known: &Example,
        schedule: &Schedule,
        length: Duration,
    ) -> Result<Option<Excused>> {
        let paused = |pause: Duration| Trial {
            watch: Watch::Waits,
            ..self.in_manner(
                known,
                schedule,
                Manner::PausedInLoop {
                    pause,
                    behind: length,
                },
            )
        };
        let evidence = format!(
            "a thread waits in a loop, and gives up in the next round when all threads are paused for {}, but not for {}",
            time_in_words(length),
            time_in_words(SHORT_PAUSE)
        );
        let is_by_time = self.is_by_time(known, paused, length)?;
        Ok(is_by_time.then(|| excused(known, Reason::TimeLimit, evidence)))
    }

    /// If the threads keep their order and it still fails, it is the time that matters.
    fn pause(
        &self,
        known: &Example,
        schedule: &Schedule,
        length: Duration,
    ) -> Result<Option<Excused>> {
        let paused = |length: Duration| self.in_manner(known, schedule, Manner::Paused(length));
        let is_by_time = self.is_by_time(known, paused, length)?;
        let evidence = format!(
            "it fails as well when all its threads are paused alike for {}, and passes when they are for {}",
            time_in_words(length),
            time_in_words(SHORT_PAUSE)
        );
        Ok(is_by_time.then(|| excused(known, Reason::TimeLimit, evidence)))
    }

    /// Whether it fails with a pause of this length, and passes with a short one.
    fn is_by_time(
        &self,
        known: &Example,
        paused: impl Fn(Duration) -> Trial,
        length: Duration,
    ) -> Result<bool> {
        let has_paused = |outcome: &Outcome| {
            outcome
                .forcing
                .holds
                .last()
                .is_none_or(|last| last.is_caught())
        };
        let test = |length: Duration, margin: Margin| {
            self.test_if(known, &paused(length), margin, has_paused)
        };
        Ok(test(length, Margin::Hint)?.failure().is_some()
            && test(length, Margin::Usual)?.failure().is_some()
            && test(SHORT_PAUSE, Margin::Sure)?.is_needed())
    }
}

/// Its schedule up to the hold that lasted longest, and how long, unless no time limit would notice that.
fn up_to_longest_hold(known: &Example) -> Option<(Schedule, Duration)> {
    let catches = known.outcome.forcing.catches();
    let lengths = catches.map(|catch| catch.released().unwrap_or(known.outcome.ended) - catch.at);
    let (length, count) = lengths.map(Duration::from_nanos).zip(1..).max()?;
    let holds = known.schedule.holds()[..count].into();
    (length > SHORTEST_LIMIT).then(|| (known.schedule.with_holds(holds), length))
}

/// A helper that ticks away meanwhile has not. Of an exit status, nothing says who chose it.
fn may_have_given_up(failed: &Example, thread: &Actor) -> bool {
    let partners = failed
        .schedule
        .holds()
        .iter()
        .flat_map(|hold| &hold.then)
        .collect_vec();
    match &failed.outcome.victim {
        Some(victim) => victim.thread == *thread,
        None => {
            partners.is_empty()
                || matches!(thread, Actor::TestThread(_))
                || partners
                    .iter()
                    .any(|partner| partner.includes(thread, thread.is_main()))
        }
    }
}

/// Its own holds, or else a few visits from all over its recording.
fn places_to_pause(known: &Example) -> Vec<Schedule> {
    const PLACES: usize = 6;
    if !known.schedule.holds().is_empty() {
        return vec![known.schedule.clone()];
    }
    let model = Model::of(&known.outcome.trace);
    let (visits, mut lead_ups) = (
        model.visits().collect_vec(),
        LeadUps::of(&model, &known.schedule),
    );
    let chosen = visits
        .iter()
        .rev()
        .step_by(visits.len().div_ceil(PLACES).max(1));
    let held_at = chosen.map(|&(position, visit)| {
        let hold = visit.hold(model.trace.actor_at(position).clone());
        lead_ups.to(position).with_holds(vec![hold])
    });
    held_at.collect()
}
