//! Turns a recording into the obligations and the holds that follow from it.

use std::sync::Arc;

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;

use super::attempt::Attempt;
use super::environment::{self, Crossing};
use super::lead_up::LeadUps;
use super::memory::Extent;
use super::obligations::{Doubt, Obligation, OrderKey, Standing};
use super::pairs::{self, Circumstances};
use super::queue::Work;
use super::{Planner, Size};
use crate::elf::Purpose;
use crate::finding::stable_hash;
use crate::hunt::model::Model;
use crate::hunt::settings::randomness;
use crate::nearby::NearbySet;
use crate::scenario::{Actor, Hold, Layer, Schedule};
use crate::supervise::{Deed, Location, Site, Visit, What};
use crate::workers::Shard;

/// A failure that needs more holds in a row than this is not looked for by its conflicts.
const MOST_HOLDS: usize = 8;
/// Holds at sites with no known conflict, for each shape. They are spread evenly over its trace.
const MOST_SPARE_HOLDS: usize = 1024;

/// One hold finds most faults, so this many are tried before a further one is added to any.
const SINGLES_FIRST: f64 = 24.0;

/// A conflict of a job's launcher waits for about this many of its ranks'.
const RANKS_FIRST: f64 = 500.0;

/// A hold at no known conflict is owed only after this many that are.
const CONFLICTS_FIRST: f64 = 1000.0;

fn may_meet_unseen(model: &Model) -> bool {
    let mut calls = model.trace.unrecorded_calls.iter().copied();
    calls.any(|position| {
        // What those do to other threads is in the model of order.
        let is_understood = model.visit(position).is_some_and(Visit::starts_or_joins);
        !is_understood && model.has_company(position)
    })
}

fn is_share_of(shard: Shard, site: Site) -> bool {
    let name = || format!("{:?}", site.address());
    shard == Shard::WHOLE || shard.owns(stable_hash(name().as_bytes()) >> 16)
}

/// How far a site is from what the user cares about most.
fn distance(site: Site) -> u32 {
    match site.module() {
        _ if site.is_users_own() => 1,
        Some(module) if module.purpose() == Purpose::GpuStack => 4,
        _ => 8,
    }
}

/// The first of `stores` that the last hold's thread ran although another had meanwhile, and where
/// that hold caught it.
fn repeated_store(stores: &FnvHashMap<Site, Location>, model: &Model) -> Option<(Site, usize)> {
    let (position, held, _) = model.trace.catches().last()?;
    let sets_up = |visit: &Visit| {
        let variable = stores.get(&visit.site);
        variable.is_some_and(|&variable| visit.variables().contains(&(variable, Deed::Write)))
    };
    let mut later = model
        .trace
        .visits()
        .skip_while(|&(at, ..)| at < position)
        .peekable();
    let meanwhile = later.peeking_take_while(|&(_, thread, _)| thread != held);
    let done: FnvHashSet<Site> = meanwhile
        .filter(|(.., visit)| sets_up(visit))
        .map(|(.., visit)| visit.site)
        .collect();
    let (.., again) = later.find(|&(_, thread, visit)| {
        thread == held && done.contains(&visit.site) && sets_up(visit)
    })?;
    Some((again.site, position))
}

impl Planner {
    /// Whether holds there are this shard's. All shards agree on that, whichever recording came first in each.
    pub(super) fn is_share(&self, site: Site) -> bool {
        is_share_of(self.settings.shard, site)
    }

    /// The recording ran under `schedule`, which is that of `parent` if there is one.
    pub(super) fn expand(
        &mut self,
        shape: usize,
        parent: Option<&Attempt>,
        cost: f64,
        schedule: &Schedule,
        model: &Model,
    ) {
        let mut lead_ups = LeadUps::of(model, schedule);
        let known = &mut self.shapes[shape];
        known.roles.learn(model);
        known.entrances = (known.entrances.iter().chain(&lead_ups.entrances))
            .copied()
            .unique()
            .collect();
        let is_first = !std::mem::replace(&mut known.has_spare_holds, true);
        self.plan_crossings(shape, cost, model, &mut lead_ups);
        self.plan_overlaps_on_the_way_in(shape, model, &mut lead_ups);
        self.plan_forks(shape, cost, model, &mut lead_ups);
        if parent.is_none() {
            self.plan_late_callbacks(shape, cost, model);
            self.plan_busy_workers(shape, cost, model, &mut lead_ups);
        }
        self.plan_pairs(shape, parent, cost, model, &mut lead_ups);
        if is_first && model.trace.layer != Layer::Processes {
            self.plan_spare_holds(shape, cost, model, &mut lead_ups);
        }
    }

    fn plan_pairs(
        &mut self,
        shape: usize,
        parent: Option<&Attempt>,
        cost: f64,
        model: &Model,
        lead_ups: &mut LeadUps,
    ) {
        let mut store = None;
        if let Some(parent) = parent {
            let own = repeated_store(&self.shapes[shape].first_time_stores, model);
            let is_the_held_one = own.is_some_and(|(site, _)| site == parent.site);
            if let Some(variable) = parent.initialises.filter(|_| is_the_held_one) {
                self.tally.note_double_init(variable, parent.site);
            }
            let first_catch = model.trace.catches().next().map(|(position, ..)| position);
            store = parent.repeated_store.zip(first_catch).or(own);
        }
        let circumstances = Circumstances {
            test_threads: self.shapes[shape].schedule.lanes.len(),
            is_small: model.trace.is_small()
                && (parent.is_none() || self.shapes[shape].size == Some(Size::Small)),
            repeated_store: store,
            held_at_lock: parent
                .filter(|parent| parent.is_at_unsteady_lock && parent.lead_up.holds().is_empty())
                .map(|parent| parent.site),
            roles: &self.shapes[shape].roles,
        };
        // What a shard's own hold has brought to light, no other shard may see.
        let shard = self.settings.shard;
        let is_ours = |key: &OrderKey| parent.is_some() || is_share_of(shard, key.own);
        let mut random = randomness(self.settings.seed, self.issued);
        let found = pairs::find(
            model,
            &circumstances,
            &mut self.obligations,
            is_ours,
            &mut random,
        );

        log::debug!(
            "{} conflicts give {} new holds, {} of them on unlocked globals",
            model.conflicts.len(),
            found.len(),
            found
                .iter()
                .filter(|pair| !pair.unlocked.is_empty())
                .count()
        );

        // Where two threads are seen to set one thing up, the rest of that schedule is promising.
        let (lead, pace) = match (parent, store) {
            (None, _) => (0.0, 1.0),
            (Some(parent), Some(_)) if parent.repeated_store.is_none() => (0.0, 0.5),
            _ => (SINGLES_FIRST, 3.0),
        };
        match parent {
            Some(parent) if !model.missed_libraries.is_empty() => {
                self.record_again_under(parent.clone());
            }
            Some(parent) if found.is_empty() => self.memory.note(&parent.settles, Extent::Explored),
            _ => {}
        }
        let is_large_program = self.shapes[shape].schedule.is_of_command()
            && (self.shares_runs || !model.trace.is_small());

        let has_ranks = model
            .trace
            .threads
            .values()
            .any(|thread| thread.actor.is_in_rank());

        let mut ranks = FnvHashMap::default();
        for pair in found {
            // Each library has its first turns before any has its hundredth.
            let file = model.visit(pair.position).map(|visit| visit.site.file());
            let rank = *ranks.entry(file).and_modify(|rank| *rank += 1).or_insert(1);
            self.tally.note_unlocked(&pair.unlocked);
            let settles = pair.keys.into_iter().map(Obligation::Order);
            let (Some(visit), ..MOST_HOLDS) = (
                model.visit(pair.position),
                lead_ups.holds_before(pair.position),
            ) else {
                settles.for_each(|obligation| self.note_gap(obligation, Doubt::TooDeep));
                continue;
            };
            let thread = model.trace.actor_at(pair.position).clone();
            let mut attempt = Attempt::at(
                shape,
                lead_ups.towards_meeting(pair.position, &pair.until),
                thread,
                visit,
            );
            attempt.partner = Some(model.trace.actor(pair.partner).clone());
            (attempt.position, attempt.until) = (Some(pair.position), pair.until);
            attempt.settles = settles.collect();
            if parent.is_none() && !model.trace.is_small() && self.is_sharing(shape) {
                attempt.begins_freely = Some(
                    model
                        .trace
                        .crowd_of(model.trace.events[pair.position].thread),
                );
            }
            attempt.initialises = pair.initialises;
            let stores = &mut self.shapes[shape].first_time_stores;
            stores.extend(pair.initialises.map(|variable| (visit.site, variable)));
            attempt.is_at_unsteady_lock = pair.is_at_unsteady_lock;
            attempt.is_unlocked = !pair.unlocked.is_empty();
            attempt.repeated_store = store.map(|(site, _)| site);
            // Setting it up does harm only while it is in use, which takes a second hold.
            let lead = if pair.is_at_unsteady_lock { 0.0 } else { lead };
            // In a large program, what is unlikely in one library waits for all the others.
            let delay = if is_large_program && store.is_none() {
                (1 + pair.rank * u32::from(pair.unlocked.is_empty())) * distance(visit.site)
            } else {
                1
            };
            let is_launchers = has_ranks
                && !(attempt.thread.is_in_rank() && attempt.partner.iter().all(Actor::is_in_rank));
            let lead = if is_launchers {
                lead + RANKS_FIRST
            } else {
                lead
            };
            attempt.cost =
                cost + (lead + pace * f64::from(rank * delay)) / self.shapes[shape].weight;
            self.plan_unless_known(attempt);
        }
    }

    fn plan_unless_known(&mut self, attempt: Attempt) {
        let Some(extent) = self.memory.extent_of(&attempt.settles) else {
            return self.queue.push(Work::Holds(vec![attempt]));
        };
        for order in &attempt.settles {
            self.obligations.set(order.clone(), Standing::Forced);
        }
        self.tally.note_tried(&attempt.settles);
        if extent == Extent::Settled {
            self.plan_recording_under(attempt, true);
        }
    }

    /// These are common enough to be tried before any conflict.
    fn plan_crossings(&mut self, shape: usize, cost: f64, model: &Model, lead_ups: &mut LeadUps) {
        let mut crossings = environment::crossings(model);
        crossings.retain(|crossing| lead_ups.holds_before(crossing.writer) == 0);
        for Crossing { writer, reader } in crossings {
            let Some((change, look)) = model.visit(writer).zip(model.visit(reader)) else {
                continue;
            };
            let obligation = Obligation::Crossing(change.site, look.site);
            if !self.is_share(look.site) || !self.obligations.add(obligation.clone()) {
                continue;
            }
            let [writing, reading] =
                [writer, reader].map(|position| model.trace.actor_at(position).clone());
            let mut lead_up = Schedule::clone(&lead_ups.to(writer));
            if let Some(turns) = &mut lead_up.turns {
                // The reader may have gone first, and is now to wait for the writer's first change.
                if reader < writer {
                    turns.order.retain(|thread| *thread != reading);
                }
                turns.moves_variables = true;
                turns.holds.push(Hold {
                    then: vec![reading.clone()],
                    ..change.hold(writing.clone())
                });
            }
            let mut attempt = Attempt::new(shape, Arc::new(lead_up), reading, look.site, 1);
            (attempt.partner, attempt.settles, attempt.cost) =
                (Some(writing), vec![obligation], cost);
            self.queue.push(Work::Holds(vec![attempt]));
        }
    }

    /// A thread that forks before it has come to any site, as under `--during fork`, is in no conflict.
    fn plan_forks(&mut self, shape: usize, cost: f64, model: &Model, lead_ups: &mut LeadUps) {
        let events = &model.trace.events;
        let mut forks = events
            .iter()
            .positions(|event| matches!(event.what, What::Forked));
        let is_unseen = |&fork: &usize| {
            model
                .visits()
                .all(|(at, _)| at > fork || events[at].thread != events[fork].thread)
        };
        let Some(fork) = forks.find(is_unseen) else {
            return;
        };
        let next_visits = model.next_visits();
        let changes = model.visits().filter(|&(at, visit)| {
            at < fork && visit.matters_to_fork() && model.are_concurrent(at, fork)
        });
        for (position, visit) in
            changes.filter_map(|(at, _)| Some((next_visits[at]?, model.visit(next_visits[at]?)?)))
        {
            if self.is_share(visit.site) && self.obligations.add(Obligation::Fork(visit.site)) {
                let mut attempt = Attempt::at(
                    shape,
                    lead_ups.to(position),
                    model.trace.actor_at(position).clone(),
                    visit,
                );
                attempt.partner = Some(model.trace.actor_at(fork).clone());
                (attempt.settles, attempt.cost) = (vec![Obligation::Fork(visit.site)], cost + 1.0);
                self.queue.push(Work::Holds(vec![attempt]));
            }
        }
    }

    /// Threads may meet where no recording shows it, as inside the C runtime or in the kernel. A
    /// small subject that goes there beside another thread is owed all these holds. So is the user's own
    /// Python, where a local variable may lead to anything.
    fn plan_spare_holds(&mut self, shape: usize, cost: f64, model: &Model, lead_ups: &mut LeadUps) {
        if model.trace.threads.len() < 2 {
            return;
        }
        let mut seen = NearbySet::default();
        let visits = model
            .visits()
            .filter(|(_, visit)| seen.insert(visit.site) && self.is_share(visit.site))
            .collect_vec();
        let chosen = visits
            .iter()
            .step_by(visits.len().div_ceil(MOST_SPARE_HOLDS).max(1));
        let is_python = model.trace.layer == Layer::Python;
        let is_owed = is_python
            || self.shapes[shape].size == Some(Size::Small)
                && self.has_fewest_threads(shape)
                && may_meet_unseen(model);
        let mut random = randomness(self.settings.seed, shape as u64);
        for (&(position, visit), rank) in pairs::spread(chosen.collect(), &mut random)
            .into_iter()
            .zip(1..)
        {
            let thread = model.trace.actor_at(position).clone();
            let mut attempt = Attempt::at(shape, lead_ups.to(position), thread, visit);
            attempt.cost = cost + f64::from(rank) / self.shapes[shape].weight;
            let obligation = Obligation::BlindHold(shape, visit.site);
            if is_owed && model.has_company(position) && self.obligations.add(obligation.clone()) {
                attempt.settles.push(obligation);
                attempt.cost += if is_python {
                    SINGLES_FIRST
                } else {
                    CONFLICTS_FIRST
                };
            }
            self.queue.push(Work::Holds(vec![attempt]));
        }
    }
}
