//! Finds NVTX's `InitializeInjectionNvtx2_fnptr`, which a stripped library has no symbol for, in the
//! code that NVTX's headers compile to:
//!
//! ```c
//! path = getenv("NVTX_INJECTION64_PATH");
//! if (path) init = dlsym(dlopen(path), ...);
//! if (!init && InitializeInjectionNvtx2_fnptr) init = InitializeInjectionNvtx2_fnptr;
//! if (init) init(nvtxGetExportTable);
//! ```

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};

use super::LONGEST_INSTRUCTION;
use super::decode::instruction_at;

const VARIABLE: &[u8] = b"NVTX_INJECTION64_PATH\0";
/// How far from the call of `init` the variable's name may be used.
const REACH: usize = 4096;
const MOST_INSTRUCTIONS: usize = 48;

/// The decoder takes 2 ms to build its tables, which forked trials need not each spend.
pub fn prepare() {
    let _ = instruction_at(&[0x90], 0);
}

/// Where the pointer is, given an address in that code. `constant_from` gives the library's code
/// and constants from an address on.
pub fn hook_pointer<'a>(
    constant_from: impl Fn(usize) -> Option<&'a [u8]>,
    near: usize,
) -> Option<usize> {
    let decode = |address: usize| {
        let code = constant_from(address)?;
        let code = &code[..code.len().min(LONGEST_INSTRUCTION)];
        Some(instruction_at(code, address as u64))
    };
    let names_variable = |&address: &usize| {
        // They are told by their bytes, since we do not know where instructions start.
        let named = match constant_from(address) {
            // `lea r64, [rip + offset]`
            Some([0x48 | 0x4c, 0x8d, operands, ..]) if operands & 0xc7 == 0x05 => {
                decode(address).map(|lea| lea.ip_rel_memory_address())
            }
            // `mov r32, address`, in a program that is always loaded at the same place
            Some([0xb8..=0xbf, ..]) => decode(address).map(|mov| mov.immediate32().into()),
            _ => None,
        };
        let text = named.and_then(|named| constant_from(named as usize));
        text.is_some_and(|text| text.starts_with(VARIABLE))
    };

    let mut nearest_first =
        (1..REACH).flat_map(|distance| [near.saturating_sub(distance), near + distance]);
    let naming = nearest_first.find(names_variable)?;
    let getenv = follow(naming, Pointers::Null, &decode, is_call)?;
    let load = follow(
        getenv.next_ip() as usize,
        Pointers::Null,
        &decode,
        reads_global_word,
    )?;
    // Where static injection is compiled out, that load is of something else, which is not called.
    let call = follow(load.next_ip() as usize, Pointers::Set, &decode, is_call)?;
    let pointer = load.ip_rel_memory_address() as usize;
    let is_called = call.op0_kind() == OpKind::Register;
    (is_called && pointer.is_multiple_of(size_of::<usize>())).then_some(pointer)
}

/// Every branch on the way tests a pointer; this says how those tests come out.
#[derive(Clone, Copy, PartialEq)]
enum Pointers {
    Null,
    Set,
}

/// The first instruction that is `wanted` on the path from `address`.
fn follow(
    mut address: usize,
    pointers: Pointers,
    decode: &impl Fn(usize) -> Option<Instruction>,
    wanted: fn(&Instruction) -> bool,
) -> Option<Instruction> {
    for _ in 0..MOST_INSTRUCTIONS {
        let instruction = decode(address)?;
        if wanted(&instruction) {
            return Some(instruction);
        }
        let jumps = match (instruction.flow_control(), instruction.mnemonic()) {
            (FlowControl::Next | FlowControl::Call, _) => false,
            (FlowControl::UnconditionalBranch, _) => true,
            (_, Mnemonic::Je) => pointers == Pointers::Null,
            (_, Mnemonic::Jne) => pointers == Pointers::Set,
            _ => return None,
        };
        address = if jumps {
            instruction.near_branch_target()
        } else {
            instruction.next_ip()
        } as usize;
    }
    None
}

fn is_call(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Call
}

fn reads_global_word(instruction: &Instruction) -> bool {
    let reads = match instruction.mnemonic() {
        Mnemonic::Mov => instruction.op0_kind() == OpKind::Register,
        Mnemonic::Cmp => true,
        _ => false,
    };
    reads
        && instruction.is_ip_rel_memory_operand()
        && instruction.memory_size().size() == size_of::<usize>()
}
