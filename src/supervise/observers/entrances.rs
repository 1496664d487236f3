//! Lets a command's threads into the contested code one at a time.
//!
//! A hold in a window is of no use if the other thread has looked already, and waits for a lock. So
//! a thread that comes early is parked at its entrance, until the one before it is held or blocked.

use std::collections::VecDeque;
use std::time::Instant;

use fnv::FnvHashMap;
use nix::unistd::Pid;

use super::{Cue, Hit, Observer, Reaction};
use crate::scenario::Turns;
use crate::space::{Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::tracee::Stopped;

/// Code that is passed this often is warm, and is left alone until another thread starts.
const MOST_PASSES: u32 = 256;
/// More threads than this add nothing by taking turns, and go in together.
const MOST_TURNS: usize = 3;

/// The entrances of one process that has started a thread.
#[derive(Default)]
pub struct Queue {
    /// Each parked thread, and since when.
    pub waiting: VecDeque<(Pid, Instant)>,
    /// The thread that went in last, and when.
    pub in_turn: Option<(Pid, Instant)>,
    /// In the order of the schedule's entrances; `None` until the library is loaded.
    addresses: Vec<Option<u64>>,
    /// The threads that have gone in, and when each last passed an entrance.
    inside: FnvHashMap<Pid, Instant>,
    has_leader: bool,
    is_open: bool,
    passes: u32,
    /// The held thread that nobody is to overtake.
    holder: Option<ThreadId>,
}

pub struct Entrances<'a> {
    turns: &'a Turns,
    /// While a thread is held, the others also wait before the other side of its conflict.
    lets_nobody_overtake: bool,
    pub queues: FnvHashMap<Pid, Queue>,
}

impl Queue {
    /// Gives the threads that are to go on: the next, or from now on `everybody`.
    pub fn admit(&mut self, everybody: bool) -> Vec<Pid> {
        self.is_open |= everybody || self.inside.len() >= MOST_TURNS;
        let count = if self.is_open { self.waiting.len() } else { 1 };
        let admitted: Vec<Pid> = self.waiting.drain(..count).map(|(tid, _)| tid).collect();
        for &tid in &admitted {
            self.enter(tid);
        }
        admitted
    }

    fn enter(&mut self, tid: Pid) {
        self.inside.insert(tid, Instant::now());
        self.in_turn = Some((tid, Instant::now()));
    }
}

impl<'a> Entrances<'a> {
    pub fn new(turns: &'a Turns, lets_nobody_overtake: bool) -> Self {
        Self {
            turns,
            lets_nobody_overtake,
            queues: FnvHashMap::default(),
        }
    }

    pub fn keeps_anybody(&self) -> bool {
        self.queues.values().any(|queue| !queue.waiting.is_empty())
    }

    /// The threads of the process that have passed an entrance since then.
    pub fn passed_since(&self, process: Pid, since: Instant) -> Vec<Pid> {
        let inside = self
            .queues
            .get(&process)
            .into_iter()
            .flat_map(|queue| &queue.inside);
        let recent = inside.filter(|&(_, &passed)| passed > since);
        recent.map(|(&tid, _)| tid).collect()
    }

    fn set_breakpoints(&mut self, family: &mut Family, tid: Pid) {
        let queue = self.queues.get_mut(&family.threads[&tid].process);
        let Some(queue) = queue.filter(|queue| !queue.is_open && queue.passes < MOST_PASSES) else {
            return;
        };
        let space = family.space(tid);
        let places = self.turns.entrances.iter();
        queue.addresses = places
            .map(|place| space.site(&place.build_id, place.offset))
            .collect();
        space.set(Owner::Entrance, queue.addresses.iter().flatten().copied());
    }
}

impl Observer for Entrances<'_> {
    fn on_exec(&mut self, _: &mut Family, process: Pid) {
        self.queues.remove(&process);
    }

    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {
        let queue = self.queues.entry(family.threads[&child].process);
        let queue = queue.or_default();
        if queue.addresses.is_empty() || queue.passes >= MOST_PASSES {
            queue.passes = 0;
            self.set_breakpoints(family, parent.tid());
        }
    }

    fn on_end(&mut self, tid: Pid) {
        self.queues.remove(&tid);
        for queue in self.queues.values_mut() {
            queue.waiting.retain(|&(waiting, _)| waiting != tid);
        }
    }

    fn on_held(&mut self, family: &mut Family, hit: &Hit) {
        if self.lets_nobody_overtake
            && let Some(queue) = self.queues.get_mut(&hit.process)
        {
            queue.holder = Some(hit.id);
            let space = family.space(hit.tid);
            // The entrances may have gone warm.
            let until = self.turns.holds.iter().flat_map(|hold| &hold.until);
            let places = until.chain(&self.turns.entrances);
            let others = places.filter_map(|place| space.site(&place.build_id, place.offset));
            space.set(Owner::Entrance, others.collect::<Vec<u64>>());
        }
    }

    fn on_cue(&mut self, family: &mut Family, cue: Cue) {
        for queue in self.queues.values_mut() {
            if let Some(id) = queue.holder.take_if(|&mut id| cue == Cue::Turn(id)) {
                let released = family.threads.iter().find(|(_, thread)| thread.id == id);
                queue.in_turn = released.map(|(&tid, _)| (tid, Instant::now()));
            }
        }
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        if !change.added.is_empty() {
            self.set_breakpoints(family, thread.tid());
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        let address = hit.registers.pc();
        if !hit.owners.has(Owner::Entrance) || !family.has_own_space(hit.process) {
            return Reaction::Pass;
        }
        let mut queue = self.queues.get_mut(&hit.process);
        if let Some(queue) = queue.take_if(|queue| queue.holder.is_some()) {
            queue.waiting.push_back((hit.tid, Instant::now()));
            return Reaction::Park;
        }
        let Some(queue) = queue.filter(|queue| !queue.is_open && queue.passes < MOST_PASSES) else {
            family.space(hit.tid).clear(Owner::Entrance, address);
            return Reaction::Pass;
        };
        if let Some(passed) = queue.inside.get_mut(&hit.tid) {
            *passed = Instant::now();
            queue.passes += 1;
            return Reaction::Pass;
        }
        let may_be_held = self.turns.holds.first().is_none_or(|hold| {
            (hold.thread).includes(&family.lineage.actor(hit.id), hit.tid == hit.process)
        });
        if !queue.has_leader && may_be_held && queue.addresses.first() == Some(&Some(address)) {
            queue.has_leader = true;
            queue.enter(hit.tid);
            return Reaction::Pass;
        }
        queue.waiting.push_back((hit.tid, Instant::now()));
        Reaction::Park
    }
}
