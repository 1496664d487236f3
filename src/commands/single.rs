//! One call test in a child, for a check that needs another process and for an audit.

use anyhow::{Result, ensure};

use crate::checks::Fate;
use crate::explain;
use crate::journal::{Manifest, Record};
use crate::note::Note;
use crate::report::{CommandName, Report, counted};
use crate::scenario::{Scenario, Schedule, Subject};
use crate::supervise::{Job, Runner};

/// About as long as a small profiler takes over a table, which is the window that real faults need.
pub const PROBE_DWELL_US: u32 = 1000;

pub fn schedule(scenario: &Scenario, is_crossed: bool) -> Schedule {
    if is_crossed && scenario.subject() == Subject::CallTest {
        Schedule::crossed(scenario, scenario.threads)
    } else {
        Schedule::lockstep(scenario, scenario.threads)
    }
}

/// The report of one call test, with no steps or findings yet.
pub fn new_report(
    scenario: &Scenario,
    is_crossed: bool,
    manifest: &Manifest,
    record: &Record,
) -> Report {
    let manner = if is_crossed { "crossed" } else { "in lockstep" };
    let threads = counted(scenario.threads, "thread");
    let call_tests = counted(record.finished_cycles + 1, "call test");
    Report {
        trials: 1,
        headline: format!("{threads} {manner}{}", super::circumstances(scenario)),
        conclusion: format!("no fault in {call_tests}"),
        ..Report::new(CommandName::CallTest, scenario, manifest)
    }
}

pub fn run(scenario: &Scenario, is_crossed: bool) -> Result<Report> {
    let schedule = schedule(scenario, is_crossed);
    let job = Job {
        probe_dwell_us: PROBE_DWELL_US,
        ..Job::new(&schedule)
    };
    let mut runner = Runner::new(scenario)?;
    let mut outcome = runner.run(job)?;
    let mut notes = Vec::new();
    if runner.tracing_causes(&schedule, &outcome)? {
        runner.traced = false;
        outcome = runner.run(job)?;
        notes.push(Note::TracingChangesOutcome);
    }
    ensure!(
        outcome.fate != Fate::CutOff,
        "interrupted before the call test ended"
    );
    if let Some(missing) = outcome.missing_tool.clone() {
        return Err(missing.into());
    }
    let mut report = new_report(scenario, is_crossed, &outcome.manifest, &outcome.record);
    report.add_steps(scenario, &outcome.manifest, &outcome.record);
    report.observe(scenario, &outcome.manifest, &outcome.record);
    report.notes.extend(notes);
    for finding in &outcome.findings {
        let mut finding = outcome.illustrated(finding, &schedule);
        if explain::is_worth_watching(&outcome, &finding) {
            report.notes.extend(explain::by_watching(
                scenario,
                &schedule,
                outcome.stall_rules_after(),
                &mut finding,
            )?);
        }
        report.findings.push(finding);
    }
    Ok(report)
}

/// Whether one thread can make the calls in each of the orders that crossed threads have.
pub fn works_in_every_rotation(scenario: &Scenario) -> Result<bool> {
    let mut runner = Runner::new(scenario)?;
    for places in 1..scenario.groups.len().min(scenario.threads) {
        let schedule = Schedule::solo(scenario.rotated_order(places));
        if !runner.run(Job::new(&schedule))?.findings.is_empty() {
            return Ok(false);
        }
    }
    Ok(true)
}
