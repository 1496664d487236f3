//! `regtest hunt`: search, save a replay file for each fault, and report.

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use itertools::Itertools;

use crate::environment::matters;
use crate::finding::{Finding, Kind, stable_hash};
use crate::hunt::{
    self, Baseline, Cause, Example, Fault, News, Settings, StateFile, Strategy, schedule_in_words,
};
use crate::journal::Manifest;
use crate::known::KnownFaults;
use crate::note::Note;
use crate::report::{Bar, CommandName, Coverage, Details, JobPart, Report, Status, counted};
use crate::scenario::{Hold, Replay, Scenario, Schedule, Subject};
use crate::tracee::tracing_refused;
use crate::workers::Shard;
use crate::{cli, explain, interrupt, replay};

const DEFAULT_TIME: Duration = Duration::from_secs(10);

pub fn run(scenario: &Scenario, options: &cli::Hunt) -> Result<Report> {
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
    let Searched {
        mut report, builds, ..
    } = search(scenario, &settings, &options.out)?;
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
            whole: Some(format!("{:016x}", stable_hash(whole.as_bytes()))),
            builds,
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
    coverage
        .complete
        .then(|| format!("{:016x}", stable_hash(&texts.concat())))
}

/// Those of the replay file that was given as the scenario, and of the newest ones in `--out`.
fn earlier_holds(options: &cli::Hunt) -> Vec<Hold> {
    const MOST_FILES: usize = 16;
    let entries = std::fs::read_dir(&options.out)
        .into_iter()
        .flatten()
        .flatten();
    let saved = entries
        .filter(|entry| entry.path().extension() == Some("toml".as_ref()))
        .filter_map(|entry| {
            Some((
                entry
                    .metadata()
                    .ok()
                    .filter(Metadata::is_file)?
                    .modified()
                    .ok()?,
                entry.path(),
            ))
        })
        .k_largest(MOST_FILES)
        .map(|(_, path)| path);
    let files = options
        .subject
        .target
        .scenario
        .clone()
        .into_iter()
        .filter(|path| path.is_file())
        .chain(saved);
    // They only say what to try first, so one that cannot be read costs nothing but time.
    let replays = files.filter_map(|path| Scenario::read(&path).ok()?.replay);
    replays
        .flat_map(|replay| replay.schedule.holds().to_vec())
        .collect()
}

/// Hunts of other targets, and other shards, may share the folder.
fn state_path(scenario: &Scenario, options: &cli::Hunt) -> Result<PathBuf> {
    let target = format!("{}{}", scenario.to_toml()?, options.work.shard);
    Ok(options.out.join(format!(
        ".search-{:016x}.jsonl",
        stable_hash(target.as_bytes())
    )))
}

pub struct Searched {
    pub report: Report,
    /// For each finding, the schedule that forces it, if any.
    pub schedules: Vec<Option<Schedule>>,
    /// A hash of the build ids in its first run.
    pub builds: Option<String>,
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
    bar.show(0.0, hunt::Stage::FirstRuns.to_string());
    // Files that were written along the way, and were not there before.
    let mut early_files = Vec::new();
    let hunted = hunt::hunt(scenario, settings, |news| match news {
        // The final attempt to save it says what went wrong.
        News::Replayable(baseline, example) => {
            if let Ok(Some((path, file))) = replay_file(baseline, example, &folder) {
                early_files.extend((!path.exists()).then(|| path.clone()));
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

    let (scenario, baseline) = (&first_runs.profile.scenario, &first_runs.outcome);
    let trials: u64 = hunted.coverage.trials.values().sum();
    ensure!(
        trials > 0 || !hunted.faults.is_empty() || interrupt::requested(),
        "no trial finished, since this shard has no work"
    );
    let mut report = Report::new(CommandName::Hunt, scenario, &baseline.manifest);
    report.observe(scenario, &baseline.manifest, &baseline.record);
    let has_passed = hunted.sample.is_some()
        || first_runs.trials.iter().any(|(_, run)| run.has_passed())
        || baseline.has_passed();
    report.timeline = hunted
        .sample
        .unwrap_or_else(|| baseline.timeline(&first_runs.schedule));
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
    if !has_passed && !settings.known.faults.is_empty() {
        report.conclusion = "no trial got past the known faults, so nothing else was tested".into();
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
        let (
            mut finding,
            Example {
                schedule, outcome, ..
            },
        ) = (finding(fault, replay), &fault.example);
        // A further run takes long in a large program, and says less than the accesses do.
        let is_known = fault.example.names_accesses()
            && !matches!(finding.kind, Kind::Hang | Kind::LostRegistration);
        if !is_known && explain::is_worth_watching(outcome, &finding) {
            report.notes.extend(explain::by_watching(
                scenario,
                schedule,
                outcome.stall_rules_after(),
                &mut finding,
            )?);
        }
        report.findings.push(finding);
    }
    early_files.retain(|path| {
        report
            .findings
            .iter()
            .all(|finding| finding.replay.as_ref() != Some(path))
    });
    // It is of a fault that has been found to be another, and only clutter if it stays.
    early_files
        .iter()
        .for_each(|path| _ = std::fs::remove_file(path));
    let mut faults = hunted
        .faults
        .iter()
        .map(|fault| fault.example.row(scenario))
        .collect_vec();
    let schedules = faults.iter().map(|fault| fault.schedule.clone()).collect();
    if !settings.known.faults.is_empty() {
        let new = faults.len();
        faults.extend(hunted.known);
        settings.known.compare(&mut faults, &[]);
        faults[..new]
            .iter_mut()
            .for_each(|fault| fault.status = Some(Status::New));
    }
    report.details = Details::Hunt {
        coverage: hunted.coverage,
        faults,
    };
    let modules = baseline
        .record
        .history
        .modules()
        .filter(|module| !module.is_infrastructure());
    let builds = modules
        .map(|module| module.build_id())
        .sorted()
        .dedup()
        .join(" ");
    Ok(Searched {
        report,
        builds: Some(format!("{:016x}", stable_hash(builds.as_bytes()))),
        schedules,
    })
}

fn headline(scenario: &Scenario) -> String {
    match scenario.subject() {
        Subject::Command(words) => format!("hunt in {}", super::shell_words(words)),
        Subject::CallTest => format!(
            "hunt with up to {}{}",
            counted(scenario.threads, "thread"),
            super::circumstances(scenario)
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
        schedules: Vec::new(),
        builds: None,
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
    if let Some(cause) = example
        .cause
        .as_ref()
        .filter(|_| example.schedule.is_of_command())
    {
        let trace = &cause.trial.trace;
        for (position, thread, _) in trace.catches() {
            let stack = trace.stacks.get(&position);
            shown.stacks.extend(
                stack.map(|stack| stack.shown(trace.actor(thread).to_string(), "was held here")),
            );
        }
    }
    Finding {
        cause: cause(example),
        replay_command: replay.as_ref().map(command),
        replay,
        replay_rate: example.rate,
        rates: fault.rates.clone(),
        schedule: schedule_in_words(&example.schedule, example.shown()),
        ..example.identified(shown)
    }
}

/// What the holds showed of the data, with what the trial itself shows of a hang or a hand-over.
fn cause(example: &Example) -> Option<String> {
    let of_data = example.cause.as_ref().and_then(Cause::text);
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
    replay::remember_builds(&example.schedule);
    let file = replay_file(baseline, example, folder)?;
    file.map(|(path, file)| file.write(&path).map(|()| path))
        .transpose()
}

fn replay_file(
    baseline: &Baseline,
    example: &Example,
    folder: &Path,
) -> Result<Option<(PathBuf, Scenario)>> {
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
        race: example.is_race(),
        reproduced: rate.failed,
        trials: rate.trials,
        withheld,
        holds: Some(example.schedule.holds().len()),
        schedule: replay::anchored(&example.schedule),
    });
    Ok(Some((path, file)))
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
