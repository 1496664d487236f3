//! Runs trials in child processes, and watches them from outside.
//!
//! A [`Runner`] runs one [`Job`] at a time. A session follows the trial's stops and shows them to
//! the observers. A fault in the target is an [`Outcome`]; `Err` means that regtest itself failed.

mod calibrate;
mod catch;
mod check;
mod family;
mod hang;
mod keeper;
mod lineage;
mod loader_log;
mod observers;
mod obstacles;
mod outcome;
mod output;
mod patience;
mod python;
mod runner;
mod scope;
mod serial;
mod session;
mod stacks;
mod touches;
mod trace;
mod trap_guard;
mod turns;

use std::time::Duration;

pub use catch::{Catch, HoldOutcome, Partner};
pub use loader_log::LoaderLog;
pub use observers::{Census, Entrance};
pub use outcome::Outcome;
pub use runner::Runner;
pub use scope::{Scope, Survey};
#[cfg(test)]
pub use trace::Arrival;
pub use trace::{Deed, Home, Omission, Site, Touch, Trace, Visit};

use crate::finding::Kind;
use crate::scenario::Schedule;

/// How to run one trial.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub schedule: &'a Schedule,
    /// Execute a new process, where otherwise the trial may be forked from a loaded one.
    pub fresh: bool,
    pub manner: Manner,
    /// Record the sites that are reached once every hold has caught its thread.
    pub survey: Option<&'a Survey>,
    /// Record each process's whole start-up, and not only its hand-overs to a profiler.
    pub watch_start_up: bool,
    /// Record which variables of the environment are looked up.
    pub watch_variables: bool,
    /// Let the threads run one after another, in this order.
    pub serial_order: Option<&'a [usize]>,
    /// Keep much more of the output than a finding shows.
    pub keep_output: bool,
    /// How long the probe takes over each table.
    pub probe_dwell_us: u32,
    /// Inherited variables that a new process is not to have.
    pub unset: &'a [String],
    /// Leave a process that has a fault of this kind stopped, for a debugger.
    pub stop_at: Option<Kind>,
    pub stall: StallRules,
    /// Asked often, with how long the trial has gone without progress. True ends it without a verdict.
    pub cut_off: &'a dyn Fn(Duration) -> bool,
}

/// Variations on a schedule, which tell a library's faults from those of our own making.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Manner {
    AsScheduled,
    /// Nobody is kept waiting for longer than the others need to make their calls.
    Brisk,
    /// Every hold's breakpoint is there from start to end, and holds nobody.
    Sham,
    /// In a command: a hold lasts this long, and no other thread overtakes meanwhile.
    Alone(Duration),
}

/// When a stall without proof counts as a hang.
#[derive(Debug, Clone, Copy)]
pub struct StallRules {
    /// In place of the scenario's time-out, for a hang that has already lasted through that.
    pub shortened: Option<Duration>,
    /// The subject has been seen to work for long without progress, or has not been seen at all.
    pub may_be_slow: bool,
    /// Whether the barrier between two stages gives way before a hang is called.
    pub lifts_stages: bool,
}

impl StallRules {
    pub const FIRST_RUN: Self = Self {
        shortened: None,
        may_be_slow: true,
        lifts_stages: true,
    };
}

impl<'a> Job<'a> {
    /// A trial in a newly executed process, which only Ctrl-C cuts off.
    pub fn new(schedule: &'a Schedule) -> Self {
        Self {
            schedule,
            fresh: true,
            manner: Manner::AsScheduled,
            survey: None,
            watch_start_up: false,
            watch_variables: false,
            serial_order: None,
            keep_output: false,
            probe_dwell_us: 0,
            unset: &[],
            stop_at: None,
            stall: StallRules::FIRST_RUN,
            cut_off: &|_| crate::interrupt::requested(),
        }
    }

    fn needs_breakpoints(&self) -> bool {
        let turns = self.schedule.turns.as_ref();
        self.survey.is_some()
            || turns.is_some_and(|turns| !turns.holds.is_empty() || !turns.entrances.is_empty())
    }
}
