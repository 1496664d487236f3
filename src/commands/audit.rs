//! `regtest audit`: every kind of run within one budget, and one report.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use itertools::Itertools;

use super::{hunt, single};
use crate::audit::{self, PARTS, Recheck};
use crate::finding::{Excuse, Finding};
use crate::hunt::{Settings, Strategy};
use crate::known::{self, KnownFaults};
use crate::report::{
    Audit, AuditPart, CommandName, Details, FaultRow, PartRow, Report, Status, Verdict, counted,
};
use crate::scenario::{Scenario, Schedule, Subject};
use crate::{cli, interrupt};

/// Even a part whose time the others have used up gets this long.
const SHORTEST_PART: Duration = Duration::from_millis(500);

/// For each finding of a report, the schedule that forces it, if any.
type Schedules = Vec<Option<Schedule>>;

struct Auditor<'a> {
    options: &'a cli::AuditOptions,
    baseline: Option<KnownFaults>,
    deadline: Instant,
    /// That of the first part, with the findings and notes of all.
    report: Option<Report>,
    parts: Vec<PartRow>,
    faults: Vec<(FaultRow, Finding)>,
    /// The ids of the baseline's faults whose schedules have passed.
    gone: Vec<String>,
}

pub fn run(scenario: &Scenario, options: &cli::AuditOptions) -> Result<Report> {
    ensure!(
        scenario.during.is_none() && scenario.reload.is_none(),
        "an audit tries each --during and a reload by itself; leave them out"
    );
    let mut auditor = Auditor {
        options,
        baseline: options
            .baseline
            .as_deref()
            .map(KnownFaults::read)
            .transpose()?,
        deadline: Instant::now() + options.time,
        report: None,
        parts: Vec::new(),
        faults: Vec::new(),
        gone: Vec::new(),
    };
    let mut shares_left: u32 = PARTS.iter().map(|&(_, share)| share).sum();
    for (part, share) in PARTS {
        stop_if_interrupted()?;
        match audit::scenario_for(part, scenario, options.subject.target.is_stack()) {
            Ok(scenario) => {
                let share = match scenario.subject() {
                    Subject::CallTest => f64::from(share) / f64::from(shares_left),
                    // Of the parts that take a share, only the hunt applies to a command.
                    Subject::Command(_) => 1.0,
                };
                auditor.run_part(part, &scenario, share)?;
            }
            Err(reason) => auditor.parts.push(PartRow {
                name: part,
                verdict: Verdict::Skipped,
                summary: reason.to_string(),
                trials: 0,
                seconds: 0.0,
            }),
        }
        shares_left -= share;
    }
    stop_if_interrupted()?;
    Ok(auditor.conclude(scenario))
}

fn stop_if_interrupted() -> Result<()> {
    ensure!(
        !interrupt::requested(),
        "interrupted before every part had run"
    );
    Ok(())
}

impl Auditor<'_> {
    /// `share` is of the time that is left.
    fn run_part(&mut self, part: AuditPart, scenario: &Scenario, share: f64) -> Result<()> {
        let (started, earlier) = (Instant::now(), self.faults.len());
        let (mut report, schedules) = match part {
            AuditPart::CallTest | AuditPart::Reload => call_both_ways(scenario)?,
            _ => self.hunt(scenario, share)?,
        };
        for (finding, schedule) in std::mem::take(&mut report.findings)
            .into_iter()
            .zip(schedules)
        {
            self.add_fault(part, scenario, finding, schedule);
        }
        self.recheck(part, scenario)?;

        let kinds = self.faults[earlier..].iter().map(|(fault, _)| fault.kind);
        let kinds = kinds.unique().join(", ");
        let (verdict, summary) = match report.partial_search() {
            _ if !kinds.is_empty() => (Verdict::Fault, kinds),
            Some(coverage) => (Verdict::Inconclusive, coverage.in_short()),
            None => (Verdict::Clean, report.conclusion.clone()),
        };
        self.parts.push(PartRow {
            name: part,
            verdict,
            summary,
            trials: report.trials,
            seconds: started.elapsed().as_secs_f64(),
        });
        match &mut self.report {
            Some(first) => {
                first.notes.extend(report.notes);
                first.excused.extend(report.excused);
            }
            None => self.report = Some(report),
        }
        Ok(())
    }

    fn hunt(&self, scenario: &Scenario, share: f64) -> Result<(Report, Schedules)> {
        let report = hunt::search(scenario, &self.settings(share), &self.options.out)?.report;
        let schedules = match &report.details {
            Details::Hunt { faults, .. } => {
                faults.iter().map(|fault| fault.schedule.clone()).collect()
            }
            _ => Vec::new(),
        };
        Ok((report, schedules))
    }

    fn settings(&self, share: f64) -> Settings {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let time = left.mul_f64(share).max(SHORTEST_PART);
        Settings {
            // A hunt may run over by a fifth.
            time: Some(time * 5 / 6),
            trials: None,
            is_strict: self.options.strict,
            seed: self.options.work.seed,
            jobs: self.options.work.jobs(),
            strategies: Strategy::value_variants().into(),
            // A known fault must not hide a new one.
            keep_going: true,
            until_complete: true,
            shard: self.options.work.shard,
            choice: self.options.libraries.choice(),
            known: KnownFaults::default(),
            earlier_holds: Vec::new(),
            state: None,
        }
    }

    fn add_fault(
        &mut self,
        part: AuditPart,
        scenario: &Scenario,
        finding: Finding,
        schedule: Option<Schedule>,
    ) {
        let fault = known::row(part, scenario, &finding, schedule);
        self.faults.push((fault, finding));
    }

    /// Runs the schedules of the baseline's faults that this part has not met again.
    fn recheck(&mut self, part: AuditPart, scenario: &Scenario) -> Result<()> {
        let old = self.baseline.iter().flat_map(|baseline| &baseline.faults);
        for old in old.filter(|old| old.part == part).cloned().collect_vec() {
            if self
                .faults
                .iter()
                .any(|(new, _)| known::is_same_fault(&old, new))
            {
                continue;
            }
            match audit::recheck(scenario, &old)? {
                Recheck::Fails(finding, schedule) => {
                    self.add_fault(part, scenario, *finding, Some(schedule));
                }
                Recheck::Passes => self.gone.push(old.id),
                Recheck::NotReached => {}
            }
        }
        Ok(())
    }

    /// Each fault once, as the part has it that blames the library most surely and forces it. If
    /// the baseline knows it by one of its schedules, that is the one.
    fn distinct_faults(&mut self) -> Vec<(FaultRow, Finding)> {
        let mut faults = std::mem::take(&mut self.faults);
        faults.sort_by_key(|(fault, finding)| {
            let mut old_ones = self.baseline.iter().flat_map(|baseline| &baseline.faults);
            (
                known::may_be_callers_fault(fault.part),
                fault.schedule.is_none(),
                fault.race,
                !old_ones.any(|old| known::is_same_fault(old, fault)),
                finding.replay.is_none(),
            )
        });
        faults
            .into_iter()
            .unique_by(|(fault, _)| fault.id.clone())
            .collect()
    }

    fn conclude(mut self, scenario: &Scenario) -> Report {
        let (mut faults, mut findings): (Vec<FaultRow>, Vec<Finding>) =
            self.distinct_faults().into_iter().unzip();
        if let Some(baseline) = &self.baseline {
            baseline.compare(&mut faults, &self.gone);
        }
        for (fault, finding) in faults.iter().zip(&mut findings) {
            finding.excuse = excuse(fault, &faults, self.options.strict);
        }
        let mut report = self.report.unwrap_or_default();
        report.command = CommandName::Audit;
        report.trials = self.parts.iter().map(|part| part.trials).sum();
        report.headline = match scenario.subject() {
            Subject::Command(words) => format!("audit of {}", super::shell_words(words)),
            Subject::CallTest => {
                format!("audit with up to {}", counted(scenario.threads, "thread"))
            }
        };
        report.conclusion = conclusion(&self.parts, findings.len());
        report.notes = report.notes.into_iter().unique().collect();
        report.findings = findings;
        report.details = Details::Audit(Audit {
            parts: self.parts,
            faults,
        });
        report
    }
}

/// In lockstep, and then crossed if that passes.
fn call_both_ways(scenario: &Scenario) -> Result<(Report, Schedules)> {
    let mut is_crossed = false;
    let mut report = single::run(scenario, is_crossed)?;
    if report.findings.is_empty() && scenario.groups.len() > 1 {
        is_crossed = true;
        let crossed = single::run(scenario, is_crossed)?;
        // The calls may not work in another order, on one thread either.
        if crossed.findings.is_empty() || single::works_in_every_rotation(scenario)? {
            report = crossed;
        }
        report.trials = 2;
    }
    // What strikes every thread alike needs no luck, so a pass of the same run shows it gone.
    let schedule = |finding: &Finding| {
        let is_certain = !finding.race && scenario.subject() == Subject::CallTest;
        is_certain.then(|| single::schedule(scenario, is_crossed))
    };
    let schedules = report.findings.iter().map(schedule).collect();
    Ok((report, schedules))
}

fn excuse(fault: &FaultRow, all: &[FaultRow], is_strict: bool) -> Option<Excuse> {
    let is_known_race = |other: &FaultRow| {
        other.status == Some(Status::Unchanged)
            && other.race
            && !known::may_be_callers_fault(other.part)
    };
    if fault.status == Some(Status::Unchanged) {
        Some(Excuse::InBaseline)
    } else if is_strict {
        None
    } else if known::may_be_callers_fault(fault.part) {
        Some(Excuse::CallerMayBeAtFault)
    } else if fault.race && fault.schedule.is_none() && all.iter().any(is_known_race) {
        Some(Excuse::MayBeKnownRace)
    } else {
        None
    }
}

/// For an audit that passes, in which every finding has an excuse.
fn conclusion(parts: &[PartRow], findings: usize) -> String {
    let mut words = match findings {
        0 => "no fault".to_owned(),
        count => format!(
            "nothing that fails the audit, but {}",
            counted(count, "excused fault")
        ),
    };
    for (verdict, lead) in [
        (Verdict::Inconclusive, "searched in part:"),
        (Verdict::Skipped, "skipped"),
    ] {
        let alike = parts.iter().filter(|part| part.verdict == verdict);
        let names = alike.map(|part| part.name).join(", ");
        if !names.is_empty() {
            words += &format!("; {lead} {names}");
        }
    }
    words
}
