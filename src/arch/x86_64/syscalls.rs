//! System calls: their numbers, their registers, and how to make one in a stopped thread.

use super::{Registers, SYSTEM_CALL};
use crate::arch::Syscall;

/// The kernel's own results, which no program sees. The last goes on as `restart_syscall`.
const RESTART: i64 = -512;
const RESTART_UNLESS_HANDLED: i64 = -514;
const RESTART_AS_OTHER_CALL: i64 = -516;

const LOCKS: [i32; 4] = [
    libc::F_SETLK,
    libc::F_SETLKW,
    libc::F_OFD_SETLK,
    libc::F_OFD_SETLKW,
];
const CLAIMS: [i64; 14] = [
    libc::SYS_creat,
    libc::SYS_bind,
    libc::SYS_listen,
    libc::SYS_mkdir,
    libc::SYS_mkdirat,
    libc::SYS_link,
    libc::SYS_linkat,
    libc::SYS_symlink,
    libc::SYS_symlinkat,
    libc::SYS_rename,
    libc::SYS_renameat,
    libc::SYS_renameat2,
    libc::SYS_unlink,
    libc::SYS_unlinkat,
];

impl Syscall {
    pub fn decode(number: i64, [first, second, third, fourth, fifth, _]: [u64; 6]) -> Self {
        let is_timeout = |milliseconds: u64| milliseconds as i32 >= 0;
        match number {
            libc::SYS_futex => Self::futex(first, second as i32, third as u32, fourth != 0),
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep => Self::Sleep,
            libc::SYS_sched_yield => Self::Yield,
            libc::SYS_restart_syscall => Self::Resumed,
            libc::SYS_read | libc::SYS_readv => Self::Read {
                descriptor: first as i32,
            },
            libc::SYS_recvfrom => Self::receive(first, fourth),
            libc::SYS_recvmsg => Self::receive(first, third),
            libc::SYS_poll => Self::poll(second, is_timeout(third)),
            libc::SYS_ppoll => Self::poll(second, third != 0),
            libc::SYS_select | libc::SYS_pselect6 => Self::poll(first, fifth != 0),
            libc::SYS_epoll_wait | libc::SYS_epoll_pwait => Self::Poll {
                has_limit: is_timeout(fourth),
            },
            libc::SYS_wait4 | libc::SYS_waitid => Self::WaitForChild,
            libc::SYS_pause | libc::SYS_rt_sigsuspend => Self::Pause,
            libc::SYS_rt_sigtimedwait => Self::WaitForSignal {
                has_limit: third != 0,
            },
            libc::SYS_rt_sigaction => Self::SetSignalAction {
                signal: first as i32,
                action: second,
            },
            libc::SYS_exit | libc::SYS_exit_group | libc::SYS_clone | libc::SYS_clone3 => {
                Self::Lifecycle
            }
            libc::SYS_accept | libc::SYS_accept4 => Self::Accept,
            libc::SYS_open => Self::open(second),
            libc::SYS_openat => Self::open(third),
            libc::SYS_flock => Self::LockFile(first as i32),
            libc::SYS_fcntl if LOCKS.contains(&(second as i32)) => Self::LockFile(first as i32),
            _ if CLAIMS.contains(&number) => Self::Claim,
            _ => Self::Other,
        }
    }

    fn futex(address: u64, operation: i32, value: u32, has_limit: bool) -> Self {
        let command = operation & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME);
        match command {
            libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET | libc::FUTEX_LOCK_PI => Self::FutexWait {
                address,
                value,
                is_shared: operation & libc::FUTEX_PRIVATE_FLAG == 0,
                has_limit,
            },
            libc::FUTEX_WAKE | libc::FUTEX_WAKE_BITSET | libc::FUTEX_UNLOCK_PI => Self::FutexWake,
            _ => Self::Other,
        }
    }

    fn receive(descriptor: u64, flags: u64) -> Self {
        match flags as i32 & libc::MSG_DONTWAIT {
            0 => Self::Receive {
                descriptor: descriptor as i32,
            },
            _ => Self::Other,
        }
    }

    fn open(flags: u64) -> Self {
        match flags as i32 & (libc::O_ACCMODE | libc::O_CREAT) {
            libc::O_RDONLY => Self::Other,
            _ => Self::Claim,
        }
    }

    fn poll(descriptors: u64, has_limit: bool) -> Self {
        match (descriptors as u32, has_limit) {
            (0, true) => Self::Sleep,
            (0, false) => Self::Pause,
            _ => Self::Poll { has_limit },
        }
    }
}

impl Registers {
    /// The call that a thread is in, or has just left.
    pub fn syscall(&self) -> Syscall {
        Syscall::decode(self.0.orig_rax as i64, self.syscall_arguments())
    }

    /// False for the frequent calls that neither tell nor pass on which cores a thread may use.
    pub fn may_show_cores(&self) -> bool {
        const BLIND: [i64; 13] = [
            libc::SYS_futex,
            libc::SYS_sched_yield,
            libc::SYS_nanosleep,
            libc::SYS_clock_nanosleep,
            libc::SYS_restart_syscall,
            libc::SYS_mmap,
            libc::SYS_munmap,
            libc::SYS_mprotect,
            libc::SYS_madvise,
            libc::SYS_brk,
            libc::SYS_rt_sigprocmask,
            libc::SYS_getpid,
            libc::SYS_gettid,
        ];
        !BLIND.contains(&(self.0.orig_rax as i64))
    }

    pub(super) fn syscall_arguments(&self) -> [u64; 6] {
        let all = &self.0;
        [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9]
    }

    /// At a stop for a system call: its result, or `None` if it is only being entered.
    pub fn syscall_result(&self) -> Option<i64> {
        let result = self.0.rax as i64;
        (result != -i64::from(libc::ENOSYS)).then_some(result)
    }

    /// The call that a stop has interrupted, and that the thread goes back into before anything else.
    pub fn interrupted_call(&self) -> Option<Syscall> {
        let will_restart = (RESTART_AS_OTHER_CALL..=RESTART).contains(&(self.0.rax as i64));
        (will_restart && self.0.orig_rax as i64 >= 0).then(|| self.syscall())
    }

    /// Under another name it would look like a sleep. With a deadline it can simply start again.
    fn would_disguise_wait(&self) -> bool {
        let command = self.0.rsi as i32 & libc::FUTEX_CMD_MASK;
        self.0.rax as i64 == RESTART_AS_OTHER_CALL
            && self.0.orig_rax as i64 == libc::SYS_futex
            && command == libc::FUTEX_WAIT_BITSET
    }

    /// A few calls fail with EINTR when a thread merely stops for its tracer. Makes such a call
    /// start again unless a handler runs, as all others do, and says whether anything changed.
    pub fn restart_interrupted_call(&mut self) -> bool {
        const NEVER_RESTARTED: [i64; 12] = [
            libc::SYS_epoll_wait,
            libc::SYS_epoll_pwait,
            libc::SYS_epoll_pwait2,
            libc::SYS_rt_sigtimedwait,
            libc::SYS_semop,
            libc::SYS_semtimedop,
            libc::SYS_io_getevents,
            // These only on a socket with a time limit.
            libc::SYS_read,
            libc::SYS_recvfrom,
            libc::SYS_recvmsg,
            libc::SYS_accept,
            libc::SYS_accept4,
        ];
        let would_fail = self.0.rax as i64 == -i64::from(libc::EINTR)
            && NEVER_RESTARTED.contains(&(self.0.orig_rax as i64));
        let was_interrupted = self.is_native() && (would_fail || self.would_disguise_wait());
        if was_interrupted {
            self.0.rax = RESTART_UNLESS_HANDLED as u64;
        }
        was_interrupted
    }

    /// Where an [`Injection`] may keep its buffer: below the part of the stack that is in use.
    pub fn spare_stack(&self) -> u64 {
        const RED_ZONE: u64 = 128;
        self.0.rsp.wrapping_sub(RED_ZONE + Injection::BUFFER as u64)
    }
}

/// Where `code`, which is at `start`, seems to load the number of `exit_group` and soon make a system call.
pub fn exit_calls(code: &[u8], start: u64) -> impl Iterator<Item = u64> {
    const NUMBER: [u8; 4] = (libc::SYS_exit_group as u32).to_le_bytes();
    const MOVES_TO_REGISTERS: std::ops::Range<u8> = 0xb8..0xc0;
    const SOON: usize = 48;
    memchr::memmem::find_iter(code, &NUMBER).filter_map(move |number| {
        let instruction = number.checked_sub(1)?;
        let following = &code[number..code.len().min(number + SOON)];
        memchr::memmem::find(following, &SYSTEM_CALL)?;
        MOVES_TO_REGISTERS
            .contains(&code[instruction])
            .then_some(start + instruction as u64)
    })
}

/// The kernel's `struct sigaction`: handler, flags, restorer and mask.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SignalAction(pub [u8; Injection::BUFFER]);

impl SignalAction {
    fn word(&self, index: usize) -> u64 {
        u64::from_ne_bytes(self.0.as_chunks().0[index])
    }

    pub fn is_default(&self) -> bool {
        self.word(0) == libc::SIG_DFL as u64
    }

    /// Whether the kernel forgets it once the handler has been called.
    pub fn is_one_shot(&self) -> bool {
        self.word(1) as i32 & libc::SA_RESETHAND != 0
    }
}

/// A system call that the supervisor makes in a thread of the trial, on one small buffer.
#[derive(Debug, Clone, Copy)]
pub enum Injection {
    GetSignalAction(i32),
    SetSignalAction(i32),
    /// Gives the timer of `alarm` and `setitimer`, which is all zeroes if it is not running.
    GetAlarm,
}

impl Injection {
    pub const BUFFER: usize = 32;

    /// The registers with which [`SYSTEM_CALL`] at `scratch` makes the call.
    pub fn registers(self, mut registers: Registers, scratch: u64) -> Registers {
        const MASK_BYTES: u64 = 8;
        let buffer = registers.spare_stack();
        let (number, arguments) = match self {
            Self::GetSignalAction(signal) => (libc::SYS_rt_sigaction, [signal as u64, 0, buffer]),
            Self::SetSignalAction(signal) => (libc::SYS_rt_sigaction, [signal as u64, buffer, 0]),
            Self::GetAlarm => (libc::SYS_getitimer, [libc::ITIMER_REAL as u64, buffer, 0]),
        };
        let all = &mut registers.0;
        [all.rdi, all.rsi, all.rdx] = arguments;
        all.r10 = MASK_BYTES;
        all.rax = number as u64;
        // Otherwise the kernel would first restart the call that the thread was in.
        all.orig_rax = u64::MAX;
        all.rip = scratch;
        registers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_poll_without_files_is_a_sleep_or_a_pause() {
        let poll = |files: u64, timeout: i32| {
            Syscall::decode(libc::SYS_poll, [0, files, timeout as u64, 0, 0, 0])
        };
        assert_eq!(poll(0, 100), Syscall::Sleep);
        assert_eq!(poll(0, -1), Syscall::Pause);
        assert_eq!(poll(1, 100), Syscall::Poll { has_limit: true });
        assert_eq!(poll(1, -1), Syscall::Poll { has_limit: false });
    }
}
