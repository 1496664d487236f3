//! Turns a survey of a command into the holds that are to follow it.

use itertools::Itertools;

use super::candidates::{self, Candidate, Namer, Promise};
use super::entrances::{Entrances, Order};
use super::{ProgramPlanner, RANK_OF_OTHER_ORDERS, Ticket, Work};
use crate::hunt::hold::conflicts;
use crate::hunt::hold::environment::{self, Crossing};
use crate::scenario::{Actor, Crowd, Hold};
use crate::supervise::Trace;

const MOST_HOLDS: usize = 4;
/// How many different threads get a survey in which they go first.
const MOST_LEADERS: usize = 4;
/// With no more conflicting visits than this, a complete search also tries every two together.
const FEW_CONFLICTS: usize = 24;
/// Holds at sites with no known conflict, for each survey. They are spread evenly over its trace.
const MOST_EXTRAS: usize = 256;
/// How much later a second hold comes than a first of the same promise.
const CHAIN_RANKS: u32 = 4;

impl ProgramPlanner {
    /// `order` is the one that the survey had; empty if its threads ran freely.
    pub(super) fn plan_first_holds(&mut self, order: &Order, trace: &Trace) {
        let scope = self.scope.clone();
        let (namer, entrances) = (Namer::new(trace, &scope, 0), Entrances::of(trace));
        self.cross_environment(trace);
        let (conflicting, others): (Vec<_>, Vec<_>) = candidates::candidates(trace)
            .into_iter()
            .partition(|candidate| candidate.promise != Promise::None);
        self.has_few_conflicts &= conflicting.len() <= FEW_CONFLICTS;
        let stride = others.len().div_ceil(MOST_EXTRAS).max(1);
        for candidate in conflicting.iter().chain(others.iter().step_by(stride)) {
            let visit = candidate.visit;
            let order = if order.is_empty() {
                entrances.led_by(&visit.thread)
            } else {
                order.clone()
            };
            let is_required = self.claim(&order, candidate);
            let is_new_site = self.planned.insert(visit.site);
            if (is_required || is_new_site) && self.shard.owns(conflicts::share_of(visit)) {
                let mut ticket = self.ticket(order, namer.hold(candidate), candidate, is_required);
                ticket.initialises = conflicts::initialises(visit, &trace.visits);
                self.push_holds(ticket);
            }
        }
        // Who goes first decides which paths there are.
        for order in entrances.orders() {
            if self.leaders.len() < MOST_LEADERS && self.leaders.insert(order[0]) {
                self.push(RANK_OF_OTHER_ORDERS, Work::survey(order, Vec::new(), true));
            }
        }
    }

    /// Queues the holds that let one thread move the environment under another.
    fn cross_environment(&mut self, trace: &Trace) {
        for Crossing { writer, reader } in environment::crossings(&trace.visits) {
            let is_wanted = trace.can_overtake(reader, writer)
                && self.shard.owns(conflicts::share_of(reader))
                && self.crossed.insert((writer.site, reader.site));
            if !is_wanted {
                continue;
            }
            // The writer goes by its name, since both may have their entrance in `getenv`.
            let holds = vec![
                writer.hold(),
                reader.site.hold(Actor::AnyOf(Crowd::Everybody), 1),
            ];
            let firsts = [writer, reader].map(|visit| environment::first_use(&trace.visits, visit));
            let order = firsts.into_iter().dedup().collect();
            self.push_holds(Ticket {
                moves_variables: true,
                ..Ticket::urgent(order, holds, reader.site)
            });
        }
    }

    /// `trace` is of a survey under the holds of `scout`.
    pub(super) fn plan_further_holds(&mut self, scout: &Ticket, trace: &Trace) {
        let Some(held) = trace.visits.iter().rfind(|visit| visit.is_held) else {
            return;
        };
        let later = trace.visits[held.position + 1..].iter();
        let length = later
            .take_while(|visit| visit.thread != held.thread)
            .count();
        let meanwhile = held.position + 1..held.position + 1 + length;
        let is_double_init = self.tally.note_double_init(
            scout.initialises,
            held.site,
            &trace.visits[meanwhile.clone()],
        );
        if scout.holds.len() == MOST_HOLDS {
            return;
        }
        let scope = self.scope.clone();
        let namer = Namer::new(trace, &scope, meanwhile.start);
        let mut found = candidates::candidates(trace);
        found.retain(|candidate| {
            candidate.promise != Promise::None && meanwhile.contains(&candidate.visit.position)
        });
        // A thread that is released goes on where it was held, and that hold has been tried.
        for earlier in trace.visits.iter().filter(|visit| visit.is_held) {
            found.retain(|Candidate { visit, .. }| {
                (&visit.thread, visit.site, visit.occurrence) != (&earlier.thread, earlier.site, 1)
            });
        }
        found.sort_by_key(Candidate::rank);
        let looks_closely = scout.holds.len() == 1 && (is_double_init || self.has_few_conflicts);
        for (index, candidate) in found.iter().enumerate() {
            let is_new = self.claim(&scout.order, candidate);
            if is_new || looks_closely && index < FEW_CONFLICTS {
                let hold = namer.hold(candidate);
                let mut ticket = self.ticket(scout.order.clone(), hold, candidate, true);
                ticket.holds = [&scout.holds[..], &ticket.holds].concat();
                ticket.wants_scout = is_new;
                // Where two threads are seen to set one thing up, the rest is promising.
                ticket.rank = if is_double_init {
                    scout.rank
                } else {
                    scout.rank.max(ticket.rank) + CHAIN_RANKS
                };
                self.push_holds(ticket);
            }
        }
    }

    /// Says whether the candidate forces a conflict that no hold has been planned for.
    fn claim(&mut self, order: &Order, candidate: &Candidate) -> bool {
        let (known, leader) = (self.claimed.len(), order.first().copied());
        let forces = candidate.forces.iter();
        self.claimed
            .extend(forces.map(|&conflict| (leader, conflict)));
        self.claimed.len() > known
    }

    fn ticket(
        &mut self,
        order: Order,
        hold: Hold,
        candidate: &Candidate,
        is_required: bool,
    ) -> Ticket {
        if is_required {
            self.tally.note_conflicts(&candidate.forces, false);
        }
        Ticket {
            order,
            holds: vec![hold],
            moves_variables: false,
            site: candidate.visit.site,
            forces: if is_required {
                candidate.forces.clone()
            } else {
                Vec::new()
            },
            initialises: None,
            rank: candidate.rank(),
            is_required,
            wants_scout: is_required,
            attempts: 0,
        }
    }
}
