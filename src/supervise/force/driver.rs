//! Shows the scheduler a real trial's stops, and carries out what it decides.

use std::time::{Duration, Instant};

use fnv::FnvHashMap;
use nix::unistd::Pid;

use super::gates::Gates;
use super::live::{LiveScene, Observations};
use super::mpi::{self, MpiCalls};
use super::outcome::{Forcing, HoldEnding, HoldOutcome};
use super::pause::Pause;
use super::scheduler::{Arrival, Decision, Manner, Reach, Scheduler};
use super::spin::{SpinCheck, Stepping};
use crate::arch::{Split, Syscall};
use crate::elf::Mapped;
use crate::file_call::FileCall;
use crate::inspect::Wait;
use crate::journal::{self, Gate};
use crate::scenario::{Actor, Address, Plan, Turns};
use crate::space::{Change, Owner};
use crate::supervise::calls::SystemCall;
use crate::supervise::family::Family;
use crate::supervise::lineage::{Lineage, ThreadId};
use crate::supervise::observer::{Hit, Observer, Reaction};
use crate::supervise::record::What;
use crate::tracee::Stopped;

/// A breakpoint that has stopped threads for nothing this often stays away until the next turn.
const MOST_IDLE_STOPS: u32 = 64;
/// How long after a change it is worth looking often. Most waits are over at once.
const EAGERNESS: Duration = Duration::from_millis(4);

/// A process in which the schedule applies.
#[derive(Default)]
struct ScheduledProcess<'a> {
    /// Where the schedule's places are; `None` for one whose library is not loaded.
    addresses: FnvHashMap<Address<'a>, Option<u64>>,
    idle_stops: FnvHashMap<u64, u32>,
}

pub struct Driver<'a> {
    scheduler: Scheduler<'a>,
    seen: Observations,
    /// Where a call test's threads wait. A command has none.
    shared_gates: Option<&'a journal::SharedGates>,
    at_gates: FnvHashMap<ThreadId, Gate>,
    processes: FnvHashMap<Pid, ScheduledProcess<'a>>,
    /// Whether each hold's library has been seen with a site at its offset.
    are_located: Vec<bool>,
    /// The value that each thread had read when it was held in the middle of an instruction.
    old_values: FnvHashMap<ThreadId, Vec<u8>>,
    pause: Option<Pause>,
    /// The first thread to have slept or yielded beside one that is kept back.
    looper: Option<Pid>,
    /// A loop has had the last round that it gets beside the thread that is kept back.
    is_release_due: bool,
    spin_check: SpinCheck,
    mpi_calls: MpiCalls,
    last_change: Instant,
}

impl<'a> Driver<'a> {
    pub fn new(
        turns: &'a Turns,
        manner: Manner,
        reach: Reach,
        call_test: Option<(&Plan, &'a journal::SharedGates)>,
    ) -> Self {
        let mut scheduler = Scheduler::new(turns, manner, reach);
        if let Some((plan, _)) = call_test {
            scheduler.gates = Gates::new(plan.threads, turns.first, plan.stage_starts.clone());
            // Its gates say who leads.
            if std::mem::take(&mut scheduler.needs_leader) {
                scheduler.list.clear();
            }
        }
        Self {
            scheduler,
            seen: Observations::new(),
            shared_gates: call_test.map(|(_, shared_gates)| shared_gates),
            at_gates: FnvHashMap::default(),
            processes: FnvHashMap::default(),
            are_located: (turns.holds.iter())
                .map(|hold| !matches!(hold.address(), Address::Instruction(..)))
                .collect(),
            old_values: FnvHashMap::default(),
            pause: None,
            looper: None,
            is_release_due: false,
            spin_check: SpinCheck::new(),
            mpi_calls: MpiCalls::new(),
            last_change: Instant::now(),
        }
    }

    pub fn finish(self, lineage: &Lineage) -> Forcing {
        let holds = &self.scheduler.turns.holds;
        let mut forcing = self.scheduler.finish();
        forcing.was_gil_in_the_way = self.seen.was_gil_in_the_way;
        let was_started = |actor: &Actor| {
            lineage
                .threads()
                .any(|thread| lineage.answers_to(thread, actor))
        };
        forcing.lacks_partner = holds.iter().zip(&forcing.holds).any(|(hold, outcome)| {
            outcome.ending() == Some(HoldEnding::AllBlocked) && !hold.then.iter().all(was_started)
        });
        for (outcome, is_located) in forcing.holds.iter_mut().zip(self.are_located) {
            if matches!(outcome, HoldOutcome::NotReached) && !is_located {
                *outcome = HoldOutcome::Missing;
            }
        }
        forcing
    }

    pub fn scheduler(&self) -> &Scheduler<'a> {
        &self.scheduler
    }

    /// Whether a thread waits for the schedule's sake, so that a stall is none of the trial's making.
    pub fn holds_anybody_back(&self) -> bool {
        self.pause.is_some() || self.scheduler.holds_anybody_back()
    }

    pub fn hurry(&mut self) {
        self.scheduler.hurry();
    }

    fn is_paused(&self, tid: Pid) -> bool {
        self.pause.as_ref().is_some_and(|pause| pause.keeps(tid))
    }

    pub fn take_notices(&mut self) -> Vec<(ThreadId, What)> {
        std::mem::take(&mut self.scheduler.notices)
    }

    pub fn are_all_at_gates(&self) -> bool {
        self.scheduler.gates.are_all_there()
    }

    pub fn is_at_gate(&self, thread: ThreadId) -> bool {
        self.at_gates.contains_key(&thread)
    }

    /// Whether it is worth looking more often than usual, since no event says that a thread blocks.
    pub fn is_eager(&self) -> bool {
        self.last_change.elapsed() < EAGERNESS && self.scheduler.keeps_anybody()
    }

    /// Whether [`Self::decide`] must come before the next event, which may be the loop's next round.
    pub fn is_release_due(&self) -> bool {
        self.is_release_due
    }

    fn with_scene<T>(
        &mut self,
        family: &mut Family,
        work: impl FnOnce(&mut Scheduler<'a>, &mut LiveScene) -> T,
    ) -> T {
        let mut scene = LiveScene {
            family,
            seen: &mut self.seen,
            is_stepping: self.spin_check.is_stepping(),
        };
        work(&mut self.scheduler, &mut scene)
    }

    /// Gives the thread that is to go on now, if any. [`Self::resume`] lets it.
    pub fn decide(&mut self, family: &mut Family) -> Option<ThreadId> {
        if let Some(pause) = self.pause.take_if(|pause| pause.is_over()) {
            pause.end(family);
        }
        self.seen.forget_looks();
        if self.scheduler.keeps_anybody() {
            self.mpi_calls.look(family);
        }
        let is_release_due = std::mem::take(&mut self.is_release_due);
        let due = is_release_due.then(|| self.scheduler.last_kept_back());
        let decision = self.with_scene(family, |scheduler, scene| match due.flatten() {
            Some(kept) => scheduler.end_with(kept, scene),
            None => scheduler.decide(scene),
        });
        match decision {
            Decision::Resume(thread) => return Some(thread),
            Decision::Interrupt(thread) => {
                self.note_change();
                family.interrupt(family.tid_of(thread)?);
            }
            Decision::Wait if self.spin_check.is_due() && self.scheduler.keeps_anybody() => {
                let tid = family.tid_of(self.scheduler.turn?)?;
                if family.wait_of(tid) == Wait::Running {
                    self.spin_check.start(family, tid);
                    family.interrupt(tid);
                }
            }
            Decision::Wait => {}
        }
        None
    }

    pub fn resume(&mut self, family: &mut Family, thread: ThreadId) -> Option<()> {
        let tid = family.tid_of(thread)?;
        self.note_change();
        self.set_breakpoints(family, tid);
        if self.is_in_mid_instruction(thread) {
            let address = family.threads[&tid].parked()?.registers()?.pc();
            family.space(tid).set(Owner::Schedule, [address]);
        }
        family.threads.get_mut(&tid)?.stops_at_syscalls = self.scheduler.takes_turns(thread);
        match self.at_gates.remove(&thread) {
            Some(gate) => self.shared_gates?.open(gate),
            None => family.unpark(tid),
        }
        Some(())
    }

    fn note_change(&mut self) {
        self.last_change = Instant::now();
        self.spin_check.restart();
    }

    pub fn note_news(&mut self, family: &mut Family) {
        self.note_change();
        self.with_scene(family, |scheduler, scene| scheduler.note_news(scene));
    }

    /// Recording makes a loop's work take longer, but not its sleeps. Those still use up a turn.
    pub fn note_repeat(&mut self) {
        self.note_change();
        self.seen.overlook_all_work();
    }

    /// The thread is about to wait at the gate, where it still answers signals.
    pub fn on_gate(
        &mut self,
        family: &mut Family,
        tid: Pid,
        gate: Gate,
        round: usize,
    ) -> Option<()> {
        let known = family.threads.get_mut(&tid)?;
        let thread = known.id;
        // This cannot be switched on once it waits.
        known.stops_at_syscalls = true;
        self.at_gates.insert(thread, gate);
        self.note_change();
        self.with_scene(family, |scheduler, scene| match gate {
            Gate::TestThread(test_thread) => {
                scheduler.on_test_thread_gate(thread, test_thread, round, scene)
            }
            Gate::Main => scheduler.on_main_gate(thread, scene),
            Gate::Exit => scheduler.on_exit(thread, scene),
        });
        Some(())
    }

    /// A thread is leaving a system call. Says whether it is to be parked.
    pub fn parks_after(&mut self, family: &Family, tid: Pid, call: Syscall, result: i64) -> bool {
        let thread = family.threads[&tid].id;
        match call {
            Syscall::FutexWake => self.scheduler.on_waking(thread, result.max(0) as u64),
            Syscall::Lifecycle => self.scheduler.on_waking(thread, 0),
            Syscall::Sleep | Syscall::Yield
                if self.scheduler.has_turn(thread)
                    && self.scheduler.keeps_anybody()
                    && self.spin_check.note_pause() =>
            {
                self.spin_check.start(family, tid);
            }
            _ => {}
        }
        if self.scheduler.has_turn(thread) && !matches!(call, Syscall::Sleep | Syscall::Yield) {
            self.spin_check.note_work();
        }
        self.last_change = Instant::now();
        // It only polls there, and is parked when that call returns.
        let is_in_mpi = family.threads[&tid].mpi_return.is_some();
        self.is_paused(tid) || !is_in_mpi && self.scheduler.parks_without_turn(thread)
    }

    /// Whether any place that matters now is such a call.
    pub fn watches(&self, call: FileCall) -> bool {
        let mut watched = self.scheduler.watched().into_iter();
        watched.any(|address| matches!(address, Address::Call(own, _) if own == call))
    }

    /// A thread is entering a system call at which it can be held.
    pub fn on_call(&mut self, family: &mut Family, hit: &Hit, call: &SystemCall) -> Reaction {
        let mut watched = self.scheduler.watched().into_iter();
        match watched.find(|&address| call.is_at(address)) {
            Some(here) => self.on_arrival(family, hit, here),
            None if self.scheduler.parks_without_turn(hit.id) => Reaction::Park,
            None => Reaction::Pass,
        }
    }

    fn on_arrival(&mut self, family: &mut Family, hit: &Hit, here: Address) -> Reaction {
        let (is_counted, arrival) = self.with_scene(family, |scheduler, scene| {
            (
                scheduler.holds.counts(hit.id, here, scene),
                scheduler.arrive(hit.id, here, scene),
            )
        });
        if arrival != Arrival::Passes || is_counted {
            self.note_change();
        }
        match arrival {
            Arrival::Held(index) => self.on_catch(family, hit, index),
            Arrival::Parks => Reaction::Park,
            Arrival::Passes if is_counted => Reaction::News,
            Arrival::Passes => {
                if hit.owners.has(Owner::Schedule) {
                    self.note_idle_stop(family, hit, here);
                }
                Reaction::Pass
            }
        }
    }

    /// A thread has stopped between two instructions.
    pub fn on_step(&mut self, family: &mut Family, stopped: &Stopped) -> Stepping {
        self.mpi_calls.on_stop(family, stopped);
        let thread = family.threads[&stopped.tid()].id;
        if self.is_paused(stopped.tid())
            || self.scheduler.is_cut(thread) && self.scheduler.parks_without_turn(thread)
        {
            return Stepping::Park;
        }
        if !self.is_stepping(stopped.tid()) || !self.scheduler.has_turn(thread) {
            return Stepping::Off;
        }
        match self.spin_check.observe(family, stopped) {
            Some(fingerprint) => {
                self.on_spin(thread, fingerprint);
                Stepping::Park
            }
            None if self.is_stepping(stopped.tid()) => Stepping::Step,
            None => Stepping::Off,
        }
    }

    pub fn is_stepping(&self, tid: Pid) -> bool {
        self.spin_check.follows(tid)
    }

    pub fn on_spin(&mut self, thread: ThreadId, fingerprint: u64) {
        self.note_change();
        self.scheduler.on_spin(thread, fingerprint);
    }

    pub fn is_in_mid_instruction(&self, thread: ThreadId) -> bool {
        self.old_values.contains_key(&thread)
    }

    /// What the thread had read, if it was held in the middle of the instruction that it is at.
    pub fn take_old_value(&mut self, thread: ThreadId) -> Option<Vec<u8>> {
        self.old_values.remove(&thread)
    }

    fn set_breakpoints(&mut self, family: &mut Family, tid: Pid) -> Option<()> {
        let scheduled = self.processes.get_mut(&family.threads.get(&tid)?.process)?;
        let space = family.space(tid);
        let locate = |place: Address<'a>| {
            let address = scheduled.addresses.entry(place);
            *address.or_insert_with(|| match place {
                Address::Instruction(offset, build_id) => space.site(build_id, offset),
                Address::Call(..) | Address::Line { .. } => None,
            })
        };
        let addresses = Vec::from_iter(self.scheduler.watched().into_iter().filter_map(locate));
        space.set(Owner::Schedule, addresses);
        scheduled.idle_stops.clear();
        Some(())
    }

    fn locate_holds(&mut self, family: &mut Family, tid: Pid) {
        let (space, holds) = (family.space(tid), &self.scheduler.turns.holds);
        for (is_located, hold) in self.are_located.iter_mut().zip(holds) {
            *is_located = *is_located || space.site(&hold.build_id, hold.offset).is_some();
        }
    }

    fn on_catch(&mut self, family: &mut Family, hit: &Hit, index: usize) -> Reaction {
        let holds = &self.scheduler.turns.holds;
        let (space, hold) = (family.space(hit.tid), &holds[index]);
        log::trace!("hold {index} catches a thread at {:x?}", hold.address());
        let code = space.code(hit.registers.pc()).filter(|_| hold.split);
        let split = code.and_then(|code| Split::of(&code, &hit.registers));
        let old_value = split.and_then(|split| space.memory.read(split.address, split.length));
        let is_split = old_value.is_some();
        self.old_values
            .extend(old_value.map(|value| (hit.id, value)));
        if let Manner::Paused(length) = self.scheduler.manner
            && index + 1 == holds.len()
        {
            // Their sleep runs on meanwhile, which would let them catch up with the others.
            let moving = family.moving().map(|(tid, _)| tid);
            let sleepers = moving
                .filter(|&tid| family.wait_of(tid) == Wait::Sleep)
                .collect();
            self.pause = Some(Pause::make(family, length, sleepers, length));
            self.note_news(family);
            self.scheduler.list = [family.lineage.actor(hit.id)].into();
        }
        for process in Vec::from_iter(self.processes.keys().copied()) {
            self.set_breakpoints(family, process);
        }
        Reaction::Hold { is_split }
    }

    /// A thread has slept or yielded, maybe too briefly for any look at it to show that.
    fn on_round_of_loop(&mut self, family: &mut Family, tid: Pid) {
        self.is_release_due = match self.scheduler.manner {
            Manner::BriskOnce(milestone) => self.scheduler.holds.has_last_reached(milestone),
            Manner::PausedInLoop { pause, behind } => {
                if self.looper.is_none() && self.scheduler.last_kept_back().is_some() {
                    self.looper = Some(tid);
                    let others = family.moving().map(|(other, _)| other);
                    let others = others.filter(|&other| other != tid).collect();
                    self.pause = Some(Pause::make(family, pause, others, behind));
                    return self.note_news(family);
                }
                self.looper == Some(tid)
            }
            _ => false,
        };
    }

    /// Takes a breakpoint away that has only slowed a thread, if it keeps doing so or has no more use.
    fn note_idle_stop(&mut self, family: &mut Family, hit: &Hit, here: Address) -> Option<()> {
        let address = hit.registers.pc();
        let stops = self
            .processes
            .get_mut(&hit.process)?
            .idle_stops
            .entry(address);
        let stops = stops.and_modify(|stops| *stops += 1).or_insert(1);
        let is_too_frequent = *stops > MOST_IDLE_STOPS && self.scheduler.manner != Manner::Sham;
        if is_too_frequent || !self.scheduler.watched().contains(&here) {
            family.space(hit.tid).clear(Owner::Schedule, address);
        }
        Some(())
    }

    /// Its exit handlers have run, and the threads that we keep waiting are yet to meet what those freed.
    fn on_process_exit(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        family.space(hit.tid).clear(Owner::Exit, hit.registers.pc());
        let is_alone = family.tids_in(hit.process).len() == 1;
        let has_failed = hit.registers.argument(0) as u8 != 0;
        if has_failed || is_alone || !self.processes.contains_key(&hit.process) {
            return Reaction::Pass;
        }
        self.with_scene(family, |scheduler, scene| scheduler.on_exit(hit.id, scene));
        Reaction::Park
    }
}

impl Observer for Driver<'_> {
    fn on_begin(&mut self, family: &mut Family, process: Pid, _: Option<&Stopped>) {
        self.processes.insert(process, ScheduledProcess::default());
        self.locate_holds(family, process);
        self.set_breakpoints(family, process);
        let space = family.space(process);
        let exits = Vec::from_iter(space.modules().iter().flat_map(Mapped::exits));
        space.set(Owner::Exit, exits);
    }

    fn on_exec(&mut self, family: &mut Family, process: Pid) {
        self.processes.remove(&process);
        // The program that it runs now has not entered anything.
        if let Some(thread) = family.threads.get_mut(&process) {
            thread.stops_at_syscalls = false;
            let id = thread.id;
            self.with_scene(family, |scheduler, scene| scheduler.on_end(id, scene));
        }
    }

    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, _: Pid) {
        self.set_breakpoints(family, parent.tid());
    }

    fn on_end(&mut self, family: &mut Family, tid: Pid, thread: ThreadId) {
        self.processes.remove(&tid);
        self.at_gates.remove(&thread);
        self.last_change = Instant::now();
        self.with_scene(family, |scheduler, scene| scheduler.on_end(thread, scene));
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        if change.added.is_empty() && change.removed.is_empty() {
            return;
        }
        self.mpi_calls
            .on_libraries(family.threads[&thread.tid()].process, change);
        self.locate_holds(family, thread.tid());
        if let Some(scheduled) = self
            .processes
            .get_mut(&family.threads[&thread.tid()].process)
        {
            (scheduled.addresses)
                .retain(|_, address| address.is_some() && change.removed.is_empty());
            self.set_breakpoints(family, thread.tid());
        }
    }

    fn on_syscall(&mut self, family: &mut Family, tid: Pid, call: Syscall, result: i64) {
        if matches!(call, Syscall::Sleep | Syscall::Yield) && result == 0 {
            self.on_round_of_loop(family, tid);
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if !family.has_own_space(hit.process) {
            return Reaction::Pass;
        }
        if hit.owners.has(Owner::Exit) {
            return self.on_process_exit(family, hit);
        }
        if hit.owners.has(Owner::MpiReturn) {
            mpi::on_return(family, hit);
            if self.scheduler.parks_without_turn(hit.id) {
                return Reaction::Park;
            }
        }
        let (space, address) = (family.space(hit.tid), hit.registers.pc());
        if !self.processes.contains_key(&hit.process) {
            // A forked child has copies of the breakpoints, and no thread to race with yet.
            space.clear(Owner::Schedule, address);
            return Reaction::Pass;
        }
        let is_site = hit.owners.has(Owner::Schedule) || hit.owners.has(Owner::Site);
        let Some(library) = space.module_at(address).filter(|_| is_site) else {
            return Reaction::Pass;
        };
        let here = Address::Instruction(address - library.bias, library.module.build_id());
        self.on_arrival(family, hit, here)
    }
}
