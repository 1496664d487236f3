//! Writes a survey's trace: the visits, and who allocates which block.

use fnv::FnvHashMap;

use super::Hit;
use crate::arch::Access;
use crate::elf::Mapped;
use crate::space::Owner;
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::touches;
use crate::supervise::trace::{Allocation, Site, Trace, Visit};

/// A site at its place in a process.
#[derive(Clone, Copy)]
pub struct Marked {
    pub library: Mapped,
    pub access: Access,
}

pub struct Recorder {
    follows_allocations: bool,
    /// For each thread in an allocator: where it will return to, the size, and who asked.
    allocating: FnvHashMap<ThreadId, (u64, u64, Site)>,
    pub trace: Trace,
}

impl Marked {
    /// The sites of the function around `address`.
    pub fn around(library: Mapped, address: u64) -> Vec<Self> {
        let sites = library.module.sites_around(address - library.bias);
        let mark = |access: Access| Self { library, access };
        sites.into_iter().map(mark).collect()
    }

    pub fn address(self) -> u64 {
        self.library.bias + self.access.address
    }

    pub fn site(self) -> Site {
        Site {
            module: self.library.module,
            offset: self.access.address,
        }
    }
}

impl Recorder {
    pub fn new(follows_allocations: bool) -> Self {
        Self {
            follows_allocations,
            allocating: FnvHashMap::default(),
            trace: Trace::default(),
        }
    }

    /// What the thread is about to do, as the next visit of the trace.
    pub fn look(&mut self, family: &mut Family, hit: &Hit, at: Marked, occurrence: u32) -> Visit {
        let space = family.space(hit.tid);
        let sighting = touches::look(space, at.library, &hit.registers);
        self.trace.reads_own_code |= sighting.reads_code;
        if let Some((library, why)) = sighting.omission {
            self.trace.omissions.push((library.module, why));
        }
        if self.follows_allocations
            && let Some((size, returns_to)) = sighting.allocates
        {
            // `operator new` calls `malloc`, and it is the first caller who matters.
            self.allocating.entry(hit.id).or_insert_with(|| {
                space.set(Owner::Return, [returns_to]);
                (returns_to, size, at.site())
            });
        }
        Visit {
            position: self.trace.visits.len(),
            thread: family.lineage.actor(hit.id),
            site: at.site(),
            occurrence,
            changes_things: at.access.changes_things,
            call: sighting.call,
            touches: sighting.touches,
            is_held: false,
        }
    }

    pub fn record_hold(&mut self, family: &mut Family, hit: &Hit, at: Marked) {
        let mut visit = self.look(family, hit, at, 0);
        visit.is_held = true;
        self.trace.visits.push(visit);
    }

    pub fn on_return(&mut self, family: &mut Family, hit: &Hit) {
        let address = hit.registers.pc();
        if let Some(&(returns_to, size, site)) = self.allocating.get(&hit.id)
            && returns_to == address
        {
            self.allocating.remove(&hit.id);
            let start = hit.registers.result();
            self.trace.allocations.push(Allocation {
                addresses: start..start.saturating_add(size),
                thread: family.lineage.actor(hit.id),
                site,
            });
        }
        if self
            .allocating
            .values()
            .all(|&(returns_to, ..)| returns_to != address)
        {
            family.space(hit.tid).clear(Owner::Return, address);
        }
    }
}

/// Where a survey stops to find that a library's functions are entered. Of libc that is only
/// `getenv`: the environment is shared data, and that is where it is walked.
pub fn entries(library: Mapped, is_searched: bool) -> Vec<u64> {
    if is_searched {
        let functions = library.module.functions().iter();
        functions
            .map(|function| library.bias + function.extent.start)
            .collect()
    } else if library.module.is_libc() {
        Vec::from_iter(library.export("getenv"))
    } else {
        Vec::new()
    }
}
