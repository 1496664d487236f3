//! Which visits of a trace are worth a hold, and in what order.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use rand::Rng;
use rand::seq::SliceRandom;

use crate::hunt::hold::conflicts::{self, Conflict, Predecessors};
use crate::scenario::Actor;
use crate::supervise::{Deed, Home, Site, Touch, Visit};

/// Of a loop, these many rounds and the last are held.
const FIRST_ROUNDS: u32 = 3;

pub struct Candidate<'a> {
    pub visit: &'a Visit,
    /// The conflicts that a hold there forces; none for a site at which no threads were seen to meet.
    pub forces: Vec<Conflict>,
    /// It only comes just after a conflicting visit, and forces the order that the trace had.
    pub is_after: bool,
}

/// Best first: those that conflict, those just after them, and then the rest. `focus` is a variable
/// that a held thread is about to set up, and whose other users come before all.
pub fn candidates<'a>(
    visits: &'a [Visit],
    focus: Option<Site>,
    random: &mut impl Rng,
) -> Vec<Candidate<'a>> {
    let partners = conflicts::partners(visits, can_overtake);
    let mut threads_at: HashMap<Site, HashSet<_>> = HashMap::new();
    let mut last_round = HashMap::new();
    for visit in visits {
        threads_at
            .entry(visit.site)
            .or_default()
            .insert(&visit.thread);
        last_round.insert((&visit.thread, visit.site), visit.occurrence);
    }
    let is_in_focus = |touch: &Touch| focus.map(Home::Global) == Some(touch.home);
    let mut predecessors = Predecessors::default();
    let mut ranked: Vec<(u32, Candidate)> = Vec::new();
    for (index, visit) in visits.iter().enumerate() {
        let before = predecessors.of(visit, index);
        let is_mid_loop = visit.occurrence > FIRST_ROUNDS
            && visit.occurrence != last_round[&(&visit.thread, visit.site)];
        if is_mid_loop && (visit.call.is_none() || partners[index].is_empty()) {
            continue;
        }
        let others = |index: usize| {
            partners[index]
                .iter()
                .map(|&other| visits[other].site)
                .unique()
        };
        let mut forces: Vec<Conflict> = others(index).map(|other| (other, visit.site)).collect();
        let is_after = forces.is_empty();
        for before in before {
            forces.extend(others(before).map(|other| (visits[before].site, other)));
        }
        let is_first_time_only = threads_at[&visit.site].len() == 1;
        let flaws = [
            (100, forces.is_empty()),
            (20, is_after),
            (
                10,
                focus.is_some() && !visit.touches.iter().any(is_in_focus),
            ),
            // Setting a lock up twice is never harmless.
            (2, !visit.sets_up_lock()),
            (4, !is_first_time_only),
            (4, visit.occurrence > 1),
            (3, visit.site.module.label.contains("libstdc++")),
            (
                2,
                !is_after
                    && visit
                        .touches
                        .iter()
                        .all(|touch| touch.home == Home::Elsewhere),
            ),
            (
                2,
                !is_after
                    && visit
                        .touches
                        .iter()
                        .all(|touch| matches!(touch.deed, Deed::Pass | Deed::MayPass)),
            ),
            (1, !visit.changes_things),
        ];
        let tier = flaws
            .iter()
            .filter(|(_, applies)| *applies)
            .map(|(cost, _)| cost)
            .sum();
        ranked.push((
            tier,
            Candidate {
                visit,
                forces,
                is_after,
            },
        ));
    }
    let mut ordered = Vec::new();
    for (_, tier) in ranked
        .into_iter()
        .into_group_map()
        .into_iter()
        .sorted_by_key(|&(tier, _)| tier)
    {
        let order = spread(tier.len(), random);
        let mut tier: Vec<Option<Candidate>> = tier.into_iter().map(Some).collect();
        ordered.extend(order.into_iter().filter_map(|index| tier[index].take()));
    }
    ordered
}

/// The main thread runs a library's code only after it has joined the racers.
fn can_overtake(later: &Visit, held: &Visit) -> bool {
    let (later, held) = (&later.thread, &held.thread);
    later != held && !(later.is_main() && matches!(held, Actor::Racer(_)))
}

/// Positions in a trace, taken in turn from its start, from its end and at random. Narrow windows
/// cluster where a guard is entered and left; a wide one is hit sooner at random.
fn spread(count: usize, random: &mut impl Rng) -> Vec<usize> {
    let mut shuffled: Vec<usize> = (0..count).collect();
    shuffled.shuffle(random);
    let turns = shuffled.into_iter().enumerate();
    turns
        .flat_map(|(index, anywhere)| [index, count - 1 - index, anywhere])
        .unique()
        .collect()
}

/// The visits of the first survey that conflict with what other threads did `meanwhile`, under a
/// hold. The held thread may have made them before that second survey began. Locks come first.
pub fn earlier_candidates<'a>(first: &'a [Visit], meanwhile: &[Visit]) -> Vec<Candidate<'a>> {
    let mut users: HashMap<Site, Vec<(Site, Deed)>> = HashMap::new();
    for visit in meanwhile {
        for (variable, deed) in visit.variables() {
            users.entry(variable).or_default().push((visit.site, deed));
        }
    }
    let mut found = Vec::new();
    for visit in first {
        let mut forces = Vec::new();
        for (variable, own) in visit.variables() {
            let others = users.get(&variable).into_iter().flatten();
            let conflicting = others.filter(|(_, deed)| (own, *deed) != (Deed::Read, Deed::Read));
            forces.extend(conflicting.map(|&(other, _)| (other, visit.site)).unique());
        }
        if !forces.is_empty() {
            found.push(Candidate {
                visit,
                forces,
                is_after: false,
            });
        }
    }
    let locks = locks_set_up(meanwhile);
    found.sort_by_key(|found| {
        (
            lock_of(found.visit, &locks).is_none(),
            !found.visit.changes_things,
        )
    });
    found
}

/// The global locks that the visits initialise.
pub fn locks_set_up(visits: &[Visit]) -> Vec<Site> {
    let set_ups = visits.iter().filter(|visit| visit.sets_up_lock());
    set_ups
        .flat_map(Visit::variables)
        .map(|(lock, _)| lock)
        .collect()
}

pub fn lock_of(visit: &Visit, locks: &[Site]) -> Option<Site> {
    visit
        .variables()
        .map(|(variable, _)| variable)
        .find(|variable| locks.contains(variable))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hunt::randomness;

    #[test]
    fn every_position_comes_once_and_the_ends_come_first() {
        let order = spread(100, &mut randomness(1, 0));
        assert_eq!(order[..2], [0, 99]);
        assert_eq!(
            order.into_iter().sorted().collect_vec(),
            (0..100).collect_vec()
        );
    }

    #[test]
    fn what_a_second_thread_does_under_a_hold_may_conflict_with_what_came_before() {
        let first = [
            Visit::example(0, 1, Deed::Read, 0x100),
            Visit::example(0, 2, Deed::Read, 0x200),
        ];
        let meanwhile = [
            Visit::example(1, 3, Deed::Write, 0x100),
            Visit::example(1, 2, Deed::Read, 0x200),
        ];
        let found = earlier_candidates(&first, &meanwhile);
        assert_eq!(
            found
                .iter()
                .map(|found| found.visit.site.offset)
                .collect_vec(),
            [1]
        );
    }

    #[test]
    fn a_conflict_is_forced_both_ways_before_any_other_site_is_held() {
        let visits = [
            Visit::example(0, 1, Deed::Write, 0x100),
            Visit::example(0, 2, Deed::Write, 0x200),
            Visit::example(0, 3, Deed::Write, 0x300),
            Visit::example(1, 4, Deed::Read, 0x200),
        ];
        let found = candidates(&visits, None, &mut randomness(1, 0));
        let forces = |rank: usize| {
            let offsets = found[rank]
                .forces
                .iter()
                .map(|(first, second)| (first.offset, second.offset));
            (found[rank].visit.site.offset, offsets.collect_vec())
        };
        assert_eq!(
            [forces(0), forces(1)],
            [(2, vec![(4, 2)]), (3, vec![(2, 4)])]
        );
        assert!(found.len() == 4 && found[2..].iter().all(|rest| rest.forces.is_empty()));
    }
}
