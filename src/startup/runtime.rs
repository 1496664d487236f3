//! The runtimes whose start matters to a profiler, and what their hand-overs return.

use std::fmt;

use regtest_fwd::Role;

use crate::elf::Module;

/// What `rocprofiler_register_library_api_table` returns.
pub mod code {
    pub const DELIVERED: i32 = 0;
    pub const NO_TOOLS: i32 = 1;
    /// Register calls it DEADLOCK, and gives it for any overlap.
    pub const OVERLAP: i32 = 2;
    pub const BAD_TABLES: i32 = 3;
    pub const UNKNOWN_NAME: i32 = 4;
    pub const INSECURE: i32 = 5;
    pub const PROFILER_ERROR: i32 = 6;
    pub const TOO_MANY: i32 = 7;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Runtime {
    Hip,
    /// What code from hipcc calls in its constructors. It has a table of its own.
    HipCompiler,
    Hsa,
    Roctx,
    Rccl,
    Cuda,
    Cudart,
}

/// They only look something up or install a hook, and do not start the runtime.
const PASSIVE: [&str; 7] = [
    "hipApiName",
    "hipGetCmdName",
    "cuGetProcAddress",
    "cuGetExportTable",
    "cuGetError",
    "cuDriverGetVersion",
    "cudaGetError",
];

impl Runtime {
    /// How each runtime's file is named, and a function that only it exports.
    const SIGNS: [(Runtime, &str, &str); 8] = [
        (Runtime::Hip, "libamdhip64", "hipInit"),
        (
            Runtime::HipCompiler,
            "libamdhip64",
            "__hipRegisterFatBinary",
        ),
        (Runtime::Hsa, "libhsa-runtime64", "hsa_init"),
        (
            Runtime::Roctx,
            "librocprofiler-sdk-roctx",
            "roctxRangePushA",
        ),
        (Runtime::Roctx, Role::LEGACY_ROCTX_STEM, "roctxMarkA"),
        (Runtime::Rccl, "librccl", "rocprofiler_register_import_rccl"),
        (Runtime::Cuda, "libcuda.", "cuInit"),
        (Runtime::Cudart, "libcudart", "cudaGetDeviceCount"),
    ];

    /// The runtimes that a library is, by its name or by what `exports` affirms.
    pub fn all_in(module: &Module, exports: impl Fn(&str) -> bool) -> Vec<Self> {
        let name = module.name();
        let mut runtimes = Vec::new();
        for (runtime, stem, function) in Self::SIGNS {
            if name.starts_with(stem) || exports(function) {
                runtimes.push(runtime);
            }
        }
        runtimes.dedup();
        runtimes
    }

    /// Whether a runtime might have a function of this name.
    pub fn may_own(symbol: &str) -> bool {
        let prefixes = ["hip", "__hip", "hsa_", "roc", "nccl", "cu"];
        prefixes.iter().any(|prefix| symbol.starts_with(prefix))
    }

    /// Whether calling this function of its library starts the runtime.
    pub fn is_started_by(self, symbol: &str) -> bool {
        let has_prefix = |prefix: &str| {
            let rest = symbol.strip_prefix(prefix);
            rest.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_uppercase()))
        };
        if PASSIVE.iter().any(|name| symbol.starts_with(name))
            || symbol.ends_with("RegisterTracerCallback")
        {
            return false;
        }
        match self {
            Runtime::Hip => has_prefix("hip"),
            Runtime::HipCompiler => symbol == "__hipRegisterFatBinary",
            Runtime::Hsa => symbol == "hsa_init",
            Runtime::Roctx => has_prefix("roctx"),
            Runtime::Rccl => has_prefix("nccl"),
            Runtime::Cuda => has_prefix("cu"),
            Runtime::Cudart => has_prefix("cuda"),
        }
    }

    /// Whether the function only steers the profiler, and is in no trace itself.
    pub fn only_steers(function: &str) -> bool {
        function.starts_with("roctxProfiler")
            || function.starts_with("roctxName")
            || function == "roctxGetThreadId"
    }

    /// Whether `result` of this function means that the runtime does not work here, as opposed to
    /// a missing GPU, a bad argument, or a result that is no status.
    pub fn has_failed(self, function: &str, result: i32) -> bool {
        const INVALID_VALUE: i32 = 1;
        let no_device = match self {
            Runtime::Hip => Role::Hip.no_device_codes(),
            Runtime::Hsa => Role::Hsa.no_device_codes(),
            Runtime::Cuda | Runtime::Cudart => Role::Cuda.no_device_codes(),
            Runtime::HipCompiler | Runtime::Roctx | Runtime::Rccl => return false,
        };
        let is_question = ["Error", "Query", "Name", "ChannelDesc"]
            .iter()
            .any(|word| function.contains(word));
        !is_question && ![0, INVALID_VALUE].contains(&result) && !no_device.contains(&result)
    }

    /// Also the name under which it registers, if it does.
    pub fn name(self) -> &'static str {
        match self {
            Runtime::Hip => "hip",
            Runtime::HipCompiler => "hip_compiler",
            Runtime::Hsa => "hsa",
            Runtime::Roctx => "roctx",
            Runtime::Rccl => "rccl",
            Runtime::Cuda => "cuda",
            Runtime::Cudart => "cudart",
        }
    }

    pub fn is_rocm(self) -> bool {
        !matches!(self, Runtime::Cuda | Runtime::Cudart)
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(table_title(self.name()))
    }
}

/// How people write the name under which a runtime registers.
pub fn table_title(name: &str) -> &str {
    match name {
        "hip" => "HIP",
        "hsa" => "HSA",
        "roctx" => "ROCTx",
        "rccl" => "RCCL",
        "cuda" => "CUDA",
        "cudart" => "the CUDA runtime",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_real_api_calls_start_a_runtime() {
        assert!(Runtime::Hip.is_started_by("hipGetDeviceCount"));
        assert!(Runtime::Cuda.is_started_by("cuInit"));
        for name in ["hiprtcCreateProgram", "hipRegisterTracerCallback"] {
            assert!(!Runtime::Hip.is_started_by(name));
        }
        for name in ["cudaFree", "cuGetProcAddress_v2", "cuptiSubscribe"] {
            assert!(!Runtime::Cuda.is_started_by(name));
        }
    }

    #[test]
    fn a_missing_gpu_or_an_answer_is_no_failure() {
        assert!(Runtime::Cuda.has_failed("cuInit", 3));
        assert!(!Runtime::Cuda.has_failed("cuInit", 100));
        assert!(!Runtime::Hip.has_failed("hipStreamQuery", 600));
        assert!(!Runtime::Roctx.has_failed("roctxRangePushA", 3));
    }
}
