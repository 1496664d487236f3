//! Parks a thread at an instruction inside the libraries while others run, then releases it.
//!
//! A barrier cannot hit a window that is a few instructions wide; a hold opens it for as long as
//! it takes. For each *shape* (who calls what, and who starts) the planner first surveys the sites
//! that are reached, then holds at each in turn. For a second hold it *scouts*: it repeats the
//! survey while the first hold is in force, because only then do the other threads take the paths
//! on which they wait, or fail to.

mod ranking;
mod shapes;

use std::collections::HashSet;
use std::time::Duration;

pub use shapes::turns;

use super::Profile;
use crate::finding::stable_hash;
use crate::journal::Manifest;
use crate::report::HoldCoverage;
use crate::scenario::Schedule;
use crate::supervise::{HoldOutcome, Outcome, Survey, Visit};
use crate::workers::Shard;

/// Says what a planned trial was for, when it comes back.
pub struct Ticket {
    pub survey: Option<Survey>,
    branch: usize,
    queue: Queue,
    /// Of a scout: the rank of the first hold.
    first: Option<usize>,
    generation: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Queue {
    Singles,
    Pairs,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    New,
    /// The threads have taken turns with no hold, and a survey is next.
    Tried,
    Surveying,
    Surveyed,
}

/// The second holds that remain to be tried with one first hold.
struct Partners {
    first: usize,
    tried: usize,
    /// The next is last.
    remaining: Vec<Visit>,
}

/// The search in one shape.
#[derive(Default)]
struct Branch {
    shape: Schedule,
    weight: f64,
    /// It searches only the large libraries, which the others leave out.
    is_for_large: bool,
    stage: Stage,
    /// The sites, most promising first.
    sites: Vec<Visit>,
    singles_issued: usize,
    scouts_issued: usize,
    partners: Vec<Partners>,
    spent: [Duration; 2],
}

pub struct Planner {
    branches: Vec<Branch>,
    named: Vec<String>,
    seed: u64,
    shard: Shard,
    surveys_running: usize,
    /// What the next survey is likely to cost, so that they do not all come first.
    survey_cost: Duration,
    generation: u32,
    /// Sites, as build id and offset.
    reached: HashSet<(&'static str, u64)>,
    held: HashSet<(&'static str, u64)>,
    /// The trials in which one hold, and two, caught their threads.
    singles: u64,
    pairs: u64,
}

impl Planner {
    pub fn new(profile: &Profile, manifest: &Manifest, seed: u64, shard: Shard) -> Self {
        let branches = shapes::all(profile)
            .into_iter()
            .map(|(shape, weight)| Branch {
                shape,
                weight,
                ..Branch::default()
            })
            .collect();
        let named = manifest
            .steps
            .iter()
            .flatten()
            .map(|step| step.file.clone())
            .collect();
        let (reached, held, survey_cost) = Default::default();
        Self {
            branches,
            named,
            seed,
            shard,
            surveys_running: 0,
            survey_cost,
            generation: 0,
            reached,
            held,
            singles: 0,
            pairs: 0,
        }
    }

    /// Forgets all that the trials so far have shown.
    pub fn start_over(&mut self) {
        self.branches.retain(|branch| !branch.is_for_large);
        for branch in &mut self.branches {
            *branch = Branch {
                shape: branch.shape.clone(),
                weight: branch.weight,
                ..Branch::default()
            };
        }
        (
            self.reached,
            self.held,
            self.singles,
            self.pairs,
            self.surveys_running,
        ) = Default::default();
        self.generation += 1;
    }

    /// Whether every schedule of one or two holds has been handed out.
    pub fn is_spent(&self) -> bool {
        self.surveys_running == 0 && self.open_queues().next().is_none()
    }

    fn open_queues(&self) -> impl Iterator<Item = (usize, Queue)> {
        let queues = (0..self.branches.len())
            .flat_map(|index| [(index, Queue::Singles), (index, Queue::Pairs)]);
        queues.filter(|&(index, queue)| self.branches[index].has_work(queue))
    }

    /// The next trial, from the queue that has had least of its share of the time.
    pub fn next(&mut self) -> Option<(Schedule, Ticket)> {
        let debt = |&(index, queue): &(usize, Queue)| {
            let branch = &self.branches[index];
            let ahead = if branch.stage == Stage::Surveyed {
                Duration::ZERO
            } else {
                self.survey_cost
            };
            (branch.spent[queue as usize] + ahead).as_secs_f64() / branch.weight
                * if queue == Queue::Pairs { 2.0 } else { 1.0 }
        };
        let (index, queue) = self
            .open_queues()
            .min_by(|a, b| debt(a).total_cmp(&debt(b)))?;
        let branch = &mut self.branches[index];
        let (holds, is_survey, first) = branch.take(queue);
        let mut schedule = branch.shape.clone();
        schedule.turns.as_mut()?.holds = holds.iter().map(Visit::hold).collect();
        let survey = is_survey.then(|| Survey {
            named: self.named.clone(),
            include_large: branch.is_for_large,
            follow_loops: holds.is_empty(),
        });
        if holds.is_empty() && !is_survey && !self.shard.owns(index as u64) {
            return self.next();
        }
        self.surveys_running += usize::from(is_survey);
        Some((
            schedule,
            Ticket {
                survey,
                branch: index,
                queue,
                first,
                generation: self.generation,
            },
        ))
    }

    pub fn record(&mut self, ticket: &Ticket, schedule: &Schedule, outcome: &Outcome) {
        if ticket.generation != self.generation {
            return;
        }
        let branch = &mut self.branches[ticket.branch];
        branch.spent[ticket.queue as usize] += outcome.elapsed;
        self.reached.extend(
            outcome
                .visits
                .iter()
                .map(|visit| (visit.module.build_id(), visit.offset)),
        );
        if ticket.survey.is_none() {
            let finished = schedule
                .holds()
                .iter()
                .zip(&outcome.holds)
                .filter(|_| outcome.fate != crate::checks::Fate::CutOff);
            let caught: Vec<_> = finished
                .filter_map(|(hold, outcome)| {
                    if let HoldOutcome::Caught { module, .. } = outcome {
                        Some((module.build_id(), hold.offset))
                    } else {
                        None
                    }
                })
                .collect();
            self.singles += u64::from(caught.len() == 1 && schedule.holds().len() == 1);
            self.pairs += u64::from(caught.len() == 2);
            return self.held.extend(caught);
        }
        self.surveys_running -= 1;
        let mut random = super::randomness(
            self.seed,
            (ticket.branch << 32 | ticket.first.map_or(0, |first| first + 1)) as u64,
        );
        if let Some(first) = ticket.first {
            let remaining = ranking::second_holds(
                &outcome.visits,
                branch.sites[first].thread.clone(),
                &branch.sites,
                &mut random,
            );
            return branch
                .partners
                .extend((!remaining.is_empty()).then_some(Partners {
                    first,
                    tried: 0,
                    remaining,
                }));
        }
        let leader = branch.shape.turns.as_ref().map_or(0, |turns| turns.first);
        branch.sites = ranking::first_holds(&outcome.visits, leader, &mut random);
        let identity = |site: &Visit| {
            format!(
                "{} {} {} {} {}",
                ticket.branch,
                site.thread,
                site.module.build_id(),
                site.offset,
                site.occurrence
            )
        };
        branch.sites.retain(|site| {
            (!branch.is_for_large || site.module.is_large())
                && self
                    .shard
                    .owns(stable_hash(identity(site).as_bytes()) >> 16)
        });
        // Pairs start later than singles, and must not be owed all the time before that.
        (branch.stage, branch.spent[Queue::Pairs as usize]) = (Stage::Surveyed, outcome.elapsed);
        if !branch.is_for_large {
            self.survey_cost = outcome.elapsed;
        }
        if outcome.left_out_large && ticket.branch == 0 {
            let shape = branch.shape.clone();
            self.branches.push(Branch {
                shape,
                weight: 0.01,
                is_for_large: true,
                stage: Stage::Tried,
                ..Branch::default()
            });
        }
    }

    pub fn coverage(&self) -> HoldCoverage {
        HoldCoverage {
            sites_reached: self.reached.len(),
            sites_held: self.held.len(),
            singles_held: self.singles,
            pairs_held: self.pairs,
            exhausted: self.is_spent(),
        }
    }
}

impl Branch {
    fn has_work(&self, queue: Queue) -> bool {
        match (queue, self.stage) {
            (Queue::Singles, Stage::New | Stage::Tried) => true,
            (Queue::Singles, _) => self.singles_issued < self.sites.len(),
            // A site is paired only once it has been held alone.
            (Queue::Pairs, _) => {
                self.scouts_issued < self.singles_issued || !self.partners.is_empty()
            }
        }
    }

    /// The holds of the next trial, whether it is a survey, and the first hold's rank if it is a scout.
    fn take(&mut self, queue: Queue) -> (Vec<Visit>, bool, Option<usize>) {
        if let Stage::New | Stage::Tried = self.stage {
            self.stage = if self.stage == Stage::New {
                Stage::Tried
            } else {
                Stage::Surveying
            };
            return (Vec::new(), self.stage == Stage::Surveying, None);
        }
        if queue == Queue::Singles {
            self.singles_issued += 1;
            return (
                vec![self.sites[self.singles_issued - 1].clone()],
                false,
                None,
            );
        }
        // Pairs go in order of rank times tries: promising first holds get many partners, and all get some.
        const SCOUT_COST: usize = 4;
        let cost = |partners: &Partners| (partners.first + 1) * (partners.tried + 1);
        let scout_cost = (self.scouts_issued < self.singles_issued)
            .then_some((self.scouts_issued + 1) * SCOUT_COST);
        let cheapest = self
            .partners
            .iter()
            .enumerate()
            .min_by_key(|(_, partners)| cost(partners));
        let Some((index, _)) = cheapest
            .filter(|(_, partners)| scout_cost.is_none_or(|scouting| cost(partners) <= scouting))
        else {
            self.scouts_issued += 1;
            return (
                vec![self.sites[self.scouts_issued - 1].clone()],
                true,
                Some(self.scouts_issued - 1),
            );
        };
        let partners = &mut self.partners[index];
        partners.tried += 1;
        let holds = std::iter::once(self.sites[partners.first].clone())
            .chain(partners.remaining.pop())
            .collect();
        if partners.remaining.is_empty() {
            self.partners.swap_remove(index);
        }
        (holds, false, None)
    }
}
