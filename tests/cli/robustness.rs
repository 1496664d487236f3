//! A hunt outlasts whatever a library does, and leaves nothing behind.

use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::*;

fn assert_all_ended(bench: &Bench) {
    let pids = bench.read("pids");
    assert!(pids.lines().count() >= 2);
    eventually("every child has ended", || {
        pids.lines().all(|pid| process_state(pid).is_none())
    });
}

#[test]
fn no_child_outlives_a_killed_regtest() {
    let bench = Bench::with_behaviours();
    let mut regtest = bench
        .regtest(r#"hunt --call 'b.so:sleep_with_grandchild("pids")'"#)
        .spawn()
        .unwrap();
    eventually("a trial has started", || {
        std::fs::read_to_string(bench.path("pids")).is_ok_and(|pids| pids.lines().count() >= 2)
    });
    regtest.kill().unwrap();
    regtest.wait().unwrap();
    assert_all_ended(&bench);
}

#[test]
fn a_grandchild_holding_the_pipe_stalls_nothing() {
    let bench = Bench::with_behaviours();
    bench.clean(r#"hunt --trials 20 --call 'b.so:leave_grandchild("pids")'"#);
    assert_all_ended(&bench);
}

#[test]
fn a_flood_that_ignores_signals_ends_at_the_timeout() {
    let finding =
        Bench::with_behaviours().finding("hunt --timeout 1s --time 1s --call b.so:flood", "hang");
    assert!(finding.to_string().len() < 20_000);
}

#[test]
fn closed_input_and_ignored_signals_change_nothing() {
    Bench::new()
        .shell("trap '' CHLD ALRM; exec regtest hunt --stack builtin --trials 20 <&- 2>&-")
        .exits(0)
        .prints("holds ");
}

#[test]
fn crashes_leave_no_core_files() {
    let bench = Bench::with_behaviours();
    bench
        .shell("ulimit -c hard; regtest hunt --call b.so:crash --out found")
        .exits(1);
    bench
        .shell("ulimit -c hard; regtest hunt --out found -- sh -c 'kill -SEGV $$'")
        .exits(1);
    assert_eq!(bench.shell("ls").stdout, "b.so\nfound\n");
}

/// Presses Ctrl-C on a hunt once `is_ready`, and gives its report.
fn interrupt(bench: &Bench, hunt: &str, status: i32, is_ready: impl Fn() -> bool) -> Value {
    let mut command = bench.regtest(&format!("hunt {hunt} --time 10min --json"));
    let regtest = command.stdout(Stdio::piped()).spawn().unwrap();
    eventually("the hunt is ready for Ctrl-C", is_ready);
    kill(Pid::from_raw(regtest.id() as i32), Signal::SIGINT).unwrap();
    let run = Run::from(regtest.wait_with_output().unwrap());
    run.exits(status).json()
}

#[test]
fn ctrl_c_during_a_fork_still_gives_the_report() {
    let bench = Bench::new();
    bench.library("s.so", "stuck_fork.c", "");
    let is_stuck = || bench.path("stuck").exists();
    let report = interrupt(&bench, "--call s.so:start --jobs 1", 3, is_stuck);
    assert_eq!(report["verdict"], "inconclusive");
    assert_has(&report["notes"], "interrupted");
}

#[test]
fn an_interrupted_replay_is_no_pass() {
    let bench = Bench::new();
    bench.write("app.sh", "exit 1");
    let finding = bench.finding("hunt -- sh app.sh", "exit");
    for passes in [0, 4] {
        bench.write("runs", "");
        bench.write(
            "app.sh",
            format!("echo >> runs; test $(wc -l < runs) -le {passes} || sleep 20"),
        );
        let mut command =
            bench.regtest(&format!("replay --trials 9 '{}'", text(&finding["replay"])));
        let regtest = command.stderr(Stdio::piped()).spawn().unwrap();
        eventually("a run sleeps", || bench.read("runs").len() > passes);
        kill(Pid::from_raw(regtest.id() as i32), Signal::SIGINT).unwrap();
        Run::from(regtest.wait_with_output().unwrap())
            .exits(2)
            .complains("interrupted");
    }
}

#[test]
fn ctrl_c_reports_what_was_found() {
    let bench = Bench::new();
    let is_saved = |entry: std::fs::DirEntry| {
        let is_replay = entry
            .path()
            .extension()
            .is_some_and(|extension| extension == "toml");
        is_replay
            && std::fs::read_to_string(entry.path())
                .is_ok_and(|text| text.contains("reproduced = 20") && text.contains("turns.hold"))
    };
    let has_saved = || {
        let entries = bench.path("regtest-findings").read_dir();
        entries.is_ok_and(|entries| entries.flatten().any(is_saved))
    };
    let report = interrupt(&bench, "--fault early-publish --keep-going", 1, has_saved);
    assert_has(&report["notes"], "interrupted");
    bench.assert_replays(&report["findings"][0]);
}
