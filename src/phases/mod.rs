//! GPU work after the race, to show that a runtime and its profiler still behave.
//!
//! Each phase is written once, over `fwd`'s device interface.

mod cooperative;
mod handshake;
mod multistream;
mod options;
mod pace;
mod storm;

use std::ffi::CString;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use regtest_fwd::gpu::{self, Gpu, Kernels};
use regtest_fwd::{Arguments, Role};
use serde_json::Value;

pub use options::Options;

use crate::embedded::abi::Op;
use crate::finding::{Activity, Finding, Kind, Span};
use crate::journal::{Journal, Phase, Stage, now};
use crate::report::{PhaseRow, Verdict};
use crate::scenario::Scenario;
use crate::trial::Loaded;
use pace::Pulse;

const KERNELS: Kernels = Kernels {
    source: include_str!("../../kernels/kernels.cu"),
    ptx: include_str!("../../kernels/kernels.ptx"),
};

/// What a phase works with.
struct Bench<'a> {
    gpu: &'a Gpu,
    options: &'a Options,
    device: usize,
    threads: usize,
    /// Short enough that the watchdog never takes a kernel's own wait for a hang.
    wait_limit: Duration,
    pulse: Pulse<'a>,
    /// The launches that the probe has seen, where it can see them.
    launches_seen: Option<&'a dyn Fn() -> u64>,
}

/// What a phase that ran has to say.
struct Measured {
    summary: String,
    figures: Value,
    fault: Option<Fault>,
    /// Whether anything was expected of it, beyond right results.
    was_judged: bool,
}

struct Fault {
    kind: Kind,
    summary: String,
}

impl Fault {
    fn new(kind: Kind, summary: String) -> Self {
        Self { kind, summary }
    }
}

pub struct Finished {
    pub row: PhaseRow,
    pub finding: Option<Finding>,
    pub span: Span,
}

/// Runs the phases, handing each to `on_finished` at once, since the next may never return.
pub fn run(
    options: &Options,
    scenario: &Scenario,
    loaded: &Loaded,
    journal: &Journal,
    mut on_finished: impl FnMut(Finished),
) -> anyhow::Result<()> {
    let phases = options.phases()?;
    let Some(&first) = phases.first() else {
        return Ok(());
    };
    journal.enter(Stage::Working(first));
    let gpu = open(scenario, loaded, options.devices.0);
    let launches_seen = || journal.counts.calls[Op::HipLaunch as usize].load(Relaxed);
    let sees_hip = journal
        .record(&Default::default())
        .registrations
        .iter()
        .any(|registration| registration.role == Role::Hip)
        && scenario.reload.is_none_or(|races| races == 1);

    for phase in phases {
        journal.enter(Stage::Working(phase));
        let started = now();
        let result = gpu.as_ref().map_err(Clone::clone).and_then(|gpu| {
            let bench = Bench {
                gpu,
                options,
                device: options.devices.0,
                threads: scenario.threads,
                wait_limit: options.wait_limit.min(scenario.timeout / 2),
                pulse: Pulse::new(phase, journal),
                launches_seen: sees_hip.then_some(&launches_seen),
            };
            let work = match phase {
                Phase::Storm => storm::run,
                Phase::Multistream => multistream::run,
                Phase::Handshake => handshake::run,
                Phase::Cooperative => cooperative::run,
            };
            let measured = in_range(loaded, phase, || work(&bench));
            // Asked even after a failure, so that the next phase starts afresh.
            let released = gpu.check_releases();
            let measured = measured?;
            released?;
            Ok(measured)
        });
        on_finished(finish(phase, started, result)?);
    }
    // After a failed call the context may be beyond saving, and that has been reported.
    if let Ok(gpu) = gpu
        && let Err(error) = gpu.close()
    {
        log::warn!("{error}");
    }
    Ok(())
}

fn open(scenario: &Scenario, loaded: &Loaded, device: usize) -> gpu::Result<Gpu> {
    let lacking = |reason: &str| gpu::Error::Lacking(reason.into());
    let runtime = loaded
        .runtime(Role::Hip)
        .or(loaded.runtime(Role::Cuda))
        .ok_or_else(|| lacking("neither HIP nor the CUDA driver is loaded"))?;
    if runtime.is_mock()
        || scenario
            .libraries
            .iter()
            .any(|library| library.builtin && library.role == Some(runtime.role()))
    {
        return Err(lacking("no device: HIP is a stand-in"));
    }
    // SAFETY: the library plays that role, and stays loaded.
    let gpu = unsafe { Gpu::new(runtime) }?;
    if device < gpu.device_count() {
        Ok(gpu)
    } else {
        Err(lacking(&format!("there is no device {device}")))
    }
}

/// Runs `work` inside a range named after the phase, if a marker library is loaded.
fn in_range<T>(loaded: &Loaded, phase: Phase, work: impl FnOnce() -> T) -> T {
    let Some(markers) = loaded.runtime(Role::Roctx).or(loaded.runtime(Role::Nvtx)) else {
        return work();
    };
    let Some([push, pop]) = markers.role().range_calls() else {
        return work();
    };
    let (Ok(push), Ok(pop)) = (markers.function(push), markers.function(pop)) else {
        return work();
    };
    let name = CString::new(phase.name()).unwrap_or_default();
    let mut arguments = Arguments::default();
    arguments[0] = name.as_ptr() as usize;
    // SAFETY: a push takes a C string.
    unsafe { push.call(&arguments) };
    let result = work();
    // SAFETY: a pop takes nothing, or in the mocks the same string.
    unsafe { pop.call(&arguments) };
    result
}

fn finish(phase: Phase, started: u64, result: gpu::Result<Measured>) -> anyhow::Result<Finished> {
    let name = phase.name();
    let mut row = PhaseRow {
        name: name.into(),
        verdict: Verdict::Skipped,
        summary: String::new(),
        figures: Value::Null,
    };
    let mut fault = None;
    match result {
        Ok(measured) => {
            row.verdict = if measured.was_judged {
                Verdict::Clean
            } else {
                Verdict::Observed
            };
            row.summary = measured.summary;
            row.figures = measured.figures;
            fault = measured.fault;
        }
        Err(gpu::Error::Lacking(reason)) => row.summary = reason,
        Err(error @ gpu::Error::Status { .. }) => {
            row.summary = error.to_string();
            fault = Some(Fault::new(Kind::WrongResult, error.to_string()));
        }
        Err(error) => return Err(anyhow!("cannot run the {name} phase: {error}")),
    }
    if fault.is_some() {
        row.verdict = Verdict::Fault;
    }
    Ok(Finished {
        row,
        finding: fault.map(|Fault { kind, summary }| {
            Finding::new(kind, name, format!("{name}: {summary}")).without_race()
        }),
        span: Span {
            thread: "main".into(),
            activity: Activity::Phase,
            name: name.into(),
            started,
            ended: Some(now()),
            result: None,
            has_failed: false,
        },
    })
}
