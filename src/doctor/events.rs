//! The start-up as a report has it: all of it for JSON and the trace, and the gist for a reader.

use crate::finding::Span;
use crate::report::{EventKind, EventRow, StoryRow};
use crate::startup::{Happening, History, LibraryFamily, ProcessHistory, StartupEvent, code};

/// `None` for what is recorded only to explain other events.
fn kind_of(process: &ProcessHistory, event: &StartupEvent) -> Option<EventKind> {
    Some(match &event.what {
        Happening::Exec => EventKind::Exec,
        Happening::Fork { .. } => EventKind::Fork,
        Happening::Exit(_) => EventKind::Exit,
        Happening::Load(load) if !load.has_failed => EventKind::Load,
        Happening::Unload(module) if process.load_of(module).is_some() => EventKind::Unload,
        Happening::Open { error: Some(_), .. } if event.result.is_some() => EventKind::FailedLoad,
        Happening::Load(_) | Happening::Unload(_) | Happening::Open { .. } => return None,
        Happening::SetVariable { .. } => EventKind::SetVariable,
        Happening::Call { is_first: true, .. } | Happening::NvtxStart { .. } => {
            EventKind::FirstCall
        }
        Happening::Call {
            runtime, function, ..
        } => {
            let has_failed = event
                .result
                .is_none_or(|result| runtime.has_failed(function, result));
            has_failed.then_some(EventKind::FailedCall)?
        }
        Happening::Register { .. } => EventKind::Register,
        Happening::Resend => EventKind::Resend,
        Happening::Deliver { .. } => EventKind::SetApiTable,
        Happening::ForceConfigure { .. } => EventKind::ForceConfigure,
        Happening::Attach { .. } => EventKind::Attach,
        Happening::Unsubscribe => EventKind::Unsubscribe,
        Happening::Initialize { .. } => EventKind::Initialize,
        Happening::SwitchContext { is_on: true, .. } => EventKind::StartContext,
        Happening::SwitchContext { .. } => EventKind::StopContext,
        Happening::WriteFile { .. } if event.result >= Some(0) => EventKind::WriteFile,
        Happening::WriteFile { .. }
        | Happening::CreateContext
        | Happening::AddService { .. }
        | Happening::Intercept => return None,
    })
}

/// What the event is about, and a second fact on that.
fn subject(process: &ProcessHistory, event: &StartupEvent) -> (String, Option<String>) {
    match &event.what {
        Happening::Exec | Happening::Exit(_) => (process.program.clone(), None),
        Happening::Fork { child, .. } => (child.to_string(), None),
        Happening::Load(load) => (load.module.label.clone(), Some(load.origin.to_string())),
        Happening::Unload(module) => (module.label.clone(), None),
        Happening::Open { name, error, .. } => (name.clone(), error.clone()),
        Happening::SetVariable { name, value } => (name.clone(), value.clone()),
        Happening::Call {
            runtime, function, ..
        } => (runtime.name().into(), Some((*function).into())),
        Happening::NvtxStart { copy } => ("nvtx".into(), Some(copy.label.clone())),
        Happening::Register { name, .. } => (name.clone(), None),
        Happening::Deliver { name, profiler } => (name.clone(), Some(profiler.label.clone())),
        Happening::ForceConfigure { tool } | Happening::Initialize { tool } => {
            (tool.label.clone(), None)
        }
        Happening::SwitchContext { context, .. } | Happening::AddService { context, .. } => {
            (context.to_string(), None)
        }
        Happening::WriteFile { tool, path } => {
            (tool.label.clone(), Some(path.display().to_string()))
        }
        Happening::Attach { entry, tool } => (tool.label.clone(), Some(entry.function().into())),
        Happening::Resend
        | Happening::Unsubscribe
        | Happening::CreateContext
        | Happening::Intercept => (String::new(), None),
    }
}

fn shown_result(event: &StartupEvent) -> Option<i32> {
    match event.what {
        Happening::Open { .. } | Happening::WriteFile { .. } => None,
        // It returns a pointer.
        Happening::Call { function, .. } if function.starts_with("__") => None,
        _ => event.result,
    }
}

fn origin(history: &History) -> u64 {
    history.events().next().map_or(0, |event| event.started)
}

pub fn rows(history: &History) -> Vec<EventRow> {
    let mut rows = Vec::new();
    for process in &history.processes {
        for event in process.own_events() {
            let Some(kind) = kind_of(process, event) else {
                continue;
            };
            let (name, detail) = subject(process, event);
            let code = event.caller.code;
            rows.push(EventRow {
                pid: process.pid,
                thread: event.thread.clone(),
                time_ns: event.started - origin(history),
                duration_ns: event.ended.map(|ended| ended - event.started),
                kind,
                name,
                detail,
                result: shown_result(event),
                library: code.map(|(module, _)| module.label.clone()),
                function: code.and_then(|(module, offset)| module.name_at(offset)),
                python: event.caller.python.clone(),
                text: event.what.to_string(),
            });
        }
    }
    rows.sort_by_key(|row| row.time_ns);
    rows
}

/// The events of one process that bear on profiling. Its libraries are listed apart.
pub fn story(history: &History, process: &ProcessHistory) -> Vec<StoryRow> {
    let mut rows = Vec::new();
    for event in process.own_events() {
        let is_told = match &event.what {
            Happening::Exec | Happening::Fork { .. } | Happening::Exit(_) | Happening::Load(_) => {
                false
            }
            Happening::Unload(module) => LibraryFamily::of(module).is_some(),
            // Programs try many names in vain before the one that works.
            Happening::Open { .. } => is_part_of_a_start(process, event),
            _ => true,
        };
        if !is_told || kind_of(process, event).is_none() {
            continue;
        }
        let mut text = event.what.to_string();
        // The call that a registration is part of has a line of its own.
        if event.registers().is_none() || event.within.is_none() {
            text += &event.caller.after("from");
        }
        text += &result_in_words(event);
        rows.push(StoryRow {
            time_ns: event.started - origin(history),
            thread: event.thread.clone(),
            text,
        });
    }
    rows
}

fn result_in_words(event: &StartupEvent) -> String {
    let Some(result) = shown_result(event) else {
        return match event.ended {
            Some(_) => String::new(),
            None => ": never returned".into(),
        };
    };
    match (&event.what, result) {
        (Happening::Register { .. }, code::DELIVERED) => ": delivered".into(),
        (Happening::Register { .. }, code::NO_TOOLS) => ": no tool".into(),
        (Happening::Register { .. }, _) => format!(": refused (code {result})"),
        (
            Happening::Deliver { .. }
            | Happening::Initialize { .. }
            | Happening::SwitchContext { .. },
            0,
        ) => String::new(),
        (Happening::Attach { .. }, _) if event.has_succeeded() => ": attached".into(),
        _ => format!(": returned {result}"),
    }
}

fn is_part_of_a_start(process: &ProcessHistory, event: &StartupEvent) -> bool {
    let mut calls = process.calls_around(event);
    calls.any(|call| !matches!(call.what, Happening::Open { .. }))
}

/// A lane for each thread of each process.
pub fn timeline(history: &History) -> Vec<Span> {
    let mut spans = Vec::new();
    for process in &history.processes {
        for event in process
            .own_events()
            .iter()
            .filter(|event| kind_of(process, event).is_some())
        {
            spans.push(Span {
                thread: format!("{} {} {}", process.name(), process.pid, event.thread),
                name: format!("{}{}", event.what, event.caller.after("from")),
                result: shown_result(event).map(i64::from),
                ..event.span()
            });
        }
    }
    spans
}
