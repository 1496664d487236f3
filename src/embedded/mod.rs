//! The shared objects inside the binary: the probe, the stand-ins and the constructor plugin.
//!
//! Their sources are the crates under `libs/`, which `build.rs` compiles.

pub mod abi;
mod cache;

use std::fs::File;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use regtest_fwd::Role;

#[derive(Debug, Clone, Copy)]
pub struct Embedded {
    pub name: &'static str,
    bytes: &'static [u8],
}

macro_rules! embed {
    ($name:literal) => {
        Embedded {
            name: $name,
            bytes: include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".so")),
        }
    };
}

pub static PROBE: Embedded = embed!("probe");
pub static PLUGIN: Embedded = embed!("plugin");
static STAND_INS: [Embedded; 4] = [
    embed!("register"),
    embed!("hip"),
    embed!("hsa"),
    embed!("roctx"),
];

impl Embedded {
    pub fn stand_in(role: Role) -> Option<Self> {
        STAND_INS
            .into_iter()
            .find(|library| library.name == role.name())
    }

    /// The library behind a path in `/proc/PID/maps` or `/proc/PID/fd`, if it is one of ours.
    pub fn mapped_as(path: &Path) -> Option<Self> {
        let mut all = STAND_INS.into_iter().chain([PROBE, PLUGIN]);
        match path.to_str()?.strip_prefix("/memfd:regtest-") {
            Some(name) => all.find(|library| library.name == name.trim_end_matches(" (deleted)")),
            None => all.find(|&library| cache::is_file_of(library, path)),
        }
    }

    pub fn is_stand_in(label: &str) -> bool {
        STAND_INS.iter().any(|library| library.label() == label)
    }

    /// What reports call it, in place of a path.
    pub fn label(self) -> String {
        format!("builtin:{}", self.name)
    }

    /// A path by which a trial opens the library. rocprofiler-sdk complains of a "broken symbolic
    /// link" for each library in memory, so `under_sdk` prefers a file.
    pub fn path_to_load(self, under_sdk: bool) -> Result<PathBuf> {
        if under_sdk && let Ok(file) = cache::file_of(self) {
            return Ok(file);
        }
        self.materialise()
    }

    /// Gives the library a path that lasts as long as the process. No file system is touched, so
    /// a read-only home and a noexec temp folder do not matter.
    pub fn materialise(self) -> Result<PathBuf> {
        let write = || -> Result<File> {
            let mut file = File::from(memfd_create(
                format!("regtest-{}", self.name).as_str(),
                MFdFlags::MFD_CLOEXEC,
            )?);
            file.write_all(self.bytes)?;
            Ok(file)
        };
        let file = write()
            .with_context(|| format!("cannot put the built-in {} library in memory", self.name))?;
        // A debugger would read /proc/self as itself, and hang.
        Ok(format!("/proc/{}/fd/{}", std::process::id(), file.into_raw_fd()).into())
    }
}
