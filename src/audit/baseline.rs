//! The faults of an earlier audit.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::may_be_callers_fault;
use crate::elf::stem_of;
use crate::report::{FaultRow, JSON_FORMAT, Part, Status};

#[derive(Default, Deserialize)]
pub struct Baseline {
    format: u32,
    command: String,
    #[serde(default)]
    pub faults: Vec<FaultRow>,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            ensure!(path.metadata()?.is_file(), "it is not a regular file");
            let text = std::fs::read_to_string(path)?;
            let mut baseline: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            ensure!(
                baseline.format == JSON_FORMAT,
                "it has format {}, and this regtest knows only format {JSON_FORMAT}",
                baseline.format
            );
            ensure!(
                baseline.command == "audit",
                "it is the report of `{}`",
                baseline.command
            );
            baseline
                .faults
                .retain(|fault| fault.status != Some(Status::Gone));
            Ok(baseline)
        };
        read().with_context(|| {
            format!(
                "{} is no baseline; write one with `regtest audit --json`",
                path.display()
            )
        })
    }

    /// Gives each fault its status, and adds those of ours that are not among them. `gone` are the
    /// ids of ours whose schedules have passed.
    pub fn compare(&self, faults: &mut Vec<FaultRow>, gone: &[String]) {
        let mut absent = self.faults.clone();
        absent.retain(|old| !faults.iter().any(|new| is_same_fault(old, new)));
        for new in faults.iter_mut() {
            let is_known = self.faults.iter().any(|old| is_same_fault(old, new));
            new.status = Some(if is_known {
                Status::Unchanged
            } else {
                Status::New
            });
        }
        for mut old in absent {
            old.status = Some(if gone.contains(&old.id) {
                Status::Gone
            } else {
                Status::NotReached
            });
            faults.push(old);
        }
    }
}

/// One race has many symptoms, such as a wrong result in one schedule and a crash in the next. So
/// faults are also the same if their first holds are in one function, and agree in data or kind.
pub fn is_same_fault(old: &FaultRow, new: &FaultRow) -> bool {
    // That a forked child once hung does not excuse a hang without a fork.
    if may_be_callers_fault(old.part) && !may_be_callers_fault(new.part) {
        return false;
    }
    // Nor does a race excuse what a hunt has seen fail on one thread.
    if old.race && !new.race && !matches!(new.part, Part::Race | Part::Reload) {
        return false;
    }
    if old.id == new.id {
        return true;
    }
    let first_hold = |fault: &FaultRow| {
        let hold = fault.schedule.as_ref()?.holds().first()?;
        Some((stem_of(&hold.file).to_owned(), hold.anchor.clone()?))
    };
    let Some(((old_file, one), (new_file, other))) = first_hold(old).zip(first_hold(new)) else {
        return false;
    };
    let is_same_function = match &one.function {
        Some(_) => one.function == other.function,
        None => one.shape == other.shape,
    };
    let is_same_data = one.data.is_some() && one.data == other.data;
    old_file == new_file && is_same_function && (is_same_data || old.kind == new.kind)
}
