//! What a survey looks at.

use crate::elf::{Module, Purpose};

#[derive(Clone, Default)]
pub struct Survey {
    /// The files that the scenario calls into. They are searched whatever they are.
    pub named: Vec<String>,
    /// Watch from the first call, and not only once every hold has caught its thread. Also learn
    /// all that a cause may need: who allocates what, and the threads' lines of Python.
    pub is_whole: bool,
    /// Not under a hold, where the loops that run are mostly threads waiting for the held one.
    pub follow_loops: bool,
    /// Of a command.
    pub scope: Scope,
}

/// A program has far more code than could be surveyed, and little of it runs on two threads.
#[derive(Clone, Default)]
pub struct Scope {
    /// What the user has asked for. If that is nothing, regtest chooses.
    pub only: Vec<String>,
    /// The libraries to survey, each once its process has started this many threads.
    pub libraries: Vec<(&'static Module, usize)>,
    /// Also learn who enters the others.
    pub takes_census: bool,
}

impl Scope {
    pub fn names(&self, module: &Module) -> bool {
        self.only.iter().any(|entry| module.is_meant_by(entry))
    }

    pub fn admits(&self, module: &Module) -> bool {
        if self.only.is_empty() {
            return matches!(module.purpose(), Purpose::GpuStack | Purpose::Other);
        }
        self.names(module)
    }

    /// How many threads its process must have started before it is surveyed.
    pub fn start_of(&self, module: &Module) -> Option<usize> {
        let entry = self.libraries.iter().find(|(known, _)| *known == module)?;
        Some(entry.1)
    }
}
