//! Records a thread's visit to an instruction, and the return of a call that it makes there.

use super::Recorder;
use crate::arch::Registers;
use crate::inspect::Outside;
use crate::scenario::Layer;
use crate::space::{AddressSpace, Owner};
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::observer::{Hit, Reaction};
use crate::supervise::record::repeats;
use crate::supervise::record::sites::Marked;
use crate::supervise::record::touches::{self, OnReturn, SiteTouches};
use crate::supervise::record::trace::{BlindSpot, Deed, Event, Omission, SMALL_TRACE, Visit, What};
use crate::supervise::record::visit_count::{Following, LOCK_VISITS, VisitCount};

impl Recorder<'_> {
    pub(super) fn on_site(&mut self, family: &mut Family, hit: &Hit) -> Option<Reaction> {
        let address = hit.registers.pc();
        let marked = self.watches.get(&hit.process)?.sites.at(address)?;
        if marked.access.via_frame && hit.registers.has_frame_pointer() {
            return None;
        }
        if !self.has_room() {
            self.note_blind_spot(BlindSpot::Code(
                marked.library.module,
                Omission::TooManyVisits,
            ));
            return None;
        }
        let mut count = self
            .visit_counts
            .remove(&(hit.id, marked.site()))
            .unwrap_or_default();
        let reaction = if count.is_closed {
            Reaction::Pass
        } else {
            self.record_visit(family, hit, marked, &mut count)
        };
        if count.is_closed {
            let sites = &mut self.watches.get_mut(&hit.process)?.sites;
            sites.rest(family.space(hit.tid), vec![address]);
            self.last_runner = Some(hit.id);
        }
        self.visit_counts.insert((hit.id, marked.site()), count);
        Some(reaction)
    }

    fn record_visit(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        marked: Marked,
        count: &mut VisitCount,
    ) -> Reaction {
        let (mut visit, touched) = self.visit_at(family.space(hit.tid), &hit.registers, marked);
        count.visits += 1;
        visit.occurrence = count.visits;
        if let Some(spin) = self.spin_at(family, hit, &visit, touched.is_opaque) {
            self.push(hit.id, What::Spun { since: spin.since });
            return Reaction::Spin(spin.fingerprint);
        }
        let is_plain_call = touched.is_plain_call;
        let is_needed = self.trace.layer == Layer::Native || self.processes.sift(hit, &mut visit);
        // The visits that are left out cost as much as those in the trace.
        let follows_loops =
            self.trace.is_small() && (is_needed || self.visit_counts.len() < SMALL_TRACE);
        let following = match follows_loops {
            true => Following::Loops,
            false => self.following_without_loops(hit.id, marked),
        };
        visit.is_last_seen = count.close_after(&visit, marked.access, following, is_plain_call);
        self.count_visit(hit, marked, &visit);
        self.is_whole &= !visit.is_last_seen || is_plain_call;
        if is_needed
            && self.recording.stacks_at.contains(&visit.site)
            && visit.occurrence <= LOCK_VISITS
        {
            self.take_stack(family, hit);
        }
        if is_needed {
            self.add_visit(family.space(hit.tid), hit, visit, touched);
        }
        if count.visits == 1 {
            Reaction::News
        } else {
            Reaction::Repeat
        }
    }

    pub(super) fn following_without_loops(&self, thread: ThreadId, at: Marked) -> Following {
        match self.later_visits.are_spent(thread, at.library.module) {
            true => Following::Nothing,
            false => Following::LocksAndAccessors,
        }
    }

    /// Later visits and further threads are what makes a recording long.
    pub(super) fn count_visit(&mut self, hit: &Hit, at: Marked, visit: &Visit) -> Option<()> {
        let library = at.library.module;
        if visit.occurrence > 1 {
            self.later_visits.add(hit.id, library);
            if self.later_visits.are_spent(hit.id, library) {
                self.note_blind_spot(BlindSpot::Repeats(library));
            }
        } else {
            let sites = &mut self.watches.get_mut(&hit.process)?.sites;
            sites.count_thread(at.library.bias + at.access.address, visit);
        }
        Some(())
    }

    pub(super) fn visit_at(
        &mut self,
        space: &AddressSpace,
        registers: &Registers,
        at: Marked,
    ) -> (Visit, SiteTouches) {
        let mut touched = touches::look(space, at.library, registers);
        self.trace.reads_own_code |= touched.reads_code;
        if let Some((library, why)) = touched.omission {
            self.note_blind_spot(BlindSpot::Code(library.module, why));
        }
        let visit = Visit {
            call: touched.call,
            touches: std::mem::take(&mut touched.touches),
            ..Visit::at(at.site().into(), 0)
        };
        (visit, touched)
    }

    pub(super) fn add_visit(
        &mut self,
        space: &mut AddressSpace,
        hit: &Hit,
        visit: Visit,
        touched: SiteTouches,
    ) {
        // It may still call the user's code, or read a variable that the user's code sets.
        if self.serves_mpi(hit.id) && !visit.site.is_in_libc() && !visit.site.is_users_own() {
            return;
        }
        if self.trace.layer == Layer::Native {
            self.trace.has_lending =
                self.trace.has_lending || self.lending.shows_in(hit.id, &visit);
            self.check_variables(space, hit, &visit, touched.callee);
        }
        if let Some(((returns_to, on_return), site)) =
            touched.on_return.zip(visit.site.instruction())
        {
            let recorded = self.threads.entry(hit.id).or_default();
            recorded.calls.push((returns_to, site, on_return));
            space.set(Owner::Return, [returns_to]);
        }
        if !touched.can_be_split {
            return self.push(hit.id, What::Visit(visit));
        }
        let first = self.trace.events.len();
        if !hit.is_second_half {
            self.push(hit.id, What::Visit(half(&visit, Deed::Read)));
        }
        if let Some(stack) = self.trace.stacks.get(&first).cloned() {
            self.trace.stacks.insert(self.trace.events.len(), stack);
        }
        self.push(hit.id, What::Visit(half(&visit, Deed::Write)));
    }

    fn spin_at(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        visit: &Visit,
        is_opaque: bool,
    ) -> Option<repeats::Spin> {
        let repeats = &mut self.threads.entry(hit.id).or_default().repeats;
        if is_opaque || !self.is_whole || !hit.has_turn {
            repeats.clear();
            return None;
        }
        let state = repeats::state_at(
            &hit.registers,
            &family.space(hit.tid).memory,
            &visit.touches,
        );
        let spin = repeats.observe(state, self.trace.events.len())?;
        let outside = Outside::of(hit.tid, &[]);
        let rounds = self.trace.events[spin.since..]
            .iter()
            .filter_map(Event::visit);
        let mut touches = rounds.flat_map(|visit| &visit.touches);
        (!touches.any(|touch| outside.can_write(touch.addresses.start))).then_some(spin)
    }

    pub(super) fn on_return(
        &mut self,
        space: &mut AddressSpace,
        thread: ThreadId,
        address: u64,
        result: u64,
    ) {
        let calls = &mut self.threads.entry(thread).or_default().calls;
        if let Some(index) = calls
            .iter()
            .rposition(|(returns_to, ..)| *returns_to == address)
        {
            let (_, site, on_return) = calls.remove(index);
            calls.truncate(index);
            let what = match on_return {
                OnReturn::Block(size) => What::Allocated {
                    addresses: result..result.saturating_add(size),
                    site,
                },
                OnReturn::Once(touch) => What::Returned(touch),
            };
            self.push(thread, what);
        }
        let mut calls = self.threads.values().flat_map(|recorded| &recorded.calls);
        if !calls.any(|(returns_to, ..)| *returns_to == address) {
            space.clear(Owner::Return, address);
        }
    }
}

/// The read or the write of an instruction that does both without `lock`.
pub(super) fn half(whole: &Visit, deed: Deed) -> Visit {
    let mut half = whole.clone();
    half.is_second_half = deed == Deed::Write;
    for touch in &mut half.touches {
        touch.deed = deed;
    }
    half
}
