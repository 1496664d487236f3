//! When the barrier between two steps gives way.
//!
//! A thread may wait at it with a lock in hand, as between a step that locks and one that unlocks.
//! The deadlock would be regtest's own, so whoever watches the trial lets the waiters through.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::unistd::Pid;

use super::Journal;
use crate::inspect::Wait;
use crate::scenario::Plan;

impl Journal {
    fn awaited_round(&self, plan: &Plan) -> Option<usize> {
        (0..plan.threads)
            .filter_map(|thread| self.gates.barrier_of(thread))
            .min()
    }

    /// Opens a barrier inside a stage if the threads that it waits for are blocked, or have spun
    /// or slept for `patience`. That costs only a little of the lockstep. Says whether it did.
    pub fn ease_barrier(&self, plan: &Plan, quiet: Duration, patience: Duration) -> bool {
        let Some(round) = self.awaited_round(plan) else {
            return false;
        };
        let is_blocked = |thread: usize| {
            let wait = Wait::of(Pid::from_raw(self.tids[thread].load(Relaxed)));
            wait.is_endless() || wait == Wait::Timed
        };
        let gives_way =
            !plan.starts_stage(round) && (quiet > patience || (0..plan.threads).all(is_blocked));
        if gives_way {
            self.gates.open_barrier(round);
        }
        gives_way
    }

    /// The last resort before a hang is called: opens the barrier between two stages, which the
    /// scenario asked for. Says whether anybody was waiting at one.
    pub fn lift_stage_barrier(&self, plan: &Plan) -> bool {
        let Some(round) = self.awaited_round(plan) else {
            return false;
        };
        if plan.starts_stage(round) {
            self.stage_lifted.store(true, Relaxed);
        }
        self.gates.open_barrier(round);
        true
    }
}
