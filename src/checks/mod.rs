//! Turns what a trial left behind into findings. Nothing here touches a process.

#[cfg(test)]
mod example;
mod fate;
mod hand_over;
mod loaded;
mod results;
mod sanitizer;
mod witness;

pub use fate::{CrashPlace, Fate, Hang, Proof};
pub use hand_over::{
    UNTRACED, check as hand_overs, refusal_in_words, rival, shadowed_roctx, tool_left_out,
};
pub use loaded::{ToolNeverLoaded, never_loaded, tools_never_loaded};
pub use results::{failed_calls, failed_check, no_device, results};
pub use witness::{Witness, registrations_overlapped, witnesses};

use itertools::Itertools;

use crate::finding::{Finding, Kind};
use crate::journal::{Manifest, Record, Stage};
use crate::scenario::{Actor, Call, During, Scenario, Subject};

/// All that is known of one trial.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub scenario: &'a Scenario,
    pub manifest: &'a Manifest,
    pub record: &'a Record,
    pub fate: &'a Fate,
}

/// The faults that the evidence shows, the gravest first.
pub fn judge(evidence: Evidence) -> Vec<Finding> {
    let Evidence {
        scenario,
        manifest,
        record,
        ..
    } = evidence;
    let mut findings = Vec::from_iter(sanitizer::sanitizer_report(record));
    // A sanitizer that has reported ends the process, which is no second fault.
    if findings.is_empty() || matches!(evidence.fate, Fate::Hung(_)) {
        findings.extend(fate::check(evidence));
    }
    findings.extend(results(scenario, manifest, record));
    findings.extend(hand_over::check(&record.history));
    // The probe's counts only add up once every call has returned.
    if record.stage >= Stage::Called
        && record.unfinished_calls().next().is_none()
        && scenario.during != Some(During::Exit)
    {
        for finding in witness::check(scenario, manifest, record) {
            if findings.iter().all(|known| known.id != finding.id) {
                findings.push(finding);
            }
        }
    }
    if record.stage_lifted && !findings.is_empty() && !matches!(evidence.fate, Fate::Hung(_)) {
        // What followed may be the work of the stage that began too early.
        let summary = "a thread was stuck until regtest let the others begin their next stage";
        findings = vec![Finding::new(Kind::Hang, "between stages", summary.into())];
    }
    let caution = match scenario.during {
        Some(During::Fork) => {
            " (the caller may be at fault: a threaded program's child may only make async-signal-safe calls)"
        }
        Some(During::Exit) => {
            " (the caller may be at fault: it exited while other threads were using the library)"
        }
        Some(During::Constructor) | None => "",
    };
    for finding in &mut findings {
        finding.summary += caution;
        // A command has no test threads, and its hand-overs say for themselves whether they raced.
        let is_commands_hand_over =
            scenario.subject() != Subject::CallTest && finding.kind.is_of_registration();
        finding.race &= record.tids.len() > 1 || is_commands_hand_over;
    }
    findings
}

/// Under `during = "fork"`, thread-0 makes its calls in the child.
fn is_in_forked_child(scenario: &Scenario, call: Call) -> bool {
    scenario.during == Some(During::Fork) && call.thread == 0
}

/// `thread-0, thread-3 and 5 more`
fn thread_list(threads: impl IntoIterator<Item = usize>) -> String {
    const SHOWN: usize = 4;
    let threads: Vec<usize> = threads.into_iter().sorted().dedup().collect();
    let names = threads
        .iter()
        .take(SHOWN)
        .map(|&thread| Actor::TestThread(thread))
        .join(", ");
    match threads.len().saturating_sub(SHOWN) {
        0 => names,
        more => format!("{names} and {more} more"),
    }
}

fn symbol(manifest: &Manifest, step: usize) -> &str {
    manifest
        .steps
        .get(step)
        .and_then(Option::as_ref)
        .map_or("a call", |step| &step.symbol)
}
