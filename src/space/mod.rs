//! One process's address space: its memory, its libraries, and the breakpoints in them.

mod breakpoints;
mod restartable;

use nix::unistd::Pid;

pub use breakpoints::{Owner, Owners};

use crate::arch::{Detour, LONGEST_INSTRUCTION, Registers, Split};
use crate::elf::{Mapped, MappedLibraries};
use crate::inspect::{self, Memory};
use crate::lapses::{self, Lapse};
use crate::tracee::{Stopped, Tracer, Workbench};
use breakpoints::Breakpoints;
use restartable::Sequences;

const WORD: u64 = 8;

pub struct AddressSpace {
    pub memory: Memory,
    libraries: MappedLibraries,
    /// The process's very first instructions, which never run again and so can be borrowed.
    scratch: u64,
    modules: Vec<Mapped>,
    /// At its last stop, the loader was in the middle of a change.
    was_loader_busy: bool,
    breakpoints: Breakpoints,
    sequences: Sequences,
}

/// The libraries that have come and gone since the last look.
#[derive(Default)]
pub struct Change {
    pub added: Vec<Mapped>,
    pub removed: Vec<Mapped>,
}

impl AddressSpace {
    /// It knows of no library until it is refreshed.
    pub fn new(tid: Pid, scratch: u64) -> Self {
        Self {
            memory: Memory::of(tid),
            libraries: MappedLibraries::of(tid),
            scratch,
            modules: Vec::new(),
            was_loader_busy: false,
            breakpoints: Breakpoints::default(),
            sequences: Sequences::default(),
        }
    }

    /// The copy that a forked child has.
    pub fn fork(&self, child: Pid) -> Self {
        Self {
            memory: Memory::of(child),
            libraries: self.libraries.fork(child),
            scratch: self.scratch,
            modules: self.modules.clone(),
            was_loader_busy: self.was_loader_busy,
            breakpoints: self.breakpoints.clone(),
            sequences: self.sequences.clone(),
        }
    }

    /// The same memory, with no breakpoints known, and no libraries until it is refreshed.
    pub fn another_view(&self) -> Self {
        Self {
            memory: self.memory.clone(),
            libraries: self.libraries.clone(),
            scratch: self.scratch,
            modules: Vec::new(),
            was_loader_busy: false,
            breakpoints: Breakpoints::default(),
            sequences: Sequences::default(),
        }
    }

    pub fn modules(&self) -> &[Mapped] {
        &self.modules
    }

    pub fn module_at(&self, address: u64) -> Option<Mapped> {
        self.modules
            .iter()
            .find(|mapped| mapped.contains(address))
            .copied()
    }

    /// Each definition that the C library has of a function.
    pub fn c_functions(&self, name: &str) -> impl Iterator<Item = u64> {
        self.modules
            .iter()
            .filter_map(move |mapped| mapped.c_function(name))
    }

    /// The loader's `struct r_debug`, which leads to the libraries in load order.
    pub fn loader_state(&self) -> Option<u64> {
        let loader = self
            .modules
            .iter()
            .find(|mapped| mapped.module.is_loader())?;
        match loader.module.is_musl() {
            true => self.memory.word(loader.export("_dl_debug_addr")?),
            false => loader.export("_r_debug"),
        }
    }

    /// The loader has stopped at its hook. Says whether it has only begun a change, and so will stop
    /// again before any new library starts. Never twice in a row, since a program that names
    /// `_r_debug` may have moved it, and left a stale one behind.
    pub fn loader_begins_change(&mut self) -> bool {
        const STATE: u64 = 24;
        const CONSISTENT: [u8; 4] = [0; 4];
        let state = self
            .loader_state()
            .and_then(|debug| self.memory.read(debug + STATE, CONSISTENT.len()));
        let is_busy = state.is_some_and(|state| state != CONSISTENT);
        !std::mem::replace(&mut self.was_loader_busy, is_busy) && is_busy
    }

    /// The address of a site, if its library is loaded. A breakpoint inside an instruction would
    /// crash the library, so an offset that somebody may have edited is not trusted.
    pub fn site(&self, build_id: &str, offset: u64) -> Option<u64> {
        let library = self.modules.iter().find(|mapped| {
            let module = mapped.module;
            !module.is_regtest && module.build_id() == build_id && module.has_site(offset)
        })?;
        Some(library.bias + offset)
    }

    /// Reads the list of libraries again, through the live thread `tid`.
    pub fn refresh(&mut self, tid: Pid) -> Change {
        let Some(modules) = self.libraries.look(tid, &self.memory) else {
            return Change::default();
        };
        let before = std::mem::replace(&mut self.modules, modules);
        let missing_from = |these: &[Mapped], others: &[Mapped]| -> Vec<Mapped> {
            let missing = these.iter().filter(|mapped| !others.contains(mapped));
            missing.copied().collect()
        };
        let change = Change {
            added: missing_from(&self.modules, &before),
            removed: missing_from(&before, &self.modules),
        };
        for gone in &change.removed {
            self.breakpoints.forget(|address| gone.contains(address));
            self.sequences.forget(|address| gone.contains(address));
        }
        change
    }

    /// Has the loader stop whenever its list of libraries changes. That needs nothing in the
    /// process's environment, which a program may clear.
    pub fn hook_loader(&mut self) {
        let hook = self.modules.iter().find_map(Mapped::loader_hook);
        self.set(Owner::Loader, hook);
        let mut modules = self.modules.iter().map(|mapped| mapped.module);
        if let (None, Some(program)) = (
            hook,
            modules.find(|module| module.is_program() && !module.is_static()),
        ) {
            lapses::note(Lapse::UnknownLoader(program.name()));
        }
    }

    pub fn set(&mut self, owner: Owner, addresses: impl IntoIterator<Item = u64>) {
        let addresses = addresses
            .into_iter()
            .filter(|&address| !self.sequences.contain(address));
        self.breakpoints
            .set(&self.memory, owner, addresses.collect());
    }

    /// A breakpoint stays for as long as it has any owner.
    pub fn clear(&mut self, owner: Owner, address: u64) {
        self.breakpoints.clear(&self.memory, owner.into(), address);
    }

    pub fn clear_each(&mut self, owner: Owner, addresses: Vec<u64>) {
        self.breakpoints
            .clear_each(&self.memory, owner.into(), addresses);
    }

    pub fn clear_all(&mut self, owners: Owners) {
        self.breakpoints.clear_all(&self.memory, owners);
    }

    /// Who wants to hear of a hit at `address`; `None` if no breakpoint of ours was ever there.
    pub fn owners(&self, address: u64) -> Option<Owners> {
        self.breakpoints.owners(address)
    }

    /// Takes away a breakpoint that nobody owns, as a fork can leave behind.
    pub fn clear_stray(&mut self, address: u64) {
        self.breakpoints.restore_if_unowned(&self.memory, address);
    }

    /// The instruction at `address`, and perhaps more, as it is without our breakpoints.
    pub fn code(&self, address: u64) -> Option<Vec<u8>> {
        let mut code = self.memory.read_code(address, LONGEST_INSTRUCTION)?;
        self.breakpoints.hide(address, &mut code);
        Some(code)
    }

    pub fn workbench<'a>(&'a self, tracer: &'a mut Tracer, thread: &'a Stopped) -> Workbench<'a> {
        Workbench {
            tracer,
            thread,
            memory: &self.memory,
            scratch: self.scratch,
        }
    }

    /// Whether the kernel will have the thread start a sequence again, since it was stopped inside.
    pub fn will_restart(&self, thread: &Stopped, registers: &Registers) -> bool {
        self.sequences
            .around(thread, registers, &self.memory)
            .is_some()
    }

    /// Takes all breakpoints out of the restartable sequence that the thread is in, for good, since
    /// it would never get past one. Says whether it is in one.
    pub fn keep_out_of_sequence(&mut self, thread: &Stopped, registers: &Registers) -> bool {
        let Some(sequence) = self.sequences.around(thread, registers, &self.memory) else {
            return false;
        };
        self.breakpoints
            .clear_each(&self.memory, Owners::ALL, sequence.clone().collect());
        if let Some(library) = self.module_at(sequence.start) {
            lapses::note(Lapse::Restartable(library.module.name()));
        }
        self.sequences.add(sequence);
        true
    }

    /// Takes a thread past the breakpoint at its pc, if there still is one, and gives the registers
    /// with which it is to go on.
    pub fn step_over(
        &mut self,
        tracer: &mut Tracer,
        thread: &Stopped,
        registers: Registers,
    ) -> Registers {
        let address = registers.pc();
        if self.owners(address).is_none_or(Owners::is_empty) {
            return registers;
        }
        self.detour(tracer, thread, registers).unwrap_or_else(|| {
            // It faults, or cannot be moved, so it must run in its own place.
            log::trace!("giving up the breakpoint at {address:#x}");
            self.breakpoints.clear(&self.memory, Owners::ALL, address);
            registers
        })
    }

    /// Finishes the instruction at the thread's pc as if it had read the value `old`, and gives the
    /// registers with which the thread is to go on.
    pub fn finish_split(
        &self,
        tracer: &mut Tracer,
        thread: &Stopped,
        split: &Split,
        old: &[u8],
    ) -> Option<Registers> {
        self.memory.write(split.spare_address(), old)?;
        let after = self
            .workbench(tracer, thread)
            .run(&split.excursion(self.scratch)?)?;
        let new = self.memory.read(split.spare_address(), old.len())?;
        self.memory.write(split.address, &new)?;
        Some(after)
    }

    fn detour(
        &self,
        tracer: &mut Tracer,
        thread: &Stopped,
        registers: Registers,
    ) -> Option<Registers> {
        let code = self.code(registers.pc())?;
        let read = |address: u64| self.memory.word(address);
        match Detour::plan(&code, registers, self.scratch, read)? {
            Detour::Emulated {
                registers: after,
                pushed,
            } => {
                match pushed {
                    Some((address, word)) => self.push_return_address(thread, address, word)?,
                    None if after.stack_pointer() > registers.stack_pointer() => {
                        pop_shadow_stack(thread)
                    }
                    None => {}
                }
                Some(after)
            }
            Detour::Copied(excursion) => {
                let after = self.workbench(tracer, thread).run(&excursion);
                if after.is_none() && inspect::survives(thread.tid(), libc::SIGSEGV) {
                    lapses::note(Lapse::HandledFault(
                        self.module_at(registers.pc())?.module.name(),
                    ));
                }
                after
            }
        }
    }

    /// Does what a call would, for which the thread's stack pointer is to be `address`.
    pub fn push_return_address(&self, thread: &Stopped, address: u64, word: u64) -> Option<()> {
        self.memory.write(address, &word.to_ne_bytes())?;
        if let Some(top) = thread.shadow_stack_pointer() {
            self.memory.write(top - WORD, &word.to_ne_bytes())?;
            thread.set_shadow_stack_pointer(top - WORD);
        }
        Some(())
    }
}

fn pop_shadow_stack(thread: &Stopped) {
    if let Some(top) = thread.shadow_stack_pointer() {
        thread.set_shadow_stack_pointer(top + WORD);
    }
}
