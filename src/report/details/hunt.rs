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

impl Coverage {
    pub(super) fn render(&self, page: &mut Page) {
        let trials = self
            .trials
            .iter()
            .map(|(strategy, count)| format!("{count} {strategy}"))
            .join(", ");
        let trials = (!trials.is_empty()).then(|| {
            vec![
                "trials".into(),
                format!("{trials}, in {:.1} s with seed {}", self.seconds, self.seed),
            ]
        });
        let holds = self.holds.as_ref().map(|HoldCoverage { sites_reached, sites_held, singles_held, pairs_held, exhausted }| {
            let end = if *exhausted { "; no schedule of up to two holds was left" } else { "" };
            vec![
                "holds".into(),
                format!("{sites_held} of {sites_reached} sites reached were held, in {singles_held} schedules of one hold and {pairs_held} of two{end}"),
            ]
        });
        page.titled_table("Covered", trials.into_iter().chain(holds));
        let dropped = self
            .dropped_orders
            .iter()
            .map(|order| vec![order.calls.join(", "), order.reason.clone()]);
        page.titled_table("Orders left out, because they fail on one thread", dropped);
    }
}
