//! What a phase is given, and what it gives back.

use std::time::Duration;

use regtest_fwd::gpu::{self, Gpu};
use serde_json::Value;

use super::PhaseOptions;
use super::pace::Pulse;
use crate::finding::Kind;
use crate::scenario::Actor;

/// What a phase works with.
pub struct Setup<'a> {
    pub gpu: &'a Gpu,
    pub options: &'a PhaseOptions,
    pub device: usize,
    pub threads: usize,
    pub is_cuda: bool,
    /// Short enough that the watchdog never takes a kernel's own wait for a hang.
    pub wait_limit: Duration,
    pub pulse: Pulse<'a>,
    /// The launches that the probe has seen, where it can see them.
    pub launches_seen: Option<&'a (dyn Fn() -> u64 + Sync)>,
}

impl Setup<'_> {
    /// Runs `work` on this many threads, each with the device selected. The calling one is number 0,
    /// since it has the phase's range open.
    pub fn on_threads(
        &self,
        count: usize,
        work: impl Fn(usize) -> gpu::Result<()> + Sync,
    ) -> gpu::Result<()> {
        let (gpu, device, work) = (self.gpu, self.device, &work);
        std::thread::scope(|scope| {
            let mut others = Vec::new();
            for thread in 1..count {
                let builder =
                    std::thread::Builder::new().name(Actor::TestThread(thread).to_string());
                // It works even if selecting fails, since another thread may wait for its end.
                let started =
                    builder.spawn_scoped(scope, move || gpu.select(device).and(work(thread)));
                others.push(started.map_err(|error| {
                    gpu::Error::Unusable(format!("cannot start a thread: {error}"))
                })?);
            }
            gpu.select(device)?;
            work(0)?;
            others
                .into_iter()
                .try_for_each(|other| other.join().expect("a launch does not panic"))
        })
    }
}

/// What a phase that ran has to say.
#[derive(Clone)]
pub struct Measured {
    pub summary: String,
    pub figures: Value,
    pub launches: u64,
    pub fault: Option<PhaseFault>,
    /// Whether anything was expected of it, beyond right results.
    pub was_judged: bool,
}

#[derive(Clone)]
pub struct PhaseFault {
    pub kind: Kind,
    pub summary: String,
}

impl PhaseFault {
    pub fn new(kind: Kind, summary: String) -> Self {
        Self { kind, summary }
    }
}
