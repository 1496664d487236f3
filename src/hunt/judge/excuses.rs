//! The experiments that can show a failure to be of regtest's own making. There are no others.

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;

use super::experiment::Margin;
use super::{FailedTrial, Judge};
use crate::hunt::example::Example;
use crate::hunt::model::Model;
use crate::hunt::plan::LeadUps;
use crate::hunt::trial::{Company, Trial, Watch};
use crate::report::{Excused, Reason, time_in_words};
use crate::scenario::{Actor, Layer, Schedule};
use crate::supervise::{Manner, Outcome, Overrun, WATCHDOG_STALL, Waits};

/// A pause that no time limit is meant to notice.
const SHORT_PAUSE: Duration = Duration::from_millis(1);

fn excused(known: &Example, reason: Reason, evidence: String) -> Excused {
    Excused {
        summary: known.finding.summary.clone(),
        reason,
        evidence,
    }
}

impl Judge<'_> {
    /// For a failure that its schedule brings back.
    pub(super) fn excuse(&self, known: &Example) -> Result<Option<Excused>> {
        // Two registrations that only a sleep keeps apart will overlap on some machine.
        if known.schedule.turns.is_none() || known.outcome.is_refused_overlap(&known.finding) {
            return Ok(None);
        }
        let mut experiments = vec![Self::breakpoints as fn(&Self, &Example) -> _];
        if known.schedule.layer() == Layer::Python {
            experiments.push(Self::following_python);
        }
        if self.may_be_time_limit(known) {
            experiments.extend([Self::wait_ran_out, Self::watchdog, Self::hold_alone]);
        }
        let found = self.first_of(&experiments, |experiment| experiment(self, known))?;
        Ok(found.map(|(_, excused)| excused))
    }

    /// For one that has not come back alone and unrecorded, which proves nothing by itself.
    pub(super) fn excuse_unrepeated(&self, failed_trial: &FailedTrial) -> Result<Option<Excused>> {
        let known = &failed_trial.example;
        if let Some(excused) = self.own_wait_ran_out(known)? {
            return Ok(Some(excused));
        }
        if !failed_trial.was_alone
            && let Some(excused) = self.collision(known)?
        {
            return Ok(Some(excused));
        }
        if !failed_trial.trial.fresh
            && let Some(excused) = self.forking(failed_trial)?
        {
            return Ok(Some(excused));
        }
        if failed_trial.trial.recording().is_some()
            && known.outcome.trace.reads_own_code
            && self
                .test(known, &failed_trial.trial, Margin::Sure)?
                .failure()
                .is_some()
        {
            let evidence = "it reads its own instructions, fails whenever a recording has its \
                            breakpoints in them, and passes in the same order without";
            return Ok(Some(excused(known, Reason::Breakpoints, evidence.into())));
        }
        if !self.may_be_time_limit(known) {
            return Ok(None);
        }
        let pause = |schedule: &Schedule| self.pause(known, schedule, known.outcome.elapsed);
        let found = self.first_of(&places_to_pause(known), pause)?;
        Ok(found.map(|(_, excused)| excused))
    }

    fn may_be_time_limit(&self, known: &Example) -> bool {
        // The program goes on without a word, however long it took to lose a table.
        !self.is_strict
            && known.outcome.fate.may_be_giving_up()
            && !known.finding.kind.is_of_registration()
    }

    fn in_manner(&self, known: &Example, schedule: &Schedule, manner: Manner) -> Trial {
        Trial {
            manner,
            ..self.trial(known, schedule)
        }
    }

    fn breakpoints(&self, known: &Example) -> Result<Option<Excused>> {
        // Where there are other threads, even the stop at a breakpoint can expose a race.
        let is_timing_ruled_out = !known.outcome.has_helpers || self.background().reads_own_code;
        if known.schedule.holds().is_empty() || !is_timing_ruled_out {
            return Ok(None);
        }
        let unheld = known.schedule.without_holds();
        let mut sham = known.schedule.clone();
        if let Some(turns) = &mut sham.turns {
            turns.order.clear();
        }
        let is_theirs = self
            .test(
                known,
                &self.in_manner(known, &sham, Manner::Sham),
                Margin::Sure,
            )?
            .failure()
            .is_some()
            && self
                .test(known, &self.trial(known, &unheld), Margin::Sure)?
                .is_needed();
        let evidence =
            "it fails when the breakpoints are set and hold nobody, and passes without them";
        Ok(is_theirs.then(|| excused(known, Reason::Breakpoints, evidence.into())))
    }

    fn following_python(&self, known: &Example) -> Result<Option<Excused>> {
        let mut followed = known.schedule.with_holds(Vec::new());
        if let Some(turns) = &mut followed.turns {
            turns.order.clear();
            turns.entrances.clear();
        }
        let test =
            |schedule: &Schedule| self.test(known, &self.trial(known, schedule), Margin::Sure);
        let is_ours =
            test(&followed)?.failure().is_some() && test(&followed.without_holds())?.is_needed();
        let evidence = "it fails when its lines are followed and no thread is held, and passes when they are not";
        Ok(is_ours.then(|| excused(known, Reason::FollowingPython, evidence.into())))
    }

    /// A wait that always runs out is only a sleep, so it must have succeeded in runs that pass.
    fn wait_ran_out(&self, known: &Example) -> Result<Option<Excused>> {
        if known.outcome.forcing.longest_idling.is_zero() {
            return Ok(None);
        }
        let counting = |schedule: &Schedule, manner: Manner| Trial {
            watch: Watch::Waits,
            ..self.in_manner(known, schedule, manner)
        };
        // A hold that gives up just as the wait does fails only now and then.
        let schedules = [known.schedule.clone(), known.lasting_schedule()];
        let failure = |schedule: &Schedule| {
            let trial = counting(schedule, Manner::AsScheduled);
            Ok(self.test(known, &trial, Margin::Hint)?.failure())
        };
        let Some((_, failed)) = self.first_of(&schedules, failure)? else {
            return Ok(None);
        };
        let (overdue, accounts): (Vec<_>, Vec<_>) = self.overruns(&failed)?.into_iter().unzip();
        let Some(what) = accounts.first() else {
            return Ok(None);
        };
        let evidence = format!(
            "{what}; the same schedule passes when no thread is kept back while another waits"
        );
        let is_needed = self
            .test(
                known,
                &counting(&failed.schedule, Manner::Brisk(overdue)),
                Margin::Sure,
            )?
            .is_needed();
        Ok(is_needed.then(|| excused(known, Reason::TimeLimit, evidence)))
    }

    /// The threads whose time was up in this trial while another was kept back, and is not in passing
    /// runs. Each comes with that in words.
    fn overruns(&self, failed: &Example) -> Result<Vec<(Actor, String)>> {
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
            let what = match waits.overrun(usual)? {
                Overrun::TimedWait => {
                    format!("a timed wait of {thread} ran out that succeeds in passing runs")
                }
                Overrun::Retries { made, usual } => format!(
                    "{thread} tried again {made} times, and at most {usual} in passing runs"
                ),
            };
            Some((thread.clone(), what))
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
        let evidence = first.map(|(_, what)| what + ", while regtest kept another thread back");
        Ok(evidence.map(|evidence| excused(known, Reason::TimeLimit, evidence)))
    }

    /// A sleep orders nothing, but a thread that must stall for a second has met a watchdog.
    fn watchdog(&self, known: &Example) -> Result<Option<Excused>> {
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

    fn hold_alone(&self, known: &Example) -> Result<Option<Excused>> {
        let catches = known.outcome.forcing.catches();
        let lengths =
            catches.map(|catch| catch.released().unwrap_or(known.outcome.ended) - catch.at);
        match lengths.map(Duration::from_nanos).zip(1..).max() {
            Some((length, holds)) if length > 5 * SHORT_PAUSE => {
                let up_to_longest = known
                    .schedule
                    .with_holds(known.schedule.holds()[..holds].into());
                self.pause(known, &up_to_longest, length)
            }
            _ => Ok(None),
        }
    }

    /// If the threads keep their order and it still fails, it is the time that matters.
    fn pause(
        &self,
        known: &Example,
        schedule: &Schedule,
        length: Duration,
    ) -> Result<Option<Excused>> {
        let paused = |length: Duration, margin: Margin| {
            let has_paused = |outcome: &Outcome| {
                outcome
                    .forcing
                    .holds
                    .last()
                    .is_some_and(|last| last.is_caught())
            };
            self.test_if(
                known,
                &self.in_manner(known, schedule, Manner::Paused(length)),
                margin,
                has_paused,
            )
        };
        let is_by_time = paused(length, Margin::Hint)?.failure().is_some()
            && paused(length, Margin::Usual)?.failure().is_some()
            && paused(SHORT_PAUSE, Margin::Sure)?.is_needed();
        let evidence = format!(
            "it fails as well when all its threads are paused alike for {}, and passes when they are for {}",
            time_in_words(length),
            time_in_words(SHORT_PAUSE)
        );
        Ok(is_by_time.then(|| excused(known, Reason::TimeLimit, evidence)))
    }

    fn forking(&self, failed_trial: &FailedTrial) -> Result<Option<Excused>> {
        let known = &failed_trial.example;
        let excuse = |evidence: &str| Some(excused(known, Reason::Forking, evidence.into()));
        let plain = Trial {
            fresh: false,
            ..self.trial(known, &self.first_runs.schedule)
        };
        // A worker's first fork may pass, and leave something behind for the second.
        self.run(vec![plain.clone(); self.lab.width()])?;
        // It need not fail in the same words, if it has no chance to get that far.
        let runs = self.run(vec![plain; Margin::Sure as usize])?;
        if runs.iter().all(|run| !run.findings.is_empty()) {
            return Ok(excuse(
                "it passes in new processes, and even a plain run fails when it is forked from a loaded one",
            ));
        }
        // A call test's luck differs with how its process began, but a command is forked only for holds.
        let comes_back = known.schedule.is_of_command()
            && self
                .test(known, &failed_trial.trial, Margin::Sure)?
                .failure()
                .is_some();
        Ok(excuse("its schedule fails whenever the run is forked from a loaded one, and passes in new processes").filter(|_| comes_back))
    }

    fn collision(&self, known: &Example) -> Result<Option<Excused>> {
        let beside_copy = Trial {
            company: Company::Copy,
            ..self.trial(known, &self.first_runs.schedule)
        };
        let is_by_copy = |outcome: &Outcome| {
            let mut findings = outcome.findings.iter();
            outcome.was_beside_copy && findings.any(|own| own.kind == known.finding.kind)
        };
        for _ in 0..Margin::Usual as usize {
            if !is_by_copy(&*self.run_one(beside_copy.clone())?) {
                return Ok(None);
            }
        }
        let evidence = "it passes alone, and fails whenever one run has taken a file or an address \
                        and stands still while a second one runs";
        Ok(Some(excused(known, Reason::Collision, evidence.into())))
    }

    /// The kernel lets a tracee's call fail for a signal that it ignores.
    pub(super) fn interruption(&self, known: &Example) -> Result<Option<Excused>> {
        let is_suspect = known.schedule.is_of_command()
            && !known.finding.kind.is_of_registration()
            && known.outcome.met_ignored_signal
            && known.outcome.fate.may_be_giving_up()
            && !known.is_steady();
        if !is_suspect {
            return Ok(None);
        }
        let untraced = self.measure_luck(&Example {
            schedule: Schedule::free(true),
            ..known.clone()
        })?;
        Ok(untraced
            .rate
            .filter(|rate| rate.failed == 0 && rate.trials > 0)
            .map(|rate| {
                let evidence = format!(
                    "the failing run got such a signal, and none of {} untraced runs failed",
                    rate.trials
                );
                excused(known, Reason::IgnoredSignal, evidence)
            }))
    }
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
