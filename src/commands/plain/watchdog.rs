//! Ends a plain run that has stopped making progress.

use std::time::Duration;

use super::Run;
use crate::checks::Fate;

impl Run {
    /// Counts ticks and not the clock, so that time spent stopped in a debugger is no hang.
    pub(super) fn watch(&self) {
        let tick = (self.scenario.timeout / 10).min(Duration::from_millis(100));
        let (mut seen, mut idle) = (0, Duration::ZERO);
        while idle < self.scenario.timeout {
            std::thread::sleep(tick);
            let progress = self.journal.progress(&self.plan);
            idle = if progress == seen {
                idle + tick
            } else {
                Duration::ZERO
            };
            seen = progress;
        }
        self.conclude(Fate::TimedOut(self.scenario.timeout))
    }
}
