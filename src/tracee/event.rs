//! What a wait status means.

use nix::sys::ptrace;
use nix::unistd::Pid;

use super::{Stopped, checked};
use crate::arch::{BREAKPOINT_CODE, Request, STEP_CODES};

pub enum TraceeEvent {
    Stopped(Stopped, Stop),
    /// With this wait status.
    Ended(Pid, i32),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stop {
    /// Just past a breakpoint, which may be the program's own.
    Breakpoint,
    Step,
    /// Entering or leaving a system call.
    Syscall,
    Request(Request),
    /// The signal is delivered only if the thread is resumed with it.
    Signal(SignalInfo),
    Birth(Pid, Birth),
    /// The thread that called `exec` had the id `former`, and has now taken its leader's.
    Exec {
        former: Pid,
    },
    /// We asked for it, or it is a new thread's first report.
    Interrupted,
    /// Its whole process has been stopped, as by Ctrl-Z.
    JobControl,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Birth {
    /// A thread, unless the program made an unusual call of `clone`.
    Clone,
    Fork,
    /// A process that shares its parent's memory until it calls `exec`.
    Vfork,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SignalInfo {
    pub number: i32,
    /// The process that sent it; `None` for the kernel.
    pub sender: Option<Pid>,
    /// Of a memory fault.
    pub address: Option<u64>,
}

impl SignalInfo {
    /// What a breakpoint or a step that is not ours amounts to.
    pub const TRAP: Self = Self {
        number: libc::SIGTRAP,
        sender: None,
        address: None,
    };
}

impl TraceeEvent {
    /// `None` if the thread has been killed meanwhile.
    pub(super) fn decode(tid: Pid, status: i32) -> Option<Self> {
        const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;
        if !libc::WIFSTOPPED(status) {
            return Some(Self::Ended(tid, status));
        }
        let thread = Stopped::new(tid);
        let other = || {
            Some(Pid::from_raw(
                checked("read an event", ptrace::getevent(tid))? as i32,
            ))
        };
        let stop = match (status >> 16, libc::WSTOPSIG(status)) {
            (libc::PTRACE_EVENT_CLONE, _) => Stop::Birth(other()?, Birth::Clone),
            (libc::PTRACE_EVENT_FORK, _) => Stop::Birth(other()?, Birth::Fork),
            (libc::PTRACE_EVENT_VFORK, _) => Stop::Birth(other()?, Birth::Vfork),
            (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec { former: other()? },
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Interrupted,
            (libc::PTRACE_EVENT_STOP, _) => Stop::JobControl,
            (_, SYSCALL_STOP) => Stop::Syscall,
            (_, signal) => signal_stop(&thread, signal)?,
        };
        Some(Self::Stopped(thread, stop))
    }
}

fn signal_stop(thread: &Stopped, number: i32) -> Option<Stop> {
    if number == libc::SIGSTOP
        && let Some(request) = thread.registers()?.request()
    {
        return Some(Stop::Request(request));
    }
    let info = checked("read a signal", ptrace::getsiginfo(thread.tid()))?;
    if number == libc::SIGTRAP && info.si_code == BREAKPOINT_CODE {
        return Some(Stop::Breakpoint);
    }
    if number == libc::SIGTRAP && STEP_CODES.contains(&info.si_code) {
        return Some(Stop::Step);
    }
    let is_from_kernel = info.si_code > 0;
    let is_memory_fault = is_from_kernel && matches!(number, libc::SIGSEGV | libc::SIGBUS);
    Some(Stop::Signal(SignalInfo {
        number,
        // SAFETY: both fields are integers, whichever member of the union the kernel filled in.
        sender: (!is_from_kernel).then(|| Pid::from_raw(unsafe { info.si_pid() })),
        // SAFETY: as above.
        address: is_memory_fault.then(|| unsafe { info.si_addr() } as u64),
    }))
}

impl Stop {
    /// What to resume the thread with if the stop is of no interest.
    pub fn signal(self) -> i32 {
        match self {
            Stop::Signal(signal) => signal.number,
            _ => 0,
        }
    }
}
