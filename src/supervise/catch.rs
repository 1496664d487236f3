//! What came of one hold.

use super::stacks::{RawStack, ThreadStack};
use crate::elf::Module;
use crate::finding::Stack;
use crate::journal::now;
use crate::scenario::Actor;

#[derive(Clone, Default)]
pub enum HoldOutcome {
    /// An earlier hold caught nobody.
    #[default]
    NeverSet,
    /// No library in the process has the hold's build id and a site at its offset.
    Missing,
    NotReached,
    /// In a command: its thread came when other holds had left nothing for it to force.
    Skipped,
    Caught(Catch),
}

#[derive(Clone)]
pub struct Catch {
    pub module: &'static Module,
    pub thread: Actor,
    pub at: u64,
    pub released: Option<u64>,
    /// In a command: the first thread that came to the other side of the conflict meanwhile.
    pub partner: Option<Partner>,
    /// In a command: another hold had already let a thread overtake, so that the lack of a partner
    /// proves nothing.
    pub follows_a_meeting: bool,
    /// Only in a survey of a command's whole trial.
    pub(super) stack: Option<Box<RawStack>>,
}

#[derive(Clone)]
pub struct Partner {
    pub thread: Actor,
    pub at: u64,
    /// It came by more than once, and may have counted how often.
    pub came_again: bool,
    /// Its line of Python, in a survey of the whole trial.
    pub python: Option<String>,
}

impl HoldOutcome {
    pub fn catch(&self) -> Option<&Catch> {
        match self {
            HoldOutcome::Caught(catch) => Some(catch),
            _ => None,
        }
    }

    pub fn is_caught(&self) -> bool {
        self.catch().is_some()
    }
}

impl Catch {
    pub(super) fn new(module: &'static Module, thread: Actor) -> Self {
        Self {
            module,
            thread,
            at: now(),
            released: None,
            partner: None,
            follows_a_meeting: false,
            stack: None,
        }
    }

    pub fn python_line(&self) -> Option<&str> {
        self.stack.as_ref()?.python_line()
    }

    pub fn stack(&self) -> Option<Stack> {
        let held = ThreadStack {
            thread: self.thread.to_string(),
            racer: None,
            state: "was held here".into(),
            stack: *self.stack.clone()?,
        };
        Some(held.symbolise())
    }
}
