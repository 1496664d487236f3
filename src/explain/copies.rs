//! A crash in a library of which the process has two copies.

use itertools::Itertools;

use super::{Crash, Explanation, UNPROVED};
use crate::startup::{LibraryFamily, Load};
use crate::supervise::Outcome;

struct Copies<'a> {
    name: &'static str,
    loads: [&'a Load; 2],
    /// The one that is innermost on the crash's stack.
    crashed: &'a Load,
}

fn find<'a>(crash: &Crash<'a>) -> Option<Copies<'a>> {
    let loads = crash.process.loaded_at(u64::MAX).map(|(_, load)| load);
    let known = loads
        .filter_map(|load| Some((load, LibraryFamily::of(load.module)?)))
        .collect_vec();
    // A program may have any of its frames below a crash, so only the libraries nearest to that count.
    let nearest = crash
        .thread
        .stack
        .own_frames()
        .map(|(module, _)| module)
        .dedup();
    nearest.take(2).find_map(|module| {
        let (crashed, family) = known.iter().find(|(load, _)| load.module == module)?;
        let copies = known.iter().filter(|(_, other)| other.is_copy_of(family));
        Some(Copies {
            name: family.name,
            loads: copies.map(|&(load, _)| load).next_array()?,
            crashed,
        })
    })
}

pub(super) fn explain(crash: &Crash) -> Option<Explanation> {
    let Copies {
        name,
        loads: [first, second],
        crashed,
    } = find(crash)?;
    Some(Explanation {
        cause: format!(
            "Two copies of {name} were loaded at once: {} and {}. The crash came in a call of {}. {UNPROVED}",
            first.in_words(),
            second.in_words(),
            crashed.module.label
        ),
        advice: Some(format!("Have every library use the same {name}.")),
    })
}

/// The name of the library whose copies explain the run's crash.
pub fn copied_family(outcome: &Outcome) -> Option<&'static str> {
    Some(find(&Crash::of(outcome)?)?.name)
}
