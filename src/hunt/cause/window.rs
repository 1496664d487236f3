//! Finds the edges of a hold's window, by moving the hold along its thread's path.

use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;

use crate::checks::Fate;
use crate::hunt::examine::Examiner;
use crate::hunt::hold;
use crate::hunt::ledger::Example;
use crate::scenario::{Actor, Hold};
use crate::supervise::{Job, Manner, Outcome, Runner, Site, Survey, Trace, Visit};
use crate::workers;

/// On a path of no more visits than this, a window's edges are soon found by trying.
const SHORT_PATH: usize = 64;

/// A visit of the held thread, and the hold that would catch it there.
struct Step<'a> {
    visit: &'a Visit,
    hold: Hold,
    /// How many locks the thread has when it comes here.
    locks: i32,
}

/// The proven edges of one hold's window.
#[derive(Default)]
pub(super) struct Window {
    /// The thread's last access before the fault can come.
    pub opening: Option<Site>,
    /// Whether the fault goes away once the access at the hold has been made.
    pub is_closed: bool,
}

enum Probe {
    Fails(Box<Example>),
    Passes,
    /// The hold was not reached, or something else went wrong.
    Unclear,
}

impl Examiner<'_> {
    /// A survey under the holds that come before the one at `index`.
    fn survey_before(&mut self, example: &Example, index: usize) -> Result<Arc<Outcome>> {
        let holds = example.schedule.holds();
        if let Some(known) = &self.chart.surveyed
            && index == 0
            && first_catch(&known.trace, &holds[0]).is_some()
        {
            return Ok(known.clone());
        }
        let before = example.schedule.with_holds(holds[..index].into());
        let survey = Survey {
            follow_loops: index == 0,
            ..self.chart.survey.clone()
        };
        Ok(Arc::new(self.survey_of(example, &before, &survey)?))
    }

    /// The path of the thread that `hold` catches, and where on it that is.
    fn path_through<'t>(&self, trace: &'t Trace, hold: &Hold) -> Option<(Vec<Step<'t>>, usize)> {
        let caught = first_catch(trace, hold)?;
        let own = since_last_hold(trace).iter();
        let mut visits: Vec<&Visit> = own.filter(|visit| visit.thread == caught.thread).collect();
        let is_of_command = !trace.arrivals.is_empty();
        if is_of_command {
            visits = hold::shorter_path(trace, visits, caught.position);
        }
        let whom = hold::whom(trace, &self.chart.survey.scope);
        let mut locks = 0;
        let step = |visit: &'t Visit| {
            let thread = if is_of_command && visit.position != caught.position {
                whom(visit)
            } else {
                hold.thread.clone()
            };
            let hold = Hold {
                independent: hold.independent,
                until: hold.until.clone(),
                ..visit.site.hold(thread, visit.occurrence)
            };
            let step = Step { visit, hold, locks };
            locks += locks_taken(visit);
            step
        };
        let start = visits.partition_point(|visit| visit.position < caught.position);
        Some((visits.into_iter().map(step).collect(), start))
    }

    pub(super) fn find_window(&mut self, example: &mut Example, index: usize) -> Result<Window> {
        // A schedule that there was no time to shrink may have dozens of holds.
        if index > 0 && self.is_late() || !example.outcome.holds[index].is_caught() {
            return Ok(Window::default());
        }
        let surveyed = self.survey_before(example, index)?;
        let hold = &example.schedule.holds()[index];
        let Some((path, start)) = self.path_through(&surveyed.trace, hold) else {
            return Ok(Window::default());
        };
        log::debug!("hold {index} is at visit {start} of {}", path.len());
        if example.schedule.is_of_command()
            && path.len() > SHORT_PATH
            && let Some(window) =
                self.find_lazy_window(example, index, &surveyed.trace, &path, start)?
        {
            return Ok(window);
        }
        let earlier: Vec<&Step> = path[..=start].iter().rev().collect();
        let later: Vec<&Step> = path[start..].iter().collect();
        let (first, is_opened) = self.find_edge(&mut example.clone(), index, &earlier)?;
        let (_, is_closed) = self.find_edge(example, index, &later)?;
        let before: Vec<&Visit> = earlier[first + 1..].iter().map(|step| step.visit).collect();
        Ok(Window {
            opening: opener(&before).filter(|_| is_opened),
            is_closed,
        })
    }

    /// A long window has gaps, where the held thread has a lock that keeps the others out, and a
    /// search for its edges would end at one of those. So the likeliest edges are tried first: a
    /// look at a global before the hold, and the store to it afterwards.
    fn find_lazy_window(
        &mut self,
        example: &mut Example,
        index: usize,
        trace: &Trace,
        path: &[Step],
        start: usize,
    ) -> Result<Option<Window>> {
        const MOST: usize = 4;
        let visits = path.iter().map(|step| step.visit).collect_vec();
        let mut windows = hold::lazy_windows(trace, &visits, start);
        windows.retain(|&(_, store)| store + 1 < path.len());
        windows.truncate(MOST.max(self.width));
        let openings = windows.iter().map(|&(look, _)| &path[look + 1]);
        let openings = self.probe(example, index, &openings.collect_vec())?;
        for ((look, store), opening) in windows.into_iter().zip(openings) {
            let Probe::Fails(opened) = opening else {
                continue;
            };
            let edges = [look, store, store + 1].map(|at| &path[at]);
            let (failing, is_closed) = match &self.probe(example, index, &edges)?[..] {
                [Probe::Passes, Probe::Fails(at_store), Probe::Passes] => (at_store.clone(), true),
                [Probe::Passes, ..] => (opened, false),
                _ => continue,
            };
            *example = *failing;
            return Ok(Some(Window {
                opening: Some(path[look].visit.site),
                is_closed,
            }));
        }
        Ok(None)
    }

    /// A race has a window, which opens with something that the held thread does. If a command
    /// gives up just as well when that thread is held before it has done anything, it has a watchdog.
    pub(in crate::hunt) fn any_delay_will_do(&mut self, known: &Example) -> Result<bool> {
        let holds = known.schedule.holds();
        if !known.outcome.let_clocks_run {
            return Ok(false);
        }
        // A thread that waits at its entrance has done nothing yet either.
        let Some(hold) = holds.first() else {
            return Ok(true);
        };
        let surveyed = self.survey_before(known, 0)?;
        let trace = &surveyed.trace;
        let Some(caught) = first_catch(trace, hold) else {
            return Ok(false);
        };
        // A watchdog counts from its own start. A worker's children are only its library's helpers.
        let partner = known.outcome.holds[0]
            .catch()
            .and_then(|catch| catch.partner.as_ref());
        let may_watch = |thread: &Actor| {
            trace.is_main(&caught.thread)
                || caught.thread.child_towards(thread).is_none()
                || partner.is_some_and(|partner| partner.thread == *thread)
        };
        let watchers = trace
            .arrivals
            .iter()
            .filter(|(thread, _)| may_watch(thread));
        let arrivals = watchers.map(|(_, arrival)| arrival.position);
        let start = arrivals.filter(|&start| start <= caught.position).max();
        let mut own = trace.visits[start.unwrap_or(0)..].iter();
        let Some(first) = own.find(|visit| visit.thread == caught.thread) else {
            return Ok(false);
        };
        let schedule = known.schedule.with_holds(vec![first.hold()]);
        let outcome = self.run(known, &schedule, Manner::AsScheduled)?;
        Ok(known.again_in(&schedule, outcome).is_some())
    }

    /// A hold at the first of `path` fails. Moves it along for as long as it does, and gives its
    /// position and whether the next one was seen to pass. With no hold, the trial passes.
    fn find_edge(
        &mut self,
        example: &mut Example,
        index: usize,
        path: &[&Step],
    ) -> Result<(usize, bool)> {
        let mut start = 0;
        loop {
            let (further, is_proven) = self.find_nearest_edge(example, index, &path[start..])?;
            let edge = start + further;
            // An unrelated lock keeps the others out too, and the window then goes on beyond it.
            let is_locked = |step: &&&Step| step.locks > path[edge].locks;
            let gap = path[edge + 1..].iter().take_while(is_locked).count();
            start = edge + 1 + gap;
            if gap == 0 || start == path.len() || self.is_late() {
                return Ok((edge, is_proven));
            }
            match self.probe(example, index, &[path[start]])?.pop() {
                Some(Probe::Fails(moved)) => *example = *moved,
                _ => return Ok((edge, is_proven)),
            }
        }
    }

    fn find_nearest_edge(
        &mut self,
        example: &mut Example,
        index: usize,
        path: &[&Step],
    ) -> Result<(usize, bool)> {
        let (mut failing, mut passing, mut is_proven) = (0, path.len(), true);
        let mut stride = 1;
        while passing - failing > 1 {
            if self.is_late() {
                return Ok((failing, false));
            }
            let tried = places_to_try(failing, passing, stride, self.width);
            let steps = tried.iter().map(|&at| path[at]).collect_vec();
            for (at, probe) in tried.into_iter().zip(self.probe(example, index, &steps)?) {
                match probe {
                    Probe::Fails(moved) => (failing, stride, *example) = (at, stride * 4, *moved),
                    other => {
                        (passing, is_proven) = (at, matches!(other, Probe::Passes));
                        break;
                    }
                }
            }
        }
        Ok((failing, is_proven))
    }

    /// Tries the schedule with one hold moved to each of the steps.
    fn probe(&mut self, example: &Example, index: usize, steps: &[&Step]) -> Result<Vec<Probe>> {
        let probe = |runner: &mut Runner, step: &&Step| {
            let mut holds = example.schedule.holds().to_vec();
            holds[index] = step.hold.clone();
            let schedule = example.schedule.with_holds(holds);
            let outcome = runner.run(Job {
                stall: example.outcome.stall_rules_after(),
                ..Job::new(&schedule)
            })?;
            let is_caught = outcome.holds[index].is_caught() && outcome.fate != Fate::CutOff;
            let has_passed = outcome.findings.is_empty();
            log::debug!(
                "held at visit {}, it passes: {has_passed}",
                step.visit.position
            );
            Ok(match example.again_in(&schedule, outcome) {
                Some(moved) if is_caught => Probe::Fails(Box::new(moved)),
                _ if is_caught && has_passed => Probe::Passes,
                _ => Probe::Unclear,
            })
        };
        if self.width > 1 {
            return workers::map(steps, self.width, || self.baseline.runner(), probe);
        }
        steps.iter().map(|step| probe(self.runner, step)).collect()
    }
}

/// 1 if the visit takes a lock, and -1 if it gives one back.
fn locks_taken(visit: &Visit) -> i32 {
    match visit.call.and_then(|name| name.rsplit('_').next()) {
        Some("lock" | "rdlock" | "wrlock") => 1,
        Some("unlock") => -1,
        _ => 0,
    }
}

/// Up to `width` places between the two, in rising order. Most windows are narrow, so the first
/// round stays near the start, and one at a time the stride starts small.
fn places_to_try(failing: usize, passing: usize, stride: usize, width: usize) -> Vec<usize> {
    if width == 1 {
        return vec![(failing + stride).min((failing + passing) / 2)];
    }
    let gap = (passing - failing) as f64;
    let distance = |number: usize| {
        let share = number as f64 / (width + 1) as f64;
        let distance = if stride == 1 {
            gap.powf(share)
        } else {
            gap * share
        };
        (distance as usize).max(1)
    };
    (1..=width)
        .map(|number| failing + distance(number))
        .dedup()
        .collect()
}

/// The first of these visits, which go back in time. If that is in a `getenv` that libc called for
/// itself, as `gmtime` does, it is the library's own call that opens the window.
fn opener(earlier: &[&Visit]) -> Option<Site> {
    let caller = earlier.iter().find(|visit| !visit.site.module.is_libc());
    let calls_other = |visit: &&&Visit| visit.call.is_some_and(|name| !name.ends_with("getenv"));
    Some(caller.filter(calls_other).or(earlier.first())?.site)
}

fn since_last_hold(trace: &Trace) -> &[Visit] {
    let held = trace.visits.iter().rposition(|visit| visit.is_held);
    &trace.visits[held.map_or(0, |position| position + 1)..]
}

/// The visit at which `hold` would have caught a thread.
fn first_catch<'t>(trace: &'t Trace, hold: &Hold) -> Option<&'t Visit> {
    since_last_hold(trace).iter().find(|visit| {
        visit.is_at(hold) && (hold.thread).includes(&visit.thread, trace.is_main(&visit.thread))
    })
}

#[cfg(test)]
mod tests {
    use super::places_to_try;

    #[test]
    fn the_places_to_try_lie_strictly_between_the_known_ones() {
        assert_eq!(places_to_try(10, 1000, 4, 1), [14]);
        assert_eq!(places_to_try(0, 10_001, 1, 3), [10, 100, 1000]);
        assert_eq!(places_to_try(100, 200, 16, 3), [125, 150, 175]);
        assert_eq!(places_to_try(5, 7, 1, 16), [6]);
    }
}
