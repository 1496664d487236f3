//! Ranges that go to the legacy ROCTx, because it comes before the one that rocprofiler-sdk hears.

use super::ranges_lost_to_legacy;
use crate::finding::Finding;
use crate::startup::{Entry, Happening, Origin, ProcessHistory, Runtime};

pub fn check(process: &ProcessHistory) -> Option<Finding> {
    let (call, legacy) = process
        .own_events()
        .iter()
        .find_map(|event| match event.what {
            Happening::Call { library, .. } if library.is_legacy_roctx() => Some((event, library)),
            _ => None,
        })?;
    let mut later = process.loads().skip_while(|load| load.module != legacy);
    let first = later.next()?;
    let shadowed = later.find(|load| load.module.is_sdk_roctx())?;
    let has_tracer = process.events.iter().any(|event| {
        matches!(
            event.what,
            Happening::Attach {
                entry: Entry::TracerCallback,
                ..
            }
        )
    });
    let has_registered = process
        .events
        .iter()
        .any(|event| event.registers() == Some(Runtime::Roctx.name()));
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
    Some(ranges_lost_to_legacy(cause, &shadowed.module.name()))
}

/// With no table to hand over, a profiler may never be started, though the user has preloaded it.
fn wants_ranges(process: &ProcessHistory) -> bool {
    let mut preloads = process
        .loads()
        .filter(|load| load.origin == Origin::Preloaded);
    process.profiler_start().is_some() || preloads.any(|load| load.module.takes_tables())
}
