//! Runs a call test or a command under many load orders, and finds the rule that tells which fail.

mod cause;
mod cover;
mod lab;
mod rules;

use anyhow::Result;
use itertools::Itertools;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

pub use crate::report::Via;
pub use cause::causes;
pub use cover::MOST_LIBRARIES;
pub use lab::{OrderLab, Setup, ToolSighting};
pub use rules::OrderRule;

use crate::interrupt;
use crate::workers::Shard;
use lab::OrderTally;

/// Indices of the libraries, first to last.
pub type Order = Vec<usize>;

#[derive(Debug, PartialEq)]
pub enum OrderExplanation {
    AllPass,
    /// Every order fails, at least now and then.
    AllFail,
    Rules(Vec<OrderRule>),
    Unexplained,
}

pub struct Experiment {
    /// The orders of the plan; any others in the lab were run to confirm a rule.
    pub planned: Vec<Order>,
    /// Whether the plan, over all shards, has every order.
    pub is_exhaustive: bool,
    pub explanation: OrderExplanation,
}

/// Rounds of guessing a rule and trying to refute it.
const ROUNDS: usize = 16;
/// Once any order is flaky, a few runs no longer tell the others apart.
const FLAKY_FACTOR: u64 = 4;

pub fn experiment(lab: &mut OrderLab, seed: u64, shard: Shard) -> Result<Experiment> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let count = lab.setup.libraries.len();
    let (orders, is_exhaustive) = cover::plan(count, &mut random);
    let planned: Vec<Order> = (0..)
        .zip(orders)
        .filter(|&(index, _)| shard.owns(index))
        .map(|(_, order)| order)
        .collect();
    lab.run(&planned, lab.setup.runs)?;
    let explanation = explain(lab, is_exhaustive && shard == Shard::WHOLE, &mut random)?;
    Ok(Experiment {
        planned,
        is_exhaustive,
        explanation,
    })
}

/// Which orders a rule is to account for.
#[derive(Clone, Copy, PartialEq)]
enum Failing {
    Ever,
    /// For a broken order among orders that are all a little flaky.
    Always,
}

impl Failing {
    fn includes(self, tally: &OrderTally) -> bool {
        match self {
            Failing::Ever => tally.failures > 0,
            Failing::Always => tally.failures == tally.runs,
        }
    }
}

fn explain(
    lab: &mut OrderLab,
    has_every_order: bool,
    random: &mut ChaCha8Rng,
) -> Result<OrderExplanation> {
    let count = lab.setup.libraries.len();
    let (mut last_guess, mut support) = (None, Support::default());
    for round in (0..ROUNDS).take_while(|_| !interrupt::requested()) {
        let is_flaky = lab.tallies().any(|(_, tally)| tally.is_flaky());
        let runs = lab.setup.runs * if is_flaky { FLAKY_FACTOR } else { 1 };
        let short_of_runs: Vec<Order> = lab
            .tallies()
            .filter(|(_, tally)| tally.runs < runs)
            .map(|(order, _)| order.clone())
            .collect();
        lab.run(&short_of_runs, runs - lab.setup.runs)?;
        if lab.tallies().all(|(_, tally)| tally.failures == 0) {
            return Ok(OrderExplanation::AllPass);
        }
        let infer = |failing: Failing| {
            let observations = lab
                .tallies()
                .map(|(order, tally)| (order.clone(), failing.includes(&tally)));
            Some((failing, rules::infer(&observations.collect_vec())?))
        };
        let Some((failing, rules)) = infer(Failing::Ever).or_else(|| infer(Failing::Always)) else {
            if has_every_order || round > 2 {
                break;
            }
            lab.run(
                &(0..16)
                    .map(|_| shuffled(count, random))
                    .unique()
                    .collect_vec(),
                runs,
            )?;
            continue;
        };
        if last_guess.replace((failing, rules.clone())) != Some((failing, rules.clone())) {
            support = Support::default();
        }

        // Further runs, in orders that the rules say must fail and in orders that only just escape them.
        let effort = if has_every_order { 2 } else { 12 };
        let orders = rules::orders_to_test(&rules, count, effort, random);
        let failures = lab.run(&orders, runs)?;
        let predicts = |order: &Order| rules.iter().any(|rule| rule.holds(order));
        for (order, failures) in orders.iter().zip(failures) {
            support.add(predicts(order), failures, runs);
        }
        let is_refuted = lab
            .tallies()
            .any(|(order, tally)| failing.includes(&tally) != predicts(order));
        let is_flaky = lab.tallies().any(|(_, tally)| tally.is_flaky());
        if !is_refuted
            && !interrupt::requested()
            && (!is_flaky || support.is_beyond_chance(failing))
        {
            return Ok(OrderExplanation::Rules(rules));
        }
    }
    Ok(if lab.tallies().all(|(_, tally)| tally.failures > 0) {
        OrderExplanation::AllFail
    } else {
        OrderExplanation::Unexplained
    })
}

fn shuffled(count: usize, random: &mut ChaCha8Rng) -> Order {
    let mut order: Order = (0..count).collect();
    order.shuffle(random);
    order
}

#[derive(Default)]
struct Runs {
    all: u64,
    failed: u64,
}

/// The runs made since the rules were guessed, in orders that those cover and in the others.
#[derive(Default)]
struct Support {
    inside: Runs,
    outside: Runs,
}

impl Support {
    fn add(&mut self, is_inside: bool, failures: u64, runs: u64) {
        let side = if is_inside {
            &mut self.inside
        } else {
            &mut self.outside
        };
        side.all += runs;
        side.failed += failures;
    }

    /// Whether failures that ignore the order would fall this neatly less than once in 10,000 times.
    fn is_beyond_chance(&self, failing: Failing) -> bool {
        let Self { inside, outside } = self;
        // Every failure has fallen inside the rules, or every pass outside them.
        let (side, events) = match failing {
            Failing::Ever => (inside, inside.failed),
            Failing::Always => (outside, outside.all - outside.failed),
        };
        let share = side.all as f64 / (inside.all + outside.all) as f64;
        share.powf(events as f64) < 1e-4
    }
}
