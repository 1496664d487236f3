//! What the workers of a hunt share: who runs what next, and when to stop.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::hold::{Chart, Planner, ProgramPlanner, RacePlanner};
use super::ledger::{Circumstances, Example, Lead, Ledger, Ruling};
use super::{Baseline, Settings, Strategy, crossed, lockstep};
use crate::checks::{self, Fate};
use crate::finding::Span;
use crate::interrupt;
use crate::scenario::{Schedule, Subject};
use crate::supervise::{HoldOutcome, Outcome, StallRules, Survey};

/// Once one fault replays reliably, how much longer to try for the one that came first.
const GRACE: Duration = Duration::from_secs(2);
/// Holds get this many times the time of each other strategy, since they find what luck cannot.
const HOLD_SHARE: u32 = 6;
/// Where a trial is slow, luck gets too few to be worth even that. Nor does it complete a search.
const LARGE_HOLD_SHARE: u32 = 30;
const SLOW_TRIAL: Duration = Duration::from_millis(50);
const SLOW_COMMAND: Duration = Duration::from_secs(1);

pub struct Task {
    pub schedule: Schedule,
    pub survey: Option<Survey>,
    pub fresh: bool,
    pub stall: StallRules,
    strategy: Strategy,
    /// The number that the planner has given it.
    assignment: Option<u64>,
    is_alone: bool,
}

impl Task {
    /// For the log.
    pub fn in_words(&self, outcome: &Outcome) -> String {
        let catches = outcome.holds.iter().filter_map(HoldOutcome::catch);
        let met = catches.clone().filter(|catch| catch.partner.is_some());
        format!(
            "{:?} trial: {:.3} s, {} visits, {} holds, {} caught, {} met, {} findings",
            self.strategy,
            outcome.elapsed.as_secs_f64(),
            outcome.trace.visits.len(),
            outcome.holds.len(),
            catches.count(),
            met.count(),
            outcome.findings.len()
        )
    }
}

pub enum Next {
    Run(Box<Task>),
    /// Nothing else runs until the ruling is in.
    Examine(Box<Lead>, Instant),
    /// Let the process that forks the trials exit, since it may hold what a trial needs.
    Unload,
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

#[derive(Default, Clone, Copy)]
pub struct Account {
    running: u32,
    issued: u64,
    pub finished: u64,
    spent: Duration,
}

pub struct Board<'a> {
    baseline: &'a Baseline,
    settings: &'a Settings,
    /// The strategies of the search. Holds may run besides, to force a fault.
    strategies: Vec<Strategy>,
    pub accounts: BTreeMap<Strategy, Account>,
    pub planner: Option<Box<dyn Planner>>,
    pub ledger: Ledger,
    /// Trials that stalled as no known hang does, and must be run again at full length.
    retries: VecDeque<Task>,
    running: usize,
    is_examining: bool,
    /// The workers that keep a process with the libraries loaded.
    loaded: BTreeSet<usize>,
    /// When the attempt to force the faults ends. Set as the search ends.
    forcing_until: Option<Instant>,
    pub may_fork: bool,
    /// How many trials may run at once.
    pub jobs: usize,
    is_aborted: bool,
    /// The timeline of one trial that passed.
    pub sample: Option<Vec<Span>>,
    /// Whether any trial handed the profiler two tables at once.
    pub has_overlapped: bool,
}

fn planner(baseline: &Baseline, settings: &Settings) -> Option<Box<dyn Planner>> {
    let (profile, manifest) = (&baseline.profile, &baseline.outcome.manifest);
    match profile.scenario.subject() {
        _ if !baseline.traced => None,
        Subject::Race => Some(Box::new(RacePlanner::new(
            profile,
            manifest,
            settings.seed,
            settings.shard,
        ))),
        // A command that fails every time needs no hold to bring that about.
        Subject::Command(_) => Some(Box::new(ProgramPlanner::new(
            baseline.usual_pass()?,
            &baseline.outcome.record.history,
            settings,
        ))),
    }
}

impl<'a> Board<'a> {
    pub fn new(baseline: &'a Baseline, settings: &'a Settings) -> Self {
        let is_race = baseline.profile.scenario.subject() == Subject::Race;
        let planner = planner(baseline, settings);
        let mut strategies = settings.strategies.clone();
        if planner.is_none() {
            strategies.retain(|&strategy| strategy != Strategy::Hold);
        }
        if !is_race {
            strategies.retain(|&strategy| strategy != Strategy::Crossed);
        }
        if strategies.is_empty() {
            strategies.push(Strategy::Lockstep);
        }
        let mut board = Self {
            baseline,
            settings,
            strategies,
            accounts: BTreeMap::new(),
            planner,
            ledger: Ledger::new(settings.keep_going),
            retries: VecDeque::new(),
            running: 0,
            is_examining: false,
            loaded: BTreeSet::new(),
            forcing_until: None,
            may_fork: is_race && !baseline.needs_watching,
            jobs: settings.jobs,
            is_aborted: false,
            sample: None,
            has_overlapped: false,
        };
        let mut how = Circumstances {
            was_alone: true,
            ..Circumstances::default()
        };
        if is_race {
            board
                .ledger
                .record(&baseline.schedule, &baseline.outcome, &how);
        }
        how.strategy = Some(Strategy::Lockstep);
        for (schedule, outcome) in &baseline.trials {
            board
                .accounts
                .entry(Strategy::Lockstep)
                .or_default()
                .finished += 1;
            board.ledger.record(schedule, outcome, &how);
        }
        board
    }

    fn finished(&self) -> u64 {
        self.accounts.values().map(|account| account.finished).sum()
    }

    /// How far past the end of the budget it is.
    fn overtime(&self) -> Option<Duration> {
        self.baseline
            .started
            .elapsed()
            .checked_sub(self.settings.time?)
    }

    /// Whether more faults would be of any use.
    fn wants_faults(&self) -> bool {
        let is_race = self.baseline.profile.scenario.subject() == Subject::Race;
        let fails_alone = is_race && !self.baseline.outcome.findings.is_empty();
        !fails_alone && (self.settings.keep_going || self.ledger.faults().next().is_none())
    }

    /// At least one trial always finishes.
    fn is_searching(&self) -> bool {
        let is_done = self.settings.until_complete
            && self
                .planner
                .as_ref()
                .is_some_and(|planner| planner.has_done_its_duty());
        let goes_on = self.overtime().is_none() && !is_done;
        self.wants_faults() && (goes_on || self.finished() == 0)
    }

    fn wants_holds(&self) -> bool {
        let is_in_time = self
            .forcing_until
            .is_none_or(|deadline| Instant::now() < deadline);
        is_in_time && self.planner.is_some() && self.ledger.has_unsettled_fault()
    }

    /// `quiet` is how long the trial has gone without progress.
    pub fn cuts_off(&self, task: &Task, quiet: Duration) -> bool {
        if self.is_aborted || interrupt::requested() {
            return true;
        }
        if self.is_searching() || task.strategy == Strategy::Hold && self.wants_holds() {
            return false;
        }
        // A trial that may have hung is followed to a verdict, however late it is.
        let suspicious = self.baseline.outcome.suspicious_stall();
        let is_lively = quiet < suspicious / 2;
        let grace = suspicious.min(GRACE.max(self.baseline.outcome.elapsed * 2));
        !self.wants_faults() || is_lively && self.overtime() > Some(grace)
    }

    /// `is_loaded` says whether the worker keeps a process with the libraries loaded.
    pub fn next_for(&mut self, worker: usize, is_loaded: bool) -> Next {
        let is_spare = worker >= self.jobs;
        self.loaded.remove(&worker);
        if is_loaded {
            self.loaded.insert(worker);
        }
        let next = if is_spare { Next::Stop } else { self.next() };
        let is_in_the_way = self.ledger.has_lead() || self.overtime().is_some();
        match next {
            Next::Wait if is_loaded && is_in_the_way => Next::Unload,
            Next::Stop if is_loaded => Next::Unload,
            Next::Run(task) => {
                self.loaded.insert(worker);
                Next::Run(task)
            }
            next => next,
        }
    }

    fn next(&mut self) -> Next {
        if self.is_aborted || interrupt::requested() {
            return Next::Stop;
        }
        if self.is_examining || self.running >= self.jobs {
            return Next::Wait;
        }
        if self.ledger.has_lead() && (self.running > 0 || !self.loaded.is_empty()) {
            return Next::Wait;
        }
        if let Some(lead) = self.ledger.next_lead() {
            self.is_examining = true;
            return Next::Examine(Box::new(lead), Instant::now() + self.settings.extra_time);
        }
        if let Some(task) = self.retries.pop_front() {
            return self.start(task);
        }
        let has_holds = self
            .planner
            .as_ref()
            .is_some_and(|planner| !planner.is_spent());
        let trials = self.finished() + self.running as u64;
        let has_trials = self.settings.trials.is_none_or(|limit| trials < limit);
        let has_work = has_holds || self.strategies != [Strategy::Hold];
        let is_last_running = self.overtime().is_some() && self.running > 0;
        if self.is_searching() && has_trials && has_work && !is_last_running {
            return self.next_of_search();
        }
        if self.wants_faults() && self.running > 0 {
            return Next::Wait;
        }
        let extra_time = self.settings.extra_time;
        self.forcing_until
            .get_or_insert_with(|| Instant::now() + extra_time);
        if self.wants_holds() && has_holds {
            return self.issue(Strategy::Hold).unwrap_or(Next::Wait);
        }
        if self.running > 0 {
            Next::Wait
        } else {
            Next::Stop
        }
    }

    /// Time is shared out, not trials.
    fn next_of_search(&mut self) -> Next {
        let usual = self.baseline.outcome.elapsed;
        let hold_share = if usual > SLOW_TRIAL || self.settings.until_complete {
            LARGE_HOLD_SHARE
        } else {
            HOLD_SHARE
        };
        let mut strategies = self.strategies.clone();
        if self.owes_holds() && self.is_slow_command() {
            // Runs that wait for luck would only slow down the survey that all holds wait for.
            strategies = vec![Strategy::Hold];
        }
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
        let next = strategies
            .into_iter()
            .find_map(|strategy| self.issue(strategy));
        next.unwrap_or(Next::Wait)
    }

    /// Whether the search has holds to try that a complete one includes.
    fn owes_holds(&self) -> bool {
        self.strategies.contains(&Strategy::Hold)
            && (self.planner.as_ref()).is_some_and(|planner| !planner.has_done_its_duty())
    }

    fn issue(&mut self, strategy: Strategy) -> Option<Next> {
        let (profile, seed) = (&self.baseline.profile, self.settings.seed);
        // What no hold can force may come only untraced. Such runs show less, so they come last.
        let tries_untraced = self.baseline.can_repeat_untraced() && !self.owes_holds();
        let account = self.accounts.entry(strategy).or_default();
        let index = self.settings.shard.nth(account.issued);
        let (mut survey, mut assignment) = (None, None);
        let schedule = match strategy {
            Strategy::Lockstep if tries_untraced => Schedule::free(account.issued % 2 == 1),
            Strategy::Lockstep => lockstep::schedule(profile, seed, index),
            Strategy::Crossed => crossed::schedule(profile, seed, index),
            Strategy::Hold => {
                let planned = self.planner.as_mut()?.next()?;
                (survey, assignment) = (planned.survey, Some(planned.number));
                planned.schedule
            }
        };
        // A fault may show only in the process that loaded the libraries.
        let is_first = strategy == Strategy::Lockstep && account.issued == 0;
        account.issued += 1;
        let mut stall = self.baseline.stall_rules();
        if let Some(hang) = self
            .ledger
            .faults()
            .find(|fault| fault.outcome.fate.is_timeout())
        {
            stall.shortened = Some(hang.outcome.suspicious_stall());
        }
        Some(self.start(Task {
            fresh: !self.may_fork || is_first || schedule.moves_variables(),
            schedule,
            stall,
            strategy,
            survey,
            assignment,
            is_alone: false,
        }))
    }

    fn start(&mut self, mut task: Task) -> Next {
        task.is_alone = self.jobs == 1;
        self.running += 1;
        self.accounts.entry(task.strategy).or_default().running += 1;
        Next::Run(Box::new(task))
    }

    pub fn record(&mut self, mut task: Task, outcome: Outcome) {
        let (is_survey, outcome) = (task.survey.is_some(), Arc::new(outcome));
        self.running -= 1;
        self.accounts.entry(task.strategy).or_default().running -= 1;
        let is_known = outcome
            .findings
            .iter()
            .any(|finding| self.ledger.knows(&finding.id));
        if outcome.fate.is_timeout() && !is_known && task.stall.shortened.take().is_some() {
            return self.retries.push_back(task);
        }
        let account = self.accounts.entry(task.strategy).or_default();
        account.spent += outcome.elapsed;
        if let (Some(planner), Some(number)) = (&mut self.planner, task.assignment) {
            planner.record(number, &outcome);
        }
        self.ledger.reads_own_code |= outcome.trace.reads_own_code;
        if outcome.fate == Fate::CutOff {
            return;
        }
        account.finished += 1;
        self.has_overlapped |= checks::registrations_overlapped(&outcome.record);
        if outcome.findings.is_empty() {
            if !is_survey {
                self.sample
                    .get_or_insert_with(|| outcome.timeline(&task.schedule));
            }
            return;
        }
        let how = Circumstances {
            strategy: Some(task.strategy),
            was_forked: !task.fresh,
            was_alone: task.is_alone,
            survey: task.survey,
        };
        self.ledger.record(&task.schedule, &outcome, &how);
    }

    /// Takes the ruling on a lead. Gives the example if it is now its fault's best.
    pub fn rule(&mut self, id: &str, was_alone: bool, ruling: Ruling) -> Option<Example> {
        self.is_examining = false;
        if matches!(ruling, Ruling::ForkingBreaksIt) {
            self.stop_forking();
        }
        let best = self.ledger.rule(id, was_alone, ruling);
        if self.ledger.has_doubts() {
            self.jobs = 1;
        }
        if self.ledger.has_settled_fault() && !self.settings.keep_going {
            let soon = Instant::now() + GRACE;
            self.forcing_until = Some(self.forcing_until.map_or(soon, |until| until.min(soon)));
        }
        best
    }

    /// Forked trials fail where new processes do not, so nothing that they showed counts.
    fn stop_forking(&mut self) {
        self.may_fork = false;
        self.forcing_until = None;
        self.retries.clear();
        for account in self.accounts.values_mut() {
            account.finished = 0;
        }
        self.planner = planner(self.baseline, self.settings);
    }

    fn is_slow_command(&self) -> bool {
        self.baseline.usual_pass() > Some(SLOW_COMMAND) && self.baseline.schedule.is_of_command()
    }

    /// How many trials may look for a cause side by side. Quick ones are surer alone.
    pub fn width(&self) -> usize {
        if self.is_slow_command() { self.jobs } else { 1 }
    }

    pub fn chart(&self) -> Chart {
        let planner = self.planner.as_ref();
        planner.map(|planner| planner.chart()).unwrap_or_default()
    }

    pub fn abort(&mut self) {
        self.is_aborted = true;
    }

    pub fn progress(&self) -> Progress {
        let elapsed = self.baseline.started.elapsed();
        let of_time = self
            .settings
            .time
            .map(|time| elapsed.div_duration_f64(time));
        let of_trials = self
            .settings
            .trials
            .map(|limit| self.finished() as f64 / limit as f64);
        Progress {
            trials: self.finished(),
            faults: self.ledger.faults().count(),
            share: of_time
                .unwrap_or(0.0)
                .max(of_trials.unwrap_or(0.0))
                .min(1.0),
            is_forcing: self.forcing_until.is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::Kind;
    use crate::hunt::Profile;
    use crate::workers::Shard;

    fn baseline() -> Baseline {
        Baseline {
            needs_watching: false,
            started: Instant::now(),
            profile: Profile::example(),
            schedule: Schedule::default(),
            outcome: Arc::new(Outcome::example(None)),
            trials: Vec::new(),
            dropped: Vec::new(),
            traced: false,
            notes: Vec::new(),
            variables: Default::default(),
        }
    }

    fn settings() -> Settings {
        Settings {
            time: None,
            trials: Some(4),
            extra_time: Duration::from_secs(600),
            seed: 1,
            jobs: 2,
            strategies: vec![Strategy::Lockstep],
            keep_going: false,
            until_complete: false,
            shard: Shard::WHOLE,
            only: Vec::new(),
        }
    }

    fn task(board: &mut Board) -> Task {
        match board.next() {
            Next::Run(task) => *task,
            _ => panic!("no trial is issued"),
        }
    }

    #[test]
    fn a_lead_is_examined_alone_and_a_doubt_leaves_one_job() {
        let (baseline, settings) = (baseline(), settings());
        let mut board = Board::new(&baseline, &settings);
        let (first, second) = (task(&mut board), task(&mut board));
        board.record(first, Outcome::example(Some(Kind::WrongResult)));
        assert!(matches!(board.next(), Next::Wait));
        board.record(second, Outcome::example(None));
        let Next::Examine(lead, _) = board.next() else {
            panic!("the lead is not examined");
        };
        assert!(!lead.was_alone && matches!(board.next(), Next::Wait));

        board.rule(&lead.example.finding.id, false, Ruling::NotRepeated);
        for _ in 0..2 {
            let alone = task(&mut board);
            assert!(alone.is_alone && matches!(board.next(), Next::Wait));
            board.record(alone, Outcome::example(None));
        }
        assert!(matches!(board.next(), Next::Stop));
    }

    #[test]
    fn after_the_budget_only_a_stalled_trial_is_followed() {
        let (mut baseline, mut settings) = (baseline(), settings());
        baseline.started -= Duration::from_secs(5);
        settings.time = Some(Duration::from_secs(1));
        let mut board = Board::new(&baseline, &settings);
        let first = task(&mut board);
        assert!(!board.cuts_off(&first, Duration::ZERO));
        board
            .accounts
            .entry(Strategy::Lockstep)
            .or_default()
            .finished = 1;
        assert!(board.cuts_off(&first, Duration::ZERO));
        assert!(!board.cuts_off(&first, Duration::from_secs(2)));
    }
}
