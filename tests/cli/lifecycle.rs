//! `--during` and `--reload`.

use serde_json::json;

use crate::support::*;

#[test]
fn a_constructor_deadlocks_on_the_loader_lock_only_with_the_fault() {
    let bench = Bench::new();
    let finding = bench.finding(
        "hunt --during constructor --fault loader-lock --time 60s",
        "hang",
    );
    assert_has(
        &entry(&finding["stacks"], "thread", "thread-1")["state"],
        "the loader lock, held by thread-0",
    );
    assert_has(
        &entry(&finding["stacks"], "thread", "thread-0")["state"],
        "held by thread-1",
    );
    assert_has(
        &entry(&finding["stacks"], "thread", "thread-0")["frames"],
        "dlopen",
    );
    bench.assert_replays(&finding);
    bench.clean("hunt --during constructor --stack builtin --trials 300");
    bench.clean("hunt --fault loader-lock --trials 300");
    assert_eq!(
        entry(
            &bench.clean("--during constructor --stack builtin")["witness"],
            "role",
            "roctx"
        )["calls"],
        4
    );
}

#[test]
fn a_child_forked_under_a_lock_hangs_and_the_caller_may_be_at_fault() {
    let bench = Bench::with_behaviours();
    bench.library("locks.so", "races/lock-order.c", "-DFIXED");
    let finding = bench.finding(
        "hunt --during fork --time 60s --call locks.so:runtime_init",
        "hang",
    );
    assert_has(&finding["summary"], "the caller may be at fault");
    assert_has(
        &entry(&finding["stacks"], "thread", "thread-0 (the forked child)")["frames"],
        "runtime_init",
    );
    bench.assert_replays(&finding);
    bench.clean("hunt --during fork --trials 100 --call b.so:fine");
    assert_eq!(
        bench.clean("2 --during fork --call b.so:same_process=any")["steps"][0]["results"],
        json!([1, 0])
    );
    assert_has(
        &bench.finding("1 --during fork --call b.so:exit_zero", "exit")["summary"],
        "forked child",
    );
}

#[test]
fn exiting_under_a_library_without_destructors_is_clean() {
    let bench = Bench::new();
    bench.clean("--during exit --stack builtin");
    bench.clean("hunt --during exit --stack builtin --trials 200");
}

#[test]
fn reload_says_whether_each_library_really_unloaded() {
    let bench = Bench::with_behaviours();
    assert_eq!(
        bench.clean("1 --reload 3 --call b.so:only_once")["libraries"][0]["unloaded"],
        true
    );
    bench.library("sticky.so", "behaviours.c", "-Wl,-z,nodelete");
    let report = bench.json("1 --reload 3 --call sticky.so:only_once", 1);
    assert_eq!(
        [
            &report["libraries"][0]["unloaded"],
            &report["findings"][0]["kind"]
        ],
        [&json!(false), &json!("wrong-result")]
    );
    bench
        .run("--reload 12 --stack builtin")
        .exits(0)
        .prints("no fault in 12 call tests");
    bench.clean("hunt --reload 3 --stack builtin --trials 100");
}

#[test]
fn thread_0_is_given_only_one_thing_to_do() {
    let bench = Bench::new();
    for command in ["", "hunt"] {
        bench
            .run(&format!(
                "{command} --stack builtin --during fork --during exit"
            ))
            .refuses("once for each --during");
    }
    bench.clean("1 --stack builtin --during fork --during fork");
}

#[test]
fn a_complete_search_has_forked_while_a_lock_was_held() {
    let bench = Bench::new();
    bench.library("r.so", "programs/runtime.c", "-DFIXED");
    let line = "hunt 2 --strategy hold --complete --time 3min --during fork --call r.so:launch";
    bench.finding(line, "hang");
}
