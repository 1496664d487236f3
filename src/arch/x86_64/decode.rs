//! What instructions touch.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
};

use super::Registers;
use super::detour::branch_target;
use super::explore::{is_lendable, only_reads};
use crate::arch::{CodeBranch, Inputs, Operand, Operands, Syscall};

/// The instruction at the start of `code`, which lies at `address`.
pub(super) fn instruction_at(code: &[u8], address: u64) -> Instruction {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode()
}

impl Registers {
    /// What the instruction at the start of `code` reads or writes.
    pub fn inputs(&self, code: &[u8]) -> Inputs {
        let instruction = instruction_at(code, self.pc());
        match instruction.mnemonic() {
            Mnemonic::Syscall => {
                let number = self.0.rax as i64;
                return Inputs::Syscall(Syscall::decode(number, self.syscall_arguments()));
            }
            Mnemonic::INVALID
            | Mnemonic::Rdtsc
            | Mnemonic::Rdtscp
            | Mnemonic::Rdrand
            | Mnemonic::Rdseed
            | Mnemonic::Rdpid => return Inputs::Unknown,
            _ => {}
        }
        let mut places = Vec::new();
        for place in InstructionInfoFactory::new()
            .info(&instruction)
            .used_memory()
        {
            let Some(address) = place.virtual_address(0, |register, _, _| self.value(register))
            else {
                return Inputs::Unknown;
            };
            places.push((address, place.memory_size().size().max(1)));
        }
        Inputs::Memory(places)
    }

    /// The memory that other threads may share, of all that the instruction at the start of `code`
    /// touches, and where it branches to. `read` gives a word of the thread's memory.
    pub fn operands(&self, code: &[u8], read: impl Fn(u64) -> Option<u64>) -> Operands {
        let instruction = instruction_at(code, self.pc());
        let mut factory = InstructionInfoFactory::new();
        let mut operands = Operands::default();
        for place in factory.info(&instruction).used_memory() {
            let address = place.virtual_address(0, |register, _, _| self.value(register));
            let Some(address) = address.filter(|_| is_lendable(&instruction, place)) else {
                continue;
            };
            let repeats = if instruction.is_string_instruction() && instruction.has_rep_prefix() {
                self.0.rcx
            } else {
                1
            };
            let size = place
                .memory_size()
                .size()
                .max(instruction.memory_size().size())
                .max(1);
            operands.memory.push(Operand {
                address,
                length: repeats.saturating_mul(size as u64),
                reads: !matches!(place.access(), OpAccess::Write | OpAccess::CondWrite),
                writes: !only_reads(place.access()),
            });
        }
        let is_call = matches!(
            instruction.flow_control(),
            FlowControl::Call | FlowControl::IndirectCall
        );
        if instruction.flow_control() != FlowControl::Next
            && let Some(target) = branch_target(&instruction, self, read)
        {
            operands.branch = Some(CodeBranch {
                target,
                slot: (instruction.is_ip_rel_memory_operand())
                    .then(|| instruction.ip_rel_memory_address()),
                returns_to: is_call.then(|| instruction.next_ip()),
            });
        }
        operands
    }
}
