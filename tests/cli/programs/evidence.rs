//! Schedules of several switches, and what "complete" and a passing replay rest on.

use serde_json::Value;

use super::*;

fn bench_with_orders(flags: &str) -> Bench {
    let bench = Bench::new();
    bench.program("app", "programs/orders.c", &format!("-g {flags}"));
    bench
}

/// The fault is found, named by its variable and replayed. Gives the coverage of the sound twin.
#[track_caller]
fn forces(which: &str, variable: &str) -> Value {
    let (bench, hunt) = (
        bench_with_orders(""),
        format!("{HUNT} --complete -- ./app {which}"),
    );
    let finding = bench.finding(&hunt, "crash");
    assert_has(&finding["cause"], variable);
    bench.assert_replays(&finding);
    bench_with_orders("-DFIXED").clean(&hunt)["coverage"].clone()
}

#[test]
fn a_small_program_gets_three_preemptions() {
    let coverage = forces("alternates", "`turn`");
    assert!(coverage["depth"].as_u64() >= Some(3), "{coverage:#}");
}

#[test]
fn an_add_without_lock_is_split() {
    forces("adds", "`count`");
}

#[test]
fn siblings_are_kept_from_closing_the_window() {
    forces("siblings", "`name`");
}

#[test]
fn a_window_in_a_later_round_of_a_loop_is_held() {
    forces("grows", "`table`");
}

#[test]
fn a_whole_thread_is_moved_ahead_of_a_sleep() {
    forces("sleeps", "`is_set_up`");
}

#[test]
fn what_a_thread_lends_of_its_stack_is_shared_data() {
    forces("lends", "do_job");
}

#[test]
fn a_string_is_read_to_its_end() {
    forces("measures", "`text");
}

#[test]
fn a_lost_wake_up_is_no_time_limit() {
    let report = bench_with_orders("").json("hunt --strategy hold --time 20s -- ./app awaits", 1);
    assert_eq!(report["excused"], Value::Array(vec![]));
    bench_with_orders("-DFIXED").clean(&format!("{HUNT} --complete -- ./app awaits"));
}

#[test]
fn what_cannot_be_searched_leaves_the_search_partial_and_is_named() {
    let bench = bench_with_orders("");
    let report = bench.json(&format!("{HUNT} --complete -- ./app watches-two"), 3);
    assert_has(&report["coverage"]["unsettled"], "looks at several things");
}

#[test]
fn a_search_that_forced_nothing_says_that_first() {
    let run = Bench::new().run("hunt --complete -- true");
    run.exits(0).prints("clean: nothing was forced");
}

#[test]
fn a_replay_whose_hold_gives_up_or_is_lost_is_no_pass() {
    let bench = bench_with_orders("");
    let finding = bench.finding(&format!("{HUNT} -- ./app sleeps"), "crash");
    let file = text(&finding["replay"]);
    let saved = bench.read(file);
    bench.write("alone", "");
    bench
        .run(&format!("replay '{file}'"))
        .refuses("never started");
    bench.shell("mv alone much-later").exits(0);
    bench.run(&format!("replay '{file}'")).refuses("gave up");
    bench.write(
        file,
        &saved[..saved.find("[[replay.schedule.turns.hold]]").unwrap()],
    );
    bench.run(&format!("replay '{file}'")).refuses("hold");
}

#[test]
fn a_read_is_named_that_came_before_a_store_which_no_hold_can_overtake() {
    let bench = Bench::new();
    bench.library("work.so", "programs/lazy_stub.c", "-g -DLIBRARY");
    bench.program("app", "programs/lazy_stub.c", "-g -rdynamic");
    // With six workers, the experiments run side by side.
    for jobs in [1, 6] {
        let finding = bench.finding(&format!("{HUNT} --jobs {jobs} -- ./app"), "crash");
        assert_has(&finding["cause"], "read `stub`");
        assert_has(&finding["cause"], "wrote it (replace_stub");
    }
}

#[test]
fn a_hold_that_only_keeps_a_thread_out_of_a_guard_is_not_the_cause() {
    let bench = Bench::new();
    bench.library("gate.so", "programs/gate.cpp", "-g");
    bench.program("app", "programs/behind_gate.c", "-g ./gate.so");
    let finding = bench.finding(
        "hunt --strategy hold --trials 40 --in gate.so -- ./app",
        "crash",
    );
    assert_has(&finding["cause"], "main to be delayed");
    assert!(!text(&finding["cause"]).contains("guard"), "{finding:#}");
    let finding = bench.finding(&format!("{HUNT} -- ./app"), "crash");
    assert_has(&finding["cause"], "read `is_ready`");
}
