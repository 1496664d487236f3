//! Infers the smallest rules that separate failing orders from passing ones.

use itertools::Itertools;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::{Order, shuffled};

/// More than this describes the failures, and no longer explains them.
const MOST_PAIRS: usize = 5;
const MOST_RULES: usize = 6;
const SEARCH_BUDGET: usize = 100_000;

/// The first library comes before the second.
type LibraryPair = (usize, usize);

/// An order fails if it has all of these pairs. None is implied by the others.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OrderRule(pub Vec<LibraryPair>);

fn has(order: &Order, (first, second): LibraryPair) -> bool {
    order
        .iter()
        .find(|&&library| library == first || library == second)
        == Some(&first)
}

/// The pairs of `order` that `other` has the other way round.
pub fn differences(order: &Order, other: &Order) -> Vec<LibraryPair> {
    order
        .iter()
        .copied()
        .array_combinations()
        .map(|[first, second]| (first, second))
        .filter(|&pair| !has(other, pair))
        .collect()
}

impl OrderRule {
    pub fn holds(&self, order: &Order) -> bool {
        self.0.iter().all(|&pair| has(order, pair))
    }

    pub fn libraries(&self) -> Vec<usize> {
        self.0
            .iter()
            .flat_map(|&(first, second)| [first, second])
            .unique()
            .collect()
    }

    /// A random order in which the rule holds, unless its pairs form a cycle.
    fn sample(&self, count: usize, random: &mut ChaCha8Rng) -> Option<Order> {
        let mut waiting = self.libraries();
        let mut next = |random: &mut ChaCha8Rng| {
            let is_free = |library: &usize| {
                self.0
                    .iter()
                    .all(|(first, second)| second != library || !waiting.contains(first))
            };
            let chosen = *waiting
                .iter()
                .copied()
                .filter(is_free)
                .collect_vec()
                .choose(random)?;
            waiting.retain(|&library| library != chosen);
            Some(chosen)
        };
        // The rule's libraries keep their random places, and only change among themselves.
        let own = self.libraries();
        shuffled(count, random)
            .into_iter()
            .map(|library| {
                if own.contains(&library) {
                    next(random)
                } else {
                    Some(library)
                }
            })
            .collect()
    }
}

/// `None` unless there are both failing and passing orders, and a few short rules separate them.
pub fn infer(observations: &[(Order, bool)]) -> Option<Vec<OrderRule>> {
    let of_kind = |fails: bool| {
        observations
            .iter()
            .filter(|observation| observation.1 == fails)
            .map(|(order, _)| order)
            .collect_vec()
    };
    let (failing, passing) = (of_kind(true), of_kind(false));
    let count = failing.first().and(passing.first())?.len();
    let coverage = |rule: &OrderRule| failing.iter().filter(|order| rule.holds(order)).count();

    let mut rules: Vec<OrderRule> = Vec::new();
    while let Some(order) = failing
        .iter()
        .find(|order| !rules.iter().any(|rule| rule.holds(order)))
    {
        // A rule for this order needs, against each passing order, one pair on which the two differ.
        let needs = passing
            .iter()
            .map(|other| differences(order, other))
            .sorted_by_key(Vec::len)
            .collect_vec();
        let mut budget = SEARCH_BUDGET;
        let smallest = (1..=MOST_PAIRS)
            .map(|size| hitting_sets(&needs.iter().collect_vec(), size, &mut budget))
            .find(|found| !found.is_empty())?;
        rules.push(
            smallest
                .into_iter()
                .map(|pairs| OrderRule(pairs.into_iter().sorted().collect()))
                .max_by_key(coverage)?,
        );
        if rules.len() > 3 * MOST_RULES.max(count) {
            return None;
        }
    }
    rules.sort_by_key(coverage);
    for rule in rules.clone() {
        if failing.iter().all(|order| {
            rules
                .iter()
                .any(|other| *other != rule && other.holds(order))
        }) {
            rules.retain(|other| *other != rule);
        }
    }
    rules.sort();
    (rules.len() <= MOST_RULES.max(count)).then_some(rules)
}

/// The ways to choose at most `size` pairs so that each list has one of them.
fn hitting_sets(
    lists: &[&Vec<LibraryPair>],
    size: usize,
    budget: &mut usize,
) -> Vec<Vec<LibraryPair>> {
    let Some(shortest) = lists.first() else {
        return vec![Vec::new()];
    };
    let mut found = Vec::new();
    for &pair in shortest.iter() {
        if size == 0 || *budget == 0 {
            break;
        }
        *budget -= 1;
        let rest = lists
            .iter()
            .copied()
            .filter(|list| !list.contains(&pair))
            .take(if size == 1 { 1 } else { usize::MAX })
            .collect_vec();
        found.extend(
            hitting_sets(&rest, size - 1, budget)
                .into_iter()
                .map(|pairs| [pairs, vec![pair]].concat()),
        );
    }
    found
}

/// Orders that could refute the rules: some in which each holds, and some with one pair reversed.
pub fn orders_to_test(
    rules: &[OrderRule],
    count: usize,
    effort: usize,
    random: &mut ChaCha8Rng,
) -> Vec<Order> {
    let mut orders = Vec::new();
    for rule in rules {
        orders.extend((0..2 * effort).filter_map(|_| rule.sample(count, random)));
        for index in 0..rule.0.len() {
            let mut near_miss = rule.clone();
            near_miss.0[index] = (rule.0[index].1, rule.0[index].0);
            orders.extend((0..effort).filter_map(|_| near_miss.sample(count, random)));
        }
    }
    orders.into_iter().unique().collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rand::SeedableRng;

    use super::*;

    fn observe(count: usize, fails: impl Fn(&Order) -> bool) -> Vec<(Order, bool)> {
        (0..count)
            .permutations(count)
            .map(|order| (order.clone(), fails(&order)))
            .collect()
    }

    /// Up to three pairs that some order of five libraries has.
    fn rule() -> impl Strategy<Value = OrderRule> {
        let pairs = |order: Order| {
            proptest::sample::subsequence(
                differences(&order, &order.iter().rev().copied().collect()),
                1..=3,
            )
        };
        Just((0..5).collect_vec())
            .prop_shuffle()
            .prop_flat_map(pairs)
            .prop_map(OrderRule)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(100))]

        #[test]
        fn one_rule_is_recovered_without_its_implied_pairs(planted in rule()) {
            let observations = observe(5, |order| planted.holds(order));
            let is_needed = |pair: &LibraryPair| observations.iter().any(|(order, fails)| !fails && planted.0.iter().all(|other| other == pair || has(order, *other)));
            prop_assert_eq!(infer(&observations), Some(vec![OrderRule(planted.0.iter().copied().filter(is_needed).sorted().collect())]));
        }

        #[test]
        fn two_rules_are_explained_exactly(first in rule(), second in rule()) {
            let observations = observe(5, |order| first.holds(order) || second.holds(order));
            prop_assume!(observations.iter().any(|(_, fails)| !fails));
            let rules = infer(&observations).unwrap();
            prop_assert!(observations.iter().all(|(order, fails)| rules.iter().any(|rule| rule.holds(order)) == *fails));
            prop_assert!(rules.len() <= 2, "{rules:?}");
        }

        #[test]
        fn tests_lie_on_both_sides_of_a_rule(planted in rule(), seed in any::<u64>()) {
            let orders = orders_to_test(std::slice::from_ref(&planted), 9, 4, &mut ChaCha8Rng::seed_from_u64(seed));
            prop_assert!(orders.iter().all(|order| order.iter().copied().sorted().eq(0..9)));
            prop_assert!(orders.iter().any(|order| planted.holds(order)) && orders.iter().any(|order| !planted.holds(order)));
        }
    }

    #[test]
    fn failures_without_a_pattern_get_no_rule() {
        let is_odd = |order: &Order| differences(order, &(0..5).collect()).len() % 2 == 1;
        assert_eq!(infer(&observe(5, is_odd)), None);
        assert_eq!(infer(&observe(3, |_| true)), None);
        assert_eq!(infer(&observe(3, |_| false)), None);
    }
}
