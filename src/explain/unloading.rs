//! Crashes over a library that has been unloaded.

use super::{Crash, Explanation, UNPROVED};
use crate::startup::{Happening, Load, ProcessHistory, StartupEvent, code, table_title};

fn keep_it_loaded(load: &Load) -> Option<String> {
    Some(format!(
        "Keep {} loaded, for example with RTLD_NODELETE.",
        load.module.name()
    ))
}

/// The crash may as well be over whatever has taken the library's place.
fn doubt(crash: &Crash) -> String {
    match crash.is_unmapped {
        true => String::new(),
        false => format!(" Something else is mapped there now. {UNPROVED}"),
    }
}

/// A runtime that was unloaded after the profiler had been given its table.
struct UnloadedRuntime<'a> {
    table: &'a str,
    load: &'a Load,
    unload: &'a StartupEvent,
}

impl UnloadedRuntime<'_> {
    fn explains(&self, crash: &str) -> Explanation {
        let library = self.load.module.name();
        Explanation {
            cause: format!(
                "{} handed the profiler its table, and {} then unloaded {library}{}. {crash}",
                table_title(self.table),
                self.unload.thread,
                self.unload.caller.after("from")
            ),
            advice: keep_it_loaded(self.load),
        }
    }
}

fn unloaded_runtimes(process: &ProcessHistory) -> impl Iterator<Item = UnloadedRuntime<'_>> {
    let loaded_at = |position: usize| {
        let load = process.events[position].loaded()?;
        let unload = process.unload_after(position)?;
        let table = process.events[position..].iter().find_map(|offer| {
            let Happening::Register { name, table, .. } = &offer.what else {
                return None;
            };
            let is_its_own = load.addresses.contains(table) && offer.started < unload.started;
            (is_its_own && offer.result == Some(code::DELIVERED)).then_some(name)
        })?;
        Some(UnloadedRuntime {
            table,
            load,
            unload,
        })
    };
    (0..process.events.len()).filter_map(loaded_at)
}

/// The address lies where a runtime was, whose table the profiler still has.
pub(super) fn stale_table(crash: &Crash) -> Option<Explanation> {
    let address = crash.address?;
    let gone =
        unloaded_runtimes(crash.process).find(|gone| gone.load.addresses.contains(&address))?;
    Some(gone.explains(&format!(
        "The crash is at an address where that copy of the library was.{}",
        doubt(crash)
    )))
}

/// The thread died in the profiler, as that took the table of a runtime that had been reloaded.
pub(super) fn second_table(crash: &Crash) -> Option<Explanation> {
    let mut calls = crash.process.open_calls(crash.tid);
    let (name, profiler) = calls.find_map(|event| match &event.what {
        Happening::Deliver { name, profiler } => Some((name, profiler)),
        _ => None,
    })?;
    let gone = unloaded_runtimes(crash.process).find(|gone| gone.table == name)?;
    Some(gone.explains(&format!(
        "The crash came while {} took the table of a copy that was loaded later.",
        profiler.name()
    )))
}

/// The thread was to run an instruction of a library that is gone.
pub(super) fn unloaded_code(crash: &Crash) -> Option<Explanation> {
    let (process, address) = (crash.process, crash.thread.stack.stray_address()?);
    let is_home = |event: &StartupEvent| {
        event
            .loaded()
            .is_some_and(|load| load.addresses.contains(&address))
    };
    let position = process.events.iter().rposition(is_home)?;
    let (load, unload) = (
        process.events[position].loaded()?,
        process.unload_after(position)?,
    );
    let offset = address - load.addresses.start;
    (crash.address == Some(address) && !load.module.code_at(offset).is_empty()).then(|| {
        Explanation {
            cause: format!(
                "{} jumped to where the code of {} ({}) had been, until {} unloaded that library{}.{}",
                crash.thread.thread,
                load.module.name(),
                load.module.origin(offset),
                unload.thread,
                unload.caller.after("from"),
                doubt(crash)
            ),
            advice: keep_it_loaded(load),
        }
    })
}
