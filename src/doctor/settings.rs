//! Settings that are known to fail without a word.

use crate::environment::{
    REGISTER_LIBRARY, ROCP_TOOLS, TOOL_VARIABLES, dropped_tool, obstacle_to_registration, preloads,
};
use crate::note::Warning;
use crate::supervise::ProcessLoads;

/// `all` are the run's processes, since a launcher passes tools on to its children.
pub fn warnings(process: &ProcessLoads, all: &[ProcessLoads]) -> Vec<Warning> {
    let variable = |name: &str| {
        process
            .variables
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    };
    let never_loaded = |entry: &&str| {
        !all.iter()
            .flat_map(|process| &process.loads)
            .any(|load| load.module.answers_to(entry))
    };
    let dropped = variable(ROCP_TOOLS).and_then(dropped_tool);
    let mut warnings = Vec::new();

    if let Some(tool) = dropped {
        warnings.push(Warning::ToolDropped { tool: tool.into() });
    }
    if let Some(library) = variable(REGISTER_LIBRARY) {
        warnings.push(Warning::RegisterLibraryInherited {
            library: library.into(),
        });
    }
    warnings.extend(
        obstacle_to_registration(|name| variable(name).map(str::to_owned)).map(Warning::Obstacle),
    );
    for entry in preloads(variable("LD_PRELOAD").unwrap_or_default()).filter(never_loaded) {
        warnings.push(Warning::NeverLoaded {
            variable: "LD_PRELOAD".into(),
            entry: entry.into(),
        });
    }
    for (name, _) in TOOL_VARIABLES {
        let tools = variable(name)
            .unwrap_or_default()
            .split(':')
            .filter(|tool| !tool.is_empty() && Some(*tool) != dropped);
        warnings.extend(tools.filter(never_loaded).map(|tool| Warning::NeverLoaded {
            variable: name.into(),
            entry: tool.into(),
        }));
    }
    warnings
}
