//! Tools that attach, and record nothing all the same.

use super::*;

const HIP_CALLS: u32 = 5;
const RANGES: u32 = 7;

fn bench_with_tool() -> Bench {
    let bench = rocm("");
    build(&bench, "tool.so", "context_tool.c", "");
    bench
}

fn doctor(does: &str, kind: u32, command: &str) -> String {
    format!("TOOL_DOES={does} TOOL_KIND={kind} doctor {PROFILED} -- {command}")
}

#[test]
fn each_way_to_hear_nothing_is_named_and_the_last_line_says_so() {
    let bench = bench_with_tool();
    let script = format!("./script {RUNTIMES} hipInit");
    for (does, kind, script, why) in [
        (
            "fail",
            HIP_CALLS,
            &script,
            "its initialize failed (status -1)",
        ),
        ("nothing", HIP_CALLS, &script, "was never started"),
        ("idle", HIP_CALLS, &script, "it made no context"),
        ("start,pause", HIP_CALLS, &script, "never resumed"),
        (
            "start",
            RANGES,
            &script,
            "it asked for calls of ROCTx, and the program used only HIP",
        ),
        (
            "start,pause",
            RANGES,
            &format!("{script} roctxRangePushA"),
            "never resumed",
        ),
    ] {
        let run = bench.run(&doctor(does, kind, script)).exits(0).prints(why);
        run.prints("; tool.so records nothing");
    }
}

#[test]
fn a_tool_that_may_hear_something_gets_no_warning() {
    let bench = bench_with_tool();
    let script = format!("./script {RUNTIMES} hipInit");
    quiet(&bench, &doctor("start", HIP_CALLS, &script));
    quiet(
        &bench,
        &doctor(
            "start,pause",
            RANGES,
            &format!("{script} local:./tool.so resume roctxRangePushA"),
        ),
    );
    // A kind that a later SDK has added.
    quiet(&bench, &doctor("start", 200, &script));
    let half = bench.clean(&doctor("start,fail", HIP_CALLS, &script));
    assert_has(&half["warnings"], "only half set up");
    assert!(!half["warnings"].to_string().contains("records nothing"));
}

#[test]
fn two_processes_that_write_one_file_are_named() {
    let bench = bench_with_tool();
    let twice = format!("sh -c './script {RUNTIMES} hipInit; ./script {RUNTIMES} hipInit'");
    let line = doctor("start,write", HIP_CALLS, &twice);
    let shared = bench.clean(&format!("TOOL_FILE=trace.csv {line}"));
    assert_has(&shared["warnings"], "trace.csv anew in each of 2 processes");
    quiet(&bench, &format!("TOOL_FILE=trace-%d.csv {line}"));
    quiet(
        &bench,
        &format!(
            "TOOL_FILE=lock {}",
            doctor("start,write,blank", HIP_CALLS, &twice)
        ),
    );
}

#[test]
fn a_library_for_attaching_may_be_found_by_its_second_name() {
    let bench = rocm("");
    let line = format!("ROCP_TOOL_ATTACH=1 doctor -- ./script {RUNTIMES} hipInit");
    assert_has(&bench.clean(&line)["warnings"], "attaches later");
    build(
        &bench,
        "librocprofiler-sdk-attach.so.1",
        "clashes.c",
        "-DPLUGIN",
    );
    quiet(&bench, &line);
}

#[test]
fn of_an_unknown_profiler_nothing_is_claimed_but_that_its_exit_handlers_were_skipped() {
    let bench = scripted();
    build(&bench, "libsampler.so", "clashes.c", "-DPLUGIN");
    let line = "doctor --preload ./libsampler.so -- ./script";
    assert_has(
        &quiet(&bench, line)["notes"],
        "does not know the preloaded libsampler.so",
    );
    assert!(!bench.run(line).exits(0).stdout.contains("no trace"));
    let cut_short = bench.clean(&format!("{line} _exit"));
    assert_has(
        &cut_short["warnings"],
        "exit handlers of the preloaded libsampler.so",
    );
}
