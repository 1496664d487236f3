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
    name: String,
}

fn symbols_of(elf: &Elf) -> Vec<Symbol> {
    let object = elf.object();
    let functions = object
        .dynamic_symbols()
        .chain(object.symbols())
        .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0);
    functions
        .filter_map(|symbol| {
            Some(Symbol {
                extent: symbol.address()..symbol.address() + symbol.size(),
                name: symbol.name().ok()?.into(),
            })
        })
        .collect()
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
    /// In address order. Of several names for one function, the exported and plainest one stays.
    pub(super) fn symbols(&self) -> &[Symbol] {
        self.symbols.get_or_init(|| {
            let mut symbols = symbols_of(&self.elf);
            symbols.sort_by_key(|symbol| (symbol.extent.start, symbol.name.starts_with("__")));
            symbols.dedup_by_key(|symbol| symbol.extent.start);
            symbols
        })
    }

    /// Only a symbol that spans the address counts: in a stripped file the nearest is often another function.
    fn symbol_at(&self, offset: u64) -> Option<&Symbol> {
        let symbols = self.symbols();
        symbols[..symbols.partition_point(|symbol| symbol.extent.start <= offset)]
            .last()
            .filter(|symbol| symbol.extent.contains(&offset))
    }

    /// The function around `offset`, by name or else by where it starts.
    pub fn function_name(&self, offset: u64) -> String {
        let unnamed = || {
            format!(
                "{}+{:#x}",
                self.name(),
                self.function_at(offset)
                    .map_or(offset, |function| function.start)
            )
        };
        self.symbol_at(offset)
            .map_or_else(unnamed, |symbol| demangle(&symbol.name))
    }

    /// `rt_init+0x2c`, or `libfoo.so+0x112c`.
    pub fn place(&self, offset: u64) -> String {
        match self.symbol_at(offset) {
            Some(symbol) => format!(
                "{}+{:#x}",
                demangle(&symbol.name),
                offset - symbol.extent.start
            ),
            None => format!("{}+{offset:#x}", self.name()),
        }
    }

    /// The frames at one address: first the functions inlined there, then the one that holds them.
    pub fn frames(&self, offset: u64) -> Vec<Frame> {
        let frame = |(function, source): (Option<String>, Option<String>)| Frame {
            function: function.unwrap_or_else(|| self.place(offset)),
            library: self.name(),
            source,
        };
        let mut found = self.debug_frames(offset).unwrap_or_default();
        // The symbol table has the fuller name of the outermost function, with its C++ scope.
        let (outer, source) = found.pop().unwrap_or_default();
        if self.is_infrastructure() {
            // The insides of libc's locks are the same in every hang.
            found.clear();
        }
        found.push((outer.filter(|_| self.symbol_at(offset).is_none()), source));
        found.into_iter().map(frame).collect()
    }

    /// The line of the library's own source that `offset` belongs to, looking through Rust's inlined `core`.
    pub fn source_line(&self, offset: u64) -> Option<String> {
        let mut frames = self.debug_frames(offset)?.into_iter();
        frames
            .find(|(function, _)| {
                !function
                    .as_deref()
                    .is_some_and(|name| name.trim_start_matches('<').starts_with("core::"))
            })?
            .1
    }

    fn debug_frames(&self, offset: u64) -> Option<Vec<(Option<String>, Option<String>)>> {
        thread_local! {
            static LOADERS: RefCell<HashMap<String, Option<Loader>>> = RefCell::default();
        }
        LOADERS.with_borrow_mut(|loaders| {
            let loader = loaders
                .entry(self.label.clone())
                .or_insert_with(|| Loader::new(self.debug_file()).ok())
                .as_ref()?;
            let mut frames = loader.find_frames(offset).ok()?;
            let described = std::iter::from_fn(|| frames.next().ok()?).map(|frame| {
                let function = frame
                    .function
                    .and_then(|function| Some(demangle(&function.raw_name().ok()?)));
                (
                    function,
                    frame.location.and_then(|location| {
                        Some(format!("{}:{}", file_name(location.file?), location.line?))
                    }),
                )
            });
            Some(described.collect_vec())
        })
    }

    /// Where a package or `objcopy` has put the debug information, or the file itself.
    fn debug_file(&self) -> PathBuf {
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
        packaged
            .or(link.filter(same_build))
            .unwrap_or_else(|| self.elf.path.clone())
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
