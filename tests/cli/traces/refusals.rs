//! Registrations in a command that register refuses, or gets twice.

use super::*;

const CROSSED: &str = "'hipInit&roctxRangePushA'";
const SLOW: &str = "--env SDK_DELAY_US=1500000";

#[test]
fn an_overlap_is_a_fault_only_under_a_profiler_and_a_register_that_refuses() {
    let line = format!("doctor {PROFILED} {SLOW} -- env ./script {RUNTIMES} {CROSSED}");
    let finding = rocm("").finding(&line, "lost-registration");
    assert_has(&finding["cause"], "was refused (code 2) because");
    assert_has(&finding["cause"], "was under way on main");
    let report = quiet(&rocm("-DWAITS"), &line);
    assert_eq!(profilers(&report), ["librocprofiler-sdk.so", "tool.so"]);
    assert_eq!(report["notes"], json!([]));
    assert_has(
        &quiet(&rocm("-DCARELESS"), &line)["notes"],
        "two registrations ran at once",
    );
}

#[test]
fn a_re_entry_is_told_from_an_overlap() {
    let line =
        format!("doctor {PROFILED} --env SDK_CALLS=hipInit -- ./script {RUNTIMES} roctxRangePushA");
    let finding = rocm("").finding(&line, "lost-registration");
    assert_has(
        &finding["cause"],
        "HIP's registration on main was refused (code 2) as a re-entry",
    );
    assert_has(&finding["cause"], "in librocprofiler-sdk.so");
}

#[test]
fn a_hunt_forces_the_overlap_in_a_command_and_replays_it() {
    let hunt = "hunt --strategy hold --time 3min";
    let command = format!("-- env ./script {RUNTIMES} {CROSSED}");
    let bench = rocm("");
    let finding = bench.finding(&format!("{hunt} {PROFILED} {command}"), "lost-registration");
    assert_has(&finding["cause"], "was refused (code 2) because");
    bench.assert_replays(&finding);
    let unprofiled = bench.clean(&format!("{hunt} --trials 30 {command}"));
    assert_has(&unprofiled["notes"], "no profiler attached");
    rocm("-DWAITS").clean(&format!("{hunt} --trials 30 {PROFILED} {command}"));
}

#[test]
fn a_table_that_is_offered_twice_is_a_fault_unless_its_library_was_reloaded() {
    let bench = rocm("-DWAITS");
    let reloaded = "librocprofiler-register.so.0 local:libamdhip64.so.6 hipInit close local:libamdhip64.so.6 hipInit";
    quiet(&bench, &format!("doctor {PROFILED} -- ./script {reloaded}"));
    let line = format!("doctor {PROFILED} {SLOW} -- ./script {RUNTIMES} 'hipInit&hipInit'");
    quiet(&bench, &line);
    build(
        &bench,
        "libamdhip64.so.6",
        "runtime.c",
        "-DUNGUARDED -l:librocprofiler-register.so.0",
    );
    assert_has(
        &bench.finding(&line, "double-registration")["cause"],
        "and again on main",
    );
}

#[test]
fn a_plain_run_fails_when_the_legacy_roctx_takes_a_profilers_ranges() {
    let bench = rocm("");
    bench.library("libroctx64.so.4", "runtimes.c", "-DLEGACY_ROCTX");
    let race = |preloads: [&str; 2]| {
        let [first, second] = preloads;
        format!("2 --stack rocm --only roctx --preload {first} --preload {second}")
    };
    let [legacy, sdk] = ["./libroctx64.so.4", "./librocprofiler-sdk-roctx.so.1"];
    let shadowed = format!("{} {PROFILED}", race([legacy, sdk]));
    assert_has(
        &bench.finding(&shadowed, "lost-registration")["cause"],
        "went to the legacy libroctx64.so.4",
    );
    bench.clean(&format!("{} {PROFILED}", race([sdk, legacy])));
    bench.clean(&race([legacy, sdk]));
}

#[test]
fn orders_finds_the_legacy_roctx_in_front_of_the_sdks() {
    let bench = rocm("");
    bench.library("libroctx64.so.4", "runtimes.c", "-DLEGACY_ROCTX");
    let preloads = "--preload libroctx64.so.4 --preload librocprofiler-sdk-roctx.so.1";
    let profiled = format!("{PROFILED} -- ./script libamdhip64.so.6 hipInit roctxRangePushA");
    let report = bench.json(&format!("orders {preloads} {profiled}"), 1);
    assert_has(&report["rules"][0]["before"][0][0], "libroctx64");
    assert_has(
        &report["findings"][0]["cause"],
        "went to the legacy libroctx64.so.4",
    );
    bench.clean(&format!("orders {preloads} -- ./script roctxRangePushA"));
}
