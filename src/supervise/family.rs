//! The processes and threads of one trial, and their address spaces.

use std::collections::BTreeMap;

use nix::unistd::Pid;

use super::lineage::{Lineage, ThreadId};
use super::shared_core::SharedCore;
use crate::arch::SignalAction;
use crate::inspect::Wait;
use crate::space::AddressSpace;
use crate::tracee::{Birth, Running, Stopped};

pub struct Thread {
    pub id: ThreadId,
    pub process: Pid,
    /// What `pthread_self` gives it; `None` for the first thread of a process.
    pub handle: Option<u64>,
    control: Control,
    /// Its signal mask, if that blocks SIGTRAP.
    pub trap_mask: Option<u64>,
    /// No call that we saw has set that mask. The return from a signal handler may take it back.
    pub may_be_in_handler: bool,
    /// It has entered a function that changes this, and stops at system calls until it has done so.
    pub changing: Option<SignalSetting>,
    /// It is to stop as it enters and leaves every system call.
    pub stops_at_syscalls: bool,
    /// It is recorded, which takes stops at system calls as well.
    pub is_recorded: bool,
    /// It is parked as it enters a system call that is a site.
    pub is_before_call: bool,
    /// Where the call of MPI will return to that it has been seen in.
    pub mpi_return: Option<u64>,
    /// It was told to step, and the trap that follows has yet to be seen.
    owes_step_trap: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SignalSetting {
    Mask,
    TrapAction,
}

enum Control {
    /// Its parent has told us of it, and it has yet to report.
    Newborn,
    Running(Running),
    /// Its process is stopped until somebody sends it SIGCONT.
    JobStopped(Running),
    /// Somebody holds its [`Stopped`] for the moment, or it is not traced.
    Elsewhere,
    /// Stopped until further notice.
    Parked(Stopped),
}

#[derive(Clone, Copy)]
pub struct Process {
    /// Itself, or until `exec` the parent of a `vfork`.
    space_owner: Pid,
    /// The first instruction of its program; `None` before `exec`, and in a 32-bit one.
    pub scratch: Option<u64>,
    /// What it does on SIGTRAP, unless that is the default.
    pub trap_action: Option<SignalAction>,
    /// The functions that change that are not known, so its threads stop at every system call.
    pub has_unknown_libc: bool,
}

pub struct Family {
    /// The process whose end is the trial's end.
    pub root: Pid,
    pub lineage: Lineage,
    pub threads: BTreeMap<Pid, Thread>,
    pub processes: BTreeMap<Pid, Process>,
    /// Every thread is to stop as it enters and leaves every system call.
    pub stops_at_syscalls: bool,
    /// The same, until one has taken a connection.
    pub awaits_connection: bool,
    /// Where recorded threads are run.
    pub shared_core: Option<SharedCore>,
    /// Opened only when they are needed, which in most trials they are not.
    spaces: BTreeMap<Pid, AddressSpace>,
}

impl Thread {
    fn new(id: ThreadId, process: Pid, control: Control) -> Self {
        Self {
            id,
            process,
            handle: None,
            control,
            trap_mask: None,
            may_be_in_handler: false,
            changing: None,
            stops_at_syscalls: false,
            is_recorded: false,
            is_before_call: false,
            mpi_return: None,
            owes_step_trap: false,
        }
    }

    pub fn is_parked(&self) -> bool {
        matches!(self.control, Control::Parked(_))
    }

    pub fn parked(&self) -> Option<&Stopped> {
        match &self.control {
            Control::Parked(thread) => Some(thread),
            _ => None,
        }
    }
}

impl Process {
    fn new(pid: Pid, scratch: Option<u64>) -> Self {
        Self {
            space_owner: pid,
            scratch,
            trap_action: None,
            has_unknown_libc: false,
        }
    }
}

impl Family {
    /// `root` is traced already, or never will be.
    pub fn new(root: Pid, lineage: Lineage, scratch: Option<u64>) -> Self {
        let main = Thread::new(ThreadId::MAIN, root, Control::Newborn);
        let process = Process::new(root, scratch);
        Self {
            root,
            lineage,
            threads: BTreeMap::from([(root, main)]),
            processes: BTreeMap::from([(root, process)]),
            stops_at_syscalls: false,
            awaits_connection: false,
            shared_core: None,
            spaces: BTreeMap::new(),
        }
    }

    /// The address space of a thread, or of a process by its id.
    pub fn space(&mut self, tid: Pid) -> &mut AddressSpace {
        let pid = self.threads.get(&tid).map_or(tid, |thread| thread.process);
        let process = self.processes.get(&pid);
        let scratch = process.and_then(|process| process.scratch).unwrap_or(0);
        self.spaces
            .entry(process.map_or(pid, |process| process.space_owner))
            .or_insert_with(|| AddressSpace::new(tid, scratch))
    }

    /// A look at a thread's memory and libraries as they are now, of which no observer hears.
    pub fn current_view(&self, tid: Pid) -> AddressSpace {
        let process = self
            .threads
            .get(&tid)
            .and_then(|thread| self.processes.get(&thread.process));
        let known = process.and_then(|process| self.spaces.get(&process.space_owner));
        let mut space = known.map_or_else(|| AddressSpace::new(tid, 0), AddressSpace::another_view);
        space.refresh(tid);
        space
    }

    /// The child of a `vfork` uses its parent's, until it calls `exec`.
    pub fn has_own_space(&self, process: Pid) -> bool {
        let known = self.processes.get(&process);
        known.is_some_and(|known| known.space_owner == process)
    }

    pub fn tid_of(&self, id: ThreadId) -> Option<Pid> {
        let (&tid, _) = self.threads.iter().find(|(_, thread)| thread.id == id)?;
        Some(tid)
    }

    pub fn tids_in(&self, process: Pid) -> Vec<Pid> {
        let own = self
            .threads
            .iter()
            .filter(|(_, thread)| thread.process == process);
        own.map(|(&tid, _)| tid).collect()
    }

    pub fn process_mut(&mut self, tid: Pid) -> Option<&mut Process> {
        self.processes.get_mut(&self.threads.get(&tid)?.process)
    }

    /// Gives the child's process.
    pub fn add_child(&mut self, parent: Pid, child: Pid, birth: Birth) -> Pid {
        let Thread {
            id,
            process: home,
            trap_mask,
            ..
        } = self.threads[&parent];
        let is_thread = birth == Birth::Clone && is_thread_of(child, home);
        let process = if is_thread { home } else { child };
        if !is_thread {
            let mut copy = self.processes[&home];
            if birth != Birth::Vfork {
                if let Some(space) = self.spaces.get(&copy.space_owner) {
                    self.spaces.insert(child, space.fork(child));
                }
                copy.space_owner = child;
            }
            self.processes.insert(child, copy);
        }
        let id = self.lineage.add(id, process == self.root, !is_thread);
        let mut thread = Thread::new(id, process, Control::Newborn);
        thread.trap_mask = trap_mask;
        self.threads.insert(child, thread);
        process
    }

    /// The process is left with one thread, which has its leader's id, and a new address space.
    pub fn note_exec(&mut self, leader: &Stopped, former: Pid) {
        let pid = leader.tid();
        if former != pid {
            self.threads.remove(&former);
        }
        self.threads
            .entry(pid)
            .and_modify(|thread| thread.is_recorded = false);
        self.spaces.remove(&pid);
        let registers = leader.registers().filter(|registers| registers.is_native());
        let process = Process::new(pid, registers.map(|registers| registers.pc()));
        self.processes.insert(pid, process);
    }

    pub fn remove(&mut self, tid: Pid) {
        if let Some(core) = &mut self.shared_core {
            core.forget(tid);
        }
        self.threads.remove(&tid);
        // A leader is the last of its process to be reaped.
        self.processes.remove(&tid);
        self.spaces.remove(&tid);
    }

    /// A stop has come for the thread, and its handler has the [`Stopped`]. Says whether it is its first.
    pub fn note_stop(&mut self, thread: &Stopped) -> bool {
        let tid = thread.tid();
        let is_first = matches!(self.threads[&tid].control, Control::Newborn);
        if is_first
            && let Some(known) = self
                .threads
                .get_mut(&tid)
                .filter(|known| known.process != tid)
        {
            known.handle = thread
                .registers()
                .map(|registers| registers.thread_pointer());
        }
        self.set_control(tid, Control::Elsewhere);
        is_first
    }

    fn set_control(&mut self, tid: Pid, control: Control) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.control = control;
        }
    }

    /// `signal` is the one that it stopped for, or 0.
    pub fn resume(&mut self, thread: Stopped, signal: i32) {
        let tid = thread.tid();
        let is_watched = |known: &Thread| {
            known.changing.is_some()
                || known.stops_at_syscalls
                || known.is_recorded
                || known.may_be_in_handler
                || (self.processes.get(&known.process))
                    .is_some_and(|process| process.has_unknown_libc)
        };
        let running = if self.stops_at_syscalls
            || self.awaits_connection
            || self.threads.get(&tid).is_some_and(is_watched)
        {
            thread.resume_until_syscall(signal)
        } else {
            thread.resume(signal)
        };
        self.set_control(tid, Control::Running(running));
    }

    pub fn step(&mut self, thread: Stopped) {
        if let Some(known) = self.threads.get_mut(&thread.tid()) {
            known.owes_step_trap = true;
            known.control = Control::Running(thread.step());
        }
    }

    /// Whether the trap that the thread has stopped for may end a step of ours. Only one does.
    pub fn take_step_trap(&mut self, tid: Pid) -> bool {
        let thread = self.threads.get_mut(&tid);
        thread.is_some_and(|thread| std::mem::take(&mut thread.owes_step_trap))
    }

    /// A thread has come to a breakpoint, and will most likely come to many more.
    pub fn share_core_with(&mut self, tid: Pid) {
        if let Some(core) = &mut self.shared_core
            && self.threads[&tid].is_recorded
        {
            core.move_here(tid);
        }
    }

    pub fn stop_sharing_core(&mut self) {
        if let Some(core) = &mut self.shared_core {
            core.move_all_back();
        }
    }

    pub fn leave_to_job_control(&mut self, thread: Stopped) {
        self.set_control(thread.tid(), Control::JobStopped(thread.await_continue()));
    }

    pub fn park(&mut self, thread: Stopped) {
        self.set_control(thread.tid(), Control::Parked(thread));
    }

    pub fn park_before_call(&mut self, thread: Stopped) {
        (self.threads.entry(thread.tid())).and_modify(|known| known.is_before_call = true);
        self.park(thread);
    }

    pub fn take_parked_before_call(&mut self, id: ThreadId) -> Option<Stopped> {
        let tid = self.tid_of(id)?;
        std::mem::take(&mut self.threads.get_mut(&tid)?.is_before_call).then_some(())?;
        self.take_parked(tid)
    }

    pub fn take_parked(&mut self, tid: Pid) -> Option<Stopped> {
        let thread = self.threads.get_mut(&tid)?;
        match std::mem::replace(&mut thread.control, Control::Elsewhere) {
            Control::Parked(stopped) => Some(stopped),
            other => {
                thread.control = other;
                None
            }
        }
    }

    pub fn unpark(&mut self, tid: Pid) {
        if let Some(thread) = self.take_parked(tid) {
            self.resume(thread, 0);
        }
    }

    pub fn interrupt(&self, tid: Pid) {
        if let Some(Control::Running(thread) | Control::JobStopped(thread)) =
            self.threads.get(&tid).map(|known| &known.control)
        {
            thread.interrupt();
        }
    }

    /// Each thread that we do not keep stopped.
    pub fn moving(&self) -> impl Iterator<Item = (Pid, &Thread)> {
        let threads = self.threads.iter().map(|(&tid, thread)| (tid, thread));
        threads.filter(|(_, thread)| !thread.is_parked())
    }

    pub fn wait_of(&self, tid: Pid) -> Wait {
        let Some(thread) = self.threads.get(&tid) else {
            return Wait::of(tid);
        };
        let is_native =
            (self.processes.get(&thread.process)).is_some_and(|process| process.scratch.is_some());
        match (&thread.control, Wait::of(tid)) {
            (Control::Newborn, _) => Wait::Running,
            (Control::JobStopped(_), _) => Wait::Signal,
            (_, wait @ (Wait::Running | Wait::Gone)) => wait,
            // Its system calls have other numbers.
            _ if !is_native => Wait::Other,
            (_, wait) => wait,
        }
    }
}

fn is_thread_of(tid: Pid, process: Pid) -> bool {
    // SAFETY: the call takes integers, and signal 0 only asks whether the thread exists.
    unsafe { libc::syscall(libc::SYS_tgkill, process.as_raw(), tid.as_raw(), 0) == 0 }
}
