//! Crashes that the start-up explains, and those that it does not.

use super::*;

const LOCAL_HIP: &str = "librocprofiler-register.so.0 local:libamdhip64.so.6 hipInit";

/// `doctor` and `hunt` must agree on it.
fn cause_of_crash(bench: &Bench, variable: &str, script: &str) -> Value {
    let [seen, hunted] = ["doctor", "hunt --trials 4"].map(|command| {
        let line = format!("{command} {PROFILED} --env {variable} -- ./script {script}");
        bench.finding(&line, "crash")["cause"].clone()
    });
    assert_eq!(seen, hunted);
    seen
}

#[test]
fn a_crash_at_the_table_of_an_unloaded_runtime_names_the_unloading() {
    let bench = rocm("");
    let cause = cause_of_crash(&bench, "SDK_READS_AT_EXIT=1", &format!("{LOCAL_HIP} close"));
    assert_has(&cause, "main then unloaded libamdhip64.so.6");
    assert_has(&cause, "where that copy of the library was");
    let kept = format!("doctor {PROFILED} --env SDK_READS_AT_EXIT=1 -- ./script {LOCAL_HIP}");
    quiet(&bench, &kept);
}

#[test]
fn a_profiler_that_dies_of_a_reloaded_runtimes_table_is_explained() {
    let bench = rocm("");
    let reloaded = format!("{LOCAL_HIP} close local:libamdhip64.so.6 hipInit");
    let cause = cause_of_crash(&bench, "SDK_TABLES=1", &reloaded);
    assert_has(&cause, "main then unloaded libamdhip64.so.6");
    assert_has(&cause, "while librocprofiler-sdk.so took the table");
}

#[test]
fn an_unloading_is_not_blamed_for_a_crash_elsewhere() {
    let bench = rocm("");
    for next in ["librocprofiler-sdk-roctx.so.1 roctxRangePushA", "abort"] {
        let script = format!("{LOCAL_HIP} close {next}");
        assert_eq!(cause_of_crash(&bench, "SDK_TABLES=1", &script), json!(null));
    }
}

#[test]
fn a_runtime_that_the_profiler_re_enters_names_the_caller() {
    let bench = rocm("");
    let flags = "-O0 -DSTATIC_GUARD -l:librocprofiler-register.so.0";
    build(&bench, "libamdhip64.so.6", "runtime.c", flags);
    let script = "libamdhip64.so.6 hipInit";
    let cause = cause_of_crash(&bench, "SDK_CALLS=hipInit", script);
    assert_has(&cause, "in librocprofiler-sdk.so called it again");
    assert_eq!(cause_of_crash(&bench, "SDK_TABLES=0", script), json!(null));
}
