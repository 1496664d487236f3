//! What a hunt in a program must not call a fault, and must not call searched.

use std::os::unix::fs::PermissionsExt;

use super::*;

fn bench_with_limits() -> Bench {
    let bench = Bench::new();
    bench.program("limits", "programs/limits.c", "-g");
    bench
}

/// The hunt sees the program give up, and excuses that with this evidence.
#[track_caller]
fn only_overruns(which: &str, evidence: &str) {
    let report = bench_with_limits().clean(&format!("{HUNT} --trials 24 -- ./limits {which}"));
    assert_has(&report["excused"][0]["reason"], "time limit");
    assert_has(&report["excused"][0]["evidence"], evidence);
}

/// The hunt finds a race that looks like a time limit, and excuses nothing. Gives the finding.
#[track_caller]
fn races(which: &str) -> serde_json::Value {
    let report = bench_with_limits().json(&format!("hunt --time 30s -- ./limits {which}"), 1);
    assert_eq!(report["excused"], serde_json::json!([]));
    report["findings"][0].clone()
}

#[test]
fn a_timed_lock_that_a_hold_overruns() {
    only_overruns("timed-lock", "a timed wait of main.1 ran out");
}

#[test]
fn a_timed_wait_of_a_thread_that_still_runs_freely() {
    only_overruns("waits-unseen", "a timed wait of main.1 ran out");
}

#[test]
fn a_poll_that_gives_up_on_the_held_thread() {
    only_overruns("polls", "main.1 tried again");
}

#[test]
fn a_watchdog_that_sleeps_and_then_looks() {
    only_overruns("sleeps", "no stall lasts a second");
}

#[test]
fn a_lock_that_is_tried_only_so_often() {
    only_overruns("tries", "main.1 tried again");
}

#[test]
fn a_thread_that_times_itself() {
    only_overruns("times-itself", "paused alike");
}

#[test]
fn a_loop_that_yields_until_its_deadline() {
    only_overruns("yields", "gives up in the next round");
}

#[test]
fn an_event_loop_with_its_limit_in_a_timer() {
    only_overruns("timer", "a timed wait of main.1 ran out");
}

#[test]
fn a_poll_does_not_keep_its_turn_through_a_whole_recording() {
    let report = bench_with_limits().clean(&format!("{HUNT} --trials 24 -- ./limits polls-first"));
    assert_ne!(report["coverage"]["libraries"][0]["conflicts"], 0);
}

#[test]
fn a_thread_that_tries_again_after_a_race_has_met_no_time_limit() {
    assert_has(&races("retries")["cause"], "`port");
}

#[test]
fn a_thread_that_works_by_the_clock_on_its_way_to_a_race_has_met_no_time_limit() {
    assert_eq!(races("works")["kind"], "exit");
}

#[test]
fn what_follows_a_timed_wait_is_searched_or_said_not_to_be() {
    let hunt = |flags: &str, status: i32| {
        let bench = Bench::new();
        bench.program("periodic", "programs/periodic.c", flags);
        bench.json("hunt --complete --time 2min -- ./periodic", status)
    };
    assert_eq!(hunt("-DPERIOD_MS=200", 1)["findings"][0]["kind"], "crash");
    let sound = hunt("-DPERIOD_MS=200 -DFIXED", 0);
    assert_eq!(sound["notes"], serde_json::json!([]));
    // An exit after a wait has run out may be the program's way of giving up.
    assert_has(&hunt("-DPERIOD_MS=200 -DCHECKED", 3)["excused"], "no level");
    assert_has(
        &hunt("-DPERIOD_MS=600000", 0)["notes"],
        "outlasted the longest hold",
    );
}

#[test]
fn a_short_sleep_orders_nothing() {
    assert_has(&races("naps")["cause"], "`is_done`");
}

#[test]
fn a_sleep_that_ends_while_all_threads_are_paused_shows_no_time_limit() {
    assert_eq!(races("overlaps")["kind"], "exit");
}

#[test]
fn a_thread_that_spins_on_its_way_to_a_race_has_met_no_time_limit() {
    assert_has(&races("spins")["cause"], "`name");
}

#[test]
fn what_a_time_limit_excuses_is_counted_and_under_strict_a_finding() {
    let (bench, target) = (bench_with_limits(), "--trials 24 -- ./limits timed-wait");
    bench
        .run(&format!("{HUNT} {target}"))
        .exits(0)
        .prints("a timed wait of main.1 ran out")
        .prints("no answer")
        .prints("1 failure excused");
    bench.finding(&format!("{HUNT} --strict {target}"), "crash");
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
