//! Shares the search's time between the strategies, and makes each one's next trial.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::ValueEnum;

use super::first_runs::FirstRuns;
use super::plan::{Doubt, Obligation, Planner};
use super::settings::{Settings, Strategy};
use super::trial::Trial;
use super::{crossed, lockstep};
use crate::note::Note;
use crate::scenario::Schedule;
use crate::supervise::Manner;

/// Holds get this many times the time of each other strategy, since they find what luck cannot.
const HOLD_SHARE: u32 = 6;
/// Where a trial is slow, luck gets too few to be worth even that. Nor does it complete a search.
const LARGE_HOLD_SHARE: u32 = 30;
const SLOW_TRIAL: Duration = Duration::from_millis(50);
const SLOW_COMMAND: Duration = Duration::from_secs(1);

#[derive(Default, Clone, Copy)]
pub struct Account {
    running: u32,
    issued: u64,
    pub finished: u64,
    spent: Duration,
}

/// A trial of the search, and who wants it.
pub struct StrategyTrial {
    pub trial: Trial,
    pub strategy: Strategy,
    /// The number that the planner has given it.
    pub number: Option<u64>,
}

pub struct Strategies<'a> {
    first_runs: &'a FirstRuns,
    settings: &'a Settings,
    /// Holds may run besides these, to force a fault.
    chosen: Vec<Strategy>,
    pub accounts: BTreeMap<Strategy, Account>,
    pub planner: Option<Planner>,
    pub forking: Forking,
    /// Some hold has been tried in a forked copy of a command, and not in a new process.
    pub rests_on_copies: bool,
    /// The planner of such a search, while that is repeated in new processes.
    search_in_copies: Option<Planner>,
}

/// Whether trials may be forked from a process that has loaded the libraries.
#[derive(Clone, Copy, PartialEq)]
pub enum Forking {
    Allowed,
    Impossible,
    /// All that it could show has been seen.
    Over,
    /// It has made a trial fail.
    Harmful,
}

/// A command that fails every time needs no hold to bring that about.
fn planner(first_runs: &FirstRuns, settings: &Settings) -> Option<Planner> {
    let can_pass = !first_runs.schedule.is_of_command() || first_runs.usual_pass().is_some();
    if !first_runs.traced || !can_pass {
        return None;
    }
    let history = &first_runs.outcome.record.history;
    let mut planner = Planner::new(
        &first_runs.profile,
        first_runs.scope(settings),
        history,
        settings,
    );
    planner.focus_on(first_runs.suspects.clone());
    planner.note_lapses(&first_runs.outcome);
    if first_runs
        .notes
        .iter()
        .any(|note| matches!(note, Note::OrdersUntried { .. }))
    {
        planner.note_gap(Obligation::CallOrders, Doubt::NoTime);
    }
    Some(planner)
}

impl<'a> Strategies<'a> {
    pub fn new(first_runs: &'a FirstRuns, settings: &'a Settings) -> Self {
        let (is_command, planner) = (
            first_runs.schedule.is_of_command(),
            planner(first_runs, settings),
        );
        let mut chosen = settings.strategies.clone();
        chosen.retain(|strategy| match strategy {
            Strategy::Lockstep => true,
            Strategy::Crossed => !is_command,
            Strategy::Hold => planner.is_some(),
        });
        if chosen.is_empty() {
            chosen.push(Strategy::Lockstep);
        }
        let can_fork = !is_command || first_runs.fork_point().is_some();
        let repeats = Account {
            finished: first_runs.trials.len() as u64,
            spent: first_runs.trials.iter().map(|(_, run)| run.elapsed).sum(),
            ..Account::default()
        };
        Self {
            first_runs,
            settings,
            chosen,
            accounts: BTreeMap::from([(Strategy::Lockstep, repeats)]),
            planner,
            forking: match can_fork && !first_runs.needs_watching {
                true => Forking::Allowed,
                false => Forking::Impossible,
            },
            rests_on_copies: false,
            search_in_copies: None,
        }
    }

    /// What the planner has seen was not the subject's own doing.
    pub fn plan_anew(&mut self) {
        self.planner = planner(self.first_runs, self.settings);
        self.rests_on_copies = false;
    }

    /// Copies share what their start-up has left outside the process, such as a temporary folder, and
    /// may notice the fork. So they can find a fault, but cannot complete a search.
    pub fn put_copies_aside(&mut self) {
        self.search_in_copies = self.planner.take();
        self.forking = Forking::Over;
    }

    /// If the search in new processes has not got to its end, the one in copies is reported.
    pub fn end_search(&mut self) {
        if self.has_open_obligations() && self.search_in_copies.is_some() {
            (self.planner, self.rests_on_copies) = (self.search_in_copies.take(), true);
        }
        if let Some(planner) = self.planner.as_mut().filter(|_| self.rests_on_copies) {
            planner.owe_new_processes();
        }
    }

    /// The trials so far do not count.
    pub fn stop_forking(&mut self) {
        self.forking = Forking::Harmful;
        for account in self.accounts.values_mut() {
            account.finished = 0;
        }
    }

    pub fn finished(&self) -> u64 {
        self.accounts.values().map(|account| account.finished).sum()
    }

    pub fn has_open_obligations(&self) -> bool {
        self.planner
            .as_ref()
            .is_some_and(Planner::has_open_obligations)
    }

    fn owes_holds(&self) -> bool {
        self.chosen.contains(&Strategy::Hold) && self.has_open_obligations()
    }

    fn owes_untraced_run(&self) -> bool {
        self.first_runs.owes_untraced_run && self.accounts[&Strategy::Lockstep].issued == 0
    }

    /// As a report calls it.
    pub fn name(&self, strategy: Strategy) -> String {
        match strategy.to_possible_value() {
            Some(value)
                if !self.first_runs.schedule.is_of_command() || strategy == Strategy::Hold =>
            {
                value.get_name().into()
            }
            _ => "repeated".into(),
        }
    }

    /// Time is shared out, not trials.
    pub fn next(&mut self) -> Option<StrategyTrial> {
        let (usual, is_command) = (
            self.first_runs.outcome.elapsed,
            self.first_runs.schedule.is_of_command(),
        );
        let is_pressing =
            usual > SLOW_TRIAL || self.settings.until_complete || is_command && self.owes_holds();
        let hold_share = if is_pressing {
            LARGE_HOLD_SHARE
        } else {
            HOLD_SHARE
        };
        if self.owes_untraced_run() {
            return self.next_of(Strategy::Lockstep);
        }
        if self.owes_holds() && is_command && self.first_runs.usual_pass() > Some(SLOW_COMMAND) {
            // Runs that wait for luck would only slow down the recording that all holds wait for.
            return self.next_of(Strategy::Hold).or_else(|| self.warm_up());
        }
        let mut strategies = self.chosen.clone();
        strategies.sort_by_key(|strategy| {
            let account = self.accounts.get(strategy).copied().unwrap_or_default();
            // The trials that are under way, and the next one, are charged in advance.
            let spent = account.spent + usual * (1 + account.running);
            if *strategy == Strategy::Hold {
                spent / hold_share
            } else {
                spent
            }
        });
        strategies
            .into_iter()
            .find_map(|strategy| self.next_of(strategy))
    }

    /// A forked run with no hold, for a worker that would only wait for the first recording. The worker
    /// then has the command's start-up behind it when the holds come.
    fn warm_up(&mut self) -> Option<StrategyTrial> {
        let issued: u64 = self.accounts.values().map(|account| account.issued).sum();
        if self.forking != Forking::Allowed || issued >= self.settings.jobs as u64 {
            return None;
        }
        let trial = Trial {
            fresh: false,
            ..Trial::new(self.first_runs.profile.command_in_turns())
        };
        Some(self.issue(Strategy::Lockstep, None, trial))
    }

    pub fn next_of(&mut self, strategy: Strategy) -> Option<StrategyTrial> {
        let (profile, seed) = (&self.first_runs.profile, self.settings.seed);
        // What no hold can force may come only untraced. Such runs show less, so they come last.
        let tries_untraced = self.first_runs.can_repeat_untraced() && !self.owes_holds();
        let issued = self
            .accounts
            .get(&strategy)
            .map_or(0, |account| account.issued);
        let index = self.settings.shard.nth(issued);
        let (number, mut trial) = match strategy {
            Strategy::Lockstep if self.owes_untraced_run() => {
                (None, Trial::new(Schedule::free(true)))
            }
            Strategy::Lockstep if tries_untraced => {
                (None, Trial::new(Schedule::free(issued % 2 == 1)))
            }
            Strategy::Lockstep => (None, Trial::new(lockstep::schedule(profile, seed, index))),
            Strategy::Crossed => (None, Trial::new(crossed::schedule(profile, seed, index))),
            Strategy::Hold => self
                .planner
                .as_mut()?
                .next()
                .map(|(number, trial)| (Some(number), trial))?,
        };
        // A fault may show only in the process that loaded the libraries.
        let is_first = strategy == Strategy::Lockstep && issued == 0;
        let needs_start_up = match self.first_runs.fork_point() {
            Some(point) => {
                trial.fresh
                    || !point.serves(&trial.schedule)
                    || point.has_pool && trial.recording().is_some()
            }
            None => trial.schedule.moves_variables(),
        };
        trial.fresh = self.forking != Forking::Allowed || is_first || needs_start_up;
        if let Some(point) = self.first_runs.fork_point()
            && point.precedes_holds(&trial.schedule)
        {
            let run = self.first_runs.outcome.elapsed;
            let rest = run.saturating_sub(point.after);
            trial.manner = Manner::AfterStartUp(rest.div_duration_f64(run));
        }
        Some(self.issue(strategy, number, trial))
    }

    fn issue(
        &mut self,
        strategy: Strategy,
        number: Option<u64>,
        mut trial: Trial,
    ) -> StrategyTrial {
        trial.stall = self.first_runs.stall_rules();
        let account = self.accounts.entry(strategy).or_default();
        (account.issued, account.running) = (account.issued + 1, account.running + 1);
        StrategyTrial {
            trial,
            strategy,
            number,
        }
    }

    /// `counts` is false for a trial that was cut off.
    pub fn note_end(&mut self, strategy: Strategy, elapsed: Duration, counts: bool) {
        let account = self.accounts.entry(strategy).or_default();
        account.running -= 1;
        account.spent += elapsed;
        account.finished += u64::from(counts);
    }
}
