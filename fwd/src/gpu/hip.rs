//! The HIP side of the device interface.

use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::Mutex;

use super::hiprtc::Hiprtc;
use super::table::{Call, calls};
use super::{Attributes, Gpu, Kernels, Raw, Result, Shared, Status, Vendor, lock, text, text_at};
use crate::Runtime;

const COOPERATIVE_LAUNCH: c_int = 10;
const MANAGED_MEMORY: c_int = 24;
const MULTIPROCESSOR_COUNT: c_int = 63;
const WALL_CLOCK_RATE: c_int = 10_017;
const HOST_TO_DEVICE: c_int = 1;
const DEVICE_TO_HOST: c_int = 2;
const ATTACH_GLOBAL: c_uint = 1;
const PORTABLE_MAPPED_COHERENT: c_uint = 1 | 2 | 0x4000_0000;

calls! {
    struct Calls {
        version = "hipRuntimeGetVersion" (*mut c_int) -> c_int;
        set_device = "hipSetDevice" (c_int) -> c_int;
        allocate_managed = "hipMallocManaged" (*mut Raw, usize, c_uint) -> c_int;
        allocate_host = "hipHostMalloc" (*mut Raw, usize, c_uint) -> c_int;
        free_host = "hipHostFree" (Raw) -> c_int;
        copy = "hipMemcpy" (Raw, *const c_void, usize, c_int) -> c_int;
        error_name = "hipGetErrorName" (c_int) -> *const c_char;
    }
}

pub struct Hip {
    calls: Calls,
    properties: Call<unsafe extern "C" fn(*mut c_void, c_int) -> c_int>,
    /// Where `gcnArchName` is in the layout that `properties` fills in.
    architecture_offset: usize,
    /// A missing compiler matters only once there is a device to compile for.
    compiler: Result<Hiprtc>,
    /// By architecture, since compiling takes a second.
    images: Mutex<HashMap<String, Vec<u8>>>,
}

impl Hip {
    /// # Safety
    /// The runtime's functions have HIP's signatures.
    pub unsafe fn bind(runtime: &Runtime) -> Result<Self> {
        let lookup = |name: &str| runtime.function(name);
        // SAFETY: the caller's contract, and the version is writable.
        unsafe {
            let calls = Calls::bind_calls(lookup, 0)?;
            // The plain name keeps the layout of HIP 5, in later versions too.
            let (properties, architecture_offset) =
                match Call::bind(lookup, "hipGetDevicePropertiesR0600") {
                    Ok(call) => (call, 1160),
                    Err(_) => (Call::bind(lookup, "hipGetDeviceProperties")?, 396),
                };
            let mut version = 0;
            (calls.version.function)(&mut version);
            let compiler = Hiprtc::find(runtime, version / 10_000_000);
            Ok(Self {
                calls,
                properties,
                architecture_offset,
                compiler,
                images: Mutex::default(),
            })
        }
    }

    fn architecture(&self, gpu: &Gpu, device: usize) -> Result<String> {
        #[repr(align(8))]
        struct Properties([u8; 4096]);
        let mut properties = Properties([0; 4096]);
        // SAFETY: the buffer is larger than either layout.
        let status = unsafe {
            self.properties
                .with(|call| call(properties.0.as_mut_ptr().cast(), device as c_int))
        };
        gpu.check(status)?;
        Ok(text(&properties.0[self.architecture_offset..]))
    }
}

impl Vendor for Hip {
    fn attributes(&self) -> Attributes {
        Attributes {
            multiprocessors: MULTIPROCESSOR_COUNT,
            cooperative_launch: COOPERATIVE_LAUNCH,
        }
    }

    fn error_name(&self, code: c_int) -> Option<String> {
        // SAFETY: HIP returns null or a static C string.
        unsafe { text_at((self.calls.error_name.function)(code)) }
    }

    fn start(&self, _: &Gpu) -> Result<()> {
        Ok(())
    }

    fn device(&self, _: &Gpu, index: usize) -> Result<c_int> {
        Ok(index as c_int)
    }

    fn select(&self, gpu: &Gpu, index: usize) -> Result<()> {
        // SAFETY: it takes an integer.
        let status = unsafe { self.calls.set_device.with(|call| call(index as c_int)) };
        gpu.check(status)
    }

    fn image(&self, gpu: &Gpu, index: usize, kernels: Kernels) -> Result<Vec<u8>> {
        let architecture = self.architecture(gpu, index)?;
        let key = format!("{architecture} {}", kernels.source);
        let mut images = lock(&self.images);
        if !images.contains_key(&key) {
            images.insert(
                key.clone(),
                self.compiler
                    .as_ref()
                    .map_err(Clone::clone)?
                    .compile(kernels.source, &architecture)?,
            );
        }
        Ok(images[&key].clone())
    }

    fn clock_khz(&self, gpu: &Gpu, index: usize) -> Result<u32> {
        if let Ok(rate @ 1..) = gpu.attribute(index, WALL_CLOCK_RATE) {
            return Ok(rate);
        }
        // An older HIP does not have the attribute. The clock got faster with gfx94x.
        let is_slow = self.architecture(gpu, index)?.starts_with("gfx90");
        Ok(if is_slow { 25_000 } else { 100_000 })
    }

    fn allocate_pinned(&self, gpu: &Gpu, bytes: usize) -> Result<Shared> {
        let mut pointer = std::ptr::null_mut();
        let allocate = self.calls.allocate_host;
        // SAFETY: the pointer is writable.
        let status =
            allocate.with(|call| unsafe { call(&mut pointer, bytes, PORTABLE_MAPPED_COHERENT) });
        gpu.check(status)?;
        let free = self.calls.free_host;
        Ok(Shared { pointer, free })
    }

    fn allocate_shared(&self, gpu: &Gpu, devices: &[usize], bytes: usize) -> Result<Shared> {
        for &device in devices {
            if gpu.attribute(device, MANAGED_MEMORY)? == 0 {
                return self.allocate_pinned(gpu, bytes);
            }
        }
        let mut pointer = std::ptr::null_mut();
        let allocate = self.calls.allocate_managed;
        // SAFETY: the pointer is writable.
        gpu.check(allocate.with(|call| unsafe { call(&mut pointer, bytes, ATTACH_GLOBAL) }))?;
        let free = gpu.table.free;
        Ok(Shared { pointer, free })
    }

    unsafe fn copy(&self, to: Raw, from: *const c_void, bytes: usize, to_device: bool) -> Status {
        let direction = if to_device {
            HOST_TO_DEVICE
        } else {
            DEVICE_TO_HOST
        };
        // SAFETY: the caller's contract.
        unsafe {
            self.calls
                .copy
                .with(|call| call(to, from, bytes, direction))
        }
    }

    fn release(&self, _: &Gpu) -> Result<()> {
        Ok(())
    }
}
