//! Ends a plain run that has stopped making progress.

use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use nix::unistd::{Pid, getpid, gettid};

use super::PlainRun;
use crate::checks::{Fate, Hang, Proof};
use crate::inspect::{self, EffortMeter, StallClock, Wait};

const LONGEST_TICK: Duration = Duration::from_millis(100);
/// While the barrier between two steps may have to give way before a library's time limit does.
const BARRIER_TICK: Duration = Duration::from_millis(10);
const BARRIER_PATIENCE: Duration = Duration::from_secs(1);

struct PlainStall {
    since: Instant,
    last_look: Instant,
    clock: StallClock,
    meter: EffortMeter,
}

impl PlainStall {
    fn new() -> Self {
        Self {
            since: Instant::now(),
            last_look: Instant::now(),
            clock: StallClock::new(true),
            meter: EffortMeter::default(),
        }
    }

    fn look(&mut self, interval: Duration) {
        let processes = inspect::descendants(getpid());
        let mut threads = processes.iter().copied().flat_map(inspect::threads_of);
        let is_running = |tid: Pid| tid != gettid() && Wait::of(tid) == Wait::Running;
        let wants_core = threads.any(is_running);
        let effort = self
            .meter
            .read(&processes, wants_core, inspect::own_traffic());
        let elapsed = std::mem::replace(&mut self.last_look, Instant::now()).elapsed();
        self.clock.advance(elapsed, interval, effort);
    }
}

/// The watchdog blocks every signal, so as to take none that was sent to the whole process. One
/// that was sent to this very thread, as by a collector that stops them all, needs its answer.
fn answer_own_signals() {
    let pending = inspect::status(gettid()).map_or(0, |status| status.sigpnd);
    if pending == 0 {
        return;
    }
    let mut own = *SigSet::empty().as_ref();
    for number in (1..=64).filter(|number| pending >> (number - 1) & 1 == 1) {
        // SAFETY: the set is initialised. `SigSet::add` has no names for real-time signals.
        unsafe { libc::sigaddset(&mut own, number) };
    }
    // SAFETY: the set began as an empty `SigSet`.
    let own = unsafe { SigSet::from_sigset_t_unchecked(own) };
    let _ = own.thread_unblock().and_then(|()| own.thread_block());
}

impl PlainRun {
    pub(super) fn watch(&self) {
        let (journal, plan, timeout) = (self.journal, &self.plan, self.scenario.timeout);
        let interval = (timeout / 10).min(LONGEST_TICK);
        let (mut seen, mut stall) = (0, PlainStall::new());
        loop {
            std::thread::sleep(interval.min(BARRIER_TICK));
            let progress = journal.progress(plan);
            let patience = BARRIER_PATIENCE.min(timeout / 2);
            if progress != seen || journal.ease_barrier(plan, stall.since.elapsed(), patience) {
                (seen, stall) = (progress, PlainStall::new());
            } else if stall.last_look.elapsed() >= interval {
                answer_own_signals();
                stall.look(interval);
            }
            if stall.clock.stalled >= timeout {
                if !journal.lift_stage_barrier(plan) {
                    break;
                }
                stall = PlainStall::new();
            }
        }
        self.conclude(Fate::Hung(Hang {
            proof: Proof::TimedOut,
            places: Vec::new(),
            is_circle: false,
        }))
    }
}
