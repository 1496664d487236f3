//! What the C runtime's locks and waits do, by their names, and what a file's lock does.

use crate::file_call::FileCall;
use crate::supervise::{Deed, Visit};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Primitive {
    /// Waits until it has the lock.
    Lock {
        is_shared: bool,
    },
    /// May return without the lock.
    TryLock {
        is_shared: bool,
    },
    Unlock,
    /// Gives up the mutex in its second argument, and has it again when it returns.
    WaitOnCondition,
    Signal,
    Post,
    WaitForPost,
    Barrier,
    EnterGuard,
    LeaveGuard,
}

impl Primitive {
    pub fn of(visit: &Visit) -> Option<Self> {
        visit.does(Deed::Synchronise).then_some(())?;
        let name = match visit.site.file_call() {
            None => visit.call?,
            Some(FileCall::Lock) => return Some(Self::Lock { is_shared: false }),
            Some(FileCall::LockShared) => return Some(Self::Lock { is_shared: true }),
            // It may be for either kind, and a shared lock hides no conflict.
            Some(FileCall::TryLock) => return Some(Self::TryLock { is_shared: true }),
            Some(_) => return Some(Self::Unlock),
        };
        let (family, action) = name.rsplit_once('_')?;
        let is_shared = action.ends_with("rdlock");
        Some(match (family, action) {
            ("pthread_cond" | "cnd", "signal" | "broadcast") => Self::Signal,
            ("pthread_cond" | "cnd", _) => Self::WaitOnCondition,
            ("sem", "post") => Self::Post,
            ("sem", "wait") => Self::WaitForPost,
            ("pthread_barrier", "wait") => Self::Barrier,
            ("__cxa_guard", "acquire") => Self::EnterGuard,
            ("__cxa_guard", "release") => Self::LeaveGuard,
            (_, "unlock") => Self::Unlock,
            (_, "lock" | "rdlock" | "wrlock") => Self::Lock { is_shared },
            _ if action.ends_with("lock") => Self::TryLock { is_shared },
            _ => return None,
        })
    }

    /// Whether it waits until no other thread is inside, and then keeps them out.
    pub fn enters_alone(self) -> bool {
        matches!(self, Self::Lock { is_shared: false } | Self::EnterGuard)
    }

    pub fn leaves(self) -> bool {
        matches!(self, Self::Unlock | Self::LeaveGuard)
    }
}
