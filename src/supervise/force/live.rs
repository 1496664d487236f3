//! A real trial, as the scheduler sees it.

use std::time::Duration;

use nix::unistd::Pid;

use super::patience::Patience;
use super::scene::{Clock, Doing, Scene};
use crate::inspect::{self, Outside, Wait};
use crate::supervise::family::Family;
use crate::supervise::lineage::{Lineage, ThreadId};
use crate::supervise::python;

/// What is kept from one look at the trial to the next.
pub struct Observations {
    turn: Patience,
    schedule: Patience,
    /// The threads that wanted a core when they were last looked at.
    running: Vec<Pid>,
    /// The trial's CPU time at the last look.
    cpu: Duration,
    pub was_gil_in_the_way: bool,
}

pub struct LiveScene<'a> {
    pub family: &'a mut Family,
    pub seen: &'a mut Observations,
    /// A thread is being single-stepped, which makes it thousands of times slower.
    pub is_stepping: bool,
}

impl Observations {
    pub fn new() -> Self {
        Self {
            turn: Patience::new(),
            schedule: Patience::new(),
            running: Vec::new(),
            cpu: Duration::ZERO,
            was_gil_in_the_way: false,
        }
    }

    fn clock(&mut self, clock: Clock) -> &mut Patience {
        match clock {
            Clock::Turn => &mut self.turn,
            Clock::Schedule => &mut self.schedule,
        }
    }

    pub fn overlook_all_work(&mut self) {
        self.turn.overlook_all_work();
        self.schedule.overlook_all_work();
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
    fn has_other_threads(&self, process: Pid) -> bool {
        let mut threads = self.family.threads.iter();
        threads.any(|(&tid, thread)| thread.process == process && tid != process)
    }

    fn is_behind_parked(&mut self, tid: Pid, wait: Wait) -> bool {
        let process = self.family.threads[&tid].process;
        let threads = self.family.threads.values();
        let mut parked = threads
            .filter(|other| other.process == process && other.is_parked())
            .peekable();
        if parked.peek().is_none() {
            return false;
        }
        // Python lets the GIL go for the calls that are sites.
        let may_have_gil = parked.any(|other| !other.is_before_call);
        let space = self.family.space(tid);
        let Wait::Futex { address, .. } = wait else {
            let is_behind = may_have_gil && python::waits_for_gil(tid, wait, space);
            self.seen.was_gil_in_the_way |= is_behind;
            return is_behind;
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
            // Only a leader stays gone without an event to say so, while its other threads go on. The
            // event of a whole process's end is on its way, and wakes the parent.
            Wait::Gone if self.has_other_threads(tid) => Doing::Ended,
            Wait::Running | Wait::Sleep | Wait::Timed
                if self.family.threads[&tid].mpi_return.is_some() =>
            {
                Doing::InMpi
            }
            Wait::FileLock(descriptor) => {
                let processes = self.family.processes.keys().copied();
                match inspect::lock_holder(tid, descriptor, processes) {
                    Some(_) => Doing::Blocked,
                    None => Doing::Waiting,
                }
            }
            Wait::Running | Wait::Gone => {
                self.seen.running.push(tid);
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

    fn is_shut_in(&mut self, thread: ThreadId) -> bool {
        let Some(tid) = self.family.tid_of(thread) else {
            return false;
        };
        match self.family.wait_of(tid) {
            wait @ (Wait::Input(_) | Wait::Pause | Wait::Signal) => {
                !outside_of(self.family, tid).can_end(wait)
            }
            Wait::Futex { .. } | Wait::Child | Wait::Gil | Wait::FileLock(_) => true,
            Wait::Running | Wait::Sleep | Wait::Timed | Wait::Other | Wait::Gone => false,
        }
    }

    fn wake_ups(&self, thread: ThreadId) -> Option<u64> {
        inspect::wake_ups(self.family.tid_of(thread)?)
    }

    fn now(&self) -> u64 {
        crate::journal::now()
    }

    fn has_lasted(&mut self, clock: Clock, limit: Duration) -> bool {
        let processes = self.family.processes.keys().copied();
        let cpu: Duration = processes.map(inspect::cpu_time).sum();
        let since_last_look = cpu.saturating_sub(std::mem::replace(&mut self.seen.cpu, cpu));
        if self.is_stepping {
            self.seen.turn.overlook(since_last_look);
            self.seen.schedule.overlook(since_last_look);
        }
        let running = self.seen.running.clone();
        self.seen.clock(clock).is_used_up(limit, cpu, &running)
    }

    fn restart(&mut self, clock: Clock) {
        *self.seen.clock(clock) = Patience::new();
    }
}
