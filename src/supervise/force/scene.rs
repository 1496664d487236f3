//! All that the scheduler knows of a trial.

use std::time::Duration;

use crate::scenario::Actor;
use crate::supervise::lineage::{Lineage, ThreadId};

/// What a thread does while regtest does not keep it waiting.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Doing {
    Running,
    /// It will go on by itself, and may be the thread that comes late.
    Asleep,
    /// For a time limit, or for the world outside. That is how a runtime's helpers idle.
    Waiting,
    /// In a call of MPI. That may take a while by itself, or last until another rank comes.
    InMpi,
    /// For a lock that a parked thread has.
    Behind,
    /// Only another thread can wake it.
    Blocked,
    Ended,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Clock {
    /// Since the turn last changed hands, or got somewhere new.
    Turn,
    /// Since the schedule last got any further.
    Schedule,
}

pub trait Scene {
    fn lineage(&self) -> &Lineage;
    fn live_threads(&self) -> Vec<ThreadId>;
    fn doing(&mut self, thread: ThreadId) -> Doing;
    /// Whether it is blocked now, where not even a timer or a socket can wake it. Finding that out takes long.
    fn is_shut_in(&mut self, thread: ThreadId) -> bool;
    /// How often a thread that does not run now has woken.
    fn wake_ups(&self, thread: ThreadId) -> Option<u64>;
    /// In nanoseconds.
    fn now(&self) -> u64;
    fn has_lasted(&mut self, clock: Clock, limit: Duration) -> bool;
    fn restart(&mut self, clock: Clock);

    fn actor(&self, thread: ThreadId) -> Actor {
        self.lineage().actor(thread)
    }

    fn answers_to(&self, thread: ThreadId, actor: &Actor) -> bool {
        self.lineage().answers_to(thread, actor)
    }
}
