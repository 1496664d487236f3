//! Finds the user's own ROCm profiler.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use regtest_fwd::{Function, Library, Role, Search};

use super::set_variable;
use crate::elf::Elf;
use crate::environment::{FORCE_LOAD, HSA_TOOLS, REGISTER_LIBRARY, ROCP_TOOLS, is_off, variable};

/// Register opens the first name; newer versions also try the others, which is all that pip installs.
const SDK_NAMES: [&str; 3] = [
    "librocprofiler-sdk.so",
    "librocprofiler-sdk.so.1",
    "librocprofiler-sdk.so.0",
];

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
    /// Follows rocprofiler-register's own discovery, and tells it where only a versioned SDK is.
    /// Without a real `register`, nobody loads the SDK.
    pub fn find(register: Option<&Function>, probe: Option<&Path>) -> Result<Self> {
        let exporter = |symbol: &str| {
            let function = Library::process().function(symbol).ok()?;
            (Some(function.file()) != probe).then(|| function.file().to_owned())
        };
        let exporter_name = |symbol: &str| Some(exporter(symbol)?.display().to_string());
        if let Some(file) = exporter("rocprofiler_set_api_table") {
            return Ok(Self::of_file(&file));
        }
        let named = variable(REGISTER_LIBRARY).filter(|path| Some(Path::new(path)) != probe);
        let tool = variable(ROCP_TOOLS).or_else(|| exporter_name("rocprofiler_configure"));
        let Some(wanted) = named.clone().or(tool) else {
            // Once a registration succeeds, HSA no longer loads tools the old way.
            let legacy = variable(HSA_TOOLS).or_else(|| exporter_name("HSA_AMD_TOOL_PRIORITY"));
            return Ok(legacy.map_or(Self::Nobody, Self::Other));
        };
        let Some(register) = register else {
            return Ok(Self::Other(wanted));
        };

        let is_there = |name: &&str| {
            within_reach(Path::new(name), register).is_some() || Library::exists(Path::new(name))
        };
        let library = match &named {
            Some(library) => library,
            None => SDK_NAMES.into_iter().find(is_there).unwrap_or(SDK_NAMES[0]),
        };
        if named.is_none() && library != SDK_NAMES[0] {
            // An older register would look for the unversioned name alone, and abort.
            set_variable(REGISTER_LIBRARY, Some(library));
        }
        let library = Path::new(library);
        if let Some(file) = within_reach(library, register) {
            return Ok(Self::of_file(&file));
        }
        let may_go_without = variable(FORCE_LOAD).is_some_and(|value| is_off(&value));
        if !Library::exists(library) && !may_go_without {
            bail!(
                "{wanted} cannot load: rocprofiler-register needs {} for it, \
                 and would abort without; put that on LD_LIBRARY_PATH",
                library.display()
            );
        }
        for folder in Search::new(Role::Register).folders() {
            let file = folder.join(library);
            if file.is_file() {
                return Ok(Self::of_file(&file));
            }
        }
        Ok(Self::Other(wanted))
    }

    /// What can be told before any library has been opened.
    pub fn may_be_sdk() -> bool {
        variable(ROCP_TOOLS).is_some()
            || Library::process().function("rocprofiler_configure").is_ok()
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

/// The file for `library` on `LD_LIBRARY_PATH`, or beside rocprofiler-register.
fn within_reach(library: &Path, register: &Function) -> Option<PathBuf> {
    let loader_path = variable("LD_LIBRARY_PATH").unwrap_or_default();
    let beside_register = register
        .file()
        .with_file_name(library.file_name().unwrap_or_default());
    env::split_paths(&loader_path)
        .map(|folder| folder.join(library))
        .chain([beside_register])
        .find(|path| path.is_file())
}
