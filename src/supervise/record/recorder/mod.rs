//! Writes the trace.

mod ahead;
mod events;
mod lines;
mod processes;
mod unseen;

use fnv::{FnvHashMap, FnvHashSet};
use nix::unistd::Pid;

use super::hidden::HiddenWrites;
use super::lending::Lending;
use super::repeats::{self, Repeats};
use super::scope::{Attention, Libraries, Scope, changes_environment};
use super::site::{Location, Site};
use super::sites::{Marked, Sites};
use super::tally::{LOCK_VISITS, VisitCount};
use super::touches::{self, OnReturn, SiteTouches};
use super::trace::{
    BlindSpot, Deed, Event, Omission, SMALL_TRACE, Trace, TracedThread, Visit, What,
};
use crate::arch::Registers;
use crate::elf::{Module, Purpose};
use crate::inspect::Outside;
use crate::lapses::{self, Lapse};
use crate::nearby::NearbyMap;
use crate::scenario::Layer;
use crate::space::{AddressSpace, Owner};
use crate::supervise::calls::SystemCall;
use crate::supervise::family::Family;
use crate::supervise::lineage::{Lineage, ThreadId};
use crate::supervise::observer::{Hit, Reaction};
use crate::supervise::python;
use crate::supervise::stacks::RawStack;
use crate::tracee::Stopped;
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
struct Follower {
    /// How many threads its process had started when it began; 0 for a main thread.
    number: usize,
    /// How often it has begun to run after another thread, and whether that was ever in a turn.
    starts: u32,
    takes_turns: bool,
    /// MPI has started it for its own work, which is left out as the C runtime is.
    serves_mpi: bool,
    repeats: Repeats,
    /// The calls that it is in, and where each will return to.
    calls: Vec<(u64, Location, OnReturn)>,
}

/// A process that has started a thread.
struct RecordedProcess {
    births: usize,
    sites: Sites,
    hidden_writes: HiddenWrites,
}

pub struct Recorder<'a> {
    recording: &'a Recording,
    watches: FnvHashMap<Pid, RecordedProcess>,
    followers: FnvHashMap<ThreadId, Follower>,
    tallies: NearbyMap<(ThreadId, Location), VisitCount>,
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
            followers: FnvHashMap::default(),
            tallies: NearbyMap::default(),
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
            self.note(BlindSpot::Leftover);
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

    fn note(&mut self, blind_spot: BlindSpot) {
        if !self.trace.blind_spots.contains(&blind_spot) {
            self.trace.blind_spots.push(blind_spot);
        }
    }

    fn note_layer(&mut self, layer: Layer) {
        let is_command = matches!(self.recording.scope.libraries, Libraries::OfProgram(_));
        if is_command && !self.trace.further_layers.contains(&layer) {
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
            self.note(BlindSpot::TooManyCalls);
            return None;
        }
        self.push(hit.id, What::Visit(visit));
        Some(self.trace.events.len() - 1)
    }

    /// A hold has caught its thread, and the next counts visits from here.
    fn restart_counts(&mut self) {
        self.tallies.clear();
        self.processes.restart_counts();
        self.lines.restart_counts();
        for follower in self.followers.values_mut() {
            follower.starts = 0;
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

    /// Gives each library the attention that is due. Says whether any gets more than before.
    fn attend(&mut self, family: &mut Family, tid: Pid) -> Option<bool> {
        let watch = self.watches.get_mut(&family.threads[&tid].process)?;
        let (space, mut has_more, mut closed) = (family.space(tid), false, None);
        for library in space.modules().to_vec() {
            let module = library.module;
            let attention = match self.trace.layer {
                Layer::Processes => self.recording.scope.attention_for_sharing(module),
                _ => self.recording.scope.attention(module, watch.births),
            };
            has_more |= watch.sites.attend(space, library, attention);
            if attention == Attention::Recorded && module.links().is_unreadable {
                lapses::note(Lapse::Library(module.label.clone()));
            }
            if attention != Attention::Ignored
                && module.is_program()
                && module.functions().is_empty()
            {
                closed = Some(BlindSpot::Closed(module.name()));
            }
        }
        closed.into_iter().for_each(|program| self.note(program));
        Some(has_more)
    }

    /// The thread entered these functions before they were watched.
    fn mark_stack(&mut self, family: &mut Family, thread: &Stopped) -> Option<()> {
        let sites = &mut self
            .watches
            .get_mut(&family.threads[&thread.tid()].process)?
            .sites;
        let space = family.space(thread.tid());
        for (module, offset) in RawStack::take(thread, space).tested_frames() {
            let library = *space.modules().iter().find(|one| one.module == module)?;
            if sites.attention(library) == Some(Attention::Recorded) {
                sites.mark_function(space, library, library.bias + offset);
            }
        }
        Some(())
    }

    /// The core of the interpreter that is starting a thread, if one is.
    fn starting_interpreter(family: &mut Family, parent: &Stopped) -> Option<&'static Module> {
        let space = family.space(parent.tid());
        let mut modules = space.modules().iter().map(|mapped| mapped.module);
        let core = modules
            .find(|module| module.purpose() == Purpose::Interpreter && !module.is_extension())?;
        let (starter, _) = RawStack::take(parent, space).tested_frames().next()?;
        (starter.purpose() == Purpose::Interpreter).then_some(core)
    }

    fn note_interpreter(
        &mut self,
        family: &mut Family,
        parent: &Stopped,
        child: ThreadId,
    ) -> Option<()> {
        let core = Self::starting_interpreter(family, parent)?;
        match (self.trace.layer, core.is_python()) {
            (Layer::Native, true) => self.note_layer(Layer::Python),
            (Layer::Native, false) => self.note_unfollowed(core),
            (Layer::Python, true) => self.lines.started.push((child, core)),
            _ => {}
        }
        Some(())
    }

    fn note_mpi_thread(
        &mut self,
        family: &mut Family,
        parent: &Stopped,
        child: ThreadId,
    ) -> Option<()> {
        let Scope {
            choice, libraries, ..
        } = &self.recording.scope;
        let space = family.space(parent.tid());
        let has_mpi = space
            .modules()
            .iter()
            .any(|library| library.module.is_part_of_mpi());
        (has_mpi && choice.only.is_empty() && matches!(libraries, Libraries::OfProgram(_)))
            .then_some(())?;
        let (starter, _) = RawStack::take(parent, space).own_frames().next()?;
        self.followers.entry(child).or_default().serves_mpi = starter.is_part_of_mpi();
        self.trace.has_mpi_threads |= starter.is_part_of_mpi();
        Some(())
    }

    fn serves_mpi(&self, thread: ThreadId) -> bool {
        self.followers
            .get(&thread)
            .is_some_and(|follower| follower.serves_mpi)
    }

    fn note_unfollowed(&mut self, core: &'static Module) {
        if self.recording.scope.choice.only.is_empty() {
            self.note(BlindSpot::Interpreter(core));
        }
    }

    /// A thread is about to enter a function. Its first instruction may turn out to be a site.
    /// Says whether it is new to the thread, as it is not in a library that is loaded again and again.
    pub fn on_function_entry(&mut self, family: &mut Family, tid: Pid, entry: u64) -> Option<bool> {
        let (thread, process) = (family.threads[&tid].id, family.threads[&tid].process);
        family.has_own_space(process).then_some(())?;
        let space = family.space(tid);
        let (watch, library) = (self.watches.get_mut(&process), space.module_at(entry));
        let Some((watch, library)) = watch.zip(library) else {
            space.clear(Owner::FunctionEntry, entry);
            return None;
        };
        watch.hidden_writes.copy(space, library);
        let follower = self
            .followers
            .get(&thread)
            .filter(|known| !known.serves_mpi);
        let number = follower.map_or(0, |known| known.number);
        if watch.sites.attention(library) != Some(Attention::Watched) {
            watch.sites.mark_function(space, library, entry);
        } else if number > 0 || changes_environment(library.module) {
            self.trace.latecomers.push((library.module, number));
            watch.sites.ignore(space, library);
        } else {
            watch.sites.rest_entry(entry);
        }
        // Only now, or another thread could run through the function before its sites are there.
        space.clear(Owner::FunctionEntry, entry);
        let function = Location {
            module: library.module,
            offset: entry - library.bias,
        };
        Some(self.entered.insert((thread, function)))
    }

    pub fn on_notice(&mut self, family: &mut Family, thread: ThreadId, what: What) -> Option<()> {
        let is_turn = matches!(what, What::Turn);
        self.push(thread, what);
        is_turn.then_some(())?;
        self.followers.entry(thread).or_default().takes_turns = true;
        let tid = family.tid_of(thread)?;
        self.review_variables(family, tid);
        self.renew_for(family, tid)
    }

    /// The thread is about to run, and may come to sites that others have passed often enough.
    fn renew_for(&mut self, family: &mut Family, tid: Pid) -> Option<()> {
        let (thread, process) = (family.threads[&tid].id, family.threads[&tid].process);
        let follower = self.followers.entry(thread).or_default();
        follower.repeats.clear();
        if self.last_runner.replace(thread) == Some(thread) {
            return None;
        }
        follower.starts += 1;
        let is_thorough = self.trace.is_small() || follower.starts.is_power_of_two();
        let is_wanted = |site: Location| {
            self.tallies
                .get(&(thread, site))
                .is_none_or(|tally| !tally.is_closed)
        };
        let sites = &mut self.watches.get_mut(&process)?.sites;
        sites.renew(family.space(tid), is_thorough, is_wanted);
        if follower.number > 0 && follower.starts.is_power_of_two() {
            sites.renew_entries(family.space(tid));
        }
        Some(())
    }

    fn look(
        &mut self,
        space: &AddressSpace,
        registers: &Registers,
        at: Marked,
    ) -> (Visit, SiteTouches) {
        let mut sighting = touches::look(space, at.library, registers);
        self.trace.reads_own_code |= sighting.reads_code;
        if let Some((library, why)) = sighting.omission {
            self.note(BlindSpot::Code(library.module, why));
        }
        let visit = Visit {
            call: sighting.call,
            touches: std::mem::take(&mut sighting.touches),
            ..Visit::at(at.site().into(), 0)
        };
        (visit, sighting)
    }

    fn take_stack(&mut self, family: &mut Family, hit: &Hit) {
        let space = family.space(hit.tid);
        let stack = RawStack::unwind(hit.registers, space, &python::threads(hit.process, space));
        self.trace.stacks.insert(self.trace.events.len(), stack);
    }

    fn has_room(&self) -> bool {
        self.trace.events.len() < MOST_EVENTS
    }

    fn on_site(&mut self, family: &mut Family, hit: &Hit) -> Option<Reaction> {
        let address = hit.registers.pc();
        let marked = self.watches.get(&hit.process)?.sites.at(address)?;
        if marked.access.via_frame && hit.registers.has_frame_pointer() {
            return None;
        }
        if !self.has_room() {
            self.note(BlindSpot::Code(
                marked.library.module,
                Omission::TooManyVisits,
            ));
            return None;
        }
        let mut tally = self
            .tallies
            .remove(&(hit.id, marked.site()))
            .unwrap_or_default();
        let reaction = if tally.is_closed {
            Reaction::Pass
        } else {
            self.record(family, hit, marked, &mut tally)
        };
        if tally.is_closed {
            let sites = &mut self.watches.get_mut(&hit.process)?.sites;
            sites.rest(family.space(hit.tid), vec![address]);
            self.last_runner = Some(hit.id);
        }
        self.tallies.insert((hit.id, marked.site()), tally);
        Some(reaction)
    }

    fn record(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        marked: Marked,
        tally: &mut VisitCount,
    ) -> Reaction {
        let (mut visit, sighting) = self.look(family.space(hit.tid), &hit.registers, marked);
        tally.visits += 1;
        visit.occurrence = tally.visits;
        if let Some(spin) = self.spin_at(family, hit, &visit, sighting.is_opaque) {
            self.push(hit.id, What::Spun { since: spin.since });
            return Reaction::Spin(spin.fingerprint);
        }
        let is_plain_call = sighting.is_plain_call;
        let is_needed = self.trace.layer == Layer::Native || self.processes.sift(hit, &mut visit);
        // The visits that are left out cost as much as those in the trace.
        let follows_loops =
            self.trace.is_small() && (is_needed || self.tallies.len() < SMALL_TRACE);
        visit.is_last_seen = tally.close_after(&visit, marked.access, follows_loops, is_plain_call);
        self.is_whole &= !visit.is_last_seen || is_plain_call;
        if is_needed
            && self.recording.stacks_at.contains(&visit.site)
            && visit.occurrence <= LOCK_VISITS
        {
            self.take_stack(family, hit);
        }
        if is_needed {
            self.add_visit(family.space(hit.tid), hit, visit, sighting);
        }
        if tally.visits == 1 {
            Reaction::News
        } else {
            Reaction::Repeat
        }
    }

    fn add_visit(
        &mut self,
        space: &mut AddressSpace,
        hit: &Hit,
        visit: Visit,
        sighting: SiteTouches,
    ) {
        // It may still call the user's code, or read a variable that the user's code sets.
        if self.serves_mpi(hit.id) && !visit.site.is_in_libc() && !visit.site.is_users_own() {
            return;
        }
        if self.trace.layer == Layer::Native {
            self.trace.has_lending =
                self.trace.has_lending || self.lending.shows_in(hit.id, &visit);
            self.check_variables(space, hit, &visit, sighting.callee);
        }
        if let Some(((returns_to, sequel), site)) = sighting.sequel.zip(visit.site.instruction()) {
            let follower = self.followers.entry(hit.id).or_default();
            follower.calls.push((returns_to, site, sequel));
            space.set(Owner::Return, [returns_to]);
        }
        if !sighting.can_be_split {
            return self.push(hit.id, What::Visit(visit));
        }
        let first = self.trace.events.len();
        if !hit.is_second_half {
            self.push(hit.id, What::Visit(half(&visit, Deed::Read)));
        }
        if let Some(stack) = self.trace.stacks.get(&first).cloned() {
            self.trace.stacks.insert(self.trace.events.len(), stack);
        }
        self.push(hit.id, What::Visit(half(&visit, Deed::Write)));
    }

    fn spin_at(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        visit: &Visit,
        is_opaque: bool,
    ) -> Option<repeats::Spin> {
        let repeats = &mut self.followers.entry(hit.id).or_default().repeats;

        if is_opaque || !self.is_whole || !hit.has_turn {
            repeats.clear();
            return None;
        }
        let state = repeats::state_at(
            &hit.registers,
            &family.space(hit.tid).memory,
            &visit.touches,
        );
        let spin = repeats.observe(state, self.trace.events.len())?;
        let outside = Outside::of(hit.tid, &[]);
        let rounds = self.trace.events[spin.since..]
            .iter()
            .filter_map(Event::visit);
        let mut touches = rounds.flat_map(|visit| &visit.touches);
        (!touches.any(|touch| outside.can_write(touch.addresses.start))).then_some(spin)
    }

    fn on_return(&mut self, space: &mut AddressSpace, thread: ThreadId, address: u64, result: u64) {
        let calls = &mut self.followers.entry(thread).or_default().calls;
        if let Some(index) = calls
            .iter()
            .rposition(|(returns_to, ..)| *returns_to == address)
        {
            let (_, site, sequel) = calls.remove(index);
            calls.truncate(index);

            let what = match sequel {
                OnReturn::Block(size) => What::Allocated {
                    addresses: result..result.saturating_add(size),
                    site,
                },
                OnReturn::Once(touch) => What::Returned(touch),
            };
            self.push(thread, what);
        }
        let mut calls = self.followers.values().flat_map(|follower| &follower.calls);
        if !calls.any(|(returns_to, ..)| *returns_to == address) {
            space.clear(Owner::Return, address);
        }
    }
}

/// The read or the write of an instruction that does both without `lock`.
fn half(whole: &Visit, deed: Deed) -> Visit {
    let mut half = whole.clone();
    half.is_second_half = deed == Deed::Write;
    for touch in &mut half.touches {
        touch.deed = deed;
    }
    half
}
