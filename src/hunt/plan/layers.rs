//! Adds to the search what a recording has come upon: more code, other processes, or Python.

use super::obligations::{Doubt, Obligation};
use super::queue::Work;
use super::{Planner, Shape};
use crate::checks::Fate;
use crate::hunt::model::Model;
use crate::scenario::Layer;
use crate::supervise::{LargeLibrary, Outcome};

/// About this many holds in the user's own Python go before the recording of its packages.
const OWN_CODE_FIRST: f64 = 64.0;
/// In a slow program, the first holds in the small libraries need not wait for the large ones.
const SMALL_LIBRARIES_FIRST: f64 = 12.0;

/// The large libraries that a second thread has entered. A small program is to be searched whole, so
/// there also those that its main thread calls while another is at work.
fn likely_libraries(model: &Model) -> Vec<LargeLibrary> {
    const FIRST_BIRTH: usize = 1;
    let calls = model.trace.watched_calls.iter();
    let beside_others =
        calls.filter(|&(&position, _)| model.trace.is_small() && model.has_company(position));
    let called = beside_others.map(|(_, &module)| (module, FIRST_BIRTH));
    called
        .chain(model.trace.latecomers.iter().copied())
        .collect()
}

impl Planner {
    /// Gives a command a shape for the layer, unless it has one.
    pub(super) fn add_layer(&mut self, layer: Layer) {
        if self
            .shapes
            .iter()
            .any(|shape| shape.schedule.layer() == layer)
        {
            return;
        }
        let mut schedule = self.shapes[0].schedule.clone();
        if let Some(turns) = &mut schedule.turns {
            turns.layer = layer;
        }
        self.shapes.push(Shape::new(schedule, 1.0));
        self.plan_recording(self.shapes.len() - 1, None, 1.0);
    }

    /// Plans the recordings that will see more than this trial of the shape has. Says whether no hold
    /// can be planned from this one, since the names of its files may be its own.
    pub(super) fn widen(&mut self, shape: usize, outcome: &Outcome, model: &Model) -> bool {
        let trace = &outcome.trace;
        trace
            .further_layers
            .iter()
            .for_each(|&layer| self.add_layer(layer));
        let is_unfinished = trace.layer == Layer::Processes && outcome.fate == Fate::CutOff;
        let mut wanted = likely_libraries(model);
        wanted.retain(|(library, _)| self.scope.lacks_large(library));
        let mut others = model.missed_libraries.clone();
        others.retain(|library| !wanted.contains(library));
        wanted.extend(self.postpone_libraries(others));
        if is_unfinished || !self.scope.widen(trace, &wanted) {
            return false;
        }
        match trace.layer {
            Layer::Processes => self.plan_recording(shape, None, 1.0),
            Layer::Python => self.plan_recording(shape, None, OWN_CODE_FIRST),
            Layer::Native => self.record_anew(&wanted),
        }
        trace.layer == Layer::Processes
    }

    /// The scope has grown, by these libraries if by any.
    pub(super) fn record_anew(&mut self, libraries: &[LargeLibrary]) {
        self.widened_after = self.issued;
        for &(module, _) in libraries {
            self.obligations.add(Obligation::Library(module));
        }
        let cost = if self.shares_runs {
            SMALL_LIBRARIES_FIRST
        } else {
            0.0
        };
        for shape in self.native_shapes() {
            self.shapes[shape].tree.forget();
            self.plan_recording(shape, None, cost);
        }
    }

    /// Every further trial of Python's lines would fail for the same reason.
    pub fn abandon_python(&mut self) {
        let mut layers = self.shapes.iter().map(|shape| shape.schedule.layer());
        self.abandoned = layers.position(|layer| layer == Layer::Python);
        self.drop_abandoned_work();
    }

    pub(super) fn drop_abandoned_work(&mut self) -> Option<()> {
        for work in self.queue.take_all_of(self.abandoned?) {
            let obligations = match work {
                Work::Record(planned) => vec![Obligation::Recording(planned.number)],
                Work::Holds(attempts) => attempts
                    .into_iter()
                    .flat_map(|attempt| attempt.settles)
                    .collect(),
                Work::Preview | Work::Ask(..) | Work::Shuffle(_) => Vec::new(),
            };
            obligations
                .into_iter()
                .for_each(|obligation| self.note_gap(obligation, Doubt::Unseen));
        }
        Some(())
    }

    pub(super) fn native_shapes(&self) -> Vec<usize> {
        let shapes = 0..self.shapes.len();
        shapes
            .filter(|&shape| self.shapes[shape].schedule.layer() == Layer::Native)
            .collect()
    }
}
