//! Pairs of holds that have the list of variables freed under a thread that walks it.
//!
//! The list that a process starts with is never freed, so one hold seldom does that. The writer
//! must first have made its own copy, the reader must then take that, and the writer go on.

use itertools::Itertools;

use crate::supervise::{Deed, Site, Visit};

pub struct Crossing<'a> {
    /// The writer is held here, before its second change if it makes several.
    pub writer: &'a Visit,
    /// The reader is then held here, just after it has taken the list.
    pub reader: &'a Visit,
}

/// One for each thread that changes the environment, and each place at which another takes it.
pub fn crossings(visits: &[Visit]) -> Vec<Crossing<'_>> {
    let writes = visits
        .iter()
        .filter(|visit| visit.does_to_environment(Deed::Write));
    let writes = writes.collect_vec();
    let writers = writes.iter().map(|write| &write.thread).unique();
    let writers = writers.filter_map(|thread| {
        let own = writes.iter().filter(|write| write.thread == *thread);
        own.take(2).last().copied()
    });
    let looks = visits
        .iter()
        .positions(|visit| visit.does_to_environment(Deed::Read));
    let looks = looks.unique_by(|&look| (&visits[look].thread, visits[look].site));
    let readers = looks.filter_map(|look| {
        let mut later = visits[look + 1..].iter();
        later.find(|visit| visit.thread == visits[look].thread)
    });
    itertools::iproduct!(writers, readers.collect_vec())
        .filter(|(writer, reader)| writer.thread != reader.thread)
        .map(|(writer, reader)| Crossing { writer, reader })
        .collect()
}

/// Where the thread of a crossing's visit first came to the environment.
pub fn first_use(visits: &[Visit], visit: &Visit) -> Site {
    let mut own = visits.iter().filter(|other| other.thread == visit.thread);
    let first =
        own.find(|own| own.does_to_environment(Deed::Read) || own.does_to_environment(Deed::Write));
    first.unwrap_or(visit).site
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervise::Deed::{Read, Write};
    use crate::supervise::Home;

    fn at_environment(thread: usize, site: u64, deed: Deed) -> Visit {
        let mut visit = Visit::example(thread, site, deed, 0x100);
        visit.touches[0].home = Home::Environment;
        visit
    }

    fn sites(visits: &[Visit]) -> Vec<(u64, u64)> {
        let found = crossings(visits).into_iter();
        found
            .map(|found| (found.writer.site.offset, found.reader.site.offset))
            .collect()
    }

    #[test]
    fn the_writer_waits_with_a_list_of_its_own_and_the_reader_once_it_has_that() {
        let visits = [
            at_environment(0, 1, Write),
            at_environment(0, 2, Write),
            at_environment(1, 5, Read),
            at_environment(0, 3, Write),
            Visit::example(1, 6, Read, 0x200),
            at_environment(1, 5, Read),
            Visit::example(1, 7, Read, 0x200),
        ];
        assert_eq!(sites(&visits), [(2, 6)]);
    }

    #[test]
    fn a_thread_does_not_cross_itself_nor_one_reader_another() {
        let next = |thread| Visit::example(thread, 6, Read, 0x200);
        let read = |thread| at_environment(thread, 5, Read);
        assert_eq!(sites(&[at_environment(0, 1, Write), read(0), next(0)]), []);
        assert_eq!(sites(&[read(0), next(0), read(1), next(1)]), []);
    }
}
