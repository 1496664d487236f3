//! Pairs of holds that have the list of variables freed under a thread that walks it.
//!
//! The list that a process starts with is never freed, so one hold seldom does that. The writer
//! must first have made its own copy, the reader must then take that, and the writer go on.

use itertools::Itertools;

use crate::hunt::model::Model;
use crate::supervise::Deed;

/// The positions of two visits.
pub struct Crossing {
    /// The writer is held here, before its second change if it makes several.
    pub writer: usize,
    /// The reader is then held here, just after it has taken the list.
    pub reader: usize,
}

/// One for each thread that changes the environment, and each place at which another takes it.
/// It does not matter which of the two came first in the trace.
pub fn crossings(model: &Model) -> Vec<Crossing> {
    let thread = |position: usize| model.trace.events[position].thread;
    let doing = |deed: Deed| {
        model
            .visits()
            .filter(move |(_, visit)| visit.does_to_environment(deed))
    };
    let writes = doing(Deed::Write)
        .map(|(position, _)| position)
        .collect_vec();
    if writes.is_empty() {
        return Vec::new();
    }
    let writers = writes.iter().map(|&write| thread(write)).unique();
    let writers = writers.filter_map(|writer| {
        let own = writes.iter().filter(|&&write| thread(write) == writer);
        own.take(2).last().copied()
    });
    let next_visits = model.next_visits();
    let looks = doing(Deed::Read).unique_by(|&(position, visit)| (thread(position), visit.site));
    let readers = looks.filter_map(|(position, _)| next_visits[position]);
    itertools::iproduct!(writers, readers.collect_vec())
        .filter(|&(writer, reader)| model.are_concurrent(writer, reader))
        .map(|(writer, reader)| Crossing { writer, reader })
        .collect()
}
