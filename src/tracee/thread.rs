//! A traced thread, stopped or running.

use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::arch::Registers;

/// A signal's place in a mask.
pub const fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// It stays stopped until it is resumed or killed.
#[derive(Debug)]
#[must_use]
pub struct Stopped(Pid);

#[derive(Debug)]
pub struct Running(Pid);

impl Stopped {
    pub(super) fn new(tid: Pid) -> Self {
        Self(tid)
    }

    pub fn tid(&self) -> Pid {
        self.0
    }

    pub fn registers(&self) -> Option<Registers> {
        ptrace::getregs(self.0).ok().map(Registers)
    }

    pub fn set_registers(&self, registers: Registers) {
        let _ = ptrace::setregs(self.0, registers.0);
    }

    pub fn vector_registers(&self) -> Option<impl std::hash::Hash + use<>> {
        let all = ptrace::getregset::<ptrace::regset::NT_PRFPREG>(self.0).ok()?;
        Some(crate::arch::vector_state(all))
    }

    pub fn signal_mask(&self) -> Option<u64> {
        let mut mask = 0u64;
        let (tid, size) = (self.0.as_raw(), size_of::<u64>());
        // SAFETY: the kernel writes `size` bytes.
        let result = unsafe { libc::ptrace(libc::PTRACE_GETSIGMASK, tid, size, &raw mut mask) };
        (result == 0).then_some(mask)
    }

    pub fn set_signal_mask(&self, mask: u64) {
        let (tid, size) = (self.0.as_raw(), size_of::<u64>());
        // SAFETY: the kernel reads `size` bytes.
        unsafe { libc::ptrace(libc::PTRACE_SETSIGMASK, tid, size, &raw const mask) };
    }

    /// Keeps the call that this stop interrupted from failing, which untraced it would not.
    pub fn hide_interruption(&self) {
        if let Some(mut registers) = self.registers()
            && registers.restart_interrupted_call()
        {
            self.set_registers(registers);
        }
    }

    /// Queues a signal, which the thread meets once it runs.
    pub fn send(&self, signal: i32) {
        // SAFETY: the call takes integers. A stopped tracee's id cannot have passed to another.
        unsafe { libc::syscall(libc::SYS_tkill, self.0.as_raw(), signal) };
    }

    /// `signal` is the one that it stopped for, or 0 to take that away.
    pub fn resume(self, signal: i32) -> Running {
        self.restart(libc::PTRACE_CONT, signal);
        Running(self.0)
    }

    /// The same, but it stops when it next enters or leaves a system call.
    pub fn resume_until_syscall(self, signal: i32) -> Running {
        self.restart(libc::PTRACE_SYSCALL, signal);
        Running(self.0)
    }

    pub fn step(self) -> Running {
        self.restart(libc::PTRACE_SINGLESTEP, 0);
        Running(self.0)
    }

    /// Leaves it to job control: it reports again when its process is continued.
    pub fn await_continue(self) -> Running {
        self.restart(libc::PTRACE_LISTEN, 0);
        Running(self.0)
    }

    pub fn detach(self, signal: i32) {
        self.restart(libc::PTRACE_DETACH, signal);
    }

    pub(super) fn restart(&self, request: libc::c_uint, signal: i32) {
        // SAFETY: these requests take integers. nix's wrappers cannot name real-time signals.
        unsafe { libc::ptrace(request, self.0.as_raw(), 0usize, signal as usize) };
    }
}

impl Running {
    /// Makes it stop soon, for this reason or another.
    pub fn interrupt(&self) {
        let _ = ptrace::interrupt(self.0);
    }
}
