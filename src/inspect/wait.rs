//! What a thread is waiting for.

use std::fs;

use nix::unistd::Pid;

use super::{Memory, files, own_id, threads_of};
use crate::arch::Syscall;
use crate::lapses::ProcPart;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wait {
    /// On a core, or waiting for one.
    Running,
    /// A plain sleep.
    Sleep,
    /// For a lock, a file or a signal, but only so long.
    Timed,
    /// Only another thread can end it, or for a shared futex another process.
    Futex {
        address: u64,
        value: u32,
        is_shared: bool,
    },
    /// For one file, or for any of several.
    Input(Option<i32>),
    Child,
    /// For Python's GIL, which a blocked thread has. The kernel shows that as [`Wait::Timed`].
    Gil,
    /// For the lock of the file with this descriptor, which any process may have.
    FileLock(i32),
    /// For a signal handler to run.
    Pause,
    /// For a signal, as in `sigwait`.
    Signal,
    /// Something that ends by itself, or that we do not know.
    Other,
    Gone,
}

fn call_of(tid: Pid) -> Option<String> {
    files::reading(tid, ProcPart::Waits, || {
        fs::read_to_string(files::path(tid, "syscall"))
    })
}

impl Wait {
    pub fn of(tid: Pid) -> Self {
        let wait = call_of(tid).and_then(|text| Self::parse(&text));
        if wait == Some(Self::Running) {
            return Self::Running;
        }
        Self::given_state(wait, files::stat(tid).map(|stat| stat.state))
    }

    fn given_state(wait: Option<Self>, state: Option<char>) -> Self {
        match (wait, state) {
            // A thread that has been woken still shows its call until a core has taken it on.
            // One that has stopped for us will go on as soon as we have looked at it.
            (_, Some('R' | 't')) | (None, Some('D')) => Self::Running,
            (Some(wait), _) => wait,
            (None, Some('Z' | 'X') | None) => Self::Gone,
            (None, Some(_)) => Self::Other,
        }
    }

    /// The kernel gives the call's number, its six arguments, the stack pointer and the pc.
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split_whitespace();
        let number = match fields.next()? {
            "running" => return Some(Self::Running),
            number => number.parse().ok()?,
        };
        let words: Vec<u64> = fields
            .filter_map(|field| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok())
            .collect();
        Some(match Syscall::decode(number, *words.first_chunk()?) {
            Syscall::FutexWait {
                address,
                value,
                is_shared,
                has_limit: false,
            } => Self::Futex {
                address,
                value,
                is_shared,
            },
            Syscall::FutexWait { .. }
            | Syscall::Poll { has_limit: true }
            | Syscall::WaitForSignal { has_limit: true } => Self::Timed,
            Syscall::Sleep | Syscall::Resumed => Self::Sleep,
            Syscall::Read { descriptor } => Self::Input(Some(descriptor)),
            Syscall::Poll { has_limit: false } | Syscall::Accept => Self::Input(None),
            Syscall::LockFile(descriptor) => Self::FileLock(descriptor),
            Syscall::WaitForChild => Self::Child,
            Syscall::Pause => Self::Pause,
            Syscall::WaitForSignal { has_limit: false } => Self::Signal,
            Syscall::Lifecycle | Syscall::Yield | Syscall::FutexWake => Self::Running,
            Syscall::SetSignalAction { .. }
            | Syscall::Claim
            | Syscall::Receive { .. }
            | Syscall::Other => Self::Other,
        })
    }

    /// The first argument of the system call that the thread is in. For a futex, that is its address.
    pub fn object_of(tid: Pid) -> Option<u64> {
        let text = call_of(tid)?;
        let field = text.split_whitespace().nth(1)?;
        u64::from_str_radix(field.strip_prefix("0x")?, 16).ok()
    }

    /// Whether the futex has the value with which libstdc++ waits for the guard of a static, or
    /// glibc for a `pthread_once`.
    pub fn looks_like_guard(self) -> bool {
        const PENDING_AND_AWAITED: u32 = 0x10100;
        const ONCE_UNDER_WAY: u32 = 1;
        matches!(
            self,
            Self::Futex {
                value: PENDING_AND_AWAITED | ONCE_UNDER_WAY,
                ..
            }
        )
    }

    /// Whether time alone will not end the wait.
    pub fn is_endless(self) -> bool {
        !matches!(
            self,
            Self::Running | Self::Sleep | Self::Timed | Self::FileLock(_) | Self::Other
        )
    }

    /// Whom the thread `tid` waits for, if the futex looks like glibc's mutex. The answer is a guess
    /// until it turns out to be a thread of the process.
    pub fn mutex_owner(self, tid: Pid, memory: &Memory) -> Option<Pid> {
        const CONTENDED: u32 = 2;
        const HIGHEST_TID: u32 = 1 << 22;
        let Self::Futex { address, .. } = self else {
            return None;
        };
        let bytes: [u8; 16] = memory.read_array(address)?;
        let word = |index: usize| u32::from_ne_bytes(bytes.as_chunks().0[index]);
        let (lock, recursion, owner, users) = (word(0), word(1), word(2), word(3));
        // A mutex that lends its priority keeps the owner in the lock word too.
        let is_contended = lock == CONTENDED || lock == owner | libc::FUTEX_WAITERS;
        let is_mutex = is_contended
            && recursion < 4096
            && (1..=HIGHEST_TID).contains(&owner)
            && (1..4096).contains(&users);
        is_mutex.then(|| as_we_know_it(Pid::from_raw(owner as i32), tid))
    }
}

/// Our id for the thread that `witness` knows as `id`. In a PID namespace, one that its process does
/// not have is given as 0.
fn as_we_know_it(id: Pid, witness: Pid) -> Pid {
    if own_id(witness) == witness {
        return id;
    }
    let mut siblings = threads_of(witness).into_iter();
    siblings
        .find(|&sibling| own_id(sibling) == id)
        .unwrap_or(Pid::from_raw(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_futex_wait_is_endless_only_without_a_time_limit() {
        let futex = |limit: &str| {
            let text = format!(
                "{} 0x10 0x80 0x2 {limit} 0x0 0x0 0x7ff0 0x4242",
                libc::SYS_futex
            );
            Wait::parse(&text).unwrap()
        };
        let endless = Wait::Futex {
            address: 0x10,
            value: 2,
            is_shared: false,
        };
        assert_eq!((futex("0x0"), futex("0x7000")), (endless, Wait::Timed));
        assert_eq!(Wait::parse("running"), Some(Wait::Running));
        assert_eq!(Wait::parse("-1 0x7ff0 0x4242"), None);
    }

    #[test]
    fn a_thread_that_has_been_woken_runs_whichever_call_it_shows() {
        let waits = Some(Wait::Pause);
        assert_eq!(Wait::given_state(waits, Some('R')), Wait::Running);
        assert_eq!(Wait::given_state(waits, Some('S')), Wait::Pause);
    }
}
