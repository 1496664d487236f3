//! What each process loaded, in a form fit to paste in a bug report.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use crate::note::Warning;
use crate::report::page::{BOLD, CAUTION, PLAIN, Page};

#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    /// The first process, and each other one that loaded a library that matters.
    pub processes: Vec<ProcessRow>,
    pub profilers: Vec<String>,
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Serialize)]
pub struct ProcessRow {
    pub pid: i32,
    pub program: String,
    /// As it started, and only those that bear on loading and profiling.
    pub variables: BTreeMap<String, String>,
    pub libraries: Vec<LoadRow>,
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
    pub(super) fn render(&self, page: &mut Page) {
        let counts = self.processes.iter().counts_by(ProcessRow::likeness);
        for process in self
            .processes
            .iter()
            .unique_by(|&process| process.likeness())
        {
            let others = match counts[&process.likeness()] {
                1 => String::new(),
                count => format!(", and {} more like it", count - 1),
            };
            page.section(
                BOLD,
                &format!(
                    "Loaded in {} (process {}{others})",
                    process.program, process.pid
                ),
            );
            page.table(2, process.libraries.iter().map(LoadRow::cells));
            if process.libraries.is_empty() {
                page.line(PLAIN, "  no GPU runtime, marker, profiler or LLVM library");
            }
            for (name, value) in &process.variables {
                page.line(PLAIN, &format!("  {name}={value}"));
            }
        }
        page.section(BOLD, "Profiler picked up");
        if self.profilers.is_empty() {
            page.line(PLAIN, "  none");
        } else {
            page.line(PLAIN, &format!("  {}", self.profilers.join(", ")));
        }
        if !self.warnings.is_empty() {
            page.line(PLAIN, "");
        }
        for warning in &self.warnings {
            page.line(CAUTION, &format!("warning: {warning}"));
        }
    }
}

impl ProcessRow {
    fn likeness(&self) -> (&String, &BTreeMap<String, String>, &[LoadRow]) {
        (&self.program, &self.variables, &self.libraries)
    }
}

impl LoadRow {
    fn cells(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        match self.can_register {
            Some(true) => remarks.push("can register"),
            Some(false) => remarks.push("cannot register (built without rocprofiler-register)"),
            None => {}
        }
        if self.unloaded {
            remarks.push("unloaded again");
        }
        vec![
            self.role.clone(),
            self.path.clone(),
            self.loaded_by.clone(),
            remarks.join(", "),
        ]
    }
}
