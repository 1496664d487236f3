//! A schedule says how one trial arranges the threads. It is part of the replay file format.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Scenario, is_default};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    /// Whether threads meet before each step, or only before each stage.
    pub barriers: bool,
    #[serde(rename = "thread", default, skip_serializing_if = "Vec::is_empty")]
    pub lanes: Vec<Lane>,
    /// Without turns, the threads run freely.
    pub turns: Option<Turns>,
}

/// What one thread does.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lane {
    /// Indices of the scenario's groups, in running order.
    pub groups: Vec<usize>,
    /// The wait between the first barrier and the first call.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "is_default")]
    pub delay: Duration,
}

/// Threads start one at a time, each when the one before has finished, blocked or been held.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Turns {
    /// The thread that starts; the rest follow in rising order, wrapping round.
    pub first: usize,
    /// How long a thread may spin or sleep before the next has its turn.
    #[serde(with = "humantime_serde")]
    pub patience: Duration,
    /// Each is set when the one before has caught its thread. They are released in the same order.
    #[serde(rename = "hold", default, skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<Hold>,
}

/// Parks a thread just before an instruction.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hold {
    pub thread: Actor,
    /// For people; the build id decides which library is meant.
    pub file: String,
    pub build_id: String,
    /// The instruction's address in the file, as `objdump -d` shows it.
    pub offset: u64,
    /// Which of the thread's visits to stop, counted from 1 since the hold was set.
    pub occurrence: u32,
}

/// A thread, named so that the name means the same in the next trial.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Actor {
    Racer(usize),
    /// Started by the libraries, and numbered in order of birth.
    Helper(usize),
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Actor::Racer(index) => write!(f, "thread-{index}"),
            Actor::Helper(index) => write!(f, "helper-{index}"),
        }
    }
}

impl From<Actor> for String {
    fn from(actor: Actor) -> String {
        actor.to_string()
    }
}

impl TryFrom<String> for Actor {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name
            .split_once('-')
            .map(|(kind, index)| (kind, index.parse()))
        {
            Some(("thread", Ok(index))) => Ok(Actor::Racer(index)),
            Some(("helper", Ok(index))) => Ok(Actor::Helper(index)),
            _ => Err(format!("`{name}` is no thread; write thread-N or helper-N")),
        }
    }
}

impl Schedule {
    /// Gives each thread those groups of `order_of(thread)` that are meant for it.
    pub fn new<'a>(
        scenario: &Scenario,
        threads: usize,
        barriers: bool,
        mut order_of: impl FnMut(usize) -> &'a [usize],
    ) -> Self {
        let lanes = (0..threads).map(|thread| Lane {
            groups: order_of(thread)
                .iter()
                .copied()
                .filter(|&group| scenario.groups[group].runs_on(thread))
                .collect(),
            delay: Duration::ZERO,
        });
        Self {
            barriers,
            lanes: lanes.collect(),
            turns: None,
        }
    }

    /// All threads make the same call together. A command has no threads of ours, and so no lanes.
    pub fn lockstep(scenario: &Scenario, threads: usize) -> Self {
        if scenario.is_command() {
            return Self::default();
        }
        let order = scenario.given_order();
        Self::new(scenario, threads, true, |_| &order)
    }

    /// Each thread starts one group further on than the thread before.
    pub fn crossed(scenario: &Scenario, threads: usize) -> Self {
        let orders: Vec<Vec<usize>> = (0..threads)
            .map(|thread| scenario.rotated_order(thread))
            .collect();
        Self::new(scenario, threads, true, |thread| &orders[thread])
    }

    /// One thread runs `groups`, whichever threads they are meant for.
    pub fn solo(groups: Vec<usize>) -> Self {
        Self {
            barriers: false,
            lanes: vec![Lane {
                groups,
                delay: Duration::ZERO,
            }],
            turns: None,
        }
    }

    pub fn holds(&self) -> &[Hold] {
        self.turns.as_ref().map_or(&[], |turns| &turns.holds)
    }
}

impl Scenario {
    /// The given order with the groups of each stage rotated by `places`.
    pub fn rotated_order(&self, places: usize) -> Vec<usize> {
        let mut order = self.given_order();
        for stage in order.chunk_by_mut(|&a, &b| self.groups[a].stage == self.groups[b].stage) {
            stage.rotate_left(places % stage.len());
        }
        order
    }
}
