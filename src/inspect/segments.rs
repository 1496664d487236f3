//! The named shared memory that a trial has made. It would remove that as it ends, unless we kill it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::PathBuf;

use nix::unistd::Pid;
use procfs::process::{MMPermissions, MMapPath, MemoryMaps, all_processes};

use super::files;

const FOLDER: &str = "/dev/shm";

/// Some of the files in `/dev/shm`, each with its inode.
pub struct Segments(BTreeSet<(PathBuf, u64)>);

fn mapped(mappings: MemoryMaps, access: MMPermissions) -> impl Iterator<Item = (PathBuf, u64)> {
    mappings
        .into_iter()
        .filter_map(move |mapping| match mapping.pathname {
            MMapPath::Path(path) if mapping.perms.contains(access) => Some((path, mapping.inode)),
            _ => None,
        })
}

impl Segments {
    /// `None` where they cannot be listed.
    pub fn all() -> Option<Self> {
        let entries = fs::read_dir(FOLDER).ok()?;
        let segments = entries.map(|entry| entry.ok().map(|entry| (entry.path(), entry.ino())));
        segments.collect::<Option<_>>().map(Self)
    }

    /// Those that have come since `self` was listed, and that these processes have mapped to write to.
    pub fn made_since_by(&self, processes: impl FnOnce() -> Vec<Pid>) -> Option<Self> {
        let new = &Self::all()?.0 - &self.0;
        new.first()?;
        let lists = processes().into_iter().filter_map(files::mappings);
        let written =
            lists.flat_map(|list| mapped(list, MMPermissions::SHARED | MMPermissions::WRITE));
        Some(Self(
            written.filter(|segment| new.contains(segment)).collect(),
        ))
    }

    /// Leaves those that are another user's, and those that any process has open or mapped.
    pub fn remove_unused(mut self) -> Option<()> {
        self.0.first()?;
        for process in all_processes().ok()?.flatten() {
            let lists = process.maps().into_iter();
            for segment in lists.flat_map(|list| mapped(list, MMPermissions::NONE)) {
                self.0.remove(&segment);
            }
            let links = fs::read_dir(format!("/proc/{}/fd", process.pid))
                .into_iter()
                .flatten();
            for target in links.filter_map(|link| link.ok()?.path().read_link().ok()) {
                self.0.retain(|(path, _)| *path != target);
            }
        }
        let user = fs::metadata("/proc/self").ok()?.uid();
        for (path, inode) in self.0 {
            let is_ours = path
                .symlink_metadata()
                .is_ok_and(|file| (file.ino(), file.uid()) == (inode, user));
            if is_ours && let Err(error) = fs::remove_file(&path) {
                log::warn!(
                    "cannot remove {}, which a trial left: {error}",
                    path.display()
                );
            }
        }
        Some(())
    }
}
