//! Keeps the embedded libraries as files, for a profiler that wants to read them.
//!
//! A file is named after its contents and never changes, so trials share it and none has to clear up.

use std::fs::DirBuilder;
use std::hash::BuildHasher;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fnv::FnvBuildHasher;
use nix::sys::statvfs::{FsFlags, statvfs};

use super::Embedded;

const PREFIX: &str = "libregtest-";

fn file_name(library: Embedded) -> String {
    let hash = FnvBuildHasher::default().hash_one(library.bytes);
    format!("{PREFIX}{}-{hash:016x}.so", library.name)
}

pub fn is_file_of(library: Embedded, path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str());
    name.is_some_and(|name| name.starts_with(PREFIX) && name == file_name(library))
}

pub fn file_of(library: Embedded) -> Result<PathBuf> {
    let folder = private_folder()?;
    let path = folder.join(file_name(library));
    if !path.exists() {
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(library.bytes)?;
        // Another trial may have been faster, and have its copy loaded.
        if let Err(error) = file.persist_noclobber(&path) {
            ensure!(path.exists(), error);
        }
    }
    Ok(path)
}

/// Code is loaded from it, so nobody else may be able to write there.
fn private_folder() -> Result<PathBuf> {
    // SAFETY: the call takes nothing and cannot fail.
    let user = unsafe { libc::geteuid() };
    let folder = std::env::temp_dir()
        .canonicalize()?
        .join(format!("regtest-{user}"));
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)?;
    let found = folder.symlink_metadata()?;
    ensure!(found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0);
    ensure!(!statvfs(&folder)?.flags().contains(FsFlags::ST_NOEXEC));
    ensure!(folder.to_str().is_some_and(|path| !path.contains(':')));
    Ok(folder)
}
