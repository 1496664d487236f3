//! Decides when a thread has had its turn.
//!
//! Patience runs on CPU time and sleep, not on the clock, so a busy machine does not change a schedule.

use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::inspect;

/// A thread that is stuck in a driver neither runs nor sleeps, and must not keep its turn for ever.
const LONGEST_STARVATION: Duration = Duration::from_secs(5);
/// If we come back later than this, it was we who slept.
const LONGEST_GAP: Duration = Duration::from_millis(5);

pub struct Patience {
    began: Instant,
    /// Taken at the first look, which most turns never need.
    cpu_at_start: Option<Duration>,
    slept: Duration,
    last_look: Instant,
    /// The preemptions of the running threads, and the CPU time, when the turn first looked long.
    yields_since: Option<(u64, Duration)>,
}

impl Patience {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            began: now,
            cpu_at_start: None,
            slept: Duration::ZERO,
            last_look: now,
            yields_since: None,
        }
    }

    /// This much of the trial's CPU time since the last look was not its own.
    pub fn overlook(&mut self, cpu: Duration) {
        if let Some(start) = &mut self.cpu_at_start {
            *start += cpu;
        }
    }

    /// Starts again, but for the time that has been slept.
    pub fn overlook_all_work(&mut self) {
        *self = Self {
            slept: self.slept,
            ..Self::new()
        };
    }

    /// `cpu` is the trial's CPU time so far, and `running` are the threads that want a core. If
    /// there are none, the time counts as sleep.
    pub fn is_used_up(&mut self, limit: Duration, cpu: Duration, running: &[Pid]) -> bool {
        let since_last_look = std::mem::replace(&mut self.last_look, Instant::now()).elapsed();
        if running.is_empty() {
            self.slept += since_last_look.min(LONGEST_GAP);
        }
        let worked = cpu.saturating_sub(*self.cpu_at_start.get_or_insert(cpu));
        let elapsed = self.began.elapsed();
        worked + self.slept > limit
            || elapsed > limit.saturating_add(LONGEST_STARVATION)
            || elapsed > limit && self.only_yield(running, cpu)
    }

    /// On a busy machine, a loop of `sched_yield` gives every time slice away and uses next to no CPU.
    fn only_yield(&mut self, running: &[Pid], cpu: Duration) -> bool {
        const SLICES_EACH: u64 = 4;
        const NEXT_TO_NOTHING: Duration = Duration::from_micros(30);
        let preemptions: u64 = running
            .iter()
            .filter_map(|&tid| inspect::status(tid)?.nonvoluntary_ctxt_switches)
            .sum();
        let (before, cpu_before) = *self.yields_since.get_or_insert((preemptions, cpu));
        let slices = preemptions.saturating_sub(before);
        slices > SLICES_EACH * running.len() as u64
            && cpu.saturating_sub(cpu_before) < NEXT_TO_NOTHING * slices as u32
    }
}
