//! In a plain run, says which thread and step a fatal signal struck, then lets it kill the process.

use std::ffi::c_int;
use std::io::{Cursor, Write};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

use super::leak;
use crate::journal::Journal;
use crate::scenario::{Plan, Scenario};

/// The signals by which a program's own errors end it.
pub const SIGNALS: [Signal; 7] = [
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGILL,
    Signal::SIGFPE,
    Signal::SIGABRT,
    Signal::SIGTRAP,
    Signal::SIGSYS,
];

struct Context {
    scenario: &'static Scenario,
    plan: &'static Plan,
    journal: &'static Journal,
}

static CONTEXT: OnceLock<Context> = OnceLock::new();

pub fn announce_signals(
    scenario: &'static Scenario,
    plan: &'static Plan,
    journal: &'static Journal,
) {
    CONTEXT.get_or_init(|| Context {
        scenario,
        plan,
        journal,
    });
    give_thread_a_signal_stack();
    let action = SigAction::new(
        SigHandler::Handler(announce),
        SaFlags::SA_ONSTACK,
        SigSet::empty(),
    );
    for signal in SIGNALS {
        // SAFETY: `announce` neither allocates nor locks.
        let Ok(theirs) = (unsafe { sigaction(signal, &action) }) else {
            continue;
        };
        // A preloaded tool that handles the signal may mean to survive it.
        if !matches!(theirs.handler(), SigHandler::SigDfl) {
            // SAFETY: that handler was in force before.
            let _ = unsafe { sigaction(signal, &theirs) };
        }
    }
}

/// Lets the handler run even when the signal is a stack overflow.
pub fn give_thread_a_signal_stack() {
    if CONTEXT.get().is_none() {
        return;
    }
    let mut stack = libc::stack_t {
        ss_sp: std::ptr::null_mut(),
        ss_flags: 0,
        ss_size: 0,
    };
    // SAFETY: this only reads the thread's setting, into `stack`.
    unsafe { libc::sigaltstack(std::ptr::null(), &mut stack) };
    // A sanitizer brings a stack of its own, and unmaps whichever it finds when the thread ends.
    if stack.ss_flags & libc::SS_DISABLE == 0 {
        return;
    }
    let memory = leak::forever(Box::<[u8]>::new_uninit_slice(64 << 10));
    stack = libc::stack_t {
        ss_sp: memory.cast(),
        ss_flags: 0,
        ss_size: memory.len(),
    };
    // SAFETY: the memory is never freed.
    unsafe { libc::sigaltstack(&stack, std::ptr::null_mut()) };
}

extern "C" fn announce(number: c_int) {
    let (Some(context), Ok(signal)) = (CONTEXT.get(), Signal::try_from(number)) else {
        return;
    };
    let mut message = Cursor::new([0; 1024]);
    let _ = describe(&mut message, signal, context);
    let _ = nix::unistd::write(
        std::io::stderr(),
        &message.get_ref()[..message.position() as usize],
    );
    // SAFETY: the default action needs no handler.
    let _ = unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) };
    let _ = raise(signal);
}

fn describe(out: &mut impl Write, signal: Signal, context: &Context) -> std::io::Result<()> {
    let Context {
        scenario,
        plan,
        journal,
    } = context;
    let tid = nix::unistd::gettid().as_raw();
    let test_thread = journal.test_thread(plan, tid);
    let mut running = plan
        .calls
        .iter()
        .zip(&journal.slots)
        .filter(|(_, slot)| slot.started.load(Relaxed) > slot.ended.load(Relaxed));
    let step = running
        .find(|(call, _)| test_thread.is_none_or(|thread| call.thread == thread))
        .and_then(|(call, _)| scenario.steps().nth(call.step));

    match test_thread {
        Some(thread) => write!(out, "regtest: {signal} on thread-{thread}")?,
        None if tid as u32 == std::process::id() => {
            write!(out, "regtest: {signal} on the main thread")?
        }
        None => write!(out, "regtest: {signal} on a library's own thread")?,
    }
    match (step, journal.stage()) {
        (Some(step), _) => write!(out, " during {}", step.call)?,
        (None, stage) => write!(out, " {stage}")?,
    }
    writeln!(
        out,
        "\nregtest: for the stack and a replay file, run `regtest hunt` with the same options"
    )
}
