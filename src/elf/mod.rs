//! Reads what regtest needs from library files, without loading them.

mod binding;
mod c_runtime;
mod cache;
mod functions;
mod known;
mod lasting;
mod links;
mod maps;
mod module;
mod purpose;
mod source;
mod symbols;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memmap2::{Mmap, MmapMut};
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader, Sym};
use object::{Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol};

pub use cache::{read_shapes, write_shapes};
pub use known::{known_modules, module_with_build_id};
pub use lasting::stem_of;
pub use maps::{MappedLibraries, own_modules};
pub use module::{Mapped, Module};
pub use purpose::Purpose;
pub use source::{is_work_of_a_trial, note_start_of_trials};
pub use symbols::demangle;

pub struct Elf {
    pub path: PathBuf,
    pub bytes: Mmap,
    /// Whether opening `path` gives these bytes, for as long as we run.
    is_at_path: bool,
    /// A trial has made or removed it, so the next may have it under another name.
    is_transient: bool,
}

impl Elf {
    /// Opens a file, refusing what would hang or crash the loader: a pipe, or a truncated library.
    pub fn open(path: &Path) -> Result<Self> {
        let check = || -> Result<Self> {
            ensure!(path.metadata()?.is_file(), "it is not a regular file");
            // SAFETY: like the loader, we rely on nobody rewriting a library that is in use.
            let bytes = unsafe { Mmap::map(&File::open(path)?) }?;
            ensure!(
                bytes.starts_with(b"\x7fELF"),
                "it is not a shared library (invalid ELF header)"
            );
            let file = ElfFile64::<Endianness>::parse(&*bytes)
                .context("it is truncated, or no 64-bit ELF library")?;
            ensure!(
                file.segments().all(|segment| segment.data().is_ok()),
                "it is truncated"
            );
            check_processor(&file)?;
            Ok(Self {
                path: path.to_owned(),
                bytes,
                is_at_path: true,
                is_transient: false,
            })
        };
        check().with_context(|| format!("cannot use {}", path.display()))
    }

    /// A library as it was copied out of a process, which has not loaded its section headers.
    fn from_image(path: &Path, image: &[u8]) -> Result<Self> {
        let mut bytes = MmapMut::map_anon(image.len())?;
        bytes.copy_from_slice(image);
        let header = object::from_bytes_mut::<object::elf::FileHeader64<Endianness>>(&mut bytes);
        let (header, _) = header.ok().context("it is no ELF library")?;
        header.e_shoff = Default::default();
        check_processor(&ElfFile64::parse(&*bytes)?)?;
        Ok(Self {
            path: path.to_owned(),
            bytes: bytes.make_read_only()?,
            is_at_path: false,
            is_transient: true,
        })
    }

    /// Makes it safe from whatever is written to its file.
    fn copy_bytes(&mut self) -> std::io::Result<()> {
        let mut copy = MmapMut::map_anon(self.bytes.len())?;
        copy.copy_from_slice(&self.bytes);
        self.bytes = copy.make_read_only()?;
        Ok(())
    }

    /// The address and contents of the segment of this type.
    fn segment(&self, kind: object::elf::ProgramType) -> Option<(u64, &[u8])> {
        let object = self.object();
        let endian = object.endian();
        let mut headers = object.elf_program_headers().iter();
        let header = headers.find(|header| header.p_type(endian) == kind)?;
        Some((
            header.p_vaddr(endian),
            header.data(endian, &*self.bytes).ok()?,
        ))
    }

    /// Where the PLT's sections are; `None` without section headers.
    fn plt_sections(&self) -> Option<Vec<Range<u64>>> {
        let object = self.object();
        object.sections().next()?;
        let stubs = object
            .sections()
            .filter(|section| section.name().is_ok_and(|name| name.starts_with(".plt")));
        let extents = stubs.map(|section| section.address()..section.address() + section.size());
        Some(extents.collect())
    }

    fn object(&self) -> ElfFile64<'_> {
        ElfFile64::parse(&*self.bytes).expect("it parsed when it was opened")
    }

    /// The address of a function that it defines, exported or not.
    fn function_named(&self, name: &str) -> Option<u64> {
        let object = self.object();
        let symbol = object
            .symbol_by_name(name)
            .filter(ObjectSymbol::is_definition)?;
        Some(symbol.address())
    }

    /// Goes through the hash table, as the loader does, since a library may have a million symbols.
    pub fn exports(&self, symbol: &str) -> bool {
        let object = self.object();
        let (endian, name) = (object.endian(), symbol.as_bytes());
        let Ok(Some((table, _))) = object.elf_section_table().gnu_hash(endian, &*self.bytes) else {
            let mut symbols = object.dynamic_symbols();
            return symbols.any(|entry| !entry.is_undefined() && entry.name() == Ok(symbol));
        };
        let (symbols, hash) = (
            object.elf_dynamic_symbol_table(),
            object::elf::gnu_hash(name),
        );
        let found = table.find(endian, name, hash, None, symbols, &Default::default());
        found.is_some_and(|(_, entry)| !entry.is_undefined(endian))
    }

    /// Whether the file imports or exports `symbol`.
    pub fn links_to(&self, symbol: &str) -> bool {
        self.object()
            .dynamic_symbols()
            .any(|entry| entry.name() == Ok(symbol))
    }

    pub fn soname(&self) -> Option<String> {
        self.dynamic_strings(object::elf::DT_SONAME).pop()
    }

    /// The libraries that the file is linked against.
    pub fn needed(&self) -> Vec<String> {
        self.dynamic_strings(object::elf::DT_NEEDED)
    }

    fn dynamic_strings(&self, tag: object::elf::DynamicTag) -> Vec<String> {
        let Ok(table) = self.object().elf_dynamic_table() else {
            return Vec::new();
        };
        let strings = table
            .iter()
            .filter(|entry| entry.tag == tag)
            .filter_map(|entry| table.string(entry).ok());
        strings
            .map(|name| String::from_utf8_lossy(name).into_owned())
            .collect()
    }

    /// Whether `text` stands anywhere in the file, as the name of a symbol for `dlsym` would.
    pub fn mentions(&self, text: &str) -> bool {
        memchr::memmem::find(&self.bytes, text.as_bytes()).is_some()
    }
}

fn check_processor(file: &ElfFile64) -> Result<()> {
    let machine = file.elf_header().e_machine(file.endian());
    ensure!(
        machine == crate::arch::ELF_MACHINE,
        "it is for another processor"
    );
    Ok(())
}

/// The last part of a path, for messages.
pub fn file_name(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    path.file_name()
        .unwrap_or(path.as_os_str())
        .to_string_lossy()
        .into_owned()
}
