//! The failures that a hunt has seen, what is known of each, and which to judge next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use itertools::Itertools;

use super::example::Example;
use super::judge::FailedTrial;
use super::settings::Strategy;
use super::trial::Trial;
use crate::known::KnownFaults;
use crate::report::{Excused, Reason};
use crate::scenario::Actor;
use crate::supervise::{HoldEnding, Outcome, Site, Trace};

/// A library whose faults never look alike must not fill the memory.
const MOST_FAILURES: usize = 64;
/// Without `--keep-going`, further faults are of use only if one may replay better than the first.
const MOST_ALTERNATIVES: usize = 3;

/// All trials that have failed in the same way.
pub struct FailureGroup {
    /// The ids under which it has shown.
    ids: Vec<String>,
    /// The trial that shows it best.
    pub best: Example,
    pub standing: FailureStatus,
    /// Why some of its trials are no fault. Others may be one all the same.
    pub excuses: Vec<Excused>,
    /// By strategy; `None` for the run on one thread.
    pub seen: BTreeMap<Option<Strategy>, u64>,
    /// The functions in which a hold has brought it about, and has been judged.
    tried: Vec<Option<Site>>,
    /// The ways that have been judged to lead to a known fault.
    known_ways: Vec<WayToFail>,
    /// The search has seen it in a process that was not forked from a command's start-up.
    was_in_new_process: bool,
}

/// The last hold that caught a thread, or else the order of the turns.
type WayToFail = Result<Site, Vec<Actor>>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FailureStatus {
    Unjudged,
    Excused,
    /// The baseline has a fault that ends so. Another race may end alike, so each way to it is judged.
    Known,
    Fault,
}

#[derive(Default)]
pub struct Failures {
    keep_going: bool,
    known: KnownFaults,
    pub all: Vec<FailureGroup>,
    waiting: VecDeque<FailedTrial>,
    /// The judge's time ran out over a trial that failed as an excused one did.
    has_given_up_on_lookalike: bool,
}

impl FailureGroup {
    pub fn is_set_aside(&self) -> bool {
        matches!(self.standing, FailureStatus::Excused | FailureStatus::Known)
    }

    /// Whether it may be the fork's doing, for all that is known.
    pub fn is_only_in_copies(&self) -> bool {
        !self.was_in_new_process && !self.best.is_confirmed()
    }

    /// Whether no better example is to be looked for.
    fn is_settled(&self) -> bool {
        self.standing == FailureStatus::Fault && self.best.is_reliable() && self.best.is_explained()
    }

    /// Whether judging this trial could tell anything new.
    fn wants(&self, failed_trial: &FailedTrial) -> bool {
        let has_collided = self
            .excuses
            .iter()
            .any(|excused| excused.reason == Reason::Collision);
        match self.standing {
            FailureStatus::Unjudged => true,
            FailureStatus::Excused => failed_trial.was_alone || !has_collided,
            FailureStatus::Known => !self.known_ways.contains(&way(failed_trial)),
            FailureStatus::Fault if self.best.is_reliable() => {
                !self.is_settled()
                    && failed_trial.example.is_forced()
                    && !self.tried.contains(&last_function(failed_trial))
            }
            FailureStatus::Fault => failed_trial.example.schedule.turns.is_some(),
        }
    }
}

fn way(failed_trial: &FailedTrial) -> WayToFail {
    let turns = failed_trial.example.schedule.turns.iter();
    last_site(failed_trial).ok_or_else(|| turns.flat_map(|turns| turns.order.clone()).collect())
}

fn last_function(failed_trial: &FailedTrial) -> Option<Site> {
    last_site(failed_trial).map(Site::function)
}

fn last_site(failed_trial: &FailedTrial) -> Option<Site> {
    let (holds, outcomes) = (
        failed_trial.example.schedule.holds(),
        &failed_trial.example.outcome.forcing.holds,
    );
    let caught = holds
        .iter()
        .zip(outcomes)
        .filter_map(|(hold, outcome)| Some((hold, outcome.catch()?.at)));
    Site::of(caught.max_by_key(|&(_, at)| at)?.0)
}

/// What makes a failure slow to judge, the worst first. A hold that gave up may fail only by luck,
/// and of several that shared a run, the one that matters has yet to be found.
fn handicaps(failed_trial: &FailedTrial) -> [bool; 2] {
    let Example {
        schedule, outcome, ..
    } = &failed_trial.example;
    let catches = || outcome.forcing.catches();
    [
        catches().any(|catch| catch.ending() == Some(HoldEnding::TimedOut)),
        schedule.is_shared_run() && catches().count() > 1,
    ]
}

/// A hold that only keeps the other thread out of a lock brings the two together, and they race
/// further on. The later in `recording` that is, the nearer it is to that race.
fn nearness(failed_trial: &FailedTrial, recording: Option<&Trace>) -> Option<usize> {
    let Example {
        schedule, outcome, ..
    } = &failed_trial.example;
    let holds = schedule.holds().iter().zip(&outcome.forcing.holds);
    let caught = holds.filter_map(|(hold, outcome)| Some((hold, outcome.catch()?)));
    let (hold, catch) = caught.min_by_key(|(_, catch)| catch.at)?;
    let position = recording?.position_of(hold)?;
    Some(if catch.is_blocked() {
        position
    } else {
        usize::MAX
    })
}

impl Failures {
    pub fn new(keep_going: bool, known: KnownFaults) -> Self {
        Self {
            keep_going,
            known,
            ..Self::default()
        }
    }

    pub fn faults(&self) -> impl Iterator<Item = &FailureGroup> + Clone {
        self.all
            .iter()
            .filter(|failure| failure.standing == FailureStatus::Fault)
    }

    /// Whether a better schedule is wanted for what will be reported.
    pub fn wants_better_example(&self) -> bool {
        let mut settled = self.faults().map(FailureGroup::is_settled);
        if self.keep_going {
            settled.any(|is_settled| !is_settled)
        } else {
            self.faults().next().is_some() && !settled.any(|is_settled| is_settled)
        }
    }

    pub fn knows(&self, id: &str) -> bool {
        self.position(id).is_some()
    }

    fn group_of(&self, failed_trial: &FailedTrial) -> Option<&FailureGroup> {
        Some(&self.all[self.position(&failed_trial.example.finding.id)?])
    }

    fn position(&self, id: &str) -> Option<usize> {
        self.all
            .iter()
            .position(|failure| failure.ids.iter().any(|known| known == id))
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// When the trial ended that has waited longest for the judge.
    pub fn waiting_since(&self) -> Option<u64> {
        Some(self.waiting.front()?.example.outcome.ended)
    }

    pub fn record(
        &mut self,
        trial: &Trial,
        outcome: &Arc<Outcome>,
        strategy: Option<Strategy>,
        was_alone: bool,
    ) {
        let is_fault = |id: &str| {
            self.position(id)
                .is_some_and(|index| !self.all[index].is_set_aside())
        };
        let mut is_news = !outcome.findings.iter().any(|finding| is_fault(&finding.id));
        for finding in &outcome.findings {
            let example = Example::new(finding.clone(), trial.schedule.clone(), outcome.clone());
            if !self.knows(&finding.id) && (is_news || self.keep_going) && self.has_room(&example) {
                let is_known = self.known.has_id(&finding.id);
                is_news &= is_known;
                self.all.push(FailureGroup {
                    ids: vec![finding.id.clone()],
                    best: example.clone(),
                    standing: if is_known {
                        FailureStatus::Known
                    } else {
                        FailureStatus::Unjudged
                    },
                    excuses: Vec::new(),
                    seen: BTreeMap::new(),
                    tried: Vec::new(),
                    known_ways: Vec::new(),
                    was_in_new_process: false,
                });
            }
            if let Some(index) = self.position(&finding.id) {
                *self.all[index].seen.entry(strategy).or_default() += 1;
                self.all[index].was_in_new_process |= !trial.is_in_copy();
                let failed_trial = FailedTrial {
                    example,
                    trial: trial.clone(),
                    was_alone,
                    is_familiar: false,
                };
                if self.all[index].wants(&failed_trial) {
                    self.waiting.push_back(failed_trial);
                }
            }
        }
    }

    fn has_room(&self, example: &Example) -> bool {
        let faults = self.faults().count();
        let could_replace = example.schedule.turns.is_some()
            && faults < MOST_ALTERNATIVES
            && self.wants_better_example();
        faults == 0 || self.keep_going && self.all.len() < MOST_FAILURES || could_replace
    }

    /// With `is_late`, only a failure that would otherwise be reported unjudged.
    pub fn next_to_judge(
        &mut self,
        is_late: bool,
        recording: Option<&Trace>,
    ) -> Option<FailedTrial> {
        let has_fault = self.faults().next().is_some();
        if has_fault && !self.keep_going && !self.wants_better_example() {
            self.waiting.clear();
        }
        let mut waiting = std::mem::take(&mut self.waiting);
        let failure_of = |failed_trial: &FailedTrial| {
            self.position(&failed_trial.example.finding.id)
                .map(|index| &self.all[index])
        };
        waiting.retain(|failed_trial| {
            failure_of(failed_trial).is_some_and(|failure| failure.wants(failed_trial))
        });
        let standing =
            |failed_trial: &FailedTrial| failure_of(failed_trial).map(|failure| failure.standing);
        let is_due = |failed_trial: &FailedTrial| {
            !is_late
                || standing(failed_trial) == Some(FailureStatus::Unjudged)
                    && (self.keep_going || !has_fault)
        };
        let is_near_crash = |failed_trial: &FailedTrial| {
            let crashed_in = failed_trial.example.outcome.crashed_in();
            last_function(failed_trial).is_some_and(|function| crashed_in.contains(&function))
        };
        let due = waiting.iter().positions(is_due);
        let index = due.min_by_key(|&index| {
            let failed_trial = &waiting[index];
            (
                !is_near_crash(failed_trial),
                handicaps(failed_trial),
                Reverse(nearness(failed_trial, recording)),
            )
        });
        let mut next = index.and_then(|index| waiting.remove(index));
        if let Some(failed_trial) = &mut next {
            failed_trial.is_familiar = standing(failed_trial) == Some(FailureStatus::Excused);
        }
        self.waiting = waiting;
        next
    }

    /// Whether a trial has gone unjudged that failed as an excused or a known one did.
    pub fn has_unjudged_lookalike(&self) -> bool {
        let mut failures = self
            .waiting
            .iter()
            .filter_map(|failed_trial| self.position(&failed_trial.example.finding.id));
        self.has_given_up_on_lookalike || failures.any(|index| self.all[index].is_set_aside())
    }

    /// Whether the trial has failed as one did whose excuse may hold for it too.
    pub fn is_like_excused(&self, failed_trial: &FailedTrial) -> bool {
        self.group_of(failed_trial).is_some_and(|failure| {
            let mut reasons = failure.excuses.iter().map(|excused| excused.reason);
            failure.standing == FailureStatus::Excused
                && reasons.any(|reason| reason != Reason::Forking)
        })
    }

    pub fn give_up_on_lookalike(&mut self) {
        self.has_given_up_on_lookalike = true;
    }

    /// The fork has been shown to break the subject, and the search starts over without it.
    pub fn forget_forked_trials(&mut self) {
        self.waiting.retain(|failed_trial| failed_trial.trial.fresh);
        self.all.retain(|failure| {
            failure.standing != FailureStatus::Unjudged || !failure.is_only_in_copies()
        });
    }

    /// The judge has found the trial's failure to be a fault. Says whether the example is now its best.
    pub fn uphold(&mut self, failed_trial: &FailedTrial, example: Example) -> bool {
        let Some(index) = self.position(&failed_trial.example.finding.id) else {
            return false;
        };
        let failure = &mut self.all[index];
        failure.tried.push(last_function(failed_trial));
        if !failure.ids.contains(&example.finding.id) {
            failure.ids.push(example.finding.id.clone());
        }
        let is_best =
            failure.standing != FailureStatus::Fault || example.quality() >= failure.best.quality();
        failure.standing = FailureStatus::Fault;
        if is_best {
            failure.best = example;
        }
        is_best
    }

    /// The judge has found the trial's failure to be a fault that the baseline has, or may have.
    pub fn set_aside(&mut self, failed_trial: &FailedTrial) {
        if let Some(index) = self.position(&failed_trial.example.finding.id) {
            let failure = &mut self.all[index];
            failure.known_ways.push(way(failed_trial));
            if failure.standing != FailureStatus::Fault {
                failure.standing = FailureStatus::Known;
            }
        }
    }

    pub fn is_like_known(&self, failed_trial: &FailedTrial) -> bool {
        self.group_of(failed_trial)
            .is_some_and(|failure| failure.standing == FailureStatus::Known)
    }

    /// The judge has a schedule for it, and is still at work. An interrupt would leave it at that.
    pub fn keep_for_now(&mut self, failed_trial: &FailedTrial, example: Example) -> bool {
        let failure = self
            .position(&failed_trial.example.finding.id)
            .map(|index| &mut self.all[index]);
        let Some(failure) = failure.filter(|failure| match failure.standing {
            FailureStatus::Unjudged => example.quality() >= failure.best.quality(),
            FailureStatus::Excused => true,
            FailureStatus::Known => false,
            FailureStatus::Fault => !failure.best.is_confirmed(),
        }) else {
            return false;
        };
        (failure.standing, failure.best) = (FailureStatus::Unjudged, example);
        true
    }

    pub fn excuse(&mut self, failed_trial: &FailedTrial, excused: Excused) {
        if let Some(index) = self.position(&failed_trial.example.finding.id) {
            let failure = &mut self.all[index];
            if failure.standing == FailureStatus::Unjudged {
                failure.standing = FailureStatus::Excused;
            }
            if failure.standing == FailureStatus::Known {
                failure.known_ways.push(way(failed_trial));
            }
            if failure
                .excuses
                .iter()
                .all(|known| known.reason != excused.reason)
            {
                failure.excuses.push(excused);
            }
        }
    }

    /// The judge was interrupted.
    pub fn put_back(&mut self, failed_trial: FailedTrial) {
        self.waiting.push_front(failed_trial);
    }
}
