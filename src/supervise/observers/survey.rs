//! Finds the sites that each thread of a race reaches, and what they touch.
//!
//! Single-stepping is too slow for a real runtime's start-up. A survey instead marks the start of
//! every function, and the sites of a function only once a thread has entered it.

use fnv::FnvHashMap;

use super::recorder::{self, Marked, Recorder};
use super::{Cue, Hit, Observer, Reaction};
use crate::elf::Mapped;
use crate::space::{Change, Owner};
use crate::supervise::Survey;
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::trace::{Site, Visit};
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

/// One thread's visits to one site.
#[derive(Default)]
struct Tally {
    visits: u32,
    is_closed: bool,
}

pub struct Surveyor<'a> {
    survey: &'a Survey,
    has_begun: bool,
    sites: FnvHashMap<u64, Marked>,
    /// By site and not by address, since a library may be opened again and again.
    tallies: FnvHashMap<(ThreadId, Site), Tally>,
    /// The sites whose breakpoints some thread has used up.
    retired: Vec<u64>,
    followed: Vec<ThreadId>,
    loop_visits: usize,
    pub recorder: Recorder,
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
            recorder: Recorder::new(survey.is_whole),
        }
    }

    fn begin(&mut self, family: &mut Family) {
        self.has_begun = true;
        let libraries = family.space(family.root).modules().to_vec();
        self.mark_functions(family, &libraries);
    }

    fn mark_functions(&self, family: &mut Family, libraries: &[Mapped]) {
        let space = family.space(family.root);
        for &library in libraries {
            let module = library.module;
            let is_searched =
                self.survey.named.contains(&module.label) || !module.is_infrastructure();
            space.set(
                Owner::FunctionEntry,
                recorder::entries(library, is_searched),
            );
        }
    }

    fn mark_sites(&mut self, family: &mut Family, hit: &Hit) {
        let (space, entry) = (family.space(hit.tid), hit.registers.pc());
        if let Some(library) = space.module_at(entry) {
            let sites = Marked::around(library, entry);
            self.sites
                .extend(sites.iter().map(|&site| (site.address(), site)));
            space.set(Owner::Site, sites.into_iter().map(Marked::address));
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
            self.sites.get(address).is_some_and(|marked| {
                let tally = self.tallies.get(&(thread, marked.site()));
                tally.is_none_or(|tally| !tally.is_closed)
            })
        };
        let renewed = self.retired.extract_if(.., is_open);
        family.space(family.root).set(Owner::Site, renewed);
    }

    /// How many of a thread's visits to the site of this one are wanted.
    fn visits_wanted(&self, visit: &Visit) -> u32 {
        let is_small = visit.position + 1 - self.loop_visits <= SMALL_SURVEY;
        let wanted = match is_small {
            true if self.survey.follow_loops && self.loop_visits < MOST_LOOP_VISITS => LONGEST_LOOP,
            true => FIRST_VISITS,
            false => 1,
        };
        if visit.is_at_lock() {
            wanted.max(LOCK_VISITS)
        } else {
            wanted
        }
    }

    fn on_site(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        let address = hit.registers.pc();
        let Some(&marked) = self.sites.get(&address) else {
            return Reaction::Pass;
        };
        if marked.access.via_frame && hit.registers.has_frame_pointer() {
            family.space(hit.tid).clear(Owner::Site, address);
            return Reaction::Pass;
        }
        let key = (hit.id, marked.site());
        let mut tally = self.tallies.remove(&key).unwrap_or_default();
        let is_news = !tally.is_closed;
        if is_news {
            tally.visits += 1;
            let visit = self.recorder.look(family, hit, marked, tally.visits);
            self.loop_visits += usize::from(tally.visits > FIRST_VISITS);
            tally.is_closed = tally.visits >= self.visits_wanted(&visit);
            self.recorder.trace.visits.push(visit);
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
        if let Some(&marked) = self.sites.get(&hit.registers.pc()) {
            self.recorder.record_hold(family, hit, marked);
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
                    .retain(|_, marked| !change.removed.contains(&marked.library));
            }
            self.mark_functions(family, &change.added);
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if hit.owners.has(Owner::Return) {
            self.recorder.on_return(family, hit);
        }
        if hit.owners.has(Owner::FunctionEntry) {
            self.mark_sites(family, hit);
        } else if !hit.owners.has(Owner::Site) {
            return Reaction::Pass;
        }
        self.on_site(family, hit)
    }
}
