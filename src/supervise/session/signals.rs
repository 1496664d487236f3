//! The trial's own signals, and which of them are crashes.

use std::collections::BTreeMap;

use nix::unistd::Pid;

use super::Session;
use crate::checks::{CrashPlace, Fate};
use crate::elf::file_name;
use crate::inspect::{self, signal_bit};
use crate::note::Note;
use crate::startup::signal_name;
use crate::supervise::outcome::Victim;
use crate::supervise::stacks::{RawStack, ThreadStack};
use crate::supervise::{python, trap_guard};
use crate::tracee::{SignalInfo, Stopped};
use crate::trial::fatal;

/// What kills a child that tries an instruction or a system call, to see whether the machine has it.
const FEATURE_TESTS: [i32; 2] = [libc::SIGILL, libc::SIGSYS];

#[derive(Default)]
pub struct Incidents {
    /// The fault that each thread's handler was last given.
    handled: BTreeMap<Pid, SignalInfo>,
    /// The first child that died as such a test would. It is a crash only if the run fails too.
    feature_test: Option<(i32, CrashPlace, ThreadStack)>,
    /// The first thread of the root that called `exit`.
    exit: Option<ThreadStack>,
    pub met_ignored_signal: bool,
    pub victim: Option<Victim>,
}

impl Incidents {
    pub fn feature_test_note(&self) -> Option<Note> {
        let (signal, ..) = self.feature_test.as_ref()?;
        Some(Note::ChildProbed {
            signal: signal_name(*signal),
        })
    }
}

impl Session<'_> {
    pub(super) fn on_signal(&mut self, thread: Stopped, signal: SignalInfo) -> Option<Fate> {
        // With the program's own SIGTRAP blocked and pending, a trap of ours arrives as that.
        if signal.number == libc::SIGTRAP && trap_guard::lost_mask(&self.family, &thread).is_some()
        {
            if let Some((registers, owners)) = self.our_breakpoint(&thread) {
                let is_parked = self.on_hit(&thread, registers, owners);
                thread.send(libc::SIGTRAP);
                return self.park_or_go_on(thread, is_parked);
            }
            if self.family.take_step_trap(thread.tid()) {
                trap_guard::repair(&mut self.family, self.setting.tracer, &thread);
                thread.send(libc::SIGTRAP);
                return self.step_or_resume(thread);
            }
        }
        self.on_own_signal(thread, signal)
    }

    pub(super) fn on_own_signal(&mut self, thread: Stopped, signal: SignalInfo) -> Option<Fate> {
        let tid = thread.tid();
        self.detector.stop_stepping();
        thread.hide_interruption();
        let mut number = signal.number;
        self.incidents.met_ignored_signal |= self.may_have_woken_another(tid, number);
        if number == libc::SIGTRAP {
            number = trap_guard::deliver_trap(&mut self.family, self.setting.tracer, &thread);
        }
        if fatal::SIGNALS.iter().any(|&fault| fault as i32 == number) {
            if inspect::survives(tid, number) {
                self.incidents.handled.insert(tid, signal);
            } else if let Some(fate) = self.on_fatal_signal(&thread, signal) {
                self.family.park(thread);
                return Some(fate);
            }
        }
        self.family.resume(thread, number);
        None
    }

    /// The kernel queues even an ignored signal for a tracee. It may wake one thread for that, while
    /// another takes the signal, and then the first's call fails with no stop at which to hide it.
    fn may_have_woken_another(&self, tid: Pid, signal: i32) -> bool {
        const IGNORED_BY_DEFAULT: [i32; 3] = [libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH];
        IGNORED_BY_DEFAULT.contains(&signal)
            && inspect::status(tid)
                .is_some_and(|status| status.threads > 1 && status.sigcgt & signal_bit(signal) == 0)
    }

    /// A crash in any process ends the trial, whose parent might otherwise wait for it for ever.
    fn on_fatal_signal(&mut self, thread: &Stopped, mut signal: SignalInfo) -> Option<Fate> {
        let tid = thread.tid();
        let process = self.family.threads[&tid].process;
        let is_child = process != self.family.root;
        if is_child
            && signal
                .sender
                .is_some_and(|sender| sender != inspect::own_id(process))
        {
            return None;
        }
        let stack = self.take_stack(thread);
        // A crash handler raises the signal again, and that says nothing of the address.
        if stack.is_in_signal_handler()
            && let Some(first) = self.incidents.handled.get(&tid)
            && first.number == signal.number
        {
            signal.address = signal.address.or(first.address);
        }
        let mut state = signal_name(signal.number);
        if let Some(address) = signal.address {
            state += &format!(" at address {address:#x}");
        }
        let place = CrashPlace {
            pid: process.as_raw(),
            tid: tid.as_raw(),
            function: stack.culprit_name(),
            function_id: stack.culprit_id(),
            program: Some(program_of(tid)),
            child: is_child.then(|| program_of(tid)),
        };
        let stack = self.label(tid, state, stack);
        if is_child
            && FEATURE_TESTS.contains(&signal.number)
            && self.forked_child() != Some(process)
        {
            self.incidents
                .feature_test
                .get_or_insert((signal.number, place, stack));
            return None;
        }
        let cause = self.late_request_for_gil(tid, &stack.stack);
        let is_unmapped = |address| self.family.space(tid).memory.read(address, 1).is_none();
        self.incidents.victim = Some(Victim {
            is_unmapped: signal.address.is_some_and(is_unmapped),
            thread: self.family.lineage.actor(self.family.threads[&tid].id),
            address: signal.address,
            cause,
        });
        self.stacks = vec![stack];
        Some(Fate::Killed(signal.number, place))
    }

    /// Python ends a thread that asks for the GIL while it exits, and once it has, there is no GIL to ask for.
    fn late_request_for_gil(&mut self, tid: Pid, stack: &RawStack) -> Option<String> {
        let (process, (library, offset)) =
            (self.family.threads[&tid].process, stack.gil_request()?);
        (tid != process).then_some(())?;
        self.stop_threads(&[process]);
        let main = self.family.threads.get(&process)?.parked()?;
        RawStack::take(main, &self.family.current_view(tid)).is_exiting().then(|| {
            format!(
                "{} asked for the GIL ({}) while {} was shutting Python down at exit, which a thread in {} does not survive.",
                self.name_of(tid),
                library.origin(offset),
                self.name_of(process),
                library.name()
            )
        })
    }

    pub(super) fn note_exit(&mut self, thread: &Stopped, status: i32) {
        if self.incidents.exit.is_none() {
            let stack = self.take_stack(thread);
            let state = format!("called exit({status})");
            self.incidents.exit = Some(self.label(thread.tid(), state, stack));
        }
    }

    /// The fate that is reported, with the stack that belongs to it.
    pub(super) fn final_fate(&mut self, fate: Fate) -> Fate {
        let has_failed = !matches!(fate, Fate::Exited(0) | Fate::CutOff | Fate::Killed(..));
        if has_failed && let Some((signal, place, stack)) = self.incidents.feature_test.take() {
            self.stacks = vec![stack];
            return Fate::Killed(signal, place);
        }
        if matches!(fate, Fate::Exited(_)) {
            self.stacks.extend(self.incidents.exit.take());
        }
        fate
    }

    fn take_stack(&mut self, thread: &Stopped) -> RawStack {
        let space = self.family.current_view(thread.tid());
        let python = python::threads(self.family.threads[&thread.tid()].process, &space);
        RawStack::take_with(thread, &space, &python)
    }
}

pub(super) fn program_of(tid: Pid) -> String {
    file_name(std::fs::read_link(format!("/proc/{tid}/exe")).unwrap_or_default())
}
