//! A sequence of steps: what can follow it, and the schedule that brings it about.
//!
//! A step's *id* is a hash of the steps that it depends on. So it is the same in all orders that
//! differ only in what does not matter, and one run tells what the step does in all of them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use fnv::FnvHashMap;

use super::steps::{Cell, Knowledge, Start, StepAccess, ThreadIndex, TreeStep, Use};
use crate::hunt::model::Primitive;
use crate::scenario::{Actor, Hold, Turns};
use crate::supervise::Site;

pub type StepId = u64;

#[derive(Clone, Default)]
struct ThreadProgress<'a> {
    /// Of its latest step, or of the one that started it.
    latest: StepId,
    next: Option<&'a Start>,
    /// Of a test thread: the round that it is in.
    round: Option<usize>,
}

pub struct Path<'a> {
    knowledge: &'a Knowledge,
    /// Each with its id, and the round in which it came.
    steps: Vec<(&'a TreeStep, StepId, Option<usize>)>,
    threads: Vec<ThreadProgress<'a>>,
}

pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl Use {
    fn overlaps(&self, other: &Use) -> bool {
        match (self.cell, other.cell) {
            (Cell::Global(one, length), Cell::Global(two, other_length)) => {
                one.module == two.module
                    && one.offset < two.offset + other_length
                    && two.offset < one.offset + length
            }
            (one, two) => one == two,
        }
    }
}

impl TreeStep {
    fn uses(&self) -> impl DoubleEndedIterator<Item = &Use> {
        let first = self.start.access().map_or(&[][..], |access| &access.uses);
        first.iter().chain(&self.later_uses)
    }

    /// It changes nothing for other threads, so it can wait until its thread has more to do.
    fn is_silent(&self) -> bool {
        matches!(self.start, Start::Birth | Start::Gate(_))
            && self.births.is_empty()
            && self.later_uses.is_empty()
            && matches!(self.next, Some(Start::Access(_)))
    }
}

impl<'a> Path<'a> {
    pub fn new(knowledge: &'a Knowledge, first: &'a [(ThreadIndex, Option<Start>)]) -> Self {
        let mut threads = vec![ThreadProgress::default(); knowledge.actors.len()];
        for (thread, start) in first {
            threads[*thread].next = start.as_ref();
        }
        Self {
            knowledge,
            steps: Vec::new(),
            threads,
        }
    }

    pub fn push(&mut self, step: &'a TreeStep, id: StepId) {
        let own = &mut self.threads[step.thread];
        (own.latest, own.next) = (id, step.next.as_ref());
        if let Start::Gate(round) = step.start {
            own.round = Some(round);
        }
        self.steps.push((step, id, own.round));
        for (child, start) in &step.births {
            self.threads[*child].latest = id;
            self.threads[*child].next = start.as_ref();
        }
    }

    pub fn next_of(&self, thread: ThreadIndex) -> Option<&'a Start> {
        self.threads[thread].next
    }

    /// The same for all paths that differ only in what does not matter.
    pub fn state(&self) -> u64 {
        let started = self
            .threads
            .iter()
            .enumerate()
            .filter(|(_, thread)| thread.latest != 0);
        hash(Vec::from_iter(
            started.map(|(index, thread)| (index, thread.latest)),
        ))
    }

    /// The threads that have a step to make, and are not plainly unable to.
    pub fn able_threads(&self) -> Vec<ThreadIndex> {
        (0..self.threads.len())
            .filter(|&thread| self.is_able(thread))
            .collect()
    }

    fn test_threads(&self) -> impl Iterator<Item = (ThreadIndex, &ThreadProgress<'a>)> {
        let threads = self.threads.iter().enumerate();
        threads.filter(|&(thread, _)| matches!(self.knowledge.actors[thread], Actor::TestThread(_)))
    }

    fn is_able(&self, thread: ThreadIndex) -> bool {
        match self.threads[thread].next {
            None => false,
            Some(Start::Birth) => true,
            Some(Start::Join(other)) => self.threads[*other].next.is_none() && self.threads[*other].latest != 0,
            Some(Start::Finish) => self.test_threads().all(|(_, test_thread)| test_thread.next.is_none()),
            Some(Start::Gate(round)) => self.test_threads().all(|(_, test_thread)| match test_thread.next {
                None => true,
                Some(Start::Gate(other)) => other >= round,
                Some(_) => test_thread.round >= Some(*round),
            }),
            Some(Start::Access(access)) => !access.uses.iter().any(|one| {
                matches!(one.primitive, Some(Primitive::Lock { is_shared }) if self.is_locked(thread, one, is_shared))
            }),
            // It was the last to use its condition, so nobody has signalled.
            Some(Start::Wake(access)) => match &access.uses[..] {
                [condition, mutex] => {
                    self.last_use(condition).is_some_and(|(user, _)| user != thread)
                        && !self.is_locked(thread, mutex, false)
                }
                _ => true,
            },
        }
    }

    fn last_use(&self, object: &Use) -> Option<(ThreadIndex, &'a Use)> {
        self.steps.iter().rev().find_map(|&(step, ..)| {
            Some((
                step.thread,
                step.uses().rfind(|other| other.overlaps(object))?,
            ))
        })
    }

    /// Where this cannot tell, a run does.
    fn is_locked(&self, thread: ThreadIndex, lock: &Use, wants_to_share: bool) -> bool {
        lock.cell != Cell::Other
            && self.last_use(lock).is_some_and(|(user, last)| {
                user != thread
                    && matches!(last.primitive, Some(Primitive::Lock { is_shared }) if !(is_shared && wants_to_share))
            })
    }

    fn depends(&self, access: &StepAccess, step: &TreeStep) -> bool {
        let is_pair = |other: &StepAccess| {
            self.knowledge
                .heap_pairs
                .contains(&(access.site, other.site))
        };
        let mut uses = step
            .uses()
            .flat_map(|other| access.uses.iter().map(move |own| (own, other)));
        uses.any(|(own, other)| own.overlaps(other) && !(own.is_read && other.is_read))
            || step.start.access().is_some_and(is_pair)
    }

    /// The id that the thread's next step would have.
    pub fn next_id(&self, thread: ThreadIndex) -> StepId {
        let own = &self.threads[thread];
        let mut sources = vec![0; self.threads.len()];
        for &(step, id, round) in self.steps.iter().rev() {
            let is_source = || match own.next {
                None | Some(Start::Birth) => false,
                Some(Start::Join(other)) => step.thread == *other,
                Some(Start::Finish) => round.is_some(),
                Some(Start::Gate(next)) => round.is_some_and(|round| round < *next),
                Some(Start::Access(access) | Start::Wake(access)) => self.depends(access, step),
            };
            if step.thread != thread && sources[step.thread] == 0 && is_source() {
                sources[step.thread] = id;
            }
        }
        sources.retain(|&id| id != 0);
        hash((thread, own.latest, sources))
    }

    /// Fills in the list and the holds that make a trial take this path, and then give `last` a turn.
    pub fn write(&self, last: Option<ThreadIndex>, turns: &mut Turns) {
        let steps = self
            .steps
            .iter()
            .map(|&(step, ..)| step)
            .filter(|step| !step.is_silent());
        let mut previous: Option<&TreeStep> = None;
        let mut visits = FnvHashMap::default();
        for (thread, step) in steps
            .map(|step| (step.thread, Some(step)))
            .chain(last.map(|last| (last, None)))
        {
            let is_same = previous.is_some_and(|previous| previous.thread == thread);
            let mut needs_turn = !is_same;
            match previous.map(|previous| (previous.thread, &previous.next)) {
                Some((before, Some(Start::Access(next)))) if !is_same => {
                    turns.holds.push(self.hold(before, next, &visits));
                    visits.clear();
                }
                Some((_, Some(Start::Gate(_) | Start::Finish))) => needs_turn = true,
                _ => {}
            }
            if needs_turn {
                turns
                    .list_after(turns.holds.len())
                    .push(self.knowledge.actors[thread].clone());
            }
            if let Some(Start::Access(access)) = step.map(|step| &step.start) {
                // A thread that was held in the middle of an instruction comes to its site again.
                let count: &mut u32 = visits.entry((thread, access.site)).or_default();
                *count += u32::from(!access.is_second_half || *count == 0);
            }
            previous = step;
        }
    }

    /// `visits` are those since the last hold.
    fn hold(
        &self,
        thread: ThreadIndex,
        next: &StepAccess,
        visits: &FnvHashMap<(ThreadIndex, Site), u32>,
    ) -> Hold {
        let earlier = visits.get(&(thread, next.site)).copied().unwrap_or(0);
        let occurrence = earlier + u32::from(!next.is_second_half);
        Hold {
            split: next.is_second_half,
            ..next
                .site
                .place()
                .hold(self.knowledge.actors[thread].clone(), occurrence)
        }
    }
}
