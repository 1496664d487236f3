//! What a process's descriptors lead to, and which memory it may share with others.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use procfs::process::{MMPermissions, MMapPath};

use super::files;
use crate::lapses::ProcPart;

/// A mapping through which other processes may see the same bytes.
#[derive(Clone)]
pub struct SharedMapping {
    pub addresses: Range<u64>,
    /// The device and the inode of what is mapped, and where in that the mapping begins.
    pub object: ((i32, i32), u64),
    pub offset: u64,
    pub path: Option<PathBuf>,
    pub is_writable: bool,
}

fn link(tid: Pid, descriptor: i32) -> PathBuf {
    match descriptor {
        libc::AT_FDCWD => files::path(tid, "cwd"),
        _ => files::path(tid, &format!("fd/{descriptor}")),
    }
    .into()
}

/// A path, or a name such as `pipe:[7]`. `AT_FDCWD` gives the working folder.
pub fn target_of(tid: Pid, descriptor: i32) -> Option<PathBuf> {
    // A program may well use a descriptor that is not open.
    let read = || match link(tid, descriptor).read_link() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        target => target.map(Some),
    };
    files::reading(tid, ProcPart::Files, read)?
}

/// The link's own mode says how the file was opened.
pub fn is_open_for_writing(tid: Pid, descriptor: i32) -> bool {
    let link = link(tid, descriptor).symlink_metadata();
    link.is_ok_and(|link| link.permissions().mode() & libc::S_IWUSR != 0)
}

/// Whether it was opened without `O_NONBLOCK`, as far as can be told.
pub fn is_blocking(tid: Pid, descriptor: i32) -> bool {
    let octal = detail(tid, descriptor, "flags:");
    let flags = octal.and_then(|octal| i32::from_str_radix(&octal, 8).ok());
    flags.is_some_and(|flags| flags & libc::O_NONBLOCK == 0)
}

/// Which of these processes has a lock on the file that `tid` waits for with this descriptor.
pub fn lock_holder(
    tid: Pid,
    descriptor: i32,
    mut processes: impl Iterator<Item = Pid>,
) -> Option<Pid> {
    let inode = format!(":{} ", link(tid, descriptor).metadata().ok()?.ino());
    let has_lock = |details: String| {
        let mut lines = details.lines();
        lines.any(|line| line.starts_with("lock:") && line.contains(&inode))
    };
    processes.find(|&process| {
        let mut all = open_descriptors(process).filter_map(|own| details(process, own));
        all.any(has_lock)
    })
}

/// Whether it has a `timerfd` that has gone off and has yet to be read.
pub fn has_expired_timer(tid: Pid) -> bool {
    let is_timer = |&descriptor: &i32| {
        let target = link(tid, descriptor).read_link();
        target.is_ok_and(|target| target == Path::new("anon_inode:[timerfd]"))
    };
    let timers = open_descriptors(tid).filter(is_timer);
    let mut ticks = timers.filter_map(|timer| detail(tid, timer, "ticks:"));
    ticks.any(|ticks| ticks != "0")
}

fn open_descriptors(tid: Pid) -> impl Iterator<Item = i32> {
    let entries = fs::read_dir(files::path(tid, "fd")).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn details(tid: Pid, descriptor: i32) -> Option<String> {
    fs::read_to_string(files::path(tid, &format!("fdinfo/{descriptor}"))).ok()
}

fn detail(tid: Pid, descriptor: i32, label: &str) -> Option<String> {
    let details = details(tid, descriptor)?;
    let value = details.lines().find_map(|line| line.strip_prefix(label))?;
    Some(value.trim().to_owned())
}

/// Without those of devices, which a driver has the other end of.
pub fn shared_mappings(tid: Pid) -> Option<Vec<SharedMapping>> {
    let is_device = |path: &PathBuf| {
        let text = path.to_string_lossy();
        path.starts_with("/dev") && !path.starts_with("/dev/shm") && !text.starts_with("/dev/zero")
    };
    let all = files::mappings(tid)?.into_iter();
    let shared = all.filter(|map| map.perms.contains(MMPermissions::SHARED));
    let mappings = shared.map(|map| SharedMapping {
        addresses: map.address.0..map.address.1,
        object: (map.dev, map.inode),
        offset: map.offset,
        is_writable: map.perms.contains(MMPermissions::WRITE),
        path: match map.pathname {
            MMapPath::Path(path) => Some(path),
            _ => None,
        },
    });
    Some(
        mappings
            .filter(|mapping| !mapping.path.as_ref().is_some_and(is_device))
            .collect(),
    )
}
