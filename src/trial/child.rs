//! A supervised trial's `main`: `regtest __trial FD`, where FD is the journal.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{FromRawFd, RawFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::fork;
use procfs::process::{MMPermissions, Process};

use super::exits::{self, Moment};
use super::{or_abandon, sanitizer};
use crate::arch::{Request, request};
use crate::journal::{Gate, Journal, SharedJournal, Stage};
use crate::scenario::{During, Plan, Scenario, Schedule};

pub const ARGUMENT: &str = "__trial";

static JOURNAL: OnceLock<&'static Journal> = OnceLock::new();
/// Under `during = "exit"`: the plan, and whether the threads take turns.
static EXITING_UNDER: OnceLock<(Plan, bool)> = OnceLock::new();

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

pub fn main(descriptor: RawFd) -> Result<c_int> {
    // SAFETY: the supervisor left this descriptor open for us.
    let journal = SharedJournal::open(unsafe { File::from_raw_fd(descriptor) })?.leak();
    JOURNAL.get_or_init(|| journal);
    // SAFETY: libc owns the stream. A library's last words must not die in a buffer.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0) };
    exits::watch(on_exit);

    let scenario: Scenario = journal
        .scenario
        .read()
        .context("the journal holds no scenario")?;
    // Once we stop tracing it, only a trial that is our own child can be waited for.
    let checks_leaks = sanitizer::checks_leaks();
    let may_fork = journal.may_fork.load(Relaxed) && !checks_leaks;
    let before = may_fork.then(shared_state).flatten();
    let mut loaded = super::load(&scenario, journal);
    let is_forkable = before.is_some()
        && shared_state() == before
        && journal.counts.registered.load(Relaxed) == 0;
    let read_schedule = || -> Result<(Schedule, Plan)> {
        let schedule: Schedule = journal
            .schedule
            .read()
            .context("the journal holds no schedule")?;
        let plan = Plan::new(&scenario, &schedule);
        Ok((schedule, plan))
    };
    let (schedule, plan) = or_abandon(
        if is_forkable {
            fork_trials(journal, read_schedule)
        } else {
            read_schedule()
        },
        journal,
    );
    exits::watch(on_exit);

    if scenario.during == Some(During::Exit) {
        EXITING_UNDER.get_or_init(|| (plan.clone(), schedule.turns.is_some()));
    }
    super::make_calls(&scenario, &schedule, &plan, &mut loaded, journal);
    if checks_leaks && journal.traced.load(Relaxed) && !journal.inspect_exit.load(Relaxed) {
        journal.traced.store(false, Relaxed);
        request(Request::StopTracing);
        journal.skips_leak_check.store(false, Relaxed);
    }
    super::finish(journal)
}

/// Counts what a fork would share between trials: shared memory, and open files other than our
/// own libraries. `None` if a fork would lose a thread.
fn shared_state() -> Option<(usize, usize)> {
    let process = Process::myself()
        .ok()
        .filter(|process| process.stat().is_ok_and(|stat| stat.num_threads == 1))?;
    let mappings = process
        .maps()
        .ok()?
        .iter()
        .filter(|map| {
            map.perms
                .contains(MMPermissions::SHARED | MMPermissions::WRITE)
        })
        .count();
    let targets = std::fs::read_dir("/proc/self/fd")
        .ok()?
        .flatten()
        .filter_map(|entry| entry.path().read_link().ok());
    Some((
        mappings,
        targets
            .filter(|target| crate::embedded::Embedded::mapped_as(target).is_none())
            .count(),
    ))
}

/// Returns only in the children. The supervisor paces the loop, by keeping this process stopped
/// in each fork until it wants another trial.
fn fork_trials<T>(journal: &Journal, prepare: impl Fn() -> Result<T>) -> Result<T> {
    // SAFETY: ignoring SIGCHLD has the kernel reap the trials, and each gets the old handler back.
    // The process has one thread, so a child may do anything.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        let mut theirs: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGCHLD, std::ptr::null(), &mut theirs);
        signal(Signal::SIGCHLD, SigHandler::SigIgn)?;
        request(Request::Ready);
        loop {
            if !journal.may_fork.load(Relaxed) {
                libc::sigaction(libc::SIGCHLD, &theirs, std::ptr::null_mut());
                super::finish(journal);
            }
            // Prepared before the fork, since a child must fault in every page of code that it runs.
            let prepared = prepare()?;
            if fork().context("cannot fork a trial")?.is_child() {
                libc::sigaction(libc::SIGCHLD, &theirs, std::ptr::null_mut());
                return Ok(prepared);
            }
        }
    }
}

fn on_exit(moment: Moment, status: c_int) {
    let Some(journal) = JOURNAL.get() else { return };
    let traced = journal.traced.load(Relaxed);
    match (moment, EXITING_UNDER.get()) {
        (Moment::Last, Some((plan, true))) if traced => {
            journal
                .gates
                .wait_at(Gate::Exit, || request(Request::ExitGate));
            super::note_tools_at_exit(journal, plan);
        }
        (Moment::Last, Some((plan, _))) => super::linger(journal, plan),
        (Moment::Last, None) => {}
        (Moment::Begun, _)
            if journal.stage() == Stage::Exiting && !journal.inspect_exit.load(Relaxed) => {}
        (Moment::Begun | Moment::Abrupt, _) => {
            journal.claim_exit();
            if let (Moment::Abrupt, Some((plan, _))) = (moment, EXITING_UNDER.get()) {
                super::note_tools_at_exit(journal, plan);
            }
            if traced {
                request(Request::Exit { status });
            }
        }
    }
}
