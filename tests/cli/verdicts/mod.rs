//! The two promises: no fault that is not there, and no pass on what was not tested.

mod collisions;
mod failures;
mod findings;
mod loading;
mod stalls;
mod surroundings;
mod tracing;
mod waiting;

use serde_json::Value;

use crate::support::*;

/// A bench with `v.so`, built from this fixture.
fn bench_with(fixture: &str) -> Bench {
    let bench = Bench::new();
    bench.library("v.so", &format!("verdicts/{fixture}.c"), "-g");
    bench
}

/// A clean hunt in which holds caught a thread.
#[track_caller]
fn clean_under_holds(bench: &Bench, trials: u64, target: &str) -> Value {
    let report = bench.clean(&format!("hunt --strategy hold --trials {trials} {target}"));
    let held = report["coverage"]["holds"]["sites_held"].as_u64();
    assert!(held > Some(0), "{target}: {report:#}");
    report
}

/// As [`clean_under_holds`], and nothing went wrong that had to be excused.
#[track_caller]
fn untroubled_by_holds(bench: &Bench, trials: u64, target: &str) {
    let report = clean_under_holds(bench, trials, target);
    for key in ["notes", "excused"] {
        assert_eq!(report[key], Value::Array(vec![]), "{target}");
    }
}

/// Writes `s.toml`, for `v.so`. Each of the stages is a list of steps, without their library.
fn write_scenario(bench: &Bench, stages: &[&[&str]]) {
    let mut file = String::from("format = 1\nlibrary = [{ name = 'v', path = 'v.so' }]\n");
    for (stage, steps) in stages.iter().enumerate() {
        file += &format!("[[group]]\nstage = {stage}\n");
        for step in *steps {
            file += &format!("[[group.step]]\nlibrary = 'v'\n{step}\n");
        }
    }
    bench.write("s.toml", file);
}
