//! The journal: shared memory in which a trial writes what happens.
//!
//! It is allocated beforehand and written with plain stores, because logging, allocation or a
//! channel between the barrier and the call would hide races. It also survives a crash.

mod manifest;
mod record;
mod stage;

use std::cell::UnsafeCell;
use std::fs::File;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use anyhow::{Context, Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::time::ClockId;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use manifest::{BoundStep, Expectation, Failure, LoadedLibrary, Manifest, Sight};
pub use record::{CallRecord, Record, Registration};
pub use stage::{Phase, Stage};

use crate::embedded::abi::Counts;
use crate::scenario::{MAX_CALLS, MAX_THREADS, Plan};

/// All zeroes is the empty state of every field.
#[repr(C)]
pub struct Journal {
    stage: AtomicU32,
    /// Whether a supervisor catches our traps.
    pub traced: AtomicBool,
    /// Whether the loaded process may fork its trials.
    pub may_fork: AtomicBool,
    /// Whether the supervisor wants to look at the process before even an orderly exit.
    pub inspect_exit: AtomicBool,
    /// Counts progress that fills no slot.
    beats: AtomicU64,
    /// The races that are over, under `reload`.
    pub races: AtomicU32,
    /// Bit `i` is set if closing library `i` left it loaded.
    pub stayed_loaded: AtomicU64,
    /// The thread that called `exit`.
    pub exit_tid: AtomicI32,
    /// The child of `during = "fork"`, and its wait status.
    pub child_pid: AtomicI32,
    pub child_status: AtomicI32,
    pub counts: Counts,
    pub tids: [AtomicI32; MAX_THREADS],
    pub slots: [Slot; MAX_CALLS],
    /// From the supervisor: what to load, and how to run the next trial.
    pub scenario: Mailbox,
    pub schedule: Mailbox,
    /// From the trial: what was loaded, or why regtest could not do its job.
    pub manifest: Mailbox,
    pub failure: Mailbox,
}

/// One call. Each has a cache line to itself, so that threads do not slow each other down.
#[repr(C, align(64))]
pub struct Slot {
    pub started: AtomicU64,
    pub ended: AtomicU64,
    pub result: AtomicI32,
}

impl Journal {
    /// A journal that lasts as long as the process, and the file through which a child opens it.
    pub fn create() -> Result<(&'static Self, File)> {
        let file = File::from(
            memfd_create("regtest-journal", MFdFlags::MFD_CLOEXEC)
                .context("cannot create shared memory")?,
        );
        file.set_len(size_of::<Self>() as u64)
            .context("cannot size shared memory")?;
        Ok((Self::open(&file)?, file))
    }

    pub fn open(file: &File) -> Result<&'static Self> {
        let map = memmap2::MmapRaw::map_raw(file).context("cannot map shared memory")?;
        ensure!(map.len() == size_of::<Self>(), "this is no journal");
        // SAFETY: the mapping is large enough, page-aligned and never unmapped, and any bytes that a
        // journal's own methods leave there are a valid journal.
        Ok(unsafe { &*std::mem::ManuallyDrop::new(map).as_ptr().cast() })
    }

    pub fn stage(&self) -> Stage {
        Stage::all()
            .nth(self.stage.load(Acquire) as usize)
            .unwrap_or(Stage::Starting)
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.store(
            Stage::all().position(|known| known == stage).unwrap_or(0) as u32,
            Release,
        );
        self.beat();
    }

    pub fn beat(&self) {
        self.beats.fetch_add(1, Relaxed);
    }

    /// A number that changes whenever the trial gets anywhere.
    pub fn progress(&self, plan: &Plan) -> u64 {
        let times = self.slots[..plan.calls.len()]
            .iter()
            .flat_map(|slot| [&slot.started, &slot.ended]);
        times.fold(self.beats.load(Relaxed), |sum, time| {
            sum.wrapping_add(time.load(Relaxed))
        })
    }

    /// Forgets the calls of a race.
    pub fn clear_calls(&self, plan: &Plan) {
        self.tids[..plan.threads]
            .iter()
            .for_each(|tid| tid.store(0, Relaxed));
        for slot in &self.slots[..plan.calls.len()] {
            slot.started.store(0, Relaxed);
            slot.ended.store(0, Relaxed);
        }
    }

    /// Makes the journal ready for a trial of `plan`. No trial may be running.
    pub fn clear(&self, plan: &Plan) {
        self.clear_calls(plan);
        self.enter(Stage::Starting);
        self.races.store(0, Relaxed);
        self.stayed_loaded.store(0, Relaxed);
        [&self.exit_tid, &self.child_pid, &self.child_status]
            .iter()
            .for_each(|field| field.store(0, Relaxed));
        self.counts.frozen.store(false, Relaxed);
        self.counts.joined_sdk.store(false, Relaxed);
        self.counts
            .calls
            .iter()
            .for_each(|count| count.store(0, Relaxed));
        self.counts.registered.store(0, Relaxed);
        self.counts
            .registrations
            .iter()
            .for_each(|registration| registration.api.store(0, Relaxed));
        self.failure.clear();
    }
}

/// Holds one message, as JSON. Writer and reader take turns.
#[repr(C)]
pub struct Mailbox {
    length: AtomicUsize,
    bytes: UnsafeCell<[u8; 8 << 20]>,
}

// SAFETY: the bytes are written before `length` announces them, and read only after.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    pub fn post(&self, message: &impl Serialize) -> Result<()> {
        self.clear();
        // SAFETY: with the length at 0 nobody reads the bytes.
        let mut cursor = std::io::Cursor::new(unsafe { (*self.bytes.get()).as_mut_slice() });
        serde_json::to_writer(&mut cursor, message)
            .context("a message does not fit the journal")?;
        self.length.store(cursor.position() as usize, Release);
        Ok(())
    }

    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let length = Some(self.length.load(Acquire)).filter(|&length| length > 0)?;
        // SAFETY: the writer finished before it stored the length.
        serde_json::from_slice(unsafe { &*self.bytes.get() }.get(..length)?).ok()
    }

    pub fn clear(&self) {
        self.length.store(0, Release);
    }
}

/// Nanoseconds of the monotonic clock, which all processes share.
pub fn now() -> u64 {
    ClockId::CLOCK_MONOTONIC
        .now()
        .map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}
