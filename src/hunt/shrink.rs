//! The schedules that are one step simpler than a given one.

use std::time::Duration;

use itertools::Itertools;

use super::Profile;
use super::hold::turns;
use crate::scenario::{Actor, Crowd, Hold, Schedule, Turns};
use crate::supervise::{Catch, HoldOutcome};

/// The boldest come first.
pub fn simpler(profile: &Profile, schedule: &Schedule, can_take_turns: bool) -> Vec<Schedule> {
    let lanes = &schedule.lanes;
    let mut found = Vec::new();
    let needs_all_calls = profile.needs_all_threads || profile.scenario.has_fixed_check();
    if lanes.len() > 1 && profile.scenario.during.is_none() && !needs_all_calls {
        // If one thread can bring it about by making the calls of two, it is no race.
        found.push(Schedule::solo(
            [&lanes[0].groups[..], &lanes[1].groups].concat(),
        ));
    }
    match &schedule.turns {
        Some(current) => {
            found.extend(with_a_hold_less(schedule, current));
            if !profile.needs_all_threads {
                found.extend(with_a_thread_less(profile, schedule, current));
            }
            if !needs_all_calls {
                found.extend(with_fewer_calls(profile, schedule));
            }
        }
        None if lanes.len() > 1 && can_take_turns => {
            let mut in_turn = schedule.clone();
            in_turn.turns = Some(turns(profile, 0));
            for lane in &mut in_turn.lanes {
                lane.delay = Duration::ZERO;
            }
            found.push(in_turn);
        }
        None => {}
    }
    found
}

/// For a command, whose failing trial had these `outcomes`. A run may cost seconds, so the likeliest
/// come first: the last hold that let a thread overtake, the last that caught one, and then halves.
pub fn with_fewer_holds(schedule: &Schedule, outcomes: &[HoldOutcome]) -> Vec<Schedule> {
    const FEW: usize = 4;
    let holds = schedule.holds();
    let mut caught = (0..holds.len())
        .filter(|&index| outcomes[index].is_caught())
        .collect_vec();
    let latest = |is_wanted: fn(&Catch) -> bool| {
        let catches = caught
            .iter()
            .filter_map(|&index| Some((index, outcomes[index].catch()?)));
        let wanted = catches.filter(|(_, catch)| is_wanted(catch));
        wanted
            .max_by_key(|(_, catch)| catch.at)
            .map(|(index, _)| vec![index])
    };
    let mut choices = Vec::new();
    if holds.iter().any(|hold| hold.independent) {
        choices.extend(latest(|catch| catch.partner.is_some()));
        choices.extend(latest(|_| true));
    }
    if caught.len() > FEW {
        let later = caught.split_off(caught.len() / 2);
        choices.extend([later.clone(), caught.clone(), [caught, later].concat()]);
    } else {
        choices.extend(
            caught
                .iter()
                .copied()
                .combinations(caught.len().saturating_sub(1)),
        );
        choices.push(caught);
    }
    let keep = |indices: Vec<usize>| {
        let kept = indices.iter().map(|&index| Hold {
            independent: holds[index].independent && indices.len() > 1,
            ..holds[index].clone()
        });
        schedule.with_holds(kept.collect())
    };
    let fewer = choices.into_iter().filter(|kept| kept.len() < holds.len());
    let mut simpler = fewer.unique().map(keep).collect_vec();
    if holds.is_empty() && schedule.turns.is_some() {
        simpler.push(schedule.without_holds());
    }
    simpler
}

/// Where a command fails by the order of its entrances alone: the schedules in which a thread that
/// had to wait enters first, and is held there until the one that led has passed.
pub fn with_a_wait_as_hold(schedule: &Schedule) -> Vec<Schedule> {
    let Some(turns) = &schedule.turns else {
        return Vec::new();
    };
    let held_at = |index: usize| {
        let mut entrances = turns.entrances.clone();
        entrances[..=index].rotate_right(1);
        let hold = Hold {
            until: vec![turns.entrances[0].clone()],
            ..entrances[0].clone().hold(Actor::AnyOf(Crowd::Everybody), 1)
        };
        Schedule::of_command(turns.patience, entrances, vec![hold])
    };
    (1..turns.entrances.len()).map(held_at).collect()
}

fn with_a_hold_less(schedule: &Schedule, current: &Turns) -> Vec<Schedule> {
    let without = |index: usize| {
        let mut holds = current.holds.clone();
        holds.remove(index);
        schedule.with_holds(holds)
    };
    (0..current.holds.len()).map(without).collect()
}

fn with_a_thread_less(profile: &Profile, schedule: &Schedule, current: &Turns) -> Option<Schedule> {
    let last = schedule.lanes.len() - 1;
    let is_held = current
        .holds
        .iter()
        .any(|hold| hold.thread.racer() == Some(last));
    if last < profile.fewest_threads || current.first == last || is_held {
        return None;
    }
    let mut smaller = schedule.clone();
    smaller.lanes.pop();
    Some(smaller)
}

fn with_fewer_calls(profile: &Profile, schedule: &Schedule) -> Vec<Schedule> {
    let lanes = &schedule.lanes;
    let mut found = Vec::new();
    // One group each, if the trouble is between groups that work as first calls too.
    let works_first = |group: usize| profile.orders.iter().any(|order| order[0] == group);
    for position in 1..lanes
        .iter()
        .map(|lane| lane.groups.len())
        .min()
        .unwrap_or(0)
    {
        if lanes.iter().all(|lane| works_first(lane.groups[position])) {
            let mut smaller = schedule.clone();
            for lane in &mut smaller.lanes {
                lane.groups = vec![lane.groups[position]];
            }
            found.push(smaller);
        }
    }
    // Otherwise only from the end: the start of an order that works, works too.
    for thread in (0..lanes.len()).filter(|&thread| lanes[thread].groups.len() > 1) {
        let mut smaller = schedule.clone();
        smaller.lanes[thread].groups.pop();
        found.push(smaller);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_and_calls_are_taken_away_only_where_the_scenario_works_without() {
        let mut profile = Profile::example();
        let mut schedule = Schedule::lockstep(&profile.scenario, 3);
        schedule.turns = Some(turns(&profile, 0));
        let threads = |profile: &Profile| -> Vec<usize> {
            let found = simpler(profile, &schedule, true);
            found.iter().map(|schedule| schedule.lanes.len()).collect()
        };
        assert_eq!(threads(&profile)[..3], [1, 2, 3]);
        profile.needs_all_threads = true;
        assert!(threads(&profile).is_empty());
    }
}
