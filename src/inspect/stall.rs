//! How long a trial has been stalled, which is not the same as how long it has been quiet.
//!
//! Time during which nobody was watching does not count, and time during which the trial was
//! starved or visibly at work counts for little. It does count, so that every trial ends.

use std::time::Duration;

/// How many seconds of each kind make one second of a stall.
const STARVED: u32 = 10;
const PRODUCING: u32 = 4;
/// Where the subject is known to take its time, or nothing is known of it yet.
const PRODUCING_SLOWLY: u32 = 20;
const COMPUTING_SLOWLY: u32 = 5;

/// What a trial did between two looks.
#[derive(Debug, Clone, Copy, Default)]
pub struct Effort {
    pub cpu: Duration,
    /// A thread is running, or would be if it had a core.
    pub wants_core: bool,
    /// It has read or written files, or filled more memory.
    pub has_results: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct StallClock {
    pub stalled: Duration,
    may_be_slow: bool,
}

impl StallClock {
    pub fn new(may_be_slow: bool) -> Self {
        Self {
            stalled: Duration::ZERO,
            may_be_slow,
        }
    }

    /// `elapsed` has passed since the last look, which was meant to be `interval` ago.
    pub fn advance(&mut self, elapsed: Duration, interval: Duration, effort: Effort) {
        const LATENESS: Duration = Duration::from_millis(10);
        // A look that is far too late means that we were suspended, or starved ourselves.
        let mut time = elapsed.min(interval * 2 + LATENESS);
        let is_computing = effort.wants_core || effort.cpu > time / 2;
        if effort.wants_core {
            time = effort.cpu.clamp(time / STARVED, time);
        }
        self.stalled += match (effort.has_results, self.may_be_slow) {
            (true, true) => time / PRODUCING_SLOWLY,
            (true, false) => time / PRODUCING,
            (false, true) if is_computing => time / COMPUTING_SLOWLY,
            (false, _) => time,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn after(elapsed: Duration, may_be_slow: bool, effort: Effort) -> u128 {
        let mut clock = StallClock::new(may_be_slow);
        clock.advance(elapsed, SECOND, effort);
        clock.stalled.as_millis()
    }

    #[test]
    fn a_blocked_trial_stalls_in_real_time_unless_we_were_suspended() {
        assert_eq!(after(SECOND, true, Effort::default()), 1000);
        assert_eq!(after(SECOND * 3600, true, Effort::default()), 2010);
    }

    #[test]
    fn a_starved_trial_stalls_by_its_cpu_time() {
        let with_cpu = |milliseconds| Effort {
            cpu: Duration::from_millis(milliseconds),
            wants_core: true,
            has_results: false,
        };
        assert_eq!(after(SECOND, false, with_cpu(2000)), 1000);
        assert_eq!(after(SECOND, false, with_cpu(300)), 300);
        assert_eq!(after(SECOND, false, with_cpu(0)), 100);
        assert_eq!(after(SECOND, true, with_cpu(1000)), 200);
    }

    #[test]
    fn work_slows_the_clock_but_never_stops_it() {
        let writing = Effort {
            has_results: true,
            ..Effort::default()
        };
        assert_eq!(
            (after(SECOND, true, writing), after(SECOND, false, writing)),
            (50, 250)
        );
    }
}
