//! Counts how many kernels on different streams overlap, which shows whether a profiler serialises them.

use regtest_fwd::gpu::{Launch, Result};
use serde_json::json;

use super::options::ExpectedOverlap;
use super::pace::QueueDepth;
use super::{KERNELS, Measured, PhaseFault, Setup};
use crate::finding::Kind;

/// Each kernel adds `i + 1` to float `i` of its stream's own, so overlap cannot excuse a wrong sum.
const FLOATS: usize = 16;

pub fn run(setup: &Setup) -> Result<Measured> {
    let Setup {
        gpu,
        device,
        options,
        ..
    } = *setup;
    let module = gpu.module(device, KERNELS)?;
    let kernel = module.kernel("overlap")?;
    let count = options.streams as usize;
    let counters = gpu.buffer::<u32>(device, 2)?;
    let sums = gpu.shared_buffer::<f32>(device, device, count * FLOATS)?;
    counters.write(&[0, 0])?;
    sums.write(&vec![0.0; count * FLOATS])?;
    let mut streams = Vec::new();
    for _ in 0..count {
        streams.push(gpu.stream(device)?);
        setup.pulse.beat();
    }

    let total = u64::from(options.streams) * u64::from(options.rounds);
    let dwell = gpu.properties(device)?.ticks(options.dwell);
    let launch = |index: u64| {
        let stream = index as usize % count;
        let arguments = [counters.address(0), sums.address(stream * FLOATS), dwell];
        // SAFETY: the arguments are those of kernels.cu, and the device is drained before the buffers go.
        unsafe { kernel.launch(&streams[stream], Launch::new(1, 64), arguments) }
    };
    setup
        .pulse
        .launch_all((total, total), QueueDepth::Shallow, launch, || {
            gpu.synchronize()
        })?;

    let overlapped = counters.read()?[1];
    let expected = |index: usize| (options.rounds as usize * (index % FLOATS + 1)) as f32;
    let wrong = sums
        .read()?
        .into_iter()
        .enumerate()
        .find(|&(index, sum)| sum != expected(index));
    let summary = format!("{overlapped} of {total} kernels on {count} streams overlapped");
    let fault = match (wrong, options.expect) {
        (Some((index, sum)), _) => Some(format!(
            "a sum on stream {} is {sum}, not {}",
            index / FLOATS,
            expected(index)
        )),
        (_, Some(ExpectedOverlap::Serialized)) if overlapped > 0 => Some(format!(
            "kernels were expected to be serialised, but {summary}"
        )),
        (_, Some(ExpectedOverlap::Concurrent)) if overlapped == 0 => Some(format!(
            "kernels were expected to run concurrently, but {summary}"
        )),
        _ => None,
    };
    let figures = json!({ "kernels": total, "streams": count, "overlapped": overlapped });
    Ok(Measured {
        summary,
        figures,
        launches: total,
        fault: fault.map(|summary| PhaseFault::new(Kind::WrongResult, summary)),
        was_judged: options.expect.is_some(),
    })
}
