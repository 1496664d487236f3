//! The threads of a trial, those of its child processes included, and the ways to move them.

use std::collections::BTreeMap;
use std::io::IoSliceMut;

use nix::sys::ptrace;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::scenario::Actor;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    /// Its parent has told us of it, and it has yet to report.
    Announced,
    Running,
    /// Running for one instruction.
    Stepping,
    /// Stopped, for the moment or for good.
    Stopped,
    /// Stopped until the director gives it its turn.
    AtGate,
    AtLastGate,
    Held,
    /// Stopped while a thread that was held has its turn.
    SetAside,
}

impl State {
    pub fn is_stopped(self) -> bool {
        !matches!(self, State::Announced | State::Running | State::Stepping)
    }
}

#[derive(Debug)]
pub struct Thread {
    pub process: Pid,
    /// `None` for a main thread, and for the threads of other processes.
    pub actor: Option<Actor>,
    pub state: State,
    /// The round whose gate it reached last.
    pub round: usize,
    /// A breakpoint that was lifted to let it pass.
    pub lifted: Option<u64>,
}

impl Thread {
    pub fn new(process: Pid, actor: Option<Actor>, state: State) -> Self {
        Self {
            process,
            actor,
            state,
            round: 0,
            lifted: None,
        }
    }

    pub fn is_racer(&self) -> bool {
        matches!(self.actor, Some(Actor::Racer(_)))
    }
}

/// A thread can be killed at any moment. Then moving it fails, and its end is the next event, so
/// these methods ignore errors.
#[derive(Debug, Default)]
pub struct Threads(pub BTreeMap<Pid, Thread>);

impl Threads {
    pub fn set(&mut self, tid: Pid, state: State) {
        if let Some(thread) = self.0.get_mut(&tid) {
            thread.state = state;
        }
    }

    pub fn resume(&mut self, tid: Pid) {
        self.deliver(tid, 0);
    }

    pub fn deliver(&mut self, tid: Pid, signal: i32) {
        // SAFETY: the request takes integers. nix's wrapper cannot name real-time signals.
        unsafe { libc::ptrace(libc::PTRACE_CONT, tid.as_raw(), 0usize, signal as usize) };
        self.set(tid, State::Running);
    }

    pub fn step(&mut self, tid: Pid) {
        let _ = ptrace::step(tid, None);
        self.set(tid, State::Stepping);
    }

    /// Asks a running thread to stop. It reports a SIGSTOP, which is never delivered.
    pub fn interrupt(&self, tid: Pid) {
        if let Some(thread) = self.0.get(&tid) {
            // SAFETY: the call takes integers, and the thread is a tracee of ours.
            unsafe {
                libc::syscall(
                    libc::SYS_tgkill,
                    thread.process.as_raw(),
                    tid.as_raw(),
                    libc::SIGSTOP,
                )
            };
        }
    }

    /// Each thread that is not stopped, with its process.
    pub fn moving(&self) -> impl Iterator<Item = (Pid, &Thread)> {
        self.0
            .iter()
            .filter(|(_, thread)| !thread.state.is_stopped())
            .map(|(&tid, thread)| (tid, thread))
    }
}

/// Up to `length` bytes of a thread's memory.
pub fn read_memory(tid: Pid, address: u64, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    let count = process_vm_readv(
        tid,
        &mut [IoSliceMut::new(&mut bytes)],
        &[RemoteIoVec {
            base: address as usize,
            len: length,
        }],
    )
    .ok()?;
    bytes.truncate(count);
    Some(bytes)
}
