//! The loop of a hunt: hands trials to the workers and failures to the judge, and knows when to stop.
//!
//! All planning happens on this thread, so no tracer ever waits for it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam::channel::{self, Receiver, Sender, select};

use super::budget::{Allowance, Budget};
use super::example::Example;
use super::failures::Failures;
use super::first_runs::FirstRuns;
use super::judge::{Background, FailedTrial, JudgeMessage, Judgement, time_for_replays};
use super::plan::Planner;
use super::pool::{Done, Pool};
use super::settings::{Settings, Strategy};
use super::state::State;
use super::strategies::{Forking, Strategies, StrategyTrial};
use super::trial::{Lab, Trial};
use crate::checks::{self, Fate};
use crate::finding::Span;
use crate::interrupt::{self, Interrupted};
use crate::journal::now;
use crate::known::{Likeness, is_same_fault};
use crate::report::{FaultRow, Reason};
use crate::supervise::Outcome;
use crate::workers::lock;

const PROGRESS_TICK: Duration = Duration::from_millis(100);
/// The search pauses while this many failures wait for the judge.
const MOST_WAITING: usize = 4;
/// Once all that is owed has been tried, how much longer to look for holds that force a fault.
const GRACE: Duration = Duration::from_secs(2);

/// What a hunt tells its caller while it runs.
pub enum News<'a> {
    Progress(Progress),
    /// A fault has a schedule that brings it back, or a better one.
    Replayable(&'a FirstRuns, &'a Example),
}

#[derive(Debug, Clone, Copy)]
pub struct Progress {
    pub trials: u64,
    pub faults: usize,
    /// The part of the budget that is used, from 0 to 1.
    pub share: f64,
    pub stage: HuntStage,
}

#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum HuntStage {
    #[error("making the first runs")]
    FirstRuns,
    #[error("recording what the threads touch")]
    Recording,
    #[error("forcing conflicts, {0} orders left")]
    Forcing(usize),
    #[error("trying further orders")]
    Spare,
    #[error("explaining a failure")]
    Judging,
}

/// The two ways between the search and the judge's thread.
pub struct JudgeChannels {
    pub failed_trials: Sender<(FailedTrial, Allowance)>,
    pub messages: Receiver<JudgeMessage>,
}

pub struct Search<'a> {
    pub first_runs: &'a FirstRuns,
    pub settings: &'a Settings,
    pub budget: Budget,
    pool: &'a Pool<'a>,
    pub strategies: Strategies<'a>,
    pub failures: Failures,
    running: BTreeMap<u64, StrategyTrial>,
    handed_out: u64,
    replies: (Sender<Done>, Receiver<Done>),
    /// The failure that is with the judge.
    judged: Option<FailedTrial>,
    /// The judge has its cause, and needs only the replays.
    has_cause: bool,
    /// When the search for a better schedule of a known fault ends.
    forcing_ends: Option<Instant>,
    /// When the latest hang without proof was seen.
    last_time_out: Instant,
    pub background: &'a Mutex<Background>,
    pub state: Option<State>,
    /// The faults of the baseline that have shown again.
    pub known: Vec<FaultRow>,
    /// Whether a failure may or may not have been one of those.
    pub has_doubtful_failure: bool,
    /// The timeline of one trial that passed.
    pub sample: Option<Vec<Span>>,
    /// Whether any trial handed the profiler two tables at once.
    pub has_overlapped: bool,
}

impl<'a> Search<'a> {
    pub fn new(
        first_runs: &'a FirstRuns,
        settings: &'a Settings,
        pool: &'a Pool<'a>,
        background: &'a Mutex<Background>,
    ) -> Result<Self> {
        let mut failures = Failures::new(settings.keep_going, settings.known.clone());
        if !first_runs.schedule.is_of_command() {
            failures.record(
                &Trial::new(first_runs.schedule.clone()),
                &first_runs.outcome,
                None,
                true,
            );
        }
        for (schedule, outcome) in &first_runs.trials {
            failures.record(
                &Trial::new(schedule.clone()),
                outcome,
                Some(Strategy::Lockstep),
                true,
            );
        }
        let mut strategies = Strategies::new(first_runs, settings);
        let state = settings.state.as_ref().map(State::open).transpose()?;
        if let Some((planner, state)) = strategies.planner.as_mut().zip(state.as_ref()) {
            planner.memory.known = state.earlier.orders.clone();
            strategies.rests_on_copies = state.earlier.rests_on_copies;
            if state.earlier.has_begun_anew {
                strategies.forking = Forking::Over;
            }
        }
        Ok(Self {
            first_runs,
            settings,
            budget: first_runs.budget,
            pool,
            strategies,
            state,
            failures,
            running: BTreeMap::new(),
            handed_out: 0,
            replies: channel::unbounded(),
            judged: None,
            has_cause: false,
            forcing_ends: None,
            last_time_out: if first_runs.outcome.fate.is_timeout() {
                Instant::now()
            } else {
                first_runs.budget.started
            },
            background,
            known: Vec::new(),
            has_doubtful_failure: false,
            sample: None,
            has_overlapped: false,
        })
    }

    pub fn run(&mut self, judge: &JudgeChannels, on_news: &mut dyn FnMut(News)) -> Result<()> {
        let ticks = channel::tick(PROGRESS_TICK);
        loop {
            self.pool.check()?;
            if !interrupt::requested() {
                self.hand_out(judge);
            }
            if self.running.is_empty() && self.judged.is_none() {
                return Ok(());
            }
            select! {
                recv(self.replies.1) -> done => self.on_trial(done?)?,
                recv(judge.messages) -> message => self.on_message(message?, on_news)?,
                recv(ticks) -> _ => on_news(News::Progress(self.progress())),
            }
        }
    }

    pub fn allowance(&self) -> Allowance {
        let failed = self
            .judged
            .iter()
            .map(|failed_trial| failed_trial.example.outcome.elapsed);
        let run = failed.fold(self.first_runs.outcome.elapsed, Duration::max);
        self.budget
            .allowance(self.last_time_out, time_for_replays(run, self.pool.width()))
    }

    fn update_background(&self, outcome: &Outcome) {
        let mut background = lock(self.background);
        background.reads_own_code |= outcome.trace.reads_own_code;
        if let Some(planner) = &self.strategies.planner {
            background.scope = planner.scope.unwatched();
            background.large_recording = planner.large_recording.clone();
        }
    }

    /// A slow command has time for only one judgement, whose first run has to wait for the trials
    /// that are under way anyway. One of those may fail in a more telling way.
    fn is_gathering_failures(&self) -> bool {
        let is_recent = |since: u64| {
            Duration::from_nanos(now().saturating_sub(since)) < self.first_runs.outcome.elapsed
        };
        self.first_runs.profile.is_slow_command()
            && self.failures.waiting_since().is_some_and(is_recent)
            && self
                .running
                .values()
                .any(|task| task.trial.recording().is_none())
    }

    fn hand_out(&mut self, judge: &JudgeChannels) {
        if self.judged.is_none() {
            if self.is_gathering_failures() {
                return;
            }
            let planner = self.strategies.planner.as_ref();
            let recording = planner.and_then(|planner| planner.large_recording.as_ref());
            let trace = recording.map(|recording| &recording.trace);
            self.judged = self.failures.next_to_judge(self.budget.is_spent(), trace);
            if let Some(failed_trial) = &self.judged {
                // If the judge's thread is gone, the next look at its messages says so.
                let _ = judge
                    .failed_trials
                    .send((failed_trial.clone(), self.allowance()));
            }
        }
        if self.is_done_with_copies() {
            self.strategies.put_copies_aside();
            self.start_over();
        }
        let is_forcing = self.is_forcing();
        self.pool
            .set_search_over(!self.wants_faults() && !is_forcing);
        let room = self.room();
        while self.running.len() < room && self.failures.waiting() < MOST_WAITING {
            let task = match self.is_searching() {
                true => self.strategies.next(),
                false if is_forcing => self.strategies.next_of(Strategy::Hold),
                false => None,
            };
            match task {
                Some(task) => self.start(task),
                None => break,
            }
        }
    }

    fn is_done_with_copies(&self) -> bool {
        self.strategies.rests_on_copies
            && !self.strategies.has_open_obligations()
            && self.judged.is_none()
            && self.wants_faults()
    }

    /// How many trials the search may have under way.
    fn room(&self) -> usize {
        let workers = self.pool.width();
        match self.judged {
            // Each has its next trial ready when it needs one.
            None => workers + workers / 2,
            // The hunt will most likely end with these replays, which a long trial would hold up.
            Some(_) if self.has_cause && !self.settings.keep_going => 0,
            Some(_) => workers / 2,
        }
    }

    fn start(&mut self, mut task: StrategyTrial) {
        // A hang lasts through the whole time-out only once.
        let outcomes = self.failures.faults().map(|fault| &fault.best.outcome);
        let hangs = outcomes.filter(|outcome| outcome.fate.is_timeout());
        task.trial.stall.shortened = hangs.map(|hang| hang.suspicious_stall()).max();
        // At least one trial always finishes.
        task.trial.deadline = self
            .budget
            .last_trial_ends()
            .filter(|_| self.strategies.finished() > 0);
        self.submit(task);
    }

    fn submit(&mut self, task: StrategyTrial) {
        self.handed_out += 1;
        self.pool
            .submit(self.handed_out, task.trial.clone(), &self.replies.0);
        self.running.insert(self.handed_out, task);
    }

    /// Whether more faults would be of any use.
    fn wants_faults(&self) -> bool {
        let fails_alone = !self.first_runs.schedule.is_of_command()
            && !self.first_runs.outcome.findings.is_empty();
        !fails_alone && (self.settings.keep_going || self.failures.faults().next().is_none())
    }

    fn is_searching(&self) -> bool {
        let (finished, running) = (self.strategies.finished(), self.running.len() as u64);
        let is_done = self.settings.until_complete
            && self.strategies.planner.is_some()
            && !self.strategies.has_open_obligations();
        let has_trials = self
            .settings
            .trials
            .is_none_or(|limit| finished + running < limit);
        self.wants_faults()
            && has_trials
            && (!self.budget.is_spent() && !is_done || finished + running == 0)
    }

    /// Whether holds are still tried for the sake of a fault that is known.
    fn is_forcing(&mut self) -> bool {
        if !self.failures.wants_better_example()
            || self.strategies.planner.is_none()
            || self.budget.is_spent()
        {
            return false;
        }
        let end = self
            .forcing_ends
            .get_or_insert_with(|| self.budget.forcing_ends());
        if !self.strategies.has_open_obligations() {
            let is_replayable = self.failures.faults().all(|fault| fault.best.is_reliable());
            *end = (*end).min(Instant::now() + if is_replayable { Duration::ZERO } else { GRACE });
        }
        Instant::now() < *end
    }

    fn on_trial(&mut self, done: Done) -> Result<()> {
        let Some(mut task) = self.running.remove(&done.number) else {
            return Ok(());
        };
        let outcome = match done.outcome {
            Err(error) if error.is::<Interrupted>() => return Ok(()),
            outcome => Arc::new(outcome?),
        };

        let is_known = outcome
            .findings
            .iter()
            .any(|finding| self.failures.knows(&finding.id));
        if outcome.fate.is_timeout() && !is_known && task.trial.stall.shortened.take().is_some() {
            // It has stalled as no known hang does, and must be run again at full length.
            self.submit(task);
            return Ok(());
        }
        self.strategies
            .note_end(task.strategy, outcome.elapsed, outcome.fate != Fate::CutOff);
        if let Some((planner, number)) = self.strategies.planner.as_mut().zip(task.number) {
            let is_copy = task.trial.is_forced_in_copy() && planner.has_open_obligations();
            planner.record(number, &outcome);
            let news = std::mem::take(&mut planner.memory.news);
            self.strategies.rests_on_copies |= is_copy;
            if let Some(state) = &mut self.state {
                state.check_files(&outcome.trace, &self.first_runs.profile.scenario)?;
                state.add(news, is_copy)?;
            }
        }
        if let Some(planner) = &mut self.strategies.planner {
            planner.focus_on(outcome.crashed_in());
        }
        if outcome.fate.is_timeout() && !is_known {
            self.last_time_out = Instant::now();
        }
        self.update_background(&outcome);
        self.has_overlapped |= checks::registrations_overlapped(&outcome.record)
            || outcome.has_overtaken_hand_over(&task.trial.schedule);
        if outcome.has_passed() && task.trial.recording().is_none() {
            self.sample
                .get_or_insert_with(|| outcome.timeline(&task.trial.schedule));
        }
        if !task.trial.fresh && self.strategies.forking == Forking::Harmful {
            return Ok(());
        }
        self.failures
            .record(&task.trial, &outcome, Some(task.strategy), done.was_alone);
        Ok(())
    }

    fn on_message(&mut self, message: JudgeMessage, on_news: &mut dyn FnMut(News)) -> Result<()> {
        let Some(failed_trial) = self.judged.take() else {
            return Ok(());
        };
        if !matches!(message, JudgeMessage::Last(_)) {
            self.judged = Some(failed_trial.clone());
        }
        self.has_cause = matches!(message, JudgeMessage::HasCause);
        match message {
            JudgeMessage::HasCause => {}
            JudgeMessage::Last(Ok(Judgement::OutOfTime(_)))
                if self.failures.is_like_known(&failed_trial) =>
            {
                self.has_doubtful_failure = true;
            }
            JudgeMessage::Last(Ok(Judgement::OutOfTime(_)))
                if self.failures.is_like_excused(&failed_trial) =>
            {
                self.failures.give_up_on_lookalike();
            }
            JudgeMessage::SoFar(example)
            | JudgeMessage::Last(Ok(Judgement::OutOfTime(example))) => {
                if self
                    .failures
                    .keep_for_now(&failed_trial, Example::clone(&example))
                {
                    on_news(News::Replayable(self.first_runs, &example));
                }
            }
            JudgeMessage::Last(Ok(Judgement::Fault(example))) => {
                if !self.sets_aside(&failed_trial, &example)
                    && self
                        .failures
                        .uphold(&failed_trial, Example::clone(&example))
                {
                    on_news(News::Replayable(self.first_runs, &example));
                }
            }
            JudgeMessage::Last(Ok(Judgement::Excused(excused))) => {
                log::debug!("excused: {}", excused.evidence);
                let reason = excused.reason;
                self.failures.excuse(&failed_trial, excused);
                self.avoid(reason);
            }
            JudgeMessage::Last(Err(error)) if error.is::<Interrupted>() => {
                self.failures.put_back(failed_trial)
            }
            JudgeMessage::Last(Err(error)) => return Err(error),
        }
        Ok(())
    }

    /// Goes on in a way that brings no more failures about for this reason, if there is one.
    fn avoid(&mut self, reason: Reason) {
        match (reason, &mut self.strategies.planner) {
            (Reason::Collision, _) => {
                self.pool.keep_one_worker();
                self.start_over();
            }
            (Reason::Forking, _) if self.strategies.forking == Forking::Allowed => {
                self.strategies.stop_forking();
                self.failures.forget_forked_trials();
                self.start_over();
            }
            (Reason::FollowingPython, Some(planner)) => planner.abandon_python(),
            _ => {}
        }
    }

    /// Whether the baseline has this fault, or may have.
    fn sets_aside(&mut self, failed_trial: &FailedTrial, example: &Example) -> bool {
        if self.settings.known.is_empty() {
            return false;
        }
        let row = example.row(&self.first_runs.profile.scenario);
        match self.settings.known.likeness(&row) {
            Likeness::New => return false,
            Likeness::Unsure if self.settings.is_strict => return false,
            Likeness::Unsure => self.has_doubtful_failure = true,
            Likeness::Known if self.known.iter().any(|seen| is_same_fault(seen, &row)) => {}
            Likeness::Known => self.known.push(row),
        }
        self.failures.set_aside(failed_trial);
        true
    }

    fn start_over(&mut self) {
        self.strategies.plan_anew();
        if let Some(state) = &mut self.state {
            state.begin_anew();
        }
        self.forcing_ends = None;
        for task in self.running.values_mut() {
            task.number = None;
        }
    }

    fn progress(&self) -> Progress {
        let (elapsed, trials) = (self.budget.started.elapsed(), self.strategies.finished());
        let of_time = self
            .settings
            .time
            .map_or(0.0, |time| elapsed.div_duration_f64(time));
        let of_trials = self
            .settings
            .trials
            .map_or(0.0, |limit| trials as f64 / limit as f64);
        Progress {
            trials,
            faults: self.failures.faults().count(),
            share: of_time.max(of_trials).min(1.0),
            stage: match self.strategies.planner.as_ref().map(Planner::open_orders) {
                _ if self.judged.is_some() => HuntStage::Judging,
                Some(open @ 1..) => HuntStage::Forcing(open),
                _ if self.strategies.has_open_obligations()
                    && self
                        .running
                        .values()
                        .any(|task| task.trial.recording().is_some()) =>
                {
                    HuntStage::Recording
                }
                _ => HuntStage::Spare,
            },
        }
    }
}
