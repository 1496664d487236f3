//! The arrangements of threads and calls within which holds are tried.

use itertools::{Itertools, iproduct};

use crate::hunt::profile::Profile;
use crate::scenario::{Plan, Schedule, Subject};

/// More threads than this add nothing to a schedule in which only one runs at a time.
const MOST_THREADS: usize = 8;

/// Each shape, with its share of the time. The simplest come first and get the most.
pub fn all(profile: &Profile) -> Vec<(Schedule, f64)> {
    let (scenario, orders) = (&profile.scenario, &profile.orders);
    if scenario.subject() != Subject::CallTest {
        return vec![(profile.command_in_turns(), 1.0)];
    }
    let fewest = profile.fewest_threads;
    let counts = [fewest, fewest + 1, MOST_THREADS.max(fewest + 1)]
        .map(|threads| threads.min(scenario.threads));
    // Where all threads are alike, it does not matter which starts.
    let is_symmetric =
        scenario.during.is_none() && scenario.groups.iter().all(|group| group.threads.is_none());
    let is_new_start = |order: usize| {
        orders[..order]
            .iter()
            .all(|earlier| earlier[0] != orders[order][0])
    };

    let mut shapes: Vec<(Schedule, f64)> = Vec::new();
    for (rank, threads) in counts.into_iter().dedup().enumerate() {
        let leaders = if is_symmetric {
            1
        } else {
            threads.min(MOST_THREADS)
        };
        for (lead, shift, barriers, first) in
            iproduct!(0..orders.len(), 0..orders.len(), [true, false], 0..leaders)
        {
            if rank > 0 && shift > 1 {
                continue;
            }
            let order_of = |thread: usize| (lead + thread * shift) % orders.len();
            let shape = Schedule {
                turns: Some(profile.turns(first)),
                ..Schedule::new(scenario, threads, barriers, |thread| {
                    &orders[order_of(thread)]
                })
            };
            let novelty = if is_new_start(order_of(0)) && is_new_start(order_of(1)) {
                1.0
            } else {
                0.1
            };
            shapes.push((
                shape,
                novelty * [1.0, 0.3, 0.1][rank] * if barriers { 1.0 } else { 0.5 },
            ));
        }
    }
    shapes.sort_by(|a, b| b.1.total_cmp(&a.1));
    let behaviour = |shape: &Schedule| {
        (
            Plan::new(scenario, shape).calls,
            shape.turns.as_ref().map(|turns| turns.first),
        )
    };
    shapes
        .into_iter()
        .unique_by(|(shape, _)| behaviour(shape))
        .take(256)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_two_first_calls_meet_with_and_without_barriers() {
        let shapes = all(&Profile::example());
        let pairs = shapes.iter().filter(|(shape, _)| shape.lanes.len() == 2);
        assert_eq!(
            pairs
                .map(|(shape, _)| (
                    shape.lanes[0].groups[0],
                    shape.lanes[1].groups[0],
                    shape.barriers
                ))
                .unique()
                .count(),
            3 * 3 * 2
        );
        assert_eq!(
            shapes.iter().map(|(shape, _)| shape.lanes.len()).max(),
            Some(4)
        );
    }

    #[test]
    fn one_call_has_one_shape_for_each_thread_count() {
        let mut profile = Profile::example();
        profile.scenario.groups.truncate(1);
        profile.orders = vec![vec![0]];
        assert_eq!(
            all(&profile)
                .iter()
                .map(|(shape, _)| shape.lanes.len())
                .collect_vec(),
            [2, 3, 4]
        );
    }
}
