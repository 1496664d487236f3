//! Names the cause of a fault that a schedule forces.
//!
//! A hold fails anywhere in a window. Moving it to and fro finds the window's edges: the access
//! after which the fault begins to come, and the one after which it stops. The trials on either
//! side of an edge are the proof, and a survey of the whole failing trial says who else used that data.

mod delay;
mod window;
mod words;

use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;

use super::examine::Examiner;
use super::ledger::Example;
use crate::scenario::Schedule;
use crate::supervise::{Job, Outcome, Survey};
use window::Window;

const SURVEY_ATTEMPTS: usize = 3;

#[derive(Clone)]
pub struct Cause {
    pub text: String,
    /// It says what the threads did to each other, and not only how long a delay it takes.
    pub names_accesses: bool,
    /// Where one writer has many victims, what tells that fault from others.
    pub signature: Option<String>,
    /// In a command, the failing trial that the text tells of. Others may cast their threads otherwise.
    pub trial: Option<Arc<Outcome>>,
}

/// The windows of the holds that caught a thread. Independent holds do so in any order.
fn in_order_of_catches(windows: Vec<Window>, outcome: &Outcome) -> Vec<Window> {
    let paired = outcome.holds.iter().zip(windows);
    let caught = paired.filter_map(|(held, window)| Some((held.catch()?.at, window)));
    let sorted = caught.sorted_by_key(|&(at, _)| at);
    sorted.map(|(_, window)| window).collect()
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
        let kind = example.finding.kind;
        let fails = |outcome: &Outcome| outcome.findings.iter().any(|found| found.kind == kind);
        let mut outcome = self.survey_of(&example, &example.schedule, &whole)?;
        // A survey slows the threads down, so a turn can end too soon and the fault stay away.
        for _ in 1..SURVEY_ATTEMPTS {
            if fails(&outcome) || self.is_late() {
                break;
            }
            outcome = self.survey_of(&example, &example.schedule, &whole)?;
        }
        let has_failed = fails(&outcome);
        if has_failed {
            let windows = in_order_of_catches(windows, &outcome);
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
                    names_accesses: known.is_some(),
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
}
