//! How many of the visits to one site are recorded.

use fnv::FnvHashMap;

use super::site::Location;
use super::trace::{Deed, Home, Visit};
use crate::arch::Access;
use crate::elf::Module;
use crate::supervise::lineage::ThreadId;

/// While a trace is small, it has this many of a thread's visits to a site. Later it has the first.
pub const LOOP_VISITS: u32 = 130;
/// One wrapper may take every lock in a library, so its site is followed in any trace.
pub const LOCK_VISITS: u32 = 24;
/// An accessor is given another variable in each call, and is followed this much further after a new one.
const ACCESSOR_VISITS: u32 = 12;
const MOST_VARIABLES: usize = 64;

/// The constructors of cuBLASLt alone would fill a trace with such later visits.
const MOST_LATER_VISITS: u32 = 20_000;

/// In a huge trace, a site is recorded for this many threads. A compiler's pool has dozens, which all
/// run the same code. Two show whether the heap is shared there, but at a global the first may have
/// come before the others were born.
const THREADS_ON_THE_HEAP: u8 = 2;
const THREADS_AT_A_GLOBAL: u8 = 4;

fn orders_threads(visit: &Visit) -> bool {
    visit.is_at_lock() || visit.does(Deed::Join) || visit.asks_for_gil()
}

/// How many threads have come to one site, and how many are wanted there.
#[derive(Default, Clone, Copy)]
pub struct ThreadCount {
    seen: u8,
    wanted: u8,
}

impl ThreadCount {
    /// Takes in a thread's first visit.
    pub fn add(&mut self, visit: &Visit) {
        let mut homes = visit.touches.iter().map(|touch| touch.home);
        let wanted = if orders_threads(visit) {
            u8::MAX
        } else if homes.any(|home| home != Home::Elsewhere) {
            THREADS_AT_A_GLOBAL
        } else {
            THREADS_ON_THE_HEAP
        };
        self.seen = self.seen.saturating_add(1);
        self.wanted = self.wanted.max(wanted);
    }

    pub fn is_enough(self) -> bool {
        self.seen > 0 && self.seen >= self.wanted
    }
}

/// At which sites a thread's visits are recorded beyond its first.
#[derive(Clone, Copy, PartialEq)]
pub enum Following {
    Loops,
    LocksAndAccessors,
    Nothing,
}

/// How many visits each thread has had recorded in each library beyond its first to each site.
#[derive(Default)]
pub struct LaterVisits(FnvHashMap<(ThreadId, &'static Module), u32>);

impl LaterVisits {
    pub fn add(&mut self, thread: ThreadId, library: &'static Module) {
        *self.0.entry((thread, library)).or_default() += 1;
    }

    pub fn are_spent(&self, thread: ThreadId, library: &'static Module) -> bool {
        self.0.get(&(thread, library)) >= Some(&MOST_LATER_VISITS)
    }
}

/// One thread's visits to one site since the last hold caught its thread.
#[derive(Default, Clone)]
pub struct VisitCount {
    pub visits: u32,
    /// The visit at which it last touched a variable that it had not before.
    last_news: u32,
    variables: Vec<Location>,
    pub is_closed: bool,
}

impl VisitCount {
    /// Takes in the latest visit, and says whether it is the last that is wanted.
    pub fn close_after(
        &mut self,
        visit: &Visit,
        access: Access,
        following: Following,
        is_plain_call: bool,
    ) -> bool {
        // What is only left over in a register is another variable in nearly every call.
        let sure = visit.variables().filter(|&(_, deed)| deed != Deed::MayPass);
        for (variable, _) in sure.skip(access.is_fixed.into()) {
            if self.variables.len() < MOST_VARIABLES && !self.variables.contains(&variable) {
                self.variables.push(variable);
                self.last_news = self.visits;
            }
        }
        let wanted = if following == Following::Nothing {
            1
        } else if following == Following::Loops && !is_plain_call {
            LOOP_VISITS
        } else if orders_threads(visit) {
            LOCK_VISITS
        } else if self.last_news > 0 {
            self.last_news + ACCESSOR_VISITS
        } else {
            1
        };
        self.is_closed = self.visits >= wanted;
        self.is_closed
    }
}
