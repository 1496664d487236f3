//! What a library is for, which decides whether a hunt in a program searches it, and how soon.

use std::path::PathBuf;
use std::sync::LazyLock;

use regtest_fwd::Role;

use super::Module;

/// How the names of GPU runtimes, marker libraries and profilers begin.
const GPU_STACK: [&str; 15] = [
    "libamdhip",
    "libhip",
    "libhsa",
    "libroctx",
    "libroctracer",
    "librocprofiler",
    "librccl",
    "libamd_comgr",
    "libcuda",
    "libcupti",
    "libnvToolsExt",
    "libnvtx",
    "libnvidia-ml",
    "libnccl",
    "libze_",
];

/// How the names of MPI's libraries begin, and of those that only it uses.
const MPI_STACK: [&str; 12] = [
    "libmpi.",
    "libmpi_",
    "libmpich",
    "libopen-",
    "libpmix",
    "libprrte",
    "libmca_",
    "mca_",
    "libfabric",
    "libucp",
    "libucs",
    "libuct",
];

/// What a profiler exports, whatever its name.
const TOOL_ENTRIES: [&str; 3] = [
    "rocprofiler_configure",
    "InitializeInjection",
    "InitializeInjectionNvtx2",
];

/// What the cores of Python, Java, Node, Perl, Ruby, R and Julia export.
const INTERPRETER_ENTRIES: [&str; 7] = [
    "Py_Initialize",
    "JNI_CreateJavaVM",
    "napi_module_register",
    "perl_construct",
    "ruby_init",
    "Rf_initialize_R",
    "jl_gc_collect",
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A GPU runtime, a marker library or a profiler.
    GpuStack,
    /// The core of an interpreter, with the modules that come with it.
    Interpreter,
    /// The C runtime, a sanitizer's, or regtest.
    Infrastructure,
    Other,
}

impl Module {
    /// Whether it is one of the modules that come with Python.
    pub fn is_python_extension(&self) -> bool {
        self.label.contains("/lib-dynload/")
    }

    /// Whether it is a library in the working folder, or a program that is not the system's.
    pub fn is_users_own(&self) -> bool {
        static HERE: LazyLock<Option<PathBuf>> = LazyLock::new(|| std::env::current_dir().ok());
        self.elf.path.parent() == HERE.as_deref()
            || self.is_program() && !self.elf.path.starts_with("/usr")
    }

    /// Whether it is a profiler library, to which rocprofiler-register can hand tables.
    pub fn takes_tables(&self) -> bool {
        self.elf.exports("rocprofiler_set_api_table")
    }

    /// Whether it is rocprofiler-sdk, which records nothing itself and serves tools.
    pub fn takes_tools(&self) -> bool {
        self.elf.exports("rocprofiler_force_configure")
    }

    /// Whether it is the library that a program calls MPI in.
    pub fn is_mpi(&self) -> bool {
        self.name().starts_with("libmpi") && self.elf.exports("PMPI_Init")
    }

    pub fn is_part_of_mpi(&self) -> bool {
        let name = self.name();
        MPI_STACK.iter().any(|stem| name.starts_with(stem)) && !self.is_users_own()
    }

    /// Whether it is the core of CPython.
    pub fn is_python(&self) -> bool {
        self.purpose() == Purpose::Interpreter && self.export("_PyRuntime").is_some()
    }

    /// Where a thread of Python's core begins to ask for the GIL that it had let go.
    pub fn gil_request(&self) -> Option<u64> {
        self.is_python()
            .then(|| self.export("PyEval_RestoreThread"))?
    }

    pub fn is_cxx_library(&self) -> bool {
        ["/libstdc++.", "/libc++.", "/libc++abi."]
            .iter()
            .any(|name| self.label.contains(name))
    }

    pub fn is_sdk_roctx(&self) -> bool {
        self.name().starts_with("librocprofiler-sdk-roctx")
    }

    pub fn is_legacy_roctx(&self) -> bool {
        self.name().starts_with(Role::LEGACY_ROCTX_STEM)
            && !self.elf.links_to(Role::Register.first_call())
    }

    pub fn purpose(&self) -> Purpose {
        *self.purpose.get_or_init(|| {
            let name = self.name();
            let exports_any = |names: &[&str]| names.iter().any(|name| self.elf.exports(name));
            if self.is_infrastructure() {
                Purpose::Infrastructure
            } else if GPU_STACK.iter().any(|stem| name.starts_with(stem))
                || exports_any(&TOOL_ENTRIES)
            {
                Purpose::GpuStack
            } else if self.is_python_extension() || exports_any(&INTERPRETER_ENTRIES) {
                Purpose::Interpreter
            } else {
                Purpose::Other
            }
        })
    }
}
