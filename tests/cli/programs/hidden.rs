//! Races that a recording does not show.

use super::*;

fn bench_with_helper(flags: &str) -> Bench {
    let bench = Bench::new();
    let helper = bench.library("helper.so", "programs/hidden.c", "-DHELPER");
    bench.program("app", "programs/hidden.c", &format!("-g {flags} {helper}"));
    bench
}

#[track_caller]
fn forces(which: &str) {
    let hunt = format!("{HUNT} --complete --skip helper -- ./app {which}");
    let bench = bench_with_helper("");
    bench.assert_replays(&bench.finding(&hunt, "crash"));
    bench_with_helper("-DFIXED").clean(&hunt);
}

#[test]
fn a_write_by_a_skipped_library_conflicts_with_a_later_read() {
    forces("sets");
}

#[test]
fn a_write_by_a_skipped_library_conflicts_with_an_earlier_read() {
    forces("resets");
}

#[test]
fn a_struct_that_libc_fills_in_conflicts_with_its_readers() {
    forces("stats");
}

#[test]
fn a_write_by_a_thread_that_is_never_seen_leaves_the_search_partial() {
    let bench = bench_with_helper("");
    let report = bench.json(
        &format!("{HUNT} --complete --skip helper -- ./app delegates"),
        3,
    );
    assert_has(&report["coverage"]["unsettled"], "is not recorded");
    bench.clean(&format!("{HUNT} --complete -- ./app delegates"));
}

#[test]
fn a_read_inside_libc_is_overtaken_though_no_conflict_shows_it() {
    forces("names");
}

#[test]
fn a_thread_that_had_no_turn_before_the_crash_is_kept_waiting_in_the_replay() {
    let bench = bench_with_helper("");
    let report = bench.json(&format!("{HUNT} -- ./app naps"), 1);
    assert_eq!(report["excused"], serde_json::json!([]));
    bench.assert_replays(&report["findings"][0]);
}

#[test]
fn a_process_that_outlives_the_command_leaves_the_search_partial() {
    let report = bench_with_helper("").json(&format!("{HUNT} --complete -- ./app leaves"), 3);
    assert_has(&report["coverage"]["unsettled"], "outlived the command");
}

#[test]
fn a_replay_tries_each_call_that_its_hold_may_mean_after_an_edit() {
    let bench = Bench::new();
    let build = |flags: &str| bench.program("app", "programs/edited.c", &format!("-g {flags}"));
    build("");
    let finding = bench.finding(&format!("{HUNT} -- ./app"), "crash");
    let replay = format!("replay '{}'", text(&finding["replay"]));
    build("-DLOGS");
    bench.finding(&replay, "crash");
    build("-DLOGS -DFIXED");
    bench.clean(&replay);
}
