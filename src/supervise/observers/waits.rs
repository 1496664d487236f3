//! Counts how often each thread's time was up, which tells a time limit from a sleep.

use std::collections::BTreeMap;

use nix::unistd::Pid;

use super::Observer;
use crate::arch::Syscall;
use crate::inspect;
use crate::supervise::family::{Family, Thread};
use crate::supervise::lineage::ThreadId;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Waits {
    /// Waits for something else that ended because their time was up.
    pub expired: u32,
    /// Sleeps and yields, as a retry loop makes one in each round.
    pub pauses: u32,
    /// One of those ended while regtest kept another thread back. A wait that runs out with every
    /// thread free has lost its wake-up, and would at any limit.
    pub was_kept_waiting: bool,
}

impl Waits {
    /// One pause more is what any loop makes that waits for a thread which is a little late.
    pub fn exceed(self, usual: Self) -> bool {
        self.expired > usual.expired || self.pauses > usual.pauses + 1
    }
}

#[derive(Default)]
pub struct WaitCounter {
    pub waits: BTreeMap<ThreadId, Waits>,
    latest_calls: BTreeMap<ThreadId, Syscall>,
}

impl WaitCounter {
    /// The kernel goes on with a wait that a stop of ours has interrupted, but under another name.
    fn call_meant(&mut self, thread: ThreadId, call: Syscall) -> Syscall {
        let latest = self.latest_calls.entry(thread).or_insert(call);
        if !matches!(call, Syscall::Resumed) {
            *latest = call;
        }
        *latest
    }
}

impl Observer for WaitCounter {
    fn on_syscall(&mut self, family: &mut Family, tid: Pid, call: Syscall, result: i64) {
        let thread = family.threads[&tid].id;
        let has_expired = (self.call_meant(thread, call))
            .has_run_out(result, |descriptor| inspect::is_blocking(tid, descriptor));
        let is_pause = matches!(call, Syscall::Sleep | Syscall::Yield);
        let waits = self.waits.entry(thread).or_default();
        waits.expired += u32::from(has_expired);
        waits.pauses += u32::from(is_pause);
        waits.was_kept_waiting |=
            (has_expired || is_pause) && family.threads.values().any(Thread::is_parked);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervise::lineage::Lineage;

    #[test]
    fn an_interrupted_wait_runs_out_when_it_is_resumed_and_a_sleep_does_not() {
        const INTERRUPTED: i64 = -516;
        let thread = Lineage::new().threads().next().unwrap();
        let mut counter = WaitCounter::default();
        let mut has_run_out = |call, result| {
            counter
                .call_meant(thread, call)
                .has_run_out(result, |_| true)
        };
        assert!(!has_run_out(Syscall::Poll { has_limit: true }, INTERRUPTED));
        assert!(has_run_out(Syscall::Resumed, 0));
        assert!(!has_run_out(Syscall::Sleep, INTERRUPTED));
        assert!(!has_run_out(Syscall::Resumed, 0));
    }

    #[test]
    fn a_read_that_finds_nothing_has_run_out_only_if_it_waited() {
        use std::os::fd::AsRawFd;
        let (socket, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
        let read = Syscall::Read {
            descriptor: socket.as_raw_fd(),
        };
        let is_blocking = |descriptor| inspect::is_blocking(Pid::this(), descriptor);
        assert!(read.has_run_out(-i64::from(libc::EAGAIN), is_blocking));
        socket.set_nonblocking(true).unwrap();
        assert!(!read.has_run_out(-i64::from(libc::EAGAIN), is_blocking));
    }
}
