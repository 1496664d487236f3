//! The user's own profiler: finding it, and making sure that what was asked for really loaded.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use regtest_fwd::{Function, Library, OpenMode, Role, Search};

use crate::elf::Elf;
use crate::environment::{
    REGISTER_LIBRARY, ROCP_TOOLS, TOOL_VARIABLES, is_off, preloads, variable,
};
use crate::journal::Manifest;
use crate::note::TrialNote;

const SDK: &str = "librocprofiler-sdk.so";
const PROFILER_ENTRY: &str = "rocprofiler_set_api_table";

/// Who the user means to receive the ROCm runtimes' tables.
#[derive(Debug, PartialEq)]
pub enum Profiler {
    Nobody,
    /// The real rocprofiler-sdk, which takes several tools.
    Sdk,
    /// Something that the probe cannot join.
    Other(String),
}

impl Profiler {
    /// Follows rocprofiler-register's own discovery. Without a real `register`, nobody loads the SDK.
    pub fn find(register: Option<&Function>, probe: Option<&Path>) -> Result<Self> {
        let process = Library::process();
        let foreign = |symbol: &str| {
            process
                .function(symbol)
                .ok()
                .filter(|function| Some(function.file()) != probe)
        };
        if let Some(entry) = foreign(PROFILER_ENTRY) {
            return Ok(Self::of_file(entry.file()));
        }
        let named = variable(REGISTER_LIBRARY).filter(|path| Some(Path::new(path)) != probe);
        let tool = variable(ROCP_TOOLS).or_else(|| {
            Some(
                foreign("rocprofiler_configure")?
                    .file()
                    .display()
                    .to_string(),
            )
        });
        let Some(wanted) = named.clone().or(tool) else {
            // Once a registration succeeds, HSA no longer loads tools the old way.
            let legacy = variable("HSA_TOOLS_LIB").or_else(|| {
                Some(
                    foreign("HSA_AMD_TOOL_PRIORITY")?
                        .file()
                        .display()
                        .to_string(),
                )
            });
            return Ok(legacy.map_or(Self::Nobody, Self::Other));
        };
        let Some(register) = register else {
            return Ok(Self::Other(wanted));
        };

        let library = PathBuf::from(named.as_deref().unwrap_or(SDK));
        let search = Search::new(Role::Register);
        let loader_path: Vec<PathBuf> =
            env::split_paths(&variable("LD_LIBRARY_PATH").unwrap_or_default()).collect();
        let beside_register = register
            .file()
            .with_file_name(library.file_name().unwrap_or_default());
        let reachable = loader_path
            .iter()
            .map(|folder| folder.join(&library))
            .chain([beside_register])
            .find(|path| path.is_file());
        if reachable.is_none()
            && !Library::exists(&library)
            && !variable("ROCPROFILER_REGISTER_FORCE_LOAD").is_some_and(|value| is_off(&value))
        {
            bail!(
                "{wanted} cannot load: rocprofiler-register needs {} for it, and would abort without; put that on LD_LIBRARY_PATH",
                library.display()
            );
        }
        let file = reachable.or_else(|| {
            search
                .folders()
                .map(|folder| folder.join(&library))
                .find(|path| path.is_file())
        });
        Ok(file.map_or(Self::Other(wanted), |file| Self::of_file(&file)))
    }

    fn of_file(file: &Path) -> Self {
        let takes_tools = Elf::open(file)
            .is_ok_and(|elf| elf.exports("rocprofiler_at_intercept_table_registration"));
        if takes_tools {
            Self::Sdk
        } else {
            Self::Other(file.display().to_string())
        }
    }
}

/// The loader only warns about a library that it cannot preload.
pub fn check_preloads_loaded() -> Result<()> {
    let list = variable("LD_PRELOAD").unwrap_or_default();
    let Some(entry) = preloads(&list)
        .map(Path::new)
        .find(|entry| !Library::is_loaded(entry))
    else {
        return Ok(());
    };
    // SAFETY: the user asked for this library; it is opened to learn the loader's reason.
    unsafe { Library::open(entry, OpenMode::default()) }
        .context("a library in LD_PRELOAD was not preloaded")?;
    bail!("the loader ignored {} in LD_PRELOAD", entry.display())
}

/// A pass means nothing if the tool never loaded.
pub fn check_tool_loaded(scenario: &crate::scenario::Scenario, manifest: &Manifest) -> Result<()> {
    let Some(tool) = scenario
        .tool
        .as_deref()
        .map(Path::new)
        .filter(|tool| !Library::is_loaded(tool))
    else {
        return Ok(());
    };
    let never_loaded = format!("the tool {} never loaded", tool.display());
    // SAFETY: the user asked for this library; it is opened to learn whether it could have loaded.
    unsafe { Library::open(tool, OpenMode::default()) }.context(never_loaded.clone())?;
    let register = manifest
        .libraries
        .iter()
        .find(|library| library.name == Role::Register.name());
    let reason = match register {
        Some(register) if register.stand_in => {
            "the built-in register library does not load rocprofiler-sdk; add --lib register=PATH"
        }
        Some(_) => {
            "no runtime got as far as the profiler library, or that did not open the tool (HSA registers only with a GPU)"
        }
        None if scenario
            .libraries
            .iter()
            .any(|library| library.role.is_some_and(Role::is_rocm)) =>
        {
            "none of these runtimes is built with rocprofiler-register"
        }
        None => "no library asked for it (the CUDA driver loads tools only with a GPU)",
    };
    bail!("{never_loaded}: {reason}")
}

/// Each tool that the variables name, with its variable.
pub fn named_tools() -> Vec<(&'static str, String)> {
    let tools = |name: &'static str| {
        variable(name)
            .unwrap_or_default()
            .split(':')
            .map(|tool| (name, tool.to_owned()))
            .collect_vec()
    };
    TOOL_VARIABLES
        .iter()
        .flat_map(|(name, _)| tools(name))
        .filter(|(_, tool)| !tool.is_empty())
        .collect()
}

/// A warning for each of `tools` that is not in the process.
pub fn unloaded_tools(tools: &[(&str, String)]) -> Vec<TrialNote> {
    let unloaded = tools
        .iter()
        .filter(|(_, tool)| !Library::is_loaded(Path::new(tool)));
    unloaded
        .map(|(name, tool)| TrialNote::NeverLoaded {
            variable: name.to_string(),
            entry: tool.clone(),
        })
        .collect()
}
