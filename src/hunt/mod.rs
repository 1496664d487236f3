//! Runs trial after trial, varying the schedule, until a fault shows; then makes it repeatable.

mod baseline;
mod board;
mod cause;
mod conclude;
mod crossed;
mod examine;
mod hold;
mod ledger;
mod lockstep;
mod needs;
mod overlap;
mod shrink;
mod words;

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use crossbeam::channel::{self, RecvTimeoutError, Sender};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

pub use baseline::Baseline;
pub use board::Progress;
pub use ledger::Example;
pub use needs::has_secret_word;
pub use words::schedule_in_words;

use crate::cores::Cores;
use crate::finding::{Seen, Span};
use crate::interrupt;
use crate::note::Note;
use crate::report::Coverage;
use crate::scenario::{Scenario, Schedule};
use crate::supervise::{Job, Runner};
use crate::workers::{self, Shard};
use board::{Board, Next};
use examine::Examiner;
use ledger::Ruling;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Strategy {
    /// All threads make the same call together
    Lockstep,
    /// Threads make different first calls, with seeded offsets
    Crossed,
    /// A thread is parked at an instruction inside the libraries while others run
    Hold,
}

#[derive(Debug, Clone)]
pub struct Settings {
    /// The search ends at whichever limit comes first.
    pub time: Option<Duration>,
    pub trials: Option<u64>,
    /// How much longer to look for holds that force a fault that came by luck.
    pub extra_time: Duration,
    pub seed: u64,
    pub jobs: usize,
    pub strategies: Vec<Strategy>,
    pub keep_going: bool,
    /// Stop as soon as the search is complete.
    pub until_complete: bool,
    pub shard: Shard,
    /// In a command, the only libraries to search.
    pub only: Vec<String>,
}

/// What the strategies know of the scenario. Each is a pure function of this and a seed.
#[derive(Debug, Clone)]
pub struct Profile {
    pub scenario: Scenario,
    /// The orders of the groups that work on one thread, the given one first.
    pub orders: Vec<Vec<usize>>,
    /// How long the calls take on one thread.
    pub duration: Duration,
    /// The smallest number of threads to try.
    pub fewest_threads: usize,
    /// The scenario works only as it is written, with all its threads and calls.
    pub needs_all_threads: bool,
}

impl Profile {
    /// The calls in this order, with no two at once.
    fn serial(&self, order: &[usize], can_take_turns: bool) -> Schedule {
        if !self.needs_all_threads {
            return Schedule::solo(order.into());
        }
        let mut schedule = Schedule::new(&self.scenario, self.scenario.threads, true, |_| order);
        schedule.turns = can_take_turns.then(|| hold::turns(self, 0));
        schedule
    }
}

/// The random numbers of trial `index`, whichever worker or shard runs it.
fn randomness(seed: u64, index: u64) -> ChaCha8Rng {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    generator.set_stream(index);
    generator
}

pub struct Fault {
    pub example: Example,
    pub rates: Vec<Seen>,
}

pub struct Hunted {
    pub baseline: Baseline,
    /// Those that replay best come first.
    pub faults: Vec<Fault>,
    pub coverage: Coverage,
    pub notes: Vec<Note>,
    /// The timeline of one race trial that passed.
    pub sample: Option<Vec<Span>>,
}

/// What a hunt tells its caller while it runs.
pub enum News<'a> {
    Progress(Progress),
    /// A fault that will be reported has been measured. A long hunt tells of each as it comes.
    Confirmed(&'a Baseline, &'a Example),
}

pub fn hunt(
    scenario: &Scenario,
    settings: &Settings,
    mut on_news: impl FnMut(News),
) -> Result<Hunted> {
    let baseline = Baseline::take(scenario, settings)?;
    let board = Mutex::new(Board::new(&baseline, settings));
    let (sender, confirmed) = channel::unbounded();

    let cores = Cores::allowed();
    // With fewer jobs, other hunts may share the machine, and would all choose the same cores.
    // A long trial loses more from being confined than it saves in wake-ups.
    let keeps_to_cores =
        settings.jobs == cores.count() && baseline.outcome.elapsed < Duration::from_millis(20);
    let work = |(worker, sender): (usize, Sender<Example>)| {
        let result = baseline.runner().and_then(|mut runner| {
            if keeps_to_cores {
                runner.settle(cores.clone(), worker);
            }
            search(worker, runner, &baseline, &board, &sender)
        });
        match result {
            Err(error) if error.is::<interrupt::Interrupted>() => Ok(()),
            Err(error) => {
                workers::lock(&board).abort();
                Err(error)
            }
            Ok(()) => Ok(()),
        }
    };
    let listen = || loop {
        match confirmed.recv_timeout(Duration::from_millis(100)) {
            Ok(example) if settings.keep_going => on_news(News::Confirmed(&baseline, &example)),
            Ok(_) => {}
            Err(RecvTimeoutError::Timeout) => {
                let progress = workers::lock(&board).progress();
                on_news(News::Progress(progress));
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    };
    let senders = std::iter::repeat_n(sender, settings.jobs);
    workers::run(senders.enumerate().collect(), work, listen)?;

    let mut board = board.into_inner().unwrap_or_else(PoisonError::into_inner);
    let sample = board.sample.take();
    let conclusion = conclude::conclude(board, &baseline, settings)?;
    Ok(Hunted {
        baseline,
        faults: conclusion.faults,
        coverage: conclusion.coverage,
        notes: conclusion.notes,
        sample,
    })
}

/// One worker's loop.
fn search(
    worker: usize,
    mut runner: Runner,
    baseline: &Baseline,
    board: &Mutex<Board>,
    confirmed: &Sender<Example>,
) -> Result<()> {
    loop {
        let next = workers::lock(board).next_for(worker, runner.has_server());
        match next {
            Next::Stop => return Ok(()),
            Next::Unload => runner.retire_server(),
            Next::Wait => std::thread::sleep(Duration::from_millis(1)),
            Next::Run(task) => {
                let cut_off = |quiet: Duration| workers::lock(board).cuts_off(&task, quiet);
                let outcome = runner.run(Job {
                    fresh: task.fresh,
                    survey: task.survey.as_ref(),
                    stall: task.stall,
                    cut_off: &cut_off,
                    ..Job::new(&task.schedule)
                })?;
                log::debug!("{}", task.in_words(&outcome));
                workers::lock(board).record(*task, outcome);
            }
            Next::Examine(lead, deadline) => {
                let (id, was_alone) = (lead.example.finding.id.clone(), lead.was_alone);
                log::debug!("examining {}", lead.example.finding.summary);
                let chart = workers::lock(board).chart();
                let mut examiner = Examiner::new(&mut runner, baseline, chart, deadline);
                examiner.width = workers::lock(board).width();
                let ruling = examiner.examine(*lead)?;
                // After Ctrl-C, trials are cut off, and a ruling against the lead means nothing.
                if interrupt::requested() && !matches!(ruling, Ruling::Repeated(_)) {
                    return Ok(());
                }
                if let Some(best) = workers::lock(board).rule(&id, was_alone, ruling) {
                    // The receiver is gone only if the hunt has failed already.
                    let _ = confirmed.send(best);
                }
            }
        }
    }
}

#[cfg(test)]
impl Profile {
    /// The built-in stack's three groups, any rotation of which works.
    fn example() -> Self {
        use regtest_fwd::Role;
        let libraries = [Role::Hip, Role::Hsa, Role::Roctx].map(crate::scenario::stacks::library);
        let scenario = crate::scenario::stacks::scenario("rocm", libraries.into());
        Self {
            orders: (0..3)
                .map(|places| scenario.rotated_order(places))
                .collect(),
            scenario,
            duration: Duration::from_micros(100),
            fewest_threads: 2,
            needs_all_threads: false,
        }
    }
}
