//! Names for functions and data that stay the same when a library is built again.

use super::{Module, demangle};
use crate::arch::{self, Body, Reference};

impl Module {
    /// Its file name without a version.
    pub fn stem(&self) -> String {
        stem_of(&self.name()).into()
    }

    /// The function around `offset`: its name, or else a hash of its instructions.
    pub fn lasting_name(&self, offset: u64) -> String {
        self.plain_function_name(offset).unwrap_or_else(|| {
            let shape = self.body_around(offset).map_or(0, |body| body.shape());
            format!("{}#{shape:x}", self.stem())
        })
    }

    /// Without what the optimiser adds, as in `start.part.0`.
    pub fn plain_function_name(&self, offset: u64) -> Option<String> {
        let name = &self.symbol_at(offset)?.name;
        Some(demangle(name.split('.').next()?))
    }

    /// The functions of its own that the one around `offset` calls directly.
    pub fn callees(&self, offset: u64) -> impl Iterator<Item = u64> {
        self.sites_around(offset).into_iter().filter_map(|site| {
            match arch::first_reference(self.code_at(site.address), site.address)? {
                Reference::Branch(target) => Some(self.function_at(target)?.extent.start),
                _ => None,
            }
        })
    }

    /// The variable that the site at `offset` uses, or the function that it calls.
    pub fn data_of_site(&self, body: &Body, offset: u64) -> Option<String> {
        let import = |slot: u64| Some(demangle(self.links().imports.get(&slot)?));
        match arch::first_reference(self.code_at(offset), offset) {
            Some(Reference::Branch(target)) => {
                let slot = arch::stub_slot(self.code_at(target), target);
                slot.and_then(import)
                    .or_else(|| self.plain_function_name(target))
            }
            Some(direct) => match import(direct.target()) {
                Some(name) => Some(format!("&{name}")),
                None => self.plain_variable_name(direct.target()),
            },
            None => match body.source_of_pointer(offset)? {
                Reference::Data(slot) => {
                    import(slot).or_else(|| Some(format!("*{}", self.plain_variable_name(slot)?)))
                }
                source => self.plain_variable_name(source.target()),
            },
        }
    }

    fn plain_variable_name(&self, offset: u64) -> Option<String> {
        self.variable_at(offset)?;
        Some(self.variable_name(offset).replace('`', ""))
    }
}

pub fn stem_of(file_name: &str) -> &str {
    file_name
        .split_once(".so")
        .map_or(file_name, |(stem, _)| stem)
}
