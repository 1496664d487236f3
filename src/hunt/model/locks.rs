//! Which locks a thread had at each visit.
//!
//! A lock counts only from a call that took it to the call that was seen to give it back. So a try
//! that failed, and a lock whose release went unrecorded, protect nothing.

use fnv::FnvHashMap;

use super::primitive::Primitive;
use crate::supervise::{ThreadId, Trace};

/// A stretch of one thread's visits under one lock.
#[derive(Clone, Copy)]
struct Section {
    lock: u64,
    is_shared: bool,
    /// The positions of the call that takes the lock, of the first visit with it, and of the release.
    taken: usize,
    entered: usize,
    released: usize,
}

pub struct Sections {
    /// By position. The call that takes a lock is outside, and the one that releases it inside.
    around: FnvHashMap<usize, Vec<Section>>,
    releases: FnvHashMap<usize, usize>,
}

#[derive(Default)]
struct Holder {
    visits: Vec<usize>,
    /// The locks that it has asked for, each with the index in `visits` of that call.
    open: Vec<(u64, bool, usize)>,
    /// Some of its releases are no longer recorded.
    is_unreliable: bool,
}

impl Sections {
    pub fn of(trace: &Trace) -> Self {
        let mut sections = Self {
            around: FnvHashMap::default(),
            releases: FnvHashMap::default(),
        };
        let mut holders: FnvHashMap<ThreadId, Holder> = FnvHashMap::default();
        for (position, thread, visit) in trace.visits() {
            let holder = holders.entry(thread).or_default();
            holder.visits.push(position);
            let index = holder.visits.len() - 1;
            let lock = visit
                .touches
                .last()
                .map_or(0, |touch| touch.addresses.start);
            match Primitive::of(visit).filter(|_| !holder.is_unreliable) {
                Some(Primitive::Lock { is_shared } | Primitive::TryLock { is_shared }) => {
                    holder.open.push((lock, is_shared, index));
                }
                Some(Primitive::Unlock) => {
                    sections.close(holder, lock);
                    holder.is_unreliable = visit.is_last_seen;
                }
                Some(Primitive::WaitOnCondition) => {
                    sections.close(holder, lock);
                    holder.open.push((lock, false, index));
                    holder.is_unreliable = visit.is_last_seen;
                }
                _ => {}
            }
        }
        sections
    }

    fn close(&mut self, holder: &mut Holder, lock: u64) -> Option<()> {
        let latest = holder.open.iter().rposition(|&(open, ..)| open == lock)?;
        let (_, is_shared, index) = holder.open.remove(latest);
        let inside = &holder.visits[index + 1..];
        let section = Section {
            lock,
            is_shared,
            taken: holder.visits[index],
            entered: *inside.first()?,
            released: *inside.last()?,
        };
        self.releases.insert(section.taken, section.released);
        for &position in inside {
            self.around.entry(position).or_default().push(section);
        }
        Some(())
    }

    fn around(&self, position: usize) -> &[Section] {
        self.around.get(&position).map_or(&[], Vec::as_slice)
    }

    /// The addresses of the locks that are held at this position, and whether each is shared.
    pub fn locks_at(&self, position: usize) -> impl Iterator<Item = (u64, bool)> {
        (self.around(position).iter()).map(|section| (section.lock, section.is_shared))
    }

    /// Where the lock that is taken at this position is given back.
    pub fn release_of(&self, position: usize) -> Option<usize> {
        self.releases.get(&position).copied()
    }

    /// Whether one lock kept the two visits apart. One that was set up a second time may not have.
    pub fn keep_apart(&self, earlier: usize, later: usize) -> bool {
        let mut pairs = itertools::iproduct!(self.around(earlier), self.around(later));
        pairs.any(|(first, second)| {
            first.lock == second.lock
                && !(first.is_shared && second.is_shared)
                && first.released < second.entered
        })
    }
}
