//! Notices processes that may race with each other, which no hold forces.
//!
//! A parent that only waits for its child, as a shell does, has no such race.

use fnv::FnvHashMap;
use nix::unistd::Pid;

use crate::arch::Syscall;
use crate::inspect::Outside;
use crate::supervise::family::Family;

#[derive(Default)]
pub struct Overlap {
    /// How many children each process has started and not waited for.
    children: FnvHashMap<Pid, u32>,
    pub is_seen: bool,
}

impl Overlap {
    /// `shares_memory` is false for a child that can only call `exec`.
    pub fn on_fork(&mut self, family: &mut Family, parent: Pid, shares_memory: bool) {
        let children = self
            .children
            .entry(family.threads[&parent].process)
            .or_default();
        *children += 1;
        self.is_seen |= *children > 1 || shares_memory && Outside::writes_shared_memory(parent);
        family.stops_at_syscalls |= !self.is_seen;
    }

    pub fn on_syscall(&mut self, process: Pid, call: Syscall, result: i64) {
        if let Some(children) = self.children.get_mut(&process).filter(|count| **count > 0) {
            match call {
                Syscall::WaitForChild if result > 0 => *children -= 1,
                Syscall::Claim | Syscall::LookAtFile => self.is_seen = true,
                _ => {}
            }
        }
    }

    /// Whether anything depends on system calls now.
    pub fn is_watching(&self) -> bool {
        !self.is_seen && self.children.values().any(|&count| count > 0)
    }
}
