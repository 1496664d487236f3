//! Tells slow from stuck. A profiler can slow launches a thousandfold, and a deep queue would then
//! turn one synchronisation into minutes of silence.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam::channel::{RecvTimeoutError, bounded};
use regtest_fwd::gpu::{Result, Signal};

use crate::journal::{Journal, Phase};
use crate::report::Bar;

/// How many launches are queued before the host waits for the device.
#[derive(Clone, Copy)]
pub enum QueueDepth {
    /// As many as the device gets through in a moment. At full speed the waits cost under 1%.
    Shallow,
    /// For kernels that report their progress to [`Pulse::listening_to`].
    Fixed(u64),
}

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

    /// Runs `work`, and meanwhile takes each change that kernels make to `progress` for a beat.
    pub fn listening_to<T>(&self, progress: &Signal, work: impl FnOnce() -> T) -> T {
        const INTERVAL: Duration = Duration::from_millis(20);
        let (working, ended) = bounded::<()>(0);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut seen = progress.read();
                while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    if std::mem::replace(&mut seen, progress.read()) != seen {
                        self.beat();
                    }
                }
            });
            let result = work();
            drop(working);
            result
        })
    }

    /// Makes `count` of the phase's `total` launches, and lets the device catch up as `depth` says.
    pub fn launch_all(
        &self,
        (count, total): (u64, u64),
        depth: QueueDepth,
        mut launch: impl FnMut(u64) -> Result<()>,
        catch_up: impl Fn() -> Result<()>,
    ) -> Result<()> {
        const AIM: Duration = Duration::from_millis(50);
        const LARGEST_BATCH: u64 = 4096;
        let (mut next, mut batch) = (0, 8);
        while next < count {
            let started = Instant::now();
            let end = count.min(next + batch);
            for index in next..end {
                launch(index)?;
                self.beat();
                if matches!(depth, QueueDepth::Fixed(most) if (index + 1) % most == 0) {
                    catch_up()?;
                }
            }
            if matches!(depth, QueueDepth::Shallow) || end == count {
                catch_up()?;
            }
            if started.elapsed() < AIM {
                batch = (batch * 2).min(LARGEST_BATCH);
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
