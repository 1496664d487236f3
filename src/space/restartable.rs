//! Restartable sequences (rseq): a few instructions that the kernel has a thread start again if it
//! loses its core inside them. Allocators keep data for each core that way, without a lock.

use std::cell::Cell;
use std::ops::Range;

use crate::arch::Registers;
use crate::inspect::Memory;
use crate::tracee::Stopped;

/// In a thread's `struct rseq`, the pointer to the sequence that it is in or was last in.
const CURRENT: u64 = 8;
/// In that one's `struct rseq_cs`.
const START: u64 = 8;
const LENGTH: u64 = 16;

#[derive(Clone, Default)]
pub struct Sequences {
    /// Those in which a thread has come to a breakpoint.
    known: Vec<Range<u64>>,
    /// From a thread's pointer to its `struct rseq`, which is a thread-local variable.
    distance: Cell<Option<u64>>,
}

impl Sequences {
    /// The one that the thread is in.
    pub fn around(
        &self,
        thread: &Stopped,
        registers: &Registers,
        memory: &Memory,
    ) -> Option<Range<u64>> {
        let pointer = registers.thread_pointer();
        let ask = || Some(thread.rseq_area()?.wrapping_sub(pointer));
        let distance = self.distance.get().or_else(ask)?;
        self.distance.set(Some(distance));
        let current = memory
            .word(pointer.wrapping_add(distance).wrapping_add(CURRENT))
            .filter(|&current| current != 0)?;
        let start = memory.word(current.wrapping_add(START))?;
        let end = start.checked_add(memory.word(current.wrapping_add(LENGTH))?)?;
        Some(start..end).filter(|sequence| sequence.contains(&registers.pc()))
    }

    pub fn add(&mut self, sequence: Range<u64>) {
        self.known.push(sequence);
    }

    pub fn contain(&self, address: u64) -> bool {
        self.known
            .iter()
            .any(|sequence| sequence.contains(&address))
    }

    /// For code that has been unmapped.
    pub fn forget(&mut self, is_gone: impl Fn(u64) -> bool) {
        self.known.retain(|sequence| !is_gone(sequence.start));
    }
}
