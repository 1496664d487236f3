//! Carries out the instruction under a breakpoint while the breakpoint stays where it is, so that
//! no other thread can slip past. A branch is emulated; anything else runs as a copy elsewhere.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind,
    Register,
};

use super::decode::instruction_at;
use super::{BREAKPOINT, Registers};

pub enum Detour {
    /// The registers afterwards, and for a call the return address to put at the stack pointer.
    Emulated {
        registers: Registers,
        pushed: Option<(u64, u64)>,
    },
    Copied(Excursion),
}

/// A copy of an instruction, followed by a breakpoint.
pub struct Excursion {
    pub code: Vec<u8>,
    /// The registers with which to run it.
    pub registers: Registers,
    /// The length of the copy, which need not be that of the instruction.
    length: u64,
    instruction: Instruction,
    /// A register that stands in for the instruction pointer, and its own value.
    borrowed: Option<(Register, u64)>,
}

impl Detour {
    /// `code` is what belongs at the thread's pc, and `read` gives a word of its memory. `None` if
    /// the instruction can only run in its own place.
    pub fn plan(
        code: &[u8],
        registers: Registers,
        scratch: u64,
        read: impl Fn(u64) -> Option<u64>,
    ) -> Option<Self> {
        let instruction = instruction_at(code, registers.pc());
        let mut after = registers;
        let mut pushed = None;
        match instruction.flow_control() {
            FlowControl::Next if instruction.mnemonic() == Mnemonic::Endbr64 => {
                after.set_pc(instruction.next_ip());
            }
            FlowControl::Next | FlowControl::ConditionalBranch => {
                return Excursion::new(code, instruction, registers, scratch).map(Self::Copied);
            }
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
                after.set_pc(branch_target(&instruction, &registers, read)?);
            }
            FlowControl::Call | FlowControl::IndirectCall => {
                after.set_pc(branch_target(&instruction, &registers, read)?);
                after.0.rsp = registers.0.rsp.wrapping_sub(8);
                pushed = Some((after.0.rsp, instruction.next_ip()));
            }
            FlowControl::Return if instruction.code() == iced_x86::Code::Retnq => {
                after.set_pc(read(registers.0.rsp)?);
                after.0.rsp += 8;
            }
            _ => return None,
        }
        Some(Self::Emulated {
            registers: after,
            pushed,
        })
    }
}

/// `None` for a system call, a far branch, and a target that cannot be read.
pub(super) fn branch_target(
    instruction: &Instruction,
    registers: &Registers,
    read: impl Fn(u64) -> Option<u64>,
) -> Option<u64> {
    if instruction.op_count() == 0 {
        return None;
    }
    match instruction.op0_kind() {
        OpKind::NearBranch64 => Some(instruction.near_branch_target()),
        OpKind::Register => registers.value(instruction.op0_register()),
        OpKind::Memory if instruction.memory_size().size() == 8 => {
            read(instruction.virtual_address(0, 0, |register, _, _| registers.value(register))?)
        }
        _ => None,
    }
}

impl Excursion {
    fn new(
        code: &[u8],
        instruction: Instruction,
        mut registers: Registers,
        scratch: u64,
    ) -> Option<Self> {
        let mut code = code[..instruction.len()].to_vec();
        let mut borrowed = None;
        if instruction.flow_control() == FlowControl::ConditionalBranch {
            // Taken, the copy skips the first of two breakpoints.
            let width = if instruction.is_jcc_near() { 4 } else { 1 };
            code.truncate(instruction.len() - width);
            code.extend(&1u32.to_le_bytes()[..width]);
            code.push(BREAKPOINT);
        } else if instruction.is_ip_rel_memory_operand() {
            let register = rebase(&mut code, &instruction)?;
            borrowed = Some((register, registers.value(register)?));
            registers.set(register, instruction.next_ip());
        }
        code.push(BREAKPOINT);
        registers.set_pc(scratch);
        Some(Self {
            code,
            registers,
            length: instruction.len() as u64,
            instruction,
            borrowed,
        })
    }

    /// Runs `code`, which does not branch, in place of `instruction`.
    pub(super) fn in_place_of(
        instruction: Instruction,
        mut code: Vec<u8>,
        mut registers: Registers,
        scratch: u64,
    ) -> Self {
        let length = code.len() as u64;
        code.push(BREAKPOINT);
        registers.set_pc(scratch);
        Self {
            code,
            registers,
            length,
            instruction,
            borrowed: None,
        }
    }

    /// The registers as if the instruction had run in its own place, from those at the breakpoint.
    pub fn finish(&self, mut registers: Registers) -> Registers {
        let end_of_copy = self.registers.pc() + self.length;
        if registers.breakpoint_address() == end_of_copy {
            registers.set_pc(self.instruction.next_ip());
        } else {
            registers.set_pc(self.instruction.near_branch_target());
        }
        if let Some((register, value)) = self.borrowed {
            registers.set(register, value);
        }
        registers
    }
}

/// Turns `[rip + offset]` into `[register + offset]`, with a register that is otherwise unused.
fn rebase(code: &mut [u8], instruction: &Instruction) -> Option<Register> {
    const OPERAND_BITS: u8 = 0b00_111_000;
    const BASE_PLUS_32_BITS: u8 = 0b10_000_000;
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    let decoded = decoder.decode();
    let modrm = decoder.get_constant_offsets(&decoded).displacement_offset() - 1;
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(instruction).used_registers();
    for base in [6, 7, 3, 1] {
        code[modrm] = code[modrm] & OPERAND_BITS | BASE_PLUS_32_BITS | base;
        // A prefix may extend the number, so the decoder has the last word.
        let register = instruction_at(code, 0).memory_base();
        let is_used = used
            .iter()
            .any(|other| other.register().full_register() == register);
        if register.is_gpr64() && !is_used {
            return Some(register);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const PC: u64 = 0x1000;
    const SCRATCH: u64 = 0x9000;

    fn plan(code: &[u8]) -> Option<Detour> {
        Detour::plan(code, Registers::at(PC), SCRATCH, |address| {
            Some(address + 1)
        })
    }

    fn copy(code: &[u8]) -> Excursion {
        match plan(code) {
            Some(Detour::Copied(excursion)) => excursion,
            _ => panic!("it is not copied"),
        }
    }

    #[test]
    fn a_call_through_memory_is_emulated() {
        // call [rip + 0x10]
        let Some(Detour::Emulated { registers, pushed }) = plan(&[0xff, 0x15, 0x10, 0, 0, 0])
        else {
            panic!("it is not emulated");
        };
        assert_eq!(registers.pc(), PC + 6 + 0x10 + 1);
        assert_eq!(pushed, Some((0x7000 - 8, PC + 6)));
    }

    #[test]
    fn a_copy_reaches_the_same_data_through_a_register_that_it_gives_back() {
        // mov rsi, [rip + 0x10], which leaves rsi no choice
        let excursion = copy(&[0x48, 0x8b, 0x35, 0x10, 0, 0, 0]);
        assert_eq!(excursion.code, [0x48, 0x8b, 0xb7, 0x10, 0, 0, 0, 0xcc]);
        assert_eq!(excursion.registers.0.rdi, PC + 7);
        let mut at_end = excursion.registers;
        at_end.set_pc(SCRATCH + 8);
        let after = excursion.finish(at_end);
        assert_eq!((after.pc(), after.0.rdi), (PC + 7, 0));
    }

    #[test]
    fn a_conditional_branch_goes_where_its_copy_went() {
        let excursion = copy(&[0x74, 0x20]);
        let after = |pc| excursion.finish(Registers::at(pc)).pc();
        assert_eq!(
            (after(SCRATCH + 3), after(SCRATCH + 4)),
            (PC + 2, PC + 0x22)
        );
    }

    #[test]
    fn a_system_call_stays_in_its_place() {
        assert!(plan(&[0x0f, 0x05]).is_none());
    }
}
