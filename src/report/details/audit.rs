//! The parts of an audit, and how its faults compare with a baseline's.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::finding::Kind;
use crate::report::page::Page;
use crate::report::{Verdict, text};
use crate::scenario::Schedule;

#[derive(Debug, Default, Serialize)]
pub struct Audit {
    pub parts: Vec<PartRow>,
    /// One for each finding, and then those of the baseline that did not show.
    pub faults: Vec<FaultRow>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AuditPart {
    #[serde(rename = "race")]
    CallTest,
    Hunt,
    DuringConstructor,
    DuringFork,
    DuringExit,
    Reload,
}

#[derive(Debug, Serialize)]
pub struct PartRow {
    pub name: AuditPart,
    /// `inconclusive` for a search without a fault that was not complete.
    pub verdict: Verdict,
    pub summary: String,
    pub trials: u64,
    pub seconds: f64,
}

/// A later audit or hunt reads this back as its baseline.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FaultRow {
    pub id: String,
    pub kind: Kind,
    pub summary: String,
    pub part: AuditPart,
    pub race: bool,
    #[serde(default)]
    pub data: Vec<String>,
    /// `None` without a baseline.
    pub status: Option<Status>,
    /// The calls of each group, to which the schedule refers.
    pub groups: Vec<Vec<String>>,
    /// What the run demanded of the library. With less, a pass would not show that it is gone.
    pub demands: Vec<String>,
    /// The one that forces it, if any.
    pub schedule: Option<Schedule>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    New,
    Unchanged,
    /// Its schedule ran again, and passed.
    Gone,
    NotReached,
}

impl fmt::Display for AuditPart {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Status::New => "NEW",
            Status::Unchanged => "unchanged",
            Status::Gone => "gone",
            Status::NotReached => "not reached",
        })
    }
}

impl Audit {
    pub(super) fn render(&self, page: &mut Page) {
        let part = |part: &PartRow| {
            let verdict = match part.verdict {
                Verdict::Inconclusive => "partial",
                verdict => text::word(verdict),
            };
            vec![part.name.to_string(), verdict.into(), part.summary.clone()]
        };
        page.titled_table("Parts", self.parts.iter().map(part));
        render_changes(&self.faults, page);
    }
}

pub(super) fn render_changes(faults: &[FaultRow], page: &mut Page) {
    let change = |fault: &FaultRow| {
        let mut words = format!("{}, in {}: {}", fault.id, fault.part, fault.summary);
        if !fault.data.is_empty() {
            words += &format!("; on {}", fault.data.join(", "));
        }
        Some(vec![fault.status?.to_string(), words])
    };
    page.titled_table("Against the baseline", faults.iter().filter_map(change));
}
