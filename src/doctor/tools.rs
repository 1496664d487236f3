//! What became of each tool that a variable names.

use std::path::Path;

use itertools::Itertools;

use super::Conclusions;
use crate::elf::{Module, file_name};
use crate::environment::{
    CUDA_INJECTION, HSA_TOOLS, Named, ROCP_TOOLS, TOOL_VARIABLES, dropped_tool, named_tools,
};
use crate::finding::{Finding, Kind};
use crate::note::Warning;
use crate::startup::{
    Entry, Happening, History, ProcessHistory, Runtime, StartupEvent, code, table_title,
};

/// A tool, and the write that named it, unless the process started with it.
struct Naming<'a> {
    tool: Named,
    write: Option<&'a StartupEvent>,
}

pub fn examine(history: &History, process: &ProcessHistory, conclusions: &mut Conclusions) {
    for Naming { tool, write } in namings(process) {
        let finding = failed_load(process, &tool)
            .or_else(|| missing_entry(process, &tool))
            .or_else(|| named_too_late(history, process, &tool, write?));
        match finding {
            Some(finding) => conclusions.findings.push(finding.without_race()),
            None => conclusions.warnings.extend(unused(history, process, tool)),
        }
    }
    for event in process.own_events() {
        if let Happening::Attach { entry, tool } = event.what
            && !matches!(entry, Entry::CuptiSubscribe | Entry::CuptiActivity)
            && event.result.is_some()
            && !event.has_succeeded()
            && !history.profilers().contains(&tool)
        {
            conclusions.warnings.push(Warning::ToolDeclined {
                tool: tool.name(),
                function: entry.function(),
            });
        }
    }
}

fn namings(process: &ProcessHistory) -> Vec<Naming<'_>> {
    let mut namings = Vec::new();
    for tool in named_tools(|name| process.variables.get(name).cloned()) {
        namings.push(Naming { tool, write: None });
    }
    for event in &process.events {
        if let Happening::SetVariable { name, value } = &event.what {
            for tool in named_tools(|wanted| value.clone().filter(|_| wanted == name)) {
                let write = Some(event);
                namings.push(Naming { tool, write });
            }
        }
    }
    let distinct = namings.into_iter().unique_by(|naming| naming.tool.clone());
    distinct.collect()
}

/// The process's own attempts to open the tool, each with its position.
fn openings<'a>(
    process: &'a ProcessHistory,
    tool: &'a Named,
) -> impl Iterator<Item = (usize, &'a StartupEvent)> {
    process.own_positions().filter(
        |(_, event)| matches!(&event.what, Happening::Open { name, .. } if *name == tool.entry),
    )
}

/// The library behind a name, which may be relative to a folder that only the process knows.
fn library_of(process: &ProcessHistory, tool: &Named) -> Option<&'static Module> {
    let opened = openings(process, tool).find_map(|(position, _)| {
        let mut later = process.events[position..].iter();
        later.find_map(|event| event.loaded().filter(|_| event.within == Some(position)))
    });
    let load = opened.or_else(|| {
        process
            .loads()
            .find(|load| load.module.answers_to(&tool.entry))
    });
    Some(load?.module)
}

fn load_error(tool: &Named, cause: String, advice: &str) -> Finding {
    let name = file_name(&tool.entry);
    let summary = format!("the tool {name} failed to load, so it records nothing");
    Finding::new(Kind::LoadError, &name, summary).explained(cause, Some(advice.into()))
}

fn failed_load(process: &ProcessHistory, tool: &Named) -> Option<Finding> {
    if library_of(process, tool).is_some() {
        return None;
    }
    let (attempt, error) = openings(process, tool).find_map(|(_, event)| match &event.what {
        Happening::Open { error, .. } if event.result.is_some() => Some((event, error.as_ref()?)),
        _ => None,
    })?;
    let cause = format!(
        "{}, named in {}, could not be opened{}: {error}.",
        tool.entry,
        tool.variable,
        attempt.caller.after("by")
    );
    let advice = if error.starts_with(&format!("{}: cannot open", tool.entry)) {
        "Give the variable the tool's full path."
    } else {
        "Put what the tool needs on LD_LIBRARY_PATH, in the version that it was built for."
    };
    Some(load_error(tool, cause, advice))
}

fn entry_point(tool: &Named) -> Option<&'static str> {
    let mut variables = TOOL_VARIABLES.into_iter();
    let (_, function) = variables.find(|&(variable, _)| variable == tool.variable)?;
    Some(function)
}

fn missing_entry(process: &ProcessHistory, tool: &Named) -> Option<Finding> {
    let (function, library) = (entry_point(tool)?, library_of(process, tool)?);
    let (opening, _) = openings(process, tool).next()?;
    // A lookup in the tool also searches its dependencies, and a tool may attach from a constructor.
    let mut later = process.events[opening..].iter();
    let has_attached = later.any(|event| {
        let is_from_tool = matches!(event.what, Happening::Attach { tool, .. } if tool == library);
        let is_asked = matches!(event.what, Happening::Attach { entry, tool } if
            entry.function() == function && depends_on(process, library, tool));
        is_from_tool || is_asked || event.within == Some(opening) && event.attached().is_some()
    });
    // HSA also takes tools that have nothing but a constructor.
    if has_attached || library.elf.exports(function) || tool.variable == HSA_TOOLS {
        return None;
    }
    let lack = if library.hides(function) {
        "hides"
    } else {
        "does not export"
    };
    let cause = format!(
        "{}, named in {}, was opened, but it {lack} {function}.",
        tool.entry, tool.variable
    );
    let advice = format!("Export {function} from it, with C linkage and default visibility.");
    Some(load_error(tool, cause, &advice))
}

fn depends_on(process: &ProcessHistory, library: &'static Module, wanted: &Module) -> bool {
    let mut reached = vec![library];
    let mut next = 0;
    while let Some(&module) = reached.get(next) {
        for name in module.elf.needed() {
            let mut modules = process.loads().map(|load| load.module);
            let found = modules.find(|module| module.answers_to(&name));
            reached.extend(found.filter(|found| !reached.contains(found)));
        }
        next += 1;
    }
    reached.contains(&wanted)
}

/// A variable that is set after its one reader has started, and for no later program.
fn named_too_late(
    history: &History,
    process: &ProcessHistory,
    tool: &Named,
    write: &StartupEvent,
) -> Option<Finding> {
    let is_own = process
        .own_events()
        .iter()
        .any(|own| std::ptr::eq(own, write));
    let mut descendants = history.descendants(process);
    let may_be_for_a_child = descendants
        .any(|child| child.inherited.is_none() && child.events[0].started > write.started);
    let variables = process.variables_at(u64::MAX);
    let is_still_named = named_tools(|name| variables.get(name).cloned()).contains(tool);
    let was_asked = history.processes.iter().any(|any| has_asked(any, tool));
    if !is_own || may_be_for_a_child || !is_still_named || was_asked {
        return None;
    }
    let mut earlier = process
        .events
        .iter()
        .take_while(|event| event.started < write.started);
    let (start, runtime) = earlier.find_map(|event| {
        let runtime = match (&event.what, tool.variable.as_str()) {
            (Happening::Register { name, .. }, ROCP_TOOLS)
                if name != Runtime::HipCompiler.name()
                    && matches!(event.result?, code::DELIVERED | code::NO_TOOLS) =>
            {
                table_title(name).to_owned()
            }
            (Happening::Call { runtime, .. }, CUDA_INJECTION) if *runtime == Runtime::Cuda => {
                (event.result? == 0).then(|| runtime.to_string())?
            }
            (Happening::Call { runtime, .. }, HSA_TOOLS) if *runtime == Runtime::Hsa => {
                (event.result? == 0).then(|| runtime.to_string())?
            }
            _ => return None,
        };
        Some((event, runtime))
    })?;
    let name = file_name(&tool.entry);
    let summary = format!("{runtime} started before {name} was named, so that tool misses it");
    let cause = format!(
        "{runtime} was started on {}{}. {} was set only after that{}, so it was never read.",
        start.thread,
        process.prompted_by(start),
        tool.variable,
        write.caller.after("by")
    );
    let advice = format!("Set {} before the program starts.", tool.variable);
    Some(Finding::new(Kind::LostRegistration, &name, summary).explained(cause, Some(advice)))
}

/// One library may be named in several variables, and each stands for an entry point of its own.
fn has_asked(process: &ProcessHistory, named: &Named) -> bool {
    let Some(library) = library_of(process, named) else {
        return false;
    };
    process.own_events().iter().any(|event| match event.what {
        Happening::Attach { entry, tool } => {
            let is_of_a_variable = TOOL_VARIABLES
                .iter()
                .any(|&(_, own)| own == entry.function());
            (!is_of_a_variable || Some(entry.function()) == entry_point(named))
                && depends_on(process, library, tool)
        }
        _ => false,
    })
}

/// A launcher names tools for its children, so one counts as used if any process used it.
fn unused(history: &History, process: &ProcessHistory, tool: Named) -> Option<Warning> {
    let mut is_loaded = false;
    for other in &history.processes {
        let has_finding = failed_load(other, &tool).or_else(|| missing_entry(other, &tool));
        if has_asked(other, &tool) || has_finding.is_some() {
            return None;
        }
        is_loaded |= library_of(other, &tool).is_some();
    }
    let list = process.variables_at(u64::MAX).remove(ROCP_TOOLS);
    let is_dropped =
        tool.variable == ROCP_TOOLS && list.as_deref().and_then(dropped_tool) == Some(&tool.entry);
    Some(if is_loaded {
        Warning::ToolNeverAsked(tool)
    } else if is_dropped {
        Warning::ToolDropped { tool: tool.entry }
    } else {
        let path = Path::new(&tool.entry);
        let exists = path.is_relative() || path.exists();
        Warning::ToolNeverLoaded { tool, exists }
    })
}
