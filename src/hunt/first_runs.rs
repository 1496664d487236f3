//! The first runs of a hunt: what the subject does when nothing interferes with it.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::budget::Budget;
use super::profile::Profile;
use super::saved_variables;
use super::settings::{Settings, Strategy};
use crate::checks::Fate;
use crate::finding::Kind;
use crate::note::Note;
use crate::replay::{self, Rebuilt};
use crate::report::DroppedOrder;
use crate::scenario::{Scenario, Schedule, Subject};
use crate::supervise::{
    ForkPoint, Job, Libraries, Manner, Outcome, Runner, Scope, Site, StallRules,
};
use crate::tracee::tracing_refused;
use crate::{interrupt, workers};

const MOST_ORDERS: usize = 24;
/// A command that fails this often in a row is taken to fail always.
const STEADY_FAILURES: usize = 4;
/// A race may be lost that often by luck, so a quick command is given more runs to pass in.
const STEADY_FAILURES_IF_QUICK: usize = 16;
const QUICK_RUN: Duration = Duration::from_millis(250);

pub struct FirstRuns {
    pub budget: Budget,
    pub profile: Profile,
    /// The calls with no two at once, and what came of that. A command has its first run here.
    pub schedule: Schedule,
    pub outcome: Arc<Outcome>,
    /// Runs that count as trials of the search, faults and all.
    pub trials: Vec<(Schedule, Arc<Outcome>)>,
    pub dropped: Vec<DroppedOrder>,
    pub traced: bool,
    /// Nothing has shown yet whether a command passes untraced too.
    pub owes_untraced_run: bool,
    /// Whether trials must be watched for their hand-overs to a profiler, which slows them.
    pub needs_watching: bool,
    pub notes: Vec<Note>,
    /// The functions to search first, in libraries that were built again after an earlier fault.
    pub suspects: Vec<Site>,
    /// Those that a trial looks up. They are learned only once there is a fault to save.
    pub variables: OnceLock<BTreeSet<String>>,
}

impl FirstRuns {
    pub fn take(scenario: &Scenario, settings: &Settings) -> Result<Self> {
        let budget = Budget {
            started: Instant::now(),
            time: settings.time,
        };
        let mut runner = Runner::new(scenario)?;
        let mut first_runs = match scenario.subject() {
            Subject::CallTest => Self::of_call_test(scenario.clone(), &mut runner)?,
            Subject::Command(_) => Self::of_command(scenario.clone(), &mut runner, budget)?,
        };
        ensure!(
            runner.traced
                || settings.strategies != [Strategy::Hold] && settings.choice.only.is_empty(),
            "--strategy hold and --in need ptrace, under which this fails with no hold too"
        );
        first_runs.budget = budget;
        first_runs.traced = runner.traced;
        let mut runs = first_runs.trials.iter().map(|(_, run)| run);
        first_runs.needs_watching =
            first_runs.outcome.needs_watching || runs.any(|run| run.needs_watching);
        first_runs.notes.extend(first_runs.outcome.notes());
        first_runs.find_changes(settings);
        if let Some(why) = tracing_refused() {
            first_runs.notes.push(Note::TracingRefused {
                why: why.to_string(),
            });
        }
        if scenario.subject() == Subject::CallTest && first_runs.outcome.findings.is_empty() {
            let keeps_order = first_runs.merge_stages_if_needed(&mut runner)?;
            if !keeps_order && settings.strategies != [Strategy::Lockstep] {
                first_runs.try_other_orders(settings, &mut runner)?;
            }
        }
        Ok(first_runs)
    }

    pub(super) fn new(
        scenario: Scenario,
        schedule: Schedule,
        outcome: Arc<Outcome>,
    ) -> Result<Self> {
        ensure!(outcome.fate != Fate::CutOff, interrupt::Interrupted);
        if let Some(missing) = outcome.missing_tool.clone() {
            return Err(missing.into());
        }
        let calls = outcome.record.finished_calls();
        let times = calls.map(|call| call.nanoseconds());
        let profile = Profile {
            orders: vec![scenario.given_order()],
            fewest_threads: scenario.fewest_threads(),
            needs_all_threads: false,
            duration: Duration::from_nanos(times.sum()),
            scenario,
        };
        Ok(Self {
            budget: Budget {
                started: Instant::now(),
                time: None,
            },
            profile,
            schedule,
            outcome,
            trials: Vec::new(),
            dropped: Vec::new(),
            traced: false,
            owes_untraced_run: false,
            needs_watching: false,
            notes: Vec::new(),
            suspects: Vec::new(),
            variables: OnceLock::new(),
        })
    }

    fn of_command(scenario: Scenario, runner: &mut Runner, budget: Budget) -> Result<Self> {
        let calibration = runner.calibrate(budget.last_trial_ends())?;
        let mut runs = calibration.runs;
        let mut notes = Vec::new();
        match calibration.traced_pass {
            // Tracing may only have kept the threads apart, and holds can bring them together.
            Some(pass) => {
                runner.traced = true;
                runs.insert(0, pass);
            }
            None => notes.extend(calibration.note),
        }
        if runs.iter().all(|run| run.findings.is_empty()) {
            runs.extend(runner.check_command_loads(&mut notes)?);
        }
        while runs.len() < failures_needed(&runs)
            && !budget.is_spent()
            && runs.iter().all(|run| !run.findings.is_empty())
        {
            let again = runner.run(Job {
                stall: runs[0].stall_rules_after(),
                ..Job::new(&Schedule::default())
            })?;
            if again.fate == Fate::CutOff {
                break;
            }
            runs.push(again);
        }
        // A program that listens may also hang by a race, and then some run passes.
        if !runs[0].was_idle_server || runs.iter().all(|run| run.was_idle_server) {
            runs[0].require_use_of_server(&scenario)?;
        }
        let runs: Vec<Arc<Outcome>> = runs.into_iter().map(Arc::new).collect();
        let mut first_runs = Self::new(scenario, Schedule::default(), runs[0].clone())?;
        first_runs.trials = runs
            .into_iter()
            .map(|run| (Schedule::free(runner.traced && !run.was_traced), run))
            .collect();
        first_runs.notes = notes;
        first_runs.owes_untraced_run = calibration.owes_untraced_run;
        first_runs.profile.duration = first_runs.usual_pass().unwrap_or_default();
        Ok(first_runs)
    }

    fn of_call_test(mut scenario: Scenario, runner: &mut Runner) -> Result<Self> {
        let mut schedule = Schedule::solo(scenario.given_order());
        let mut outcome = runner.run(Job::new(&schedule))?;
        if runner.tracing_causes(&schedule, &outcome)? {
            runner.traced = false;
            let mut untraced = Self::of_call_test(scenario, runner)?;
            untraced.notes.push(Note::TracingChangesOutcome);
            return Ok(untraced);
        }
        // Groups of absent libraries would only multiply the orders.
        let groups = scenario.groups.len();
        let mut bound = outcome.manifest.steps.iter();
        scenario.groups.retain(|group| {
            let absent = bound
                .by_ref()
                .take(group.steps.len())
                .filter(|step| step.is_none());
            absent.count() < group.steps.len()
        });
        if scenario.groups.len() < groups {
            runner.switch_to(&scenario)?;
            if outcome.findings.is_empty() {
                schedule = Schedule::solo(scenario.given_order());
                outcome = runner.run(Job::new(&schedule))?;
            } else {
                schedule.lanes[0].groups = scenario.given_order();
            }
        }
        let solo = Self::new(scenario, schedule, Arc::new(outcome))?;
        let scenario = &solo.profile.scenario;
        let mut findings = solo.outcome.findings.iter();
        // Under --during threads meet only once, so nothing but a check can count on all of them.
        let may_need_all = scenario.during.is_none()
            || scenario.has_fixed_check() && findings.all(|found| found.kind == Kind::WrongResult);
        if solo.outcome.findings.is_empty() || scenario.threads == 1 || !may_need_all {
            return Ok(solo);
        }
        Ok(solo.with_all_threads(runner)?.unwrap_or(solo))
    }

    /// One thread is not the scenario if, say, a later stage counts what all of them did. Gives the
    /// first runs with all of them if that passes where one thread steadily fails.
    fn with_all_threads(&self, runner: &mut Runner) -> Result<Option<Self>> {
        let scenario = &self.profile.scenario;
        let together = Schedule::lockstep(scenario, scenario.threads);
        let mut in_turn = together.clone();
        in_turn.turns = runner.traced.then(|| self.profile.turns(0));
        let stall = self.outcome.stall_rules_after();
        let mut run = |schedule: &Schedule| {
            runner.run(Job {
                manner: &Manner::Brisk(Vec::new()),
                stall,
                ..Job::new(schedule)
            })
        };
        for schedule in [in_turn, together] {
            let outcome = run(&schedule)?;
            if outcome.findings.is_empty() && outcome.fate != Fate::CutOff {
                if run(&self.schedule)?.findings.is_empty() {
                    return Ok(None);
                }
                let mut first_runs = Self::new(scenario.clone(), schedule, Arc::new(outcome))?;
                first_runs.profile.fewest_threads = scenario.threads;
                first_runs.profile.needs_all_threads = true;
                first_runs.notes.push(Note::NeedsAllThreads {
                    threads: scenario.threads,
                    alone: self.outcome.findings[0].summary.clone(),
                });
                return Ok(Some(first_runs));
            }
        }
        Ok(None)
    }

    /// A lock that one stage takes and the next gives back deadlocks on the barrier between them,
    /// in every run. Such a scenario is hunted as one stage. Says whether it is one.
    fn merge_stages_if_needed(&mut self, runner: &mut Runner) -> Result<bool> {
        let scenario = &mut self.profile.scenario;
        if scenario.threads == 1 || scenario.groups.iter().map(|group| group.stage).all_equal() {
            return Ok(false);
        }
        let schedule = Schedule::lockstep(scenario, scenario.threads);
        let mut stall = StallRules::FIRST_RUN;
        for _ in 0..2 {
            let outcome = runner.run(Job {
                stall,
                ..Job::new(&schedule)
            })?;
            if !outcome.record.stage_lifted || !outcome.findings.is_empty() {
                if outcome.fate != Fate::CutOff {
                    self.trials.push((schedule, Arc::new(outcome)));
                }
                return Ok(false);
            }
            stall.shortened = Some(self.outcome.suspicious_stall());
        }
        scenario.groups.sort_by_key(|group| group.stage);
        for group in &mut scenario.groups {
            group.stage = 0;
        }
        runner.switch_to(scenario)?;
        self.profile.orders = vec![scenario.given_order()];
        self.schedule = self.profile.serial(&self.profile.orders[0], runner.traced);
        self.outcome = Arc::new(runner.run(Job::new(&self.schedule))?);
        self.notes.push(Note::StagesMerged);
        Ok(true)
    }

    fn find_changes(&mut self, settings: &Settings) {
        let modules = self.outcome.record.history.modules();
        for Rebuilt {
            module,
            changed,
            functions,
        } in modules.filter_map(|module| replay::rebuilt(module, &settings.earlier_holds))
        {
            let library = module.name();
            self.notes.push(Note::ChangesFirst { library, changed });
            self.suspects.extend(functions);
        }
    }

    pub fn runner(&self) -> Result<Runner> {
        let mut runner = Runner::new(&self.profile.scenario)?;
        runner.traced = self.traced;
        runner.watches_hand_overs = self.needs_watching;
        runner.fork_point = self.fork_point();
        Ok(runner)
    }

    /// Where a command can be forked, if that saves enough of a run.
    pub fn fork_point(&self) -> Option<ForkPoint> {
        let is_worth_it = |point: &ForkPoint| point.after > QUICK_RUN.max(self.outcome.elapsed / 3);
        self.outcome.fork_point.filter(is_worth_it)
    }

    /// Untraced, a child's crash would look like a pass, and a daemon would outlive the trial.
    pub fn can_repeat_untraced(&self) -> bool {
        let has_children = self.trials.iter().any(|(_, run)| run.has_children);
        self.schedule.is_of_command() && self.traced && !has_children
    }

    /// How long a command takes when it passes, or only loses a race to register; `None` if it never
    /// has. Its first run is often slow.
    pub fn usual_pass(&self) -> Option<Duration> {
        let passes = self.trials.iter().filter(|(_, run)| {
            run.findings
                .iter()
                .all(|finding| run.is_refused_overlap(finding))
        });
        passes.map(|(_, run)| run.elapsed).min()
    }

    /// The scenario with the inherited variables that it needs, and the names of those withheld.
    pub fn scenario_to_save(&self) -> (Scenario, Vec<String>) {
        let looked_up = self.variables.get().cloned().unwrap_or_default();
        saved_variables::with_needed_variables(&self.profile.scenario, &looked_up)
    }

    /// What is recorded at first.
    pub fn scope(&self, settings: &Settings) -> Scope {
        let steps = self.outcome.manifest.steps.iter().flatten();
        let libraries = match self.schedule.is_of_command() {
            true => Libraries::OfProgram(Vec::new()),
            false => Libraries::OfCallTest(steps.map(|step| step.file.clone()).collect()),
        };
        Scope::new(settings.choice.clone(), libraries)
    }

    pub fn stall_rules(&self) -> StallRules {
        StallRules {
            shortened: None,
            may_be_slow: self.outcome.longest_quiet > self.profile.scenario.timeout / 10,
            lifts_stages: false,
        }
    }

    fn try_other_orders(&mut self, settings: &Settings, runner: &mut Runner) -> Result<()> {
        let orders = other_orders(&self.profile.scenario);
        // The search proper must get most of the budget, even from a slow library.
        let is_late = || {
            settings
                .time
                .is_some_and(|time| self.budget.started.elapsed() > time / 2)
        };
        let cut_off = |_: Duration| is_late() || interrupt::requested();
        let try_order = |runner: &mut Runner, order: &Vec<usize>| {
            if cut_off(Duration::ZERO) {
                return Ok(None);
            }
            let schedule = self.profile.serial(order, self.traced);
            let outcome = runner.run(Job {
                cut_off: &cut_off,
                ..Job::new(&schedule)
            })?;
            Ok(Some(outcome).filter(|outcome| outcome.fate != Fate::CutOff))
        };
        let mut results = workers::map(&orders, settings.jobs, || self.runner(), try_order)?;
        for (order, outcome) in orders.iter().zip(&mut results) {
            // It may only have collided with the order that ran beside it.
            if outcome
                .as_ref()
                .is_some_and(|outcome| !outcome.findings.is_empty())
            {
                *outcome = try_order(runner, order)?;
            }
        }

        let untried = results.iter().filter(|result| result.is_none()).count();
        if untried > 0 {
            self.notes.push(Note::OrdersUntried { count: untried });
        }
        for (order, outcome) in orders.into_iter().zip(results) {
            let Some(outcome) = outcome else {
                continue;
            };
            match outcome.findings.first().cloned() {
                None => self.profile.orders.push(order),
                // Calls may need each other, but no order of them excuses a lost table.
                Some(finding) if finding.kind.is_of_registration() => {
                    self.trials
                        .push((self.profile.serial(&order, self.traced), Arc::new(outcome)));
                    self.profile.orders.push(order);
                }
                Some(finding) => {
                    let groups = order
                        .iter()
                        .map(|&group| &self.profile.scenario.groups[group]);
                    let steps = groups.flat_map(|group| &group.steps);
                    self.dropped.push(DroppedOrder {
                        calls: steps.map(|step| step.call.clone()).collect(),
                        reason: finding.summary,
                    });
                }
            }
        }
        Ok(())
    }
}

fn failures_needed(runs: &[Outcome]) -> usize {
    if runs.iter().any(|run| run.elapsed < QUICK_RUN) {
        STEADY_FAILURES_IF_QUICK
    } else {
        STEADY_FAILURES
    }
}

/// The rotations, which put each group first once, and then other permutations within the stages.
fn other_orders(scenario: &Scenario) -> Vec<Vec<usize>> {
    let given = scenario.given_order();
    let rotations = (0..given.len()).map(|places| scenario.rotated_order(places));
    let stages = given.chunk_by(|&a, &b| scenario.groups[a].stage == scenario.groups[b].stage);
    let of_stage = |stage: &[usize]| {
        let permutations = stage.iter().copied().permutations(stage.len());
        permutations.take(MOST_ORDERS).collect_vec()
    };
    let permutations = stages.map(of_stage).multi_cartesian_product();
    rotations
        .chain(permutations.map(|stages| stages.concat()))
        .unique()
        .take(MOST_ORDERS)
        .skip(1)
        .collect()
}
