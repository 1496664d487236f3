//! A process's memory, writable even where its code is.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nix::unistd::Pid;

use super::files;
use crate::lapses::{self, ProcPart};

/// Everything gives `None` where nothing is mapped, and once the process has ended. Once open, it
/// can be used even after `PR_SET_DUMPABLE`.
#[derive(Clone)]
pub struct Memory {
    tid: Pid,
    file: Option<Arc<File>>,
}

impl Memory {
    pub fn of(tid: Pid) -> Self {
        let path = files::path(tid, "mem");
        let open = || File::options().read(true).write(true).open(&path);
        let file = files::reading(tid, ProcPart::Memory, open).map(Arc::new);
        Self { tid, file }
    }

    /// Whether the process lives, and keeps us out.
    pub fn is_closed(&self) -> bool {
        self.file.is_none() && files::stat(self.tid).is_some_and(|stat| stat.vsize > 0)
    }

    /// Nothing is read once the process has ended.
    fn try_read(&self, address: u64, length: usize) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = &self.file else {
            return Ok(None);
        };
        let mut bytes = vec![0; length];
        let count = file.read_at(&mut bytes, address)?;
        bytes.truncate(count);
        Ok((count > 0).then_some(bytes))
    }

    /// Fewer than `length` bytes if the mapping ends sooner.
    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.try_read(address, length).ok()?
    }

    /// The same for code, which can only be missing if its library has just been unloaded.
    pub fn read_code(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.try_read(address, length).unwrap_or_else(|_| {
            let mappings = files::mappings(self.tid)?;
            let mut ranges = mappings
                .iter()
                .map(|mapping| mapping.address.0..mapping.address.1);
            ranges.find(|range| range.contains(&address))?;
            let again = self.try_read(address, length);
            again
                .inspect_err(|error| {
                    lapses::note_breakdown(format!("cannot read its code: {error}"))
                })
                .ok()?
        })
    }

    pub fn read_array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        self.read(address, N)?.try_into().ok()
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.read_array(address).map(u64::from_ne_bytes)
    }

    /// The C string at `address`. One that is longer than a path may be is cut short.
    pub fn text(&self, address: u64) -> Option<String> {
        let bytes = self.read(address, libc::PATH_MAX as usize)?;
        let text = bytes.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    pub fn try_write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::PermissionDenied)?;
        file.write_all_at(bytes, address)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        let Err(error) = self.try_write(address, bytes) else {
            return Some(());
        };
        if self.read(address, bytes.len())?.len() == bytes.len() {
            lapses::note_breakdown(format!("cannot write to its memory: {error}"));
        }
        None
    }
}
