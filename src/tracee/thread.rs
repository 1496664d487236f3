//! A traced thread, stopped or running.

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use super::checked;
use crate::arch::{Registers, SHADOW_STACK_REGISTER, VECTOR_REGISTERS};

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
        checked("read registers", ptrace::getregs(self.0)).map(Registers)
    }

    pub fn set_registers(&self, registers: Registers) {
        checked("set registers", ptrace::setregs(self.0, registers.0));
    }

    /// Reads or writes a set of registers, and gives its length. A machine may lack any of them.
    fn transfer(&self, request: libc::c_uint, set: usize, bytes: &mut [u8]) -> nix::Result<usize> {
        let mut buffer = libc::iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: bytes.len(),
        };
        // SAFETY: the kernel uses at most the bytes that `buffer` describes.
        let result = unsafe { libc::ptrace(request, self.0.as_raw(), set, &raw mut buffer) };
        Errno::result(result).map(|_| buffer.iov_len)
    }

    pub fn vector_registers(&self) -> Option<Vec<u8>> {
        let (set, longest) = VECTOR_REGISTERS;
        let mut bytes = vec![0; longest];
        let length = self
            .transfer(libc::PTRACE_GETREGSET, set, &mut bytes)
            .ok()?;
        bytes.truncate(length);
        Some(bytes)
    }

    /// `None` if the thread has no shadow stack.
    pub fn shadow_stack_pointer(&self) -> Option<u64> {
        let mut bytes = [0; 8];
        self.transfer(libc::PTRACE_GETREGSET, SHADOW_STACK_REGISTER, &mut bytes)
            .ok()?;
        Some(u64::from_ne_bytes(bytes))
    }

    pub fn set_shadow_stack_pointer(&self, pointer: u64) {
        let result = self.transfer(
            libc::PTRACE_SETREGSET,
            SHADOW_STACK_REGISTER,
            &mut pointer.to_ne_bytes(),
        );
        checked("move a shadow stack", result);
    }

    /// Where the thread tells the kernel which restartable sequence it is in. `None` if it has not
    /// registered for those, and before Linux 5.13.
    pub fn rseq_area(&self) -> Option<u64> {
        const GET_CONFIGURATION: libc::c_uint = 0x420f;
        let mut configuration = [0u64; 3];
        let (tid, size) = (self.0.as_raw(), size_of_val(&configuration));
        // SAFETY: the kernel writes at most `size` bytes.
        unsafe { libc::ptrace(GET_CONFIGURATION, tid, size, &raw mut configuration) };
        Some(configuration[0]).filter(|&area| area != 0)
    }

    pub fn signal_mask(&self) -> Option<u64> {
        let mut mask = 0u64;
        let (tid, size) = (self.0.as_raw(), size_of::<u64>());
        // SAFETY: the kernel writes `size` bytes.
        let result = unsafe { libc::ptrace(libc::PTRACE_GETSIGMASK, tid, size, &raw mut mask) };
        checked("read a signal mask", Errno::result(result)).map(|_| mask)
    }

    pub fn set_signal_mask(&self, mask: u64) {
        let (tid, size) = (self.0.as_raw(), size_of::<u64>());
        // SAFETY: the kernel reads `size` bytes.
        let result = unsafe { libc::ptrace(libc::PTRACE_SETSIGMASK, tid, size, &raw const mask) };
        checked("set a signal mask", Errno::result(result));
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

    pub fn detach(self) {
        self.restart(libc::PTRACE_DETACH, 0);
    }

    pub(super) fn restart(&self, request: libc::c_uint, signal: i32) {
        // SAFETY: these requests take integers. nix's wrappers cannot name real-time signals.
        let result = unsafe { libc::ptrace(request, self.0.as_raw(), 0usize, signal as usize) };
        checked("resume a thread", Errno::result(result));
    }
}

impl Running {
    /// Makes it stop soon, for this reason or another.
    pub fn interrupt(&self) {
        interrupt(self.0);
    }
}

pub(super) fn interrupt(tid: Pid) -> Option<()> {
    checked("stop a thread", ptrace::interrupt(tid))
}
