//! `regtest hunt`: search, save a replay file for each fault, and report.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use itertools::Itertools;

use crate::environment::matters;
use crate::finding::{Finding, stable_hash};
use crate::hunt::{self, Example, Fault, News, Settings, Strategy, schedule_in_words};
use crate::note::Note;
use crate::report::{Bar, CommandName, Details, Report, counted};
use crate::scenario::{Replay, Scenario, Subject, locate};
use crate::tracee::tracing_refused;
use crate::{cli, interrupt};

const DEFAULT_TIME: Duration = Duration::from_secs(10);

pub fn run(scenario: &Scenario, options: &cli::Hunt) -> Result<Report> {
    ensure!(
        scenario.subject() == Subject::Race || options.strategy.is_empty(),
        "a command is only repeated; --strategy is for a race"
    );
    if let Some(why) = tracing_refused()
        && options.strategy.contains(&Strategy::Hold)
    {
        bail!(
            "--strategy hold needs ptrace, which is refused here ({why}); in a container, allow SYS_PTRACE"
        );
    }
    let settings = Settings {
        time: options
            .time
            .or(options.trials.is_none().then_some(DEFAULT_TIME)),
        trials: options.trials,
        extra_time: options.time.unwrap_or(DEFAULT_TIME),
        seed: options.work.seed,
        jobs: options.work.jobs(),
        strategies: Strategy::value_variants()
            .iter()
            .copied()
            .filter(|strategy| options.strategy.is_empty() || options.strategy.contains(strategy))
            .collect(),
        keep_going: options.keep_going,
        until_complete: options.complete,
        shard: options.work.shard,
    };
    let folder = std::path::absolute(&options.out)?;
    let nearest = folder
        .ancestors()
        .find(|path| path.exists())
        .unwrap_or(&folder);
    tempfile::tempfile_in(nearest).with_context(|| {
        format!(
            "cannot write replay files to {}; choose another --out",
            folder.display()
        )
    })?;

    let bar = Bar::new();
    let hunted = hunt::hunt(scenario, &settings, |news| match news {
        // The final attempt to save it says what went wrong.
        News::Confirmed(scenario, example) => _ = save(scenario, example, &folder),
        News::Progress(progress) => {
            let trials = counted(progress.trials, "trial");
            let mut message = format!("{trials}, {}", counted(progress.faults, "fault"));
            if progress.is_forcing {
                message += "; looking for holds that force it";
            }
            bar.show(progress.share, message);
        }
    })?;
    drop(bar);

    let (scenario, baseline) = (&hunted.baseline.profile.scenario, &hunted.baseline.outcome);
    let trials: u64 = hunted.coverage.trials.values().sum();
    ensure!(
        trials > 0 || !hunted.faults.is_empty(),
        "no race trial finished: the hunt was interrupted, or this shard has no work"
    );
    let mut report = Report::new(CommandName::Hunt, scenario, &baseline.manifest);
    report.observe(scenario, &baseline.manifest, &baseline.record);
    report.timeline = hunted
        .sample
        .unwrap_or_else(|| baseline.timeline(&hunted.baseline.schedule));
    report.trials = trials.max(1);
    report.headline = match scenario.subject() {
        Subject::Command(words) => format!("hunt in {}", super::shell_words(words)),
        Subject::Race => format!(
            "hunt with up to {}{}",
            counted(scenario.threads, "thread"),
            super::circumstances(scenario)
        ),
    };
    let trials = counted(trials, "trial");
    report.conclusion = format!("no fault in {trials}; {}", hunted.coverage.worth());
    if !hunted.coverage.complete {
        report.conclusion += "; that does not prove that there is no race";
    }
    report.must_be_complete = options.complete;
    report.notes.extend(hunted.notes);
    if interrupt::requested() {
        report.notes.push(Note::Interrupted);
    }
    for fault in &hunted.faults {
        let replay = save(scenario, &fault.example, &folder).unwrap_or_else(|error| {
            let error = format!("{error:#}");
            report.notes.push(Note::NotSaved { error });
            None
        });
        report.findings.push(finding(fault, replay));
        if !fault.example.is_confirmed() {
            let id = fault.example.finding.id.clone();
            report.notes.push(Note::NotReproduced { id });
        }
    }
    report.details = Details::Hunt {
        coverage: hunted.coverage,
    };
    Ok(report)
}

fn is_race(example: &Example) -> bool {
    match example.schedule.lanes.len() {
        // Of a command, all that we know is whether it always fails.
        0 => example.rate.is_none_or(|rate| rate.failed < rate.trials),
        threads => threads > 1 || !example.schedule.holds().is_empty(),
    }
}

fn finding(fault: &Fault, replay: Option<PathBuf>) -> Finding {
    let example = &fault.example;
    let command = |path: &PathBuf| {
        super::shell_words(&[
            super::program(),
            "replay".into(),
            path.display().to_string(),
        ])
    };
    let shown = example
        .outcome
        .illustrated(&example.finding, &example.schedule);
    let causes = example
        .cause
        .iter()
        .map(|cause| &cause.text)
        .chain(&shown.cause);
    Finding {
        id: example.id(),
        cause: causes
            .cloned()
            .reduce(|first, second| format!("{first} Then {second}")),
        race: is_race(example),
        replay_command: replay.as_ref().map(command),
        replay,
        replay_rate: example.rate,
        rates: fault.rates.clone(),
        schedule: schedule_in_words(&example.schedule, &example.outcome),
        ..shown
    }
}

/// Writes the replay file of a fault that has come back in a new process, and gives its path.
fn save(scenario: &Scenario, example: &Example, folder: &Path) -> Result<Option<PathBuf>> {
    let Some(rate) = example.rate.filter(|rate| rate.failed > 0) else {
        return Ok(None);
    };
    let mut file = with_inherited_variables(scenario);
    let path = folder.join(format!("{}-{:04x}.toml", example.id(), target_hash(&file)?));
    file.replay = Some(Replay {
        kind: example.finding.kind,
        summary: example.finding.summary.clone(),
        race: is_race(example),
        reproduced: rate.failed,
        trials: rate.trials,
        schedule: example.schedule.clone(),
    });
    file.write(&path)?;
    Ok(Some(path))
}

/// Equal faults of one target get one name, in any shard; another target's do not overwrite them.
fn target_hash(scenario: &Scenario) -> Result<u64> {
    let defaults = Scenario::default();
    let target = Scenario {
        threads: defaults.threads,
        timeout: defaults.timeout,
        ..scenario.clone()
    };
    let hash = stable_hash(target.to_toml()?.as_bytes());
    Ok((hash ^ hash >> 16 ^ hash >> 32 ^ hash >> 48) & 0xffff)
}

/// The user's own preloads and tools were part of the trial, so they go with it.
fn with_inherited_variables(scenario: &Scenario) -> Scenario {
    let absolute = |entry: &str| {
        let is_file = entry.contains('/') && Path::new(entry).exists();
        match locate(entry, Path::new(".")) {
            Ok(path) if is_file => path,
            _ => entry.to_owned(),
        }
    };
    let mut scenario = scenario.clone();
    for (name, value) in std::env::vars_os() {
        if let (Some(name), Some(value)) = (name.to_str(), value.to_str())
            && matters(name)
        {
            let value = value.split(':').map(absolute).join(":");
            scenario.env.entry(name.into()).or_insert(value);
        }
    }
    scenario
}
