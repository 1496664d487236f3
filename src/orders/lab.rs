//! Runs orders, and keeps the score.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::Result;
use regtest_fwd::{OpenMode, Scope};

use super::{Order, Via};
use crate::checks::{self, Fate};
use crate::finding::{Finding, Kind};
use crate::journal::Failure;
use crate::scenario::{Library, Scenario, Schedule};
use crate::supervise::{Job, Outcome, Runner};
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
        paths.for_each(|path| {
            _ = scenario.add_library(Library {
                path: Some(path),
                open: Some(OpenMode { scope, now }),
                ..Library::default()
            })
        });
        scenario.libraries.rotate_right(order.len());
        scenario
    }
}

/// How well the probe saw a role: not at all, by a callback only, or through a registration.
type Sight = BTreeMap<String, (u8, Option<String>)>;

#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub runs: u64,
    pub failures: u64,
    /// The id of its first finding.
    pub fault: Option<String>,
}

impl Tally {
    pub fn is_flaky(&self) -> bool {
        0 < self.failures && self.failures < self.runs
    }
}

enum Run {
    Passed(Sight),
    Failed(String),
}

pub struct Lab<'a> {
    pub setup: &'a Setup,
    pub via: Via,
    on_run: &'a (dyn Fn(f64) + Sync),
    results: BTreeMap<Order, Vec<Run>>,
    /// The best that the probe saw of each role in any order.
    best_sight: BTreeMap<String, u8>,
    /// The first of each fault, by id.
    findings: Mutex<BTreeMap<String, Finding>>,
    /// One that passed, or failing that any, to say what was loaded.
    pub example: Mutex<Option<(Scenario, Outcome)>>,
}

impl<'a> Lab<'a> {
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
        }
    }

    pub fn runner(&self) -> Result<Runner> {
        let mut runner = Runner::new(&self.setup.scenario)?;
        runner.traced = self.setup.traced;
        Ok(runner)
    }

    /// Runs each order `runs` more times, and says how many of those failed for each.
    pub fn run(&mut self, orders: &[Order], runs: u64) -> Result<Vec<u64>> {
        let jobs: Vec<(usize, &Order)> = orders
            .iter()
            .flat_map(|order| (0..runs).map(move |_| order))
            .enumerate()
            .collect();
        let run_one = |runner: &mut Runner, &(index, order): &(usize, &Order)| {
            (self.on_run)(index as f64 / jobs.len() as f64);
            if interrupt::requested() {
                Ok(None)
            } else {
                self.run_once(runner, order)
            }
        };
        let results = workers::map(&jobs, self.setup.jobs, || self.runner(), run_one)?;
        for (&(_, order), run) in jobs
            .iter()
            .zip(results)
            .filter_map(|(job, run)| Some((job, run?)))
        {
            if let Run::Passed(sight) = &run {
                for (role, &(level, _)) in sight {
                    self.best_sight
                        .entry(role.clone())
                        .and_modify(|best| *best = level.max(*best))
                        .or_insert(level);
                }
            }
            self.results.entry(order.clone()).or_default().push(run);
        }
        let fresh_failures = |order: &Order| {
            self.results
                .get(order)
                .into_iter()
                .flatten()
                .rev()
                .take(runs as usize)
                .filter(|run| self.fault_of(run).is_some())
                .count() as u64
        };
        Ok(orders.iter().map(fresh_failures).collect())
    }

    fn run_once(&self, runner: &mut Runner, order: &Order) -> Result<Option<Run>> {
        let (scenario, schedule) = (
            self.setup.scenario_for(order, self.via),
            self.setup.schedule(),
        );
        runner.switch_to(&scenario)?;
        let failed = |finding: &Finding, illustrate: &dyn Fn() -> Finding| {
            workers::lock(&self.findings)
                .entry(finding.id.clone())
                .or_insert_with(illustrate);
            Some(Run::Failed(finding.id.clone()))
        };
        let outcome = match runner.run(Job::new(&schedule)) {
            Ok(outcome) if outcome.fate == Fate::CutOff => return Ok(None),
            Ok(outcome) => outcome,
            Err(error) => {
                let finding = error
                    .downcast_ref()
                    .and_then(Failure::as_finding)
                    .ok_or(error)?;
                return Ok(failed(&finding, &|| finding.clone()));
            }
        };
        let run = match outcome.findings.first() {
            Some(finding) => failed(finding, &|| outcome.illustrated(finding, &schedule)),
            None => {
                let level = |witness: &checks::Witness| {
                    u8::from(witness.witnessed) * (1 + u8::from(witness.registrations > 0))
                };
                let witnesses = checks::witnesses(&scenario, &outcome.manifest, &outcome.record);
                Some(Run::Passed(
                    witnesses
                        .into_iter()
                        .map(|witness| {
                            (witness.role.to_string(), (level(&witness), witness.reason))
                        })
                        .collect(),
                ))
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
    fn fault_of(&self, run: &Run) -> Option<String> {
        let sight = match run {
            Run::Failed(id) => return Some(id.clone()),
            Run::Passed(sight) => sight,
        };
        let (role, _) = self
            .best_sight
            .iter()
            .find(|&(role, &best)| sight.get(role).map_or(0, |seen| seen.0) < best)?;
        let reason = sight
            .get(role)
            .and_then(|(_, reason)| reason.as_deref())
            .unwrap_or("its calls go to a library that never registers");
        let finding = Finding::new(
            Kind::LostRegistration,
            &format!("{role} blind"),
            format!("the run succeeds, but the profiler goes blind to {role}: {reason}"),
        );
        Some(
            workers::lock(&self.findings)
                .entry(finding.id.clone())
                .or_insert(finding)
                .id
                .clone(),
        )
    }

    pub fn tallies(&self) -> impl Iterator<Item = (&Order, Tally)> {
        self.results.iter().map(|(order, runs)| {
            let faults: Vec<String> = runs.iter().filter_map(|run| self.fault_of(run)).collect();
            (
                order,
                Tally {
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
