//! The libraries mapped into a process, and the functions in them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use gimli::{BaseAddresses, CieOrFde, EhFrame, NativeEndian, UnwindSection};
use itertools::Itertools;
use nix::unistd::Pid;
use object::read::elf::ProgramHeader;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol};
use procfs::FromRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMaps};

use super::symbols::Symbol;
use super::{Elf, file_name};
use crate::arch::{self, Access};
use crate::embedded::{Embedded, PLUGIN, PROBE};
use crate::finding::stable_hash;

/// Beyond this, a dependency takes too long to search first. HIP's LLVM has 165,000 functions.
const MANY_FUNCTIONS: u64 = 20_000;

/// A library file, read once and kept for the life of the process. Offsets are its own addresses.
pub struct Module {
    /// Its path, or the label of a built-in library.
    pub label: String,
    pub elf: Elf,
    pub is_regtest: bool,
    /// File offsets of the executable segments, each with its address.
    code: Vec<(Range<u64>, u64)>,
    extent: Range<u64>,
    build_id: OnceLock<String>,
    functions: OnceLock<Vec<Range<u64>>>,
    exports: OnceLock<HashMap<String, u64>>,
    pub(super) symbols: OnceLock<Vec<Symbol>>,
}

/// A module at its place in a process.
#[derive(Clone, Copy)]
pub struct Mapped {
    pub module: &'static Module,
    /// What the loader added to the module's addresses.
    pub bias: u64,
}

impl PartialEq for Mapped {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.module, other.module) && self.bias == other.bias
    }
}

/// The modules of a process, or none if it is gone.
pub fn mapped(pid: Pid) -> Vec<Mapped> {
    let maps = MemoryMaps::from_file(format!("/proc/{pid}/maps"))
        .map(|maps| maps.0)
        .unwrap_or_default();
    let locate = |map: &procfs::process::MemoryMap| {
        let MMapPath::Path(path) = &map.pathname else {
            return None;
        };
        let module = Module::at(path, map.inode)?;
        let (file, address) = module
            .code
            .iter()
            .find(|(file, _)| (file.start & !0xfff..file.end).contains(&map.offset))?;
        Some(Mapped {
            module,
            bias: map
                .address
                .0
                .wrapping_sub(map.offset)
                .wrapping_add(file.start)
                .wrapping_sub(*address),
        })
    };
    maps.iter()
        .filter(|map| map.perms.contains(MMPermissions::EXECUTE))
        .filter_map(locate)
        .dedup()
        .collect()
}

impl Module {
    fn at(path: &Path, inode: u64) -> Option<&'static Self> {
        type Key = (PathBuf, u64);
        static KNOWN: Mutex<BTreeMap<Key, Option<&'static Module>>> = Mutex::new(BTreeMap::new());
        let embedded = Embedded::mapped_as(path);
        // Each process has its own copy of a built-in library.
        let key = (path.to_owned(), if embedded.is_some() { 0 } else { inode });
        *KNOWN
            .lock()
            .ok()?
            .entry(key)
            .or_insert_with(|| Some(Box::leak(Box::new(Self::read(path, embedded)?))))
    }

    fn read(path: &Path, embedded: Option<Embedded>) -> Option<Self> {
        let elf = Elf::open(
            &embedded
                .map_or(Ok(path.to_owned()), Embedded::materialise)
                .ok()?,
        )
        .ok()?;
        let object = elf.object();
        let code = object.segments().filter(|segment| {
            segment
                .elf_program_header()
                .p_flags(object.endian())
                .contains(object::elf::PF_X)
        });
        let code = code
            .map(|segment| (segment.file_range(), segment.address()))
            .map(|((start, size), address)| (start..start + size, address))
            .collect();
        let start = object.segments().map(|segment| segment.address()).min()?;
        let end = object
            .segments()
            .map(|segment| segment.address() + segment.size())
            .max()?;
        Some(Self {
            label: embedded.map_or_else(|| path.display().to_string(), Embedded::label),
            is_regtest: std::env::current_exe().is_ok_and(|exe| exe == path),
            code,
            extent: start..end,
            elf,
            build_id: OnceLock::new(),
            functions: OnceLock::new(),
            exports: OnceLock::new(),
            symbols: OnceLock::new(),
        })
    }

    pub fn name(&self) -> String {
        file_name(&self.label)
    }

    /// Whether the loader would take this library for `entry`, a path or a bare name.
    pub fn answers_to(&self, entry: &str) -> bool {
        if entry.contains('/') {
            return Path::new(entry)
                .canonicalize()
                .is_ok_and(|path| path == self.elf.path);
        }
        // A bare name may be a link to the file, such as libfoo.so to libfoo.so.1.2.
        self.name()
            .strip_prefix(entry)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            || self.elf.soname().as_deref() == Some(entry)
    }

    /// The linker's build id, or for want of one a hash of the code.
    pub fn build_id(&self) -> &str {
        self.build_id
            .get_or_init(|| match self.elf.object().build_id() {
                Ok(Some(id)) => id.iter().map(|byte| format!("{byte:02x}")).collect(),
                _ => format!(
                    "code-{:016x}",
                    self.code.iter().fold(0, |hash, (file, _)| hash
                        ^ stable_hash(self.bytes(file.clone())))
                ),
            })
    }

    fn bytes(&self, file: Range<u64>) -> &[u8] {
        self.elf
            .bytes
            .get(file.start as usize..file.end as usize)
            .unwrap_or_default()
    }

    /// Whether it belongs to the C runtime or to regtest, and so is not under test unless named.
    pub fn is_infrastructure(&self) -> bool {
        let name = self.name();
        let runtime = [
            "ld-",
            "libc.so",
            "libc-",
            "libpthread",
            "libdl.so",
            "libdl-",
            "librt.so",
            "librt-",
            "libgcc_s",
        ];
        self.is_regtest
            || [PROBE, PLUGIN]
                .iter()
                .any(|ours| ours.label() == self.label)
            || runtime.iter().any(|prefix| name.starts_with(prefix))
    }

    pub fn is_libc(&self) -> bool {
        let name = self.name();
        name.starts_with("libc.so") || name.starts_with("libc-2.")
    }

    pub fn is_large(&self) -> bool {
        // The index has eight bytes for each function.
        self.elf
            .object()
            .section_by_name(".eh_frame_hdr")
            .is_some_and(|index| index.size() / 8 > MANY_FUNCTIONS)
    }

    /// Every function, in address order. Stripping leaves the unwind tables, which list them.
    pub fn functions(&self) -> &[Range<u64>] {
        self.functions.get_or_init(|| {
            let object = self.elf.object();
            let mut functions = Vec::new();
            if let Some(section) = object.section_by_name(".eh_frame") {
                let (tables, bases) = (
                    EhFrame::new(section.data().unwrap_or_default(), NativeEndian),
                    BaseAddresses::default().set_eh_frame(section.address()),
                );
                let mut entries = tables.entries(&bases);
                while let Ok(Some(entry)) = entries.next() {
                    if let CieOrFde::Fde(partial) = entry {
                        let parsed = partial
                            .parse(EhFrame::cie_from_offset)
                            .ok()
                            .filter(|fde| !fde.is_signal_trampoline());
                        functions
                            .extend(parsed.map(|fde| fde.initial_address()..fde.end_address()));
                    }
                }
            }
            if functions.is_empty() {
                functions.extend(self.symbols().iter().map(|symbol| symbol.extent.clone()));
            }
            // A jump through the PLT is the call that led to it, over again.
            let stubs: Vec<u64> = object
                .sections()
                .filter(|section| section.name().is_ok_and(|name| name.starts_with(".plt")))
                .map(|section| section.address())
                .collect();
            functions.retain(|function| {
                !stubs.contains(&function.start) && !self.code_of(function).is_empty()
            });
            functions.sort_by_key(|function| function.start);
            functions.dedup_by_key(|function| function.start);
            functions
        })
    }

    pub fn function_at(&self, offset: u64) -> Option<&Range<u64>> {
        let functions = self.functions();
        functions[..functions.partition_point(|function| function.start <= offset)]
            .last()
            .filter(|function| function.contains(&offset))
    }

    fn code_of(&self, range: &Range<u64>) -> &[u8] {
        let in_file = |(file, address): &(Range<u64>, u64)| {
            let start = file.start + range.start.checked_sub(*address)?;
            Some(start..start.checked_add(range.end.checked_sub(range.start)?)?)
                .filter(|found| found.end <= file.end)
        };
        self.code
            .iter()
            .find_map(in_file)
            .map_or(&[], |file| self.bytes(file))
    }

    /// The instruction at `offset` and what follows; nothing if there is no code there.
    pub fn code_at(&self, offset: u64) -> &[u8] {
        let rest = self.code.iter().find_map(|(file, address)| {
            let start = file.start.checked_add(offset.checked_sub(*address)?)?;
            (start < file.end).then_some(start..file.end)
        });
        rest.map_or(&[], |file| self.bytes(file))
    }

    pub fn has_site(&self, offset: u64) -> bool {
        self.sites_around(offset)
            .iter()
            .any(|site| site.address == offset)
    }

    /// The places in the function around `offset` at which a thread can usefully be held.
    pub fn sites_around(&self, offset: u64) -> Vec<Access> {
        self.function_at(offset).map_or_else(Vec::new, |function| {
            arch::accesses(self.code_of(function), function.start)
        })
    }
}

impl Mapped {
    pub fn contains(&self, address: u64) -> bool {
        self.module
            .extent
            .contains(&address.wrapping_sub(self.bias))
    }

    /// If this is the loader: the empty function that it calls whenever libraries come or go.
    pub fn loader_hook(&self) -> Option<u64> {
        self.loader_symbol("_dl_debug_state")
    }

    /// If this is the loader: its `struct r_debug`, which leads to the libraries in load order.
    pub fn loader_state(&self) -> Option<u64> {
        self.loader_symbol("_r_debug")
    }

    fn loader_symbol(&self, name: &str) -> Option<u64> {
        self.module
            .name()
            .starts_with("ld-")
            .then(|| self.export(name))?
    }

    /// The address of a symbol that the library exports.
    pub fn export(&self, name: &str) -> Option<u64> {
        let exports = self.module.exports.get_or_init(|| {
            let object = self.module.elf.object();
            let defined = object
                .dynamic_symbols()
                .filter(|symbol| !symbol.is_undefined());
            defined
                .filter_map(|symbol| Some((symbol.name().ok()?.to_owned(), symbol.address())))
                .collect()
        });
        Some(exports.get(name)? + self.bias)
    }

    pub fn unwind_tables(&self) -> framehop::Module<&'static [u8]> {
        let object = self.module.elf.object();
        let section = |name: &str| {
            object
                .section_by_name(name)
                .map(|found| {
                    (
                        found.address()..found.address() + found.size(),
                        found.data().unwrap_or_default(),
                    )
                })
                .unzip()
        };
        let ((eh_frame_svma, eh_frame), (eh_frame_hdr_svma, eh_frame_hdr)) =
            (section(".eh_frame"), section(".eh_frame_hdr"));
        let (text_svma, got_svma) = (section(".text").0, section(".got").0);
        let sections = framehop::ExplicitModuleSectionInfo {
            text_svma,
            got_svma,
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            ..Default::default()
        };
        framehop::Module::new(
            String::new(),
            self.bias + self.module.extent.start..self.bias + self.module.extent.end,
            self.bias,
            sections,
        )
    }
}
