//! Records lines of Python. A visit begins at a point where threads can switch, and touches all the
//! variables that its thread uses until the next.
//!
//! Variables go by their names alone. Two that share one only make a conflict that a hold settles.

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;
use nix::unistd::Pid;

use super::Recorder;
use crate::elf::Module;
use crate::space::{Change, Owner};
use crate::supervise::calls::{MOST_VISITS_TO_A_LINE, Message};
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::observer::{Hit, Reaction};
use crate::supervise::record::{BlindSpot, Home, Site, Touch, Visit, What};

#[derive(Default)]
pub struct Lines {
    /// The threads that Python has started, each with its core, and those that have said so.
    pub started: Vec<(ThreadId, &'static Module)>,
    followed: FnvHashSet<ThreadId>,
    addresses: FnvHashMap<String, u64>,
    /// Since the last hold caught its thread.
    counts: FnvHashMap<(ThreadId, Site), u32>,
    /// The position of each thread's latest visit, and of where a hold had caught it there.
    latest: FnvHashMap<ThreadId, Vec<usize>>,
}

impl Lines {
    pub fn restart_counts(&mut self) {
        self.counts.clear();
    }
}

/// Native code calls into Python through this.
pub fn watch_callbacks(family: &mut Family, tid: Pid, change: &Change) {
    let cores = change
        .added
        .iter()
        .filter(|library| library.module.is_python());
    let entries = Vec::from_iter(cores.filter_map(|core| core.export("PyGILState_Ensure")));
    family.space(tid).set(Owner::PythonCallback, entries);
}

impl Recorder<'_> {
    /// Says whether the thread has got somewhere new.
    pub(super) fn on_message(
        &mut self,
        family: &mut Family,
        hit: &Hit,
        message: Message,
        reaction: Reaction,
    ) -> bool {
        let choice = &self.recording.scope.choice;
        if let Message::Point(place) = &message {
            self.trace.scripts.insert(place.file.clone());
        }
        match message {
            Message::Point(_) if reaction == Reaction::Park => {}
            Message::Point(place) if !choice.includes_script(&place.file) && !reaction.parks() => {
                self.lines.latest.remove(&hit.id);
            }
            Message::Point(place) => {
                return self.on_point(family, hit, Site::named(place), reaction.parks());
            }
            Message::Access {
                deed,
                variable,
                place,
            } => {
                let next = 1 + self.lines.addresses.len() as u64;
                let address = *self.lines.addresses.entry(variable.clone()).or_insert(next);
                self.trace.names.entry(address).or_insert(variable);
                let touch = Touch {
                    addresses: address..address + 1,
                    deed,
                    home: Home::Python(Site::named(place)),
                };
                for &position in self.lines.latest.get(&hit.id).into_iter().flatten() {
                    if let What::Visit(visit) | What::Held(visit) =
                        &mut self.trace.events[position].what
                    {
                        visit.touches.push(touch.clone());
                    }
                }
            }
            Message::Joined(handle) => {
                // Python lets a handle be used again before the join, and then it means no one thread.
                let threads = self.trace.threads.iter();
                let ended = threads.filter(|(_, thread)| {
                    (thread.process, thread.handle) == (hit.process, Some(handle))
                });
                if let Ok((&ended, _)) = ended.exactly_one() {
                    self.push(hit.id, What::Joined(ended));
                }
            }
            Message::Followed => _ = self.lines.followed.insert(hit.id),
            Message::Replaced => {
                self.lines.followed.insert(hit.id);
                self.note_blind_spot(BlindSpot::TracedPython);
            }
            Message::TooBusy(file) if choice.includes_script(&file) => {
                self.note_blind_spot(BlindSpot::BusyPython(file))
            }
            Message::TooBusy(_) => {}
            Message::InPackage => self.trace.has_unfollowed_packages = true,
        }
        false
    }

    fn on_point(&mut self, family: &mut Family, hit: &Hit, site: Site, is_held: bool) -> bool {
        let count = self.lines.counts.entry((hit.id, site)).or_default();
        *count += 1;
        let visit = Visit {
            is_last_seen: *count == MOST_VISITS_TO_A_LINE,
            ..Visit::at(site, *count)
        };
        let position = self.trace.events.len();
        let is_new = visit.occurrence == 1;
        self.add_named_visit(family, hit, visit, is_held);
        let positions = self.lines.latest.entry(hit.id).or_default();
        let was_held = positions
            .last()
            .is_some_and(|&last| matches!(self.trace.events[last].what, What::Held(_)));
        if !was_held {
            positions.clear();
        }
        positions.extend((position < self.trace.events.len()).then_some(position));
        is_new
    }

    pub(super) fn finish_lines(&mut self) {
        let Lines {
            started, followed, ..
        } = std::mem::take(&mut self.lines);
        for (_, core) in started
            .iter()
            .filter(|(thread, _)| !followed.contains(thread))
        {
            self.note_unfollowed(core);
        }
    }

    pub(super) fn on_callback(&mut self, family: &mut Family, hit: &Hit) {
        if hit.tid != hit.process && !self.lines.followed.contains(&hit.id) {
            self.note_blind_spot(BlindSpot::PythonCallback);
            family
                .space(hit.tid)
                .clear(Owner::PythonCallback, hit.registers.pc());
        }
    }
}
