//! Sees each table offered to rocprofiler-register, and what came of it, whoever the profiler is.
//!
//! The runtimes' imports of register's function are pointed at one of ours, which passes the call
//! on. Exporting that would be simpler, but every lookup of the name would then find it, and it
//! could learn the real one only from the loader, whose lock must not be taken under a runtime's guard.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use itertools::Itertools;
use nix::unistd::getpid;
use regtest_fwd::{Library, Role};

use crate::elf::{self, Mapped};
use crate::inspect::Memory;
use crate::journal::{Expectation, Journal, Manifest};
use crate::startup::code;

type Register = unsafe extern "C-unwind" fn(
    name: *const c_char,
    import: *const c_void,
    version: u32,
    tables: *const *const c_void,
    count: u64,
    id: *mut u64,
) -> c_int;

struct Forwarding {
    register: Register,
    journal: &'static Journal,
}

static FORWARDING: OnceLock<Forwarding> = OnceLock::new();

/// Takes in the runtimes that are loaded now. With two copies of register, it leaves all alone.
pub fn watch(journal: &'static Journal) -> Option<()> {
    let name = Role::Register.first_call();
    let mut libraries = elf::own_modules();
    libraries.retain(|library| library.module.elf.links_to(name));
    let (registers, runtimes): (Vec<Mapped>, Vec<Mapped>) = libraries
        .into_iter()
        .partition(|library| library.module.elf.exports(name));
    let register = registers.into_iter().exactly_one().ok()?;
    let address = register.export(name)? as usize;
    FORWARDING.get_or_init(|| Forwarding {
        // SAFETY: that is the function's declaration in register's header.
        register: unsafe { std::mem::transmute::<usize, Register>(address) },
        journal,
    });

    let is_global = Library::process().function(name).is_ok();
    let memory = Memory::of(getpid());
    for Mapped { module, bias } in runtimes {
        let needed = module.elf.needed();
        let can_bind = is_global || needed.iter().any(|name| register.module.answers_to(name));
        for (offset, import) in &module.links().imports {
            // A weak import that found nothing must stay null.
            if can_bind && import == name && memory.word(bias + offset) != Some(0) {
                memory.write(bias + offset, &(forward as Register as usize).to_ne_bytes());
            }
        }
    }
    Some(())
}

/// # Safety
/// As for register's function: `name` is a C string, and `tables` points at `count` tables.
unsafe extern "C-unwind" fn forward(
    name: *const c_char,
    import: *const c_void,
    version: u32,
    tables: *const *const c_void,
    count: u64,
    id: *mut u64,
) -> c_int {
    let Forwarding { register, journal } = FORWARDING.wait();
    let mut offer = None;
    if journal.is_in_first_cycle() && !name.is_null() && !tables.is_null() && count > 0 {
        // SAFETY: the caller's contract.
        let (name, table) = unsafe { (CStr::from_ptr(name), *tables) };
        offer = journal.offers.begin(name.to_bytes(), table as u64);
    }
    // SAFETY: the caller's own arguments, to the function that it meant.
    let result = unsafe { register(name, import, version, tables, count, id) };
    if let Some(offer) = offer {
        offer.end(result);
    }
    result
}

/// Register prefers a profiler in its own load group, which a plugin may have brought, to the probe.
pub fn note_other_takers(manifest: &Manifest, journal: &Journal) {
    let offers = journal.offers.read();
    for sight in &manifest.sights {
        let role = sight.role;
        let offer = offers
            .iter()
            .find(|offer| offer.registers() == Some(role.name()));
        // One that registered while it was being loaded has left no offer.
        let may_be_taken = match offer {
            Some(offer) => offer.result == Some(code::DELIVERED),
            None => role.is_rocm() && role != Role::Hsa,
        };
        if sight.expectation == Expectation::Registration
            && may_be_taken
            && !journal.probe_has_seen(role)
            && has_other_profiler()
        {
            journal.cede_hook(role);
        }
    }
}

fn has_other_profiler() -> bool {
    elf::own_modules()
        .iter()
        .any(|library| !library.module.is_probe() && library.module.takes_tables())
}
