//! What came of one supervised trial.

use std::sync::Arc;
use std::time::Duration;

use nix::unistd::Pid;

use super::output::Output;
use super::stacks::RawStack;
use super::{HoldOutcome, ProcessLoads, Visit};
use crate::checks::{self, Evidence, Fate};
use crate::elf::file_name;
use crate::finding::{Activity, Finding, Frame, Kind, Span, Stack};
use crate::journal::{Failure, Manifest, Record, Stage};
use crate::scenario::{Actor, Scenario, Schedule};

/// What the supervisor saw from outside.
pub struct Observed {
    pub fate: Fate,
    pub stacks: Vec<RawStack>,
    pub holds: Vec<HoldOutcome>,
    pub visits: Vec<Visit>,
    /// Whether the survey passed over a large library.
    pub left_out_large: bool,
    pub loads: Vec<ProcessLoads>,
    /// The process that was left stopped for a debugger.
    pub stopped: Option<Pid>,
    pub started: u64,
    pub elapsed: Duration,
    /// How long it had gone without progress when it ended.
    pub stalled: Duration,
}

pub struct Outcome {
    /// The gravest first. They lack stacks and the like until they are [`Outcome::illustrated`].
    pub findings: Vec<Finding>,
    pub manifest: Arc<Manifest>,
    pub record: Record,
    pub output: Output,
    observed: Observed,
}

impl std::ops::Deref for Outcome {
    type Target = Observed;

    fn deref(&self) -> &Observed {
        &self.observed
    }
}

impl Outcome {
    pub(super) fn new(
        scenario: &Scenario,
        manifest: Arc<Manifest>,
        record: Record,
        output: Output,
        observed: Observed,
    ) -> Self {
        let evidence = Evidence {
            scenario,
            manifest: &manifest,
            record: &record,
            fate: &observed.fate,
        };
        let findings = if observed.fate == Fate::CutOff {
            Vec::new()
        } else {
            checks::judge(evidence)
        };
        Self {
            findings,
            manifest,
            record,
            output,
            observed,
        }
    }

    /// The loader's refusals reach us only as text. They are failures to load, not faults in a race.
    pub(super) fn loader_failure(&self, scenario: &Scenario) -> Option<Failure> {
        let ignored = self
            .output
            .line_with(&["cannot be preloaded"])
            .filter(|_| scenario.is_command() && !scenario.preload.is_empty());
        let is_early =
            matches!(self.fate, Fate::Exited(1 | 127)) && (self.record.stage < Stage::Racing);
        let refusals = [
            "symbol lookup error",
            "error while loading shared libraries",
            "not found (required by",
        ];
        ignored
            .or_else(|| self.output.line_with(&refusals).filter(|_| is_early))
            .map(|message| Failure {
                is_load_error: true,
                message,
            })
    }

    pub fn finding(&self, id: &str) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.id == id)
    }

    /// The calls, registrations and holds. A command shows as one span.
    pub fn timeline(&self, schedule: &Schedule) -> Vec<Span> {
        let mut spans = self.record.timeline(&self.manifest);
        for (hold, outcome) in schedule.holds().iter().zip(&self.holds) {
            if let HoldOutcome::Caught {
                module,
                at,
                released,
            } = *outcome
            {
                let name = format!("held at {}", module.place(hold.offset));
                spans.push(Span {
                    thread: hold.thread.to_string(),
                    activity: Activity::Hold,
                    name,
                    started: at,
                    ended: released,
                    result: None,
                });
            }
        }
        if spans.is_empty() {
            let ended = Some(self.started + self.elapsed.as_nanos() as u64);
            spans.push(Span {
                thread: "main".into(),
                activity: Activity::Trial,
                name: "trial".into(),
                started: self.started,
                ended,
                result: None,
            });
        }
        spans
    }

    /// A tail call leaves no frame of the step's function, so the journal supplies it.
    fn with_step(&self, mut stack: Stack) -> Stack {
        let call = self
            .record
            .unfinished_calls()
            .find(|record| Actor::Racer(record.call.thread).to_string() == stack.thread);
        if let Some(step) =
            call.and_then(|record| self.manifest.steps.get(record.call.step)?.as_ref())
            && !stack
                .frames
                .iter()
                .any(|frame| frame.function.contains(&step.symbol))
        {
            stack.frames.push(Frame {
                function: format!("{} (no frame left)", step.symbol),
                library: file_name(&step.file),
                source: None,
            });
        }
        stack
    }

    /// One of this trial's findings, with the evidence that a report shows.
    pub fn illustrated(&self, finding: &Finding, schedule: &Schedule) -> Finding {
        const LINES: usize = 6;
        let is_fate = matches!(finding.kind, Kind::Crash | Kind::Hang | Kind::Exit);
        Finding {
            stacks: self
                .stacks
                .iter()
                .filter(|_| is_fate)
                .map(|stack| self.with_step(stack.symbolise()))
                .collect(),
            output: self.output.last_lines(LINES),
            timeline: self.timeline(schedule),
            ..finding.clone()
        }
    }
}
