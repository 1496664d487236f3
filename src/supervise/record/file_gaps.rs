//! Notices the uses of files that holds at calls cannot search.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

use super::sharing::Sharing;
use super::trace::BlindSpot;
use crate::environment::TRIAL_FOLDER;
use crate::file_call::FileCall;
use crate::supervise::calls::FileUse;
use crate::{caches, elf};

#[derive(Default)]
struct FileHistory {
    name: String,
    is_changed: bool,
    users: BTreeSet<Pid>,
    readers: BTreeSet<Pid>,
}

#[derive(Default)]
pub struct FileGaps {
    files: BTreeMap<PathBuf, FileHistory>,
    /// The folders that the trial would have made, had they not been there.
    kept_folders: BTreeSet<PathBuf>,
}

impl FileGaps {
    /// `is_change` says whether the call changes anything if it succeeds.
    pub fn note(&mut self, process: Pid, file: &FileUse, is_change: bool) {
        let history = self.files.entry(file.path.clone()).or_default();
        history.name.clone_from(&file.name);
        history.is_changed |= is_change;
        history.users.insert(process);
        match file.request.call {
            FileCall::Read => _ = history.readers.insert(process),
            FileCall::Create if file.path.is_dir() => {
                _ = self.kept_folders.insert(file.path.clone())
            }
            _ => {}
        }
    }

    /// On the way to such a folder, all those above it may be tried too.
    fn is_in_kept_folder(&self, path: &Path) -> bool {
        path.ancestors().any(|folder| {
            let mut later = self
                .kept_folders
                .range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
            self.kept_folders.contains(folder)
                && later.next().is_none_or(|next| !next.starts_with(folder))
        })
    }

    /// A file that this trial has only used, and that an earlier run must have made.
    fn filled_cache(&self) -> Option<BlindSpot> {
        let is_cached = |&(path, history): &(&PathBuf, &FileHistory)| {
            // Python writes those under another name first, and they change nothing but its speed.
            let is_bytecode = path.extension().is_some_and(|extension| extension == "pyc");
            let is_new =
                history.is_changed || history.name.starts_with(&format!("${TRIAL_FOLDER}"));
            !is_new
                && !is_bytecode
                && path.metadata().is_ok_and(|file| {
                    let is_left = elf::is_work_of_a_trial(&file)
                        || caches::contain(&path.to_string_lossy())
                        || history.users.len() > 1 && self.is_in_kept_folder(path);
                    file.is_file() && is_left
                })
        };
        let (_, history) = self.files.iter().find(is_cached)?;
        Some(BlindSpot::FilledCache(history.name.clone()))
    }

    pub fn blind_spots(&self, sharing: &Sharing) -> Vec<BlindSpot> {
        let read_from_outside = sharing.written_files().filter_map(|(path, mappers)| {
            let history = self.files.get(path)?;
            let has_outsider = history
                .readers
                .iter()
                .any(|reader| !mappers.contains(reader));
            has_outsider.then(|| BlindSpot::MappedFile(elf::file_name(path)))
        });
        read_from_outside.chain(self.filled_cache()).collect()
    }
}
