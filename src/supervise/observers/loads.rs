//! Records which libraries each process loads, and at whose request.

use std::collections::BTreeMap;

use nix::unistd::Pid;

use super::Observer;
use crate::elf::{Mapped, Module};
use crate::environment::{matters, preloads};
use crate::space::{AddressSpace, Change};
use crate::supervise::family::Family;
use crate::supervise::stacks::RawStack;
use crate::tracee::Stopped;

/// One program image: a process from its `exec` to its end or its next `exec`.
#[derive(Clone)]
pub struct ProcessLoads {
    pub pid: Pid,
    pub program: String,
    /// Only those that bear on loading and profiling.
    pub variables: BTreeMap<String, String>,
    /// It is a fork, and these many of its loads are its parent's.
    pub inherited: Option<usize>,
    pub loads: Vec<Load>,
    /// Whether the program and the loader themselves have been seen.
    has_started: bool,
}

#[derive(Clone)]
pub struct Load {
    pub module: &'static Module,
    pub origin: Origin,
    /// When it went, as a position in the process's list of loads.
    pub unloaded_before: Option<usize>,
    pub at: u64,
}

#[derive(Clone)]
pub enum Origin {
    Preloaded,
    NeededBy(&'static Module),
    /// With `dlopen`, from code in this module.
    OpenedBy(Option<&'static Module>),
}

#[derive(Default)]
pub struct Loads(pub Vec<ProcessLoads>);

impl Loads {
    fn current(&mut self, process: Pid) -> Option<&mut ProcessLoads> {
        self.0.iter_mut().rfind(|image| image.pid == process)
    }
}

impl Observer for Loads {
    fn on_exec(&mut self, _: &mut Family, pid: Pid) {
        let Ok(process) = procfs::process::Process::new(pid.as_raw()) else {
            return;
        };
        let mut variables = BTreeMap::new();
        for (name, value) in process.environ().unwrap_or_default() {
            let name = name.to_string_lossy().into_owned();
            if matters(&name) {
                variables.insert(name, value.to_string_lossy().into_owned());
            }
        }
        self.0.push(ProcessLoads {
            pid,
            program: process.exe().unwrap_or_default().display().to_string(),
            variables,
            inherited: None,
            loads: Vec::new(),
            has_started: false,
        });
    }

    fn on_fork(&mut self, parent: Pid, child: Pid) {
        if let Some(parent) = self.current(parent) {
            let copy = ProcessLoads {
                pid: child,
                inherited: Some(parent.loads.len()),
                ..parent.clone()
            };
            self.0.push(copy);
        }
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        let Some(image) = self.current(family.threads[&thread.tid()].process) else {
            return;
        };
        if !image.has_started {
            image.has_started = true;
            return;
        }
        image.note_unloads(&change.removed);
        if !change.added.is_empty() {
            image.note_loads(family.space(thread.tid()), thread, &change.added);
        }
    }
}

impl ProcessLoads {
    pub fn has_loaded(&self, entry: &str) -> bool {
        self.loads.iter().any(|load| load.module.answers_to(entry))
    }

    fn note_unloads(&mut self, removed: &[Mapped]) {
        let next = self.loads.len();
        for load in &mut self.loads {
            if removed
                .iter()
                .any(|gone| std::ptr::eq(gone.module, load.module))
            {
                load.unloaded_before.get_or_insert(next);
            }
        }
    }

    fn note_loads(&mut self, space: &AddressSpace, thread: &Stopped, added: &[Mapped]) {
        let order = load_order(space);
        let mut added = added.to_vec();
        added.sort_by_key(|mapped| order.iter().position(|&bias| bias == mapped.bias));
        let wanted = self.wanted(space, &added);
        let opener = RawStack::take(thread, space).culprit();
        let preload = match self.variables.get("LD_PRELOAD") {
            Some(list) if self.loads.is_empty() => list.clone(),
            _ => String::new(),
        };
        for Mapped { module, .. } in added {
            let origin = if preloads(&preload).any(|entry| module.answers_to(entry)) {
                Origin::Preloaded
            } else if let Some((by, _)) = wanted.iter().find(|(_, name)| module.answers_to(name)) {
                Origin::NeededBy(by)
            } else {
                Origin::OpenedBy(opener.map(|(module, _)| module))
            };
            self.loads.push(Load {
                module,
                origin,
                unloaded_before: None,
                at: crate::journal::now(),
            });
        }
    }

    /// The dependencies that were not met before `added` came, each with who needs it.
    fn wanted(&self, space: &AddressSpace, added: &[Mapped]) -> Vec<(&'static Module, String)> {
        let earlier: Vec<&'static Module> = (space.modules().iter())
            .filter(|mapped| !added.contains(mapped))
            .map(|mapped| mapped.module)
            .collect();
        // The loader may announce a `dlopen` twice: with the library itself, then with its dependencies.
        let first = match self.loads.last() {
            Some(load) => Some(load.module),
            None => earlier
                .iter()
                .copied()
                .find(|module| module.label == self.program),
        };
        let mut wanted = Vec::new();
        for requester in first
            .into_iter()
            .chain(added.iter().map(|mapped| mapped.module))
        {
            for name in requester.elf.needed() {
                if !earlier.iter().any(|module| module.answers_to(&name)) {
                    wanted.push((requester, name));
                }
            }
        }
        wanted
    }
}

/// The bias of each library in the loader's list, whose order decides who shadows whom.
fn load_order(space: &AddressSpace) -> Vec<u64> {
    const FIRST_LINK: u64 = 8;
    const NEXT_LINK: u64 = 24;
    let state = space.modules().iter().find_map(Mapped::loader_state);
    let first = state.and_then(|state| space.memory.word(state + FIRST_LINK));
    std::iter::successors(first, |link| space.memory.word(link + NEXT_LINK))
        .take(2 * space.modules().len() + 8)
        .filter_map(|link| space.memory.word(link))
        .collect()
}
