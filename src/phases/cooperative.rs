//! Sums a large array in one cooperative launch, with a grid-wide sync.

use std::time::Instant;

use regtest_fwd::gpu::{Error, Launch, Result};
use serde_json::json;

use super::{KERNELS, Measured, PhaseFault, Setup};
use crate::finding::Kind;
use crate::report::elapsed;

const BLOCK_SIZES: [u32; 4] = [32, 64, 128, 256];
const MOST_BLOCKS_EACH: u32 = 32;
/// The first launch also pays for warming up, so the fastest counts.
const REPEATS: usize = 3;

/// The fastest launch at one block size.
struct Timing {
    threads: u32,
    blocks: u32,
    nanoseconds: u64,
}

pub fn run(setup: &Setup) -> Result<Measured> {
    let Setup {
        gpu,
        device,
        options,
        ..
    } = *setup;
    let properties = gpu.properties(device)?;
    if !properties.cooperative_launch {
        return Err(Error::Lacking(format!(
            "{} or its runtime has no cooperative launch",
            properties.name
        )));
    }
    let module = gpu.module(device, KERNELS)?;
    let count_up = module.kernel("count_up")?;
    let grid_sum = module.kernel("grid_sum")?;
    let count = options.elements;
    let values = gpu
        .buffer::<u32>(device, count as usize)
        .map_err(|error| match error {
            Error::Lacking(reason) => Error::Lacking(format!("{reason}; lower --elements")),
            error => error,
        })?;
    let most_blocks = properties.multiprocessors * MOST_BLOCKS_EACH;
    let partial_sums = gpu.buffer::<u64>(device, most_blocks.max(1) as usize)?;
    // The upper half of the total's second word says whether a block gave up.
    let total = gpu.buffer::<u64>(device, 3)?;
    let stream = gpu.stream(device)?;
    // SAFETY: the arguments are those of kernels.cu, and the first write below waits for the kernel.
    unsafe {
        count_up.launch(
            &stream,
            Launch::new(most_blocks, 256),
            [values.address(0), count],
        )
    }?;

    let expected = (u128::from(count) * u128::from(count - 1) / 2) as u64;
    let mut runs = Vec::new();
    let mut fault = None;
    for threads in BLOCK_SIZES {
        let shared_bytes = threads * size_of::<u64>() as u32;
        let blocks = properties.multiprocessors
            * grid_sum
                .occupancy(threads, shared_bytes)?
                .min(MOST_BLOCKS_EACH);
        let arguments = [
            values.address(0),
            count,
            partial_sums.address(0),
            total.address(0),
            properties.ticks(setup.wait_limit),
        ];
        let shape = Launch {
            blocks,
            threads,
            shared_bytes,
            cooperative: true,
        };
        let mut fastest = u64::MAX;
        for _ in 0..REPEATS {
            total.write(&[0; 3])?;
            let started = Instant::now();
            // SAFETY: as above; there is a partial sum for each block, and a word of shared
            // memory for each thread.
            unsafe { grid_sum.launch(&stream, shape, arguments) }?;
            stream.synchronize()?;
            fastest = fastest.min(started.elapsed().as_nanos() as u64);
            setup.pulse.beat();
            fault = fault.or(judge(&total.read()?, expected, threads));
        }
        runs.push(Timing {
            threads,
            blocks,
            nanoseconds: fastest.max(1),
        });
    }

    let bandwidth =
        |run: &Timing| (count * size_of::<u32>() as u64) as f64 / run.nanoseconds as f64;
    let best = runs
        .iter()
        .min_by_key(|run| run.nanoseconds)
        .expect("there are block sizes");
    let mut figures = Vec::new();
    for run in &runs {
        figures.push(json!({
            "block_size": run.threads,
            "blocks": run.blocks,
            "ns": run.nanoseconds,
            "gb_per_s": bandwidth(run),
        }));
    }
    Ok(Measured {
        summary: format!(
            "summed {count} integers at {} block sizes; fastest with {}: {}, {:.0} GB/s",
            runs.len(),
            best.threads,
            elapsed(best.nanoseconds),
            bandwidth(best)
        ),
        figures: json!({ "elements": count, "expected_sum": expected, "runs": figures }),
        launches: 1 + (BLOCK_SIZES.len() * REPEATS) as u64,
        fault,
        was_judged: true,
    })
}

fn judge(total: &[u64], expected: u64, threads: u32) -> Option<PhaseFault> {
    let (sum, gave_up) = (total[0], total[1] >> 32 != 0);
    if gave_up {
        let summary = format!("the grid-wide sync timed out with blocks of {threads}");
        return Some(PhaseFault::new(Kind::Hang, summary));
    }
    if sum != expected {
        let summary = format!("with blocks of {threads} the sum is {sum}, not {expected}");
        return Some(PhaseFault::new(Kind::WrongResult, summary));
    }
    None
}
