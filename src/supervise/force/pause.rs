//! Stops all threads of a trial alike, to let time pass with no change of order.

use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::supervise::family::Family;

/// What is left of a pause: the threads that stay behind, since they would gain by the time that has passed.
pub struct Pause {
    behind: Vec<Pid>,
    until: Instant,
}

impl Pause {
    /// Returns after `length`. The threads that stay `behind` are to be kept for `longer` from then on.
    pub fn make(family: &mut Family, length: Duration, behind: Vec<Pid>, longer: Duration) -> Self {
        // A thread that is interrupted stays stopped for as long as we do not look at it.
        for &tid in family.threads.keys() {
            family.interrupt(tid);
        }
        std::thread::sleep(length);
        let until = Instant::now() + longer;
        Self { behind, until }
    }

    pub fn keeps(&self, tid: Pid) -> bool {
        self.behind.contains(&tid)
    }

    pub fn is_over(&self) -> bool {
        Instant::now() > self.until
    }

    pub fn end(self, family: &mut Family) {
        for tid in self.behind {
            family.unpark(tid);
        }
    }
}
