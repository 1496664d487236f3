//! Parks threads at a schedule's holds. Each is set when the one before has caught its thread.

use std::collections::VecDeque;

use nix::unistd::Pid;

use super::{Cue, Hit, Observer, Reaction};
use crate::journal::now;
use crate::scenario::{Hold, Release};
use crate::space::{Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::{Catch, HoldOutcome};
use crate::tracee::Stopped;

/// The hold that is set.
struct Awaited {
    index: usize,
    /// `None` until its library is loaded.
    address: Option<u64>,
    visits: u32,
}

pub struct Holds<'a> {
    holds: &'a [Hold],
    /// Set every breakpoint, and catch nobody.
    is_sham: bool,
    awaited: Option<Awaited>,
    /// Each held thread and its hold, the oldest first.
    parked: VecDeque<(Pid, usize)>,
    pub outcomes: Vec<HoldOutcome>,
}

impl<'a> Holds<'a> {
    pub fn new(holds: &'a [Hold], is_sham: bool) -> Self {
        Self {
            holds,
            is_sham,
            awaited: None,
            parked: VecDeque::new(),
            outcomes: vec![HoldOutcome::NeverSet; holds.len()],
        }
    }

    pub fn is_holding(&self) -> bool {
        !self.parked.is_empty()
    }

    /// Gives the thread that is to go on.
    pub fn release(&mut self, order: Release) -> Option<Pid> {
        let (tid, index) = match order {
            Release::Oldest => self.parked.pop_front()?,
            Release::Newest => self.parked.pop_back()?,
        };
        if let HoldOutcome::Caught(catch) = &mut self.outcomes[index] {
            catch.released = Some(now());
        }
        Some(tid)
    }

    fn await_hold(&mut self, family: &mut Family, index: usize) {
        self.awaited = (index < self.holds.len()).then_some(Awaited {
            index,
            address: None,
            visits: 0,
        });
        self.set_breakpoints(family);
    }

    fn set_breakpoints(&mut self, family: &mut Family) {
        let Some(awaited) = &mut self.awaited else {
            return;
        };
        if self.is_sham {
            for hold in self.holds {
                set_breakpoint(family, hold);
            }
            return;
        }
        awaited.address = set_breakpoint(family, &self.holds[awaited.index]);
        let outcome = &mut self.outcomes[awaited.index];
        if awaited.address.is_some() {
            *outcome = HoldOutcome::NotReached;
        } else if matches!(outcome, HoldOutcome::NeverSet) {
            *outcome = HoldOutcome::Missing;
        }
    }
}

fn set_breakpoint(family: &mut Family, hold: &Hold) -> Option<u64> {
    let space = family.space(family.root);
    let address = space.site(&hold.build_id, hold.offset)?;
    space.set(Owner::Hold, [address]);
    Some(address)
}

impl Observer for Holds<'_> {
    fn on_cue(&mut self, family: &mut Family, cue: Cue) {
        if cue == Cue::Begin {
            self.await_hold(family, 0);
        }
    }

    fn on_end(&mut self, tid: Pid) {
        self.parked.retain(|&(held, _)| held != tid);
    }

    fn on_libraries(&mut self, family: &mut Family, _: &Stopped, _: &Change) {
        self.set_breakpoints(family);
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        let address = hit.registers.pc();
        let Some(awaited) = &mut self.awaited else {
            return Reaction::Pass;
        };
        let (index, hold) = (awaited.index, &self.holds[awaited.index]);
        // A forked child has a copy of the breakpoint, and no part in the schedule.
        if awaited.address != Some(address)
            || hit.process != family.root
            || !family.lineage.answers_to(hit.id, &hold.thread)
        {
            return Reaction::Pass;
        }
        awaited.visits += 1;
        if awaited.visits < hold.occurrence {
            return Reaction::News;
        }
        let space = family.space(hit.tid);
        space.clear(Owner::Hold, address);
        if let Some(mapped) = space.module_at(address) {
            let catch = Catch::new(mapped.module, hold.thread.clone());
            self.outcomes[index] = HoldOutcome::Caught(catch);
        }
        log::trace!("hold {index} catches {}", hold.thread);
        self.parked.push_back((hit.tid, index));
        self.await_hold(family, index + 1);
        Reaction::Hold {
            is_last: self.awaited.is_none(),
        }
    }
}
