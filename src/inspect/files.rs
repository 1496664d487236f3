//! Reads a thread's files in `/proc`, and tells a thread that has ended from one that is closed to us.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::sync::Arc;

use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{MemoryMaps, Stat, StatFlags, Status};

use crate::lapses::{self, Lapse, ProcPart};

pub(super) fn path(tid: Pid, name: &str) -> String {
    format!("/proc/{tid}/task/{tid}/{name}")
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}

/// A name in it need not be text.
fn parse<T: FromRead>(bytes: &[u8]) -> io::Result<T> {
    T::from_read(String::from_utf8_lossy(bytes).as_bytes()).map_err(io::Error::other)
}

/// One of the files that anybody may read. Without them, nothing can be said of a trial.
fn public<T: FromRead>(tid: Pid, name: &str) -> Option<T> {
    let read = || parse(&fs::read(path(tid, name))?);
    // One that is being released may show only some of its fields.
    match read().or_else(|_| read()) {
        Err(error) if !is_gone(&error) => {
            lapses::note_breakdown(format!("cannot read /proc/PID/{name}: {error}"));
            None
        }
        result => result.ok(),
    }
}

pub fn stat(tid: Pid) -> Option<Stat> {
    public(tid, "stat")
}

pub fn status(tid: Pid) -> Option<Status> {
    public(tid, "status")
}

/// Notes a lapse if `attempt` fails for a thread that lives. The files of one that is ending belong
/// to root, and those of one whose process calls `exec` come and go, so it is made twice.
pub fn reading<T>(tid: Pid, part: ProcPart, attempt: impl Fn() -> io::Result<T>) -> Option<T> {
    let living = || {
        stat(tid).filter(|stat| stat.vsize > 0 && stat.flags & StatFlags::PF_EXITING.bits() == 0)
    };
    if let Ok(value) = attempt() {
        return Some(value);
    }
    living()?;
    let error = match attempt() {
        Ok(value) => return Some(value),
        Err(error) => error.kind().to_string(),
    };
    living()?;
    let leader = Pid::from_raw(status(tid)?.tgid);
    lapses::note(Lapse::Unreadable {
        program: stat(leader)?.comm,
        part,
        error,
    });
    None
}

pub(super) fn mappings(tid: Pid) -> Option<MemoryMaps> {
    reading(tid, ProcPart::Mappings, || {
        parse(&fs::read(path(tid, "maps"))?)
    })
}

/// A process's list of mappings. Once open, it can be read even after `PR_SET_DUMPABLE`.
#[derive(Clone)]
pub struct MappingList(Option<Arc<File>>);

impl MappingList {
    pub fn of(tid: Pid) -> Self {
        Self(File::open(path(tid, "maps")).ok().map(Arc::new))
    }

    /// `tid` is a live thread of the process, which the one that it was opened for may no longer be.
    pub fn read(&self, tid: Pid) -> Option<Vec<u8>> {
        let read_kept = |error| {
            let (mut file, mut text) = (self.0.as_deref().ok_or(error)?, Vec::new());
            file.rewind()?;
            file.read_to_end(&mut text)?;
            Ok(text)
        };
        reading(tid, ProcPart::Mappings, || {
            fs::read(path(tid, "maps")).or_else(read_kept)
        })
    }
}
