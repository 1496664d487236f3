//! Plans holds: parks a thread at an instruction while others run, where the threads meet.

mod conflicts;
mod environment;
mod program;
mod race;
mod tally;

use std::sync::Arc;
use std::time::Duration;

pub use program::{ProgramPlanner, lazy_windows, shorter_path, whom};
pub use race::{RacePlanner, turns};

use crate::journal::Manifest;
use crate::note::Note;
use crate::report::{HoldCoverage, LibraryCoverage};
use crate::scenario::Schedule;
use crate::supervise::{Outcome, Survey};

/// A trial that a planner wants.
pub struct Assignment {
    /// By which the planner knows it when it comes back.
    pub number: u64,
    pub schedule: Schedule,
    pub survey: Option<Survey>,
}

/// How a subject is surveyed, for whoever looks for a cause.
#[derive(Clone, Default)]
pub struct Chart {
    pub survey: Survey,
    /// Such a survey without holds, where that is too slow to take again.
    pub surveyed: Option<Arc<Outcome>>,
}

/// Decides, and runs nothing.
pub trait Planner: Send {
    /// `None` if nothing can be planned until some trial has come back.
    fn next(&mut self) -> Option<Assignment>;

    fn record(&mut self, number: u64, outcome: &Arc<Outcome>);

    /// Whether every schedule has been run.
    fn is_spent(&self) -> bool;

    /// Whether every trial that a complete search needs has been run.
    fn has_done_its_duty(&self) -> bool;

    fn is_complete(&self) -> bool;

    /// How long one worker would need for the required trials that are known so far.
    fn time_left(&self) -> Option<Duration>;

    fn chart(&self) -> Chart;

    /// For a hunt that found no fault. It fails if that hunt cannot have searched what it was to.
    fn notes(&self) -> anyhow::Result<Vec<Note>>;

    fn holds(&self) -> HoldCoverage;

    fn libraries(&self) -> Vec<LibraryCoverage>;
}

/// A survey of the libraries that a race with this manifest has.
pub fn survey(manifest: &Manifest) -> Survey {
    let steps = manifest.steps.iter().flatten();
    Survey {
        named: steps.map(|step| step.file.clone()).collect(),
        ..Survey::default()
    }
}
