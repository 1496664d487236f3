//! Random orders of a run's steps, for faults that take more preemptions than can all be tried.
//!
//! A thread is drawn in proportion to the steps that it has left, which makes all orders about
//! equally likely. Where a new order changes a thread's path, the rest of the schedule goes unused.

use std::collections::VecDeque;

use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};

use super::path::Path;
use super::steps::{Knowledge, Move, Run, TreeStep};
use crate::scenario::Turns;

/// A schedule with more holds than this is too hard to shrink and to read.
const MOST_SWITCHES: usize = 24;
/// In steps. Planning a path takes the square of its length.
const LONGEST_TURN: usize = 64;

pub fn write(
    knowledge: &Knowledge,
    run: &Run,
    random: &mut impl Rng,
    turns: &mut Turns,
) -> Option<()> {
    let mut left: Vec<VecDeque<&TreeStep>> = vec![VecDeque::new(); knowledge.actors.len()];
    for one in &run.moves {
        if let Move::Step(step) = one {
            left[step.thread].push_back(step);
        }
    }
    // A long run would use up its switches at its very start, unless threads keep their turns.
    let longest_turn = random.random_range(
        1..=run
            .moves
            .len()
            .div_ceil(MOST_SWITCHES)
            .clamp(1, LONGEST_TURN),
    );
    let mut path = Path::new(knowledge, &run.first);
    for _ in 0..MOST_SWITCHES {
        let able = path.able_threads();
        let Ok(&thread) = able.choose_weighted(random, |&thread| left[thread].len()) else {
            break;
        };
        for _ in 0..random.random_range(1..=longest_turn) {
            if path.able_threads().contains(&thread)
                && let Some(step) = left[thread].pop_front()
            {
                path.push(step, 1);
            }
        }
    }
    path.write(None, turns);
    (!turns.order.is_empty()).then_some(())
}
