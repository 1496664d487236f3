//! A trial that is yet to be run, and what runs it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;

use crate::scenario::{Schedule, Turns};
use crate::supervise::{Manner, Outcome, Recording, StallRules};

#[derive(Clone)]
pub struct Trial {
    pub schedule: Schedule,
    /// Execute a new process, where otherwise the trial may be forked from a loaded one.
    pub fresh: bool,
    pub manner: Manner,
    pub watch: Watch,
    pub company: Company,
    /// Inherited variables that it is not to have.
    pub unset: Vec<String>,
    pub stall: StallRules,
    /// It is ended then without a verdict, unless it has stalled and so may have hung.
    pub deadline: Option<Instant>,
    pub call_off: CallOff,
}

/// Ends trials whose results turn out not to be needed.
#[derive(Clone, Default)]
pub struct CallOff(Vec<Arc<AtomicBool>>);

impl CallOff {
    /// One for a part of the same work, and the switch that ends only that part.
    pub fn part(&self) -> (Self, Arc<AtomicBool>) {
        let switch = Arc::<AtomicBool>::default();
        (
            Self([&self.0[..], std::slice::from_ref(&switch)].concat()),
            switch,
        )
    }

    pub fn has_come(&self) -> bool {
        self.0.iter().any(|switch| switch.load(Relaxed))
    }
}

/// What is learned from a trial besides its fate.
#[derive(Clone)]
pub enum Watch {
    Nothing,
    Visits(Recording),
    Waits,
    Variables,
}

/// What else runs meanwhile.
#[derive(Clone, Copy, PartialEq)]
pub enum Company {
    Any,
    Nothing,
    /// Whenever the trial has taken a file or an address, it stands still while a copy of it runs.
    /// The outcome is that of a copy that failed, if any did.
    Copy,
}

/// Runs trials. The tests have one that starts no process.
pub trait Lab: Sync {
    /// How many trials can run at once.
    fn width(&self) -> usize;

    /// The outcomes are in the order of the trials, which may run side by side.
    fn run(&self, trials: Vec<Trial>) -> Result<Vec<Outcome>>;
}

impl Trial {
    pub fn new(schedule: Schedule) -> Self {
        Self {
            schedule,
            fresh: true,
            manner: Manner::AsScheduled,
            watch: Watch::Nothing,
            company: Company::Any,
            unset: Vec::new(),
            stall: StallRules::FIRST_RUN,
            deadline: None,
            call_off: CallOff::default(),
        }
    }

    /// Whether it runs in a forked copy of a command.
    pub fn is_in_copy(&self) -> bool {
        !self.fresh && self.schedule.is_of_command()
    }

    /// Whether it also steers the threads there.
    pub fn is_forced_in_copy(&self) -> bool {
        let mut steered = self.schedule.turns.iter().flat_map(Turns::actors);
        self.is_in_copy() && steered.next().is_some()
    }

    pub fn recording(&self) -> Option<&Recording> {
        match &self.watch {
            Watch::Visits(recording) => Some(recording),
            _ => None,
        }
    }
}
