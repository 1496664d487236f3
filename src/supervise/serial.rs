//! Compares a trial's checks with what they give when the same threads run one after another.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::{Job, Outcome, Runner};
use crate::checks::{self, Fate};
use crate::scenario::{Expect, Rule, Schedule};

/// The groups of each thread.
type Lanes = Vec<Vec<usize>>;
/// One for each check.
type Results = Vec<Option<i64>>;

#[derive(Default)]
pub struct SerialResults {
    exact: HashMap<Lanes, Results>,
    /// By the calls alone, whatever their order. That spares most schedules runs of their own.
    possible: HashSet<(Lanes, Results)>,
    oldest: Option<(Schedule, Results)>,
}

impl Runner {
    /// Adds a finding to a trial that has passed so far, if a check differs.
    pub(super) fn compare_with_serial(&mut self, job: &Job, outcome: &mut Outcome) -> Result<()> {
        if !self.scenario.has_serial_check() || !outcome.has_passed() {
            return Ok(());
        }
        let results = self.serial_checks_in(outcome);
        if self
            .serial
            .possible
            .contains(&(calls_of(job.schedule), results.clone()))
        {
            return Ok(());
        }
        let Some(expected) = self.serial_results(job)? else {
            outcome.cut_off();
            return Ok(());
        };
        if results != expected && !self.confirm_oldest(job)? {
            outcome.cut_off();
            return Ok(());
        }
        for ((check, result), expected) in self.scenario.checks.iter().zip(results).zip(expected) {
            if let Some((result, expected)) = result.zip(expected)
                && result != expected
            {
                let expected = check.returns.show(expected);
                let words = format!("{expected}, as when the threads run one after another");
                outcome
                    .findings
                    .push(checks::failed_check(check, result, &words));
            }
        }
        Ok(())
    }

    /// What each check that expects `serial` is to give under the job's schedule. `None` if the
    /// runs for that were cut off.
    pub fn serial_results(&mut self, job: &Job) -> Result<Option<Results>> {
        let lanes = job.schedule.lanes.iter().map(|lane| lane.groups.clone());
        let lanes = lanes.collect_vec();
        if let Some(known) = self.serial.exact.get(&lanes) {
            return Ok(Some(known.clone()));
        }
        let forwards = (0..lanes.len()).collect_vec();
        let backwards = forwards.iter().copied().rev().collect_vec();
        let Some(results) = self.run_serially(job, &forwards)? else {
            return Ok(None);
        };
        let Some(reversed) = self.run_serially(job, &backwards)? else {
            return Ok(None);
        };
        self.ensure_steady(&results, &reversed)?;
        self.serial
            .oldest
            .get_or_insert_with(|| (job.schedule.clone(), results.clone()));
        self.serial
            .possible
            .insert((calls_of(job.schedule), results.clone()));
        self.serial.exact.insert(lanes, results.clone());
        Ok(Some(results))
    }

    /// A result may drift, as a clock does. Says whether the run for that came to its end.
    fn confirm_oldest(&mut self, job: &Job) -> Result<bool> {
        let Some((schedule, before)) = self.serial.oldest.clone() else {
            return Ok(true);
        };
        let job = Job {
            schedule: &schedule,
            ..*job
        };
        let forwards = (0..schedule.lanes.len()).collect_vec();
        match self.run_serially(&job, &forwards)? {
            Some(now) => self.ensure_steady(&before, &now).map(|()| true),
            None => Ok(false),
        }
    }

    fn ensure_steady(&self, first: &Results, second: &Results) -> Result<()> {
        for ((check, one), other) in self.scenario.checks.iter().zip(first).zip(second) {
            ensure!(
                one == other,
                "{} cannot expect `serial`: it gave {} and then {} with no two threads at once, \
                 so it depends on their order or changes from run to run",
                check.call,
                check.returns.show(one.unwrap_or_default()),
                check.returns.show(other.unwrap_or_default())
            );
        }
        Ok(())
    }

    fn run_serially(&mut self, job: &Job, order: &[usize]) -> Result<Option<Results>> {
        let schedule = Schedule {
            lanes: job.schedule.lanes.clone(),
            ..Schedule::default()
        };
        let outcome = self.run_unchecked(Job {
            fresh: job.fresh,
            serial_order: Some(order),
            cut_off: job.cut_off,
            ..Job::new(&schedule)
        })?;
        if let Some(finding) = outcome.findings.first() {
            bail!(
                "there is no `serial` result, since the threads fail when they run one after another: {}",
                finding.summary
            );
        }
        Ok((outcome.fate != Fate::CutOff).then(|| self.serial_checks_in(&outcome)))
    }

    fn serial_checks_in(&self, outcome: &Outcome) -> Results {
        let checks = self.scenario.checks.iter().zip(&outcome.record.checks);
        checks
            .map(|(check, result)| {
                result.filter(|_| *check.expected() == Expect::Rule(Rule::Serial))
            })
            .collect()
    }
}

fn calls_of(schedule: &Schedule) -> Lanes {
    let lanes = schedule.lanes.iter();
    lanes
        .map(|lane| lane.groups.iter().copied().sorted().collect())
        .collect()
}
