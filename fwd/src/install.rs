//! The places where people have ROCm and CUDA.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Role;

/// One copy of ROCm or CUDA, or a place where one may be.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Install {
    /// How it was found, such as `ROCM_PATH` or `pip`.
    pub source: &'static str,
    pub root: PathBuf,
    /// Where its libraries may be.
    pub folders: Vec<PathBuf>,
}

impl Install {
    fn at_root(source: &'static str, root: PathBuf) -> Self {
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        let folders =
            ["lib", "lib64", &multiarch, "extras/CUPTI/lib64"].map(|folder| root.join(folder));
        // Since 7.14, ROCm is in `core-VERSION`, and only a further package links `lib` to that.
        let core = versions(&root, "core")
            .into_iter()
            .find(|core| core.is_dir());
        Self {
            source,
            root,
            folders: folders
                .into_iter()
                .chain(core.map(|core| core.join("lib")))
                .collect(),
        }
    }

    /// Whether it has a file for the role, sound or broken.
    pub fn has(&self, role: Role) -> bool {
        let mut folders = self.folders.iter();
        folders.any(|folder| has_file_for(folder, role))
    }
}

/// A link that leads nowhere counts, so that it is reported and not passed over.
pub(crate) fn has_file_for(folder: &Path, role: Role) -> bool {
    let mut names = role.file_names().iter();
    names.any(|name| folder.join(name).symlink_metadata().is_ok())
}

/// The installs that one process's variables lead to, each kind best first.
pub(crate) struct Installs {
    /// By a variable that is meant for that.
    pub named: Vec<Install>,
    /// In the conda or Python environment that is active.
    pub active: Vec<Install>,
    pub usual: Vec<Install>,
}

impl Installs {
    pub fn find(is_rocm: bool, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let path = |name: &str| {
            variable(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let paths =
            |name: &str| env::split_paths(&variable(name).unwrap_or_default()).collect::<Vec<_>>();
        let (names, parent, stem) = if is_rocm {
            (["ROCM_PATH", "ROCM_HOME"], "/opt", "rocm")
        } else {
            (["CUDA_PATH", "CUDA_HOME"], "/usr/local", "cuda")
        };
        let mut named = Vec::new();
        for name in names {
            named.extend(path(name).map(|root| Install::at_root(name, root)));
        }

        // A virtual environment may be active inside a conda one.
        let mut active = Vec::new();
        let mut sites = paths("PYTHONPATH");
        sites.extend(
            path("VIRTUAL_ENV")
                .iter()
                .flat_map(|prefix| site_packages(prefix)),
        );
        active.extend(sites.iter().flat_map(|site| wheels(site, is_rocm)));
        if let Some(prefix) = path("CONDA_PREFIX") {
            active.push(Install::at_root("CONDA_PREFIX", prefix.clone()));
            active.extend(site_packages(&prefix).flat_map(|site| wheels(&site, is_rocm)));
        }

        let roots = versions(Path::new(parent), stem).into_iter();
        let mut usual: Vec<Install> = roots
            .map(|root| Install::at_root("the usual place", root))
            .collect();
        let python = paths("PATH")
            .into_iter()
            .find(|folder| folder.join("python3").exists());
        let prefixes = [
            path("HOME").map(|home| home.join(".local")),
            python.and_then(|folder| Some(folder.parent()?.to_owned())),
            Some("/usr/local".into()),
        ];
        for prefix in prefixes.iter().flatten() {
            usual.extend(site_packages(prefix).flat_map(|site| wheels(&site, is_rocm)));
        }
        Self {
            named,
            active,
            usual,
        }
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn site_packages(prefix: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut pythons = entries(&prefix.join("lib"));
    // Red Hat keeps compiled packages apart. In a virtual environment, that folder is only a link.
    let apart = prefix.join("lib64");
    if !apart.is_symlink() {
        pythons.extend(entries(&apart));
    }
    // conda links python3.1 to python3.12.
    pythons.retain(|path| {
        let name = path.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(b"python3") && !path.is_symlink()
    });
    let sites = |python: PathBuf| ["site-packages", "dist-packages"].map(|name| python.join(name));
    pythons.into_iter().flat_map(sites)
}

/// pip's own packages of the stack, and then the copy that a PyTorch wheel may have.
fn wheels(site: &Path, is_rocm: bool) -> Vec<Install> {
    if !site.is_absolute() {
        return Vec::new();
    }
    let own = if is_rocm {
        Install::at_root("pip", site.join("_rocm_sdk_core"))
    } else {
        let root = site.join("nvidia");
        Install {
            source: "pip",
            folders: entries(&root)
                .iter()
                .map(|package| package.join("lib"))
                .collect(),
            root,
        }
    };
    let mut installs = vec![own, Install::at_root("PyTorch's wheel", site.join("torch"))];
    installs.retain(|install| install.root.is_dir());
    installs
}

/// `parent/name`, then `parent/name-VERSION` from the newest down.
fn versions(parent: &Path, name: &str) -> Vec<PathBuf> {
    let version = |path: &Path| -> Option<Vec<u32>> {
        let text = path
            .file_name()?
            .to_str()?
            .strip_prefix(name)?
            .strip_prefix('-')?;
        text.split('.').map(|part| part.parse().ok()).collect()
    };
    let mut found: Vec<(Vec<u32>, PathBuf)> = entries(parent)
        .into_iter()
        .filter_map(|path| Some((version(&path)?, path)))
        .collect();
    found.sort();
    std::iter::once(parent.join(name))
        .chain(found.into_iter().rev().map(|(_, path)| path))
        .collect()
}
