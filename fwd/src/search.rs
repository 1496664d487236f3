use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::{Library, Role};

/// Where to look for the library of a role: the install that the user named, the loader's search
/// path, then the usual places.
#[derive(Debug)]
pub struct Search {
    role: Role,
    /// `None` stands for the loader's own search path.
    places: Vec<Option<PathBuf>>,
    /// How many of the places belong to an install that the user named.
    named: usize,
}

impl Search {
    /// The search in this process's environment.
    pub fn new(role: Role) -> Self {
        Self::with_environment(role, |name| env::var_os(name))
    }

    /// The search that a process would make whose variables are given by `variable`.
    pub fn with_environment(role: Role, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let (roots, usual) = if role.is_rocm() {
            (&["ROCM_PATH"][..], installs("/opt", "rocm"))
        } else {
            (
                &["CUDA_PATH", "CUDA_HOME"][..],
                installs("/usr/local", "cuda"),
            )
        };
        let folders = |root: PathBuf| ["lib", "lib64"].map(|lib| Some(root.join(lib)));
        let named = roots
            .iter()
            .filter_map(|name| variable(name))
            .filter(|root| !root.is_empty());
        let mut places: Vec<Option<PathBuf>> = named.map(PathBuf::from).flat_map(folders).collect();
        let named = places.len();
        places.push(None);
        // The loader read its path at start-up, so it knows nothing of another process's.
        if let Some(path) = variable("LD_LIBRARY_PATH")
            .filter(|path| Some(path) != env::var_os("LD_LIBRARY_PATH").as_ref())
        {
            places.extend(env::split_paths(&path).map(Some));
        }
        places.extend(
            usual
                .into_iter()
                .flat_map(folders)
                .filter(|folder| folder.as_deref().is_some_and(Path::is_dir)),
        );
        Self {
            role,
            places,
            named,
        }
    }

    /// Every name to give the loader, best first.
    pub fn candidates(&self) -> impl Iterator<Item = PathBuf> {
        let mut found = Vec::new();
        for (index, place) in self.places.iter().enumerate() {
            for name in self.role.file_names() {
                let path = place
                    .as_ref()
                    .map_or_else(|| PathBuf::from(name), |folder| folder.join(name));
                found.push((index >= self.named, name.starts_with("libroctx64"), path));
            }
        }
        // The legacy ROCTx is the last resort, first of the named install and then of the machine.
        found.sort_by_key(|&(unnamed, legacy, _)| (unnamed, legacy));
        found.into_iter().map(|(.., path)| path)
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

/// `parent/name`, then `parent/name-VERSION` from the newest down.
fn installs(parent: &str, name: &str) -> Vec<PathBuf> {
    let version = |path: &Path| -> Option<Vec<u32>> {
        let text = path
            .file_name()?
            .to_str()?
            .strip_prefix(name)?
            .strip_prefix('-')?;
        text.split('.').map(|part| part.parse().ok()).collect()
    };
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let mut found: Vec<(Vec<u32>, PathBuf)> = entries
        .filter_map(|entry| Some((version(&entry.path())?, entry.path())))
        .collect();
    found.sort();
    std::iter::once(Path::new(parent).join(name))
        .chain(found.into_iter().rev().map(|(_, path)| path))
        .collect()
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
