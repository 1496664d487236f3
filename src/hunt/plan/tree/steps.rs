//! Cuts a trace into steps. A step is all that a thread does from one point at which another could
//! usefully come in between to the next.

use std::collections::BTreeMap;

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;

use crate::hunt::model::{Model, Primitive};
use crate::scenario::Actor;
use crate::supervise::{Deed, Home, Location, Site, ThreadId, Touch, Visit, What};

/// A thread's index among the actors in a [`Knowledge`].
pub type ThreadIndex = usize;

/// What is known of a subject from all its traces.
#[derive(Default)]
pub struct Knowledge {
    pub actors: Vec<Actor>,
    /// The sites that have been seen in a conflict. A step begins at each visit to one.
    contested: FnvHashSet<Site>,
    /// Those that have met outside any library. Such addresses differ from run to run.
    pub heap_pairs: FnvHashSet<(Site, Site)>,
}

/// Memory, named so that the name means the same in the next run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cell {
    /// With its length.
    Global(Location, u64),
    /// Any lock or the like outside the libraries, the loader's lock, or the environment.
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Use {
    pub cell: Cell,
    pub is_read: bool,
    pub primitive: Option<Primitive>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StepAccess {
    pub site: Site,
    pub is_second_half: bool,
    pub uses: Vec<Use>,
}

/// What a step begins with.
#[derive(Debug, Clone, PartialEq)]
pub enum Start {
    Birth,
    Access(StepAccess),
    /// The return from a wait on a condition or at a barrier. No hold can be put there.
    Wake(StepAccess),
    Join(ThreadIndex),
    Gate(usize),
    /// The main thread goes on after a call test.
    Finish,
}

#[derive(Debug, Clone, PartialEq)]
pub struct TreeStep {
    pub thread: ThreadIndex,
    pub start: Start,
    /// The locks and the like that it uses after its start.
    pub later_uses: Vec<Use>,
    /// The threads that it starts, and what each begins with.
    pub births: Vec<(ThreadIndex, Option<Start>)>,
    /// `None` if the thread does no more.
    pub next: Option<Start>,
}

pub enum Move {
    Step(TreeStep),
    /// The thread tried its next step, and could not make it.
    Blocked(ThreadIndex),
}

/// A trace as steps.
pub struct Run {
    /// The threads that are there from the start.
    pub first: Vec<(ThreadIndex, Option<Start>)>,
    pub moves: Vec<Move>,
    /// The order of the steps is all that decides what the threads do, as far as the trace shows.
    pub is_exact: bool,
    /// A thread waited in a loop that looks at several things, any of which may end it.
    pub has_wide_spin: bool,
}

/// A step while its trace is read.
struct Draft {
    start: Start,
    /// The positions at which it takes effect, and of its last visit.
    begins: usize,
    ends: usize,
    later_uses: Vec<Use>,
    births: Vec<ThreadId>,
    has_visits: bool,
    /// Its thread has not been seen to get past its start.
    is_waiting: bool,
}

struct StepReader<'a> {
    model: &'a Model<'a>,
    knowledge: &'a Knowledge,
    threads: BTreeMap<ThreadId, ThreadIndex>,
    drafts: BTreeMap<ThreadId, Vec<Draft>>,
    /// Where threads were found blocked.
    blocks: Vec<(usize, ThreadId)>,
    /// The call that each thread made last, while it may be in it.
    calls: FnvHashMap<ThreadId, Option<&'a Visit>>,
    /// The threads that were blocked where nothing says for whom, or had their turn cut short.
    stuck: FnvHashSet<ThreadId>,
    cut: FnvHashSet<ThreadId>,
    is_exact: bool,
    has_wide_spin: bool,
}

impl Knowledge {
    /// Says whether earlier traces would now be cut otherwise.
    pub fn learn(&mut self, model: &Model) -> bool {
        for thread in model.trace.threads.values() {
            if !self.actors.contains(&thread.actor) {
                self.actors.push(thread.actor.clone());
            }
        }
        let known = self.contested.len() + self.heap_pairs.len();
        for &conflict in &model.conflicts {
            let Some((one, other)) = model.sides(conflict) else {
                continue;
            };
            self.contested.extend([one.site, other.site]);
            let touches = |position: usize| model.trace.touches_at(position);
            let mut touches =
                itertools::iproduct!(touches(conflict.earlier), touches(conflict.later));
            // Only the steps of a small trace are ever compared.
            if model.trace.is_small()
                && touches
                    .any(|(own, theirs)| own.home == Home::Elsewhere && own.conflicts_with(theirs))
            {
                self.heap_pairs
                    .extend([(one.site, other.site), (other.site, one.site)]);
            }
        }
        self.contested.len() + self.heap_pairs.len() > known
    }

    /// It must have learned from this model.
    pub fn read(&self, model: &Model) -> Run {
        let trace = model.trace;
        let index = |actor: &Actor| self.actors.iter().position(|known| known == actor);
        let threads = trace.threads.iter();
        let threads: BTreeMap<_, _> = threads
            .filter_map(|(&id, thread)| Some((id, index(&thread.actor)?)))
            .collect();
        let mut reader = StepReader {
            model,
            knowledge: self,
            drafts: threads
                .keys()
                .map(|&id| (id, vec![Draft::new(Start::Birth, 0)]))
                .collect(),
            is_exact: trace.is_small()
                && trace.changed_unseen.is_empty()
                && threads.values().all_unique()
                && trace
                    .threads
                    .values()
                    .map(|thread| thread.process)
                    .all_equal(),
            threads,
            blocks: Vec::new(),
            calls: FnvHashMap::default(),
            stuck: FnvHashSet::default(),
            cut: FnvHashSet::default(),
            has_wide_spin: false,
        };
        let spun = FnvHashSet::from_iter(trace.spins().flatten());
        for (position, event) in trace.events.iter().enumerate() {
            if event.visit().is_none() || !spun.contains(&position) {
                reader.add(position, event.thread, &event.what);
            }
        }
        reader.finish()
    }
}

fn use_of(touch: &Touch, primitive: Option<Primitive>) -> Option<Use> {
    let cell = match touch.home {
        Home::Global(variable) => {
            Cell::Global(variable, touch.addresses.end - touch.addresses.start)
        }
        Home::Elsewhere if touch.deed != Deed::Synchronise => return None,
        _ => Cell::Other,
    };
    Some(Use {
        cell,
        is_read: touch.deed == Deed::Read,
        primitive,
    })
}

impl StepAccess {
    fn of(visit: &Visit) -> Self {
        let primitive = Primitive::of(visit);
        Self {
            site: visit.site,
            is_second_half: visit.is_second_half,
            uses: visit
                .touches
                .iter()
                .filter_map(|touch| use_of(touch, primitive))
                .collect(),
        }
    }
}

impl Start {
    pub fn access(&self) -> Option<&StepAccess> {
        match self {
            Start::Access(access) | Start::Wake(access) => Some(access),
            _ => None,
        }
    }
}

impl Draft {
    fn new(start: Start, position: usize) -> Self {
        Self {
            start,
            begins: position,
            ends: position,
            later_uses: Vec::new(),
            births: Vec::new(),
            has_visits: false,
            is_waiting: false,
        }
    }

    fn is_empty(&self) -> bool {
        self.start == Start::Birth && !self.has_visits && self.births.is_empty()
    }
}

impl<'a> StepReader<'a> {
    fn draft(&mut self, thread: ThreadId) -> &mut Draft {
        let drafts = self.drafts.entry(thread).or_default();
        drafts
            .last_mut()
            .expect("each thread begins with its birth")
    }

    fn begin(&mut self, thread: ThreadId, start: Start, position: usize) {
        self.drafts
            .entry(thread)
            .or_default()
            .push(Draft::new(start, position));
    }

    fn add(&mut self, position: usize, thread: ThreadId, what: &'a What) {
        match what {
            What::Turn => {
                self.cut.remove(&thread);
                if self.draft(thread).is_waiting {
                    (self.draft(thread).begins, self.draft(thread).ends) = (position, position);
                }
                return;
            }
            What::Blocked => return self.on_block(position, thread),
            What::Cut => {
                self.cut.insert(thread);
                return;
            }
            What::Spun { since } => return self.on_spin(position, thread, *since),
            _ => {}
        }
        self.draft(thread).is_waiting = false;
        self.calls.remove(&thread);
        match what {
            What::Visit(visit) => self.on_visit(position, thread, visit),
            What::Gate(round) => self.begin(thread, Start::Gate(*round), position),
            What::Finish => self.begin(thread, Start::Finish, position),
            What::Started(child) => {
                self.draft(thread).births.push(*child);
                (self.draft(*child).begins, self.draft(*child).ends) = (position + 1, position + 1);
            }
            What::Returned(guard) => {
                self.draft(thread).later_uses.extend(use_of(guard, None));
                self.draft(thread).ends = position;
            }
            What::Forked => self.is_exact = false,
            _ => {}
        }
    }

    fn on_visit(&mut self, position: usize, thread: ThreadId, visit: &'a Visit) {
        let has_limit = visit
            .call
            .is_some_and(|name| name.contains("timed") || name.contains("_clock"));
        let hides_more = visit.is_last_seen && !visit.touches.is_empty();
        self.is_exact &= !has_limit && !hides_more && !self.stuck.contains(&thread);
        self.calls.insert(thread, Some(visit));
        let access = StepAccess::of(visit);
        if let Some(joined) = self.model.order.joined.get(&position) {
            self.begin(thread, Start::Join(self.threads[joined]), position);
        } else if self.knowledge.contested.contains(&visit.site) {
            self.begin(thread, Start::Access(access.clone()), position);
            if matches!(
                Primitive::of(visit),
                Some(Primitive::WaitOnCondition | Primitive::Barrier)
            ) {
                self.begin(thread, Start::Wake(access), position);
                self.draft(thread).is_waiting = true;
            }
        } else {
            let draft = self.draft(thread);
            (draft.has_visits, draft.ends) = (true, position);
            if visit.does(Deed::Synchronise) {
                draft.later_uses.extend(access.uses);
            }
        }
    }

    fn on_block(&mut self, position: usize, thread: ThreadId) {
        let is_at_start = !self.draft(thread).has_visits;
        match self.calls.get(&thread) {
            // It spins.
            Some(None) => {}
            // The other thread may have made its last step, and only have yet to end.
            Some(Some(call)) if is_at_start && call.does(Deed::Join) => {
                self.draft(thread).is_waiting = true
            }
            Some(Some(call)) if is_at_start && call.does(Deed::Synchronise) => {
                // A lock may have been handed to an earlier waiter, which has yet to show that.
                if !self.has_other_waiter(thread, call) {
                    self.blocks.push((position, thread));
                }
                self.draft(thread).is_waiting = true;
            }
            _ => _ = self.stuck.insert(thread),
        }
    }

    fn has_other_waiter(&self, thread: ThreadId, call: &Visit) -> bool {
        self.calls.iter().any(|(other, theirs)| {
            *other != thread
                && theirs.is_some_and(|theirs| theirs.touches == call.touches)
                && self.drafts[other]
                    .last()
                    .is_some_and(|draft| draft.is_waiting)
        })
    }

    /// A loop that looks at one thing waits as a lock does.
    fn on_spin(&mut self, position: usize, thread: ThreadId, since: usize) {
        let own = self.model.trace.events[since..position]
            .iter()
            .filter(|event| event.thread == thread);
        let visits = own.filter_map(|event| event.visit());
        let looks = visits.filter(|visit| self.knowledge.contested.contains(&visit.site));
        match looks
            .unique_by(|visit| (visit.site, &visit.touches))
            .count()
        {
            0 => self.is_exact = false,
            1 => {}
            _ => self.has_wide_spin = true,
        }
        self.draft(thread).is_waiting = false;
        self.calls.insert(thread, None);
        self.blocks.push((position, thread));
    }

    fn finish(mut self) -> Run {
        for drafts in self.drafts.values_mut() {
            drafts.retain(|draft| !draft.is_empty());
        }
        let opening = |id: &ThreadId| {
            (
                self.threads[id],
                self.drafts[id].first().map(|first| first.start.clone()),
            )
        };
        let (mut moves, mut born) = (Vec::new(), Vec::new());
        for (id, drafts) in &self.drafts {
            for (index, draft) in drafts
                .iter()
                .enumerate()
                .filter(|(_, draft)| !draft.is_waiting)
            {
                born.extend(&draft.births);
                let step = TreeStep {
                    thread: self.threads[id],
                    start: draft.start.clone(),
                    later_uses: draft.later_uses.clone(),
                    births: draft.births.iter().map(opening).collect(),
                    next: drafts.get(index + 1).map(|next| next.start.clone()),
                };
                moves.push((draft.begins, Move::Step(step)));
            }
        }
        let first = self
            .threads
            .keys()
            .filter(|id| !born.contains(id))
            .map(opening)
            .collect_vec();
        // Nothing says what wakes a helper that was started before the recording.
        let is_helper_at_work = first.iter().any(|(thread, start)| {
            let actor = &self.knowledge.actors[*thread];
            start.is_some() && !actor.is_main() && !matches!(actor, Actor::TestThread(_))
        });
        let is_exact = self.is_exact && !is_helper_at_work && self.cut.is_empty();
        // Only an exact run is asked who was blocked, and in a large one that takes long to tell.
        for &(position, id) in self.blocks.iter().filter(|_| is_exact) {
            // In the middle of a step, its thread may have a lock that it never has between two.
            let others = self.drafts.iter().filter(|(other, _)| **other != id);
            let others = others.flat_map(|(_, drafts)| drafts);
            let mut others = others.filter(|draft| draft.start != Start::Birth);
            if !others.any(|draft| (draft.begins..draft.ends).contains(&position)) {
                moves.push((position, Move::Blocked(self.threads[&id])));
            }
        }
        moves.sort_by_key(|&(position, _)| position);
        Run {
            first,
            moves: moves.into_iter().map(|(_, one)| one).collect(),
            is_exact,
            has_wide_spin: self.has_wide_spin,
        }
    }
}
