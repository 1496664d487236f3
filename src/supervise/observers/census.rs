//! Learns which threads of a command enter which libraries, at a fraction of a survey's cost.
//!
//! Nothing is watched in a process until it starts a thread. From then on each function stops the
//! first thread that enters it, and is watched again whenever another thread starts.

use std::hash::Hash;
use std::os::unix::fs::MetadataExt;

use fnv::FnvHashMap;
use itertools::Itertools;
use nix::unistd::Pid;

use super::recorder::{self, Marked};
use super::{Hit, Observer, Reaction};
use crate::elf::{Mapped, Module, Purpose, file_name};
use crate::space::{Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::stacks::RawStack;
use crate::supervise::{Scope, Site};
use crate::tracee::Stopped;

/// Start-up is the subject, and a program may start threads for ever.
const MOST_RENEWALS: u32 = 16;

#[derive(Default)]
pub struct Census {
    /// The first time that a main thread, and that any other, entered each library.
    pub entrances: Vec<Entrance>,
    /// Every library of every process.
    pub loaded: Vec<&'static Module>,
    /// The cores of the interpreters that ran more than one thread.
    pub interpreters: Vec<&'static Module>,
    /// The programs that are 32-bit, run with other privileges, or show no function.
    pub closed: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Entrance {
    pub module: &'static Module,
    /// The thread was the Nth that its process started; 0 is the main thread.
    pub thread: usize,
    /// The first site of the function that it entered.
    pub door: Option<Site>,
}

/// A process that has started a thread.
#[derive(Default)]
struct Watch {
    threads: Vec<Pid>,
    /// The entries at which the main thread has stopped, since the last thread started.
    used_up: Vec<u64>,
    renewals: u32,
}

pub struct CensusTaker<'a> {
    scope: &'a Scope,
    watches: FnvHashMap<Pid, Watch>,
    pub census: Census,
}

impl<'a> CensusTaker<'a> {
    pub fn new(scope: &'a Scope) -> Self {
        Self {
            scope,
            watches: FnvHashMap::default(),
            census: Census::default(),
        }
    }

    fn counts(&self, module: &Module) -> bool {
        self.scope.admits(module) && self.scope.start_of(module).is_none()
    }

    fn watch(&mut self, family: &mut Family, tid: Pid, libraries: &[Mapped]) {
        for &library in libraries {
            let module = library.module;
            if self.counts(module) {
                let entries = recorder::entries(library, true);
                if entries.is_empty() && module.is_program() {
                    self.census.closed.push(module.name());
                }
                family.space(tid).set(Owner::Door, entries);
            } else if module.purpose() == Purpose::Interpreter
                && !self.scope.admits(module)
                && !self.census.interpreters.contains(&module)
            {
                self.census.interpreters.push(module);
            }
        }
    }
}

impl Census {
    fn note(&mut self, module: &'static Module, thread: usize, door: impl Fn() -> Option<Site>) {
        let is_alike =
            |known: &&mut Entrance| known.module == module && (known.thread == 0) == (thread == 0);
        match self.entrances.iter_mut().find(is_alike) {
            Some(known) => {
                known.thread = known.thread.min(thread);
                known.door = known.door.or_else(door);
            }
            None => self.entrances.push(Entrance {
                module,
                thread,
                door: door(),
            }),
        }
    }

    /// Takes in the census of another run.
    pub fn add(&mut self, other: &Self) {
        fn merged<T: Clone + Eq + Hash>(own: &[T], other: &[T]) -> Vec<T> {
            own.iter().chain(other).unique().cloned().collect()
        }
        for entrance in &other.entrances {
            self.note(entrance.module, entrance.thread, || entrance.door);
        }
        self.loaded = merged(&self.loaded, &other.loaded);
        self.interpreters = merged(&self.interpreters, &other.interpreters);
        self.closed = merged(&self.closed, &other.closed);
    }
}

impl Watch {
    fn number_of(&self, tid: Pid) -> usize {
        let position = self.threads.iter().rposition(|&known| known == tid);
        position.map_or(0, |index| index + 1)
    }
}

impl Observer for CensusTaker<'_> {
    fn on_exec(&mut self, family: &mut Family, process: Pid) {
        self.watches.remove(&process);
        let program = format!("/proc/{process}/exe");
        let is_privileged = std::fs::metadata(&program).map_or(true, |file| {
            file.mode() & (libc::S_ISUID | libc::S_ISGID) != 0
        });
        if is_privileged || family.processes[&process].scratch.is_none() {
            let name = std::fs::read_link(program)
                .map(file_name)
                .or_else(|_| std::fs::read_to_string(format!("/proc/{process}/comm")));
            let name = name.unwrap_or_default().trim_end().to_owned();
            self.census.closed.push(name);
        }
    }

    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {
        let (tid, process) = (parent.tid(), family.threads[&child].process);
        if !self.watches.contains_key(&process) {
            let libraries = family.space(tid).modules().to_vec();
            self.watch(family, tid, &libraries);
        }
        let watch = self.watches.entry(process).or_default();
        watch.threads.push(child);
        if watch.renewals >= MOST_RENEWALS {
            return;
        }
        watch.renewals += u32::from(!watch.used_up.is_empty());
        family.space(tid).set(Owner::Door, watch.used_up.drain(..));
        // It entered these before anything was watched.
        let thread = watch.number_of(tid);
        for (module, _) in RawStack::take(parent, family.space(tid)).tested_frames() {
            if self.counts(module) {
                self.census.note(module, thread, || None);
            }
        }
    }

    fn on_end(&mut self, tid: Pid) {
        self.watches.remove(&tid);
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        for library in &change.added {
            if !self.census.loaded.contains(&library.module) {
                self.census.loaded.push(library.module);
            }
        }
        let tid = thread.tid();
        if let Some(watch) = self.watches.get_mut(&family.threads[&tid].process) {
            let is_gone = |entry: u64| change.removed.iter().any(|gone| gone.contains(entry));
            watch.used_up.retain(|&entry| !is_gone(entry));
            self.watch(family, tid, &change.added);
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if !hit.owners.has(Owner::Door) || !family.has_own_space(hit.process) {
            return Reaction::Pass;
        }
        let (space, entry) = (family.space(hit.tid), hit.registers.pc());
        space.clear(Owner::Door, entry);
        if let (Some(watch), Some(library)) =
            (self.watches.get_mut(&hit.process), space.module_at(entry))
        {
            let thread = watch.number_of(hit.tid);
            if thread == 0 {
                watch.used_up.push(entry);
            }
            self.census.note(library.module, thread, || {
                Some(Marked::around(library, entry).first()?.site())
            });
        }
        Reaction::News
    }
}
