//! Vector clocks: what births, joins, waits, pipes, gates and hand-overs put before what.
//!
//! A lock orders nothing here, since the other thread could have taken it first.

use std::collections::VecDeque;

use fnv::FnvHashMap;
use nix::unistd::Pid;

use super::pipes::Pipes;
use super::primitive::Primitive;
use crate::scenario::Actor;
use crate::supervise::{Deed, Home, ThreadId, Touch, Trace, Visit, What};

/// For each thread, the position up to which its events have come before.
#[derive(Clone, Default)]
struct VectorClock(Vec<usize>);

/// A semaphore, a condition or the like, by its process and address. One in shared memory has no process.
type SyncObject = (Option<Pid>, u64);

pub struct HappensBefore {
    clocks: Vec<VectorClock>,
    /// By position. A clock changes only where threads synchronise, so most events share one.
    clock_at: Vec<usize>,
    /// By the position of each join, the thread that it waited for.
    pub joined: FnvHashMap<usize, ThreadId>,
}

/// A call that has returned once its thread is seen again.
enum Awaited {
    End { handle: u64, since: usize },
    Post(SyncObject),
    Signal(SyncObject, Option<usize>),
    Barrier(SyncObject, usize),
    Guard(SyncObject),
}

struct Builder<'a> {
    trace: &'a Trace,
    order: HappensBefore,
    current: FnvHashMap<ThreadId, usize>,
    /// The position of each thread's latest event, and of a test thread's in each round.
    latest: FnvHashMap<ThreadId, usize>,
    rounds: FnvHashMap<ThreadId, Vec<(usize, usize)>>,
    awaited: FnvHashMap<ThreadId, Awaited>,
    posts: FnvHashMap<SyncObject, VecDeque<usize>>,
    /// Where what a guard or a `pthread_once` stands for was finished.
    finished: FnvHashMap<SyncObject, usize>,
    /// How often each thread has come to a barrier, and all that came before each such meeting.
    arrivals: FnvHashMap<(SyncObject, ThreadId), usize>,
    meetings: FnvHashMap<(SyncObject, usize), VectorClock>,
    pipes: Pipes,
}

impl VectorClock {
    fn merge(&mut self, other: &VectorClock) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (own, theirs) in self.0.iter_mut().zip(&other.0) {
            *own = (*own).max(*theirs);
        }
    }
}

impl HappensBefore {
    pub fn of(trace: &Trace) -> Self {
        let mut builder = Builder {
            trace,
            order: HappensBefore {
                clocks: vec![VectorClock::default()],
                clock_at: Vec::new(),
                joined: FnvHashMap::default(),
            },
            current: FnvHashMap::default(),
            latest: FnvHashMap::default(),
            rounds: FnvHashMap::default(),
            awaited: FnvHashMap::default(),
            posts: FnvHashMap::default(),
            finished: FnvHashMap::default(),
            arrivals: FnvHashMap::default(),
            meetings: FnvHashMap::default(),
            pipes: Pipes::of(trace),
        };
        for (position, event) in trace.events.iter().enumerate() {
            builder.add(position, event.thread, &event.what);
        }
        builder.order
    }

    /// Whether `thread`'s event at `earlier` must come before the event at `later`.
    pub fn precedes(&self, thread: ThreadId, earlier: usize, later: usize) -> bool {
        let clock = &self.clocks[self.clock_at[later]];
        clock.0.get(thread.0).is_some_and(|&known| known > earlier)
    }
}

impl Builder<'_> {
    fn add(&mut self, position: usize, thread: ThreadId, what: &What) {
        if !matches!(what, What::Turn | What::Blocked | What::Cut) {
            self.finish_waiting(thread);
        }
        match what {
            What::Gate(round) => self.pass_gate(thread, *round, position),
            What::Finish => {
                let test_threads = self
                    .rounds
                    .keys()
                    .map(|test_thread| self.latest[test_thread]);
                for end in Vec::from_iter(test_threads) {
                    self.follow(thread, end);
                }
            }
            What::Reaped(process) => {
                let threads = self
                    .trace
                    .threads
                    .iter()
                    .filter(|(_, own)| own.process == *process);
                for end in
                    Vec::from_iter(threads.filter_map(|(id, _)| self.latest.get(id).copied()))
                {
                    self.follow(thread, end);
                }
            }
            What::Joined(ended) => {
                if let Some(&end) = self.latest.get(ended) {
                    self.follow(thread, end);
                }
            }
            What::Sent { pipe, bytes } => self.pipes.send(*pipe, position, *bytes),
            What::Received { pipe, bytes } => {
                if let Some(sent) = self.pipes.receive(*pipe, *bytes) {
                    self.follow(thread, sent);
                }
            }
            What::Returned(guard) => {
                let object = self.object(thread, guard);
                let first = *self.finished.entry(object).or_insert(position);
                if first < position {
                    self.follow(thread, first);
                }
            }
            _ => {}
        }
        let clock = self.current.get(&thread).copied().unwrap_or(0);
        self.order.clock_at.push(clock);
        self.latest.insert(thread, position);
        if let Some((_, end)) = self
            .rounds
            .get_mut(&thread)
            .and_then(|rounds| rounds.last_mut())
        {
            *end = position;
        }
        match what {
            What::Started(child) => self.follow(*child, position),
            What::Visit(visit) => _ = self.begin_call(position, thread, visit),
            _ => {}
        }
    }

    fn object(&self, thread: ThreadId, touch: &Touch) -> SyncObject {
        let process = self.trace.threads[&thread].process;
        (
            (touch.home != Home::Shared).then_some(process),
            touch.addresses.start,
        )
    }

    /// The clock of the event at this position, with that event itself.
    fn clock_after(&self, position: usize) -> VectorClock {
        let mut clock = self.order.clocks[self.order.clock_at[position]].clone();
        let ThreadId(index) = self.trace.events[position].thread;
        clock.0.resize(clock.0.len().max(index + 1), 0);
        clock.0[index] = position + 1;
        clock
    }

    /// What the thread does from now on comes after the event at this position.
    fn follow(&mut self, thread: ThreadId, position: usize) {
        self.take_in(thread, self.clock_after(position));
    }

    fn take_in(&mut self, thread: ThreadId, mut clock: VectorClock) {
        let current = self.current.entry(thread).or_default();
        clock.merge(&self.order.clocks[*current]);
        *current = self.order.clocks.len();
        self.order.clocks.push(clock);
    }

    fn pass_gate(&mut self, test_thread: ThreadId, round: usize, position: usize) {
        let end_before = |rounds: &Vec<(usize, usize)>| {
            let earlier = rounds.iter().rfind(|&&(own, _)| own < round);
            earlier.map(|&(_, end)| end)
        };
        let mut ends = Vec::from_iter(self.rounds.values().filter_map(end_before));
        ends.extend(self.latest.get(&ThreadId::MAIN));
        for end in ends {
            self.follow(test_thread, end);
        }
        self.rounds
            .entry(test_thread)
            .or_default()
            .push((round, position));
    }

    fn begin_call(&mut self, position: usize, thread: ThreadId, visit: &Visit) -> Option<()> {
        let touch = visit.touches.first().filter(|_| visit.call.is_some())?;
        let object = self.object(thread, touch);
        let awaited = match Primitive::of(visit) {
            _ if touch.deed == Deed::Join => Awaited::End {
                handle: object.1,
                since: position,
            },
            Some(Primitive::WaitForPost) => Awaited::Post(object),
            Some(Primitive::WaitOnCondition) => Awaited::Signal(object, None),
            Some(Primitive::EnterGuard) => Awaited::Guard(object),
            Some(Primitive::Barrier) => {
                let count = self.arrivals.entry((object, thread)).or_default();
                *count += 1;
                let (count, clock) = (*count, self.clock_after(position));
                self.meetings
                    .entry((object, count))
                    .or_default()
                    .merge(&clock);
                Awaited::Barrier(object, count)
            }
            primitive => {
                self.hand_over(primitive?, object, position);
                return None;
            }
        };
        self.awaited.insert(thread, awaited);
        Some(())
    }

    fn hand_over(&mut self, primitive: Primitive, object: SyncObject, position: usize) {
        match primitive {
            Primitive::Post => self.posts.entry(object).or_default().push_back(position),
            Primitive::LeaveGuard => _ = self.finished.insert(object, position),
            Primitive::Signal => {
                for awaited in self.awaited.values_mut() {
                    if let Awaited::Signal(condition, first) = awaited
                        && *condition == object
                    {
                        first.get_or_insert(position);
                    }
                }
            }
            _ => {}
        }
    }

    fn finish_waiting(&mut self, thread: ThreadId) -> Option<()> {
        let source = match self.awaited.remove(&thread)? {
            Awaited::Post(object) => self.posts.get_mut(&object)?.pop_front()?,
            Awaited::Signal(_, first) => first?,
            Awaited::Guard(object) => *self.finished.get(&object)?,
            Awaited::Barrier(object, count) => {
                self.take_in(thread, self.meetings[&(object, count)].clone());
                return None;
            }
            Awaited::End { handle, since } => {
                let ended = self.thread_with(handle, thread)?;
                self.order.joined.insert(since, ended);
                *self.latest.get(&ended)?
            }
        };
        self.follow(thread, source);
        Some(())
    }

    /// A handle is used again once its thread has been joined, so this is the youngest that has it.
    fn thread_with(&self, handle: u64, joiner: ThreadId) -> Option<ThreadId> {
        let process = self.trace.threads[&joiner].process;
        let mut threads = self.trace.threads.iter().rev();
        let found = threads.find(|(id, thread)| {
            (thread.handle, thread.process) == (Some(handle), process)
                && !matches!(thread.actor, Actor::TestThread(_))
                && (self.current.contains_key(id) || self.latest.contains_key(id))
        });
        Some(*found?.0)
    }
}
