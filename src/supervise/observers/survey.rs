//! Finds the sites that each thread reaches, and what they touch.
//!
//! Single-stepping is too slow for a real runtime's start-up. A survey instead marks the start of
//! every function, and the sites of a function only once a thread has entered it.

use fnv::FnvHashMap;

use super::{Cue, Hit, Observer, Reaction};
use crate::arch::Access;
use crate::elf::Mapped;
use crate::space::{Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::touches::{self, Sighting};
use crate::supervise::trace::{Allocation, Deed, Home, Site, Trace, Visit};
use crate::tracee::Stopped;

/// While a survey is still small, it records a thread's first few visits to a site, and every
/// round of a loop that is not too long.
const FIRST_VISITS: u32 = 3;
const LONGEST_LOOP: u32 = 130;
const SMALL_SURVEY: usize = 500;
const MOST_LOOP_VISITS: usize = 1500;
/// One wrapper may take every lock in a library, so its site is followed in any survey.
const LOCK_VISITS: u32 = 24;
/// The racers whose sites matter; more only repeat them.
const FOLLOWED_THREADS: usize = 3;

#[derive(Debug, Clone, Default)]
pub struct Survey {
    /// The files that the scenario calls into. They are searched whatever they are.
    pub named: Vec<String>,
    /// Watch from the first call, and not only once every hold has caught its thread.
    pub is_whole: bool,
    /// Not under a hold, where the loops that run are mostly threads waiting for the held one.
    pub follow_loops: bool,
}

/// One thread's visits to one site.
#[derive(Default)]
struct Tally {
    visits: u32,
    is_closed: bool,
}

pub struct Surveyor<'a> {
    survey: &'a Survey,
    has_begun: bool,
    sites: FnvHashMap<u64, (Mapped, Access)>,
    /// By site and not by address, since a library may be opened again and again.
    tallies: FnvHashMap<(ThreadId, Site), Tally>,
    /// The sites whose breakpoints some thread has used up.
    retired: Vec<u64>,
    followed: Vec<ThreadId>,
    /// For each thread in an allocator: where it will return to, the size, and who asked.
    allocating: FnvHashMap<ThreadId, (u64, u64, Site)>,
    loop_visits: usize,
    pub trace: Trace,
}

impl<'a> Surveyor<'a> {
    pub fn new(survey: &'a Survey) -> Self {
        Self {
            survey,
            has_begun: false,
            sites: FnvHashMap::default(),
            tallies: FnvHashMap::default(),
            retired: Vec::new(),
            followed: Vec::new(),
            allocating: FnvHashMap::default(),
            loop_visits: 0,
            trace: Trace::default(),
        }
    }

    fn begin(&mut self, family: &mut Family) {
        self.has_begun = true;
        let libraries = family.space(family.root).modules().to_vec();
        self.mark_functions(family, &libraries);
    }

    fn mark_functions(&self, family: &mut Family, libraries: &[Mapped]) {
        let space = family.space(family.root);
        for library in libraries {
            let module = library.module;
            if self.survey.named.contains(&module.label) || !module.is_infrastructure() {
                let starts = module
                    .functions()
                    .iter()
                    .map(|function| function.extent.start);
                space.set(
                    Owner::FunctionEntry,
                    starts.map(|start| start + library.bias),
                );
            } else if module.is_libc() {
                // The environment is shared data, and this is where it is walked.
                space.set(Owner::FunctionEntry, library.export("getenv"));
            }
        }
    }

    fn mark_sites(&mut self, family: &mut Family, hit: &Hit) {
        let (space, entry) = (family.space(hit.tid), hit.registers.pc());
        if let Some(mapped) = space.module_at(entry) {
            let sites = mapped.module.sites_around(entry - mapped.bias);
            for &site in &sites {
                self.sites
                    .insert(site.address + mapped.bias, (mapped, site));
            }
            space.set(
                Owner::Site,
                sites.iter().map(|site| site.address + mapped.bias),
            );
        }
        space.clear(Owner::FunctionEntry, entry);
    }

    /// Sets again the sites that other threads used up and this one has not.
    fn renew_for(&mut self, family: &mut Family, thread: ThreadId) {
        if self.followed.len() < FOLLOWED_THREADS && !self.followed.contains(&thread) {
            self.followed.push(thread);
        }
        if !self.followed.contains(&thread) && !self.survey.is_whole {
            return;
        }
        let is_open = |address: &mut u64| {
            self.sites.get(address).is_some_and(|&(mapped, access)| {
                let tally = self.tallies.get(&(thread, site_of(mapped, access)));
                tally.is_none_or(|tally| !tally.is_closed)
            })
        };
        let renewed = self.retired.extract_if(.., is_open);
        family.space(family.root).set(Owner::Site, renewed);
    }

    fn record(&mut self, family: &mut Family, hit: &Hit, occurrence: u32) -> Option<&mut Visit> {
        let &(mapped, access) = self.sites.get(&hit.registers.pc())?;
        let site = site_of(mapped, access);
        let space = family.space(hit.tid);
        let Sighting {
            call,
            touches,
            allocates,
            reads_code,
            omission,
        } = touches::look(space, mapped, &hit.registers);
        self.trace.reads_own_code |= reads_code;
        self.trace
            .omissions
            .extend(omission.map(|(library, why)| (library.module, why)));
        if let Some((size, returns_to)) = allocates.filter(|_| self.survey.is_whole) {
            // `operator new` calls `malloc`, and it is the first caller who matters.
            self.allocating.entry(hit.id).or_insert_with(|| {
                space.set(Owner::Return, [returns_to]);
                (returns_to, size, site)
            });
        }
        self.trace.visits.push(Visit {
            position: self.trace.visits.len(),
            thread: family.lineage.actor(hit.id),
            site,
            occurrence,
            changes_things: access.changes_things,
            call,
            touches,
            is_held: false,
        });
        self.trace.visits.last_mut()
    }

    /// How many of a thread's visits to the site of this one are wanted.
    fn visits_wanted(&self, visit: &Visit) -> u32 {
        let is_guard = visit.touches.iter().any(|touch| {
            touch.deed == Deed::Synchronise
                || touch.deed == Deed::Write && touch.home == Home::Environment
        });
        let is_small = self.trace.visits.len() - self.loop_visits <= SMALL_SURVEY;
        let wanted = match is_small {
            true if self.survey.follow_loops && self.loop_visits < MOST_LOOP_VISITS => LONGEST_LOOP,
            true => FIRST_VISITS,
            false => 1,
        };
        if is_guard || visit.sets_up_lock() {
            wanted.max(LOCK_VISITS)
        } else {
            wanted
        }
    }

    fn on_site(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        let address = hit.registers.pc();
        let Some(&(mapped, access)) = self.sites.get(&address) else {
            return Reaction::Pass;
        };
        if access.via_frame && hit.registers.has_frame_pointer() {
            family.space(hit.tid).clear(Owner::Site, address);
            return Reaction::Pass;
        }
        let key = (hit.id, site_of(mapped, access));
        let mut tally = self.tallies.remove(&key).unwrap_or_default();
        let is_news = !tally.is_closed;
        if is_news {
            tally.visits += 1;
            self.record(family, hit, tally.visits);
            self.loop_visits += usize::from(tally.visits > FIRST_VISITS);
            let wanted = self
                .trace
                .visits
                .last()
                .map_or(0, |visit| self.visits_wanted(visit));
            tally.is_closed = tally.visits >= wanted;
        }
        if tally.is_closed {
            family.space(hit.tid).clear(Owner::Site, address);
            if hit.process == family.root {
                self.retired.push(address);
            }
        }
        self.tallies.insert(key, tally);
        if is_news {
            Reaction::News
        } else {
            Reaction::Pass
        }
    }

    fn on_return(&mut self, family: &mut Family, hit: &Hit) {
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

fn site_of(library: Mapped, access: Access) -> Site {
    Site {
        module: library.module,
        offset: access.address,
    }
}

impl Observer for Surveyor<'_> {
    fn on_cue(&mut self, family: &mut Family, cue: Cue) {
        match cue {
            Cue::Begin if self.survey.is_whole => self.begin(family),
            Cue::AllHeld if !self.has_begun => self.begin(family),
            Cue::Turn(thread) if self.has_begun => self.renew_for(family, thread),
            Cue::Begin | Cue::AllHeld | Cue::Turn(_) => {}
        }
    }

    fn on_held(&mut self, family: &mut Family, hit: &Hit) {
        if !self.has_begun {
            return;
        }
        self.mark_sites(family, hit);
        if let Some(visit) = self.record(family, hit, 0) {
            visit.is_held = true;
        }
        // What the threads do from here on is what the hold is about.
        self.tallies.clear();
        family
            .space(family.root)
            .set(Owner::Site, self.retired.drain(..));
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        if self.has_begun && family.threads[&thread.tid()].process == family.root {
            if !change.removed.is_empty() {
                self.sites
                    .retain(|_, (mapped, _)| !change.removed.contains(mapped));
            }
            self.mark_functions(family, &change.added);
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if hit.owners.has(Owner::Return) {
            self.on_return(family, hit);
        }
        if hit.owners.has(Owner::FunctionEntry) {
            self.mark_sites(family, hit);
        } else if !hit.owners.has(Owner::Site) {
            return Reaction::Pass;
        }
        self.on_site(family, hit)
    }
}
