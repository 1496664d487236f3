//! Notices that a thread goes round a loop in which nothing changes.
//!
//! Single-stepping would show that too, but only after the loop had filled the trace.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::trace::Touch;
use crate::arch::Registers;
use crate::inspect::Memory;

/// A loop with more visits than this in a round is left to single-stepping.
const LONGEST_ROUND: usize = 24;
/// How much of a thread's stack counts as its state.
const STACK_BYTES: usize = 512;
const MOST_BYTES: u64 = 64;

/// One thread's latest visits: the state in which it made each, and its position.
#[derive(Default)]
pub struct Repeats(Vec<(u64, usize)>);

pub struct Spin {
    /// The position of the first visit that changed nothing.
    pub since: usize,
    pub fingerprint: u64,
}

/// A hash of what a thread knows, and of the memory that it is about to touch.
pub fn state_at(registers: &Registers, memory: &Memory, touches: &[Touch]) -> u64 {
    let mut hasher = DefaultHasher::new();
    registers.values().hash(&mut hasher);
    memory
        .read(registers.stack_pointer(), STACK_BYTES)
        .hash(&mut hasher);
    for Touch { addresses, .. } in touches {
        let length = (addresses.end - addresses.start).clamp(4, MOST_BYTES);
        memory
            .read(addresses.start, length as usize)
            .hash(&mut hasher);
    }
    hasher.finish()
}

impl Repeats {
    /// Something has happened that the states do not show.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Gives the spin if two whole rounds were alike, and this visit begins a third like them.
    pub fn observe(&mut self, state: u64, position: usize) -> Option<Spin> {
        let latest = &self.0;
        for length in 1..=LONGEST_ROUND.min(latest.len() / 2) {
            let (first, second) = latest[latest.len() - 2 * length..].split_at(length);
            if first[0].0 == state
                && first
                    .iter()
                    .zip(second)
                    .all(|(one, other)| one.0 == other.0)
            {
                return Some(Spin {
                    since: first[0].1,
                    fingerprint: state,
                });
            }
        }
        self.0.push((state, position));
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spin_in(states: &[u64]) -> Option<(usize, usize)> {
        let mut repeats = Repeats::default();
        let mut states = states.iter().enumerate();
        states.find_map(|(at, &state)| Some((repeats.observe(state, at)?.since, at)))
    }

    #[test]
    fn a_spin_is_caught_where_its_round_begins() {
        assert_eq!(spin_in(&[9, 1, 2, 1, 2, 1, 2]), Some((1, 5)));
    }

    #[test]
    fn a_loop_that_counts_is_no_spin() {
        assert_eq!(spin_in(&[1, 10, 1, 11, 1, 12, 1, 13, 1]), None);
    }
}
