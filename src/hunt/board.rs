//! What the workers of a hunt share: who runs what next, what has been found, and when to stop.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::ValueEnum;

use super::hold::{Planner, Ticket};
use super::{Baseline, Explained, Fault, Settings, Strategy, crossed, lockstep};
use crate::checks::Fate;
use crate::finding::{Rate, Seen, Span};
use crate::interrupt;
use crate::note::Note;
use crate::report::Coverage;
use crate::scenario::Schedule;
use crate::supervise::{Outcome, Survey};

/// A library whose faults never look alike must not fill the memory.
const MOST_FAULTS: usize = 64;
/// Once one fault replays reliably, how much longer to try for the one that came first.
const GRACE: Duration = Duration::from_secs(2);

pub struct Task {
    pub schedule: Schedule,
    pub fresh: bool,
    strategy: Strategy,
    ticket: Option<Ticket>,
}

impl Task {
    pub fn survey(&self) -> Option<&Survey> {
        self.ticket.as_ref()?.survey.as_ref()
    }
}

/// A failing trial that nobody has tried to shrink and repeat yet.
pub struct Lead {
    pub explained: Explained,
    pub was_forked: bool,
}

pub enum Next {
    Run(Task),
    Explain(Box<Lead>, Instant),
    Wait,
    Stop,
}

#[derive(Debug, Clone, Copy)]
pub struct Progress {
    pub trials: u64,
    pub faults: usize,
    /// The part of the budget that is used, from 0 to 1.
    pub share: f64,
    pub is_forcing: bool,
}

#[derive(Default)]
struct Account {
    issued: u64,
    finished: u64,
    spent: Duration,
}

struct Known {
    best: Explained,
    /// `None` stands for the trial on one thread.
    seen: BTreeMap<Option<Strategy>, u64>,
    is_being_explained: bool,
    attempts: u64,
}

pub struct Board<'a> {
    baseline: &'a Baseline,
    settings: &'a Settings,
    /// The strategies of the search. Holds may run besides, to force a fault.
    strategies: Vec<Strategy>,
    accounts: BTreeMap<Strategy, Account>,
    planner: Option<Planner>,
    faults: Vec<Known>,
    leads: VecDeque<Lead>,
    /// Trials under way, surveys apart.
    running: u64,
    /// When the attempt to force the faults ends. Set as the search ends.
    forcing_until: Option<Instant>,
    may_fork: bool,
    is_aborted: bool,
    longest_stall: Duration,
    pub sample: Option<Vec<Span>>,
}

impl<'a> Board<'a> {
    pub fn new(baseline: &'a Baseline, settings: &'a Settings) -> Self {
        let is_command = baseline.profile.scenario.is_command();
        let planner = (baseline.traced && !is_command).then(|| {
            Planner::new(
                &baseline.profile,
                &baseline.outcome.manifest,
                settings.seed,
                settings.shard,
            )
        });
        let mut strategies = if is_command {
            vec![Strategy::Lockstep]
        } else {
            settings.strategies.clone()
        };
        strategies.retain(|&strategy| strategy != Strategy::Hold || planner.is_some());
        if strategies.is_empty() {
            strategies = vec![Strategy::Lockstep, Strategy::Crossed];
        }
        let (accounts, faults, leads, longest_stall) = Default::default();
        let mut board = Self {
            baseline,
            settings,
            strategies,
            accounts,
            planner,
            faults,
            leads,
            running: 0,
            forcing_until: None,
            may_fork: true,
            is_aborted: false,
            longest_stall,
            sample: None,
        };
        if is_command {
            // A command's first run is a trial like any other.
            board.accounts.insert(
                Strategy::Lockstep,
                Account {
                    issued: 1,
                    finished: 1,
                    spent: Duration::ZERO,
                },
            );
        }
        board.note_faults(
            is_command.then_some(Strategy::Lockstep),
            &baseline.schedule,
            &baseline.outcome,
            false,
        );
        board
    }

    fn finished(&self) -> u64 {
        self.accounts.values().map(|account| account.finished).sum()
    }

    fn fails_alone(&self) -> bool {
        !self.baseline.outcome.findings.is_empty() && !self.baseline.profile.scenario.is_command()
    }

    fn is_out_of_time(&self) -> bool {
        self.settings
            .time
            .is_some_and(|time| self.baseline.started.elapsed() >= time)
    }

    /// Whether trials of the search are still worth finishing. At least one always is.
    fn is_searching(&self) -> bool {
        let has_enough = !self.faults.is_empty() && !self.settings.keep_going;
        !self.fails_alone() && !has_enough && (!self.is_out_of_time() || self.finished() == 0)
    }

    fn wants_holds(&self) -> bool {
        let in_time = self
            .forcing_until
            .is_none_or(|deadline| Instant::now() < deadline);
        in_time
            && self.planner.is_some()
            && self.faults.iter().any(|fault| !fault.best.is_reliable())
    }

    pub fn cuts_off(&self, task: &Task) -> bool {
        self.is_aborted
            || interrupt::requested()
            || !(self.is_searching() || task.strategy == Strategy::Hold && self.wants_holds())
    }

    pub fn next(&mut self) -> Next {
        if self.is_aborted || interrupt::requested() {
            return Next::Stop;
        }
        if let Some(lead) = self.leads.pop_front() {
            return Next::Explain(
                Box::new(lead),
                Instant::now() + self.settings.extra_time / 2,
            );
        }
        let is_planner_spent = self.planner.as_ref().is_none_or(Planner::is_spent);
        let has_trials = self
            .settings
            .trials
            .is_none_or(|limit| self.finished() + self.running < limit);
        if self.is_searching()
            && has_trials
            && !(self.strategies == [Strategy::Hold] && is_planner_spent)
        {
            // Out of time, one trial is enough.
            return if self.is_out_of_time() && self.running > 0 {
                Next::Wait
            } else {
                self.next_of_search()
            };
        }
        if self.is_searching() && self.running > 0 {
            return Next::Wait;
        }
        self.forcing_until
            .get_or_insert(Instant::now() + self.settings.extra_time);
        let is_explaining = |fault: &Known| fault.is_being_explained;
        match self.wants_holds() && !is_planner_spent {
            true if self.faults.iter().any(is_explaining) => Next::Wait,
            true => self.issue(Strategy::Hold).map_or(Next::Wait, Next::Run),
            false => Next::Stop,
        }
    }

    /// Time is shared out, not trials. Holds get the most, since they find what luck cannot.
    fn next_of_search(&mut self) -> Next {
        let used = |strategy: &Strategy| {
            self.accounts
                .get(strategy)
                .map_or(Duration::ZERO, |account| account.spent)
                / if *strategy == Strategy::Hold { 6 } else { 1 }
        };
        let mut strategies = self.strategies.clone();
        strategies.sort_by_key(used);
        strategies
            .into_iter()
            .find_map(|strategy| self.issue(strategy))
            .map_or(Next::Wait, Next::Run)
    }

    fn issue(&mut self, strategy: Strategy) -> Option<Task> {
        let (profile, Settings { seed, shard, .. }) = (&self.baseline.profile, self.settings);
        let account = self.accounts.entry(strategy).or_default();
        let (schedule, ticket) = match strategy {
            Strategy::Lockstep => (
                lockstep::schedule(profile, *seed, shard.nth(account.issued)),
                None,
            ),
            Strategy::Crossed => (
                crossed::schedule(profile, *seed, shard.nth(account.issued)),
                None,
            ),
            Strategy::Hold => self
                .planner
                .as_mut()?
                .next()
                .map(|(schedule, ticket)| (schedule, Some(ticket)))?,
        };
        account.issued += 1;
        let task = Task {
            schedule,
            fresh: !self.may_fork,
            strategy,
            ticket,
        };
        self.running += u64::from(task.survey().is_none());
        Some(task)
    }

    pub fn record(&mut self, task: Task, outcome: Outcome) {
        let account = self.accounts.entry(task.strategy).or_default();
        account.spent += outcome.elapsed;
        if let (Some(planner), Some(ticket)) = (&mut self.planner, &task.ticket) {
            planner.record(ticket, &task.schedule, &outcome);
        }
        // A survey patches too much code for a failure in it to be the library's for certain.
        if task.survey().is_some() {
            return;
        }
        self.running -= 1;
        if outcome.fate == Fate::CutOff {
            self.longest_stall = self.longest_stall.max(outcome.stalled);
        } else if task.fresh || self.may_fork {
            account.finished += 1;
            if outcome.findings.is_empty() {
                self.sample
                    .get_or_insert_with(|| outcome.timeline(&task.schedule));
            } else {
                self.note_faults(
                    Some(task.strategy),
                    &task.schedule,
                    &Arc::new(outcome),
                    !task.fresh,
                );
            }
        }
    }

    fn note_faults(
        &mut self,
        strategy: Option<Strategy>,
        schedule: &Schedule,
        outcome: &Arc<Outcome>,
        was_forked: bool,
    ) {
        let is_known = |faults: &[Known]| {
            faults
                .iter()
                .any(|fault| outcome.finding(&fault.best.finding.id).is_some())
        };
        for finding in &outcome.findings {
            let explained = Explained {
                finding: finding.clone(),
                schedule: schedule.clone(),
                outcome: outcome.clone(),
                rate: None,
            };
            let position = self
                .faults
                .iter()
                .position(|fault| fault.best.finding.id == finding.id);
            // Without --keep-going, a second fault is of use only if it may replay better than the first.
            let could_replace = schedule.turns.is_some()
                && self.faults.len() < 3
                && self.faults.iter().all(|fault| !fault.best.is_reliable());
            let is_wanted = self.settings.keep_going
                || self.faults.is_empty()
                || could_replace && !is_known(&self.faults);
            if position.is_none() && is_wanted && self.faults.len() < MOST_FAULTS {
                self.faults.push(Known {
                    best: explained.clone(),
                    seen: BTreeMap::new(),
                    is_being_explained: false,
                    attempts: 0,
                });
            }
            let Some(fault) = self
                .faults
                .iter_mut()
                .find(|fault| fault.best.finding.id == finding.id)
            else {
                continue;
            };
            *fault.seen.entry(strategy).or_default() += 1;
            if !fault.is_being_explained
                && !fault.best.is_reliable()
                && (fault.attempts == 0 || schedule.turns.is_some())
            {
                (fault.is_being_explained, fault.attempts) = (true, fault.attempts + 1);
                self.leads.push_back(Lead {
                    explained,
                    was_forked: was_forked && fault.attempts == 1,
                });
            }
        }
    }

    /// Takes an explanation, and says whether it is confirmed and the best so far.
    pub fn offer(&mut self, explained: &Explained) -> bool {
        let Some(fault) = self
            .faults
            .iter_mut()
            .find(|fault| fault.best.finding.id == explained.finding.id)
        else {
            return false;
        };
        fault.is_being_explained = false;
        let is_better = explained.quality() > fault.best.quality();
        if is_better {
            fault.best = explained.clone();
        }
        if explained.is_reliable() && !self.settings.keep_going {
            self.forcing_until = self
                .forcing_until
                .map(|deadline| deadline.min(Instant::now() + GRACE));
        }
        is_better
    }

    /// Forked trials fail where new processes do not, so nothing that they showed counts.
    pub fn stop_forking(&mut self) {
        self.may_fork = false;
        self.faults.clear();
        self.leads.clear();
        self.forcing_until = None;
        self.accounts
            .values_mut()
            .for_each(|account| account.finished = 0);
        self.planner.iter_mut().for_each(Planner::start_over);
    }

    pub fn abort(&mut self) {
        self.is_aborted = true;
    }

    pub fn progress(&self) -> Progress {
        let of_time = self.settings.time.map_or(0.0, |time| {
            self.baseline.started.elapsed().div_duration_f64(time)
        });
        let of_trials = self
            .settings
            .trials
            .map_or(0.0, |limit| self.finished() as f64 / limit as f64);
        Progress {
            trials: self.finished(),
            faults: self.faults.len(),
            share: of_time.max(of_trials).min(1.0),
            is_forcing: self.forcing_until.is_some(),
        }
    }

    pub fn conclude(&mut self) -> (Vec<Fault>, Coverage, Vec<Note>) {
        let name = |strategy: Strategy| match strategy.to_possible_value() {
            Some(value) if !self.baseline.profile.scenario.is_command() => {
                value.get_name().to_owned()
            }
            _ => "repeated".into(),
        };
        let rate = |(&strategy, &count): (&Option<Strategy>, &u64)| match strategy {
            Some(strategy) => Seen {
                strategy: name(strategy),
                rate: Rate::new(count, self.accounts[&strategy].finished),
            },
            None => Seen {
                strategy: "one-thread".into(),
                rate: Rate::new(count, 1),
            },
        };
        let faults = self
            .faults
            .iter()
            .map(|fault| Fault {
                explained: fault.best.clone(),
                rates: fault.seen.iter().map(rate).collect(),
            })
            .collect();
        let ran = self
            .accounts
            .iter()
            .filter(|(_, account)| account.finished > 0);
        let coverage = Coverage {
            trials: ran
                .map(|(&strategy, account)| (name(strategy), account.finished))
                .collect(),
            seconds: self.baseline.started.elapsed().as_secs_f64(),
            seed: self.settings.seed,
            holds: self
                .planner
                .as_ref()
                .filter(|_| self.accounts.contains_key(&Strategy::Hold))
                .map(Planner::coverage),
            dropped_orders: self.baseline.dropped.clone(),
        };
        let mut notes = Vec::new();
        if self.faults.is_empty()
            && self.longest_stall > (self.baseline.outcome.elapsed * 10).max(Duration::from_secs(1))
        {
            notes.push(Note::CutOffWhileStalled {
                stall: self.longest_stall,
            });
        }
        if !self.may_fork {
            notes.push(Note::ForkBreaksLibraries);
        }
        (faults, coverage, notes)
    }
}
