//! `regtest hunt`: search, save a replay file for each fault, and report.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use itertools::Itertools;

use crate::environment::matters;
use crate::finding::{Finding, stable_hash};
use crate::hunt::{self, Explained, Fault, News, Settings, Strategy, schedule_in_words};
use crate::note::Note;
use crate::report::{Bar, CommandName, Details, Report, counted};
use crate::scenario::{Replay, Scenario, locate};
use crate::{cli, interrupt};

const DEFAULT_TIME: Duration = Duration::from_secs(10);

pub fn run(scenario: &Scenario, options: &cli::Hunt) -> Result<Report> {
    ensure!(
        !scenario.is_command() || options.strategy.is_empty(),
        "a command is only repeated; --strategy is for a race"
    );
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
        News::Confirmed(scenario, explained) if explained.is_confirmed() => {
            save(scenario, explained, &folder)
        }
        News::Confirmed(..) => Ok(()),
        News::Progress(progress) => {
            let forcing = if progress.is_forcing {
                "; looking for holds that force it"
            } else {
                ""
            };
            bar.show(
                progress.share,
                format!(
                    "{}, {}{forcing}",
                    counted(progress.trials, "trial"),
                    counted(progress.faults, "fault")
                ),
            );
            Ok(())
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
    report.headline = match scenario.is_command() {
        true => format!("hunt in {}", super::shell_words(&scenario.command)),
        false => format!(
            "hunt with up to {}{}",
            counted(scenario.threads, "thread"),
            super::circumstances(scenario)
        ),
    };
    report.conclusion = format!(
        "no fault in {}, which does not prove that there is no race",
        counted(trials, "trial")
    );
    report.notes.extend(hunted.notes);
    if interrupt::requested() {
        report.notes.push(Note::Interrupted);
    }
    for fault in &hunted.faults {
        report.findings.push(finding(scenario, fault, &folder));
        if !fault.explained.is_confirmed() {
            report.notes.push(Note::NotReproduced {
                id: fault.explained.finding.id.clone(),
            });
        }
    }
    report.details = Details::Hunt {
        coverage: hunted.coverage,
    };
    Ok(report)
}

fn is_race(explained: &Explained) -> bool {
    match explained.schedule.lanes.len() {
        // Of a command, all that we know is whether it always fails.
        0 => explained.rate.is_none_or(|rate| rate.failed < rate.trials),
        threads => threads > 1 || !explained.schedule.holds().is_empty(),
    }
}

fn finding(scenario: &Scenario, fault: &Fault, folder: &Path) -> Finding {
    let explained = &fault.explained;
    let replay = explained
        .is_confirmed()
        .then(|| replay_path(scenario, explained, folder));
    let command = |path: &PathBuf| {
        super::shell_words(&[
            super::program(),
            "replay".into(),
            path.display().to_string(),
        ])
    };
    Finding {
        race: is_race(explained),
        replay_command: replay.as_ref().map(command),
        replay,
        replay_rate: explained.rate,
        rates: fault.rates.clone(),
        schedule: schedule_in_words(&explained.schedule, &explained.outcome),
        ..explained
            .outcome
            .illustrated(&explained.finding, &explained.schedule)
    }
}

/// Equal faults of one target get one name, in any shard; another target's do not overwrite them.
fn replay_path(scenario: &Scenario, explained: &Explained, folder: &Path) -> PathBuf {
    let Scenario {
        libraries,
        groups,
        command,
        preload,
        fault,
        during,
        ..
    } = scenario.clone();
    let target = Scenario {
        libraries,
        groups,
        command,
        preload,
        fault,
        during,
        ..Scenario::default()
    }
    .to_toml()
    .unwrap_or_default();
    folder.join(format!(
        "{}-{:04x}.toml",
        explained.finding.id,
        stable_hash(target.as_bytes()) >> 48
    ))
}

fn save(scenario: &Scenario, explained: &Explained, folder: &Path) -> Result<()> {
    let (Finding { kind, summary, .. }, rate) = (
        explained.finding.clone(),
        explained.rate.context("the fault was not measured")?,
    );
    let replay = Replay {
        kind,
        summary,
        race: is_race(explained),
        reproduced: rate.failed,
        trials: rate.trials,
        schedule: explained.schedule.clone(),
    };
    let mut file = Scenario {
        replay: Some(replay),
        ..scenario.clone()
    };
    // The user's own preloads and tools were part of the trial, so they go with it.
    for (name, value) in std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
    {
        if matters(&name) {
            let is_relative_file = |entry: &str| entry.contains('/') && Path::new(entry).exists();
            let entries = value.split(':').map(|entry| {
                locate(entry, Path::new("."))
                    .ok()
                    .filter(|_| is_relative_file(entry))
                    .unwrap_or(entry.into())
            });
            file.env
                .entry(name)
                .or_insert(entries.format(":").to_string());
        }
    }
    file.write(&replay_path(scenario, explained, folder))
}
