//! Sums a large array in one cooperative launch, with a grid-wide sync.

use std::time::Instant;

use regtest_fwd::gpu::{Error, Launch, Result};
use serde_json::json;

use super::{Bench, KERNELS, Measured};
use crate::finding::Kind;
use crate::report::elapsed;

const BLOCK_SIZES: [u32; 4] = [32, 64, 128, 256];
const MOST_BLOCKS_EACH: u32 = 32;
/// The first launch also pays for warming up, so the fastest counts.
const REPEATS: usize = 3;

pub fn run(bench: &Bench) -> Result<Measured> {
    let Bench {
        gpu,
        device,
        options,
        ..
    } = *bench;
    let properties = gpu.properties(device)?;
    if !properties.cooperative_launch {
        return Err(Error::Lacking(format!(
            "{} or its runtime has no cooperative launch",
            properties.name
        )));
    }
    let module = gpu.module(device, KERNELS)?;
    let (count_up, grid_sum) = (module.kernel("count_up")?, module.kernel("grid_sum")?);
    let count = options.elements;
    let values = gpu
        .buffer::<u32>(device, count as usize)
        .map_err(|error| match error {
            Error::Lacking(reason) => Error::Lacking(format!("{reason}; lower --elements")),
            error => error,
        })?;
    let most_blocks = properties.multiprocessors * MOST_BLOCKS_EACH;
    // The second word of the total holds the blocks that arrived, and above them whether one gave up.
    let (partial_sums, total, stream) = (
        gpu.buffer::<u64>(device, most_blocks.max(1) as usize)?,
        gpu.buffer::<u64>(device, 2)?,
        gpu.stream(device)?,
    );
    // SAFETY: the arguments are those of kernels.cu, and the first write below waits for the kernel.
    unsafe {
        count_up.launch(
            &stream,
            Launch::new(most_blocks, 256),
            [values.address(0), count],
        )
    }?;

    let expected = (u128::from(count) * u128::from(count - 1) / 2) as u64;
    let (mut runs, mut fault) = (Vec::new(), None);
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
            bench.wait_limit.as_nanos() as u64,
        ];
        let mut fastest = u64::MAX;
        for _ in 0..REPEATS {
            total.write(&[0, 0])?;
            let started = Instant::now();
            // SAFETY: as above; there is a partial sum for each block, and a word of shared memory for each thread.
            unsafe {
                grid_sum.launch(
                    &stream,
                    Launch {
                        blocks,
                        threads,
                        shared_bytes,
                        cooperative: true,
                    },
                    arguments,
                )
            }?;
            stream.synchronize()?;
            fastest = fastest.min(started.elapsed().as_nanos() as u64);
            bench.pulse.beat();
            fault = fault.or(match total.read()?[..] {
                [_, state] if state >> 32 != 0 => Some((
                    Kind::Hang,
                    format!("the grid-wide sync timed out with blocks of {threads}"),
                )),
                [sum, _] if sum != expected => Some((
                    Kind::WrongResult,
                    format!("with blocks of {threads} the sum is {sum}, not {expected}"),
                )),
                _ => None,
            });
        }
        runs.push((threads, blocks, fastest.max(1)));
    }

    let bandwidth =
        |nanoseconds: u64| (count * size_of::<u32>() as u64) as f64 / nanoseconds as f64;
    let (threads, _, time) = runs
        .iter()
        .copied()
        .min_by_key(|&(.., time)| time)
        .unwrap_or_default();
    let figures = runs.iter().map(|&(threads, blocks, time)| json!({ "block_size": threads, "blocks": blocks, "ns": time, "gb_per_s": bandwidth(time) }));
    Ok(Measured {
        summary: format!(
            "summed {count} integers at {} block sizes; fastest with {threads}: {}, {:.0} GB/s",
            runs.len(),
            elapsed(time),
            bandwidth(time)
        ),
        figures: json!({ "elements": count, "expected_sum": expected, "runs": figures.collect::<Vec<_>>() }),
        fault,
        was_judged: true,
    })
}
