//! Puts into the trace what code that is not recorded does to variables.

use fnv::FnvHashSet;
use nix::unistd::Pid;

use super::Recorder;
use crate::space::AddressSpace;
use crate::supervise::family::Family;
use crate::supervise::observer::Hit;
use crate::supervise::record::hidden::HiddenWrite;
use crate::supervise::record::scope::Attention;
use crate::supervise::record::touches::Callee;
use crate::supervise::record::trace::{BlindSpot, Visit, What};

impl Recorder<'_> {
    /// The visit is the next to go into the trace.
    pub(super) fn check_variables(
        &mut self,
        space: &AddressSpace,
        hit: &Hit,
        visit: &Visit,
        callee: Option<Callee>,
    ) -> Option<()> {
        let (watch, position) = (self.watches.get_mut(&hit.process)?, self.trace.events.len());
        let touches = visit.touches.iter();
        let writes = touches.filter_map(|touch| watch.hidden_writes.note_touch(space, touch));
        for write in Vec::from_iter(writes) {
            self.blame(space, hit.process, &write);
        }
        let watch = self.watches.get_mut(&hit.process)?;
        watch.hidden_writes.note_call(position, callee?);
        Some(())
    }

    /// In a large trace, this would take too long at every turn.
    pub(super) fn review_variables(&mut self, family: &mut Family, tid: Pid) -> Option<()> {
        let process = family.threads[&tid].process;
        let watch = self
            .watches
            .get_mut(&process)
            .filter(|_| self.trace.has_repeatable_turns())?;
        let space = family.space(tid);
        let is_recorded = |library| watch.sites.attention(library) == Some(Attention::Recorded);
        self.trace
            .unrecorded_calls
            .extend(watch.hidden_writes.unrecorded_calls(space, is_recorded));
        for (position, library) in watch.hidden_writes.calls_into_libraries() {
            if watch.sites.attention(library) == Some(Attention::Watched) {
                self.trace.watched_calls.insert(position, library.module);
            }
        }
        for write in watch.hidden_writes.review(space) {
            self.blame(space, process, &write);
        }
        Some(())
    }

    fn blame(&mut self, space: &AddressSpace, process: Pid, write: &HiddenWrite) -> Option<()> {
        let watch = self.watches.get_mut(&process)?;
        let is_recorded = |library| watch.sites.attention(library) == Some(Attention::Recorded);
        let has_suspect =
            (watch.hidden_writes).blame(space, is_recorded, write, &mut self.trace, self.is_whole);
        if self.is_whole && !write.module.is_runtime() {
            log::debug!("{write:x?} was made by no recorded visit");
            self.trace.changed_unseen.push(write.module);
            if !has_suspect {
                self.note_blind_spot(BlindSpot::Writer(write.module));
            }
        }
        Some(())
    }

    /// A thread that came to no site may have made any of the changes, and no hold can stop it.
    pub(super) fn note_unseen_writers(&mut self) {
        if self.trace.changed_unseen.is_empty() {
            return;
        }
        let visitors = FnvHashSet::from_iter(self.trace.visits().map(|(_, thread, _)| thread));
        let mut events = self.trace.events.iter();
        if events
            .any(|event| matches!(event.what, What::Started(child) if !visitors.contains(&child)))
        {
            for module in self.trace.changed_unseen.clone() {
                self.note_blind_spot(BlindSpot::Writer(module));
            }
        }
    }
}
