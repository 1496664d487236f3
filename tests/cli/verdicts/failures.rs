//! A failure counts wherever it comes, and is blamed on its own cause.

use serde_json::json;

use super::*;

fn bench() -> Bench {
    let bench = bench_with("failures");
    bench.program("app", "verdicts/failures.c", "-g");
    bench
}

#[test]
fn a_crash_in_a_calibration_run_counts() {
    let line = "hunt --trials 5 --jobs 1 -- ./app second-run-crashes";
    assert_has(&bench().finding(line, "crash")["summary"], "SIGSEGV");
}

#[test]
fn a_childs_crash_counts_though_its_parent_passes() {
    let bench = bench();
    for target in ["-- ./app child-crashes", "--call v.so:child_crashes"] {
        let crash = bench.finding(&format!("hunt --trials 3 {target}"), "crash");
        assert_has(&crash["summary"], "child process");
    }
}

#[test]
fn a_child_may_decline_or_test_the_machine() {
    let bench = bench();
    bench.clean("hunt --trials 3 -- ./app child-declines");
    let report = bench.clean("hunt --trials 3 -- ./app child-probes");
    assert_has(&report["notes"], "died of SIGILL");
}

#[test]
fn a_workers_crash_outranks_its_parents_hang() {
    let report = bench().json("hunt --trials 1 -- ./app worker-crashes", 1);
    assert_eq!(column(&report["findings"], "kind"), json!(["crash"]));
    assert_has(&report["findings"][0]["stacks"][0]["frames"][0], "crash");
}

#[test]
fn a_signal_that_was_survived_is_not_blamed_for_a_later_death() {
    let bench = bench();
    for (target, kind, cause) in [
        ("-- ./app survives-then-is-killed", "crash", "SIGKILL"),
        ("-- ./app survives-then-exits", "exit", "status 5"),
        ("1 --call v.so:survives_then_is_killed", "crash", "SIGKILL"),
        ("1 --call v.so:survives_then_exits", "exit", "status 5"),
    ] {
        let finding = bench.finding(&format!("hunt --trials 1 {target}"), kind);
        assert_has(&finding["summary"], cause);
        assert!(!finding.to_string().contains("SIGSEGV"), "{finding:#}");
    }
}
