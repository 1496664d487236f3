//! The faults of an earlier audit or hunt, which `--baseline` sets aside.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::elf::stem_of;
use crate::finding::{Finding, Kind, UNNAMED_DATA};
use crate::report::{AuditPart, FaultRow, JSON_FORMAT, Status};
use crate::scenario::{Scenario, Schedule};

#[derive(Debug, Clone, Default)]
pub struct KnownFaults {
    pub faults: Vec<FaultRow>,
}

/// What is needed of a `--json` report.
#[derive(Deserialize)]
struct BaselineReport {
    format: u32,
    command: String,
    faults: Option<Vec<FaultRow>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    New,
    /// It is like a known fault in one way, and nothing shows whether it has the same reason.
    Unsure,
    Known,
}

/// `schedule` is the one that forces it, if any.
pub fn row(
    part: AuditPart,
    scenario: &Scenario,
    finding: &Finding,
    schedule: Option<Schedule>,
) -> FaultRow {
    FaultRow {
        id: finding.id.clone(),
        kind: finding.kind,
        summary: finding.summary.clone(),
        part,
        race: finding.race,
        data: finding.data.clone(),
        status: None,
        groups: groups_of(scenario),
        demands: demands_of(scenario),
        schedule,
    }
}

impl KnownFaults {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            ensure!(path.metadata()?.is_file(), "it is not a regular file");
            let text = std::fs::read_to_string(path)?;
            let baseline: BaselineReport =
                serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            ensure!(
                baseline.format == JSON_FORMAT,
                "it has format {}, and this regtest knows only format {JSON_FORMAT}",
                baseline.format
            );
            ensure!(
                ["audit", "hunt"].contains(&&*baseline.command),
                "it is the report of `{}`",
                baseline.command
            );
            let mut faults = baseline.faults.context("it has no list of faults")?;
            faults.retain(|fault| fault.status != Some(Status::Gone));
            Ok(Self { faults })
        };
        read().with_context(|| {
            format!(
                "{} is no baseline; write one with `regtest audit --json` or `regtest hunt --json`",
                path.display()
            )
        })
    }

    pub fn is_empty(&self) -> bool {
        self.faults.is_empty()
    }

    pub fn has_id(&self, id: &str) -> bool {
        self.faults.iter().any(|old| old.id == id)
    }

    pub fn likeness(&self, new: &FaultRow) -> Likeness {
        // Any race can make a program exit with 1, or crash in one function.
        let has_telling_id =
            !new.race || !matches!(new.kind, Kind::Exit | Kind::WrongResult | Kind::Crash);
        let likeness = |old: &FaultRow| match is_same_fault(old, new) {
            true if old.id != new.id && matches!(compare_data(old, new), Data::SameWriter) => {
                Likeness::Unsure
            }
            true if has_telling_id || has_same_cause(old, new) => Likeness::Known,
            true => Likeness::Unsure,
            false => Likeness::New,
        };
        self.faults
            .iter()
            .map(likeness)
            .max()
            .unwrap_or(Likeness::New)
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

pub fn may_be_callers_fault(part: AuditPart) -> bool {
    matches!(part, AuditPart::DuringFork | AuditPart::DuringExit)
}

/// The calls of each group. A schedule means the same in any scenario that agrees in these.
pub fn groups_of(scenario: &Scenario) -> Vec<Vec<String>> {
    let groups = scenario.groups.iter();
    groups
        .map(|group| group.steps.iter().map(|step| step.call.clone()).collect())
        .collect()
}

/// Each call and check with what it is to give, and the shell commands.
pub fn demands_of(scenario: &Scenario) -> Vec<String> {
    let steps = scenario.steps().chain(&scenario.checks);
    let demands = steps.map(|step| format!("{}={}", step.call, step.expected()));
    demands.chain(scenario.shell_commands().cloned()).collect()
}

/// What the causes of two faults say of their data.
enum Data {
    Same,
    /// It has no name, and one instruction changes it. That may serve many objects.
    SameWriter,
    Different,
    /// It has no name, and different instructions change it. A rebuild may have moved those.
    Unnamed,
    NotKnown,
}

fn compare_data(old: &FaultRow, new: &FaultRow) -> Data {
    let has_unnamed =
        |fault: &FaultRow| fault.data.iter().any(|data| data.starts_with(UNNAMED_DATA));
    let mut shared = old.data.iter().filter(|data| new.data.contains(data));
    if old.data.is_empty() || new.data.is_empty() {
        Data::NotKnown
    } else if shared.clone().any(|data| !data.starts_with(UNNAMED_DATA)) {
        Data::Same
    } else if shared.next().is_some() {
        Data::SameWriter
    } else if has_unnamed(old) && has_unnamed(new) {
        Data::Unnamed
    } else {
        Data::Different
    }
}

fn has_same_cause(old: &FaultRow, new: &FaultRow) -> bool {
    match compare_data(old, new) {
        Data::Same | Data::SameWriter => true,
        Data::NotKnown => is_held_alike(old, new),
        Data::Different | Data::Unnamed => false,
    }
}

/// One race has many symptoms, such as a wrong result in one schedule and a crash in the next, and
/// one symptom has many races. So the data goes before the id.
pub fn is_same_fault(old: &FaultRow, new: &FaultRow) -> bool {
    // That a forked child once hung does not excuse a hang without a fork.
    if may_be_callers_fault(old.part) && !may_be_callers_fault(new.part) {
        return false;
    }
    // Nor does a race excuse what a hunt has seen fail on one thread.
    if old.race && !new.race && !matches!(new.part, AuditPart::CallTest | AuditPart::Reload) {
        return false;
    }
    has_same_cause(old, new)
        || old.id == new.id && !matches!(compare_data(old, new), Data::Different)
}

/// Whether their first holds are in one function, and agree in data or kind.
fn is_held_alike(old: &FaultRow, new: &FaultRow) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn race(id: &str, data: &str) -> FaultRow {
        FaultRow {
            id: id.into(),
            kind: Kind::Crash,
            summary: String::new(),
            part: AuditPart::Hunt,
            race: true,
            data: vec![data.into()],
            status: None,
            groups: Vec::new(),
            demands: Vec::new(),
            schedule: None,
        }
    }

    #[test]
    fn another_symptom_is_known_by_a_variable_and_not_by_a_setter() {
        let likeness = |data: &str, id: &str| {
            let faults = vec![race("old", data)];
            KnownFaults { faults }.likeness(&race(id, data))
        };
        let heap = format!("{UNNAMED_DATA}set_flag");
        assert_eq!(likeness("`ready`", "new"), Likeness::Known);
        assert_eq!(likeness(&heap, "old"), Likeness::Known);
        assert_eq!(likeness(&heap, "new"), Likeness::Unsure);
    }
}
