//! `--check-command`, and the folder that each trial has.

use super::*;

const CHECK: &str = "--check-command 'grep -x 3 $REGTEST_TRIAL_DIR/ranges'";

#[test]
fn a_check_fails_a_run_that_exits_zero() {
    let bench = bench_with_runtime("");
    let finding = bench.finding(&format!("{HUNT} {CHECK} -- ./app traces"), "wrong-result");
    assert_has(&finding["summary"], "check command");
    assert_has(&finding["cause"], "`session`");
    bench.assert_replays(&finding);
}

#[test]
fn trials_side_by_side_each_find_their_folder_empty() {
    let line = format!("hunt --jobs 3 --trials 30 {CHECK} -- ./app traces");
    let report = bench_with_runtime("-DFIXED").clean(&line);
    assert_eq!(report["notes"], serde_json::json!([]));
}

#[test]
fn a_check_that_cannot_run_is_no_fault_and_no_pass() {
    let bench = Bench::new();
    for (check, cause) in [
        ("./missing", "could not run"),
        (" ", "empty"),
        ("kill -9 $$", "killed"),
    ] {
        bench
            .run(&format!("hunt --check-command '{check}' -- true"))
            .refuses(cause);
    }
    bench
        .run("--stack builtin --check-command ./missing")
        .refuses("could not run");
}
