//! A copy of the journal, for the checks and the reports to read at leisure.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use regtest_fwd::Role;

use super::{Journal, Manifest, Stage, ToolsSeen, role_bit, test_thread_among};
use crate::embedded::abi::{Api, MAX_REGISTRATIONS, OPS};
use crate::finding::{Activity, Span};
use crate::scenario::{Actor, Call, Plan};
use crate::startup::{History, ProcessHistory, StartupEvent};

/// From inside, a thread that is no test thread has no name.
const OTHER_THREAD: &str = "another thread";

#[derive(Debug, Clone, Default)]
pub struct Record {
    pub stage: Stage,
    /// The calls that began, thread by thread.
    pub calls: Vec<CallRecord>,
    /// One for each of the scenario's checks that began: its result, once it has returned.
    pub checks: Vec<Option<i64>>,
    pub tids: Vec<i32>,
    pub registrations: Vec<SeenRegistration>,
    /// The journal had no room for the later ones.
    pub has_more_registrations: bool,
    /// What the trial saw of its own registrations, or the fuller account of a supervisor.
    pub history: History,
    /// The calls that the probe saw, by [`crate::embedded::abi::Op`].
    pub seen: [u64; OPS],
    pub joined_sdk: bool,
    pub finished_cycles: u32,
    /// Whether the barrier between two stages had to give way.
    pub stage_lifted: bool,
    pub stayed_loaded: u64,
    pub exit_tid: i32,
    pub during_at: u64,
    pub child_pid: i32,
    pub child_status: i32,
    pub tools: ToolsSeen,
    /// The roles whose hook a library took for itself, so that the probe missed some or all of them.
    pub hooks_ceded: Vec<Role>,
    /// The summary line of a sanitizer's first report.
    pub sanitizer: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct CallRecord {
    pub call: Call,
    pub started: u64,
    pub ended: Option<u64>,
    /// Meaningless until the call has ended, and for a `void` function.
    pub result: i64,
}

impl CallRecord {
    /// How long it took; 0 until it has ended.
    pub fn nanoseconds(&self) -> u64 {
        self.ended.unwrap_or_default().saturating_sub(self.started)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct SeenRegistration {
    pub role: Role,
    pub tid: i32,
    pub table: usize,
    pub instance: u64,
    pub started: u64,
    pub ended: u64,
}

const ROLES: [(Api, Role); 5] = [
    (Api::Hip, Role::Hip),
    (Api::Hsa, Role::Hsa),
    (Api::Roctx, Role::Roctx),
    (Api::Cuda, Role::Cuda),
    (Api::Nvtx, Role::Nvtx),
];

impl Journal {
    pub fn record(&self, plan: &Plan) -> Record {
        // Other threads may still run. Read first, this names a thread whose call is in the copy.
        let exit_tid = self.exit_tid.load(Acquire);
        let ceded = self.hooks_ceded.load(Relaxed);
        let roles = Role::ALL.iter().copied();
        let sanitizer = self.sanitizer.read_bytes();
        let mut record = Record {
            history: History::default(),
            stage: self.stage(),
            calls: self.calls(plan),
            checks: self.check_results(),
            tids: self.tids[..plan.threads]
                .iter()
                .map(|tid| tid.load(Relaxed))
                .collect(),
            registrations: self.registrations(),
            has_more_registrations: self.counts.registered.load(Relaxed) > MAX_REGISTRATIONS,
            seen: self
                .counts
                .calls
                .each_ref()
                .map(|count| count.load(Relaxed)),
            joined_sdk: self.counts.joined_sdk.load(Relaxed),
            during_at: self.during_at.load(Relaxed),
            finished_cycles: self.finished_cycles.load(Relaxed),
            stage_lifted: self.stage_lifted.load(Relaxed),
            stayed_loaded: self.stayed_loaded.load(Relaxed),
            exit_tid,
            child_pid: self.child_pid.load(Relaxed),
            child_status: self.child_status.load(Relaxed),
            tools: self.tools.read(),
            hooks_ceded: roles.filter(|&role| ceded & role_bit(role) != 0).collect(),
            sanitizer: sanitizer.map(|line| String::from_utf8_lossy(&line).into_owned()),
        };
        let events = self.offers.read();
        if !events.is_empty() {
            let process = ProcessHistory {
                events,
                ..ProcessHistory::default()
            };
            record.set_history(History {
                processes: vec![process],
            });
        }
        record
    }

    fn calls(&self, plan: &Plan) -> Vec<CallRecord> {
        let mut calls = Vec::new();
        for (&call, slot) in plan.calls.iter().zip(&self.slots) {
            let ended = slot.ended.load(Acquire);
            let started = slot.started.load(Relaxed);
            if started > 0 {
                calls.push(CallRecord {
                    call,
                    started,
                    ended: (ended > 0).then_some(ended),
                    result: slot.result.load(Relaxed),
                });
            }
        }
        calls
    }

    fn check_results(&self) -> Vec<Option<i64>> {
        let begun = self
            .checks
            .iter()
            .take_while(|slot| slot.started.load(Relaxed) > 0);
        begun
            .map(|slot| (slot.ended.load(Acquire) > 0).then(|| slot.result.load(Relaxed)))
            .collect()
    }

    pub(super) fn registrations(&self) -> Vec<SeenRegistration> {
        let mut registrations = Vec::new();
        for entry in &self.counts.registrations {
            let api = entry.api.load(Acquire);
            if let Some(&(_, role)) = ROLES.iter().find(|&&(known, _)| known as u32 == api) {
                registrations.push(SeenRegistration {
                    role,
                    tid: entry.tid.load(Relaxed),
                    table: entry.table.load(Relaxed),
                    instance: entry.instance.load(Relaxed),
                    started: entry.started.load(Relaxed),
                    ended: entry.ended.load(Relaxed),
                });
            }
        }
        registrations
    }
}

impl Record {
    /// Which test thread `tid` is.
    pub fn test_thread(&self, tid: i32) -> Option<usize> {
        test_thread_among(self.tids.iter().copied(), self.child_pid, tid)
    }

    /// Takes the history in, with the test threads under their own names.
    pub fn set_history(&mut self, mut history: History) {
        let processes = history.processes.iter_mut();
        for event in processes.flat_map(|process| &mut process.events) {
            if let Some(test_thread) = self.test_thread(event.tid) {
                event.thread = Actor::TestThread(test_thread).to_string();
            } else if event.thread.is_empty() {
                event.thread = OTHER_THREAD.into();
            }
        }
        self.history = history;
    }

    pub fn finished_calls(&self) -> impl Iterator<Item = &CallRecord> {
        self.calls.iter().filter(|call| call.ended.is_some())
    }

    pub fn unfinished_calls(&self) -> impl Iterator<Item = &CallRecord> {
        self.calls.iter().filter(|call| call.ended.is_none())
    }

    /// The calls and registrations of the last cycle.
    pub fn timeline(&self, manifest: &Manifest) -> Vec<Span> {
        let mut spans = Vec::new();
        for record in &self.calls {
            let Some(Some(step)) = manifest.steps.get(record.call.step) else {
                continue;
            };
            let has_result = record.ended.is_some() && !step.void;
            spans.push(Span {
                thread: Actor::TestThread(record.call.thread).to_string(),
                activity: Activity::Call,
                name: step.symbol.clone(),
                started: record.started,
                ended: record.ended,
                result: has_result.then_some(record.result),
                has_failed: false,
            });
        }
        // The probe records only the first cycle.
        if self.finished_cycles > 0 {
            return spans;
        }
        let offers = self
            .history
            .events()
            .filter(|event| event.registers().is_some());
        spans.extend(offers.clone().map(StartupEvent::span));
        for registration in &self.registrations {
            if offers
                .clone()
                .any(|offer| offer.registers() == Some(registration.role.name()))
            {
                continue;
            }
            let thread = match self.test_thread(registration.tid) {
                Some(index) => Actor::TestThread(index).to_string(),
                None => OTHER_THREAD.into(),
            };
            spans.push(Span {
                thread,
                activity: Activity::Registration,
                name: format!("{} registers", registration.role),
                started: registration.started,
                ended: Some(registration.ended),
                result: None,
                has_failed: false,
            });
        }
        spans
    }
}
