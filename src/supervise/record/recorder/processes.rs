//! Records what processes do to files and to the memory that they share, and what orders them.

use std::sync::Arc;

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;
use nix::unistd::Pid;

use super::{RecordedProcess, Recorder};
use crate::elf::Purpose;
use crate::file_call::FileCall;
use crate::scenario::Place;
use crate::supervise::calls::{self, FileUse, KnownWords, SystemCall};
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::observer::{Hit, Reaction};
use crate::supervise::record::file_gaps::FileGaps;
use crate::supervise::record::files::{self, Files};
use crate::supervise::record::hidden::HiddenWrites;
use crate::supervise::record::sharing::Sharing;
use crate::supervise::record::{BlindSpot, Deed, Site, Visit, What};
use crate::supervise::stacks::RawStack;

/// A trace has this many of a thread's calls of one kind on one file.
const MOST_CALLS: u32 = 8;

/// A system call whose result matters.
enum Pending {
    /// With the position of its visit.
    File(Box<FileUse>, usize),
    Receive(usize),
    /// For a child that it names, or for its only one.
    Wait,
    Mapping(RawStack),
}

#[derive(Default)]
pub struct Processes {
    files: Files,
    gaps: FileGaps,
    sharing: Sharing,
    /// How often each thread has made a call on each file, since the last hold caught its thread.
    calls: FnvHashMap<(ThreadId, FileCall), FnvHashMap<String, u32>>,
    pending: FnvHashMap<ThreadId, Pending>,
    pipes: FnvHashMap<String, usize>,
    /// Those that each process has not waited for.
    children: FnvHashMap<Pid, FnvHashSet<Pid>>,
    /// The threads whose last visit touched shared memory.
    just_sharing: FnvHashSet<ThreadId>,
}

impl Processes {
    pub fn restart_counts(&mut self) {
        self.calls.clear();
    }

    pub fn forget(&mut self, process: Pid) {
        self.sharing.forget(process);
    }

    /// Leaves a visit to an instruction only what it does to shared memory. Says whether the trace needs it.
    pub fn sift(&mut self, hit: &Hit, visit: &mut Visit) -> bool {
        let shared = visit
            .touches
            .iter()
            .filter_map(|touch| self.sharing.translate(hit.process, touch));
        visit.touches = shared.collect();
        match visit.touches.is_empty() {
            true => self.just_sharing.remove(&hit.id),
            false => {
                self.just_sharing.insert(hit.id);
                true
            }
        }
    }

    /// Gives its visits to all files that `pattern` may mean, as a hold counts them, and to this one.
    fn count(&mut self, thread: ThreadId, file: &FileUse, pattern: &str) -> (u32, u32) {
        let counts = self.calls.entry((thread, file.request.call)).or_default();
        let own = *counts
            .entry(file.name.clone())
            .and_modify(|count| *count += 1)
            .or_insert(1);
        if pattern == file.name {
            return (own, own);
        }
        let alike = counts
            .iter()
            .filter(|(name, _)| calls::is_name_of(pattern, name));
        (alike.map(|(_, count)| count).sum(), own)
    }
}

impl Recorder<'_> {
    /// Says whether the thread has got somewhere new.
    pub(super) fn on_process_call(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        call: Option<SystemCall>,
        reaction: Reaction,
    ) -> bool {
        let (registers, processes) = (&hit.registers, &mut self.processes);
        let is_unmapping = (registers.unmapped_address())
            .is_some_and(|address| processes.sharing.has(hit.process, address));
        let mut is_new = false;
        match call {
            Some(SystemCall::File(file)) => is_new = self.on_file(family, hit, file, reaction),
            Some(SystemCall::Pipe { name, is_write }) => self.on_pipe(family, hit, name, is_write),
            _ => {
                let has_one_child = processes
                    .children
                    .get(&hit.process)
                    .is_some_and(|all| all.len() == 1);
                // Which of several ends first is a matter of timing.
                if registers
                    .waits_for_named_child()
                    .is_some_and(|is_named| is_named || has_one_child)
                {
                    processes.pending.insert(hit.id, Pending::Wait);
                }
            }
        }
        if !reaction.parks() && (is_unmapping || registers.may_change_sharing()) {
            let stack = RawStack::unwind(*registers, family.space(hit.tid), &[]);
            self.processes
                .pending
                .insert(hit.id, Pending::Mapping(stack));
        }
        is_new
    }

    fn on_file(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        file: FileUse,
        reaction: Reaction,
    ) -> bool {
        let scope = &self.recording.scope;
        let is_held = matches!(reaction, Reaction::Hold { .. });
        if reaction == Reaction::Park
            || !is_held
                && !scope
                    .choice
                    .includes_process(family.space(hit.tid).modules())
        {
            return false;
        }
        let pattern = (scope.known_words.as_ref())
            .map_or(file.name.clone(), |known| known.pattern_of(&file.name));
        let (occurrence, own) = self.processes.count(hit.id, &file, &pattern);
        if own > MOST_CALLS && !is_held {
            return false;
        }
        let place = Place {
            file: pattern,
            call: Some(file.request.call),
            ..Place::default()
        };
        let visit = Visit {
            touches: self.processes.files.touches(hit.process, hit.tid, &file),
            is_last_seen: own == MOST_CALLS,
            ..Visit::at(Site::named(place), occurrence)
        };
        self.processes
            .gaps
            .note(hit.process, &file, visit.does(Deed::Write));
        if let Some(position) = self.add_named_visit(family, hit, visit, is_held) {
            self.processes
                .pending
                .insert(hit.id, Pending::File(Box::new(file), position));
        }
        own == 1
    }

    fn on_pipe(&mut self, family: &mut Family, hit: &Hit, name: String, is_write: bool) {
        let next = self.processes.pipes.len();
        let pipe = *self.processes.pipes.entry(name).or_insert(next);
        let memory = &family.space(hit.tid).memory;
        if !is_write {
            self.processes
                .pending
                .insert(hit.id, Pending::Receive(pipe));
        } else if let Some(bytes) = hit.registers.bytes_to_write(|address| memory.word(address)) {
            self.push(hit.id, What::Sent { pipe, bytes });
        }
    }

    pub(super) fn on_process_result(
        &mut self,
        tid: Pid,
        thread: ThreadId,
        process: Pid,
        result: i64,
        is_wait: bool,
    ) {
        let processes = &mut self.processes;
        let child = Pid::from_raw(result as i32);
        let has_reaped = is_wait
            && processes
                .children
                .get_mut(&process)
                .is_some_and(|all| all.remove(&child));
        match processes.pending.remove(&thread) {
            Some(Pending::File(file, position)) => {
                if let What::Visit(visit) = &mut self.trace.events[position].what {
                    processes
                        .files
                        .note_result(process, &file, &mut visit.touches, result);
                }
            }
            Some(Pending::Receive(pipe)) if result > 0 => {
                let bytes = result as u64;
                self.push(thread, What::Received { pipe, bytes });
            }
            Some(Pending::Wait) if has_reaped => self.push(thread, What::Reaped(child)),
            Some(Pending::Mapping(stack)) => _ = processes.sharing.refresh(process, tid, &stack),
            _ => {}
        }
    }

    pub(super) fn on_new_process(&mut self, family: &mut Family, parent: Pid, child: Pid) {
        let process = family.threads[&parent].process;
        self.introduce(family, child);
        self.push(
            family.threads[&parent].id,
            What::Started(family.threads[&child].id),
        );
        self.processes
            .children
            .entry(process)
            .or_default()
            .insert(child);
        if !family.has_own_space(child) {
            return;
        }
        self.processes.sharing.on_fork(process, child);
        // It has copies of its parent's breakpoints.
        if let Some(watch) = self.watches.get(&process) {
            let mut sites = watch.sites.clone();
            sites.renew(family.space(child), true, |_| true);
            let copy = RecordedProcess {
                entered_by_main: Default::default(),
                births: 0,
                sites,
                hidden_writes: HiddenWrites::default(),
            };
            self.watches.insert(child, copy);
        }
    }

    pub(super) fn finish_processes(&mut self) {
        let Processes {
            files,
            gaps,
            sharing,
            ..
        } = std::mem::take(&mut self.processes);
        let mut words = KnownWords::default();
        files.paths().for_each(|path| words.learn(path));
        self.trace.words = Some(Arc::new(words));
        self.trace.sharers = sharing.sharers();
        let sharers = self.trace.sharers.iter().flatten();
        let interpreters = sharers.filter(|module| module.purpose() == Purpose::Interpreter);
        let unseen = interpreters
            .map(|module| BlindSpot::SharedMemory(module))
            .chain(gaps.blind_spots(&sharing));
        for blind_spot in unseen.collect_vec() {
            self.note_blind_spot(blind_spot);
        }
        self.trace.names = files.names;
        self.trace.names.extend(sharing.names());
        files::keep_what_processes_share(&mut self.trace);
    }
}
