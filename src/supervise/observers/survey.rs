//! Finds the sites that each thread reaches.
//!
//! Single-stepping is too slow for a real runtime's start-up. A survey instead marks the start of
//! every function, and the sites of a function only once a thread has entered it.

use fnv::FnvHashMap;

use super::{Cue, Hit, Observer, Reaction};
use crate::arch::{Access, Inputs};
use crate::elf::{Mapped, Module};
use crate::scenario::{Actor, Hold};
use crate::space::{Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::tracee::Stopped;

/// While a survey is still small, it records a thread's first few visits to a site, and the last
/// of a loop that is not too long.
const FIRST_VISITS: u32 = 3;
const LONGEST_LOOP: u32 = 130;
const SMALL_SURVEY: usize = 500;
const MOST_LOOP_VISITS: usize = 1500;

/// Which libraries to search for sites.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    /// The files that the scenario calls into. They are searched whatever they are.
    pub named: Vec<String>,
    pub include_large: bool,
    /// Not under a hold, where the loops that run are mostly threads waiting for the held one.
    pub follow_loops: bool,
}

/// A thread reached a site.
#[derive(Clone)]
pub struct Visit {
    pub thread: Actor,
    pub module: &'static Module,
    pub offset: u64,
    pub occurrence: u32,
    pub changes_things: bool,
}

impl Visit {
    pub fn hold(&self) -> Hold {
        Hold {
            thread: self.thread.clone(),
            file: self.module.name(),
            build_id: self.module.build_id().into(),
            offset: self.offset,
            occurrence: self.occurrence,
        }
    }
}

/// One thread's visits to one site.
#[derive(Default)]
struct Tally {
    visits: u32,
    /// Where in the list the latest round of its loop is.
    latest: Option<usize>,
    is_closed: bool,
}

pub struct Surveyor<'a> {
    survey: &'a Survey,
    has_begun: bool,
    sites: FnvHashMap<u64, (Mapped, Access)>,
    /// By offset and not by address, since a library may be opened again and again.
    tallies: FnvHashMap<(ThreadId, *const Module, u64), Tally>,
    /// The sites whose breakpoints some thread has used up.
    retired: Vec<u64>,
    /// The first two racers to have a turn; theirs are the sites that matter.
    followed: Vec<ThreadId>,
    loop_visits: usize,
    pub visits: Vec<Visit>,
    pub left_out_large: bool,
    pub reads_own_code: bool,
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
            loop_visits: 0,
            visits: Vec::new(),
            left_out_large: false,
            reads_own_code: false,
        }
    }

    fn mark_functions(&mut self, family: &mut Family, libraries: &[Mapped]) {
        for &Mapped { module, bias } in libraries {
            let is_named = self.survey.named.contains(&module.label);
            if !is_named && module.is_infrastructure() {
                continue;
            }
            if !is_named && !self.survey.include_large && module.is_large() {
                self.left_out_large = true;
                continue;
            }
            let starts = module
                .functions()
                .iter()
                .map(|function| function.start + bias);
            family.space(family.root).set(Owner::FunctionEntry, starts);
        }
    }

    fn mark_sites(&mut self, family: &mut Family, entry: u64) {
        let space = family.space(family.root);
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

    /// Sets again the sites that earlier threads used up and this one has not.
    fn renew_for(&mut self, family: &mut Family, thread: ThreadId) {
        if self.followed.len() < 2 && !self.followed.contains(&thread) {
            self.followed.push(thread);
        }
        if !self.followed.contains(&thread) {
            return;
        }
        let is_open = |address: &mut u64| {
            self.sites.get(address).is_some_and(|(mapped, site)| {
                let tally = self
                    .tallies
                    .get(&(thread, mapped.module as _, site.address));
                tally.is_none_or(|tally| !tally.is_closed)
            })
        };
        let renewed = self.retired.extract_if(.., is_open);
        family.space(family.root).set(Owner::Site, renewed);
    }

    /// Says whether the visit was recorded, and whether the thread's next one is wanted too.
    fn record(
        &mut self,
        thread: Actor,
        hit: &Hit,
        module: &'static Module,
        site: Access,
    ) -> (bool, bool) {
        let tally = self
            .tallies
            .entry((hit.id, module, site.address))
            .or_default();
        if tally.is_closed {
            return (false, false);
        }
        tally.visits += 1;
        let visit = Visit {
            thread,
            module,
            offset: site.address,
            occurrence: tally.visits,
            changes_things: site.changes_things,
        };
        if let Some(latest) = tally.latest {
            self.visits[latest] = visit;
            self.loop_visits += 1;
        } else {
            tally.latest = (tally.visits > FIRST_VISITS).then_some(self.visits.len());
            self.visits.push(visit);
        }
        let follows_loops = self.survey.follow_loops && self.loop_visits < MOST_LOOP_VISITS;
        let most = if follows_loops {
            LONGEST_LOOP
        } else {
            FIRST_VISITS
        };
        tally.is_closed = tally.visits >= most || self.visits.len() > SMALL_SURVEY;
        (true, !tally.is_closed)
    }
}

impl Observer for Surveyor<'_> {
    fn on_cue(&mut self, family: &mut Family, cue: Cue) {
        match cue {
            Cue::AllHeld => {
                self.has_begun = true;
                let libraries = family.space(family.root).modules().to_vec();
                self.mark_functions(family, &libraries);
            }
            Cue::Turn(thread) if self.has_begun => self.renew_for(family, thread),
            Cue::Begin | Cue::Turn(_) => {}
        }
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
        let address = hit.registers.pc();
        let is_entry = hit.owners.has(Owner::FunctionEntry);
        if !is_entry && !hit.owners.has(Owner::Site) {
            return Reaction::Pass;
        }
        if hit.process != family.root {
            // A forked child has a copy of the breakpoints, and no part in the schedule.
            family.space(hit.tid).clear(Owner::FunctionEntry, address);
            family.space(hit.tid).clear(Owner::Site, address);
            return Reaction::Pass;
        }
        if is_entry {
            self.mark_sites(family, address);
        }
        let Some(&(mapped, site)) = self.sites.get(&address) else {
            return Reaction::Pass;
        };
        if site.via_frame && hit.registers.has_frame_pointer() {
            family.space(hit.tid).clear(Owner::Site, address);
            return Reaction::Pass;
        }
        if let Inputs::Memory(places) = hit.registers.inputs(mapped.module.code_at(site.address)) {
            let is_code = |&(place, _): &(u64, usize)| {
                !mapped
                    .module
                    .code_at(place.wrapping_sub(mapped.bias))
                    .is_empty()
            };
            self.reads_own_code |= places.iter().any(is_code);
        }
        let thread = family.lineage.actor(hit.id);
        let (is_news, stays) = self.record(thread, hit, mapped.module, site);
        if !stays {
            family.space(hit.tid).clear(Owner::Site, address);
            self.retired.push(address);
        }
        if is_news {
            Reaction::News
        } else {
            Reaction::Pass
        }
    }
}
