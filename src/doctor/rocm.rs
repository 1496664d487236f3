//! What can keep ROCm's tables from a tool, beyond what the checks see in any run.

use regtest_fwd::Role;

use super::Conclusions;
use crate::checks;
use crate::elf::{Module, file_name};
use crate::environment::{ROCP_TOOLS, named_tools};
use crate::finding::{Finding, Kind};
use crate::note::Warning;
use crate::startup::{
    Entry, Happening, History, Origin, ProcessHistory, Runtime, StartupEvent, code, table_title,
};

pub fn examine(history: &History, process: &ProcessHistory, conclusions: &mut Conclusions) {
    let has_profiler = process.has_rocm_profiler();
    let has_tool = process
        .events
        .iter()
        .any(|event| event.configured().is_some());
    for (position, event) in process.own_positions() {
        // With a profiler, every refusal but that of an unknown name is a finding already.
        let is_unknown = event.result == Some(code::UNKNOWN_NAME);
        if is_unknown == has_profiler
            && let Some(cause) = checks::refusal_in_words(process, event)
        {
            let warning = Warning::Refused {
                cause,
                has_profiler,
            };
            conclusions.warnings.push(warning);
        }
        if event.registers().is_some() {
            examine_openings(process, position, conclusions);
        }
        if has_tool {
            conclusions.warnings.extend(untraceable(process, event));
        }
    }
    examine_unasked_tools(history, process, has_tool, conclusions);
}

/// Register tries several names for each library that it wants, so only its last try counts.
fn examine_openings<'a>(
    process: &'a ProcessHistory,
    registration: usize,
    conclusions: &mut Conclusions,
) {
    let inside = process.events[registration..]
        .iter()
        .filter(|event| event.within == Some(registration));
    let openings = inside.filter_map(|event| match &event.what {
        Happening::Open { name, error, .. } => Some((name.as_str(), error.as_deref())),
        _ => None,
    });
    let (for_attaching, for_tools): (Vec<_>, Vec<_>) =
        openings.partition(|(name, _)| file_name(name).contains("-attach"));
    let failure = |tries: &[(&'a str, Option<&'a str>)]| {
        tries.last()?.1?;
        tries.iter().find_map(|&(name, error)| Some((name, error?)))
    };
    if let Some((_, error)) = failure(&for_attaching) {
        conclusions.warnings.push(Warning::CannotAttachLater {
            error: error.into(),
        });
    }
    if let Some((name, error)) = failure(&for_tools).filter(|_| !process.has_rocm_profiler()) {
        conclusions.findings.push(missing_profiler(name, error));
    }
}

fn missing_profiler(name: &str, error: &str) -> Finding {
    let file = file_name(name);
    let summary = format!("the profiler library {file} failed to load, so nothing is traced");
    let cause =
        format!("rocprofiler-register was told of a tool, and could not open {name}: {error}.");
    let advice =
        "Put it and what it needs on LD_LIBRARY_PATH, or unset the variable that asks for it.";
    let finding = Finding::new(Kind::LoadError, &file, summary).without_race();
    finding.explained(cause, Some(advice.into()))
}

/// In a process with a tool: a part of the stack that it will not hear from, though nothing is wrong.
fn untraceable(process: &ProcessHistory, event: &StartupEvent) -> Option<Warning> {
    let compiler = Runtime::HipCompiler.name();
    match event.what {
        Happening::Register { ref name, .. }
            if name == compiler
                && event.result == Some(code::NO_TOOLS)
                && !process.has_delivered(compiler) =>
        {
            Some(Warning::CompilerTableMissed {
                start: process.prompted_by(event),
            })
        }
        Happening::Call {
            runtime, library, ..
        } if runtime.is_rocm() && runtime != Runtime::HipCompiler => {
            let mut offers = process.events.iter().filter_map(StartupEvent::registers);
            let can_register = library.elf.links_to(Role::Register.first_call())
                || offers.any(|name| name == runtime.name());
            // The checks have the legacy ROCTx where it shadows the SDK's.
            let is_told = library.is_legacy_roctx() && checks::shadowed_roctx(process).is_some();
            (!can_register && !is_told).then(|| Warning::CannotRegister {
                runtime: runtime.to_string(),
                library: library.name(),
            })
        }
        _ => None,
    }
}

/// Libraries that are tools by their code, that no variable names, and that nobody asked.
fn examine_unasked_tools(
    history: &History,
    process: &ProcessHistory,
    has_tool: bool,
    conclusions: &mut Conclusions,
) {
    let mut offers = process
        .own_events()
        .iter()
        .filter_map(StartupEvent::registers);
    let Some(runtime) = offers.find(|&name| name != Runtime::HipCompiler.name()) else {
        return;
    };
    let start = process.profiler_start();
    let mut is_explained = false;
    for load in process.loads() {
        let library = load.module;
        if !is_unasked_tool(process, library, load.origin) {
            continue;
        }
        let is_hidden = !library.elf.exports(Entry::Configure.function());
        let loaded = process.load_of(library).map_or(0, |event| event.started);
        let is_late = start
            .and_then(|start| start.ended)
            .is_some_and(|ended| ended < loaded);
        if start.is_some() && !has_tool && (is_hidden || is_late) {
            let finding = checks::tool_left_out(history, process, library);
            conclusions.findings.push(finding);
            is_explained = true;
        } else if let Some(Happening::Deliver { profiler, .. }) = start.map(|start| &start.what)
            && !is_hidden
            && !is_late
        {
            conclusions.warnings.push(Warning::ToolPassedOver {
                tool: library.name(),
                profiler: profiler.name(),
            });
            is_explained = true;
        } else if is_hidden || !process.came_at_start(library) {
            conclusions.warnings.push(Warning::ToolUnseen {
                tool: library.name(),
                runtime: table_title(runtime).into(),
                is_hidden,
            });
        }
    }
    is_explained |= process.events.iter().any(|event| {
        matches!(
            event.what,
            Happening::ForceConfigure { .. }
                | Happening::Attach {
                    entry: Entry::Configure,
                    ..
                }
        )
    });
    if let Some(Happening::Deliver { profiler, .. }) = start.map(|start| &start.what)
        && profiler.takes_tools()
        && !is_explained
    {
        conclusions.warnings.push(Warning::ProfilerWithoutTool {
            profiler: profiler.name(),
        });
    }
}

fn is_unasked_tool(process: &ProcessHistory, library: &'static Module, origin: Origin) -> bool {
    let function = Entry::Configure.function();
    if library.is_infrastructure() || library.takes_tables() || process.has_asked(library) {
        return false;
    }
    // The checks have the ones that asked in vain, and the named ones have their own account.
    let has_asked_itself = process
        .events
        .iter()
        .any(|event| matches!(event.what, Happening::ForceConfigure { tool } if tool == library));
    let variables = process.variables_at(u64::MAX);
    let named = named_tools(|name| variables.get(name).cloned());
    let mut named = named.iter().filter(|tool| tool.variable == ROCP_TOOLS);
    if has_asked_itself || named.any(|tool| library.answers_to(&tool.entry)) {
        return false;
    }
    // Reading every library's full table of symbols would take longer than the run.
    let may_hide_it = origin == Origin::Preloaded
        || (library.elf.needed().iter()).any(|name| name.starts_with("librocprofiler-sdk.so"));
    library.elf.exports(function) || may_hide_it && library.hides(function)
}
