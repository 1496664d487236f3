//! Settings that are known to fail without a word.

use crate::checks;
use crate::environment::{
    REGISTER_LIBRARY, ROCP_TOOLS, dropped_tool, named_preloads, named_tools,
    obstacle_to_registration,
};
use crate::note::Warning;
use crate::supervise::ProcessLoads;

/// `all` are the run's processes, since a launcher passes tools on to its children.
pub fn warnings(process: &ProcessLoads, all: &[ProcessLoads]) -> Vec<Warning> {
    let variable = |name: &str| {
        process
            .variables
            .get(name)
            .filter(|value| !value.is_empty())
            .cloned()
    };
    let is_loaded = |entry: &str| {
        let mut loads = all.iter().flat_map(|process| &process.loads);
        loads.any(|load| load.module.answers_to(entry))
    };
    let mut warnings = Vec::new();
    let mut tools = named_tools(variable);

    if let Some(dropped) = variable(ROCP_TOOLS).as_deref().and_then(dropped_tool) {
        tools.retain(|tool| tool.entry != dropped);
        warnings.push(Warning::ToolDropped {
            tool: dropped.into(),
        });
    }
    if let Some(library) = variable(REGISTER_LIBRARY) {
        warnings.push(Warning::RegisterLibraryInherited { library });
    }
    if let Some(obstacle) = obstacle_to_registration(variable) {
        warnings.push(Warning::Obstacle(obstacle));
    }
    let named = [named_preloads(variable), tools].concat();
    for library in checks::never_loaded(&named, is_loaded) {
        warnings.push(Warning::NeverLoaded(library));
    }
    warnings
}
