//! The experiments that can show a failure to be of regtest's own making. Those for time limits are in
//! `time_limits.rs`, and there are no others.

use anyhow::Result;

use super::experiment::Margin;
use super::{FailedTrial, Judge};
use crate::hunt::example::Example;
use crate::hunt::trial::{Company, Trial};
use crate::report::{Excused, Reason};
use crate::scenario::{Layer, Schedule};
use crate::supervise::{Manner, Outcome};

pub(super) fn excused(known: &Example, reason: Reason, evidence: String) -> Excused {
    Excused {
        summary: known.finding.summary.clone(),
        reason,
        evidence,
        output: known.outcome.output.excerpt(),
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
            experiments.extend([
                Self::wait_ran_out,
                Self::watchdog,
                Self::hold_alone,
                Self::loop_ran_out,
            ]);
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
        self.unrepeated_time_limit(failed_trial)
    }

    pub(super) fn in_manner(&self, known: &Example, schedule: &Schedule, manner: Manner) -> Trial {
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
