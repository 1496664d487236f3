//! The schedule that brings the threads to where they were at some point of a trace.

use std::collections::BTreeMap;
use std::sync::Arc;

use fnv::FnvHashMap;
use itertools::Itertools;

use crate::hunt::model::{Model, Primitive};
use crate::scenario::{Actor, Layer, Schedule};
use crate::supervise::{Site, ThreadId, What};

/// Each is a breakpoint that every thread stops at.
const MOST_ENTRANCES: usize = 16;
/// More turns than this do not come in the same order again.
const LONGEST_LIST: usize = 256;

/// A turn that a schedule's list can give again.
struct Turn {
    thread: ThreadId,
    begins: usize,
    ends: usize,
    /// The thread could have gone on, and a listed one would.
    was_cut: bool,
}

pub struct LeadUps<'a> {
    model: &'a Model<'a>,
    /// The one that the trace was recorded under.
    schedule: &'a Schedule,
    pub entrances: Vec<Site>,
    turns: Vec<Turn>,
    /// The positions at which the holds caught their threads.
    catches: Vec<usize>,
    /// By the first turn that is not listed, and the thread that is to go on.
    known: FnvHashMap<(usize, usize, ThreadId), Arc<Schedule>>,
}

/// Where each thread waits for its first turn. In a small trace that is its first visit. In a large
/// one it is its first conflict, so that the threads do their own work side by side.
fn entries(model: &Model) -> BTreeMap<ThreadId, usize> {
    let trace = model.trace;
    let mut positions = Vec::from_iter(model.visits().map(|(position, _)| position));
    if !trace.is_small() {
        let sides = model
            .conflicts
            .iter()
            .flat_map(|conflict| [conflict.earlier, conflict.later]);
        positions = sides.sorted_unstable().collect();
        // Threads leave a barrier together, in whichever order they came to it.
        positions.retain(|&at| model.visit(at).and_then(Primitive::of) != Some(Primitive::Barrier));
    }
    let mut entries = BTreeMap::new();
    for position in positions {
        entries
            .entry(trace.events[position].thread)
            .or_insert(position);
    }
    entries
}

impl<'a> LeadUps<'a> {
    pub fn of(model: &'a Model<'a>, schedule: &'a Schedule) -> Self {
        let trace = model.trace;
        // A call test's own threads have their gates.
        let has_gates = |actor: &Actor| {
            matches!(actor, Actor::TestThread(_)) || actor.is_main() && !schedule.is_of_command()
        };
        let mut entries = entries(model);
        entries.retain(|&thread, _| !has_gates(trace.actor(thread)));
        let sites = entries
            .values()
            .sorted()
            .filter_map(|&position| model.visit(position));
        let unseen = trace.first_waits.iter().filter(|&(thread, _)| {
            trace.is_small() && !entries.contains_key(thread) && !has_gates(trace.actor(*thread))
        });
        let entrances = sites
            .map(|visit| visit.site)
            .chain(unseen.map(|(_, &site)| site))
            .unique()
            .take(MOST_ENTRANCES)
            .collect();

        let mut turns = turns_in(model);
        turns.retain(|turn| {
            has_gates(trace.actor(turn.thread))
                || entries
                    .get(&turn.thread)
                    .is_some_and(|&entry| entry <= turn.ends)
        });
        Self {
            model,
            schedule,
            entrances,
            turns,
            catches: trace.catches().map(|(position, ..)| position).collect(),
            known: FnvHashMap::default(),
        }
    }

    /// How many holds had caught their threads by this position.
    pub fn holds_before(&self, position: usize) -> usize {
        let catches = self.catches.partition_point(|&catch| catch < position);
        catches.min(self.schedule.holds().len())
    }

    /// For a thread that is to overtake the one at `position`, and meets it at these sites.
    pub fn towards_meeting(&mut self, position: usize, sites: &[Site]) -> Arc<Schedule> {
        let known = self.to(position);
        if self.model.trace.layer == Layer::Native {
            return known;
        }
        // Threads that had no turns in the recording need none now. Only the other side must wait.
        let mut schedule = Schedule::clone(&known);
        if let Some((turns, recorded)) = schedule.turns.as_mut().zip(self.schedule.turns.as_ref()) {
            let places = recorded
                .entrances
                .iter()
                .cloned()
                .chain(sites.iter().map(|site| site.place()));
            turns.entrances = places.unique().collect();
        }
        Arc::new(schedule)
    }

    /// Ends with the turn of the thread whose event is at `position`.
    pub fn to(&mut self, position: usize) -> Arc<Schedule> {
        let (holds, trace) = (self.holds_before(position), self.model.trace);
        let thread = trace.events[position].thread;
        // The turns of a large program do not come in the same order again.
        let has_list = trace.has_repeatable_turns() || !self.schedule.is_of_command();
        let finished = self
            .turns
            .partition_point(|turn| has_list && turn.ends < position);
        if let Some(known) = self.known.get(&(holds, finished, thread)) {
            return known.clone();
        }
        let since = holds
            .checked_sub(1)
            .map_or(0, |last| self.catches[last] + 1);
        let earlier = self.turns[..finished]
            .iter()
            .filter(|turn| turn.begins >= since && !turn.was_cut);
        let mut list = earlier
            .map(|turn| trace.actor(turn.thread).clone())
            .collect_vec();
        if list.len() > LONGEST_LIST {
            list.clear();
        }
        list.push(trace.actor(thread).clone());

        let mut schedule = self
            .schedule
            .with_holds(self.schedule.holds()[..holds].into());
        if let Some(turns) = &mut schedule.turns {
            *turns.list_after(holds) = list;
            for place in self.entrances.iter().map(|site| site.place()) {
                if !turns.entrances.contains(&place) {
                    turns.entrances.push(place);
                }
            }
        }
        let schedule = Arc::new(schedule);
        self.known
            .insert((holds, finished, thread), schedule.clone());
        schedule
    }
}

fn turns_in(model: &Model) -> Vec<Turn> {
    let mut turns: Vec<Turn> = Vec::new();
    for (position, event) in model.trace.events.iter().enumerate() {
        if matches!(event.what, What::Turn) {
            turns.push(Turn {
                thread: event.thread,
                begins: position,
                ends: position,
                was_cut: false,
            });
        } else if let Some(turn) = turns.last_mut().filter(|turn| turn.thread == event.thread) {
            turn.ends = position;
            turn.was_cut |= matches!(event.what, What::Cut);
        }
    }
    turns
}
