//! What a tool of rocprofiler-sdk can ask to hear of. The numbers are those of the SDK's `fwd.h`,
//! to which later versions only add.

use std::fmt;

use super::Runtime;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Domain {
    Calls(Runtime),
    /// Kernels, copies, allocations and counters.
    GpuWork,
    /// What a tool needs to make sense of the rest, such as code objects.
    Bookkeeping,
    /// One that may hear of anything, for all that regtest knows.
    Other,
}

impl Domain {
    pub fn of_callback_kind(kind: u32) -> Self {
        match kind {
            10 => Self::Bookkeeping,
            11..=13 => Self::GpuWork,
            21 => Self::Calls(Runtime::Roctx),
            _ => Self::of_either_kind(kind),
        }
    }

    pub fn of_buffer_kind(kind: u32) -> Self {
        match kind {
            10..=12 | 24..=31 => Self::GpuWork,
            13 => Self::Bookkeeping,
            21 => Self::Calls(Runtime::Hip),
            22 => Self::Calls(Runtime::HipCompiler),
            32 => Self::Calls(Runtime::Roctx),
            _ => Self::of_either_kind(kind),
        }
    }

    fn of_either_kind(kind: u32) -> Self {
        match kind {
            1..=4 => Self::Calls(Runtime::Hsa),
            5 => Self::Calls(Runtime::Hip),
            6 => Self::Calls(Runtime::HipCompiler),
            7 => Self::Calls(Runtime::Roctx),
            8 | 9 | 17 | 20 => Self::Bookkeeping,
            14 => Self::Calls(Runtime::Rccl),
            16 => Self::GpuWork,
            _ => Self::Other,
        }
    }

    /// Whether it may hear of what a program does through this runtime.
    pub fn covers(self, runtime: Runtime) -> bool {
        match self {
            Self::Calls(own) => own == runtime,
            Self::GpuWork => matches!(runtime, Runtime::Hip | Runtime::Hsa),
            Self::Bookkeeping => false,
            Self::Other => true,
        }
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Calls(runtime) => write!(f, "calls of {runtime}"),
            Self::GpuWork => write!(f, "work on the GPU"),
            Self::Bookkeeping => write!(f, "bookkeeping"),
            Self::Other => write!(f, "another service"),
        }
    }
}
