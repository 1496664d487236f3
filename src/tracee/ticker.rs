//! Interrupts this thread's waiting at intervals.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::gettid;

pub struct Ticker {
    timer: Timer,
    interval: Duration,
}

impl Ticker {
    pub fn new() -> Result<Self> {
        extern "C" fn interrupt(_: i32) {}
        let handler = SigHandler::Handler(interrupt);
        let action = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler does nothing. Without SA_RESTART, that is enough to end a wait.
        unsafe { sigaction(Signal::SIGALRM, &action) }?;
        SigSet::from(Signal::SIGALRM).thread_unblock()?;
        let event = SigEvent::new(SigevNotify::SigevThreadId {
            signal: Signal::SIGALRM,
            thread_id: gettid().as_raw(),
            si_value: 0,
        });
        Ok(Self {
            timer: Timer::new(ClockId::CLOCK_MONOTONIC, event).context("cannot create a timer")?,
            interval: Duration::ZERO,
        })
    }

    pub fn every(&mut self, interval: Duration) {
        if self.interval != interval {
            self.interval = interval;
            let expiration = Expiration::Interval(interval.into());
            // It fails only for a time that is out of range.
            let _ = self.timer.set(expiration, TimerSetTimeFlags::empty());
        }
    }
}
