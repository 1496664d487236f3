//! Breakpoints, registers, instructions, system calls and unwinding on x86-64.

mod calling;
mod decode;
mod detour;
mod explore;
mod file_calls;
mod foresight;
pub mod forward;
pub mod nvtx;
mod registers;
mod split;
mod syscalls;
mod unwind;

pub use calling::{request, without_catching};
pub use detour::{Detour, Excursion};
pub use explore::{Body, first_reference, references_in, stub_slot};
pub use foresight::Foresight;
pub use registers::Registers;
pub use split::Split;
pub use syscalls::{Injection, SignalAction, exit_calls};
pub use unwind::{UnwoundFrame, unwind};

pub const BREAKPOINT: u8 = 0xCC;
pub const SYSTEM_CALL: [u8; 2] = [0x0f, 0x05];
pub const LONGEST_INSTRUCTION: usize = 15;
pub const PAGE: u64 = 4096;
pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_X86_64;

/// The `si_code` of the SIGTRAP that a breakpoint raises.
pub const BREAKPOINT_CODE: i32 = libc::SI_KERNEL;
/// The same for a single step. A step over a system call gives the second.
pub const STEP_CODES: [i32; 2] = [libc::TRAP_TRACE, libc::TRAP_BRKPT];

/// The set of registers that has all of the vector ones, and the most bytes that it takes.
pub const VECTOR_REGISTERS: (usize, usize) = (0x202, 16 << 10);
/// The set that has the pointer into a thread's shadow stack, on which the processor checks each return.
pub const SHADOW_STACK_REGISTER: usize = 0x204;
