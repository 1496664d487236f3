//! What the binary and its embedded libraries agree on. Compiled into both.

use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

/// An interface that hands itself to a profiler.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Api {
    Hip = 1,
    Hsa,
    Roctx,
    Cuda,
    Nvtx,
}

/// A call that the probe counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    HipInit,
    HipLaunch,
    HsaInit,
    RoctxPush,
    RoctxPop,
    NvtxPush,
    NvtxPop,
}

pub const OPS: usize = Op::NvtxPop as usize + 1;
pub const MAX_REGISTRATIONS: usize = 48;

/// One hand-over of a table. `api` is written last, and is 0 until then.
#[repr(C)]
pub struct Registration {
    pub api: AtomicU32,
    pub tid: AtomicI32,
    pub table: AtomicUsize,
    pub instance: AtomicU64,
    pub started: AtomicU64,
    pub ended: AtomicU64,
}

/// Where the probe writes. All zeroes is the empty state.
#[repr(C)]
pub struct Counts {
    /// How long a registration takes, to stand for a real profiler's start-up.
    pub dwell_us: AtomicU32,
    /// Set once the first cycle is over; a reloaded library may rightly register again.
    pub frozen: AtomicBool,
    /// Whether rocprofiler-sdk took the probe on as one of its tools.
    pub joined_sdk: AtomicBool,
    pub calls: [AtomicU64; OPS],
    /// May exceed [`MAX_REGISTRATIONS`]; the excess is not recorded.
    pub registered: AtomicUsize,
    pub registrations: [Registration; MAX_REGISTRATIONS],
}

/// The faults of the built-in stack, as `regtest_configure` takes them. 0 is none.
pub mod fault {
    pub const REFUSED_OVERLAP: u32 = 1;
    pub const DOUBLE_REGISTRATION: u32 = 2;
    pub const EARLY_PUBLISH: u32 = 3;
    pub const LOCK_ORDER: u32 = 4;
    pub const LOADER_LOCK: u32 = 5;
}
