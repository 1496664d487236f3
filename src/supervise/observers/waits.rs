//! Counts how often each thread's time was up, which tells a time limit from a sleep.

use std::collections::BTreeMap;

use nix::unistd::Pid;

use super::Observer;
use crate::arch::Syscall;
use crate::inspect;
use crate::supervise::family::{Family, Thread};
use crate::supervise::lineage::ThreadId;

/// Yields are not counted: many locks make some before they block, and give nothing up.
#[derive(Debug, Clone, Copy, Default)]
pub struct Waits {
    /// Waits for something else that ended because their time was up.
    pub expired: WaitCount,
    /// A retry loop makes one in each round.
    pub sleeps: WaitCount,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct WaitCount {
    pub all: u32,
    /// Those that ended while regtest kept another thread back. The others are not its doing.
    beside_parked: u32,
}

/// How a thread's time was up, where in passing runs it is not.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Overrun {
    TimedWait,
    Retries { made: u32, usual: u32 },
}

impl WaitCount {
    fn add(&mut self, is_any_parked: bool) {
        self.all += 1;
        self.beside_parked += u32::from(is_any_parked);
    }

    fn exceeds(self, usual: u32) -> bool {
        self.beside_parked > 0 && self.all > usual
    }
}

impl Waits {
    /// Whether regtest had no part in the extra waits of this run, unlike in the `earlier` overrun.
    pub fn is_unforced(self, overrun: Overrun, earlier: Self, usual: Self) -> bool {
        let (own, earlier, allowed) = match overrun {
            Overrun::TimedWait => (self.expired, earlier.expired, usual.expired.all),
            Overrun::Retries { .. } => (self.sleeps, earlier.sleeps, usual.harmless_sleeps()),
        };
        own.beside_parked < earlier.beside_parked && own.beside_parked <= allowed
    }

    /// One sleep more is what any loop makes that waits for a thread which is a little late.
    fn harmless_sleeps(self) -> u32 {
        self.sleeps.all + 1
    }

    /// `usual` are those of the same thread in a run that passes.
    pub fn overrun(self, usual: Self) -> Option<Overrun> {
        if self.expired.exceeds(usual.expired.all) {
            return Some(Overrun::TimedWait);
        }
        (self.sleeps.exceeds(usual.harmless_sleeps())).then_some(Overrun::Retries {
            made: self.sleeps.all,
            usual: usual.sleeps.all,
        })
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

/// Whether the thread's call has returned because its time was up.
fn has_run_out(tid: Pid, call: Syscall, result: i64) -> bool {
    match call {
        Syscall::FutexWait { .. } => result == -i64::from(libc::ETIMEDOUT),
        // An event loop may have its time limit in a `timerfd`.
        Syscall::Poll { .. } if result > 0 => inspect::has_expired_timer(tid),
        Syscall::Poll { has_limit } => has_limit && result == 0,
        Syscall::WaitForSignal { .. } => result == -i64::from(libc::EAGAIN),
        // A socket has its time limit from `SO_RCVTIMEO`.
        Syscall::Read { descriptor } | Syscall::Receive { descriptor } => {
            result == -i64::from(libc::EAGAIN) && inspect::is_blocking(tid, descriptor)
        }
        _ => false,
    }
}

impl Observer for WaitCounter {
    fn on_syscall(&mut self, family: &mut Family, tid: Pid, call: Syscall, result: i64) {
        let thread = family.threads[&tid].id;
        let has_expired = has_run_out(tid, self.call_meant(thread, call), result);
        let waits = self.waits.entry(thread).or_default();
        let count = match call {
            _ if has_expired => &mut waits.expired,
            Syscall::Sleep => &mut waits.sleeps,
            _ => return,
        };
        count.add(family.threads.values().any(Thread::is_parked));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervise::lineage::Lineage;

    /// For each wait, whether another thread was kept back when it ended.
    fn waits(expired: &[bool], sleeps: &[bool]) -> Waits {
        let mut waits = Waits::default();
        expired.iter().for_each(|&kept| waits.expired.add(kept));
        sleeps.iter().for_each(|&kept| waits.sleeps.add(kept));
        waits
    }

    #[test]
    fn only_the_kind_of_wait_that_ended_beside_a_parked_thread_is_an_overrun() {
        let overrun = |expired, sleeps| waits(expired, sleeps).overrun(waits(&[], &[false]));
        assert_eq!(overrun(&[true], &[false]), Some(Overrun::TimedWait));
        assert_eq!(overrun(&[false], &[true]), None);
        let retries = Overrun::Retries { made: 3, usual: 1 };
        assert_eq!(overrun(&[], &[true; 3]), Some(retries));
        assert_eq!(overrun(&[], &[true; 2]), None);
        assert_eq!(overrun(&[], &[false; 3]), None);
    }

    #[test]
    fn retries_that_go_on_after_the_release_were_not_for_the_held_thread() {
        let is_unforced = |sleeps: &[bool], usual: &[bool]| {
            let overrun = Overrun::Retries { made: 4, usual: 1 };
            waits(&[], sleeps).is_unforced(overrun, waits(&[], &[true; 4]), waits(&[], usual))
        };
        assert!(is_unforced(&[true, false, false, false], &[false]));
        assert!(!is_unforced(&[true, true, true, false], &[false]));
        assert!(!is_unforced(&[true; 4], &[false; 9]));
    }

    #[test]
    fn an_interrupted_wait_runs_out_when_it_is_resumed_and_a_sleep_does_not() {
        const INTERRUPTED: i64 = -516;
        let thread = Lineage::new().threads().next().unwrap();
        let mut counter = WaitCounter::default();
        let mut has_run_out =
            |call, result| has_run_out(Pid::this(), counter.call_meant(thread, call), result);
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
        assert!(has_run_out(Pid::this(), read, -i64::from(libc::EAGAIN)));
        socket.set_nonblocking(true).unwrap();
        assert!(!has_run_out(Pid::this(), read, -i64::from(libc::EAGAIN)));
    }
}
