//! The recorder's breakpoints in one process.

use std::sync::{Arc, LazyLock, Mutex};

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;

use super::scope::Attention;
use super::site::Location;
use super::trace::Visit;
use super::visit_count::ThreadCount;
use crate::arch::Access;
use crate::elf::{Mapped, Module};
use crate::nearby::NearbyMap;
use crate::space::{AddressSpace, Owner};
use crate::workers::lock;

/// The C++ runtime's guards count by their names, as libc's locks do.
const OPAQUE: [&str; 3] = [
    "__cxa_guard_acquire",
    "__cxa_guard_release",
    "__cxa_guard_abort",
];

/// A site that threads have come back to this often would cost a stop in each of their turns.
const HOT: u8 = 4;

/// A site at its place in a process.
#[derive(Clone, Copy)]
pub struct Marked {
    pub library: Mapped,
    pub access: Access,
}

#[derive(Clone, Copy)]
struct SiteState {
    marked: Marked,
    /// How often it has been put to rest.
    rests: u8,
    threads: ThreadCount,
}

#[derive(Clone, Default)]
pub struct Sites {
    with_own_data: bool,
    libraries: Vec<(Mapped, Attention)>,
    marked: NearbyMap<u64, SiteState>,
    functions: FnvHashSet<u64>,
    /// The sites that some thread has passed often enough, and those of them that are hot.
    resting: Vec<u64>,
    hot: Vec<u64>,
    /// Those that enough threads have passed.
    retired: Vec<u64>,
    /// The functions of watched libraries that the main thread has entered.
    resting_entries: Vec<u64>,
}

impl Marked {
    pub fn site(self) -> Location {
        Location {
            module: self.library.module,
            offset: self.access.address,
        }
    }
}

/// Every recording of a hunt enters much the same functions, so each is decoded once.
fn accesses_of(function: Location, with_own_data: bool) -> Arc<[Access]> {
    type Decoded = FnvHashMap<(Location, bool), Arc<[Access]>>;
    static DECODED: LazyLock<Mutex<Decoded>> = LazyLock::new(Mutex::default);
    if let Some(known) = lock(&DECODED).get(&(function, with_own_data)) {
        return known.clone();
    }
    let mut accesses = Vec::new();
    if let Some(body) = function.module.body_with_sites(function.offset) {
        accesses = body.accesses();
        body.mark_fixed(&mut accesses, |slot| !function.module.is_writable(slot));
        if body.has_frame() {
            accesses.retain(|access| !access.via_frame);
        }
        if with_own_data {
            accesses.extend(body.own_accesses());
        }
    }
    let accesses: Arc<[Access]> = accesses.into();
    lock(&DECODED).insert((function, with_own_data), accesses.clone());
    accesses
}

/// Of libc only `getenv` is recorded: the environment is shared data, and that is where it is walked.
fn entries(library: Mapped, attention: Attention) -> Vec<u64> {
    if attention == Attention::Ignored {
        let is_libc = library.module.is_libc();
        return Vec::from_iter(is_libc.then(|| library.export("getenv")).flatten());
    }
    let has_guards = library.module.elf.exports(OPAQUE[0]);
    let opaque = OPAQUE.map(|name| has_guards.then(|| library.export(name)).flatten());
    let functions = library.module.functions().iter();
    let entries = functions.map(|function| library.bias + function.extent.start);
    entries
        .filter(|&entry| !opaque.contains(&Some(entry)))
        .collect()
}

impl Sites {
    /// With `with_own_data`, a thread's accesses to its own stack and thread-local variables are sites too.
    pub fn new(with_own_data: bool) -> Self {
        Self {
            with_own_data,
            ..Self::default()
        }
    }

    pub fn attention(&self, library: Mapped) -> Option<Attention> {
        let known = self.libraries.iter().find(|(known, _)| *known == library);
        Some(known?.1)
    }

    /// Says whether anything has changed. A recorded library stays so, and an ignored one is not watched again.
    pub fn attend(
        &mut self,
        space: &mut AddressSpace,
        library: Mapped,
        attention: Attention,
    ) -> bool {
        let stays = match (self.attention(library), attention) {
            (Some(Attention::Recorded), _) | (Some(Attention::Ignored), Attention::Watched) => true,
            (known, _) => known == Some(attention),
        };
        if stays {
            return false;
        }
        self.libraries.retain(|(known, _)| *known != library);
        self.libraries.push((library, attention));
        space.set(Owner::FunctionEntry, entries(library, attention));
        true
    }

    /// All that was to be learned of a watched library has been.
    pub fn ignore(&mut self, space: &mut AddressSpace, library: Mapped) {
        space.clear_each(Owner::FunctionEntry, entries(library, Attention::Watched));
        self.resting_entries
            .retain(|&address| !library.contains(address));
        self.attend(space, library, Attention::Ignored);
    }

    pub fn forget(&mut self, gone: Mapped) {
        self.libraries.retain(|(library, _)| *library != gone);
        self.marked.retain(|_, state| state.marked.library != gone);
        self.functions.retain(|&address| !gone.contains(address));
        self.hot.retain(|&address| !gone.contains(address));
        self.retired.retain(|&address| !gone.contains(address));
        self.resting.retain(|&address| !gone.contains(address));
        self.resting_entries
            .retain(|&address| !gone.contains(address));
    }

    /// Sets the sites of the function around `address`, unless that has been done.
    pub fn mark_function(&mut self, space: &mut AddressSpace, library: Mapped, address: u64) {
        let inside = Location {
            module: library.module,
            offset: address - library.bias,
        };
        if !self
            .functions
            .insert(library.bias + inside.function().offset)
        {
            return;
        }
        let accesses = accesses_of(
            inside.function(),
            self.with_own_data && !library.module.is_libc(),
        );
        let address_of = |access: &Access| library.bias + access.address;
        let fresh = |access: Access| SiteState {
            marked: Marked { library, access },
            rests: 0,
            threads: ThreadCount::default(),
        };
        let sites = accesses.iter();
        self.marked
            .extend(sites.map(|access| (address_of(access), fresh(*access))));
        space.set(Owner::Site, accesses.iter().map(address_of));
    }

    pub fn at(&self, address: u64) -> Option<Marked> {
        Some(self.marked.get(&address)?.marked)
    }

    /// A thread has made its first visit to the site.
    pub fn count_thread(&mut self, address: u64, visit: &Visit) {
        if let Some(state) = self.marked.get_mut(&address) {
            state.threads.add(visit);
        }
    }

    pub fn rest(&mut self, space: &mut AddressSpace, addresses: Vec<u64>) {
        for &address in &addresses {
            if let Some(SiteState { rests, .. }) = self.marked.get_mut(&address) {
                *rests = rests.saturating_add(1);
                let list = if *rests < HOT {
                    &mut self.resting
                } else {
                    &mut self.hot
                };
                list.push(address);
            }
        }
        space.clear_each(Owner::Site, addresses);
    }

    pub fn rest_entry(&mut self, address: u64) {
        self.resting_entries.push(address);
    }

    /// Leaves out of later renewals the resting sites that enough threads have passed, and with
    /// `is_thorough` the hot ones too. Gives their libraries.
    pub fn retire(&mut self, is_thorough: bool) -> Vec<&'static Module> {
        let known = self.retired.len();
        let has_enough = |address: &mut u64| self.marked[address].threads.is_enough();
        self.retired.extend(self.resting.extract_if(.., has_enough));
        if is_thorough {
            self.retired.extend(self.hot.extract_if(.., has_enough));
        }
        let sites = self.retired[known..].iter();
        let libraries = sites.map(|address| self.marked[address].marked.library.module);
        libraries.dedup().unique().collect()
    }

    /// Sets every site again, as if no thread had passed it.
    pub fn renew_all(&mut self, space: &mut AddressSpace) {
        self.resting.append(&mut self.retired);
        self.renew(space, true, |_| true);
        for state in self.marked.values_mut() {
            state.threads = ThreadCount::default();
        }
    }

    /// Sets again the resting sites that are wanted, and with `is_thorough` the hot ones too.
    pub fn renew(
        &mut self,
        space: &mut AddressSpace,
        is_thorough: bool,
        is_wanted: impl Fn(Location) -> bool,
    ) {
        if is_thorough {
            self.resting.append(&mut self.hot);
        }
        let is_due = |address: &u64| is_wanted(self.marked[address].marked.site());
        let (due, rest): (Vec<u64>, Vec<u64>) = self.resting.drain(..).partition(is_due);
        // Two threads have passed these, and looking through them at each turn would take long.
        self.hot.extend(rest);
        space.set(Owner::Site, due);
    }

    pub fn renew_entries(&mut self, space: &mut AddressSpace) {
        space.set(Owner::FunctionEntry, self.resting_entries.drain(..));
    }
}
