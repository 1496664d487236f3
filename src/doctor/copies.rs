//! The libraries that matter in a process, and those of them that are there twice.

use itertools::Itertools;

use super::Conclusions;
use crate::checks;
use crate::finding::{Finding, Kind};
use crate::note::Warning;
use crate::report::LoadRow;
use crate::startup::{Happening, LibraryFamily, Load, ProcessHistory, Runtime, StartupEvent};

/// A library that matters, as one process loaded it.
pub struct LoadedCopy<'a> {
    event: &'a StartupEvent,
    load: &'a Load,
    unloaded: Option<u64>,
    family: LibraryFamily,
    /// False if it came with a fork.
    pub is_own: bool,
}

impl LoadedCopy<'_> {
    /// Whether the two were ever in the process together.
    fn overlaps(&self, later: &LoadedCopy) -> bool {
        self.unloaded.is_none_or(|end| later.event.started < end)
    }
}

pub fn loaded(process: &ProcessHistory) -> Vec<LoadedCopy<'_>> {
    let mut libraries = Vec::new();
    for (position, event) in process.events.iter().enumerate() {
        let Some(load) = event.loaded() else {
            continue;
        };
        if let Some(family) = LibraryFamily::of(load.module) {
            libraries.push(LoadedCopy {
                event,
                load,
                unloaded: process.unload_after(position).map(|unload| unload.started),
                family,
                is_own: position >= process.inherited.unwrap_or(0),
            });
        }
    }
    libraries
}

pub fn row(library: &LoadedCopy) -> LoadRow {
    LoadRow {
        role: library.family.name.into(),
        path: library.load.module.label.clone(),
        loaded_by: library.load.origin.to_string(),
        can_register: library.family.can_register,
        unloaded: library.unloaded.is_some(),
    }
}

pub fn examine(process: &ProcessHistory, libraries: &[LoadedCopy], conclusions: &mut Conclusions) {
    for [first, second] in libraries.iter().array_combinations() {
        if !first.overlaps(second) {
            continue;
        }
        if first.family.is_legacy_roctx()
            && second.family.is_sdk_roctx()
            && shadows(process, first, second)
            && checks::shadowed_roctx(process).is_none()
            && !is_bypassed(process, first)
        {
            conclusions.warnings.push(Warning::LegacyRoctxShadows {
                legacy: first.load.in_words(),
                sdk: second.load.in_words(),
            });
        }
        note_copies(first, second, conclusions);
    }
}

/// A library that was opened locally supplies only what came with that one `dlopen`.
fn shadows(process: &ProcessHistory, first: &LoadedCopy, second: &LoadedCopy) -> bool {
    match process
        .calls_around(first.event)
        .next()
        .map(|call| &call.what)
    {
        Some(Happening::Open { is_global, .. }) => {
            *is_global || first.event.within == second.event.within
        }
        _ => process.came_at_start(first.load.module),
    }
}

/// Whether the ranges have in fact all gone to the SDK's.
fn is_bypassed(process: &ProcessHistory, legacy: &LoadedCopy) -> bool {
    let is_called = |event: &StartupEvent| match event.what {
        Happening::Call { library, .. } => library == legacy.load.module,
        _ => false,
    };
    process.has_delivered(Runtime::Roctx.name()) && !process.events.iter().any(is_called)
}

fn note_copies(first: &LoadedCopy, second: &LoadedCopy, conclusions: &mut Conclusions) {
    let labels = [&first.load.module.label, &second.load.module.label];
    let is_copy = first.family.is_copy_of(&second.family) && labels[0] != labels[1];
    if !is_copy {
        return;
    }
    let (name, one, other) = (
        first.family.name,
        first.load.in_words(),
        second.load.in_words(),
    );
    if first.family.tolerates_copies {
        conclusions.warnings.push(Warning::TwoCopies {
            name: name.into(),
            copies: [one, other],
        });
        return;
    }
    let signature = format!("{} {}", labels[0], labels[1]);
    let summary = format!("two copies of {name} are loaded at once: {one} and {other}");
    let finding = Finding::new(Kind::DuplicateLibrary, &signature, summary);
    conclusions.findings.push(finding.without_race());
}
