//! Explains a failure by the start-up of its processes, for every command.
//!
//! Each explainer says only what the history of a failing run shows. That history must be whole, so
//! the commands that run many trials watch one more.

mod bindings;
mod copies;
mod inherited;
mod left_behind;
mod overlap;
mod registration;
mod sonames;
mod unloading;

use std::time::Duration;

use anyhow::Result;

pub use bindings::misbound;
pub use copies::copied_family;
pub use inherited::survived_failure;
pub use sonames::older_copies;

use crate::checks::Fate;
use crate::finding::{Finding, Kind};
use crate::journal::Failure;
use crate::note::Note;
use crate::scenario::{Scenario, Schedule};
use crate::startup::ProcessHistory;
use crate::supervise::{Job, Outcome, Runner, StallRules, ThreadStack};

/// A failure that comes by luck is waited for in this many runs, if they are quick.
const TRIES: usize = 3;
const QUICK_RUN: Duration = Duration::from_millis(250);

struct Explanation {
    cause: String,
    advice: Option<String>,
}

/// Ends a cause that rests on circumstances, which a failure for another reason may have too.
const UNPROVED: &str = "That is the likely cause, but no run has shown that it passes otherwise.";

/// The thread that crashed, in its process.
struct Crash<'a> {
    process: &'a ProcessHistory,
    tid: i32,
    signal: i32,
    address: Option<u64>,
    is_unmapped: bool,
    thread: &'a ThreadStack,
}

impl<'a> Crash<'a> {
    fn of(outcome: &'a Outcome) -> Option<Self> {
        let Fate::Killed(signal, scene) = &outcome.fate else {
            return None;
        };
        let victim = outcome.victim.as_ref()?;
        Some(Self {
            process: outcome.record.history.process(scene.pid)?,
            tid: scene.tid,
            signal: *signal,
            address: victim.address,
            is_unmapped: victim.is_unmapped,
            thread: outcome.stacks.first()?,
        })
    }
}

fn of_crash(outcome: &Outcome) -> Option<Explanation> {
    let crash = Crash::of(outcome)?;
    let explainers = [
        unloading::stale_table,
        unloading::unloaded_code,
        registration::fatal_setting,
        registration::re_entry,
        unloading::second_table,
        copies::explain,
        bindings::explain,
    ];
    explainers.iter().find_map(|explainer| explainer(&crash))
}

/// Adds what the whole start-up in `outcome` shows to what is known of one of its faults.
pub fn explain(outcome: &Outcome, finding: &mut Finding) {
    let explanation = match finding.kind {
        Kind::Crash => inherited::explain(outcome).or_else(|| of_crash(outcome)),
        Kind::Hang => inherited::explain(outcome).or_else(|| left_behind::explain(outcome)),
        Kind::Exit | Kind::WrongResult => {
            inherited::explain(outcome).or_else(|| sonames::explain(outcome, finding))
        }
        Kind::LoadError => sonames::explain(outcome, finding),
        Kind::LostRegistration => return finding.stacks.extend(overlap::stacks(outcome)),
        Kind::DoubleRegistration | Kind::LostCall | Kind::DuplicateLibrary => None,
    };
    if let Some(Explanation { cause, advice }) = explanation {
        finding.cause = Some(match finding.cause.take() {
            Some(known) => format!("{cause} {known}"),
            None => cause,
        });
        finding.advice = advice.or(finding.advice.take());
    }
}

/// Watches the start-up of a further run that has the fault. Gives the notes on what is amiss in
/// that, and not known to be the cause.
pub fn by_watching(
    scenario: &Scenario,
    schedule: &Schedule,
    stall: StallRules,
    finding: &mut Finding,
) -> Result<Vec<Note>> {
    let mut runner = Runner::new(scenario)?;
    if !runner.traced || schedule.untraced {
        return Ok(Vec::new());
    }
    for _ in 0..TRIES {
        let outcome = runner.run_despite_failure(Job {
            watch_start_up: true,
            stall,
            ..Job::new(schedule)
        })?;
        let refusal = outcome.failure.as_ref().and_then(Failure::as_finding);
        let may_vary = matches!(finding.kind, Kind::Hang | Kind::LostRegistration);
        let mut faults = outcome.findings.iter().chain(&refusal);
        if faults.any(|again| again.id == finding.id || again.kind == finding.kind && may_vary) {
            explain(&outcome, finding);
            let is_open = finding.cause.is_none();
            let doubts = is_open.then(|| [older_copies(&outcome), misbound(&outcome)].concat());
            return Ok(doubts.into_iter().flatten().map(Note::Warning).collect());
        }
        if outcome.elapsed > QUICK_RUN || outcome.fate == Fate::CutOff {
            break;
        }
    }
    Ok(Vec::new())
}

/// Whether a further run could tell more of this finding of `outcome`. One of a hang takes long.
pub fn is_worth_watching(outcome: &Outcome, finding: &Finding) -> bool {
    outcome.was_traced
        && match finding.kind {
            Kind::Crash | Kind::Exit | Kind::LoadError => true,
            Kind::Hang | Kind::WrongResult => outcome.has_children,
            Kind::LostRegistration => outcome.record.history.has_refused_overlap(),
            Kind::DoubleRegistration | Kind::LostCall | Kind::DuplicateLibrary => false,
        }
}
