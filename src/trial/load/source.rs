//! Opens one library of a scenario.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use regtest_fwd::{Error, Function, Library, OpenMode, Role, Runtime, Scope};

use crate::embedded::Embedded;
use crate::environment::variable;
use crate::scenario::{self, Scenario};
use crate::trial::profiler::Profiler;
use crate::trial::sanitizer;

/// The paths of the built-in libraries in use.
pub struct StandIns(HashMap<Role, PathBuf>);

impl StandIns {
    pub fn materialise(scenario: &Scenario) -> Result<Self> {
        let mut paths = HashMap::new();
        for library in &scenario.libraries {
            if library.builtin
                && let Some(role) = library.role
            {
                let stand_in = Embedded::stand_in(role).context("no such stand-in")?;
                paths.insert(role, stand_in.path_to_load(Profiler::may_be_sdk())?);
            }
        }
        Ok(Self(paths))
    }

    pub fn path(&self, role: Role) -> Option<&Path> {
        self.0.get(&role).map(PathBuf::as_path)
    }

    /// What reports call `file`.
    pub fn label(&self, file: &Path) -> String {
        for (&role, path) in &self.0 {
            if path == file
                && let Some(stand_in) = Embedded::stand_in(role)
            {
                return stand_in.label();
            }
        }
        file.display().to_string()
    }
}

pub enum CallSource {
    Role(Runtime),
    Plain(Library),
    /// An optional library that is not installed, and the names that were tried.
    Absent(Error),
}

impl CallSource {
    pub fn open(
        scenario: &Scenario,
        library: &scenario::Library,
        stand_ins: &StandIns,
    ) -> Result<Self> {
        let mut mode = open_mode(library);
        let given = library.path.as_deref().map(Path::new);
        if let Some(path) = given {
            sanitizer::check_runtime_preloaded(path)?;
        }
        let Some(role) = library.role else {
            let path = given.context("a library has no path")?;
            // SAFETY: running the libraries that the user named is the job.
            return Ok(CallSource::Plain(unsafe { Library::open(path, mode) }?));
        };
        if role == Role::Register {
            // The stand-ins bind to whichever register library is in the global scope.
            mode.scope = Scope::Global;
        }
        // SAFETY: as above.
        let runtime = match unsafe { Runtime::resolve(role, stand_ins.path(role).or(given), mode) }
        {
            Err(absent @ Error::NotFound { .. }) if library.optional => {
                return Ok(CallSource::Absent(absent));
            }
            result => result?,
        };
        if role == Role::Register {
            runtime.function(role.first_call())?;
        }
        if library.builtin {
            let configure = runtime.function("regtest_configure")?;
            let fault = scenario.fault.map_or(0, |fault| fault as u32);
            // SAFETY: every stand-in declares it so.
            unsafe { configure.cast::<extern "C" fn(u32)>()(fault) };
        }
        Ok(CallSource::Role(runtime))
    }

    /// `None` if the library is absent.
    pub fn function(&self, symbol: &str) -> Result<Option<Function>, Error> {
        match self {
            CallSource::Role(runtime) => runtime.function(symbol).map(Some),
            CallSource::Plain(library) => library.function(symbol).map(Some),
            CallSource::Absent(_) => Ok(None),
        }
    }

    pub fn runtime(&self) -> Option<&Runtime> {
        match self {
            CallSource::Role(runtime) => Some(runtime),
            CallSource::Plain(_) | CallSource::Absent(_) => None,
        }
    }

    pub fn absence(&self) -> Option<&Error> {
        match self {
            CallSource::Absent(why) => Some(why),
            CallSource::Role(_) | CallSource::Plain(_) => None,
        }
    }

    pub fn is_mock(&self) -> bool {
        self.runtime().is_some_and(Runtime::is_mock)
    }

    /// # Safety
    /// As for [`Library::close`].
    pub unsafe fn close(self) {
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                CallSource::Role(runtime) => runtime.close(),
                CallSource::Plain(library) => library.close(),
                CallSource::Absent(_) => {}
            }
        }
    }
}

fn open_mode(library: &scenario::Library) -> OpenMode {
    if let Some(mode) = library.open {
        return mode;
    }
    match variable(OpenMode::TEST_VARIABLE) {
        Some(value) if !library.builtin => OpenMode::from_test_variable(&value),
        _ => OpenMode::default(),
    }
}
