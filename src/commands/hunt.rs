//! `regtest hunt`: search, save a replay file for each fault, and report.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use crate::environment::matters;
use crate::finding::{Finding, Kind, stable_hash};
use crate::hunt::{self, Baseline, Example, Fault, News, Settings, Strategy, schedule_in_words};
use crate::note::Note;
use crate::report::{Bar, CommandName, Details, Report, counted};
use crate::scenario::{Replay, Scenario, Schedule, Subject};
use crate::tracee::tracing_refused;
use crate::{cli, interrupt, replay};

const DEFAULT_TIME: Duration = Duration::from_secs(10);

pub fn run(scenario: &Scenario, options: &cli::Hunt) -> Result<Report> {
    let is_command = scenario.subject() != Subject::Race;
    ensure!(
        !is_command
            || options
                .strategy
                .iter()
                .all(|&chosen| chosen == Strategy::Hold),
        "a command starts its own threads, so its only --strategy is hold"
    );
    ensure!(
        is_command || options.within.is_empty(),
        "--in is for a command; in a race, every library that the calls enter is searched"
    );
    if let Some(why) = tracing_refused()
        && (options.strategy.contains(&Strategy::Hold) || !options.within.is_empty())
    {
        bail!(
            "--strategy hold needs ptrace, as does --in, and that is refused here ({why}); \
             in a container, allow SYS_PTRACE"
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
        only: options.within.clone(),
    };
    let mut report = search(scenario, &settings, &options.out)?.report;
    report.must_be_complete = options.complete;
    Ok(report)
}

pub struct Searched {
    pub report: Report,
    /// For each finding, the schedule that forces it, if any.
    pub schedules: Vec<Option<Schedule>>,
}

pub fn search(scenario: &Scenario, settings: &Settings, out: &Path) -> Result<Searched> {
    let folder = std::path::absolute(out)?;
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
    let hunted = hunt::hunt(scenario, settings, |news| match news {
        // The final attempt to save it says what went wrong.
        News::Confirmed(baseline, example) => _ = save(baseline, example, &folder),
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
    for note in hunted.notes {
        if !report.notes.contains(&note) {
            report.notes.push(note);
        }
    }
    if interrupt::requested() {
        report.notes.push(Note::Interrupted);
    }
    if !hunted.faults.is_empty() && hunt::has_secret_word(scenario) {
        report.notes.push(Note::SecretInCommand);
    }
    for fault in &hunted.faults {
        let replay = save(&hunted.baseline, &fault.example, &folder).unwrap_or_else(|error| {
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
    let schedules = hunted.faults.iter().map(|Fault { example, .. }| {
        let is_forced = example.is_steady() && (example.is_forced() || !is_race(example));
        is_forced.then(|| replay::anchored(&example.schedule))
    });
    Ok(Searched {
        report,
        schedules: schedules.collect(),
    })
}

fn is_race(example: &Example) -> bool {
    match example.schedule.lanes.len() {
        _ if example.outcome.is_refused_overlap(&example.finding) => true,
        // Of a command with no hold, all that we know is whether it always fails.
        _ if example.schedule.is_free_command() => {
            example.rate.is_none_or(|rate| rate.failed < rate.trials)
        }
        threads => threads != 1 || !example.schedule.holds().is_empty(),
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
    let mut shown = example
        .shown()
        .illustrated(&example.finding, &example.schedule);
    let told = example.cause.iter().flat_map(|cause| &cause.trial);
    let holds = told.flat_map(|trial| &trial.holds);
    shown
        .stacks
        .extend(holds.filter_map(|held| held.catch()?.stack()));
    Finding {
        id: example.id(),
        cause: cause(example),
        race: is_race(example),
        replay_command: replay.as_ref().map(command),
        replay,
        replay_rate: example.rate,
        rates: fault.rates.clone(),
        schedule: schedule_in_words(&example.schedule, example.shown()),
        ..shown
    }
}

/// What the holds showed of the data, with what the trial itself shows of a hang or a hand-over.
fn cause(example: &Example) -> Option<String> {
    let of_data = example.cause.as_ref().map(|cause| cause.text.clone());
    match (of_data, example.shown().cause_of(&example.finding)) {
        (Some(data), Some(hang)) if example.finding.kind == Kind::Hang => {
            Some(format!("{data} Then {hang}"))
        }
        (Some(data), Some(hand_over)) => Some(format!("{hand_over} {data}")),
        (data, other) => data.or(other),
    }
}

/// Writes the replay file of a fault that has come back in a new process, and gives its path.
fn save(baseline: &Baseline, example: &Example, folder: &Path) -> Result<Option<PathBuf>> {
    let Some(rate) = example.rate.filter(|rate| rate.failed > 0) else {
        return Ok(None);
    };
    let (mut file, withheld) = baseline.scenario_to_save();
    let hash = target_hash(&file, &baseline.profile.scenario)?;
    let path = folder.join(format!("{}-{hash:04x}.toml", example.id()));
    file.replay = Some(Replay {
        kind: example.finding.kind,
        summary: example.finding.summary.clone(),
        cause: cause(example),
        race: is_race(example),
        reproduced: rate.failed,
        trials: rate.trials,
        withheld,
        schedule: replay::anchored(&example.schedule),
    });
    file.write(&path)?;
    Ok(Some(path))
}

/// Equal faults of one target get one name, in any shard; another target's do not overwrite them.
fn target_hash(scenario: &Scenario, given: &Scenario) -> Result<u64> {
    let defaults = Scenario::default();
    let mut target = Scenario {
        threads: defaults.threads,
        timeout: defaults.timeout,
        ..scenario.clone()
    };
    // The machines that shards run on differ in the rest.
    target
        .env
        .retain(|name, _| matters(name) || given.env.contains_key(name));
    let hash = stable_hash(target.to_toml()?.as_bytes());
    Ok((hash ^ hash >> 16 ^ hash >> 32 ^ hash >> 48) & 0xffff)
}
