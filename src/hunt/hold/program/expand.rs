//! Turns a survey of a command into the holds that are to follow it.

use super::candidates::{self, Candidate, Namer, Promise};
use super::{ProgramPlanner, Ticket};
use crate::hunt::hold::conflicts;
use crate::scenario::Hold;
use crate::supervise::Trace;

const MOST_HOLDS: usize = 4;
/// With no more conflicting visits than this, a complete search also tries every two together.
const FEW_CONFLICTS: usize = 24;
/// Holds at sites with no known conflict, for each survey. They are spread evenly over its trace.
const MOST_EXTRAS: usize = 256;
/// How much later a second hold comes than a first of the same promise.
const CHAIN_RANKS: u32 = 4;

impl ProgramPlanner {
    pub(super) fn plan_first_holds(&mut self, trace: &Trace) {
        let scope = self.scope.clone();
        let namer = Namer::new(trace, &scope, 0);
        let (conflicting, others): (Vec<_>, Vec<_>) = candidates::candidates(trace)
            .into_iter()
            .partition(|candidate| candidate.promise != Promise::None);
        self.has_few_conflicts &= conflicting.len() <= FEW_CONFLICTS;
        let stride = others.len().div_ceil(MOST_EXTRAS).max(1);
        for candidate in conflicting.iter().chain(others.iter().step_by(stride)) {
            let is_required = self.claim(candidate);
            let is_new_site = self.planned.insert(candidate.visit.site);
            if (is_required || is_new_site) && self.shard.owns(conflicts::share_of(candidate.visit))
            {
                let mut ticket = self.ticket(&[], candidate, &namer, is_required);
                ticket.initialises = conflicts::initialises(candidate.visit, &trace.visits);
                self.push_holds(ticket);
            }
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
        found.sort_by_key(Candidate::rank);
        let looks_closely = scout.holds.len() == 1 && (is_double_init || self.has_few_conflicts);
        for (index, candidate) in found.iter().enumerate() {
            let is_new = self.claim(candidate);
            if is_new || looks_closely && index < FEW_CONFLICTS {
                let mut ticket = self.ticket(&scout.holds, candidate, &namer, true);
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
    fn claim(&mut self, candidate: &Candidate) -> bool {
        let known = self.claimed.len();
        self.claimed.extend(&candidate.forces);
        self.claimed.len() > known
    }

    fn ticket(
        &mut self,
        before: &[Hold],
        candidate: &Candidate,
        namer: &Namer,
        is_required: bool,
    ) -> Ticket {
        if is_required {
            self.tally.note_conflicts(&candidate.forces, false);
        }
        Ticket {
            holds: [before, &[namer.hold(candidate)]].concat(),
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
