//! Tries on a child whether this machine lets us trace, and write breakpoints.

use std::sync::OnceLock;

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpid};

use super::child::quit;
use crate::arch::BREAKPOINT;
use crate::inspect::Memory;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("ptrace is refused here ({0}; in a container, allow SYS_PTRACE)")]
    Tracing(Errno),
    #[error(
        "ptrace may not write breakpoints here ({0}), as under proc_mem.force_override=never or an old gVisor"
    )]
    Breakpoints(std::io::Error),
}

pub fn tracing_refused() -> Option<&'static Refusal> {
    static REFUSAL: OnceLock<Option<Refusal>> = OnceLock::new();
    REFUSAL.get_or_init(|| try_tracing().err()).as_ref()
}

fn try_tracing() -> Result<(), Refusal> {
    // SAFETY: the child makes a few system calls and nothing else.
    let child = match unsafe { fork() }.map_err(Refusal::Tracing)? {
        ForkResult::Child => quit(
            ptrace::traceme()
                .and_then(|()| kill(getpid(), Signal::SIGSTOP))
                .err(),
        ),
        ForkResult::Parent { child } => child,
    };
    match waitpid(child, None).map_err(Refusal::Tracing)? {
        WaitStatus::Stopped(..) => write_breakpoint(child),
        WaitStatus::Exited(_, errno) => Err(Refusal::Tracing(Errno::from_raw(errno))),
        _ => Err(Refusal::Tracing(Errno::EPERM)),
    }
}

/// Ends the child too.
fn write_breakpoint(child: Pid) -> Result<(), Refusal> {
    let code = try_tracing as fn() -> _ as usize as u64;
    let written = Memory::of(child).try_write(code, &[BREAKPOINT]);
    kill(child, Signal::SIGKILL)
        .and_then(|()| waitpid(child, None))
        .map_err(Refusal::Tracing)?;
    written.map_err(Refusal::Breakpoints)
}
