//! Checks that what was asked for really loaded, since a pass says nothing about what did not.

use itertools::Itertools;
use regtest_fwd::Role;

use super::Evidence;
use crate::environment::{HSA_TOOLS, Named};
use crate::finding::{Finding, Kind};
use crate::journal::{Failure, Manifest, Record};
use crate::scenario::During;

/// Those of the named tools and preloads whose entry `is_loaded` denies, each once.
pub fn never_loaded(named: &[Named], is_loaded: impl Fn(&str) -> bool) -> Vec<Named> {
    let missing = named.iter().filter(|library| !is_loaded(&library.entry));
    missing.unique().cloned().collect()
}

/// The tools that a trial's variables named, and that none of its processes had.
pub fn tools_never_loaded(manifest: &Manifest, record: &Record) -> Vec<Named> {
    if !has_looked_everywhere(record) {
        return Vec::new();
    }
    never_loaded(&manifest.tools, |entry| {
        let mut sightings = manifest.tools.iter().zip(record.tools.named);
        sightings.any(|(tool, seen)| seen && tool.entry == entry)
    })
}

/// A process that died early took with it what it had loaded.
fn has_looked_everywhere(record: &Record) -> bool {
    let child_died = record.child_pid != 0 && record.unfinished_calls().next().is_some();
    record.tools.is_final && !child_died
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("the tool {tool} never loaded: {reason}")]
pub struct ToolNeverLoaded {
    pub tool: String,
    pub reason: Unloaded,
}

/// Why a tool never loaded.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Unloaded {
    /// The loader's own words.
    #[error("{0}")]
    Refused(String),
    /// Under `during = "exit"`. Another schedule may well load it.
    #[error("the process exited before the other threads' calls had returned")]
    ExitCameFirst,
    #[error("the built-in register library does not load rocprofiler-sdk; add --lib register=PATH")]
    BuiltinRegister,
    #[error(
        "no runtime got as far as the profiler library, or that did not open the tool \
         (HSA registers only with a GPU)"
    )]
    ProfilerNotReached,
    #[error("HSA opens such a tool only with a GPU, and only if no profiler took its registration")]
    HsaDidNotAsk,
    #[error("none of these runtimes is built with rocprofiler-register")]
    NoRegister,
    #[error(
        "no library asked for it (the CUDA driver loads tools only with a GPU), \
         or it declined and was closed again; `regtest doctor` tells which"
    )]
    NobodyAsked,
}

impl ToolNeverLoaded {
    /// For when the tool does load in other schedules or orders.
    pub fn as_finding(&self) -> Option<Finding> {
        let finding = Finding::new(Kind::LoadError, "the tool", self.to_string());
        (self.reason != Unloaded::ExitCameFirst).then_some(finding)
    }
}

impl From<ToolNeverLoaded> for Failure {
    fn from(error: ToolNeverLoaded) -> Self {
        Self {
            is_load_error: matches!(error.reason, Unloaded::Refused(_)),
            message: error.to_string(),
        }
    }
}

impl Evidence<'_> {
    /// `None` if the scenario's tool loaded, if it has none, or if the trial died before it could tell.
    pub fn tool_never_loaded(&self) -> Option<ToolNeverLoaded> {
        let tool = self.scenario.tool.clone()?;
        if self.record.tools.required || !has_looked_everywhere(self.record) {
            return None;
        }
        Some(ToolNeverLoaded {
            tool,
            reason: self.why_unloaded(),
        })
    }

    fn why_unloaded(&self) -> Unloaded {
        if let Some(refusal) = &self.record.tools.refusal {
            return Unloaded::Refused(refusal.clone());
        }
        if self.scenario.during == Some(During::Exit) && !self.record.tools.calls_returned {
            return Unloaded::ExitCameFirst;
        }
        let mut named = self.manifest.tools.iter();
        if named.any(|tool| {
            tool.variable == HSA_TOOLS && Some(&tool.entry) == self.scenario.tool.as_ref()
        }) {
            return Unloaded::HsaDidNotAsk;
        }
        let libraries = &self.manifest.libraries;
        let register = libraries
            .iter()
            .find(|library| library.role == Some(Role::Register));
        let is_rocm = libraries
            .iter()
            .any(|library| library.role.is_some_and(Role::is_rocm));
        match register {
            Some(register) if register.stand_in => Unloaded::BuiltinRegister,
            Some(_) => Unloaded::ProfilerNotReached,
            None if is_rocm => Unloaded::NoRegister,
            None => Unloaded::NobodyAsked,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::Fate;
    use crate::checks::example::SampleTrial;
    use crate::environment::named_preloads;

    fn reason(trial: &SampleTrial) -> Option<Unloaded> {
        let evidence = Evidence {
            scenario: &trial.scenario,
            manifest: &trial.manifest,
            record: &trial.record,
            fate: &Fate::Exited(0),
        };
        Some(evidence.tool_never_loaded()?.reason)
    }

    #[test]
    fn each_missing_library_is_named_once() {
        let named = named_preloads(|_| Some("a.so b.so:a.so".into()));
        assert_eq!(never_loaded(&named, |entry| entry == "b.so"), named[..1]);
    }

    #[test]
    fn a_tool_is_missed_only_after_a_last_look_in_every_process() {
        let mut trial = SampleTrial::of(Role::Cuda, &[&[0]]);
        trial.scenario.tool = Some("tool.so".into());
        assert_eq!(reason(&trial), None);
        trial.record.tools.is_final = true;
        assert_eq!(reason(&trial), Some(Unloaded::NobodyAsked));
        trial.scenario.during = Some(During::Exit);
        assert_eq!(reason(&trial), Some(Unloaded::ExitCameFirst));
        trial.scenario.during = Some(During::Fork);
        trial.record.child_pid = 7;
        trial.record.calls[0].ended = None;
        assert_eq!(reason(&trial), None);
    }
}
