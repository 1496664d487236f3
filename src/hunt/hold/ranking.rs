//! The order in which sites are tried.

use std::collections::HashSet;

use itertools::Itertools;
use rand::Rng;
use rand::seq::SliceRandom;

use crate::elf::Module;
use crate::scenario::Actor;
use crate::supervise::Visit;

/// Keeps memory flat in a large library, where no budget would reach the rest anyway.
const MOST_PARTNERS: usize = 512;

fn site(visit: &Visit) -> (*const Module, u64) {
    (visit.module, visit.offset)
}

/// Best first. Start-up races live in the code that a first call reaches and a second does not,
/// and next to stores, atomics and calls.
pub fn first_holds(visits: &[Visit], leader: usize, random: &mut impl Rng) -> Vec<Visit> {
    let is_follower =
        |visit: &Visit| matches!(visit.thread, Actor::Racer(thread) if thread != leader);
    let reached_again: HashSet<_> = visits
        .iter()
        .filter(|visit| is_follower(visit))
        .map(site)
        .collect();
    let tier = |visit: &Visit| {
        let flaws = [
            (1, !visit.changes_things),
            (2, reached_again.contains(&site(visit))),
            (3, visit.module.label.contains("libstdc++")),
            (4, visit.occurrence > 1),
            (5, is_follower(visit)),
        ];
        flaws
            .iter()
            .filter(|(_, applies)| *applies)
            .map(|(cost, _)| cost)
            .sum::<u32>()
    };
    let tiers = visits
        .iter()
        .cloned()
        .into_group_map_by(tier)
        .into_iter()
        .sorted_by_key(|&(tier, _)| tier);
    tiers
        .flat_map(|(_, visits)| {
            spread(visits.len(), random)
                .into_iter()
                .map(move |index| visits[index].clone())
        })
        .collect()
}

/// Best last. A site that the thread reaches only while another is held is the most telling.
pub fn second_holds(
    visits: &[Visit],
    held: Actor,
    usual: &[Visit],
    random: &mut impl Rng,
) -> Vec<Visit> {
    let usual: HashSet<_> = usual
        .iter()
        .map(|visit| (visit.thread.clone(), site(visit)))
        .collect();
    let mut visits = visits.to_vec();
    visits.shuffle(random);
    visits.sort_by_key(|visit| {
        (
            visit.thread == held,
            visit.occurrence > 1,
            usual.contains(&(visit.thread.clone(), site(visit))),
        )
    });
    visits.into_iter().take(MOST_PARTNERS).rev().collect()
}

/// Positions in a trace, taken in turn from its start, from its end and at random. Narrow windows
/// cluster where a guard is entered and left; a wide one is hit sooner at random.
fn spread(count: usize, random: &mut impl Rng) -> Vec<usize> {
    let mut shuffled: Vec<usize> = (0..count).collect();
    shuffled.shuffle(random);
    shuffled
        .into_iter()
        .enumerate()
        .flat_map(|(index, anywhere)| [index, count - 1 - index, anywhere])
        .unique()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_position_comes_once_and_the_ends_come_first() {
        let order = spread(100, &mut crate::hunt::randomness(1, 0));
        assert_eq!(order[..2], [0, 99]);
        assert_eq!(
            order.into_iter().sorted().collect_vec(),
            (0..100).collect_vec()
        );
    }
}
