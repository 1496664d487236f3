//! The start-up as a report has it: all of it for JSON and the trace, and the gist for a reader.

use crate::finding::Span;
use crate::report::{EventKind, EventRow, StoryRow};
use crate::startup::{Event, Family, History, Process, What, code};

/// `None` for what is recorded only to explain other events.
fn kind_of(process: &Process, event: &Event) -> Option<EventKind> {
    Some(match &event.what {
        What::Exec => EventKind::Exec,
        What::Fork { .. } => EventKind::Fork,
        What::Exit(_) => EventKind::Exit,
        What::Load(load) if !load.has_failed => EventKind::Load,
        What::Unload(module) if process.load_of(module).is_some() => EventKind::Unload,
        What::Open { error: Some(_), .. } if event.result.is_some() => EventKind::FailedLoad,
        What::Load(_) | What::Unload(_) | What::Open { .. } => return None,
        What::SetVariable { .. } => EventKind::SetVariable,
        What::Call { is_first: true, .. } | What::NvtxStart { .. } => EventKind::FirstCall,
        What::Call {
            runtime, function, ..
        } => {
            let has_failed = event
                .result
                .is_none_or(|result| runtime.has_failed(function, result));
            has_failed.then_some(EventKind::FailedCall)?
        }
        What::Register { .. } => EventKind::Register,
        What::Resend => EventKind::Resend,
        What::Deliver { .. } => EventKind::SetApiTable,
        What::ForceConfigure { .. } => EventKind::ForceConfigure,
        What::Attach { .. } => EventKind::Attach,
        What::Unsubscribe => EventKind::Unsubscribe,
        What::Initialize { .. } => EventKind::Initialize,
        What::SwitchContext { is_on: true, .. } => EventKind::StartContext,
        What::SwitchContext { .. } => EventKind::StopContext,
        What::WriteFile { .. } if event.result >= Some(0) => EventKind::WriteFile,
        What::WriteFile { .. }
        | What::CreateContext
        | What::AddService { .. }
        | What::Intercept => return None,
    })
}

/// What the event is about, and a second fact on that.
fn subject(process: &Process, event: &Event) -> (String, Option<String>) {
    match &event.what {
        What::Exec | What::Exit(_) => (process.program.clone(), None),
        What::Fork { child, .. } => (child.to_string(), None),
        What::Load(load) => (load.module.label.clone(), Some(load.origin.to_string())),
        What::Unload(module) => (module.label.clone(), None),
        What::Open { name, error, .. } => (name.clone(), error.clone()),
        What::SetVariable { name, value } => (name.clone(), value.clone()),
        What::Call {
            runtime, function, ..
        } => (runtime.name().into(), Some((*function).into())),
        What::NvtxStart { copy } => ("nvtx".into(), Some(copy.label.clone())),
        What::Register { name, .. } => (name.clone(), None),
        What::Deliver { name, profiler } => (name.clone(), Some(profiler.label.clone())),
        What::ForceConfigure { tool } | What::Initialize { tool } => (tool.label.clone(), None),
        What::SwitchContext { context, .. } | What::AddService { context, .. } => {
            (context.to_string(), None)
        }
        What::WriteFile { tool, path } => (tool.label.clone(), Some(path.display().to_string())),
        What::Attach { entry, tool } => (tool.label.clone(), Some(entry.function().into())),
        What::Resend | What::Unsubscribe | What::CreateContext | What::Intercept => {
            (String::new(), None)
        }
    }
}

fn shown_result(event: &Event) -> Option<i32> {
    match event.what {
        What::Open { .. } | What::WriteFile { .. } => None,
        // It returns a pointer.
        What::Call { function, .. } if function.starts_with("__") => None,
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
pub fn story(history: &History, process: &Process) -> Vec<StoryRow> {
    let mut rows = Vec::new();
    for event in process.own_events() {
        let is_told = match &event.what {
            What::Exec | What::Fork { .. } | What::Exit(_) | What::Load(_) => false,
            What::Unload(module) => Family::of(module).is_some(),
            // Programs try many names in vain before the one that works.
            What::Open { .. } => is_part_of_a_start(process, event),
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

fn result_in_words(event: &Event) -> String {
    let Some(result) = shown_result(event) else {
        return if event.ended.is_none() {
            ": never returned"
        } else {
            ""
        }
        .into();
    };
    match (&event.what, result) {
        (What::Register { .. }, code::DELIVERED) => ": delivered".into(),
        (What::Register { .. }, code::NO_TOOLS) => ": no tool".into(),
        (What::Register { .. }, _) => format!(": refused (code {result})"),
        (What::Deliver { .. } | What::Initialize { .. } | What::SwitchContext { .. }, 0) => {
            String::new()
        }
        (What::Attach { .. }, _) if event.has_succeeded() => ": attached".into(),
        _ => format!(": returned {result}"),
    }
}

fn is_part_of_a_start(process: &Process, event: &Event) -> bool {
    let mut calls = process.calls_around(event);
    calls.any(|call| !matches!(call.what, What::Open { .. }))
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
