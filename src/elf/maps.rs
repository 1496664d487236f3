//! Which libraries a process has mapped. Their files may be gone, or in a container.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use nix::sys::stat::makedev;
use nix::unistd::{Pid, getpid};
use object::Object;

use super::{Elf, Mapped, Module};
use crate::arch::PAGE;
use crate::embedded::Embedded;
use crate::inspect::{MappingList, Memory};
use crate::lapses::{self, Lapse};
use crate::workers::lock;

const UNLINKED: &[u8] = b" (deleted)";

/// One line of `/proc/PID/maps` that names a file. Its path need not be text.
struct Mapping {
    addresses: Range<u64>,
    is_code: bool,
    offset: u64,
    file: FileId,
    is_unlinked: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct FileId {
    /// As the process sees it.
    path: PathBuf,
    device: u64,
    inode: u64,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let (head, path) = line.split_at(memchr::memchr(b'/', line)?);
        let fields = str::from_utf8(head).ok()?.split_whitespace();
        let (addresses, permissions, offset, device, inode) = fields.collect_tuple()?;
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
            is_code: permissions.contains('x'),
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

/// Each library is read once, and kept for the life of this process.
struct Known {
    modules: Vec<&'static Module>,
    by_file: BTreeMap<FileId, Reading>,
}

/// `Ok(None)` for code that is no library, such as what a compiler has just generated.
type Reading = Result<Option<&'static Module>, Lapse>;

static KNOWN: Mutex<Known> = Mutex::new(Known {
    modules: Vec::new(),
    by_file: BTreeMap::new(),
});

/// Among those that any process has been seen to have.
pub fn module_with_build_id(build_id: &str) -> Option<&'static Module> {
    let known = lock(&KNOWN);
    let mut modules = known.modules.iter().copied();
    modules.find(|module| module.build_id() == build_id)
}

/// The modules of this process.
pub fn own_modules() -> Vec<Mapped> {
    let pid = getpid();
    mapped(pid, &MappingList::of(pid), &Memory::of(pid)).unwrap_or_default()
}

/// The modules of the live thread `tid`'s process. `None` if that has ended or is closed to us.
pub fn mapped(tid: Pid, list: &MappingList, memory: &Memory) -> Option<Vec<Mapped>> {
    LazyLock::force(&FIRST_LOOK);
    let text = list.read(tid)?;
    let lines = text.split(|&byte| byte == b'\n');
    let mappings = lines.filter_map(Mapping::parse).collect_vec();
    let process = Process {
        tid,
        memory,
        mappings: &mappings,
    };
    let locate = |code: &Mapping| {
        let module = process.module_of(code).map_err(lapses::note).ok()??;
        let bias = module.bias(code.addresses.start, code.offset)?;
        Some(Mapped { module, bias })
    };
    let code = mappings.iter().filter(|mapping| mapping.is_code);
    Some(code.filter_map(locate).dedup().collect())
}

/// A file that is younger than this was made by a trial.
static FIRST_LOOK: LazyLock<SystemTime> = LazyLock::new(SystemTime::now);

struct Process<'a> {
    tid: Pid,
    memory: &'a Memory,
    mappings: &'a [Mapping],
}

impl Known {
    /// Each trial may unpack a library to a new place, or mount its container anew.
    fn add(&mut self, module: Module) -> &'static Module {
        let is_same = |known: &&Module| {
            (known.label == module.label || known.elf.is_passing && module.elf.is_passing)
                && known.build_id() == module.build_id()
        };
        self.modules
            .iter()
            .copied()
            .find(is_same)
            .unwrap_or_else(|| {
                let module = Box::leak(Box::new(module));
                self.modules.push(module);
                module
            })
    }
}

impl Process<'_> {
    fn module_of(&self, code: &Mapping) -> Reading {
        let (embedded, mut file) = (Embedded::mapped_as(&code.file.path), code.file.clone());
        // Each process has its own copy of a built-in library.
        if embedded.is_some() {
            file.inode = 0;
        }
        let mut known = lock(&KNOWN);
        if let Some(reading) = known.by_file.get(&file) {
            return reading.clone();
        }
        let label = file.path.display().to_string();
        let module = match embedded {
            Some(embedded) => (embedded
                .materialise()
                .and_then(|path| Elf::open(&path))
                .ok())
            .and_then(|elf| Module::new(embedded.label(), elf, 0)),
            None => match self.file_of(code) {
                Some(elf) => Module::new(label.clone(), elf, 0),
                None if self.is_no_library(code) => None,
                None => self.copy_of(code, label.clone()),
            },
        };
        let reading = match module {
            Some(module) => Ok(Some(known.add(module))),
            None if self.is_no_library(code) => Ok(None),
            // It may only have been killed meanwhile, so the next process gets its own try.
            None if self.first_page(code).is_none() && !self.memory.is_closed() => return Ok(None),
            None => Err(Lapse::Library(label)),
        };
        known.by_file.insert(file, reading.clone());
        reading
    }

    fn parts_of(&self, code: &Mapping) -> impl Iterator<Item = &Mapping> + Clone {
        self.mappings.iter().filter(|part| part.file == code.file)
    }

    fn first_page(&self, code: &Mapping) -> Option<Vec<u8>> {
        let first = self.parts_of(code).find(|part| part.offset == 0)?;
        self.memory.read(first.addresses.start, PAGE as usize)
    }

    fn is_no_library(&self, code: &Mapping) -> bool {
        self.parts_of(code).all(|part| part.offset != 0)
            || self
                .first_page(code)
                .is_some_and(|page| !page.starts_with(b"\x7fELF"))
    }

    /// The file that is really mapped. Ours of that name may be another build, as outside a container.
    fn file_of(&self, code: &Mapping) -> Option<Elf> {
        let (tid, Range { start, end }, path) = (self.tid, &code.addresses, &code.file.path);
        let inside = Path::new(&format!("/proc/{tid}/root")).join(path.strip_prefix("/").ok()?);
        // Only a privileged user can open that one.
        let by_address = format!("/proc/{tid}/map_files/{start:x}-{end:x}").into();
        [path.clone(), inside, by_address]
            .into_iter()
            .find_map(|place| {
                let (mut elf, file) = (Elf::open(&place).ok()?, place.metadata().ok()?);
                let is_same_inode = file.ino() == code.file.inode;
                // An overlay shows other numbers for a file than for its mapping.
                let starts_alike = || {
                    (is_same_inode || matches!(elf.object().build_id(), Ok(Some(_))))
                        && self.first_page(code).is_some_and(|page| {
                            page.starts_with(&elf.bytes[..elf.bytes.len().min(page.len())])
                        })
                };
                (is_same_inode && file.dev() == code.file.device || starts_alike()).then_some(())?;
                let changed = SystemTime::UNIX_EPOCH
                    + Duration::new(file.ctime() as u64, file.ctime_nsec() as u32);
                elf.is_passing = code.is_unlinked || changed > *FIRST_LOOK;
                elf.is_at_path = place == *path && !elf.is_passing;
                elf.path = path.clone();
                Some(elf)
            })
    }

    /// What was loaded, which has no symbols but the exported ones.
    fn copy_of(&self, code: &Mapping, label: String) -> Option<Module> {
        let (parts, mut image) = (self.parts_of(code), Vec::new());
        for part in parts.clone() {
            let length = part.addresses.end - part.addresses.start;
            let Some(bytes) = self.memory.read(part.addresses.start, length as usize) else {
                continue;
            };
            let offset = part.offset as usize;
            image.resize(image.len().max(offset + bytes.len()), 0);
            image[offset..offset + bytes.len()].copy_from_slice(&bytes);
        }
        let base = parts.map(|part| part.addresses.start).min()?;
        Module::new(label, Elf::from_image(&code.file.path, &image).ok()?, base)
    }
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
        assert!(mapping.is_code && mapping.is_unlinked);
        assert_eq!(
            (mapping.addresses, mapping.offset, mapping.file.inode),
            (0x7f00..0x7f80, 0x1000, 42)
        );
        assert!(Mapping::parse(b"7f00-7f80 rw-p 00000000 00:00 0     [stack]").is_none());
    }
}
