//! Runs trial after trial, varying the schedule, until a fault shows; then makes it repeatable.
//!
//! A recording goes to the `model`, and what that finds to the `plan`. Its trials run on the `pool`.
//! A failure goes to the `judge`, whose experiments `explain` puts into words. `search` ties these
//! together. Only the pool, the first runs and `overlap` touch a process.

mod budget;
mod conclude;
mod crossed;
mod example;
mod explain;
mod failures;
mod first_runs;
mod judge;
mod lockstep;
mod model;
mod overlap;
mod plan;
mod pool;
mod profile;
mod read_ahead;
mod saved_variables;
mod search;
mod settings;
mod state;
mod strategies;
#[cfg(test)]
mod tests;
mod trial;
mod words;

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam::channel::{self, Receiver, Sender};

pub use conclude::{Conclusion, Fault};
pub use example::{Cause, Example};
pub use first_runs::FirstRuns;
pub use saved_variables::has_secret_word;
pub use search::{HuntStage, News};
pub use settings::{Settings, StateFile, Strategy};
pub use words::schedule_in_words;

use crate::cores::Cores;
use crate::scenario::Scenario;
use crate::workers;
use budget::Allowance;
use judge::{Background, FailedTrial, Judge, JudgeMessage};
use pool::{Closer, Pool};
use search::{JudgeChannels, Search};

/// What one of the hunt's threads does.
enum Role {
    Worker(usize),
    Reader,
    Judge(Receiver<(FailedTrial, Allowance)>, Sender<JudgeMessage>),
}

pub fn hunt(
    scenario: &Scenario,
    settings: &Settings,
    mut on_news: impl FnMut(News),
) -> Result<(FirstRuns, Conclusion)> {
    let first_runs = FirstRuns::take(scenario, settings)?;
    let pool = Pool::new(&first_runs, settings.jobs);
    let background = Mutex::new(Background::new(first_runs.scope(settings)));
    // With fewer jobs, other hunts may share the machine, and would all choose the same cores.
    // A long trial loses more from being confined than it saves in wake-ups.
    let cores = Some(Cores::allowed()).filter(|cores| {
        settings.jobs == cores.count() && first_runs.outcome.elapsed < Duration::from_millis(20)
    });
    let play = |role: Role| match role {
        Role::Worker(worker) => pool.work(worker, cores.clone()),
        Role::Reader => read_ahead::read_libraries(&first_runs, settings, &pool),
        Role::Judge(failed_trials, messages) => {
            // Nobody listens once the hunt has failed.
            let tell = |message| _ = messages.send(message);
            for (failed_trial, allowance) in failed_trials {
                let judge = Judge {
                    lab: &pool,
                    first_runs: &first_runs,
                    background: &background,
                    allowance,
                    is_strict: settings.is_strict,
                    may_fork: !failed_trial.trial.fresh,
                    call_off: &Default::default(),
                    tell: &tell,
                };
                tell(JudgeMessage::Last(judge.judge(&failed_trial)));
            }
            Ok(())
        }
    };
    let ((failed_trials, to_judge), (from_judge, messages)) =
        (channel::unbounded(), channel::unbounded());
    let mut roles = Vec::from_iter((0..settings.jobs).map(Role::Worker));
    roles.extend([Role::Reader, Role::Judge(to_judge, from_judge)]);
    let mut conclusion = None;
    workers::run(roles, play, || {
        let (_closer, channels) = (
            Closer(&pool),
            JudgeChannels {
                failed_trials,
                messages,
            },
        );
        let mut search = Search::new(&first_runs, settings, &pool, &background)?;
        search.run(&channels, &mut on_news)?;
        conclusion = Some(conclude::conclude(search, &pool)?);
        Ok(())
    })?;
    drop(pool);
    Ok((
        first_runs,
        conclusion.context("the search ended without a result")?,
    ))
}
