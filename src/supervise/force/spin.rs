//! Finds out whether the thread with the turn only spins or polls, by single-stepping it.

use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::live::outside_of;
use crate::inspect::Outside;
use crate::supervise::family::Family;
use crate::supervise::hang::{Loops, SpinProgress, state_of};
use crate::tracee::Stopped;

/// Stepping slows a thread that is merely busy, so each try waits, and may last, this many times
/// as long as the one before.
const GROWTH: u32 = 4;
const FIRST_WAIT: Duration = Duration::from_millis(1);
const FIRST_STEPS: u32 = 160;
const MOST_RELUCTANCE: u32 = 64;
/// A trial may be stepped this often for nothing, and once more in each such interval. That keeps
/// stepping to a tenth of a long computation.
const FREE_STEPS: u32 = 8192;
const TIME_FOR_A_STEP: Duration = Duration::from_micros(400);

/// What is to become of a thread that has stopped.
#[derive(Debug, PartialEq)]
pub enum Stepping {
    /// It is not, or no longer, followed.
    Off,
    Step,
    Park,
}

struct SpinAttempt {
    tid: Pid,
    loops: Loops,
    outside: Outside,
    steps_left: u32,
}

pub struct SpinCheck {
    since: Instant,
    scale: u32,
    /// Grows with each try that found the thread at work, so that a busy program is seldom stepped.
    reluctance: u32,
    /// How many steps have been taken since the last proof of a spin, or the start, and when that was.
    in_vain: (u32, Instant),
    pauses: u32,
    attempt: Option<SpinAttempt>,
}

impl SpinCheck {
    pub fn new() -> Self {
        Self {
            since: Instant::now(),
            scale: 1,
            reluctance: 1,
            in_vain: (0, Instant::now()),
            pauses: 0,
            attempt: None,
        }
    }

    /// The trial has got somewhere new.
    pub fn restart(&mut self) {
        *self = Self {
            reluctance: self.reluctance,
            in_vain: self.in_vain,
            ..Self::new()
        };
    }

    pub fn is_due(&self) -> bool {
        self.can_start() && self.since.elapsed() > FIRST_WAIT * self.scale.max(self.reluctance)
    }

    fn can_start(&self) -> bool {
        let (steps, since) = self.in_vain;
        self.attempt.is_none()
            && TIME_FOR_A_STEP * steps.saturating_sub(FREE_STEPS) <= since.elapsed()
    }

    /// The thread has made a system call that no provable loop has in it.
    pub fn note_work(&mut self) {
        self.since = Instant::now();
    }

    pub fn is_stepping(&self) -> bool {
        self.attempt.is_some()
    }

    /// The thread has slept or yielded. Says whether it has done so often enough to be a poller.
    pub fn note_pause(&mut self) -> bool {
        self.pauses += 1;
        self.can_start() && self.pauses > self.scale
    }

    pub fn start(&mut self, family: &Family, tid: Pid) {
        self.attempt = Some(SpinAttempt {
            tid,
            loops: Loops::of([tid].into_iter()),
            outside: outside_of(family, tid),
            steps_left: FIRST_STEPS.saturating_mul(self.scale),
        });
        self.scale = self.scale.saturating_mul(GROWTH);
    }

    pub fn follows(&self, tid: Pid) -> bool {
        self.attempt
            .as_ref()
            .is_some_and(|attempt| attempt.tid == tid)
    }

    /// Looks at the followed thread before its next instruction. Gives the loop's fingerprint once
    /// it is shown to spin, and stops following it once it may not.
    pub fn observe(&mut self, family: &mut Family, thread: &Stopped) -> Option<u64> {
        let attempt = self.attempt.as_mut()?;
        let state = state_of(thread, family.space(thread.tid()), &attempt.outside);
        attempt.steps_left -= 1;
        self.in_vain.0 += 1;
        match attempt.loops.observe(thread.tid(), state) {
            SpinProgress::Undecided if attempt.steps_left > 0 => None,
            SpinProgress::Impossible => {
                (self.reluctance, self.in_vain) = (1, (0, Instant::now()));
                self.attempt.take()?.loops.fingerprint()
            }
            SpinProgress::Undecided | SpinProgress::Possible => {
                (self.attempt, self.since) = (None, Instant::now());
                self.reluctance = MOST_RELUCTANCE.min(2 * self.reluctance);
                None
            }
        }
    }
}
