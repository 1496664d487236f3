//! Children that fail in a runtime which their parent had started before the fork.

use super::Explanation;
use crate::checks::Fate;
use crate::note::Warning;
use crate::startup::{Happening, ProcessHistory, Runtime, StartupEvent};
use crate::supervise::Outcome;

const ADVICE: &str = "Start the workers with exec (in Python, the \"spawn\" method), \
                      or fork before that first call.";
/// What Python prints when a worker has handed its exception to the parent, and lives on.
const RELAYED: [&str; 2] = ["RemoteTraceback", "in DataLoader worker"];
/// Python's errors that no runtime's status turns into.
const UNRELATED: [&str; 7] = [
    "FileNotFoundError: ",
    "ImportError: ",
    "ModuleNotFoundError: ",
    "NameError: ",
    "KeyError: ",
    "TypeError: ",
    "ZeroDivisionError: ",
];

pub(super) fn explain(outcome: &Outcome) -> Option<Explanation> {
    let cause = failures(outcome)
        .find_map(|(cause, is_to_blame)| is_to_blame.then_some(cause))
        .or_else(|| refusal_by_pytorch(outcome))?;
    Some(Explanation {
        cause,
        advice: Some(ADVICE.into()),
    })
}

/// For a child that failed so, where that is not why the run did.
pub fn survived_failure(outcome: &Outcome) -> Option<Warning> {
    let has_failed = !outcome.findings.is_empty() && outcome.fate != Fate::Exited(0);
    if has_failed && failures(outcome).any(|(_, is_to_blame)| is_to_blame) {
        return None;
    }
    let (cause, _) = failures(outcome).next()?;
    Some(Warning::FailedAfterFork {
        cause: format!("{cause} {ADVICE}"),
    })
}

/// Each in words, and whether the run's fate would follow from it.
fn failures(outcome: &Outcome) -> impl Iterator<Item = (String, bool)> {
    outcome.record.history.processes.iter().filter_map(|child| {
        let (call, cause) = failure_in(outcome, child)?;
        let has_recovered =
            child.status() == Some(0) && outcome.output.line_with(&RELAYED).is_none();
        let is_to_blame = match &outcome.fate {
            Fate::Killed(signal, scene) => {
                scene.tid == call.tid && (call.ended.is_none() || *signal == libc::SIGABRT)
            }
            Fate::Hung(_) => {
                call.ended.is_none() || child.status().is_some_and(|status| status != 0)
            }
            Fate::Exited(_) => !has_recovered && outcome.output.line_with(&UNRELATED).is_none(),
            Fate::CutOff => false,
        };
        Some((cause, is_to_blame))
    })
}

/// PyTorch knows of the fork, and gives up in the child before it calls the runtime.
fn refusal_by_pytorch(outcome: &Outcome) -> Option<String> {
    outcome
        .output
        .line_with(&["re-initialize CUDA in forked subprocess"])?;
    outcome.record.history.processes.iter().find_map(|child| {
        let parents = &child.events[..child.inherited?];
        parents.iter().find_map(|start| match start.what {
            Happening::Call { runtime, .. } if runtime != Runtime::HipCompiler => Some(format!(
                "{runtime} had been started in the parent{} before the fork. \
                 PyTorch then refused to use it in a forked child.",
                child.prompted_by(start)
            )),
            _ => None,
        })
    })
}

/// The child's first call that went wrong in a runtime that it had inherited, and that in words.
fn failure_in<'a>(
    outcome: &Outcome,
    child: &'a ProcessHistory,
) -> Option<(&'a StartupEvent, String)> {
    let parents = &child.events[..child.inherited?];
    child.own_events().iter().find_map(|call| {
        let Happening::Call {
            runtime, function, ..
        } = call.what
        else {
            return None;
        };
        let start = parents.iter().find(|event| has_started(event, runtime))?;
        let mishap = match (call.result, &outcome.fate) {
            (Some(result), _) if runtime.has_failed(function, result) => {
                format!("returned {result}")
            }
            (None, Fate::Hung(_)) if child.status().is_none() => "never returned".into(),
            (None, Fate::Killed(_, scene)) if scene.tid == call.tid => "crashed".into(),
            _ => return None,
        };
        let state = match start.ended {
            Some(_) => "had been started",
            None => "was being started",
        };
        let cause = format!(
            "{runtime} {state} in the parent{} before the fork. \
             In the forked child, process {}, {function}{} then {mishap}.",
            child.prompted_by(start),
            child.pid,
            call.caller.after("from")
        );
        Some((call, cause))
    })
}

/// A start that failed in the parent would fail in the child with or without the fork.
fn has_started(event: &StartupEvent, wanted: Runtime) -> bool {
    match event.what {
        Happening::Call {
            runtime, function, ..
        } if runtime == wanted => event
            .result
            .is_none_or(|result| !runtime.has_failed(function, result)),
        _ => false,
    }
}
