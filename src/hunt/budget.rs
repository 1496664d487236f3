//! Shares `--time` between the search, the explanation of what it finds, and the replays.

use std::time::{Duration, Instant};

/// What follows the search may run over by this part of the time.
const OVERTIME: f64 = 0.15;
/// At most this part of a judgement's time is kept for replays.
const REPLAYING: f64 = 0.3;

#[derive(Clone, Copy)]
pub struct Budget {
    pub started: Instant,
    pub time: Option<Duration>,
}

/// The time for one judgement.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub explaining_ends: Instant,
    pub ends: Instant,
}

impl Budget {
    /// With no `--time`, how long a failure is worked on.
    pub const WITHOUT_LIMIT: Duration = Duration::from_secs(10);

    pub fn search_ends(self) -> Option<Instant> {
        Some(self.started + self.time?)
    }

    pub fn is_spent(self) -> bool {
        self.search_ends().is_some_and(|end| Instant::now() > end)
    }

    /// A trial of the search that is under way gets until then.
    pub fn last_trial_ends(self) -> Option<Instant> {
        Some(self.started + self.time?.mul_f64(1.0 + OVERTIME / 2.0))
    }

    /// How long to go on looking for holds that force a failure which was seen now.
    pub fn forcing_ends(self) -> Instant {
        self.search_ends()
            .unwrap_or(Instant::now() + Self::WITHOUT_LIMIT)
    }

    /// For the judgement of a failure that was seen at `seen`. A hang that had to last through
    /// `--timeout` comes after the time is up, and still gets the overtime.
    pub fn allowance(self, seen: Instant, for_replays: Duration) -> Allowance {
        let now = Instant::now();
        let ends = match self.time {
            Some(time) => seen.max(self.started + time) + time.mul_f64(OVERTIME),
            None => now + 3 * Self::WITHOUT_LIMIT,
        };
        Allowance {
            explaining_ends: ends
                - for_replays.min(ends.saturating_duration_since(now).mul_f64(REPLAYING)),
            ends,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_judgement_ends_within_a_fifth_of_the_time_and_leaves_some_for_replays() {
        let time = Duration::from_secs(100);
        for elapsed in [0, 50, 99, 110].map(Duration::from_secs) {
            let Some(started) = Instant::now().checked_sub(elapsed) else {
                continue;
            };
            let allowance = Budget {
                started,
                time: Some(time),
            }
            .allowance(started, time);
            assert!(allowance.ends <= started + time.mul_f64(1.2));
            assert!(allowance.explaining_ends < allowance.ends);
        }
    }
}
