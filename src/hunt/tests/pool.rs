//! What becomes of a hunt when its workers end.

use super::first_runs;
use crate::hunt::pool::{Closer, Pool};
use crate::hunt::profile::Profile;
use crate::hunt::trial::{Lab, Trial};
use crate::scenario::Schedule;
use crate::workers;

const WORKERS: usize = 2;

fn run_on_pool(trials: Vec<Trial>) -> anyhow::Result<()> {
    let mut first_runs = first_runs();
    first_runs.profile = Profile::example();
    let pool = Pool::new(&first_runs, WORKERS);
    let work = |worker| pool.work(worker, None);
    workers::run(Vec::from_iter(0..WORKERS), work, || {
        let _closer = Closer(&pool);
        pool.run(trials).map(drop)
    })
}

#[test]
fn a_workers_panic_is_an_error_and_ends_the_others() {
    let of_a_group_that_is_not_there = Trial::new(Schedule::solo(vec![99]));
    let error = run_on_pool(vec![of_a_group_that_is_not_there]).unwrap_err();
    assert_eq!(error.to_string(), "a worker panicked");
}

#[test]
fn idle_workers_end_without_an_error() {
    assert!(run_on_pool(Vec::new()).is_ok());
}
