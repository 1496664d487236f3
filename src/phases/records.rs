//! Collects CUPTI's kernel records, as a profiler would.

use std::ffi::c_void;
use std::sync::{Mutex, OnceLock};

use regtest_fwd::gpu::{self, Cupti, KernelRecord};
use regtest_fwd::{Library, OpenMode, Role, Runtime};

use crate::environment::CUDA_INJECTION;
use crate::scenario::Scenario;
use crate::trial::Loaded;
use crate::workers::lock;

type Buffer = [u64; 1 << 17];

/// CUPTI's callbacks have no argument of ours, and come on its own threads.
static CUPTI: OnceLock<Cupti> = OnceLock::new();
static DELIVERED: Mutex<gpu::Result<Vec<KernelRecord>>> = Mutex::new(Ok(Vec::new()));

#[derive(Clone, Copy)]
pub struct KernelRecorder {
    pub cupti: &'static Cupti,
}

pub struct Records {
    pub kernels: Vec<KernelRecord>,
    /// By CUPTI's own count.
    pub dropped: u64,
}

impl KernelRecorder {
    /// `Err` says why kernels cannot be recorded. It never takes CUPTI from another tool.
    pub fn open(scenario: &Scenario, loaded: &Loaded) -> Result<Self, String> {
        const TAKEN: &str = "another tool has CUPTI";
        if !scenario.probe {
            return Err("the probe is turned off".into());
        }
        let called = loaded.runtime(Role::Cupti);
        let mut tools = loaded.manifest.tools.iter();
        let mut names = Role::Cupti.file_names().iter();
        if tools.any(|tool| tool.variable == CUDA_INJECTION)
            || called.is_none() && names.any(|name| Library::is_loaded(name.as_ref()))
        {
            return Err(TAKEN.into());
        }
        let found;
        let runtime = match called {
            Some(runtime) => runtime,
            None => {
                // SAFETY: running the installed GPU libraries is the job. It is never closed.
                found = match unsafe { Runtime::resolve(Role::Cupti, None, OpenMode::default()) } {
                    Err(regtest_fwd::Error::NotFound { .. }) => {
                        Err("CUPTI is not installed".into())
                    }
                    found => found.map_err(|error| error.to_string()),
                }?;
                &found
            }
        };
        // SAFETY: the library plays that role, and stays loaded.
        let cupti = unsafe { Cupti::new(runtime) }.map_err(|error| error.to_string())?;
        let recorder = Self {
            cupti: CUPTI.get_or_init(|| cupti),
        };
        match recorder.set_up(called.is_some()) {
            Ok(()) => Ok(recorder),
            Err(gpu::Error::Status {
                code: Cupti::TAKEN, ..
            }) => Err(TAKEN.into()),
            Err(error) => Err(error.to_string()),
        }
    }

    /// A call test of CUPTI's own calls has taken the subscription, and left recording on.
    fn set_up(self, was_called: bool) -> gpu::Result<()> {
        if !was_called {
            self.cupti.try_subscribing()?;
        }
        // SAFETY: the two do as their types say, with nothing but statics.
        unsafe { self.cupti.use_buffers(give_buffer, take_buffer) }?;
        // Whether this machine allows tracing at all is no fault of any phase.
        self.cupti.start()?;
        self.cupti.stop()?;
        self.collect().map(drop)
    }

    /// All that was recorded since the last time. The device must be idle.
    pub fn collect(self) -> gpu::Result<Records> {
        self.cupti.flush(true)?;
        let kernels = std::mem::replace(&mut *lock(&DELIVERED), Ok(Vec::new()))?;
        Ok(Records {
            kernels,
            dropped: self.cupti.take_dropped()?,
        })
    }
}

/// # Safety
/// The three are writable.
unsafe extern "C" fn give_buffer(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    // SAFETY: the caller's contract.
    unsafe {
        *buffer = Box::into_raw(Box::<Buffer>::new_zeroed()).cast();
        *size = size_of::<Buffer>();
        *most_records = 0;
    }
}

/// # Safety
/// `buffer` is null, or came from [`give_buffer`] and now has `valid` bytes of records.
unsafe extern "C" fn take_buffer(
    _context: *mut c_void,
    _stream: u32,
    buffer: *mut u8,
    _size: usize,
    valid: usize,
) {
    if buffer.is_null() {
        return;
    }
    if let Some(cupti) = CUPTI.get().filter(|_| valid > 0) {
        // SAFETY: the caller's contract.
        let kernels = unsafe { cupti.kernels_in(buffer, valid) };
        match (&mut *lock(&DELIVERED), kernels) {
            (Ok(all), Ok(kernels)) => all.extend(kernels),
            (delivered @ Ok(_), Err(error)) => *delivered = Err(error),
            (Err(_), _) => {}
        }
    }
    // SAFETY: the caller's contract, and CUPTI has done with it.
    drop(unsafe { Box::from_raw(buffer.cast::<Buffer>()) });
}
