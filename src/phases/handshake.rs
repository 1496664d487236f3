//! One kernel waits for a later one. A profiler that serialises the two makes the wait time out.

use std::time::Instant;

use regtest_fwd::gpu::{Error, Launch, Result};
use serde_json::json;

use super::options::ExpectedOverlap;
use super::{KERNELS, Measured, PhaseFault, Setup};
use crate::finding::Kind;
use crate::report::elapsed;

const FINISHED: u32 = 1;
const TIMED_OUT: u32 = 2;

pub fn run(setup: &Setup) -> Result<Measured> {
    let gpu = setup.gpu;
    let (first, second) = setup.options.devices;
    if second >= gpu.device_count() {
        return Err(Error::Lacking(format!(
            "there is no device {second}; --devices {first},{first} uses two streams of one device"
        )));
    }
    let modules = [gpu.module(first, KERNELS)?, gpu.module(second, KERNELS)?];
    let waiter = modules[0].kernel("await_flag")?;
    let signaller = modules[1].kernel("clear_flag")?;
    let words = gpu.shared_buffer::<u32>(first, second, 2)?;
    let streams = [gpu.stream(first)?, gpu.stream(second)?];

    let limit = gpu.properties(first)?.ticks(setup.wait_limit);
    let exchange = |flag: u32| {
        words.write(&[flag, 0])?;
        let started = Instant::now();
        // SAFETY: the arguments are those of kernels.cu, and both streams are drained below.
        unsafe {
            waiter.launch(&streams[0], Launch::new(1, 1), [words.address(0), limit])?;
            setup.pulse.beat();
            gpu.select(second)?;
            signaller.launch(&streams[1], Launch::new(1, 1), [words.address(0)])?;
        }
        for stream in &streams {
            stream.synchronize()?;
            setup.pulse.beat();
        }
        Ok::<_, Error>((words.read()?[1], started.elapsed().as_nanos() as u64))
    };
    // With the flag clear, nothing waits. A lazy runtime loads both kernels now, and not under the wait.
    exchange(0)?;
    let (outcome, time) = exchange(1)?;

    let place = if first == second {
        format!("two streams of device {first}")
    } else {
        format!("devices {first} and {second}")
    };
    let ending = if outcome == FINISHED {
        "finished"
    } else {
        "timed out"
    };
    let summary = format!("on {place}, the wait {ending} after {}", elapsed(time));
    // Serialising one device is what counter collection does. Serialising across devices never is right.
    let should_time_out =
        first == second && setup.options.expect == Some(ExpectedOverlap::Serialized);
    let fault = match (outcome, should_time_out) {
        (FINISHED, false) | (TIMED_OUT, true) => None,
        (FINISHED, true) => Some(PhaseFault::new(
            Kind::WrongResult,
            format!("kernels were expected to be serialised, but {summary}"),
        )),
        (TIMED_OUT, false) => Some(PhaseFault::new(
            Kind::Hang,
            format!(
                "kernels on {place} are serialised, so the one that waits for the other would hang"
            ),
        )),
        _ => Some(PhaseFault::new(
            Kind::WrongResult,
            "the waiting kernel did not run".into(),
        )),
    };
    Ok(Measured {
        summary,
        figures: json!({ "devices": [first, second], "timed_out": outcome == TIMED_OUT, "ns": time }),
        launches: 4,
        fault,
        was_judged: true,
    })
}
