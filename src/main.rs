//! regtest reproduces and explains start-up races and load-order faults in GPU runtimes.
//!
//! `docs/architecture.md` has the map.

// Rust's own start-up would install signal handlers, and give every thread a signal stack. A trial
// must look to the libraries like a C program, and start its threads as fast as one.
#![cfg_attr(not(test), no_main)]

mod arch;
mod as_text;
mod audit;
mod caches;
mod checks;
mod cli;
mod commands;
mod cores;
mod devices;
mod doctor;
mod elf;
mod embedded;
mod environment;
mod explain;
mod export;
mod file_call;
mod finding;
mod hunt;
mod inspect;
mod interrupt;
mod journal;
mod known;
mod lapses;
mod merge;
mod nearby;
mod note;
mod orders;
mod phases;
mod ranks;
mod replay;
mod report;
mod scenario;
mod sigpipe;
mod space;
mod startup;
mod supervise;
mod tracee;
mod trial;
mod workers;

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::os::fd::AsRawFd;

/// Runs before the constructors of preloaded libraries.
#[cfg_attr(not(test), unsafe(link_section = ".preinit_array"))]
#[used]
static BEFORE_PRELOADS: extern "C" fn(c_int, *const *const c_char) = {
    extern "C" fn start(count: c_int, arguments: *const *const c_char) {
        // SAFETY: glibc passes `main`'s arguments.
        let first = (count > 1).then(|| unsafe { CStr::from_ptr(*arguments.add(1)) }.to_bytes());
        // A supervisor sees for itself how its trial ends.
        if first != Some(trial::child::ARGUMENT.as_bytes()) {
            trial::exits::watch_before_main(commands::fail_before_main);
        }
    }
    start
};

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> c_int {
    trial::exits::note_main_reached();
    // Were a standard stream closed, the next file opened would take its number.
    while let Ok(null) = File::options().read(true).write(true).open("/dev/null")
        && null.as_raw_fd() <= 2
    {
        std::mem::forget(null);
    }
    let mut arguments = std::env::args_os().skip(1);
    if arguments
        .next()
        .is_some_and(|first| first == trial::child::ARGUMENT)
        && let Some(journal) = arguments
            .next()
            .and_then(|descriptor| descriptor.to_str()?.parse().ok())
    {
        return commands::status_of(trial::child::main(journal));
    }
    commands::status_of(commands::run())
}

/// Property tests try the same cases in every run.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
