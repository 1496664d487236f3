//! What a hunt covered.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use crate::report::page::Page;

#[derive(Debug, Serialize)]
pub struct Coverage {
    /// By strategy.
    pub trials: BTreeMap<String, u64>,
    pub seconds: f64,
    pub seed: u64,
    pub holds: Option<HoldCoverage>,
    pub dropped_orders: Vec<DroppedOrder>,
}

#[derive(Debug, Serialize)]
pub struct HoldCoverage {
    pub sites_reached: usize,
    pub sites_held: usize,
    /// Trials with one hold, and with two.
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
            "{} of {} sites reached were held, in {} schedules of one hold and {} of two",
            self.sites_held, self.sites_reached, self.singles_held, self.pairs_held
        );
        if self.exhausted {
            words += "; no schedule of up to two holds was left";
        }
        words
    }
}

impl Coverage {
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
        page.titled_table("Covered", rows);
        let dropped = self
            .dropped_orders
            .iter()
            .map(|order| vec![order.calls.join(", "), order.reason.clone()]);
        page.titled_table("Orders left out, because they fail on one thread", dropped);
    }
}
