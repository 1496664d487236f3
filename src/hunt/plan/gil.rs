//! Holds for native code that Python's threads run, which the GIL keeps apart until one lets it go.

use std::sync::Arc;

use itertools::Itertools;

use super::Planner;
use super::attempt::Attempt;
use super::obligations::Obligation;
use super::queue::Work;
use crate::elf::Module;
use crate::hunt::model::Model;
use crate::scenario::{Hold, Layer};
use crate::startup::History;
use crate::supervise::{Catch, Location, Site};

pub fn request_in(history: &History) -> Option<Site> {
    let request = |module: &'static Module| {
        Some(
            Location {
                module,
                offset: module.gil_request()?,
            }
            .into(),
        )
    };
    history.modules().find_map(request)
}

impl Planner {
    /// The attempt has held a thread that had the GIL, so that nobody could overtake. That thread is now
    /// held where it has next let the GIL go. It keeps its other locks until then.
    pub(super) fn plan_without_gil(&mut self, blocked: &Attempt, catch: &Catch) -> Option<()> {
        let request = self.gil_request.filter(|_| {
            blocked.lead_up.holds().is_empty() && blocked.lead_up.layer() == Layer::Native
        })?;
        // The sites of one function mostly lead to the same place.
        let obligation = Obligation::WithoutGil(blocked.site.function());
        self.obligations.add(obligation.clone()).then_some(())?;
        let passing = Hold {
            thread: catch.thread.clone(),
            then: vec![catch.thread.clone()],
            until: Vec::new(),
            ..blocked.hold()
        };
        let lead_up = match blocked.begins_freely {
            Some(_) => &self.shapes[blocked.shape].schedule,
            None => &blocked.lead_up,
        };
        let lead_up = Arc::new(lead_up.with_holds(vec![passing]));
        let mut attempt = Attempt::new(blocked.shape, lead_up, catch.thread.clone(), request, 1);
        attempt.partner = blocked
            .partner
            .clone()
            .filter(|partner| *partner != catch.thread);
        attempt.cost = blocked.cost
            * if blocked.site.is_users_own() {
                1.0
            } else {
                4.0
            };
        attempt.settles.push(obligation);
        self.queue.push(Work::Holds(vec![attempt]));
        Some(())
    }

    /// A thread that asks for the GIL while Python exits is ended on the spot. So each is held at its
    /// last request from each place, until the main thread is done.
    pub(super) fn plan_late_callbacks(&mut self, shape: usize, cost: f64, model: &Model) {
        let trace = model.trace;
        let requests = trace.visits().rev().filter(|&(_, thread, visit)| {
            visit.asks_for_gil() && !trace.is_first_of_process(thread)
        });
        let last_ones = requests.unique_by(|&(.., visit)| visit.site).collect_vec();
        for ((_, thread, visit), rank) in last_ones.into_iter().zip(0..) {
            let obligation = Obligation::LateCallback(visit.site);
            if !self.is_share(visit.site) || !self.obligations.add(obligation.clone()) {
                continue;
            }
            let lead_up = Arc::new(self.shapes[shape].schedule.clone());
            let mut attempt = Attempt::at(shape, lead_up, trace.actor(thread).clone(), visit);
            (attempt.settles, attempt.cost) = (vec![obligation], cost + f64::from(rank));
            self.queue.push(Work::Holds(vec![attempt]));
        }
    }
}
