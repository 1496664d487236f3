//! Which libraries a process has mapped.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use itertools::Itertools;
use nix::sys::stat::makedev;
use nix::unistd::{Pid, getpid};

use super::source::Source;
use super::{Mapped, Module};
use crate::inspect::{MappingList, Memory};

const UNLINKED: &[u8] = b" (deleted)";

/// One line of `/proc/PID/maps` that names a file. Its path need not be text.
pub(super) struct Mapping {
    pub addresses: Range<u64>,
    pub offset: u64,
    pub file: FileId,
    pub is_unlinked: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileId {
    /// First, so that comparisons seldom get as far as the path.
    pub inode: u64,
    pub device: u64,
    /// As the process sees it.
    pub path: PathBuf,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let (head, path) = line.split_at(memchr::memchr(b'/', line)?);
        let fields = str::from_utf8(head).ok()?.split_whitespace();
        let (addresses, _permissions, offset, device, inode) = fields.collect_tuple()?;
        let number = |text: &str| u64::from_str_radix(text, 16).ok();
        let ((start, end), (major, minor)) =
            addresses.split_once('-').zip(device.split_once(':'))?;
        let mut name = path.strip_suffix(UNLINKED).unwrap_or(path).to_vec();
        // A newline is the one byte that the kernel spells out.
        while let Some(at) = memchr::memmem::find(&name, b"\\012") {
            name.splice(at..at + 4, [b'\n']);
        }
        Some(Self {
            addresses: number(start)?..number(end)?,
            offset: number(offset)?,
            file: FileId {
                path: OsString::from_vec(name).into(),
                device: makedev(number(major)?, number(minor)?),
                inode: inode.parse().ok()?,
            },
            is_unlinked: path.ends_with(UNLINKED),
        })
    }
}

/// Most lines are of data, and this is far quicker than parsing them.
fn is_code(line: &[u8]) -> bool {
    let permissions = memchr::memchr(b' ', line).map(|space| &line[space + 1..]);
    matches!(permissions, Some([_, _, b'x', ..]))
}

/// One process's libraries, as they come and go.
#[derive(Clone)]
pub struct MappedLibraries {
    list: MappingList,
    /// What each file with code was at the last look; `None` if no library. While a file is mapped,
    /// no other can take its inode.
    files: BTreeMap<FileId, Option<&'static Module>>,
}

impl MappedLibraries {
    pub fn of(tid: Pid) -> Self {
        Self {
            list: MappingList::of(tid),
            files: BTreeMap::new(),
        }
    }

    pub fn fork(&self, child: Pid) -> Self {
        Self {
            files: self.files.clone(),
            ..Self::of(child)
        }
    }

    /// Through the live thread `tid`. `None` if the process has ended or is closed to us.
    pub fn look(&mut self, tid: Pid, memory: &Memory) -> Option<Vec<Mapped>> {
        let text = self.list.read(tid)?;
        let lines = text.split(|&byte| byte == b'\n');
        let mappings = LazyCell::new(|| lines.clone().filter_map(Mapping::parse).collect_vec());
        let before = std::mem::take(&mut self.files);
        let locate = |code: Mapping| {
            let read = || {
                Source {
                    tid,
                    memory,
                    code: &code,
                    mappings: &mappings,
                }
                .module()
            };
            let entry = self.files.entry(code.file.clone());
            let module =
                (*entry.or_insert_with(|| before.get(&code.file).copied().unwrap_or_else(read)))?;
            let bias = module.bias(code.addresses.start, code.offset)?;
            Some(Mapped { module, bias })
        };
        let code = lines
            .clone()
            .filter(|line| is_code(line))
            .filter_map(Mapping::parse);
        Some(code.filter_map(locate).dedup().collect())
    }
}

/// The modules of this process.
pub fn own_modules() -> Vec<Mapped> {
    let pid = getpid();
    MappedLibraries::of(pid)
        .look(pid, &Memory::of(pid))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn a_path_may_hold_any_byte() {
        let line = b"7f00-7f80 r-xp 00001000 fe:01 42     /a b/\xff\\012.so (deleted)";
        let mapping = Mapping::parse(line).unwrap();
        assert_eq!(mapping.file.path.as_os_str().as_bytes(), b"/a b/\xff\n.so");
        assert!(is_code(line) && mapping.is_unlinked);
        assert!(!is_code(b"7f00-7f80 rw-p 00001000 fe:01 42     /x"));
        assert_eq!(
            (mapping.addresses, mapping.offset, mapping.file.inode),
            (0x7f00..0x7f80, 0x1000, 42)
        );
        assert!(Mapping::parse(b"7f00-7f80 rw-p 00000000 00:00 0     [stack]").is_none());
    }
}
