//! A library's relocations, read through its dynamic segment, which needs no section headers.

use std::collections::HashMap;
use std::ops::Range;

use object::elf::{
    DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELASZ, DT_STRTAB, DT_SYMTAB, Dyn64, DynamicTag,
    PT_DYNAMIC, Rela64, Sym64,
};
use object::{LittleEndian, Pod};

use super::{Elf, Module, demangle};

#[derive(Default)]
pub struct Links {
    /// The symbol whose address the loader puts into each slot.
    pub imports: HashMap<u64, String>,
    /// The addresses of code that the library's data points to.
    pub code_pointers: Vec<u64>,
    /// The slots of the PLT, in the order in which its stubs number them.
    jump_slots: Vec<u64>,
    /// `None` without section headers.
    plt: Option<Vec<Range<u64>>>,
    /// It has a dynamic segment that makes no sense, so none of its calls is known by name.
    pub is_unreadable: bool,
}

fn table<T: Pod>(bytes: &[u8]) -> &[T] {
    let parsed = object::slice_from_bytes(bytes, bytes.len() / size_of::<T>());
    parsed.map_or(&[], |(entries, _)| entries)
}

impl Elf {
    /// What its dynamic segment has for `tag`.
    pub(super) fn dynamic_value(&self, tag: DynamicTag) -> Option<u64> {
        let entries: &[Dyn64<LittleEndian>] = table(self.segment(PT_DYNAMIC)?.1);
        let entry = entries
            .iter()
            .find(|entry| entry.d_tag.get(LittleEndian) == tag)?;
        Some(entry.d_val.get(LittleEndian))
    }
}

impl Module {
    pub fn links(&self) -> &Links {
        let none = || Links {
            is_unreadable: self.elf.segment(PT_DYNAMIC).is_some(),
            ..Links::default()
        };
        self.links
            .get_or_init(|| self.read_links().unwrap_or_else(none))
    }

    fn read_links(&self) -> Option<Links> {
        // In a copy taken from memory, the loader has added its bias.
        let bytes = |tag: DynamicTag| {
            let address = self.elf.dynamic_value(tag)?;
            Some(self.bytes_at(address.checked_sub(self.copied_at).unwrap_or(address)))
        };
        let symbols: &[Sym64<LittleEndian>] = table(bytes(DT_SYMTAB)?);
        let strings = bytes(DT_STRTAB)?;
        let mut links = Links {
            plt: self.elf.plt_sections(),
            ..Links::default()
        };
        for (start, size) in [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)] {
            let part = bytes(start)
                .zip(self.elf.dynamic_value(size))
                .and_then(|(all, size)| all.get(..size as usize));
            for relocation in table::<Rela64<LittleEndian>>(part.unwrap_or_default()) {
                let slot = relocation.r_offset.get(LittleEndian);
                links
                    .jump_slots
                    .extend((start == DT_JMPREL).then_some(slot));
                let target = relocation.r_addend.get(LittleEndian) as u64;
                match relocation.r_sym(LittleEndian, false) {
                    0 if !self.code_at(target).is_empty() => links.code_pointers.push(target),
                    0 => {}
                    index => {
                        let name = symbols.get(index as usize)?.st_name.get(LittleEndian);
                        let name =
                            std::ffi::CStr::from_bytes_until_nul(strings.get(name as usize..)?);
                        links
                            .imports
                            .insert(slot, name.ok()?.to_string_lossy().into_owned());
                    }
                }
            }
        }
        Some(links)
    }

    /// The function that the stub with this number leads to.
    pub fn lazy_import(&self, index: usize) -> Option<&str> {
        let links = self.links();
        links
            .imports
            .get(links.jump_slots.get(index)?)
            .map(String::as_str)
    }

    /// `name@plt`, if `offset` is in the stub that leads to an imported function.
    pub fn stub_name(&self, offset: u64) -> Option<String> {
        if !self.is_plt(self.function_at(offset)?.extent.start) {
            return None;
        }
        // Stubs are 8 or 16 bytes long.
        let starts = [offset & !7, offset & !15].into_iter();
        let mut slots =
            starts.filter_map(|start| crate::arch::stub_slot(self.code_at(start), start));
        let import = slots.find_map(|slot| self.links().imports.get(&slot))?;
        Some(format!("{}@plt", demangle(import)))
    }

    /// Whether the function that starts at `offset` is made of stubs that lead to imported ones.
    /// GNU ld describes them all as one function. LLD describes none, so each is found on its own.
    pub fn is_plt(&self, offset: u64) -> bool {
        const HEADER: u64 = 16;
        let is_stub = |address: u64| {
            let slot = crate::arch::stub_slot(self.code_at(address), address);
            slot.is_some_and(|slot| self.links().imports.contains_key(&slot))
        };
        match &self.links().plt {
            Some(sections) => sections.iter().any(|section| section.contains(&offset)),
            None => is_stub(offset) || is_stub(offset + HEADER),
        }
    }
}
