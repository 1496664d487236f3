//! The variables that set a process up for a scenario: its own, its preloads and its tool.

use std::collections::BTreeMap;
use std::env;
use std::fmt;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};

use crate::elf::{Elf, file_name};
use crate::scenario::Scenario;

pub const ROCP_TOOLS: &str = "ROCP_TOOL_LIBRARIES";
pub const REGISTER_LIBRARY: &str = "ROCPROFILER_REGISTER_LIBRARY";
pub const FORCE_LOAD: &str = "ROCPROFILER_REGISTER_FORCE_LOAD";
pub const HSA_TOOLS: &str = "HSA_TOOLS_LIB";
pub const HSA_NO_REGISTER: &str = "HSA_TOOLS_DISABLE_REGISTER";
pub const CUDA_INJECTION: &str = "CUDA_INJECTION64_PATH";
pub const NVTX_INJECTION: &str = "NVTX_INJECTION64_PATH";
/// Names the folder that a trial has to itself.
pub const TRIAL_FOLDER: &str = "REGTEST_TRIAL_DIR";

/// Each tool variable, with the entry point that a library named in it must export.
pub const TOOL_VARIABLES: [(&str, &str); 4] = [
    (ROCP_TOOLS, "rocprofiler_configure"),
    (CUDA_INJECTION, "InitializeInjection"),
    (NVTX_INJECTION, "InitializeInjectionNvtx2"),
    (HSA_TOOLS, "OnLoad"),
];

/// Whether a variable bears on which libraries load or on how they are profiled.
pub fn matters(name: &str) -> bool {
    let prefixes = ["ROCP_", "ROCPROF_", "ROCPROFILER_", "HSA_TOOLS_"];
    let names = [
        "LD_PRELOAD",
        "LD_LIBRARY_PATH",
        "LD_AUDIT",
        "ROCM_PATH",
        CUDA_INJECTION,
        NVTX_INJECTION,
    ];
    names.contains(&name) || prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// A variable of this process, unless it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    env::var_os(name)
        .map(|value| value.to_string_lossy().into_owned())
        .filter(|value| !value.is_empty())
}

/// The entries of an `LD_PRELOAD` value.
pub fn preloads(value: &str) -> impl Iterator<Item = &str> {
    value.split([' ', ':']).filter(|entry| !entry.is_empty())
}

/// A library that a variable asks for.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Named {
    pub variable: String,
    pub entry: String,
}

impl Named {
    fn new(variable: &str, entry: &str) -> Self {
        Self {
            variable: variable.into(),
            entry: entry.into(),
        }
    }
}

/// The preloads of a process whose variables are given by `variable`.
pub fn named_preloads(variable: impl Fn(&str) -> Option<String>) -> Vec<Named> {
    let list = variable("LD_PRELOAD").unwrap_or_default();
    preloads(&list)
        .map(|entry| Named::new("LD_PRELOAD", entry))
        .collect()
}

/// The tools of a process whose variables are given by `variable`.
pub fn named_tools(variable: impl Fn(&str) -> Option<String>) -> Vec<Named> {
    let mut tools = Vec::new();
    for (name, _) in TOOL_VARIABLES {
        let list = variable(name).unwrap_or_default();
        let entries = match name {
            ROCP_TOOLS => list.split(':').map(String::from).collect(),
            HSA_TOOLS => shlex::split(&list).unwrap_or(vec![list.clone()]),
            _ => vec![list],
        };
        for entry in entries.iter().filter(|entry| !entry.is_empty()) {
            tools.push(Named::new(name, entry));
        }
    }
    tools
}

pub fn fits_ld_preload(path: &str) -> bool {
    !path.contains([' ', ':'])
}

/// rocprofiler-sdk drops whatever follows the last colon of [`ROCP_TOOLS`].
pub fn dropped_tool(list: &str) -> Option<&str> {
    list.rsplit_once(':')
        .map(|(_, last)| last)
        .filter(|last| !last.is_empty())
}

/// Adds `tool` to [`ROCP_TOOLS`] so that it loads last, and the other entries fare as before.
pub fn with_tool(list: Option<&str>, tool: &str) -> String {
    let Some(list) = list else {
        return tool.to_owned();
    };
    let (loaded, dropped) = list.rsplit_once(':').unwrap_or((list, ""));
    format!("{loaded}:{tool}:{dropped}")
}

/// Whether rocprofiler-register reads this value of a switch as false.
pub fn is_off(value: &str) -> bool {
    value.parse() == Ok(0)
        || ["off", "false", "no", "n", "f"].contains(&value.to_lowercase().as_str())
}

/// A switch that is set so that it keeps the real runtimes from the profiler.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BlockingSwitch {
    name: String,
    value: String,
}

impl BlockingSwitch {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_fatal(&self) -> bool {
        self.value.is_empty()
    }
}

impl fmt::Display for BlockingSwitch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, value } = self;
        if self.is_fatal() {
            write!(
                f,
                "{name} is set but empty, on which rocprofiler-register aborts"
            )
        } else if name == HSA_NO_REGISTER {
            write!(
                f,
                "{name}={value} keeps HSA from registering, so no kernel is traced"
            )
        } else {
            write!(f, "{name}={value} can keep runtimes from registering")
        }
    }
}

/// The first of register's own switches that blocks it. An empty value does, if `variable` gives one.
pub fn obstacle_to_registration(
    variable: impl Fn(&str) -> Option<String>,
) -> Option<BlockingSwitch> {
    for (switch, should_be_on) in [("ENABLED", true), ("FORCE_LOAD", true), ("SECURE", false)] {
        let name = format!("ROCPROFILER_REGISTER_{switch}");
        if let Some(value) = variable(&name)
            && (value.is_empty() || is_off(&value) == should_be_on)
        {
            return Some(BlockingSwitch { name, value });
        }
    }
    None
}

/// HSA's own switch, which it takes for on only if it is exactly 1.
pub fn obstacle_to_hsa(variable: impl Fn(&str) -> Option<String>) -> Option<BlockingSwitch> {
    let value = variable(HSA_NO_REGISTER).filter(|value| value == "1")?;
    Some(BlockingSwitch {
        name: HSA_NO_REGISTER.into(),
        value,
    })
}

#[derive(Debug, Default)]
pub struct Environment {
    /// To be set on top of the inherited ones.
    pub variables: BTreeMap<String, String>,
    /// Open folders through which the variables name files.
    folders: Vec<OwnedFd>,
}

impl Environment {
    pub fn of(scenario: &Scenario) -> Result<Self> {
        let mut environment = Self {
            variables: scenario.env.clone(),
            folders: Vec::new(),
        };
        for library in &scenario.preload {
            let entry = environment.list_entry(library, "LD_PRELOAD")?;
            let list = match environment.get("LD_PRELOAD") {
                Some(list) => format!("{list}:{entry}"),
                None => entry,
            };
            environment.variables.insert("LD_PRELOAD".into(), list);
        }
        if let Some(tool) = &scenario.tool {
            environment.add_tool(tool)?;
        }
        Ok(environment)
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.variables
            .get(name)
            .cloned()
            .or_else(|| variable(name))
            .filter(|value| !value.is_empty())
    }

    fn add_tool(&mut self, tool: &str) -> Result<()> {
        let file = Elf::open(Path::new(tool))?;
        let mut served: Vec<&str> = TOOL_VARIABLES
            .iter()
            .filter(|(_, entry_point)| file.exports(entry_point))
            .map(|&(name, _)| name)
            .collect();
        if served.is_empty() {
            bail!(
                "the tool {tool} can never load: it exports none of {}",
                TOOL_VARIABLES.map(|(_, entry)| entry).join(", ")
            );
        }
        if served.len() > 1 {
            // HSA's is the old way, which a tool keeps only for old runtimes.
            served.retain(|&name| name != HSA_TOOLS);
        }
        for name in served {
            let value = match self.get(name) {
                list if name == ROCP_TOOLS => {
                    with_tool(list.as_deref(), &self.list_entry(tool, name)?)
                }
                list if name == HSA_TOOLS => {
                    let entries = list.into_iter().chain([self.list_entry(tool, name)?]);
                    itertools::join(entries, " ")
                }
                Some(other) if other != tool => {
                    bail!(
                        "{name} takes one tool and names {other} already; unset it or drop --tool"
                    )
                }
                _ => tool.to_owned(),
            };
            self.variables.insert(name.into(), value);
        }
        Ok(())
    }

    /// A name for `path` with no space or colon in it. Going through its folder keeps `$ORIGIN` working.
    fn list_entry(&mut self, path: &str, list: &str) -> Result<String> {
        if fits_ld_preload(path) {
            return Ok(path.to_owned());
        }
        let name = file_name(path);
        ensure!(
            fits_ld_preload(&name),
            "{list} cannot carry `{name}`, which has a space or a colon in it; rename it or link to it"
        );
        let parent = Path::new(path).parent().unwrap_or(Path::new("."));
        // Not closed on exec, because a plain run executes itself with these variables.
        let folder = open(parent, OFlag::O_PATH, Mode::empty())
            .with_context(|| format!("cannot open {}", parent.display()))?;
        let entry = format!(
            "/proc/{}/fd/{}/{name}",
            std::process::id(),
            folder.as_raw_fd()
        );
        self.folders.push(folder);
        Ok(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adding_a_tool_neither_drops_nor_revives_another() {
        assert_eq!(with_tool(None, "t"), "t");
        assert_eq!(with_tool(Some("a"), "t"), "a:t:");
        assert_eq!(with_tool(Some("a:b:"), "t"), "a:b:t:");
        assert_eq!(dropped_tool(&with_tool(Some("a:b"), "t")), Some("b"));
        assert_eq!(dropped_tool("a"), None);
    }
}
