//! Which meetings at the edges of a window a cause names.

use std::sync::Arc;

use super::model::{calls, does, trace_of};
use super::program::Instruction::{Load, Store};
use crate::checks::{Fate, Hang, Proof};
use crate::hunt::explain::{Window, accesses};
use crate::supervise::{Outcome, What};

const FAILED: Fate = Fate::Exited(1);

/// Of a window that one thread opens and closes with these visits, while another makes `meanwhile`.
fn cause(opening: What, closing: What, meanwhile: What, fate: Fate) -> Option<String> {
    let What::Visit(closing) = closing else {
        panic!("only a visit can be held");
    };
    let trace = trace_of([(0, opening), (0, What::Held(closing)), (1, meanwhile)]);
    let window = Window {
        opening: trace.events[0].visit().map(|visit| visit.site),
        is_closed: true,
    };
    let outcome = Outcome::imagined(fate, Default::default(), trace);
    accesses(&Default::default(), Arc::new(outcome), &[window]).accesses
}

#[test]
fn a_read_between_two_stores_is_named() {
    let cause = cause(does(Store(0, 1)), does(Store(0, 2)), does(Load(0)), FAILED).unwrap();
    assert!(cause.starts_with("main.1 read "), "{cause}");
}

#[test]
fn a_wait_for_a_mutex_or_a_guard_is_named_only_in_a_hang() {
    for (enter, leave) in [
        ("pthread_mutex_lock", "pthread_mutex_unlock"),
        ("__cxa_guard_acquire", "__cxa_guard_release"),
    ] {
        let cause_of = |fate| cause(calls(enter), calls(leave), calls(enter), fate);
        assert_eq!(cause_of(FAILED), None);
        let hung = Fate::Hung(Hang {
            proof: Proof::Cycle,
            places: Vec::new(),
            is_circle: false,
        });
        assert!(cause_of(hung).is_some_and(|cause| cause.starts_with("main.1 ")));
    }
}
