//! Notices that a thread uses another's stack or thread-local variables. Only then is it worth
//! recording what their owner does with them.

use std::collections::BTreeMap;

use super::trace::{Deed, Home, Visit};
use crate::arch::Registers;
use crate::supervise::lineage::ThreadId;

/// How far above its stack pointer a thread's frames, and below its thread pointer its variables,
/// are taken to reach.
const FRAMES: u64 = 1 << 20;
const VARIABLES: u64 = 16 << 10;

/// Each live thread's stack pointer and thread pointer, when it was last seen.
#[derive(Default)]
pub struct Lending(BTreeMap<ThreadId, (u64, u64)>);

impl Lending {
    pub fn note(&mut self, thread: ThreadId, registers: &Registers) {
        self.0.insert(
            thread,
            (registers.stack_pointer(), registers.thread_pointer()),
        );
    }

    pub fn forget(&mut self, thread: ThreadId) {
        self.0.remove(&thread);
    }

    pub fn shows_in(&self, user: ThreadId, visit: &Visit) -> bool {
        let mut touches = visit.touches.iter();
        touches.any(|touch| {
            touch.home == Home::Elsewhere
                && !matches!(touch.deed, Deed::Join | Deed::MayPass)
                && self.0.iter().any(|(&owner, &pointers)| {
                    owner != user && owns(pointers, touch.addresses.start)
                })
        })
    }
}

fn owns((stack, thread): (u64, u64), address: u64) -> bool {
    // Except in the main thread, the variables lie just above the stack, and end it.
    let end = if thread > stack { thread } else { u64::MAX };
    (stack..end.min(stack.saturating_add(FRAMES))).contains(&address)
        || (thread.saturating_sub(VARIABLES)..thread).contains(&address)
}
