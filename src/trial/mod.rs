//! One trial, from the inside: load, call, exit.
//!
//! A plain run and a supervised child both go through here. A trial does not return its fate; it
//! writes to the journal, and whoever sees the process end reads that.

pub mod child;
pub mod departures;
pub mod exits;
pub mod fatal;
mod leak;
mod lifecycle;
mod load;
mod probe;
mod profiler;
pub mod sanitizer;
mod serial;
mod threads;
mod tools;
mod variables;

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use load::Loaded;
pub use variables::set_variable;

use crate::checks;
use crate::journal::{Failure, Journal, Stage};
use crate::scenario::{Plan, Scenario, Schedule, Step};
use crate::workers::lock;

/// Loads the scenario's libraries.
pub fn load(scenario: &Scenario, journal: &'static Journal) -> Loaded {
    journal.enter(Stage::Loading);
    sanitizer::record_reports(journal);
    or_abandon(Loaded::open(scenario, journal), journal)
}

/// A *cycle* is one run of all the calls. Under `reload`, the libraries are opened anew for each.
pub fn make_calls(
    scenario: &Scenario,
    schedule: &Schedule,
    plan: &Plan,
    loaded: &mut Loaded,
    journal: &'static Journal,
) {
    let steps: Vec<&Step> = scenario.steps().collect();
    or_abandon(
        scenario.check_memory(plan.calls.iter().map(|call| steps[call.step])),
        journal,
    );
    loaded.attach_probe(journal);
    journal.claim_first_cycle();
    for cycle in 1.. {
        journal.enter(Stage::Calling);
        threads::run(scenario, schedule, plan, loaded, journal);
        if scenario.reload.is_none_or(|cycles| cycle >= cycles) {
            break;
        }
        let record = journal.record(plan);
        // The next cycle would overwrite the evidence.
        if !checks::results(scenario, &loaded.manifest, &record).is_empty() {
            break;
        }
        journal.enter(Stage::Reloading);
        journal.counts.frozen.store(true, Relaxed);
        or_abandon(loaded.reopen(scenario, &record, journal), journal);
        journal.clear_calls(plan);
        journal.finished_cycles.store(cycle, Relaxed);
    }
    loaded.note_lost_variables(journal);
    journal.enter(Stage::Called);
    threads::check(scenario, loaded, journal);
    or_abandon(tools::look_after_calls(journal), journal);
}

/// Exits as any program would, so that faults in the libraries' exit handlers show.
pub fn finish(journal: &Journal) -> ! {
    journal.enter(Stage::Exiting);
    exits::exit(0)
}

/// Under `during = "exit"`, gives the other threads the moment that a slower exit handler would.
pub fn linger(journal: &Journal, plan: &Plan) {
    const GRACE: Duration = Duration::from_millis(5);
    const TIME_TO_LOAD_A_TOOL: Duration = Duration::from_secs(1);
    let started = Instant::now();
    while !others_returned(journal, plan) && started.elapsed() < GRACE {
        std::thread::yield_now();
    }
    // On a busy machine they may not have begun, and a trial without its tool is wasted.
    while !others_returned(journal, plan) && started.elapsed() < TIME_TO_LOAD_A_TOOL {
        tools::look_without_locks(journal);
        if tools::awaited(journal).is_none() {
            break;
        }
        std::thread::sleep(GRACE);
    }
    note_tools_at_exit(journal, plan);
}

/// Under `during = "exit"`, records which tools have loaded, once the other threads have had their moment.
pub fn note_tools_at_exit(journal: &Journal, plan: &Plan) {
    tools::look_at_exit(journal, others_returned(journal, plan));
}

fn others_returned(journal: &Journal, plan: &Plan) -> bool {
    let mut calls = plan.calls.iter().zip(&journal.slots);
    calls.all(|(call, slot)| call.thread == 0 || slot.ended.load(Relaxed) != 0)
}

/// Ends a trial that regtest itself cannot carry on, leaving the reason in the journal.
pub fn or_abandon<T>(result: Result<T>, journal: &Journal) -> T {
    result.unwrap_or_else(|error| {
        // A second thread that fails must not write over the first one's reason.
        static FIRST: Mutex<()> = Mutex::new(());
        let _first = lock(&FIRST);
        // The mailbox is far larger than any message.
        let _ = journal.failure.post(&Failure::from(error));
        exits::abandon()
    })
}
