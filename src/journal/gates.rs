//! Where test threads wait: for each other, or for a supervisor to give them their turn.
//!
//! These are ordinary futex waits, so a waiting thread still answers the signals of `setgid` or a
//! collector, and whoever watches the trial can let it through.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::scenario::MAX_THREADS;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Gate {
    TestThread(usize),
    /// The main thread's, before it joins the test threads and exits.
    Main,
    /// After the last exit handler, under `during = "exit"`.
    Exit,
}

#[repr(C)]
pub struct SharedGates {
    /// How often each gate has been opened.
    openings: [AtomicU32; MAX_THREADS + 2],
    /// The latest round whose barrier is open.
    open_round: AtomicU32,
    /// The round whose barrier each test thread reached last.
    reached: [AtomicU32; MAX_THREADS],
}

impl SharedGates {
    fn openings(&self, gate: Gate) -> &AtomicU32 {
        match gate {
            Gate::TestThread(thread) => &self.openings[thread],
            Gate::Main => &self.openings[MAX_THREADS],
            Gate::Exit => &self.openings[MAX_THREADS + 1],
        }
    }

    /// Calls `announce`, and waits until the supervisor opens the gate.
    pub fn wait_at(&self, gate: Gate, announce: impl FnOnce()) {
        let openings = self.openings(gate);
        let before = openings.load(Acquire);
        announce();
        wait_until(openings, |count| count != before);
    }

    pub fn open(&self, gate: Gate) {
        self.openings(gate).fetch_add(1, Release);
        wake_all(self.openings(gate));
    }

    /// Waits at the barrier before `round`. The last thread to come opens it.
    pub fn meet(&self, thread: usize, round: usize, is_last: bool) {
        self.reached[thread].store(round as u32, Relaxed);
        if is_last {
            self.open_barrier(round);
        }
        wait_until(&self.open_round, |open| open as usize >= round);
    }

    pub fn open_barrier(&self, round: usize) {
        self.open_round.fetch_max(round as u32, AcqRel);
        wake_all(&self.open_round);
    }

    /// The round at whose barrier a test thread is waiting, if it is.
    pub fn barrier_of(&self, thread: usize) -> Option<usize> {
        let reached = self.reached[thread].load(Relaxed);
        (reached > self.open_round.load(Relaxed)).then_some(reached as usize)
    }

    pub(super) fn clear(&self, threads: usize) {
        self.open_round.store(0, Relaxed);
        for reached in &self.reached[..threads] {
            reached.store(0, Relaxed);
        }
    }
}

fn wait_until(word: &AtomicU32, is_done: impl Fn(u32) -> bool) {
    loop {
        let value = word.load(Acquire);
        if is_done(value) {
            return;
        }
        // SAFETY: the kernel only reads the word, and the null is the time limit.
        unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAIT, value, 0usize) };
    }
}

fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel uses the word's address only as a name.
    unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAKE, i32::MAX) };
}
