//! Finds the read that came too early, where a window's own edges show no meeting.
//!
//! A lock may end the window long before the store that matters, as when a library's constructor
//! makes it. So the other thread is held instead: the fault must go away if that waits just before
//! its read, and stay if it waits just after.

use anyhow::Result;
use fnv::FnvHashMap;
use itertools::Itertools;

use super::Judge;
use super::experiment::{Answer, Margin};
use super::window::position_of;
use crate::hunt::example::Example;
use crate::hunt::explain::EarlyRead;
use crate::scenario::Hold;
use crate::supervise::{Deed, Outcome, Site, Trace, Visit};

/// The last reads before the other thread has to wait are the likeliest.
const MOST_READS: usize = 8;

/// A read that may have come too early, and its thread's next visit.
struct Suspect<'a> {
    read: EarlyRead<'a>,
    next: &'a Visit,
}

impl Judge<'_> {
    /// `failing` is a recording of `known`, which has one hold.
    pub(super) fn find_early_read(
        &self,
        known: &Example,
        failing: &Trace,
    ) -> Result<Option<String>> {
        let [hold] = known.schedule.holds() else {
            return Ok(None);
        };
        let Some(passing) = self.recording_through(known, 0)? else {
            return Ok(None);
        };
        let suspects = suspects(failing, &later_stores(&passing.trace, hold));
        let is_the_one = |suspect: &Suspect| {
            let wait_at =
                |visit: &&Visit| self.with_reader_held(known, failing, &suspect.read, visit);
            let answers = self.each(&[suspect.read.visit, suspect.next], wait_at)?;
            let is_edge = matches!(answers[..], [Answer::Needed, Answer::Irrelevant(_)]);
            Ok(is_edge.then(|| suspect.read.in_words(failing)))
        };
        Ok(self
            .first_of(&suspects, is_the_one)?
            .map(|(_, words)| words))
    }

    /// The reader waits at `visit` for the first thread to go on.
    fn with_reader_held(
        &self,
        known: &Example,
        failing: &Trace,
        read: &EarlyRead,
        visit: &Visit,
    ) -> Result<Answer> {
        let mut holds = known.schedule.holds().to_vec();
        holds.push(Hold {
            then: vec![failing.actor(read.writer).clone()],
            ..visit.hold(failing.actor_at(read.position).clone())
        });
        let trial = self.optional_trial(known, &known.schedule.with_holds(holds));
        let are_both_caught = |outcome: &Outcome| outcome.forcing.catches().count() == 2;
        self.test_if(known, &trial, Margin::Usual, are_both_caught)
    }
}

/// For each variable that the hold's thread sets once it has passed there, the first store to it.
fn later_stores(passing: &Trace, hold: &Hold) -> FnvHashMap<Site, Site> {
    let mut stores = FnvHashMap::default();
    let Some(start) = position_of(passing, hold) else {
        return stores;
    };
    let later = passing
        .visits()
        .skip_while(|&(position, ..)| position < start);
    for (.., visit) in later.filter(|&(_, thread, _)| thread == passing.events[start].thread) {
        for (variable, _) in visit.variables().filter(|&(_, deed)| deed == Deed::Write) {
            stores.entry(variable).or_insert(visit.site);
        }
    }
    stores
}

/// The latest comes first.
fn suspects<'a>(failing: &'a Trace, stores: &FnvHashMap<Site, Site>) -> Vec<Suspect<'a>> {
    let Some((caught, writer, _)) = failing.catches().next() else {
        return Vec::new();
    };
    let later = failing
        .visits()
        .skip_while(|&(position, ..)| position < caught);
    let meanwhile = later
        .take_while(|&(_, thread, _)| thread != writer)
        .collect_vec();
    let suspect = |(index, &(position, thread, visit)): (usize, &(usize, _, &'a Visit))| {
        let mut reads = visit.variables().filter(|&(_, deed)| deed == Deed::Read);
        let (variable, store) =
            reads.find_map(|(variable, _)| Some((variable, *stores.get(&variable)?)))?;
        let (.., next) = *meanwhile[index + 1..]
            .iter()
            .find(|(_, other, _)| *other == thread)?;
        let read = EarlyRead {
            position,
            visit,
            variable,
            writer,
            store,
        };
        Some(Suspect { read, next })
    };
    let all = meanwhile.iter().enumerate().rev().filter_map(suspect);
    all.take(MOST_READS).collect()
}
