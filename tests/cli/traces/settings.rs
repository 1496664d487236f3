//! Variables, and the launchers that lose them.

use super::*;

fn warnings(bench: &Bench, settings: &str, script: &str) -> Value {
    bench.clean(&format!("doctor {settings} -- ./script {script}"))["warnings"].clone()
}

#[test]
fn a_launcher_that_drops_the_variables_is_named() {
    let bench = rocm("");
    let child = format!("./script {RUNTIMES} hipInit");
    let dropped = warnings(&bench, PROFILED, &format!("exec env -i {child}"));
    assert_has(
        &dropped,
        "env dropped ROCP_TOOL_LIBRARIES when it started script",
    );
    let harmless = warnings(
        &bench,
        PROFILED,
        &format!("{RUNTIMES} hipInit fork exec env -i true"),
    );
    assert_eq!(harmless, json!([]));
}

#[test]
fn the_last_entry_of_the_list_is_dropped_unless_it_is_preloaded() {
    let bench = rocm("");
    build(&bench, "last.so", "tool.c", "");
    let (list, script) = (
        "--env ROCP_TOOL_LIBRARIES=./tool.so:./last.so",
        format!("{RUNTIMES} hipInit"),
    );
    assert_has(&warnings(&bench, list, &script), "drops ./last.so");
    assert_eq!(
        warnings(&bench, &format!("{list} --preload last.so"), &script),
        json!([])
    );
}

#[test]
fn an_inherited_library_does_not_outrank_a_preloaded_one() {
    let bench = rocm("");
    let inherited = "--env ROCPROFILER_REGISTER_LIBRARY=./old.so";
    assert_has(&warnings(&bench, inherited, ""), "is inherited");
    let preloaded = format!("{inherited} {PROFILED} --preload librocprofiler-sdk.so");
    assert_eq!(
        warnings(&bench, &preloaded, &format!("{RUNTIMES} hipInit")),
        json!([])
    );
}

#[test]
fn a_legacy_roctx_shadows_the_sdks_only_from_the_global_scope() {
    let bench = rocm("");
    bench.library("libroctx64.so.4", "runtimes.c", "-DLEGACY_ROCTX");
    let sdk = "local:librocprofiler-sdk-roctx.so.1";
    assert_has(
        &warnings(&bench, "", &format!("libroctx64.so.4 {sdk}")),
        "shadows",
    );
    assert_eq!(
        warnings(&bench, "", &format!("local:libroctx64.so.4 {sdk}")),
        json!([])
    );
    let used = "libamdhip64.so.6 hipInit libroctx64.so.4 roctxRangePushA";
    assert_has(
        &warnings(&bench, PROFILED, used),
        "built without rocprofiler-register",
    );
}

#[test]
fn a_switch_that_turns_registration_off_is_the_cause_of_what_follows() {
    let bench = rocm("");
    let script = format!("{RUNTIMES} librocprofiler-sdk.so tool.so start_profiling hipInit");
    let line = |value: &str| {
        format!("doctor --env ROCPROFILER_REGISTER_ENABLED={value} -- ./script {script}")
    };
    quiet(&bench, &line("1"));
    assert_has(
        &bench.finding(&line("0"), "lost-registration")["cause"],
        "ENABLED=0",
    );
    assert_has(
        &bench.finding(&line(""), "crash")["cause"],
        "is set but empty",
    );

    let switch = "--env HSA_TOOLS_DISABLE_REGISTER";
    assert_has(
        &warnings(&bench, &format!("{switch}=1"), ""),
        "keeps HSA from registering",
    );
    assert_eq!(warnings(&bench, &format!("{switch}=0"), ""), json!([]));
    bench
        .run("ROCPROF_OUTPUT_PATH=/o doctor -- true")
        .exits(0)
        .prints("ROCPROF_OUTPUT_PATH=/o");
}

#[test]
fn a_preloaded_tool_can_be_overwritten_or_passed_over() {
    let bench = rocm("");
    let (preloaded, child) = ("--preload tool.so", format!("./script {RUNTIMES} hipInit"));
    let overwritten = warnings(
        &bench,
        preloaded,
        &format!("exec env LD_PRELOAD=libm.so.6 {child}"),
    );
    assert_has(&overwritten, "env dropped LD_PRELOAD");
    assert_eq!(
        warnings(&bench, preloaded, &format!("exec env {child}")),
        json!([])
    );
    bench.library("other.so", "profilers.c", "-DPROFILER");
    let passed_over = warnings(
        &bench,
        &format!("{preloaded} --preload other.so"),
        &format!("exec {child}"),
    );
    assert_has(&passed_over, "went to other.so, which never asked it");
}

#[test]
fn a_child_that_outlives_the_command_is_owned_up_to() {
    let bench = Bench::new();
    assert_has(
        &bench.clean("doctor -- sh -c 'sleep 60 &'")["warnings"],
        "in the background",
    );
    quiet(&bench, "doctor -- sh -c 'true & wait'");
}

#[test]
fn a_hunt_tells_of_a_launchers_preload_that_never_loaded() {
    let bench = rocm("");
    let notes = |library: &str| {
        let report = bench.clean(&format!(
            "hunt --trials 2 -- env LD_PRELOAD={library} ./script"
        ));
        report["notes"].to_string()
    };
    assert!(notes("./missing.so").contains("./missing.so, named in LD_PRELOAD, never loaded"));
    assert!(!notes("./tool.so").contains("never loaded"));
}
