//! Places threads on cores.
//!
//! A supervisor and its trial wake each other a dozen times, which is much cheaper on one core.
//! Test threads want the opposite, a core each. The libraries always see the full set.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

pub const THIS_THREAD: Pid = Pid::from_raw(0);

/// Placement only affects speed and luck, so where it is refused nothing is done about that.
#[derive(Clone, Default)]
pub struct Cores {
    all: CpuSet,
    numbers: Vec<usize>,
}

/// The set of one core, by its number.
pub fn only(core: usize) -> CpuSet {
    let mut one = CpuSet::new();
    // It fails only for a number that no core has.
    let _ = one.set(core);
    one
}

impl Cores {
    /// Those on which this thread may run.
    pub fn allowed() -> Self {
        let all = sched_getaffinity(THIS_THREAD).unwrap_or_default();
        Self {
            all,
            numbers: (0..CpuSet::count())
                .filter(|&core| all.is_set(core) == Ok(true))
                .collect(),
        }
    }

    pub fn numbers(&self) -> impl Iterator<Item = usize> {
        self.numbers.iter().copied()
    }

    pub fn count(&self) -> usize {
        self.numbers.len()
    }

    /// The position of the core that this thread is on.
    pub fn current(&self) -> usize {
        self.numbers
            .iter()
            .position(|&core| sched_getcpu() == Ok(core))
            .unwrap_or(0)
    }

    /// Keeps a thread on the core at `position`, wrapping round.
    pub fn confine(&self, thread: Pid, position: usize) {
        if self.count() > 1 {
            let _ = sched_setaffinity(thread, &only(self.numbers[position % self.count()]));
        }
    }

    /// Lets this thread run anywhere again. It stays where it is until the kernel moves it.
    pub fn release(&self) {
        if self.count() > 1 {
            let _ = sched_setaffinity(THIS_THREAD, &self.all);
        }
    }
}
