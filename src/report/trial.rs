//! Fills a report with what one trial loaded, called and witnessed.

use regtest_fwd::Role;
use regtest_fwd::gpu::Cupti;

use super::{CheckRow, CommandName, LibraryRow, Report, Skip, StepRow, installs};
use crate::checks;
use crate::devices::{Device, Devices};
use crate::environment::{Named, named_preloads, named_tools};
use crate::journal::{Manifest, Record};
use crate::note::{Note, TrialNote};
use crate::scenario::{Returns, Scenario, Subject};
use crate::startup::{Happening, History};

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
