//! Watches which libraries each process loads, and at whose request.
//!
//! The loader calls an empty function, meant for debuggers, whenever its list changes. A
//! breakpoint there needs nothing in the process's environment, which a program may clear.

use std::collections::BTreeMap;

use nix::unistd::Pid;

use super::breakpoints::Memory;
use super::stacks::RawStack;
use crate::arch::{BREAKPOINT, Registers};
use crate::elf::{self, Mapped, Module, file_name};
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
        let environment = process.as_ref().and_then(|process| process.environ().ok()).unwrap_or_default();
        let variables = environment
            .iter()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()));
        let program = process.and_then(|process| process.exe().ok()).unwrap_or_default().display().to_string();
        let live = elf::mapped(pid);
        let hook = live.iter().find_map(Mapped::loader_hook);
        if let (Some(hook), Ok(memory)) = (hook, Memory::of(pid)) {
            memory.write(hook, &[BREAKPOINT]);
        }
        let variables = variables.filter(|(name, _)| matters(name)).collect();
        self.0.push(ProcessLoads { pid, program, variables, inherited: None, loads: Vec::new(), hook, live });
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
        let Some(image) = self.current(process).filter(|image| image.hook == Some(registers.breakpoint_address()))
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
        for load in self
            .loads
            .iter_mut()
            .filter(|load| !self.live.iter().any(|mapped| std::ptr::eq(mapped.module, load.module)))
        {
            load.unloaded_before.get_or_insert(next);
        }
        let new: Vec<&'static Module> =
            self.live.iter().filter(|mapped| !before.contains(mapped)).map(|mapped| mapped.module).collect();
        if new.is_empty() {
            return;
        }
        let caller = RawStack::take(tid, &self.live, String::new(), String::new());
        let opener = caller.culprit().map(|(module, _)| module);
        // The loader announces a `dlopen` twice: with the library itself, then with its dependencies.
        let requesters = before.iter().rev().map(|mapped| mapped.module).filter(|module| module.label == self.program);
        let recent = self.loads.last().map(|load| load.module);
        let requesters: Vec<(&'static Module, Vec<String>)> =
            requesters.chain(recent).chain(new.iter().copied()).map(|module| (module, module.elf.needed())).collect();
        let preloaded: Vec<&str> = preloads(self.variables.get("LD_PRELOAD").map_or("", String::as_str)).collect();
        let first_new = self.loads.len();
        let mut loads = Vec::new();
        for module in new {
            let names = [module.elf.soname().unwrap_or_default(), module.name(), module.label.clone()];
            let is_it = |entry: &&str| {
                names.iter().any(|name| name == entry)
                    || std::fs::canonicalize(entry).is_ok_and(|path| path == module.elf.path)
            };
            let is_needed = |needed: &String| names.contains(needed) && !self.is_live(needed, first_new);
            let origin = match requesters.iter().find(|(_, needed)| needed.iter().any(is_needed)) {
                _ if first_new == 0 && preloaded.iter().any(is_it) => Origin::Preloaded,
                Some(&(requester, _)) => Origin::NeededBy(requester),
                None => Origin::OpenedBy(opener),
            };
            loads.push(Load { module, origin, unloaded_before: None, at: crate::journal::now() });
        }
        self.loads.extend(loads);
    }

    /// Whether one of the first `count` loads still answers to `soname`, so that nobody needs another.
    fn is_live(&self, soname: &str, count: usize) -> bool {
        let mut live = self.loads[..count].iter().filter(|load| load.unloaded_before.is_none());
        live.any(|load| load.module.elf.soname().unwrap_or_else(|| file_name(&load.module.label)) == soname)
    }
}
