//! Keeps a program's own use of SIGTRAP intact.
//!
//! When a breakpoint or a step strikes a thread that blocks or ignores SIGTRAP, the kernel unblocks
//! it and throws its handler away. So we learn both beforehand, by stopping wherever libc changes
//! them, and put them back after each trap of ours.

use nix::unistd::Pid;

use super::family::{Family, SignalSetting};
use crate::arch::{Injection, Registers, SignalAction, Syscall};
use crate::elf::Mapped;
use crate::inspect::{self, signal_bit};
use crate::space::Owner;
use crate::tracee::{Stopped, Tracer};

const TRAP: u64 = signal_bit(libc::SIGTRAP);
const SET_ACTION: &str = "sigaction";
const SET_MASK: [&str; 2] = ["pthread_sigmask", "sigprocmask"];

/// Learns how things stand, before the first trap. The thread must not have stopped for a signal.
pub fn learn(family: &mut Family, tracer: &mut Tracer, thread: &Stopped) {
    // An interruption is reported before a trap that has struck already, and has done its harm.
    let is_trap_due =
        || inspect::status(thread.tid()).is_some_and(|status| status.sigpnd & TRAP != 0);
    if lost_mask(family, thread).is_some() && is_trap_due() {
        return;
    }
    let was_blocked = blocks_traps(family, thread.tid());
    note_mask(family, thread);
    let is_newly_blocked = blocks_traps(family, thread.tid()) && !was_blocked;
    if let Some(known) = family.threads.get_mut(&thread.tid()) {
        known.may_be_in_handler |= is_newly_blocked;
    }
    if !has_action(thread.tid()) {
        return;
    }
    let query = Injection::GetSignalAction(libc::SIGTRAP);
    let space = family.space(thread.tid());
    let answer = space
        .workbench(tracer, thread)
        .call(query, Default::default());
    if let Some(action) = answer {
        note_action(family, thread.tid(), SignalAction(action));
    }
}

/// Has threads stop where they may change either, if `libraries` has the C library in it.
pub fn hook(family: &mut Family, tid: Pid, libraries: &[Mapped]) {
    for library in libraries {
        let names = SET_MASK.iter().chain([&SET_ACTION]);
        let functions = names.filter_map(|name| library.c_function(name));
        family.space(tid).set(Owner::Signals, functions);
        if let Some(process) = family
            .process_mut(tid)
            .filter(|_| library.module.is_static())
        {
            process.has_unknown_libc = library.c_function(SET_ACTION).is_none();
        }
    }
}

/// A thread has entered one of those functions.
pub fn on_hook(family: &mut Family, tid: Pid, registers: &Registers) {
    let library = family.space(tid).module_at(registers.pc());
    let sets_action = library.and_then(|libc| libc.c_function(SET_ACTION)) == Some(registers.pc());
    let is_other_signal = sets_action && registers.argument(0) as i32 != libc::SIGTRAP;
    let only_asks = registers.argument(1) == 0;
    if let Some(thread) = family.threads.get_mut(&tid)
        && !is_other_signal
        && !only_asks
    {
        thread.changing.get_or_insert(if sets_action {
            SignalSetting::TrapAction
        } else {
            SignalSetting::Mask
        });
    }
}

/// The thread is leaving a system call, which may be the one that the function makes.
pub fn on_syscall(family: &mut Family, thread: &Stopped, call: Syscall, result: i64) -> Option<()> {
    let may_be_any = family.process_mut(thread.tid())?.has_unknown_libc;
    let known = family.threads.get_mut(&thread.tid())?;
    let is_hooked = may_be_any || known.changing.is_some();
    // musl changes the mask before it sets the first handler.
    let sets_action = matches!(call, Syscall::SetSignalAction { .. });
    known
        .changing
        .take_if(|setting| *setting == SignalSetting::Mask || sets_action);
    if is_hooked || known.may_be_in_handler {
        note_mask(family, thread);
    }
    is_hooked.then_some(())?;
    if let Syscall::SetSignalAction {
        signal: libc::SIGTRAP,
        action,
    } = call
        && result == 0
    {
        let action = family.space(thread.tid()).memory.read_array(action)?;
        note_action(family, thread.tid(), SignalAction(action));
    }
    Some(())
}

/// Whether the thread has SIGTRAP unblocked only because a trap has just struck it.
pub fn lost_mask(family: &Family, thread: &Stopped) -> Option<u64> {
    let mask = family.threads.get(&thread.tid())?.trap_mask?;
    // If anything else differs, the mask has changed where we could not see it.
    (thread.signal_mask()? == mask & !TRAP).then_some(mask)
}

/// Undoes what a trap of ours has done.
pub fn repair(family: &mut Family, tracer: &mut Tracer, thread: &Stopped) {
    if let Some(mask) = lost_mask(family, thread) {
        thread.set_signal_mask(mask);
    }
    restore_action(family, tracer, thread);
}

/// Gives the signal with which to resume a thread that has stopped for a SIGTRAP of its own.
pub fn deliver_trap(family: &mut Family, tracer: &mut Tracer, thread: &Stopped) -> i32 {
    // Another thread's trap, which we have yet to see, may have thrown the handler away.
    if restore_action(family, tracer, thread) {
        thread.send(libc::SIGTRAP);
        return 0;
    }
    if let Some(process) = family.process_mut(thread.tid()) {
        process.trap_action.take_if(|action| action.is_one_shot());
    }
    libc::SIGTRAP
}

fn restore_action(family: &mut Family, tracer: &mut Tracer, thread: &Stopped) -> bool {
    let tid = thread.tid();
    match family
        .process_mut(tid)
        .and_then(|process| process.trap_action)
    {
        Some(action) if !has_action(tid) => {
            let mut workbench = family.space(tid).workbench(tracer, thread);
            workbench.call(Injection::SetSignalAction(libc::SIGTRAP), action.0);
            true
        }
        _ => false,
    }
}

pub fn note_mask(family: &mut Family, thread: &Stopped) {
    if let Some(known) = family.threads.get_mut(&thread.tid()) {
        known.trap_mask = thread.signal_mask().filter(|mask| mask & TRAP != 0);
        known.may_be_in_handler &= known.trap_mask.is_some();
    }
}

fn blocks_traps(family: &Family, tid: Pid) -> bool {
    family
        .threads
        .get(&tid)
        .is_some_and(|known| known.trap_mask.is_some())
}

fn note_action(family: &mut Family, tid: Pid, action: SignalAction) {
    if let Some(process) = family.process_mut(tid) {
        process.trap_action = (!action.is_default()).then_some(action);
    }
}

fn has_action(tid: Pid) -> bool {
    inspect::survives(tid, libc::SIGTRAP)
}
