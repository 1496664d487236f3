//! Decides when a thread has had its turn.
//!
//! Patience runs on CPU time and sleep, not on the clock, so a busy machine does not change a schedule.

use std::time::{Duration, Instant};

use nix::time::ClockId;
use nix::unistd::Pid;

use super::waiting;

/// A thread that is stuck in a driver neither runs nor sleeps, and must not keep its turn for ever.
const LONGEST_STARVATION: Duration = Duration::from_secs(5);

pub struct Patience {
    process: Pid,
    began: Instant,
    cpu_at_start: Duration,
    slept: Duration,
    last_look: Instant,
    /// The preemptions of the running threads, and the CPU time, when the turn first looked long.
    yields_since: Option<(u64, Duration)>,
}

impl Patience {
    pub fn new(process: Pid) -> Self {
        let now = Instant::now();
        Self {
            process,
            began: now,
            cpu_at_start: cpu_time(process),
            slept: Duration::ZERO,
            last_look: now,
            yields_since: None,
        }
    }

    /// `running` are the threads that want a core. If there are none, the time counts as sleep.
    pub fn is_used_up(&mut self, limit: Duration, running: &[Pid]) -> bool {
        let since_last_look = std::mem::replace(&mut self.last_look, Instant::now()).elapsed();
        if running.is_empty() {
            self.slept += since_last_look;
        }
        if self.began.elapsed() > limit.saturating_add(LONGEST_STARVATION) {
            return true;
        }
        let cpu = cpu_time(self.process);
        cpu.saturating_sub(self.cpu_at_start) + self.slept > limit
            || (self.began.elapsed() > limit && self.only_yield(running, cpu))
    }

    /// On a busy machine, a loop of `sched_yield` gives every time slice away and uses next to no CPU.
    fn only_yield(&mut self, running: &[Pid], cpu: Duration) -> bool {
        const SLICES_EACH: u64 = 4;
        const NEXT_TO_NOTHING: Duration = Duration::from_micros(30);
        let preemptions: u64 = running
            .iter()
            .filter_map(|&tid| waiting::status(tid)?.nonvoluntary_ctxt_switches)
            .sum();
        let (before, cpu_before) = *self.yields_since.get_or_insert((preemptions, cpu));
        let slices = preemptions.saturating_sub(before);
        slices > SLICES_EACH * running.len() as u64
            && cpu.saturating_sub(cpu_before) < NEXT_TO_NOTHING * slices as u32
    }
}

fn cpu_time(process: Pid) -> Duration {
    ClockId::pid_cpu_clock_id(process)
        .and_then(ClockId::now)
        .map_or(Duration::ZERO, Duration::from)
}
