//! The recordings that are left for last, since large libraries make them slow and they seldom show more.
//!
//! Until then a search does without the large libraries that only a main thread runs, and a
//! recording under a hold does without those that the hold is not in.

use itertools::Itertools;

use super::Planner;
use super::attempt::Attempt;
use super::obligations::{Obligation, Standing};
use crate::elf::Module;
use crate::report::{Unsettled, UnsettledState};
use crate::supervise::{LargeLibrary, Scope};

#[derive(Default)]
pub struct Postponed {
    /// All else has been done, so nothing is postponed any more.
    pub is_due: bool,
    libraries: Vec<LargeLibrary>,
    /// The holds under which a recording has missed something.
    holds: Vec<Attempt>,
}

impl Postponed {
    /// For the report.
    pub fn unrecorded(&self, scope: &Scope) -> Vec<Unsettled> {
        let libraries = self.libraries.iter().map(|&(library, _)| library);
        let names = libraries
            .filter(|library| scope.lacks_large(library))
            .map(Module::name);
        let row = |name: String| Unsettled {
            state: UnsettledState::Open,
            what: format!("{name}, a large library that only the main thread ran"),
            count: 1,
        };
        names.sorted().dedup().map(row).collect()
    }
}

impl Planner {
    /// Gives back those that are not to wait.
    pub(super) fn postpone_libraries(&mut self, libraries: Vec<LargeLibrary>) -> Vec<LargeLibrary> {
        if self.postponed.is_due {
            return libraries;
        }
        for (library, start) in libraries {
            if !self.scope.has_large(library, start)
                && !self.postponed.libraries.contains(&(library, start))
            {
                self.postponed.libraries.push((library, start));
                self.obligations.add(Obligation::Postponed);
            }
        }
        Vec::new()
    }

    /// A recording under this hold has missed a library, where a thread may have taken a new path.
    pub(super) fn record_again_under(&mut self, attempt: Attempt) {
        if self.postponed.is_due {
            let (shape, cost) = (attempt.shape, attempt.cost);
            self.plan_recording(shape, Some(attempt), cost);
        } else {
            self.postponed.holds.push(attempt);
            self.obligations.add(Obligation::Postponed);
        }
    }

    pub(super) fn take_up_postponed(&mut self) {
        if !self.obligations.is_last_open(&Obligation::Postponed) {
            return;
        }
        let Postponed {
            libraries, holds, ..
        } = std::mem::take(&mut self.postponed);
        self.postponed.is_due = true;
        self.obligations
            .set(Obligation::Postponed, Standing::Forced);
        if self.scope.add_libraries(&libraries) {
            self.record_anew(&libraries);
        }
        for attempt in holds {
            self.record_again_under(attempt);
        }
    }
}
