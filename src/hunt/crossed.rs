//! Threads make different first calls, at seeded offsets.

use std::time::Duration;

use rand::RngExt;

use super::profile::Profile;
use super::settings::randomness;
use crate::scenario::Schedule;

const SHORTEST_OFFSET: Duration = Duration::from_nanos(100);

pub fn schedule(profile: &Profile, seed: u64, index: u64) -> Schedule {
    let (scenario, orders) = (&profile.scenario, &profile.orders);
    let mut random = randomness(seed, index);
    let threads = random.random_range(profile.fewest_threads..=scenario.threads);
    // Neighbours in the list start differently, so consecutive orders give different first calls.
    let (first, barriers) = (random.random_range(0..orders.len()), random.random());
    let mut schedule = Schedule::new(scenario, threads, barriers, |thread| {
        &orders[(first + thread) % orders.len()]
    });

    // A window may be anywhere in the start-up and of any width, so every scale gets equal weight.
    let longest = profile
        .duration
        .clamp(Duration::from_micros(20), Duration::from_millis(100));
    for lane in &mut schedule.lanes {
        if random.random() {
            lane.delay = SHORTEST_OFFSET.mul_f64(
                longest
                    .div_duration_f64(SHORTEST_OFFSET)
                    .powf(random.random()),
            );
        }
    }
    schedule
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_calls_differ_and_only_working_orders_are_used() {
        let mut profile = Profile::example();
        profile.orders.pop();
        for schedule in (0..64).map(|index| schedule(&profile, 1, index)) {
            assert_ne!(schedule.lanes[0].groups[0], schedule.lanes[1].groups[0]);
            assert!(schedule.lanes.iter().all(
                |lane| profile.orders.contains(&lane.groups) && lane.delay <= profile.duration
            ));
        }
    }

    #[test]
    fn the_seed_decides_everything() {
        let run = |seed| {
            (0..16)
                .map(|index| schedule(&Profile::example(), seed, index))
                .collect::<Vec<_>>()
        };
        assert_eq!(run(7), run(7));
        assert_ne!(run(7), run(8));
    }
}
