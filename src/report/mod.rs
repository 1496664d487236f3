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

use regtest_fwd::Role;
use regtest_fwd::gpu::Cupti;
use serde::{Deserialize, Serialize};

pub use details::*;
pub use excused::{Excused, Reason};
pub use markdown::{BugReport, Machine};
pub use page::printable;
pub use part::{JobPart, PartFile, PartKind};
pub use progress::Bar;
pub use sink::{OutputOptions, Sink, print, save_junit_error};

use crate::checks::{self, Witness};
use crate::devices::{Device, Devices};
use crate::environment::{Named, named_preloads, named_tools};
use crate::finding::{Finding, Span};
use crate::journal::{Manifest, Record};
use crate::note::{Note, TrialNote};
use crate::scenario::{Returns, Scenario, Subject};
use crate::startup::{Happening, History};
use installs::InstallRow;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[default]
    Clean,
    Fault,
    Skipped,
    /// Of `hunt --complete`, a hunt that was interrupted, `doctor` or `merge`: no fault was found, but not all was seen.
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
    pub fn new(command: CommandName, scenario: &Scenario, manifest: &Manifest) -> Self {
        let mut report = Self {
            command,
            stack: scenario.name.clone(),
            threads: scenario.threads,
            notes: manifest.notes.iter().cloned().map(Note::Trial).collect(),
            runs_command: scenario.subject() != Subject::CallTest,
            ..Self::default()
        };
        for library in &manifest.libraries {
            let role = library.name.clone();
            match library.path.clone() {
                Ok(path) => report.libraries.push(LibraryRow {
                    role,
                    path,
                    stand_in: library.stand_in,
                    unloaded: None,
                }),
                Err(reason) => report.skipped.push(Skip { role, reason }),
            }
        }
        report.installs = installs::rows(scenario, &report.libraries);
        // A trial that died while loading leaves no manifest.
        report.stand_in = scenario.libraries.iter().any(|library| library.builtin)
            || report.libraries.iter().any(|library| library.stand_in);
        report
    }

    /// Adds what one trial's probe saw, and what became of the libraries.
    pub fn observe(&mut self, scenario: &Scenario, manifest: &Manifest, record: &Record) {
        self.witness = checks::witnesses(scenario, manifest, record);
        self.timeline = record.timeline(manifest);
        for (index, check) in scenario.checks.iter().enumerate() {
            let result = record.checks.get(index).copied().flatten();
            self.checks.push(CheckRow {
                name: check.call.clone(),
                expected: check.expected().to_string(),
                result: result.filter(|_| check.returns != Returns::Void),
                has_run: result.is_some(),
            });
        }
        if record.stage_lifted && record.unfinished_calls().next().is_none() {
            self.notes.push(Note::StageLifted);
        }
        if checks::registrations_overlapped(record) {
            self.notes.push(TrialNote::RegistrationsOverlapped.into());
        }
        for tool in checks::tools_never_loaded(manifest, record) {
            self.notes.push(TrialNote::NeverLoaded(tool).into());
        }
        if self.runs_command {
            self.note_missing_profilers(&record.history);
        }
        if record.finished_cycles == 0 {
            return;
        }
        // The rows are those of the libraries that were found.
        let opened = (0..scenario.libraries.len())
            .zip(&manifest.libraries)
            .filter(|(_, library)| library.path.is_ok());
        for (row, (index, _)) in self.libraries.iter_mut().zip(opened) {
            row.unloaded = Some(record.stayed_loaded & (1 << index) == 0);
        }
    }

    fn note_missing_profilers(&mut self, history: &History) {
        let processes = || history.processes.iter();
        let has_offered = history.events().any(|event| {
            matches!(
                event.what,
                Happening::Register { .. } | Happening::Attach { .. }
            )
        });
        if has_offered && !history.has_listener() {
            let has_tool = history.events().any(|event| event.configured().is_some());
            let note = if has_tool {
                Note::ToolGotNoTable
            } else {
                Note::NoProfiler
            };
            self.notes.push(note);
        }
        let named: Vec<Named> = processes()
            .flat_map(|process| {
                let variable = |name: &str| process.variables.get(name).cloned();
                [named_tools(variable), named_preloads(variable)].concat()
            })
            .collect();
        let is_loaded = |entry: &str| processes().any(|process| process.has_loaded(entry));
        for tool in checks::never_loaded(&named, is_loaded) {
            self.notes.push(TrialNote::NeverLoaded(tool).into());
        }
    }

    /// Adds each step's results in one trial.
    pub fn add_steps(&mut self, scenario: &Scenario, manifest: &Manifest, record: &Record) {
        const STUB_DRIVER: i64 = 34;
        const OLD_DRIVER: i64 = 35;
        for (index, (step, bound)) in scenario.steps().zip(&manifest.steps).enumerate() {
            let Some(bound) = bound else { continue };
            let mut row = StepRow {
                name: bound.symbol.clone(),
                results: vec![None; record.tids.len()],
                returned: 0,
                unfinished: 0,
                no_device: false,
                device_denied: false,
                returns: step.returns,
            };
            for call in record.calls.iter().filter(|call| call.call.step == index) {
                if call.ended.is_none() {
                    row.unfinished += 1;
                    continue;
                }
                row.returned += 1;
                if !bound.void {
                    row.results[call.call.thread] = Some(call.result);
                }
            }
            row.no_device = checks::no_device(step, row.results.iter().copied().flatten());
            let role = scenario.role_of(step).filter(|_| row.no_device);
            if role.is_some_and(Role::is_rocm) && Devices::of_this_machine().amd == Device::Denied {
                (row.no_device, row.device_denied) = (false, true);
            }
            if role == Some(Role::Cuda) && row.results.contains(&Some(STUB_DRIVER)) {
                self.notes.push(Note::StubDriver);
            }
            if role == Some(Role::Cudart) && row.results.contains(&Some(OLD_DRIVER)) {
                self.notes.push(Note::DriverTooOld);
            }
            let is_taken = |result: &Option<i64>| *result == Some(Cupti::TAKEN.into());
            if scenario.role_of(step) == Some(Role::Cupti)
                && scenario.reload.is_none()
                && row.results.iter().all(is_taken)
            {
                self.notes.push(Note::CuptiTaken);
            }
            self.steps.push(row);
        }
        if self.steps.iter().any(|step| step.device_denied) {
            self.notes.push(Note::DeviceDenied);
        }
        self.start_spread_ns = start_spread(record);
    }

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

/// The time from the first thread's first call to the last thread's, if several made one.
fn start_spread(record: &Record) -> Option<u64> {
    let first_round = record.calls.iter().map(|call| call.call.round).min()?;
    let mut starts = Vec::new();
    for calls in record.calls.chunk_by(|a, b| a.call.thread == b.call.thread) {
        if calls[0].call.round == first_round {
            starts.push(calls[0].started);
        }
    }
    if starts.len() < 2 {
        return None;
    }
    Some(starts.iter().max()? - starts.iter().min()?)
}

/// `1 trial`, `2 trials`
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

pub fn time_in_words(time: std::time::Duration) -> String {
    elapsed(time.as_nanos() as u64)
}

/// Nanoseconds, to about three digits.
pub fn elapsed(nanoseconds: u64) -> String {
    let (scale, unit) = match nanoseconds {
        1_000_000_000.. => (1e9, "s"),
        1_000_000.. => (1e6, "ms"),
        _ => (1e3, "µs"),
    };
    let value = nanoseconds as f64 / scale;
    let decimals = match value {
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {unit}")
}
