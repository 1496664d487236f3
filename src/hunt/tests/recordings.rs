//! What the planner makes of a recording that did not go as planned.

use std::sync::Arc;

use super::machine::Subject;
use super::planner;
use super::program::Instruction::{Load, Store};
use super::program::Program;
use crate::supervise::Outcome;

/// How many recordings it takes to plan any hold, if the first `disturbed` have an unfinished turn.
fn recordings_until_planned(disturbed: usize) -> usize {
    let subject = Subject {
        program: Program(vec![vec![Store(0, 1)], vec![Load(0)]]),
        bad: None,
    };
    let (mut planner, mut recordings) = (planner(1), 0);
    while planner.open_orders() == 0 {
        let (number, trial) = planner.next().unwrap();
        assert!(trial.recording().is_some() && trial.schedule.holds().is_empty());
        let (fate, mut forcing, trace) = subject.observe(&trial);
        forcing.has_unfinished_turn = recordings < disturbed;
        let outcome = Outcome::imagined(fate, forcing, trace);
        planner.record(number, &Arc::new(outcome));
        recordings += 1;
    }
    recordings
}

#[test]
fn a_recording_with_an_unfinished_turn_is_made_again_but_only_once() {
    assert_eq!([0, 1, 9].map(recordings_until_planned), [1, 2, 2]);
}
