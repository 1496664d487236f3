//! An instruction that changes memory without `lock` reads it, and then writes it. Another core can
//! come between the two, and this lets a hold do the same.

use iced_x86::{Encoder, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};

use super::decode::instruction_at;
use super::explore::is_private;
use super::{Excursion, Registers};

pub struct Split {
    /// What the instruction changes.
    pub address: u64,
    pub length: usize,
    instruction: Instruction,
    registers: Registers,
}

impl Split {
    /// `None` unless the instruction at the start of `code`, and at the thread's pc, is of this kind.
    pub fn of(code: &[u8], registers: &Registers) -> Option<Self> {
        let instruction = instruction_at(code, registers.pc());
        // An exchange is locked without saying so, and a bit's number may lead beyond the operand.
        let is_excepted = matches!(
            instruction.mnemonic(),
            Mnemonic::Xchg | Mnemonic::Bts | Mnemonic::Btr | Mnemonic::Btc
        );
        if instruction.has_lock_prefix() || is_excepted {
            return None;
        }
        let mut factory = InstructionInfoFactory::new();
        let [place] = factory.info(&instruction).used_memory() else {
            return None;
        };
        let length = place.memory_size().size();
        if place.access() != OpAccess::ReadWrite || is_private(place) || length > size_of::<u64>() {
            return None;
        }
        Some(Self {
            address: place.virtual_address(0, |register, _, _| registers.value(register))?,
            length,
            instruction,
            registers: *registers,
        })
    }

    /// For an exported C file: the operand of the instruction at the start of `code`, as the fields of
    /// a `struct operand`.
    pub fn operand_in_c(code: &[u8]) -> String {
        let instruction = instruction_at(code, 0);
        let name = |register: Register| match register {
            Register::None => "NO_REGISTER".into(),
            register => format!("REG_{register:?}"),
        };
        format!(
            "{}, {}, {}, {}, {}",
            instruction.memory_size().size(),
            name(instruction.memory_base()),
            name(instruction.memory_index()),
            instruction.memory_index_scale(),
            instruction.memory_displacement64() as i64
        )
    }

    /// Where [`Self::excursion`] finds the old value and leaves the new one.
    pub fn spare_address(&self) -> u64 {
        self.registers.spare_stack()
    }

    /// The same instruction, with the spare address as its operand.
    pub fn excursion(&self, scratch: u64) -> Option<Excursion> {
        let mut moved = self.instruction;
        let distance = (self.spare_address()).wrapping_sub(self.registers.stack_pointer());
        moved.set_segment_prefix(Register::None);
        moved.set_memory_base(Register::RSP);
        moved.set_memory_index(Register::None);
        moved.set_memory_index_scale(1);
        moved.set_memory_displacement64(distance);
        moved.set_memory_displ_size(8);
        let mut encoder = Encoder::new(64);
        encoder.encode(&moved, scratch).ok()?;
        let code = encoder.take_buffer();
        Some(Excursion::in_place_of(
            self.instruction,
            code,
            self.registers,
            scratch,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADD_TO_GLOBAL: [u8; 7] = [0x83, 0x05, 0x10, 0, 0, 0, 1];

    #[test]
    fn an_add_without_lock_is_redone_on_the_stack() {
        let split = Split::of(&ADD_TO_GLOBAL, &Registers::at(0x1000)).unwrap();
        assert_eq!((split.address, split.length), (0x1017, 4));
        let code = split.excursion(0x2000).unwrap().code;
        let redone = instruction_at(&code, 0);
        assert_eq!(redone.mnemonic(), Mnemonic::Add);
        assert_eq!(redone.memory_base(), Register::RSP);
    }

    #[test]
    fn what_is_atomic_or_only_stores_is_not_split() {
        let locked = [&[0xf0][..], &ADD_TO_GLOBAL].concat();
        let (exchange, store) = ([0x87, 0x07], [0x89, 0x07]);
        for code in [&locked[..], &exchange, &store] {
            assert!(Split::of(code, &Registers::at(0x1000)).is_none());
        }
    }
}
