//! Works out what a stopped thread is about to do, by carrying out its instructions on a copy of its
//! registers. It knows the common integer instructions. What any other changes is unknown from then
//! on, and it gives up where an address or a branch depends on that.

mod stores;

use std::ops::Range;

use fnv::FnvHashMap;
use iced_x86::{
    ConditionCode, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory,
    Mnemonic, OpKind, Register,
};

use super::Registers;
use super::decode::instruction_at;
use super::explore::only_reads;
use stores::Stores;

/// A value, if it is known.
type Value = Option<u64>;

#[derive(Clone, Copy)]
struct Flags {
    carry: bool,
    zero: bool,
    sign: bool,
    overflow: bool,
}

pub struct Foresight<'a> {
    registers: Registers,
    /// A bit for each general register, by its number.
    unknown: u16,
    flags: Option<Flags>,
    stored: Stores,
    /// The bytes that have been put into vector registers, by their numbers. Copies go through those.
    vectors: FnvHashMap<usize, Vec<Option<u8>>>,
    /// With the addresses of its code. Making a decoder takes longer than using it.
    decoder: Option<(Decoder<'a>, Range<u64>)>,
    factory: InstructionInfoFactory,
}

/// Gives the little-endian number of this many bytes at an address, as it is now.
pub type LoadMemory<'a> = &'a mut dyn FnMut(u64, usize) -> Value;

fn mask(bytes: usize) -> u64 {
    u64::MAX >> (64 - 8 * bytes)
}

fn with_sign(value: u64, bytes: usize) -> i64 {
    let unused = 64 - 8 * bytes;
    (value << unused) as i64 >> unused
}

fn size_of_operand(instruction: &Instruction, operand: u32) -> usize {
    match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).size(),
        _ => instruction.memory_size().size(),
    }
}

fn is_high_byte(register: Register) -> bool {
    (Register::AH..=Register::BH).contains(&register)
}

/// It combines a register with itself so as to clear it, whatever was in it.
fn is_clearing(instruction: &Instruction) -> bool {
    matches!(
        instruction.mnemonic(),
        Mnemonic::Xor | Mnemonic::Xorps | Mnemonic::Pxor
    ) && instruction.op0_kind() == OpKind::Register
        && instruction.op0_register() == instruction.op1_register()
}

fn is_vector_move(instruction: &Instruction) -> bool {
    use Mnemonic::{
        Movaps, Movdqa, Movdqu, Movups, Vmovaps, Vmovdqa, Vmovdqa64, Vmovdqu, Vmovdqu64, Vmovups,
    };
    let moves = [
        Movaps, Movdqa, Movdqu, Movups, Vmovaps, Vmovdqa, Vmovdqa64, Vmovdqu, Vmovdqu64, Vmovups,
    ];
    is_clearing(instruction) && instruction.op0_register().is_vector_register()
        || moves.contains(&instruction.mnemonic()) && !instruction.has_op_mask()
}

impl Flags {
    fn of(eflags: u64) -> Self {
        let bit = |number: u32| eflags >> number & 1 == 1;
        Self {
            carry: bit(0),
            zero: bit(6),
            sign: bit(7),
            overflow: bit(11),
        }
    }

    fn satisfy(self, condition: ConditionCode) -> Option<bool> {
        let is_less = self.sign != self.overflow;
        Some(match condition {
            ConditionCode::e => self.zero,
            ConditionCode::ne => !self.zero,
            ConditionCode::b => self.carry,
            ConditionCode::ae => !self.carry,
            ConditionCode::be => self.carry || self.zero,
            ConditionCode::a => !self.carry && !self.zero,
            ConditionCode::s => self.sign,
            ConditionCode::ns => !self.sign,
            ConditionCode::l => is_less,
            ConditionCode::ge => !is_less,
            ConditionCode::le => is_less || self.zero,
            ConditionCode::g => !is_less && !self.zero,
            _ => return None,
        })
    }
}

/// The result of an operation on two numbers of this many bytes, and the flags that it sets.
fn calculate(operation: Mnemonic, left: u64, right: u64, bytes: usize) -> (u64, Flags) {
    let (left, right) = (left & mask(bytes), right & mask(bytes));
    let signed = [left, right].map(|value| i128::from(with_sign(value, bytes)));
    let (exact, exact_signed) = match operation {
        Mnemonic::Add => (
            i128::from(left) + i128::from(right),
            Some(signed[0] + signed[1]),
        ),
        Mnemonic::Sub | Mnemonic::Cmp => (
            i128::from(left) - i128::from(right),
            Some(signed[0] - signed[1]),
        ),
        Mnemonic::Or => ((left | right).into(), None),
        Mnemonic::Xor => ((left ^ right).into(), None),
        _ => ((left & right).into(), None),
    };
    let result = exact as u64 & mask(bytes);
    let flags = Flags {
        carry: exact != result.into(),
        zero: result == 0,
        sign: with_sign(result, bytes) < 0,
        overflow: exact_signed.is_some_and(|exact| exact != with_sign(result, bytes).into()),
    };
    (result, flags)
}

impl<'a> Foresight<'a> {
    pub fn new(registers: Registers) -> Self {
        Self {
            registers,
            unknown: 0,
            flags: Some(Flags::of(registers.0.eflags)),
            stored: Stores::default(),
            vectors: FnvHashMap::default(),
            decoder: None,
            factory: InstructionInfoFactory::new(),
        }
    }

    pub fn pc(&self) -> u64 {
        self.registers.pc()
    }

    /// The registers before the instruction at the start of `code`, if they are known as far as they
    /// say what it touches: its address, and for a call the first arguments.
    pub fn registers_at(&self, code: &[u8]) -> Option<Registers> {
        let instruction = instruction_at(code, self.pc());
        let mut needed = vec![instruction.memory_base(), instruction.memory_index()];
        if instruction.flow_control() != FlowControl::Next || instruction.is_string_instruction() {
            needed.extend([Register::RDI, Register::RSI, Register::RDX, Register::RCX]);
            needed.push(instruction.op0_register());
        }
        needed.retain(|register| ![Register::None, Register::RIP].contains(register));
        let is_known = needed
            .iter()
            .all(|&register| self.register(register).is_some());
        // The registers do not tell where a branch goes through memory that has yet to be written.
        let is_branch = instruction.flow_control() != FlowControl::Next
            && instruction.op0_kind() == OpKind::Memory;
        let is_target_new = is_branch
            && self
                .address(&instruction, 0)
                .is_some_and(|slot| self.stored.has(slot));
        (is_known && !is_target_new).then_some(self.registers)
    }

    /// What the function that has just returned gave.
    pub fn result(&self) -> Value {
        self.register(Register::RAX)
    }

    /// `code` gives what is at an address, and is asked only if the last answer does not reach here.
    fn decode(&mut self, code: impl FnOnce(u64) -> &'a [u8]) -> Option<Instruction> {
        let pc = self.pc();
        self.decoder
            .take_if(|(_, addresses)| !addresses.contains(&pc));
        let (decoder, addresses) = self.decoder.get_or_insert_with(|| {
            let code = code(pc);
            (
                Decoder::new(64, code, DecoderOptions::NONE),
                pc..pc + code.len() as u64,
            )
        });
        decoder.set_position((pc - addresses.start) as usize).ok()?;
        decoder.set_ip(pc);
        Some(decoder.decode())
    }

    /// Carries out the next instruction. `None` if what comes after it is not known.
    pub fn step(&mut self, code: impl FnOnce(u64) -> &'a [u8], load: LoadMemory) -> Option<()> {
        let instruction = self.decode(code)?;
        let next = match instruction.flow_control() {
            FlowControl::Next => {
                self.change_data(&instruction, load)?;
                instruction.next_ip()
            }
            FlowControl::ConditionalBranch if instruction.is_jcc_short_or_near() => {
                match self.flags?.satisfy(instruction.condition_code())? {
                    true => instruction.near_branch_target(),
                    false => instruction.next_ip(),
                }
            }
            FlowControl::Return if instruction.code() == iced_x86::Code::Retnq => {
                self.pop(load)??
            }
            _ if instruction.mnemonic() == Mnemonic::Jmp => self.operand(&instruction, 0, load)?,
            _ if instruction.mnemonic() == Mnemonic::Call => {
                let target = self.operand(&instruction, 0, load)?;
                self.push(Some(instruction.next_ip()))?;
                target
            }
            _ => return None,
        };
        self.registers.set_pc(next);
        Some(())
    }

    fn change_data(&mut self, instruction: &Instruction, load: LoadMemory) -> Option<()> {
        use Mnemonic::{
            Add, And, Cmp, Lea, Mov, Movsx, Movsxd, Movzx, Or, Pop, Push, Sar, Shl, Shr, Sub, Test,
            Xor,
        };
        let (operation, bytes) = (instruction.mnemonic(), size_of_operand(instruction, 0));
        let is_conditional = instruction.condition_code() != ConditionCode::None;
        let condition = self
            .flags
            .and_then(|flags| flags.satisfy(instruction.condition_code()));
        let result = match operation {
            Mnemonic::Nop | Mnemonic::Endbr64 => return Some(()),
            Push if instruction.stack_pointer_increment() == -8 => {
                return self.push(self.operand(instruction, 0, load));
            }
            Pop if instruction.stack_pointer_increment() == 8 => self.pop(load)?,
            Mov | Movzx => self.operand(instruction, 1, load),
            Movsx | Movsxd => {
                let value = self.operand(instruction, 1, load);
                value.map(|value| with_sign(value, size_of_operand(instruction, 1)) as u64)
            }
            Lea => self.address(instruction, 1),
            Mnemonic::Imul if instruction.op_count() > 1 => {
                let last = instruction.op_count() - 1;
                let factors = self.operand(instruction, last - 1, load).zip(self.operand(
                    instruction,
                    last,
                    load,
                ));
                self.flags = None;
                factors.map(|(left, right)| left.wrapping_mul(right))
            }
            Mnemonic::Not => self.operand(instruction, 0, load).map(|value| !value),
            Mnemonic::Neg | Mnemonic::Inc | Mnemonic::Dec => {
                self.increment_or_negate(instruction, load)
            }
            _ if is_vector_move(instruction) => return self.move_vector(instruction, load),
            Add | Sub | And | Or | Xor | Cmp | Test => {
                let calculated = self
                    .operands(instruction, load)
                    .map(|(left, right)| calculate(operation, left, right, bytes));
                self.flags = calculated.map(|(_, flags)| flags);
                if matches!(operation, Cmp | Test) {
                    return Some(());
                }
                calculated.map(|(result, _)| result)
            }
            Shl | Shr | Sar if bytes >= 4 => {
                self.flags = None;
                self.operands(instruction, load).map(|(value, count)| {
                    let count = count % (8 * bytes as u64);
                    match operation {
                        Shl => value << count,
                        Shr => value >> count,
                        _ => (with_sign(value, bytes) >> count) as u64,
                    }
                })
            }
            // `setcc` has one operand, and `cmovcc` two.
            _ if is_conditional && instruction.op_count() == 1 => condition.map(u64::from),
            _ if is_conditional && instruction.op_count() == 2 => {
                condition.and_then(|holds| self.operand(instruction, holds.into(), load))
            }
            _ => return self.forget_results(instruction),
        };
        match instruction.op0_kind() {
            OpKind::Register => self.set_register(instruction.op0_register(), result),
            _ => self
                .stored
                .store(self.address(instruction, 0)?, bytes, result),
        }
        Some(())
    }

    fn increment_or_negate(&mut self, instruction: &Instruction, load: LoadMemory) -> Value {
        let (before, bytes) = (self.flags.take(), size_of_operand(instruction, 0));
        let value = self.operand(instruction, 0, load)?;
        let (result, flags) = match instruction.mnemonic() {
            Mnemonic::Inc => calculate(Mnemonic::Add, value, 1, bytes),
            Mnemonic::Dec => calculate(Mnemonic::Sub, value, 1, bytes),
            _ => calculate(Mnemonic::Sub, 0, value, bytes),
        };
        self.flags = match instruction.mnemonic() {
            Mnemonic::Neg => Some(flags),
            _ => before.map(|Flags { carry, .. }| Flags { carry, ..flags }),
        };
        Some(result)
    }

    fn move_vector(&mut self, instruction: &Instruction, load: LoadMemory) -> Option<()> {
        let length = size_of_operand(instruction, 0);
        let mut bytes = match instruction.op1_kind() {
            _ if is_clearing(instruction) => vec![Some(0); length],
            OpKind::Register => self
                .vectors
                .get(&instruction.op1_register().number())
                .cloned()
                .unwrap_or_default(),
            _ => {
                let address = self.address(instruction, 1)?;
                let byte = |offset: u64| {
                    Some(self.stored.load(address.wrapping_add(offset), 1, load)? as u8)
                };
                (0..length as u64).map(byte).collect()
            }
        };
        bytes.resize(length, None);
        if instruction.op0_kind() == OpKind::Register {
            self.vectors
                .insert(instruction.op0_register().number(), bytes);
        } else {
            let address = self.address(instruction, 0)?;
            for (offset, byte) in (0..).zip(bytes) {
                self.stored
                    .store(address.wrapping_add(offset), 1, byte.map(u64::from));
            }
        }
        Some(())
    }

    fn forget_results(&mut self, instruction: &Instruction) -> Option<()> {
        let info = self.factory.info(instruction).clone();
        for place in info
            .used_memory()
            .iter()
            .filter(|place| !only_reads(place.access()))
        {
            let address = place.virtual_address(0, |register, _, _| self.register(register))?;
            // A repeated instruction's size is not given.
            let bytes = Some(place.memory_size().size()).filter(|&bytes| bytes > 0)?;
            self.stored.store(address, bytes, None);
        }
        for used in info.used_registers() {
            if !only_reads(used.access()) {
                self.set_register(used.register().full_register(), None);
                if used.register().is_vector_register() {
                    self.vectors.remove(&used.register().number());
                }
            }
        }
        self.flags.take_if(|_| instruction.rflags_modified() != 0);
        Some(())
    }

    fn register(&self, register: Register) -> Value {
        if !register.is_gpr() {
            return self.registers.value(register);
        }
        let is_known = self.unknown >> register.full_register().number() & 1 == 0;
        let value = self
            .registers
            .value(register)
            .filter(|_| is_known && !is_high_byte(register))?;
        Some(value & mask(register.size()))
    }

    fn set_register(&mut self, register: Register, value: Value) {
        if !register.is_gpr() {
            return;
        }
        let (whole, bytes) = (register.full_register(), register.size());
        // Writing half of a register clears the rest, and writing less keeps it.
        let kept = if bytes >= 4 {
            Some(0)
        } else {
            self.register(whole)
        };
        let parts = kept.zip(value).filter(|_| !is_high_byte(register));
        let value = parts.map(|(kept, value)| kept & !mask(bytes) | value & mask(bytes));
        self.registers.set(whole, value.unwrap_or(0));
        self.unknown &= !(1 << whole.number());
        self.unknown |= u16::from(value.is_none()) << whole.number();
    }

    fn address(&self, instruction: &Instruction, operand: u32) -> Value {
        instruction.virtual_address(operand, 0, |register, _, _| self.register(register))
    }

    fn operand(&self, instruction: &Instruction, operand: u32, load: LoadMemory) -> Value {
        match instruction.op_kind(operand) {
            OpKind::Register => self.register(instruction.op_register(operand)),
            OpKind::Memory => self.stored.load(
                self.address(instruction, operand)?,
                instruction.memory_size().size(),
                load,
            ),
            OpKind::NearBranch64 => Some(instruction.near_branch_target()),
            _ => instruction.try_immediate(operand).ok(),
        }
    }

    fn operands(&self, instruction: &Instruction, load: LoadMemory) -> Option<(u64, u64)> {
        if is_clearing(instruction) {
            return Some((0, 0));
        }
        self.operand(instruction, 0, load)
            .zip(self.operand(instruction, 1, load))
    }

    fn push(&mut self, value: Value) -> Option<()> {
        let top = self.register(Register::RSP)?.wrapping_sub(8);
        self.set_register(Register::RSP, Some(top));
        self.stored.store(top, 8, value);
        Some(())
    }

    fn pop(&mut self, load: LoadMemory) -> Option<Value> {
        let top = self.register(Register::RSP)?;
        self.set_register(Register::RSP, Some(top.wrapping_add(8)));
        Some(self.stored.load(top, 8, load))
    }
}

#[cfg(test)]
mod tests;
