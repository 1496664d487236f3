//! The order in which places are searched for a role's library.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::install::{Installs, has_file_for};
use crate::{Install, Library, Role};

/// Where to look for the library of a role: the install that the user named, `LD_LIBRARY_PATH`,
/// the active conda or Python environment, the loader's own folders, then the usual places.
#[derive(Debug)]
pub struct Search {
    role: Role,
    /// `None` stands for the loader's own search path.
    places: Vec<Option<PathBuf>>,
    /// How many of the places belong to an install that the user named.
    named: usize,
    installs: Vec<Install>,
}

impl Search {
    /// The search in this process's environment.
    pub fn new(role: Role) -> Self {
        Self::with_environment(role, |name| env::var_os(name))
    }

    /// The search that a process would make whose variables are given by `variable`.
    pub fn with_environment(role: Role, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let installs = Installs::find(role.is_rocm(), &variable);
        let folders_of = |installs: &[Install]| -> Vec<Option<PathBuf>> {
            let folders = installs.iter().flat_map(|install| &install.folders);
            folders.cloned().map(Some).collect()
        };
        let mut places = folders_of(&installs.named);
        let named = places.len();
        let mut active = installs.active;
        active.retain(|install| install.has(role));
        // The loader would try one name in all its folders before the next. That is right only for
        // the CUDA driver, whose unversioned name is often a stub for linking.
        let path = variable("LD_LIBRARY_PATH");
        let is_left_to_loader = role == Role::Cuda && path == env::var_os("LD_LIBRARY_PATH");
        if let Some(path) = path.filter(|_| !is_left_to_loader) {
            places.extend(
                env::split_paths(&path)
                    .filter(|folder| folder.is_dir())
                    .map(Some),
            );
        }
        places.extend(folders_of(&active));
        places.push(None);
        let usual = folders_of(&installs.usual).into_iter();
        places.extend(usual.filter(|place| place.as_deref().is_some_and(Path::is_dir)));
        let mut installs = [installs.named, active, installs.usual].concat();
        installs.retain(|install| install.has(role));
        Self {
            role,
            places,
            named,
            installs,
        }
    }

    /// Those that have a file for the role, best first. The loader's own folders are not among them.
    pub fn installs(&self) -> &[Install] {
        &self.installs
    }

    /// Whether the loader finds a file for the role by its name alone. Loads nothing.
    pub fn loader_has_it(&self) -> bool {
        self.role
            .file_names()
            .iter()
            .any(|name| Library::exists(Path::new(name)))
    }

    /// Every name to give the loader, best first.
    pub fn candidates(&self) -> impl Iterator<Item = PathBuf> {
        let (legacy, current): (Vec<&str>, Vec<&str>) = self
            .role
            .file_names()
            .iter()
            .partition(|name| name.starts_with(Role::LEGACY_ROCTX_STEM));
        let (named, others) = self.places.split_at(self.named);
        let mut candidates = Vec::new();
        // The legacy ROCTx is the last resort, first of the named install and then of the machine.
        for (places, names) in [
            (named, &current),
            (named, &legacy),
            (others, &current),
            (others, &legacy),
        ] {
            for place in places {
                let folder = place.as_deref().unwrap_or(Path::new(""));
                candidates.extend(names.iter().map(|name| folder.join(name)));
            }
        }
        candidates.into_iter()
    }

    /// Whether an install that a variable names has a file for the role, sound or broken.
    pub fn named_install_has_it(&self) -> bool {
        let mut folders = self.places[..self.named].iter().flatten();
        folders.any(|folder| has_file_for(folder, self.role))
    }

    /// The folders that are searched besides the loader's own.
    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        self.places.iter().filter_map(Option::as_deref)
    }

    /// Whether the role is in the process or a candidate exists, sound or broken. Loads nothing.
    pub fn finds_something(&self) -> bool {
        let process = Library::process();
        self.role
            .first_call_names()
            .any(|name| process.function(name).is_ok())
            || self.candidates().any(|name| Library::exists(&name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rocm_path_comes_first_and_the_sdk_roctx_before_the_legacy_one() {
        let search = Search::with_environment(Role::Roctx, |name| {
            (name == "ROCM_PATH").then(|| "/my/rocm".into())
        });
        let candidates: Vec<PathBuf> = search.candidates().collect();
        let position = |name: &str| {
            candidates
                .iter()
                .position(|candidate| candidate == Path::new(name))
                .unwrap()
        };
        assert_eq!(position("/my/rocm/lib/librocprofiler-sdk-roctx.so.1"), 0);
        assert!(position("/my/rocm/lib/libroctx64.so") < position("librocprofiler-sdk-roctx.so.1"));
        assert!(position("librocprofiler-sdk-roctx.so") < position("libroctx64.so.4"));
    }

    #[test]
    fn existence_is_told_without_loading() {
        let name = Path::new("libanl.so.1");
        assert!(Library::exists(name));
        assert!(!Library::is_loaded(name));
        assert!(!Library::exists(Path::new("libno-such-library.so")));
    }
}
