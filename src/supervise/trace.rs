//! What a survey records: who reached which site, and what that touched.

use std::collections::HashMap;
use std::ops::Range;

use nix::unistd::Pid;

use crate::elf::Module;
use crate::scenario::{Actor, Hold, Place};

/// An instruction of a library.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Site {
    pub module: &'static Module,
    pub offset: u64,
}

impl Site {
    pub fn hold(self, thread: Actor, occurrence: u32) -> Hold {
        self.place().hold(thread, occurrence)
    }

    pub fn place(self) -> Place {
        Place {
            file: self.module.name(),
            build_id: self.module.build_id().into(),
            offset: self.offset,
            anchor: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Deed {
    Read,
    Write,
    /// Reads and writes in one instruction.
    Update,
    /// Uses a lock, a once-guard or the like.
    Synchronise,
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
    Global(Site),
    Environment,
    /// The lock under which libraries are opened and searched.
    Loader,
    Elsewhere,
}

#[derive(Clone, PartialEq)]
pub struct Touch {
    pub addresses: Range<u64>,
    pub deed: Deed,
    pub home: Home,
}

impl Touch {
    /// Whether it matters which of the two comes first.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.addresses, &other.addresses);
        let only_read = self.deed == Deed::Read && other.deed == Deed::Read;
        own.start < theirs.end && theirs.start < own.end && !only_read
    }
}

/// A thread reached a site.
#[derive(Clone)]
pub struct Visit {
    /// Its place among the visits of its trace.
    pub position: usize,
    pub thread: Actor,
    pub site: Site,
    /// Counted from 1 since the last hold caught its thread.
    pub occurrence: u32,
    pub changes_things: bool,
    /// The function of the C runtime that it calls.
    pub call: Option<&'static str>,
    pub touches: Vec<Touch>,
    /// The thread was held here, so the instruction did not run yet.
    pub is_held: bool,
}

impl Visit {
    pub fn hold(&self) -> Hold {
        self.site.hold(self.thread.clone(), self.occurrence)
    }

    pub fn sets_up_lock(&self) -> bool {
        let is_init = self.call.is_some_and(|name| name.ends_with("_init"));
        is_init && self.touches.iter().any(|touch| touch.deed == Deed::Write)
    }

    /// Whether it uses a lock or the environment. One wrapper may do that for a whole library.
    pub fn is_at_lock(&self) -> bool {
        let is_guard = (self.touches.iter()).any(|touch| touch.deed == Deed::Synchronise);
        is_guard || self.does_to_environment(Deed::Write) || self.sets_up_lock()
    }

    pub fn does_to_environment(&self, deed: Deed) -> bool {
        let mut touches = self.touches.iter();
        touches.any(|touch| touch.home == Home::Environment && touch.deed == deed)
    }

    /// The global variables that it touches, which are the same in the next trial.
    pub fn variables(&self) -> impl Iterator<Item = (Site, Deed)> {
        self.touches.iter().filter_map(|touch| match touch.home {
            Home::Global(variable) => Some((variable, touch.deed)),
            _ => None,
        })
    }

    pub fn writes(&self, variable: Site) -> bool {
        self.variables()
            .any(|touched| touched == (variable, Deed::Write))
    }

    /// Whether a hold would catch a thread here, if it is for that thread.
    pub fn is_at(&self, hold: &Hold) -> bool {
        (self.site.offset, self.occurrence) == (hold.offset, hold.occurrence)
            && self.site.module.build_id() == hold.build_id
    }

    /// The first of its touches that surely conflicts with one of `other`'s, and that one.
    pub fn conflict_with<'a>(&'a self, other: &'a Self) -> Option<(&'a Touch, &'a Touch)> {
        let mut pairs = itertools::iproduct!(&self.touches, &other.touches);
        pairs.find(|(own, theirs)| {
            own.conflicts_with(theirs) && ![own.deed, theirs.deed].contains(&Deed::MayPass)
        })
    }
}

pub struct Allocation {
    pub addresses: Range<u64>,
    pub thread: Actor,
    pub site: Site,
}

/// Why some code that ran was not searched.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Omission {
    #[error("it calls code that is in no library file, such as generated code")]
    GeneratedCode,
    #[error("some of its code ran that no symbol, unwind entry or direct call leads to")]
    UnlistedCode,
    #[error("the survey had reached its limit of visits when this code ran")]
    TooManyVisits,
}

/// Where a command's thread came from.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub process: Pid,
    /// It is the first thread of its process.
    pub is_main: bool,
    /// How many visits had been recorded when it started.
    pub position: usize,
}

#[derive(Default)]
pub struct Trace {
    /// In the order in which they happened.
    pub visits: Vec<Visit>,
    /// Only of a survey that watches the whole trial.
    pub allocations: Vec<Allocation>,
    pub omissions: Vec<(&'static Module, Omission)>,
    pub reads_own_code: bool,
    /// Only of a command.
    pub arrivals: HashMap<Actor, Arrival>,
    /// Only of a command: the libraries whose time to be surveyed came.
    pub watched: Vec<&'static Module>,
}

impl Trace {
    pub fn is_main(&self, thread: &Actor) -> bool {
        let arrival = self.arrivals.get(thread);
        arrival.is_some_and(|arrival| arrival.is_main)
    }

    pub fn process_of(&self, thread: &Actor) -> Option<Pid> {
        Some(self.arrivals.get(thread)?.process)
    }

    /// Whether a command's thread could get to its `later` visit while another is held at `held`.
    pub fn can_overtake(&self, later: &Visit, held: &Visit) -> bool {
        let child = held.thread.child_towards(&later.thread);
        let arrival = child.and_then(|child| self.arrivals.get(&child));
        later.thread != held.thread
            && self.process_of(&later.thread) == self.process_of(&held.thread)
            && arrival.is_none_or(|arrival| arrival.position <= held.position)
    }
}

#[cfg(test)]
impl Visit {
    /// A racer's first visit to a site of this very program, where it does one thing to one word.
    pub fn example(racer: usize, offset: u64, deed: Deed, address: u64) -> Self {
        let module = crate::elf::mapped(nix::unistd::getpid())[0].module;
        Self {
            position: 0,
            thread: Actor::Racer(racer),
            site: Site { module, offset },
            occurrence: 1,
            changes_things: deed != Deed::Read,
            call: None,
            touches: vec![Touch {
                addresses: address..address + 8,
                deed,
                home: Home::Global(Site {
                    module,
                    offset: address,
                }),
            }],
            is_held: false,
        }
    }
}
