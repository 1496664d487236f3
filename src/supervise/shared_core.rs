//! Keeps the threads that stop at many breakpoints on their tracer's core.
//!
//! Waking an idle core for each stop takes five times as long as the stop itself, and recorded
//! threads take turns anyway. The program must not see this, so all its threads get their own cores
//! back before any of them makes a system call that could show or pass on the change.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Mutex;

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::cores::{Cores, THIS_THREAD, only};
use crate::workers::lock;

/// The cores to which this process's tracers keep, so that two do not choose the same.
static TAKEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Placement only affects speed, so where it is refused nothing is done about that.
pub struct SharedCore {
    core: usize,
    /// Where the tracer could run before.
    own: Cores,
    /// The same for each thread that has been moved.
    moved: BTreeMap<Pid, CpuSet>,
}

impl SharedCore {
    /// Keeps this thread on one core until the result is dropped.
    pub fn new() -> Option<Self> {
        let (own, current, mut taken) = (Cores::allowed(), sched_getcpu().ok()?, lock(&TAKEN));
        let is_free = |core: &usize| !taken.contains(core);
        let core = std::iter::once(current)
            .chain(own.numbers())
            .find(is_free)?;
        sched_setaffinity(THIS_THREAD, &only(core)).ok()?;
        taken.push(core);
        Some(Self {
            core,
            own,
            moved: BTreeMap::new(),
        })
    }

    /// The thread is stopped, and every thread of its process stops at system calls.
    pub fn move_here(&mut self, tid: Pid) {
        if let Entry::Vacant(entry) = self.moved.entry(tid)
            && let Ok(cores) = sched_getaffinity(tid)
            && cores.is_set(self.core) == Ok(true)
            && sched_setaffinity(tid, &only(self.core)).is_ok()
        {
            entry.insert(cores);
        }
    }

    pub fn move_all_back(&mut self) {
        for (tid, cores) in std::mem::take(&mut self.moved) {
            let _ = sched_setaffinity(tid, &cores);
        }
    }

    /// The thread has ended, and its id may pass to another's.
    pub fn forget(&mut self, tid: Pid) {
        self.moved.remove(&tid);
    }
}

impl Drop for SharedCore {
    fn drop(&mut self) {
        self.move_all_back();
        self.own.release();
        lock(&TAKEN).retain(|&core| core != self.core);
    }
}
