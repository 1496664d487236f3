//! Runs the calls on one thread first, so that what fails there is never taken for a race.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{Profile, Settings};
use crate::checks::Fate;
use crate::note::Note;
use crate::report::DroppedOrder;
use crate::scenario::{Scenario, Schedule};
use crate::supervise::{Job, Outcome, Runner, tracing_refused};
use crate::workers;

const MOST_ORDERS: usize = 24;

pub struct Baseline {
    pub started: Instant,
    pub profile: Profile,
    /// The given order on one thread, and what came of it.
    pub schedule: Schedule,
    pub outcome: Arc<Outcome>,
    pub dropped: Vec<DroppedOrder>,
    pub traced: bool,
    pub notes: Vec<Note>,
}

impl Baseline {
    pub fn take(scenario: &Scenario, settings: &Settings) -> Result<Self> {
        let started = Instant::now();
        let mut scenario = scenario.clone();
        let mut runner = Runner::new(&scenario)?;
        let mut notes = Vec::from_iter(tracing_refused().map(|why| Note::TracingRefused {
            why: why.to_string(),
        }));
        let (mut schedule, mut outcome);
        if scenario.is_command() {
            schedule = Schedule::default();
            let note;
            (outcome, note) = runner.calibrate(&schedule)?;
            notes.extend(note);
        } else {
            schedule = Schedule::solo(scenario.given_order());
            outcome = runner.run(Job::new(&schedule))?;
            // Groups of absent libraries would only multiply the orders.
            let mut bound = outcome.manifest.steps.iter();
            let groups = scenario.groups.len();
            scenario.groups.retain(|group| {
                bound
                    .by_ref()
                    .take(group.steps.len())
                    .filter(|step| step.is_none())
                    .count()
                    < group.steps.len()
            });
            if scenario.groups.len() < groups {
                runner.switch_to(&scenario)?;
                schedule = Schedule::solo(scenario.given_order());
                outcome = runner.run(Job::new(&schedule))?;
            }
        }
        ensure!(
            outcome.fate != Fate::CutOff,
            "interrupted before the first trial ended"
        );

        let calls = outcome
            .record
            .finished_calls()
            .map(|call| call.ended.unwrap_or_default().saturating_sub(call.started));
        let profile = Profile {
            orders: vec![scenario.given_order()],
            scenario,
            duration: Duration::from_nanos(calls.sum()),
        };
        let mut baseline = Self {
            started,
            profile,
            schedule,
            outcome: Arc::new(outcome),
            dropped: Vec::new(),
            traced: runner.traced,
            notes,
        };
        if baseline.outcome.findings.is_empty()
            && settings.strategies != [super::Strategy::Lockstep]
        {
            baseline.try_other_orders(settings)?;
        }
        Ok(baseline)
    }

    pub fn runner(&self) -> Result<Runner> {
        let mut runner = Runner::new(&self.profile.scenario)?;
        runner.traced = self.traced;
        Ok(runner)
    }

    fn try_other_orders(&mut self, settings: &Settings) -> Result<()> {
        let orders = other_orders(&self.profile.scenario);
        // The search proper must get most of the budget, even from a slow library.
        let is_late = || {
            settings
                .time
                .is_some_and(|time| self.started.elapsed() > time / 2)
        };
        let cut_off = || is_late() || crate::interrupt::requested();
        let try_order = |runner: &mut Runner, order: &Vec<usize>| {
            let outcome = (!cut_off())
                .then(|| {
                    runner.run(Job {
                        cut_off: &cut_off,
                        ..Job::new(&Schedule::solo(order.clone()))
                    })
                })
                .transpose()?;
            Ok(outcome
                .filter(|outcome| outcome.fate != Fate::CutOff)
                .map(|outcome| outcome.findings))
        };
        let results = workers::map(&orders, settings.jobs, || self.runner(), try_order)?;

        let untried = results.iter().filter(|result| result.is_none()).count();
        if untried > 0 {
            self.notes.push(Note::OrdersUntried { count: untried });
        }
        for (order, findings) in orders
            .into_iter()
            .zip(results)
            .filter_map(|(order, findings)| Some((order, findings?)))
        {
            let Some(finding) = findings.into_iter().next() else {
                self.profile.orders.push(order);
                continue;
            };
            let steps = order
                .iter()
                .flat_map(|&group| &self.profile.scenario.groups[group].steps);
            self.dropped.push(DroppedOrder {
                calls: steps.map(|step| step.call.clone()).collect(),
                reason: finding.summary,
            });
        }
        Ok(())
    }
}

/// The rotations, which put each group first once, and then other permutations within the stages.
fn other_orders(scenario: &Scenario) -> Vec<Vec<usize>> {
    let given = scenario.given_order();
    let rotations = (0..given.len()).map(|places| scenario.rotated_order(places));
    let stages = given.chunk_by(|&a, &b| scenario.groups[a].stage == scenario.groups[b].stage);
    let of_stage = |stage: &[usize]| {
        stage
            .iter()
            .copied()
            .permutations(stage.len())
            .take(MOST_ORDERS)
            .collect_vec()
    };
    let permutations = stages
        .map(of_stage)
        .multi_cartesian_product()
        .map(|stages| stages.concat());
    rotations
        .chain(permutations)
        .unique()
        .take(MOST_ORDERS)
        .skip(1)
        .collect()
}
