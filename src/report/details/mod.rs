//! The parts of a report that belong to one command, as JSON and as text.

mod audit;
mod doctor;
mod export;
mod hunt;
mod merge;
mod orders;

use serde::Serialize;

pub use audit::{Audit, AuditPart, FaultRow, PartRow, Status};
pub use doctor::{Diagnosis, EventKind, EventRow, LoadRow, ProcessRow, StoryRow};
pub use export::Export;
pub use hunt::{Coverage, DroppedOrder, HoldCoverage, LibraryCoverage, Unsettled, UnsettledState};
pub use merge::{GroupRow, Merged, in_ranges};
pub use orders::{OrderCause, OrderRow, Orders, RuleRow, Via, ViaRow};

use super::page::Page;

#[derive(Debug, Default, Serialize)]
#[serde(untagged)]
pub enum Details {
    #[default]
    None,
    Hunt {
        coverage: Coverage,
        /// One for each finding, and then the baseline's.
        faults: Vec<FaultRow>,
    },
    Replay {
        /// How many of the trials failed with the recorded kind.
        reproduced: u64,
        /// The process that `--stop` left for a debugger.
        stopped_pid: Option<i32>,
        /// Whether the holds were found again in another build.
        found_again: bool,
    },
    Orders(Orders),
    Doctor(Diagnosis),
    Audit(Audit),
    Export(Export),
    Merge(Merged),
}

impl Details {
    pub(super) fn render(&self, page: &mut Page, has_fault: bool) {
        match self {
            Details::None | Details::Replay { .. } => {}
            Details::Hunt { coverage, faults } => {
                coverage.render(page, has_fault);
                audit::render_changes(faults, page);
            }
            Details::Orders(orders) => orders.render(page),
            Details::Doctor(diagnosis) => diagnosis.render(page),
            Details::Audit(audit) => audit.render(page),
            Details::Export(export) => export.render(page),
            Details::Merge(merged) => merged.render(page),
        }
    }
}
