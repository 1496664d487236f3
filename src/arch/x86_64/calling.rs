//! How a trial calls on its supervisor, and how it calls code that may throw. Both take assembly.

use crate::arch::Request;

/// In `r9`, tells a request from a library's own SIGSTOP.
pub(super) const REQUEST_MARK: u64 = u64::from_be_bytes(*b"regtest!");

/// Stops this thread until the supervisor has taken note. Without one, the process stays stopped.
///
/// The thread sends itself SIGSTOP, the one signal that no mask or handler has a say in. A
/// breakpoint would reset a library's SIGTRAP handler if that signal were blocked.
pub fn request(request: Request) {
    let [kind, value] = request.encode();
    // SAFETY: `tgkill` ignores the three extra registers, and the supervisor takes the signal away.
    // The mark is wiped afterwards so that it cannot linger in the register.
    unsafe {
        std::arch::asm!(
            "syscall",
            "xor r9d, r9d",
            inout("rax") libc::SYS_tgkill => _,
            in("rdi") libc::getpid(),
            // glibc has a wrapper for this only from 2.30.
            in("rsi") libc::syscall(libc::SYS_gettid),
            in("rdx") libc::SIGSTOP,
            in("r10") kind,
            in("r8") value,
            inout("r9") REQUEST_MARK => _,
            out("rcx") _,
            out("r11") _,
        );
    }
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
