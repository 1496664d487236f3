//! A library whose calls of its own functions go to another file that has functions of those names.
//! Each of the two then works on its own variables.

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;

use super::{Crash, Explanation, UNPROVED};
use crate::elf::{Module, Purpose, demangle};
use crate::note::Warning;
use crate::report::first_few;
use crate::startup::{Happening, Load, Origin, ProcessHistory, StartupEvent};
use crate::supervise::Outcome;

const MOST_WARNINGS: usize = 3;
const MOST_NAMED: usize = 3;

/// A function's version, and the load that brought it.
type Definition<'a> = (Option<&'a [u8]>, &'a StartupEvent, &'a Load);

struct Misbinding<'a> {
    library: &'static Module,
    supplier: &'a Load,
    /// Mangled, the plainest first.
    functions: Vec<&'static str>,
}

impl Misbinding<'_> {
    fn in_words(&self, functions: &[&str]) -> String {
        let names = first_few(functions.iter().map(|name| demangle(name)), MOST_NAMED);
        format!(
            "{} calls its own {names}, but the loader binds that to {}, which came first.",
            self.library.name(),
            self.supplier.in_words()
        )
    }

    fn advice(&self) -> String {
        format!(
            "Open {} without RTLD_GLOBAL, or link {} with -Bsymbolic.",
            self.supplier.module.name(),
            self.library.name()
        )
    }
}

/// The `dlopen` by which a library came.
fn opening<'a>(process: &'a ProcessHistory, load: &StartupEvent) -> Option<&'a Happening> {
    Some(&process.calls_around(load).next()?.what)
}

fn misbindings(process: &ProcessHistory) -> Vec<Misbinding<'_>> {
    let is_tested =
        |load: &Load| matches!(load.module.purpose(), Purpose::GpuStack | Purpose::Other);
    let loads = process
        .loaded_at(u64::MAX)
        .filter(|(_, load)| is_tested(load));
    let mut suppliers: FnvHashMap<&str, Vec<Definition>> = FnvHashMap::default();
    let mut found = Vec::new();
    for (event, load) in loads {
        let library = load.module;
        let imports = FnvHashSet::from_iter(library.links().imports.values().map(String::as_str));
        let is_deep = matches!(
            opening(process, event),
            Some(Happening::Open { is_deep: true, .. })
        );
        let is_in_scope = |earlier: &StartupEvent| {
            earlier.within == event.within
                || !is_deep
                    && !matches!(
                        opening(process, earlier),
                        Some(Happening::Open {
                            is_global: false,
                            ..
                        })
                    )
        };
        let mut taken = Vec::new();
        for (function, version) in library.elf.strong_functions() {
            let earlier = suppliers.entry(function).or_default();
            let first = earlier.iter().find(|(own, earlier, _)| {
                (own.is_none() || version.is_none() || *own == version) && is_in_scope(earlier)
            });
            // The program and the preloads come first on purpose.
            if let Some(&(.., supplier)) = first.filter(|_| imports.contains(function))
                && !matches!(supplier.origin, Origin::Program | Origin::Preloaded)
                && supplier.module != library
            {
                taken.push((supplier, function));
            }
            earlier.push((version, event, load));
        }
        taken.sort_by_key(|&(supplier, name)| {
            (supplier.addresses.start, name.starts_with('_'), name)
        });
        found.extend(
            taken
                .chunk_by(|one, other| one.0.module == other.0.module)
                .map(|alike| Misbinding {
                    library,
                    supplier: alike[0].0,
                    functions: alike.iter().map(|&(_, name)| name).collect(),
                }),
        );
    }
    found
}

/// The crash came inside such a call.
pub(super) fn explain(crash: &Crash) -> Option<Explanation> {
    let frames = crash.thread.stack.tested_frames().tuple_windows();
    let calls = frames.filter_map(|((callee, _), (caller, offset))| {
        let function = caller.import_called_at(offset)?;
        (callee != caller && caller.elf.exports(function)).then_some((caller, callee, function))
    });
    let calls = calls.collect_vec();
    if calls.is_empty() {
        return None;
    }
    misbindings(crash.process).iter().find_map(|found| {
        let (.., function) = calls.iter().find(|&&(caller, callee, function)| {
            (caller, callee) == (found.library, found.supplier.module)
                && found.functions.contains(&function)
        })?;
        Some(Explanation {
            cause: format!(
                "{} The crash came inside that call. {UNPROVED}",
                found.in_words(&[function])
            ),
            advice: Some(found.advice()),
        })
    })
}

/// For a run that has failed for no known reason. Many programs work in spite of these.
pub fn misbound(outcome: &Outcome) -> Vec<Warning> {
    let processes = outcome.record.history.processes.iter();
    let failed = processes.filter(|process| process.status() != Some(0));
    let distinct =
        failed.unique_by(|process| process.loads().map(|load| load.module).collect_vec());
    let warnings = distinct
        .flat_map(misbindings)
        .map(|found| Warning::Misbound {
            binding: found.in_words(&found.functions),
            advice: found.advice(),
        });
    // What was loaded last is nearest to the failure.
    warnings.unique().tail(MOST_WARNINGS).collect()
}
