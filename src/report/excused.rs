//! A failure that was seen and is no finding, since an experiment showed that regtest made it.

use serde::Serialize;

#[derive(Debug, Clone, Serialize)]
pub struct Excused {
    pub summary: String,
    #[serde(serialize_with = "crate::as_text::serialize")]
    pub reason: Reason,
    /// What the experiment was, and how it came out.
    pub evidence: String,
    /// The last that the failing trial wrote, by which a reader can check the excuse.
    pub output: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum Reason {
    #[error(
        "a time limit ran out only because regtest held a thread for so long; --strict counts it"
    )]
    TimeLimit,
    #[error(
        "regtest held a thread for a second or more, which may be past a watchdog's time limit; --strict counts it"
    )]
    Watchdog,
    #[error("regtest's breakpoints bring it about, as in code that reads itself")]
    Breakpoints,
    #[error(
        "regtest's trace function brings it about, as in code that looks for a debugger or times itself"
    )]
    FollowingPython,
    #[error(
        "trials that ran in parallel collided, so the rest ran one at a time (as with --jobs 1)"
    )]
    Collision,
    #[error("the program or its libraries do not survive a fork after loading")]
    Forking,
    #[error(
        "under ptrace, a signal that the program ignores can make a call such as epoll_wait fail with EINTR"
    )]
    IgnoredSignal,
}
