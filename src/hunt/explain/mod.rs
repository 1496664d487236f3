//! Tells a cause from the trace of a failing trial. It says only what that trace shows.

mod delays;
mod meetings;
mod release;

pub use delays::{delays, long_waits};
pub use meetings::EarlyRead;

use crate::finding::Kind;
use crate::scenario::Scenario;
use crate::supervise::{Outcome, Site};

/// A schedule of many switches is told by its last ones.
const MOST_WINDOWS: usize = 4;

/// The proven edges of one hold's window.
#[derive(Default)]
pub struct Window {
    /// The thread's last access before the fault can come.
    pub opening: Option<Site>,
    /// Whether the fault goes away once the access at the hold has been made.
    pub is_closed: bool,
}

/// What the threads did to each other, and what tells the fault from others if its victim does not.
pub fn accesses(
    scenario: &Scenario,
    outcome: &Outcome,
    windows: &[Window],
) -> (Option<String>, Option<String>) {
    let has_hung = outcome
        .findings
        .iter()
        .any(|finding| finding.kind == Kind::Hang);
    let found = meetings::find(&outcome.trace, windows);
    let mut sentences = Vec::from_iter(found.iter().filter_map(|edges| edges.in_words(has_hung)));
    sentences.drain(..sentences.len().saturating_sub(MOST_WINDOWS));
    let release = release::find(outcome);
    sentences.extend(release.as_ref().map(|release| release.in_words(scenario)));
    let text = (!sentences.is_empty()).then(|| sentences.join(" "));
    (text, release.and_then(|release| release.signature()))
}

/// The sites that [`accesses`] would name.
pub fn sites(outcome: &Outcome, windows: &[Window]) -> Vec<Site> {
    let found = meetings::find(&outcome.trace, windows);
    found.iter().flat_map(meetings::Edges::sites).collect()
}
