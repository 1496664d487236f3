//! `regtest hunt`: from its options to the settings of a search, and a shard's part of the report.

mod faults;
mod search;

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use itertools::Itertools;

pub use search::search;

use crate::cli;
use crate::finding::hash_in_hex;
use crate::hunt::{Settings, StateFile, Strategy};
use crate::known::KnownFaults;
use crate::report::{Details, JobPart, Report};
use crate::scenario::{Hold, Scenario, Subject};
use crate::tracee::tracing_refused;
use crate::workers::Shard;
use search::Searched;

const DEFAULT_TIME: Duration = Duration::from_secs(10);

pub fn run(scenario: &Scenario, options: &cli::HuntOptions) -> Result<Report> {
    let is_command = scenario.subject() != Subject::CallTest;
    ensure!(
        !is_command
            || options
                .strategy
                .iter()
                .all(|&chosen| chosen == Strategy::Hold),
        "a command starts its own threads, so its only --strategy is hold"
    );
    if let Some(why) = tracing_refused()
        && (options.strategy.contains(&Strategy::Hold) || !options.libraries.within.is_empty())
    {
        bail!("--strategy hold needs ptrace, as does --in, but {why}");
    }
    let settings = Settings {
        time: options
            .time
            .or(options.trials.is_none().then_some(DEFAULT_TIME)),
        trials: options.trials,
        is_strict: options.strict,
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
        choice: options.libraries.choice(),
        known: options
            .baseline
            .as_deref()
            .map(KnownFaults::read)
            .transpose()?
            .unwrap_or_default(),
        earlier_holds: earlier_holds(options),
        state: Some(StateFile {
            path: state_path(scenario, options)?,
            is_resumed: options.resume,
        }),
    };
    let Searched { mut report, builds } = search(scenario, &settings, &options.out)?;
    report.must_be_complete = options.complete;
    if options.work.shard != Shard::WHOLE {
        report.conclusion += &format!("; this is the share of shard {} alone", options.work.shard);
    }
    if options.work.shard != Shard::WHOLE || options.reports.is_some() {
        let whole = format!(
            "{}{} {:?}",
            scenario.to_toml()?,
            settings.seed,
            settings.choice
        );
        report.part = Some(JobPart {
            whole: Some(hash_in_hex(whole)),
            builds: builds.map(hash_in_hex),
            scripts: hash_of_scripts(scenario, &report),
            ..JobPart::of_shard(options.work.shard)
        });
    }
    Ok(report)
}

/// `None` for a partial search, which may not have come to all of them.
fn hash_of_scripts(scenario: &Scenario, report: &Report) -> Option<String> {
    let Details::Hunt { coverage, .. } = &report.details else {
        return None;
    };
    let folder = Path::new(scenario.directory.as_deref()?);
    let paths = coverage.libraries.iter().map(|library| &library.path);
    let scripts = paths.filter(|path| path.ends_with(".py")).sorted();
    // A package's files have names that lead nowhere.
    let texts = scripts.filter_map(|path| std::fs::read(folder.join(path)).ok());
    coverage.complete.then(|| hash_in_hex(texts.concat()))
}

/// Those of the replay file that was given as the scenario, and of the newest ones in `--out`.
fn earlier_holds(options: &cli::HuntOptions) -> Vec<Hold> {
    const MOST_FILES: usize = 16;
    let entries = std::fs::read_dir(&options.out)
        .into_iter()
        .flatten()
        .flatten();
    let saved = entries
        .filter(|entry| entry.path().extension() == Some("toml".as_ref()))
        .filter_map(|entry| {
            let file = entry.metadata().ok().filter(Metadata::is_file)?;
            Some((file.modified().ok()?, entry.path()))
        })
        .k_largest(MOST_FILES)
        .map(|(_, path)| path);
    let given = options.subject.target.scenario.clone();
    let files = given.filter(|path| path.is_file()).into_iter().chain(saved);
    // They only say what to try first, so one that cannot be read costs nothing but time.
    let replays = files.filter_map(|path| Scenario::read(&path).ok()?.replay);
    replays
        .flat_map(|replay| replay.schedule.holds().to_vec())
        .collect()
}

/// Hunts of other targets, and other shards, may share the folder.
fn state_path(scenario: &Scenario, options: &cli::HuntOptions) -> Result<PathBuf> {
    let target = format!("{}{}", scenario.to_toml()?, options.work.shard);
    Ok(options
        .out
        .join(format!(".search-{}.jsonl", hash_in_hex(target))))
}
