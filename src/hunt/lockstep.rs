//! All threads make the same call together.

use rand::RngExt;

use super::profile::Profile;
use super::settings::randomness;
use crate::scenario::Schedule;

pub fn schedule(profile: &Profile, seed: u64, index: u64) -> Schedule {
    let scenario = &profile.scenario;
    Schedule::lockstep(
        scenario,
        randomness(seed, index).random_range(profile.fewest_threads..=scenario.threads),
    )
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn thread_counts_run_from_two_to_n_in_the_given_order() {
        let schedules: Vec<Schedule> = (0..64)
            .map(|index| schedule(&Profile::example(), 1, index))
            .collect();
        assert_eq!(
            schedules
                .iter()
                .map(|schedule| schedule.lanes.len())
                .sorted()
                .dedup()
                .collect_vec(),
            [2, 3, 4]
        );
        assert!(
            schedules
                .iter()
                .flat_map(|schedule| &schedule.lanes)
                .all(|lane| lane.groups == [0, 1, 2])
        );
    }
}
