use std::os::unix::fs::FileExt;

use proptest::prelude::*;

use super::*;

/// Uses each kind of instruction that is known, and adds the result of each comparison to rax.
// SAFETY: it keeps to the calling convention, and touches only its own stack.
#[unsafe(naked)]
extern "C" fn sample(left: u64, right: u64) -> u64 {
    std::arch::naked_asm!(
        "push rbx",
        "push rdi",
        "mov rax, rsi",
        "xor eax, eax",
        "setz al",
        ".irp compare, \"cmp rdi, rsi\", \"cmp edi, esi\", \"cmp dil, -3\", \"test di, si\", \"add [rsp], esi\", \"sub byte ptr [rsp + 1], 100\", \"inc esi\", \"neg si\", \"dec rsi\"",
        "\\compare",
        ".irp condition, e, ne, b, ae, be, a, s, ns, l, ge, le, g",
        "set\\condition bl",
        "movzx ecx, bl",
        "lea rax, [rax + 2 * rax]",
        "lea rax, [rax + rcx]",
        "cmov\\condition edx, eax",
        ".endr",
        ".endr",
        "mov [rsp - 24], rax",
        "mov [rsp - 16], rsi",
        "movups xmm1, [rsp - 24]",
        "movaps xmm2, xmm1",
        "pxor xmm1, xmm1",
        "movdqu [rsp - 40], xmm2",
        "movups [rsp - 29], xmm1",
        "imul rax, [rsp - 32]",
        "imul rcx, [rsp - 40], 7",
        "not rcx",
        "add rax, rcx",
        "call 3f",
        "pop rcx",
        "movsx rbx, cx",
        "sar rbx, 3",
        "shl ecx, 5",
        "shr rdi, 9",
        "or rbx, rdi",
        "and ecx, esi",
        "xor rax, rbx",
        "add rax, rcx",
        "pop rbx",
        "ret",
        "3: cmp edi, esi",
        "jl 4f",
        "movsxd rdx, edx",
        "sub rax, rdx",
        "4: ret",
    )
}

fn foreseen(left: u64, right: u64) -> Value {
    let (memory, stack) = (std::fs::File::open("/proc/self/mem").unwrap(), [0u64; 32]);
    let read = |address: u64| {
        let mut bytes = [0; 16];
        memory
            .read_exact_at(&mut bytes, address)
            .ok()
            .map(|()| bytes)
    };
    let (start, mut code) = (sample as *const () as u64, vec![0; 4096]);
    memory.read_exact_at(&mut code, start).unwrap();
    let mut registers = Registers::at(start);
    (registers.0.rdi, registers.0.rsi) = (left, right);
    registers.0.rsp = (&raw const stack[24]).expose_provenance() as u64;
    let mut foresight = Foresight::new(registers);
    let load = &mut |address: u64, bytes: usize| {
        Some(u128::from_le_bytes(read(address)?) as u64 & mask(bytes))
    };
    while foresight.pc() != 0 {
        foresight.step(|pc| &code[(pc - start) as usize..], load)?;
    }
    std::hint::black_box(&stack);
    foresight.result()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn it_gets_what_the_processor_gets(left: u64, right: u64, shift in 0..64u32) {
        for (left, right) in [(left, right), (left, left), (left >> shift, right >> shift)] {
            prop_assert_eq!(foreseen(left, right), Some(sample(left, right)));
        }
    }
}

#[test]
fn it_gives_up_only_where_something_unknown_matters() {
    let (swap_bytes, test, branch) = ([0x0f, 0xc8], [0x85, 0xc0], [0x74, 0x10]);
    let (mut foresight, load) = (Foresight::new(Registers::at(0x1000)), &mut |_, _| None);
    assert!(
        foresight
            .step(|_| &swap_bytes, load)
            .and(foresight.step(|_| &test, load))
            .is_some()
    );
    let (load_through_rax, load_through_rcx) = ([0x8b, 0x10], [0x8b, 0x11]);
    assert!(foresight.registers_at(&load_through_rax).is_none());
    assert!(foresight.registers_at(&load_through_rcx).is_some());
    assert!(foresight.step(|_| &branch, load).is_none());
}
