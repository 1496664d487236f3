//! A real trial, as the scheduler sees it.

use std::time::Duration;

use nix::unistd::Pid;

use super::patience::Patience;
use super::scene::{Clock, Doing, Scene};
use crate::inspect::{self, Outside, Wait};
use crate::supervise::family::Family;
use crate::supervise::lineage::{Lineage, ThreadId};
use crate::supervise::python;

pub struct Clocks {
    turn: Patience,
    schedule: Patience,
    /// The threads that wanted a core when they were last looked at.
    running: Vec<Pid>,
    /// The trial's CPU time at the last look.
    cpu: Duration,
}

pub struct LiveScene<'a> {
    pub family: &'a mut Family,
    pub clocks: &'a mut Clocks,
    /// A thread is being single-stepped, which makes it thousands of times slower.
    pub is_stepping: bool,
}

impl Clocks {
    pub fn new() -> Self {
        Self {
            turn: Patience::new(),
            schedule: Patience::new(),
            running: Vec::new(),
            cpu: Duration::ZERO,
        }
    }

    fn get(&mut self, clock: Clock) -> &mut Patience {
        match clock {
            Clock::Turn => &mut self.turn,
            Clock::Schedule => &mut self.schedule,
        }
    }

    /// What was seen before a decision says nothing about the next.
    pub fn forget_looks(&mut self) {
        self.running.clear();
    }
}

/// How open the process of a live thread is to what is outside the trial.
pub fn outside_of(family: &Family, tid: Pid) -> Outside {
    Outside::of(tid, &Vec::from_iter(family.processes.keys().copied()))
}

impl LiveScene<'_> {
    fn is_behind_parked(&mut self, tid: Pid, wait: Wait) -> bool {
        let process = self.family.threads[&tid].process;
        let mut near = self
            .family
            .threads
            .values()
            .filter(|other| other.process == process);
        if !near.any(|other| other.is_parked()) {
            return false;
        }
        let space = self.family.space(tid);
        let Wait::Futex { address, .. } = wait else {
            return python::waits_for_gil(tid, wait, space);
        };
        let is_at_guard = wait.looks_like_guard() && space.module_at(address).is_some();
        match wait.mutex_owner(tid, &space.memory) {
            Some(owner) => (self.family.threads.get(&owner)).is_some_and(|owner| owner.is_parked()),
            None => is_at_guard,
        }
    }
}

impl Scene for LiveScene<'_> {
    fn lineage(&self) -> &Lineage {
        &self.family.lineage
    }

    fn live_threads(&self) -> Vec<ThreadId> {
        self.family
            .threads
            .values()
            .map(|thread| thread.id)
            .collect()
    }

    fn doing(&mut self, thread: ThreadId) -> Doing {
        let Some(tid) = self.family.tid_of(thread) else {
            return Doing::Ended;
        };
        match self.family.wait_of(tid) {
            // Only a leader stays gone without an event to say so.
            Wait::Gone if self.family.processes.contains_key(&tid) => Doing::Ended,
            Wait::Running | Wait::Gone => {
                self.clocks.running.push(tid);
                Doing::Running
            }
            Wait::Sleep | Wait::Other => Doing::Asleep,
            wait @ (Wait::Timed | Wait::Futex { .. }) if self.is_behind_parked(tid, wait) => {
                Doing::Behind
            }
            Wait::Timed => Doing::Waiting,
            _ => Doing::Blocked,
        }
    }

    fn is_open_to_outside(&mut self, thread: ThreadId) -> bool {
        self.family.tid_of(thread).is_some_and(|tid| {
            let wait = self.family.wait_of(tid);
            matches!(wait, Wait::Input(_) | Wait::Pause | Wait::Signal)
                && outside_of(self.family, tid).can_end(wait)
        })
    }

    fn now(&self) -> u64 {
        crate::journal::now()
    }

    fn has_lasted(&mut self, clock: Clock, limit: Duration) -> bool {
        let processes = self.family.processes.keys().copied();
        let cpu: Duration = processes.map(inspect::cpu_time).sum();
        let since_last_look = cpu.saturating_sub(std::mem::replace(&mut self.clocks.cpu, cpu));
        if self.is_stepping {
            self.clocks.turn.overlook(since_last_look);
            self.clocks.schedule.overlook(since_last_look);
        }
        let running = self.clocks.running.clone();
        self.clocks.get(clock).is_used_up(limit, cpu, &running)
    }

    fn restart(&mut self, clock: Clock) {
        *self.clocks.get(clock) = Patience::new();
    }
}
