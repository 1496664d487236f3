//! A crash whose own stacks tell its cause does not lose that to one that tells less.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;

use super::{site, verdict, verdict_with_messages};
use crate::finding::Rate;
use crate::hunt::example::Example;
use crate::hunt::judge::{JudgeMessage, Judgement};
use crate::hunt::trial::{Lab, Trial};
use crate::scenario::{Actor, Crowd, Schedule, Turns};
use crate::supervise::Outcome;

/// Every trial crashes, and only the first ten show why.
#[derive(Default)]
struct Fading(AtomicUsize);

impl Lab for Fading {
    fn width(&self) -> usize {
        1
    }

    fn run(&self, trials: Vec<Trial>) -> Result<Vec<Outcome>> {
        let run =
            |_| Outcome::imagined_crash((self.0.fetch_add(1, Relaxed) < 10).then_some("too late"));
        Ok(trials.into_iter().map(run).collect())
    }
}

fn held_trial() -> Trial {
    let mut turns = Turns::new(0, Duration::from_secs(5));
    let hold = site(0).place().hold(Actor::AnyOf(Crowd::Workers), 1);
    turns.holds.push(hold);
    Trial::new(Schedule::default().with_turns(turns))
}

#[test]
fn the_search_hears_of_a_cause_before_the_replays() {
    let lab = Fading::default();
    let trials_before_word = OnceLock::new();
    let listen = |message| {
        if matches!(message, JudgeMessage::HasCause) {
            trials_before_word.get_or_init(|| lab.0.load(Relaxed));
        }
    };
    let crash = Arc::new(Outcome::imagined_crash(Some("too late")));
    verdict_with_messages(&lab, held_trial(), crash, false, &listen);
    assert!(trials_before_word.get().unwrap() + 20 <= lab.0.load(Relaxed));
}

#[test]
fn it_hears_of_none_if_there_is_none() {
    let lab = Fading(10.into());
    let listen = |message| assert!(!matches!(message, JudgeMessage::HasCause));
    let crash = Arc::new(Outcome::imagined_crash(None));
    let verdict = verdict_with_messages(&lab, held_trial(), crash, false, &listen);
    assert!(matches!(verdict, Judgement::Fault(example) if example.is_reliable()));
}

#[test]
fn a_last_replay_that_shows_no_cause_takes_none_away() {
    let (lab, trial) = (Fading::default(), held_trial());
    let Judgement::Fault(example) = verdict(
        &lab,
        trial,
        Arc::new(Outcome::imagined_crash(Some("too late"))),
        false,
    ) else {
        panic!("a crash that always comes is a fault");
    };
    assert!(lab.0.load(Relaxed) > 10);
    assert_eq!(
        example.shown().cause_of(&example.finding).as_deref(),
        Some("too late")
    );
}

#[test]
fn of_two_crashes_by_luck_the_rarer_is_shown_only_if_it_tells_more() {
    let quality = |cause: Option<&str>, failed: u64| {
        let outcome = Arc::new(Outcome::imagined_crash(cause));
        let example = Example {
            rate: Some(Rate::new(failed, 10)),
            ..Example::new(outcome.findings[0].clone(), Schedule::free(false), outcome)
        };
        example.quality()
    };
    assert!(quality(Some("too late"), 1) > quality(None, 8));
    assert!(quality(None, 1) < quality(None, 8));
}
