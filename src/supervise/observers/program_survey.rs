//! Finds the sites that a command's threads reach, and what they touch.
//!
//! The threads run freely and share the code, so a site's breakpoint must stay for whoever comes
//! next. It goes once it has stopped threads for nothing new: that code is *warm*, and runs at full
//! speed until a newcomer gives reason to look again.

use fnv::{FnvHashMap, FnvHashSet};
use nix::unistd::Pid;

use super::recorder::{self, Marked, Recorder};
use super::{Cue, Hit, Observer, Reaction};
use crate::arch::{self, Reference};
use crate::elf::{Mapped, Module};
use crate::space::{Change, Owner};
use crate::supervise::Survey;
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::stacks::RawStack;
use crate::supervise::trace::{Arrival, Omission, Site, Visit};
use crate::tracee::Stopped;

/// A thread's first few visits to a site are recorded while the survey is small, and later its first.
const FIRST_VISITS: u32 = 3;
const SMALL_SURVEY: usize = 2000;
const LOCK_VISITS: u32 = 8;
/// An accessor is given another variable in each call, and a visit that has a new one is recorded.
const MOST_VARIABLES: usize = 64;
const IDLE_STOPS_OF_ACCESSOR: u32 = 12;
/// More threads at one site only repeat these.
const THREADS_AT_A_SITE: u32 = 4;
/// Start-up is the subject, and a program may start threads for ever.
const MOST_RENEWALS: u32 = 12;
const NEWCOMERS_TO_A_LIBRARY: usize = 6;
/// Keeps memory within bounds.
const MOST_VISITS: usize = 600_000;

struct Point {
    marked: Marked,
    threads: u32,
    /// Stops in a row that showed nothing new.
    idle_stops: u32,
}

/// One thread's visits to one site.
#[derive(Default)]
struct Tally {
    visits: u32,
    variables: Vec<Site>,
}

/// A process that has started a thread.
#[derive(Default)]
struct Watch {
    births: usize,
    libraries: Vec<Mapped>,
    points: FnvHashMap<u64, Point>,
    warm: Vec<u64>,
    renewals: u32,
    entrants: FnvHashMap<&'static Module, FnvHashSet<ThreadId>>,
    tallies: FnvHashMap<(ThreadId, Site), Tally>,
}

pub struct ProgramSurveyor<'a> {
    survey: &'a Survey,
    watches: FnvHashMap<Pid, Watch>,
    pub recorder: Recorder,
}

impl Watch {
    fn mark_sites(&mut self, family: &mut Family, tid: Pid, address: u64) {
        let space = family.space(tid);
        let Some(library) = space.module_at(address) else {
            return;
        };
        let mut sites = Marked::around(library, address);
        sites.retain(|marked| !self.points.contains_key(&marked.address()));
        for &marked in &sites {
            let point = Point {
                marked,
                threads: 0,
                idle_stops: 0,
            };
            self.points.insert(marked.address(), point);
        }
        space.set(Owner::Site, sites.into_iter().map(Marked::address));
    }

    /// Watches the warm sites again, of one library or of all.
    fn renew(&mut self, family: &mut Family, tid: Pid, library: Option<Mapped>) {
        let is_wanted = |address: &mut u64| library.is_none_or(|one| one.contains(*address));
        let renewed = self.warm.extract_if(.., is_wanted);
        family.space(tid).set(Owner::Site, renewed);
    }

    fn is_newcomer(&mut self, thread: ThreadId, library: Mapped) -> bool {
        let entrants = self.entrants.entry(library.module).or_default();
        entrants.len() < NEWCOMERS_TO_A_LIBRARY && entrants.insert(thread)
    }
}

impl Tally {
    fn has_new_variable(&mut self, visit: &Visit) -> bool {
        let known = self.variables.len();
        for (variable, _) in visit.variables() {
            if self.variables.len() < MOST_VARIABLES && !self.variables.contains(&variable) {
                self.variables.push(variable);
            }
        }
        self.variables.len() > known
    }
}

/// How many of a thread's visits to the site of this one are recorded, whatever they touch.
fn visits_wanted(visit: &Visit) -> u32 {
    if visit.is_at_lock() {
        LOCK_VISITS
    } else if visit.position < SMALL_SURVEY {
        FIRST_VISITS
    } else {
        1
    }
}

/// Whether it reaches a global variable through a pointer, and so may reach another next time.
fn is_accessor(visit: &Visit) -> bool {
    let Site { module, offset } = visit.site;
    let fixed = || arch::first_reference(module.code_at(offset), offset);
    visit.variables().next().is_some()
        && (visit.call.is_some() || !matches!(fixed(), Some(Reference::Data(_))))
}

impl<'a> ProgramSurveyor<'a> {
    pub fn new(survey: &'a Survey) -> Self {
        Self {
            survey,
            watches: FnvHashMap::default(),
            recorder: Recorder::new(survey.is_whole),
        }
    }

    fn note_arrival(&mut self, family: &Family, tid: Pid) {
        let (thread, trace) = (&family.threads[&tid], &mut self.recorder.trace);
        let arrival = Arrival {
            process: thread.process,
            is_main: tid == thread.process,
            position: trace.visits.len(),
        };
        let actor = family.lineage.actor(thread.id);
        trace.arrivals.entry(actor).or_insert(arrival);
    }

    /// Begins on each library whose time has come. Says whether there was one.
    fn mark_functions(&mut self, family: &mut Family, tid: Pid) -> bool {
        let scope = &self.survey.scope;
        let Some(watch) = self.watches.get_mut(&family.threads[&tid].process) else {
            return false;
        };
        let known = watch.libraries.len();
        for library in family.space(tid).modules().to_vec() {
            let start = scope.start_of(library.module);
            let is_due = start.is_some_and(|births| births <= watch.births);
            let has_environment = library.module.is_libc() && start.is_none();
            if (is_due || has_environment) && !watch.libraries.contains(&library) {
                watch.libraries.push(library);
                self.recorder.trace.watched.push(library.module);
                let entries = recorder::entries(library, is_due);
                family.space(tid).set(Owner::FunctionEntry, entries);
            }
        }
        watch.libraries.len() > known
    }

    fn on_site(&mut self, family: &mut Family, hit: &Hit) -> Option<Reaction> {
        let address = hit.registers.pc();
        let watch = self.watches.get_mut(&hit.process)?;
        let marked = watch.points.get(&address)?.marked;
        if marked.access.via_frame && hit.registers.has_frame_pointer() {
            return None;
        }
        if self.recorder.trace.visits.len() >= MOST_VISITS {
            let omission = (marked.library.module, Omission::TooManyVisits);
            self.recorder.trace.omissions.push(omission);
            return None;
        }
        if watch.is_newcomer(hit.id, marked.library) {
            watch.renew(family, hit.tid, Some(marked.library));
        }
        let point = watch.points.get_mut(&address)?;
        let tally = watch.tallies.entry((hit.id, marked.site())).or_default();
        tally.visits += 1;
        point.threads += u32::from(tally.visits == 1);
        let visit = self.recorder.look(family, hit, marked, tally.visits);
        let is_news = tally.has_new_variable(&visit) || tally.visits <= visits_wanted(&visit);
        if is_news && (point.threads <= THREADS_AT_A_SITE || hit.tid == hit.process) {
            point.idle_stops = 0;
            self.recorder.trace.visits.push(visit);
            return Some(Reaction::News);
        }
        point.idle_stops += 1;
        if point.idle_stops >= IDLE_STOPS_OF_ACCESSOR || !is_accessor(&visit) {
            point.idle_stops = 0;
            watch.warm.push(address);
            return None;
        }
        Some(Reaction::News)
    }
}

impl Observer for ProgramSurveyor<'_> {
    fn on_exec(&mut self, _: &mut Family, process: Pid) {
        self.watches.remove(&process);
    }

    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {
        let (tid, process) = (parent.tid(), family.threads[&child].process);
        self.note_arrival(family, tid);
        self.note_arrival(family, child);
        self.watches.entry(process).or_default().births += 1;
        let has_begun_more = self.mark_functions(family, tid);
        let watch = self.watches.entry(process).or_default();
        if watch.renewals < MOST_RENEWALS && !watch.warm.is_empty() {
            watch.renewals += 1;
            watch.renew(family, tid, None);
        }
        if !has_begun_more {
            return;
        }
        // It entered these functions before they were watched.
        for (module, offset) in RawStack::take(parent, family.space(tid)).tested_frames() {
            let library = watch.libraries.iter().find(|one| one.module == module);
            if let Some(&library) = library {
                watch.mark_sites(family, tid, library.bias + offset);
            }
        }
    }

    fn on_end(&mut self, tid: Pid) {
        self.watches.remove(&tid);
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        if let Some(watch) = self.watches.get_mut(&family.threads[&thread.tid()].process) {
            for gone in &change.removed {
                watch.libraries.retain(|library| library != gone);
                watch.points.retain(|&address, _| !gone.contains(address));
                watch.warm.retain(|&address| !gone.contains(address));
            }
        }
        self.mark_functions(family, thread.tid());
    }

    fn on_cue(&mut self, family: &mut Family, cue: Cue) {
        let Cue::Turn(id) = cue else {
            return;
        };
        let released = family.threads.iter().find(|(_, thread)| thread.id == id);
        if let Some((&tid, thread)) = released
            && let Some(watch) = self.watches.get_mut(&thread.process)
            && watch.renewals < 2 * MOST_RENEWALS
        {
            watch.renewals += 1;
            for point in watch.points.values_mut() {
                point.threads = 0;
            }
            watch.renew(family, tid, None);
        }
    }

    fn on_held(&mut self, family: &mut Family, hit: &Hit) {
        let Some(watch) = self.watches.get_mut(&hit.process) else {
            return;
        };
        let address = hit.registers.pc();
        let is_surveyed = watch.libraries.iter().any(|one| one.contains(address));
        if !is_surveyed {
            return;
        }
        watch.mark_sites(family, hit.tid, address);
        if let Some(point) = watch.points.get(&address) {
            self.recorder.record_hold(family, hit, point.marked);
        }
        // What the threads do from here on is what the hold is about.
        watch.tallies.clear();
        self.on_cue(family, Cue::Turn(hit.id));
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        let address = hit.registers.pc();
        if !family.has_own_space(hit.process) {
            return Reaction::Pass;
        }
        if hit.owners.has(Owner::Return) {
            self.recorder.on_return(family, hit);
        }
        if hit.owners.has(Owner::FunctionEntry) {
            if let Some(watch) = self.watches.get_mut(&hit.process) {
                watch.mark_sites(family, hit.tid, address);
            }
            family.space(hit.tid).clear(Owner::FunctionEntry, address);
        } else if !hit.owners.has(Owner::Site) {
            return Reaction::Pass;
        }
        self.on_site(family, hit).unwrap_or_else(|| {
            family.space(hit.tid).clear(Owner::Site, address);
            Reaction::News
        })
    }
}
