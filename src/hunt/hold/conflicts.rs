//! Finds where the threads of a trace meet.

use std::collections::{BTreeMap, HashMap};

use crate::finding::stable_hash;
use crate::scenario::Actor;
use crate::supervise::{Deed, Home, Site, Touch, Visit};

/// Touches up to this long are found by their start. The few longer ones are all compared.
const SHORT: u64 = 64;

/// Two sites at which threads meet, in the order in which a hold has them run.
pub type Conflict = (Site, Site);

/// For each visit, the later visits of other threads that conflict with it. Holding the thread at
/// the visit lets those come first. Of one site's visits to the same data, only the earliest counts.
/// `can_overtake` says whether a later visit could come while the thread of an earlier one is held.
pub fn partners(
    visits: &[Visit],
    can_overtake: impl Fn(&Visit, &Visit) -> bool,
) -> Vec<Vec<usize>> {
    let mut short: BTreeMap<u64, Vec<(usize, &Touch)>> = BTreeMap::new();
    let mut long: Vec<(usize, &Touch)> = Vec::new();
    let mut partners = vec![Vec::new(); visits.len()];
    for (index, visit) in visits.iter().enumerate().rev() {
        for touch in &visit.touches {
            if touch.deed == Deed::Release && touch.home == Home::Elsewhere {
                // Whatever is at these addresses from here on belongs to another block.
                short
                    .extract_if(touch.addresses.clone(), |_, _| true)
                    .for_each(drop);
                long.retain(|(_, later)| !touch.addresses.contains(&later.addresses.start));
            }
            let near = touch.addresses.start.saturating_sub(SHORT)..touch.addresses.end;
            for &(later, other) in short.range(near).flat_map(|(_, list)| list).chain(&long) {
                if touch.conflicts_with(other) && can_overtake(&visits[later], visit) {
                    partners[index].push(later);
                }
            }
        }
        partners[index].sort_unstable();
        partners[index].dedup();
        for touch in &visit.touches {
            let list = if touch.addresses.end - touch.addresses.start > SHORT {
                &mut long
            } else {
                short.entry(touch.addresses.start).or_default()
            };
            list.retain(|&(later, other)| {
                let later = &visits[later];
                later.site != visit.site || later.thread != visit.thread || other != touch
            });
            list.push((index, touch));
        }
    }
    partners
}

/// Follows a trace, to tell which visits each comes just after.
#[derive(Default)]
pub struct Predecessors<'a>(HashMap<(&'a Actor, bool), usize>);

impl<'a> Predecessors<'a> {
    /// A visit inside libc comes in the middle of the library's call, and not after it.
    pub fn of(&mut self, visit: &'a Visit, index: usize) -> Vec<usize> {
        let is_in_libc = visit.site.module.is_libc();
        let mut before = Vec::from_iter(self.0.insert((&visit.thread, is_in_libc), index));
        if !is_in_libc {
            before.extend(self.0.remove(&(&visit.thread, true)));
        }
        before
    }
}

/// The variable that a visit sets up, if only the first caller ever runs that store.
pub fn initialises(visit: &Visit, trace: &[Visit]) -> Option<Site> {
    let touch = visit
        .touches
        .iter()
        .find(|touch| touch.deed == Deed::Write)?;
    let Home::Global(variable) = touch.home else {
        return None;
    };
    let is_once = trace
        .iter()
        .all(|other| other.site != visit.site || other.thread == visit.thread);
    is_once.then_some(variable)
}

/// The same in every shard, whichever survey came first there.
pub fn share_of(visit: &Visit) -> u64 {
    let Site { module, offset } = visit.site;
    let identity = format!("{} {offset} {}", module.build_id(), visit.occurrence);
    stable_hash(identity.as_bytes()) >> 16
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervise::Deed::*;

    fn partners(visits: &[Visit]) -> Vec<Vec<usize>> {
        super::partners(visits, |later, held| later.thread != held.thread)
    }

    #[test]
    fn two_threads_meet_on_a_word_that_one_of_them_changes() {
        let visits = [
            Visit::example(0, 1, Read, 0x100),
            Visit::example(0, 2, Write, 0x100),
            Visit::example(0, 3, Write, 0x200),
            Visit::example(0, 4, Synchronise, 0x300),
            Visit::example(1, 1, Read, 0x100),
            Visit::example(1, 5, Write, 0x208),
            Visit::example(1, 4, Synchronise, 0x300),
        ];
        let none = Vec::new;
        assert_eq!(
            partners(&visits),
            [none(), vec![4], none(), vec![6], none(), none(), none()]
        );
    }

    fn free(thread: usize) -> Visit {
        let mut free = Visit::example(thread, 2, Release, 0x1000);
        free.touches[0].addresses.end = 0x2000;
        free.touches[0].home = Home::Elsewhere;
        free
    }

    #[test]
    fn freeing_a_block_conflicts_with_any_earlier_use_of_it() {
        let inside = Visit::example(0, 1, Read, 0x1800);
        let outside = Visit::example(0, 3, Read, 0x2000);
        assert_eq!(
            partners(&[inside, outside, free(1)])[..2],
            [vec![2], vec![]]
        );
    }

    #[test]
    fn two_blocks_that_follow_each_other_at_one_address_do_not_conflict() {
        let fill = |thread| Visit::example(thread, 1, Write, 0x1800);
        let found = partners(&[fill(0), free(0), fill(1), free(1)]);
        assert!(found.iter().all(Vec::is_empty), "{found:?}");
    }
}
