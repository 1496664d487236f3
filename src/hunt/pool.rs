//! The workers that run trials, for the search and for the judge alike.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam::channel::{self, Receiver, Sender, select_biased};
use itertools::Itertools;

use super::first_runs::FirstRuns;
use super::trial::{Company, Lab, Trial, Watch};
use crate::cores::Cores;
use crate::interrupt;
use crate::supervise::{Job, Outcome, Runner, WATCHDOG_STALL};

/// How often an idle worker looks whether it is in the way, or no longer needed.
const IDLE_TICK: Duration = Duration::from_millis(2);
/// A program may open files for ever, and what it must have to itself comes early.
const MOST_COPIES: u32 = 16;
/// They may take one part in this many of the time that is left.
const COPIES_SHARE: u32 = 4;

pub struct Done {
    /// The number that the trial was handed in under.
    pub number: u64,
    pub outcome: Result<Outcome>,
    /// No other worker had a process while the trial, or the process that forked it, ran.
    pub was_alone: bool,
}

struct TrialRequest {
    number: u64,
    trial: Trial,
    reply: Sender<Done>,
}

pub struct Pool<'a> {
    first_runs: &'a FirstRuns,
    /// The judge's trials go before those of the search.
    urgent: (Sender<TrialRequest>, Receiver<TrialRequest>),
    ordinary: (Sender<TrialRequest>, Receiver<TrialRequest>),
    /// Workers with a higher number than this stop.
    jobs: AtomicUsize,
    /// Those that have not stopped yet.
    workers: AtomicUsize,
    /// Read by a worker while it has any process, and written for a trial that runs alone.
    machine: RwLock<()>,
    waiting_to_be_alone: AtomicUsize,
    is_search_over: AtomicBool,
}

/// Closes the pool when it goes, whether by a return, an error or a panic.
pub struct Closer<'a>(pub &'a Pool<'a>);

impl Drop for Closer<'_> {
    fn drop(&mut self) {
        self.0.jobs.store(0, Relaxed);
    }
}

impl<'a> Pool<'a> {
    pub fn new(first_runs: &'a FirstRuns, jobs: usize) -> Self {
        Self {
            first_runs,
            urgent: channel::unbounded(),
            ordinary: channel::unbounded(),
            jobs: AtomicUsize::new(jobs),
            workers: AtomicUsize::new(jobs),
            machine: RwLock::new(()),
            waiting_to_be_alone: AtomicUsize::new(0),
            is_search_over: AtomicBool::new(false),
        }
    }

    /// Fails once a worker has ended with an error or a panic.
    pub fn check(&self) -> Result<()> {
        ensure!(self.is_open(), interrupt::Interrupted);
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.width() > 0
    }

    pub fn submit(&self, number: u64, trial: Trial, reply: &Sender<Done>) {
        let reply = reply.clone();
        // The pool has the receiver.
        let _ = self.ordinary.0.send(TrialRequest {
            number,
            trial,
            reply,
        });
    }

    pub fn keep_one_worker(&self) {
        self.jobs.fetch_min(1, Relaxed);
    }

    /// While this is set, the search's trials are cut off.
    pub fn set_search_over(&self, is_over: bool) {
        self.is_search_over.store(is_over, Relaxed);
    }

    /// One worker's loop. It ends when the pool is closed.
    pub fn work(&self, worker: usize, cores: Option<Cores>) -> Result<()> {
        let closer = Closer(self);
        let mut runner = self.first_runs.runner()?;
        if let Some(cores) = cores {
            runner.settle(cores, worker);
        }
        let mut share_of_machine: Option<RwLockReadGuard<()>> = None;
        let mut is_last = false;
        while worker < self.width() {
            if self.waiting_to_be_alone.load(Relaxed) > 0 {
                // The process that forks the trials may have what the lone one needs.
                runner.retire_fork_server();
            }
            share_of_machine.take_if(|_| !runner.has_fork_server());
            let (request, is_urgent) = select_biased! {
                recv(self.urgent.1) -> request => (request?, true),
                recv(self.ordinary.1) -> request => (request?, false),
                default(IDLE_TICK) => continue,
            };
            if !is_last && self.workers.load(Relaxed) == 1 {
                // It was loaded beside the others' processes, and may have lost something to them.
                runner.retire_fork_server();
                is_last = true;
            }
            let outcome = if request.trial.company == Company::Any {
                share_of_machine.get_or_insert_with(|| {
                    self.machine.read().unwrap_or_else(PoisonError::into_inner)
                });
                self.run_trial(&mut runner, &request.trial, is_urgent)
            } else {
                runner.retire_fork_server();
                share_of_machine = None;
                self.run_alone(&mut runner, &request.trial)
            };
            // Nobody listens once the hunt has failed.
            let _ = request.reply.send(Done {
                number: request.number,
                outcome,
                was_alone: is_last,
            });
        }
        runner.retire_fork_server();
        self.workers.fetch_sub(1, Relaxed);
        // The other workers go on.
        std::mem::forget(closer);
        Ok(())
    }

    fn run_alone(&self, runner: &mut Runner, trial: &Trial) -> Result<Outcome> {
        self.waiting_to_be_alone.fetch_add(1, Relaxed);
        let _alone = self.machine.write().unwrap_or_else(PoisonError::into_inner);
        self.waiting_to_be_alone.fetch_sub(1, Relaxed);
        let outcome = self.run_trial(runner, trial, true);
        runner.retire_fork_server();
        outcome
    }

    fn run_trial(&self, runner: &mut Runner, trial: &Trial, is_urgent: bool) -> Result<Outcome> {
        let suspicious = self.first_runs.outcome.suspicious_stall();
        let cut_off = |quiet: Duration| {
            // A trial that may have hung is followed to a verdict, however late it is.
            let is_late =
                quiet < suspicious / 2 && trial.deadline.is_some_and(|end| Instant::now() > end);
            // One that is killed may leave a lock file behind, so only one that has stalled is.
            let is_in_the_way = quiet > suspicious && self.waiting_to_be_alone.load(Relaxed) > 0;
            let is_unwanted = !is_urgent && (is_in_the_way || self.is_search_over.load(Relaxed));
            is_late
                || is_unwanted
                || trial.call_off.has_come()
                || interrupt::requested()
                || !self.is_open()
        };
        let (copies, failed_copy) = (Cell::new(0), RefCell::new(None));
        let started = Instant::now();
        // A hold may last for several runs, while all other workers stand idle.
        let hurry = || {
            !is_urgent
                && !trial.schedule.holds().is_empty()
                && self.waiting_to_be_alone.load(Relaxed) > 0
                && started.elapsed() > self.first_runs.outcome.elapsed + WATCHDOG_STALL
        };
        let has_time = || {
            trial.deadline.is_none_or(|end| {
                started.elapsed() * COPIES_SHARE < end.saturating_duration_since(started)
            })
        };
        let on_claim = || {
            let is_due = copies.get() == 0 || copies.get() < MOST_COPIES && has_time();
            if is_due && failed_copy.borrow().is_none() {
                copies.set(copies.get() + 1);
                *failed_copy.borrow_mut() = self.failure_of_copy(trial, suspicious).transpose();
            }
        };
        let job = Job {
            fresh: trial.fresh,
            manner: &trial.manner,
            recording: trial.recording(),
            counts_waits: matches!(trial.watch, Watch::Waits),
            watch_variables: matches!(trial.watch, Watch::Variables),
            on_claim: (trial.company == Company::Copy).then_some(&on_claim),
            unset: &trial.unset,
            stall: trial.stall,
            cut_off: &cut_off,
            hurry: &hurry,
            ..Job::new(&trial.schedule)
        };
        // Without some of its variables, a subject may well fail to load.
        let outcome = if job.watch_variables || !job.unset.is_empty() {
            runner.run_despite_failure(job)
        } else {
            runner.run(job)
        };
        let mut outcome = failed_copy.take().unwrap_or(outcome)?;
        outcome.was_beside_copy = copies.get() > 0;
        log::debug!("{}", in_words(trial, &outcome, is_urgent));
        Ok(outcome)
    }

    /// A copy that only waits for what the first trial has is ended after `patience`.
    fn failure_of_copy(&self, trial: &Trial, patience: Duration) -> Result<Option<Outcome>> {
        let run = || {
            let is_late = || trial.deadline.is_some_and(|end| Instant::now() > end);
            let cut_off = |quiet: Duration| quiet > patience || is_late() || interrupt::requested();
            self.first_runs.runner()?.run(Job {
                cut_off: &cut_off,
                ..Job::new(&trial.schedule)
            })
        };
        // A tracee belongs to the thread that started it.
        let joined = std::thread::scope(|scope| scope.spawn(run).join());
        let outcome = joined.map_err(|_| anyhow!("a worker panicked"))??;
        Ok(Some(outcome).filter(|outcome| !outcome.findings.is_empty()))
    }
}

impl Lab for Pool<'_> {
    fn width(&self) -> usize {
        self.jobs.load(Relaxed)
    }

    fn run(&self, trials: Vec<Trial>) -> Result<Vec<Outcome>> {
        let (sender, replies) = channel::unbounded();
        let mut outcomes = Vec::from_iter(trials.iter().map(|_| None));
        for (trial, number) in trials.into_iter().zip(0..) {
            let reply = sender.clone();
            let _ = self.urgent.0.send(TrialRequest {
                number,
                trial,
                reply,
            });
        }
        while outcomes.iter().any(Option::is_none) {
            self.check()?;
            if let Ok(done) = replies.recv_timeout(50 * IDLE_TICK) {
                outcomes[done.number as usize] = Some(done.outcome?);
            }
        }
        outcomes
            .into_iter()
            .collect::<Option<_>>()
            .context("a trial was lost")
    }
}

/// For the log. Of a run that many holds share, only those that caught a thread.
fn in_words(trial: &Trial, outcome: &Outcome, is_urgent: bool) -> String {
    let order = trial.schedule.turns.iter().flat_map(|turns| &turns.order);
    let holds = trial.schedule.holds().iter().zip(&outcome.forcing.holds);
    let catches = holds.filter_map(|(hold, held)| {
        let catch = held.catch()?;
        let length = Duration::from_nanos(catch.released().unwrap_or(outcome.ended) - catch.at);
        Some(format!(
            "; {} at {}+{:#x}#{} for {length:.1?} {:?}, then {}",
            hold.thread,
            hold.file,
            hold.offset,
            hold.occurrence,
            catch.ending(),
            hold.then.iter().format(" ")
        ))
    });
    format!(
        "{} trial{}: {:.3} s, {} events, {} findings, {} holds, order {}{}",
        if is_urgent { "judge's" } else { "search" },
        if trial.fresh { "" } else { ", forked" },
        outcome.elapsed.as_secs_f64(),
        outcome.trace.events.len(),
        outcome.findings.len(),
        trial.schedule.holds().len(),
        order.format(" "),
        catches.format("")
    )
}
