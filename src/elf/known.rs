//! Every library that any process has had. Each is read once, and kept for the life of regtest.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::SystemTime;

use super::Module;
use super::maps::FileId;
use crate::workers::lock;

/// A file, and when it last changed.
pub(super) type Version = (FileId, SystemTime);

struct Known {
    modules: Vec<&'static Module>,
    by_version: BTreeMap<Version, &'static Module>,
}

static KNOWN: Mutex<Known> = Mutex::new(Known {
    modules: Vec::new(),
    by_version: BTreeMap::new(),
});

pub fn known_modules() -> Vec<&'static Module> {
    lock(&KNOWN).modules.clone()
}

pub fn module_with_build_id(build_id: &str) -> Option<&'static Module> {
    let known = lock(&KNOWN);
    let mut modules = known.modules.iter().copied();
    modules.find(|module| module.build_id() == build_id)
}

pub(super) fn module_of(version: &Version) -> Option<&'static Module> {
    lock(&KNOWN).by_version.get(version).copied()
}

/// Gives the one that is known already, if there is one. Each trial may unpack a library to a new
/// place, or mount its container anew.
pub(super) fn add(mut module: Module, version: Option<Version>) -> Option<&'static Module> {
    let mut known = lock(&KNOWN);
    let is_same = |other: &&Module| {
        (other.label == module.label || other.elf.is_transient && module.elf.is_transient)
            && other.build_id() == module.build_id()
    };
    let same = known.modules.iter().copied().find(is_same);
    let kept = match same {
        Some(same) => same,
        None => {
            if module.elf.is_transient {
                module.elf.copy_bytes().ok()?;
            }
            let module: &'static Module = Box::leak(Box::new(module));
            known.modules.push(module);
            module
        }
    };
    known
        .by_version
        .extend(version.map(|version| (version, kept)));
    Some(kept)
}
