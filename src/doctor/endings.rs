//! Traces that are recorded, and lost when they are to be written.

use itertools::Itertools;

use super::Conclusions;
use crate::elf::Module;
use crate::note::Warning;
use crate::startup::{Happening, History, LibraryFamily, Origin, ProcessHistory, StartupEvent};

pub fn examine(history: &History, process: &ProcessHistory, conclusions: &mut Conclusions) {
    let warnings = &mut conclusions.warnings;
    warnings.extend(skipped_exit_handlers(history, process));
    warnings.extend(preloads_cut_short(history, process));
}

/// The preloads that regtest knows nothing of, and that may be profilers of another kind.
pub fn unknown_preloads(process: &ProcessHistory) -> impl Iterator<Item = &'static Module> {
    let preloads = process
        .loads()
        .filter(|load| load.origin == Origin::Preloaded);
    let modules = preloads.map(|load| load.module);
    modules.filter(|module| {
        !module.is_infrastructure()
            && !module.is_cxx_library()
            && LibraryFamily::of(module).is_none()
    })
}

/// They are watched in libc, so nothing is known of a process that has not loaded it.
fn has_skipped_exit_handlers(process: &ProcessHistory) -> bool {
    !process.ran_exit_handlers && process.loads().any(|load| load.module.is_libc())
}

/// A shell leaves by `_exit` too, and so does many a fork, so only a program that starts no other counts.
fn preloads_cut_short(history: &History, process: &ProcessHistory) -> Option<Warning> {
    let is_leaf = process.inherited.is_none() && history.descendants(process).next().is_none();
    let has_left = process
        .status()
        .is_some_and(|status| libc::WIFEXITED(status));
    if !is_leaf || !has_left || !has_skipped_exit_handlers(process) {
        return None;
    }
    let preloads = unknown_preloads(process).map(Module::name).join(" and ");
    (!preloads.is_empty()).then(|| Warning::PreloadsCutShort {
        program: process.name(),
        preloads,
    })
}

/// The first file that a tool has emptied in one process, after it had written it in another.
pub fn shared_output(history: &History) -> Option<Warning> {
    let writes = history.processes.iter().flat_map(|process| {
        process
            .own_events()
            .iter()
            .filter_map(move |event| match &event.what {
                // One that stays empty is only a lock.
                Happening::WriteFile { tool, path }
                    if event.result >= Some(0)
                        && path
                            .metadata()
                            .is_ok_and(|file| file.is_file() && file.len() > 0) =>
                {
                    Some((path, *tool, process.pid))
                }
                _ => None,
            })
    });
    let writes = writes
        .unique_by(|&(path, _, pid)| (path, pid))
        .collect_vec();
    let &(path, tool, _) = writes.iter().duplicates_by(|&&(path, ..)| path).next()?;
    Some(Warning::OutputShared {
        tool: tool.name(),
        path: path.display().to_string(),
        processes: writes.iter().filter(|&&(own, ..)| own == path).count(),
    })
}

fn skipped_exit_handlers(history: &History, process: &ProcessHistory) -> Option<Warning> {
    let tool = process.events.iter().find_map(StartupEvent::configured)?;
    let mut own = process.own_events().iter();
    let has_made_calls = own.any(|event| {
        matches!(
            event.what,
            Happening::Call { .. } | Happening::Deliver { .. }
        )
    });
    if !has_made_calls || !process.has_listener() || !has_skipped_exit_handlers(process) {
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
