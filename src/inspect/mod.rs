//! What `/proc` tells of a process, without disturbing it. None of this needs ptrace.

mod descriptors;
mod effort;
mod files;
mod memory;
mod outside;
mod sockets;
mod stall;
mod wait;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{MMapPath, StatFlags};

use crate::lapses::ProcPart;

pub use descriptors::{
    SharedMapping, has_expired_timer, is_blocking, is_open_for_writing, lock_holder,
    shared_mappings, target_of,
};
pub use effort::EffortMeter;
pub use files::{MappingList, reading, status};
pub use memory::Memory;
pub use outside::Outside;
pub use sockets::{Service, service};
pub use stall::{Effort, StallClock};
pub use wait::Wait;

/// How often the thread has been given a core, provided that it is asleep now.
pub fn wake_ups(tid: Pid) -> Option<u64> {
    let status = status(tid).filter(|status| status.state.starts_with(['S', 'Z']))?;
    Some(status.voluntary_ctxt_switches? + status.nonvoluntary_ctxt_switches?)
}

/// Of all the process's threads, those that have ended included.
pub fn cpu_time(process: Pid) -> Duration {
    let time = ClockId::pid_cpu_clock_id(process).and_then(ClockId::now);
    time.map_or(Duration::ZERO, Duration::from)
}

pub fn threads_of(process: Pid) -> Vec<Pid> {
    let Ok(entries) = fs::read_dir(format!("/proc/{process}/task")) else {
        return Vec::new();
    };
    entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
        .collect()
}

/// Whether `/proc` is that of our PID namespace. Another would tell of other processes under our children's ids.
pub fn shows_our_ids() -> bool {
    let own = procfs::process::Process::myself().and_then(|own| own.status());
    own.is_ok_and(|own| {
        own.pid == std::process::id() as i32 && own.nspid.is_none_or(|ids| ids.len() == 1)
    })
}

/// The id by which a thread knows itself. In a PID namespace, that is another than ours for it.
pub fn own_id(tid: Pid) -> Pid {
    let innermost = status(tid).and_then(|status| status.nspid?.pop());
    innermost.map_or(tid, Pid::from_raw)
}

/// The process and whatever it has started, for when no tracer has seen them start.
pub fn descendants(process: Pid) -> Vec<Pid> {
    let everybody = procfs::process::all_processes().into_iter().flatten();
    let parents: Vec<(i32, i32)> = everybody
        .filter_map(|other| other.ok()?.stat().ok())
        .map(|stat| (stat.pid, stat.ppid))
        .collect();
    let mut found = vec![process];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        let children = parents.iter().filter(|(_, of)| *of == parent.as_raw());
        found.extend(children.map(|&(child, _)| Pid::from_raw(child)));
        next += 1;
    }
    found
}

/// The files that any process has open or mapped, as far as we may know.
pub fn files_in_use() -> BTreeSet<PathBuf> {
    let mut files = BTreeSet::new();
    for process in procfs::process::all_processes()
        .into_iter()
        .flatten()
        .flatten()
    {
        for mapping in process.maps().into_iter().flatten() {
            if let MMapPath::Path(path) = mapping.pathname {
                files.insert(path);
            }
        }
        let links = fs::read_dir(format!("/proc/{}/fd", process.pid))
            .into_iter()
            .flatten();
        files.extend(links.filter_map(|link| link.ok()?.path().read_link().ok()));
    }
    files
}

/// Those that the process began with.
pub fn variables(process: Pid) -> Option<BTreeMap<String, String>> {
    let read = || fs::read(files::path(process, "environ"));
    let list = reading(process, ProcPart::Variables, read)?;
    let list = String::from_utf8_lossy(&list);
    let pairs = list.split('\0').filter_map(|entry| entry.split_once('='));
    Some(
        pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
    )
}

/// Tells one `exec` from the next, for when no tracer has seen them.
#[derive(PartialEq, Eq, Hash)]
pub struct Image {
    process: Pid,
    name: String,
    stack: u64,
}

/// `None` for a process that has ended, or has only been forked.
pub fn image(process: Pid) -> Option<Image> {
    let stat = files::stat(process)?;
    let is_forked = stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
    (!is_forked && stat.state != 'Z').then_some(Image {
        process,
        name: stat.comm,
        stack: stat.startstack,
    })
}

/// A signal's place in a mask.
pub const fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Whether the thread's process handles or ignores the signal.
pub fn survives(tid: Pid, signal: i32) -> bool {
    status(tid).is_some_and(|status| (status.sigcgt | status.sigign) & signal_bit(signal) != 0)
}

pub fn parent_of(process: Pid) -> Option<Pid> {
    Some(Pid::from_raw(status(process)?.ppid))
}

/// The bytes that the calling thread has read and written, as by looking at `/proc`.
pub fn own_traffic() -> u64 {
    let io = procfs::process::Io::from_file("/proc/thread-self/io");
    io.map_or(0, |io| io.rchar + io.wchar)
}
