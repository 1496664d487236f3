//! Variables that are known to fail without a word, and launchers that lose them.

use itertools::Itertools;

use super::Conclusions;
use crate::checks;
use crate::environment::{
    CUDA_INJECTION, NVTX_INJECTION, REGISTER_LIBRARY, TOOL_VARIABLES, named_preloads,
    obstacle_to_hsa, obstacle_to_registration, preloads,
};
use crate::note::Warning;
use crate::startup::{Class, Happening, History, LibraryFamily, ProcessHistory, StartupEvent};

pub fn examine(history: &History, process: &ProcessHistory, conclusions: &mut Conclusions) {
    let warnings = &mut conclusions.warnings;
    let variables = process.variables_at(u64::MAX);
    let variable = |name: &str| variables.get(name).cloned();
    let obstacles = [
        obstacle_to_registration(variable),
        obstacle_to_hsa(variable),
    ];
    warnings.extend(obstacles.into_iter().flatten().map(Warning::Obstacle));

    // A launcher passes preloads on to its children, which may be the only ones that can load them.
    let is_loaded = |entry: &str| history.processes.iter().any(|any| any.has_loaded(entry));
    let named = named_preloads(|name| process.variables.get(name).cloned());
    let missing = checks::never_loaded(&named, is_loaded);
    warnings.extend(missing.into_iter().map(Warning::PreloadNeverLoaded));

    warnings.extend(inherited_library(history, process));
    warnings.extend(dropped_variables(history, process));
}

/// The SDK sets it for its own children, and a profiler library in the process outranks it.
fn inherited_library(history: &History, process: &ProcessHistory) -> Option<Warning> {
    let library = process.variables.get(REGISTER_LIBRARY)?;
    let is_outranked = |process: &ProcessHistory| {
        let mut loads = process.loads().map(|load| load.module);
        loads.any(|module| process.came_at_start(module) && module.takes_tables())
    };
    let shows_it_harmless = |event: &StartupEvent| match event.what {
        Happening::Deliver { profiler, .. } => {
            !profiler.answers_to(library) || !profiler.takes_tools()
        }
        _ => event.configured().is_some(),
    };
    let is_harmless =
        history.events().any(shows_it_harmless) || history.processes.iter().any(is_outranked);
    (!library.is_empty() && !is_harmless).then(|| Warning::RegisterLibraryInherited {
        library: library.clone(),
    })
}

fn dropped_variables(history: &History, process: &ProcessHistory) -> Option<Warning> {
    let launcher = history.ancestors(process).next()?;
    if process.inherited.is_some() {
        return None;
    }
    let has = |process: &ProcessHistory, name: &str| {
        let value = process.variables.get(name);
        value.is_some_and(|value| !value.is_empty())
    };
    let tool_variables = TOOL_VARIABLES.iter().map(|&(name, _)| name);
    let mut names = tool_variables.chain([REGISTER_LIBRARY]).collect_vec();
    names.retain(|name| has(launcher, name) && !has(process, name));
    if preloads_a_profiler(launcher) && !preloads_a_profiler(process) {
        names.insert(0, "LD_PRELOAD");
    }
    if names.is_empty() {
        return None;
    }
    let mut heirs = std::iter::once(process).chain(history.descendants(process));
    let victim = heirs.find(|heir| {
        names.iter().any(|name| would_have_read(heir, name))
            && heir.events.iter().all(|event| event.attached().is_none())
    })?;
    names.retain(|name| would_have_read(victim, name));
    Some(Warning::VariablesDropped {
        launcher: launcher.name(),
        program: victim.name(),
        names: names.into_iter().map(String::from).collect(),
    })
}

/// Whether the process started a runtime to which the variable means something.
fn would_have_read(process: &ProcessHistory, variable: &str) -> bool {
    process
        .own_events()
        .iter()
        .any(|event| match (&event.what, variable) {
            (Happening::NvtxStart { .. }, NVTX_INJECTION | "LD_PRELOAD") => true,
            (Happening::Call { .. } | Happening::Register { .. }, "LD_PRELOAD") => true,
            (Happening::Call { runtime, .. }, CUDA_INJECTION) => !runtime.is_rocm(),
            (_, CUDA_INJECTION | NVTX_INJECTION) => false,
            (Happening::Call { runtime, .. }, _) => runtime.is_rocm(),
            (what, _) => matches!(what, Happening::Register { .. }),
        })
}

fn preloads_a_profiler(process: &ProcessHistory) -> bool {
    let list = process
        .variables
        .get("LD_PRELOAD")
        .map_or("", String::as_str);
    process.loads().any(|load| {
        preloads(list).any(|entry| load.module.answers_to(entry))
            && LibraryFamily::of(load.module).is_some_and(|family| family.class == Class::Profiler)
    })
}
