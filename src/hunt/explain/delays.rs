//! In a command, threads arrive when they like. This tells which delays a fault needs.
//!
//! Each length is the least with which any replay failed.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;

use crate::report::time_in_words;
use crate::scenario::{Actor, Place, Schedule};
use crate::supervise::{EntranceWait, Outcome, Site};

/// Threads that start together come within this of each other, in either order.
const A_HEAD_START: Duration = Duration::from_millis(1);

fn between(start: u64, end: u64) -> Duration {
    Duration::from_nanos(end.saturating_sub(start))
}

fn length_of(wait: &EntranceWait, outcome: &Outcome) -> Duration {
    between(wait.since, wait.until.unwrap_or(outcome.ended))
}

/// The entrances at which a thread waited for longer than it might have by chance.
pub fn long_waits(outcome: &Outcome) -> Vec<usize> {
    let waits = outcome.forcing.entrance_waits.iter();
    let long = waits.filter(|wait| length_of(wait, outcome) > A_HEAD_START);
    long.map(|wait| wait.entrance).unique().collect()
}

/// `failures` ran at full speed. `told` is the trial that the rest of the cause tells of.
pub fn delays(
    schedule: &Schedule,
    entrances: &[usize],
    failures: &[Arc<Outcome>],
    told: &Outcome,
) -> Option<String> {
    let holds =
        (0..schedule.holds().len()).filter_map(|index| of_hold(schedule, index, failures, told));
    let places = &schedule.turns.as_ref()?.entrances;
    let waits = entrances
        .iter()
        .filter_map(|&entrance| of_entrance(places.get(entrance)?, entrance, failures));
    let joined = holds
        .map(|delay| (", and then", delay))
        .chain(waits.map(|delay| (", and before that", delay)));
    let mut words = None;
    for (link, (thread, delay)) in joined {
        words = Some(match words {
            None => format!("The fault needs {thread} to be delayed by {delay}"),
            Some(earlier) => format!("{earlier}{link} {thread} by {delay}"),
        });
    }
    words.map(|words| words + ".")
}

fn of_hold(
    schedule: &Schedule,
    index: usize,
    failures: &[Arc<Outcome>],
    told: &Outcome,
) -> Option<(Actor, String)> {
    let spans = failures.iter().filter_map(|failure| {
        let catch = failure.forcing.holds.get(index)?.catch()?;
        let whole = between(catch.at, catch.released().unwrap_or(failure.ended));
        Some(match &catch.partner {
            // It may have counted how often it came, and then needs all of the hold.
            Some(partner) if partner.came_again => (between(catch.at, partner.at), whole),
            Some(partner) => (between(catch.at, partner.at), between(catch.at, partner.at)),
            None => (whole, whole),
        })
    });
    let (least, most) = spans.min()?;
    let length = match most - least {
        doubt if doubt > 5 * A_HEAD_START => {
            format!(
                "between {} and {}",
                time_in_words(least),
                time_in_words(most)
            )
        }
        _ => format!("about {}", time_in_words(least)),
    };
    let mut trials = std::iter::once(told).chain(failures.iter().map(Arc::as_ref));
    let catch = trials.find_map(|trial| trial.forcing.holds.get(index)?.catch())?;
    let site = Site::of(&schedule.holds()[index])?;
    let mut words = format!("{length} ({}", site.origin());
    let trace = &told.trace;
    let python_line = |position: usize| trace.stacks.get(&position)?.python_line();
    let caught = trace.catches().nth(index).map(|(position, ..)| position);
    if let Some(line) = caught.and_then(python_line).filter(|_| !site.is_line()) {
        words += &format!(", called from {line}");
    }
    words += ")";
    let mut later = caught
        .into_iter()
        .flat_map(|position| trace.stacks.range(position + 1..));
    if let Some((&position, _)) =
        later.find(|&(&position, _)| *trace.actor_at(position) != catch.thread)
        && let Some(line) = python_line(position)
    {
        words += &format!(", until {} comes from {line}", trace.actor_at(position));
    }
    Some((catch.thread.clone(), words))
}

/// Of the threads that wait there, the one that is let in first.
fn of_entrance(
    place: &Place,
    entrance: usize,
    failures: &[Arc<Outcome>],
) -> Option<(Actor, String)> {
    let waits = failures.iter().filter_map(|failure| {
        let there = failure
            .forcing
            .entrance_waits
            .iter()
            .filter(|wait| wait.entrance == entrance);
        let long = there.filter(|wait| length_of(wait, failure) > A_HEAD_START);
        let first = long.min_by_key(|wait| wait.until.unwrap_or(u64::MAX))?;
        Some((length_of(first, failure), &first.thread))
    });
    let (least, thread) = waits.min()?;
    Some((
        thread.clone(),
        format!(
            "about {} ({})",
            time_in_words(least),
            Site::at(place)?.origin()
        ),
    ))
}
