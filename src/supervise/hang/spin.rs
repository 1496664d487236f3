//! Proves that threads which spin or poll will do so for ever.
//!
//! Each is single-stepped. If its registers and the memory that it touches keep returning to
//! states seen before, and it reads no clock, then it is in a loop that only another thread can
//! end. If that holds for all threads that are not blocked, nobody will.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use nix::unistd::Pid;

use crate::arch::{Inputs, Syscall};
use crate::inspect::Outside;
use crate::space::AddressSpace;
use crate::tracee::Stopped;

/// A thread that passes through more states than this is taken to be working.
const MOST_STATES: usize = 2048;

#[derive(Default)]
struct Loop {
    states: HashSet<u64>,
    /// Steps since any of the threads last did something new.
    repeats: usize,
    /// The lowest of the states that have come again.
    lowest: Option<u64>,
}

pub struct Loops(BTreeMap<Pid, Loop>);

#[derive(Debug, PartialEq)]
pub enum SpinProgress {
    Undecided,
    Possible,
    Impossible,
}

impl Loops {
    pub fn of(threads: impl Iterator<Item = Pid>) -> Self {
        Self(threads.map(|tid| (tid, Loop::default())).collect())
    }

    /// The same whenever the first thread is found in the same loop.
    pub fn fingerprint(&self) -> Option<u64> {
        self.0.values().next()?.lowest
    }

    pub fn follows(&self, tid: Pid) -> bool {
        self.0.contains_key(&tid)
    }

    /// `state` is `None` if the thread's next instruction depends on something outside the trial.
    pub fn observe(&mut self, tid: Pid, state: Option<u64>) -> SpinProgress {
        let (Some(state), Some(this)) = (state, self.0.get_mut(&tid)) else {
            return SpinProgress::Possible;
        };
        if this.states.len() > MOST_STATES {
            return SpinProgress::Possible;
        }
        this.repeats += 1;
        if this.states.insert(state) {
            for other in self.0.values_mut() {
                other.repeats = 0;
            }
        } else {
            this.lowest = Some(this.lowest.map_or(state, |lowest| lowest.min(state)));
        }
        if self
            .0
            .values()
            .all(|other| other.repeats > other.states.len())
        {
            SpinProgress::Impossible
        } else {
            SpinProgress::Undecided
        }
    }
}

/// A hash of all that the thread's next instruction depends on.
pub fn state_of(thread: &Stopped, space: &AddressSpace, outside: &Outside) -> Option<u64> {
    let registers = thread.registers()?;
    let is_sleep = |call| matches!(call, Syscall::Sleep | Syscall::Resumed);
    registers
        .interrupted_call()
        .is_none_or(is_sleep)
        .then_some(())?;
    // Each step would make it start again, which looks like a loop.
    if space.will_restart(thread, &registers) {
        return None;
    }
    let mut hasher = DefaultHasher::new();
    (registers.state(), thread.vector_registers()?).hash(&mut hasher);
    match registers.inputs(&space.code(registers.pc())?) {
        Inputs::Memory(places) => {
            for (address, length) in places {
                if outside.can_write(address) {
                    return None;
                }
                space.memory.read(address, length)?.hash(&mut hasher);
            }
        }
        Inputs::Syscall(Syscall::Yield | Syscall::Sleep) => {}
        Inputs::Syscall(_) | Inputs::Unknown => return None,
    }
    Some(hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(states: impl Iterator<Item = Option<u64>>) -> Option<SpinProgress> {
        let tid = Pid::from_raw(1);
        let mut loops = Loops::of([tid].into_iter());
        let mut verdicts = states.take(10_000).map(|state| loops.observe(tid, state));
        verdicts.find(|verdict| *verdict != SpinProgress::Undecided)
    }

    #[test]
    fn only_a_loop_that_repeats_itself_is_stuck() {
        assert_eq!(
            follow((0..).map(|step| Some(step % 5))),
            Some(SpinProgress::Impossible)
        );
        assert_eq!(follow((0..).map(Some)), Some(SpinProgress::Possible));
        let reads_clock = (0..).map(|step| (step % 5 != 4).then_some(step % 5));
        assert_eq!(follow(reads_clock), Some(SpinProgress::Possible));
    }
}
