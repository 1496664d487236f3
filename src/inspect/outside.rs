//! The ways in which the world outside a trial could wake one of its threads.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::unistd::{Pid, gettid};
use procfs::process::{MMPermissions, MMapPath};

use super::files::{self, mappings};
use super::{Wait, signal_bit, status};
use crate::lapses::ProcPart;

/// How open one process is to the outside.
#[derive(Debug, Default)]
pub struct Outside {
    /// A timer or another process may send it a signal that it is prepared for.
    pub expects_signals: bool,
    /// Each open file that can be read, and whether only the trial itself can make it readable.
    files: BTreeMap<i32, File>,
    /// Memory that other processes or the kernel's clock may write.
    shared_memory: Vec<Range<u64>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum File {
    /// A pipe or an event counter whose writers are all in the trial.
    Internal,
    /// It never keeps `poll` waiting, though a slow disk may keep `read` waiting.
    Ready,
    /// A device, a socket, a timer, or a pipe from outside.
    External,
}

struct Descriptor {
    number: i32,
    link: PathBuf,
    target: PathBuf,
    reads: bool,
    writes: bool,
}

impl Outside {
    /// Whether the process can write to memory that a child of its has too.
    pub fn writes_shared_memory(tid: Pid) -> bool {
        let wanted = MMPermissions::SHARED | MMPermissions::WRITE;
        mappings(tid).is_none_or(|maps| maps.iter().any(|map| map.perms.contains(wanted)))
    }

    /// Whether the process has opened anything whose state a child of its would share.
    pub fn has_own_files(process: Pid) -> bool {
        let inherited = own_targets();
        let is_own = |descriptor: &Descriptor| {
            !descriptor.has_no_state() && !inherited.contains(&descriptor.target)
        };
        descriptors(process).is_none_or(|all| all.iter().any(is_own))
    }

    /// `tid` is a live thread of the process, and `trial` has one of each process in the trial.
    /// Anything may wake a process that we cannot look into.
    pub fn of(tid: Pid, trial: &[Pid]) -> Self {
        Self::read(tid, trial).unwrap_or(Self {
            expects_signals: true,
            ..Self::default()
        })
    }

    fn read(tid: Pid, trial: &[Pid]) -> Option<Self> {
        let inherited = own_targets();
        let written: BTreeSet<PathBuf> = (trial.iter())
            .filter_map(|&member| descriptors(member))
            .flatten()
            .filter(|descriptor| descriptor.writes)
            .map(|descriptor| descriptor.target)
            .collect();
        let mut files = BTreeMap::new();
        for descriptor in descriptors(tid)? {
            let is_ours =
                written.contains(&descriptor.target) && !inherited.contains(&descriptor.target);
            if descriptor.reads {
                files.insert(descriptor.number, descriptor.classify(is_ours));
            }
        }
        Some(Self {
            expects_signals: expects_signals(tid),
            files,
            shared_memory: shared_memory(tid)?,
        })
    }

    pub fn has_input(&self) -> bool {
        self.files.values().any(|&file| file == File::External)
    }

    pub fn can_write(&self, address: u64) -> bool {
        self.shared_memory
            .iter()
            .any(|range| range.contains(&address))
    }

    /// Whether anything but another thread of the trial could end the wait.
    pub fn can_end(&self, wait: Wait) -> bool {
        match wait {
            Wait::Gone => false,
            _ if self.expects_signals => true,
            Wait::Futex {
                address, is_shared, ..
            } => is_shared && self.can_write(address),
            // A driver may be the one to write to an event counter.
            Wait::Input(Some(number)) => {
                self.has_input() || self.files.get(&number) != Some(&File::Internal)
            }
            Wait::Input(None) => self.has_input(),
            Wait::Child | Wait::Pause | Wait::Gil => false,
            Wait::Signal
            | Wait::Running
            | Wait::Sleep
            | Wait::Timed
            | Wait::FileLock(_)
            | Wait::Other => true,
        }
    }
}

impl Descriptor {
    fn has_no_state(&self) -> bool {
        ["/dev/null", "/dev/urandom"]
            .map(Path::new)
            .contains(&&*self.target)
    }

    fn classify(&self, is_ours: bool) -> File {
        let target = self.target.to_string_lossy();
        let is_channel = target.starts_with("pipe:") || target == "anon_inode:[eventfd]";
        if is_channel && is_ours || target == "anon_inode:[eventpoll]" {
            return File::Internal;
        }
        let is_on_disk = self.target.is_absolute() && (self.link.is_file() || self.link.is_dir());
        if self.has_no_state() || is_on_disk {
            File::Ready
        } else {
            File::External
        }
    }
}

fn own_targets() -> BTreeSet<PathBuf> {
    let own = descriptors(gettid()).into_iter().flatten();
    own.map(|descriptor| descriptor.target).collect()
}

fn descriptors(tid: Pid) -> Option<Vec<Descriptor>> {
    let describe = |link: PathBuf| {
        // The link's own mode says how the file was opened.
        let mode = link.symlink_metadata().ok()?.permissions().mode();
        Some(Descriptor {
            number: link.file_name()?.to_str()?.parse().ok()?,
            target: link.read_link().ok()?,
            reads: mode & libc::S_IRUSR != 0,
            writes: mode & libc::S_IWUSR != 0,
            link,
        })
    };
    let entries = files::reading(tid, ProcPart::Files, || {
        fs::read_dir(files::path(tid, "fd"))
    })?;
    Some(
        entries
            .filter_map(|entry| describe(entry.ok()?.path()))
            .collect(),
    )
}

/// Handlers for Ctrl-C, crashes and children are everywhere, and say nothing. The timer of `alarm`
/// does not show in `/proc`, so the caller must ask the process itself about that.
fn expects_signals(tid: Pid) -> bool {
    let messages = [
        libc::SIGUSR1,
        libc::SIGUSR2,
        libc::SIGIO,
        libc::SIGVTALRM,
        libc::SIGPROF,
    ];
    let mask = (messages.into_iter())
        .chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
        .fold(0u64, |mask, signal| mask | signal_bit(signal));
    let handles = |mask: u64| status(tid).is_none_or(|status| status.sigcgt & mask != 0);
    let may_have_timers = match fs::read(format!("/proc/{tid}/timers")) {
        Ok(timers) => !timers.is_empty(),
        // Not every kernel lists them.
        Err(_) => handles(signal_bit(libc::SIGALRM)),
    };
    may_have_timers || handles(mask)
}

fn shared_memory(tid: Pid) -> Option<Vec<Range<u64>>> {
    let maps = mappings(tid)?;
    let is_clock = |path: &MMapPath| match path {
        MMapPath::Other(name) => name.starts_with("vvar"),
        path => *path == MMapPath::Vvar,
    };
    let shared = maps
        .iter()
        .filter(|map| map.perms.contains(MMPermissions::SHARED) || is_clock(&map.pathname));
    Some(shared.map(|map| map.address.0..map.address.1).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn futex(address: u64, is_shared: bool) -> Wait {
        Wait::Futex {
            address,
            value: 0,
            is_shared,
        }
    }

    #[test]
    fn only_what_reaches_the_process_can_end_a_wait() {
        let closed = Outside {
            files: BTreeMap::from([(3, File::Internal), (4, File::Ready)]),
            shared_memory: std::iter::once(0x1000..0x2000).collect(),
            ..Outside::default()
        };
        for wait in [
            futex(0x1800, false),
            futex(0x3000, true),
            Wait::Input(Some(3)),
            Wait::Pause,
        ] {
            assert!(!closed.can_end(wait), "{wait:?}");
        }
        for wait in [
            futex(0x1800, true),
            Wait::Input(Some(4)),
            Wait::Signal,
            Wait::Timed,
        ] {
            assert!(closed.can_end(wait), "{wait:?}");
        }
        let with_socket = Outside {
            files: BTreeMap::from([(3, File::External)]),
            ..Outside::default()
        };
        assert!(with_socket.can_end(Wait::Input(None)) && !with_socket.can_end(futex(8, false)));
        let with_timer = Outside {
            expects_signals: true,
            ..Outside::default()
        };
        assert!(with_timer.can_end(futex(8, false)));
    }
}
