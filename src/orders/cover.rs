//! Chooses the orders to try.

use std::collections::BTreeSet;

use itertools::Itertools;
use rand_chacha::ChaCha8Rng;

use super::{Order, shuffled};

pub const MOST_LIBRARIES: usize = 32;
const MOST_FOR_EVERY_ORDER: usize = 6;

/// Every order if there are few libraries, and then true. Otherwise a set in which every three
/// libraries come in each of their six orderings.
pub fn plan(count: usize, random: &mut ChaCha8Rng) -> (Vec<Order>, bool) {
    const CANDIDATES: usize = 16;
    if count <= MOST_FOR_EVERY_ORDER {
        return ((0..count).permutations(count).collect(), true);
    }
    let mut uncovered: BTreeSet<[usize; 3]> = (0..count)
        .permutations(3)
        .map(|three| [three[0], three[1], three[2]])
        .collect();
    let mut orders: Vec<Order> = Vec::new();
    while let Some(&wanted) = uncovered.first() {
        let candidate = |_| {
            // Putting one missing ordering in by hand makes sure of progress.
            let mut three = wanted.into_iter();
            shuffled(count, random)
                .into_iter()
                .filter_map(|library| {
                    if wanted.contains(&library) {
                        three.next()
                    } else {
                        Some(library)
                    }
                })
                .collect_vec()
        };
        let best = (0..CANDIDATES)
            .map(candidate)
            .max_by_key(|order| {
                threes(order)
                    .filter(|three| uncovered.contains(three))
                    .count()
            })
            .unwrap_or_default();
        threes(&best).for_each(|three| _ = uncovered.remove(&three));
        orders.push(best);
    }
    (orders, false)
}

fn threes(order: &Order) -> impl Iterator<Item = [usize; 3]> {
    order.iter().copied().array_combinations()
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn few_libraries_get_every_order() {
        let (orders, is_exhaustive) = plan(5, &mut ChaCha8Rng::seed_from_u64(1));
        assert!(is_exhaustive && orders.iter().unique().count() == 120);
    }

    #[test]
    fn many_libraries_get_every_ordering_of_every_three() {
        let (orders, is_exhaustive) = plan(10, &mut ChaCha8Rng::seed_from_u64(1));
        assert!(!is_exhaustive && orders.len() < 40);
        assert!(
            orders
                .iter()
                .all(|order| order.iter().copied().sorted().eq(0..10))
        );
        assert_eq!(orders.iter().flat_map(threes).unique().count(), 10 * 9 * 8);
    }
}
