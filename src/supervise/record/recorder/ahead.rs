//! Records the visits that a stopped thread is about to make, and takes their breakpoints away.
//!
//! A stop costs as much as working out a hundred instructions. Rewriting the code to record itself
//! would be no quicker, since it slows every later visit too, and it would change what a program's
//! own handlers and unwinders see.

use super::Recorder;
use crate::arch::Foresight;
use crate::elf::Mapped;
use crate::inspect::Memory;
use crate::nearby::{NearbyMap, NearbySet};
use crate::space::{AddressSpace, Owner, Owners};
use crate::supervise::family::Family;
use crate::supervise::observer::Hit;

/// After this many instructions with no breakpoint among them, the thread is quicker by itself.
const MOST_IDLE_STEPS: u32 = 256;
/// Reading this much takes hardly longer than reading a word.
const CHUNK: usize = 1024;

/// The parts of a process's memory that have been read, each with the word after it.
#[derive(Default)]
struct MemoryCopy(NearbyMap<u64, Vec<u8>>);

fn number_at(bytes: &[u8], length: usize) -> Option<u64> {
    let mut value = [0; 8];
    value[..length].copy_from_slice(bytes.get(..length)?);
    Some(u64::from_le_bytes(value))
}

impl MemoryCopy {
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

/// The way that a stopped thread is about to go.
struct Walk {
    foresight: Foresight<'static>,
    loaded: MemoryCopy,
    library: Mapped,
    has_turn: bool,
}

impl Walk {
    /// Gives its owners. The sites that have been `passed` do not count.
    fn next_breakpoint(&mut self, space: &AddressSpace, passed: &NearbySet<u64>) -> Option<Owners> {
        for _ in 0..MOST_IDLE_STEPS {
            self.step(&space.memory)?;
            let address = self.foresight.pc();
            if !self.library.contains(address) {
                self.library = space.module_at(address)?;
            }
            let owners = space.owners(address).unwrap_or_default();
            let is_passed = || owners == Owner::Site.into() && passed.contains(&address);
            if !owners.is_empty() && !is_passed() {
                return Some(owners);
            }
        }
        None
    }

    fn step(&mut self, memory: &Memory) -> Option<()> {
        let Mapped { module, bias } = self.library;
        let mut load = |address: u64, length: usize| {
            // Without the turn, another thread may change a variable meanwhile.
            let may_change = !self.has_turn && module.is_writable(address.wrapping_sub(bias));
            self.loaded
                .load(memory, address, length)
                .filter(|_| !may_change)
        };
        self.foresight
            .step(|pc| module.code_at(pc - bias), &mut load)
    }
}

impl Recorder<'_> {
    pub(super) fn look_ahead(&mut self, family: &mut Family, hit: &Hit) -> Option<()> {
        let mut passed = NearbySet::default();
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
        passed: &mut NearbySet<u64>,
    ) -> Option<()> {
        let mut walk = Walk {
            foresight: Foresight::new(hit.registers),
            loaded: MemoryCopy::default(),
            library: family.space(hit.tid).module_at(hit.registers.pc())?,
            has_turn: hit.has_turn,
        };
        loop {
            let mut owners = walk.next_breakpoint(family.space(hit.tid), passed)?;
            let address = walk.foresight.pc();
            if owners.has(Owner::FunctionEntry) {
                self.on_function_entry(family, hit.tid, address)?;
                owners = family.space(hit.tid).owners(address)?;
            }
            let space = family.space(hit.tid);
            if owners.has(Owner::Return) {
                self.on_return(space, hit.id, address, walk.foresight.result()?);
                owners = space.owners(address)?;
            }
            owners.without(Owner::Site).is_empty().then_some(())?;
            if owners.has(Owner::Site) && !passed.contains(&address) {
                self.visit_ahead(space, hit, &walk.foresight)?;
                passed.insert(address);
            }
        }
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
        let mut count = self
            .visit_counts
            .get(&(hit.id, site))
            .cloned()
            .unwrap_or_default();
        if count.is_closed {
            return Some(());
        }
        (self.has_room() && !self.recording.stacks_at.contains(&site.into())).then_some(())?;
        let registers = foresight.registers_at(site.module.code_at(site.offset))?;
        if marked.access.via_frame && registers.has_frame_pointer() {
            return Some(());
        }
        let (mut visit, touched) = self.visit_at(space, &registers, marked);
        count.visits += 1;
        visit.occurrence = count.visits;
        let following = self.following_without_loops(hit.id, marked);
        visit.is_last_seen =
            count.close_after(&visit, marked.access, following, touched.is_plain_call);
        visit.is_last_seen.then_some(())?;
        self.count_visit(hit, marked, &visit);
        self.is_whole = false;
        self.visit_counts.insert((hit.id, site), count);
        if !visit.touches.is_empty() || visit.call.is_some() {
            self.add_visit(space, hit, visit, touched);
        }
        Some(())
    }
}
