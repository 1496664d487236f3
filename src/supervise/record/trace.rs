//! What a recording holds: who reached which site, what that touched, and who had the turn.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use fnv::FnvHashSet;
use nix::unistd::Pid;

use super::scope::LargeLibrary;
use super::site::{Location, Site};
use super::touches;
use crate::elf::Module;
use crate::scenario::{Actor, Crowd, Hold, Layer};
use crate::supervise::calls::KnownWords;
use crate::supervise::lineage::ThreadId;
use crate::supervise::python::GIL_REQUESTS;
use crate::supervise::stacks::RawStack;

pub(super) const SMALL_TRACE: usize = 3000;
/// Recording this many events takes about half a minute.
const HUGE_TRACE: usize = 1_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Deed {
    Read,
    Write,
    /// Reads and writes in one atomic instruction.
    Update,
    /// Uses a lock, a once-guard or the like.
    Synchronise,
    /// Waits for the thread with this handle to end.
    Join,
    /// Frees or unmaps.
    Release,
    /// Hands it to a function of the C runtime, which may do anything with it.
    Pass,
    /// A call of the C runtime may use it. That is worth a hold, but too unsure to name as a cause.
    MayPass,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Home {
    /// A variable of a library, at this offset.
    Global(Location),
    Environment,
    /// The lock under which libraries are opened and searched.
    Loader,
    /// A variable that this line of Python uses. Its addresses are made up, one for each name.
    Python(Site),
    /// A file's name, contents or lock. Its addresses are made up too.
    File,
    /// Memory that several processes have. Its addresses are made up, so that they are the same in each.
    Shared,
    Elsewhere,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Touch {
    pub addresses: Range<u64>,
    pub deed: Deed,
    pub home: Home,
}

impl Touch {
    /// Whether it matters which of the two comes first.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let (own, theirs, deeds) = (&self.addresses, &other.addresses, [self.deed, other.deed]);
        let is_harmless = deeds == [Deed::Read; 2] || deeds.contains(&Deed::Join);
        own.start < theirs.end && theirs.start < own.end && !is_harmless
    }
}

/// A thread reached a site.
#[derive(Clone)]
pub struct Visit {
    pub site: Site,
    /// Counted from 1 since the last hold caught its thread.
    pub occurrence: u32,
    /// The function of the C runtime that it calls.
    pub call: Option<&'static str>,
    pub touches: Vec<Touch>,
    /// It is the write of an instruction whose read is the visit before.
    pub is_second_half: bool,
    /// The thread's further visits to the site went unseen.
    pub is_last_seen: bool,
}

impl Visit {
    /// It touches nothing so far.
    pub fn at(site: Site, occurrence: u32) -> Self {
        Self {
            site,
            occurrence,
            call: None,
            touches: Vec::new(),
            is_second_half: false,
            is_last_seen: false,
        }
    }

    pub fn hold(&self, thread: Actor) -> Hold {
        Hold {
            split: self.is_second_half,
            ..self.site.place().hold(thread, self.occurrence)
        }
    }

    pub fn does(&self, deed: Deed) -> bool {
        self.touches.iter().any(|touch| touch.deed == deed)
    }

    pub fn starts_or_joins(&self) -> bool {
        self.call.is_some_and(touches::starts_or_joins)
    }

    pub fn asks_for_gil(&self) -> bool {
        self.call.is_some_and(|name| GIL_REQUESTS.contains(&name))
    }

    pub fn sets_up_lock(&self) -> bool {
        self.call.is_some_and(|name| name.ends_with("_init")) && self.does(Deed::Write)
    }

    /// Whether it uses a lock or the environment. One wrapper may do that for a whole library.
    pub fn is_at_lock(&self) -> bool {
        self.does(Deed::Synchronise) || self.does_to_environment(Deed::Write) || self.sets_up_lock()
    }

    /// The child of a fork keeps every lock and global as it was at that moment.
    pub fn matters_to_fork(&self) -> bool {
        // Any line of Python may be under a lock.
        self.site.is_line()
            || self.is_at_lock()
            || self.variables().any(|(_, deed)| deed == Deed::Write)
    }

    pub fn does_to_environment(&self, deed: Deed) -> bool {
        let mut touches = self.touches.iter();
        touches.any(|touch| touch.home == Home::Environment && touch.deed == deed)
    }

    /// The global variables that it touches, which are the same in the next trial.
    pub fn variables(&self) -> impl Iterator<Item = (Location, Deed)> {
        self.touches.iter().filter_map(|touch| match touch.home {
            Home::Global(variable) => Some((variable, touch.deed)),
            _ => None,
        })
    }

    /// The first of its touches that surely conflicts with one of `other`'s, and that one.
    pub fn conflict_with<'a>(&'a self, other: &'a Self) -> Option<(&'a Touch, &'a Touch)> {
        let mut pairs = itertools::iproduct!(&self.touches, &other.touches);
        pairs.find(|(own, theirs)| {
            own.conflicts_with(theirs) && ![own.deed, theirs.deed].contains(&Deed::MayPass)
        })
    }
}

#[derive(Clone)]
pub enum What {
    Visit(Visit),
    /// A hold has caught the thread, so this visit has yet to happen.
    Held(Visit),
    Turn,
    /// Its turn has ended since it cannot go on.
    Blocked,
    /// Its turn has ended though it could go on.
    Cut,
    /// Its visits from this position on were rounds of a loop that changed nothing.
    Spun {
        since: usize,
    },
    /// Its call of `pthread_once` on this has returned.
    Returned(Touch),
    Allocated {
        addresses: Range<u64>,
        site: Location,
    },
    /// It is a main thread, and has entered a large library that is not recorded. Its process had
    /// started this many threads.
    Entered(&'static Module, usize),
    Started(ThreadId),
    /// It has made a copy of its process.
    Forked,
    /// Its Python code has waited for this thread to end.
    Joined(ThreadId),
    /// It has waited for this process to end, and would have for no other.
    Reaped(Pid),
    /// It is about to write this many bytes to the pipe with this number.
    Sent {
        pipe: usize,
        bytes: u64,
    },
    Received {
        pipe: usize,
        bytes: u64,
    },
    Ended,
    /// A test thread begins this round.
    Gate(usize),
    /// The main thread goes on after a call test.
    Finish,
}

#[derive(Clone)]
pub struct Event {
    pub thread: ThreadId,
    pub what: What,
}

impl Event {
    pub fn visit(&self) -> Option<&Visit> {
        match &self.what {
            What::Visit(visit) => Some(visit),
            _ => None,
        }
    }
}

/// Why some code that ran was not searched.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Omission {
    #[error("it calls code that is in no library file, such as generated code")]
    GeneratedCode,
    #[error("some of its code ran that no symbol, unwind entry or direct call leads to")]
    UnlistedCode,
    #[error("the recording had reached its limit of visits when this code ran")]
    TooManyVisits,
}

/// Something that may have a race, and that a recording cannot see into.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum BlindSpot {
    Code(&'static Module, Omission),
    /// Further visits to sites of this library, of which the trace has enough.
    Repeats(&'static Module),
    /// Whatever changed a variable of this library without coming to any site.
    Writer(&'static Module),
    /// A program that is 32-bit, runs with other privileges, or shows no function.
    Closed(String),
    /// The core of an interpreter that started a thread whose lines cannot be followed.
    Interpreter(&'static Module),
    /// Python code that a debugger or a coverage tool traces.
    TracedPython,
    /// Python code that a thread runs which Python did not start.
    PythonCallback,
    /// The rest of a function in this Python file, which runs for too long.
    BusyPython(String),
    /// The calls on files, or the lines of Python, that the recording had no room for.
    TooManyCalls,
    /// A process that still ran when the command ended.
    Leftover,
    /// What an interpreter writes to memory that another process has too.
    SharedMemory(&'static Module),
    /// The work that made this file, which an earlier run has left for this one.
    FilledCache(String),
    /// The stores into a mapping of this file, which another process reads by calls.
    MappedFile(String),
}

#[derive(Clone)]
pub struct TracedThread {
    pub actor: Actor,
    pub process: Pid,
    /// What `pthread_self` gives it.
    pub handle: Option<u64>,
}

#[derive(Default)]
pub struct Trace {
    pub layer: Layer,
    /// The other layers in which its threads may meet.
    pub further_layers: Vec<Layer>,
    /// What the made-up addresses stand for, each by the first that it has.
    pub names: BTreeMap<u64, String>,
    /// Of all paths that it had.
    pub words: Option<Arc<KnownWords>>,
    /// The libraries that mapped memory which several processes had.
    pub sharers: Option<Vec<&'static Module>>,
    /// The Python files that threads ran, those that were left out too.
    pub scripts: BTreeSet<String>,
    /// A thread entered Python code of an installed package, which was not followed.
    pub has_unfollowed_packages: bool,
    /// In the order in which they happened. An event's *position* is its index here.
    pub events: Vec<Event>,
    pub threads: BTreeMap<ThreadId, TracedThread>,
    /// Where each thread first waited for a turn. One that got none has no visit to show that.
    pub first_waits: BTreeMap<ThreadId, Site>,
    /// By position, of the holds and of the sites that the recording was asked for.
    pub stacks: BTreeMap<usize, RawStack>,
    pub blind_spots: Vec<BlindSpot>,
    /// While the trace is small: the positions of the calls that may do more than their touches show.
    pub unrecorded_calls: BTreeSet<usize>,
    /// Those of them that went into a large library which a later recording could have.
    pub watched_calls: BTreeMap<usize, &'static Module>,
    /// By the position of a call, the hidden writes that it may have made. There can be thousands, so
    /// they are kept apart from its own touches, which are looked through for each of its conflicts.
    pub suspected_writes: BTreeMap<usize, FnvHashSet<Touch>>,
    /// The libraries of which a variable has changed, in a step that is not known.
    pub changed_unseen: Vec<&'static Module>,
    pub reads_own_code: bool,
    /// MPI started threads of its own, which were left out.
    pub has_mpi_threads: bool,
    /// A thread used another's stack or thread-local variables.
    pub has_lending: bool,
    /// Every library of every process.
    pub loaded: Vec<&'static Module>,
    /// The libraries that were not recorded, and that a second thread entered.
    pub latecomers: Vec<LargeLibrary>,
}

impl Trace {
    /// Whether loops were followed throughout.
    pub fn is_small(&self) -> bool {
        self.events.len() < SMALL_TRACE
    }

    /// Whether it has stopped following every thread through the same code. It never follows fewer than two.
    pub(super) fn samples_threads(&self) -> bool {
        self.events.len() >= HUGE_TRACE && self.threads.len() > 2
    }

    /// Whether its threads took so few turns that a schedule can give them again.
    pub fn has_repeatable_turns(&self) -> bool {
        self.is_small() && self.layer == Layer::Native
    }

    /// Whether the same address means the same data to both threads.
    pub fn share_addresses(&self, one: ThreadId, other: ThreadId) -> bool {
        self.layer == Layer::Processes || self.threads[&one].process == self.threads[&other].process
    }

    /// What a made-up address stands for.
    pub fn name_at(&self, address: u64) -> Option<(u64, &str)> {
        let (start, name) = self.names.range(..=address).next_back()?;
        Some((address - start, name))
    }

    /// Each with its position and thread.
    pub fn visits(&self) -> impl DoubleEndedIterator<Item = (usize, ThreadId, &Visit)> + Clone {
        let events = self.events.iter().enumerate();
        events.filter_map(|(position, event)| Some((position, event.thread, event.visit()?)))
    }

    /// All that the visit at this position may touch.
    pub fn touches_at(&self, position: usize) -> impl Iterator<Item = &Touch> + Clone {
        let own = self.events[position]
            .visit()
            .into_iter()
            .flat_map(|visit| &visit.touches);
        own.chain(self.suspected_writes.get(&position).into_iter().flatten())
    }

    /// For each loop that changed nothing, the positions of its visits.
    pub fn spins(&self) -> impl Iterator<Item = Vec<usize>> {
        self.events
            .iter()
            .enumerate()
            .filter_map(|(end, event)| match event.what {
                What::Spun { since } => Some(
                    (since..end)
                        .filter(|&at| self.events[at].thread == event.thread)
                        .collect(),
                ),
                _ => None,
            })
    }

    /// The visits at which a hold caught a thread, each with its position and thread.
    pub fn catches(&self) -> impl Iterator<Item = (usize, ThreadId, &Visit)> {
        let events = self.events.iter().enumerate();
        events.filter_map(|(position, event)| match &event.what {
            What::Held(visit) => Some((position, event.thread, visit)),
            _ => None,
        })
    }

    pub fn after_last_catch(&self) -> usize {
        self.catches()
            .last()
            .map_or(0, |(position, ..)| position + 1)
    }

    /// Where `hold` would have caught a thread.
    pub fn position_of(&self, hold: &Hold) -> Option<usize> {
        let since = self.after_last_catch();
        let found = self.visits().find(|&(position, thread, visit)| {
            position >= since
                && visit.site.is_held_by(hold)
                && (visit.occurrence, visit.is_second_half) == (hold.occurrence, hold.split)
                && hold
                    .thread
                    .includes(self.actor(thread), self.is_first_of_process(thread))
        });
        Some(found?.0)
    }

    pub fn actor(&self, thread: ThreadId) -> &Actor {
        &self.threads[&thread].actor
    }

    pub fn is_first_of_process(&self, thread: ThreadId) -> bool {
        let process = self.threads[&thread].process;
        self.threads
            .range(..thread)
            .all(|(_, elder)| elder.process != process)
    }

    pub fn crowd_of(&self, thread: ThreadId) -> Crowd {
        if self.is_first_of_process(thread) {
            Crowd::Mains
        } else {
            Crowd::Workers
        }
    }

    /// The thread of the event at this position.
    pub fn actor_at(&self, position: usize) -> &Actor {
        self.actor(self.events[position].thread)
    }
}
