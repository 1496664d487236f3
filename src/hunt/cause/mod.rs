//! Names the cause of a fault that a schedule forces.
//!
//! A hold fails anywhere in a window. Moving it to and fro finds the window's edges: the access
//! after which the fault begins to come, and the one after which it stops. The trials on either
//! side of an edge are the proof, and a survey of the whole failing trial says who else used that data.

mod delay;
mod words;

use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;

use super::examine::Examiner;
use super::hold;
use super::ledger::Example;
use crate::scenario::{Actor, Hold, Schedule};
use crate::supervise::{Job, Manner, Outcome, Site, Survey, Trace, Visit};

/// On a path of no more visits than this, a window's edges are soon found by trying.
const SHORT_PATH: usize = 64;

#[derive(Clone)]
pub struct Cause {
    pub text: String,
    /// Where one writer has many victims, what tells that fault from others.
    pub signature: Option<String>,
    /// In a command, the failing trial that the text tells of. Others may cast their threads otherwise.
    pub trial: Option<Arc<Outcome>>,
}

/// A visit of the held thread, and the hold that would catch it there.
struct Step<'a> {
    visit: &'a Visit,
    hold: Hold,
}

/// The proven edges of one hold's window.
#[derive(Default)]
struct Window {
    /// The thread's last access before the fault can come.
    opening: Option<Site>,
    /// Whether the fault goes away once the access at the hold has been made.
    is_closed: bool,
}

#[derive(PartialEq)]
enum Probe {
    Fails,
    Passes,
    /// The hold was not reached, or something else went wrong.
    Unclear,
}

impl Examiner<'_> {
    /// Gives the example with each hold at the end of its window, and with the cause.
    pub(super) fn find_cause(&mut self, known: &Example) -> Result<Example> {
        let mut example = known.clone();
        let mut windows = Vec::new();
        for index in 0..known.schedule.holds().len() {
            windows.push(self.find_window(&mut example, index)?);
        }
        let whole = Survey {
            is_whole: true,
            ..self.chart.survey.clone()
        };
        let outcome = self.survey_of(&example, &example.schedule, &whole)?;
        let has_failed = (outcome.findings.iter()).any(|found| found.kind == example.finding.kind);
        if has_failed {
            example.cause = words::cause(&self.baseline.profile.scenario, &outcome, &windows);
        }
        if example.schedule.is_of_command() {
            let told = if has_failed {
                Arc::new(outcome)
            } else {
                example.outcome.clone()
            };
            if let Some(delay) = delay::in_words(&example.schedule, &example.outcome, &told) {
                let known = example.cause.take();
                let sentences = known.iter().map(|known| &known.text).chain([&delay]);
                example.cause = Some(Cause {
                    text: sentences.format(" ").to_string(),
                    signature: known.as_ref().and_then(|known| known.signature.clone()),
                    trial: Some(told),
                });
            }
        }
        Ok(example)
    }

    fn survey_of(
        &mut self,
        known: &Example,
        schedule: &Schedule,
        survey: &Survey,
    ) -> Result<Outcome> {
        self.runner.run(Job {
            survey: Some(survey),
            stall: known.outcome.stall_rules_after(),
            ..Job::new(schedule)
        })
    }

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
            Step { visit, hold }
        };
        let start = visits.partition_point(|visit| visit.position < caught.position);
        Some((visits.into_iter().map(step).collect(), start))
    }

    fn find_window(&mut self, example: &mut Example, index: usize) -> Result<Window> {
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
        for (look, store) in hold::lazy_windows(trace, &visits, start)
            .into_iter()
            .take(MOST)
        {
            let mut moved = example.clone();
            let mut probe = |moved: &mut Example, at: usize| match path.get(at) {
                Some(step) if !self.is_late() => self.probe(moved, index, step.hold.clone()),
                _ => Ok(Probe::Unclear),
            };
            if probe(&mut moved, look + 1)? != Probe::Fails
                || probe(&mut moved.clone(), look)? != Probe::Passes
            {
                continue;
            }
            let mut at_store = moved.clone();
            let is_closed = (store == look + 1 || probe(&mut at_store, store)? == Probe::Fails)
                && probe(&mut at_store.clone(), store + 1)? == Probe::Passes;
            *example = if is_closed { at_store } else { moved };
            return Ok(Some(Window {
                opening: Some(path[look].visit.site),
                is_closed,
            }));
        }
        Ok(None)
    }

    /// A race has a window, which opens with something that the held thread does. If a command
    /// gives up just as well when that thread is held before it has done anything, it has a watchdog.
    pub(super) fn any_delay_will_do(&mut self, known: &Example) -> Result<bool> {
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
        let (mut failing, mut passing, mut is_proven) = (0, path.len(), true);
        // Most windows are narrow, so the stride starts small.
        let mut stride = 1;
        while passing - failing > 1 {
            if self.is_late() {
                return Ok((failing, false));
            }
            let middle = (failing + stride).min((failing + passing) / 2);
            match self.probe(example, index, path[middle].hold.clone())? {
                Probe::Fails => (failing, stride) = (middle, stride * 4),
                other => (passing, is_proven) = (middle, other == Probe::Passes),
            }
        }
        Ok((failing, is_proven))
    }

    /// Tries the schedule with one hold moved, and keeps that if it fails.
    fn probe(&mut self, example: &mut Example, index: usize, hold: Hold) -> Result<Probe> {
        let mut holds = example.schedule.holds().to_vec();
        holds[index] = hold;
        let schedule = example.schedule.with_holds(holds);
        let outcome = self.run(example, &schedule, Manner::AsScheduled)?;
        let is_caught = outcome.holds[index].is_caught();
        let has_passed = outcome.findings.is_empty();
        Ok(match example.again_in(&schedule, outcome) {
            Some(moved) if is_caught => {
                *example = moved;
                Probe::Fails
            }
            _ if is_caught && has_passed => Probe::Passes,
            _ => Probe::Unclear,
        })
    }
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
