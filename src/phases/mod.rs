//! GPU work after the call test, to show that a runtime and its profiler still behave.
//!
//! Each phase is written once, over `fwd`'s device interface.

mod cooperative;
mod handshake;
mod multistream;
mod options;
mod pace;
mod records;
mod setup;
mod spans;
mod storm;
mod witness;

use std::ffi::CString;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{anyhow, bail};
use regtest_fwd::gpu::{self, Cupti, Gpu, Kernels};
use regtest_fwd::{Arguments, Role};
use serde_json::Value;

pub use options::PhaseOptions;

use crate::devices::{Device, Devices};
use crate::embedded::abi::Op;
use crate::finding::{Activity, Finding, Kind, Span};
use crate::journal::{Journal, Phase, Stage, now};
use crate::note::Note;
use crate::report::{PhaseRow, Verdict};
use crate::scenario::Scenario;
use crate::trial::Loaded;
use pace::Pulse;
use records::KernelRecorder;
use setup::{Measured, PhaseFault, Setup};

const KERNELS: Kernels = Kernels {
    source: include_str!("../../kernels/kernels.cu"),
    ptx: include_str!("../../kernels/kernels.ptx"),
};

pub struct Finished {
    pub row: PhaseRow,
    pub finding: Option<Finding>,
    pub span: Span,
}

/// Runs the phases, handing each to `on_finished` at once, since the next may never return. On CUDA
/// each comes a second time, with what CUPTI has witnessed.
pub fn run(
    options: &PhaseOptions,
    scenario: &Scenario,
    loaded: &Loaded,
    journal: &Journal,
    mut on_finished: impl FnMut(Finished),
) -> anyhow::Result<()> {
    let phases = options.phases(scenario)?;
    let Some(&first) = phases.first() else {
        return Ok(());
    };
    journal.enter(Stage::Working(first));
    let gpu = open(scenario, loaded, options.devices.0);
    let runner = PhaseRunner {
        gpu: &gpu,
        options,
        scenario,
        loaded,
        journal,
    };
    if let Err(gpu::Error::Lacking(_)) = &gpu
        && loaded.runtime(Role::Hip).is_some()
        && Devices::of_this_machine().amd == Device::Denied
    {
        bail!("no phase can run: {}", Note::DeviceDenied);
    }
    if gpu.is_ok() {
        stop_tracing_of_call_test(loaded);
    }

    // All are timed before CUPTI is even loaded.
    let mut passed = Vec::new();
    for &phase in phases.iter().filter(|&&phase| phase != Phase::Spans) {
        let started = now();
        let result = runner.run(phase, work_of(phase));
        passed.extend(
            result
                .clone()
                .ok()
                .filter(|measured| measured.fault.is_none())
                .map(|measured| (phase, measured)),
        );
        on_finished(finish(phase, started, result)?);
    }
    let recorder = match &gpu {
        Ok(_) if runner.is_cuda() => KernelRecorder::open(scenario, loaded),
        Ok(_) => Err("it needs CUDA's CUPTI".into()),
        Err(error) => Err(error.to_string()),
    };
    for (phase, measured) in passed.into_iter().filter(|_| runner.is_cuda()) {
        let started = now();
        let result = match &recorder {
            Ok(recorder) => {
                witness::repeat(measured, *recorder, || runner.run(phase, work_of(phase)))
            }
            Err(reason) => Ok(witness::unwitnessed(measured, reason)),
        };
        let mut finished = finish(phase, started, result)?;
        finished.row.unwitnessed = recorder.as_ref().err().cloned();
        on_finished(finished);
    }
    if phases.contains(&Phase::Spans) {
        let started = now();
        let result = runner.run(Phase::Spans, |setup| {
            spans::run(setup, recorder.map_err(gpu::Error::Lacking)?)
        });
        on_finished(finish(Phase::Spans, started, result)?);
    }
    // After a failed call the context may be beyond saving, and that has been reported.
    if let Ok(gpu) = gpu
        && let Err(error) = gpu.close()
    {
        log::warn!("{error}");
    }
    Ok(())
}

struct PhaseRunner<'a> {
    gpu: &'a gpu::Result<Gpu>,
    options: &'a PhaseOptions,
    scenario: &'a Scenario,
    loaded: &'a Loaded,
    journal: &'a Journal,
}

impl PhaseRunner<'_> {
    fn is_cuda(&self) -> bool {
        self.loaded.runtime(Role::Hip).is_none()
    }

    fn run(
        &self,
        phase: Phase,
        work: impl FnOnce(&Setup) -> gpu::Result<Measured>,
    ) -> gpu::Result<Measured> {
        let Self {
            options,
            scenario,
            journal,
            ..
        } = *self;
        journal.enter(Stage::Working(phase));
        let gpu = self.gpu.as_ref().map_err(Clone::clone)?;
        let launches_seen = || journal.counts.calls[Op::HipLaunch as usize].load(Relaxed);
        let sees_hip =
            journal.probe_has_seen(Role::Hip) && scenario.reload.is_none_or(|cycles| cycles == 1);
        let setup = Setup {
            gpu,
            options,
            device: options.devices.0,
            threads: scenario.threads,
            is_cuda: self.is_cuda(),
            wait_limit: options.wait_limit.min(scenario.timeout / 2),
            pulse: Pulse::new(phase, journal),
            launches_seen: sees_hip.then_some(&launches_seen),
        };
        let measured = in_range(self.loaded, phase, || work(&setup));
        // Asked even after a failure, so that the next phase starts afresh.
        let released = gpu.check_releases();
        let measured = measured?;
        released.map(|()| measured)
    }
}

fn work_of(phase: Phase) -> fn(&Setup) -> gpu::Result<Measured> {
    match phase {
        Phase::Storm => storm::run,
        Phase::Multistream => multistream::run,
        Phase::Handshake => handshake::run,
        Phase::Cooperative => cooperative::run,
        Phase::Spans => unreachable!("it runs only under CUPTI"),
    }
}

/// The call test of the role `cupti` leaves recording on, which would slow the timed runs.
fn stop_tracing_of_call_test(loaded: &Loaded) {
    // SAFETY: the library plays that role, and stays loaded.
    let cupti = loaded
        .runtime(Role::Cupti)
        .map(|runtime| unsafe { Cupti::new(runtime) });
    if let Some(Err(error)) = cupti.map(|cupti| cupti?.stop()) {
        log::warn!("{error}");
    }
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
        unwitnessed: None,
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
            fault = Some(PhaseFault::new(Kind::WrongResult, error.to_string()));
        }
        Err(error) => return Err(anyhow!("cannot run the {name} phase: {error}")),
    }
    if fault.is_some() {
        row.verdict = Verdict::Fault;
    }
    Ok(Finished {
        row,
        finding: fault.map(|PhaseFault { kind, summary }| {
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
