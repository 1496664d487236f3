//! The watch for a hang: the timeout, and the quicker verdicts that have proof.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::Watch;
use crate::checks::Fate;
use crate::supervise::spin::{Progress, SpinCheck};
use crate::supervise::stall::{Sample, Suspicion};
use crate::supervise::waiting::{self, Wait};

/// How long calls may take before it is worth a closer look, where the schedule does not say.
const UNHURRIED: Duration = Duration::from_millis(50);

pub struct Vigil {
    progress: u64,
    since: Instant,
    /// How long the trial must have been idle before the next look, and the next spin check.
    next_look: Duration,
    next_spin_check: Duration,
    suspicion: Suspicion,
    spin_check: Option<SpinCheck>,
}

impl Vigil {
    pub fn new() -> Self {
        let (next_look, next_spin_check) = (Duration::ZERO, Duration::ZERO);
        Self {
            progress: 0,
            since: Instant::now(),
            next_look,
            next_spin_check,
            suspicion: Suspicion::default(),
            spin_check: None,
        }
    }

    pub fn note_progress(&mut self) {
        *self = Self {
            progress: self.progress,
            ..Self::new()
        };
    }

    pub fn idle(&self) -> Duration {
        self.since.elapsed()
    }

    /// Something has changed, so what the stepping has shown so far no longer holds.
    pub fn stop_stepping(&mut self) {
        self.spin_check = None;
    }
}

impl Watch<'_> {
    pub(super) fn look_for_hang(&mut self) -> Option<Fate> {
        // A command keeps no journal, so its output is its sign of life.
        let progress = if self.scenario.is_command() {
            self.process.output.output.bytes
        } else {
            self.journal.progress(self.plan)
        };
        let is_directing = self
            .director
            .as_ref()
            .is_some_and(|director| director.has_moves(&self.threads));
        if std::mem::replace(&mut self.vigil.progress, progress) != progress || is_directing {
            self.vigil.note_progress();
            return None;
        }
        let idle = self.vigil.idle();
        if idle >= self.scenario.timeout {
            return Some(Fate::TimedOut(self.scenario.timeout));
        }
        if idle < self.vigil.next_look || self.root.is_none() || !self.early.is_empty() {
            return None;
        }
        self.vigil.next_look = idle + idle / 8;

        let samples = self.sample();
        let forked_child = Pid::from_raw(self.journal.child_pid.load(Relaxed));
        if let Some(reason) =
            self.vigil
                .suspicion
                .confirm(&samples, self.process.traced, forked_child)
        {
            return Some(Fate::Stuck(reason.into()));
        }
        // Stepping slows a thread that is merely busy, so it starts late and is tried ever more rarely.
        let usual = self
            .job
            .schedule
            .turns
            .as_ref()
            .map_or(UNHURRIED, |turns| turns.patience.saturating_mul(2));
        if self.process.traced
            && self.vigil.spin_check.is_none()
            && idle >= self.vigil.next_spin_check.max(usual)
        {
            self.vigil.next_spin_check = idle * 3;
            self.vigil.spin_check = SpinCheck::new(&samples);
            self.vigil
                .spin_check
                .iter()
                .flat_map(SpinCheck::threads)
                .for_each(|tid| self.threads.interrupt(tid));
        }
        None
    }

    /// What each thread waits for. Those at a gate are left out: they wait for the others.
    pub(super) fn sample(&self) -> Vec<Sample> {
        if self.process.traced {
            return self
                .threads
                .moving()
                .map(|(tid, thread)| (tid, thread.process, Wait::of(tid)))
                .collect();
        }
        waiting::threads_of(self.process.pid)
            .into_iter()
            .map(|tid| (tid, self.process.pid, Wait::of(tid)))
            .collect()
    }

    /// Lets a stopped thread go on: by one instruction if a spin check is following it.
    pub(super) fn step_or_resume(&mut self, tid: Pid) -> Option<Fate> {
        let check = self
            .vigil
            .spin_check
            .as_mut()
            .filter(|check| check.threads().any(|followed| followed == tid));
        match check.map(|check| check.observe(tid)) {
            Some(Progress::Impossible) => {
                return Some(Fate::Stuck(
                    "every thread is blocked or spins in a loop that nothing will end".into(),
                ));
            }
            Some(Progress::Undecided) => self.threads.step(tid),
            Some(Progress::Possible) => {
                self.vigil.stop_stepping();
                self.threads.resume(tid);
            }
            None => self.threads.resume(tid),
        }
        None
    }
}
