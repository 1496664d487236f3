//! Where to look first in a library that has been built again since a fault was found in it: in the
//! code that changed, and where that fault's holds were.

use fnv::FnvHashSet;
use itertools::Itertools;

use super::anchor::{self, MOST_FUNCTIONS};
use crate::elf::{self, Module, stem_of};
use crate::scenario::{Hold, Schedule};
use crate::supervise::{Location, Site};

pub struct Rebuilt {
    pub module: &'static Module,
    /// How many of its functions are new or changed; `None` if the earlier build's are not known.
    pub changed: Option<usize>,
    pub functions: Vec<Site>,
}

/// Each function's start, with a hash of its instructions.
fn shapes(module: &Module) -> impl Iterator<Item = (u64, u64)> {
    let starts = anchor::function_starts(module);
    starts.filter_map(|start| Some((start, module.body_around(start)?.shape())))
}

/// The next build may well take the place of the files that this schedule has holds in.
pub fn remember_builds(schedule: &Schedule) {
    let modules = schedule
        .holds()
        .iter()
        .filter_map(Site::of)
        .filter_map(Site::module);
    for module in modules.filter(|module| module.functions().len() <= MOST_FUNCTIONS) {
        elf::write_shapes(module.build_id(), shapes(module).map(|(_, shape)| shape));
    }
}

/// `earlier` are the holds of replay files, the newest first.
pub fn rebuilt(module: &'static Module, earlier: &[Hold]) -> Option<Rebuilt> {
    let is_of_other_build =
        |hold: &&Hold| stem_of(&hold.file) == module.stem() && hold.build_id != module.build_id();
    let holds = earlier.iter().filter(is_of_other_build).collect_vec();
    let changed = elf::read_shapes(&holds.first()?.build_id).map(|old| {
        let old = FnvHashSet::from_iter(old);
        let changed = shapes(module).filter(|(_, shape)| !old.contains(shape));
        changed.map(|(start, _)| start).collect_vec()
    });
    let anchors = holds.iter().filter_map(|hold| hold.anchor.as_ref());
    let near = anchors.flat_map(|anchor| anchor::namesakes(module, anchor));
    let starts = near.chain(changed.iter().flatten().copied());
    // Without optimisation, even an atomic increment is a function of its own.
    let with_helpers = starts.flat_map(|start| module.callees(start).chain([start]));
    Some(Rebuilt {
        module,
        functions: with_helpers
            .map(|offset| Location { module, offset }.into())
            .collect(),
        changed: changed.as_ref().map(Vec::len),
    })
}
