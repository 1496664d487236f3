//! Checks the hand-overs from runtimes to a profiler, whoever that is.

mod double;
mod late;
mod missed;
mod refusal;
mod shadow;

use itertools::Itertools;

pub use missed::tool_left_out;
pub use refusal::{UNTRACED, refusal_in_words, rival};
pub use shadow::check as shadowed_roctx;

use crate::finding::{Finding, Kind};
use crate::startup::{History, Runtime};

pub fn check(history: &History) -> Vec<Finding> {
    let mut findings = Vec::new();
    for process in &history.processes {
        findings.extend(refusal::check(process));
        findings.extend(late::check(process));
        findings.extend(missed::check(history, process));
        findings.extend(shadow::check(process));
        findings.extend(double::check(process));
    }
    let distinct = findings.into_iter().unique_by(|finding| finding.id.clone());
    distinct.collect()
}

/// The probe's counts can show the same fault, and give it the same id.
pub fn lost_table(name: &str) -> Finding {
    let summary =
        format!("{name} was called but its table never reached the profiler, so it runs untraced");
    Finding::new(Kind::LostRegistration, name, summary)
}

/// `shadowed` is the ROCTx that the profiler would have heard.
pub fn ranges_lost_to_legacy(cause: String, shadowed: &str) -> Finding {
    let advice = format!("Put {shadowed} first in LD_PRELOAD.");
    let finding = lost_table(Runtime::Roctx.name()).without_race();
    finding.explained(cause, Some(advice))
}

pub fn table_given_twice(name: &str, times: usize) -> Finding {
    let summary = format!("{name} handed the same table to the profiler {times} times");
    Finding::new(Kind::DoubleRegistration, name, summary)
}
