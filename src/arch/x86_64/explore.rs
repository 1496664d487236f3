//! Finds the instructions of a function, and tells them from data that lies among them.

use std::collections::BTreeMap;
use std::hash::Hasher;

use fnv::FnvHashSet;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register, UsedMemory,
};

use super::decode::instruction_at;
use crate::arch::{Access, Reference};

/// One function's instructions, by address.
pub struct Body {
    instructions: BTreeMap<u64, Instruction>,
    extent: std::ops::Range<u64>,
    /// Control flow ran into something that is no instruction.
    pub is_broken: bool,
}

impl Body {
    /// What control flow reaches from the start of `code`. With `is_delimited`, the code is known
    /// to be one function's, and the parts that only a jump table or an exception reaches count too.
    pub fn explore(code: &[u8], address: u64, is_delimited: bool) -> Self {
        let mut body = Self::reachable(code, address);
        let has_hidden_parts = body.instructions.values().any(|instruction| {
            use FlowControl::{Call, IndirectBranch, IndirectCall};
            matches!(
                instruction.flow_control(),
                Call | IndirectCall | IndirectBranch
            )
        });
        let has_data = body.references().any(|reference| match reference {
            Reference::Address(target) | Reference::Data(target) => {
                body.extent.contains(&target) && !body.instructions.contains_key(&target)
            }
            Reference::Branch(_) => false,
        });
        if is_delimited && has_hidden_parts && !has_data {
            let swept = Self::sweep(code, address);
            if body
                .instructions
                .keys()
                .all(|start| swept.instructions.contains_key(start))
            {
                body.instructions = swept.instructions;
            }
        }
        body
    }

    /// Every instruction up to the first invalid one, whether anything leads there or not.
    pub fn sweep(code: &[u8], address: u64) -> Self {
        let decoded = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
        Self {
            instructions: (decoded.take_while(|instruction| !instruction.is_invalid()))
                .map(|instruction| (instruction.ip(), instruction))
                .collect(),
            extent: address..address + code.len() as u64,
            is_broken: false,
        }
    }

    fn reachable(code: &[u8], address: u64) -> Self {
        let mut body = Self {
            instructions: BTreeMap::new(),
            extent: address..address + code.len() as u64,
            is_broken: false,
        };
        let mut pending = vec![address];
        while let Some(start) = pending.pop() {
            if !body.extent.contains(&start) {
                continue;
            }
            let rest = &code[(start - address) as usize..];
            for instruction in Decoder::with_ip(64, rest, start, DecoderOptions::NONE) {
                body.is_broken |= instruction.is_invalid();
                if instruction.is_invalid()
                    || body
                        .instructions
                        .insert(instruction.ip(), instruction)
                        .is_some()
                {
                    break;
                }
                match instruction.flow_control() {
                    FlowControl::ConditionalBranch => {
                        pending.push(instruction.near_branch_target())
                    }
                    FlowControl::UnconditionalBranch => {
                        pending.push(instruction.near_branch_target());
                        break;
                    }
                    FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception => {
                        break;
                    }
                    _ => {}
                }
            }
        }
        body
    }

    pub fn contains(&self, address: u64) -> bool {
        self.instructions.contains_key(&address)
    }

    /// The fixed addresses that its instructions name.
    pub fn references(&self) -> impl Iterator<Item = Reference> {
        self.instructions.values().filter_map(|instruction| {
            let reference = reference(instruction)?;
            let stays_inside = instruction.flow_control() != FlowControl::Call
                && matches!(reference, Reference::Branch(target) if self.extent.contains(&target));
            (!stays_inside).then_some(reference)
        })
    }

    /// The instructions that other threads can observe or affect. A hold anywhere else is the same
    /// as a hold at the next of these.
    pub fn accesses(&self) -> Vec<Access> {
        let mut factory = InstructionInfoFactory::new();
        let mut accesses = Vec::new();
        for instruction in self.instructions.values() {
            let leaves = match instruction.flow_control() {
                FlowControl::Call | FlowControl::IndirectCall | FlowControl::IndirectBranch => true,
                FlowControl::UnconditionalBranch => {
                    !self.extent.contains(&instruction.near_branch_target())
                }
                _ => false,
            };
            let places = factory.info(instruction).used_memory().iter();
            let shared: Vec<&UsedMemory> = places.filter(|place| !is_private(place)).collect();
            if leaves || !shared.is_empty() {
                accesses.push(Access {
                    address: instruction.ip(),
                    changes_things: leaves
                        || shared.iter().any(|place| !only_reads(place.access())),
                    via_frame: !leaves && shared.iter().all(|place| place.base() == Register::RBP),
                    is_fixed: false,
                });
            }
        }
        accesses
    }

    /// Sets `is_fixed` in those of its accesses whose pointer to a variable comes straight from the code, or
    /// from a slot that `is_constant`. Position-independent code reaches most variables that way.
    pub fn mark_fixed(&self, accesses: &mut [Access], is_constant: impl Fn(u64) -> bool) {
        let targets = self
            .instructions
            .values()
            .map(Instruction::near_branch_target);
        let targets = FnvHashSet::from_iter(targets.filter(|target| self.extent.contains(target)));
        let (mut accesses, mut factory) = (
            accesses.iter_mut().peekable(),
            InstructionInfoFactory::new(),
        );
        let mut fixed = Vec::new();
        for (address, instruction) in &self.instructions {
            if targets.contains(address) {
                fixed.clear();
            }
            let flow = instruction.flow_control();
            let leaves = !matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch);
            if let Some(access) = accesses.next_if(|access| access.address == *address) {
                access.is_fixed = match instruction.memory_base() {
                    _ if leaves => fixed.contains(&Register::RDI),
                    Register::RIP => true,
                    base => fixed.contains(&base) && instruction.memory_index() == Register::None,
                };
            }
            if leaves {
                fixed.clear();
            } else if !fixed.is_empty() {
                let used = factory.info(instruction).used_registers().iter();
                for changed in used.filter(|used| !only_reads(used.access())) {
                    fixed.retain(|&register| register != changed.register().full_register());
                }
            }
            let sets_fixed = match reference(instruction) {
                Some(Reference::Address(variable)) => !is_constant(variable),
                Some(Reference::Data(slot)) => {
                    instruction.mnemonic() == Mnemonic::Mov && is_constant(slot)
                }
                _ => false,
            };
            fixed.extend(
                Some(instruction.op0_register())
                    .filter(|register| sets_fixed && register.is_gpr64()),
            );
        }
    }

    /// Whether it begins by pointing the frame pointer register at its frame.
    pub fn has_frame(&self) -> bool {
        let changes_stack = |instruction: &&Instruction| {
            instruction.is_stack_instruction()
                || instruction.flow_control() != FlowControl::Next
                || [Register::RSP, Register::RBP].contains(&instruction.op0_register())
        };
        let steps = self.instructions.values().filter(changes_stack).take(2);
        let steps = steps.map(|step| (step.mnemonic(), step.op0_register(), step.op1_register()));
        steps.eq([
            (Mnemonic::Push, Register::RBP, Register::None),
            (Mnemonic::Mov, Register::RBP, Register::RSP),
        ])
    }

    /// The accesses to the thread's own data that others could tell if it had lent them that: its
    /// thread-local variables, and its frame if the function takes an address in that.
    pub fn own_accesses(&self) -> Vec<Access> {
        let in_frame = |register: Register| matches!(register, Register::RSP | Register::RBP);
        let lends_frame =
            self.instructions
                .values()
                .any(|instruction| match instruction.mnemonic() {
                    Mnemonic::Lea => {
                        in_frame(instruction.memory_base()) && !in_frame(instruction.op0_register())
                    }
                    Mnemonic::Mov => {
                        instruction.op1_register() == Register::RSP
                            && !in_frame(instruction.op0_register())
                    }
                    _ => false,
                });
        let mut factory = InstructionInfoFactory::new();
        let own = self.instructions.values().filter_map(|instruction| {
            let mut places = factory.info(instruction).used_memory().iter();
            let place = places.find(|place| {
                is_lendable(instruction, place)
                    && (place.segment() == Register::FS || lends_frame && in_frame(place.base()))
            })?;
            Some(Access {
                address: instruction.ip(),
                changes_things: !only_reads(place.access()),
                via_frame: false,
                is_fixed: false,
            })
        });
        own.collect()
    }

    /// Equal for the same instructions, wherever they and what they refer to have been put.
    pub fn shape(&self) -> u64 {
        let mut hasher = fnv::FnvHasher::default();
        for instruction in self.instructions.values() {
            if instruction.mnemonic() == Mnemonic::Nop {
                continue;
            }
            // Names, since the decoder's numbers for them may change.
            let registers = [
                instruction.op0_register(),
                instruction.op1_register(),
                instruction.memory_base(),
            ];
            hasher.write(format!("{:?}{registers:?}", instruction.mnemonic()).as_bytes());
            if ![Register::RIP, Register::None].contains(&instruction.memory_base()) {
                hasher.write(&instruction.memory_displacement64().to_le_bytes());
            }
        }
        hasher.finish()
    }

    /// Where the pointer came from through which the instruction at `address` reaches memory, if
    /// the latest instruction to set it names a fixed address.
    pub fn source_of_pointer(&self, address: u64) -> Option<Reference> {
        let pointer = self.instructions.get(&address)?.memory_base();
        let mut factory = InstructionInfoFactory::new();
        let mut earlier = self.instructions.range(..address).rev();
        let (_, setter) = earlier.find(|(_, instruction)| {
            let mut used = factory.info(instruction).used_registers().iter();
            instruction.is_call_near() && pointer == Register::RAX
                || used.any(|used| {
                    used.register().full_register() == pointer && !only_reads(used.access())
                })
        })?;
        reference(setter).filter(|source| !matches!(source, Reference::Branch(_)))
    }
}

pub(super) fn is_private(place: &UsedMemory) -> bool {
    place.base() == Register::RSP || place.segment() == Register::FS
}

/// False for what a push, a pop or a call touches, and for glibc's own words at the thread pointer.
pub(super) fn is_lendable(instruction: &Instruction, place: &UsedMemory) -> bool {
    match (place.segment(), place.base()) {
        (Register::FS, base) => base != Register::None || (place.displacement() as i64) < 0,
        (_, Register::RSP) => !instruction.is_stack_instruction(),
        _ => true,
    }
}

pub(super) fn only_reads(access: OpAccess) -> bool {
    matches!(access, OpAccess::Read | OpAccess::CondRead)
}

fn reference(instruction: &Instruction) -> Option<Reference> {
    if instruction.op0_kind() == OpKind::NearBranch64 {
        return Some(Reference::Branch(instruction.near_branch_target()));
    }
    if !instruction.is_ip_rel_memory_operand() {
        return None;
    }
    let target = instruction.ip_rel_memory_address();
    Some(match instruction.mnemonic() {
        Mnemonic::Lea => Reference::Address(target),
        _ => Reference::Data(target),
    })
}

/// The fixed addresses that `code` names, for when its instructions are of no further use.
pub fn references_in(code: &[u8], address: u64) -> impl Iterator<Item = Reference> {
    let decoded = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    let valid = decoded.take_while(|instruction| !instruction.is_invalid());
    let extent = address..address + code.len() as u64;
    valid
        .filter_map(|instruction| reference(&instruction))
        .filter(move |found| !matches!(found, Reference::Branch(target) if extent.contains(target)))
}

/// The fixed address that the first instruction of `code` names.
pub fn first_reference(code: &[u8], address: u64) -> Option<Reference> {
    reference(&instruction_at(code, address))
}

/// If `code` is a stub that only jumps through a fixed slot, as in the PLT: that slot.
pub fn stub_slot(code: &[u8], address: u64) -> Option<u64> {
    let mut decoded = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    let first = decoded.find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64)?;
    let is_stub =
        first.flow_control() == FlowControl::IndirectBranch && first.is_ip_rel_memory_operand();
    is_stub.then(|| first.ip_rel_memory_address())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sites(code: &[&[u8]]) -> Vec<(u64, bool, bool)> {
        let accesses = Body::explore(&code.concat(), 0, true).accesses();
        (accesses
            .iter()
            .map(|site| (site.address, site.changes_things, site.via_frame)))
        .collect()
    }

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
            &[0x89, 0x07],                   // 20: mov [rdi], eax, which an exception reaches
        ];
        let expected = [
            (1, false, false),
            (9, true, false),
            (11, true, true),
            (14, true, false),
            (20, true, false),
        ];
        assert_eq!(sites(&code), expected);
    }

    #[test]
    fn only_a_pointer_that_nothing_can_have_changed_is_fixed() {
        let code = [
            &[0x48, 0x8b, 0x05, 0xf9, 0, 0, 0][..], // 0: mov rax, [0x100], which is constant
            &[0x8b, 0x08],                          // 7: mov ecx, [rax]
            &[0x48, 0x8b, 0x15, 0xf0, 1, 0, 0],     // 9: mov rdx, [0x200], which is not
            &[0x8b, 0x0a],                          // 16: mov ecx, [rdx]
            &[0x8b, 0x08],                          // 18: mov ecx, [rax], in a loop
            &[0x48, 0x83, 0xc0, 0x04],              // 20: add rax, 4
            &[0x75, 0xf8],                          // 24: jne 18
        ];
        let body = Body::explore(&code.concat(), 0, true);
        let mut accesses = body.accesses();
        body.mark_fixed(&mut accesses, |slot| slot == 0x100);
        let fixed = accesses.iter().filter(|access| access.is_fixed);
        assert!(fixed.map(|access| access.address).eq([0, 7, 9]));
    }

    #[test]
    fn a_table_inside_a_function_has_no_sites() {
        let code = [
            &[0x48, 0x8d, 0x05, 0x06, 0, 0, 0][..], // 0: lea rax, [13]
            &[0xe8, 0x00, 0x10, 0x00, 0x00],        // 7: call
            &[0xc3],                                // 12: ret
            &[0x89, 0x07, 0x89, 0x07],              // 13: data that looks like stores
        ];
        assert_eq!(sites(&code), [(7, true, false)]);
    }
}
