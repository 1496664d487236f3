//! Runs trial after trial, varying the schedule, until a fault shows; then makes it repeatable.

mod baseline;
mod board;
mod crossed;
mod explain;
mod hold;
mod lockstep;
mod words;

use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use crossbeam::channel::{self, RecvTimeoutError, Sender};
use itertools::Itertools;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

pub use baseline::Baseline;
pub use board::Progress;
pub use explain::Explained;
pub use words::schedule_in_words;

use crate::cores::Cores;
use crate::finding::{Seen, Span};
use crate::note::Note;
use crate::report::Coverage;
use crate::scenario::Scenario;
use crate::supervise::{Job, Runner};
use crate::workers::{self, Shard};
use board::{Board, Next};
use explain::Explainer;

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
    pub shard: Shard,
}

/// What the strategies know of the scenario. Each is a pure function of this and a seed.
#[derive(Debug, Clone)]
pub struct Profile {
    pub scenario: Scenario,
    /// The orders of the groups that work on one thread, the given one first.
    pub orders: Vec<Vec<usize>>,
    /// How long the calls take on one thread.
    pub duration: Duration,
}

/// The random numbers of trial `index`, whichever worker or shard runs it.
fn randomness(seed: u64, index: u64) -> ChaCha8Rng {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    generator.set_stream(index);
    generator
}

pub struct Fault {
    pub explained: Explained,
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
    Confirmed(&'a Scenario, &'a Explained),
}

pub fn hunt(
    scenario: &Scenario,
    settings: &Settings,
    mut on_news: impl FnMut(News) -> Result<()>,
) -> Result<Hunted> {
    let baseline = Baseline::take(scenario, settings)?;
    let board = Mutex::new(Board::new(&baseline, settings));
    let scenario = &baseline.profile.scenario;
    let (sender, confirmed) = channel::unbounded();

    let cores = Cores::allowed();
    let work = |(worker, sender): (usize, Sender<Explained>)| {
        let result = baseline.runner().and_then(|mut runner| {
            // With fewer jobs, other hunts may share the machine, and would all choose the same cores.
            // A long trial loses more from being confined than it saves in wake-ups.
            if settings.jobs == cores.count()
                && baseline.outcome.elapsed < Duration::from_millis(20)
            {
                runner.settle(cores.clone(), worker);
            }
            search(runner, &baseline, &board, &sender)
        });
        if result.is_err() {
            workers::lock(&board).abort();
        }
        result
    };
    let listen = || loop {
        let news = match confirmed.recv_timeout(Duration::from_millis(100)) {
            Ok(_) if !settings.keep_going => Ok(()),
            Ok(explained) => on_news(News::Confirmed(scenario, &explained)),
            Err(RecvTimeoutError::Timeout) => {
                on_news(News::Progress(workers::lock(&board).progress()))
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        news.inspect_err(|_| workers::lock(&board).abort())?;
    };
    workers::run(
        std::iter::repeat_n(sender, settings.jobs)
            .enumerate()
            .collect(),
        work,
        listen,
    )?;

    let (faults, coverage, notes) = workers::lock(&board).conclude();
    let faults = finish(faults, &baseline, settings)?;
    faults
        .iter()
        .try_for_each(|fault| on_news(News::Confirmed(scenario, &fault.explained)))?;
    let sample = workers::lock(&board).sample.take();
    Ok(Hunted {
        sample,
        notes: [baseline.notes.clone(), notes].concat(),
        baseline,
        faults,
        coverage,
    })
}

/// Chooses the faults to report, best first, and measures those that no schedule forces.
fn finish(mut faults: Vec<Fault>, baseline: &Baseline, settings: &Settings) -> Result<Vec<Fault>> {
    // Without --keep-going, later faults were kept only in case the first would not replay.
    if !settings.keep_going
        && faults
            .first()
            .is_some_and(|first| first.explained.is_reliable())
    {
        faults.truncate(1);
    }
    faults.sort_by(|a, b| b.explained.quality().total_cmp(&a.explained.quality()));
    if !settings.keep_going {
        faults = faults
            .into_iter()
            .unique_by(|fault| fault.explained.finding.kind)
            .collect();
    }
    let mut runner = baseline.runner()?;
    for fault in faults
        .iter_mut()
        .filter(|fault| fault.explained.rate.is_none())
    {
        fault.explained = explain::measure_luck(&mut runner, &fault.explained)?;
    }
    // Measuring may have shown a command's first failure to be one that is known already.
    Ok(faults
        .into_iter()
        .unique_by(|fault| fault.explained.finding.id.clone())
        .collect())
}

/// One worker's loop.
fn search(
    mut runner: Runner,
    baseline: &Baseline,
    board: &Mutex<Board>,
    confirmed: &Sender<Explained>,
) -> Result<()> {
    loop {
        let next = workers::lock(board).next();
        match next {
            Next::Stop => return Ok(()),
            Next::Wait => std::thread::sleep(Duration::from_millis(1)),
            Next::Run(task) => {
                let cut_off = || workers::lock(board).cuts_off(&task);
                let outcome = runner.run(Job {
                    fresh: task.fresh,
                    survey: task.survey(),
                    cut_off: &cut_off,
                    ..Job::new(&task.schedule)
                })?;
                workers::lock(board).record(task, outcome);
            }
            Next::Explain(lead, deadline) => {
                let mut explainer = Explainer {
                    runner: &mut runner,
                    profile: &baseline.profile,
                    deadline,
                };
                if lead.was_forked && explainer.forking_breaks_it()? {
                    workers::lock(board).stop_forking();
                    continue;
                }
                let explained = explainer.explain(lead.explained)?;
                if workers::lock(board).offer(&explained) {
                    // The receiver is gone only if the hunt has failed already.
                    let _ = confirmed.send(explained);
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
        }
    }
}
