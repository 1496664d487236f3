//! A library file, and its place in a process.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use object::elf::{PF_W, PF_X};
use object::read::elf::ProgramHeader;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SectionKind};

use super::c_runtime::CRuntime;
use super::functions::Function;
use super::links::Links;
use super::symbols::Symbol;
use super::{Elf, Purpose, file_name};
use crate::arch::PAGE;
use crate::embedded::{PLUGIN, PROBE};
use crate::finding::{hash_in_hex, stable_hash};

/// Offsets are the file's own addresses.
pub struct Module {
    /// Its path, or the label of a built-in library.
    pub label: String,
    pub elf: Elf,
    pub is_regtest: bool,
    is_runnable: bool,
    pub(super) runtime: Option<CRuntime>,
    segments: Vec<Segment>,
    extent: Range<u64>,
    /// What only the loader writes, such as tables of virtual functions.
    relocated_constants: Range<u64>,
    /// The sections of code, if there are section headers. Their segment may hold constants too.
    pub(super) text: Vec<Range<u64>>,
    /// Where it was in the process that it was copied from; 0 for a file.
    pub(super) copied_at: u64,
    build_id: OnceLock<String>,
    soname: OnceLock<Option<String>>,
    pub(super) purpose: OnceLock<Purpose>,
    exports: OnceLock<HashMap<String, u64>>,
    pub(super) functions: OnceLock<Vec<Function>>,
    pub(super) links: OnceLock<Links>,
    pub(super) symbols: OnceLock<Vec<Symbol>>,
    pub(super) variables: OnceLock<Vec<Symbol>>,
}

struct Segment {
    addresses: Range<u64>,
    file: Range<u64>,
    is_code: bool,
    is_writable: bool,
}

/// There is one `Module` for each file, so two are equal only if they are the same.
impl PartialEq for Module {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Module {}

impl std::fmt::Debug for Module {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.label)
    }
}

impl std::hash::Hash for Module {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        std::ptr::hash(self, hasher);
    }
}

/// A module at its place in a process.
#[derive(Clone, Copy, PartialEq)]
pub struct Mapped {
    pub module: &'static Module,
    /// What the loader added to the module's addresses.
    pub bias: u64,
}

/// `libfoo.so.1` begins with `libfoo` and with `libfoo.so`, but not with `libf`.
fn begins_with_name(whole: &str, name: &str) -> bool {
    let rest = whole.strip_prefix(name);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

impl Module {
    pub(super) fn new(label: String, elf: Elf, copied_at: u64) -> Option<Self> {
        let object = elf.object();
        let mut segments = Vec::new();
        for segment in object.segments() {
            let flags = segment.elf_program_header().p_flags(object.endian());
            let (start, size) = segment.file_range();
            segments.push(Segment {
                addresses: segment.address()..segment.address() + segment.size(),
                file: start..start + size,
                is_code: flags.contains(PF_X),
                is_writable: flags.contains(PF_W),
            });
        }
        let code = object
            .sections()
            .filter(|section| section.kind() == SectionKind::Text);
        let constants = elf.segment(object::elf::PT_GNU_RELRO);
        Some(Self {
            relocated_constants: constants
                .map_or(0..0, |(start, bytes)| start..start + bytes.len() as u64),
            text: code
                .map(|section| section.address()..section.address() + section.size())
                .collect(),
            is_runnable: elf.is_runnable(),
            is_regtest: std::env::current_exe().is_ok_and(|exe| exe == elf.path),
            runtime: CRuntime::of(&file_name(&label), &elf),
            extent: segments.first()?.addresses.start..segments.last()?.addresses.end,
            label,
            segments,
            copied_at,
            elf,
            build_id: OnceLock::new(),
            soname: OnceLock::new(),
            purpose: OnceLock::new(),
            exports: OnceLock::new(),
            functions: OnceLock::new(),
            links: OnceLock::new(),
            symbols: OnceLock::new(),
            variables: OnceLock::new(),
        })
    }

    /// From the address and file offset at which some of its code is mapped.
    pub(super) fn bias(&self, address: u64, offset: u64) -> Option<u64> {
        let is_mapped = |file: &Range<u64>| (file.start / PAGE * PAGE..file.end).contains(&offset);
        let segment = self.code().find(|segment| is_mapped(&segment.file))?;
        let start = address
            .wrapping_sub(offset)
            .wrapping_add(segment.file.start);
        Some(start.wrapping_sub(segment.addresses.start))
    }

    fn code(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.is_code)
    }

    pub fn name(&self) -> String {
        file_name(&self.label)
    }

    /// `libfoo.so+0x112c`
    pub fn name_and_offset(&self, offset: u64) -> String {
        format!("{}+{offset:#x}", self.name())
    }

    /// Whether the loader would take this library for `entry`, a path or a bare name.
    pub fn answers_to(&self, entry: &str) -> bool {
        if entry.contains('/') {
            let (path, own) = (Path::new(entry), &self.elf.path);
            return path == own || path.canonicalize().is_ok_and(|path| path == *own);
        }
        // A bare name may be a link to the file, such as libfoo.so to libfoo.so.1.2.
        begins_with_name(&self.name(), entry) || self.soname() == Some(entry)
    }

    fn soname(&self) -> Option<&str> {
        self.soname.get_or_init(|| self.elf.soname()).as_deref()
    }

    /// Whether a person might call it so: as the loader does, by its name without `lib`, by the
    /// start of its soname, or by the name of a link beside it.
    pub fn is_meant_by(&self, entry: &str) -> bool {
        let beside = self.elf.path.with_file_name(entry);
        self.answers_to(entry)
            || !entry.contains('/') && self.answers_to(&format!("lib{entry}"))
            || self
                .soname()
                .is_some_and(|soname| begins_with_name(soname, entry))
            || beside
                .canonicalize()
                .is_ok_and(|target| target == self.elf.path)
    }

    /// The linker's build id, or for want of one a hash of the code.
    pub fn build_id(&self) -> &str {
        self.build_id
            .get_or_init(|| match self.elf.object().build_id() {
                Ok(Some(id)) => id.iter().map(|byte| format!("{byte:02x}")).collect(),
                _ => format!("code-{:016x}", self.hash_of_code()),
            })
    }

    pub(super) fn hash_of_code(&self) -> u64 {
        let parts = self.code_segments().map(|(_, code)| code);
        parts.fold(0, |hash, code| hash ^ stable_hash(code))
    }

    /// Like the build id, but for want of one it also changes when only the data does.
    pub fn version(&self) -> String {
        match self.elf.object().build_id() {
            Ok(Some(_)) => self.build_id().into(),
            _ => hash_in_hex(&self.elf.bytes[..]),
        }
    }

    /// Whether it belongs to the C runtime or to regtest, and so is not under test unless named.
    pub fn is_infrastructure(&self) -> bool {
        self.is_regtest || self.is_runtime() || self.is_probe() || self.label == PLUGIN.label()
    }

    pub fn is_probe(&self) -> bool {
        self.label == PROBE.label()
    }

    /// Whether it belongs to the C runtime or a sanitizer's.
    pub fn is_runtime(&self) -> bool {
        self.runtime.is_some()
    }

    /// Whether it is a program, and not a library that one loads. libc can be run, and is none.
    pub fn is_program(&self) -> bool {
        self.is_runnable && self.runtime.is_none()
    }

    /// The offset of a symbol that it exports.
    pub fn export(&self, name: &str) -> Option<u64> {
        let exports = self.exports.get_or_init(|| {
            let object = self.elf.object();
            let defined = object
                .dynamic_symbols()
                .filter(|symbol| !symbol.is_undefined());
            defined
                .filter_map(|symbol| Some((symbol.name().ok()?.to_owned(), symbol.address())))
                .collect()
        });
        exports.get(name).copied()
    }

    fn segment_at(&self, offset: u64) -> Option<&Segment> {
        self.segments
            .iter()
            .find(|segment| segment.addresses.contains(&offset))
    }

    pub fn holds(&self, offset: u64) -> bool {
        self.segment_at(offset).is_some()
    }

    pub fn is_writable(&self, offset: u64) -> bool {
        self.segment_at(offset)
            .is_some_and(|segment| segment.is_writable)
            && !self.relocated_constants.contains(&offset)
    }

    /// The offsets at which it may have variables.
    pub fn variable_segments(&self) -> impl Iterator<Item = Range<u64>> {
        let writable = self.segments.iter().filter(|segment| segment.is_writable);
        let ranges = writable.map(|Segment { addresses, .. }| {
            let constants = &self.relocated_constants;
            match constants.contains(&addresses.start) {
                true => constants.end..addresses.end,
                false => addresses.clone(),
            }
        });
        ranges.filter(|range| !range.is_empty())
    }

    /// What the file has for `offset` and the rest of its segment.
    pub fn bytes_at(&self, offset: u64) -> &[u8] {
        let Some(Segment {
            addresses, file, ..
        }) = self.segment_at(offset)
        else {
            return &[];
        };
        let start = file.start + (offset - addresses.start);
        self.elf
            .bytes
            .get(start as usize..file.end as usize)
            .unwrap_or_default()
    }

    /// The instruction at `offset` and what follows; nothing if there is no code there.
    pub fn code_at(&self, offset: u64) -> &[u8] {
        let is_text = self.text.is_empty() || self.text.iter().any(|text| text.contains(&offset));
        match self.segment_at(offset) {
            Some(segment) if segment.is_code && is_text => self.bytes_at(offset),
            _ => &[],
        }
    }

    pub(super) fn code_in(&self, range: &Range<u64>) -> &[u8] {
        let code = self.code_at(range.start);
        &code[..code.len().min((range.end - range.start) as usize)]
    }

    /// The offset of each segment of code, with its bytes.
    pub(super) fn code_segments(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let starts = self.code().map(|segment| segment.addresses.start);
        starts.map(|start| (start, self.bytes_at(start)))
    }

    pub fn code_size(&self) -> u64 {
        self.code()
            .map(|segment| segment.file.end - segment.file.start)
            .sum()
    }
}

impl Mapped {
    pub fn addresses(&self) -> Range<u64> {
        let extent = &self.module.extent;
        self.bias + extent.start..self.bias + extent.end
    }

    /// Not between its segments, where the kernel may put another library.
    pub fn contains(&self, address: u64) -> bool {
        let offset = address.wrapping_sub(self.bias);
        self.module.extent.contains(&offset) && self.module.holds(offset)
    }

    /// The address of a symbol that the library exports.
    pub fn export(&self, name: &str) -> Option<u64> {
        Some(self.module.export(name)? + self.bias)
    }

    pub fn unwind_tables(&self) -> framehop::Module<&'static [u8]> {
        let mut sections = framehop::ExplicitModuleSectionInfo::default();
        if let Some(tables) = self.module.unwind_tables() {
            fn span((address, bytes): (u64, &[u8])) -> Range<u64> {
                address..address + bytes.len() as u64
            }
            sections.eh_frame_svma = Some(span(tables.frames));
            sections.eh_frame = Some(tables.frames.1);
            sections.eh_frame_hdr_svma = tables.index.map(span);
            sections.eh_frame_hdr = tables.index.map(|(_, bytes)| bytes);
        }
        framehop::Module::new(String::new(), self.addresses(), self.bias, sections)
    }
}
