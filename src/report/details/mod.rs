//! The parts of a report that belong to one command, as JSON and as text.

mod doctor;
mod hunt;
mod orders;

use serde::Serialize;

pub use doctor::{Diagnosis, EventKind, EventRow, LoadRow, ProcessRow, StoryRow};
pub use hunt::{Coverage, DroppedOrder, HoldCoverage, LibraryCoverage};
pub use orders::{Cause, OrderRow, Orders, RuleRow, Via, ViaRow};

use super::page::Page;

#[derive(Debug, Default, Serialize)]
#[serde(untagged)]
pub enum Details {
    #[default]
    None,
    Hunt {
        coverage: Coverage,
    },
    Replay {
        /// How many of the trials failed with the recorded kind.
        reproduced: u64,
        /// The process that `--stop` left for a debugger.
        stopped_pid: Option<i32>,
    },
    Orders(Orders),
    Doctor(Diagnosis),
}

impl Details {
    pub(super) fn render(&self, page: &mut Page) {
        match self {
            Details::None | Details::Replay { .. } => {}
            Details::Hunt { coverage } => coverage.render(page),
            Details::Orders(orders) => orders.render(page),
            Details::Doctor(diagnosis) => diagnosis.render(page),
        }
    }
}
