//! Finds the code that plays a role.

use std::path::Path;

use crate::library::is_absence;
use crate::{Attempt, Error, Function, Library, OpenMode, Role, Scope, Search};

/// The code that plays one role: a library, symbols already in the process, or both.
#[derive(Debug)]
pub struct Runtime {
    role: Role,
    /// Asked in order, so that a preloaded symbol interposes as it would in a linked program.
    sources: Vec<Library>,
    mock: bool,
}

impl Runtime {
    /// Resolves a role: `explicit` wins, then a symbol already in the process, then a [`Search`].
    ///
    /// # Safety
    /// The constructors of the library that is found run, and must be sound.
    pub unsafe fn resolve(
        role: Role,
        explicit: Option<&Path>,
        mode: OpenMode,
    ) -> Result<Self, Error> {
        let process = Library::process();
        let mut own_symbols = role
            .first_call_names()
            .chain(role.range_calls().into_iter().flatten());
        let supplier = own_symbols.find_map(|name| process.function(name).ok());
        let global = OpenMode {
            scope: Scope::Global,
            ..mode
        };
        // SAFETY: the caller's contract, for each library opened here.
        let sources = unsafe {
            match (explicit, supplier) {
                (Some(path), _) => vec![Library::open(path, mode)?],
                (None, None) => vec![search(role, mode)?],
                (None, Some(function)) if is_named_for(role, function.file()) => vec![process],
                // An interposer reaches the real library through RTLD_NEXT, which sees global ones only.
                (None, Some(_)) => match search(role, global) {
                    Ok(library) => vec![process, library],
                    Err(Error::NotFound { .. }) => vec![process],
                    Err(error) => return Err(error),
                },
            }
        };
        let mut runtime = Self {
            role,
            sources,
            mock: false,
        };
        if let Ok(first) = runtime.function(role.first_call()) {
            // The mock HSA has the real name for `hsa_init`, but no way to shut down.
            let is_whole_library = explicit.is_some() || is_named_for(role, first.file());
            runtime.mock = first.symbol() != role.first_call()
                || (role == Role::Hsa
                    && is_whole_library
                    && runtime.function("hsa_shut_down").is_err());
        }
        Ok(runtime)
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// Whether this is a mock from rocprofiler-register's test suite. The functions of those
    /// return `void`, and their range pop takes the range's name.
    pub fn is_mock(&self) -> bool {
        self.mock
    }

    /// Binds `symbol`, or what the mock libraries export in its place.
    pub fn function(&self, symbol: &str) -> Result<Function, Error> {
        let names: Vec<&str> = std::iter::once(symbol)
            .chain(self.role.mock_name(symbol))
            .collect();
        for source in &self.sources {
            for name in &names {
                if let Ok(function) = source.function(name) {
                    return Ok(function);
                }
            }
        }
        let library = self.sources.last().map(Library::path);
        Err(Error::Symbol {
            file: library.map(Path::to_owned).unwrap_or_default(),
            names: names.into_iter().map(str::to_owned).collect(),
        })
    }

    /// Closes what [`Self::resolve`] opened.
    ///
    /// # Safety
    /// As for [`Library::close`].
    pub unsafe fn close(self) {
        for source in self.sources {
            // SAFETY: the caller's contract.
            unsafe { source.close() };
        }
    }
}

fn is_named_for(role: Role, file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    role.file_names()
        .iter()
        .any(|known| name.starts_with(known))
}

/// Opens the first candidate that exists. One that exists and fails ends the search, since taking
/// the next would test another library than the user's programs get.
///
/// # Safety
/// As for [`Runtime::resolve`].
unsafe fn search(role: Role, mode: OpenMode) -> Result<Library, Error> {
    // HIP brings its own HSA along; a second copy from elsewhere would be a fault of our making.
    let loaded = role
        .file_names()
        .iter()
        .map(Path::new)
        .find(|name| Library::is_loaded(name));
    let names = loaded.map(Path::to_owned).into_iter();
    let mut tried = Vec::new();
    for name in names.chain(Search::new(role).candidates()) {
        // SAFETY: the caller's contract.
        match unsafe { Library::open(&name, mode) } {
            // A dangling link is a broken install, which no other may stand in for.
            Err(Error::Open { name, reason })
                if is_absence(&name, &reason) && !(name.is_absolute() && name.is_symlink()) =>
            {
                log::debug!("{reason}");
                tried.push(Attempt { name, reason });
            }
            result => return result,
        }
    }
    Err(Error::NotFound { role, tried })
}
