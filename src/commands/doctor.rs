//! `regtest doctor`: watch one run, and say why its trace would be empty.

use std::path::Path;

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use crate::checks::Fate;
use crate::doctor;
use crate::environment::Environment;
use crate::finding::Activity;
use crate::journal::Failure;
use crate::lapses::Lapse;
use crate::note::{Note, TrialNote};
use crate::report::{CommandName, Details, JobPart, LibraryRow, PartFile, Report};
use crate::scenario::{Scenario, Schedule, Subject};
use crate::supervise::{Job, Outcome, Runner};
use crate::tracee::tracing_refused;

pub fn claim_file(folder: &Path) -> Result<PartFile> {
    let part = JobPart::of_rank().context(
        "--reports is for one rank of a job, and no launcher has given regtest a rank; \
         start it with srun, mpirun or torchrun, or set WORLD_SIZE and a RANK below it",
    )?;
    PartFile::claim(folder, &part)
}

pub fn run(scenario: &Scenario, shows_output: bool) -> Result<Report> {
    if let Some(why) = tracing_refused() {
        bail!("doctor watches its child with ptrace, but {why}");
    }
    let schedule = Schedule::lockstep(scenario, scenario.threads);
    let mut notes = Vec::new();
    let job = Job {
        watch_start_up: true,
        keep_output: shows_output,
        ..Job::new(&schedule)
    };
    let mut outcome = watch(scenario, job, &mut notes)?;
    outcome.require_use_of_server(scenario)?;
    let missing_tool = outcome.missing_tool.clone().map(Failure::from);
    if let Some(failure) = outcome.failure.clone().or(missing_tool) {
        // The loads are worth seeing most when they fail.
        outcome.findings = vec![failure.as_finding().ok_or(failure)?];
    }
    let findings = outcome.findings.iter();
    let mut findings = findings
        .map(|finding| outcome.illustrated(finding, &schedule))
        .collect();
    let diagnosis = doctor::diagnose(&outcome, &mut findings);

    let mut report = Report::new(CommandName::Doctor, scenario, &outcome.manifest);
    report.trials = 1;
    report.part = JobPart::of_rank();
    report.observe(scenario, &outcome.manifest, &outcome.record);
    report.add_steps(scenario, &outcome.manifest, &outcome.record);
    report.headline = format!("doctor {}", env!("CARGO_PKG_VERSION"));
    report.conclusion = diagnosis.in_short();
    if let Subject::Command(words) = scenario.subject() {
        report.headline += &format!(" on {}", super::shell_words(words));
        let loaded = diagnosis
            .processes
            .iter()
            .flat_map(|process| &process.libraries)
            .unique_by(|library| &library.path);
        report.libraries = loaded
            .map(|library| LibraryRow {
                role: library.role.clone(),
                path: library.path.clone(),
                stand_in: false,
                unloaded: None,
            })
            .collect();
    }
    // The doctor's own account covers these.
    report.notes.retain(|note| {
        !matches!(
            note,
            Note::Trial(TrialNote::NeverLoaded(_)) | Note::NoProfiler | Note::ToolGotNoTable
        )
    });
    report.findings = findings;
    report.notes.extend(notes);
    let history = &outcome.record.history;
    for process in history
        .processes
        .iter()
        .filter(|process| process.is_truncated)
    {
        let program = process.name();
        report.notes.push(Note::StartUpTruncated { program });
    }
    if !diagnosis.unknown_preloads.is_empty() {
        let names = diagnosis.unknown_preloads.clone();
        report.notes.push(Note::UnknownPreloads { names });
    }
    report.notes.extend(outcome.notes());
    report.is_incomplete = outcome.lapses.iter().any(Lapse::hides_start_up);
    if outcome.fate == Fate::CutOff {
        report.notes.push(Note::InterruptedWhileLoading);
    }

    report.timeline = outcome.timeline(&schedule);
    report
        .timeline
        .retain(|span| span.activity != Activity::Registration);
    report.timeline.extend(doctor::timeline(history));
    report.details = Details::Doctor(diagnosis);
    Ok(report)
}

/// Runs the trial, and again where tracing it is what made it fail.
fn watch(scenario: &Scenario, job: Job, notes: &mut Vec<Note>) -> Result<Outcome> {
    const LEAK_OPTIONS: &str = "LSAN_OPTIONS";
    let mut runner = Runner::new(scenario)?;
    let mut outcome = runner.run_despite_failure(job)?;
    if outcome
        .output
        .line_with(&["LeakSanitizer does not work under ptrace"])
        .is_some()
    {
        let mut without_leaks = scenario.clone();
        let options = Environment::of(scenario)?
            .get(LEAK_OPTIONS)
            .unwrap_or_default();
        without_leaks
            .env
            .insert(LEAK_OPTIONS.into(), format!("{options}:detect_leaks=0"));
        runner.switch_to(&without_leaks)?;
        notes.push(Note::LeakSanitizerWatched);
        return runner.run_despite_failure(job);
    }
    if scenario.subject() == Subject::CallTest
        && outcome.failure.is_none()
        && runner.tracing_causes(job.schedule, &outcome)?
    {
        outcome.findings.clear();
        notes.push(Note::TracingChangesOutcome);
    }
    Ok(outcome)
}
