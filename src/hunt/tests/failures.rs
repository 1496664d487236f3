//! What becomes of the failures that wait for the judge.

use std::sync::Arc;

use crate::checks::Fate;
use crate::hunt::failures::Failures;
use crate::hunt::trial::Trial;
use crate::report::{Excused, Reason};
use crate::scenario::Schedule;
use crate::supervise::Outcome;

fn record(failures: &mut Failures, fresh: bool) {
    let trial = Trial {
        fresh,
        ..Trial::new(Schedule::default())
    };
    let outcome = Outcome::imagined(Fate::Exited(1), Default::default(), Default::default());
    failures.record(&trial, &Arc::new(outcome), None, true);
}

#[test]
fn once_forks_do_harm_only_failures_of_new_processes_are_left() {
    for fresh in [false, true] {
        let mut failures = Failures::default();
        record(&mut failures, false);
        record(&mut failures, fresh);
        failures.forget_forked_trials();
        let left = usize::from(fresh);
        assert_eq!((failures.all.len(), failures.waiting()), (left, left));
    }
}

#[test]
fn an_excuse_may_hold_for_a_later_failure_unless_it_was_the_fork() {
    for (reason, may_hold) in [(Reason::TimeLimit, true), (Reason::Forking, false)] {
        let mut failures = Failures::default();
        record(&mut failures, true);
        let failed_trial = failures.next_to_judge(false, None).unwrap();
        assert!(!failures.is_like_excused(&failed_trial));
        let excused = Excused {
            summary: String::new(),
            reason,
            evidence: String::new(),
        };
        failures.excuse(&failed_trial, excused);
        assert_eq!(failures.is_like_excused(&failed_trial), may_hold);
    }
}
