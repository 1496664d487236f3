//! How to run one trial.

use std::time::Duration;

use super::force::Manner;
use super::observers::ForkGoal;
use super::record::Recording;
use crate::finding::Kind;
use crate::scenario::Schedule;

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub schedule: &'a Schedule,
    /// Execute a new process, where otherwise the trial may be forked from a loaded one.
    pub fresh: bool,
    pub manner: &'a Manner,
    /// Record the sites that threads reach. The schedule must have turns.
    pub recording: Option<&'a Recording>,
    /// Count each thread's sleeps, and its waits that run out. Not together with a recording.
    pub counts_waits: bool,
    /// Called each time that the trial has taken a file or an address, while it stands still.
    pub on_claim: Option<&'a dyn Fn()>,
    /// Record each process's whole start-up, and not only its hand-overs to a profiler.
    pub watch_start_up: bool,
    /// Record which variables of the environment are looked up.
    pub watch_variables: bool,
    /// For a command that later trials are to be forked from.
    pub fork_goal: Option<ForkGoal>,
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
    /// Asked as often. True lets every held thread go, and the trial then ends by itself, without a verdict.
    pub hurry: &'a dyn Fn() -> bool,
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
            manner: &Manner::AsScheduled,
            recording: None,
            counts_waits: false,
            on_claim: None,
            watch_start_up: false,
            watch_variables: false,
            fork_goal: None,
            serial_order: None,
            keep_output: false,
            probe_dwell_us: 0,
            unset: &[],
            stop_at: None,
            stall: StallRules::FIRST_RUN,
            cut_off: &|_| crate::interrupt::requested(),
            hurry: &|| false,
        }
    }

    pub(super) fn needs_breakpoints(&self) -> bool {
        let turns = self.schedule.turns.as_ref();
        self.recording.is_some()
            || self.fork_goal.is_some()
            || turns.is_some_and(|turns| turns.addresses().next().is_some())
    }
}
