//! Turns a survey into the holds that are to follow it.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;

use super::ranking::{self, Candidate};
use super::{RacePlanner, Stop, Ticket};
use crate::hunt::hold::conflicts;
use crate::hunt::hold::environment::{self, Crossing};
use crate::hunt::randomness;
use crate::scenario::Release;
use crate::supervise::{Site, Trace, Visit};

const MOST_HOLDS: usize = 4;
/// With no more conflicting visits than this, a complete search also tries every two together.
const FEW_CONFLICTS: usize = 24;
/// One thread to hold a lock, one to wait for it, and one to initialise it again.
const THREADS_AT_A_LOCK: usize = 3;
/// Keeps memory flat in a large library, where no budget would reach the rest anyway.
const MOST_EXTRA_PARTNERS: usize = 256;

/// How a new hold is to be treated.
struct Priority {
    is_required: bool,
    wants_scout: bool,
    lock: Option<Site>,
    cost: f64,
}

impl RacePlanner {
    pub(super) fn expand(&mut self, parent: &Ticket, trace: &Trace) {
        let visits = &trace.visits[..];
        let depth = parent.stops.len();
        let is_held = |visit: &Visit| parent.stops.iter().any(|stop| stop.thread == visit.thread);
        let meanwhile = &visits[..visits.iter().position(is_held).unwrap_or(visits.len())];
        let is_double_init = depth == 1
            && (self.tally).note_double_init(parent.initialises, parent.stops[0].site, meanwhile);
        if depth == 0 {
            self.cross_environment(parent, visits);
        }
        if depth == 1 {
            self.look_back(parent, visits, meanwhile);
        }
        if depth == MOST_HOLDS {
            return;
        }
        let offsets = parent.stops.iter().map(|stop| stop.site.offset);
        let identity = offsets.fold(parent.shape as u64, |sum, offset| sum << 16 ^ offset);
        let mut random = randomness(self.seed, identity);
        let candidates = ranking::candidates(visits, parent.initialises, &mut random);
        let shape = &mut self.shapes[parent.shape];
        if depth == 0 {
            let conflicting = candidates.iter().filter(|found| !found.is_after);
            shape.has_few_conflicts = conflicting.count() <= FEW_CONFLICTS;
            let global = visits
                .iter()
                .filter(|visit| visit.variables().next().is_some());
            shape.first_visits = global.cloned().collect();
        }
        // Where two threads are seen to set one thing up, the rest of that schedule is promising.
        let pace = match (depth, is_double_init) {
            (0, _) => 1.0,
            (_, true) => 0.5,
            (_, false) => 3.0,
        };
        let (step, has_few) = (pace / shape.weight, shape.has_few_conflicts);
        let mut locks = ranking::locks_set_up(meanwhile);
        locks.retain(|&lock| Some(lock) == parent.lock && depth < THREADS_AT_A_LOCK);

        let mut extras = 0;
        for (rank, candidate) in candidates.into_iter().enumerate() {
            let is_new = self.claim(parent, &candidate);
            let is_promising = has_few || is_double_init && rank < FEW_CONFLICTS;
            let is_close_look =
                parent.is_required && depth < 2 && is_promising && !candidate.is_after;
            let lock =
                ranking::lock_of(candidate.visit, &locks).filter(|_| !is_held(candidate.visit));
            let mut priority = Priority {
                is_required: is_new || is_close_look || lock.is_some(),
                wants_scout: depth == 0 || is_new && !candidate.is_after,
                lock,
                cost: parent.cost + step * rank as f64,
            };
            if lock.is_some() {
                priority.wants_scout |= depth + 1 < THREADS_AT_A_LOCK;
                priority.cost = parent.cost;
            } else if !priority.is_required {
                extras += 1;
                priority.cost += parent.cost * (depth * extras) as f64;
            }
            let is_wanted = match depth {
                0 => self.shard.owns(conflicts::share_of(candidate.visit)),
                1 => priority.is_required || extras <= MOST_EXTRA_PARTNERS,
                _ => priority.is_required,
            };
            if is_wanted {
                self.push_hold(parent, &parent.stops, candidate, visits, priority);
            }
        }
    }

    /// Queues the holds that let the first thread move the environment under another.
    fn cross_environment(&mut self, survey: &Ticket, visits: &[Visit]) {
        let crossings = environment::crossings(visits).into_iter();
        let led = crossings.filter(|crossing| crossing.writer.thread == visits[0].thread);
        for Crossing { writer, reader } in led.unique_by(|crossing| crossing.reader.site) {
            if self.shard.owns(conflicts::share_of(reader)) {
                self.push(Ticket {
                    survey: None,
                    stops: vec![Stop::of(writer), Stop::of(reader)],
                    moves_variables: true,
                    attempts: 0,
                    ..survey.clone()
                });
            }
        }
    }

    /// Queues first holds at the sites that turn out to conflict only now.
    fn look_back(&mut self, scout: &Ticket, visits: &[Visit], meanwhile: &[Visit]) {
        let shape = &self.shapes[scout.shape];
        let (first_visits, step) = (shape.first_visits.clone(), 1.0 / shape.weight);
        let locks = ranking::locks_set_up(meanwhile);
        let held = &scout.stops[0];
        let own = visits.iter().filter(|visit| visit.thread == held.thread);
        let afterwards: HashSet<Site> = own.map(|visit| visit.site).collect();
        // If the other thread has only taken over the held one's work, the two never meet in it.
        let was_made = |visit: &Visit| {
            visit.thread == held.thread
                && (visit.position < held.position || afterwards.contains(&visit.site))
        };
        let mut cost = scout.cost;
        for candidate in ranking::earlier_candidates(&first_visits, meanwhile) {
            if was_made(candidate.visit) && self.claim(scout, &candidate) {
                let lock = ranking::lock_of(candidate.visit, &locks);
                if lock.is_none() {
                    cost += step;
                }
                let priority = Priority {
                    is_required: true,
                    wants_scout: true,
                    lock,
                    cost,
                };
                self.push_hold(scout, &[], candidate, &first_visits, priority);
            }
        }
    }

    /// Says whether the candidate forces a conflict that no hold has been planned for.
    fn claim(&mut self, parent: &Ticket, candidate: &Candidate) -> bool {
        let threads = self.shapes[parent.shape].schedule.lanes.len();
        let mut is_new = false;
        for &conflict in &candidate.forces {
            is_new |= self.claimed.insert((threads, conflict));
        }
        is_new
    }

    /// `before` are the holds that come first, and `survey` is where the candidate was seen.
    fn push_hold(
        &mut self,
        parent: &Ticket,
        before: &[Stop],
        candidate: Candidate,
        survey: &[Visit],
        priority: Priority,
    ) {
        let mut ticket = Ticket {
            survey: None,
            shape: parent.shape,
            stops: [before, &[Stop::of(candidate.visit)]].concat(),
            release: Release::Oldest,
            moves_variables: false,
            forces: Arc::new([]),
            initialises: None,
            lock: priority.lock,
            is_required: priority.is_required,
            wants_scout: priority.wants_scout,
            cost: priority.cost,
            attempts: 0,
        };
        if before.is_empty() && !candidate.is_after {
            ticket.initialises = conflicts::initialises(candidate.visit, survey);
        }
        if ticket.is_required {
            self.tally.note_conflicts(&candidate.forces, false);
            ticket.forces = candidate.forces.into();
        }
        // With a third thread in between, it also matters which of two held threads goes on first.
        let has_third = self.shapes[parent.shape].schedule.lanes.len() > 2;
        if ticket.is_required && !before.is_empty() && has_third {
            self.push(Ticket {
                release: Release::Newest,
                is_required: false,
                wants_scout: false,
                ..ticket.clone()
            });
        }
        self.push(ticket);
    }
}
