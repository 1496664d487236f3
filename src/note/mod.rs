//! What a report says besides its findings. Only `Display` turns a note into words.

mod trial;
mod warning;

use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};

pub use trial::TrialNote;
pub use warning::Warning;

use crate::finding::Kind;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Note {
    Trial(TrialNote),
    Interrupted,
    InterruptedWhileLoading,
    TracingRefused { why: String },
    TracingChangesCommand,
    LeakSanitizerWatched,
    OrdersUntried { count: usize },
    CutOffWhileStalled { stall: Duration },
    ForkBreaksLibraries,
    NotReproduced { id: String },
    OtherFault { kind: Kind, summary: String },
    HoldsMissed { trials: u64 },
    LeftStopped { pid: i32 },
    EndedBeforeStop,
    CauseNotSought { error: String },
    NoPreloadLine { path: String },
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Note::Trial(note) => note.fmt(f),
            Note::Interrupted => write!(f, "interrupted; this is what was found until then"),
            Note::InterruptedWhileLoading => {
                write!(f, "interrupted; this is what had loaded until then")
            }
            Note::TracingRefused { why } => write!(
                f,
                "holds and stacks are unavailable, because ptrace is refused here ({why})"
            ),
            Note::TracingChangesCommand => write!(
                f,
                "tracing changes how the command ends, so it runs untraced and findings have no stacks"
            ),
            Note::LeakSanitizerWatched => write!(
                f,
                "LeakSanitizer does not work while it is watched, so the exit status says nothing"
            ),
            Note::OrdersUntried { count } => write!(
                f,
                "{count} other orders of the calls were left out, \
                 for lack of time to try them on one thread"
            ),
            Note::CutOffWhileStalled { stall } => write!(
                f,
                "a trial had made no progress for {:.0} s when it was cut off, and may have hung; \
                 give a --time longer than --timeout",
                stall.as_secs_f64()
            ),
            Note::ForkBreaksLibraries => write!(
                f,
                "the libraries do not survive a fork after loading, so each trial was a new process"
            ),
            Note::NotReproduced { id } => write!(
                f,
                "{id} did not come back in a new process, so it has no replay file"
            ),
            Note::OtherFault { kind, summary } => {
                write!(f, "a fault of another kind came instead: {kind}: {summary}")
            }
            Note::HoldsMissed { trials: 1 } => {
                write!(f, "in 1 trial, a thread never reached its hold")
            }
            Note::HoldsMissed { trials } => {
                write!(f, "in {trials} trials, a thread never reached its hold")
            }
            Note::LeftStopped { pid } => write!(
                f,
                "process {pid} is stopped: attach with `gdb -p {pid}`, and end both with Ctrl-C here"
            ),
            Note::EndedBeforeStop => write!(
                f,
                "the process had ended before its fault showed, so none is left stopped"
            ),
            Note::CauseNotSought { error } => {
                write!(f, "the cause could not be looked for: {error}")
            }
            Note::NoPreloadLine { path } => write!(
                f,
                "there is no LD_PRELOAD line to paste, \
                 because LD_PRELOAD cannot carry the space or colon in {path}"
            ),
        }
    }
}

impl From<TrialNote> for Note {
    fn from(note: TrialNote) -> Self {
        Note::Trial(note)
    }
}

/// A report's JSON gives a note as its text.
impl Serialize for Note {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
