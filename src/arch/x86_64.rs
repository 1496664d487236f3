//! Breakpoints, registers, instruction decoding and unwinding on x86-64.

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{FrameAddress, Unwinder as _};
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register, UsedMemory,
};
use nix::sys::ptrace;
use nix::unistd::Pid;

use super::{Access, Inputs, Trap};

pub const BREAKPOINT: u8 = 0xCC;
pub const LONGEST_INSTRUCTION: usize = 15;
pub const ELF_MACHINE: object::elf::Machine = object::elf::EM_X86_64;

/// In `rax`, tells our traps from a library's own breakpoints.
const TRAP_MARK: u64 = u64::from_be_bytes(*b"regtest!");

/// Stops this thread for the supervisor. Without one, the process dies of SIGTRAP.
pub fn trap(trap: Trap) {
    let [kind, first, second] = trap.encode();
    // SAFETY: the instruction only raises a signal, which the supervisor takes away. The mark is
    // wiped afterwards so that it cannot linger in the register.
    unsafe {
        std::arch::asm!("int3", "xor eax, eax", inout("rax") TRAP_MARK => _, in("rdi") kind, in("rsi") first, in("rdx") second)
    };
}

/// Runs `work` as a C caller would: a C++ exception that escapes it ends the process where it was
/// thrown. A Rust thread would first unwind the very stack that a report is to show.
pub fn without_catching(work: &dyn Fn()) {
    extern "C-unwind" fn run(work: &&dyn Fn()) {
        work();
    }
    extern "C" fn refuse() -> i32 {
        const FATAL_PHASE1_ERROR: i32 = 3;
        FATAL_PHASE1_ERROR
    }
    // SAFETY: the body aligns the stack and passes its argument on. Its unwind entry is complete,
    // and names a personality routine that stops the search for a handler.
    #[unsafe(naked)]
    extern "C" fn fence(work: &&dyn Fn()) {
        std::arch::naked_asm!(
            ".cfi_startproc",
            ".cfi_personality 0x1b, {refuse}",
            "push rax",
            ".cfi_adjust_cfa_offset 8",
            "call {run}",
            "pop rax",
            ".cfi_adjust_cfa_offset -8",
            "ret",
            ".cfi_endproc",
            refuse = sym refuse,
            run = sym run,
        )
    }
    fence(&work);
}

/// The registers of a stopped thread.
#[derive(Clone, Copy)]
pub struct Registers(libc::user_regs_struct);

impl Registers {
    pub fn of(tid: Pid) -> nix::Result<Self> {
        ptrace::getregs(tid).map(Self)
    }

    pub fn pc(&self) -> u64 {
        self.0.rip
    }

    /// Where the breakpoint is, if one has just been hit.
    pub fn breakpoint_address(&self) -> u64 {
        self.0.rip.wrapping_sub(1)
    }

    pub fn trap(&self) -> Option<Trap> {
        (self.0.rax == TRAP_MARK).then(|| Trap::decode([self.0.rdi, self.0.rsi, self.0.rdx]))?
    }

    /// Whether the frame pointer register really points into this thread's stack.
    pub fn has_frame_pointer(&self) -> bool {
        self.0.rbp.wrapping_sub(self.0.rsp) < 1 << 16
    }

    /// Makes the thread carry on at `pc`.
    pub fn jump(mut self, tid: Pid, pc: u64) -> nix::Result<()> {
        self.0.rip = pc;
        ptrace::setregs(tid, self.0)
    }

    /// Makes a thread that has just entered a function return from it.
    pub fn return_at_once(mut self, tid: Pid) -> nix::Result<()> {
        let return_address = ptrace::read(tid, self.0.rsp as _)? as u64;
        self.0.rsp += 8;
        self.jump(tid, return_address)
    }

    fn general(&self) -> [u64; 16] {
        let r = &self.0;
        [
            r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11,
            r.r12, r.r13, r.r14, r.r15,
        ]
    }

    /// Everything in the thread's registers that a computation can depend on.
    pub fn state(&self, tid: Pid) -> nix::Result<impl std::hash::Hash> {
        let vectors = ptrace::getregset::<ptrace::regset::NT_PRFPREG>(tid)?;
        Ok((
            self.general(),
            self.0.rip,
            self.0.eflags,
            vectors.xmm_space,
            vectors.st_space,
        ))
    }

    /// What the instruction at the start of `code` reads or writes.
    pub fn inputs(&self, code: &[u8]) -> Inputs {
        let instruction = Decoder::with_ip(64, code, self.pc(), DecoderOptions::NONE).decode();
        match instruction.mnemonic() {
            Mnemonic::Syscall => {
                return Inputs::Syscall {
                    number: self.0.rax as i64,
                    arguments: [self.0.rdi, self.0.rsi, self.0.rdx],
                };
            }
            Mnemonic::INVALID
            | Mnemonic::Rdtsc
            | Mnemonic::Rdtscp
            | Mnemonic::Rdrand
            | Mnemonic::Rdseed
            | Mnemonic::Rdpid => return Inputs::Unknown,
            _ => {}
        }
        let value = |register: Register, _: usize, _: usize| match register {
            Register::FS => Some(self.0.fs_base),
            Register::GS => Some(self.0.gs_base),
            _ if register.is_segment_register() => Some(0),
            _ => register
                .is_gpr()
                .then(|| self.general()[register.full_register().number()]),
        };
        let mut factory = InstructionInfoFactory::new();
        let places = factory.info(&instruction).used_memory().iter();
        let memory: Option<Vec<(u64, usize)>> = places
            .map(|place| {
                Some((
                    place.virtual_address(0, value)?,
                    place.memory_size().size().max(1),
                ))
            })
            .collect();
        memory.map_or(Inputs::Unknown, Inputs::Memory)
    }
}

/// The instructions of a function that other threads can observe or affect. A hold anywhere else
/// is the same as a hold at the next of these.
pub fn accesses(code: &[u8], address: u64) -> Vec<Access> {
    let body = address..address + code.len() as u64;
    let mut factory = InstructionInfoFactory::new();
    let is_private =
        |place: &&UsedMemory| place.base() == Register::RSP || place.segment() == Register::FS;
    let classify = |instruction: Instruction| {
        let leaves = match instruction.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall | FlowControl::IndirectBranch => true,
            FlowControl::UnconditionalBranch => !body.contains(&instruction.near_branch_target()),
            _ => false,
        };
        let shared: Vec<&UsedMemory> = factory
            .info(&instruction)
            .used_memory()
            .iter()
            .filter(|place| !is_private(place))
            .collect();
        (leaves || !shared.is_empty()).then(|| Access {
            address: instruction.ip(),
            changes_things: leaves
                || shared
                    .iter()
                    .any(|place| !matches!(place.access(), OpAccess::Read | OpAccess::CondRead)),
            via_frame: !leaves && shared.iter().all(|place| place.base() == Register::RBP),
        })
    };
    // What follows an invalid instruction is data, which must not be patched.
    Decoder::with_ip(64, code, address, DecoderOptions::NONE)
        .into_iter()
        .take_while(|instruction| !instruction.is_invalid())
        .filter_map(classify)
        .collect()
}

/// The addresses in a stopped thread's stack, innermost first. Callers' addresses point into the call.
pub fn unwind(
    tid: Pid,
    registers: Registers,
    modules: Vec<framehop::Module<&'static [u8]>>,
) -> Vec<u64> {
    const DEEPEST: usize = 64;
    /// `mov rax, 15; sys...`: the start of the code to which a signal handler returns.
    const SIGNAL_RETURN: u64 = u64::from_le_bytes([0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f]);
    let mut read = |address: u64| {
        ptrace::read(tid, address as _)
            .map(|word| word as u64)
            .map_err(drop)
    };
    let (mut unwinder, mut cache) = (
        UnwinderX86_64::new(),
        CacheX86_64::<framehop::MayAllocateDuringUnwind>::new(),
    );
    modules
        .into_iter()
        .for_each(|module| unwinder.add_module(module));

    let mut state = UnwindRegsX86_64::new(registers.0.rip, registers.0.rsp, registers.0.rbp);
    let mut frame = FrameAddress::from_instruction_pointer(state.ip());
    let mut caller_of = |frame: FrameAddress| {
        let sp = state.sp();
        match read(frame.address()) {
            // A call through a bad pointer has no frame yet, only the return address.
            Err(()) if !frame.is_return_address() => {
                state.set_sp(sp.checked_add(8)?);
                FrameAddress::from_return_address(read(sp).ok()?)
            }
            // The kernel saved the interrupted registers in a `ucontext_t`, 40 bytes in.
            Ok(SIGNAL_RETURN) => {
                let saved = |register: i32| read(sp.wrapping_add(40 + 8 * register as u64)).ok();
                state = UnwindRegsX86_64::new(
                    saved(libc::REG_RIP)?,
                    saved(libc::REG_RSP)?,
                    saved(libc::REG_RBP)?,
                );
                Some(FrameAddress::from_instruction_pointer(state.ip()))
            }
            _ => FrameAddress::from_return_address(
                unwinder
                    .unwind_frame(frame, &mut state, &mut cache, &mut read)
                    .ok()??,
            ),
        }
    };
    let mut frames = vec![frame.address_for_lookup()];
    while let Some(caller) = caller_of(frame).filter(|_| frames.len() < DEEPEST) {
        frame = caller;
        frames.push(frame.address_for_lookup());
    }
    frames
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_instructions_that_other_threads_can_tell_are_sites() {
        let code = [
            &[0x55][..],                     // 0: push rbp
            &[0x8b, 0x07],                   // 1: mov eax, [rdi]
            &[0x83, 0xc0, 0x01],             // 3: add eax, 1
            &[0x89, 0x04, 0x24],             // 6: mov [rsp], eax
            &[0x89, 0x07],                   // 9: mov [rdi], eax
            &[0x89, 0x45, 0xfc],             // 11: mov [rbp-4], eax
            &[0xe8, 0x00, 0x10, 0x00, 0x00], // 14: call
            &[0xc3],                         // 19: ret
        ];
        let found: Vec<_> = accesses(&code.concat(), 0)
            .iter()
            .map(|site| (site.address, site.changes_things, site.via_frame))
            .collect();
        assert_eq!(
            found,
            [
                (1, false, false),
                (9, true, false),
                (11, true, true),
                (14, true, false)
            ]
        );
    }
}
