//! Writes the trace.

mod ahead;
mod breakpoints;
mod events;
mod lines;
mod processes;
mod starters;
mod unseen;
mod visits;

use fnv::{FnvHashMap, FnvHashSet};
use nix::unistd::Pid;

use super::hidden::HiddenWrites;
use super::lending::Lending;
use super::repeats::Repeats;
use super::scope::Scope;
use super::site::{Location, Site};
use super::sites::Sites;
use super::touches::OnReturn;
use super::trace::{BlindSpot, Event, Trace, TracedThread, Visit, What};
use super::visit_count::{LaterVisits, VisitCount};
use crate::elf::Module;
use crate::nearby::NearbyMap;
use crate::scenario::Layer;
use crate::supervise::calls::SystemCall;
use crate::supervise::family::Family;
use crate::supervise::lineage::{Lineage, ThreadId};
use crate::supervise::observer::{Hit, Reaction};
use crate::supervise::python;
use crate::supervise::stacks::RawStack;
use lines::Lines;
use processes::Processes;

/// Keeps memory within bounds.
const MOST_EVENTS: usize = 8_000_000;

/// What a job is to record.
#[derive(Clone)]
pub struct Recording {
    pub scope: Scope,
    /// Threads take turns from the first site at which they are seen, and not only from an entrance.
    pub orders_everything: bool,
    /// The sites whose visits get a stack. If there are any, the holds get one too.
    pub stacks_at: Vec<Site>,
}

#[derive(Default)]
struct RecordedThread {
    /// How many threads its process had started when it began; 0 for a main thread.
    number: usize,
    /// How often it has begun to run after another thread.
    starts: u32,
    /// It has had a turn.
    takes_turns: bool,
    /// MPI has started it for its own work, which is left out as the C runtime is.
    serves_mpi: bool,
    repeats: Repeats,
    /// The calls that it is in, and where each will return to.
    calls: Vec<(u64, Location, OnReturn)>,
}

/// A process whose instructions are recorded.
struct RecordedProcess {
    /// How many threads it has started.
    births: usize,
    /// The watched libraries that its main thread has entered, with how many it had started by then.
    entered_by_main: FnvHashSet<(&'static Module, usize)>,
    sites: Sites,
    hidden_writes: HiddenWrites,
}

pub struct Recorder<'a> {
    recording: &'a Recording,
    watches: FnvHashMap<Pid, RecordedProcess>,
    threads: FnvHashMap<ThreadId, RecordedThread>,
    visit_counts: NearbyMap<(ThreadId, Location), VisitCount>,
    later_visits: LaterVisits,
    /// The functions that each thread has entered.
    entered: FnvHashSet<(ThreadId, Location)>,
    last_runner: Option<ThreadId>,
    /// Every visit that touches anything is in the trace so far.
    is_whole: bool,
    /// The command has ended, and a process of it has not. The children of a server get time for that.
    has_leftover: bool,
    processes: Processes,
    lines: Lines,
    lending: Lending,
    trace: Trace,
}

impl<'a> Recorder<'a> {
    pub fn new(recording: &'a Recording, layer: Layer) -> Self {
        Self {
            recording,
            watches: FnvHashMap::default(),
            threads: FnvHashMap::default(),
            visit_counts: NearbyMap::default(),
            later_visits: LaterVisits::default(),
            entered: FnvHashSet::default(),
            last_runner: None,
            is_whole: true,
            has_leftover: false,
            processes: Processes::default(),
            lines: Lines::default(),
            lending: Lending::default(),
            trace: Trace {
                layer,
                ..Trace::default()
            },
        }
    }

    pub fn finish(mut self, lineage: &Lineage) -> Trace {
        // A test thread says who it is only after its birth.
        for (&id, thread) in &mut self.trace.threads {
            thread.actor = lineage.actor(id);
        }
        self.note_unseen_writers();
        if self.has_leftover {
            self.note_blind_spot(BlindSpot::Leftover);
        }
        match self.trace.layer {
            Layer::Native => {}
            Layer::Processes => self.finish_processes(),
            Layer::Python => self.finish_lines(),
        }
        self.trace
    }

    pub fn is_large(&self) -> bool {
        !self.trace.is_small() && self.trace.layer == Layer::Native
    }

    fn note_blind_spot(&mut self, blind_spot: BlindSpot) {
        if !self.trace.blind_spots.contains(&blind_spot) {
            self.trace.blind_spots.push(blind_spot);
        }
    }

    fn note_layer(&mut self, layer: Layer) {
        if self.recording.scope.is_of_command() && !self.trace.further_layers.contains(&layer) {
            self.trace.further_layers.push(layer);
        }
    }

    /// A thread is entering a system call, and the driver has had its say. Says whether it has got somewhere new.
    pub fn on_call(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        call: Option<SystemCall>,
        reaction: Reaction,
    ) -> bool {
        self.introduce(family, hit.tid);
        match call {
            Some(SystemCall::Python(message)) => self.on_message(family, hit, message, reaction),
            call if self.trace.layer == Layer::Processes => {
                self.on_process_call(family, hit, call, reaction)
            }
            _ => false,
        }
    }

    /// Gives its position, unless it has yet to happen or there is no room for it.
    fn add_named_visit(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        visit: Visit,
        is_held: bool,
    ) -> Option<usize> {
        let stacks_at = &self.recording.stacks_at;
        if stacks_at.contains(&visit.site) || is_held && !stacks_at.is_empty() {
            self.take_stack(family, hit);
        }
        if is_held {
            self.push(hit.id, What::Held(visit));
            self.restart_counts();
            return None;
        }
        if !self.has_room() {
            self.note_blind_spot(BlindSpot::TooManyCalls);
            return None;
        }
        self.push(hit.id, What::Visit(visit));
        Some(self.trace.events.len() - 1)
    }

    /// A hold has caught its thread, and the next counts visits from here.
    fn restart_counts(&mut self) {
        self.visit_counts.clear();
        self.later_visits = LaterVisits::default();
        self.processes.restart_counts();
        self.lines.restart_counts();
        for recorded in self.threads.values_mut() {
            recorded.starts = 0;
        }
    }

    fn introduce(&mut self, family: &mut Family, tid: Pid) -> &mut TracedThread {
        // All its path may rest by the time that it wakes, and nothing else would then show it.
        family
            .threads
            .entry(tid)
            .and_modify(|thread| thread.is_recorded = true);
        let thread = &family.threads[&tid];
        let traced = self.trace.threads.entry(thread.id);
        traced.or_insert_with(|| TracedThread {
            actor: family.lineage.actor(thread.id),
            process: thread.process,
            handle: None,
        })
    }

    fn push(&mut self, thread: ThreadId, what: What) {
        if self.trace.threads.contains_key(&thread) {
            self.trace.events.push(Event { thread, what });
        }
    }

    pub fn on_notice(&mut self, family: &mut Family, thread: ThreadId, what: What) -> Option<()> {
        let is_turn = matches!(what, What::Turn);
        self.push(thread, what);
        is_turn.then_some(())?;
        self.threads.entry(thread).or_default().takes_turns = true;
        let tid = family.tid_of(thread)?;
        self.review_variables(family, tid);
        self.renew_for(family, tid)
    }

    fn take_stack(&mut self, family: &mut Family, hit: &Hit) {
        let space = family.space(hit.tid);
        let stack = RawStack::unwind(hit.registers, space, &python::threads(hit.process, space));
        self.trace.stacks.insert(self.trace.events.len(), stack);
    }

    fn has_room(&self) -> bool {
        self.trace.events.len() < MOST_EVENTS
    }
}
