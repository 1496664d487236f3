//! One process's address space: its memory, its libraries, and the breakpoints in them.

mod breakpoints;

use nix::unistd::Pid;

pub use breakpoints::{Owner, Owners};

use crate::arch::{Detour, LONGEST_INSTRUCTION, Registers, Split};
use crate::elf::{self, Mapped};
use crate::inspect::Memory;
use crate::tracee::{Stopped, Tracer, Workbench};
use breakpoints::Breakpoints;

pub struct AddressSpace {
    pub memory: Memory,
    /// The process's very first instructions, which never run again and so can be borrowed.
    scratch: u64,
    modules: Vec<Mapped>,
    breakpoints: Breakpoints,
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
            scratch,
            modules: Vec::new(),
            breakpoints: Breakpoints::default(),
        }
    }

    /// The copy that a forked child has.
    pub fn fork(&self, child: Pid) -> Self {
        Self {
            memory: Memory::of(child),
            scratch: self.scratch,
            modules: self.modules.clone(),
            breakpoints: self.breakpoints.clone(),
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
        let before = std::mem::replace(&mut self.modules, elf::mapped(tid));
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
        }
        change
    }

    /// Has the loader stop whenever its list of libraries changes. That needs nothing in the
    /// process's environment, which a program may clear.
    pub fn hook_loader(&mut self) {
        let hook = self.modules.iter().find_map(Mapped::loader_hook);
        self.set(Owner::Loader, hook);
    }

    pub fn set(&mut self, owner: Owner, addresses: impl IntoIterator<Item = u64>) {
        let addresses = addresses.into_iter().collect();
        self.breakpoints.set(&self.memory, owner, addresses);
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
        let mut code = self.memory.read(address, LONGEST_INSTRUCTION)?;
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
            Detour::Emulated { registers, pushed } => {
                if let Some((address, word)) = pushed {
                    self.memory.write(address, &word.to_ne_bytes())?;
                }
                Some(registers)
            }
            Detour::Copied(excursion) => self.workbench(tracer, thread).run(&excursion),
        }
    }
}
