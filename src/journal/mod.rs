//! The journal: shared memory in which a trial writes what happens.
//!
//! It is allocated beforehand and written with plain stores, because logging, allocation or a
//! channel between the barrier and the call would hide races. It also survives a crash.

mod barrier;
mod gates;
mod mailbox;
mod manifest;
mod offers;
mod record;
mod shared;
mod stage;
mod tools;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU32, AtomicU64};

use nix::time::ClockId;
use regtest_fwd::Role;

pub use gates::{Gate, SharedGates};
pub use mailbox::Mailbox;
pub use manifest::{BoundStep, Expectation, Failure, LoadedLibrary, Manifest, Sight};
pub use offers::Offers;
pub use record::{CallRecord, Record, SeenRegistration};
pub use shared::SharedJournal;
pub use stage::{Phase, Stage};
pub use tools::{MAX_NAMED_TOOLS, ToolFlags, ToolsSeen};

use crate::embedded::abi::Counts;
use crate::scenario::{MAX_CALLS, MAX_CHECKS, MAX_THREADS, Plan};

/// All zeroes is the empty state of every field.
#[repr(C)]
pub struct Journal {
    stage: AtomicU32,
    /// Whether a supervisor hears our requests.
    pub traced: AtomicBool,
    /// LeakSanitizer must trace the process itself, and would fail where it cannot.
    pub skips_leak_check: AtomicBool,
    /// Whether the barrier between two stages has had to give way.
    stage_lifted: AtomicBool,
    pub gates: SharedGates,
    /// Whether the loaded process may fork its trials. Once that is taken back, it exits.
    pub may_fork: AtomicBool,
    /// Whether the supervisor wants to look at the process before even an orderly exit.
    pub inspect_exit: AtomicBool,
    /// Counts progress that fills no slot.
    beats: AtomicU64,
    /// Under `reload`.
    pub finished_cycles: AtomicU32,
    /// Bit `i` is set if closing library `i` left it loaded.
    pub stayed_loaded: AtomicU64,
    first_cycle_pid: AtomicI32,
    /// The first thread that called `exit`.
    pub exit_tid: AtomicI32,
    /// When thread-0 called `exit` or `fork`, under `during`.
    pub during_at: AtomicU64,
    /// The child of `during = "fork"`, and its wait status.
    pub child_pid: AtomicI32,
    pub child_status: AtomicI32,
    /// A bit for each role whose hook a library took for itself, so that the probe missed it.
    hooks_ceded: AtomicU32,
    pub counts: Counts,
    pub offers: Offers,
    pub tids: [AtomicI32; MAX_THREADS],
    pub slots: [Slot; MAX_CALLS],
    pub checks: [Slot; MAX_CHECKS],
    /// From the supervisor: what to load, and how to run the next trial.
    pub scenario: Mailbox,
    pub schedule: Mailbox,
    /// The order in which the threads are to run one after another, or nothing if they run together.
    pub serial_order: Mailbox,
    /// From the trial: what was loaded, or why regtest could not do its job.
    pub manifest: Mailbox,
    pub failure: Mailbox,
    pub tools: ToolFlags,
    /// The summary line of a sanitizer's first report.
    pub sanitizer: Mailbox<1024>,
}

/// One call. Each has a cache line to itself, so that threads do not slow each other down.
#[repr(C, align(64))]
pub struct Slot {
    pub started: AtomicU64,
    pub ended: AtomicU64,
    pub result: AtomicI64,
}

impl Journal {
    pub fn stage(&self) -> Stage {
        Stage::all()
            .nth(self.stage.load(Acquire) as usize)
            .unwrap_or(Stage::Starting)
    }

    pub fn enter(&self, stage: Stage) {
        let position = Stage::all().position(|known| known == stage).unwrap_or(0);
        self.stage.store(position as u32, Release);
        self.beat();
    }

    /// Shows whoever watches for a hang that the trial is getting somewhere.
    pub fn beat(&self) {
        self.beats.fetch_add(1, Relaxed);
    }

    /// Which test thread `tid` is. It neither allocates nor locks, so a signal handler may ask.
    pub fn test_thread(&self, plan: &Plan, tid: i32) -> Option<usize> {
        let tids = self.tids[..plan.threads]
            .iter()
            .map(|known| known.load(Relaxed));
        test_thread_among(tids, self.child_pid.load(Relaxed), tid)
    }

    /// Records that the calling thread ends the process, unless another got there first.
    pub fn claim_exit(&self) {
        let tid = nix::unistd::gettid().as_raw();
        let _ = self.exit_tid.compare_exchange(0, tid, Release, Relaxed);
    }

    /// Makes this process the one whose first cycle is recorded.
    pub fn claim_first_cycle(&self) {
        self.first_cycle_pid
            .store(nix::unistd::getpid().as_raw(), Relaxed);
    }

    /// False in a forked child, and once libraries have been reloaded: either may register again.
    pub fn is_in_first_cycle(&self) -> bool {
        self.first_cycle_pid.load(Relaxed) == nix::unistd::getpid().as_raw()
            && !self.counts.frozen.load(Relaxed)
    }

    pub fn probe_has_seen(&self, role: Role) -> bool {
        self.registrations().iter().any(|entry| entry.role == role)
    }

    /// Records that a library has put a hook of its own in the probe's place.
    pub fn cede_hook(&self, role: Role) {
        self.hooks_ceded.fetch_or(role_bit(role), Relaxed);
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

    /// Forgets the calls of a cycle.
    pub fn clear_calls(&self, plan: &Plan) {
        self.gates.clear(plan.threads);
        for tid in &self.tids[..plan.threads] {
            tid.store(0, Relaxed);
        }
        for slot in &self.slots[..plan.calls.len()] {
            slot.started.store(0, Relaxed);
            slot.ended.store(0, Relaxed);
        }
    }

    /// Makes the journal ready for a trial of `plan`. No trial may be running.
    pub fn clear(&self, plan: &Plan) {
        self.clear_calls(plan);
        self.enter(Stage::Starting);
        self.finished_cycles.store(0, Relaxed);
        self.stage_lifted.store(false, Relaxed);
        self.stayed_loaded.store(0, Relaxed);
        self.exit_tid.store(0, Relaxed);
        self.during_at.store(0, Relaxed);
        self.child_pid.store(0, Relaxed);
        self.child_status.store(0, Relaxed);
        self.hooks_ceded.store(0, Relaxed);
        self.counts.frozen.store(false, Relaxed);
        self.counts.joined_sdk.store(false, Relaxed);
        for count in &self.counts.calls {
            count.store(0, Relaxed);
        }
        self.counts.registered.store(0, Relaxed);
        for registration in &self.counts.registrations {
            registration.api.store(0, Relaxed);
        }
        self.offers.clear();
        for check in &self.checks {
            check.started.store(0, Relaxed);
            check.ended.store(0, Relaxed);
        }
        self.failure.clear();
        self.tools.clear();
        self.sanitizer.clear();
    }
}

/// The one way from a thread's id to its test thread. The child of a fork carries on as thread-0.
fn test_thread_among(
    mut tids: impl Iterator<Item = i32>,
    child_pid: i32,
    tid: i32,
) -> Option<usize> {
    if tid == 0 {
        return None;
    }
    if tid == child_pid {
        return Some(0);
    }
    tids.position(|known| known == tid)
}

fn role_bit(role: Role) -> u32 {
    1 << role as u32
}

/// Nanoseconds of the monotonic clock, which all processes share.
pub fn now() -> u64 {
    ClockId::CLOCK_MONOTONIC
        .now()
        .map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}
