//! How a trial ends: stopping its threads, and leaving nothing behind.

use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::Session;
use crate::inspect::{self, Wait, signal_bit};
use crate::space::Owners;
use crate::supervise::trap_guard;
use crate::tracee::{Stop, Stopped, TraceeEvent};

/// A thread that is stuck in a driver answers to no signal, and must not stall us.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

impl Session<'_> {
    /// Parks the threads, each in a state from which it can go on without us.
    pub(super) fn stop_threads(&mut self, tids: &[Pid]) {
        let mut awaited = tids.to_vec();
        awaited.retain(|&tid| Wait::of(tid) != Wait::Gone);
        // One may have stopped already, while we waited for another.
        let is_awaited = |event: &mut TraceeEvent| match event {
            TraceeEvent::Stopped(thread, _) => awaited.contains(&thread.tid()),
            TraceeEvent::Ended(..) => false,
        };
        for event in self.postponed.extract_if(.., is_awaited).collect_vec() {
            if let TraceeEvent::Stopped(thread, stop) = event {
                self.park_safely(thread, stop);
            }
        }
        for &tid in &awaited {
            self.family.interrupt(tid);
        }
        let give_up = Instant::now() + LONGEST_WAIT;
        while self.family.moving().any(|(tid, _)| awaited.contains(&tid))
            && Instant::now() < give_up
        {
            match self.setting.tracer.next_event() {
                Ok(Some(TraceeEvent::Stopped(thread, stop))) if awaited.contains(&thread.tid()) => {
                    self.park_safely(thread, stop);
                }
                Ok(Some(event)) => self.postponed.push(event),
                Ok(None) => {}
                Err(_) => break,
            }
            awaited.retain(|tid| {
                let has_ended =
                    |event: &TraceeEvent| matches!(event, TraceeEvent::Ended(other, _) if other == tid);
                !self.postponed.iter().any(has_ended)
            });
        }
    }

    fn park_safely(&mut self, thread: Stopped, stop: Stop) {
        match stop {
            Stop::Breakpoint if let Some((registers, _)) = self.our_breakpoint(&thread) => {
                thread.set_registers(registers);
                trap_guard::repair(&mut self.family, self.setting.tracer, &thread);
            }
            Stop::Signal(signal) => thread.send(signal.number),
            Stop::Birth(child, birth) => {
                self.family.add_child(thread.tid(), child, birth);
                if let Some(Some((early, stop))) = self.early.remove(&child) {
                    self.postponed.push(TraceeEvent::Stopped(early, stop));
                }
            }
            // Nothing can be run in a thread that has yet to make its call.
            Stop::Syscall
                if thread
                    .registers()
                    .is_some_and(|all| all.syscall_result().is_none()) =>
            {
                let tid = thread.tid();
                self.family.resume(thread, 0);
                return self.family.interrupt(tid);
            }
            // A trap that struck just before would otherwise come after we have let go.
            Stop::Interrupted if has_pending_trap(thread.tid()) => {
                return self.family.resume(thread, 0);
            }
            _ => {}
        }
        thread.hide_interruption();
        self.family.park(thread);
    }

    /// Stops tracing the first process, and takes every breakpoint out of it.
    pub(super) fn detach_root(&mut self) {
        let root = self.family.root;
        let tids = self.family.tids_in(root);
        self.stop_threads(&tids);
        self.family.stop_sharing_core();
        self.family.space(root).clear_all(Owners::ALL);
        for tid in tids {
            if let Some(thread) = self.family.take_parked(tid) {
                thread.detach();
                if tid != root {
                    self.family.remove(tid);
                }
            }
        }
    }

    /// Gives the process if it could be left stopped. The trial's other processes stay traced and
    /// stopped, which makes them die with us.
    pub(super) fn leave_for_debugger(&mut self) -> Option<Pid> {
        let root = self.family.root;
        if !self.setting.traced || !self.family.threads.contains_key(&root) {
            return None;
        }
        self.stop_threads(&self.family.threads.keys().copied().collect_vec());
        let _ = kill(root, Signal::SIGSTOP);
        self.detach_root();
        Some(root)
    }

    /// Ends whatever is left of the trial, with the one signal that no handler can turn into a hang.
    pub(super) fn kill_all(&mut self) {
        for event in std::mem::take(&mut self.postponed) {
            self.on_event_while_killing(event);
        }
        self.early.retain(|_, stop| stop.is_some());
        let is_cut_short = !self.family.processes.is_empty();
        for &tid in self.family.processes.keys().chain(self.early.keys()) {
            let _ = kill(tid, Signal::SIGKILL);
        }
        if !self.setting.traced {
            let _ = killpg(self.family.root, Signal::SIGKILL);
        }
        let give_up = Instant::now() + LONGEST_WAIT;
        while !(self.family.threads.is_empty() && self.early.is_empty()) && Instant::now() < give_up
        {
            match self.setting.tracer.next_event() {
                Ok(Some(event)) => self.on_event_while_killing(event),
                Ok(None) => {}
                Err(_) => break,
            }
        }
        if let Some(segments) = self.observers.segments.as_mut().filter(|_| is_cut_short) {
            segments.remove();
        }
    }

    fn on_event_while_killing(&mut self, event: TraceeEvent) {
        match event {
            TraceeEvent::Ended(tid, _) => {
                if let Some(client) = &mut self.setting.client {
                    client.note_end(tid);
                }
                self.family.remove(tid);
                self.early.remove(&tid);
            }
            TraceeEvent::Stopped(thread, stop) => {
                let _ = kill(thread.tid(), Signal::SIGKILL);
                if !self.family.threads.contains_key(&thread.tid()) {
                    self.early.insert(thread.tid(), Some((thread, stop)));
                }
            }
        }
    }
}

fn has_pending_trap(tid: Pid) -> bool {
    let trap = signal_bit(libc::SIGTRAP);
    inspect::status(tid).is_some_and(|status| status.sigpnd & !status.sigblk & trap != 0)
}
