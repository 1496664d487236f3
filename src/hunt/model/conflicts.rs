//! Finds the visits of which it matters which comes first, and either could.

use std::ops::Range;

use fnv::FnvHashSet;
use itertools::Itertools;

use super::Model;
use super::primitive::Primitive;
use crate::supervise::{Deed, Home, ThreadId, Touch, Visit, What};

/// In a large trace, a visit is paired with this many of another thread's. A hold there lets all the
/// rest overtake too.
const MOST_PARTNERS: usize = 4;

/// The positions of two visits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Conflict {
    pub earlier: usize,
    pub later: usize,
}

/// The addresses at which touches start, in order. Two touches overlap only if one covers the
/// other's start, so no other address matters.
struct Starts(Vec<u64>);

/// Who touches one address.
#[derive(Clone, Default)]
struct Users<'a> {
    first: Option<ThreadId>,
    are_several: bool,
    does_any_write: bool,
    /// The touches after the visit that is looked at.
    later: Vec<AlikeTouches<'a>>,
}

/// One thread's touches that do the same under the same locks. If one of them is no conflict with an
/// earlier touch, then none after it is, so a long run of reads or of locked accesses costs one look.
#[derive(Clone)]
struct AlikeTouches<'a> {
    thread: ThreadId,
    deed: Deed,
    locks: Vec<(u64, bool)>,
    /// With their positions, the nearest last.
    touches: Vec<(usize, &'a Touch)>,
}

impl Starts {
    fn of(model: &Model) -> Self {
        let touches = model
            .visits()
            .flat_map(|(position, _)| model.trace.touches_at(position));
        Self(
            touches
                .map(|touch| touch.addresses.start)
                .sorted_unstable()
                .dedup()
                .collect(),
        )
    }

    fn covered_by(&self, touch: &Touch) -> Range<usize> {
        let index = |address: u64| self.0.partition_point(|&start| start < address);
        index(touch.addresses.start)..index(touch.addresses.end)
    }
}

impl<'a> Users<'a> {
    /// The touch takes the place of its thread's later ones from the same site.
    fn add(&mut self, model: &Model, position: usize, touch: &'a Touch) {
        const LONGEST_ROUND: usize = 64;
        let thread = model.trace.events[position].thread;
        let locks = Vec::from_iter(model.sections.locks_at(position));
        let is_alike = |group: &&mut AlikeTouches| {
            (group.thread, group.deed, &group.locks) == (thread, touch.deed, &locks)
        };
        let Some(AlikeTouches { touches, .. }) = self.later.iter_mut().find(is_alike) else {
            return self.later.push(AlikeTouches {
                thread,
                deed: touch.deed,
                locks,
                touches: vec![(position, touch)],
            });
        };
        let site_at = |position: usize| model.visit(position).map(|visit| visit.site);
        let nearest = touches.len().saturating_sub(LONGEST_ROUND)..;
        let is_repeat = |&mut (later, other): &mut (usize, &Touch)| {
            other == touch && site_at(later) == site_at(position)
        };
        touches.extract_if(nearest, is_repeat).for_each(drop);
        touches.push((position, touch));
    }

    /// Adds the conflicts of a touch with the later ones of other threads.
    fn pair(&self, model: &Model, earlier: usize, touch: &Touch, found: &mut Vec<Conflict>) {
        let most = if model.trace.is_small() {
            usize::MAX
        } else {
            MOST_PARTNERS
        };
        let is_conflict = |&&(later, other): &&(usize, &Touch)| {
            touch.conflicts_with(other)
                && model.are_concurrent(earlier, later)
                && !model.sections.keep_apart(earlier, later)
        };
        let mut partners = Vec::new();
        for group in &self.later {
            let conflicting = group.touches.iter().rev().take_while(is_conflict);
            partners.extend(
                conflicting
                    .take(most)
                    .map(|&(later, _)| (group.thread, later)),
            );
        }
        partners.sort_unstable();
        for of_one_thread in partners.chunk_by(|one, other| one.0 == other.0) {
            let nearest = of_one_thread.iter().take(most);
            found.extend(nearest.map(|&(_, later)| Conflict { earlier, later }));
        }
    }
}

/// Of one thread's later visits to a site with the same data and locks, only the first counts.
pub fn find(model: &Model) -> Vec<Conflict> {
    let (events, starts) = (&model.trace.events, Starts::of(model));
    let mut all = vec![Users::default(); starts.0.len()];
    for (position, _) in model.visits() {
        let thread = events[position].thread;
        for touch in model.trace.touches_at(position) {
            for users in &mut all[starts.covered_by(touch)] {
                users.are_several |= *users.first.get_or_insert(thread) != thread;
                users.does_any_write |= touch.deed != Deed::Read;
            }
        }
    }
    let mut found = with_forks(model);
    for (earlier, _) in model.visits().rev() {
        for touch in model.trace.touches_at(earlier) {
            let covered = all[starts.covered_by(touch)].iter_mut();
            for users in covered.filter(|users| users.are_several && users.does_any_write) {
                // Whatever is at a freed block's addresses afterwards belongs to another block. A run
                // in which a use of the first came that late has failed already.
                if touch.deed == Deed::Release && touch.home == Home::Elsewhere {
                    users.later.clear();
                }
                users.pair(model, earlier, touch, &mut found);
                users.add(model, earlier, touch);
            }
        }
    }
    found.sort_unstable();
    found.dedup();
    found
}

/// The address of the lock that a visit uses or sets up.
pub fn lock_of(visit: &Visit) -> Option<u64> {
    let touch = visit.touches.first().filter(|_| visit.is_at_lock())?;
    Some(touch.addresses.start)
}

/// Takes out the conflicts on locks of which the order does not matter. Gives the locks that one thread
/// may set up while another uses them, for which every order does.
pub fn settle_locks(model: &mut Model) -> FnvHashSet<u64> {
    let mut conflicts = std::mem::take(&mut model.conflicts);
    let sides = |conflict: &Conflict| model.sides(*conflict);
    let visits = conflicts.iter().filter_map(sides).flat_map(<[_; 2]>::from);
    let unsteady: FnvHashSet<u64> = visits
        .filter(|visit| visit.sets_up_lock())
        .filter_map(lock_of)
        .collect();
    conflicts.retain(|conflict| {
        sides(conflict).is_some_and(|(one, other)| {
            !commute(one, other) || lock_of(one).is_some_and(|lock| unsteady.contains(&lock))
        })
    });
    model.conflicts = conflicts;
    unsteady
}

/// Who takes a lock first is the one question. Only a try can tell when it is given back.
fn commute(one: &Visit, other: &Visit) -> bool {
    use Primitive::{Lock, Unlock, WaitOnCondition};
    matches!(
        (Primitive::of(one), Primitive::of(other)),
        (Some(Unlock), Some(Unlock | Lock { .. } | WaitOnCondition))
            | (Some(Lock { .. } | WaitOnCondition), Some(Unlock))
            | (
                Some(Lock { is_shared: true }),
                Some(Lock { is_shared: true })
            )
    )
}

/// The child of a fork has every lock and global as it was at that moment, and no thread to finish
/// what was begun. The fork stands for its thread's last visit.
fn with_forks(model: &Model) -> Vec<Conflict> {
    let events = &model.trace.events;
    let forks = events
        .iter()
        .positions(|event| matches!(event.what, What::Forked));
    let calls = forks.filter_map(|fork| {
        let mut earlier = model
            .visits()
            .rev()
            .skip_while(|&(position, _)| position > fork);
        earlier.find(|&(position, _)| events[position].thread == events[fork].thread)
    });
    let mut found = Vec::new();
    for (fork, _) in calls.unique_by(|&(position, visit)| (events[position].thread, visit.site)) {
        let changes = model.visits().filter(|&(position, visit)| {
            visit.matters_to_fork() && model.are_concurrent(position, fork)
        });
        found.extend(changes.map(|(position, _)| Conflict {
            earlier: position.min(fork),
            later: position.max(fork),
        }));
    }
    found
}
