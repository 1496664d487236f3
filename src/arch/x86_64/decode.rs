//! What instructions touch.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register, UsedMemory,
};

use super::Registers;
use crate::arch::{Access, Inputs, Syscall};

impl Registers {
    /// What the instruction at the start of `code` reads or writes.
    pub fn inputs(&self, code: &[u8]) -> Inputs {
        let instruction = Decoder::with_ip(64, code, self.pc(), DecoderOptions::NONE).decode();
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
