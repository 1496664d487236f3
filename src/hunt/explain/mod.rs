//! Tells a cause from the trace of a failing trial. It says only what that trace shows.

mod delays;
mod meetings;
mod release;

pub use delays::{delays, long_waits};
pub use meetings::EarlyRead;

use std::sync::Arc;

use itertools::Itertools;

use super::example::Cause;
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

/// What the threads did to each other.
pub fn accesses(scenario: &Scenario, outcome: Arc<Outcome>, windows: &[Window]) -> Cause {
    let has_hung = outcome
        .findings
        .iter()
        .any(|finding| finding.kind == Kind::Hang);
    let found = meetings::find(&outcome.trace, windows);
    let told = found
        .iter()
        .filter_map(|edges| Some((edges, edges.in_words(has_hung)?)));
    let (told, mut sentences): (Vec<_>, Vec<_>) = told.tail(MOST_WINDOWS).unzip();
    let release = release::find(&outcome);
    sentences.extend(release.as_ref().map(|release| release.in_words(scenario)));
    let signature = release.and_then(|release| release.signature());
    Cause {
        accesses: (!sentences.is_empty()).then(|| sentences.join(" ")),
        data: match &signature {
            Some(writer) => vec![writer.clone()],
            None => told
                .iter()
                .flat_map(|edges| edges.lasting_data())
                .unique()
                .collect(),
        },
        signature,
        ..Cause::unknown(outcome.clone())
    }
}

/// The sites that [`accesses`] would name.
pub fn sites(outcome: &Outcome, windows: &[Window]) -> Vec<Site> {
    let found = meetings::find(&outcome.trace, windows);
    found.iter().flat_map(meetings::Edges::sites).collect()
}
