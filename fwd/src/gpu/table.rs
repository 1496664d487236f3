//! The calls that HIP and CUDA declare alike, under their two names.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::{Raw, Status};
use crate::{Error, Role, Runtime};

/// A typed function, with its name for error messages.
#[derive(Clone, Copy)]
pub struct Call<F> {
    name: &'static str,
    pub function: F,
}

impl<F: Copy> Call<F> {
    /// # Safety
    /// `F` is the type with which the library declares `name`.
    pub unsafe fn bind(
        lookup: impl FnOnce(&str) -> Result<crate::Function, Error>,
        name: &'static str,
    ) -> Result<Self, Error> {
        // SAFETY: the caller's contract.
        let function = unsafe { lookup(name)?.cast() };
        Ok(Self { name, function })
    }

    #[inline]
    pub fn with(self, call: impl FnOnce(F) -> c_int) -> Status {
        (self.name, call(self.function))
    }
}

/// Declares a struct of [`Call`]s, and `bind_calls` to fill it in.
macro_rules! calls {
    (
        $(#[$doc:meta])*
        struct $table:ident {
            $($field:ident = $name:literal $(| $other:literal)? ($($argument:ty),*) -> $result:ty;)*
        }
    ) => {
        $(#[$doc])*
        pub struct $table {
            $(pub $field: $crate::gpu::table::Call<unsafe extern "C" fn($($argument),*) -> $result>,)*
        }

        impl $table {
            /// Where a call has two names, `spelling` picks one.
            ///
            /// # Safety
            /// The functions that `lookup` finds have the vendor's signatures.
            unsafe fn bind_calls(
                lookup: impl Fn(&str) -> std::result::Result<$crate::Function, $crate::Error>,
                spelling: usize,
            ) -> std::result::Result<Self, $crate::Error> {
                use $crate::gpu::table::Call;
                // SAFETY: the caller's contract.
                unsafe {
                    Ok(Self {
                        $($field: Call::bind(&lookup, [$name $(, $other)?][spelling])?,)*
                    })
                }
            }
        }
    };
}
pub(super) use calls;

type Dimension = c_uint;
type Parameters = *mut *mut c_void;
type LaunchCooperative = unsafe extern "C" fn(
    Raw,
    Dimension,
    Dimension,
    Dimension,
    Dimension,
    Dimension,
    Dimension,
    c_uint,
    Raw,
    Parameters,
) -> c_int;

calls! {
    struct Required {
        device_count = "hipGetDeviceCount" | "cuDeviceGetCount" (*mut c_int) -> c_int;
        device_name = "hipDeviceGetName" | "cuDeviceGetName" (*mut c_char, c_int, c_int) -> c_int;
        attribute = "hipDeviceGetAttribute" | "cuDeviceGetAttribute" (*mut c_int, c_int, c_int) -> c_int;
        synchronize = "hipDeviceSynchronize" | "cuCtxSynchronize" () -> c_int;
        allocate = "hipMalloc" | "cuMemAlloc_v2" (*mut Raw, usize) -> c_int;
        free = "hipFree" | "cuMemFree_v2" (Raw) -> c_int;
        create_stream = "hipStreamCreateWithFlags" | "cuStreamCreate" (*mut Raw, c_uint) -> c_int;
        synchronize_stream = "hipStreamSynchronize" | "cuStreamSynchronize" (Raw) -> c_int;
        destroy_stream = "hipStreamDestroy" | "cuStreamDestroy_v2" (Raw) -> c_int;
        load_module = "hipModuleLoadData" | "cuModuleLoadData" (*mut Raw, *const c_void) -> c_int;
        unload_module = "hipModuleUnload" | "cuModuleUnload" (Raw) -> c_int;
        kernel = "hipModuleGetFunction" | "cuModuleGetFunction" (*mut Raw, Raw, *const c_char) -> c_int;
        occupancy = "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor"
            | "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            (*mut c_int, Raw, c_int, usize) -> c_int;
        launch = "hipModuleLaunchKernel" | "cuLaunchKernel"
            (Raw, Dimension, Dimension, Dimension, Dimension, Dimension, Dimension,
                c_uint, Raw, Parameters, Parameters) -> c_int;
    }
}

pub struct Table {
    required: Required,
    /// HIP has it from 5.5.
    pub launch_cooperative: Option<Call<LaunchCooperative>>,
}

impl std::ops::Deref for Table {
    type Target = Required;

    fn deref(&self) -> &Required {
        &self.required
    }
}

impl Table {
    /// # Safety
    /// The runtime's functions have the vendor's signatures.
    pub unsafe fn bind(runtime: &Runtime) -> Result<Self, Error> {
        let lookup = |name: &str| runtime.function(name);
        let spelling = usize::from(runtime.role() == Role::Cuda);
        let cooperative = [
            "hipModuleLaunchCooperativeKernel",
            "cuLaunchCooperativeKernel",
        ][spelling];
        // SAFETY: the caller's contract.
        unsafe {
            Ok(Self {
                required: Required::bind_calls(lookup, spelling)?,
                launch_cooperative: Call::bind(lookup, cooperative).ok(),
            })
        }
    }
}
