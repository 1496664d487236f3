//! Finds a library's functions, with or without symbols, unwind tables and section headers.

use std::collections::BTreeSet;
use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, NativeEndian, UnwindSection};
use object::{Object, ObjectSection};

use super::{Module, cache};
use crate::arch::{self, Access, Body, Reference};

/// Decoding all of a large library to find calls into code without unwind entries is worth it only
/// if there is more such code than the start-up files of any toolchain bring.
const SMALL_LIBRARY: u64 = 1 << 20;
const USUAL_BARE_BYTES: u64 = 1024;
/// What alignment leaves between two functions.
const PADDING: u64 = 64;
/// How much of a possible function is decoded to tell it from a table.
const SAMPLE_BYTES: u64 = 4096;

#[derive(Debug, Clone, PartialEq)]
pub struct Function {
    pub extent: Range<u64>,
    /// An unwind entry says where it ends. Otherwise its extent runs up to the next function.
    pub is_delimited: bool,
}

/// The unwind tables, each with its address. Segments lead to them even without section headers.
pub struct UnwindTables<'a> {
    /// A static program has none.
    pub index: Option<(u64, &'a [u8])>,
    pub frames: (u64, &'a [u8]),
}

impl Module {
    pub(super) fn unwind_tables(&self) -> Option<UnwindTables<'_>> {
        let Some(index) = self.elf.segment(object::elf::PT_GNU_EH_FRAME) else {
            let object = self.elf.object();
            let section = object.section_by_name(".eh_frame")?;
            return Some(UnwindTables {
                index: None,
                frames: (section.address(), section.data().ok()?),
            });
        };
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.0);
        let parsed = EhFrameHdr::new(index.1, NativeEndian)
            .parse(&bases, 8)
            .ok()?;
        let address = parsed.eh_frame_ptr().direct().ok()?;
        Some(UnwindTables {
            index: Some(index),
            frames: (address, self.bytes_at(address)),
        })
    }

    /// Stripping leaves the unwind tables, which list nearly every function.
    fn delimited_functions(&self) -> Vec<Range<u64>> {
        let Some(UnwindTables {
            frames: (address, bytes),
            ..
        }) = self.unwind_tables()
        else {
            return Vec::new();
        };
        let tables = EhFrame::new(bytes, NativeEndian);
        let bases = BaseAddresses::default().set_eh_frame(address);
        let mut entries = tables.entries(&bases);
        let mut found = Vec::new();
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
                && entry.len() > 0
                && self.code_at(entry.initial_address()).len() as u64 >= entry.len()
            {
                found.push(entry.initial_address()..entry.end_address());
            }
        }
        found.sort_by_key(|extent| extent.start);
        found.dedup_by_key(|extent| extent.start);
        found
    }

    /// Where the functions without unwind entries start: at symbols, at pointers in the data, and
    /// wherever other code calls.
    fn bare_entries(&self, delimited: &[Range<u64>]) -> BTreeSet<u64> {
        let is_bare = |address: u64| {
            let before = &delimited[..delimited.partition_point(|extent| extent.start <= address)];
            !self.code_at(address).is_empty()
                && before.last().is_none_or(|last| last.end <= address)
        };
        let mut pending: Vec<u64> = self
            .symbols()
            .iter()
            .map(|symbol| symbol.extent.start)
            .collect();
        // Without section headers, what lies beyond the known functions may be constants.
        let known = delimited
            .first()
            .zip(delimited.last())
            .map(|(first, last)| first.start..last.end);
        let is_surely_text = |address: u64| {
            !self.text.is_empty() || known.as_ref().is_some_and(|known| known.contains(&address))
        };
        pending.extend(
            self.links()
                .code_pointers
                .iter()
                .filter(|&&target| is_surely_text(target)),
        );
        let is_entry = |reference: &Reference| match *reference {
            Reference::Branch(target) => is_bare(target),
            Reference::Address(target) => {
                is_bare(target) && is_surely_text(target) && self.looks_like_entry(target)
            }
            Reference::Data(_) => false,
        };
        let gaps = delimited
            .windows(2)
            .map(|pair| pair[1].start.saturating_sub(pair[0].end));
        let bare_bytes: u64 = gaps.filter(|&gap| gap > PADDING).sum();
        if self.code_size() < SMALL_LIBRARY || bare_bytes > USUAL_BARE_BYTES {
            let named = delimited
                .iter()
                .flat_map(|extent| arch::references_in(self.code_in(extent), extent.start));
            pending.extend(named.filter(is_entry).map(Reference::target));
        }
        let mut entries = BTreeSet::new();
        while let Some(entry) = pending.pop() {
            if !is_bare(entry) || entries.contains(&entry) {
                continue;
            }
            let next = delimited.get(delimited.partition_point(|extent| extent.start <= entry));
            let limit = next.map_or(u64::MAX, |extent| extent.start);
            let limit = entries
                .range(entry..)
                .next()
                .map_or(limit, |&later: &u64| later.min(limit));
            let body = Body::explore(self.code_in(&(entry..limit)), entry, false);
            if !body.is_broken {
                entries.insert(entry);
                pending.extend(body.references().filter(is_entry).map(Reference::target));
            }
        }
        entries
    }

    /// An address that is only taken may be a table's. Code decodes cleanly, and names places in its library.
    fn looks_like_entry(&self, address: u64) -> bool {
        let body = Body::explore(
            self.code_in(&(address..address + SAMPLE_BYTES)),
            address,
            false,
        );
        !body.is_broken
            && body.references().next().is_some()
            && body
                .references()
                .all(|reference| self.holds(reference.target()))
    }

    /// Every function, in address order.
    pub fn functions(&self) -> &[Function] {
        self.functions.get_or_init(|| {
            cache::read_functions(self).unwrap_or_else(|| {
                let functions = self.find_functions();
                cache::write_functions(self, &functions);
                functions
            })
        })
    }

    fn find_functions(&self) -> Vec<Function> {
        let delimited = self.delimited_functions();
        let bare = self.bare_entries(&delimited).into_iter();
        let mut functions: Vec<Function> = bare
            .map(|entry| (entry..entry + self.code_at(entry).len() as u64, false))
            .chain(delimited.into_iter().map(|extent| (extent, true)))
            .map(|(extent, is_delimited)| Function {
                extent,
                is_delimited,
            })
            .collect();
        functions.sort_by_key(|function| function.extent.start);
        for index in 1..functions.len() {
            let next = functions[index].extent.start;
            let function = &mut functions[index - 1];
            if !function.is_delimited {
                function.extent.end = function.extent.end.min(next);
            }
        }
        functions
    }

    pub fn function_at(&self, offset: u64) -> Option<&Function> {
        let functions = self.functions();
        let before =
            &functions[..functions.partition_point(|function| function.extent.start <= offset)];
        before
            .last()
            .filter(|function| function.extent.contains(&offset))
    }

    pub fn body_around(&self, offset: u64) -> Option<Body> {
        let Function {
            extent,
            is_delimited,
        } = self.function_at(offset)?;
        Some(Body::explore(
            self.code_in(extent),
            extent.start,
            *is_delimited,
        ))
    }

    /// The same, except in the PLT. A jump through that is the call that led to it, over again.
    pub fn body_with_sites(&self, offset: u64) -> Option<Body> {
        let is_plt = self.is_plt(self.function_at(offset)?.extent.start);
        if is_plt {
            None
        } else {
            self.body_around(offset)
        }
    }

    /// The places in the function around `offset` at which a thread can usefully be held.
    pub fn sites_around(&self, offset: u64) -> Vec<Access> {
        self.body_with_sites(offset)
            .map_or_else(Vec::new, |body| body.accesses())
    }

    /// Whether `offset` is a site, and so the start of an instruction, where a breakpoint is safe.
    pub fn has_site(&self, offset: u64) -> bool {
        let Some(function) = self.function_at(offset) else {
            return false;
        };
        if self.gil_request() == Some(offset) {
            return true;
        }
        let swept = Body::sweep(self.code_in(&function.extent), function.extent.start);
        let mut sites = self
            .sites_around(offset)
            .into_iter()
            .chain(swept.accesses())
            .chain(swept.own_accesses());
        sites.any(|site| site.address == offset)
    }

    /// The imported function that the call around `offset` calls.
    pub fn import_called_at(&self, offset: u64) -> Option<&str> {
        let sites = self.sites_around(offset);
        let call = sites.iter().rfind(|site| site.address <= offset)?.address;
        let slot = match arch::first_reference(self.code_at(call), call)? {
            Reference::Branch(stub) => arch::stub_slot(self.code_at(stub), stub)?,
            Reference::Data(slot) => slot,
            Reference::Address(_) => return None,
        };
        self.links().imports.get(&slot).map(String::as_str)
    }

    /// Whether `offset` is in the function at `start`, or in a part that the optimiser has moved out of it.
    pub fn is_part_of(&self, start: u64, offset: u64) -> bool {
        let Some(Function { extent, .. }) = self.function_at(offset) else {
            return false;
        };
        // A call goes only to the start of a function.
        let leads_into = |reference: Reference| match reference {
            Reference::Branch(target) => target > extent.start && target < extent.end,
            _ => false,
        };
        let own = self.function_at(start).map(|function| &function.extent);
        extent.start == start
            || own.is_some_and(|own| arch::references_in(self.code_in(own), start).any(leads_into))
    }

    /// Whether the function around `offset` names the address `data`.
    pub fn function_mentions(&self, offset: u64, data: u64) -> bool {
        self.body_around(offset).is_some_and(|body| {
            body.references()
                .any(|reference| reference.target() == data)
        })
    }
}
