//! What a session tells those who watch its trial, and what they may ask for.

use nix::unistd::Pid;

use super::family::Family;
use super::lineage::ThreadId;
use crate::arch::{Registers, Syscall};
use crate::space::{Change, Owners};
use crate::tracee::Stopped;

/// A thread that is about to run the instruction under a breakpoint, or to make a system call
/// that is a site.
pub struct Hit {
    pub tid: Pid,
    pub id: ThreadId,
    pub process: Pid,
    pub registers: Registers,
    pub owners: Owners,
    pub has_turn: bool,
    /// It was held in the middle of this instruction, and has only the write left to do.
    pub is_second_half: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reaction {
    Pass,
    /// The thread has got somewhere new, so the time that the stop took is not held against it.
    News,
    /// The same for the scheduler, but it has been here before. That is no progress, since a
    /// thread may go round a loop beside a hang.
    Repeat,
    /// It has entered `realloc`, which is to give it this many bytes.
    Enlarge(u64),
    /// It is to stay stopped, and will hit the breakpoint again if that is still there.
    Park,
    /// The same, for one of the schedule's holds.
    Hold {
        is_split: bool,
    },
    /// The same, since it spins in the loop with this fingerprint.
    Spin(u64),
}

impl Reaction {
    pub fn parks(self) -> bool {
        matches!(self, Self::Park | Self::Hold { .. } | Self::Spin(_))
    }
}

#[expect(unused_variables, reason = "the names document the defaults")]
pub trait Observer {
    /// Threads can meet in the process from here on: its test threads are at their gates, or `starter`
    /// is starting its second thread.
    fn on_begin(&mut self, family: &mut Family, process: Pid, starter: Option<&Stopped>) {}

    fn on_held(&mut self, family: &mut Family, hit: &Hit, is_split: bool) {}

    /// The thread has to wait for its turn before it may pass the breakpoint.
    fn on_parked(&mut self, family: &mut Family, hit: &Hit) {}

    fn on_exec(&mut self, family: &mut Family, process: Pid) {}

    fn on_fork(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {}

    /// A process has ended with this wait status, and is about to be forgotten.
    fn on_exit(&mut self, family: &mut Family, process: Pid, status: i32) {}

    /// `parent` has started `child` in its own process.
    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {}

    fn on_first_stop(&mut self, family: &mut Family, thread: &Stopped) {}

    /// A thread has ended. The last of a process to do so has the process's id.
    fn on_end(&mut self, family: &mut Family, tid: Pid, thread: ThreadId) {}

    /// `thread` is in the loader, or at the very start of its program.
    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {}

    /// A thread that stops at system calls is leaving one.
    fn on_syscall(&mut self, family: &mut Family, tid: Pid, call: Syscall, result: i64) {}

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        Reaction::Pass
    }
}
