//! Finds the user's own ROCm profiler.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use regtest_fwd::{Function, Library, Role, Search};

use crate::elf::Elf;
use crate::environment::{REGISTER_LIBRARY, ROCP_TOOLS, is_off, variable};

const SDK: &str = "librocprofiler-sdk.so";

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
            let legacy =
                variable("HSA_TOOLS_LIB").or_else(|| exporter_name("HSA_AMD_TOOL_PRIORITY"));
            return Ok(legacy.map_or(Self::Nobody, Self::Other));
        };
        let Some(register) = register else {
            return Ok(Self::Other(wanted));
        };

        let library = Path::new(named.as_deref().unwrap_or(SDK));
        if let Some(file) = within_reach(library, register) {
            return Ok(Self::of_file(&file));
        }
        let may_go_without =
            variable("ROCPROFILER_REGISTER_FORCE_LOAD").is_some_and(|value| is_off(&value));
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
