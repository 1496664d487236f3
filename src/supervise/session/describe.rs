//! Names a trial's threads, and says where each is stuck.

use std::collections::BTreeMap;

use itertools::Itertools;
use nix::unistd::Pid;

use super::Session;
use super::signals::program_of;
use crate::checks::{Hang, Proof};
use crate::inspect::Wait;
use crate::journal::Stage;
use crate::supervise::hang::{Sample, Suspects};
use crate::supervise::python;
use crate::supervise::stacks::{RawStack, ThreadStack, Waiting};
use crate::supervise::wait_reason::{WaitReason, Waiter};

/// With many threads, most wait behind the same few.
const MOST_LINKS: usize = 5;

struct Stuck {
    tid: Pid,
    stack: RawStack,
    /// `None` for one that waits in regtest.
    reason: Option<WaitReason>,
    is_blocked: bool,
}

/// Whether the holder of what it waits for waits in turn, and so on, until that leads back to it.
fn waits_for_itself(stuck: &Stuck, all: &[Stuck]) -> bool {
    let holder_of = |waiter: &Stuck| {
        let holder = waiter.reason.as_ref()?.holder?;
        all.iter().find(|other| other.tid == holder)
    };
    let holders = std::iter::successors(holder_of(stuck), |holder| holder_of(holder));
    holders
        .take(all.len())
        .any(|holder| holder.tid == stuck.tid)
}

fn places_of<'a>(threads: impl Iterator<Item = &'a Stuck>) -> Vec<String> {
    let places = threads.filter_map(|stuck| stuck.stack.outside_mpi().culprit_id());
    places.sorted().dedup().collect()
}

impl Session<'_> {
    /// Which test thread a thread is, as it has told the journal.
    fn test_thread(&self, tid: Pid) -> Option<usize> {
        let call_test = self.setting.call_test?;
        call_test.journal.test_thread(call_test.plan, tid.as_raw())
    }

    pub(super) fn name_of(&self, tid: Pid) -> String {
        if Some(tid) == self.forked_child() {
            return "thread-0 (the forked child)".into();
        }
        let mut lineage = self.family.lineage.clone();
        for (&other, thread) in &self.family.threads {
            if let Some(test_thread) = self
                .test_thread(other)
                .filter(|_| thread.process == self.family.root)
            {
                lineage.identify(thread.id, test_thread);
            }
        }
        match (self.family.threads.get(&tid), self.test_thread(tid)) {
            (Some(thread), _) if thread.process == self.family.root => {
                lineage.actor(thread.id).to_string()
            }
            (Some(thread), _) => format!(
                "{} (in process {}, {})",
                lineage.actor(thread.id),
                thread.process,
                program_of(tid)
            ),
            (None, Some(test_thread)) => format!("thread-{test_thread}, which has ended"),
            (None, None) => "a thread that has ended".into(),
        }
    }

    pub(super) fn label(&self, tid: Pid, state: String, stack: RawStack) -> ThreadStack {
        ThreadStack {
            thread: self.name_of(tid),
            test_thread: self.test_thread(tid),
            state,
            stack,
            waiting: None,
        }
    }

    /// Stops every thread and takes its stack.
    pub(super) fn describe_hang(&mut self, suspects: &Suspects, samples: &[Sample]) -> Hang {
        let mut threads = Vec::new();
        if self.setting.traced {
            self.stop_threads(&self.family.threads.keys().copied().collect_vec());
            threads = self.take_all_stacks(samples);
        }
        threads.sort_by_key(|stuck| {
            (
                !self.is_at_work(stuck.tid),
                self.test_thread(stuck.tid).unwrap_or(usize::MAX),
            )
        });
        // Idle helpers come and go, and a thread that runs is somewhere else each time.
        let is_telling = |stuck: &&Stuck| {
            stuck.is_blocked
                && suspects.threads.contains(&stuck.tid)
                && (suspects.proof == Proof::Cycle || self.is_at_work(stuck.tid))
        };
        let telling: Vec<&Stuck> = threads.iter().filter(is_telling).collect();
        let circle = places_of(
            threads
                .iter()
                .filter(|stuck| waits_for_itself(stuck, &threads)),
        );
        let hang = Hang {
            proof: suspects.proof,
            is_circle: !circle.is_empty(),
            places: if circle.is_empty() {
                places_of(telling.iter().copied())
            } else {
                circle
            },
        };
        let shutdown = self
            .is_shutting_down()
            .then(|| "The server has not ended after SIGTERM.".to_owned());
        let sentences = shutdown
            .into_iter()
            .chain(self.chain_in_words(telling, &threads));
        self.hang_cause = sentences.reduce(|first, second| format!("{first} {second}"));
        for Stuck {
            tid, stack, reason, ..
        } in threads
        {
            let sample = samples.iter().find(|sample| sample.tid == tid);
            let waiting = sample.map(|sample| Waiting {
                tid: tid.as_raw(),
                process: sample.process.as_raw(),
                needs_sibling: matches!(
                    sample.wait,
                    Wait::Futex {
                        is_shared: false,
                        ..
                    }
                ),
                holder: reason
                    .as_ref()
                    .and_then(|found| found.holder)
                    .map(Pid::as_raw),
            });
            let state = reason.map_or("waits in regtest for the other threads".into(), |found| {
                found.text
            });
            self.stacks.push(ThreadStack {
                waiting,
                ..self.label(tid, state, stack)
            });
        }
        hang
    }

    /// Who waits for whom, from the threads in `chain` to wherever that leads.
    fn chain_in_words<'t>(
        &self,
        mut chain: Vec<&'t Stuck>,
        threads: &'t [Stuck],
    ) -> Option<String> {
        chain.retain(|stuck| stuck.reason.as_ref().is_some_and(|found| found.is_named));
        let mut links = Vec::new();
        while let Some(&stuck) = chain.get(links.len()).filter(|_| links.len() < MOST_LINKS) {
            let mut link = self.name_of(stuck.tid);
            if let Some(place) = stuck.stack.outside_mpi().whereabouts() {
                link += &format!(" ({place})");
            }
            let reason = stuck.reason.as_ref();
            links.push(format!(
                "{link} {}",
                reason.map_or("has returned", |found| &found.text)
            ));
            let holder = reason.and_then(|found| found.holder);
            if chain.iter().all(|known| Some(known.tid) != holder) {
                let next = threads.iter().find(|other| Some(other.tid) == holder);
                chain.splice(links.len()..links.len(), next);
            }
        }
        (!links.is_empty()).then(|| links.join("; ") + ".")
    }

    /// Whether the trial is waiting for this thread, as it is not for a library's helper.
    fn is_at_work(&self, tid: Pid) -> bool {
        let Some(call_test) = self.setting.call_test else {
            return true;
        };
        let record = call_test.journal.record(call_test.plan);
        match self.test_thread(tid) {
            Some(test_thread) => record
                .unfinished_calls()
                .any(|open| open.call.thread == test_thread),
            None => tid == self.family.root && record.stage != Stage::Calling,
        }
    }

    fn take_all_stacks(&self, samples: &[Sample]) -> Vec<Stuck> {
        let mut by_process: BTreeMap<Pid, Vec<_>> = BTreeMap::new();
        for thread in self.family.threads.values() {
            by_process
                .entry(thread.process)
                .or_default()
                .extend(thread.parked());
        }
        let name = |tid: Pid| {
            let is_known =
                self.family.threads.contains_key(&tid) || self.test_thread(tid).is_some();
            is_known.then(|| self.name_of(tid))
        };
        let (mut found, processes) = (
            Vec::new(),
            self.family.processes.keys().copied().collect_vec(),
        );
        by_process.retain(|_, threads| !threads.is_empty());
        for (&process, threads) in &by_process {
            let space = self.family.current_view(threads[0].tid());
            let python = python::threads(process, &space);
            let gil_holder = threads.iter().find_map(|thread| {
                let has_gil = python::find(&python, &thread.registers()?)?.has_gil;
                has_gil.then_some(thread.tid())
            });
            let stacks = threads
                .iter()
                .map(|thread| RawStack::take_with(thread, &space, &python))
                .collect_vec();
            let all = threads
                .iter()
                .map(|thread| thread.tid())
                .zip(&stacks)
                .collect_vec();
            let handles = threads
                .iter()
                .filter_map(|thread| Some((thread.tid(), thread.registers()?.thread_pointer())));
            let handles = handles.collect_vec();
            for &(tid, stack) in &all {
                let joins_test_threads = tid == self.family.root && !self.is_at_work(tid);
                let sample = samples
                    .iter()
                    .find(|sample| sample.tid == tid && !joins_test_threads);
                let waiter = sample.map(|sample| Waiter {
                    tid,
                    wait: sample.wait,
                    space: &space,
                    stack,
                    gil_holder,
                    handles: &handles,
                    processes: &processes,
                });
                found.push(Stuck {
                    tid,
                    stack: stack.clone(),
                    is_blocked: waiter.as_ref().is_some_and(Waiter::is_blocked),
                    reason: waiter.map(|waiter| waiter.reason(&all, name)),
                });
            }
        }
        found
    }
}
