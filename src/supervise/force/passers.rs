//! Who passed the other side of a conflict before its hold caught a thread.
//!
//! A hold that leaves the threads to themselves has tried nothing if the other side came too soon.

use fnv::FnvHashMap;

use crate::scenario::Address;
use crate::supervise::lineage::ThreadId;

/// Each visit costs a stop. The driver takes a breakpoint away after a few more than this.
const MOST_VISITS: u32 = 48;

enum Passed {
    By {
        thread: ThreadId,
        visits: u32,
    },
    /// Several threads have, or it is no longer watched.
    ByAnybody,
}

#[derive(Default)]
pub struct Passers<'a>(FnvHashMap<Address<'a>, Passed>);

impl<'a> Passers<'a> {
    pub fn note(&mut self, side: Address<'a>, passer: ThreadId) {
        let first = Passed::By {
            thread: passer,
            visits: 0,
        };
        match self.0.entry(side).or_insert(first) {
            Passed::By { thread, visits } if *thread == passer && *visits < MOST_VISITS => {
                *visits += 1
            }
            passed => *passed = Passed::ByAnybody,
        }
    }

    pub fn is_worth_watching(&self, side: Address) -> bool {
        !matches!(self.0.get(&side), Some(Passed::ByAnybody))
    }

    pub fn may_include_others(&self, side: Address, held: ThreadId) -> bool {
        match self.0.get(&side) {
            None => false,
            Some(Passed::By { thread, .. }) => *thread != held,
            Some(Passed::ByAnybody) => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_held_threads_own_few_visits_leave_it_first() {
        let (side, held, mut passers) = (
            Address::Instruction(8, "build"),
            ThreadId(1),
            Passers::default(),
        );
        passers.note(side, held);
        assert!(!passers.may_include_others(side, held));
        assert!(passers.may_include_others(side, ThreadId(2)));
        (0..MOST_VISITS).for_each(|_| passers.note(side, held));
        assert!(passers.may_include_others(side, held) && !passers.is_worth_watching(side));
    }
}
