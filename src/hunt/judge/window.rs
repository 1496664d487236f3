//! Finds the edges of a hold's window, by moving the hold along its thread's path.
//!
//! A hold fails anywhere in a window. Its edges are the access after which the fault begins to
//! come, and the one after which it stops.

use std::sync::Arc;

use anyhow::Result;
use fnv::FnvHashSet;
use itertools::Itertools;

use super::Judge;
use super::experiment::{Answer, Margin, RECORDINGS};
use crate::hunt::example::Example;
use crate::hunt::explain::Window;
use crate::hunt::model::Model;
use crate::hunt::trial::Trial;
use crate::scenario::Hold;
use crate::supervise::{Deed, Manner, Outcome, Scope, Site, Visit};

/// A path with more visits than this is too long to try visit by visit.
const LONG_PATH: usize = 512;

/// A visit of the held thread.
#[derive(Clone, Copy)]
struct PathVisit<'a> {
    visit: &'a Visit,
    /// How many locks the thread has when it comes here.
    locks: usize,
}

/// The hold that is moved, in the schedule that fails with it where it has got to.
struct Cursor {
    example: Example,
    index: usize,
}

impl Judge<'_> {
    /// Leaves the hold at the end of its window.
    pub(super) fn find_window(&self, example: &mut Example, index: usize) -> Result<Window> {
        if self.is_late() || !example.outcome.forcing.holds[index].is_caught() {
            return Ok(Window::default());
        }
        let scope = &self.scopes_for(example)[0];
        let Some(control) = self.recording_through(example, index, scope)? else {
            return Ok(Window::default());
        };
        let model = Model::of(&control.trace);
        let Some((path, start)) = path_through(&model, &example.schedule.holds()[index]) else {
            return Ok(Window::default());
        };
        log::debug!("hold {index} is at visit {start} of {}", path.len());
        let cursor = || Cursor {
            example: example.clone(),
            index,
        };
        let (mut forwards, mut backwards) = (cursor(), cursor());
        let (further, is_closed) = self.find_edge(&mut forwards, &path[start..])?;

        let earlier = path[..=start].iter().rev().copied().collect_vec();
        let opening = match self.find_look(&backwards, &earlier, path[start + further].visit)? {
            Some(look) => Some(look),
            None => match self.find_edge(&mut backwards, &earlier)? {
                (first, true) => opener(&earlier[first + 1..]),
                (_, false) => None,
            },
        };
        *example = forwards.example;
        Ok(Window { opening, is_closed })
    }

    /// A recording under the holds that come before the one at `index`, in which a thread comes to
    /// that one's place.
    pub(super) fn recording_through(
        &self,
        example: &Example,
        index: usize,
        scope: &Scope,
    ) -> Result<Option<Arc<Outcome>>> {
        let holds = example.schedule.holds();
        let comes_there = |outcome: &Outcome| outcome.trace.position_of(&holds[index]).is_some();
        let known = self.background().large_recording;
        if let Some(known) = known.filter(|known| {
            index == 0 && known.trace.layer == example.schedule.layer() && comes_there(known)
        }) {
            return Ok(Some(known));
        }
        // Without that hold its thread would not be waited for, and another might do its work first.
        let schedule = example.schedule.with_holds(holds[..=index].into());
        let trial = Trial {
            manner: Manner::LastHoldOpen,
            ..self.recording(example, &schedule, scope, Vec::new())
        };
        for _ in (0..RECORDINGS).take_while(|_| !self.is_late()) {
            let outcome = self.run_one(trial.clone())?;
            if comes_there(&outcome) {
                return Ok(Some(outcome));
            }
        }
        Ok(None)
    }

    /// The trial with the hold moved there. Only those count in which all holds up to this one
    /// caught their threads.
    fn try_at(&self, cursor: &Cursor, stop: PathVisit, margin: Margin) -> Result<Answer> {
        let mut holds = cursor.example.schedule.holds().to_vec();
        let hold = &mut holds[cursor.index];
        *hold = Hold {
            then: std::mem::take(&mut hold.then),
            until: std::mem::take(&mut hold.until),
            ..stop.visit.hold(hold.thread.clone())
        };
        let trial =
            self.optional_trial(&cursor.example, &cursor.example.schedule.with_holds(holds));
        let is_caught = |outcome: &Outcome| {
            outcome
                .forcing
                .holds
                .get(cursor.index)
                .is_some_and(|own| own.is_caught())
        };
        self.test_if(&cursor.example, &trial, margin, is_caught)
    }

    /// A long window has gaps, where the held thread has a lock that keeps the others out. So the
    /// likeliest edge is tried first: its last look at the variable that it is about to set.
    fn find_look(
        &self,
        cursor: &Cursor,
        earlier: &[PathVisit],
        closing: &Visit,
    ) -> Result<Option<Site>> {
        let stored = closing.variables().find(|&(_, deed)| deed == Deed::Write);
        let is_look = |stop: &PathVisit| {
            stored.is_some_and(|(variable, _)| {
                stop.visit.variables().contains(&(variable, Deed::Read))
            })
        };
        let Some(look) = earlier.iter().position(is_look).filter(|&look| look > 0) else {
            return Ok(None);
        };
        let sides = [(look - 1, Margin::Hint), (look, Margin::Usual)];
        let answers = self.each(&sides, |&(at, margin)| {
            self.try_at(cursor, earlier[at], margin)
        })?;
        let is_edge = matches!(answers[..], [Answer::Irrelevant(_), Answer::Needed]);
        Ok(is_edge.then_some(earlier[look].visit.site))
    }

    /// A hold at the first of `path` fails. Moves it along for as long as it does, and gives its
    /// index and whether the next one was shown to pass. With no hold, the trial passes.
    fn find_edge(&self, cursor: &mut Cursor, path: &[PathVisit]) -> Result<(usize, bool)> {
        // An unrelated lock keeps the others out too, and the window then goes on beyond it.
        let outside_locks = (0..path.len())
            .filter(|&at| path[at].locks <= path[0].locks)
            .collect_vec();
        let coarse = self.move_along(cursor, path, &outside_locks)?;
        let end = outside_locks
            .iter()
            .copied()
            .find(|&at| at > coarse)
            .unwrap_or(path.len());
        let edge = self.move_along(cursor, path, &(coarse..end).collect_vec())?;
        let Some(&next) = path.get(edge + 1) else {
            return Ok((edge, !self.is_late()));
        };
        Ok((edge, self.try_at(cursor, next, Margin::Usual)?.is_needed()))
    }

    /// The last of `places` at which it fails, if it does at the first.
    fn move_along(
        &self,
        cursor: &mut Cursor,
        path: &[PathVisit],
        places: &[usize],
    ) -> Result<usize> {
        let fails = |at: usize| {
            Ok(self
                .try_at(cursor, path[places[at]], Margin::Hint)?
                .failure())
        };
        let (last, moved) = self.gallop(places.len(), fails)?;
        if let Some(moved) = moved {
            cursor.example = moved;
        }
        Ok(places[last])
    }
}

/// The path of the thread that `hold` catches, and where on it that is. Of a long one, only the
/// visits at which a window can begin or end.
fn path_through<'a>(model: &Model<'a>, hold: &Hold) -> Option<(Vec<PathVisit<'a>>, usize)> {
    let (trace, caught) = (model.trace, model.trace.position_of(hold)?);
    let since = trace.after_last_catch();
    let is_own = |position: usize| {
        position >= since && trace.events[position].thread == trace.events[caught].thread
    };
    let mut visits = model
        .visits()
        .filter(|&(position, _)| is_own(position))
        .collect_vec();
    if visits.len() > LONG_PATH {
        let next_visits = model.next_visits();
        let sides = model
            .conflicts
            .iter()
            .flat_map(|conflict| [conflict.earlier, conflict.later]);
        let mut wanted = FnvHashSet::from_iter(
            sides
                .flat_map(|side| [Some(side), next_visits[side]])
                .flatten(),
        );
        wanted.extend([caught, visits[0].0]);
        // The other thread may take another path while this one is held, so globals stay too.
        let has_global = |visit: &Visit| visit.variables().next().is_some();
        let mut follows_global = false;
        visits.retain(|&(position, visit)| {
            std::mem::replace(&mut follows_global, has_global(visit))
                || follows_global
                || wanted.contains(&position)
        });
    }
    let start = visits
        .iter()
        .position(|&(position, _)| position == caught)?;
    let stop = |(position, visit)| PathVisit {
        visit,
        locks: model.sections.locks_at(position).count(),
    };
    Some((visits.into_iter().map(stop).collect(), start))
}

/// The first of these visits, which go back in time. If that is in a `getenv` that libc called for
/// itself, as `gmtime` does, it is the library's own call that opens the window.
fn opener(earlier: &[PathVisit]) -> Option<Site> {
    let caller = earlier.iter().find(|stop| !stop.visit.site.is_in_libc());
    let calls_other = |stop: &&PathVisit| {
        stop.visit
            .call
            .is_some_and(|name| !name.ends_with("getenv"))
    };
    Some(caller.filter(calls_other).or(earlier.first())?.visit.site)
}
