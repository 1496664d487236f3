//! To regtest a closed pipe is an error that the reporters expect. The libraries of a plain run,
//! and their children, must find SIGPIPE as a C program would.

use std::sync::OnceLock;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// As the parent and the preloaded libraries left it.
static ORIGINAL: OnceLock<SigAction> = OnceLock::new();

pub fn ignore() -> nix::Result<()> {
    let ignored = SigAction::new(SigHandler::SigIgn, SaFlags::empty(), SigSet::empty());
    // SAFETY: no handler is installed.
    let original = unsafe { sigaction(Signal::SIGPIPE, &ignored) }?;
    ORIGINAL.get_or_init(|| original);
    Ok(())
}

/// Undoes [`ignore`].
pub fn restore() -> nix::Result<()> {
    if let Some(original) = ORIGINAL.get() {
        // SAFETY: that action was in force before.
        unsafe { sigaction(Signal::SIGPIPE, original) }?;
    }
    Ok(())
}

/// For a thread that reports and then ends the process, while the libraries may still be running.
pub fn block_on_this_thread() {
    // It fails only for a bad argument.
    let _ = SigSet::from(Signal::SIGPIPE).thread_block();
}
