//! What the reports of a job's ranks, or of a hunt's shards, come to.

use itertools::Itertools;
use serde::Serialize;

use crate::report::page::{BOLD, CAUTION, PLAIN, Page};
use crate::report::{PartKind, first_few};

#[derive(Debug, Serialize)]
pub struct Merged {
    pub kind: PartKind,
    /// How many parts there should be.
    pub count: usize,
    /// Those with no report.
    pub missing: Vec<usize>,
    /// The ranks that lack all or some of their trace.
    pub lost_trace: Vec<usize>,
    /// Of shards: all are there, ran the same builds, and searched their shares to the end.
    pub complete: Option<bool>,
    /// The parts that fared alike. The others are compared with the first.
    pub groups: Vec<GroupRow>,
}

#[derive(Debug, Serialize)]
pub struct GroupRow {
    pub parts: Vec<usize>,
    pub hosts: Vec<String>,
    pub outcome: String,
    /// What sets all of them apart from all of the first group.
    pub differences: Vec<String>,
}

/// `ranks 0-3, 7`, for numbers in rising order.
pub fn in_ranges(kind: PartKind, numbers: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().join(""),
    };
    let ranges = numbers
        .chunk_by(|one, next| one + 1 == *next)
        .map(range)
        .join(", ");
    format!(
        "{kind}{} {ranges}",
        if numbers.len() == 1 { "" } else { "s" }
    )
}

impl Merged {
    pub(super) fn render(&self, page: &mut Page) {
        const MOST_HOSTS: usize = 4;
        for group in &self.groups {
            let hosts = first_few(group.hosts.iter(), MOST_HOSTS);
            page.section(
                BOLD,
                &format!("{}, on {hosts}", in_ranges(self.kind, &group.parts)),
            );
            page.line(PLAIN, &format!("  {}", group.outcome));
            let differences = group.differences.iter();
            page.table(
                2,
                differences.map(|difference| vec!["differs".into(), difference.clone()]),
            );
        }
        if !self.missing.is_empty() {
            page.section(CAUTION, &in_ranges(self.kind, &self.missing));
            page.line(PLAIN, "  no report: it has not ended, was killed, or gave an error, which is in its output");
        }
    }
}
