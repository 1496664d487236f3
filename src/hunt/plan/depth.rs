//! How many preemptions a search owes, and which shape's tree is asked next.

use super::Planner;
use super::obligations::{Doubt, Obligation, Obstacle, Standing};
use super::queue::Work;
use super::tree::Question;
use crate::checks::Fate;
use crate::hunt::model::Model;
use crate::hunt::settings::randomness;
use crate::scenario::Schedule;
use crate::supervise::Outcome;

/// The orders grow as the steps to the power of the preemptions. These are the most steps, in all
/// shapes together, at which each depth still takes no more than some thousand runs.
const DEPTHS: [(usize, u32); 3] = [(48, 3), (128, 2), (400, 1)];
/// With more threads than this, even their orders without a preemption are too many.
const MOST_THREADS: usize = 4;

impl Planner {
    pub(super) fn has_fewest_threads(&self, shape: usize) -> bool {
        self.shapes[shape].schedule.lanes.len() == self.fewest_test_threads
    }

    /// The shapes with the fewest threads, of those that are this shard's.
    fn deep_shapes(&self) -> Vec<usize> {
        let shapes = self
            .native_shapes()
            .into_iter()
            .filter(|&shape| self.settings.shard.owns(shape as u64));
        shapes
            .filter(|&shape| self.has_fewest_threads(shape))
            .collect()
    }

    /// `None` if the subject is not small.
    pub(super) fn owed_depth(&self) -> Option<u32> {
        let mut steps = 0;
        for shape in self.deep_shapes() {
            let (threads, own) = self.shapes[shape].tree.size()?;
            steps += (threads <= MOST_THREADS).then_some(own)?;
        }
        let (_, depth) = DEPTHS.into_iter().find(|&(most, _)| steps <= most)?;
        Some(depth)
    }

    /// Every order with at most this many preemptions has been tried.
    pub(super) fn covered_depth(&self) -> Option<u32> {
        let owed = self.owed_depth().unwrap_or(0);
        let shapes = self.deep_shapes().into_iter();
        shapes
            .map(|shape| self.shapes[shape].tree.depth(owed))
            .min()?
    }

    pub(super) fn review_depth(&mut self) {
        let owed = self.owed_depth();
        for shape in self.deep_shapes() {
            let tree = &self.shapes[shape].tree;
            let standing = match owed {
                None => Standing::Impossible(Obstacle::NotSmall),
                Some(depth) if tree.frontier().is_some_and(|untried| untried <= depth) => {
                    Standing::Open
                }
                Some(depth) => tree
                    .gap_within(depth)
                    .map_or(Standing::Forced, Standing::Unknown),
            };
            self.obligations.set(Obligation::Depth(shape), standing);
        }
    }

    pub(super) fn next_owed_question(&mut self) -> Option<(Work, Schedule)> {
        self.next_question(self.owed_depth()?)
    }

    pub(super) fn next_deeper_question(&mut self) -> Option<(Work, Schedule)> {
        self.next_question(u32::MAX)
    }

    fn next_question(&mut self, depth: u32) -> Option<(Work, Schedule)> {
        let mut shapes = self.deep_shapes();
        shapes.sort_by_key(|&shape| self.shapes[shape].tree.frontier());
        let found = shapes.into_iter().find_map(|shape| {
            let mut schedule = self.with_entrances(shape);
            let question = self.shapes[shape]
                .tree
                .ask(depth, schedule.turns.as_mut()?)?;
            Some((Work::Ask(shape, question), schedule))
        });
        // A tree may have got to its end with no further run.
        self.review_depth();
        found
    }

    pub(super) fn next_shuffle(&mut self) -> Option<(Work, Schedule)> {
        let mut random = randomness(self.settings.seed, self.settings.shard.nth(self.issued));
        // They come first.
        let count = self.native_shapes().len();
        let first = rand::RngExt::random_range(&mut random, 0..count);
        let shard = self.settings.shard;
        let mut own = (first..first + count).filter(|shape| shard.owns((shape % count) as u64));
        own.find_map(|shape| {
            let mut schedule = self.with_entrances(shape % count);
            self.shapes[shape % count]
                .tree
                .shuffle(&mut random, schedule.turns.as_mut()?)?;
            Some((Work::Shuffle(shape % count), schedule))
        })
    }

    fn with_entrances(&self, shape: usize) -> Schedule {
        let mut schedule = self.shapes[shape].schedule.clone();
        if let Some(turns) = &mut schedule.turns {
            turns.entrances = self.shapes[shape]
                .entrances
                .iter()
                .map(|site| site.place())
                .collect();
        }
        schedule
    }

    pub(super) fn after_question(
        &mut self,
        shape: usize,
        question: Question,
        outcome: &Outcome,
        model: &Model,
    ) {
        let tree = &mut self.shapes[shape].tree;
        if outcome.fate == Fate::CutOff {
            tree.answer(question, Err(Doubt::NoTime));
        } else if !outcome.findings.is_empty() {
            tree.answer(question, Err(Doubt::Failed));
        } else {
            let steps = tree.learn(model);
            tree.answer(question, Ok(&steps));
        }
    }
}
