//! How the loader would find a library's dependencies, and bind its symbols.

use std::path::{Path, PathBuf};

use object::elf::{DT_RPATH, DT_RUNPATH};
use object::{Object, ObjectSymbol, SymbolKind};

use super::Elf;

impl Elf {
    /// The folders in which its dependencies are sought before the system's, given `LD_LIBRARY_PATH`.
    pub fn search_path(&self, loader_path: &str) -> Vec<PathBuf> {
        let origin = self
            .path
            .parent()
            .unwrap_or(Path::new("."))
            .to_string_lossy();
        let lists = match self.dynamic_strings(DT_RUNPATH).pop() {
            Some(runpath) => [loader_path.into(), runpath],
            None => [self.dynamic_strings(DT_RPATH).concat(), loader_path.into()],
        };
        let folders = lists
            .iter()
            .flat_map(|list| list.split(':'))
            .filter(|folder| !folder.is_empty());
        folders
            .map(|folder| {
                folder
                    .replace("${ORIGIN}", &origin)
                    .replace("$ORIGIN", &origin)
                    .into()
            })
            .collect()
    }

    /// The linker gives each version that a library defines a symbol of that name, or else some function has it.
    pub fn defines_version(&self, version: &str) -> bool {
        let mut functions = self.strong_functions().into_iter();
        self.exports(version) || functions.any(|(_, own)| own == Some(version.as_bytes()))
    }

    /// The functions that it exports and expects to be the only one with, each with its version.
    /// Many libraries rightly have the same weak ones, as for C++ templates.
    pub fn strong_functions(&self) -> Vec<(&str, Option<&[u8]>)> {
        let object = self.object();
        let endian = object.endian();
        let versions = object
            .elf_section_table()
            .versions(endian, &*self.bytes)
            .ok()
            .flatten();
        let version_of = |index| {
            let versions = versions.as_ref()?;
            Some(
                versions
                    .version(versions.version_index(endian, index).index())
                    .ok()??
                    .name(),
            )
        };
        let functions = object.dynamic_symbols().filter(|symbol| {
            symbol.is_definition() && !symbol.is_weak() && symbol.kind() == SymbolKind::Text
        });
        functions
            .filter_map(|symbol| Some((symbol.name().ok()?, version_of(symbol.index()))))
            .collect()
    }
}
