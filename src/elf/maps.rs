//! Which libraries a process has mapped, those whose files have gone included.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use itertools::Itertools;
use nix::unistd::Pid;

use super::{Elf, Mapped, Module};
use crate::embedded::Embedded;
use crate::inspect::Memory;

const UNLINKED: &[u8] = b" (deleted)";

/// One line of `/proc/PID/maps` that names a file. Its path need not be text.
struct Mapping {
    addresses: Range<u64>,
    is_code: bool,
    offset: u64,
    inode: u64,
    path: PathBuf,
    is_unlinked: bool,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let (head, path) = line.split_at(memchr::memchr(b'/', line)?);
        let fields = str::from_utf8(head).ok()?.split_whitespace();
        let (addresses, permissions, offset, _, inode) = fields.collect_tuple()?;
        let number = |text: &str| u64::from_str_radix(text, 16).ok();
        let (start, end) = addresses.split_once('-')?;
        let mut name = path.strip_suffix(UNLINKED).unwrap_or(path).to_vec();
        // A newline is the one byte that the kernel spells out.
        while let Some(at) = memchr::memmem::find(&name, b"\\012") {
            name.splice(at..at + 4, [b'\n']);
        }
        Some(Self {
            addresses: number(start)?..number(end)?,
            is_code: permissions.contains('x'),
            offset: number(offset)?,
            inode: inode.parse().ok()?,
            path: OsString::from_vec(name).into(),
            is_unlinked: path.ends_with(UNLINKED),
        })
    }
}

/// The modules of a process, or none if it is gone.
pub fn mapped(pid: Pid) -> Vec<Mapped> {
    let text = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let mappings: Vec<Mapping> = text
        .split(|&byte| byte == b'\n')
        .filter_map(Mapping::parse)
        .collect();
    let locate = |mapping: &Mapping| {
        let module = module_of(pid, mapping, &mappings)?;
        let bias = module.bias(mapping.addresses.start, mapping.offset)?;
        Some(Mapped { module, bias })
    };
    let code = mappings.iter().filter(|mapping| mapping.is_code);
    code.filter_map(locate).dedup().collect()
}

/// Each file is read once, and kept for the life of this process.
static BY_FILE: Mutex<BTreeMap<(PathBuf, u64), Option<&'static Module>>> =
    Mutex::new(BTreeMap::new());

/// Among those that any process has been seen to have.
pub fn module_with_build_id(build_id: &str) -> Option<&'static Module> {
    let known = BY_FILE.lock().ok()?;
    let mut modules = known.values().flatten().copied();
    modules.find(|module| module.build_id() == build_id)
}

fn module_of(pid: Pid, mapping: &Mapping, all: &[Mapping]) -> Option<&'static Module> {
    static UNLINKED_BY_BUILD: Mutex<BTreeMap<String, &'static Module>> =
        Mutex::new(BTreeMap::new());
    let embedded = Embedded::mapped_as(&mapping.path);
    // Each process has its own copy of a built-in library.
    let inode = if embedded.is_some() { 0 } else { mapping.inode };
    let read = || -> Option<&'static Module> {
        if let Some(embedded) = embedded {
            let elf = Elf::open(&embedded.materialise().ok()?).ok()?;
            return Some(Box::leak(Box::new(Module::new(embedded.label(), elf, 0)?)));
        }
        let label = mapping.path.display().to_string();
        if !mapping.is_unlinked {
            let module = Module::new(label, Elf::open(&mapping.path).ok()?, 0)?;
            return Some(Box::leak(Box::new(module)));
        }
        // Every trial may unpack a copy of its own.
        let module = unlinked_module(pid, label, mapping, all)?;
        let mut known = UNLINKED_BY_BUILD.lock().ok()?;
        let entry = known.entry(module.build_id().into());
        Some(*entry.or_insert_with(|| Box::leak(Box::new(module))))
    };
    let mut known = BY_FILE.lock().ok()?;
    *known
        .entry((mapping.path.clone(), inode))
        .or_insert_with(read)
}

/// Only a privileged user can open a mapping's file. Others get what was loaded, without symbols.
fn unlinked_module(pid: Pid, label: String, code: &Mapping, all: &[Mapping]) -> Option<Module> {
    let Range { start, end } = code.addresses;
    if let Ok(mut elf) = Elf::open(Path::new(&format!(
        "/proc/{pid}/map_files/{start:x}-{end:x}"
    ))) {
        elf.path = code.path.clone();
        return Module::new(label, elf, 0);
    }
    let memory = Memory::of(pid);
    let parts = all
        .iter()
        .filter(|part| part.inode == code.inode && part.path == code.path);
    let mut image = Vec::new();
    for part in parts.clone() {
        let length = part.addresses.end - part.addresses.start;
        let Some(bytes) = memory.read(part.addresses.start, length as usize) else {
            continue;
        };
        let offset = part.offset as usize;
        image.resize(image.len().max(offset + bytes.len()), 0);
        image[offset..offset + bytes.len()].copy_from_slice(&bytes);
    }
    let base = parts.map(|part| part.addresses.start).min()?;
    Module::new(label, Elf::from_image(&code.path, &image).ok()?, base)
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn a_path_may_hold_any_byte() {
        let line = b"7f00-7f80 r-xp 00001000 fe:01 42     /a b/\xff\\012.so (deleted)";
        let mapping = Mapping::parse(line).unwrap();
        assert_eq!(mapping.path.as_os_str().as_bytes(), b"/a b/\xff\n.so");
        assert!(mapping.is_code && mapping.is_unlinked);
        assert_eq!(
            (mapping.addresses, mapping.offset, mapping.inode),
            (0x7f00..0x7f80, 0x1000, 42)
        );
        assert!(Mapping::parse(b"7f00-7f80 rw-p 00000000 00:00 0     [stack]").is_none());
    }
}
