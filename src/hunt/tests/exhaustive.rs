//! The planner and the judge, against every interleaving of tiny random programs.

use std::sync::Arc;

use itertools::Itertools;
use rand::seq::IndexedRandom;

use super::machine::Subject;
use super::program::{Ending, Program};
use super::{planner, verdict};
use crate::hunt::judge::Judgement;

use crate::hunt::settings::randomness;
use crate::hunt::trial::Trial;
use crate::report::Coverage;
use crate::supervise::Outcome;

const SEEDS: u64 = 150;
/// What a small program is promised.
const DEPTH: u32 = 3;
const MOST_TRIALS: usize = 20_000;

enum Searched {
    Failed(Box<Trial>, Arc<Outcome>),
    Passed(Coverage),
}

/// Runs what the planner owes, until a trial fails.
fn search(subject: &Subject, seed: u64) -> Searched {
    let mut planner = planner(seed);
    for _ in 0..MOST_TRIALS {
        let Some((number, trial)) = planner.next().filter(|_| planner.has_open_obligations())
        else {
            let mut coverage = Coverage::default();
            planner.describe(&mut coverage);
            return Searched::Passed(coverage);
        };
        let outcome = Arc::new(subject.run_one(&trial));
        if !outcome.findings.is_empty() {
            return Searched::Failed(Box::new(trial), outcome);
        }
        planner.record(number, &outcome);
    }
    panic!("seed {seed}: the search does not end");
}

#[test]
fn a_fault_of_few_preemptions_is_found_upheld_and_replayed() {
    let mut counts = [0; DEPTH as usize + 1];
    for seed in 0..SEEDS {
        let mut random = randomness(seed, 0);
        let program = Program::random(&mut random);
        let endings = program.endings().into_iter();
        let rarest = endings
            .filter(|&(_, preemptions)| preemptions <= DEPTH)
            .max_set_by_key(|&(_, preemptions)| preemptions);
        let (bad, preemptions) = rarest.choose(&mut random).unwrap().clone();
        counts[preemptions as usize] += 1;
        let subject = Subject {
            program,
            bad: Some(bad),
        };
        let Searched::Failed(trial, outcome) = search(&subject, seed) else {
            panic!(
                "seed {seed}: missed a fault of {preemptions} preemptions in {:?}",
                subject.program
            );
        };
        let Judgement::Fault(example) = verdict(&subject, *trial, outcome, false) else {
            panic!("seed {seed}: a fault was excused");
        };
        let replayed = subject.run_one(&Trial::new(example.schedule.clone()));
        assert!(
            example.is_steady() && !replayed.findings.is_empty(),
            "seed {seed}: no replay"
        );
    }
    assert!(
        counts[1..].iter().all(|&count| count >= 5),
        "too few of some depth: {counts:?}"
    );
}

#[test]
fn the_search_of_a_sound_program_is_complete_to_its_depth() {
    for seed in 0..SEEDS {
        let program = Program::random(&mut randomness(seed, 0));
        if program.endings().contains_key(&Ending::Deadlock) {
            continue;
        }
        let Searched::Passed(coverage) = search(&Subject { program, bad: None }, seed) else {
            panic!("seed {seed}: a sound program failed");
        };
        assert!(
            coverage.complete && coverage.depth >= Some(DEPTH),
            "seed {seed}: {coverage:?}"
        );
    }
}
