//! Answers "why is my trace empty?" from the start-up of each process.
//!
//! The checks have judged the hand-overs already, as in any run. What is here needs the whole start-up.

mod copies;
mod crashes;
mod endings;
mod events;
mod family;
mod forks;
mod nvidia;
mod rocm;
mod settings;
mod tools;

use itertools::Itertools;

pub use events::timeline;

use crate::checks::Fate;
use crate::finding::{Finding, Kind};
use crate::note::Warning;
use crate::report::{Diagnosis, ProcessRow};
use crate::startup::{History, Process, What};
use crate::supervise::Outcome;

#[derive(Default)]
struct Conclusions {
    findings: Vec<Finding>,
    warnings: Vec<Warning>,
}

/// `findings` are the run's own. They get their causes, and those of the start-up join them.
pub fn diagnose(outcome: &Outcome, findings: &mut Vec<Finding>) -> Diagnosis {
    let history = &outcome.record.history;
    let mut conclusions = Conclusions::default();
    let mut processes = Vec::new();
    for (position, process) in history.processes.iter().enumerate() {
        tools::examine(history, process, &mut conclusions);
        rocm::examine(history, process, &mut conclusions);
        nvidia::examine(process, &mut conclusions);
        settings::examine(history, process, &mut conclusions);
        endings::examine(history, process, &mut conclusions);
        let sightings = copies::sightings(process);
        let has_news = sightings.iter().any(|sighting| sighting.is_own);
        if has_news {
            copies::examine(process, &sightings, &mut conclusions);
        }
        if position == 0 || has_news || uses_a_runtime(process) {
            processes.push(ProcessRow {
                pid: process.pid,
                program: process.program.clone(),
                variables: process.variables.clone(),
                libraries: sightings.iter().map(copies::row).collect(),
                timeline: events::story(history, process),
            });
        }
    }
    if let Some(warning) = left_behind(outcome) {
        // One of those might yet have asked for the tool.
        let warnings = &mut conclusions.warnings;
        warnings.retain(|warning| !matches!(warning, Warning::ToolNeverLoaded { .. }));
        warnings.insert(0, warning);
    }
    crashes::explain(outcome, findings);
    forks::explain(outcome, findings, &mut conclusions);

    // A tool that fails to load is why rocprofiler-sdk aborts, so those of the start-up lead.
    let all = conclusions.findings.into_iter().chain(findings.drain(..));
    let (duplicates, others): (Vec<Finding>, Vec<Finding>) = all
        .unique_by(|finding| finding.id.clone())
        .partition(|finding| finding.kind == Kind::DuplicateLibrary);
    *findings = [others, duplicates].concat();
    Diagnosis {
        processes,
        profilers: profilers(history),
        has_listener: history.has_listener(),
        warnings: conclusions.warnings.into_iter().unique().collect(),
        events: events::rows(history),
        output: outcome.output.whole(),
    }
}

/// The processes that were ended because the command had, unless a profiler has attached elsewhere.
fn left_behind(outcome: &Outcome) -> Option<Warning> {
    let history = &outcome.record.history;
    if !matches!(outcome.fate, Fate::Exited(_)) || !history.profilers().is_empty() {
        return None;
    }
    let latest = history
        .processes
        .iter()
        .rev()
        .unique_by(|process| process.pid);
    let running = latest.filter(|process| process.status().is_none());
    let programs = running.map(Process::name).unique().collect_vec();
    // A race is let go of early under LeakSanitizer, and its end is then not recorded.
    let has_seen_an_end = history
        .processes
        .iter()
        .any(|process| process.status().is_some());
    (has_seen_an_end && !programs.is_empty()).then_some(Warning::LeftBehind { programs })
}

fn profilers(history: &History) -> Vec<String> {
    let libraries = history.profilers().into_iter();
    libraries.map(|library| library.label.clone()).collect()
}

fn uses_a_runtime(process: &Process) -> bool {
    process.own_events().iter().any(|event| {
        matches!(
            event.what,
            What::Call { .. }
                | What::Register { .. }
                | What::NvtxStart { .. }
                | What::Attach { .. }
        )
    })
}
