//! Finds where the threads of a trace meet.

use std::collections::BTreeMap;

use crate::scenario::Actor;
use crate::supervise::{Deed, Home, Touch, Visit};

/// Touches up to this long are found by their start. The few longer ones are all compared.
const SHORT: u64 = 64;

/// For each visit, the later visits of other threads that conflict with it. Holding the thread at
/// the visit lets those come first. Of one site's visits to the same data, only the earliest counts.
pub fn partners(visits: &[Visit]) -> Vec<Vec<usize>> {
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
                if can_overtake(&visits[later].thread, &visit.thread) && touch.conflicts_with(other)
                {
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

/// The main thread runs a library's code only after it has joined the racers.
fn can_overtake(later: &Actor, held: &Actor) -> bool {
    later != held && !(later.is_main() && matches!(held, Actor::Racer(_)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervise::Deed::*;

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
