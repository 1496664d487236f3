//! What the probe sees, and that it keeps out of the way of the user's profiler.

use serde_json::{Value, json};

use crate::support::*;

/// The probe's dwell makes these faults near certain, but a busy machine can run the threads one by one.
fn finding_within_tries(bench: &Bench, line: &str) -> Value {
    let reports = (0..50).map(|_| bench.run(&format!("{line} --json")).json());
    reports
        .into_iter()
        .find(|report| report["verdict"] == "fault")
        .expect("no fault in 50 runs")["findings"][0]
        .clone()
}

#[test]
fn a_refused_overlap_is_lost_when_crossed_and_never_in_lockstep() {
    let bench = Bench::new();
    assert_eq!(
        finding_within_tries(&bench, "8 --crossed --fault refused-overlap")["kind"],
        "lost-registration"
    );
    (0..10).for_each(|_| drop(bench.clean("8 --fault refused-overlap")));
    assert_eq!(
        column(
            &bench.clean("8 --crossed --fault refused-overlap --no-probe")["witness"],
            "witnessed"
        ),
        json!(vec![false; 3])
    );
}

#[test]
fn a_double_registration_takes_two_threads() {
    let bench = Bench::new();
    assert_eq!(
        finding_within_tries(&bench, "8 --fault double-registration")["kind"],
        "double-registration"
    );
    bench.clean("1 --fault double-registration");
}

#[test]
fn the_legacy_roctx_is_witnessed_through_its_callback() {
    let bench = Bench::new();
    bench.library("sound.so", "runtimes.c", "-DLEGACY_ROCTX");
    bench.library("deaf.so", "runtimes.c", "-DLEGACY_ROCTX -DDEAF");
    assert_eq!(
        bench.clean("8 --lib roctx=sound.so")["witness"][0]["calls"],
        8
    );
    assert_has(
        &bench.finding("8 --lib roctx=deaf.so", "lost-call")["summary"],
        "0 of 8",
    );
    assert_has(
        &bench.clean("HSA_TOOLS_LIB=tracer.so --lib roctx=deaf.so")["witness"][0]["reason"],
        "your tracer",
    );
}

#[test]
fn another_register_library_can_go_under_the_stand_ins() {
    let bench = Bench::new();
    let register = bench.library("register.so", "runtimes.c", "-DREGISTER");
    let report = bench.clean("8 --crossed --stack builtin --lib register=register.so");
    assert_eq!(
        entry(&report["libraries"], "role", "register")["path"],
        register
    );
    assert_eq!(
        column(&report["witness"], "registrations"),
        json!([1, 1, 1])
    );
}

#[test]
fn the_users_profiler_library_keeps_its_place() {
    let bench = Bench::new();
    let profiler = bench.library("profiler.so", "profilers.c", "-DPROFILER");
    for setting in ["LD_PRELOAD", "ROCPROFILER_REGISTER_LIBRARY"] {
        let report = bench
            .run(&format!("{setting}={profiler} --stack builtin --json"))
            .exits(0)
            .complains("profiler got roctx")
            .json();
        assert_eq!(
            column(&report["witness"], "witnessed"),
            json!(vec![false; 3])
        );
        assert_has(&report["witness"][0]["reason"], "profiler.so");
    }
}

#[test]
fn a_legacy_hsa_tool_keeps_the_probe_from_registering() {
    let report = Bench::new().clean("HSA_TOOLS_LIB=libroctracer64.so --stack builtin");
    assert_eq!(
        column(&report["witness"], "registrations"),
        json!([0, 0, 0])
    );
    assert_has(&report["witness"][1]["reason"], "libroctracer64.so");
}

#[test]
fn under_the_sdk_the_probe_is_a_second_tool() {
    let bench = Bench::new();
    bench.library("sdk.so", "profilers.c", "-DSDK");
    bench.library("tool.so", "profilers.c", "-DTOOL");
    let run = bench
        .run("8 --stack builtin --preload sdk.so --tool tool.so --json")
        .exits(0)
        .complains("tool configured with priority 0");
    assert_eq!(entry(&run.json()["witness"], "role", "roctx")["calls"], 8);
}

#[test]
fn a_tool_that_never_loads_is_no_pass() {
    let bench = Bench::with_behaviours();
    let tool = bench.library("tool.so", "profilers.c", "-DTOOL");
    bench.library("register.so", "runtimes.c", "-DREGISTER");
    bench
        .run("--stack builtin --tool tool.so")
        .refuses("never loaded");
    bench
        .run("hunt --stack builtin --tool tool.so")
        .refuses("never loaded");
    bench
        .run("--stack builtin --tool b.so")
        .refuses("exports none of");
    bench
        .run("--stack builtin --lib register=register.so --tool tool.so")
        .refuses("librocprofiler-sdk.so");
    bench
        .run("LD_PRELOAD=./gone.so --stack builtin")
        .refuses("not preloaded");
    bench
        .run(&format!("ROCP_TOOL_LIBRARIES={tool} --stack builtin"))
        .exits(0)
        .prints("never loaded")
        .prints("not witnessed");
}
