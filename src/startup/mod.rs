//! The start-up of each process, as a list of events: what loaded, who started which runtime, and
//! which profiler it was handed to. Observers write it, and the checks and the doctor read it.

mod domain;
mod event;
mod family;
mod launchers;
mod process;
mod runtime;
mod words;

use itertools::Itertools;

pub use domain::Domain;
pub use event::{Caller, Entry, Happening, Load, Origin, Sibling, StartupEvent};
pub use family::{Class, LibraryFamily};
pub use process::ProcessHistory;
pub use runtime::{Runtime, code, table_title};
pub use words::signal_name;

use crate::elf::Module;

/// Every process of one trial, in the order in which they began.
#[derive(Debug, Clone, Default)]
pub struct History {
    pub processes: Vec<ProcessHistory>,
}

impl History {
    /// Each event once, though a forked process has its parent's too.
    pub fn events(&self) -> impl Iterator<Item = &StartupEvent> + Clone {
        self.processes.iter().flat_map(ProcessHistory::own_events)
    }

    /// Each library that any process had, once.
    pub fn modules(&self) -> impl Iterator<Item = &'static Module> {
        self.events()
            .filter_map(StartupEvent::loaded)
            .map(|load| load.module)
            .unique()
    }

    /// The user's profilers and tools that really attached, in any process.
    pub fn profilers(&self) -> Vec<&'static Module> {
        let attached = self.events().filter_map(StartupEvent::attached);
        attached.unique().collect()
    }

    /// Whether there can be a trace at all.
    pub fn has_listener(&self) -> bool {
        self.processes.iter().any(ProcessHistory::has_listener)
    }

    /// The process that this one was forked from or replaced, then that one's, and so on.
    pub fn ancestors<'a>(
        &'a self,
        process: &'a ProcessHistory,
    ) -> impl Iterator<Item = &'a ProcessHistory> {
        let parent = |process: &ProcessHistory| Some(&self.processes[process.parent?]);
        std::iter::successors(parent(process), move |process| parent(process))
    }

    /// The write by which an earlier process left this variable to `process`.
    pub fn writer_of<'a>(
        &'a self,
        process: &'a ProcessHistory,
        variable: &str,
    ) -> Option<(&'a ProcessHistory, &'a StartupEvent)> {
        let is_write = |event: &&StartupEvent| match &event.what {
            Happening::SetVariable { name, .. } => name == variable,
            _ => false,
        };
        self.ancestors(process)
            .find_map(|ancestor| Some((ancestor, ancestor.own_events().iter().rfind(is_write)?)))
    }

    /// The latest program that this process has run.
    pub fn process(&self, pid: i32) -> Option<&ProcessHistory> {
        self.processes.iter().rfind(|process| process.pid == pid)
    }

    pub fn has_refused_overlap(&self) -> bool {
        self.events()
            .any(|event| event.registers().is_some() && event.result == Some(code::OVERLAP))
    }

    /// How many threads of one process were inside rocprofiler-register at this time, at most.
    pub fn registrations_at(&self, time: u64) -> usize {
        let threads_inside = |process: &ProcessHistory| {
            let offers = process
                .own_events()
                .iter()
                .filter(|event| event.registers().is_some());
            let open = offers
                .filter(|event| (event.started..event.ended.unwrap_or(u64::MAX)).contains(&time));
            open.unique_by(|event| event.tid).count()
        };
        self.processes.iter().map(threads_inside).max().unwrap_or(0)
    }

    /// Whether the profiler library was handed two tables at once.
    pub fn has_overlapping_deliveries(&self) -> bool {
        self.processes.iter().any(|process| {
            let events = process.own_events().iter();
            let deliveries = events.filter(|event| matches!(event.what, Happening::Deliver { .. }));
            let mut pairs = deliveries.array_combinations();
            pairs.any(|[one, other]| one.tid != other.tid && one.overlaps(other))
        })
    }

    pub fn descendants<'a>(
        &'a self,
        process: &'a ProcessHistory,
    ) -> impl Iterator<Item = &'a ProcessHistory> {
        self.processes.iter().filter(move |other| {
            self.ancestors(other)
                .any(|ancestor| std::ptr::eq(ancestor, process))
        })
    }
}
