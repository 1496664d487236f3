//! Shrinks a failing schedule, and measures in new processes how well it replays.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Profile;
use super::hold::turns;
use crate::checks::Fate;
use crate::finding::{Finding, Rate};
use crate::interrupt;
use crate::scenario::{Actor, Schedule};
use crate::supervise::{Job, Outcome, Runner};

const REPLAYS: u64 = 20;

/// A fault, a schedule that brings it about, and a trial in which that happened.
#[derive(Clone)]
pub struct Explained {
    pub finding: Finding,
    pub schedule: Schedule,
    pub outcome: Arc<Outcome>,
    /// How often new processes repeated it; `None` until that has been measured.
    pub rate: Option<Rate>,
}

impl Explained {
    pub fn is_confirmed(&self) -> bool {
        self.rate.is_some_and(|rate| rate.failed > 0)
    }

    /// Luck on this machine, however steady, is not reliable on the next.
    fn is_forced(&self) -> bool {
        self.schedule.turns.is_some() || self.schedule.lanes.len() == 1
    }

    pub fn is_reliable(&self) -> bool {
        self.is_forced()
            && self
                .rate
                .is_some_and(|rate| rate.failed > 0 && rate.failed == rate.trials)
    }

    pub fn quality(&self) -> f64 {
        self.rate
            .filter(|rate| rate.failed > 0)
            .map_or(0.0, |rate| rate.low + f64::from(self.is_reliable()))
    }

    fn with(&self, schedule: &Schedule, outcome: Outcome) -> Option<Self> {
        // A command's first run is untraced, so its finding could not say in which function it struck.
        let is_vague = schedule.lanes.is_empty() && self.outcome.stacks.is_empty();
        let sharper = outcome
            .findings
            .iter()
            .find(|finding| is_vague && finding.kind == self.finding.kind);
        let finding = outcome.finding(&self.finding.id).or(sharper)?.clone();
        Some(Self {
            finding,
            schedule: schedule.clone(),
            outcome: Arc::new(outcome),
            rate: None,
        })
    }
}

pub struct Explainer<'a> {
    pub runner: &'a mut Runner,
    pub profile: &'a Profile,
    pub deadline: Instant,
}

impl Explainer<'_> {
    /// Whether even one thread fails in a forked trial, when it passed in a new process.
    pub fn forking_breaks_it(&mut self) -> Result<bool> {
        let scenario = &self.profile.scenario;
        let solo = Schedule::solo(scenario.given_order());
        // Twice, because the first fork may leave something behind for the second.
        let mut fails = || {
            self.runner
                .run(Job {
                    fresh: false,
                    ..Job::new(&solo)
                })
                .map(|outcome| !outcome.findings.is_empty())
        };
        Ok(!scenario.is_command() && (fails()? || fails()?))
    }

    pub fn explain(&mut self, lead: Explained) -> Result<Explained> {
        let mut smallest = lead.clone();
        while let Some(smaller) = self.shrink(&smallest)? {
            smallest = smaller;
        }
        if !smallest.is_forced() {
            return Ok(smallest);
        }
        let mut best = self.measure(smallest)?;
        // Shrinking may have gone too far, or a thread's turn may have been cut short.
        if let Some(turns) = lead.schedule.turns.clone().filter(|_| !best.is_reliable()) {
            let turns = Some(crate::scenario::Turns {
                patience: turns.patience * 4,
                ..turns
            });
            let patient = self.measure(Explained {
                schedule: Schedule {
                    turns,
                    ..lead.schedule.clone()
                },
                ..lead
            })?;
            best = if patient.quality() > best.quality() {
                patient
            } else {
                best
            };
        }
        Ok(best)
    }

    fn attempt(&mut self, schedule: &Schedule) -> Result<Outcome> {
        let deadline = self.deadline;
        let cut_off = || Instant::now() > deadline || interrupt::requested();
        self.runner.run(Job {
            cut_off: &cut_off,
            ..Job::new(schedule)
        })
    }

    fn shrink(&mut self, known: &Explained) -> Result<Option<Explained>> {
        for schedule in simpler(self.profile, &known.schedule, self.runner.traced) {
            if Instant::now() > self.deadline || interrupt::requested() {
                break;
            }
            let mut again =
                || Ok::<_, anyhow::Error>(known.with(&schedule, self.attempt(&schedule)?));
            if again()?.is_some()
                && let Some(smaller) = again()?
            {
                return Ok(Some(smaller));
            }
        }
        Ok(None)
    }

    /// Gives up early on a schedule that plainly does not force the fault.
    fn measure(&mut self, known: Explained) -> Result<Explained> {
        let deadline = self.deadline;
        let is_done = |rate: Rate| {
            rate.trials >= REPLAYS || rate.trials - rate.failed > 2 || Instant::now() > deadline
        };
        replay(self.runner, known, &interrupt::requested, is_done)
    }
}

/// Measures a schedule that no hold improved on. Even after Ctrl-C it gets a moment, so that
/// what was found can be offered for replay.
pub fn measure_luck(runner: &mut Runner, known: &Explained) -> Result<Explained> {
    let started = Instant::now();
    let is_late =
        || started.elapsed() > Duration::from_secs(if interrupt::requested() { 1 } else { 3 });
    let is_done = |rate: Rate| rate.trials >= REPLAYS && rate.failed > 0 || is_late();
    replay(
        runner,
        known.clone(),
        &|| interrupt::requested() && is_late(),
        is_done,
    )
}

fn replay(
    runner: &mut Runner,
    mut known: Explained,
    cut_off: &dyn Fn() -> bool,
    is_done: impl Fn(Rate) -> bool,
) -> Result<Explained> {
    let mut rate = Rate::new(0, 0);
    while rate.trials == 0 || !is_done(rate) {
        let outcome = runner.run(Job {
            cut_off,
            ..Job::new(&known.schedule)
        })?;
        if outcome.fate == Fate::CutOff {
            break;
        }
        let again = known.with(&known.schedule, outcome);
        rate = Rate::new(rate.failed + u64::from(again.is_some()), rate.trials + 1);
        known = again.unwrap_or(known);
    }
    Ok(Explained {
        rate: Some(rate).filter(|rate| rate.trials > 0),
        ..known
    })
}

/// Schedules that are one step simpler, the boldest first.
fn simpler(profile: &Profile, schedule: &Schedule, can_take_turns: bool) -> Vec<Schedule> {
    let (scenario, lanes) = (&profile.scenario, &schedule.lanes);
    let mut found = Vec::new();
    if lanes.len() > 1 && scenario.during.is_none() {
        // If one thread can bring it about by making the calls of two, it is no race.
        found.push(Schedule::solo(
            lanes
                .iter()
                .take(2)
                .flat_map(|lane| lane.groups.clone())
                .collect(),
        ));
    }
    let Some(current) = &schedule.turns else {
        let undelayed = lanes
            .iter()
            .map(|lane| crate::scenario::Lane {
                delay: Duration::ZERO,
                ..lane.clone()
            })
            .collect();
        found.extend((lanes.len() > 1 && can_take_turns).then(|| Schedule {
            turns: Some(turns(profile, 0)),
            lanes: undelayed,
            ..schedule.clone()
        }));
        return found;
    };
    let mut vary = |change: &dyn Fn(&mut Schedule)| {
        let mut varied = schedule.clone();
        change(&mut varied);
        found.push(varied);
    };
    for index in 0..current.holds.len() {
        vary(&|schedule| {
            schedule
                .turns
                .iter_mut()
                .for_each(|turns| _ = turns.holds.remove(index))
        });
    }
    let last = lanes.len() - 1;
    if last >= scenario.fewest_threads()
        && current.first != last
        && current
            .holds
            .iter()
            .all(|hold| hold.thread != Actor::Racer(last))
    {
        vary(&|schedule| _ = schedule.lanes.pop());
    }
    // One group each, if the trouble is between groups that work as first calls too.
    for position in 1..lanes
        .iter()
        .map(|lane| lane.groups.len())
        .min()
        .unwrap_or(0)
    {
        if lanes.iter().all(|lane| {
            profile
                .orders
                .iter()
                .any(|order| order[0] == lane.groups[position])
        }) {
            vary(&|schedule| {
                schedule
                    .lanes
                    .iter_mut()
                    .for_each(|lane| lane.groups = vec![lane.groups[position]])
            });
        }
    }
    // Otherwise only from the end: the start of an order that works, works too.
    for thread in (0..lanes.len()).filter(|&thread| lanes[thread].groups.len() > 1) {
        vary(&|schedule| _ = schedule.lanes[thread].groups.pop());
    }
    found
}
