//! What each kind of stop means for the trial, and who gets to hear of it.

use nix::unistd::Pid;

use super::{End, Session};
use crate::arch::{Registers, Request, Split, Syscall};
use crate::checks::Fate;
use crate::journal::Gate;
use crate::ranks::Rank;
use crate::scenario::Layer;
use crate::space::{Owner, Owners};
use crate::supervise::observer::{Hit, Reaction};
use crate::supervise::observers::Segments;
use crate::supervise::trap_guard;
use crate::tracee::{Birth, SignalInfo, Stop, Stopped, TraceeEvent};
use crate::{inspect, lapses};

impl Session<'_> {
    pub(super) fn on_event(&mut self, event: TraceeEvent) -> Option<End> {
        match event {
            TraceeEvent::Ended(tid, status) => self.on_end(tid, status).map(End::Fate),
            TraceeEvent::Stopped(thread, stop)
                if !self.family.threads.contains_key(&thread.tid()) =>
            {
                self.early.insert(thread.tid(), Some((thread, stop)));
                None
            }
            TraceeEvent::Stopped(thread, stop) => self.on_stop(thread, stop),
        }
    }

    fn on_stop(&mut self, thread: Stopped, stop: Stop) -> Option<End> {
        let tid = thread.tid();
        log::trace!("stop: {} ({tid}) {stop:x?}", self.name_of(tid));
        if self.family.note_stop(&thread) {
            for observer in self.observers.each() {
                observer.on_first_stop(&mut self.family, &thread);
            }
        }
        let fate = match stop {
            Stop::Request(request) => return self.on_request(thread, request),
            Stop::Birth(child, birth) => return self.on_birth(thread, child, birth),
            Stop::Breakpoint => self.on_breakpoint(thread),
            Stop::Signal(signal) => self.on_signal(thread, signal),
            Stop::Step if self.family.take_step_trap(tid) => {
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
            Stop::Syscall => self.on_syscall(thread),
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
        if self
            .setting
            .client
            .as_mut()
            .is_some_and(|client| client.note_end(tid))
        {
            return self.on_end_of_client(status);
        }
        if !self.family.threads.contains_key(&tid) {
            self.early.insert(tid, None);
            return None;
        }
        if self.family.processes.contains_key(&tid) {
            for observer in self.observers.each() {
                observer.on_exit(&mut self.family, tid, status);
            }
        }
        let thread = self.family.threads[&tid].id;
        self.family.remove(tid);
        self.begun.remove(&tid);
        for observer in self.observers.each() {
            observer.on_end(&mut self.family, tid, thread);
        }
        self.detector.stop_stepping();
        let fate = Fate::from_wait_status(status);
        match self.setting.client {
            Some(_) => self.on_end_in_server(tid, fate),
            None => (tid == self.family.root).then_some(fate),
        }
    }

    fn on_birth(&mut self, parent: Stopped, child: Pid, birth: Birth) -> Option<End> {
        let home = self.family.threads[&parent.tid()].process;
        let is_thread = self.family.add_child(parent.tid(), child, birth) == home;
        // Python says nothing of its lines until it starts a thread.
        self.family.stops_at_syscalls |=
            is_thread && self.setting.job.schedule.layer() == Layer::Python;
        // A call test begins at its gates.
        if is_thread && (self.setting.call_test.is_none() || home != self.family.root) {
            self.begin(home, Some(&parent));
        }
        for observer in self.observers.each() {
            if is_thread {
                observer.on_thread(&mut self.family, &parent, child);
            } else {
                observer.on_fork(&mut self.family, &parent, child);
            }
        }
        if !is_thread && self.family.has_own_space(child) {
            self.begin_if_sharing(child);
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
        self.begun.remove(&thread.tid());
        self.note_rank(thread.tid());
        for observer in self.observers.each() {
            observer.on_exec(&mut self.family, thread.tid());
        }
        let job = self.setting.job;
        let watches_loading = self.setting.detail.is_some() || job.watch_variables;
        if watches_loading || self.setting.call_test.is_none() && self.command_needs_breakpoints() {
            self.watch_libraries(thread);
        }
        self.begin_if_sharing(thread.tid());
        // A call test's helper that runs programs again and again does not get the call test anywhere.
        if self.setting.call_test.is_none() {
            self.detector.note_progress();
        }
    }

    fn note_rank(&mut self, process: Pid) -> Option<()> {
        (process != self.family.root).then_some(())?;
        let variables = inspect::variables(process)?;
        let rank = Rank::of(|name| variables.get(name).cloned())?;
        let thread = self.family.threads.get(&process)?.id;
        self.family.lineage.note_rank(thread, rank.index);
        Some(())
    }

    pub(super) fn command_needs_breakpoints(&self) -> bool {
        self.setting.job.needs_breakpoints() || Segments::are_made()
    }

    /// Gets a process ready for breakpoints.
    pub(super) fn watch_libraries(&mut self, thread: &Stopped) {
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
                thread: test_thread,
                round,
            } => {
                self.family
                    .lineage
                    .identify(self.family.threads[&tid].id, test_thread);
                self.on_gate(&thread, Gate::TestThread(test_thread), round);
            }
            Request::MainGate => {
                if self.begun.is_empty() && self.setting.job.needs_breakpoints() {
                    self.watch_libraries(&thread);
                }
                self.on_gate(&thread, Gate::Main, 0);
            }
            Request::ExitGate => _ = self.on_gate(&thread, Gate::Exit, 0),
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
                return None;
            }
        }
        self.family.resume(thread, 0);
        None
    }

    fn on_syscall(&mut self, thread: Stopped) -> Option<Fate> {
        let tid = thread.tid();
        let registers = thread.registers();
        let Some((call, result)) =
            registers.and_then(|all| Some((all.syscall(), all.syscall_result()?)))
        else {
            if registers.is_some_and(|all| all.may_show_cores()) {
                self.family.stop_sharing_core();
            }
            if registers.is_some_and(|all| self.on_call(&thread, all)) {
                self.family.park_before_call(thread);
            } else {
                self.family.resume(thread, 0);
            }
            return None;
        };
        let will_restart = registers.is_some_and(|all| all.interrupted_call().is_some());
        if will_restart || result == -i64::from(libc::EINTR) {
            thread.hide_interruption();
        }
        self.family.awaits_connection &= !(call == Syscall::Accept && result >= 0);
        trap_guard::on_syscall(&mut self.family, &thread, call, result);
        for observer in self.observers.each() {
            observer.on_syscall(&mut self.family, tid, call, result);
        }
        let driver = self.observers.driver.as_mut();
        let is_parked =
            driver.is_some_and(|driver| driver.parks_after(&self.family, tid, call, result));
        self.pass_notices_on();
        if !is_parked {
            self.prepare_for_steps(&thread);
        }
        self.park_or_go_on(thread, is_parked)
    }

    fn on_interruption(&mut self, thread: Stopped) -> Option<Fate> {
        thread.hide_interruption();
        self.prepare_for_steps(&thread);
        self.step_or_resume(thread)
    }

    fn prepare_for_steps(&mut self, thread: &Stopped) {
        let driver = self.observers.driver.as_ref();
        let tid = thread.tid();
        if self.detector.is_stepping(tid) || driver.is_some_and(|driver| driver.is_stepping(tid)) {
            trap_guard::learn(&mut self.family, self.setting.tracer, thread);
        }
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
        self.family.share_core_with(thread.tid());
        let is_parked = self.on_hit(&thread, registers, owners);
        self.park_or_go_on(thread, is_parked)
    }

    /// Shows a hit to the observers, and gets the thread ready to go on. Says whether it may not yet.
    pub(super) fn on_hit(
        &mut self,
        thread: &Stopped,
        mut registers: Registers,
        mut owners: Owners,
    ) -> bool {
        let tid = thread.tid();
        let space = self.family.space(tid);
        if space.memory.is_closed() {
            let why = "a process that had closed itself with PR_SET_DUMPABLE has forked, and the child is at a breakpoint that only root could remove";
            lapses::note_breakdown(why.into());
        }
        if space.keep_out_of_sequence(thread, &registers) {
            owners = Owners::default();
        }
        if owners.is_empty() {
            space.clear_stray(registers.pc());
        }
        // Reading the list takes long, and only the history tells of a library that fails to load.
        if owners.has(Owner::Loader)
            && (self.observers.start_ups.is_some() || !space.loader_begins_change())
        {
            thread.set_registers(registers);
            self.refresh_libraries(thread);
        }
        if owners.has(Owner::Signals) {
            trap_guard::on_hook(&mut self.family, tid, &registers);
        }
        if let Some(recorder) = &mut self.observers.recorder
            && owners.has(Owner::FunctionEntry)
        {
            let is_new = recorder.on_function_entry(&mut self.family, tid, registers.pc());
            owners = self
                .family
                .space(tid)
                .owners(registers.pc())
                .unwrap_or(owners);
            if is_new == Some(true) {
                self.note_news();
            }
        }
        let hit = self.hit(tid, registers, owners);
        let reaction = self.show_to_observers(&hit);
        match (reaction, &mut self.observers.driver) {
            (Reaction::Hold { is_split }, _) => {
                for observer in self.observers.each() {
                    observer.on_held(&mut self.family, &hit, is_split);
                }
            }
            (Reaction::Park, _) => {
                for observer in self.observers.each() {
                    observer.on_parked(&mut self.family, &hit);
                }
            }
            (Reaction::Spin(fingerprint), Some(driver)) => driver.on_spin(hit.id, fingerprint),
            (Reaction::Repeat, Some(driver)) => driver.note_repeat(),
            _ => {}
        }
        self.pass_notices_on();
        if let Reaction::Enlarge(bytes) = reaction {
            registers.set_second_argument(bytes);
        }
        if !matches!(
            reaction,
            Reaction::Pass | Reaction::Repeat | Reaction::Park | Reaction::Spin(_)
        ) {
            self.note_news();
        }
        if !reaction.parks() {
            registers = self.step_over(thread, &hit, registers);
        }
        thread.set_registers(registers);
        trap_guard::repair(&mut self.family, self.setting.tracer, thread);
        reaction.parks()
    }

    pub(super) fn hit(&self, tid: Pid, registers: Registers, owners: Owners) -> Hit {
        let (id, driver) = (self.family.threads[&tid].id, self.observers.driver.as_ref());
        Hit {
            tid,
            id,
            process: self.family.threads[&tid].process,
            registers,
            owners,
            has_turn: driver.is_some_and(|driver| driver.scheduler().has_turn(id)),
            is_second_half: driver.is_some_and(|driver| driver.is_in_mid_instruction(id)),
        }
    }

    /// Gives the registers with which the thread goes on past the breakpoint.
    fn step_over(&mut self, thread: &Stopped, hit: &Hit, registers: Registers) -> Registers {
        let (space, tracer) = (self.family.space(hit.tid), &mut *self.setting.tracer);
        let old_value = self
            .observers
            .driver
            .as_mut()
            .and_then(|driver| driver.take_old_value(hit.id));
        let finished = old_value.and_then(|old| {
            let split = Split::of(&space.code(registers.pc())?, &registers)?;
            space.finish_split(tracer, thread, &split, &old)
        });
        finished.unwrap_or_else(|| space.step_over(tracer, thread, registers))
    }

    pub(super) fn park_or_go_on(&mut self, thread: Stopped, is_parked: bool) -> Option<Fate> {
        if is_parked {
            self.family.park(thread);
            return None;
        }
        self.step_or_resume(thread)
    }

    fn show_to_observers(&mut self, hit: &Hit) -> Reaction {
        let mut strongest = Reaction::Pass;
        for observer in self.observers.each() {
            match observer.on_breakpoint(&mut self.family, hit) {
                reaction if reaction.parks() => return reaction,
                Reaction::Pass => {}
                reaction => strongest = reaction,
            }
        }
        strongest
    }
}
