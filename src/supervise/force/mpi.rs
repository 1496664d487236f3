//! Finds out which threads are in a call of MPI. One that waits there polls, and so seems to be at work.
//!
//! A program may make millions of such calls, so none is watched. A thread is looked at now and then
//! instead, and if it is in one, gets a breakpoint where that returns.

use std::time::{Duration, Instant};

use fnv::FnvHashSet;
use nix::unistd::Pid;

use crate::inspect::Wait;
use crate::space::{Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::observer::Hit;
use crate::supervise::stacks::RawStack;
use crate::tracee::Stopped;

const BETWEEN_LOOKS: Duration = Duration::from_millis(10);

pub struct MpiCalls {
    /// The processes that have loaded MPI.
    ranks: FnvHashSet<Pid>,
    /// The threads that are to be looked at when they next stop.
    due: FnvHashSet<Pid>,
    last_look: Instant,
}

impl MpiCalls {
    pub fn new() -> Self {
        Self {
            ranks: FnvHashSet::default(),
            due: FnvHashSet::default(),
            last_look: Instant::now(),
        }
    }

    pub fn on_libraries(&mut self, process: Pid, change: &Change) {
        if change.added.iter().any(|library| library.module.is_mpi()) {
            self.ranks.insert(process);
        }
    }

    pub fn look(&mut self, family: &Family) {
        if self.ranks.is_empty() || self.last_look.elapsed() < BETWEEN_LOOKS {
            return;
        }
        self.last_look = Instant::now();
        for (tid, thread) in family.moving() {
            if self.ranks.contains(&thread.process)
                && thread.mpi_return.is_none()
                && matches!(family.wait_of(tid), Wait::Running | Wait::Sleep)
            {
                self.due.insert(tid);
                family.interrupt(tid);
            }
        }
    }

    pub fn on_stop(&mut self, family: &mut Family, thread: &Stopped) -> Option<()> {
        self.due.take(&thread.tid())?;
        let space = family.space(thread.tid());
        let (_, caller, offset) = RawStack::take(thread, space).mpi_call()?;
        let library = space
            .modules()
            .iter()
            .find(|mapped| mapped.module == caller)?;
        // A frame's offset is that of the call's last byte.
        let address = library.bias + offset + 1;
        // Unwinding may go astray, and a breakpoint inside an instruction would crash the rank.
        caller
            .body_around(offset)?
            .contains(offset + 1)
            .then_some(())?;
        space.set(Owner::MpiReturn, [address]);
        family.threads.get_mut(&thread.tid())?.mpi_return = Some(address);
        Some(())
    }
}

pub fn on_return(family: &mut Family, hit: &Hit) {
    let address = hit.registers.pc();
    if let Some(thread) = family.threads.get_mut(&hit.tid) {
        thread.mpi_return.take_if(|own| *own == address);
    }
    let mut threads = family.threads.values();
    if !threads.any(|other| (other.process, other.mpi_return) == (hit.process, Some(address))) {
        family.space(hit.tid).clear(Owner::MpiReturn, address);
    }
}
