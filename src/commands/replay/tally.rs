//! Runs a replay's trials, and says what they have shown.

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::Pid;

use super::ReplaySettings;
use crate::checks::Fate;
use crate::elf::{self, file_name};
use crate::finding::{Finding, Kind, Rate};
use crate::hunt::schedule_in_words;
use crate::note::Note;
use crate::report::{CommandName, Details, Report, counted};
use crate::scenario::{Hold, Replay, Scenario, Schedule};
use crate::supervise::{Catch, HoldEnding, HoldOutcome, Job, Outcome, Runner, StallRules};

/// Enough that a fault which is still there at the recorded rate escapes once in a hundred times.
pub fn trials_needed(replay: &Replay) -> u64 {
    const MOST: u64 = 10_000;
    if replay.reproduced >= replay.trials && replay.trials >= 20 {
        return 1;
    }
    let Rate {
        failed,
        trials,
        low,
        ..
    } = Rate::new(replay.reproduced.min(replay.trials), replay.trials);
    // Luck may be far worse on this machine. Holds work as well as they did, however few runs have shown that.
    let rate = match replay.schedule.turns {
        Some(_) => (failed + 1) as f64 / (trials + 2) as f64,
        None => low,
    };
    ((0.01f64.ln() / (-rate).ln_1p()).ceil() as u64).clamp(1, MOST)
}

/// On a slower machine, a thread may come much later than it did in the hunt.
const MOST_RETRIES_OF_A_HOLD: u32 = 2;

/// What the trials have shown so far.
pub struct ReplayTally<'a> {
    replay: &'a Replay,
    /// The holds were found again in another build.
    has_moved: bool,
    /// The replay's, with as much patience as the trials have turned out to need.
    schedule: Schedule,
    retries_left: u32,
    has_measured_patience: bool,
    trials: u64,
    reproduced: u64,
    /// The trials that passed without having tested the schedule, and whether a hold gave up in any.
    missed_holds: u64,
    has_timed_out: bool,
    /// The latest trial with the recorded fault, the first with another, and the first that passed.
    recorded: Option<Outcome>,
    other: Option<Outcome>,
    passed: Option<Outcome>,
}

impl<'a> ReplayTally<'a> {
    pub fn new(replay: &'a Replay, has_moved: bool) -> Self {
        Self {
            replay,
            has_moved,
            schedule: replay.schedule.clone(),
            retries_left: MOST_RETRIES_OF_A_HOLD,
            has_measured_patience: false,
            trials: 0,
            reproduced: 0,
            missed_holds: 0,
            has_timed_out: false,
            recorded: None,
            other: None,
            passed: None,
        }
    }

    /// Counts a trial, unless it was interrupted, or may have passed only for want of patience.
    pub fn add(&mut self, outcome: Outcome) -> Result<()> {
        if outcome.fate == Fate::CutOff || self.raise_patience(&outcome) {
            return Ok(());
        }
        let kind = self.replay.kind;
        if let Some(missing) = outcome.missing_tool.clone()
            && kind != Kind::LoadError
            && missing.as_finding().is_some()
        {
            return Err(missing.into());
        }
        let schedule = &self.replay.schedule;
        if outcome.findings.is_empty() || !crate::replay::has_anchors(schedule) {
            check_build(self.replay, &outcome)?;
        }
        self.trials += 1;
        self.missed_holds += u64::from(outcome.findings.is_empty() && !outcome.forcing.has_run());
        self.has_timed_out |= outcome.findings.is_empty() && outcome.forcing.has_timed_out();
        if outcome.findings.iter().any(|finding| finding.kind == kind) {
            self.reproduced += 1;
            self.recorded = Some(outcome);
        } else if outcome.findings.is_empty() {
            self.passed.get_or_insert(outcome);
        } else {
            self.other.get_or_insert(outcome);
        }
        Ok(())
    }

    /// Whether the next trial gets more patience than this one had.
    fn raise_patience(&mut self, outcome: &Outcome) -> bool {
        let Some(turns) = &mut self.schedule.turns else {
            return false;
        };
        if !outcome.findings.is_empty() {
            return false;
        }
        if outcome.forcing.has_timed_out() && self.retries_left > 0 {
            self.retries_left -= 1;
            turns.patience = turns.patience.saturating_mul(4);
            true
        } else if !self.has_measured_patience
            && let Some(patience) = crate::replay::patience_after_idling(turns.patience, outcome)
        {
            self.has_measured_patience = true;
            turns.patience = patience;
            true
        } else {
            false
        }
    }

    pub fn run(
        &mut self,
        runner: &mut Runner,
        wanted: u64,
        options: &ReplaySettings,
    ) -> Result<()> {
        while self.trials < wanted && !self.is_settled(options) {
            let outcome = runner.run(Job {
                stop_at: options.stop.then_some(self.replay.kind),
                stall: self.stall_rules(),
                ..Job::new(&self.schedule)
            })?;
            if outcome.fate == Fate::CutOff {
                ensure!(
                    self.recorded.is_some() || self.other.is_some(),
                    "interrupted after {} of {}; none had failed so far",
                    self.trials,
                    counted(wanted, "trial")
                );
                break;
            }
            self.add(outcome)?;
        }
        Ok(())
    }

    /// Unless a number of trials was asked for, the first failure is answer enough.
    fn is_settled(&self, options: &ReplaySettings) -> bool {
        let recorded = self.recorded.as_ref();
        recorded.is_some_and(|outcome| outcome.stopped.is_some() || options.trials.is_none())
    }

    /// A hang lasts through the whole time-out only once.
    fn stall_rules(&self) -> StallRules {
        let mut failures = self.recorded.iter().chain(&self.other);
        match failures.find(|outcome| outcome.fate.is_timeout()) {
            Some(hang) => hang.stall_rules_after(),
            None => stall_rules(self.replay),
        }
    }

    fn why_the_schedule_never_ran(&self, shown: &Outcome) -> String {
        let first_hold = self.schedule.holds().first();
        if self.has_timed_out {
            "a hold gave up before the other thread came".into()
        } else if shown.forcing.lacks_partner {
            "the thread that was to overtake a held one never started".into()
        } else if let Some(line) = first_hold.and_then(|hold| hold.line.as_ref()) {
            format!(
                "no trial reached the holds (the first is at `{}` in {}, which may be gone)",
                line.text, line.function
            )
        } else {
            "no trial reached the holds".into()
        }
    }

    /// Also gives the trial that the report shows.
    pub fn report(
        self,
        scenario: &Scenario,
        options: &ReplaySettings,
    ) -> Result<(Report, Outcome)> {
        let (replay, schedule) = (self.replay, &self.replay.schedule);
        let shown = [&self.recorded, &self.other, &self.passed]
            .into_iter()
            .flatten()
            .next();
        let shown = shown.context("no trial ended")?;
        ensure!(
            !shown.findings.is_empty() || self.missed_holds < self.trials,
            "{}, so the schedule never ran. That does not show that the fault is fixed; \
             hunt again, with this file as --scenario",
            self.why_the_schedule_never_ran(shown)
        );
        let mut report = Report::new(CommandName::Replay, scenario, &shown.manifest);
        report.observe(scenario, &shown.manifest, &shown.record);
        report.notes.extend(shown.notes());
        report.timeline = shown.timeline(schedule);
        report.trials = self.trials;
        report.threads = schedule.lanes.len().max(1);
        let file = file_name(options.file);
        report.headline = format!(
            "replay of {file}{}",
            crate::commands::circumstances(scenario)
        );
        report.conclusion = format!(
            "the schedule ran and passes: the {} did not come back in {}; it did in {} of {} when recorded",
            replay.kind,
            counted(self.trials, "trial"),
            replay.reproduced,
            replay.trials
        );
        let blocked = shown.forcing.catches().find(|catch| catch.is_blocked());
        report.conclusion += match blocked.and_then(Catch::ending) {
            Some(HoldEnding::BlockedBy) => "; the other thread waited for a lock of the held one",
            Some(_) => {
                "; no thread came to the other side of the conflict meanwhile, which is as it should be \
                 only if the program still runs that code"
            }
            None => "",
        };
        let describe = |outcome: &Outcome, finding: &Finding| Finding {
            race: replay.race,
            replay: Some(options.file.into()),
            schedule: schedule_in_words(schedule, outcome)
                .filter(|_| !has_missed_all_holds(schedule, outcome)),
            ..outcome.illustrated(finding, schedule)
        };
        if let Some(outcome) = &self.recorded
            && let Some(found) = outcome
                .findings
                .iter()
                .find(|found| found.kind == replay.kind)
        {
            let mut finding = describe(outcome, found);
            // Another build may fail in the same way for another reason.
            let recorded = replay.cause.as_ref().map(|cause| match self.has_moved {
                true => format!("Not known for this build. In the recorded one: {cause}"),
                false => cause.clone(),
            });
            finding.cause = finding
                .cause
                .or(recorded.filter(|_| !has_missed_all_holds(schedule, outcome)));
            finding.replay_rate = Some(Rate::new(self.reproduced, self.trials));
            report.findings.push(finding);
        }
        if let Some(outcome) = &self.other {
            report
                .findings
                .push(describe(outcome, &outcome.findings[0]));
            report.notes.push(Note::OtherFault {
                recorded: replay.kind,
            });
        }
        if self.missed_holds > 0 {
            report.notes.push(Note::HoldsMissed {
                trials: self.missed_holds,
            });
        }
        if let Some(pid) = shown.stopped {
            report.notes.push(Note::LeftStopped { pid: pid.as_raw() });
        } else if options.stop && self.reproduced > 0 {
            report.notes.push(Note::EndedBeforeStop);
        }
        report.details = Details::Replay {
            reproduced: self.reproduced,
            stopped_pid: shown.stopped.map(Pid::as_raw),
            found_again: self.has_moved,
        };
        let shown = self.recorded.or(self.other).or(self.passed);
        Ok((report, shown.context("no trial ended")?))
    }
}

/// Holds are addresses in one build. Without them a pass would say nothing, least of all "fixed".
pub fn check_build(replay: &Replay, outcome: &Outcome) -> Result<()> {
    let mut holds = replay.schedule.holds().iter().zip(&outcome.forcing.holds);
    let Some((hold, _)) = holds.find(|(_, outcome)| matches!(outcome, HoldOutcome::Missing)) else {
        return Ok(());
    };
    let Hold {
        file,
        build_id,
        offset,
        ..
    } = hold;
    let why = match (elf::module_with_build_id(build_id), outcome.lapses.first()) {
        (Some(module), _) if !module.has_site(*offset) => format!(
            "{file} is the build that they are for, but no thread can be held at its offset {offset:#x}, as if the file had been edited"
        ),
        (_, Some(lapse)) => format!("regtest did not see {lapse}"),
        _ => format!(
            "they are for {file} with build id {build_id}, and no library in the process matches"
        ),
    };
    bail!(
        "the holds no longer apply: {why}. That does not show that the fault is fixed; hunt again, with this file as --scenario"
    )
}

pub fn has_missed_all_holds(schedule: &Schedule, outcome: &Outcome) -> bool {
    !schedule.holds().is_empty() && outcome.forcing.catches().next().is_none()
}

pub fn stall_rules(replay: &Replay) -> StallRules {
    StallRules {
        may_be_slow: replay.kind != Kind::Hang,
        lifts_stages: false,
        shortened: None,
    }
}
