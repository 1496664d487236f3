//! The roles in a GPU stack, and the names by which each is known.

use std::fmt;
use std::str::FromStr;

/// The part that a library plays in a GPU stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Role {
    Hip,
    Hsa,
    Roctx,
    Register,
    Cuda,
    Nvtx,
    Cudart,
    Cupti,
}

impl Role {
    pub const ALL: &[Role] = &[
        Role::Hip,
        Role::Hsa,
        Role::Roctx,
        Role::Register,
        Role::Cuda,
        Role::Nvtx,
        Role::Cudart,
        Role::Cupti,
    ];

    /// How the file names of the legacy ROCTx start. It does not report to rocprofiler-sdk.
    pub const LEGACY_ROCTX_STEM: &str = "libroctx64";

    pub fn name(self) -> &'static str {
        match self {
            Role::Hip => "hip",
            Role::Hsa => "hsa",
            Role::Roctx => "roctx",
            Role::Register => "register",
            Role::Cuda => "cuda",
            Role::Nvtx => "nvtx",
            Role::Cudart => "cudart",
            Role::Cupti => "cupti",
        }
    }

    pub fn is_rocm(self) -> bool {
        !matches!(self, Role::Cuda | Role::Nvtx | Role::Cudart | Role::Cupti)
    }

    /// The symbol by which the role is recognised, which is also its usual first call.
    pub fn first_call(self) -> &'static str {
        match self {
            Role::Hip => "hipInit",
            Role::Hsa => "hsa_init",
            Role::Roctx => "roctxRangePushA",
            Role::Register => "rocprofiler_register_library_api_table",
            Role::Cuda => "cuInit",
            Role::Nvtx => "nvtxRangePushA",
            Role::Cudart => "cudaFree",
            Role::Cupti => "cuptiSubscribe",
        }
    }

    /// The symbols that open and close a range, for the marker libraries.
    pub fn range_calls(self) -> Option<[&'static str; 2]> {
        match self {
            Role::Roctx => Some([self.first_call(), "roctxRangePop"]),
            Role::Nvtx => Some([self.first_call(), "nvtxRangePop"]),
            _ => None,
        }
    }

    /// The statuses of [`Self::first_call`] that only mean that the machine has no GPU.
    pub fn no_device_codes(self) -> &'static [i32] {
        match self {
            // NoDevice and InvalidDevice; HIP 6.1 gives the first caller one and the rest the other.
            Role::Hip => &[100, 101],
            Role::Hsa => &[0x1008],
            // NoDevice, and StubLibrary from the toolkit's stand-in for the driver.
            Role::Cuda => &[100, 34],
            // Also InsufficientDriver, which is what it says of no driver at all, and DevicesUnavailable.
            Role::Cudart => &[100, 34, 35, 46],
            // NotInitialized.
            Role::Cupti => &[15],
            _ => &[],
        }
    }

    /// The names that the library goes by, the preferred and newest first.
    pub fn file_names(self) -> &'static [&'static str] {
        match self {
            Role::Hip => &[
                "libamdhip64.so.7",
                "libamdhip64.so.6",
                "libamdhip64.so.5",
                "libamdhip64.so",
            ],
            Role::Hsa => &[
                "libhsa-runtime64.so.1",
                "libhsa-runtime64.so.2",
                "libhsa-runtime64.so",
            ],
            Role::Roctx => &[
                "librocprofiler-sdk-roctx.so.1",
                "librocprofiler-sdk-roctx.so.0",
                "librocprofiler-sdk-roctx.so",
                "libroctx64.so.4",
                "libroctx64.so.1",
                "libroctx64.so",
            ],
            Role::Register => &["librocprofiler-register.so.0", "librocprofiler-register.so"],
            Role::Cuda => &["libcuda.so.1", "libcuda.so"],
            Role::Cudart => &[
                "libcudart.so.13",
                "libcudart.so.12",
                "libcudart.so.11.0",
                "libcudart.so",
            ],
            Role::Cupti => &[
                "libcupti.so.13",
                "libcupti.so.12",
                "libcupti.so.11.8",
                "libcupti.so",
            ],
            Role::Nvtx => &[
                "libnvtx3interop.so.1",
                "libnvtx3interop.so",
                "libnvToolsExt.so.1",
                "libnvToolsExt.so",
            ],
        }
    }

    /// What rocprofiler-register's mock libraries export in place of `symbol`.
    pub(crate) fn mock_name(self, symbol: &str) -> Option<&'static str> {
        match (self, symbol) {
            (Role::Hip, "hipInit") => Some("hip_init"),
            (Role::Roctx, "roctxRangePushA") => Some("roctxRangePush"),
            _ => None,
        }
    }

    /// [`Self::first_call`], and its other spelling if it has one.
    pub fn first_call_names(self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.first_call()).chain(self.mock_name(self.first_call()))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Role::ALL
            .iter()
            .copied()
            .find(|role| role.name() == text)
            .ok_or_else(|| {
                let names: Vec<&str> = Role::ALL.iter().map(|role| role.name()).collect();
                format!("`{text}` is no role; the roles are {}", names.join(", "))
            })
    }
}
