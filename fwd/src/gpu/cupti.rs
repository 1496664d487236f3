//! CUPTI's activity API, as far as kernel records go.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use super::table::calls;
use super::{Error, Raw, Result, Status, text_at};
use crate::Runtime;

const CONCURRENT_KERNEL: c_int = 10;
const FLUSH_FORCED: u32 = 1;
const NO_MORE_RECORDS: c_int = 12;
/// In every version of the kernel record since CUDA 9.
const GRID_X_OFFSET: usize = 52;
const BLOCK_X_OFFSET: usize = 64;

/// Is to give an 8-aligned buffer, its size, and the most records for it or 0.
pub type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
/// Gets a context, a stream, the buffer, its size, and how much of it is valid.
pub type BufferCompleted = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);
type Callback = extern "C" fn(Raw, c_int, u32, *const c_void);

calls! {
    struct Calls {
        subscribe = "cuptiSubscribe" (*mut Raw, Callback, Raw) -> c_int;
        unsubscribe = "cuptiUnsubscribe" (Raw) -> c_int;
        register = "cuptiActivityRegisterCallbacks" (BufferRequested, BufferCompleted) -> c_int;
        enable = "cuptiActivityEnable" (c_int) -> c_int;
        disable = "cuptiActivityDisable" (c_int) -> c_int;
        flush = "cuptiActivityFlushAll" (u32) -> c_int;
        next_record = "cuptiActivityGetNextRecord" (*mut u8, usize, *mut *mut u8) -> c_int;
        dropped = "cuptiActivityGetNumDroppedRecords" (Raw, u32, *mut usize) -> c_int;
        result_name = "cuptiGetResultString" (c_int, *mut *const c_char) -> c_int;
    }
}

pub struct Cupti(Calls);

/// The shape of a one-dimensional launch that CUPTI has recorded.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct KernelRecord {
    pub blocks: u32,
    pub threads: u32,
}

impl Cupti {
    /// The status for a second subscriber.
    pub const TAKEN: i32 = 39;

    /// # Safety
    /// The runtime's functions have CUPTI's signatures, and it stays loaded while this lives.
    pub unsafe fn new(runtime: &Runtime) -> Result<Self> {
        // SAFETY: the caller's contract.
        Ok(Self(unsafe {
            Calls::bind_calls(|name| runtime.function(name), 0)
        }?))
    }

    fn check(&self, (call, code): Status) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut name = null();
        // SAFETY: CUPTI leaves null or a static C string.
        let name = unsafe {
            (self.0.result_name.function)(code, &mut name);
            text_at(name)
        };
        let name = name.unwrap_or_else(|| "unknown".into());
        Err(Error::Status { call, code, name })
    }

    /// Subscribes and lets go again, which fails with [`Self::TAKEN`] if another tool has CUPTI.
    pub fn try_subscribing(&self) -> Result<()> {
        extern "C" fn ignore(_data: Raw, _domain: c_int, _id: u32, _details: *const c_void) {}
        let mut subscriber = null_mut();
        // SAFETY: the handle is writable, and is given back once.
        unsafe {
            self.check(
                self.0
                    .subscribe
                    .with(|call| call(&mut subscriber, ignore, null_mut())),
            )?;
            self.check(self.0.unsubscribe.with(|call| call(subscriber)))
        }
    }

    /// # Safety
    /// The two functions do as their types say, on any thread and for as long as the process lives.
    pub unsafe fn use_buffers(
        &self,
        requested: BufferRequested,
        completed: BufferCompleted,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        self.check(
            self.0
                .register
                .with(|call| unsafe { call(requested, completed) }),
        )
    }

    /// Starts to record kernels, which may still overlap.
    pub fn start(&self) -> Result<()> {
        // SAFETY: it takes an integer.
        self.check(
            self.0
                .enable
                .with(|call| unsafe { call(CONCURRENT_KERNEL) }),
        )
    }

    pub fn stop(&self) -> Result<()> {
        // SAFETY: it takes an integer.
        self.check(
            self.0
                .disable
                .with(|call| unsafe { call(CONCURRENT_KERNEL) }),
        )
    }

    /// Delivers the buffers whose kernels have all ended, or with `is_last` every buffer.
    pub fn flush(&self, is_last: bool) -> Result<()> {
        let flags = if is_last { FLUSH_FORCED } else { 0 };
        // SAFETY: it takes an integer.
        self.check(self.0.flush.with(|call| unsafe { call(flags) }))
    }

    /// How many records CUPTI itself has had no room for, since it was last asked.
    pub fn take_dropped(&self) -> Result<u64> {
        let mut dropped = 0;
        let count = self.0.dropped;
        // SAFETY: the count is writable, and null means the one queue that all contexts share.
        self.check(count.with(|call| unsafe { call(null_mut(), 0, &mut dropped) }))?;
        Ok(dropped as u64)
    }

    /// # Safety
    /// `buffer` and `valid` are as a [`BufferCompleted`] function has just been given them.
    pub unsafe fn kernels_in(&self, buffer: *mut u8, valid: usize) -> Result<Vec<KernelRecord>> {
        let mut kernels = Vec::new();
        let mut record = null_mut();
        loop {
            // SAFETY: the caller's contract, and `record` is null or the one before.
            let status = self
                .0
                .next_record
                .with(|call| unsafe { call(buffer, valid, &mut record) });
            if status.1 == NO_MORE_RECORDS {
                return Ok(kernels);
            }
            self.check(status)?;
            // SAFETY: every record starts with its kind, and a kernel's has these fields.
            unsafe {
                if record.cast::<c_int>().read() == CONCURRENT_KERNEL {
                    kernels.push(KernelRecord {
                        blocks: record.add(GRID_X_OFFSET).cast::<u32>().read(),
                        threads: record.add(BLOCK_X_OFFSET).cast::<u32>().read(),
                    });
                }
            }
        }
    }
}
