//! Answers "what really loaded, and why is my trace empty?" from what a run was seen to load.

mod family;
mod settings;

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::finding::{Finding, Kind};
use crate::note::Warning;
use crate::report::{Diagnosis, LoadRow, ProcessRow};
use crate::supervise::{Load, Origin, ProcessLoads};
use family::{Class, Family};

/// A library that matters, as one process loaded it.
struct Sighting<'a> {
    /// Its position among the process's loads.
    index: usize,
    load: &'a Load,
    family: Family,
}

impl Sighting<'_> {
    /// Whether the two were ever in the process together.
    fn overlaps(&self, later: &Sighting) -> bool {
        self.load
            .unloaded_before
            .is_none_or(|end| later.index < end)
    }
}

pub fn diagnose(processes: &[ProcessLoads]) -> (Diagnosis, Vec<Finding>) {
    let mut families: BTreeMap<&str, Option<Family>> = BTreeMap::new();
    let mut diagnosis = Diagnosis::default();
    let mut findings = Vec::new();
    for (position, process) in processes.iter().enumerate() {
        let mut sightings = Vec::new();
        for (index, load) in process.loads.iter().enumerate() {
            let family = families
                .entry(&load.module.label)
                .or_insert_with(|| Family::of(load.module));
            if let Some(family) = family.clone() {
                sightings.push(Sighting {
                    index,
                    load,
                    family,
                });
            }
        }
        diagnosis
            .warnings
            .extend(settings::warnings(process, processes));
        let has_news = sightings
            .iter()
            .any(|sighting| sighting.index >= process.inherited.unwrap_or(0));
        if position > 0 && !has_news {
            continue;
        }
        for [first, second] in sightings.iter().array_combinations() {
            if !first.overlaps(second) {
                continue;
            }
            match conflict(first, second) {
                Some(Conflict::Fault(finding)) => findings.push(*finding),
                Some(Conflict::Warning(warning)) => diagnosis.warnings.push(warning),
                None => {}
            }
        }
        for Sighting { load, family, .. } in &sightings {
            if family.class == Class::Profiler {
                diagnosis.profilers.push(load.module.label.clone());
            }
        }
        let libraries = sightings.iter().map(row).collect();
        diagnosis.processes.push(ProcessRow {
            pid: process.pid.as_raw(),
            program: process.program.clone(),
            variables: process.variables.clone(),
            libraries,
        });
    }
    diagnosis.warnings = diagnosis.warnings.into_iter().unique().collect();
    diagnosis.profilers = diagnosis.profilers.into_iter().unique().collect();
    let findings = findings.into_iter().unique_by(|finding| finding.id.clone());
    (diagnosis, findings.collect())
}

fn loaded_by(load: &Load) -> String {
    match load.origin {
        Origin::Preloaded => "LD_PRELOAD".into(),
        Origin::NeededBy(module) => format!("needed by {}", module.name()),
        Origin::OpenedBy(Some(module)) => format!("opened by {}", module.name()),
        Origin::OpenedBy(None) => "opened by the program".into(),
    }
}

fn row(Sighting { load, family, .. }: &Sighting) -> LoadRow {
    LoadRow {
        role: family.name.into(),
        path: load.module.label.clone(),
        loaded_by: loaded_by(load),
        can_register: family.can_register,
        unloaded: load.unloaded_before.is_some(),
    }
}

enum Conflict {
    Fault(Box<Finding>),
    Warning(Warning),
}

fn conflict(first: &Sighting, second: &Sighting) -> Option<Conflict> {
    let labels = [&first.load.module.label, &second.load.module.label];
    let one = format!("{} ({})", labels[0], loaded_by(first.load));
    let other = format!("{} ({})", labels[1], loaded_by(second.load));
    if first.family.is_legacy_roctx() && second.family.is_sdk_roctx() {
        return Some(Conflict::Warning(Warning::LegacyRoctxShadows {
            legacy: one,
            sdk: other,
        }));
    }
    let is_copy = first.family.stem.is_some()
        && first.family.stem == second.family.stem
        && labels[0] != labels[1];
    if !is_copy {
        return None;
    }
    let name = first.family.name;
    if first.family.tolerates_copies {
        return Some(Conflict::Warning(Warning::TwoCopies {
            name: name.into(),
            copies: [one, other],
        }));
    }
    let signature = format!("{} {}", labels[0], labels[1]);
    let summary = format!("two copies of {name} are loaded at once: {one} and {other}");
    let finding = Finding::new(Kind::DuplicateLibrary, &signature, summary).without_race();
    Some(Conflict::Fault(Box::new(finding)))
}
