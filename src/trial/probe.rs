//! Seats the probe wherever the user's own profiler is not sitting, and works out what it can see.

use std::path::{Path, PathBuf};

use anyhow::Result;
use regtest_fwd::{Function, Library, OpenMode, Role, Runtime};

use super::tools::Profiler;
use crate::elf::{Elf, file_name};
use crate::embedded::PROBE;
use crate::embedded::abi::Counts;
use crate::environment::{
    CUDA_INJECTION, NVTX_INJECTION, REGISTER_LIBRARY, ROCP_TOOLS, obstacle_to_registration,
    preloads, variable, with_tool,
};
use crate::journal::{Expectation, Journal, Sight};

pub const HSA_NO_REGISTER: &str = "HSA_TOOLS_DISABLE_REGISTER";
const LEGACY_HOOK: &str = "roctxRegisterTracerCallback";

pub struct Probe {
    path: PathBuf,
    attach: Function,
    roctx_callback: Function,
}

impl Probe {
    /// Loads the probe, and names it in each variable that no profiler uses.
    pub fn install(journal: &'static Journal) -> Result<Self> {
        let path = PROBE.materialise()?;
        // SAFETY: the probe is ours.
        let library = unsafe { Library::open(&path, OpenMode::default()) }?;
        let probe = Self {
            attach: library.function("regtest_probe_attach")?,
            roctx_callback: library.function("regtest_probe_roctx_callback")?,
            path,
        };
        probe.attach(journal);

        if Profiler::find(None, None)? == Profiler::Nobody {
            set_variable(REGISTER_LIBRARY, probe.path.to_str());
        }
        let process = Library::process();
        let injects_itself = [
            "InitializeInjectionNvtx2_fnptr",
            "InitializeInjectionNvtx2Preinject",
        ]
        .iter()
        .any(|name| process.function(name).is_ok());
        // A CUDA tool may claim NVTX when it starts, so it keeps both variables.
        let has_cuda_tool = variable(CUDA_INJECTION).is_some();
        if !has_cuda_tool && !injects_itself && variable(NVTX_INJECTION).is_none() {
            set_variable(NVTX_INJECTION, probe.path.to_str());
        }
        if !has_cuda_tool {
            set_variable(CUDA_INJECTION, probe.path.to_str());
        }
        Ok(probe)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn attach(&self, journal: &'static Journal) {
        // SAFETY: the probe declares it so, and the journal is never unmapped.
        unsafe { self.attach.cast::<unsafe extern "C" fn(*const Counts)>()(&journal.counts) }
    }

    fn is_named_in(&self, name: &str) -> bool {
        variable(name).is_some_and(|value| Path::new(&value) == self.path)
    }

    /// Takes the seats that depend on what was loaded, and says what to expect of each runtime.
    pub fn sights(
        probe: Option<&Self>,
        runtimes: &[&Runtime],
        profiler: &Profiler,
        preloaded: &[Role],
    ) -> Vec<Sight> {
        let seated = probe.map(|probe| (probe, probe.seat_under_register(profiler)));
        let expectation = |runtime: &Runtime| {
            let Some((probe, seat)) = &seated else {
                return Expectation::Blind("the probe is turned off".into());
            };
            match probe.expectation(runtime, seat) {
                Expectation::Registration | Expectation::RegistrationThroughSdk
                    if preloaded.contains(&runtime.role()) =>
                {
                    Expectation::Uncertain(
                        "it was preloaded, and may have started before the probe".into(),
                    )
                }
                expectation => expectation,
            }
        };
        runtimes
            .iter()
            .map(|runtime| Sight {
                role: runtime.role(),
                expectation: expectation(runtime),
            })
            .collect()
    }

    /// What to expect of a runtime that speaks rocprofiler-register's protocol.
    fn seat_under_register(&self, profiler: &Profiler) -> Expectation {
        if *profiler != Profiler::Nobody && self.is_named_in(REGISTER_LIBRARY) {
            // The profiler came with the libraries, after the probe had sat down.
            set_variable(REGISTER_LIBRARY, None);
        }
        let seat = match (profiler, variable(ROCP_TOOLS)) {
            (Profiler::Nobody, _) => Expectation::Registration,
            (Profiler::Other(name), _) => {
                return Expectation::Blind(format!(
                    "your profiler {} has the probe's place",
                    file_name(name)
                ));
            }
            // Listed tools are configured first, and some tools refuse to come second.
            (Profiler::Sdk, None)
                if Library::process().function("rocprofiler_configure").is_ok() =>
            {
                return Expectation::Blind(format!(
                    "the probe would come before your tool; name that in {ROCP_TOOLS} to have both"
                ));
            }
            (Profiler::Sdk, list) => {
                set_variable(
                    ROCP_TOOLS,
                    Some(&with_tool(list.as_deref(), &self.path.to_string_lossy())),
                );
                Expectation::RegistrationThroughSdk
            }
        };
        match obstacle_to_registration(variable) {
            Some(obstacle) => Expectation::Uncertain(obstacle.to_string()),
            None => seat,
        }
    }

    fn expectation(&self, runtime: &Runtime, seat: &Expectation) -> Expectation {
        let role = runtime.role();
        let supplier = runtime
            .function(role.first_call())
            .ok()
            .and_then(|function| Elf::open(function.file()).ok());
        let supplier_is = |test: &dyn Fn(&Elf) -> bool| supplier.as_ref().is_some_and(test);
        let register = Role::Register.first_call();
        let name = supplier
            .as_ref()
            .map_or_else(|| role.to_string(), |elf| file_name(&elf.path));
        match role {
            Role::Cuda | Role::Nvtx
                if !self.is_named_in(if role == Role::Cuda {
                    CUDA_INJECTION
                } else {
                    NVTX_INJECTION
                }) =>
            {
                Expectation::Blind("your profiler has the probe's place".into())
            }
            // The driver is closed source, so its silence proves nothing.
            Role::Cuda => {
                Expectation::Uncertain("the driver did not load its injection library".into())
            }
            Role::Nvtx if supplier_is(&|elf| elf.mentions("InitializeInjectionNvtx2")) => {
                Expectation::Registration
            }
            Role::Nvtx => Expectation::Uncertain(format!("{name} loads no injection library")),
            Role::Hsa if variable(HSA_NO_REGISTER).as_deref() == Some("1") => {
                Expectation::Blind(format!("{HSA_NO_REGISTER} is set"))
            }
            _ if runtime.function(register).is_ok()
                || Library::process().function(register).is_ok() =>
            {
                if supplier_is(&|elf| elf.links_to(register)) {
                    seat.clone()
                } else {
                    self.legacy_roctx(runtime).unwrap_or_else(|| {
                        Expectation::Uncertain(format!("{name} does not use rocprofiler-register"))
                    })
                }
            }
            _ => self.legacy_roctx(runtime).unwrap_or_else(|| {
                Expectation::Blind(format!("{name} is built without rocprofiler-register"))
            }),
        }
    }

    /// Takes the one callback of the legacy ROCTx, if this is that library and no tracer wants it.
    fn legacy_roctx(&self, runtime: &Runtime) -> Option<Expectation> {
        let push = runtime
            .function(Role::Roctx.first_call())
            .ok()
            .filter(|_| runtime.role() == Role::Roctx)?;
        let hook = runtime
            .function(LEGACY_HOOK)
            .ok()
            .filter(|hook| hook.file() == push.file())?;
        let is_tracer = |entry: &str| {
            Elf::open(Path::new(entry))
                .is_ok_and(|elf| elf.mentions(LEGACY_HOOK) && !elf.exports(LEGACY_HOOK))
        };
        let has_tracer = variable("HSA_TOOLS_LIB").is_some()
            || Library::is_loaded(Path::new("libroctracer64.so.4"))
            || preloads(&variable("LD_PRELOAD").unwrap_or_default()).any(is_tracer);
        if has_tracer {
            return Some(Expectation::Blind(
                "your tracer has the legacy ROCTx's only callback".into(),
            ));
        }
        // SAFETY: the hook takes such a callback. It only stores it, so the first call is still to come.
        unsafe { hook.cast::<unsafe extern "C" fn(usize)>()(self.roctx_callback.cast()) };
        Some(Expectation::Callback)
    }
}

pub fn set_variable(name: &str, value: Option<&str>) {
    // SAFETY: `trial::load` requires that no other thread reads the environment.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}
