//! Runs a few bytes of our own in a stopped thread, and leaves no trace of having done so.

use super::thread::interrupt;
use super::{Stop, Stopped, TraceeEvent, Tracer, wait_for_any};
use crate::arch::{Excursion, Injection, Registers, SYSTEM_CALL};
use crate::inspect::{Memory, signal_bit};

/// The kernel would reset the handler of one of these if it struck while blocked.
const FAULTS: u64 = signal_bit(libc::SIGTRAP)
    | signal_bit(libc::SIGSEGV)
    | signal_bit(libc::SIGBUS)
    | signal_bit(libc::SIGFPE)
    | signal_bit(libc::SIGILL);

/// A stopped thread, and a place in its process for code.
pub struct Workbench<'a> {
    pub tracer: &'a mut Tracer,
    pub thread: &'a Stopped,
    pub memory: &'a Memory,
    /// Code that no thread is running or about to run.
    pub scratch: u64,
}

/// What came for a thread during an excursion, and must come again afterwards.
#[derive(Default)]
struct Postponed {
    interruption: bool,
    stop_signal: bool,
}

impl Workbench<'_> {
    /// Runs a copy of an instruction, and gives the registers after it. `None` if it faulted.
    pub fn run(&mut self, excursion: &Excursion) -> Option<Registers> {
        self.with_code(&excursion.code, !FAULTS, |bench, postponed| {
            bench.thread.set_registers(excursion.registers);
            if bench.advance(libc::PTRACE_CONT, postponed)? != Stop::Breakpoint {
                return None;
            }
            Some(excursion.finish(bench.thread.registers()?))
        })
    }

    /// Makes a system call on `buffer`, and gives the buffer afterwards. A signal that the thread
    /// had stopped for is lost.
    pub fn call(
        &mut self,
        call: Injection,
        buffer: [u8; Injection::BUFFER],
    ) -> Option<[u8; Injection::BUFFER]> {
        let before = self.thread.registers().filter(Registers::is_native)?;
        self.memory.write(before.spare_stack(), &buffer)?;
        let result = self.with_code(&SYSTEM_CALL, u64::MAX, |bench, postponed| {
            bench
                .thread
                .set_registers(call.registers(before, bench.scratch));
            bench.advance(libc::PTRACE_SYSCALL, postponed)?;
            bench.advance(libc::PTRACE_SYSCALL, postponed)?;
            let result = bench.thread.registers()?.syscall_result();
            // Only from this kind of stop does the kernel restart the call that the thread was in.
            interrupt(bench.thread.tid())?;
            bench.thread.restart(libc::PTRACE_CONT, 0);
            bench.next_stop()?;
            result
        });
        self.thread.set_registers(before);
        if result? != 0 {
            return None;
        }
        self.memory.read_array(before.spare_stack())
    }

    fn with_code<T>(
        &mut self,
        code: &[u8],
        mask: u64,
        work: impl FnOnce(&mut Self, &mut Postponed) -> Option<T>,
    ) -> Option<T> {
        let own_mask = self.thread.signal_mask()?;
        let own_code = self.memory.read_code(self.scratch, code.len())?;
        self.memory.write(self.scratch, code)?;
        self.thread.set_signal_mask(mask);
        let mut postponed = Postponed::default();
        let result = work(self, &mut postponed);
        self.memory.write(self.scratch, &own_code);
        self.thread.set_signal_mask(own_mask);
        if postponed.interruption {
            interrupt(self.thread.tid());
        }
        if postponed.stop_signal {
            self.thread.send(libc::SIGSTOP);
        }
        result
    }

    /// Lets the thread run until it stops for a reason that no mask could have kept away.
    fn advance(&mut self, request: libc::c_uint, postponed: &mut Postponed) -> Option<Stop> {
        loop {
            self.thread.restart(request, 0);
            match self.next_stop()? {
                Stop::Interrupted | Stop::JobControl => postponed.interruption = true,
                Stop::Signal(signal) if signal.number == libc::SIGSTOP => {
                    postponed.stop_signal = true;
                }
                stop => return Some(stop),
            }
        }
    }

    /// `None` if the thread has ended. That event is kept for later, as are all other threads'.
    fn next_stop(&mut self) -> Option<Stop> {
        let tid = self.thread.tid();
        if self.tracer.backlog.iter().any(|&(other, _)| other == tid) {
            return None;
        }
        loop {
            let Some((other, status)) = wait_for_any().ok()? else {
                // A leader that was killed stays silent until the rest of its process is reaped,
                // which this very loop does.
                continue;
            };
            let has_ended = !libc::WIFSTOPPED(status) || status >> 16 == libc::PTRACE_EVENT_EXEC;
            if other != tid || has_ended {
                self.tracer.backlog.push_back((other, status));
            }
            if other == tid {
                return match TraceeEvent::decode(tid, status) {
                    Some(TraceeEvent::Stopped(_, stop)) if !has_ended => Some(stop),
                    _ => None,
                };
            }
        }
    }
}
