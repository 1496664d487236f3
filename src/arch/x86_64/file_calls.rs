//! Reads from a thread's registers what the system call that it is entering does to a file, a pipe or
//! a child. `read` gives a word of its memory.

use super::Registers;
use crate::arch::{FileRequest, FileTarget};
use crate::file_call::FileCall;

fn descriptor(number: u64) -> FileTarget {
    FileTarget::Descriptor(number as i32)
}

fn path(name: u64) -> FileTarget {
    path_at(libc::AT_FDCWD as u64, name)
}

fn path_at(folder: u64, name: u64) -> FileTarget {
    FileTarget::Path {
        folder: folder as i32,
        name,
    }
}

fn open(target: FileTarget, flags: u64) -> FileRequest {
    let has = |flag: i32| flags as i32 & flag != 0;
    let may_change = has(libc::O_CREAT) || has(libc::O_TRUNC);
    FileRequest {
        keeps_old_file: !has(libc::O_TRUNC),
        ..FileRequest::new(
            if may_change {
                FileCall::Create
            } else {
                FileCall::Open
            },
            target,
        )
    }
}

fn flock(target: FileTarget, operation: i32) -> FileRequest {
    let call = match operation {
        libc::LOCK_EX => FileCall::Lock,
        libc::LOCK_SH => FileCall::LockShared,
        _ if operation & libc::LOCK_UN != 0 => FileCall::Unlock,
        _ => FileCall::TryLock,
    };
    FileRequest {
        locks_open_file: true,
        ..FileRequest::new(call, target)
    }
}

/// The path in a socket's address, if it has one.
fn socket_path(address: u64, read: impl Fn(u64) -> Option<u64>) -> Option<FileTarget> {
    let [low, high, first, ..] = read(address)?.to_le_bytes();
    let is_path = i32::from(u16::from_le_bytes([low, high])) == libc::AF_UNIX && first != 0;
    is_path.then(|| path(address.wrapping_add(2)))
}

/// `lock` is the address of a `struct flock`.
fn fcntl(
    target: FileTarget,
    command: i32,
    lock: u64,
    read: impl Fn(u64) -> Option<u64>,
) -> Option<FileRequest> {
    let waits = match command {
        libc::F_SETLKW | libc::F_OFD_SETLKW => true,
        libc::F_SETLK | libc::F_OFD_SETLK => false,
        _ => return None,
    };
    let call = match i32::from(read(lock)? as i16) {
        libc::F_UNLCK => FileCall::Unlock,
        _ if !waits => FileCall::TryLock,
        libc::F_RDLCK => FileCall::LockShared,
        _ => FileCall::Lock,
    };
    Some(FileRequest {
        locked_byte: Some(read(lock.wrapping_add(8))?),
        locks_open_file: [libc::F_OFD_SETLK, libc::F_OFD_SETLKW].contains(&command),
        ..FileRequest::new(call, target)
    })
}

impl Registers {
    pub fn file_request(&self, read: impl Fn(u64) -> Option<u64>) -> Option<FileRequest> {
        use FileCall::*;
        let [first, second, third, fourth, fifth, _] = self.syscall_arguments();
        let with_source = |call: FileCall, target: FileTarget, source: FileTarget| FileRequest {
            source: Some(source),
            ..FileRequest::new(call, target)
        };
        let (call, target) = match self.0.orig_rax as i64 {
            libc::SYS_open => return Some(open(path(first), second)),
            libc::SYS_openat => return Some(open(path_at(first, second), third)),
            libc::SYS_openat2 => return Some(open(path_at(first, second), read(third)?)),
            libc::SYS_flock => return Some(flock(descriptor(first), second as i32)),
            libc::SYS_fcntl => return fcntl(descriptor(first), second as i32, third, read),
            libc::SYS_rename => return Some(with_source(Rename, path(second), path(first))),
            libc::SYS_renameat | libc::SYS_renameat2 => {
                return Some(with_source(
                    Rename,
                    path_at(third, fourth),
                    path_at(first, second),
                ));
            }
            libc::SYS_sendfile => {
                return Some(with_source(Write, descriptor(first), descriptor(second)));
            }
            libc::SYS_copy_file_range | libc::SYS_splice => {
                return Some(with_source(Write, descriptor(third), descriptor(first)));
            }
            libc::SYS_access
            | libc::SYS_stat
            | libc::SYS_lstat
            | libc::SYS_readlink
            | libc::SYS_chdir => (Look, path(first)),
            libc::SYS_faccessat
            | libc::SYS_faccessat2
            | libc::SYS_newfstatat
            | libc::SYS_statx
            | libc::SYS_readlinkat => (Look, path_at(first, second)),
            libc::SYS_fstat => (Look, descriptor(first)),
            libc::SYS_lseek if third as i32 == libc::SEEK_END => (Look, descriptor(first)),
            libc::SYS_bind => (Create, socket_path(second, read)?),
            libc::SYS_connect => (Open, socket_path(second, read)?),
            libc::SYS_creat | libc::SYS_mkdir | libc::SYS_mknod => (Create, path(first)),
            libc::SYS_mkdirat | libc::SYS_mknodat => (Create, path_at(first, second)),
            libc::SYS_link | libc::SYS_symlink => (Create, path(second)),
            libc::SYS_linkat => (Create, path_at(third, fourth)),
            libc::SYS_symlinkat => (Create, path_at(second, third)),
            libc::SYS_read
            | libc::SYS_readv
            | libc::SYS_pread64
            | libc::SYS_preadv
            | libc::SYS_preadv2 => (Read, descriptor(first)),
            libc::SYS_mmap if fourth as i32 & libc::MAP_ANONYMOUS == 0 => (Read, descriptor(fifth)),
            libc::SYS_write
            | libc::SYS_writev
            | libc::SYS_pwrite64
            | libc::SYS_pwritev
            | libc::SYS_pwritev2
            | libc::SYS_ftruncate
            | libc::SYS_fallocate => (Write, descriptor(first)),
            libc::SYS_truncate => (Write, path(first)),
            libc::SYS_fchmod | libc::SYS_fchown => (Change, descriptor(first)),
            libc::SYS_utimensat if second == 0 => (Change, descriptor(first)),
            libc::SYS_chmod | libc::SYS_chown | libc::SYS_utime | libc::SYS_utimes => {
                (Change, path(first))
            }
            libc::SYS_fchmodat | libc::SYS_fchownat | libc::SYS_utimensat => {
                (Change, path_at(first, second))
            }
            libc::SYS_close => (Close, descriptor(first)),
            libc::SYS_execve => (Run, path(first)),
            libc::SYS_unlink | libc::SYS_rmdir => (Remove, path(first)),
            libc::SYS_unlinkat => (Remove, path_at(first, second)),
            libc::SYS_getdents | libc::SYS_getdents64 => (List, descriptor(first)),
            _ => return None,
        };
        Some(FileRequest::new(call, target))
    }

    /// How many bytes a call that writes is given.
    pub fn bytes_to_write(&self, read: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        const MOST_PARTS: u64 = libc::UIO_MAXIOV as u64;
        let [_, parts, count, ..] = self.syscall_arguments();
        match self.0.orig_rax as i64 {
            libc::SYS_write => Some(count),
            libc::SYS_writev => (0..count.min(MOST_PARTS)).try_fold(0u64, |sum, part| {
                sum.checked_add(read(parts.wrapping_add(16 * part + 8))?)
            }),
            _ => None,
        }
    }

    /// Of a call that waits until a child has ended: whether it names that child.
    pub fn waits_for_named_child(&self) -> Option<bool> {
        let [child, _, options, ..] = self.syscall_arguments();
        let is_wait =
            self.0.orig_rax as i64 == libc::SYS_wait4 && options as i32 & libc::WNOHANG == 0;
        is_wait.then_some(child as i32 > 0)
    }

    /// Whether the call may give the process memory that another has too, or take some away.
    pub fn may_change_sharing(&self) -> bool {
        match self.0.orig_rax as i64 {
            libc::SYS_mmap => self.syscall_arguments()[3] as i32 & libc::MAP_SHARED != 0,
            number => [libc::SYS_shmat, libc::SYS_shmdt].contains(&number),
        }
    }

    /// The address that the call unmaps.
    pub fn unmapped_address(&self) -> Option<u64> {
        (self.0.orig_rax as i64 == libc::SYS_munmap).then(|| self.syscall_arguments()[0])
    }

    /// Where a message from regtest's Python module may be. That makes one of two calls which must fail:
    /// `access` with the message as its path, and `getpriority` with a mark and the halves of its address.
    pub fn python_message(&self) -> Option<u64> {
        const MARK: u32 = 0x7e57;
        let [first, second, ..] = self.syscall_arguments();
        match self.0.orig_rax as i64 {
            libc::SYS_access => Some(first),
            libc::SYS_getpriority if first as u32 >> 16 == MARK => {
                Some((first & 0xffff) << 32 | u64::from(second as u32))
            }
            _ => None,
        }
    }
}
