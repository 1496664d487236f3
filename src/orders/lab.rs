//! Runs orders, and counts how often each fails.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::Result;
use itertools::Itertools;
use regtest_fwd::{OpenMode, Scope};

use super::{Order, Via};
use crate::checks::{self, Fate, ToolNeverLoaded, Witness};
use crate::explain;
use crate::finding::{Finding, Kind};
use crate::journal::Failure;
use crate::note::Note;
use crate::scenario::{Library, Scenario, Schedule};
use crate::supervise::{Job, Outcome, Runner, StallRules};
use crate::{interrupt, workers};

/// What stays the same in every order.
pub struct Setup {
    /// Without the libraries to permute.
    pub scenario: Scenario,
    pub libraries: Vec<String>,
    pub runs: u64,
    pub jobs: usize,
    pub traced: bool,
}

impl Setup {
    pub fn schedule(&self) -> Schedule {
        Schedule::lockstep(&self.scenario, self.scenario.threads)
    }

    pub fn scenario_for(&self, order: &Order, via: Via) -> Scenario {
        let mut scenario = self.scenario.clone();
        let paths = order.iter().map(|&index| self.libraries[index].clone());
        let scope = match via {
            Via::Preload => {
                return Scenario {
                    preload: scenario.preload.iter().cloned().chain(paths).collect(),
                    ..scenario
                };
            }
            Via::Local => Scope::Local,
            Via::Global => Scope::Global,
        };
        let now = scenario
            .libraries
            .iter()
            .any(|library| library.open.is_some_and(|mode| mode.now));
        for path in paths {
            scenario.add_library(Library {
                path: Some(path),
                open: Some(OpenMode { scope, now }),
                ..Library::default()
            });
        }
        scenario.libraries.rotate_right(order.len());
        scenario
    }
}

/// How well the probe saw a role, from worst to best.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Sight {
    #[default]
    Nothing,
    Callback,
    Registration,
}

impl Sight {
    fn of(witness: &Witness) -> Self {
        match (witness.witnessed, witness.registrations) {
            (false, _) => Self::Nothing,
            (true, 0) => Self::Callback,
            (true, _) => Self::Registration,
        }
    }
}

/// By role, each with the reason if it was not witnessed.
type Sights = BTreeMap<String, (Sight, Option<String>)>;

#[derive(Debug, Clone, Default)]
pub struct OrderTally {
    pub runs: u64,
    pub failures: u64,
    /// The id of its first finding.
    pub fault: Option<String>,
}

impl OrderTally {
    pub fn is_flaky(&self) -> bool {
        0 < self.failures && self.failures < self.runs
    }
}

enum OrderRun {
    Passed(Sights),
    Failed(String),
}

impl OrderRun {
    fn has_failed_with(&self, id: &str) -> bool {
        matches!(self, OrderRun::Failed(own) if own == id)
    }
}

#[derive(Default)]
pub enum ToolSighting {
    #[default]
    Unknown,
    Missing(ToolNeverLoaded),
    Loaded,
}

pub struct OrderLab<'a> {
    pub setup: &'a Setup,
    pub via: Via,
    on_run: &'a (dyn Fn(f64) + Sync),
    results: BTreeMap<Order, Vec<OrderRun>>,
    /// The best that the probe saw of each role in any order.
    best_sight: BTreeMap<String, Sight>,
    /// The first of each fault, by id.
    findings: Mutex<BTreeMap<String, Finding>>,
    /// One that passed, or failing that any, to say what was loaded.
    pub example: Mutex<Option<(Scenario, Outcome)>>,
    jobs: usize,
    /// A fault that came only while runs were made side by side.
    pub collision: Option<Note>,
    /// Why the tool did not load, until a run shows that it can.
    pub tool: Mutex<ToolSighting>,
}

impl<'a> OrderLab<'a> {
    /// `on_run` is told the share of a batch that is done.
    pub fn new(setup: &'a Setup, via: Via, on_run: &'a (dyn Fn(f64) + Sync)) -> Self {
        Self {
            setup,
            via,
            on_run,
            results: BTreeMap::new(),
            best_sight: BTreeMap::new(),
            findings: Mutex::default(),
            example: Mutex::default(),
            jobs: setup.jobs,
            collision: None,
            tool: Mutex::default(),
        }
    }

    pub fn runner(&self) -> Result<Runner> {
        let mut runner = Runner::new(&self.setup.scenario)?;
        runner.traced = self.setup.traced;
        Ok(runner)
    }

    /// Runs each order `runs` more times, and says how many of those failed for each.
    pub fn run(&mut self, orders: &[Order], runs: u64) -> Result<Vec<u64>> {
        let mut batch = self.run_batch(orders, runs)?;
        if let Some(doubtful) = self.unconfirmed_fault(&batch, runs)? {
            self.jobs = 1;
            batch = self.run_batch(orders, runs)?;
            let has_recurred = batch.iter().any(|(_, run)| run.has_failed_with(&doubtful));
            if !has_recurred && let Some(Finding { summary, .. }) = self.finding(&doubtful) {
                self.collision = Some(Note::TrialsCollide { summary });
            }
        }
        for (order, run) in batch {
            if let OrderRun::Passed(sight) = &run {
                for (role, &(level, _)) in sight {
                    let best = self.best_sight.entry(role.clone()).or_default();
                    *best = level.max(*best);
                }
            }
            self.results.entry(order).or_default().push(run);
        }
        let fresh_failures = |order: &Order| {
            let all = self.results.get(order).into_iter().flatten();
            let fresh = all.rev().take(runs as usize);
            fresh.filter(|run| self.fault_of(run).is_some()).count() as u64
        };
        Ok(orders.iter().map(fresh_failures).collect())
    }

    fn run_batch(&self, orders: &[Order], runs: u64) -> Result<Vec<(Order, OrderRun)>> {
        let each = orders
            .iter()
            .flat_map(|order| std::iter::repeat_n(order, runs as usize));
        let work: Vec<(usize, &Order)> = each.enumerate().collect();
        let run_one = |runner: &mut Runner, &(index, order): &(usize, &Order)| {
            (self.on_run)(index as f64 / work.len() as f64);
            if interrupt::requested() {
                return Ok(None);
            }
            Ok(self
                .run_once(runner, order)?
                .map(|run| (order.clone(), run)))
        };
        let results = workers::map(&work, self.jobs, || self.runner(), run_one)?;
        Ok(results.into_iter().flatten().collect())
    }

    /// A fault that an order had beside other runs, and does not have in `tries` runs alone.
    fn unconfirmed_fault(&self, batch: &[(Order, OrderRun)], tries: u64) -> Result<Option<String>> {
        if self.jobs == 1 {
            return Ok(None);
        }
        let failures = batch.iter().filter_map(|(order, run)| match run {
            OrderRun::Failed(id) => Some((order, id)),
            OrderRun::Passed(_) => None,
        });
        let mut runner = self.runner()?;
        'failures: for (order, id) in failures.unique() {
            for _ in 0..tries {
                match self.run_once(&mut runner, order)? {
                    None => return Ok(None),
                    Some(run) if run.has_failed_with(id) => continue 'failures,
                    Some(_) => {}
                }
            }
            return Ok(Some(id.clone()));
        }
        Ok(None)
    }

    fn run_once(&self, runner: &mut Runner, order: &Order) -> Result<Option<OrderRun>> {
        let (scenario, schedule) = (
            self.setup.scenario_for(order, self.via),
            self.setup.schedule(),
        );
        runner.switch_to(&scenario)?;
        let failed = |finding: &Finding, outcome: Option<&Outcome>| {
            if self.finding(&finding.id).is_none() {
                let explained = explained(&scenario, &schedule, finding, outcome)?;
                workers::lock(&self.findings)
                    .entry(finding.id.clone())
                    .or_insert(explained);
            }
            anyhow::Ok(Some(OrderRun::Failed(finding.id.clone())))
        };
        let outcome = match runner.run(Job::new(&schedule)) {
            Ok(outcome) if outcome.fate == Fate::CutOff => return Ok(None),
            Ok(outcome) => outcome,
            Err(error) => {
                let finding = error
                    .downcast_ref()
                    .and_then(Failure::as_finding)
                    .ok_or(error)?;
                return failed(&finding, None);
            }
        };
        let mut sighting = workers::lock(&self.tool);
        match (&*sighting, outcome.missing_tool.clone()) {
            _ if outcome.record.tools.required => *sighting = ToolSighting::Loaded,
            (ToolSighting::Unknown, Some(missing)) => *sighting = ToolSighting::Missing(missing),
            _ => {}
        }
        drop(sighting);
        let run = match outcome.findings.first() {
            Some(finding) => failed(finding, Some(&outcome))?,
            None => {
                let witnesses = checks::witnesses(&scenario, &outcome.manifest, &outcome.record);
                let sights = witnesses.into_iter().map(|witness| {
                    (
                        witness.role.to_string(),
                        (Sight::of(&witness), witness.reason),
                    )
                });
                Some(OrderRun::Passed(sights.collect()))
            }
        };
        let mut example = workers::lock(&self.example);
        if example
            .as_ref()
            .is_none_or(|(_, known)| !known.findings.is_empty())
        {
            *example = Some((scenario, outcome));
        }
        Ok(run)
    }

    /// A run that succeeded has failed all the same if the probe saw less than in another order.
    fn fault_of(&self, run: &OrderRun) -> Option<String> {
        let sight = match run {
            OrderRun::Failed(id) => return Some(id.clone()),
            OrderRun::Passed(sight) => sight,
        };
        let (role, _) = self
            .best_sight
            .iter()
            .find(|&(role, &best)| sight.get(role).map_or(Sight::Nothing, |seen| seen.0) < best)?;
        let reason = sight
            .get(role)
            .and_then(|(_, reason)| reason.as_deref())
            .unwrap_or("its calls go to a library that never registers");
        let finding = Finding::new(
            Kind::LostRegistration,
            &format!("{role} blind"),
            format!("the run succeeds, but the profiler goes blind to {role}: {reason}"),
        );
        let id = finding.id.clone();
        workers::lock(&self.findings)
            .entry(id.clone())
            .or_insert(finding);
        Some(id)
    }

    pub fn tallies(&self) -> impl Iterator<Item = (&Order, OrderTally)> {
        self.results.iter().map(|(order, runs)| {
            let faults: Vec<String> = runs.iter().filter_map(|run| self.fault_of(run)).collect();
            (
                order,
                OrderTally {
                    runs: runs.len() as u64,
                    failures: faults.len() as u64,
                    fault: faults.into_iter().next(),
                },
            )
        })
    }

    pub fn finding(&self, id: &str) -> Option<Finding> {
        workers::lock(&self.findings).get(id).cloned()
    }
}

/// `outcome` is the run that had the finding, unless that could not load.
fn explained(
    scenario: &Scenario,
    schedule: &Schedule,
    finding: &Finding,
    outcome: Option<&Outcome>,
) -> Result<Finding> {
    let mut finding =
        outcome.map_or_else(|| finding.clone(), |run| run.illustrated(finding, schedule));
    if outcome.is_none_or(|run| explain::is_worth_watching(run, &finding)) {
        let stall = outcome.map_or(StallRules::FIRST_RUN, Outcome::stall_rules_after);
        // What differs between two orders says more than the notes on one would.
        explain::by_watching(scenario, schedule, stall, &mut finding)?;
    }
    Ok(finding)
}
