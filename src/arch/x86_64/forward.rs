//! Stands in front of C functions of any signature, variadic ones too, and leaves no frame behind.

use std::ffi::c_int;

/// Exports `$name`. It calls `$before` with the same arguments, and then jumps, with all the
/// arguments as they were, to the address that `$before` returns.
macro_rules! forward {
    ($name:ident, $before:path) => {
        // SAFETY: it gives back the stack and the integer registers that carry arguments. The user of
        // the macro must see to it that `$before` returns a function with the signature of `$name`.
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            // With the return address, seven pushes keep the stack aligned.
            std::arch::naked_asm!(
                ".cfi_startproc",
                ".irp register, rax, rdi, rsi, rdx, rcx, r8, r9",
                "push \\register",
                ".cfi_adjust_cfa_offset 8",
                ".endr",
                "call {before}",
                "mov r11, rax",
                ".irp register, r9, r8, rcx, rdx, rsi, rdi, rax",
                "pop \\register",
                ".cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp r11",
                ".cfi_endproc",
                before = sym $before,
            )
        }
    };
}

/// Exports `syscall`. It jumps to `$on_exit` for `exit_group`, and else to the address in the
/// static `$next`. Locks and spin loops come through here, so it leaves the stack alone and writes nothing.
macro_rules! forward_syscall {
    ($on_exit:path, $next:path) => {
        // SAFETY: it changes only the flags. The user of the macro must see to it that `$on_exit`,
        // and whatever `$next` points to, can be called as `syscall` is.
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn syscall() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "cmp edi, {exit_group}",
                "je {on_exit}",
                "jmp qword ptr [rip + {next}]",
                ".cfi_endproc",
                exit_group = const libc::SYS_exit_group,
                on_exit = sym $on_exit,
                next = sym $next,
            )
        }
    };
}

pub(crate) use {forward, forward_syscall};

/// Ends the process by the instruction itself, past everything that stands in front of libc.
pub fn exit_group(status: c_int) -> ! {
    // SAFETY: the system call takes a status, and does not return.
    unsafe {
        std::arch::asm!("syscall", in("rax") libc::SYS_exit_group, in("rdi") status, options(noreturn, nostack))
    }
}
