//! What a thread is waiting for, read from `/proc` without disturbing it.

use std::fs;

use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps, Stat, Status};

use super::threads::read_memory;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wait {
    /// On a core, or waiting for one.
    Running,
    /// A plain sleep, which can be interrupted and resumed unnoticed.
    Sleep,
    /// A futex with no time limit. Only another thread can end that, or for a shared one another process.
    Futex {
        address: u64,
        value: u32,
        shared: bool,
    },
    /// A file or several, with no time limit.
    Input,
    /// A child process or a signal, with no time limit.
    ChildOrSignal,
    /// Something that ends by itself, or that we do not know.
    Other,
    Gone,
}

impl Wait {
    pub fn of(tid: Pid) -> Self {
        let text =
            fs::read_to_string(format!("/proc/{tid}/task/{tid}/syscall")).unwrap_or_default();
        let mut fields = text.split_whitespace();
        let number = match fields.next() {
            Some("running") => return Wait::Running,
            first => first
                .and_then(|number| number.parse::<i64>().ok())
                .filter(|&number| number >= 0),
        };
        let arguments: Vec<u64> = fields
            .filter_map(|field| u64::from_str_radix(field.trim_start_matches("0x"), 16).ok())
            .collect();
        match (number, arguments.first_chunk()) {
            (Some(number), Some(&arguments)) => Self::in_syscall(number, arguments),
            _ => match Stat::from_file(format!("/proc/{tid}/task/{tid}/stat"))
                .map(|stat| stat.state)
            {
                // A thread that has stopped for us will go on as soon as we have looked at it.
                Ok('R' | 't' | 'D') => Wait::Running,
                Ok('Z' | 'X') | Err(_) => Wait::Gone,
                Ok(_) => Wait::Other,
            },
        }
    }

    fn in_syscall(number: i64, [first, second, third, fourth, fifth, _]: [u64; 6]) -> Self {
        let input_if = |endless: bool| if endless { Wait::Input } else { Wait::Other };
        match number {
            libc::SYS_futex => {
                let operation =
                    second as i32 & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME);
                let endless = fourth == 0
                    && [
                        libc::FUTEX_WAIT,
                        libc::FUTEX_WAIT_BITSET,
                        libc::FUTEX_LOCK_PI,
                    ]
                    .contains(&operation);
                let shared = second as i32 & libc::FUTEX_PRIVATE_FLAG == 0;
                if endless {
                    Wait::Futex {
                        address: first,
                        value: third as u32,
                        shared,
                    }
                } else {
                    Wait::Other
                }
            }
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_restart_syscall => {
                Wait::Sleep
            }
            libc::SYS_read | libc::SYS_readv => Wait::Input,
            libc::SYS_poll if (third as i32) < 0 => Wait::Input,
            libc::SYS_poll if second == 0 => Wait::Sleep,
            libc::SYS_ppoll => input_if(third == 0),
            libc::SYS_select | libc::SYS_pselect6 => input_if(fifth == 0),
            libc::SYS_epoll_wait | libc::SYS_epoll_pwait => input_if((fourth as i32) < 0),
            libc::SYS_wait4 | libc::SYS_waitid | libc::SYS_pause | libc::SYS_rt_sigsuspend => {
                Wait::ChildOrSignal
            }
            libc::SYS_rt_sigtimedwait if third == 0 => Wait::ChildOrSignal,
            libc::SYS_exit | libc::SYS_exit_group | libc::SYS_clone | libc::SYS_clone3 => {
                Wait::Running
            }
            _ => Wait::Other,
        }
    }

    /// Whether time alone will not end the wait.
    pub fn is_endless(self) -> bool {
        !matches!(self, Wait::Running | Wait::Sleep | Wait::Other)
    }

    /// The thread that holds the mutex that `tid` waits for, if the futex looks like one.
    pub fn mutex_owner(self, tid: Pid) -> Option<Pid> {
        const CONTENDED: u32 = 2;
        let Wait::Futex {
            address,
            value: CONTENDED,
            ..
        } = self
        else {
            return None;
        };
        // glibc's mutex starts with the lock word, a recursion count, the owner and the number of users.
        let bytes = read_memory(tid, address, 16)?;
        let words: Vec<i32> = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&word| i32::from_ne_bytes(word))
            .collect();
        matches!(words[..], [2, 0..4096, 2..=i32::MAX, 1..4096]).then(|| Pid::from_raw(words[2]))
    }
}

pub fn status(tid: Pid) -> Option<Status> {
    Status::from_file(format!("/proc/{tid}/task/{tid}/status")).ok()
}

/// How often the thread has been given a core, provided that it is asleep now.
pub fn wake_ups(tid: Pid) -> Option<u64> {
    let status = status(tid).filter(|status| status.state.starts_with(['S', 'Z']))?;
    Some(status.voluntary_ctxt_switches? + status.nonvoluntary_ctxt_switches?)
}

/// Whether a timer may yet send the process a signal.
pub fn has_timers(process: Pid) -> bool {
    let timer_signals = [libc::SIGALRM, libc::SIGVTALRM, libc::SIGPROF, libc::SIGIO]
        .iter()
        .fold(0, |mask, signal| mask | 1 << (signal - 1));
    let expects_one = status(process).is_none_or(|status| status.sigcgt & timer_signals != 0);
    expects_one
        || fs::read(format!("/proc/{process}/timers")).is_ok_and(|timers| !timers.is_empty())
}

/// Whether the process has a file open through which the world outside can reach it: a device,
/// a socket, a timer.
pub fn has_outside_input(process: Pid) -> bool {
    let is_internal = |entry: fs::DirEntry| {
        let target = entry.path().read_link().unwrap_or_default();
        let internal = [
            "pipe:",
            "anon_inode:[eventfd]",
            "anon_inode:[eventpoll]",
            "/dev/null",
            "/dev/urandom",
        ];
        internal
            .iter()
            .any(|kind| target.to_string_lossy().starts_with(kind))
            || entry.path().is_dir()
            || (target.is_absolute() && entry.path().is_file())
    };
    !fs::read_dir(format!("/proc/{process}/fd"))
        .is_ok_and(|entries| entries.flatten().all(is_internal))
}

/// The memory of a process that other processes or the kernel's clock may write.
pub fn shared_memory(process: Pid) -> Vec<std::ops::Range<u64>> {
    let maps = MemoryMaps::from_file(format!("/proc/{process}/maps"))
        .map(|maps| maps.0)
        .unwrap_or_default();
    let is_clock = |map: &MemoryMap| {
        matches!(&map.pathname, MMapPath::Vvar)
            || matches!(&map.pathname, MMapPath::Other(name) if name.starts_with("vvar"))
    };
    maps.iter()
        .filter(|map| map.perms.contains(MMPermissions::SHARED) || is_clock(map))
        .map(|map| map.address.0..map.address.1)
        .collect()
}

/// The threads of a process that is not traced.
pub fn threads_of(process: Pid) -> Vec<Pid> {
    let entries = fs::read_dir(format!("/proc/{process}/task"))
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
        .collect()
}
