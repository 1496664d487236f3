//! The probe: a small profiler that counts the registrations and calls that reach it.
//!
//! It takes no lock and allocates nothing, so that it neither hides a race nor adds one.
#![no_std]

#[path = "../abi.rs"]
pub mod abi;
#[path = "probe/hooks.rs"]
mod hooks;
#[path = "probe/nvidia.rs"]
mod nvidia;
#[path = "probe/rocm.rs"]
mod rocm;
pub mod sys;

use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Relaxed, Release};

use abi::{Api, Counts, Op};

/// Null in a process that only inherited the probe, through `fork` or the environment.
static COUNTS: AtomicPtr<Counts> = AtomicPtr::new(null_mut());

constructor!(set_up);

extern "C" fn set_up() {
    extern "C" fn detach() {
        COUNTS.store(null_mut(), Relaxed);
    }
    nvidia::DEPTH.create();
    sys::pthread_atfork(None, None, Some(detach));
}

/// # Safety
/// `counts` stays valid for the life of the process.
#[unsafe(no_mangle)]
unsafe extern "C" fn regtest_probe_attach(counts: *mut Counts) {
    COUNTS.store(counts, Release);
}

fn counts() -> Option<&'static Counts> {
    // SAFETY: the contract of `regtest_probe_attach`.
    unsafe { COUNTS.load(Relaxed).as_ref() }.filter(|counts| !counts.frozen.load(Relaxed))
}

fn count(op: Op) {
    if let Some(counts) = counts() {
        counts.calls[op as usize].fetch_add(1, Relaxed);
    }
}

/// Notes that `table` was handed over, around the `install` that hooks it.
fn registration(api: Api, table: usize, instance: u64, install: impl FnOnce()) {
    let Some(counts) = counts() else {
        return install();
    };
    let started = sys::now();
    let index = counts.registered.fetch_add(1, Relaxed);
    match counts.dwell_us.load(Relaxed) {
        0 => {}
        dwell => _ = sys::usleep(dwell),
    }
    install();
    if let Some(record) = counts.registrations.get(index) {
        record.tid.store(sys::tid(), Relaxed);
        record.table.store(table, Relaxed);
        record.instance.store(instance, Relaxed);
        record.started.store(started, Relaxed);
        record.ended.store(sys::now(), Relaxed);
        record.api.store(api as u32, Release);
    }
}
