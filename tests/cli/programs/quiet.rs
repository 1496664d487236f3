//! What a hunt in a program must not call a fault, and must not call searched.

use std::os::unix::fs::PermissionsExt;

use super::*;

fn only_overruns(which: &str) {
    let bench = Bench::new();
    bench.program("limits", "programs/limits.c", "");
    bench.clean(&format!("{HUNT} --trials 12 -- ./limits {which}"));
}

#[test]
fn a_timed_lock_that_a_hold_overruns() {
    only_overruns("timed-lock");
}

#[test]
fn a_timed_wait_that_a_hold_overruns() {
    only_overruns("timed-wait");
}

#[test]
fn a_poll_that_gives_up_on_the_held_thread() {
    only_overruns("polls");
}

#[test]
fn a_watchdog_that_sleeps_and_then_looks() {
    only_overruns("sleeps");
}

#[test]
fn a_lock_that_is_tried_only_so_often() {
    only_overruns("tries");
}

#[test]
fn a_thread_that_times_itself() {
    only_overruns("times-itself");
}

#[test]
fn a_program_with_one_thread_says_that_nothing_was_held() {
    let report = bench_with_runtime("").clean("hunt --complete -- ./app alone");
    assert_has(&report["notes"], "nothing to hold");
}

#[test]
fn a_setuid_program_is_only_repeated() {
    let bench = bench_with_runtime("-DFIXED");
    std::fs::set_permissions(bench.path("app"), PermissionsExt::from_mode(0o4755)).unwrap();
    let report = bench.json("hunt --complete --time 2min -- ./app late", 3);
    assert_has(&report["notes"], "setuid");
}
