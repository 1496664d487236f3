//! Answers "why is my trace empty?" from the start-up of each process.
//!
//! The checks have judged the hand-overs already, as in any run. What is here needs the whole start-up.

mod contexts;
mod copies;
mod endings;
mod events;
mod nvidia;
mod rocm;
mod settings;
mod tools;

use itertools::Itertools;

pub use events::timeline;

use crate::checks::Fate;
use crate::elf::Module;
use crate::explain;
use crate::finding::{Finding, Kind};
use crate::note::Warning;
use crate::report::{Diagnosis, ProcessRow};
use crate::startup::{Happening, History, ProcessHistory};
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
        let libraries = copies::loaded(process);
        let has_own_library = libraries.iter().any(|library| library.is_own);
        if has_own_library {
            copies::examine(process, &libraries, &mut conclusions);
        }
        if position == 0 || has_own_library || uses_a_runtime(process) {
            processes.push(ProcessRow {
                pid: process.pid,
                program: process.program.clone(),
                variables: process.variables.clone(),
                libraries: libraries.iter().map(copies::row).collect(),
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
    conclusions.warnings.extend(contexts::examine(history));
    conclusions.warnings.extend(endings::shared_output(history));
    explain_all(outcome, findings, &mut conclusions);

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
        losses: conclusions
            .warnings
            .iter()
            .filter_map(Warning::loss)
            .unique()
            .collect(),
        unknown_preloads: history
            .processes
            .iter()
            .flat_map(endings::unknown_preloads)
            .map(Module::name)
            .unique()
            .collect(),
        warnings: conclusions.warnings.into_iter().unique().collect(),
        events: events::rows(history),
        output: outcome.output.whole(),
    }
}

/// What is a cause needs no warning, and a failure without one gets all that may bear on it.
fn explain_all(outcome: &Outcome, findings: &mut [Finding], conclusions: &mut Conclusions) {
    for finding in findings.iter_mut().chain(&mut conclusions.findings) {
        explain::explain(outcome, finding);
    }
    let warnings = &mut conclusions.warnings;
    warnings.extend(explain::survived_failure(outcome));
    warnings.extend(explain::older_copies(outcome));
    if findings.iter().any(|finding| finding.cause.is_none()) {
        warnings.extend(explain::misbound(outcome));
    }
    let causes = findings
        .iter()
        .chain(&conclusions.findings)
        .filter_map(|finding| finding.cause.as_deref())
        .join(" ");
    let copied = explain::copied_family(outcome);
    warnings.retain(|warning| match warning {
        Warning::OlderCopy { cause } => !causes.contains(cause),
        Warning::TwoCopies { name, .. } => Some(name.as_str()) != copied,
        _ => true,
    });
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
    let programs = running.map(ProcessHistory::name).unique().collect_vec();
    // A call test is let go of early under LeakSanitizer, and its end is then not recorded.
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

fn uses_a_runtime(process: &ProcessHistory) -> bool {
    process.own_events().iter().any(|event| {
        matches!(
            event.what,
            Happening::Call { .. }
                | Happening::Register { .. }
                | Happening::NvtxStart { .. }
                | Happening::Attach { .. }
        )
    })
}
