//! In a command, threads arrive when they like. This tells how long a delay a fault needs.

use std::time::Duration;

use crate::report::elapsed;
use crate::scenario::Schedule;
use crate::supervise::{Catch, Outcome};

/// Threads that start together come within this of each other, in either order.
const A_HEAD_START: Duration = Duration::from_millis(5);

/// How long the thread had been held when the other side came, or else in all.
fn delay_of(catch: &Catch, outcome: &Outcome) -> Duration {
    let met = catch.partner.as_ref().map(|partner| partner.at);
    let end = met.or(catch.released).unwrap_or(outcome.ended);
    Duration::from_nanos(end.saturating_sub(catch.at))
}

/// `timed` is a failing trial at full speed. `surveyed` is the one that the cause tells of, in
/// which other threads may have had the parts.
pub(super) fn in_words(schedule: &Schedule, timed: &Outcome, surveyed: &Outcome) -> Option<String> {
    let catches = timed.holds.iter().enumerate();
    let delays = catches.filter_map(|(index, held)| Some((delay_of(held.catch()?, timed), index)));
    let (mut delay, index) = delays.max()?;
    let mut entrance = timed.longest_wait.clone();
    let held = &timed.holds[index].catch()?.thread;
    if let Some((wait, _)) = entrance.take_if(|(_, thread)| thread == held) {
        delay += wait;
    }
    let catch = (surveyed.holds[index].catch()).or(timed.holds[index].catch())?;
    let mut place = catch.module.origin(schedule.holds()[index].offset);
    if let Some(line) = catch.python_line() {
        place += &format!(", called from {line}");
    }
    let mut words = format!(
        "The fault needs {} to be delayed by about {} ({place})",
        catch.thread,
        elapsed(delay.as_nanos() as u64)
    );
    if let Some(partner) = &catch.partner
        && let Some(line) = &partner.python
    {
        words += &format!(", until {} comes from {line}", partner.thread);
    }
    if let Some((wait, thread)) = entrance
        && wait > delay.max(A_HEAD_START)
    {
        let wait = elapsed(wait.as_nanos() as u64);
        words += &format!(", and before that {thread} by about {wait}");
    }
    Some(words + ".")
}
