//! Learns whether a register library lets two registrations into the profiler at once.
//!
//! The search runs with a probe that takes no time, in which two threads hardly ever meet.

use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;

use super::example::Example;
use super::first_runs::FirstRuns;
use super::settings::{Settings, Strategy};
use crate::checks;
use crate::finding::{Rate, Seen};
use crate::scenario::Schedule;
use crate::supervise::Job;

const TRIES: u64 = 3;
/// Long enough for another thread to get its turn on a busy machine.
const DWELL_US: u32 = 10_000;

pub enum Provoked {
    Nothing,
    Overlap,
    Fault(Box<Example>, Seen),
}

pub fn provoke(first_runs: &FirstRuns, settings: &Settings) -> Result<Provoked> {
    let scenario = &first_runs.profile.scenario;
    let seen = first_runs.outcome.record.registrations.iter();
    let runtimes = seen.map(|entry| entry.role).filter(|role| role.is_rocm());
    if runtimes.unique().count() < 2
        || scenario.threads < 2
        || scenario.during.is_some()
        || !first_runs.dropped.is_empty()
        || !settings.strategies.contains(&Strategy::Crossed)
    {
        return Ok(Provoked::Nothing);
    }
    let schedule = Schedule::crossed(scenario, scenario.threads);
    let mut runner = first_runs.runner()?;
    for trials in 1..=TRIES {
        let outcome = runner.run(Job {
            probe_dwell_us: DWELL_US,
            stall: first_runs.stall_rules(),
            ..Job::new(&schedule)
        })?;
        if let Some(finding) = outcome.findings.first().cloned() {
            let seen = Seen {
                strategy: "slow-profiler".into(),
                rate: Rate::new(1, trials),
                is_of_failing_orders: false,
            };
            let example = Example::new(finding, schedule, Arc::new(outcome));
            return Ok(Provoked::Fault(Box::new(example), seen));
        }
        if checks::registrations_overlapped(&outcome.record) {
            return Ok(Provoked::Overlap);
        }
    }
    Ok(Provoked::Nothing)
}
