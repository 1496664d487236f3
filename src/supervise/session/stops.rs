//! What each kind of stop means for the trial, and who gets to hear of it.

use nix::unistd::Pid;

use super::{End, Session};
use crate::arch::{Registers, Request};
use crate::checks::Fate;
use crate::journal::Gate;
use crate::space::{Owner, Owners};
use crate::supervise::observers::{Cue, Hit, Reaction};
use crate::supervise::trap_guard;
use crate::tracee::{Birth, Event, SignalInfo, Stop, Stopped};

impl Session<'_> {
    pub(super) fn on_event(&mut self, event: Event) -> Option<End> {
        match event {
            Event::Ended(tid, status) => self.on_end(tid, status).map(End::Fate),
            Event::Stopped(thread, stop) if !self.family.threads.contains_key(&thread.tid()) => {
                self.early.insert(thread.tid(), Some((thread, stop)));
                None
            }
            Event::Stopped(thread, stop) => self.on_stop(thread, stop),
        }
    }

    fn on_stop(&mut self, thread: Stopped, stop: Stop) -> Option<End> {
        let tid = thread.tid();
        log::trace!("stop: {} ({tid}) {stop:x?}", self.name_of(tid));
        self.family.note_stop(tid);
        let fate = match stop {
            Stop::Request(request) => return self.on_request(thread, request),
            Stop::Birth(child, birth) => return self.on_birth(thread, child, birth),
            Stop::Breakpoint => self.on_breakpoint(thread),
            Stop::Signal(signal) => self.on_signal(thread, signal),
            Stop::Step if self.family.threads[&tid].has_been_stepped => {
                trap_guard::repair(&mut self.family, self.setting.tracer, &thread);
                self.step_or_resume(thread)
            }
            Stop::Step => self.on_signal(thread, SignalInfo::TRAP),
            Stop::Interrupted => self.on_interruption(thread),
            Stop::Exec { former } => {
                self.on_exec(&thread, former);
                self.family.resume(thread, 0);
                None
            }
            Stop::Syscall => {
                trap_guard::on_syscall(&mut self.family, &thread);
                self.family.resume(thread, 0);
                None
            }
            Stop::JobControl => {
                self.detector.stop_stepping();
                self.family.leave_to_job_control(thread);
                None
            }
        };
        fate.map(End::Fate)
    }

    fn on_end(&mut self, tid: Pid, status: i32) -> Option<Fate> {
        log::trace!("end: {} ({tid}) with status {status:#x}", self.name_of(tid));
        if !self.family.threads.contains_key(&tid) {
            self.early.insert(tid, None);
            return None;
        }
        if self.family.processes.contains_key(&tid) {
            for observer in self.observers.each() {
                observer.on_exit(&mut self.family, tid, status);
            }
        }
        self.family.remove(tid);
        for observer in self.observers.each() {
            observer.on_end(tid);
        }
        self.detector.stop_stepping();
        (tid == self.family.root).then(|| Fate::from_wait_status(status))
    }

    fn on_birth(&mut self, parent: Stopped, child: Pid, birth: Birth) -> Option<End> {
        let home = self.family.threads[&parent.tid()].process;
        let is_thread = self.family.add_child(parent.tid(), child, birth) == home;
        for observer in self.observers.each() {
            if is_thread {
                observer.on_thread(&mut self.family, &parent, child);
            } else {
                observer.on_fork(&mut self.family, &parent, child);
            }
        }
        self.detector.stop_stepping();
        self.family.resume(parent, 0);
        match self.early.remove(&child)? {
            Some((thread, stop)) => self.on_stop(thread, stop),
            None => {
                self.family.remove(child);
                None
            }
        }
    }

    fn on_exec(&mut self, thread: &Stopped, former: Pid) {
        self.family.note_exec(thread, former);
        for observer in self.observers.each() {
            observer.on_exec(&mut self.family, thread.tid());
        }
        let job = self.setting.job;
        let watches_loading = self.setting.detail.is_some() || job.watch_variables;
        if watches_loading || self.setting.race.is_none() && job.needs_breakpoints() {
            self.watch_libraries(thread);
        }
        // A race's helper that runs programs again and again does not get the race anywhere.
        if self.setting.race.is_none() {
            self.detector.note_progress();
        }
    }

    /// Gets a process ready for breakpoints.
    fn watch_libraries(&mut self, thread: &Stopped) {
        trap_guard::learn(&mut self.family, self.setting.tracer, thread);
        self.refresh_libraries(thread);
        self.family.space(thread.tid()).hook_loader();
    }

    fn refresh_libraries(&mut self, thread: &Stopped) {
        let change = self.family.space(thread.tid()).refresh(thread.tid());
        trap_guard::hook(&mut self.family, thread.tid(), &change.added);
        for observer in self.observers.each() {
            observer.on_libraries(&mut self.family, thread, &change);
        }
        let known = self.seen_libraries.len();
        let added = change.added.iter().map(|mapped| &raw const *mapped.module);
        self.seen_libraries.extend(added);
        if self.seen_libraries.len() > known {
            self.note_news();
        }
    }

    fn on_request(&mut self, thread: Stopped, request: Request) -> Option<End> {
        let tid = thread.tid();
        match request {
            Request::Ready => return Some(End::Ready(thread)),
            Request::Gate {
                thread: racer,
                round,
            } => {
                self.family
                    .lineage
                    .identify(self.family.threads[&tid].id, racer);
                self.on_arrival(&thread, Gate::Racer(racer), round);
            }
            Request::MainGate => {
                if !self.has_begun && self.setting.job.needs_breakpoints() {
                    self.watch_libraries(&thread);
                }
                self.on_arrival(&thread, Gate::Main, 0);
            }
            Request::ExitGate => self.on_arrival(&thread, Gate::Exit, 0),
            Request::Exit { status } => {
                self.note_exit(&thread, status);
                if (self.setting.should_stop)(&Fate::Exited(status)) {
                    self.family.park(thread);
                    return Some(End::Fate(Fate::Exited(status)));
                }
            }
            Request::StopTracing => {
                self.family.park(thread);
                self.detach_root();
                self.setting.traced = false;
                self.detector.lose_sight();
                self.observers.director = None;
                return None;
            }
        }
        self.family.resume(thread, 0);
        None
    }

    fn on_arrival(&mut self, thread: &Stopped, gate: Gate, round: usize) {
        trap_guard::note_mask(&mut self.family, thread);
        if let Some(director) = &mut self.observers.director {
            director.on_arrival(thread.tid(), gate, round);
        }
    }

    fn on_interruption(&mut self, thread: Stopped) -> Option<Fate> {
        thread.hide_interruption();
        let director = self.observers.director.as_mut();
        if director.is_some_and(|director| director.sets_aside(thread.tid(), None)) {
            self.family.park(thread);
            return None;
        }
        if self.detector.is_stepping(thread.tid()) {
            trap_guard::learn(&mut self.family, self.setting.tracer, &thread);
        }
        self.step_or_resume(thread)
    }

    /// The registers at the breakpoint that the thread is just past, and its owners, if it is ours.
    pub(super) fn our_breakpoint(&mut self, thread: &Stopped) -> Option<(Registers, Owners)> {
        let mut registers = thread.registers()?;
        registers.set_pc(registers.breakpoint_address());
        let owners = self.family.space(thread.tid()).owners(registers.pc())?;
        Some((registers, owners))
    }

    fn on_breakpoint(&mut self, thread: Stopped) -> Option<Fate> {
        let Some((registers, owners)) = self.our_breakpoint(&thread) else {
            return self.on_own_signal(thread, SignalInfo::TRAP);
        };
        let is_parked = self.on_hit(&thread, registers, owners);
        self.after_hit(thread, is_parked)
    }

    /// Shows a hit to the observers, and gets the thread ready to go on. Says whether it may not yet.
    pub(super) fn on_hit(
        &mut self,
        thread: &Stopped,
        mut registers: Registers,
        owners: Owners,
    ) -> bool {
        let tid = thread.tid();
        if owners.is_empty() {
            self.family.space(tid).clear_stray(registers.pc());
        }
        if owners.has(Owner::Loader) {
            thread.set_registers(registers);
            self.refresh_libraries(thread);
        }
        if owners.has(Owner::Signals) {
            trap_guard::on_hook(&mut self.family, tid, &registers);
        }
        let hit = Hit {
            tid,
            id: self.family.threads[&tid].id,
            process: self.family.threads[&tid].process,
            registers,
            owners,
        };
        let reaction = self.show(&hit);
        if let Reaction::Hold { is_last } = reaction {
            for observer in self.observers.each() {
                observer.on_held(&mut self.family, &hit);
            }
            if is_last {
                self.cue(Cue::AllHeld);
            }
        }
        if let Reaction::Enlarge(bytes) = reaction {
            registers.set_second_argument(bytes);
        }
        if reaction != Reaction::Pass {
            self.note_news();
        }
        let is_parked = matches!(reaction, Reaction::Park | Reaction::Hold { .. });
        if is_parked {
            thread.set_registers(registers);
        } else {
            let space = self.family.space(tid);
            thread.set_registers(space.step_over(self.setting.tracer, thread, registers));
        }
        trap_guard::repair(&mut self.family, self.setting.tracer, thread);
        is_parked
    }

    pub(super) fn after_hit(&mut self, thread: Stopped, is_parked: bool) -> Option<Fate> {
        if is_parked {
            self.family.park(thread);
            return None;
        }
        self.step_or_resume(thread)
    }

    fn show(&mut self, hit: &Hit) -> Reaction {
        let mut strongest = Reaction::Pass;
        for observer in self.observers.each() {
            match observer.on_breakpoint(&mut self.family, hit) {
                park @ (Reaction::Park | Reaction::Hold { .. }) => return park,
                Reaction::Pass => {}
                reaction => strongest = reaction,
            }
        }
        strongest
    }
}
