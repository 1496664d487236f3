//! Who started whom, which gives each thread a name that means the same in the next trial.

use crate::scenario::{Actor, Ancestor};

/// A thread's place in the lineage. It outlasts the thread.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ThreadId(pub usize);

impl ThreadId {
    pub const MAIN: Self = Self(0);
}

#[derive(Debug, Clone, Default)]
struct ThreadEntry {
    parent: Option<ThreadId>,
    children: Vec<ThreadId>,
    /// As it has said itself.
    test_thread: Option<usize>,
    /// As its launcher has told it.
    rank: Option<usize>,
    is_in_first_process: bool,
    /// It is the first thread of its process.
    is_main: bool,
}

#[derive(Debug, Clone)]
pub struct Lineage(Vec<ThreadEntry>);

impl Lineage {
    pub fn new() -> Self {
        Self(vec![ThreadEntry {
            is_main: true,
            ..ThreadEntry::default()
        }])
    }

    pub fn add(&mut self, parent: ThreadId, is_in_first_process: bool, is_main: bool) -> ThreadId {
        let id = ThreadId(self.0.len());
        self.0[parent.0].children.push(id);
        self.0.push(ThreadEntry {
            parent: Some(parent),
            is_in_first_process,
            is_main,
            ..ThreadEntry::default()
        });
        id
    }

    pub fn identify(&mut self, id: ThreadId, test_thread: usize) {
        self.0[id.0].test_thread = Some(test_thread);
    }

    pub fn has_helpers(&self) -> bool {
        self.0[1..].iter().any(|entry| entry.test_thread.is_none())
    }

    pub fn has_other_processes(&self) -> bool {
        self.0[1..].iter().any(|entry| !entry.is_in_first_process)
    }

    /// Every thread that there has been, in order of birth.
    pub fn threads(&self) -> impl Iterator<Item = ThreadId> + use<> {
        (0..self.0.len()).map(ThreadId)
    }

    /// The first thread of its process.
    pub fn main_of(&self, mut id: ThreadId) -> ThreadId {
        while let (false, Some(parent)) = (self.0[id.0].is_main, self.0[id.0].parent) {
            id = parent;
        }
        id
    }

    /// How many threads and processes it has started.
    pub fn children_of(&self, id: ThreadId) -> usize {
        self.0[id.0].children.len()
    }

    /// How many further threads there have been in its process.
    pub fn births_beside(&self, id: ThreadId) -> usize {
        let main = self.main_of(id);
        let own = self.threads().filter(|&other| self.main_of(other) == main);
        own.count() - 1
    }

    pub fn test_thread(&self, id: ThreadId) -> Option<usize> {
        self.0[id.0].test_thread
    }

    /// What a rank starts inherits its variables, and a second job has the same numbers again. So
    /// only the first process with a number is called by it.
    pub fn note_rank(&mut self, id: ThreadId, rank: usize) {
        if self.0.iter().all(|entry| entry.rank != Some(rank)) {
            self.0[id.0].rank = Some(rank);
        }
    }

    pub fn actor(&self, id: ThreadId) -> Actor {
        self.path_from(id, |entry| entry.rank.map(Ancestor::Rank))
    }

    /// Goes back to a test thread, the main thread, or whatever else `is_named`. Test threads do not count among
    /// their parent's children, so their number changes no other name.
    fn path_from(&self, mut id: ThreadId, is_named: fn(&ThreadEntry) -> Option<Ancestor>) -> Actor {
        if let Some(test_thread) = self.test_thread(id) {
            return Actor::TestThread(test_thread);
        }
        let named = |id: ThreadId| {
            self.test_thread(id)
                .map(Ancestor::TestThread)
                .or(is_named(&self.0[id.0]))
        };
        let mut births = Vec::new();
        while let (None, Some(parent)) = (named(id), self.0[id.0].parent) {
            let elder = self.0[parent.0]
                .children
                .iter()
                .take_while(|&&child| child != id);
            births.push(
                1 + elder
                    .filter(|&&child| self.test_thread(child).is_none())
                    .count(),
            );
            id = parent;
        }
        births.reverse();
        Actor::Descendant {
            of: named(id).unwrap_or(Ancestor::Main),
            births,
        }
    }

    pub fn answers_to(&self, id: ThreadId, actor: &Actor) -> bool {
        let Actor::Helper(number) = *actor else {
            // A file may call a rank's threads by their births from the launcher.
            let name = match actor.is_in_rank() {
                true => self.actor(id),
                false => self.path_from(id, |_| None),
            };
            return actor.includes(&name, self.0[id.0].is_main);
        };
        let is_helper = |(_, entry): &(usize, &ThreadEntry)| {
            entry.is_in_first_process && entry.test_thread.is_none()
        };
        let helper = self.0.iter().enumerate().filter(is_helper).nth(number);
        helper.is_some_and(|(index, _)| index == id.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_born_among_the_test_threads_is_none_of_them() {
        let mut lineage = Lineage::new();
        let [first, sampler, second] = [(); 3].map(|()| lineage.add(ThreadId::MAIN, true, false));
        lineage.identify(first, 0);
        lineage.identify(second, 1);
        let process = lineage.add(second, false, true);
        let worker = lineage.add(second, true, false);
        let grandchild = lineage.add(worker, true, false);

        let name = |id| lineage.actor(id).to_string();
        assert_eq!(
            [ThreadId::MAIN, sampler, second, process, grandchild].map(name),
            ["main", "main.1", "thread-1", "thread-1.1", "thread-1.2.1"]
        );
        assert!(lineage.answers_to(sampler, &Actor::Helper(0)));
        assert!(lineage.answers_to(worker, &Actor::Helper(1)));
        assert!(!lineage.answers_to(first, &Actor::Helper(0)));
    }

    #[test]
    fn births_are_counted_for_each_process() {
        let mut lineage = Lineage::new();
        let worker = lineage.add(ThreadId::MAIN, true, false);
        let child = lineage.add(worker, false, true);
        lineage.add(worker, true, false);
        let births = [ThreadId::MAIN, worker, child].map(|id| lineage.births_beside(id));
        assert_eq!(births, [2, 2, 0]);
    }

    #[test]
    fn a_rank_goes_by_its_number_and_still_answers_to_its_births() {
        let mut lineage = Lineage::new();
        let rank = lineage.add(ThreadId::MAIN, false, true);
        let child = lineage.add(rank, false, true);
        lineage.note_rank(rank, 3);
        lineage.note_rank(child, 3);

        assert_eq!(lineage.actor(child).to_string(), "rank 3.1");
        for name in ["rank 3.1", "rank-3.1", "main.1.1"] {
            assert!(lineage.answers_to(child, &name.to_owned().try_into().unwrap()));
        }
    }
}
