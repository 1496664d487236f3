//! What a trial learns by loading its libraries.

use regtest_fwd::Role;
use serde::{Deserialize, Serialize};

use crate::environment::Named;
use crate::finding::{Finding, Kind};
use crate::note::TrialNote;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    /// Those of the scenario, in its order, and then any that they brought along.
    pub libraries: Vec<LoadedLibrary>,
    /// One for each step; `None` where its library was skipped.
    pub steps: Vec<Option<BoundStep>>,
    pub sights: Vec<Sight>,
    /// The user's tools, as the variables named them at the start.
    pub tools: Vec<Named>,
    pub notes: Vec<TrialNote>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoadedLibrary {
    pub name: String,
    #[serde(with = "crate::as_text::optional")]
    pub role: Option<Role>,
    /// The file that really supplied it, or why it was skipped.
    pub path: Result<String, String>,
    /// A built-in library or a mock, which says nothing about the real one.
    pub stand_in: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BoundStep {
    pub symbol: String,
    pub file: String,
    pub void: bool,
}

/// What the probe is in a position to see of one role.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sight {
    #[serde(with = "crate::as_text")]
    pub role: Role,
    pub expectation: Expectation,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Expectation {
    /// The runtime must register once it is called.
    Registration,
    /// The same, provided that rocprofiler-sdk takes the probe on.
    RegistrationThroughSdk,
    /// It never registers, but reports each call.
    Callback,
    /// It may register, and this is the likely reason if it does not.
    Uncertain(String),
    /// The probe cannot see it, for this reason.
    Blind(String),
    /// The user's tool has the probe's place, and nothing but this runtime would load it.
    Tool(Named),
    /// Its calls cannot reach the user's profiler, for this reason.
    Unheard(String),
    /// The same, and only because it comes before a library whose calls would.
    Shadows { legacy: String, shadowed: String },
}

/// Why regtest could not run the trial.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The loader refused a library or a symbol, which may depend on the load order.
    pub is_load_error: bool,
    pub message: String,
}

impl Failure {
    /// For the commands to which a failure to load is a result.
    pub fn as_finding(&self) -> Option<Finding> {
        // The loader's reason ends the message; the paths before it vary with the order.
        let reason = self.message.rsplit(": ").next().unwrap_or_default();
        self.is_load_error
            .then(|| Finding::new(Kind::LoadError, reason, self.message.clone()).without_race())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self {
            is_load_error: error.is::<regtest_fwd::Error>(),
            message: format!("{error:#}"),
        }
    }
}
