//! A schedule says how one trial arranges the threads. It is part of the replay file format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Actor, Address, Anchor, Crowd, Line, Place, Scenario, Subject, is_default};
use crate::file_call::FileCall;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    /// Whether threads meet before each step, or only before each stage.
    pub barriers: bool,
    /// In a command that runs freely. Tracing slows threads unevenly, which can keep them apart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub untraced: bool,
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

/// Threads run one at a time: test threads from their first call on, and others from their entrances on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Turns {
    #[serde(default, skip_serializing_if = "is_default")]
    pub layer: Layer,
    /// The thread that starts; the rest follow in rising order, wrapping round.
    pub first: usize,
    /// How long a thread may spin or sleep before the next has its turn, or a held one goes on.
    #[serde(with = "humantime_serde")]
    pub patience: Duration,
    #[serde(default, skip_serializing_if = "is_default")]
    pub release: Release,
    /// A `setenv` that adds a variable after the last hold has caught its thread moves the list of
    /// variables, and unmaps the old one. By itself, glibc moves it only now and then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub moves_variables: bool,
    /// Who goes first. Each runs until it ends, blocks or is held.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub order: Vec<Actor>,
    /// Where threads wait for their first turn. With no `order`, one at the first goes first.
    #[serde(rename = "entrance", default, skip_serializing_if = "Vec::is_empty")]
    pub entrances: Vec<Place>,
    /// Each is set when the one before has caught its thread.
    #[serde(rename = "hold", default, skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<Hold>,
}

impl Turns {
    /// Threads go in the default order, and none is held.
    pub fn new(first: usize, patience: Duration) -> Self {
        Self {
            layer: Layer::Native,
            first,
            patience,
            release: Release::Oldest,
            moves_variables: false,
            order: Vec::new(),
            entrances: Vec::new(),
            holds: Vec::new(),
        }
    }

    /// Every place that it names, as often as it does.
    pub fn addresses(&self) -> impl Iterator<Item = Address<'_>> {
        let sides = self.holds.iter().flat_map(|hold| &hold.until);
        let places = self.entrances.iter().chain(sides).map(Place::address);
        places.chain(self.holds.iter().map(Hold::address))
    }

    /// The list of who goes after this many holds have caught their threads.
    pub fn list_after(&mut self, holds: usize) -> &mut Vec<Actor> {
        match holds.checked_sub(1) {
            Some(last) => &mut self.holds[last].then,
            None => &mut self.order,
        }
    }

    /// Every thread that it names, as often as it does.
    pub fn actors(&self) -> impl Iterator<Item = &Actor> {
        let holds = self.holds.iter();
        let of_holds = holds.flat_map(|hold| std::iter::once(&hold.thread).chain(&hold.then));
        self.order.iter().chain(of_holds)
    }
}

/// What the threads of a schedule meet through, and so what has to be watched.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    /// The memory of a process, which machine code uses.
    #[default]
    Native,
    /// Files, and memory that processes share.
    Processes,
    /// The variables that lines of Python use.
    Python,
}

/// Which of several held threads goes on first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Release {
    #[default]
    Oldest,
    Newest,
}

/// Parks a thread just before a [`Place`], whose fields it has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hold {
    pub thread: Actor,
    pub file: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub build_id: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub offset: u64,
    pub call: Option<FileCall>,
    /// Which of the thread's visits to stop, counted from 1 since the hold was set.
    pub occurrence: u32,
    /// It is set from the start, and catches only while no other hold has a thread.
    #[serde(default, skip_serializing_if = "is_default")]
    pub independent: bool,
    /// The instruction changes memory without `lock`, and the thread is parked in the middle of
    /// it: it has read the old value, and has yet to write the new one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub split: bool,
    /// Who goes once the thread is held, in place of whoever was listed before. Naming a held
    /// thread releases it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub then: Vec<Actor>,
    /// The other side of the conflict. The hold lasts until another thread has passed one of
    /// these and had its turn, or cannot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub until: Vec<Place>,
    pub anchor: Option<Anchor>,
    pub line: Option<Line>,
}

impl Hold {
    pub fn address(&self) -> Address<'_> {
        let instruction = Address::Instruction(self.offset, &self.build_id);
        Address::named(&self.file, self.call, self.line.as_ref()).unwrap_or(instruction)
    }

    pub fn place(&self) -> Place {
        Place {
            file: self.file.clone(),
            build_id: self.build_id.clone(),
            offset: self.offset,
            call: self.call,
            anchor: self.anchor.clone(),
            line: self.line.clone(),
        }
    }

    /// The places that it waits for, and its own.
    pub fn sides(&self) -> impl Iterator<Item = Place> {
        self.until.iter().cloned().chain([self.place()])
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
            ..Self::default()
        }
    }

    /// All threads make the same call together. A command has no threads of ours, and so no lanes.
    pub fn lockstep(scenario: &Scenario, threads: usize) -> Self {
        if scenario.subject() != Subject::CallTest {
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
            lanes: vec![Lane {
                groups,
                delay: Duration::ZERO,
            }],
            ..Self::default()
        }
    }

    pub fn with_turns(&self, turns: Turns) -> Self {
        Self {
            turns: Some(turns),
            ..self.clone()
        }
    }

    /// A command that is left to itself.
    pub fn free(untraced: bool) -> Self {
        Self {
            untraced,
            ..Self::default()
        }
    }

    pub fn is_free_command(&self) -> bool {
        self.is_of_command() && self.turns.is_none()
    }

    pub fn is_of_command(&self) -> bool {
        self.lanes.is_empty()
    }

    /// The same turns with other holds.
    pub fn with_holds(&self, holds: Vec<Hold>) -> Self {
        let mut schedule = self.clone();
        if let Some(turns) = &mut schedule.turns {
            turns.moves_variables &= !holds.is_empty();
            turns.holds = holds;
        }
        schedule
    }

    pub fn with_more_patience(&self) -> Self {
        let mut patient = self.clone();
        if let Some(turns) = &mut patient.turns {
            turns.patience *= 4;
        }
        patient
    }

    pub fn without_holds(&self) -> Self {
        if self.is_of_command() {
            return Self::default();
        }
        let turns = self.turns.as_ref();
        Self {
            turns: turns.map(|turns| Turns::new(turns.first, turns.patience)),
            ..self.clone()
        }
    }

    pub fn layer(&self) -> Layer {
        self.turns
            .as_ref()
            .map_or(Layer::Native, |turns| turns.layer)
    }

    /// Whether its holds are separate attempts that only share a run.
    pub fn is_shared_run(&self) -> bool {
        self.holds().iter().any(|hold| hold.independent)
    }

    pub fn moves_variables(&self) -> bool {
        (self.turns.as_ref()).is_some_and(|turns| turns.moves_variables)
    }

    /// Whether it leaves a command alone until that has started threads, whatever their names.
    pub fn needs_only_workers(&self) -> bool {
        let is_plain = |turns: &Turns| {
            let mut actors = turns.actors();
            turns.entrances.is_empty() && actors.all(|actor| *actor == Actor::AnyOf(Crowd::Workers))
        };
        self.turns.as_ref().is_some_and(is_plain)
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
