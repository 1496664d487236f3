//! Many small launches: every one must run, be seen by the probe, and give the right result.

use std::time::{Duration, Instant};

use regtest_fwd::gpu::{Error, Launch, Result, Stream};
use serde_json::json;

use super::pace::QueueDepth;
use super::{KERNELS, Measured, PhaseFault, Setup};
use crate::finding::Kind;
use crate::report::elapsed;

const NAMES: [&str; 3] = ["tick", "tock", "square"];

struct StormWork<'a> {
    launches_a_round: u64,
    depth: QueueDepth,
    launch: &'a (dyn Fn(&Stream, u64) -> Result<()> + Sync),
}

pub fn run(setup: &Setup) -> Result<Measured> {
    let Setup {
        gpu,
        device,
        options,
        ..
    } = *setup;
    let properties = gpu.properties(device)?;
    let module = gpu.module(device, KERNELS)?;
    let [tick, tock, square] = [
        module.kernel(NAMES[0])?,
        module.kernel(NAMES[1])?,
        module.kernel(NAMES[2])?,
    ];
    let values: Vec<u32> = (0..options.matrix * options.matrix).collect();
    let input = gpu.buffer(device, values.len())?;
    let output = gpu.buffer::<u32>(device, values.len())?;
    let counters = gpu.buffer::<u32>(device, NAMES.len())?;
    let progress = gpu.signal(device)?;
    input.write(&values)?;
    // No square is all ones, so an element that was never written shows.
    output.write(&vec![u32::MAX; values.len()])?;
    counters.write(&[0; NAMES.len()])?;
    let threads = if options.spread { setup.threads } else { 1 };
    let streams: Vec<Stream> = (0..threads)
        .map(|_| gpu.stream(device))
        .collect::<Result<_>>()?;

    let rounds = u64::from(options.launches);
    let total = 3 * rounds;
    let seen_before = setup.launches_seen.map(|seen| seen());
    let counted = [counters.address(0), progress.address()];
    let squaring = [
        counted[0],
        counted[1],
        input.address(0),
        output.address(0),
        values.len() as u64,
    ];
    let trivial = StormWork {
        launches_a_round: 2,
        depth: QueueDepth::Fixed(options.in_flight.unwrap_or(u64::MAX)),
        // SAFETY: the arguments are those of kernels.cu, and each stream is drained before the buffers go.
        launch: &|stream, index| unsafe {
            [tick, tock][index as usize % 2].launch(stream, Launch::new(1, 1), counted)
        },
    };
    let squares = StormWork {
        launches_a_round: 1,
        depth: options
            .in_flight
            .map_or(QueueDepth::Shallow, QueueDepth::Fixed),
        // SAFETY: as above.
        launch: &|stream, _| unsafe { square.launch(stream, Launch::new(512, 256), squaring) },
    };
    let (trivial_time, square_time) = setup.pulse.listening_to(&progress, || {
        Ok::<_, Error>((
            share_out(setup, &streams, trivial)?,
            share_out(setup, &streams, squares)?,
        ))
    })?;
    let seen = setup
        .launches_seen
        .zip(seen_before)
        .map(|(seen, before)| seen() - before);

    let ran = counters.read()?;
    let mut fault = wrong_result(&values, &output.read()?, &ran, rounds);
    if fault.is_none()
        && let Some(seen) = seen
        && seen < total
    {
        let summary = format!("the profiler saw {seen} of {total} launches");
        fault = Some(PhaseFault::new(Kind::LostCall, summary));
    }
    let each = |time: Duration, launches: u64| time.as_nanos() as u64 / launches;
    let per_launch = each(trivial_time + square_time, total);
    let witness = match seen {
        Some(seen) => format!("; the probe saw {seen}"),
        None if setup.is_cuda => String::new(),
        None => "; not witnessed by the probe".into(),
    };
    Ok(Measured {
        summary: format!(
            "{total} launches ({rounds} each of tick, tock and square) on {}, {} each{witness}",
            properties.name,
            elapsed(per_launch)
        ),
        figures: json!({
            "device": properties.name,
            "launches": total,
            "ran": { "tick": ran[0], "tock": ran[1], "square": ran[2] },
            "threads": streams.len(),
            "in_flight": options.in_flight,
            "probe_saw": seen,
            "ns_per_launch": per_launch,
            "ns_per_trivial_launch": each(trivial_time, 2 * rounds),
            "ns_per_square_launch": each(square_time, rounds),
        }),
        launches: total,
        fault,
        was_judged: true,
    })
}

/// `ran` has how often each kernel ran.
fn wrong_result(values: &[u32], squares: &[u32], ran: &[u32], rounds: u64) -> Option<PhaseFault> {
    for (value, square) in values.iter().zip(squares) {
        if value.wrapping_mul(*value) != *square {
            let summary = format!("the square of {value} came back as {square}");
            return Some(PhaseFault::new(Kind::WrongResult, summary));
        }
    }
    for (name, &count) in NAMES.iter().zip(ran) {
        if u64::from(count) != rounds {
            let summary = format!("{name} was launched {rounds} times and ran {count} times");
            return Some(PhaseFault::new(Kind::WrongResult, summary));
        }
    }
    None
}

/// Times the storm's rounds of one kind of work, shared among one thread for each stream.
fn share_out(setup: &Setup, streams: &[Stream], work: StormWork) -> Result<Duration> {
    let rounds = u64::from(setup.options.launches);
    let started = Instant::now();
    setup.on_threads(streams.len(), |thread| {
        let stream = &streams[thread];
        let own_rounds = (rounds + thread as u64) / streams.len() as u64;
        setup.pulse.launch_all(
            (own_rounds * work.launches_a_round, 3 * rounds),
            work.depth,
            |index| (work.launch)(stream, index),
            || stream.synchronize(),
        )
    })?;
    Ok(started.elapsed())
}
