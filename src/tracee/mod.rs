//! The only code that calls ptrace.
//!
//! A [`Tracer`] yields the [`TraceeEvent`]s of each [`Child`]. A thread that stops comes as a
//! [`Stopped`], which alone has registers, and which turns into a [`Running`] when it is resumed.
//!
//! A thread can be killed at any moment. Then asking anything of it fails, and its end is the next
//! event, so most methods here give an `Option` or nothing. Any other failure ends the trial.

mod child;
mod event;
mod excursion;
mod refusal;
mod thread;
mod ticker;

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use nix::unistd::Pid;

pub use child::{Child, Launch};
pub use event::{Birth, SignalInfo, Stop, TraceeEvent};
pub use excursion::Workbench;
pub use refusal::tracing_refused;
pub use thread::{Running, Stopped};

use ticker::Ticker;

/// The result of a request. A failure is a breakdown, unless the thread has just been killed.
fn checked<T>(request: &str, result: nix::Result<T>) -> Option<T> {
    if let Err(errno) = result
        && errno != Errno::ESRCH
    {
        crate::lapses::note_breakdown(format!("ptrace cannot {request}: {}", errno.desc()));
    }
    result.ok()
}

/// Waits for the children of the thread that made it, to which tracees and timers belong.
pub struct Tracer {
    ticker: Ticker,
    /// The wait statuses that came while one thread was being waited for.
    backlog: VecDeque<(Pid, i32)>,
}

impl Tracer {
    pub fn new() -> Result<Self> {
        Ok(Self {
            ticker: Ticker::new()?,
            backlog: VecDeque::new(),
        })
    }

    /// Makes [`Self::next_event`] return at least this often; zero is never.
    pub fn tick_every(&mut self, interval: Duration) {
        self.ticker.every(interval);
    }

    /// `None` if a tick came first.
    pub fn next_event(&mut self) -> nix::Result<Option<TraceeEvent>> {
        let next = match self.backlog.pop_front() {
            Some(next) => Some(next),
            None => wait_for_any()?,
        };
        Ok(next.and_then(|(tid, status)| TraceeEvent::decode(tid, status)))
    }
}

/// A thread and its wait status, or `None` if a signal came first.
fn wait_for_any() -> nix::Result<Option<(Pid, i32)>> {
    let mut status = 0;
    // SAFETY: `status` is writable. nix's wrapper would lose events that carry real-time signals.
    let tid = unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) };
    match Errno::result(tid) {
        Ok(tid) => Ok(Some((Pid::from_raw(tid), status))),
        Err(Errno::EINTR) => Ok(None),
        Err(errno) => Err(errno),
    }
}
