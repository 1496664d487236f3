//! A pool may give all its tasks to one worker, and a recording then shows no conflict between them.
//!
//! In native code the choice of a worker is itself a conflict. Python's standard library and the
//! kernel make it unseen, so there each worker is kept at its task while the others take the next.

use fnv::FnvHashSet;
use itertools::Itertools;

use super::Planner;
use super::attempt::Attempt;
use super::lead_up::LeadUps;
use crate::hunt::model::Model;
use crate::scenario::Layer;
use crate::supervise::{Trace, Visit, What};

/// Where a worker may be at the start of a task, with the position of each visit.
fn task_starts(trace: &Trace) -> Vec<(usize, &Visit)> {
    let mut starts = match trace.layer {
        Layer::Native => Vec::new(),
        Layer::Python => {
            let firsts = trace.visits().unique_by(|&(_, thread, _)| thread);
            firsts
                .map(|(position, _, visit)| (position, visit))
                .collect()
        }
        Layer::Processes => first_visits_after_a_message(trace),
    };
    starts.retain(|&(position, _)| !trace.actor_at(position).is_main());
    starts
}

fn first_visits_after_a_message(trace: &Trace) -> Vec<(usize, &Visit)> {
    let mut with_message = FnvHashSet::default();
    let mut visits = Vec::new();
    for (position, event) in trace.events.iter().enumerate() {
        match &event.what {
            What::Received { .. } => _ = with_message.insert(event.thread),
            What::Visit(visit)
                if !visit.touches.is_empty() && with_message.remove(&event.thread) =>
            {
                visits.push((position, visit));
            }
            _ => {}
        }
    }
    visits
}

impl Planner {
    /// `model` is that of a recording without holds.
    pub(super) fn plan_busy_workers(
        &mut self,
        shape: usize,
        cost: f64,
        model: &Model,
        lead_ups: &mut LeadUps,
    ) {
        let starts = task_starts(model.trace).into_iter();
        for (position, visit) in starts.unique_by(|(_, visit)| visit.site) {
            if self.is_share(visit.site) {
                let worker = model.trace.actor_at(position).clone();
                let mut attempt = Attempt::at(shape, lead_ups.to(position), worker, visit);
                attempt.cost = cost;
                self.plan_recording_under(attempt, false);
            }
        }
    }
}
