//! Lets the schedule begin in a process, and gives threads their turns.

use nix::unistd::Pid;

use super::Session;
use crate::journal::Gate;
use crate::scenario::Layer;
use crate::supervise::force::Driver;
use crate::supervise::trap_guard;
use crate::tracee::{Stop, Stopped, TraceeEvent};

impl Session<'_> {
    /// Threads can meet in the process from here on.
    pub(super) fn begin(&mut self, process: Pid, starter: Option<&Stopped>) {
        if self.begun.insert(process) {
            for observer in self.observers.each() {
                observer.on_begin(&mut self.family, process, starter);
            }
        }
    }

    /// Through shared memory, even a process with one thread meets others.
    pub(super) fn begin_if_sharing(&mut self, process: Pid) {
        if self.setting.job.schedule.layer() == Layer::Processes {
            self.begin(process, None);
        }
    }

    pub(super) fn on_gate(&mut self, thread: &Stopped, gate: Gate, round: usize) -> Option<()> {
        trap_guard::note_mask(&mut self.family, thread);
        let driver = self.observers.driver.as_mut()?;
        driver.on_gate(&mut self.family, thread.tid(), gate, round);
        if driver.are_all_at_gates() {
            self.begin(self.family.root, None);
        }
        Some(())
    }

    /// Lets the next thread go on, if its time has come.
    pub(super) fn give_turn(&mut self) -> Option<()> {
        self.setting.traced.then_some(())?;
        let next = self.observers.driver.as_mut()?.decide(&mut self.family);
        self.pass_notices_on();
        let next = next?;
        log::trace!("turn: {}", self.family.lineage.actor(next));
        let before_call = self.family.take_parked_before_call(next);
        (self.postponed)
            .extend(before_call.map(|thread| TraceeEvent::Stopped(thread, Stop::Syscall)));
        self.observers
            .driver
            .as_mut()?
            .resume(&mut self.family, next)
    }

    pub(super) fn pass_notices_on(&mut self) {
        let notices = self.observers.driver.as_mut().map(Driver::take_notices);
        if let Some(recorder) = &mut self.observers.recorder {
            for (thread, notice) in notices.into_iter().flatten() {
                recorder.on_notice(&mut self.family, thread, notice);
            }
        }
    }

    /// The trial has got somewhere new, at the price of a stop that is not its own doing.
    pub(super) fn note_news(&mut self) {
        self.detector.note_progress();
        if let Some(driver) = &mut self.observers.driver {
            driver.note_news(&mut self.family);
        }
    }
}
