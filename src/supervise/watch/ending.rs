//! How a watched trial ends: fatal signals, the last stacks, and leaving nothing behind.

use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::Watch;
use crate::checks::{Fate, Scene};
use crate::elf;
use crate::journal::Stage;
use crate::supervise::process::{Event, next_event};
use crate::supervise::stacks::{self, RawStack};
use crate::supervise::threads::State;
use crate::supervise::waiting::{self, Wait};
use crate::trial::fatal;

/// A thread that is stuck in a driver answers to no signal, and must not stall us.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

impl Watch<'_> {
    pub(super) fn on_signal(&mut self, tid: Pid, process: Pid, number: i32) -> Option<Fate> {
        self.vigil.stop_stepping();
        if let Some(signal) = fatal::SIGNALS
            .iter()
            .find(|&&signal| signal as i32 == number)
        {
            let info = ptrace::getsiginfo(tid).ok()?;
            let is_fault = info.si_code > 0;
            // A crash handler raises the signal again, far from where it first struck.
            let is_raised_again = !is_fault
                && self.incident.as_ref().is_some_and(|(scene, stack)| {
                    scene.tid == tid.as_raw() && stack.state.starts_with(signal.as_str())
                });
            if !is_raised_again {
                // SAFETY: the kernel sets the address for these signals when it sends them itself.
                let address = (is_fault && matches!(signal, Signal::SIGSEGV | Signal::SIGBUS))
                    .then(|| unsafe { info.si_addr() });
                self.note_incident(
                    tid,
                    format!(
                        "{signal}{}",
                        address.map_or(String::new(), |address| format!(" at address {address:?}"))
                    ),
                );
            }
            let survives = waiting::status(tid)
                .is_some_and(|status| (status.sigcgt | status.sigign) & 1 << (number - 1) != 0);
            if !survives && Some(process) == self.root {
                return Some(Fate::Killed(number, self.incident.as_ref()?.0.clone()));
            }
        }
        self.threads.deliver(tid, number);
        None
    }

    pub(super) fn note_incident(&mut self, tid: Pid, what: String) {
        let stack = RawStack::take(tid, &elf::mapped(tid), self.name_of(tid), what);
        let function = stack
            .culprit()
            .map(|(module, offset)| module.function_name(offset));
        self.incident = Some((
            Scene {
                tid: tid.as_raw(),
                function,
            },
            stack,
        ));
    }

    /// Takes the stacks that the fate calls for. Gives the process if it was left for a debugger.
    pub(super) fn wrap_up(&mut self, fate: &Fate) -> Option<Pid> {
        let root = self
            .root
            .filter(|root| self.process.traced && self.threads.0.contains_key(root));
        match fate {
            Fate::Stuck(_) | Fate::TimedOut(_) if root.is_some() => self.take_all_stacks(),
            _ => self
                .stacks
                .extend(self.incident.take().map(|(_, stack)| stack)),
        }
        let root = root.filter(|_| (self.should_stop)(fate))?;
        self.stop_all();
        self.director
            .iter_mut()
            .flat_map(|director| &mut director.breakpoints)
            .for_each(|breakpoints| breakpoints.clear_all());
        // Other processes of the trial stay traced and stopped, which makes them die with us.
        let _ = kill(root, Signal::SIGSTOP);
        self.threads
            .0
            .iter()
            .filter(|(_, thread)| thread.process == root)
            .for_each(|(&tid, _)| _ = ptrace::detach(tid, None));
        Some(root)
    }

    fn take_all_stacks(&mut self) {
        let samples = self.sample();
        self.stop_all();
        let record = self.journal.record(self.plan);
        let by_process = self
            .threads
            .0
            .iter()
            .map(|(&tid, thread)| (thread.process, tid))
            .into_group_map();
        let mut stacks = Vec::new();
        for tids in by_process.into_values() {
            let modules = tids
                .iter()
                .map(|&tid| elf::mapped(tid))
                .find(|modules| !modules.is_empty())
                .unwrap_or_default();
            for tid in tids {
                let actor = self.threads.0[&tid].actor;
                let racer = record.racer(tid.as_raw());
                let is_calling = record
                    .unfinished_calls()
                    .any(|record| Some(record.call.thread) == racer);
                let wait = samples
                    .iter()
                    .find(|sample| sample.0 == tid)
                    .map(|sample| sample.2);
                let is_ours = record.stage == Stage::Racing
                    && !is_calling
                    && (racer.is_some() || Some(tid) == self.root);
                let state = match wait {
                    Some(wait)
                        if !is_ours
                            || wait.mutex_owner(tid).is_some()
                            || !matches!(wait, Wait::Futex { .. }) =>
                    {
                        stacks::describe(tid, wait, &modules, |owner| self.name_of(owner))
                    }
                    None if is_calling || self.scenario.is_command() => "running".into(),
                    _ => "waits in regtest for the other threads".into(),
                };
                stacks.push((
                    (!is_calling, actor.is_none(), actor),
                    RawStack::take(tid, &modules, self.name_of(tid), state),
                ));
            }
        }
        self.stacks = stacks
            .into_iter()
            .sorted_by_key(|&(order, _)| order)
            .map(|(_, stack)| stack)
            .collect();
    }

    fn stop_all(&mut self) {
        let alive: Vec<Pid> = self
            .threads
            .moving()
            .map(|(tid, _)| tid)
            .filter(|&tid| Wait::of(tid) != Wait::Gone)
            .collect();
        alive.iter().for_each(|&tid| self.threads.interrupt(tid));
        let is_moving = |watch: &Self| watch.threads.moving().any(|(tid, _)| alive.contains(&tid));
        self.drain_events(is_moving, |watch, tid| {
            watch.threads.set(tid, State::Stopped)
        });
    }

    /// Ends whatever is left of the trial, with the one signal that no handler can turn into a hang.
    pub(super) fn kill_all(&mut self) {
        if self.root.is_none() {
            // The server is in the middle of a fork, so it cannot be used again.
            self.process.is_server = false;
        }
        let processes = self
            .threads
            .0
            .values()
            .map(|thread| thread.process)
            .chain(self.early.iter().copied())
            .unique();
        processes.for_each(|process| _ = kill(process, Signal::SIGKILL));
        if !self.process.traced {
            let _ = killpg(self.process.pid, Signal::SIGKILL);
        }
        self.drain_events(
            |watch| !watch.threads.0.is_empty(),
            |_, tid| _ = kill(tid, Signal::SIGKILL),
        );
        self.process.is_ours &= self.process.is_server;
    }

    fn drain_events(
        &mut self,
        is_waiting: impl Fn(&Self) -> bool,
        on_stop: impl Fn(&mut Self, Pid),
    ) {
        let give_up = Instant::now() + LONGEST_WAIT;
        while is_waiting(self) && Instant::now() < give_up {
            match next_event() {
                Ok(Some((tid, Event::Ended(_)))) => _ = self.threads.0.remove(&tid),
                Ok(Some((tid, _))) => on_stop(self, tid),
                Ok(None) => {}
                Err(_) => break,
            }
        }
    }
}
