//! One small device interface, over HIP's module API and the CUDA driver API.
//!
//! Three layers: a raw table of the calls that the two share, checked calls on [`Gpu`], and
//! handles that own what they took. What differs between the two is behind `Vendor`.

mod cuda;
mod cupti;
mod handles;
mod hip;
mod hiprtc;
mod table;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use cupti::{BufferCompleted, BufferRequested, Cupti, KernelRecord};
pub use handles::{Buffer, Kernel, Launch, Module, Plain, Signal, Stream};

use crate::{Role, Runtime};
use table::{Call, Table};

/// A pointer on the device, or an opaque handle.
type Raw = *mut c_void;

/// Why a device call failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{call} returned {code} ({name})")]
    Status {
        call: &'static str,
        code: i32,
        name: String,
    },
    /// The machine lacks something: a device, memory, or a feature.
    #[error("{0}")]
    Lacking(String),
    /// The library lacks a function, or the kernels cannot be built for the device.
    #[error("{0}")]
    Unusable(String),
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        Error::Unusable(error.to_string())
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// The kernels in both forms: hiprtc compiles the source, and the CUDA driver the PTX.
#[derive(Debug, Clone, Copy)]
pub struct Kernels {
    pub source: &'static str,
    pub ptx: &'static str,
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Properties {
    pub name: String,
    pub multiprocessors: u32,
    pub cooperative_launch: bool,
    /// The rate of the constant clock that kernels read.
    pub clock_khz: u32,
}

impl Properties {
    /// How far that clock advances in this time.
    pub fn ticks(&self, time: Duration) -> u64 {
        (time.as_nanos() * u128::from(self.clock_khz) / 1_000_000) as u64
    }
}

/// A call's name and status, not yet checked.
type Status = (&'static str, c_int);

/// The numbers of the attributes that are read.
struct Attributes {
    multiprocessors: c_int,
    cooperative_launch: c_int,
}

/// Memory that the host and every device can use at once.
struct Shared {
    pointer: Raw,
    free: Call<unsafe extern "C" fn(Raw) -> c_int>,
}

/// What HIP and CUDA do differently.
trait Vendor: Send + Sync {
    fn attributes(&self) -> Attributes;
    fn error_name(&self, code: c_int) -> Option<String>;
    /// Makes the runtime ready for [`Table::device_count`].
    fn start(&self, gpu: &Gpu) -> Result<()>;
    /// The value by which attribute calls know a device.
    fn device(&self, gpu: &Gpu, index: usize) -> Result<c_int>;
    fn select(&self, gpu: &Gpu, index: usize) -> Result<()>;
    /// What the module loader takes for this device.
    fn image(&self, gpu: &Gpu, index: usize, kernels: Kernels) -> Result<Vec<u8>>;
    fn clock_khz(&self, gpu: &Gpu, index: usize) -> Result<u32>;
    /// Host memory that every device can use.
    fn allocate_pinned(&self, gpu: &Gpu, bytes: usize) -> Result<Shared>;
    /// The same, or managed memory where these devices do well with that.
    fn allocate_shared(&self, gpu: &Gpu, devices: &[usize], bytes: usize) -> Result<Shared>;
    /// # Safety
    /// Both ranges are valid, each on its side.
    unsafe fn copy(&self, to: Raw, from: *const c_void, bytes: usize, to_device: bool) -> Status;
    /// Gives back what [`Vendor::select`] took.
    fn release(&self, gpu: &Gpu) -> Result<()>;
}

/// A started runtime with at least one device. Calls act on the calling thread's selected device.
pub struct Gpu {
    table: Table,
    vendor: Box<dyn Vendor>,
    devices: usize,
    /// The first failure in a `drop`, which cannot return it.
    deferred: Mutex<Option<Error>>,
}

impl Gpu {
    /// Binds the device calls of a HIP or CUDA runtime, and starts it.
    ///
    /// # Safety
    /// The runtime's functions have the vendor's signatures, and it stays loaded while this lives.
    pub unsafe fn new(runtime: &Runtime) -> Result<Self> {
        // SAFETY: the caller's contract.
        let (table, vendor): (Table, Box<dyn Vendor>) = unsafe {
            match runtime.role() {
                Role::Hip => (Table::bind(runtime)?, Box::new(hip::Hip::bind(runtime)?)),
                Role::Cuda => (Table::bind(runtime)?, Box::new(cuda::Cuda::bind(runtime)?)),
                role => return Err(Error::Unusable(format!("{role} has no device interface"))),
            }
        };
        let mut gpu = Self {
            table,
            vendor,
            devices: 0,
            deferred: Mutex::new(None),
        };
        let mut count = 0;
        let counted = gpu.vendor.start(&gpu).and_then(|()| {
            // SAFETY: the count is writable.
            let status = unsafe { gpu.table.device_count.with(|call| call(&mut count)) };
            gpu.check(status)
        });
        match counted {
            Err(error @ Error::Status { code, .. })
                if runtime.role().no_device_codes().contains(&code) =>
            {
                return Err(Error::Lacking(format!("no device: {error}")));
            }
            result => result?,
        }
        if count <= 0 {
            return Err(Error::Lacking("no device".into()));
        }
        gpu.devices = count as usize;
        Ok(gpu)
    }

    fn check(&self, (call, code): Status) -> Result<()> {
        const OUT_OF_MEMORY: c_int = 2;
        const DEVICE_UNAVAILABLE: c_int = 46;
        match code {
            0 => Ok(()),
            OUT_OF_MEMORY => Err(Error::Lacking(format!("memory is short: {call} ran out"))),
            DEVICE_UNAVAILABLE => Err(Error::Lacking(format!(
                "the device is busy, or in exclusive use: {call} was refused"
            ))),
            _ => Err(Error::Status {
                call,
                code,
                name: self
                    .vendor
                    .error_name(code)
                    .unwrap_or_else(|| "unknown".into()),
            }),
        }
    }

    pub fn device_count(&self) -> usize {
        self.devices
    }

    /// Makes `device` the calling thread's device.
    pub fn select(&self, device: usize) -> Result<()> {
        self.vendor.select(self, device)
    }

    fn attribute(&self, device: usize, attribute: c_int) -> Result<u32> {
        let device = self.vendor.device(self, device)?;
        let mut value = 0;
        // SAFETY: the value is writable.
        let status = unsafe {
            self.table
                .attribute
                .with(|call| call(&mut value, attribute, device))
        };
        self.check(status)?;
        Ok(value as u32)
    }

    pub fn properties(&self, device: usize) -> Result<Properties> {
        let handle = self.vendor.device(self, device)?;
        let attributes = self.vendor.attributes();
        let mut name = [0u8; 256];
        let (buffer, length) = (name.as_mut_ptr().cast(), name.len() as c_int);
        // SAFETY: the buffer has the length given.
        let status = unsafe {
            self.table
                .device_name
                .with(|call| call(buffer, length, handle))
        };
        self.check(status)?;
        Ok(Properties {
            name: text(&name),
            multiprocessors: self.attribute(device, attributes.multiprocessors)?,
            cooperative_launch: self.table.launch_cooperative.is_some()
                && self.attribute(device, attributes.cooperative_launch)? != 0,
            clock_khz: self.vendor.clock_khz(self, device)?,
        })
    }

    /// Waits for all work on the selected device.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        self.check(self.table.synchronize.with(|call| unsafe { call() }))
    }

    /// The first failure to free something since the last call.
    pub fn check_releases(&self) -> Result<()> {
        lock(&self.deferred).take().map_or(Ok(()), Err)
    }

    /// Gives back the devices' contexts.
    pub fn close(self) -> Result<()> {
        self.vendor.release(&self)
    }

    fn release(&self, device: usize, free: impl FnOnce() -> Status) {
        if let Err(error) = self.select(device).and_then(|()| self.check(free())) {
            lock(&self.deferred).get_or_insert(error);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// `pointer` is null or a C string.
unsafe fn text_at(pointer: *const c_char) -> Option<String> {
    if pointer.is_null() {
        return None;
    }
    // SAFETY: the caller's contract.
    let text = unsafe { CStr::from_ptr(pointer) };
    Some(text.to_string_lossy().into_owned())
}

/// The C string at the start of a buffer.
fn text(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| Error::Unusable(error.to_string()))
}
