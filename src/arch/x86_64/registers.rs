//! A copy of a stopped thread's registers.

use iced_x86::Register;

use super::calling::REQUEST_MARK;
use crate::arch::Request;

#[derive(Clone, Copy)]
pub struct Registers(pub libc::user_regs_struct);

impl Registers {
    /// What `pthread_self` gives the thread.
    pub fn thread_pointer(&self) -> u64 {
        self.0.fs_base
    }

    /// At the first instruction of a function, where its return address is.
    pub fn stack_pointer(&self) -> u64 {
        self.0.rsp
    }

    pub fn pc(&self) -> u64 {
        self.0.rip
    }

    pub fn set_pc(&mut self, pc: u64) {
        self.0.rip = pc;
    }

    /// Where the breakpoint is, if one has just been hit.
    pub fn breakpoint_address(&self) -> u64 {
        self.0.rip.wrapping_sub(1)
    }

    /// An integer argument of the function that is being called, or has just been entered.
    pub fn argument(&self, index: usize) -> u64 {
        let all = &self.0;
        [all.rdi, all.rsi, all.rdx, all.rcx, all.r8, all.r9][index]
    }

    pub fn set_second_argument(&mut self, value: u64) {
        self.0.rsi = value;
    }

    /// The registers with which a thread at the start of a function calls `function` first. The
    /// return address is to be put where their stack pointer points.
    pub fn calling(mut self, function: u64, arguments: [u64; 3]) -> Self {
        const STACK_ALIGNMENT: u64 = 16;
        let all = &mut self.0;
        [all.rdi, all.rsi, all.rdx] = arguments;
        all.rsp -= STACK_ALIGNMENT;
        all.rip = function;
        self
    }

    /// What the function that has just returned gave.
    pub fn result(&self) -> u64 {
        self.0.rax
    }

    /// False in a 32-bit program, whose code and system calls are another processor's.
    pub fn is_native(&self) -> bool {
        const LONG_MODE_SEGMENT: u64 = 0x33;
        self.0.cs == LONG_MODE_SEGMENT
    }

    /// What the thread asks for, if the SIGSTOP that stopped it was a request.
    pub fn request(&self) -> Option<Request> {
        if self.0.r9 != REQUEST_MARK {
            return None;
        }
        Request::decode([self.0.r10, self.0.r8])
    }

    /// Whether the frame pointer register really points into this thread's stack.
    pub fn has_frame_pointer(&self) -> bool {
        self.0.rbp.wrapping_sub(self.0.rsp) < 1 << 16
    }

    /// Everything here that a computation can depend on.
    pub fn state(&self) -> impl std::hash::Hash + use<> {
        (self.general(), self.0.rip, self.0.eflags)
    }

    /// The same without the flags, which a loop's first round inherits from what came before it.
    pub fn values(mut self) -> impl std::hash::Hash + use<> {
        const TRAP_FLAG: u64 = 1 << 8;
        // A system call copies the flags here, which shows whether it was single-stepped.
        self.0.r11 &= !TRAP_FLAG;
        (self.general(), self.0.rip)
    }

    /// The value that a register has in an address, if it is known.
    pub(super) fn value(&self, register: Register) -> Option<u64> {
        match register {
            Register::FS => Some(self.0.fs_base),
            Register::GS => Some(self.0.gs_base),
            _ if register.is_segment_register() => Some(0),
            _ if register.is_gpr() => Some(self.general()[register.full_register().number()]),
            _ => None,
        }
    }

    pub(super) fn set(&mut self, register: Register, value: u64) {
        *self.general_mut()[register.number()] = value;
    }

    fn general(&self) -> [u64; 16] {
        let mut copy = *self;
        copy.general_mut().map(|register| *register)
    }

    /// In the order in which instructions number them.
    fn general_mut(&mut self) -> [&mut u64; 16] {
        let all = &mut self.0;
        [
            &mut all.rax,
            &mut all.rcx,
            &mut all.rdx,
            &mut all.rbx,
            &mut all.rsp,
            &mut all.rbp,
            &mut all.rsi,
            &mut all.rdi,
            &mut all.r8,
            &mut all.r9,
            &mut all.r10,
            &mut all.r11,
            &mut all.r12,
            &mut all.r13,
            &mut all.r14,
            &mut all.r15,
        ]
    }

    #[cfg(test)]
    pub(super) fn at(pc: u64) -> Self {
        // SAFETY: the struct is all integers.
        let mut registers = Self(unsafe { std::mem::zeroed() });
        registers.0.rip = pc;
        registers.0.rsp = 0x7000;
        registers
    }
}
