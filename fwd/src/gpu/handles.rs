//! Buffers, streams and modules, each freed on its own device when it is dropped.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::table::Call;
use super::{Error, Gpu, Kernels, Raw, Result, c_string, lock};

/// Something that the runtime handed out, and the call that takes it back.
struct Owned<'a> {
    gpu: &'a Gpu,
    device: usize,
    address: usize,
    free: Call<unsafe extern "C" fn(Raw) -> c_int>,
}

impl<'a> Owned<'a> {
    /// Selects `device`, and owns what `create` writes.
    fn new(
        gpu: &'a Gpu,
        device: usize,
        free: Call<unsafe extern "C" fn(Raw) -> c_int>,
        create: impl FnOnce(&mut Raw) -> super::Status,
    ) -> Result<Self> {
        gpu.select(device)?;
        let mut raw = null_mut();
        gpu.check(create(&mut raw))?;
        Ok(Self {
            gpu,
            device,
            address: raw as usize,
            free,
        })
    }

    fn raw(&self) -> Raw {
        self.address as Raw
    }
}

impl Drop for Owned<'_> {
    fn drop(&mut self) {
        // SAFETY: `free` matches the call that created it, and this is its last use.
        let free = || unsafe { self.free.with(|call| call(self.raw())) };
        self.gpu.release(self.device, free);
    }
}

/// What a [`Buffer`] can hold. Any type may implement this, since a buffer gives back only values
/// that were put there: it starts as the type's default, unless the type is one of the numbers below.
pub trait Plain: Copy + Default {
    /// No other crate can name the argument's type, so none can make this claim.
    #[doc(hidden)]
    fn any_bytes_are_valid(_: private::Token) -> bool {
        false
    }
}

mod private {
    pub struct Token;
}

macro_rules! plain_numbers {
    ($($number:ty),*) => {
        $(impl Plain for $number {
            fn any_bytes_are_valid(_: private::Token) -> bool {
                true
            }
        })*
    };
}
plain_numbers!(u32, u64, f32);

pub struct Buffer<'a, T> {
    owned: Owned<'a>,
    length: usize,
    /// The host can use its address as it is.
    is_shared: bool,
    /// Whether the bytes are valid values, which a failed write puts in doubt. Held during a copy.
    is_valid: Mutex<bool>,
    /// Invariant, as anything is that can be written through a shared reference.
    element: PhantomData<(T, fn(T))>,
}

/// A word in host memory that kernels write and the host reads meanwhile, with no call to the runtime.
pub struct Signal<'a>(Owned<'a>);

pub struct Stream<'a>(Owned<'a>);

pub struct Module<'a>(Owned<'a>);

#[derive(Clone, Copy)]
pub struct Kernel<'a> {
    module: &'a Module<'a>,
    address: usize,
}

/// The shape of a one-dimensional launch.
#[derive(Debug, Clone, Copy)]
pub struct Launch {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub cooperative: bool,
}

impl Launch {
    pub const fn new(blocks: u32, threads: u32) -> Self {
        Self {
            blocks,
            threads,
            shared_bytes: 0,
            cooperative: false,
        }
    }
}

/// Each of these leaves `device` selected.
impl Gpu {
    pub fn buffer<T: Plain>(&self, device: usize, length: usize) -> Result<Buffer<'_, T>> {
        let bytes = length.saturating_mul(size_of::<T>());
        // SAFETY: the pointer is writable.
        let allocate = |raw: &mut Raw| self.table.allocate.with(|call| unsafe { call(raw, bytes) });
        match Owned::new(self, device, self.table.free, allocate) {
            Err(Error::Lacking(_)) => Err(Error::Lacking(format!(
                "memory is short: device {device} has no room for {} MiB",
                bytes.div_ceil(1 << 20)
            ))),
            owned => Buffer::new(owned?, length, false),
        }
    }

    /// Memory that the host, `device` and `other` all see: managed where HIP has it, else pinned.
    pub fn shared_buffer<T: Plain>(
        &self,
        device: usize,
        other: usize,
        length: usize,
    ) -> Result<Buffer<'_, T>> {
        self.select(device)?;
        let shared = self.vendor.allocate_shared(
            self,
            &[device, other],
            length.saturating_mul(size_of::<T>()),
        )?;
        let owned = Owned {
            gpu: self,
            device,
            address: shared.pointer as usize,
            free: shared.free,
        };
        Buffer::new(owned, length, true)
    }

    pub fn signal(&self, device: usize) -> Result<Signal<'_>> {
        self.select(device)?;
        let pinned = self.vendor.allocate_pinned(self, size_of::<u32>())?;
        // SAFETY: it is an aligned word of host memory, which no kernel knows of yet.
        unsafe { pinned.pointer.cast::<u32>().write(0) };
        Ok(Signal(Owned {
            gpu: self,
            device,
            address: pinned.pointer as usize,
            free: pinned.free,
        }))
    }

    /// A stream that does not wait for the default stream.
    pub fn stream(&self, device: usize) -> Result<Stream<'_>> {
        const NON_BLOCKING: u32 = 1;
        let create = |raw: &mut Raw| {
            // SAFETY: the handle is writable.
            unsafe {
                self.table
                    .create_stream
                    .with(|call| call(raw, NON_BLOCKING))
            }
        };
        Owned::new(self, device, self.table.destroy_stream, create).map(Stream)
    }

    pub fn module(&self, device: usize, kernels: Kernels) -> Result<Module<'_>> {
        // No binary for this GPU; no PTX compiler; a PTX version that is too new.
        const WRONG_FOR_DEVICE: [i32; 3] = [209, 221, 222];
        let image = self.vendor.image(self, device, kernels)?;
        let load = |raw: &mut Raw| {
            // SAFETY: the handle is writable, and the image is whole.
            unsafe {
                self.table
                    .load_module
                    .with(|call| call(raw, image.as_ptr().cast()))
            }
        };
        match Owned::new(self, device, self.table.unload_module, load) {
            Err(error @ Error::Status { code, .. }) if WRONG_FOR_DEVICE.contains(&code) => Err(
                Error::Unusable(format!("the kernels do not suit this device: {error}")),
            ),
            owned => owned.map(Module),
        }
    }
}

/// Copies first wait for the buffer's device, and leave it selected.
impl<'a, T: Plain> Buffer<'a, T> {
    fn new(owned: Owned<'a>, length: usize, is_shared: bool) -> Result<Self> {
        let needs_values = !T::any_bytes_are_valid(private::Token);
        let buffer = Self {
            owned,
            length,
            is_shared,
            is_valid: Mutex::new(!needs_values),
            element: PhantomData,
        };
        if needs_values {
            buffer.write(&vec![T::default(); length])?;
        }
        Ok(buffer)
    }

    /// The address of element `index`, as a kernel takes it.
    pub fn address(&self, index: usize) -> u64 {
        assert!(index < self.length);
        (self.owned.address + index * size_of::<T>()) as u64
    }

    /// # Panics
    /// If `values` is not as long as the buffer.
    pub fn write(&self, values: &[T]) -> Result<()> {
        assert_eq!(values.len(), self.length);
        let mut is_valid = lock(&self.is_valid);
        *is_valid = T::any_bytes_are_valid(private::Token);
        // SAFETY: both sides have the buffer's length.
        unsafe { self.copy(self.owned.raw().cast(), values.as_ptr(), true) }?;
        // The copy may return once it is staged, and our streams would not wait for it.
        self.owned.gpu.synchronize()?;
        *is_valid = true;
        Ok(())
    }

    pub fn read(&self) -> Result<Vec<T>> {
        let is_valid = lock(&self.is_valid);
        if !*is_valid {
            return Err(Error::Unusable(
                "the last write to the buffer failed".into(),
            ));
        }
        let mut values = vec![T::default(); self.length];
        // SAFETY: both sides have the buffer's length. It holds valid values, which a kernel must leave so.
        unsafe { self.copy(values.as_mut_ptr(), self.owned.raw().cast(), false) }?;
        Ok(values)
    }

    /// # Safety
    /// Both pointers are valid for the buffer's length, each on its side.
    unsafe fn copy(&self, to: *mut T, from: *const T, to_device: bool) -> Result<()> {
        let gpu = self.owned.gpu;
        gpu.select(self.owned.device)?;
        gpu.synchronize()?;
        let bytes = self.length * size_of::<T>();
        if self.is_shared {
            // SAFETY: the caller's contract. As bytes, the runtime's memory need not be aligned for `T`.
            unsafe { to.cast::<u8>().copy_from_nonoverlapping(from.cast(), bytes) };
            return Ok(());
        }
        // SAFETY: the caller's contract.
        gpu.check(unsafe { gpu.vendor.copy(to.cast(), from.cast(), bytes, to_device) })
    }
}

impl Signal<'_> {
    /// As a kernel takes it.
    pub fn address(&self) -> u64 {
        self.0.address as u64
    }

    pub fn read(&self) -> u32 {
        // SAFETY: it is an aligned word of host memory, and lives as long as this does.
        unsafe { AtomicU32::from_ptr(self.0.raw().cast()) }.load(Relaxed)
    }
}

impl Stream<'_> {
    pub fn synchronize(&self) -> Result<()> {
        let gpu = self.0.gpu;
        // SAFETY: the stream is alive.
        let status = unsafe { gpu.table.synchronize_stream.with(|call| call(self.0.raw())) };
        gpu.check(status)
    }
}

impl<'a> Module<'a> {
    /// Leaves the module's device selected; HIP aborts if another one is.
    pub fn kernel(&'a self, name: &str) -> Result<Kernel<'a>> {
        let gpu = self.0.gpu;
        let name = c_string(name)?;
        let mut raw = null_mut();
        gpu.select(self.0.device)?;
        // SAFETY: the module is alive, and the handle writable.
        let status = unsafe {
            gpu.table
                .kernel
                .with(|call| call(&mut raw, self.0.raw(), name.as_ptr()))
        };
        gpu.check(status)?;
        Ok(Kernel {
            module: self,
            address: raw as usize,
        })
    }
}

impl Kernel<'_> {
    /// How many blocks of this shape one multiprocessor can hold.
    pub fn occupancy(self, threads: u32, shared_bytes: u32) -> Result<u32> {
        let gpu = self.module.0.gpu;
        let kernel = self.address as Raw;
        let (threads, bytes) = (threads as c_int, shared_bytes as usize);
        let mut blocks = 0;
        // SAFETY: the kernel is alive, and the count writable.
        let status = unsafe {
            gpu.table
                .occupancy
                .with(|call| call(&mut blocks, kernel, threads, bytes))
        };
        gpu.check(status)?;
        Ok(blocks as u32)
    }

    /// Queues the kernel. Its device must be selected.
    ///
    /// # Safety
    /// The kernel takes exactly these 64-bit `arguments`, and the memory that they point to is
    /// large enough and lives until it has run. What it leaves in a [`Buffer`] are valid values of
    /// the buffer's type.
    #[inline]
    pub unsafe fn launch<const N: usize>(
        self,
        stream: &Stream,
        shape: Launch,
        mut arguments: [u64; N],
    ) -> Result<()> {
        let gpu = self.module.0.gpu;
        let kernel = self.address as Raw;
        let stream = stream.0.raw();
        let Launch {
            blocks,
            threads,
            shared_bytes,
            cooperative,
        } = shape;
        let mut pointers: [Raw; N] = arguments
            .each_mut()
            .map(|argument| (&raw mut *argument).cast());
        let parameters = pointers.as_mut_ptr();
        // SAFETY: the caller's contract.
        gpu.check(unsafe {
            match (cooperative, gpu.table.launch_cooperative) {
                (false, _) => gpu.table.launch.with(|call| {
                    call(
                        kernel,
                        blocks,
                        1,
                        1,
                        threads,
                        1,
                        1,
                        shared_bytes,
                        stream,
                        parameters,
                        null_mut(),
                    )
                }),
                (true, Some(launch)) => launch.with(|call| {
                    call(
                        kernel,
                        blocks,
                        1,
                        1,
                        threads,
                        1,
                        1,
                        shared_bytes,
                        stream,
                        parameters,
                    )
                }),
                (true, None) => {
                    return Err(Error::Lacking(
                        "this runtime has no cooperative launch".into(),
                    ));
                }
            }
        })
    }
}
