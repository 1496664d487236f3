//! Runs trials in child processes, and watches them from outside.
//!
//! A [`Runner`] runs one [`Job`] at a time. A session follows the trial's stops and shows them to
//! the observers. A fault in the target is an [`Outcome`]; `Err` means that regtest itself failed.

mod calibrate;
mod calls;
mod family;
mod folder;
mod force;
mod hang;
mod job;
mod lineage;
mod loader_log;
mod observer;
mod observers;
mod outcome;
mod output;
mod python;
mod record;
mod runner;
mod serial;
mod session;
mod shared_core;
mod shell;
mod snapshot;
mod stacks;
mod trap_guard;
mod wait_reason;

pub use calls::is_name_of;
#[cfg(test)]
pub use force::{Arrival, Clock, Decision, Doing, Forcing, Partner, Reach, Scene, Scheduler};
pub use force::{Catch, EntranceWait, HoldEnding, HoldOutcome, Manner, WATCHDOG_STALL};
pub use job::{Job, StallRules};
#[cfg(test)]
pub use lineage::Lineage;
pub use lineage::ThreadId;
pub use loader_log::LoaderLog;
pub use observers::{ForkPoint, Overrun, Waits};
pub use outcome::Outcome;
pub use record::{
    BlindSpot, Choice, Deed, Home, LOOP_VISITS, LargeLibrary, Libraries, Location, Recording,
    Scope, Site, Touch, Trace, Visit, What,
};
#[cfg(test)]
pub use record::{Event, TracedThread};
pub use runner::Runner;
pub use stacks::{ThreadStack, Waiting};
