//! Makes a trial follow a schedule: one thread at a time has the turn, and holds park threads.
//!
//! The [`Scheduler`] decides, and sees the threads only through a [`Scene`], so it is tested without
//! a process. The [`Driver`] shows it a real trial, and carries out what it decides.

mod choice;
mod driver;
mod gates;
mod holds;
mod live;
mod mpi;
mod outcome;
mod passers;
mod patience;
mod pause;
mod scene;
mod scheduler;
mod spin;
#[cfg(test)]
mod tests;

pub use driver::Driver;
#[cfg(test)]
pub use outcome::Partner;
pub use outcome::{Catch, EntranceWait, Forcing, HoldEnding, HoldOutcome};
#[cfg(test)]
pub use scene::{Clock, Doing, Scene};
#[cfg(test)]
pub use scheduler::{Arrival, Decision};
pub use scheduler::{Manner, Reach, Scheduler, WATCHDOG_STALL};
pub use spin::Stepping;
