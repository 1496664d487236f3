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
        let (root_variables, usual_roots): (&[&str], _) = if role.is_rocm() {
            (&["ROCM_PATH"], installs("/opt", "rocm"))
        } else {
            (&["CUDA_PATH", "CUDA_HOME"], installs("/usr/local", "cuda"))
        };
        let mut places = Vec::new();
        for name in root_variables {
            if let Some(root) = variable(name)
                && !root.is_empty()
            {
                places.extend(library_folders(Path::new(&root)).map(Some));
            }
        }
        let named = places.len();
        places.push(None);
        // The loader read its path at start-up, so it knows nothing of another process's.
        if let Some(path) = variable("LD_LIBRARY_PATH")
            && Some(&path) != env::var_os("LD_LIBRARY_PATH").as_ref()
        {
            places.extend(env::split_paths(&path).map(Some));
        }
        for folder in usual_roots.iter().flat_map(|root| library_folders(root)) {
            if folder.is_dir() {
                places.push(Some(folder));
            }
        }
        Self {
            role,
            places,
            named,
        }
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
        let names = self.role.file_names();
        let mut folders = self.places[..self.named].iter().flatten();
        folders.any(|folder| names.iter().any(|name| folder.join(name).exists()))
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

fn library_folders(root: &Path) -> [PathBuf; 3] {
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    ["lib", "lib64", &multiarch].map(|folder| root.join(folder))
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
