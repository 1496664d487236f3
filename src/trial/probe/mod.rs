//! Attaches the probe wherever neither the user's profiler nor a library's own hook is attached.

mod nvtx_hook;
pub mod offers;
mod sights;

use std::path::{Path, PathBuf};

use anyhow::Result;
use regtest_fwd::{Function, Library, OpenMode, Role};

use super::profiler::Profiler;
use super::set_variable;
use crate::elf::{Elf, file_name};
use crate::embedded::PROBE;
use crate::embedded::abi::Counts;
use crate::environment::{CUDA_INJECTION, NVTX_INJECTION, REGISTER_LIBRARY, variable};
use crate::journal::Journal;
use crate::scenario::Scenario;

/// A variable that names the one library to which some runtimes report.
#[derive(Debug, Clone, Copy, PartialEq)]
enum ToolVariable {
    Register,
    Nvtx,
    Cuda,
}

impl ToolVariable {
    const ALL: [ToolVariable; 3] = [
        ToolVariable::Register,
        ToolVariable::Nvtx,
        ToolVariable::Cuda,
    ];

    fn of(role: Role) -> Self {
        match role {
            Role::Nvtx => ToolVariable::Nvtx,
            Role::Cuda | Role::Cudart | Role::Cupti => ToolVariable::Cuda,
            _ => ToolVariable::Register,
        }
    }

    fn name(self) -> &'static str {
        match self {
            ToolVariable::Register => REGISTER_LIBRARY,
            ToolVariable::Nvtx => NVTX_INJECTION,
            ToolVariable::Cuda => CUDA_INJECTION,
        }
    }
}

/// A library that may name a hook of its own in a tool variable, if it finds that unset.
struct Claim {
    tool_variable: ToolVariable,
    library: String,
}

pub struct Probe {
    path: PathBuf,
    attach: Function,
    roctx_callback: Function,
    claims: Vec<Claim>,
    /// The tool variables that the probe had when the libraries were loaded.
    tool_variables: Vec<ToolVariable>,
}

impl Probe {
    /// Loads the probe, and takes the free tool variables of the scenario's roles.
    pub fn install(scenario: &Scenario, journal: &'static Journal) -> Result<Self> {
        let path = PROBE.path_to_load(Profiler::may_be_sdk())?;
        // SAFETY: the probe is ours.
        let library = unsafe { Library::open(&path, OpenMode::default()) }?;
        let probe = Self {
            attach: library.function("regtest_probe_attach")?,
            roctx_callback: library.function("regtest_probe_roctx_callback")?,
            path,
            claims: claims(scenario),
            tool_variables: Vec::new(),
        };
        probe.attach(journal);
        nvtx_hook::give_way_to_own_hooks(&library, journal)?;
        for role in scenario.libraries.iter().filter_map(|library| library.role) {
            probe.take_if_free(ToolVariable::of(role))?;
        }
        Ok(probe)
    }

    /// Takes the other tool variables, now that the libraries' constructors have had the first choice.
    pub fn take_remaining_variables(&self) -> Result<()> {
        for tool_variable in ToolVariable::ALL {
            self.take_if_free(tool_variable)?;
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn attach(&self, journal: &'static Journal) {
        // SAFETY: the probe declares it so, and the journal is never unmapped.
        unsafe { self.attach.cast::<unsafe extern "C" fn(*const Counts)>()(&journal.counts) }
    }

    /// A runtime that started after a library had put itself in the probe's place reported to that.
    pub fn note_lost_variables(&self, journal: &Journal) {
        for &role in Role::ALL {
            let tool_variable = ToolVariable::of(role);
            if self.tool_variables.contains(&tool_variable) && !self.is_named_in(tool_variable) {
                journal.cede_hook(role);
            }
        }
    }

    fn is_named_in(&self, tool_variable: ToolVariable) -> bool {
        variable(tool_variable.name()).is_some_and(|value| Path::new(&value) == self.path)
    }

    fn claimant(&self, tool_variable: ToolVariable) -> Option<&str> {
        let claim = self
            .claims
            .iter()
            .find(|claim| claim.tool_variable == tool_variable)?;
        Some(&claim.library)
    }

    fn take_if_free(&self, tool_variable: ToolVariable) -> Result<()> {
        if variable(tool_variable.name()).is_some() || self.claimant(tool_variable).is_some() {
            return Ok(());
        }
        let is_free = match tool_variable {
            ToolVariable::Register => Profiler::find(None, Some(&self.path))? == Profiler::Nobody,
            // A CUDA tool may claim NVTX when it starts, so it keeps both variables.
            ToolVariable::Nvtx => {
                let has_cuda_tool =
                    variable(CUDA_INJECTION).is_some() && !self.is_named_in(ToolVariable::Cuda);
                !has_cuda_tool && !process_injects_nvtx()
            }
            ToolVariable::Cuda => true,
        };
        if is_free {
            set_variable(tool_variable.name(), self.path.to_str());
        }
        Ok(())
    }
}

fn process_injects_nvtx() -> bool {
    let process = Library::process();
    [
        "InitializeInjectionNvtx2_fnptr",
        "InitializeInjectionNvtx2Preinject",
    ]
    .iter()
    .any(|name| process.function(name).is_ok())
}

/// A runtime only reads its variable. Any other library that knows the name and can set variables may set it.
fn claims(scenario: &Scenario) -> Vec<Claim> {
    let mut claims = Vec::new();
    for library in &scenario.libraries {
        if library.role.is_none()
            && let Some(path) = &library.path
            && let Ok(elf) = Elf::open(Path::new(path))
            && (elf.links_to("setenv") || elf.links_to("putenv"))
        {
            for tool_variable in ToolVariable::ALL {
                if elf.mentions(tool_variable.name()) {
                    claims.push(Claim {
                        tool_variable,
                        library: file_name(path),
                    });
                }
            }
        }
    }
    claims
}
