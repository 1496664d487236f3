//! Names the cause of a fault that a schedule forces.
//!
//! A hold fails anywhere in a window. Moving it to and fro finds the window's edges: the access
//! after which the fault begins to come, and the one after which it stops. The trials on either
//! side of an edge are the proof, and a survey of the whole failing trial says who else used that data.

mod words;

use anyhow::Result;

use super::examine::Examiner;
use super::ledger::Example;
use crate::scenario::{Hold, Schedule};
use crate::supervise::{HoldOutcome, Job, Manner, Outcome, Site, Survey, Visit};

#[derive(Debug, Clone)]
pub struct Cause {
    pub text: String,
    /// Where one writer has many victims, what tells that fault from others.
    pub signature: Option<String>,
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
            ..self.survey.clone()
        };
        let outcome = self.survey_of(&example, &example.schedule, &whole)?;
        if outcome
            .findings
            .iter()
            .any(|finding| finding.kind == example.finding.kind)
        {
            example.cause = words::cause(&self.baseline.profile.scenario, &outcome, &windows);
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

    fn find_window(&mut self, example: &mut Example, index: usize) -> Result<Window> {
        let holds = example.schedule.holds().to_vec();
        let before = example.schedule.with_holds(holds[..index].into());
        let survey = Survey {
            follow_loops: index == 0,
            ..self.survey.clone()
        };
        let surveyed = self.survey_of(example, &before, &survey)?;
        let own = surveyed
            .trace
            .visits
            .iter()
            .filter(|visit| visit.thread == holds[index].thread);
        let path: Vec<&Visit> = own.collect();
        let Some(start) = path.iter().position(|visit| visit.is_at(&holds[index])) else {
            return Ok(Window::default());
        };
        let earlier: Vec<&Visit> = path[..=start].iter().rev().copied().collect();
        let (first, is_opened) = self.find_edge(&mut example.clone(), index, &earlier)?;
        let (_, is_closed) = self.find_edge(example, index, &path[start..])?;
        Ok(Window {
            opening: opener(&earlier[first + 1..]).filter(|_| is_opened),
            is_closed,
        })
    }

    /// A hold at the first of `path` fails. Moves it along for as long as it does, and gives its
    /// position and whether the next one was seen to pass. With no hold, the trial passes.
    fn find_edge(
        &mut self,
        example: &mut Example,
        index: usize,
        path: &[&Visit],
    ) -> Result<(usize, bool)> {
        let (mut failing, mut passing, mut is_proven) = (0, path.len(), true);
        // Most windows are narrow, so the stride starts small.
        let mut stride = 1;
        while passing - failing > 1 {
            if self.is_late() {
                return Ok((failing, false));
            }
            let middle = (failing + stride).min((failing + passing) / 2);
            match self.probe(example, index, path[middle].hold())? {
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
        let is_caught = matches!(outcome.holds[index], HoldOutcome::Caught { .. });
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
