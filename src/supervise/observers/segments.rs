//! Notes the named shared memory that a command creates. It would remove that as it ends, unless we kill it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Hit, Observer, Reaction};
use crate::inspect;
use crate::space::{AddressSpace, Change, Owner};
use crate::supervise::family::Family;
use crate::tracee::Stopped;

const FOLDER: &str = "/dev/shm";
/// Each has a name and flags as its first arguments.
const BY_PATH: &str = "open";
const BY_NAME: &str = "shm_open";

static ARE_MADE: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Segments(BTreeSet<PathBuf>);

/// The file in the folder that the thread is about to create. One that is there is somebody else's.
fn new_segment(space: &AddressSpace, hit: &Hit) -> Option<PathBuf> {
    (hit.registers.argument(1) as i32 & libc::O_CREAT != 0).then_some(())?;
    let name = space.memory.text(hit.registers.argument(0))?;
    let path = match space
        .c_functions(BY_NAME)
        .any(|address| address == hit.registers.pc())
    {
        true => Path::new(FOLDER).join(name.trim_start_matches('/')),
        false => PathBuf::from(name),
    };
    let is_in_folder = path.parent().map(Path::as_os_str) == Some(OsStr::new(FOLDER));
    (is_in_folder && path.symlink_metadata().is_err()).then_some(path)
}

impl Segments {
    /// Whether any trial has been seen to make one. Those that need no other breakpoints are then watched too.
    pub fn are_made() -> bool {
        ARE_MADE.load(Relaxed)
    }

    /// Leaves those that a process outside the trial has come to use.
    pub fn remove(&mut self) {
        self.0.retain(|path| path.is_file());
        if self.0.is_empty() {
            return;
        }
        for path in self.0.difference(&inspect::files_in_use()) {
            if let Err(error) = std::fs::remove_file(path) {
                log::warn!(
                    "cannot remove {}, which a trial left: {error}",
                    path.display()
                );
            }
        }
    }
}

impl Observer for Segments {
    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        for library in &change.added {
            let functions = [BY_PATH, BY_NAME].map(|name| library.c_function(name));
            family
                .space(thread.tid())
                .set(Owner::Creation, functions.into_iter().flatten());
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if hit.owners.has(Owner::Creation)
            && let Some(path) = new_segment(family.space(hit.tid), hit)
        {
            ARE_MADE.store(true, Relaxed);
            self.0.insert(path);
        }
        Reaction::Pass
    }
}
