//! A process's memory, writable even where its code is.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

/// Everything gives `None` where nothing is mapped, and once the process has ended.
pub struct Memory(Option<File>);

impl Memory {
    pub fn of(tid: Pid) -> Self {
        let path = format!("/proc/{tid}/mem");
        Self(File::options().read(true).write(true).open(path).ok())
    }

    /// Fewer than `length` bytes if the mapping ends sooner.
    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        let count = self.0.as_ref()?.read_at(&mut bytes, address).ok()?;
        bytes.truncate(count);
        (count > 0).then_some(bytes)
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

    pub fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        self.0.as_ref()?.write_all_at(bytes, address).ok()
    }
}
