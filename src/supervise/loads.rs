//! Watches which libraries each process loads, and at whose request.
//!
//! The loader calls an empty function, meant for debuggers, whenever its list changes. A
//! breakpoint there needs nothing in the process's environment, which a program may clear.

use std::collections::BTreeMap;

use nix::unistd::Pid;

use super::breakpoints::Memory;
use super::stacks::RawStack;
use super::threads::read_memory;
use crate::arch::{BREAKPOINT, Registers};
use crate::elf::{self, Mapped, Module};
use crate::environment::{matters, preloads};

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
    hook: Option<u64>,
    live: Vec<Mapped>,
}

#[derive(Clone)]
pub struct Load {
    pub module: &'static Module,
    pub origin: Origin,
    /// When it came and went, as positions in the process's list of loads.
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

    /// Call it while the process is stopped just after `exec`.
    pub fn on_exec(&mut self, pid: Pid) {
        let process = procfs::process::Process::new(pid.as_raw()).ok();
        let environment = process
            .as_ref()
            .and_then(|process| process.environ().ok())
            .unwrap_or_default();
        let variables = environment.iter().map(|(name, value)| {
            (
                name.to_string_lossy().into_owned(),
                value.to_string_lossy().into_owned(),
            )
        });
        let program = process
            .and_then(|process| process.exe().ok())
            .unwrap_or_default()
            .display()
            .to_string();
        let live = elf::mapped(pid);
        let hook = live.iter().find_map(Mapped::loader_hook);
        if let (Some(hook), Ok(memory)) = (hook, Memory::of(pid)) {
            memory.write(hook, &[BREAKPOINT]);
        }
        let variables = variables.filter(|(name, _)| matters(name)).collect();
        self.0.push(ProcessLoads {
            pid,
            program,
            variables,
            inherited: None,
            loads: Vec::new(),
            hook,
            live,
        });
    }

    pub fn on_fork(&mut self, parent: Pid, pid: Pid) {
        let copy = self.current(parent).map(|parent| ProcessLoads {
            pid,
            inherited: Some(parent.loads.len()),
            ..parent.clone()
        });
        self.0.extend(copy);
    }

    /// Deals with a thread that hit a breakpoint. False if it is not ours.
    pub fn on_breakpoint(&mut self, tid: Pid, process: Pid, registers: Registers) -> bool {
        let Some(image) = self
            .current(process)
            .filter(|image| image.hook == Some(registers.breakpoint_address()))
        else {
            return false;
        };
        let _ = registers.return_at_once(tid);
        image.refresh(tid);
        true
    }
}

impl ProcessLoads {
    fn refresh(&mut self, tid: Pid) {
        let before = std::mem::replace(&mut self.live, elf::mapped(tid));
        let next = self.loads.len();
        for load in self.loads.iter_mut().filter(|load| {
            !self
                .live
                .iter()
                .any(|mapped| std::ptr::eq(mapped.module, load.module))
        }) {
            load.unloaded_before.get_or_insert(next);
        }
        let mut new: Vec<Mapped> = self
            .live
            .iter()
            .copied()
            .filter(|mapped| !before.contains(mapped))
            .collect();
        if new.is_empty() {
            return;
        }
        let order = self.load_order(tid);
        new.sort_by_key(|mapped| order.iter().position(|&bias| bias == mapped.bias));
        let opener = RawStack::take(tid, &self.live, String::new(), String::new())
            .culprit()
            .map(|(module, _)| module);
        let program = before
            .iter()
            .map(|mapped| mapped.module)
            .find(|module| module.label == self.program);
        // The loader may announce a `dlopen` twice: with the library itself, then with its dependencies.
        let requesters = if next == 0 {
            program
        } else {
            self.loads.last().map(|load| load.module)
        }
        .into_iter()
        .chain(new.iter().map(|mapped| mapped.module));
        let mut wanted: Vec<(&'static Module, String)> = requesters
            .flat_map(|module| {
                module
                    .elf
                    .needed()
                    .into_iter()
                    .map(move |name| (module, name))
            })
            .collect();
        wanted.retain(|(_, name)| !before.iter().any(|mapped| mapped.module.answers_to(name)));

        let preload = self
            .variables
            .get("LD_PRELOAD")
            .filter(|_| next == 0)
            .cloned()
            .unwrap_or_default();
        for Mapped { module, .. } in new {
            let origin = match wanted.iter().find(|(_, name)| module.answers_to(name)) {
                _ if preloads(&preload).any(|entry| module.answers_to(entry)) => Origin::Preloaded,
                Some(&(requester, _)) => Origin::NeededBy(requester),
                None => Origin::OpenedBy(opener),
            };
            self.loads.push(Load {
                module,
                origin,
                unloaded_before: None,
                at: crate::journal::now(),
            });
        }
    }

    /// The bias of each library in the loader's list, whose order decides who shadows whom.
    fn load_order(&self, tid: Pid) -> Vec<u64> {
        const FIRST_LINK: u64 = 8;
        const NEXT_LINK: u64 = 24;
        let word = |address: u64| {
            Some(u64::from_ne_bytes(
                *read_memory(tid, address, 8)?.first_chunk()?,
            ))
        };
        let first = self
            .live
            .iter()
            .find_map(Mapped::loader_state)
            .and_then(|state| word(state + FIRST_LINK));
        std::iter::successors(first, |link| word(link + NEXT_LINK))
            .take(2 * self.live.len() + 8)
            .filter_map(word)
            .collect()
    }
}
