//! The memory in which a journal is shared.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use memmap2::MmapRaw;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::Journal;

/// A journal, and the file through which another process can have it too.
pub struct SharedJournal {
    pub file: File,
    mapping: MmapRaw,
}

impl SharedJournal {
    pub fn create() -> Result<Self> {
        let file = memfd_create("regtest-journal", MFdFlags::MFD_CLOEXEC);
        let file = File::from(file.context("cannot create shared memory")?);
        file.set_len(size_of::<Journal>() as u64)
            .context("cannot size shared memory")?;
        Self::open(file)
    }

    pub fn open(file: File) -> Result<Self> {
        let mapping = MmapRaw::map_raw(&file).context("cannot map shared memory")?;
        ensure!(mapping.len() == size_of::<Journal>(), "this is no journal");
        Ok(Self { file, mapping })
    }

    /// For a trial, whose exit handlers and signal handlers write to it. The file is closed.
    pub fn leak(self) -> &'static Journal {
        let mapping = std::mem::ManuallyDrop::new(self.mapping);
        // SAFETY: as in `deref`, and the mapping now stays for good.
        unsafe { &*mapping.as_ptr().cast() }
    }
}

impl std::ops::Deref for SharedJournal {
    type Target = Journal;

    fn deref(&self) -> &Journal {
        // SAFETY: the mapping is large enough and page-aligned, and any bytes that a journal's own
        // methods leave there are a valid journal.
        unsafe { &*self.mapping.as_ptr().cast() }
    }
}
