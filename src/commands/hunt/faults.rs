//! Each fault of a hunt as a finding, and as a replay file.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::commands::{program, shell_words};
use crate::environment::matters;
use crate::finding::{Finding, Kind, stable_hash};
use crate::hunt::{Cause, Example, Fault, FirstRuns, schedule_in_words};
use crate::replay;
use crate::scenario::{Replay, Scenario};

pub fn finding(fault: &Fault, replay: Option<PathBuf>) -> Finding {
    let example = &fault.example;
    let command =
        |path: &PathBuf| shell_words(&[program(), "replay".into(), path.display().to_string()]);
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
pub fn save(first_runs: &FirstRuns, example: &Example, folder: &Path) -> Result<Option<PathBuf>> {
    replay::remember_builds(&example.schedule);
    let file = replay_file(first_runs, example, folder)?;
    file.map(|(path, file)| file.write(&path).map(|()| path))
        .transpose()
}

pub fn replay_file(
    first_runs: &FirstRuns,
    example: &Example,
    folder: &Path,
) -> Result<Option<(PathBuf, Scenario)>> {
    let Some(rate) = example.rate.filter(|rate| rate.failed > 0) else {
        return Ok(None);
    };
    let (mut file, withheld) = first_runs.scenario_to_save();
    let hash = target_hash(&file, &first_runs.profile.scenario)?;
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
