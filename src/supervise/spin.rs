//! Proves that threads which spin or poll will do so for ever.
//!
//! Each is single-stepped. If its registers and the memory that it touches keep returning to
//! states seen before, and it reads no clock, then it is in a loop that only another thread can
//! end. If that holds for all threads that are not blocked, nobody will.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use itertools::Itertools;
use nix::unistd::Pid;

use super::stall::{Sample, Sleepers};
use super::threads::read_memory;
use super::waiting::{self, Wait};
use crate::arch::{Inputs, LONGEST_INSTRUCTION, Registers};

/// A thread that passes through more states than this is taken to be working.
const MOST_STATES: usize = 2048;

#[derive(Default)]
struct Loop {
    states: HashSet<u64>,
    /// Steps since any of the threads last did something new.
    repeats: usize,
}

pub struct SpinCheck {
    loops: BTreeMap<Pid, Loop>,
    blocked: Sleepers,
    shared_memory: Vec<Range<u64>>,
}

#[derive(PartialEq)]
pub enum Progress {
    Undecided,
    Possible,
    Impossible,
}

impl SpinCheck {
    /// `None` if these threads cannot be judged this way.
    pub fn new(samples: &[Sample]) -> Option<Self> {
        let (looping, blocked): (Vec<Sample>, Vec<Sample>) = samples
            .iter()
            .partition(|(.., wait)| matches!(wait, Wait::Running | Wait::Sleep));
        let processes: Vec<Pid> = looping
            .iter()
            .map(|&(_, process, _)| process)
            .unique()
            .collect();
        // A GPU writes to ordinary memory too.
        if looping.is_empty()
            || processes
                .iter()
                .any(|&process| waiting::has_timers(process) || waiting::has_outside_input(process))
        {
            return None;
        }
        Some(Self {
            blocked: Sleepers::of(&blocked, true)?,
            loops: looping
                .iter()
                .map(|&(tid, ..)| (tid, Loop::default()))
                .collect(),
            shared_memory: processes
                .into_iter()
                .flat_map(waiting::shared_memory)
                .collect(),
        })
    }

    pub fn threads(&self) -> impl Iterator<Item = Pid> {
        self.loops.keys().copied()
    }

    /// Looks at a thread that is stopped before its next instruction.
    pub fn observe(&mut self, tid: Pid) -> Progress {
        let (Some(state), Some(this)) = (self.state_of(tid), self.loops.get_mut(&tid)) else {
            return Progress::Possible;
        };
        if this.states.len() > MOST_STATES {
            return Progress::Possible;
        }
        this.repeats += 1;
        if this.states.insert(state) {
            self.loops.values_mut().for_each(|other| other.repeats = 0);
        }
        match self
            .loops
            .values()
            .all(|other| other.repeats > other.states.len())
        {
            false => Progress::Undecided,
            true if self.blocked.slept_on() => Progress::Impossible,
            true => Progress::Possible,
        }
    }

    /// `None` if the next instruction depends on something outside the process.
    fn state_of(&self, tid: Pid) -> Option<u64> {
        let registers = Registers::of(tid).ok()?;
        let mut hasher = DefaultHasher::new();
        registers.state(tid).ok()?.hash(&mut hasher);
        match registers.inputs(&read_memory(tid, registers.pc(), LONGEST_INSTRUCTION)?) {
            Inputs::Memory(places) => {
                for (address, length) in places {
                    let is_private = !self
                        .shared_memory
                        .iter()
                        .any(|range| range.contains(&address));
                    read_memory(tid, address, length)
                        .filter(|_| is_private)?
                        .hash(&mut hasher);
                }
            }
            Inputs::Syscall {
                number: libc::SYS_sched_yield | libc::SYS_nanosleep | libc::SYS_clock_nanosleep,
                ..
            } => {}
            Inputs::Syscall {
                number: libc::SYS_poll,
                arguments: [_, 0, _],
            } => {}
            Inputs::Syscall { .. } | Inputs::Unknown => return None,
        }
        Some(hasher.finish())
    }
}
