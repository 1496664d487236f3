//! Keeps a process from ending while one of its threads is held.
//!
//! Its exit handlers have run by then, and the held thread is yet to find out what they freed.

use std::time::Instant;

use nix::unistd::Pid;

use super::{Hit, Observer, Reaction};
use crate::space::Owner;
use crate::supervise::family::Family;

#[derive(Default)]
pub struct Exits {
    /// Each thread that waits to end its process, and since when.
    pub leaving: Vec<(Pid, Instant)>,
    /// The processes in which a thread has been held.
    watched: Vec<Pid>,
}

impl Observer for Exits {
    fn on_held(&mut self, family: &mut Family, hit: &Hit) {
        if self.watched.contains(&hit.process) {
            return;
        }
        self.watched.push(hit.process);
        let space = family.space(hit.tid);
        let libc = space
            .modules()
            .iter()
            .find(|mapped| mapped.module.is_libc());
        let last_step = libc.and_then(|libc| libc.export("_exit"));
        space.set(Owner::Exit, last_step);
    }

    fn on_end(&mut self, tid: Pid) {
        self.leaving.retain(|&(leaving, _)| leaving != tid);
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if !hit.owners.has(Owner::Exit) || !family.has_own_space(hit.process) {
            return Reaction::Pass;
        }
        family.space(hit.tid).clear(Owner::Exit, hit.registers.pc());
        let mut threads = family.threads.values();
        if !threads.any(|thread| thread.process == hit.process && thread.is_parked()) {
            return Reaction::Pass;
        }
        self.leaving.push((hit.tid, Instant::now()));
        Reaction::Park
    }
}
