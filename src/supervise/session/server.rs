//! A trial of a server: its client runs beside it, and then it is asked to shut down.

use std::collections::BTreeSet;
use std::iter::successors;
use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::{Session, UNHURRIED};
use crate::checks::Fate;
use crate::finding::Finding;
use crate::inspect::{self, Service, Wait, signal_bit};
use crate::lapses::{self, Lapse};
use crate::supervise::force::Driver;
use crate::supervise::hang::Sample;
use crate::supervise::output::Output;
use crate::supervise::shell::{self, Shell};

/// A shell gives this plus a signal's number as the status of what that signal has ended.
const BY_SIGNAL: i32 = 128;

pub struct Client {
    shell: Shell,
    stage: ClientStage,
    /// 0 as well if it never reached the server, and so says nothing of that.
    status: i32,
}

enum ClientStage {
    Running,
    /// It has ended, and no thread of the server has been held since this time.
    Done(Instant),
    /// These processes have been sent SIGTERM, and have yet to end.
    ShuttingDown(BTreeSet<Pid>),
}

impl Client {
    pub fn new(shell: Shell) -> Self {
        Self {
            shell,
            stage: ClientStage::Running,
            status: 0,
        }
    }

    pub(super) fn drain(&mut self) {
        self.shell.output.drain();
    }

    /// Says whether the child that has been reaped is the client. Whatever that has left running ends with it.
    pub(super) fn note_end(&mut self, child: Pid) -> bool {
        let is_own = self.shell.child.is_ours && child == self.shell.child.pid;
        if is_own {
            self.shell.child.is_ours = false;
            let _ = killpg(child, Signal::SIGKILL);
        }
        is_own
    }

    pub(super) fn failure(mut self) -> Result<Option<(Finding, Output)>> {
        shell::failure_of("client", self.status, self.shell.output.take())
    }
}

impl Drop for Client {
    /// A `Child` would wait for any child, and so take away the events of a process that trials are forked from.
    fn drop(&mut self) {
        let child = &mut self.shell.child;
        if std::mem::take(&mut child.is_ours)
            && waitpid(child.pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
        {
            let _ = killpg(child.pid, Signal::SIGKILL);
            while waitpid(child.pid, None) == Err(nix::errno::Errno::EINTR) {}
        }
    }
}

fn handles_sigterm(process: Pid) -> bool {
    inspect::status(process)
        .is_some_and(|status| (status.sigcgt | status.sigblk) & signal_bit(libc::SIGTERM) != 0)
}

impl Session<'_> {
    fn client_stage(&self) -> Option<&ClientStage> {
        Some(&self.setting.client.as_ref()?.stage)
    }

    /// Whether a SIGTERM is yet to come, which may end any wait.
    pub(super) fn is_serving(&self) -> bool {
        matches!(
            self.client_stage(),
            Some(ClientStage::Running | ClientStage::Done(_))
        )
    }

    pub(super) fn is_shutting_down(&self) -> bool {
        matches!(self.client_stage(), Some(ClientStage::ShuttingDown(_)))
    }

    pub(super) fn on_end_of_client(&mut self, wait_status: i32) -> Option<Fate> {
        let has_served = match self.setting.traced {
            true => !self.family.awaits_connection,
            false => inspect::descendants(self.family.root)
                .into_iter()
                .any(|process| inspect::service(process).is_some()),
        };
        // A server that has ended well has not kept the client out.
        let has_served = has_served || !self.setting.traced && self.family.processes.is_empty();
        let status = match Fate::from_wait_status(wait_status) {
            Fate::Exited(status) => status,
            _ => BY_SIGNAL + libc::WTERMSIG(wait_status),
        };
        let client = self.setting.client.as_mut()?;
        client.stage = ClientStage::Done(Instant::now());
        if has_served || shell::CANNOT_RUN.contains(&status) {
            client.status = status;
        } else {
            lapses::note(Lapse::NoConnection);
        }
        self.shut_down_if_due()
    }

    /// A server with no handler for SIGTERM would take unfinished work with it, and whatever that shows.
    pub(super) fn shut_down_if_due(&mut self) -> Option<Fate> {
        let &ClientStage::Done(mut since) = self.client_stage()? else {
            return None;
        };
        let driver = self.observers.driver.as_ref();
        if driver.is_some_and(Driver::holds_anybody_back) {
            since = Instant::now();
        }
        let is_at_work = |tid: &Pid| self.family.wait_of(*tid) == Wait::Running;
        let has_work = since.elapsed() < UNHURRIED && self.family.threads.keys().any(is_at_work);
        if has_work && !self.family.processes.keys().copied().any(handles_sigterm) {
            self.setting.client.as_mut()?.stage = ClientStage::Done(since);
            return None;
        }
        self.ask_to_end(BTreeSet::new())
    }

    /// Sends SIGTERM to each process that has no ancestor which could pass it on. `awaited` have had theirs.
    fn ask_to_end(&mut self, mut awaited: BTreeSet<Pid>) -> Option<Fate> {
        let processes = &self.family.processes;
        let parent = |&process: &Pid| {
            inspect::parent_of(process).filter(|parent| processes.contains_key(parent))
        };
        let ancestors = |process: &Pid| successors(parent(process), parent).collect_vec();
        let due = processes.keys().filter(|process| {
            !awaited.contains(process) && !ancestors(process).into_iter().any(handles_sigterm)
        });
        // Children go first, or they might take their parent's death for a failure.
        for &process in
            due.sorted_by_cached_key(|process| std::cmp::Reverse(ancestors(process).len()))
        {
            let _ = match self.setting.traced || handles_sigterm(process) {
                true => kill(process, Signal::SIGTERM),
                false => killpg(process, Signal::SIGTERM),
            };
            awaited.insert(process);
        }
        self.detector.note_progress();
        let is_over = awaited.is_empty();
        self.setting.client.as_mut()?.stage = ClientStage::ShuttingDown(awaited);
        is_over.then_some(Fate::Exited(0))
    }

    /// Gives the trial's fate, if the end of this thread or process settles it.
    pub(super) fn on_end_in_server(&mut self, tid: Pid, fate: Fate) -> Option<Fate> {
        let is_root = tid == self.family.root;
        let ClientStage::ShuttingDown(awaited) = &mut self.setting.client.as_mut()?.stage else {
            // One that exits with 0 may have been told to by the client, or have left a daemon.
            let failure = Some(fate).filter(|fate| is_root && *fate != Fate::Exited(0));
            return failure.or_else(|| self.end_if_server_is_gone());
        };
        awaited.remove(&tid).then_some(())?;
        match fate {
            Fate::Exited(0) => awaited.is_empty().then_some(fate),
            Fate::Exited(status) if status != BY_SIGNAL + libc::SIGTERM => Some(fate),
            Fate::Killed(signal, _) if signal != libc::SIGTERM => Some(fate),
            // It may have been only a wrapper.
            _ => {
                let others = std::mem::take(awaited);
                self.ask_to_end(others)
            }
        }
    }

    /// The client's status still counts, unless it is waiting for a server that it has never reached.
    fn end_if_server_is_gone(&mut self) -> Option<Fate> {
        if !self.family.processes.is_empty() {
            return None;
        }
        if self.setting.traced && self.family.awaits_connection {
            lapses::note(Lapse::NoConnection);
            return Some(Fate::Exited(0));
        }
        self.shut_down_if_due()
    }

    /// Whether a trial that has stalled only waits for somebody to connect. Ranks listen for each other.
    pub(super) fn is_idle_server(&self, samples: &[Sample]) -> bool {
        let lineage = &self.family.lineage;
        let services = samples
            .iter()
            .map(|sample| sample.process)
            .dedup()
            .filter_map(inspect::service);
        self.setting.call_test.is_none()
            && !self.is_shutting_down()
            && samples.iter().all(|sample| sample.blocker.is_none())
            && !lineage
                .threads()
                .any(|thread| lineage.actor(thread).is_in_rank())
            && services.max() == Some(Service::Listening)
    }
}
