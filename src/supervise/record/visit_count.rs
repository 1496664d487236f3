//! How many of a thread's visits to one site are recorded.

use fnv::FnvHashMap;

use super::site::Location;
use super::trace::{Deed, Visit};
use crate::arch::Access;
use crate::elf::Module;
use crate::supervise::lineage::ThreadId;

/// While a trace is small, it has this many of a thread's visits to a site. Later it has the first.
const LOOP_VISITS: u32 = 130;
/// One wrapper may take every lock in a library, so its site is followed in any trace.
pub const LOCK_VISITS: u32 = 24;
/// An accessor is given another variable in each call, and is followed this much further after a new one.
const ACCESSOR_VISITS: u32 = 12;
const MOST_VARIABLES: usize = 64;

/// The constructors of cuBLASLt alone would fill a trace with such later visits.
const MOST_LATER_VISITS: u32 = 20_000;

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
        } else if visit.is_at_lock() || visit.does(Deed::Join) || visit.asks_for_gil() {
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
