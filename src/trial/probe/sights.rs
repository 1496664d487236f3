//! Works out what the probe is in a position to see of each runtime.

use std::path::Path;

use itertools::Itertools;
use procfs::process::{MMPermissions, MMapPath, Process};
use regtest_fwd::{Library, Role, Runtime};

use super::{Probe, ToolVariable};
use crate::elf::{self, Elf, file_name};
use crate::environment::{
    HSA_NO_REGISTER, HSA_TOOLS, REGISTER_LIBRARY, ROCP_TOOLS, named_tools, obstacle_to_hsa,
    obstacle_to_registration, variable, with_tool,
};
use crate::journal::{Expectation, Sight};
use crate::trial::profiler::Profiler;
use crate::trial::set_variable;

const LEGACY_HOOK: &str = "roctxRegisterTracerCallback";

impl Probe {
    /// Takes the tool variables that depend on what was loaded, and says what to expect of each runtime.
    /// `preloaded` are the roles that were in the process before any library was opened.
    pub fn sights(
        probe: Option<&mut Self>,
        runtimes: &[&Runtime],
        profiler: &Profiler,
        preloaded: &[Role],
    ) -> Vec<Sight> {
        let Some(probe) = probe else {
            let unseen = |runtime: &&Runtime| Sight {
                role: runtime.role(),
                expectation: Expectation::Blind("the probe is turned off".into()),
            };
            return runtimes.iter().map(unseen).collect();
        };
        let under_register = probe.expectation_under_register(profiler);
        probe.tool_variables = ToolVariable::ALL
            .into_iter()
            .filter(|&tool_variable| probe.is_named_in(tool_variable))
            .collect();

        let mut sights = Vec::new();
        for runtime in runtimes {
            let role = runtime.role();
            let mut expectation = probe.expectation(runtime, &under_register, profiler);
            let must_register = matches!(
                expectation,
                Expectation::Registration | Expectation::RegistrationThroughSdk
            );
            if must_register && preloaded.contains(&role) {
                let reason = "it was preloaded, and may have started before the probe";
                expectation = Expectation::Uncertain(reason.into());
            }
            sights.push(Sight { role, expectation });
        }
        // Any library may have NVTX compiled in, so the report says when the probe is not listening.
        if sights.iter().all(|sight| sight.role != Role::Nvtx)
            && let Some(expectation) = probe.left_to_claimant(ToolVariable::Nvtx)
        {
            sights.push(Sight {
                role: Role::Nvtx,
                expectation,
            });
        }
        sights
    }

    fn left_to_claimant(&self, tool_variable: ToolVariable) -> Option<Expectation> {
        Some(Expectation::Blind(format!(
            "{} may set {} itself",
            self.claimant(tool_variable)?,
            tool_variable.name()
        )))
    }

    /// What to expect of a runtime that speaks rocprofiler-register's protocol.
    fn expectation_under_register(&self, profiler: &Profiler) -> Expectation {
        if *profiler != Profiler::Nobody && self.is_named_in(ToolVariable::Register) {
            // The profiler came with the libraries, after the probe had taken the variable.
            set_variable(REGISTER_LIBRARY, None);
        }
        let expectation = match profiler {
            Profiler::Nobody => match self.left_to_claimant(ToolVariable::Register) {
                Some(blind) => return blind,
                None => Expectation::Registration,
            },
            Profiler::Other(name) => {
                let name = file_name(name);
                return Expectation::Blind(format!("your profiler {name} has the probe's place"));
            }
            Profiler::Sdk => {
                let list = variable(ROCP_TOOLS);
                // Listed tools are configured first, and some tools refuse to come second.
                if list.is_none() && Library::process().function("rocprofiler_configure").is_ok() {
                    return Expectation::Blind(format!(
                        "the probe would come before your tool; name that in {ROCP_TOOLS} to have both"
                    ));
                }
                let list = with_tool(list.as_deref(), &self.path.to_string_lossy());
                set_variable(ROCP_TOOLS, Some(&list));
                Expectation::RegistrationThroughSdk
            }
        };
        match obstacle_to_registration(variable) {
            Some(obstacle) => Expectation::Uncertain(obstacle.to_string()),
            None => expectation,
        }
    }

    fn expectation(
        &self,
        runtime: &Runtime,
        under_register: &Expectation,
        profiler: &Profiler,
    ) -> Expectation {
        let role = runtime.role();
        let tool_variable = ToolVariable::of(role);
        if tool_variable != ToolVariable::Register && !self.is_named_in(tool_variable) {
            return self
                .left_to_claimant(tool_variable)
                .unwrap_or_else(|| taken_by_tool(tool_variable));
        }
        if role == Role::Cuda {
            // The driver is closed source, so its silence proves nothing.
            return Expectation::Uncertain("the driver did not load its injection library".into());
        }
        if role == Role::Hsa && obstacle_to_hsa(variable).is_some() {
            return Expectation::Blind(format!("{HSA_NO_REGISTER} is set"));
        }

        let first_call = runtime.function(role.first_call()).ok();
        let supplier = first_call.and_then(|function| Elf::open(function.file()).ok());
        let name = match &supplier {
            Some(elf) => file_name(&elf.path),
            None => role.to_string(),
        };
        if role == Role::Nvtx {
            if supplier.is_some_and(|elf| elf.mentions("InitializeInjectionNvtx2")) {
                return Expectation::Registration;
            }
            return Expectation::Uncertain(format!("{name} loads no injection library"));
        }

        let register = Role::Register.first_call();
        let has_register =
            runtime.function(register).is_ok() || Library::process().function(register).is_ok();
        if has_register && supplier.is_some_and(|elf| elf.links_to(register)) {
            under_register.clone()
        } else if let Some(shadowed) =
            shadowed_roctx(runtime).filter(|_| *profiler != Profiler::Nobody)
        {
            Expectation::Shadows {
                legacy: name,
                shadowed,
            }
        } else if *profiler == Profiler::Sdk && runtime.function(LEGACY_HOOK).is_ok() {
            // Counting its ranges would look as if the user's tool had them.
            Expectation::Unheard(format!(
                "{name} never registers, so your tool gets no ranges"
            ))
        } else if let Some(expectation) = self.legacy_roctx(runtime) {
            expectation
        } else if has_register {
            Expectation::Uncertain(format!("{name} does not use rocprofiler-register"))
        } else {
            Expectation::Blind(format!("{name} is built without rocprofiler-register"))
        }
    }

    /// Takes the one callback of the legacy ROCTx, if this is that library and no tracer wants it.
    fn legacy_roctx(&self, runtime: &Runtime) -> Option<Expectation> {
        if runtime.role() != Role::Roctx {
            return None;
        }
        let push = runtime.function(Role::Roctx.first_call()).ok()?;
        let hook = runtime.function(LEGACY_HOOK).ok()?;
        if hook.file() != push.file() {
            return None;
        }
        if has_tracer() {
            let reason = "your tracer has the legacy ROCTx's only callback";
            return Some(Expectation::Blind(reason.into()));
        }
        // SAFETY: the hook takes such a callback. It only stores it, so the first call is still to come.
        unsafe { hook.cast::<unsafe extern "C" fn(usize)>()(self.roctx_callback.cast()) };
        Some(Expectation::Callback)
    }
}

fn taken_by_tool(tool_variable: ToolVariable) -> Expectation {
    let mut tools = named_tools(variable).into_iter();
    let tool = tools.find(|tool| tool.variable == tool_variable.name());
    match tool.filter(|tool| !Library::is_loaded(Path::new(&tool.entry))) {
        Some(tool) => Expectation::Tool(tool),
        None => Expectation::Blind(format!(
            "your tool has {}, and only hunt and doctor see one attach that is loaded already",
            tool_variable.name()
        )),
    }
}

/// The SDK's ROCTx, if it is loaded, and the runtime is a legacy one that every caller gets in its place.
fn shadowed_roctx(runtime: &Runtime) -> Option<String> {
    let hook = runtime.function(LEGACY_HOOK).ok()?;
    let first = Library::process().function(Role::Roctx.first_call()).ok()?;
    if runtime.role() != Role::Roctx || first.file() != hook.file() || has_tracer() {
        return None;
    }
    let mut libraries = elf::own_modules().into_iter();
    let shadowed = libraries.find(|library| library.module.is_sdk_roctx())?;
    Some(shadowed.module.name())
}

fn has_tracer() -> bool {
    variable(HSA_TOOLS).is_some()
        || Library::is_loaded(Path::new("libroctracer64.so.4"))
        || has_library_that_calls(LEGACY_HOOK)
}

/// Whether any library in the process, however it got there, knows of `function` without exporting it.
fn has_library_that_calls(function: &str) -> bool {
    let Ok(maps) = Process::myself().and_then(|process| process.maps()) else {
        return false;
    };
    let program = std::env::current_exe().unwrap_or_default();
    let libraries = maps.iter().filter_map(|map| match &map.pathname {
        MMapPath::Path(path) if map.perms.contains(MMPermissions::EXECUTE) => Some(path),
        _ => None,
    });
    libraries
        .dedup()
        .filter(|path| **path != program)
        .filter_map(|path| Elf::open(path).ok())
        .any(|elf| elf.mentions(function) && !elf.exports(function))
}
