//! Records the visits that a stopped thread is about to make, and takes their breakpoints away.
//!
//! A stop costs as much as working out a hundred instructions. Rewriting the code to record itself
//! would be no quicker, since it slows every later visit too, and it would change what a program's
//! own handlers and unwinders see.

use fnv::{FnvHashMap, FnvHashSet};

use super::Recorder;
use crate::arch::Foresight;

use crate::inspect::Memory;
use crate::space::{AddressSpace, Owner, Owners};
use crate::supervise::family::Family;
use crate::supervise::observer::Hit;

/// After this many instructions with no breakpoint among them, the thread is quicker by itself.
const MOST_IDLE_STEPS: u32 = 256;
/// Reading this much takes hardly longer than reading a word.
const CHUNK: usize = 1024;

/// The parts of a process's memory that have been read, each with the word after it.
#[derive(Default)]
struct Snapshot(FnvHashMap<u64, Vec<u8>>);

fn number_at(bytes: &[u8], length: usize) -> Option<u64> {
    let mut value = [0; 8];
    value[..length].copy_from_slice(bytes.get(..length)?);
    Some(u64::from_le_bytes(value))
}

impl Snapshot {
    fn load(&mut self, memory: &Memory, address: u64, length: usize) -> Option<u64> {
        let offset = address as usize % CHUNK;
        let start = address - offset as u64;
        let read = || memory.read(start, CHUNK + 8).unwrap_or_default();
        number_at(
            self.0.entry(start).or_insert_with(read).get(offset..)?,
            length,
        )
    }
}

impl Recorder<'_> {
    pub(super) fn look_ahead(&mut self, family: &mut Family, hit: &Hit) -> Option<()> {
        let mut passed = FnvHashSet::default();
        self.follow(family, hit, &mut passed);
        let sites = &mut self.watches.get_mut(&hit.process)?.sites;
        sites.rest(family.space(hit.tid), passed.into_iter().collect());
        self.last_runner = Some(hit.id);
        Some(())
    }

    /// Goes on until it cannot, and collects the sites at which the thread need not stop.
    fn follow(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        passed: &mut FnvHashSet<u64>,
    ) -> Option<()> {
        let (mut foresight, mut snapshot) = (Foresight::new(hit.registers), Snapshot::default());
        let mut library = family.space(hit.tid).module_at(foresight.pc())?;
        let mut idle_steps = 0;
        while idle_steps < MOST_IDLE_STEPS {
            let space = family.space(hit.tid);
            let mut load = |address: u64, length: usize| {
                // Without the turn, another thread may change a variable meanwhile.
                let offset = address.wrapping_sub(library.bias);
                let may_change = !hit.has_turn && library.module.is_writable(offset);
                snapshot
                    .load(&space.memory, address, length)
                    .filter(|_| !may_change)
            };
            foresight.step(|pc| library.module.code_at(pc - library.bias), &mut load)?;
            let address = foresight.pc();
            if !library.contains(address) {
                library = space.module_at(address)?;
            }
            idle_steps += 1;
            if space.owners(address).is_none_or(Owners::is_empty) {
                continue;
            }
            if space
                .owners(address)
                .is_some_and(|owners| owners.has(Owner::FunctionEntry))
            {
                self.on_function_entry(family, hit.tid, address)?;
                idle_steps = 0;
            }
            let space = family.space(hit.tid);
            if space
                .owners(address)
                .is_some_and(|owners| owners.has(Owner::Return))
            {
                self.on_return(space, hit.id, address, foresight.result()?);
            }
            let owners = space.owners(address).unwrap_or_default();
            owners.without(Owner::Site).is_empty().then_some(())?;
            if owners.has(Owner::Site) && !passed.contains(&address) {
                self.visit_ahead(space, hit, &foresight)?;
                passed.insert(address);
                idle_steps = 0;
            }
        }
        Some(())
    }

    /// `None` if the thread has to stop at the site.
    fn visit_ahead(
        &mut self,
        space: &mut AddressSpace,
        hit: &Hit,
        foresight: &Foresight,
    ) -> Option<()> {
        let marked = self.watches.get(&hit.process)?.sites.at(foresight.pc())?;
        let site = marked.site();
        let mut tally = self
            .tallies
            .get(&(hit.id, site))
            .cloned()
            .unwrap_or_default();
        if tally.is_closed {
            return Some(());
        }
        (self.has_room() && !self.recording.stacks_at.contains(&site)).then_some(())?;
        let registers = foresight.registers_at(site.module.code_at(site.offset))?;
        if marked.access.via_frame && registers.has_frame_pointer() {
            return Some(());
        }
        let (mut visit, sighting) = self.look(space, &registers, marked);
        tally.visits += 1;
        visit.occurrence = tally.visits;
        visit.is_last_seen = tally.close_after(&visit, false, sighting.is_plain_call);
        visit.is_last_seen.then_some(())?;
        self.is_whole = false;
        self.tallies.insert((hit.id, site), tally);
        if !visit.touches.is_empty() || visit.call.is_some() {
            self.add_visit(space, hit, visit, sighting);
        }
        Some(())
    }
}
