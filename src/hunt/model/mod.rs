//! What a trace says about order: which visits are ordered, and which conflict.

mod conflicts;
mod locks;
mod order;
mod pipes;
mod primitive;

pub use conflicts::Conflict;
pub use locks::Sections;
pub use order::HappensBefore;
pub use primitive::Primitive;

use fnv::{FnvHashMap, FnvHashSet};

use crate::supervise::{LargeLibrary, ThreadId, Trace, Visit, What};

pub struct Model<'a> {
    pub trace: &'a Trace,
    pub order: HappensBefore,
    pub sections: Sections,
    /// By the position of the earlier visit.
    pub conflicts: Vec<Conflict>,
    /// The large libraries that ran beside another thread, and that the trace lacks.
    pub missed_libraries: Vec<LargeLibrary>,
    unsteady_locks: FnvHashSet<u64>,
    /// The visits that count, by position. Of a loop that changed nothing, only the first round does.
    visits: Vec<Option<&'a Visit>>,
}

impl<'a> Model<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let mut visits = Vec::from_iter(trace.events.iter().map(|event| event.visit()));
        let spun = FnvHashSet::from_iter(trace.spins().flatten());
        // A thread may get several turns in one loop, and how many is a matter of timing.
        let mut looks: FnvHashMap<ThreadId, FnvHashSet<_>> = FnvHashMap::default();
        for (position, thread, visit) in trace.visits().filter(|_| !spun.is_empty()) {
            let earlier = looks.entry(thread).or_default();
            if !spun.contains(&position) {
                earlier.clear();
            } else if !earlier.insert((visit.site, &visit.touches)) {
                visits[position] = None;
            }
        }
        let mut model = Self {
            trace,
            order: HappensBefore::of(trace),
            sections: Sections::of(trace),
            conflicts: Vec::new(),
            missed_libraries: Vec::new(),
            unsteady_locks: Default::default(),
            visits,
        };
        model.conflicts = conflicts::find(&model);
        model.unsteady_locks = conflicts::settle_locks(&mut model);
        model.missed_libraries = model.find_missed_libraries();
        model
    }

    fn find_missed_libraries(&self) -> Vec<LargeLibrary> {
        let mut missed = self.trace.latecomers.clone();
        for (position, event) in self.trace.events.iter().enumerate() {
            if let What::Entered(library, births) = event.what
                && !missed
                    .iter()
                    .any(|&(known, start)| known == library && start <= births)
                && self.has_company(position)
            {
                missed.push((library, births));
            }
        }
        missed
    }

    pub fn visit(&self, position: usize) -> Option<&'a Visit> {
        self.visits[position]
    }

    /// The earlier visit of a conflict, and the later one.
    pub fn sides(&self, conflict: Conflict) -> Option<(&'a Visit, &'a Visit)> {
        self.visit(conflict.earlier).zip(self.visit(conflict.later))
    }

    /// Whether the visit is at a lock that one thread may set up while another uses it.
    pub fn is_at_unsteady_lock(&self, visit: &Visit) -> bool {
        conflicts::lock_of(visit).is_some_and(|lock| self.unsteady_locks.contains(&lock))
    }

    /// Each with its position.
    pub fn visits(&self) -> impl DoubleEndedIterator<Item = (usize, &'a Visit)> + Clone {
        let visits = self.visits.iter().enumerate();
        visits.filter_map(|(position, visit)| Some((position, (*visit)?)))
    }

    /// For each position, that of its thread's next visit.
    pub fn next_visits(&self) -> Vec<Option<usize>> {
        let mut latest = FnvHashMap::default();
        let mut next = vec![None; self.visits.len()];
        for (position, _) in self.visits().rev() {
            next[position] = latest.insert(self.trace.events[position].thread, position);
        }
        next
    }

    /// Whether another thread could be at work while the visit at this position is made.
    pub fn has_company(&self, position: usize) -> bool {
        self.visits()
            .any(|(other, _)| self.are_concurrent(position, other))
    }

    /// Whether the two events could have come in the other order, for all that births, joins and
    /// hand-overs say.
    pub fn are_concurrent(&self, one: usize, other: usize) -> bool {
        let (earlier, later) = (one.min(other), one.max(other));
        let [first, second] = [earlier, later].map(|position| self.trace.events[position].thread);
        first != second
            && self.trace.share_addresses(first, second)
            && !self.order.precedes(first, earlier, later)
    }
}
