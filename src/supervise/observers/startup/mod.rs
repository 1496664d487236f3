//! Records each process's start-up from outside, whoever its profiler is.

mod hooks;
mod loads;
mod read;
mod watch;
mod writer;

use fnv::FnvHashMap;
use nix::unistd::Pid;

pub use hooks::Detail;

use super::{Hit, Observer, Reaction};
use crate::environment::matters;
use crate::inspect;
use crate::lapses::ProcPart;
use crate::space::{Change, Owner};
use crate::startup::{Happening, History, ProcessHistory, Sibling};
use crate::supervise::family::Family;
use crate::tracee::Stopped;
use watch::StartupWatch;
use writer::HistoryWriter;

pub struct StartUps {
    detail: Detail,
    pub history: History,
    watches: FnvHashMap<Pid, StartupWatch>,
}

impl StartUps {
    pub fn new(detail: Detail) -> Self {
        Self {
            detail,
            history: History::default(),
            watches: FnvHashMap::default(),
        }
    }

    fn writer(&mut self, process: Pid) -> Option<HistoryWriter<'_>> {
        let watch = self.watches.get_mut(&process)?;
        Some(HistoryWriter {
            detail: self.detail,
            process: &mut self.history.processes[watch.image],
            watch,
        })
    }
}

fn siblings(family: &Family, watch: &StartupWatch, tid: Pid) -> Vec<Sibling> {
    let process = family.threads[&tid].process;
    let others = family
        .threads
        .iter()
        .filter(|&(&other, thread)| other != tid && thread.process == process);
    others
        .map(|(other, thread)| Sibling {
            tid: other.as_raw(),
            name: family.lineage.actor(thread.id).to_string(),
            starter: watch.starters.get(other).copied(),
        })
        .collect()
}

impl Observer for StartUps {
    fn on_exec(&mut self, family: &mut Family, pid: Pid) {
        let read = || std::fs::read_link(format!("/proc/{pid}/exe"));
        let program = inspect::reading(pid, ProcPart::Variables, read).unwrap_or_default();
        let mut variables = inspect::variables(pid).unwrap_or_default();
        variables.retain(|name, _| matters(name));
        let former = self
            .watches
            .insert(pid, StartupWatch::new(self.history.processes.len()));
        self.history.processes.push(ProcessHistory {
            pid: pid.as_raw(),
            program: program.display().to_string(),
            variables,
            parent: former.map(|watch| watch.image),
            ..ProcessHistory::default()
        });
        if let Some(mut writer) = self.writer(pid) {
            writer.note(family, pid, Happening::Exec);
        }
    }

    fn on_fork(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {
        let (tid, image) = (parent.tid(), self.history.processes.len());
        let Some(mut writer) = self.writer(family.threads[&tid].process) else {
            return;
        };
        let copy = ProcessHistory {
            pid: child.as_raw(),
            parent: Some(writer.watch.image),
            inherited: Some(writer.process.events.len()),
            ..writer.process.clone()
        };
        let watch = writer.watch.fork(image, tid, child);
        let fork = Happening::Fork {
            child: child.as_raw(),
            left_behind: siblings(family, writer.watch, tid),
        };
        writer.note_with_caller(family, parent, fork);
        // A runtime that the parent has started may fail at any call of the child's.
        if writer.detail == Detail::Whole && family.has_own_space(child) {
            for event in &copy.events {
                if let Happening::Call {
                    runtime,
                    library,
                    is_first: true,
                    ..
                } = event.what
                {
                    watch.watch_again(family.space(child), runtime, library);
                }
            }
        }
        self.history.processes.push(copy);
        self.watches.insert(child, watch);
    }

    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {
        let Some(writer) = self.writer(family.threads[&child].process) else {
            return;
        };
        writer.process.has_threads = true;
        if let Some((starter, _)) = writer.culprit(family, parent) {
            writer.watch.starters.insert(child, starter);
        }
    }

    fn on_exit(&mut self, family: &mut Family, process: Pid, status: i32) {
        if let Some(mut writer) = self.writer(process) {
            writer.note(family, process, Happening::Exit(status));
        }
        self.watches.remove(&process);
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        if let Some(mut writer) = self.writer(family.threads[&thread.tid()].process) {
            writer.note_libraries(family, thread, change);
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        // The child of a `vfork` runs in its parent's memory, and must leave those breakpoints alone.
        if family.has_own_space(hit.process)
            && let Some(mut writer) = self.writer(hit.process)
        {
            if hit.owners.has(Owner::StartUpReturn) {
                writer.note_return(family, hit);
            }
            if hit.owners.has(Owner::StartUpCall) {
                writer.note_call(family, hit);
            }
        }
        Reaction::Pass
    }
}
