//! Endings that leave a tool no time to write what it has recorded.

use super::Conclusions;
use crate::note::Warning;
use crate::startup::{Event, History, Process, What};

pub fn examine(history: &History, process: &Process, conclusions: &mut Conclusions) {
    let warnings = &mut conclusions.warnings;
    warnings.extend(skipped_exit_handlers(history, process));
}

fn skipped_exit_handlers(history: &History, process: &Process) -> Option<Warning> {
    let tool = process.events.iter().find_map(Event::configured)?;
    let mut own = process.own_events().iter();
    let has_made_calls =
        own.any(|event| matches!(event.what, What::Call { .. } | What::Deliver { .. }));
    let is_watched = process.loads().any(|load| load.module.is_libc());
    if !has_made_calls || !process.has_listener() || !is_watched || process.ran_exit_handlers {
        return None;
    }
    let mut later = history.descendants(process);
    let function = match process.status() {
        Some(status) if libc::WIFEXITED(status) => "_exit",
        None if later.any(|image| image.pid == process.pid) => "exec",
        // A tool may catch a signal, and write its trace then.
        _ => return None,
    };
    Some(Warning::ExitHandlersSkipped {
        program: process.name(),
        is_fork: process.inherited.is_some(),
        function,
        tool: tool.name(),
    })
}
