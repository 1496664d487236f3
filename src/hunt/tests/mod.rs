//! Tests of the model, the planner and the judge. None starts a process.

mod crashes;
mod delays;
mod exhaustive;
mod failures;
mod judge;
mod machine;
mod meetings;
mod model;
mod pool;
mod program;
mod recordings;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::Budget;
use super::example::Example;
use super::first_runs::FirstRuns;
use super::judge::{Background, FailedTrial, Judge, JudgeMessage, Judgement};
use super::plan::Planner;
use super::settings::{Settings, Strategy};
use super::trial::{Lab, Trial};
use crate::checks::Fate;
use crate::scenario::{Scenario, Schedule};
use crate::supervise::Location;
use crate::supervise::{Outcome, Site};
use crate::workers::Shard;

/// Sites need a library to be in, and any will do.
fn location(offset: u64) -> Location {
    static LIBRARY: std::sync::LazyLock<&crate::elf::Module> = std::sync::LazyLock::new(|| {
        let loaded = crate::elf::own_modules().into_iter();
        let mut modules = loaded.map(|mapped| mapped.module);
        modules.find(|module| module.is_loader()).unwrap()
    });
    Location {
        module: *LIBRARY,
        offset: (1 << 30) + offset,
    }
}

pub(super) fn site(offset: u64) -> Site {
    location(offset).into()
}

fn settings(seed: u64) -> Settings {
    Settings {
        time: None,
        trials: None,
        seed,
        jobs: 1,
        strategies: vec![Strategy::Hold],
        keep_going: false,
        until_complete: true,
        is_strict: false,
        shard: Shard::WHOLE,
        choice: Default::default(),
        known: Default::default(),
        earlier_holds: Vec::new(),
        state: None,
    }
}

/// That of a command whose first run passed.
fn first_runs() -> FirstRuns {
    let scenario = Scenario {
        command: vec!["imagined".into()],
        ..Scenario::default()
    };
    let first = Outcome::imagined(Fate::Exited(0), Default::default(), Default::default());
    FirstRuns::new(scenario, Schedule::default(), Arc::new(first)).unwrap()
}

fn planner(seed: u64) -> Planner {
    let (first_runs, settings) = (first_runs(), settings(seed));
    let history = &first_runs.outcome.record.history;
    Planner::new(
        &first_runs.profile,
        first_runs.scope(&settings),
        history,
        &settings,
    )
}

/// What the judge makes of a trial that has failed beside others.
fn verdict(lab: &dyn Lab, trial: Trial, outcome: Arc<Outcome>, is_strict: bool) -> Judgement {
    verdict_with_messages(lab, trial, outcome, is_strict, &|_| {})
}

fn verdict_with_messages(
    lab: &dyn Lab,
    trial: Trial,
    outcome: Arc<Outcome>,
    is_strict: bool,
    tell: &(dyn Fn(JudgeMessage) + Sync),
) -> Judgement {
    let first_runs = first_runs();
    let budget = Budget {
        started: Instant::now(),
        time: Some(Duration::from_secs(3600)),
    };
    let judge = Judge {
        may_fork: false,
        lab,
        first_runs: &first_runs,
        background: &Background::new(first_runs.scope(&settings(1))).into(),
        allowance: budget.allowance(budget.started, std::time::Duration::ZERO),
        is_strict,
        call_off: &Default::default(),
        tell,
    };
    let failed_trial = FailedTrial {
        example: Example::new(outcome.findings[0].clone(), trial.schedule.clone(), outcome),
        trial,
        was_alone: false,
        is_familiar: false,
    };
    judge.judge(&failed_trial).unwrap()
}
