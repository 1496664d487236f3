//! How long a cause says that a thread must be delayed.

use std::sync::Arc;
use std::time::Duration;

use super::site;
use crate::checks::Fate;
use crate::hunt::explain::delays;
use crate::scenario::{Actor, Schedule, Turns};
use crate::supervise::{Catch, Forcing, HoldEnding, HoldOutcome, Outcome, Partner, Trace};

/// Of a hold of 80 ms, whose other side first came after 20.
fn delay_in_words(came_again: bool) -> String {
    let mut turns = Turns::new(0, Duration::from_secs(5));
    turns
        .holds
        .push(site(0).place().hold(Actor::TestThread(0), 1));
    let catch = Catch {
        was_first: false,
        thread: Actor::TestThread(0),
        at: 0,
        release: Some((80_000_000, HoldEnding::Met)),
        partner: Some(Partner {
            thread: Actor::TestThread(1),
            at: 20_000_000,
            came_again,
        }),
    };
    let forcing = Forcing {
        holds: vec![HoldOutcome::Caught(catch)],
        ..Forcing::default()
    };
    let failure = Outcome::imagined(Fate::Exited(1), forcing, Trace::default());
    let failures = [Arc::new(failure)];
    let schedule = Schedule::default().with_turns(turns);
    delays(&schedule, &[], &failures, &failures[0]).unwrap()
}

#[test]
fn the_delay_is_a_range_only_if_the_other_thread_kept_looking() {
    let (again, once) = (delay_in_words(true), delay_in_words(false));
    assert!(again.contains("by between 20.0 ms and 80.0 ms"), "{again}");
    assert!(once.contains("by about 20.0 ms"), "{once}");
}
