//! Names for addresses: functions, and files and lines where there is debug information.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use addr2line::Loader;
use itertools::Itertools;
use object::{Object, ObjectSymbol, SymbolKind};

use super::{Elf, Module, file_name};
use crate::finding::Frame;

pub struct Symbol {
    pub extent: Range<u64>,
    /// Mangled.
    pub(super) name: String,
}

/// In address order. Of several names for one thing, the exported and plainest one stays.
fn symbols_of(elf: &Elf, kind: SymbolKind) -> Vec<Symbol> {
    let object = elf.object();
    let mut symbols = Vec::new();
    for symbol in object.dynamic_symbols().chain(object.symbols()) {
        if let Ok(name) = symbol.name()
            && symbol.kind() == kind
            && !symbol.is_undefined()
        {
            symbols.push(Symbol {
                extent: symbol.address()..symbol.address() + symbol.size(),
                name: name.into(),
            });
        }
    }
    symbols.sort_by_key(|symbol| {
        (
            symbol.extent.start,
            symbol.extent.is_empty(),
            symbol.name.starts_with("__"),
        )
    });
    symbols.dedup_by_key(|symbol| symbol.extent.start);
    symbols
}

/// Only a symbol that spans the address counts: in a stripped file the nearest is often another.
fn spanning(symbols: &[Symbol], offset: u64) -> Option<&Symbol> {
    let before = &symbols[..symbols.partition_point(|symbol| symbol.extent.start <= offset)];
    before
        .last()
        .filter(|symbol| symbol.extent.contains(&offset))
}

/// Whether a function is the standard library's, by its name or its header.
fn is_standard(function: Option<&str>, path: Option<&str>) -> bool {
    const NAMESPACES: [&str; 4] = ["core::", "std::", "__gnu_cxx::", "__gthread_"];
    let name = function.unwrap_or_default().trim_start_matches('<');
    NAMESPACES.iter().any(|prefix| name.starts_with(prefix))
        || path
            .is_some_and(|path| path.contains("/include/c++/") || path.starts_with("/usr/include/"))
}

/// A function that is inlined at an address, or that holds them all.
#[derive(Default)]
struct DebugFrame {
    function: Option<String>,
    /// `file:line`
    source: Option<String>,
    is_standard: bool,
}

pub fn demangle(name: &str) -> String {
    // The demangler also takes types, and would turn a C function called `b` into `bool`.
    if !name.starts_with("_Z") && !name.starts_with("_R") {
        return name.to_owned();
    }
    shorten(&addr2line::demangle_auto(Cow::from(name), None))
}

/// A C++ name can fill a screen. A long one loses its template arguments, and then its parameters.
fn shorten(name: &str) -> String {
    const LONG: usize = 80;
    let elide = |name: String, (open, close): (char, char)| {
        if name.len() <= LONG || name.matches(open).count() != name.matches(close).count() {
            return name;
        }
        let mut depth = 0;
        let keep = |c: char| {
            let was_outside = depth == 0;
            depth += i32::from(c == open) - i32::from(c == close);
            if was_outside || depth == 0 {
                format!("{c}{}", if c == open { "..." } else { "" })
            } else {
                String::new()
            }
        };
        name.chars().map(keep).collect()
    };
    [('<', '>'), ('(', ')')]
        .into_iter()
        .fold(name.to_owned(), elide)
}

impl Module {
    pub(super) fn symbols(&self) -> &[Symbol] {
        self.symbols
            .get_or_init(|| symbols_of(&self.elf, SymbolKind::Text))
    }

    pub(super) fn symbol_at(&self, offset: u64) -> Option<&Symbol> {
        spanning(self.symbols(), offset)
    }

    pub(super) fn variable_at(&self, offset: u64) -> Option<&Symbol> {
        let variables = self
            .variables
            .get_or_init(|| symbols_of(&self.elf, SymbolKind::Data));
        spanning(variables, offset)
    }

    pub fn is_in_variable(&self, offset: u64, name: &str) -> bool {
        self.variable_at(offset)
            .is_some_and(|symbol| symbol.name == name)
    }

    /// The data at `offset`, by its symbol in backticks or else by its place.
    pub fn variable_name(&self, offset: u64) -> String {
        let Some(symbol) = self.variable_at(offset) else {
            return self.name_and_offset(offset);
        };
        // GCC calls a C function's static VARIABLE.0, and Clang calls it FUNCTION.VARIABLE.
        let is_name =
            |part: &&str| part.parse::<u64>().is_err() && !["llvm", "lto_priv"].contains(part);
        let parts = symbol.name.split('.').take(2).filter(is_name);
        let name = demangle(parts.last().unwrap_or_default());
        match offset - symbol.extent.start {
            0 => format!("`{name}`"),
            within => format!("`{name}`+{within}"),
        }
    }

    /// The debug information may have some other function's line for a stub.
    fn unnamed_stub(&self, offset: u64) -> Option<String> {
        self.symbol_at(offset)
            .is_none()
            .then(|| self.stub_name(offset))?
    }

    /// `start_runtime, hip.c:12`, or without debug information `start_runtime, libhip.so+0x112c`.
    pub fn origin(&self, offset: u64) -> String {
        if let Some(stub) = self.unnamed_stub(offset) {
            return stub;
        }
        let own = self.own_frame(offset).unwrap_or_default();
        let place = own.source.unwrap_or_else(|| self.name_and_offset(offset));
        let symbol = self.symbol_at(offset).map(|symbol| demangle(&symbol.name));
        let function = if self.is_infrastructure() {
            symbol
        } else {
            own.function.or(symbol)
        };
        match function {
            Some(function) => format!("{function}, {place}"),
            None => place,
        }
    }

    /// The function around `offset`, by name or else by where it starts.
    pub fn function_name(&self, offset: u64) -> String {
        let unnamed = || {
            let start = self
                .function_at(offset)
                .map_or(offset, |function| function.extent.start);
            self.name_and_offset(start)
        };
        self.symbol_at(offset)
            .map_or_else(unnamed, |symbol| demangle(&symbol.name))
    }

    /// The function around `offset`, if it has a name. For a few questions to a huge library, this
    /// is much faster than building its table of symbols.
    pub fn name_at(&self, offset: u64) -> Option<String> {
        let object = self.elf.object();
        let mut symbols = object.dynamic_symbols().chain(object.symbols());
        let symbol = symbols.find(|symbol| {
            offset.wrapping_sub(symbol.address()) < symbol.size()
                && symbol.kind() == SymbolKind::Text
        })?;
        Some(demangle(symbol.name().ok()?))
    }

    /// Each function that it exports, with its offset.
    pub fn exported_functions(&self) -> Vec<(&str, u64)> {
        let object = self.elf.object();
        let functions = object
            .dynamic_symbols()
            .filter(|symbol| symbol.is_definition() && symbol.kind() == SymbolKind::Text);
        functions
            .filter_map(|symbol| Some((symbol.name().ok()?, symbol.address())))
            .collect()
    }

    /// Whether it has this function and keeps it from other libraries, as a version script can.
    pub fn hides(&self, function: &str) -> bool {
        let object = self.elf.object();
        let mut symbols = object.symbols();
        symbols.any(|symbol| symbol.is_definition() && symbol.name() == Ok(function))
            && !self.elf.exports(function)
    }

    /// `rt_init+0x2c`, or `libfoo.so+0x112c`.
    pub fn place(&self, offset: u64) -> String {
        match self.symbol_at(offset) {
            Some(symbol) => format!(
                "{}+{:#x}",
                demangle(&symbol.name),
                offset - symbol.extent.start
            ),
            None => self
                .stub_name(offset)
                .unwrap_or_else(|| self.name_and_offset(offset)),
        }
    }

    /// The frames at one address: first the functions inlined there, then the one that holds them.
    pub fn frames(&self, offset: u64) -> Vec<Frame> {
        let has_lines = self.unnamed_stub(offset).is_none();
        let mut inlined = self
            .debug_frames(offset)
            .filter(|_| has_lines)
            .unwrap_or_default();
        let mut outer = inlined.pop().unwrap_or_default();
        if self.symbol_at(offset).is_some() {
            // The symbol table has the fuller name, with its C++ scope.
            outer.function = None;
        }
        if self.is_infrastructure() {
            // The insides of libc's locks are the same in every hang.
            inlined.clear();
        }
        let frame = |found: DebugFrame| Frame {
            function: found.function.unwrap_or_else(|| self.place(offset)),
            library: self.name(),
            source: found.source,
            is_runtime: self.is_infrastructure(),
            is_own: self.is_users_own(),
        };
        inlined.into_iter().chain([outer]).map(frame).collect()
    }

    /// The line of the library's own source that `offset` belongs to.
    pub fn source_line(&self, offset: u64) -> Option<String> {
        self.own_frame(offset)?.source
    }

    /// Looks through what is inlined from the standard library.
    fn own_frame(&self, offset: u64) -> Option<DebugFrame> {
        let mut frames = self.debug_frames(offset)?;
        let outer = frames.pop();
        frames
            .into_iter()
            .find(|frame| !frame.is_standard)
            .or(outer)
    }

    fn debug_frames(&self, offset: u64) -> Option<Vec<DebugFrame>> {
        thread_local! {
            static LOADERS: RefCell<HashMap<*const Module, Option<Loader>>> = RefCell::default();
        }
        LOADERS.with_borrow_mut(|loaders| {
            let loader = loaders
                .entry(self)
                .or_insert_with(|| self.load_debug_information())
                .as_ref()?;
            let mut frames = loader.find_frames(offset).ok()?;
            let described = std::iter::from_fn(|| frames.next().ok()?).map(|frame| {
                let function = frame
                    .function
                    .and_then(|function| Some(demangle(&function.raw_name().ok()?)));
                let path = frame.location.as_ref().and_then(|location| location.file);
                let line = frame.location.as_ref().and_then(|location| location.line);
                DebugFrame {
                    is_standard: is_standard(function.as_deref(), path),
                    function,
                    source: path
                        .zip(line)
                        .map(|(path, line)| format!("{}:{line}", file_name(path))),
                }
            });
            Some(described.collect_vec())
        })
    }

    fn load_debug_information(&self) -> Option<Loader> {
        let own = self.elf.is_at_path.then(|| self.elf.path.clone());
        if let Some(path) = self.debug_file().or(own) {
            return Loader::new(path).ok();
        }
        if !self.elf.object().has_debug_symbols() {
            return None;
        }
        // The reader wants a file.
        let copy = tempfile::NamedTempFile::new().ok()?;
        std::fs::write(&copy, &self.elf.bytes).ok()?;
        Loader::new(&copy).ok()
    }

    /// Where a package or `objcopy` has put the debug information.
    fn debug_file(&self) -> Option<PathBuf> {
        let (folder, rest) = self.build_id().split_at(2.min(self.build_id().len()));
        let link = self
            .elf
            .object()
            .gnu_debuglink()
            .ok()
            .flatten()
            .map(|(name, _)| {
                self.elf
                    .path
                    .with_file_name(&*String::from_utf8_lossy(name))
            });
        let same_build = |path: &PathBuf| {
            Elf::open(path).is_ok_and(|debug| {
                debug.object().build_id().ok() == self.elf.object().build_id().ok()
            })
        };
        let packaged = Some(
            Path::new("/usr/lib/debug/.build-id")
                .join(folder)
                .join(format!("{rest}.debug")),
        )
        .filter(|path| path.is_file());
        packaged.or(link.filter(same_build))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn c_names_are_not_taken_for_types() {
        for name in ["b", "w", "i", "Pc", "hsa_init"] {
            assert_eq!(demangle(name), name);
        }
        assert_eq!(demangle("_Z1bw"), "b(wchar_t)");
    }

    #[test]
    fn only_long_names_are_shortened() {
        assert_eq!(
            demangle("_ZNSt6vectorIiSaIiEE5clearEv"),
            "std::vector<int, std::allocator<int> >::clear()"
        );
        assert_eq!(
            shorten(&format!(
                "tree<{}>::find(key<int>)",
                "pair<a, b>, ".repeat(9)
            )),
            "tree<...>::find(key<...>)"
        );
    }
}
