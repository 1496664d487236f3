//! How each process started up, in a form fit to paste in a bug report.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use crate::elf::file_name;
use crate::note::Warning;
use crate::report::page::{BOLD, CAUTION, PLAIN, Page};
use crate::report::{counted, elapsed};

const KNOWN_KINDS: &str = "rocprofiler-sdk, roctracer, CUPTI, and tools of HSA, CUDA and NVTX";

#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    /// The first process, and each other one that loaded or used a library that matters.
    pub processes: Vec<ProcessRow>,
    /// Those that really attached.
    pub profilers: Vec<String>,
    /// Whether any of them can have heard of a runtime's calls.
    pub has_listener: bool,
    /// What the warnings say is missing from the trace.
    pub losses: Vec<String>,
    #[serde(skip)]
    pub unknown_preloads: Vec<String>,
    pub warnings: Vec<Warning>,
    pub events: Vec<EventRow>,
    /// What the run printed, if that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Vec<String>>,
}

#[derive(Debug, Serialize)]
pub struct ProcessRow {
    pub pid: i32,
    pub program: String,
    /// As it started, and only those that bear on loading and profiling.
    pub variables: BTreeMap<String, String>,
    pub libraries: Vec<LoadRow>,
    #[serde(skip)]
    pub timeline: Vec<StoryRow>,
}

/// An event that is worth a line of text.
#[derive(Debug)]
pub struct StoryRow {
    pub time_ns: u64,
    pub thread: String,
    pub text: String,
}

#[derive(Debug, Serialize)]
pub struct EventRow {
    pub pid: i32,
    pub thread: String,
    /// Since the first process started.
    pub time_ns: u64,
    /// `None` for a call that never returned.
    pub duration_ns: Option<u64>,
    pub kind: EventKind,
    pub name: String,
    pub detail: Option<String>,
    pub result: Option<i32>,
    /// Who made the call.
    pub library: Option<String>,
    pub function: Option<String>,
    pub python: Option<String>,
    pub text: String,
}

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventKind {
    Exec,
    Fork,
    Exit,
    Load,
    Unload,
    FailedLoad,
    SetVariable,
    FirstCall,
    FailedCall,
    Register,
    Resend,
    SetApiTable,
    ForceConfigure,
    Attach,
    Unsubscribe,
    Initialize,
    StartContext,
    StopContext,
    WriteFile,
}

#[derive(Debug, Serialize, PartialEq, Eq, Hash)]
pub struct LoadRow {
    pub role: String,
    pub path: String,
    pub loaded_by: String,
    /// For a ROCm runtime: whether it is built with rocprofiler-register.
    pub can_register: Option<bool>,
    pub unloaded: bool,
}

impl Diagnosis {
    /// What a run without a finding amounts to.
    pub fn in_short(&self) -> String {
        let mut parts = vec![format!(
            "no fault, {}",
            counted(self.warnings.len(), "warning")
        )];
        if self.profilers.is_empty() {
            parts.push(format!(
                "no profiler attached, of the kinds that regtest knows ({KNOWN_KINDS})"
            ));
        } else {
            parts.push(format!(
                "attached: {}",
                self.profilers.iter().map(file_name).join(", ")
            ));
            if !self.has_listener {
                parts.push("but no runtime's table reached a tool, so there is no trace".into());
            }
        }
        parts.extend(self.losses.iter().cloned());
        parts.join("; ")
    }

    pub(super) fn render(&self, page: &mut Page) {
        for warning in &self.warnings {
            page.section(CAUTION, &format!("warning: {warning}"));
        }
        page.section(BOLD, "Profilers that attached");
        if self.profilers.is_empty() {
            page.line(PLAIN, "  none");
        }
        for profiler in &self.profilers {
            page.verbatim(&format!("  {profiler}"));
        }
        let counts = self.processes.iter().counts_by(ProcessRow::likeness);
        for process in self
            .processes
            .iter()
            .unique_by(|&process| process.likeness())
        {
            process.render(page, counts[&process.likeness()] - 1);
        }
        if let Some(output) = &self.output {
            page.section(BOLD, "Output");
            for line in output {
                page.quote(2, line);
            }
        }
    }
}

impl ProcessRow {
    fn likeness(&self) -> impl Eq + std::hash::Hash {
        let story = self.timeline.iter().map(|row| &row.text).collect_vec();
        (&self.program, &self.variables, &self.libraries, story)
    }

    fn render(&self, page: &mut Page, others: usize) {
        const MOST_EVENTS: usize = 40;
        let mut title = format!("Process {}, {}", self.pid, self.program);
        if others > 0 {
            title += &format!(", and {others} more like it");
        }
        page.section(BOLD, &title);
        let row = |row: &StoryRow| {
            let time = format!("{:>7}", elapsed(row.time_ns));
            vec![time, row.thread.clone(), row.text.clone()]
        };
        page.table(2, self.timeline.iter().take(MOST_EVENTS).map(row));
        if let more @ 1.. = self.timeline.len().saturating_sub(MOST_EVENTS) {
            page.line(PLAIN, &format!("  ({more} more events are in --json)"));
        }
        if !self.timeline.is_empty() {
            page.line(PLAIN, "");
        }
        page.table(2, self.libraries.iter().map(LoadRow::cells));
        if self.libraries.is_empty() {
            page.line(PLAIN, "  no GPU runtime, marker, profiler or LLVM library");
        }
        for (name, value) in &self.variables {
            page.verbatim(&format!("  {name}={value}"));
        }
    }
}

impl LoadRow {
    fn cells(&self) -> Vec<String> {
        let mut remarks = vec![self.loaded_by.as_str()];
        match self.can_register {
            Some(true) => remarks.push("can register"),
            Some(false) => remarks.push("cannot register (built without rocprofiler-register)"),
            None => {}
        }
        if self.unloaded {
            remarks.push("unloaded again");
        }
        let text = format!("{} ({})", self.path, remarks.join("; "));
        vec![self.role.clone(), text]
    }
}
