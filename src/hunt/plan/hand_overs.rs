//! Holds that keep a thread inside its hand-over to the profiler, while the others make theirs.
//!
//! These come before all else. A recording would find the simplest of them too, but only as one
//! conflict among thousands.

use std::sync::Arc;

use fnv::FnvHashSet;
use itertools::Itertools;

use super::Planner;
use super::attempt::Attempt;
use super::lead_up::LeadUps;
use super::obligations::Obligation;
use super::queue::Work;
use crate::hunt::model::Model;
use crate::scenario::{Actor, Crowd, Hold};
use crate::startup::{Happening, History, ProcessHistory, StartupEvent};
use crate::supervise::{Deed, Location, Site, Visit};

/// Each hand-over that a process made, with the site at which rocprofiler-register called the profiler.
fn deliveries(process: &ProcessHistory) -> Vec<(&StartupEvent, Site)> {
    let events = process.own_events().iter();
    let deliveries = events.filter(|event| matches!(event.what, Happening::Deliver { .. }));
    deliveries
        .filter_map(|event| Some((event, Location::of_call(event.caller.code?)?.into())))
        .collect()
}

/// Whom to hold where, and at which visit, in a process in which several threads register.
fn holds_in(process: &ProcessHistory) -> Vec<(Site, Crowd, u32)> {
    let offers = process
        .own_events()
        .iter()
        .filter(|event| event.registers().is_some());
    if offers.map(|offer| offer.tid).all_equal() {
        return Vec::new();
    }
    let (deliveries, mut holds) = (deliveries(process), Vec::new());
    for (position, &(delivery, site)) in deliveries.iter().enumerate() {
        let crowd = if delivery.tid == process.pid {
            Crowd::Mains
        } else {
            Crowd::Workers
        };
        // Holds count visits only from when the process has a second thread, which is not recorded.
        let earlier = deliveries[..position].iter();
        let own = earlier
            .filter(|(other, _)| other.tid == delivery.tid)
            .count();
        holds.extend((1..=own as u32 + 1).map(|occurrence| (site, crowd, occurrence)));
    }
    holds
}

impl Planner {
    /// `history` is that of a first run.
    pub(super) fn plan_hand_overs(&mut self, history: &History) {
        let all = history.processes.iter().flat_map(deliveries);
        let sites = all.map(|(_, site)| site).collect_vec();
        self.hand_over_sites = sites.iter().copied().unique().collect();
        if self.shapes[0].schedule.is_of_command() {
            for (site, crowd, occurrence) in history.processes.iter().flat_map(holds_in).unique() {
                self.plan_overlap(0, site, crowd, occurrence);
            }
            return;
        }
        // The first test thread makes them all, and beside its last none is left for the others.
        for shape in self.shapes_of_each_beginning() {
            for (position, &site) in sites.iter().enumerate().dropping_back(1) {
                let occurrence = sites[..=position]
                    .iter()
                    .filter(|&&own| own == site)
                    .count();
                self.plan_overlap(shape, site, Crowd::Everybody, occurrence as u32);
            }
        }
    }

    /// One for each two groups with which the first two test threads can begin.
    /// It is one without barriers, if there is such a one.
    fn shapes_of_each_beginning(&self) -> Vec<usize> {
        let beginning = |shape: usize| {
            let lanes = self.shapes[shape].schedule.lanes.iter();
            lanes.take(2).map(|lane| lane.groups.first()).collect_vec()
        };
        (0..self.shapes.len())
            .filter(|&shape| self.has_fewest_threads(shape))
            .sorted_by_key(|&shape| self.shapes[shape].schedule.barriers)
            .unique_by(|&shape| beginning(shape))
            .collect()
    }

    fn plan_overlap(&mut self, shape: usize, site: Site, crowd: Crowd, occurrence: u32) {
        let lead_up = Arc::new(self.shapes[shape].schedule.clone());
        let mut attempt = Attempt::new(shape, lead_up, Actor::AnyOf(crowd), site, occurrence);
        let obligation = Obligation::HandOver {
            shape,
            crowd,
            site,
            occurrence,
        };
        self.obligations.add(obligation.clone());
        attempt.settles.push(obligation);
        self.queue.push(Work::Holds(vec![attempt]));
    }

    /// A thread may look whether it is alone, and say only then that it has come. So at each store
    /// on its way in, it waits until another is inside its own hand-over.
    pub(super) fn plan_overlaps_on_the_way_in(
        &mut self,
        shape: usize,
        model: &Model,
        lead_ups: &mut LeadUps,
    ) {
        let trace = model.trace;
        let inside = trace
            .visits()
            .filter(|(.., visit)| self.hand_over_sites.contains(&visit.site));
        let inside = inside.unique_by(|&(_, thread, _)| thread).collect_vec();
        for ((first_inside, ..), (second_inside, _, call)) in inside.into_iter().tuple_windows() {
            for (position, store, variable) in stores_on_the_way(model, first_inside, second_inside)
            {
                let obligation = Obligation::WayIn(store.site, variable);
                if Some(variable.module) != call.site.module()
                    || lead_ups.holds_before(position) > 0
                    || !self.is_share(store.site)
                    || !self.obligations.add(obligation.clone())
                {
                    continue;
                }
                let [first, second] =
                    [first_inside, second_inside].map(|at| trace.actor_at(at).clone());
                let hold = Hold {
                    then: vec![second.clone()],
                    ..store.hold(first.clone())
                };
                let lead_up = Arc::new(lead_ups.to(position).with_holds(vec![hold]));
                let mut attempt = Attempt::new(shape, lead_up, second, call.site, 1);
                (attempt.partner, attempt.settles) = (Some(first), vec![obligation]);
                self.queue.push(Work::Holds(vec![attempt]));
            }
        }
    }
}

/// The stores that one thread makes without a lock before the position `own`, to variables that
/// another uses before `other`.
fn stores_on_the_way<'a>(
    model: &Model<'a>,
    own: usize,
    other: usize,
) -> Vec<(usize, &'a Visit, Location)> {
    let way_to = |end: usize| {
        let visits = model.visits().take_while(move |&(at, _)| at < end);
        let own = visits.filter(move |&(at, _)| {
            model.trace.events[at].thread == model.trace.events[end].thread
        });
        own.flat_map(|(at, visit)| {
            visit
                .variables()
                .map(move |(variable, deed)| (at, visit, variable, deed))
        })
    };
    let used: FnvHashSet<Location> = way_to(other).map(|(.., variable, _)| variable).collect();
    let stores = way_to(own).filter(|&(at, _, variable, deed)| {
        matches!(deed, Deed::Write | Deed::Update)
            && used.contains(&variable)
            && model.sections.locks_at(at).next().is_none()
    });
    stores
        .map(|(at, visit, variable, _)| (at, visit, variable))
        .collect()
}
