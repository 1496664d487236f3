//! What thread-0 does under `--during`, while the other threads make their calls.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, fork, getpid};
use regtest_fwd::{Library, OpenMode};

use super::{Loaded, exits, finish, tools};
use crate::journal::Journal;
use crate::scenario::During;

thread_local! {
    /// Points at a `&dyn Fn()` while the plugin is being opened.
    static CONSTRUCTOR_WORK: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
}

pub fn run(
    during: During,
    calls: &dyn Fn(),
    threads: usize,
    loaded: &Loaded,
    journal: &Journal,
) -> Result<()> {
    journal.during_at.store(crate::journal::now(), Relaxed);
    match during {
        During::Constructor => {
            let plugin = loaded.plugin.as_deref().context("no plugin")?;
            CONSTRUCTOR_WORK.set((&raw const calls).cast());
            // SAFETY: the plugin is ours, and its constructor only calls the function below.
            let opened = unsafe { Library::open(plugin, OpenMode::default()) };
            CONSTRUCTOR_WORK.set(std::ptr::null());
            opened?;
        }
        During::Fork => in_child(calls, journal)?,
        // Alone, the thread has nobody to exit under, so it makes the calls first.
        During::Exit if threads == 1 => calls(),
        During::Exit => finish(journal),
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn regtest_in_constructor() {
    // SAFETY: the pointer is null, or `run` is waiting in `dlopen` further up this thread's stack.
    if let Some(work) = unsafe { CONSTRUCTOR_WORK.get().cast::<&dyn Fn()>().as_ref() } {
        work();
    }
}

fn in_child(calls: &dyn Fn(), journal: &Journal) -> Result<()> {
    // SAFETY: our own code in the child takes no lock. Whether the libraries' code does is the question.
    match unsafe { fork() }.context("cannot fork")? {
        ForkResult::Child => {
            let _ = prctl::set_pdeathsig(Signal::SIGKILL);
            journal.child_pid.store(getpid().as_raw(), Relaxed);
            calls();
            tools::look_without_locks(journal);
            exits::quit(0)
        }
        ForkResult::Parent { child } => {
            let mut status = 0;
            // SAFETY: `status` is writable.
            while Errno::result(unsafe { libc::waitpid(child.as_raw(), &mut status, 0) })
                == Err(Errno::EINTR)
            {}
            journal.child_status.store(status, Relaxed);
            Ok(())
        }
    }
}
