//! How much of each library a hunt's holds have covered.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use itertools::Itertools;

use super::conflicts::Conflict;
use crate::elf::Module;
use crate::note::Note;
use crate::report::{HoldCoverage, LibraryCoverage};
use crate::supervise::{Omission, Outcome, Site, Visit};

#[derive(Default)]
pub struct Tally {
    reached: HashSet<Site>,
    pub held: HashSet<Site>,
    /// Each conflict in each of its two orders, and whether that has been forced.
    conflicts: HashMap<Conflict, bool>,
    omissions: BTreeMap<String, Omission>,
    /// The trials in which one hold, and more than one, caught their threads.
    pub singles: u64,
    pub pairs: u64,
    /// A survey ended before its trial did.
    pub has_partial_survey: bool,
    /// The libraries that some survey of a command has watched.
    begun: HashSet<&'static Module>,
    /// The trials that have come back, and the time that they took.
    trials: u32,
    spent: Duration,
    /// Each variable that two threads both set up, and the store.
    double_inits: Vec<(Site, Site)>,
}

impl Tally {
    pub fn note_outcome(&mut self, outcome: &Outcome) {
        let trace = &outcome.trace;
        self.trials += 1;
        self.spent += outcome.elapsed;
        self.begun.extend(&trace.watched);
        self.reached
            .extend(trace.visits.iter().map(|visit| visit.site));
        for (module, why) in &trace.omissions {
            self.omissions.insert(module.label.clone(), *why);
        }
    }

    pub fn note_conflicts(&mut self, conflicts: &[Conflict], is_forced: bool) {
        for &conflict in conflicts {
            *self.conflicts.entry(conflict).or_default() |= is_forced;
        }
    }

    pub fn has_forced(&self, conflicts: &[Conflict]) -> bool {
        conflicts
            .iter()
            .all(|conflict| self.conflicts.get(conflict) == Some(&true))
    }

    /// Says whether another thread, `meanwhile`, ran the very store that one was held at.
    pub fn note_double_init(
        &mut self,
        variable: Option<Site>,
        store: Site,
        meanwhile: &[Visit],
    ) -> bool {
        let Some(variable) = variable else {
            return false;
        };
        let is_same_store = |visit: &Visit| visit.site == store && visit.writes(variable);
        let is_double = meanwhile.iter().any(is_same_store);
        let is_known = |&(known, _): &(Site, Site)| known == variable;
        if is_double && !self.double_inits.iter().any(is_known) {
            self.double_inits.push((variable, store));
        }
        is_double
    }

    pub fn notes(&self) -> Vec<Note> {
        const MOST: usize = 4;
        let note = |(variable, store): &(Site, Site)| Note::DoubleInit {
            variable: variable.module.variable_name(variable.offset),
            place: store.module.origin(store.offset),
        };
        self.double_inits.iter().take(MOST).map(note).collect()
    }

    pub fn time_for(&self, trials: u32) -> Option<Duration> {
        Some(self.spent.checked_div(self.trials)? * trials)
    }

    pub fn has_begun_on(&self, module: &Module) -> bool {
        self.begun.contains(module)
    }

    pub fn has_gaps(&self) -> bool {
        self.has_partial_survey
            || !self.omissions.is_empty()
            || self.conflicts.values().any(|is_forced| !is_forced)
    }

    pub fn holds(&self, exhausted: bool) -> HoldCoverage {
        HoldCoverage {
            sites_reached: self.reached.len(),
            sites_held: self.held.len(),
            singles_held: self.singles,
            pairs_held: self.pairs,
            exhausted,
        }
    }

    /// A conflict counts once for both its orders, in the library of one of its sites.
    pub fn libraries(&self) -> Vec<LibraryCoverage> {
        let mut rows: BTreeMap<&str, LibraryCoverage> = BTreeMap::new();
        for site in &self.reached {
            rows.entry(&site.module.label).or_default().sites += 1;
        }
        let mut pairs: HashMap<[Site; 2], bool> = HashMap::new();
        for (&(first, second), &is_forced) in &self.conflicts {
            let mut pair = [first, second];
            pair.sort_by_key(|site| {
                (
                    site.module.is_infrastructure(),
                    &site.module.label,
                    site.offset,
                )
            });
            *pairs.entry(pair).or_insert(true) &= is_forced;
        }
        for ([site, _], is_forced) in pairs {
            let row = rows.entry(&site.module.label).or_default();
            row.conflicts += 1;
            row.forced += usize::from(is_forced);
        }
        for (path, why) in &self.omissions {
            rows.entry(path).or_default().left_out = Some(why.to_string());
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
