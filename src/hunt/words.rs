//! Tells a schedule in words.

use itertools::Itertools;

use crate::finding::{Activity, Span};
use crate::scenario::{Actor, Hold, Schedule};
use crate::supervise::{HoldOutcome, Outcome, Site};

/// `None` for a command that fails with no hold.
pub fn schedule_in_words(schedule: &Schedule, outcome: &Outcome) -> Option<String> {
    let calls: Vec<Span> = outcome
        .record
        .timeline(&outcome.manifest)
        .into_iter()
        .filter(|span| span.activity == Activity::Call)
        .collect();
    let holds = schedule
        .holds()
        .iter()
        .zip(&outcome.forcing.holds)
        .filter_map(|(hold, outcome)| hold_in_words(hold, outcome, &calls))
        .join("; then ");
    let everything = what_ran(calls.iter());
    Some(match (schedule.lanes.len(), &schedule.turns) {
        _ if schedule.is_shared_run() => format!(
            "one or more of {} holds that shared a run; a longer --time may show which",
            schedule.holds().len()
        ),
        _ if !holds.is_empty() && schedule.moves_variables() => {
            format!("{holds}; `realloc` was made to move the list of variables")
        }
        _ if !holds.is_empty() => holds,
        (0, None) => return None,
        (0, Some(turns)) if turns.order.is_empty() && turns.entrances.is_empty() => return None,
        (0, Some(_)) => "no hold is needed, the threads only enter in another order".into(),
        _ if calls.is_empty() => "no call is needed".into(),
        (1, _) => format!("one thread is enough: {everything}"),
        (_, Some(_)) => format!("no hold is needed, the threads only take turns: {everything}"),
        (threads, None) => {
            format!("{threads} threads running freely; no holds were found that force it")
        }
    })
}

fn hold_in_words(hold: &Hold, outcome: &HoldOutcome, calls: &[Span]) -> Option<String> {
    let catch = outcome.catch()?;
    let (site, at, released) = (Site::of(hold)?, catch.at, catch.released());
    if hold.then.first() == Some(&catch.thread) {
        return Some(format!("{} came by {}", catch.thread, site.origin()));
    }
    let visit = if hold.occurrence > 1 {
        format!(" on its visit {}", hold.occurrence)
    } else {
        String::new()
    };
    let middle = if hold.split {
        ", between its read and its write,"
    } else {
        ""
    };
    let overlaps = |call: &&Span| {
        released.is_none_or(|released| call.started < released)
            && call.ended.is_none_or(|ended| ended > at)
    };
    let others = what_ran(
        calls
            .iter()
            .filter(|call| call.thread != catch.thread.to_string())
            .filter(overlaps),
    );
    let meanwhile = match hold.thread {
        _ if !others.is_empty() => others,
        _ if let Some(partner) = &catch.partner => format!("{} overtook it", partner.thread),
        Actor::Descendant { .. } | Actor::Helper(_) if !calls.is_empty() => {
            "the calls finished".into()
        }
        _ if let Some(first) = hold.then.first() => format!("{first} went on"),
        _ => "the process's other threads went on".into(),
    };
    Some(format!(
        "{} held {}{visit}{middle} while {meanwhile}",
        catch.thread,
        site.position()
    ))
}

fn what_ran<'a>(calls: impl Iterator<Item = &'a Span>) -> String {
    let by_thread = calls.chunk_by(|call| &call.thread);
    let told = by_thread.into_iter().map(|(thread, calls)| {
        format!(
            "{thread} ran {}",
            calls.map(|call| format!("`{}`", call.name)).join(", ")
        )
    });
    told.take(4).join(" and ")
}
