//! Takes from a schedule whatever the failure does not need.

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;

use super::Judge;
use super::experiment::Margin;
use crate::hunt::example::Example;
use crate::hunt::profile::Profile;
use crate::scenario::{Hold, Schedule, Turns};
use crate::supervise::{Catch, HoldOutcome};

impl Judge<'_> {
    pub(super) fn shrink(&self, mut smallest: Example) -> Result<Example> {
        let mut refused = Vec::new();
        while !self.is_late() {
            let mut schedules =
                simpler(&self.first_runs.profile, &smallest, self.first_runs.traced);
            schedules.retain(|schedule| !refused.contains(schedule));
            let fails = |schedule: &Schedule| self.fails_without(&smallest, schedule);
            let Some((index, smaller)) = self.first_of(&schedules, fails)? else {
                break;
            };
            refused.extend(schedules.drain(..index));
            smallest = self.unless_entrances_hide_a_hold(&smallest, smaller)?;
        }
        Ok(smallest)
    }

    /// A wait at an entrance is a delay too, and may be a bystander's. So a hold that forces the
    /// failure by itself is better than entrances that do.
    fn unless_entrances_hide_a_hold(&self, known: &Example, smaller: Example) -> Result<Example> {
        let has_lost_last_hold =
            smaller.schedule.holds().is_empty() && !known.schedule.holds().is_empty();
        let turns = known
            .schedule
            .turns
            .clone()
            .filter(|turns| has_lost_last_hold && !turns.entrances.is_empty());
        let Some(mut turns) = turns.filter(|_| known.schedule.is_of_command()) else {
            return Ok(smaller);
        };
        turns.entrances.clear();
        turns.order.clear();
        let trial = self.optional_trial(known, &known.schedule.with_turns(turns));
        Ok(self
            .test(known, &trial, Margin::Sure)?
            .failure()
            .unwrap_or(smaller))
    }

    fn fails_without(&self, known: &Example, schedule: &Schedule) -> Result<Option<Example>> {
        let trial = self.optional_trial(known, schedule);
        // Most simpler schedules pass, so one trial goes ahead unless there is room for all at once.
        let has_room = self.experiments_at_once() > 1;
        let Some(failed) = self
            .test(
                known,
                &trial,
                if has_room { Margin::Sure } else { Margin::Hint },
            )?
            .failure()
        else {
            return Ok(None);
        };
        // With calls taken away, it may fail for want of them.
        if schedule.lanes != known.schedule.lanes && !schedule.holds().is_empty() {
            let unheld = self.run_one(self.optional_trial(known, &schedule.without_holds()))?;
            if !unheld.findings.is_empty() {
                return Ok(None);
            }
        }
        if has_room {
            return Ok(Some(failed));
        }
        Ok(self.test(known, &trial, Margin::Usual)?.failure())
    }
}

/// The schedules that are one step simpler, the boldest first.
fn simpler(profile: &Profile, known: &Example, can_take_turns: bool) -> Vec<Schedule> {
    let (schedule, lanes) = (&known.schedule, &known.schedule.lanes);
    let mut found = Vec::new();
    let needs_all_calls = profile.needs_all_threads || profile.scenario.has_fixed_check();
    if lanes.len() > 1 && profile.scenario.during.is_none() && !needs_all_calls {
        // If one thread can bring it about by making the calls of two, it is no race.
        found.push(Schedule::solo(
            [&lanes[0].groups[..], &lanes[1].groups].concat(),
        ));
    }
    let Some(turns) = &schedule.turns else {
        if lanes.len() > 1 && can_take_turns {
            let mut in_turn = schedule.with_turns(profile.turns(0));
            in_turn
                .lanes
                .iter_mut()
                .for_each(|lane| lane.delay = Duration::ZERO);
            found.push(in_turn);
        }
        return found;
    };
    if schedule.is_shared_run() {
        return with_part_of_shared_run(schedule, &known.outcome.forcing.holds);
    }
    // An overlap may come by luck so often that it would seem to need no hold.
    if !known.is_overlap_in_command() {
        found.extend(
            with_fewer_holds(turns, &known.outcome.forcing.holds)
                .map(|fewer| schedule.with_turns(fewer)),
        );
    }
    found.extend(
        with_shorter_lists(schedule, turns)
            .into_iter()
            .map(|shorter| schedule.with_turns(shorter)),
    );
    if !profile.needs_all_threads {
        found.extend(with_a_thread_less(profile, schedule, turns));
    }
    if !needs_all_calls {
        found.extend(with_fewer_calls(profile, schedule));
    }
    found
}

/// A run may cost seconds, so the likeliest come first: the last hold that let a thread overtake,
/// the last that caught one, and then halves.
fn with_part_of_shared_run(schedule: &Schedule, outcomes: &[HoldOutcome]) -> Vec<Schedule> {
    let holds = schedule.holds();
    let catches = outcomes
        .iter()
        .enumerate()
        .filter_map(|(index, outcome)| Some((index, outcome.catch()?)));
    let latest = |is_wanted: fn(&Catch) -> bool| {
        let wanted = catches.clone().filter(|(_, catch)| is_wanted(catch));
        wanted
            .max_by_key(|(_, catch)| catch.at)
            .map(|(index, _)| vec![index])
    };
    let caught = catches.clone().map(|(index, _)| index).collect_vec();
    let (earlier, later) = caught.split_at(caught.len() / 2);
    let singles = [latest(|catch| catch.partner.is_some()), latest(|_| true)]
        .into_iter()
        .flatten();
    let choices = singles.chain([later, earlier, &caught].map(Vec::from));
    let keep = |indices: Vec<usize>| {
        let kept = indices.iter().map(|&index| Hold {
            independent: indices.len() > 1,
            ..holds[index].clone()
        });
        schedule.with_holds(kept.collect())
    };
    choices
        .filter(|kept| kept.len() < holds.len())
        .unique()
        .map(keep)
        .collect()
}

/// Without those that caught nobody, without the last, and without one or two from anywhere.
fn with_fewer_holds(turns: &Turns, outcomes: &[HoldOutcome]) -> impl Iterator<Item = Turns> {
    let count = turns.holds.len();
    let caught = outcomes
        .iter()
        .take_while(|outcome| outcome.is_caught())
        .count();
    let singles = (0..count).rev().map(|index| index..index + 1);
    let doubles = (1..count).rev().map(|index| index - 1..index + 1);
    let ranges = std::iter::once(caught..count).chain(singles).chain(doubles);
    ranges
        .filter(|range| !range.is_empty())
        .unique()
        .map(|range| {
            let mut fewer = turns.clone();
            let lists = fewer
                .holds
                .drain(range.clone())
                .flat_map(|hold| hold.then)
                .collect_vec();
            let list = fewer.list_after(range.start);
            list.extend(lists);
            list.dedup();
            fewer.moves_variables &= !fewer.holds.is_empty();
            fewer
        })
}

/// Each list cut down to its last thread, or without one of the others. A call test needs none at all.
fn with_shorter_lists(schedule: &Schedule, turns: &Turns) -> Vec<Turns> {
    const FEW: usize = 6;
    let mut found = Vec::new();
    for holds in 0..=turns.holds.len() {
        let list = turns.clone().list_after(holds).clone();
        let mut shorter = Vec::new();
        if !schedule.is_of_command() && holds == 0 {
            shorter.push(Vec::new());
        }
        shorter.extend(list.last().map(|last| vec![last.clone()]));
        shorter.extend(
            list.first()
                .filter(|_| holds == turns.holds.len())
                .map(|first| vec![first.clone()]),
        );
        if (3..=FEW).contains(&list.len()) {
            shorter.extend(list.iter().cloned().combinations(list.len() - 1));
        } else if list.len() > FEW {
            shorter.push(list[list.len() / 2..].into());
        }
        for kept in shorter
            .into_iter()
            .filter(|kept| kept.len() < list.len())
            .unique()
        {
            let mut changed = turns.clone();
            *changed.list_after(holds) = kept;
            found.push(changed);
        }
    }
    found
}

fn with_a_thread_less(profile: &Profile, schedule: &Schedule, turns: &Turns) -> Option<Schedule> {
    let last = schedule.lanes.len().checked_sub(1)?;
    if last < profile.fewest_threads
        || turns.first == last
        || turns
            .actors()
            .any(|actor| actor.test_thread() == Some(last))
    {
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
    use std::sync::Arc;

    use super::*;
    use crate::checks::Fate;
    use crate::supervise::Outcome;

    #[test]
    fn threads_and_calls_are_taken_away_only_where_the_scenario_works_without() {
        let mut profile = Profile::example();
        let schedule = Schedule::lockstep(&profile.scenario, 3).with_turns(profile.turns(0));
        let outcome = Outcome::imagined(Fate::Exited(1), Default::default(), Default::default());
        let known = Example::new(outcome.findings[0].clone(), schedule, Arc::new(outcome));
        let threads = |profile: &Profile| -> Vec<usize> {
            let found = simpler(profile, &known, true);
            found.iter().map(|schedule| schedule.lanes.len()).collect()
        };
        assert_eq!(threads(&profile)[..3], [1, 2, 3]);
        profile.needs_all_threads = true;
        assert!(threads(&profile).is_empty());
    }
}
