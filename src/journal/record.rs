//! A copy of the journal, for the checks and the reports to read at leisure.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use regtest_fwd::Role;

use super::{Journal, Manifest, Stage};
use crate::embedded::abi::{Api, OPS};
use crate::finding::{Activity, Span};
use crate::scenario::{Actor, Call, Plan};

#[derive(Debug, Clone)]
pub struct Record {
    pub stage: Stage,
    /// The calls that began, thread by thread.
    pub calls: Vec<CallRecord>,
    pub tids: Vec<i32>,
    pub registrations: Vec<Registration>,
    /// The calls that the probe saw, by [`crate::embedded::abi::Op`].
    pub seen: [u64; OPS],
    pub joined_sdk: bool,
    pub races: u32,
    pub stayed_loaded: u64,
    pub exit_tid: i32,
    pub child_pid: i32,
    pub child_status: i32,
}

#[derive(Debug, Clone, Copy)]
pub struct CallRecord {
    pub call: Call,
    pub started: u64,
    pub ended: Option<u64>,
    /// Meaningless until the call has ended, and for a `void` function.
    pub result: i32,
}

#[derive(Debug, Clone, Copy)]
pub struct Registration {
    pub role: Role,
    pub tid: i32,
    pub table: usize,
    pub instance: u64,
    pub started: u64,
    pub ended: u64,
}

impl Journal {
    pub fn record(&self, plan: &Plan) -> Record {
        let calls = plan
            .calls
            .iter()
            .zip(&self.slots)
            .filter_map(|(&call, slot)| {
                let ended = Some(slot.ended.load(Acquire)).filter(|&time| time > 0);
                let started = Some(slot.started.load(Relaxed)).filter(|&time| time > 0)?;
                Some(CallRecord {
                    call,
                    started,
                    ended,
                    result: slot.result.load(Relaxed),
                })
            });
        let roles = [
            (Api::Hip, Role::Hip),
            (Api::Hsa, Role::Hsa),
            (Api::Roctx, Role::Roctx),
            (Api::Cuda, Role::Cuda),
            (Api::Nvtx, Role::Nvtx),
        ];
        let registrations = self.counts.registrations.iter().filter_map(|entry| {
            let api = entry.api.load(Acquire);
            Some(Registration {
                role: roles.iter().find(|&&(known, _)| known as u32 == api)?.1,
                tid: entry.tid.load(Relaxed),
                table: entry.table.load(Relaxed),
                instance: entry.instance.load(Relaxed),
                started: entry.started.load(Relaxed),
                ended: entry.ended.load(Relaxed),
            })
        });
        Record {
            stage: self.stage(),
            calls: calls.collect(),
            tids: self.tids[..plan.threads]
                .iter()
                .map(|tid| tid.load(Relaxed))
                .collect(),
            registrations: registrations.collect(),
            seen: self
                .counts
                .calls
                .each_ref()
                .map(|count| count.load(Relaxed)),
            joined_sdk: self.counts.joined_sdk.load(Relaxed),
            races: self.races.load(Relaxed),
            stayed_loaded: self.stayed_loaded.load(Relaxed),
            exit_tid: self.exit_tid.load(Relaxed),
            child_pid: self.child_pid.load(Relaxed),
            child_status: self.child_status.load(Relaxed),
        }
    }
}

impl Record {
    /// Which racing thread `tid` is. The child of a fork carries on as thread-0.
    pub fn racer(&self, tid: i32) -> Option<usize> {
        let forked = (tid == self.child_pid).then_some(0);
        self.tids
            .iter()
            .position(|&racer| racer == tid)
            .or(forked)
            .filter(|_| tid != 0)
    }

    pub fn finished_calls(&self) -> impl Iterator<Item = &CallRecord> {
        self.calls.iter().filter(|call| call.ended.is_some())
    }

    pub fn unfinished_calls(&self) -> impl Iterator<Item = &CallRecord> {
        self.calls.iter().filter(|call| call.ended.is_none())
    }

    /// The calls and registrations of the last race.
    pub fn timeline(&self, manifest: &Manifest) -> Vec<Span> {
        let calls = self.calls.iter().filter_map(|record| {
            let step = manifest.steps.get(record.call.step)?.as_ref()?;
            Some(Span {
                thread: Actor::Racer(record.call.thread).to_string(),
                activity: Activity::Call,
                name: step.symbol.clone(),
                started: record.started,
                ended: record.ended,
                result: record.ended.filter(|_| !step.void).map(|_| record.result),
            })
        });
        let registrations =
            self.registrations
                .iter()
                .filter(|_| self.races == 0)
                .map(|registration| Span {
                    thread: self
                        .racer(registration.tid)
                        .map_or_else(|| "other".into(), |index| Actor::Racer(index).to_string()),
                    activity: Activity::Registration,
                    name: format!("{} registers", registration.role),
                    started: registration.started,
                    ended: Some(registration.ended),
                    result: None,
                });
        calls.chain(registrations).collect()
    }
}
