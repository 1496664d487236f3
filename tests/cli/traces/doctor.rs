//! The doctor's account of a start-up on ROCm.

use super::*;

const SDK: &str = "librocprofiler-sdk.so";

fn doctor(script: &str) -> String {
    format!("doctor -- ./script {script}")
}

#[test]
fn a_runtime_that_starts_before_the_tool_is_lost_unless_its_table_is_sent_again() {
    let late = doctor(&format!("{RUNTIMES} hipInit {SDK} tool.so start_profiling"));
    let bench = rocm("");
    let finding = bench.finding(&late, "lost-registration");
    assert_has(
        &finding["cause"],
        "HIP was started on main by hipInit from call in script",
    );
    assert_has(&finding["cause"], "tool.so was loaded only after that");
    assert_has(&finding["advice"], "Load tool.so before");
    quiet(
        &bench,
        &doctor(&format!("{RUNTIMES} {SDK} tool.so start_profiling hipInit")),
    );
    quiet(&rocm("-DRESENDS"), &late);
}

#[test]
fn an_early_start_does_no_harm_only_if_that_copy_of_the_runtime_has_gone() {
    let bench = rocm("");
    let (hip, attach) = (
        "local:libamdhip64.so.6",
        format!("{SDK} tool.so start_profiling"),
    );
    let register = "librocprofiler-register.so.0";
    bench.clean(&doctor(&format!("{register} {hip} hipInit close {attach}")));
    let reloaded = doctor(&format!("{register} {hip} close {hip} hipInit {attach}"));
    bench.finding(&reloaded, "lost-registration");
}

#[test]
fn an_early_compiler_table_is_only_a_warning() {
    let script = format!("{RUNTIMES} __hipRegisterFatBinary {SDK} tool.so start_profiling hipInit");
    assert_has(
        &rocm("").clean(&doctor(&script))["warnings"],
        "compiler table",
    );
}

#[test]
fn a_hidden_entry_point_is_named() {
    let bench = rocm("");
    let line = doctor(&format!("{RUNTIMES} {SDK} tool.so hipInit start_profiling"));
    quiet(&bench, &line);
    build(&bench, "tool.so", "tool.c", &format!("-DHIDDEN -l:{SDK}"));
    let finding = bench.finding(&line, "lost-registration");
    assert_has(
        &finding["cause"],
        "tool.so was loaded by then, but does not export",
    );
    let unused = bench.clean(&doctor(&format!("{RUNTIMES} tool.so hipInit")));
    assert_has(&unused["warnings"], "does not export it");
    let named = bench.finding(
        &format!("doctor {PROFILED} -- ./script {RUNTIMES} hipInit"),
        "load-error",
    );
    assert_has(&named["cause"], "hides rocprofiler_configure");
}

#[test]
fn an_inherited_variable_starts_the_profiler_without_its_tool() {
    let bench = rocm("");
    let child =
        format!("./script {RUNTIMES} __hipRegisterFatBinary {SDK} tool.so start_profiling hipInit");
    let parent = format!("{SDK} tool.so start_profiling fork exec");
    let finding = bench.finding(&doctor(&format!("{parent} {child}")), "lost-registration");
    assert_has(&finding["cause"], "by __hipRegisterFatBinary");
    assert_has(
        &finding["cause"],
        "inherited ROCPROFILER_REGISTER_FORCE_LOAD, which process",
    );
    assert_has(&finding["cause"], "was refused (status 16)");
    bench.clean(&doctor(&format!(
        "{parent} env -u ROCPROFILER_REGISTER_FORCE_LOAD {child}"
    )));
}

#[test]
fn a_tool_that_is_loaded_after_the_profiler_started_is_never_asked() {
    let bench = rocm("");
    let forced = "ROCPROFILER_REGISTER_FORCE_LOAD=1";
    let line = doctor(&format!("{forced} {RUNTIMES} hipInit tool.so"));
    assert_has(
        &bench.finding(&line, "lost-registration")["summary"],
        "started without tool.so",
    );
    let alone = bench.clean(&doctor(&format!("{forced} {RUNTIMES} hipInit")));
    assert_has(&alone["warnings"], "no tool attached");
    let idle = bench.clean(&doctor(&format!("{RUNTIMES} hipInit tool.so")));
    assert_has(&idle["warnings"], "was never asked");
}

#[test]
fn a_tool_that_is_named_too_late_is_lost_unless_it_is_for_a_child() {
    let bench = rocm("");
    let late = format!("{RUNTIMES} hipInit ROCP_TOOL_LIBRARIES=./tool.so");
    let finding = bench.finding(&doctor(&late), "lost-registration");
    assert_has(
        &finding["cause"],
        "was set only after that by main in script",
    );
    quiet(
        &bench,
        &doctor(&format!("{late} fork exec ./script {RUNTIMES} hipInit")),
    );
}

#[test]
fn a_tool_or_profiler_that_fails_to_load_has_the_loaders_reason() {
    let bench = rocm("");
    let line = format!("doctor {PROFILED} -- ./script {RUNTIMES} hipInit");
    build(&bench, "libwriter.so", "tool.c", "-DON_LOAD");
    build(&bench, "tool.so", "tool.c", "-lwriter");
    quiet(&bench, &line);
    std::fs::remove_file(bench.path("libwriter.so")).unwrap();
    assert_has(
        &bench.finding(&line, "load-error")["cause"],
        "libwriter.so: cannot open",
    );
    std::fs::remove_file(bench.path(SDK)).unwrap();
    assert_has(&bench.finding(&line, "load-error")["summary"], SDK);
}

#[test]
fn only_what_attached_is_a_profiler() {
    let bench = rocm("");
    let run = bench.run(&doctor(&format!("{SDK} tool.so"))).exits(0);
    run.prints("no profiler attached, of the kinds that regtest knows");
    build(&bench, "tool.so", "tool.c", "-DDECLINES");
    let report = bench.clean(&format!("doctor {PROFILED} -- ./script {RUNTIMES} hipInit"));
    assert_eq!(profilers(&report), [SDK]);
    assert_has(&report["warnings"], "declined");
}

#[test]
fn a_tool_that_attaches_only_in_the_launcher_is_no_trace() {
    let bench = rocm("");
    let launcher = format!("./script {SDK} tool.so start_profiling");
    let dropped = format!("{launcher} exec /usr/bin/env -i ./script {RUNTIMES} hipInit");
    let run = bench.run(&format!("doctor -- {dropped}")).exits(0);
    assert_has(&run.stdout.replace('\n', " "), "so there is no trace");
    let hunted = bench.clean(&format!("hunt --trials 2 -- {dropped}"));
    assert_has(&hunted["notes"], "no runtime's table reached it");

    let kept = format!("{launcher} {RUNTIMES} hipInit");
    for command in ["doctor", "hunt --trials 2"] {
        let run = bench.run(&format!("{command} -- {kept}")).exits(0);
        assert!(!run.stdout.replace('\n', " ").contains("table reached"));
    }
}

#[test]
fn an_ending_that_skips_the_exit_handlers_gets_a_warning_if_there_is_a_trace_to_lose() {
    let bench = rocm("");
    let line = |script: &str| format!("doctor {PROFILED} -- ./script {RUNTIMES} {script}");
    for (script, words) in [
        ("hipInit _exit", "left by _exit"),
        ("hipInit exec true", "left by exec"),
        ("fork hipInit _exit", "a forked child of script used"),
    ] {
        assert_has(&bench.clean(&line(script))["warnings"], words);
    }
    for script in [
        "hipInit exit",
        "hipInit fork _exit",
        "hipInit fork exec true",
    ] {
        quiet(&bench, &line(script));
    }
    quiet(&bench, &doctor(&format!("{RUNTIMES} hipInit _exit")));
}

#[test]
fn a_library_that_failed_to_load_is_no_second_copy() {
    let bench = rocm("");
    bench.library(
        "other/libamdhip64.so.6",
        "stack/runtime.c",
        "-Drocprofiler_register_library_api_table=absent",
    );
    let report = quiet(&bench, &doctor("libamdhip64.so.6 other/libamdhip64.so.6"));
    assert_has(
        &entry(&report["events"], "kind", "failed-load")["detail"],
        "undefined symbol: absent",
    );
}

#[test]
fn the_timeline_is_in_the_json_and_the_trace() {
    let bench = rocm("");
    let script = format!("ROCP_TOOL_LIBRARIES=./tool.so {RUNTIMES} fork hipInit");
    let report = quiet(
        &bench,
        &format!("doctor --trace t.json -- ./script {script}"),
    );
    let mut kinds = column(&report["events"], "kind")
        .as_array()
        .unwrap()
        .clone();
    kinds.retain(|kind| kind != "load");
    let expected = "exec set-variable fork first-call register set-api-table attach exit exit";
    assert_eq!(kinds, Vec::from_iter(expected.split(' ')));
    let call = entry(&report["events"], "kind", "first-call");
    assert_eq!(
        [&call["name"], &call["detail"], &call["function"]],
        ["hip", "hipInit", "call"]
    );
    assert_ne!(call["pid"], report["events"][0]["pid"]);
    assert_has(&bench.read("t.json"), "hip registers");
}

#[test]
fn the_text_leads_with_the_conclusion_and_fits_a_terminal() {
    let bench = rocm("");
    let script = format!("./script {RUNTIMES} hipInit {SDK} tool.so start_profiling");
    let run = bench.run(&format!(
        "doctor --show-output -- sh -c 'printf \"a\\033b\\n\"; {script}'"
    ));
    let run = run.exits(1).prints("| a\\u{1b}b");
    assert!(
        run.stdout
            .split("\n\n")
            .nth(1)
            .unwrap()
            .starts_with("FAULT: lost-registration")
    );
    for line in run.stdout.lines() {
        assert!(line.chars().count() <= 80 || line.contains('/'), "{line}");
    }
}
