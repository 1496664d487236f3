//! Runs a search with its progress shown, and makes the report of it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::faults::{finding, replay_file, save};
use crate::commands::{circumstances, shell_words};
use crate::finding::Kind;
use crate::hunt::{self, Example, News, Settings};
use crate::journal::Manifest;
use crate::known::KnownFaults;
use crate::note::Note;
use crate::report::{Bar, CommandName, Coverage, Details, FaultRow, Report, Status, counted};
use crate::scenario::{Scenario, Subject};
use crate::startup::History;
use crate::{explain, interrupt};

pub struct Searched {
    pub report: Report,
    /// The build ids in its first run.
    pub builds: Option<String>,
}

pub fn search(scenario: &Scenario, settings: &Settings, out: &Path) -> Result<Searched> {
    let folder = std::path::absolute(out)?;
    check_writable(&folder)?;

    let bar = Bar::new();
    bar.show(0.0, hunt::HuntStage::FirstRuns.to_string());
    // Files that were written along the way, and were not there before.
    let mut early_files = Vec::new();
    let hunted = hunt::hunt(scenario, settings, |news| match news {
        News::Replayable(first_runs, example) => {
            if let Ok(Some((path, file))) = replay_file(first_runs, example, &folder) {
                early_files.extend((!path.exists()).then(|| path.clone()));
                // The final attempt to save it says what went wrong.
                let _ = file.write(&path);
            }
        }
        News::Progress(progress) => {
            let trials = counted(progress.trials, "trial");
            let faults = counted(progress.faults, "fault");
            bar.show(
                progress.share,
                format!("{}; {trials}, {faults}", progress.stage),
            );
        }
    });
    drop(bar);
    let (first_runs, hunted) = match hunted {
        Err(error) if error.is::<interrupt::Interrupted>() => {
            return Ok(interrupted_at_once(scenario, settings));
        }
        hunted => hunted?,
    };

    let (scenario, first_run) = (&first_runs.profile.scenario, &first_runs.outcome);
    let trials: u64 = hunted.coverage.trials.values().sum();
    ensure!(
        trials > 0 || !hunted.faults.is_empty() || interrupt::requested(),
        "no trial finished, since this shard has no work"
    );
    let mut report = Report::new(CommandName::Hunt, scenario, &first_run.manifest);
    report.observe(scenario, &first_run.manifest, &first_run.record);
    let has_passed = hunted.sample.is_some()
        || first_runs.trials.iter().any(|(_, run)| run.has_passed())
        || first_run.has_passed();
    report.timeline = hunted
        .sample
        .unwrap_or_else(|| first_run.timeline(&first_runs.schedule));
    report.trials = trials.max(1);
    report.headline = headline(scenario);
    let trials = counted(trials, "trial");
    report.conclusion = hunted.coverage.conclusion(&trials);
    if !hunted.known.is_empty() {
        report.conclusion = format!(
            "apart from {}, {}",
            counted(hunted.known.len(), "known fault"),
            report.conclusion
        );
    }
    if !has_passed && !settings.known.is_empty() {
        report.conclusion = "no trial got past the known faults, so nothing else was tested".into();
        report.is_incomplete = true;
    }
    if let Some(failure) = hunted.only_in_copies {
        report.conclusion = format!(
            "a forked copy of the command failed ({failure}), and no new process has yet; \
             that may be a race or the fork's doing, so give it more --time"
        );
        report.is_incomplete = true;
    }
    report.excused = hunted.excused;

    for note in hunted.notes {
        if !report.notes.contains(&note) {
            report.notes.push(note);
        }
    }
    if interrupt::requested() {
        report.notes.push(Note::Interrupted);
        report.is_interrupted = true;
    }
    if !hunted.faults.is_empty() && hunt::has_secret_word(scenario) {
        report.notes.push(Note::SecretInCommand);
    }
    for fault in &hunted.faults {
        let replay = save(&first_runs, &fault.example, &folder).unwrap_or_else(|error| {
            let error = format!("{error:#}");
            report.notes.push(Note::NotSaved { error });
            None
        });
        let mut finding = finding(fault, replay);
        let Example {
            schedule, outcome, ..
        } = &fault.example;
        // A further run takes long in a large program, and says less than the accesses do.
        let is_explained = fault.example.names_accesses()
            && !matches!(finding.kind, Kind::Hang | Kind::LostRegistration);
        if !is_explained && explain::is_worth_watching(outcome, &finding) {
            report.notes.extend(explain::by_watching(
                scenario,
                schedule,
                outcome.stall_rules_after(),
                &mut finding,
            )?);
        }
        report.findings.push(finding);
    }
    // The file of a fault that has turned out to be another would only be clutter.
    for path in early_files {
        let mut findings = report.findings.iter();
        if findings.all(|finding| finding.replay.as_ref() != Some(&path)) {
            let _ = std::fs::remove_file(path);
        }
    }
    let new = hunted
        .faults
        .iter()
        .map(|fault| fault.example.row(scenario));
    report.details = Details::Hunt {
        coverage: hunted.coverage,
        faults: with_statuses(new.collect(), hunted.known, &settings.known),
    };
    Ok(Searched {
        report,
        builds: Some(build_ids(&first_run.record.history)),
    })
}

/// The folder is made only when there is a file to put in it.
fn check_writable(folder: &Path) -> Result<()> {
    let nearest = folder
        .ancestors()
        .find(|path| path.exists())
        .unwrap_or(folder);
    tempfile::tempfile_in(nearest).with_context(|| {
        format!(
            "cannot write replay files to {}; choose another --out",
            folder.display()
        )
    })?;
    Ok(())
}

/// `met` are those of the `known` faults that the hunt has come upon.
fn with_statuses(
    mut new: Vec<FaultRow>,
    mut met: Vec<FaultRow>,
    known: &KnownFaults,
) -> Vec<FaultRow> {
    if !known.is_empty() {
        new.iter_mut()
            .for_each(|fault| fault.status = Some(Status::New));
        known.compare(&mut met, &[]);
        new.extend(met);
    }
    new
}

fn build_ids(history: &History) -> String {
    let modules = history
        .modules()
        .filter(|module| !module.is_infrastructure());
    modules
        .map(|module| module.build_id())
        .sorted()
        .dedup()
        .join(" ")
}

fn headline(scenario: &Scenario) -> String {
    match scenario.subject() {
        Subject::Command(words) => format!("hunt in {}", shell_words(words)),
        Subject::CallTest => format!(
            "hunt with up to {}{}",
            counted(scenario.threads, "thread"),
            circumstances(scenario)
        ),
    }
}

fn interrupted_at_once(scenario: &Scenario, settings: &Settings) -> Searched {
    let coverage = Coverage {
        seed: settings.seed,
        ..Coverage::default()
    };
    let report = Report {
        headline: headline(scenario),
        conclusion:
            "nothing was forced, since the hunt was interrupted before its first trial ended".into(),
        notes: vec![Note::Interrupted],
        is_interrupted: true,
        details: Details::Hunt {
            coverage,
            faults: Vec::new(),
        },
        ..Report::new(CommandName::Hunt, scenario, &Manifest::default())
    };
    Searched {
        report,
        builds: None,
    }
}
