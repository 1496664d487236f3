//! Decides where threads are to stop: in which libraries, in which functions, and when again.

use nix::unistd::Pid;

use super::Recorder;
use crate::lapses::{self, Lapse};
use crate::scenario::Layer;
use crate::space::Owner;
use crate::supervise::family::Family;
use crate::supervise::record::scope::{Attention, changes_environment};
use crate::supervise::record::{BlindSpot, Location, What};
use crate::supervise::stacks::RawStack;
use crate::tracee::Stopped;

impl Recorder<'_> {
    /// Gives each library the attention that is due. Says whether any gets more than before.
    pub(super) fn attend(&mut self, family: &mut Family, tid: Pid) -> Option<bool> {
        let watch = self.watches.get_mut(&family.threads[&tid].process)?;
        let (space, mut has_more, mut closed) = (family.space(tid), false, None);
        for library in space.modules().to_vec() {
            let module = library.module;
            let attention = match self.trace.layer {
                Layer::Processes => self.recording.scope.attention_for_sharing(module),
                _ => self.recording.scope.attention(module, watch.births),
            };
            has_more |= watch.sites.attend(space, library, attention);
            if attention == Attention::Recorded && module.links().is_unreadable {
                lapses::note(Lapse::Library(module.label.clone()));
            }
            if attention != Attention::Ignored
                && module.is_program()
                && module.functions().is_empty()
            {
                closed = Some(BlindSpot::Closed(module.name()));
            }
        }
        if let Some(program) = closed {
            self.note_blind_spot(program);
        }
        Some(has_more)
    }

    /// The thread entered these functions before they were watched.
    pub(super) fn mark_stack(&mut self, family: &mut Family, thread: &Stopped) -> Option<()> {
        let sites = &mut self
            .watches
            .get_mut(&family.threads[&thread.tid()].process)?
            .sites;
        let space = family.space(thread.tid());
        for (module, offset) in RawStack::take(thread, space).tested_frames() {
            let library = *space.modules().iter().find(|one| one.module == module)?;
            if sites.attention(library) == Some(Attention::Recorded) {
                sites.mark_function(space, library, library.bias + offset);
            }
        }
        Some(())
    }

    /// A thread is about to enter a function. Its first instruction may turn out to be a site.
    /// Says whether it is new to the thread, as it is not in a library that is loaded again and again.
    pub fn on_function_entry(&mut self, family: &mut Family, tid: Pid, entry: u64) -> Option<bool> {
        let (thread, process) = (family.threads[&tid].id, family.threads[&tid].process);
        family.has_own_space(process).then_some(())?;
        let space = family.space(tid);
        let (watch, library) = (self.watches.get_mut(&process), space.module_at(entry));
        let Some((watch, library)) = watch.zip(library) else {
            space.clear(Owner::FunctionEntry, entry);
            return None;
        };
        watch.hidden_writes.copy(space, library);
        let recorded = self.threads.get(&thread).filter(|known| !known.serves_mpi);
        let number = recorded.map_or(0, |known| known.number);
        if watch.sites.attention(library) != Some(Attention::Watched) {
            watch.sites.mark_function(space, library, entry);
        } else if number > 0 || changes_environment(library.module) {
            self.trace.latecomers.push((library.module, number));
            watch.sites.ignore(space, library);
        } else {
            watch.sites.rest_entry(entry);
            let (module, births) = (library.module, watch.births);
            let is_new = watch.entered_by_main.insert((module, births));
            if is_new && !module.is_part_of_mpi() && !self.serves_mpi(thread) {
                self.push(thread, What::Entered(module, births));
            }
        }
        // Only now, or another thread could run through the function before its sites are there.
        space.clear(Owner::FunctionEntry, entry);
        let function = Location {
            module: library.module,
            offset: entry - library.bias,
        };
        Some(self.entered.insert((thread, function)))
    }

    /// The thread is about to run, and may come to sites that others have passed often enough.
    pub(super) fn renew_for(&mut self, family: &mut Family, tid: Pid) -> Option<()> {
        let (thread, process) = (family.threads[&tid].id, family.threads[&tid].process);
        let recorded = self.threads.entry(thread).or_default();
        recorded.repeats.clear();
        if self.last_runner.replace(thread) == Some(thread) {
            return None;
        }
        recorded.starts += 1;
        let is_thorough = self.trace.is_small() || recorded.starts.is_power_of_two();
        let is_wanted = |site: Location| {
            self.visit_counts
                .get(&(thread, site))
                .is_none_or(|count| !count.is_closed)
        };
        let sites = &mut self.watches.get_mut(&process)?.sites;
        let sampled = self
            .trace
            .samples_threads()
            .then(|| sites.retire(is_thorough));
        sites.renew(family.space(tid), is_thorough, is_wanted);
        if recorded.number > 0 && recorded.starts.is_power_of_two() {
            sites.renew_entries(family.space(tid));
        }
        for library in sampled.into_iter().flatten() {
            self.note_blind_spot(BlindSpot::Repeats(library));
        }
        Some(())
    }
}
