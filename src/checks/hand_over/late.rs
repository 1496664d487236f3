//! Runtimes that started before the profiler was there.

use super::lost_table;
use super::missed::Missed;
use crate::elf::Module;
use crate::environment::obstacle_to_registration;
use crate::finding::Finding;
use crate::startup::{Happening, ProcessHistory, Runtime, StartupEvent, code, table_title};

/// Tables that were offered when register saw no tool, in a process that has one.
pub fn check(process: &ProcessHistory) -> Vec<Finding> {
    let Some((arrival, tool)) = first_listener(process) else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    for (position, event) in process.events.iter().enumerate() {
        // Every program from hipcc registers that table before `main`, and traces well without it.
        if let Happening::Register { name, table, .. } = &event.what
            && event.result == Some(code::NO_TOOLS)
            && name != Runtime::HipCompiler.name()
            && !process.has_delivered(name)
            && !was_unloaded_before(process, position, *table, arrival)
        {
            findings.push(early_start(process, (name, event), (tool, arrival)));
        }
    }
    findings
}

/// The first tool to attach. A profiler library that takes no tools is its own listener.
fn first_listener(process: &ProcessHistory) -> Option<(&StartupEvent, &'static Module)> {
    process.own_events().iter().find_map(|event| {
        let listener = match event.what {
            Happening::Deliver { profiler, .. } if !profiler.takes_tools() => event.attached(),
            _ => event.configured(),
        };
        Some((event, listener?))
    })
}

/// Whether the library that offered this table at the position `offer` had been unloaded when the
/// profiler came. An earlier one may have been at the same address.
fn was_unloaded_before(
    process: &ProcessHistory,
    offer: usize,
    table: u64,
    arrival: &StartupEvent,
) -> bool {
    let owner = process.events[..offer].iter().rposition(|event| {
        let load = event.loaded();
        load.is_some_and(|load| load.addresses.contains(&table))
    });
    let unload = owner.and_then(|position| process.unload_after(position));
    unload.is_some_and(|unload| unload.started < arrival.started)
}

fn early_start(
    process: &ProcessHistory,
    (name, offer): (&str, &StartupEvent),
    (tool, arrival): (&Module, &StartupEvent),
) -> Finding {
    let start = format!(
        "{} was started on {}{}, when rocprofiler-register saw no tool (code 1).",
        table_title(name),
        offer.thread,
        process.prompted_by(offer)
    );
    let finding = lost_table(name);
    let variables = process.variables_at(offer.started);
    if let Some(obstacle) = obstacle_to_registration(|name| variables.get(name).cloned()) {
        let advice = format!("Unset {}.", obstacle.name());
        return (finding.without_race()).explained(format!("{start} {obstacle}."), Some(advice));
    }
    let is_race = offer.tid != arrival.tid;
    let finding = Finding {
        race: is_race,
        ..finding
    };
    if arrival.started < offer.started {
        let cause = format!("{start} {} had attached by then.", tool.name());
        return finding.explained(cause, None);
    }
    let mut calls = process.calls_around(arrival);
    let how = match calls.find(|outer| matches!(outer.what, Happening::ForceConfigure { .. })) {
        Some(force) => format!(
            ", through rocprofiler_force_configure{}",
            force.caller.after("from")
        ),
        None => String::new(),
    };
    let missed = Missed::at(process, tool, offer);
    let cause = format!(
        "{start} {} It attached later{how}, and the table was not offered again.",
        missed.in_words(tool)
    );
    finding.explained(cause, Some(missed.advice(tool)))
}
