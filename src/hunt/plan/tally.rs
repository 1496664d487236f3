//! How much of each library a hunt has covered, for the report.

use std::collections::BTreeMap;

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;

use super::attempt::Attempt;
use super::obligations::{Obligation, Obligations, OrderKey};
use crate::elf::Module;
use crate::hunt::model::Model;
use crate::nearby::NearbySet;
use crate::note::Note;
use crate::report::{HoldCoverage, LibraryCoverage};
use crate::scenario::{Layer, Schedule};
use crate::supervise::{BlindSpot, LOOP_VISITS, Location, Outcome, Site};

#[derive(Default)]
pub struct Tally {
    reached: NearbySet<Site>,
    held: NearbySet<Site>,
    /// The trials in which one hold, and more than one, caught their threads.
    singles: u64,
    pairs: u64,
    /// Each variable that two threads both set up, and the store.
    double_inits: Vec<(Location, Site)>,
    /// The conflicts on unlocked globals.
    unlocked: FnvHashSet<[Site; 2]>,
    /// The conflicts of which one side has been held until the other had come, or could not.
    tried: FnvHashSet<[Site; 2]>,
    pub loaded: FnvHashSet<&'static Module>,
    pub scripts: FnvHashSet<String>,
    /// Or a second process that uses the same data.
    pub has_second_thread: bool,
    has_mpi_threads: bool,
    /// A timed wait has outlasted the longest blind hold.
    pub has_long_wait: bool,
    pub older_glibc_note: Option<Note>,
    /// One that its thread comes to more often than is recorded, and that may then still matter.
    loop_site: Option<Site>,
}

/// The same for all orders of a conflict.
fn sites_of(key: &OrderKey) -> [Site; 2] {
    let mut sites = [key.own, key.other];
    sites.sort_by_key(|site| {
        let is_infrastructure = site.module().is_some_and(Module::is_infrastructure);
        (is_infrastructure, site.file(), site.address())
    });
    sites
}

fn row_of(site: Site) -> &'static str {
    match site.file_call() {
        Some(_) => LibraryCoverage::FILES,
        None => site.file(),
    }
}

fn conflicts_of(obligations: &[Obligation]) -> impl Iterator<Item = [Site; 2]> {
    obligations
        .iter()
        .filter_map(|obligation| match obligation {
            Obligation::Order(key) => Some(sites_of(key)),
            _ => None,
        })
}

/// A site in a conflict whose later visits went unseen.
fn unfinished_conflict(model: &Model) -> Option<Site> {
    let conflicts = model.conflicts.iter();
    let sides = conflicts.filter_map(|&conflict| model.sides(conflict));
    let mut visits = sides.flat_map(|(own, other)| [own, other]);
    Some(visits.find(|visit| visit.is_last_seen)?.site)
}

/// A site that still came to new data, beside another thread, when it was last seen. Only a small
/// trace follows loops at all.
fn unfinished_walk(model: &Model) -> Option<Site> {
    model.trace.is_small().then_some(())?;
    let mut touched = FnvHashSet::default();
    let (.., last) = model.trace.visits().find(|&(position, thread, visit)| {
        let is_new = touched.insert((thread, visit.site, &visit.touches));
        is_new
            && visit.is_last_seen
            && visit.occurrence >= LOOP_VISITS
            && model.has_company(position)
    })?;
    Some(last.site)
}

impl Tally {
    pub fn note_trial(&mut self, schedule: &Schedule, outcome: &Outcome) {
        let trace = &outcome.trace;
        if self.older_glibc_note.is_none() {
            self.older_glibc_note = outcome.older_glibc_note.clone();
        }
        self.reached
            .extend(trace.visits().map(|(.., visit)| visit.site));
        self.has_mpi_threads |= trace.has_mpi_threads;
        self.loaded.extend(&trace.loaded);
        self.scripts.extend(trace.scripts.iter().cloned());
        self.has_second_thread = self.has_second_thread
            || trace.visits().any(|(_, thread, _)| {
                trace.layer == Layer::Processes || !trace.is_first_of_process(thread)
            });

        let holds = schedule.holds().iter().zip(&outcome.forcing.holds);
        let caught = holds
            .filter(|(_, outcome)| outcome.is_caught())
            .map(|(hold, _)| hold)
            .collect_vec();
        self.held
            .extend(caught.iter().filter_map(|hold| Site::of(hold)));
        match &caught[..] {
            [] => {}
            [_, second, ..] if !second.independent => self.pairs += 1,
            _ => self.singles += 1,
        }
    }

    pub fn note_loops(&mut self, model: &Model) {
        self.loop_site = self.loop_site.or_else(|| match model.trace.layer {
            Layer::Native => unfinished_walk(model),
            Layer::Processes | Layer::Python => unfinished_conflict(model),
        });
    }

    pub fn note_unlocked(&mut self, orders: &[OrderKey]) {
        self.unlocked.extend(orders.iter().map(sites_of));
    }

    pub fn note_tried(&mut self, obligations: &[Obligation]) {
        self.tried.extend(conflicts_of(obligations));
    }

    /// Whether it is for a conflict on an unlocked global that has yet to be tried.
    pub fn is_untried(&self, attempt: &Attempt) -> bool {
        conflicts_of(&attempt.settles)
            .any(|sites| self.unlocked.contains(&sites) && !self.tried.contains(&sites))
    }

    pub fn note_double_init(&mut self, variable: Location, store: Site) {
        if self
            .double_inits
            .iter()
            .all(|&(known, _)| known != variable)
        {
            self.double_inits.push((variable, store));
        }
    }

    pub fn notes(&self) -> Vec<Note> {
        const MOST: usize = 4;
        let note = |(variable, store): &(Location, Site)| Note::DoubleInit {
            variable: variable.variable_name(),
            place: store.origin(),
        };
        let double_inits = self.double_inits.iter().take(MOST).map(note);
        double_inits
            .chain(self.loop_site.map(|site| Note::LaterRoundsLeftOut {
                place: site.origin(),
            }))
            .chain(self.has_long_wait.then_some(Note::LongWaitLeftOut))
            .chain(self.has_mpi_threads.then_some(Note::MpiThreadsLeftOut))
            .collect()
    }

    pub fn holds(&self, exhausted: bool) -> HoldCoverage {
        HoldCoverage {
            sites_reached: self.reached.union(&self.held).count(),
            sites_held: self.held.len(),
            singles_held: self.singles,
            pairs_held: self.pairs,
            exhausted,
        }
    }

    /// A conflict counts once for all its orders, in the library of one of its sites.
    pub fn libraries(&self, obligations: &Obligations) -> Vec<LibraryCoverage> {
        let mut rows: BTreeMap<&str, LibraryCoverage> = BTreeMap::new();
        for site in &self.reached {
            rows.entry(row_of(*site)).or_default().sites += 1;
        }
        // Whether all its orders are settled.
        let mut conflicts: FnvHashMap<[Site; 2], bool> = FnvHashMap::default();
        for (obligation, standing) in obligations.iter() {
            match obligation {
                Obligation::Order(key) => {
                    let sites = sites_of(key);
                    *conflicts.entry(sites).or_insert(true) &= standing.is_settled();
                    if self.unlocked.contains(&sites) && !self.tried.contains(&sites) {
                        let [own, other] = [key.own, key.other].map(Site::address);
                        let file = key.own.file();
                        log::debug!("untried in {file}: {own:x?} before {other:x?}, {standing:?}");
                    }
                }
                Obligation::Sight(BlindSpot::Code(module, why)) => {
                    rows.entry(&module.label).or_default().left_out = Some(why.to_string());
                }
                Obligation::Library(module) if !standing.is_settled() => {
                    let why = "the hunt reached its limit before a recording of it had ended";
                    rows.entry(&module.label).or_default().left_out = Some(why.into());
                }
                _ => {}
            }
        }
        for (sites, is_forced) in conflicts {
            let row = rows.entry(row_of(sites[0])).or_default();
            row.conflicts += 1;
            row.forced += usize::from(is_forced);
            if self.unlocked.contains(&sites) {
                row.unlocked += 1;
                row.unlocked_tried += usize::from(self.tried.contains(&sites));
            }
        }
        let named = rows.into_iter().map(|(path, row)| LibraryCoverage {
            path: path.into(),
            ..row
        });
        named
            .sorted_by_key(|row| std::cmp::Reverse(row.sites))
            .collect()
    }
}
