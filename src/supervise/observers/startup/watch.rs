//! The breakpoints that record one process's start-up: its hooks, and the calls that are under way.

use fnv::FnvHashMap;
use nix::unistd::Pid;

use super::hooks::{Detail, FILE_OPENERS, Hook, hooks_in};
use crate::elf::{Mapped, Module};
use crate::space::{AddressSpace, Owner};
use crate::startup::Runtime;

/// A program may look variables up in its inner loop. A copy of NVTX starts soon after its library
/// has loaded, if at all, so each load allows this many more stops.
const LOOKUPS_AFTER_A_LOAD: u32 = 1000;

#[derive(Clone)]
struct OpenCall {
    tid: Pid,
    /// Its position among the process's events.
    event: usize,
    returns_to: u64,
    /// Where its return address is.
    frame: u64,
}

#[derive(Clone, Default)]
pub struct StartupWatch {
    /// The process's position in the history.
    pub image: usize,
    /// Whether the program and the loader themselves have been seen.
    pub has_started: bool,
    hooks: FnvHashMap<u64, Hook>,
    open_calls: Vec<OpenCall>,
    lookups_left: u32,
    /// The library whose code started each thread.
    pub starters: FnvHashMap<Pid, &'static Module>,
}

impl StartupWatch {
    pub fn new(image: usize) -> Self {
        Self {
            image,
            ..Self::default()
        }
    }

    /// The copy for a forked child, whose one thread carries on as `parent` would.
    pub fn fork(&self, image: usize, parent: Pid, child: Pid) -> Self {
        let mut copy = self.clone();
        copy.image = image;
        copy.open_calls.retain(|call| call.tid == parent);
        for call in &mut copy.open_calls {
            call.tid = child;
        }
        copy
    }

    pub fn hook_at(&self, address: u64) -> Option<Hook> {
        self.hooks.get(&address).copied()
    }

    pub fn add_libraries(&mut self, space: &mut AddressSpace, added: &[Mapped], detail: Detail) {
        let mut addresses = Vec::new();
        for library in added {
            for &(offset, hook) in hooks_in(library.module) {
                if hook.is_part_of(detail) {
                    self.hooks.entry(library.bias + offset).or_insert(hook);
                    addresses.push(library.bias + offset);
                }
            }
        }
        if self.lookups_left == 0 {
            addresses.extend(self.addresses_of(|hook| hook == Hook::GetVariable));
        }
        self.lookups_left = LOOKUPS_AFTER_A_LOAD;
        space.set(Owner::StartUpCall, addresses);
    }

    pub fn remove_library(&mut self, library: Mapped) {
        self.hooks.retain(|&address, _| !library.contains(address));
    }

    /// For a function that is known only by a pointer to it.
    pub fn add_hook(&mut self, space: &mut AddressSpace, address: u64, hook: Hook) {
        let is_code = space
            .module_at(address)
            .is_some_and(|library| !library.module.code_at(address - library.bias).is_empty());
        if is_code {
            self.hooks.entry(address).or_insert(hook);
            space.set(Owner::StartUpCall, [address]);
        }
    }

    pub fn watch_files(&mut self, space: &mut AddressSpace) {
        for (name, hook) in FILE_OPENERS {
            for address in Vec::from_iter(space.c_functions(name)) {
                self.add_hook(space, address, hook);
            }
        }
    }

    pub fn count_lookup(&mut self, space: &mut AddressSpace, address: u64) {
        self.lookups_left = self.lookups_left.saturating_sub(1);
        if self.lookups_left == 0 {
            space.clear(Owner::StartUpCall, address);
        }
    }

    /// Lets a runtime that has started run at full speed.
    pub fn stop_watching(&self, space: &mut AddressSpace, runtime: Runtime, library: &Module) {
        for address in self.functions_of(space, runtime, library) {
            space.clear(Owner::StartUpCall, address);
        }
    }

    pub fn watch_again(&self, space: &mut AddressSpace, runtime: Runtime, library: &Module) {
        let functions = self.functions_of(space, runtime, library);
        space.set(Owner::StartUpCall, functions);
    }

    fn functions_of(&self, space: &AddressSpace, runtime: Runtime, library: &Module) -> Vec<u64> {
        let mut modules = space.modules().iter();
        let Some(mapped) = modules.find(|mapped| mapped.module == library) else {
            return Vec::new();
        };
        let mut functions =
            self.addresses_of(|hook| matches!(hook, Hook::Api(own, _) if own == runtime));
        functions.retain(|&address| mapped.contains(address));
        functions
    }

    fn addresses_of(&self, is_wanted: impl Fn(Hook) -> bool) -> Vec<u64> {
        let wanted = self.hooks.iter().filter(|&(_, &hook)| is_wanted(hook));
        wanted.map(|(&address, _)| address).collect()
    }

    /// The events of the calls that a thread is in, innermost first.
    pub fn calls_of(&self, tid: Pid) -> impl Iterator<Item = usize> {
        let own = self.open_calls.iter().filter(move |call| call.tid == tid);
        own.map(|call| call.event).rev()
    }

    /// A thread has entered a function, whose return address is at `frame`.
    pub fn open_call(&mut self, space: &mut AddressSpace, tid: Pid, event: usize, frame: u64) {
        let Some(returns_to) = space.memory.word(frame) else {
            return;
        };
        space.set(Owner::StartUpReturn, [returns_to]);
        self.open_calls.push(OpenCall {
            tid,
            event,
            returns_to,
            frame,
        });
    }

    /// Drops the calls that an exception or a `longjmp` has left, which no longer have their
    /// return address on the stack.
    pub fn forget_abandoned_calls(&mut self, space: &AddressSpace, tid: Pid) {
        self.open_calls.retain(|call| {
            call.tid != tid || space.memory.word(call.frame) == Some(call.returns_to)
        });
    }

    /// Gives the events of the calls that return here: several, if one ended in a jump to the next.
    pub fn close_calls(&mut self, tid: Pid, address: u64, stack_pointer: u64) -> Vec<usize> {
        let returning = self.open_calls.extract_if(.., |call| {
            (call.tid, call.returns_to) == (tid, address) && call.frame + 8 == stack_pointer
        });
        returning.map(|call| call.event).collect()
    }

    pub fn awaits_return_to(&self, address: u64) -> bool {
        self.open_calls
            .iter()
            .any(|call| call.returns_to == address)
    }
}
