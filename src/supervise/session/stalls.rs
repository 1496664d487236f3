//! What a session does when the trial makes no progress.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use itertools::Itertools;
use nix::unistd::Pid;

use super::{CallTest, Session, UNHURRIED};
use crate::arch::{Injection, Inputs};
use crate::checks::{Fate, Proof};
use crate::inspect::{self, Memory, Wait, signal_bit};
use crate::supervise::force::{Driver, Scheduler, Stepping};
use crate::supervise::hang::{Advice, Sample, Suspects};
use crate::supervise::observer::Observer;
use crate::supervise::python;
use crate::tracee::Stopped;

/// Untraced, we cannot ask a process whether it has set an alarm, and give one this long to ring.
const UNSEEN_ALARM: Duration = Duration::from_secs(10);

impl Session<'_> {
    pub(super) fn on_tick(&mut self) -> Option<Fate> {
        self.setting.output.drain();
        if (self.setting.job.cut_off)(self.detector.quiet()) {
            return Some(Fate::CutOff);
        }
        if let Some(driver) = &mut self.observers.driver
            && (self.setting.job.hurry)()
        {
            driver.hurry();
        }
        if let Some(client) = &mut self.setting.client {
            client.drain();
        }
        if let Some(fate) = self.shut_down_if_due() {
            return Some(fate);
        }
        let printed = self.setting.output.bytes();
        // A command keeps no journal, so its output is its sign of life.
        let progress = match self.setting.call_test {
            Some(call_test) => call_test.journal.progress(call_test.plan),
            None => printed,
        };
        // A hang counts only if it lasts with everything released.
        let scheduler = self.observers.driver.as_ref().map(Driver::scheduler);
        if progress != self.progress
            || self
                .observers
                .driver
                .as_ref()
                .is_some_and(Driver::holds_anybody_back)
        {
            self.progress = progress;
            self.detector.note_progress();
            return None;
        }
        if !self.detector.is_due() || scheduler.is_some_and(Scheduler::keeps_anybody) {
            return None;
        }
        if let Some(CallTest { journal, plan }) = self.setting.call_test
            && journal.ease_barrier(plan, self.detector.quiet(), UNHURRIED)
        {
            self.detector.note_progress();
            return None;
        }
        let mut samples = self.sample();
        self.note_waits_for_gil(&mut samples);
        if self.has_unseen_exec(&samples) {
            self.detector.note_progress();
            return None;
        }
        match self.detector.look(&samples, self.forked_child(), printed) {
            Advice::CarryOn => None,
            Advice::Hung(suspects) => self.confirm_hang(suspects, samples),
            Advice::Step(threads) => {
                for tid in threads {
                    self.family.interrupt(tid);
                }
                None
            }
        }
    }

    /// A command's `exec` is progress, and untraced it shows only in which programs are running.
    fn has_unseen_exec(&mut self, samples: &[Sample]) -> bool {
        if self.setting.traced
            || self.setting.call_test.is_some()
            || self.detector.quiet() < UNHURRIED
        {
            return false;
        }
        let processes = samples.iter().map(|sample| sample.process).dedup();
        let images = processes.filter_map(inspect::image).collect();
        let earlier = std::mem::replace(&mut self.images, images);
        !self.images.is_subset(&earlier)
    }

    /// Lets a stopped thread go on: by one instruction if a spin check is following it.
    pub(super) fn step_or_resume(&mut self, thread: Stopped) -> Option<Fate> {
        let tid = thread.tid();
        let driver = self.observers.driver.as_mut();
        match driver.map(|driver| driver.on_step(&mut self.family, &thread)) {
            Some(Stepping::Park) => {
                self.family.park(thread);
                return None;
            }
            Some(Stepping::Step) => {
                self.note_stepped_call(&thread);
                self.family.step(thread);
                return None;
            }
            Some(Stepping::Off) | None => {}
        }
        if !self.detector.is_stepping(tid) {
            self.family.resume(thread, 0);
            return None;
        }
        let process = self.family.threads[&tid].process;
        match self
            .detector
            .on_step(&thread, process, self.family.space(tid))
        {
            Advice::CarryOn => self.family.resume(thread, 0),
            Advice::Step(_) => self.family.step(thread),
            Advice::Hung(suspects) => {
                self.family.resume(thread, 0);
                let samples = self.sample();
                return self.confirm_hang(suspects, samples);
            }
        }
        None
    }

    /// A system call that is single-stepped has no stop of its own.
    fn note_stepped_call(&mut self, thread: &Stopped) -> Option<()> {
        let (tid, registers) = (thread.tid(), thread.registers()?);
        let code = self.family.space(tid).code(registers.pc())?;
        if let Inputs::Syscall(call) = registers.inputs(&code) {
            let (counter, driver) = (&mut self.observers.waits, &mut self.observers.driver);
            counter.as_mut()?.on_syscall(&mut self.family, tid, call, 0);
            driver.as_mut()?.on_syscall(&mut self.family, tid, call, 0);
        }
        Some(())
    }

    /// The child of `during = "fork"`.
    pub(super) fn forked_child(&self) -> Option<Pid> {
        let pid = self.setting.call_test?.journal.child_pid.load(Relaxed);
        (pid != 0).then(|| Pid::from_raw(pid))
    }

    /// Whether the thread waits at one of our gates or barriers, and so for the other threads.
    pub(super) fn waits_in_regtest(&self, tid: Pid) -> bool {
        let Some(CallTest { journal, plan }) = self.setting.call_test else {
            return false;
        };
        let driven = self
            .observers
            .driver
            .as_ref()
            .zip(self.family.threads.get(&tid));
        let test_thread = journal.test_thread(plan, tid.as_raw());
        driven.is_some_and(|(driver, thread)| driver.is_at_gate(thread.id))
            || test_thread
                .is_some_and(|test_thread| journal.gates.barrier_of(test_thread).is_some())
    }

    fn sample(&self) -> Vec<Sample> {
        let mut threads: Vec<(Pid, Pid, Wait)> = Vec::new();
        if self.setting.traced {
            for (tid, thread) in self.family.moving() {
                threads.push((tid, thread.process, self.family.wait_of(tid)));
            }
        } else {
            for process in self.untraced_processes() {
                let tids = inspect::threads_of(process).into_iter();
                threads.extend(tids.map(|tid| (tid, process, Wait::of(tid))));
            }
        }
        // A thread at one of our gates may be in a signal handler, or on its way into one, and
        // another may be waiting for that.
        threads.retain_mut(|(tid, _, wait)| {
            if !self.waits_in_regtest(*tid) || !matches!(wait, Wait::Futex { .. }) {
                return true;
            }
            *wait = Wait::Running;
            inspect::wake_ups(*tid).is_none()
        });
        let blocker = |tid: Pid, wait: Wait| {
            let is_futex = matches!(wait, Wait::Futex { .. });
            is_futex.then(|| wait.mutex_owner(tid, &Memory::of(tid)))?
        };
        (threads.into_iter())
            .map(|(tid, process, wait)| Sample {
                tid,
                process,
                wait,
                blocker: blocker(tid, wait),
            })
            .collect()
    }

    /// A wait for the GIL is endless if the thread that has it is blocked. That is only worth finding
    /// out when no other thread can go on.
    fn note_waits_for_gil(&mut self, samples: &mut [Sample]) -> Option<()> {
        let mut unblocked = samples
            .iter_mut()
            .filter(|sample| !sample.wait.is_endless())
            .collect_vec();
        let (tid, process) = unblocked
            .first()
            .map(|sample| (sample.tid, sample.process))?;
        let are_timed = unblocked
            .iter()
            .all(|sample| (sample.process, sample.wait) == (process, Wait::Timed));
        (self.setting.traced && are_timed && self.detector.quiet() > UNHURRIED).then_some(())?;
        let space = self.family.current_view(tid);
        unblocked
            .iter()
            .all(|sample| python::waits_for_gil(sample.tid, sample.wait, &space))
            .then_some(())?;

        let holder = python::threads(process, &space)
            .into_iter()
            .find(|thread| thread.has_gil)?;
        let mut threads = self.family.threads.iter();
        let worker = threads
            .find(|(_, thread)| (thread.process, thread.handle) == (process, Some(holder.pointer)));
        let holder = worker.map_or(process, |(&tid, _)| tid);
        if unblocked.iter().all(|sample| sample.tid != holder) {
            unblocked
                .iter_mut()
                .for_each(|sample| sample.wait = Wait::Gil);
        }
        Some(())
    }

    /// Looking for children means reading all of `/proc`, which a short stall is not worth.
    fn untraced_processes(&self) -> Vec<Pid> {
        if self.detector.quiet() < UNHURRIED {
            return vec![self.family.root];
        }
        inspect::descendants(self.family.root)
    }

    /// Rules out what the detector cannot see, and then takes the stacks.
    fn confirm_hang(&mut self, suspects: Suspects, samples: Vec<Sample>) -> Option<Fate> {
        if let Some(CallTest { journal, plan }) = self.setting.call_test
            && self.setting.job.stall.lifts_stages
            && journal.lift_stage_barrier(plan)
        {
            self.detector.note_progress();
            return None;
        }
        let yields_to_alarm = matches!(suspects.proof, Proof::AllBlocked | Proof::Spinning);
        let has_unannounced_thread = self.early.values().any(Option::is_some);
        if yields_to_alarm && has_unannounced_thread {
            return None;
        }
        let alive = samples.iter().filter(|sample| sample.wait != Wait::Gone);
        let members: Vec<Pid> = alive
            .unique_by(|sample| sample.process)
            .map(|sample| sample.tid)
            .collect();
        if yields_to_alarm
            && (self.is_serving()
                || members
                    .into_iter()
                    .any(|tid| self.may_have_alarm(tid, &samples)))
        {
            self.detector.dismiss();
            return None;
        }
        self.was_idle_server = suspects.proof == Proof::TimedOut && self.is_idle_server(&samples);
        Some(Fate::Hung(self.describe_hang(&suspects, &samples)))
    }

    /// The timer of `alarm` and `setitimer` shows nowhere, so the process itself is asked.
    fn may_have_alarm(&mut self, tid: Pid, samples: &[Sample]) -> bool {
        if !self.setting.traced {
            let handles_alarms = inspect::status(tid)
                .is_some_and(|status| status.sigcgt & signal_bit(libc::SIGALRM) != 0);
            return handles_alarms || self.detector.quiet() < UNSEEN_ALARM;
        }
        self.stop_threads(&[tid]);
        let Some(thread) = self.family.take_parked(tid) else {
            return true;
        };
        let mut workbench = self
            .family
            .space(tid)
            .workbench(self.setting.tracer, &thread);
        let timer = workbench.call(Injection::GetAlarm, Default::default());
        self.family.park(thread);
        let is_set = timer.is_none_or(|timer| timer.iter().any(|&byte| byte != 0))
            || self.has_alarm_rung(tid, samples);
        if is_set {
            // Those that were asked before must go on as well.
            for tid in self.family.threads.keys().copied().collect_vec() {
                self.family.unpark(tid);
            }
        }
        is_set
    }

    /// Whether it did so after the samples were taken. Its signal then waits, or has woken a thread.
    /// Looking for a proof again would not do: a thread that was asked starts its wait anew, and that
    /// mends a lost wake-up.
    fn has_alarm_rung(&self, tid: Pid, samples: &[Sample]) -> bool {
        let is_pending = inspect::status(tid)
            .is_some_and(|status| (status.shdpnd | status.sigpnd) & signal_bit(libc::SIGALRM) != 0);
        let was_blocked = |tid: Pid| {
            samples.iter().any(|sample| {
                sample.tid == tid && !matches!(sample.wait, Wait::Running | Wait::Sleep | Wait::Gil)
            })
        };
        let is_at_gate =
            |tid: Pid| self.waits_in_regtest(tid) && samples.iter().all(|sample| sample.tid != tid);
        let mut others = self.family.moving().map(|(tid, _)| tid);
        is_pending
            || others.any(|tid| {
                (was_blocked(tid) || is_at_gate(tid)) && self.family.wait_of(tid) == Wait::Running
            })
    }
}
