//! Turns what a trial left behind into findings. Nothing here touches a process.

#[cfg(test)]
mod example;
mod fate;
mod loaded;
mod results;
mod sanitizer;
mod witness;

pub use fate::{Fate, Hang, Proof, Scene, signal_name};
pub use loaded::{ToolNeverLoaded, never_loaded, tools_never_loaded};
pub use results::{failed_calls, no_device, results};
pub use witness::{Witness, witnesses};

use itertools::Itertools;

use crate::finding::{Finding, Kind};
use crate::journal::{Manifest, Record, Stage};
use crate::scenario::{Actor, During, Scenario};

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
    // The probe's counts only add up once every call has returned.
    if record.stage >= Stage::Raced
        && record.unfinished_calls().next().is_none()
        && scenario.during != Some(During::Exit)
    {
        findings.extend(witness::check(scenario, manifest, record));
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
        finding.race &= record.tids.len() > 1;
    }
    findings
}

/// `thread-0, thread-3 and 5 more`
fn thread_list(threads: impl IntoIterator<Item = usize>) -> String {
    const SHOWN: usize = 4;
    let threads: Vec<usize> = threads.into_iter().sorted().dedup().collect();
    let names = threads
        .iter()
        .take(SHOWN)
        .map(|&thread| Actor::Racer(thread))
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
