//! Tells slow from stuck. A profiler can slow launches a thousandfold, and a deep queue would then
//! turn one synchronisation into minutes of silence.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use regtest_fwd::gpu::Result;

use crate::journal::{Journal, Phase};
use crate::report::Bar;

/// Shows the watchdog, and the user, that a phase is getting somewhere.
pub struct Pulse<'a> {
    phase: Phase,
    journal: &'a Journal,
    bar: Bar,
    done: AtomicU64,
}

impl<'a> Pulse<'a> {
    pub fn new(phase: Phase, journal: &'a Journal) -> Self {
        Self {
            phase,
            journal,
            bar: Bar::new(),
            done: AtomicU64::new(0),
        }
    }

    pub fn beat(&self) {
        self.journal.beat();
    }

    /// Makes `count` of the phase's `total` launches, and lets the device catch up whenever that
    /// would otherwise take long. At full speed the waits cost under 1%.
    pub fn launch_all(
        &self,
        count: u64,
        total: u64,
        mut launch: impl FnMut(u64) -> Result<()>,
        catch_up: impl Fn() -> Result<()>,
    ) -> Result<()> {
        const AIM: Duration = Duration::from_millis(50);
        let (mut next, mut batch) = (0, 8);
        while next < count {
            let started = Instant::now();
            let end = count.min(next + batch);
            for index in next..end {
                launch(index)?;
                self.beat();
            }
            catch_up()?;
            if started.elapsed() < AIM {
                batch = (batch * 2).min(4096);
            } else {
                batch = (batch / 2).max(4);
            }
            let done = self.done.fetch_add(end - next, Relaxed) + end - next;
            self.bar.show_or_log(
                done as f64 / total as f64,
                format!("{}: {done} of {total} launches", self.phase.name()),
            );
            next = end;
        }
        Ok(())
    }
}
