//! A scenario says what to load and what each thread calls.
//!
//! These types are also the file format, which must open in every later release: add keys with a
//! default, and never rename, remove or redefine one.

mod actor;
mod file;
mod paths;
mod place;
mod plan;
mod schedule;
pub mod stacks;
mod step;
mod validate;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use regtest_fwd::{OpenMode, Role};
use serde::{Deserialize, Serialize};

pub use actor::{Actor, Ancestor, Crowd};
pub use file::locate;
pub use place::{Address, Anchor, Line, Place};
pub use plan::{Call, Plan};
pub use schedule::{Hold, Layer, Release, Schedule, Turns};
pub use step::{Argument, Expect, Range, Returns, Rule, Step, ThreadFact};
pub use validate::{MAX_CALLS, MAX_CHECKS, MAX_CYCLES, MAX_LIBRARIES, MAX_THREADS};

use crate::embedded::abi::fault;
use crate::finding::Kind;

pub const FORMAT: u32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Scenario {
    pub format: u32,
    /// What reports give as the `stack`.
    pub name: String,
    pub threads: usize,
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    pub probe: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub preload: Vec<String>,
    pub tool: Option<String>,
    pub fault: Option<BuiltinFault>,
    pub during: Option<During>,
    /// How often to make the calls, closing and reopening the libraries in between.
    pub reload: Option<u32>,
    /// A program to run in place of libraries and steps.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// Where the command runs.
    pub directory: Option<String>,
    /// Each trial of the command has empty caches for the kernels that it compiles.
    #[serde(skip_serializing_if = "is_default")]
    pub empty_caches: bool,
    /// A shell command that runs beside each trial of a server. Its end is the sign to shut down.
    pub client: Option<String>,
    /// A shell command that runs after each trial, and fails it with any status but 0.
    pub check_command: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// Opened in this order.
    #[serde(rename = "library", skip_serializing_if = "Vec::is_empty")]
    pub libraries: Vec<Library>,
    #[serde(rename = "group", skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<Group>,
    /// Called once, in this order, after all threads have finished.
    #[serde(rename = "check", skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Step>,
    /// Present in a replay file.
    pub replay: Option<Replay>,
}

/// What a trial runs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Subject<'a> {
    /// regtest's own threads, which make the scenario's calls.
    CallTest,
    /// A program and its arguments.
    Command(&'a [String]),
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            format: FORMAT,
            name: "custom".into(),
            threads: 4,
            timeout: Duration::from_secs(30),
            probe: true,
            preload: Vec::new(),
            tool: None,
            fault: None,
            during: None,
            reload: None,
            command: Vec::new(),
            directory: None,
            empty_caches: false,
            client: None,
            check_command: None,
            env: BTreeMap::new(),
            libraries: Vec::new(),
            groups: Vec::new(),
            checks: Vec::new(),
            replay: None,
        }
    }
}

impl Scenario {
    /// Every step in file order. A step's position here is its index everywhere else.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.groups.iter().flat_map(|group| &group.steps)
    }

    /// The value that a trial will find.
    pub fn variable(&self, name: &str) -> Option<OsString> {
        let given = self.env.get(name).map(Into::into);
        given.or_else(|| std::env::var_os(name))
    }

    pub fn shell_commands(&self) -> impl Iterator<Item = &String> {
        self.client.iter().chain(&self.check_command)
    }

    pub fn has_serial_check(&self) -> bool {
        let mut checks = self.checks.iter();
        checks.any(|check| *check.expected() == Expect::Rule(Rule::Serial))
    }

    /// Whether a trial may pass or fail for which calls it makes, and not only for their order.
    pub fn has_fixed_check(&self) -> bool {
        let mut checks = self.checks.iter();
        self.check_command.is_some()
            || checks.any(|check| *check.expected() != Expect::Rule(Rule::Serial))
    }

    pub fn role_of(&self, step: &Step) -> Option<Role> {
        self.libraries
            .iter()
            .find(|library| library.name == step.library)?
            .role
    }

    /// Adds a library under its file name, numbered if that is taken, and returns the name.
    pub fn add_library(&mut self, library: Library) -> String {
        let base = crate::elf::file_name(library.path.as_deref().unwrap_or_default());
        let mut names =
            std::iter::once(base.clone()).chain((2..).map(|number| format!("{base}-{number}")));
        let name = names
            .find(|name| self.libraries.iter().all(|other| other.name != *name))
            .expect("the names are endless");
        self.libraries.push(Library {
            name: name.clone(),
            ..library
        });
        name
    }

    pub fn subject(&self) -> Subject<'_> {
        match &self.command[..] {
            [] => Subject::CallTest,
            words => Subject::Command(words),
        }
    }

    /// The groups as the file gives them, stage by stage.
    pub fn given_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.groups.len()).collect();
        order.sort_by_key(|&group| self.groups[group].stage);
        order
    }

    /// The fewest threads that make a call test in which every group runs.
    pub fn fewest_threads(&self) -> usize {
        let named = self
            .groups
            .iter()
            .flat_map(|group| group.threads.iter().flatten());
        named
            .map(|thread| thread + 1)
            .max()
            .unwrap_or(0)
            .max(2)
            .min(self.threads)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Library {
    /// What steps and `--lib` call it.
    pub name: String,
    /// A role brings the resolver's search and the probe's checks with it.
    #[serde(default, with = "crate::as_text::optional")]
    pub role: Option<Role>,
    pub path: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub builtin: bool,
    /// Skip its steps, visibly, if the search finds nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub optional: bool,
    #[serde(default, with = "crate::as_text::optional")]
    pub open: Option<OpenMode>,
}

/// Steps that keep their order. Groups of one stage may run in any order.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// All threads finish a stage before any starts a higher one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage: u32,
    /// The threads that run the group; all by default.
    pub threads: Option<Vec<usize>>,
    #[serde(rename = "step")]
    pub steps: Vec<Step>,
}

impl Group {
    pub fn runs_on(&self, thread: usize) -> bool {
        self.threads
            .as_ref()
            .is_none_or(|threads| threads.contains(&thread))
    }
}

/// What a hunt found, and the schedule that brings it back.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replay {
    pub kind: Kind,
    pub summary: String,
    pub cause: Option<String>,
    pub race: bool,
    /// The rate that the hunt measured: `reproduced` of `trials` newly executed processes.
    pub reproduced: u64,
    pub trials: u64,
    /// Variables that were set and read, and not saved because they look like secrets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<String>,
    /// How many holds the schedule has, so that a file which was cut short is no pass.
    pub holds: Option<usize>,
    pub schedule: Schedule,
}

/// A fault of the built-in stack, modelled on one seen in real libraries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[repr(u32)]
pub enum BuiltinFault {
    /// A registration that overlaps another is refused, as in rocprofiler-register 0.5.0
    RefusedOverlap = fault::REFUSED_OVERLAP,
    /// Nothing keeps two threads from both registering a runtime
    DoubleRegistration = fault::DOUBLE_REGISTRATION,
    /// Calls slip past the profiler while the table is swapped
    EarlyPublish = fault::EARLY_PUBLISH,
    /// Two runtimes take two locks in opposite orders
    LockOrder = fault::LOCK_ORDER,
    /// Registration asks the loader for a symbol under a runtime's guard (needs --during constructor)
    LoaderLock = fault::LOADER_LOCK,
}

impl BuiltinFault {
    /// The stand-ins that carry the fault.
    pub fn hosts(self) -> &'static [Role] {
        match self {
            BuiltinFault::DoubleRegistration | BuiltinFault::EarlyPublish => {
                &[Role::Hip, Role::Roctx]
            }
            BuiltinFault::RefusedOverlap | BuiltinFault::LockOrder | BuiltinFault::LoaderLock => {
                &[Role::Register]
            }
        }
    }
}

/// What thread-0 does while the others make their calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum During {
    /// It makes its calls from a library's constructor
    Constructor,
    /// It forks, and makes its calls in the child
    Fork,
    /// It calls exit
    Exit,
}

/// `500ms`, `10s`, `2min`, or a bare number of seconds, as options give a time.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => humantime::parse_duration(text)
            .ok()
            .context("write a time such as 500ms, 10s or 2min")?,
    };
    ensure!(
        !time.is_zero() && time.as_secs() < 1 << 32,
        "the time must be longer than 0 and shorter than a century"
    );
    Ok(time)
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests;
