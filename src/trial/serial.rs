//! Lets threads through one after another, for the run that says what `serial` is.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::workers::lock;

pub struct SerialQueue {
    order: Vec<usize>,
    /// How many turns have been had, over all rounds.
    turns: Mutex<usize>,
    has_moved: Condvar,
}

/// The next thread goes when this is dropped.
pub struct SerialTurn<'a> {
    turns: MutexGuard<'a, usize>,
    has_moved: &'a Condvar,
}

impl SerialQueue {
    pub fn new(order: Vec<usize>) -> Self {
        Self {
            order,
            turns: Mutex::new(0),
            has_moved: Condvar::new(),
        }
    }

    pub fn wait_for_turn(&self, thread: usize) -> SerialTurn<'_> {
        let is_others = |turns: &mut usize| self.order[*turns % self.order.len()] != thread;
        let turns = self.has_moved.wait_while(lock(&self.turns), is_others);
        SerialTurn {
            turns: turns.unwrap_or_else(PoisonError::into_inner),
            has_moved: &self.has_moved,
        }
    }
}

impl Drop for SerialTurn<'_> {
    fn drop(&mut self) {
        *self.turns += 1;
        self.has_moved.notify_all();
    }
}
