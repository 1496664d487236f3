//! One trial, from the inside: load, race, exit.
//!
//! A plain run and a supervised child both go through here. A trial does not return its fate; it
//! writes to the journal, and whoever sees the process end reads that.

pub mod child;
pub mod exits;
pub mod fatal;
mod lifecycle;
mod load;
mod probe;
mod race;
mod tools;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use load::Loaded;
pub use probe::set_variable;

use crate::checks;
use crate::journal::{Failure, Journal, Manifest, Stage};
use crate::scenario::{Plan, Scenario, Schedule};

/// Loads the scenario's libraries. The process must have no other thread that reads the environment.
pub fn load(scenario: &Scenario, journal: &'static Journal) -> Loaded {
    journal.enter(Stage::Loading);
    or_abandon(Loaded::open(scenario, journal), journal)
}

pub fn race(
    scenario: &Scenario,
    schedule: &Schedule,
    plan: &Plan,
    loaded: &mut Loaded,
    journal: &'static Journal,
) {
    loaded.attach_probe(journal);
    for race in 1.. {
        journal.enter(Stage::Racing);
        race::run(scenario, schedule, plan, loaded, journal);
        if scenario.reload.is_none_or(|races| race >= races) {
            break;
        }
        let record = journal.record(plan);
        // The next race would overwrite the evidence.
        if !checks::results(scenario, &loaded.manifest, &record).is_empty() {
            break;
        }
        journal.enter(Stage::Reloading);
        journal.counts.frozen.store(true, Relaxed);
        or_abandon(loaded.reopen(scenario, &record, journal), journal);
        journal.clear_calls(plan);
        journal.races.store(race, Relaxed);
    }
    journal.enter(Stage::Raced);
    or_abandon(
        tools::check_tool_loaded(scenario, &loaded.manifest),
        journal,
    );
    let unloaded = tools::unloaded_tools(&loaded.inherited_tools);
    if !unloaded.is_empty() {
        let notes = [loaded.manifest.notes.clone(), unloaded].concat();
        or_abandon(
            journal.manifest.post(&Manifest {
                notes,
                ..loaded.manifest.clone()
            }),
            journal,
        );
    }
}

/// Exits as any program would, so that faults in the libraries' exit handlers show.
pub fn finish(journal: &Journal) -> ! {
    journal.enter(Stage::Exiting);
    exits::exit(0)
}

/// Under `during = "exit"`, gives the other threads the moment that a slower exit handler would.
pub fn linger(journal: &Journal, plan: &Plan) {
    let others = plan
        .calls
        .iter()
        .zip(&journal.slots)
        .filter(|(call, _)| call.thread != 0);
    let give_up = Instant::now() + Duration::from_millis(5);
    while others
        .clone()
        .any(|(_, slot)| slot.ended.load(Relaxed) == 0)
        && Instant::now() < give_up
    {
        std::thread::yield_now();
    }
}

/// Ends a trial that regtest itself cannot carry on, leaving the reason in the journal.
pub fn or_abandon<T>(result: Result<T>, journal: &Journal) -> T {
    result.unwrap_or_else(|error| {
        // The mailbox is far larger than any message.
        let _ = journal.failure.post(&Failure::from(error));
        exits::abandon()
    })
}
