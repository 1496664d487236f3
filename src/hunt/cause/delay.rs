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

/// How much longer the hold lasted, if the other side kept coming. It may have needed all of that.
fn doubt_of(catch: &Catch, outcome: &Outcome) -> Option<Duration> {
    let partner = catch.partner.as_ref()?;
    let end = catch.released.unwrap_or(outcome.ended);
    let rest = Duration::from_nanos(end.saturating_sub(partner.at));
    (partner.came_again && rest > A_HEAD_START).then_some(rest)
}

/// `timed` is a failing trial at full speed. `surveyed` is the one that the cause tells of, in
/// which other threads may have had the parts.
pub(super) fn in_words(schedule: &Schedule, timed: &Outcome, surveyed: &Outcome) -> Option<String> {
    let catches = timed.holds.iter().enumerate();
    let delays = catches.filter_map(|(index, held)| Some((delay_of(held.catch()?, timed), index)));
    let (mut delay, index) = delays.max()?;
    let mut entrance = timed.longest_wait.clone();
    let held = timed.holds[index].catch()?;
    if let Some((wait, _)) = entrance.take_if(|(_, thread)| *thread == held.thread) {
        delay += wait;
    }
    let in_words = |time: Duration| elapsed(time.as_nanos() as u64);
    let length = match doubt_of(held, timed) {
        Some(rest) => format!("between {} and {}", in_words(delay), in_words(delay + rest)),
        None => format!("about {}", in_words(delay)),
    };
    let catch = (surveyed.holds[index].catch()).or(timed.holds[index].catch())?;
    let mut place = catch.module.origin(schedule.holds()[index].offset);
    if let Some(line) = catch.python_line() {
        place += &format!(", called from {line}");
    }
    let mut words = format!(
        "The fault needs {} to be delayed by {length} ({place})",
        catch.thread
    );
    if let Some(partner) = &catch.partner
        && let Some(line) = &partner.python
    {
        words += &format!(", until {} comes from {line}", partner.thread);
    }
    if let Some((wait, thread)) = entrance
        && wait > delay.max(A_HEAD_START)
    {
        words += &format!(", and before that {thread} by about {}", in_words(wait));
    }
    Some(words + ".")
}
