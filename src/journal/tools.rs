//! Which of the user's tools a trial saw loaded, in any of its processes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Mailbox;

/// Tools beyond this many in the variables go unremarked.
pub const MAX_NAMED_TOOLS: usize = 32;

#[repr(C)]
pub struct ToolFlags {
    /// The scenario's `tool`.
    pub required: AtomicBool,
    /// One for each of the manifest's `tools`.
    pub named: [AtomicBool; MAX_NAMED_TOOLS],
    /// Why the loader cannot open the scenario's `tool`.
    pub refusal: Mailbox,
    calls_returned: AtomicBool,
    is_final: AtomicBool,
}

/// A copy of the [`ToolFlags`].
#[derive(Debug, Clone, Default)]
pub struct ToolsSeen {
    /// Whether the trial lived to take its last look.
    pub is_final: bool,
    /// Whether the calls had all returned by then.
    pub calls_returned: bool,
    pub required: bool,
    pub named: [bool; MAX_NAMED_TOOLS],
    pub refusal: Option<String>,
}

impl ToolFlags {
    /// Marks the last look as taken.
    pub fn finish(&self, calls_returned: bool) {
        self.calls_returned.store(calls_returned, Relaxed);
        self.is_final.store(true, Release);
    }

    pub fn is_final(&self) -> bool {
        self.is_final.load(Acquire)
    }

    pub(super) fn read(&self) -> ToolsSeen {
        ToolsSeen {
            is_final: self.is_final(),
            calls_returned: self.calls_returned.load(Relaxed),
            required: self.required.load(Relaxed),
            named: self.named.each_ref().map(|seen| seen.load(Relaxed)),
            refusal: self.refusal.read(),
        }
    }

    pub(super) fn clear(&self) {
        self.is_final.store(false, Relaxed);
        self.required.store(false, Relaxed);
        for seen in &self.named {
            seen.store(false, Relaxed);
        }
        self.refusal.clear();
    }
}
