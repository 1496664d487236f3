//! Finds the read that came too early, where a window's own edges show no meeting.
//!
//! A lock may end the window long before the store that matters, and the two threads then go on side
//! by side. So the other thread is held instead: the fault must go away if that waits just before
//! its read, and stay if it waits just after.

use std::cmp::Reverse;
use std::sync::OnceLock;

use anyhow::Result;
use fnv::FnvHashMap;
use itertools::Itertools;

use super::Judge;
use super::experiment::{Answer, Margin};
use crate::hunt::example::{Cause, Example};
use crate::hunt::explain::EarlyRead;
use crate::scenario::Hold;
use crate::supervise::{Deed, Location, Outcome, Site, ThreadId, Trace, Visit};

/// Each costs several rounds of trials.
const MOST_READERS: usize = 2;

/// A read that may have come too early, and its thread's next visit.
struct Suspect<'a> {
    read: EarlyRead<'a>,
    next: &'a Visit,
}

impl Judge<'_> {
    /// The read and the store may be in any library, wherever the hold is.
    pub(super) fn find_early_read(&self, known: &Example) -> Result<Example> {
        let ([hold], scope) = (known.schedule.holds(), self.background().scope) else {
            return Ok(known.clone());
        };
        let passing = OnceLock::new();
        let failing = self.beside(
            || {
                self.recording_through(known, 0, &scope)
                    .map(|found| _ = passing.set(found))
            },
            || self.failing_recording(known, &scope, &[]),
        )?;
        let Some((passing, failing)) = passing.into_inner().flatten().zip(failing) else {
            return Ok(known.clone());
        };
        let readers = suspects(&failing.trace, &later_stores(&passing.trace, hold));
        for suspects in readers.iter().take(MOST_READERS) {
            if let Some(read) = self.earliest_to_matter(known, &failing.trace, suspects)? {
                let cause = Cause {
                    accesses: Some(read.in_words(&failing.trace)),
                    data: vec![read.variable.lasting_variable_name()],
                    ..Cause::unknown(failing.clone())
                };
                return Ok(Example {
                    cause: Some(cause),
                    ..known.clone()
                });
            }
        }
        Ok(known.clone())
    }

    /// Of one thread's reads, the one after which it is too late to hold that thread.
    fn earliest_to_matter<'a>(
        &self,
        known: &Example,
        failing: &Trace,
        suspects: &'a [Suspect],
    ) -> Result<Option<&'a EarlyRead<'a>>> {
        let wait_at = |suspect: &Suspect, visit: &Visit, margin: Margin| {
            self.with_reader_held(known, failing, &suspect.read, visit, margin)
        };
        let is_in_time = |at: usize| {
            let answer = wait_at(&suspects[at], suspects[at].read.visit, Margin::Hint)?;
            Ok(answer.is_needed().then_some(()))
        };
        let Some(suspect) = suspects.get(self.gallop(suspects.len(), is_in_time)?.0) else {
            return Ok(None);
        };
        log::debug!(
            "of {} reads, the one at {:x?} may come too early",
            suspects.len(),
            suspect.read.visit.site.address()
        );
        let answers = self.each(&[suspect.read.visit, suspect.next], |visit| {
            wait_at(suspect, visit, Margin::Usual)
        })?;
        let is_edge = matches!(answers[..], [Answer::Needed, Answer::Irrelevant(_)]);
        Ok(is_edge.then_some(&suspect.read))
    }

    /// The reader waits at `visit` for the first thread to go on.
    fn with_reader_held(
        &self,
        known: &Example,
        failing: &Trace,
        read: &EarlyRead,
        visit: &Visit,
        margin: Margin,
    ) -> Result<Answer> {
        let mut holds = known.schedule.holds().to_vec();
        holds.push(Hold {
            then: vec![failing.actor(read.writer).clone()],
            ..visit.hold(failing.actor_at(read.position).clone())
        });
        let trial = self.optional_trial(known, &known.schedule.with_holds(holds));
        let are_both_caught = |outcome: &Outcome| outcome.forcing.catches().count() == 2;
        self.test_if(known, &trial, margin, are_both_caught)
    }
}

/// For each variable that the hold's thread sets once it has passed there, the first store to it.
fn later_stores(passing: &Trace, hold: &Hold) -> FnvHashMap<Location, Site> {
    let mut stores = FnvHashMap::default();
    let Some(start) = passing.position_of(hold) else {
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

/// Each other thread's reads of those variables while nobody has set them, in their order. A thread
/// that reads many of them does the same work as the held one, and comes first. One that begins only
/// when the held thread has done all it will, as at the exit, most likely sees what the fault has left.
fn suspects<'a>(failing: &'a Trace, stores: &FnvHashMap<Location, Site>) -> Vec<Vec<Suspect<'a>>> {
    let Some((caught, writer, _)) = failing.catches().next() else {
        return Vec::new();
    };
    let (mut unset, mut found) = (stores.clone(), Vec::new());
    let mut reads: FnvHashMap<ThreadId, EarlyRead> = FnvHashMap::default();
    for (position, thread, visit) in failing.visits().skip_while(|&(at, ..)| at < caught) {
        let earlier = reads.remove(&thread);
        found.extend(earlier.map(|read| (thread, Suspect { read, next: visit })));
        for (variable, deed) in visit.variables() {
            if deed == Deed::Write {
                unset.remove(&variable);
            } else if deed == Deed::Read
                && thread != writer
                && let Some(&store) = unset.get(&variable)
            {
                let read = EarlyRead {
                    position,
                    visit,
                    variable,
                    writer,
                    store,
                };
                reads.insert(thread, read);
            }
        }
    }
    let writer_ends = (failing.events.iter()).rposition(|event| event.thread == writer);
    let readers = found.into_iter().into_group_map().into_values();
    readers
        .sorted_by_key(|suspects| {
            let first = suspects[0].read.position;
            (Some(first) > writer_ends, Reverse(suspects.len()), first)
        })
        .collect()
}
