//! What a hunt covered.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use serde::Serialize;

use crate::elf::file_name;
use crate::report::counted;
use crate::report::page::Page;

#[derive(Debug, Serialize)]
pub struct Coverage {
    /// By strategy.
    pub trials: BTreeMap<String, u64>,
    pub seconds: f64,
    pub seed: u64,
    pub holds: Option<HoldCoverage>,
    /// Every conflict that the surveys found was forced, and no code that ran was left unsearched.
    pub complete: bool,
    pub libraries: Vec<LibraryCoverage>,
    pub dropped_orders: Vec<DroppedOrder>,
    /// An estimate for the conflicts that are known and not yet forced.
    #[serde(skip)]
    pub time_left: Option<Duration>,
}

#[derive(Debug, Default, Serialize)]
pub struct LibraryCoverage {
    pub path: String,
    pub sites: usize,
    pub conflicts: usize,
    pub forced: usize,
    /// Why some of its code was not searched.
    pub left_out: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct HoldCoverage {
    pub sites_reached: usize,
    pub sites_held: usize,
    /// Trials with one hold, and with several.
    pub singles_held: u64,
    pub pairs_held: u64,
    /// Whether the planner had no schedule left.
    pub exhausted: bool,
}

/// An order of the calls that fails on one thread, and so is left out of the search.
#[derive(Debug, Clone, Serialize)]
pub struct DroppedOrder {
    pub calls: Vec<String>,
    pub reason: String,
}

impl HoldCoverage {
    fn in_words(&self) -> String {
        let mut words = format!(
            "{} of {} sites reached were held, in {} schedules of one hold and {} of several",
            self.sites_held, self.sites_reached, self.singles_held, self.pairs_held
        );
        if self.exhausted {
            words += "; no planned schedule was left";
        }
        words
    }
}

impl Coverage {
    /// What a search without a fault is worth.
    pub fn worth(&self) -> String {
        let conflicts: usize = self.libraries.iter().map(|library| library.conflicts).sum();
        let forced: usize = self.libraries.iter().map(|library| library.forced).sum();
        let all = counted(conflicts, "conflict");
        if self.complete {
            return format!("the search is complete, with {forced} of {all} forced both ways");
        }
        if self.holds.is_none() {
            return "the search is partial, since nothing was held".into();
        }
        let rest = match self.time_left {
            Some(time) if !time.is_zero() => format!(
                "the rest needs about {:.0} s more",
                time.as_secs_f64().ceil()
            ),
            Some(_) => "more time would not complete it".into(),
            None => "no survey had finished".into(),
        };
        format!("the search is partial, with {forced} of {all} forced, and {rest}")
    }

    /// For a search that is not complete.
    pub fn in_short(&self) -> String {
        let conflicts: usize = self.libraries.iter().map(|library| library.conflicts).sum();
        let forced: usize = self.libraries.iter().map(|library| library.forced).sum();
        let trials = counted(self.trials.values().sum::<u64>(), "trial");
        format!(
            "no fault in {trials}, with {forced} of {} forced",
            counted(conflicts, "conflict")
        )
    }

    pub(super) fn render(&self, page: &mut Page) {
        let mut rows = Vec::new();
        if !self.trials.is_empty() {
            let counts = self
                .trials
                .iter()
                .map(|(strategy, count)| format!("{count} {strategy}"))
                .join(", ");
            let trials = format!("{counts}, in {:.1} s with seed {}", self.seconds, self.seed);
            rows.push(vec!["trials".into(), trials]);
        }
        if let Some(holds) = &self.holds {
            rows.push(vec!["holds".into(), holds.in_words()]);
        }
        let is_notable =
            |library: &&LibraryCoverage| library.conflicts > 0 || library.left_out.is_some();
        for library in self.libraries.iter().filter(is_notable) {
            let mut words = format!(
                "{} of {} forced, at {}",
                library.forced,
                counted(library.conflicts, "conflict"),
                counted(library.sites, "site")
            );
            if let Some(reason) = &library.left_out {
                words += &format!("; left out: {reason}");
            }
            rows.push(vec![file_name(&library.path), words]);
        }
        page.titled_table("Covered", rows);
        let dropped = self
            .dropped_orders
            .iter()
            .map(|order| vec![order.calls.join(", "), order.reason.clone()]);
        page.titled_table("Orders left out, because they fail on one thread", dropped);
    }
}
