//! Saying what is correct: checks, wide results, and their rules.

use serde_json::json;

use crate::support::*;

const HUNT: &str = "hunt --strategy hold --time 3min";

#[test]
fn a_check_finds_the_events_that_every_call_said_were_recorded() {
    let bench = Bench::new();
    bench.tracer("-g");
    for target in [TRACER, "--call t.so:trace_event --check t.so:trace_count=4"] {
        let finding = bench.finding(&format!("{HUNT} {target}"), "wrong-result");
        assert_has(&finding["summary"], "after the calls, trace_count returned");
        assert_has(&finding["cause"], "`session`");
        bench.assert_replays(&finding);
    }
    bench.tracer("-DFIXED");
    bench.clean(&format!("{HUNT} --complete {TRACER}"));
    for threads in [1, 3, 16] {
        let report = bench.clean(&format!("{threads} {TRACER}"));
        assert_eq!(report["checks"][0]["result"], threads);
    }
    bench.finding(
        "3 --call t.so:trace_event --check t.so:trace_count=4",
        "wrong-result",
    );
}

#[test]
fn same_compares_the_threads_pointers() {
    let bench = Bench::new();
    let line = format!("{HUNT} --complete --call 't.so:trace_session()->pointer=same'");
    bench.tracer("");
    assert_has(
        &bench.finding(&line, "wrong-result")["summary"],
        "expected the same",
    );
    bench.tracer("-DFIXED");
    bench.clean(&line);
}

#[test]
fn wide_results_keep_their_upper_half() {
    let bench = Bench::new();
    bench.library("r.so", "results.c", "");
    let report = bench.clean("2 --call 'r.so:wide->int64=4294967296' --call 'r.so:own->pointer'");
    assert_eq!(report["steps"][0]["results"], json!(vec![1u64 << 32; 2]));
    bench.clean("--call 'r.so:wide->int64=nonzero'");
    for wrong in [
        "wide->int64",
        "wide=nonzero",
        "nothing->pointer",
        "nothing->pointer=same",
        "own->pointer=same",
    ] {
        bench.finding(&format!("--call 'r.so:{wrong}'"), "wrong-result");
    }
    bench.run("--call r.so:wide=4294967296").refuses("int64");
}

#[test]
fn a_check_that_could_not_tell_is_refused() {
    let bench = Bench::new();
    bench.library("r.so", "results.c", "");
    let signing = r#"--call 'r.so:sign({ thread = "index" })'"#;
    for (options, cause) in [
        ("--check r.so:last_signer=serial", "depends on their order"),
        ("--check r.so:last_signer=same", "runs once"),
        ("--check r.so:last_signer --during exit", "would never run"),
        ("--check r.so:absent", "absent"),
        ("--call r.so:last_signer=serial", "only a check"),
    ] {
        bench.run(&format!("{signing} {options}")).refuses(cause);
    }
    let drifting = "hunt 2 --time 1min --strategy lockstep --call r.so:last_signer --check 'r.so:seconds->int64=serial'";
    bench.run(drifting).refuses("changes from run to run");
    let crash = bench.finding(&format!("hunt {signing} --check r.so:crash"), "crash");
    assert_has(&crash["summary"], "after the calls");
}

#[test]
fn a_check_command_follows_a_plain_race() {
    let bench = Bench::new();
    bench.clean("--stack builtin --check-command 'test -d $REGTEST_TRIAL_DIR'");
    bench.finding("--stack builtin --check-command false", "wrong-result");
    bench
        .run("--stack builtin --check-command true --phase all")
        .refuses("--phase");
}
