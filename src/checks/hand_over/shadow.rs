//! Ranges that go to the legacy ROCTx, because it comes before the one that rocprofiler-sdk hears.

use super::lost_table;
use crate::finding::Finding;
use crate::startup::{Entry, Happening, Origin, ProcessHistory, Runtime};

pub fn check(process: &ProcessHistory) -> Option<Finding> {
    let name = Runtime::Roctx.name();
    let (call, legacy) = process
        .own_events()
        .iter()
        .find_map(|event| match event.what {
            Happening::Call { library, .. } if library.is_legacy_roctx() => Some((event, library)),
            _ => None,
        })?;
    let mut later = process.loads().skip_while(|load| load.module != legacy);
    let first = later.next()?;
    let shadowed = later.find(|load| load.module.name().starts_with("librocprofiler-sdk-roctx"))?;
    let has_tracer = process.events.iter().any(
        |event| matches!(event.what, Happening::Attach { entry, .. } if entry == Entry::TracerCallback),
    );
    let has_registered = process
        .events
        .iter()
        .any(|event| event.registers() == Some(name));
    if !process.came_at_start(legacy) || has_tracer || has_registered || !wants_ranges(process) {
        return None;
    }
    let cause = format!(
        "{}{} went to the legacy {} ({}), which comes before {} ({}) and never registers.",
        call.what,
        call.caller.after("from"),
        legacy.name(),
        first.origin,
        shadowed.module.name(),
        shadowed.origin
    );
    let advice = format!("Put {} first in LD_PRELOAD.", shadowed.module.name());
    Some(
        lost_table(name)
            .without_race()
            .explained(cause, Some(advice)),
    )
}

/// With no table to hand over, a profiler may never be started, though the user has preloaded it.
fn wants_ranges(process: &ProcessHistory) -> bool {
    let mut preloads = process
        .loads()
        .filter(|load| load.origin == Origin::Preloaded);
    process.profiler_start().is_some()
        || preloads.any(|load| load.module.elf.exports("rocprofiler_set_api_table"))
}
