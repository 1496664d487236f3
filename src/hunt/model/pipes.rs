//! Which write to a pipe a read has waited for.

use std::collections::VecDeque;

use fnv::FnvHashMap;
use itertools::Itertools;

use crate::supervise::{Trace, What};

/// For each pipe with one writer and one reader, the position and the unread bytes of each write.
/// Where there are more, who gets whose bytes is a matter of timing.
pub struct Pipes(FnvHashMap<usize, VecDeque<(usize, u64)>>);

impl Pipes {
    pub fn of(trace: &Trace) -> Self {
        let ends = trace.events.iter().filter_map(|event| match event.what {
            What::Sent { pipe, .. } => Some((pipe, (true, event.thread))),
            What::Received { pipe, .. } => Some((pipe, (false, event.thread))),
            _ => None,
        });
        let pipes = ends.unique().into_group_map().into_iter();
        let plain = pipes.filter(|(_, ends)| ends.iter().map(|(writes, _)| writes).all_unique());
        Self(plain.map(|(pipe, _)| (pipe, VecDeque::new())).collect())
    }

    pub fn send(&mut self, pipe: usize, position: usize, bytes: u64) {
        self.0
            .entry(pipe)
            .and_modify(|writes| writes.push_back((position, bytes)));
    }

    /// Gives the position of the write that had the first of these bytes. The read did not have to
    /// wait for any later one.
    pub fn receive(&mut self, pipe: usize, mut bytes: u64) -> Option<usize> {
        let writes = self.0.get_mut(&pipe)?;
        let &(first, _) = writes.front()?;
        while let Some((_, unread)) = writes.front_mut().filter(|_| bytes > 0) {
            let taken = bytes.min(*unread);
            (bytes, *unread) = (bytes - taken, *unread - taken);
            writes.pop_front_if(|(_, unread)| *unread == 0);
        }
        Some(first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_follows_only_the_write_that_it_began_with() {
        let mut pipes = Pipes(FnvHashMap::from_iter([(0, VecDeque::new())]));
        for position in [10, 20, 30] {
            pipes.send(0, position, 4);
        }
        assert_eq!(
            [6, 2, 4, 1].map(|bytes| pipes.receive(0, bytes)),
            [Some(10), Some(20), Some(30), None]
        );
    }
}
