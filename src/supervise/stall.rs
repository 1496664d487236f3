//! Decides whether a trial that has stopped making progress ever could again.
//!
//! Only proof counts. Whatever a timer, a device or another process might still end is left to
//! the timeout.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::unistd::Pid;

use super::waiting::{self, Wait};

/// Code that unlocks another thread's mutex exists, so a cycle beside live threads gets this long.
const CYCLE_GRACE: Duration = Duration::from_millis(300);

/// A thread, its process, and what it waits for.
pub type Sample = (Pid, Pid, Wait);

/// Threads that are asleep for good, and how often each has woken so far.
#[derive(Debug, Clone, PartialEq)]
pub struct Sleepers(Vec<(Pid, u64)>);

impl Sleepers {
    /// `None` if something other than a thread of the trial could wake one of them.
    pub fn of(samples: &[Sample], sees_children: bool) -> Option<Self> {
        let beyond_reach = |&(_, process, wait): &Sample| match wait {
            Wait::Futex {
                address, shared, ..
            } => {
                !shared
                    || !waiting::shared_memory(process)
                        .iter()
                        .any(|range| range.contains(&address))
            }
            Wait::Input => sees_children && !waiting::has_outside_input(process),
            Wait::ChildOrSignal => sees_children,
            Wait::Gone => true,
            Wait::Running | Wait::Sleep | Wait::Other => false,
        };
        let mut processes = samples.iter().map(|&(_, process, _)| process).unique();
        if !samples.iter().all(|(.., wait)| wait.is_endless())
            || !samples.iter().all(beyond_reach)
            || processes.any(waiting::has_timers)
        {
            return None;
        }
        samples
            .iter()
            .map(|&(tid, ..)| Some((tid, waiting::wake_ups(tid)?)))
            .collect::<Option<_>>()
            .map(Self)
    }

    /// Whether none of them has woken since.
    pub fn slept_on(&self) -> bool {
        self.0
            .iter()
            .all(|&(tid, count)| waiting::wake_ups(tid) == Some(count))
    }
}

/// A suspicion becomes a verdict when a later look finds the very same threads, none having woken.
#[derive(Default)]
pub struct Suspicion(Option<(Sleepers, Instant)>);

impl Suspicion {
    /// `forked_child` is the child of `during = "fork"`, which nothing in its parent can rescue.
    pub fn confirm(
        &mut self,
        samples: &[Sample],
        sees_children: bool,
        forked_child: Pid,
    ) -> Option<&'static str> {
        let child: Vec<Sample> = samples
            .iter()
            .copied()
            .filter(|&(_, process, _)| process == forked_child)
            .collect();
        let cycle = lock_cycle(samples);
        let reason = if cycle.is_empty() {
            "every thread is blocked for good"
        } else {
            "deadlock, each holds a lock that another wants"
        };
        let is_alive = |samples: &[Sample]| samples.iter().any(|&(.., wait)| wait != Wait::Gone);
        let suspects = [
            (samples, Duration::ZERO),
            (&child, Duration::ZERO),
            (&cycle, CYCLE_GRACE),
        ];
        let found = suspects
            .iter()
            .filter(|(threads, _)| is_alive(threads))
            .find_map(|&(threads, grace)| Some((Sleepers::of(threads, sees_children)?, grace)));
        match (found, &self.0) {
            (Some((sleepers, grace)), Some((earlier, since))) if sleepers == *earlier => {
                return (since.elapsed() > grace).then_some(reason);
            }
            (found, _) => self.0 = found.map(|(sleepers, _)| (sleepers, Instant::now())),
        }
        None
    }
}

/// Two or more threads, each waiting for a mutex that the next one holds.
fn lock_cycle(samples: &[Sample]) -> Vec<Sample> {
    let waits_for: BTreeMap<Pid, Pid> = samples
        .iter()
        .filter_map(|&(tid, _, wait)| Some((tid, wait.mutex_owner(tid)?)))
        .filter(|(tid, owner)| tid != owner)
        .collect();
    let in_cycle = |tid: Pid| {
        std::iter::successors(waits_for.get(&tid), |owner| waits_for.get(owner))
            .take(waits_for.len())
            .contains(&tid)
    };
    samples
        .iter()
        .copied()
        .filter(|&(tid, ..)| in_cycle(tid))
        .collect()
}
