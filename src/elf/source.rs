//! Finds what a process has really mapped. Its file may be gone, or in a container, and ours of that
//! name may be another build.

use std::fs::Metadata;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;
use object::Object;

use super::known::{self, Version};
use super::maps::{FileId, Mapping};
use super::{Elf, Module};
use crate::arch::PAGE;
use crate::embedded::Embedded;
use crate::inspect::Memory;
use crate::lapses::{self, Lapse};

static BEFORE_TRIALS: LazyLock<SystemTime> = LazyLock::new(SystemTime::now);

/// A file that changes from the first call of this on is taken to be a trial's work.
pub fn note_start_of_trials() {
    LazyLock::force(&BEFORE_TRIALS);
}

pub fn is_work_of_a_trial(file: &Metadata) -> bool {
    last_change(file) >= *BEFORE_TRIALS
}

fn last_change(file: &Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
}

/// Some code that the live thread `tid` has, among all the mappings of its process.
pub(super) struct Source<'a> {
    pub tid: Pid,
    pub memory: &'a Memory,
    pub code: &'a Mapping,
    pub mappings: &'a [Mapping],
}

impl Source<'_> {
    /// `None` for code that is no library, such as what a compiler has just generated.
    pub fn module(&self) -> Option<&'static Module> {
        let path = &self.code.file.path;
        let (embedded, label) = (Embedded::mapped_as(path), path.display().to_string());
        let version = match embedded {
            // Each process has its own copy of a built-in library.
            Some(_) => Some((
                FileId {
                    inode: 0,
                    ..self.code.file.clone()
                },
                SystemTime::UNIX_EPOCH,
            )),
            None => self.lasting_version(),
        };
        if let Some(module) = version.as_ref().and_then(known::module_of) {
            return Some(module);
        }
        let module = match embedded {
            Some(embedded) => {
                let elf = embedded.materialise().and_then(|path| Elf::open(&path));
                elf.ok()
                    .and_then(|elf| Module::new(embedded.label(), elf, 0))
            }
            None => match self.file() {
                Some(elf) => Module::new(label.clone(), elf, 0),
                None if self.is_no_library() => return None,
                None => self.copy(label.clone()),
            },
        };
        let module = module.and_then(|module| known::add(module, version));
        // Otherwise the process has been killed meanwhile.
        if module.is_none() && (self.first_page().is_some() || self.memory.is_closed()) {
            lapses::note(Lapse::Library(label));
        }
        module
    }

    /// Where its file may be: under its name for us, and under that for the process.
    fn places(&self) -> [PathBuf; 2] {
        let path = &self.code.file.path;
        let mut inside = PathBuf::from(format!("/proc/{}/root", self.tid));
        inside.extend(path.components().skip(1));
        [path.clone(), inside]
    }

    /// `None` for a file that a trial has made or removed. Another may have its name and inode next time.
    fn lasting_version(&self) -> Option<Version> {
        let mut files = self
            .places()
            .into_iter()
            .filter_map(|place| place.metadata().ok());
        let changed = last_change(&files.find(|file| file.ino() == self.code.file.inode)?);
        (changed <= *BEFORE_TRIALS && !self.code.is_unlinked)
            .then(|| (self.code.file.clone(), changed))
    }

    fn parts(&self) -> impl Iterator<Item = &Mapping> + Clone {
        self.mappings
            .iter()
            .filter(|part| part.file == self.code.file)
    }

    fn first_page(&self) -> Option<Vec<u8>> {
        let first = self.parts().find(|part| part.offset == 0)?;
        self.memory.read(first.addresses.start, PAGE as usize)
    }

    fn is_no_library(&self) -> bool {
        self.parts().all(|part| part.offset != 0)
            || self
                .first_page()
                .is_some_and(|page| !page.starts_with(b"\x7fELF"))
    }

    fn is_mapped(&self, elf: &Elf, file: &Metadata) -> bool {
        let is_same_inode = file.ino() == self.code.file.inode;
        if is_same_inode && file.dev() == self.code.file.device {
            return true;
        }
        // An overlay shows other numbers for a file than for its mapping.
        let start = &elf.bytes[..elf.bytes.len().min(PAGE as usize)];
        (is_same_inode || matches!(elf.object().build_id(), Ok(Some(_))))
            && self
                .first_page()
                .is_some_and(|page| page.starts_with(start))
    }

    fn file(&self) -> Option<Elf> {
        let (Range { start, end }, path) = (&self.code.addresses, &self.code.file.path);
        // Only a privileged user can open that one.
        let by_address = format!("/proc/{}/map_files/{start:x}-{end:x}", self.tid).into();
        self.places()
            .into_iter()
            .chain([by_address])
            .find_map(|place| {
                let (mut elf, file) = (Elf::open(&place).ok()?, place.metadata().ok()?);
                if !self.is_mapped(&elf, &file) {
                    return None;
                }
                elf.is_transient = self.code.is_unlinked || last_change(&file) > *BEFORE_TRIALS;
                elf.is_at_path = place == *path && !elf.is_transient;
                elf.path = path.clone();
                Some(elf)
            })
    }

    /// What was loaded, which has no symbols but the exported ones.
    fn copy(&self, label: String) -> Option<Module> {
        let mut image = Vec::new();
        for part in self.parts() {
            let length = part.addresses.end - part.addresses.start;
            let Some(bytes) = self.memory.read(part.addresses.start, length as usize) else {
                continue;
            };
            let offset = part.offset as usize;
            image.resize(image.len().max(offset + bytes.len()), 0);
            image[offset..offset + bytes.len()].copy_from_slice(&bytes);
        }
        let base = self.parts().map(|part| part.addresses.start).min()?;
        Module::new(
            label,
            Elf::from_image(&self.code.file.path, &image).ok()?,
            base,
        )
    }
}
