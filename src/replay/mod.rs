//! Makes a saved schedule last: it says what each of its places is, and fits it to another build.

mod anchor;
mod changes;

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;

pub use changes::{Rebuilt, rebuilt, remember_builds};

use crate::elf::{self, Module, stem_of};
use crate::finding::Kind;
use crate::scenario::{Anchor, Schedule};
use crate::supervise::{Outcome, Site};

/// The part of a hold, of the other side of its conflict, or of an entrance that names an instruction.
struct CodePlace<'a> {
    file: &'a mut String,
    build_id: &'a mut String,
    offset: &'a mut u64,
    anchor: &'a mut Option<Anchor>,
    is_hold: bool,
}

impl CodePlace<'_> {
    fn move_to(&mut self, module: &Module, offset: u64) {
        (*self.file, *self.offset) = (module.name(), offset);
        *self.build_id = module.build_id().into();
        *self.anchor = anchor::describe(module, offset);
    }
}

fn code_places(schedule: &mut Schedule) -> Vec<CodePlace<'_>> {
    let Some(turns) = &mut schedule.turns else {
        return Vec::new();
    };
    let mut places = Vec::new();
    let mut others = turns.entrances.iter_mut().collect_vec();
    for hold in &mut turns.holds {
        others.extend(&mut hold.until);
        places.push(CodePlace {
            file: &mut hold.file,
            build_id: &mut hold.build_id,
            offset: &mut hold.offset,
            anchor: &mut hold.anchor,
            is_hold: true,
        });
    }
    places.extend(others.into_iter().map(|place| CodePlace {
        file: &mut place.file,
        build_id: &mut place.build_id,
        offset: &mut place.offset,
        anchor: &mut place.anchor,
        is_hold: false,
    }));
    places
}

/// A schedule that has just run, with an anchor for each of its places.
pub fn anchored(schedule: &Schedule) -> Schedule {
    let mut schedule = schedule.clone();
    for place in code_places(&mut schedule) {
        let module = elf::module_with_build_id(place.build_id);
        *place.anchor = module.and_then(|module| anchor::describe(module, *place.offset));
    }
    schedule
}

pub fn has_anchors(schedule: &Schedule) -> bool {
    let mut schedule = schedule.clone();
    code_places(&mut schedule)
        .iter()
        .any(|place| place.anchor.is_some())
}

/// A schedule with its places in another build.
pub struct Moved {
    pub schedule: Schedule,
    /// Where each hold is now, in words.
    pub holds: Vec<String>,
}

/// How a schedule fits the libraries of a run.
pub enum Fit {
    /// None of its libraries is there in another build.
    AsItIs,
    /// The likeliest comes first. Each of the others has one hold at another site that it may mean.
    Moved(Vec<Moved>),
    /// A hold's place, in words.
    Gone(String),
}

/// `trial` has run the schedule, of course without any hold that is for another build.
pub fn fit(schedule: &Schedule, trial: &Outcome) -> Fit {
    let modules = trial.record.history.modules().collect_vec();
    let mut moved = schedule.clone();
    let mut rivals = Vec::new();
    for (index, mut place) in code_places(&mut moved).into_iter().enumerate() {
        let is_loaded = modules
            .iter()
            .any(|module| module.build_id() == place.build_id);
        let Some(anchor) = place.anchor.clone().filter(|_| !is_loaded) else {
            continue;
        };
        let Some(module) = successor(&modules, place.file, &anchor) else {
            continue;
        };
        match anchor::find(module, &anchor) {
            Some(offset) => {
                place.move_to(module, offset);
                if place.is_hold {
                    let others = anchor::rivals(module, &anchor, offset).into_iter();
                    rivals.extend(others.map(|other| (index, module, other)));
                }
            }
            None if place.is_hold => return Fit::Gone(in_words(&anchor, place.file)),
            // A hold then waits for as long as it may, which only costs time.
            None => {}
        }
    }
    if moved == *schedule {
        return Fit::AsItIs;
    }
    if let Some(turns) = &mut moved.turns {
        turns.patience = turns.patience.max(patience_for(schedule, trial));
    }
    let mut schedules = vec![moved.clone()];
    for (index, module, offset) in rivals {
        let mut other = moved.clone();
        code_places(&mut other)[index].move_to(module, offset);
        schedules.push(other);
    }
    let with_words = |moved: Schedule| Moved {
        holds: moved_holds(schedule, &moved),
        schedule: moved,
    };
    Fit::Moved(schedules.into_iter().map(with_words).collect())
}

/// The first of a [`Fit::Moved`] that brings the fault back, or else the likeliest.
pub fn choose(
    mut choices: Vec<Moved>,
    kind: Kind,
    mut run: impl FnMut(&Schedule) -> Result<Outcome>,
) -> Result<Moved> {
    if choices.len() > 1 {
        for index in 0..choices.len() {
            let findings = run(&choices[index].schedule)?.findings;
            if findings.iter().any(|finding| finding.kind == kind) {
                return Ok(choices.swap_remove(index));
            }
        }
    }
    Ok(choices.swap_remove(0))
}

fn moved_holds(before: &Schedule, after: &Schedule) -> Vec<String> {
    let pairs = before.holds().iter().zip(after.holds());
    let moved = pairs.filter(|(old, new)| old.build_id != new.build_id);
    moved
        .filter_map(|(_, new)| Some(Site::of(new)?.origin()))
        .collect()
}

/// In a slower build, a hold would otherwise end before the other threads have overtaken it.
fn patience_for(schedule: &Schedule, trial: &Outcome) -> Duration {
    if schedule.is_of_command() {
        return patience_for_whole_run(trial);
    }
    let calls = trial.record.finished_calls();
    let times = calls.map(|call| (call.call.thread, call.nanoseconds()));
    let slowest_thread = times.into_grouping_map().sum().into_values().max();
    Duration::from_nanos(slowest_thread.unwrap_or(0)) * 3
}

/// The patience to go on with, if a trial with this `patience` has passed in which a hold took idle
/// threads for blocked. In a slower run than the recorded one, they may have been about to wake the other side.
pub fn patience_after_idling(patience: Duration, outcome: &Outcome) -> Option<Duration> {
    let is_in_doubt = outcome.forcing.has_counted_idlers_as_blocked && outcome.findings.is_empty();
    is_in_doubt.then(|| patience.max(patience_for_whole_run(outcome)))
}

/// Long enough for any thread to come, in a run like `trial`.
fn patience_for_whole_run(trial: &Outcome) -> Duration {
    trial.elapsed * 2
}

/// The library that has taken the place of `file`, if only by having its function.
fn successor(modules: &[&'static Module], file: &str, anchor: &Anchor) -> Option<&'static Module> {
    let namesake = modules.iter().find(|module| module.stem() == stem_of(file));
    let has_function = |module: &&&Module| {
        !module.is_infrastructure() && !anchor::namesakes(module, anchor).is_empty()
    };
    namesake
        .or_else(|| modules.iter().filter(has_function).exactly_one().ok())
        .copied()
}

/// "the read of `ready` in start (hip.c:12) in libhip.so"
fn in_words(anchor: &Anchor, file: &str) -> String {
    let mut words = String::from(if anchor.changes {
        "the store or call"
    } else {
        "the read"
    });
    if let Some(data) = &anchor.data {
        words += &format!(" of `{data}`");
    }
    if let Some(function) = &anchor.function {
        words += &format!(" in {function}");
    }
    if let Some(line) = &anchor.line {
        words += &format!(" ({line})");
    }
    format!("{words} in {file}")
}
