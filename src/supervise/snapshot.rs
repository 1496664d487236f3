//! A command that is stopped late in its start-up, and copied for each trial.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::family::Family;
use super::output::Capture;
use crate::arch::{BREAKPOINT, Registers};
use crate::space::Owners;
use crate::tracee::{Birth, Child, Stop, Stopped, TraceeEvent, Tracer};

/// For the handlers that libraries have registered with `pthread_atfork`.
const LONGEST_FORK: Duration = Duration::from_secs(2);

pub struct Snapshot {
    child: Child,
    pub output: Capture,
    /// Its main thread is parked, at the start of a function.
    family: Family,
    registers: Registers,
    /// Where a breakpoint waits for our calls to return.
    scratch: u64,
}

impl Snapshot {
    pub fn new(child: Child, output: Capture, main: Stopped, mut family: Family) -> Option<Self> {
        let (registers, scratch) = (main.registers()?, family.processes[&child.pid].scratch?);
        family.park(main);
        let space = family.space(child.pid);
        space.clear_all(Owners::ALL);
        space.memory.write(scratch, &[BREAKPOINT])?;
        Some(Self {
            child,
            output,
            family,
            registers,
            scratch,
        })
    }

    /// Gives the copy's one thread, ready to go on. `None` if the fork went wrong, or left a
    /// thread behind that the copy would miss.
    pub fn copy(&mut self, tracer: &mut Tracer) -> Option<(Stopped, Family)> {
        if self.family.threads.len() > 1 {
            // Libraries stop their threads for this, and start them again when they need them.
            let unwanted = self.call(tracer, "fork", [0; 3])??;
            kill(unwanted.tid(), Signal::SIGKILL).ok()?;
        }
        // The last copy stays a zombie until its parent has asked for it.
        let any_child = -1i64 as u64;
        self.call(tracer, "waitpid", [any_child, 0, libc::WNOHANG as u64])?;
        // Since glibc 2.34, this forks without telling the libraries. Some refuse to work in a child.
        let fork = self.function("_Fork").map_or("fork", |_| "_Fork");
        let copy = self.call(tracer, fork, [0; 3])??;
        copy.set_registers(self.registers);
        let family = Family::new(copy.tid(), self.family.lineage.clone(), Some(self.scratch));
        Some((copy, family))
    }

    /// Calls a function of libc in the main thread. If that forks, it also waits for the other
    /// threads to end, and gives the child as it returns from the call.
    fn call(
        &mut self,
        tracer: &mut Tracer,
        name: &str,
        arguments: [u64; 3],
    ) -> Option<Option<Stopped>> {
        let root = self.child.pid;
        self.begin_call(name, arguments)?;
        let give_up = Instant::now() + LONGEST_FORK;
        let (mut children, mut returned) = (BTreeSet::<Pid>::new(), None);
        while Instant::now() < give_up {
            match tracer.next_event().ok()? {
                Some(TraceeEvent::Stopped(thread, Stop::Breakpoint)) if thread.tid() == root => {
                    self.family.park(thread);
                }
                Some(TraceeEvent::Stopped(thread, Stop::Breakpoint)) => returned = Some(thread),
                Some(TraceeEvent::Stopped(thread, stop)) => {
                    if let Stop::Birth(child, Birth::Fork) = stop {
                        children.insert(child);
                    }
                    // Its signals, such as those for ended trials, are none of the next trial's.
                    thread.resume(0);
                }
                Some(TraceeEvent::Ended(tid, _)) => {
                    self.family.remove(tid);
                    children.remove(&tid);
                }
                None => {}
            }
            let is_complete = returned.is_some() && self.family.threads.len() == 1;
            if self.family.threads.get(&root)?.is_parked() && (children.is_empty() || is_complete) {
                return Some(returned);
            }
        }
        for child in children {
            let _ = kill(child, Signal::SIGKILL);
        }
        None
    }

    fn function(&mut self, name: &str) -> Option<u64> {
        let mut modules = self.family.space(self.child.pid).modules().iter();
        modules.find(|mapped| mapped.module.is_libc())?.export(name)
    }

    fn begin_call(&mut self, name: &str, arguments: [u64; 3]) -> Option<()> {
        let root = self.child.pid;
        let registers = self.registers.calling(self.function(name)?, arguments);
        let main = self.family.take_parked(root)?;
        (self.family.space(root)).push_return_address(
            &main,
            registers.stack_pointer(),
            self.scratch,
        )?;
        main.set_registers(registers);
        self.family.resume(main, 0);
        Some(())
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        // If something killed it during a trial, that session has reaped it, and its id is free.
        self.child.is_ours = self
            .family
            .threads
            .get(&self.child.pid)
            .is_some_and(|main| main.parked().is_none_or(|main| main.registers().is_some()));
    }
}
