//! What a command found, as one value. Only this module prints results.
//!
//! [`Report`] is also the JSON format: add keys freely, and never remove or redefine one.

mod details;
mod excused;
mod finding_text;
mod installs;
mod junit;
mod markdown;
mod page;
mod part;
mod progress;
mod sink;
mod text;
mod timeline_text;
mod trace;
mod trial;
mod words;

use serde::{Deserialize, Serialize};

pub use details::*;
pub use excused::{Excused, Reason};
pub use markdown::{BugReport, Machine};
pub use page::printable;
pub use part::{JobPart, PartFile, PartKind};
pub use progress::Bar;
pub use sink::{OutputOptions, Sink, print, save_junit_error};
pub use words::{counted, elapsed, first_few, time_in_words};

use crate::checks::Witness;
use crate::finding::{Finding, Span};
use crate::note::Note;
use crate::scenario::Returns;
use installs::InstallRow;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[default]
    Clean,
    Fault,
    Skipped,
    /// No fault was found, but not all was searched or seen.
    Inconclusive,
    /// Of a phase: it ran, and nothing was expected of it.
    Observed,
}

/// The command that made a report.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CommandName {
    #[default]
    #[serde(rename = "race")]
    CallTest,
    Hunt,
    Replay,
    Orders,
    Doctor,
    Audit,
    Export,
    Merge,
}

impl std::fmt::Display for CommandName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

pub const JSON_FORMAT: u32 = 1;

/// The exit statuses.
pub mod status {
    pub const CLEAN: i32 = 0;
    pub const FAULT: i32 = 1;
    pub const FAILED: i32 = 2;
    pub const INCONCLUSIVE: i32 = 3;
    /// What CTest and Automake take for a skip.
    pub const SKIPPED: i32 = 77;
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub command: CommandName,
    pub stack: String,
    pub stand_in: bool,
    pub threads: usize,
    pub trials: u64,
    pub libraries: Vec<LibraryRow>,
    pub installs: Vec<InstallRow>,
    pub skipped: Vec<Skip>,
    pub steps: Vec<StepRow>,
    pub checks: Vec<CheckRow>,
    /// How far apart the threads began their first calls.
    pub start_spread_ns: Option<u64>,
    pub witness: Vec<Witness>,
    pub phases: Vec<PhaseRow>,
    pub findings: Vec<Finding>,
    pub excused: Vec<Excused>,
    pub notes: Vec<Note>,
    /// Of one rank of a job, or one shard of a hunt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<JobPart>,
    #[serde(flatten)]
    pub details: Details,
    /// Whether a program ran in place of a call test, so that there is no stack to name.
    #[serde(skip)]
    pub runs_command: bool,
    #[serde(skip)]
    pub must_be_complete: bool,
    #[serde(skip)]
    pub is_interrupted: bool,
    /// The command could not see all that it is for.
    #[serde(skip)]
    pub is_incomplete: bool,
    /// What ran, for the first line: "8 threads in lockstep".
    #[serde(skip)]
    pub headline: String,
    /// What "clean" amounts to, for the last line.
    #[serde(skip)]
    pub conclusion: String,
    #[serde(skip)]
    pub timeline: Vec<Span>,
}

#[derive(Debug, Serialize)]
pub struct LibraryRow {
    pub role: String,
    pub path: String,
    pub stand_in: bool,
    /// Under `reload`: whether closing it really unloaded it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unloaded: Option<bool>,
}

#[derive(Debug, Serialize)]
pub struct Skip {
    pub role: String,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct StepRow {
    pub name: String,
    /// One for each thread; null for `void`, and where the call was not made or did not return.
    pub results: Vec<Option<i64>>,
    /// How many calls returned, and how many never did.
    pub returned: usize,
    pub unfinished: usize,
    pub no_device: bool,
    /// It failed as it does with no device, but there is one that may not be opened.
    pub device_denied: bool,
    #[serde(skip)]
    pub returns: Returns,
}

#[derive(Debug, Serialize)]
pub struct CheckRow {
    pub name: String,
    pub expected: String,
    /// Null for `void`, and where the call was not made or did not return.
    pub result: Option<i64>,
    pub has_run: bool,
}

#[derive(Debug, Clone, Serialize)]
pub struct PhaseRow {
    pub name: String,
    pub verdict: Verdict,
    /// The figures in words, or the reason for a skip.
    pub summary: String,
    pub figures: serde_json::Value,
    /// On CUDA: why CUPTI has not counted its kernels.
    pub unwitnessed: Option<String>,
}

impl Report {
    /// The coverage of a hunt that did not search everything.
    pub fn partial_search(&self) -> Option<&Coverage> {
        match &self.details {
            Details::Hunt { coverage, .. } if !coverage.complete => Some(coverage),
            _ => None,
        }
    }

    pub fn verdict(&self) -> Verdict {
        if self.findings.iter().any(|finding| finding.excuse.is_none()) {
            Verdict::Fault
        } else if self.is_incomplete
            || (self.must_be_complete || self.is_interrupted) && self.partial_search().is_some()
        {
            Verdict::Inconclusive
        } else if !self.phases.is_empty()
            && self
                .phases
                .iter()
                .all(|phase| phase.verdict == Verdict::Skipped)
        {
            Verdict::Skipped
        } else {
            Verdict::Clean
        }
    }

    pub fn status(&self) -> i32 {
        match self.verdict() {
            Verdict::Fault => status::FAULT,
            Verdict::Inconclusive => status::INCONCLUSIVE,
            Verdict::Skipped => status::SKIPPED,
            Verdict::Clean | Verdict::Observed => status::CLEAN,
        }
    }

    fn to_json(&self) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Json<'a> {
            format: u32,
            verdict: Verdict,
            #[serde(flatten)]
            report: &'a Report,
        }
        Ok(serde_json::to_string_pretty(&Json {
            format: JSON_FORMAT,
            verdict: self.verdict(),
            report: self,
        })? + "\n")
    }
}
