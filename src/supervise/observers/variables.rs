//! Learns which variables of the environment the program and its libraries look up.

use std::collections::BTreeSet;

use super::{Hit, Observer, Reaction};
use crate::space::{AddressSpace, Change, Owner};
use crate::supervise::family::Family;
use crate::tracee::Stopped;

const LOOKUPS: [&str; 2] = ["getenv", "secure_getenv"];

#[derive(Default)]
pub struct Variables(pub BTreeSet<String>);

/// What libc looks up for itself, such as the locale, is no part of the trial.
fn name_asked_for(space: &AddressSpace, hit: &Hit) -> Option<String> {
    let caller = space.memory.word(hit.registers.stack_pointer())?;
    let library = space.module_at(caller);
    if library.is_some_and(|mapped| mapped.module.is_c_library()) {
        return None;
    }
    space.memory.text(hit.registers.argument(0))
}

impl Observer for Variables {
    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        for library in &change.added {
            let functions = LOOKUPS.iter().filter_map(|name| library.c_function(name));
            family.space(thread.tid()).set(Owner::Lookup, functions);
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if hit.owners.has(Owner::Lookup) {
            self.0.extend(name_asked_for(family.space(hit.tid), hit));
        }
        Reaction::Pass
    }
}
