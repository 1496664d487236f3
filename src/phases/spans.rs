//! One thread starts, flushes and stops tracing while the others launch. Every kernel that was
//! launched wholly inside a traced span must have exactly one record, and no other more than one.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use regtest_fwd::gpu::{KernelRecord, Launch, Result, Stream};
use serde_json::json;

use super::pace::QueueDepth;
use super::records::KernelRecorder;
use super::{KERNELS, Measured, PhaseFault, Setup};
use crate::finding::Kind;

/// How long tracing stays on before a flush, on after it, and off.
const PAUSE: Duration = Duration::from_millis(2);
const BLOCK_SIZES: u64 = 256;

/// Each launch has a shape of its own, by which its record is known.
fn shape(launch: u64) -> Launch {
    Launch::new(
        (launch / BLOCK_SIZES + 1) as u32,
        (launch % BLOCK_SIZES + 1) as u32,
    )
}

fn launch_of(record: KernelRecord) -> Option<usize> {
    let (blocks, threads) = (
        record.blocks.checked_sub(1)?,
        record.threads.checked_sub(1)?,
    );
    Some(blocks as usize * BLOCK_SIZES as usize + threads as usize)
}

struct Spans<'a> {
    setup: &'a Setup<'a>,
    recorder: KernelRecorder,
    /// Odd from when tracing has started until just before it is stopped.
    epoch: AtomicU64,
    launchers_left: AtomicUsize,
}

pub fn run(setup: &Setup, recorder: KernelRecorder) -> Result<Measured> {
    let (gpu, device) = (setup.gpu, setup.device);
    let module = gpu.module(device, KERNELS)?;
    let mark = module.kernel("mark")?;
    let counter = gpu.buffer::<u32>(device, 1)?;
    counter.write(&[0])?;
    let launchers = setup.threads.max(2) - 1;
    let streams: Vec<Stream> = (0..launchers)
        .map(|_| gpu.stream(device))
        .collect::<Result<_>>()?;
    let total = u64::from(setup.options.launches);
    let was_inside: Vec<AtomicBool> = (0..total).map(|_| AtomicBool::new(false)).collect();
    let spans = Spans {
        setup,
        recorder,
        epoch: AtomicU64::new(0),
        launchers_left: AtomicUsize::new(launchers),
    };

    let launch_share = |launcher: usize| {
        let stream = &streams[launcher];
        let launch = |index: u64| {
            let (launch, before) = (
                index * launchers as u64 + launcher as u64,
                spans.epoch.load(SeqCst),
            );
            // SAFETY: the argument is that of kernels.cu, and each stream is drained before it goes.
            unsafe { mark.launch(stream, shape(launch), [counter.address(0)]) }?;
            let is_inside = before % 2 == 1 && spans.epoch.load(SeqCst) == before;
            was_inside[launch as usize].store(is_inside, Relaxed);
            Ok(())
        };
        let own = total
            .saturating_sub(launcher as u64)
            .div_ceil(launchers as u64);
        let result = setup
            .pulse
            .launch_all((own, total), QueueDepth::Shallow, launch, || {
                stream.synchronize()
            });
        spans.launchers_left.fetch_sub(1, SeqCst);
        result
    };
    spans.open()?;
    setup.on_threads(launchers + 1, |thread| match thread {
        0 => spans.toggle_until_done(),
        _ => launch_share(thread - 1),
    })?;

    let ran = u64::from(counter.read()?[0]);
    let records = recorder.collect()?;
    let mut counts = vec![0u32; total as usize];
    for launch in records.kernels.iter().copied().filter_map(launch_of) {
        if let Some(count) = counts.get_mut(launch) {
            *count += 1;
        }
    }
    let inside = counts
        .iter()
        .zip(&was_inside)
        .filter(|(_, inside)| inside.load(Relaxed));
    let (lost, inside) = (
        inside.clone().filter(|&(&count, _)| count == 0).count(),
        inside.count(),
    );
    let doubled = counts.iter().filter(|&&count| count > 1).count();
    let (span_count, dropped) = (spans.epoch.load(SeqCst) / 2, records.dropped);
    let fault = if ran != total {
        let summary = format!("mark was launched {total} times and ran {ran} times");
        Some(PhaseFault::new(Kind::WrongResult, summary))
    } else if lost > 0 {
        let summary = format!(
            "{lost} of {inside} kernels that were launched inside a traced span have no record; \
             CUPTI says that it dropped {dropped}"
        );
        Some(PhaseFault::new(Kind::LostCall, summary))
    } else if doubled > 0 {
        let summary = format!("{doubled} of {total} kernels have more than one record");
        Some(PhaseFault::new(Kind::WrongResult, summary))
    } else {
        None
    };
    Ok(Measured {
        summary: format!(
            "{} of {inside} launches inside {span_count} traced spans have a record, of {total} \
             launches in all; CUPTI dropped {dropped}",
            inside - lost
        ),
        figures: json!({
            "launches": total,
            "spans": span_count,
            "inside": inside,
            "lost": lost,
            "doubled": doubled,
            "cupti_records": records.kernels.len(),
            "cupti_dropped": dropped,
        }),
        launches: total,
        fault,
        was_judged: inside > 0,
    })
}

impl Spans<'_> {
    fn open(&self) -> Result<()> {
        self.recorder.cupti.start()?;
        self.epoch.fetch_add(1, SeqCst);
        Ok(())
    }

    /// The first span is open already, and the last is closed at the end.
    fn toggle_until_done(&self) -> Result<()> {
        loop {
            std::thread::sleep(PAUSE);
            self.recorder.cupti.flush(false)?;
            std::thread::sleep(PAUSE);
            self.epoch.fetch_add(1, SeqCst);
            // CUPTI promises records only of kernels that have ended.
            self.setup.gpu.synchronize()?;
            self.recorder.cupti.stop()?;
            if self.launchers_left.load(SeqCst) == 0 {
                return Ok(());
            }
            std::thread::sleep(PAUSE);
            self.open()?;
        }
    }
}
