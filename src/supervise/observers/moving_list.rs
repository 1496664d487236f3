//! Makes `setenv` move the list of variables under a thread that is held with it.
//!
//! Whether `realloc` moves the list, and whether the old one is then overwritten, depends on how
//! many variables there are. An allocator may always give more than it is asked for, so the list is
//! made large enough to have a mapping of its own. One that outgrows that is unmapped.
//!
//! Since 2.41, glibc frees no such list. What an older one would have done is then noted.

use fnv::{FnvHashMap, FnvHashSet};
use nix::unistd::Pid;

use super::{Hit, Observer, Reaction};
use crate::note::Note;
use crate::space::{AddressSpace, Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::record::variable_list;
use crate::supervise::stacks::RawStack;
use crate::tracee::Stopped;

/// glibc maps a block above 32 MiB by itself, however it is tuned. Only one page of it is used.
const OWN_MAPPING: u64 = 33 << 20;
/// Too large for any gap beside that mapping.
const OUTGROWN: u64 = 4 * OWN_MAPPING;

pub struct MovingList {
    holds: usize,
    /// How many holds have caught a thread in each process.
    catches: FnvHashMap<Pid, usize>,
    /// The threads that have entered `setenv` or `putenv`, and not `realloc` since.
    setters: FnvHashSet<Pid>,
    /// The processes that have added a variable, and so no longer have the list that they began with.
    copiers: FnvHashSet<Pid>,
    /// The thread that was held last, and where.
    reader: Option<(Pid, Option<String>)>,
    pub older_glibc_note: Option<Note>,
}

fn whereabouts(space: &AddressSpace, hit: &Hit) -> Option<String> {
    RawStack::unwind(hit.registers, space, &[]).whereabouts()
}

/// The variable that a thread at the start of `setenv` or `putenv` is to add, unless it is there.
fn new_variable(space: &AddressSpace, hit: &Hit) -> Option<String> {
    let name_at = |address: u64| Some(space.memory.text(address)?.split('=').next()?.to_owned());
    let name = name_at(hit.registers.argument(0))?;
    let slots = variable_list(space)?.step_by(8);
    let mut names = slots.filter_map(|slot| name_at(space.memory.word(slot)?));
    names.all(|other| other != name).then_some(name)
}

impl MovingList {
    pub fn new(holds: usize) -> Self {
        Self {
            holds,
            catches: FnvHashMap::default(),
            setters: FnvHashSet::default(),
            copiers: FnvHashSet::default(),
            reader: None,
            older_glibc_note: None,
        }
    }

    fn note_older_glibc(&mut self, family: &mut Family, hit: &Hit) -> Option<()> {
        let variable = new_variable(family.space(hit.tid), hit)?;
        let has_own_list = !self.copiers.insert(hit.process);
        let (tid, reader) = self.reader.clone()?;
        let is_under_reader = family
            .threads
            .get(&tid)
            .is_some_and(|thread| thread.is_parked() && thread.process == hit.process);
        if has_own_list && is_under_reader && self.catches.get(&hit.process) >= Some(&self.holds) {
            self.older_glibc_note = Some(Note::CrashesOnOlderGlibc {
                variable,
                setter: whereabouts(family.space(hit.tid), hit)?,
                reader: reader?,
            });
        }
        Some(())
    }

    fn on_realloc(&mut self, space: &mut AddressSpace, hit: &Hit) -> Reaction {
        let is_setter = self.setters.remove(&hit.tid);
        if self.setters.is_empty() {
            space.clear(Owner::Growing, hit.registers.pc());
        }
        // A `setenv` of a variable that was there has returned without a `realloc`.
        let one_longer = |list: std::ops::Range<u64>| list.end - list.start + 8;
        if !is_setter || variable_list(space).map(one_longer) != Some(hit.registers.argument(1)) {
            return Reaction::Pass;
        }
        let is_all_held = self.catches.get(&hit.process) >= Some(&self.holds);
        Reaction::Enlarge(if is_all_held { OUTGROWN } else { OWN_MAPPING })
    }
}

impl Observer for MovingList {
    fn on_held(&mut self, family: &mut Family, hit: &Hit, _: bool) {
        self.reader = Some((hit.tid, whereabouts(family.space(hit.tid), hit)));
        *self.catches.entry(hit.process).or_default() += 1;
    }

    fn on_exec(&mut self, _: &mut Family, process: Pid) {
        self.catches.remove(&process);
        self.setters.remove(&process);
        self.copiers.remove(&process);
    }

    fn on_end(&mut self, _: &mut Family, tid: Pid, _: ThreadId) {
        self.catches.remove(&tid);
        self.setters.remove(&tid);
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        for libc in change.added.iter().filter(|added| added.module.is_libc()) {
            let functions = ["setenv", "putenv"].map(|name| libc.export(name));
            (family.space(thread.tid())).set(Owner::Setting, functions.into_iter().flatten());
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        let space = family.space(hit.tid);
        if hit.owners.has(Owner::Growing) {
            return self.on_realloc(space, hit);
        }
        if hit.owners.has(Owner::Setting)
            && let Some(libc) = space.module_at(hit.registers.pc())
        {
            if libc.module.keeps_old_environments() {
                self.note_older_glibc(family, hit);
            } else {
                self.setters.insert(hit.tid);
                space.set(Owner::Growing, libc.export("realloc"));
            }
        }
        Reaction::Pass
    }
}
