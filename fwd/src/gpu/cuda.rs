//! The CUDA side of the device interface.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use super::table::calls;
use super::{
    Attributes, Gpu, Kernels, Raw, Result, Shared, Status, Vendor, c_string, lock, text_at,
};
use crate::Runtime;

const MULTIPROCESSOR_COUNT: c_int = 16;
const COOPERATIVE_LAUNCH: c_int = 95;
const PORTABLE_MAPPED: c_uint = 1 | 2;

calls! {
    struct Calls {
        init = "cuInit" (c_uint) -> c_int;
        device = "cuDeviceGet" (*mut c_int, c_int) -> c_int;
        retain_context = "cuDevicePrimaryCtxRetain" (*mut Raw, c_int) -> c_int;
        release_context = "cuDevicePrimaryCtxRelease_v2" (c_int) -> c_int;
        set_context = "cuCtxSetCurrent" (Raw) -> c_int;
        allocate_host = "cuMemHostAlloc" (*mut Raw, usize, c_uint) -> c_int;
        free_host = "cuMemFreeHost" (Raw) -> c_int;
        upload = "cuMemcpyHtoD_v2" (Raw, *const c_void, usize) -> c_int;
        download = "cuMemcpyDtoH_v2" (Raw, *const c_void, usize) -> c_int;
        error_name = "cuGetErrorName" (c_int, *mut *const c_char) -> c_int;
    }
}

pub struct Cuda {
    calls: Calls,
    /// The address of the primary context of each device that has been selected.
    contexts: Mutex<BTreeMap<c_int, usize>>,
}

impl Cuda {
    /// # Safety
    /// The runtime's functions have the CUDA driver's signatures.
    pub unsafe fn bind(runtime: &Runtime) -> Result<Self> {
        // SAFETY: the caller's contract.
        let calls = unsafe { Calls::bind_calls(|name| runtime.function(name), 0) }?;
        Ok(Self {
            calls,
            contexts: Mutex::default(),
        })
    }
}

impl Vendor for Cuda {
    fn attributes(&self) -> Attributes {
        Attributes {
            multiprocessors: MULTIPROCESSOR_COUNT,
            cooperative_launch: COOPERATIVE_LAUNCH,
        }
    }

    fn error_name(&self, code: c_int) -> Option<String> {
        let mut name = null();
        // SAFETY: the driver leaves null or a static C string.
        unsafe {
            (self.calls.error_name.function)(code, &mut name);
            text_at(name)
        }
    }

    fn start(&self, gpu: &Gpu) -> Result<()> {
        // SAFETY: it takes an integer.
        gpu.check(self.calls.init.with(|call| unsafe { call(0) }))
    }

    fn device(&self, gpu: &Gpu, index: usize) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the device is writable.
        let status = unsafe {
            self.calls
                .device
                .with(|call| call(&mut device, index as c_int))
        };
        gpu.check(status).map(|()| device)
    }

    fn select(&self, gpu: &Gpu, index: usize) -> Result<()> {
        let device = self.device(gpu, index)?;
        let mut contexts = lock(&self.contexts);
        let mut context = contexts
            .get(&device)
            .map_or(null_mut(), |&address| address as Raw);
        if context.is_null() {
            // SAFETY: the context is writable.
            let status = unsafe {
                self.calls
                    .retain_context
                    .with(|call| call(&mut context, device))
            };
            gpu.check(status)?;
            contexts.insert(device, context as usize);
        }
        // SAFETY: the context stays retained until `release`.
        gpu.check(self.calls.set_context.with(|call| unsafe { call(context) }))
    }

    fn image(&self, _: &Gpu, _: usize, kernels: Kernels) -> Result<Vec<u8>> {
        Ok(c_string(kernels.ptx)?.into_bytes_with_nul())
    }

    /// `%globaltimer` counts nanoseconds.
    fn clock_khz(&self, _: &Gpu, _: usize) -> Result<u32> {
        Ok(1_000_000)
    }

    /// Managed memory can hang an NVIDIA GPU.
    fn allocate_shared(&self, gpu: &Gpu, _: &[usize], bytes: usize) -> Result<Shared> {
        self.allocate_pinned(gpu, bytes)
    }

    fn allocate_pinned(&self, gpu: &Gpu, bytes: usize) -> Result<Shared> {
        let mut pointer = null_mut();
        // SAFETY: the pointer is writable.
        let status = unsafe {
            self.calls
                .allocate_host
                .with(|call| call(&mut pointer, bytes, PORTABLE_MAPPED))
        };
        gpu.check(status)?;
        Ok(Shared {
            pointer,
            free: self.calls.free_host,
        })
    }

    unsafe fn copy(&self, to: Raw, from: *const c_void, bytes: usize, to_device: bool) -> Status {
        let copy = if to_device {
            self.calls.upload
        } else {
            self.calls.download
        };
        // SAFETY: the caller's contract.
        unsafe { copy.with(|call| call(to, from, bytes)) }
    }

    fn release(&self, gpu: &Gpu) -> Result<()> {
        let contexts = std::mem::take(&mut *lock(&self.contexts));
        for device in contexts.into_keys() {
            // SAFETY: each was retained once, and every handle borrows the `Gpu` that is being closed.
            let status = unsafe { self.calls.release_context.with(|call| call(device)) };
            gpu.check(status)?;
        }
        Ok(())
    }
}
