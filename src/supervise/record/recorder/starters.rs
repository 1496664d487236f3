//! Notes whose code starts a thread. An interpreter's threads need another layer, and MPI's are left out.

use super::Recorder;
use crate::elf::{Module, Purpose};
use crate::scenario::Layer;
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::record::BlindSpot;
use crate::supervise::stacks::RawStack;
use crate::tracee::Stopped;

impl Recorder<'_> {
    /// The core of the interpreter that is starting a thread, if one is.
    fn starting_interpreter(family: &mut Family, parent: &Stopped) -> Option<&'static Module> {
        let space = family.space(parent.tid());
        let mut modules = space.modules().iter().map(|mapped| mapped.module);
        let core = modules.find(|module| {
            module.purpose() == Purpose::Interpreter && !module.is_python_extension()
        })?;
        let (starter, _) = RawStack::take(parent, space).tested_frames().next()?;
        (starter.purpose() == Purpose::Interpreter).then_some(core)
    }

    pub(super) fn note_interpreter(
        &mut self,
        family: &mut Family,
        parent: &Stopped,
        child: ThreadId,
    ) -> Option<()> {
        let core = Self::starting_interpreter(family, parent)?;
        match (self.trace.layer, core.is_python()) {
            (Layer::Native, true) => self.note_layer(Layer::Python),
            (Layer::Native, false) => self.note_unfollowed(core),
            (Layer::Python, true) => self.lines.started.push((child, core)),
            _ => {}
        }
        Some(())
    }

    pub(super) fn note_unfollowed(&mut self, core: &'static Module) {
        if self.recording.scope.choice.only.is_empty() {
            self.note_blind_spot(BlindSpot::Interpreter(core));
        }
    }

    pub(super) fn note_mpi_thread(
        &mut self,
        family: &mut Family,
        parent: &Stopped,
        child: ThreadId,
    ) -> Option<()> {
        let scope = &self.recording.scope;
        let space = family.space(parent.tid());
        let has_mpi = space
            .modules()
            .iter()
            .any(|library| library.module.is_part_of_mpi());
        (has_mpi && scope.choice.only.is_empty() && scope.is_of_command()).then_some(())?;
        let (starter, _) = RawStack::take(parent, space).own_frames().next()?;
        self.threads.entry(child).or_default().serves_mpi = starter.is_part_of_mpi();
        self.trace.has_mpi_threads |= starter.is_part_of_mpi();
        Some(())
    }

    pub(super) fn serves_mpi(&self, thread: ThreadId) -> bool {
        self.threads
            .get(&thread)
            .is_some_and(|recorded| recorded.serves_mpi)
    }
}
