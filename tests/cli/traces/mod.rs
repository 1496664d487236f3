//! Hand-overs to any profiler, and why a trace is empty.

mod clashes;
mod contexts;
mod crashes;
mod doctor;
mod fixes;
mod nvidia;
mod races;
mod refusals;
mod settings;

use serde_json::{Value, json};

use crate::support::*;

const RUNTIMES: &str = "libamdhip64.so.6 librocprofiler-sdk-roctx.so.1";
const PROFILED: &str = "--env ROCP_TOOL_LIBRARIES=./tool.so";

fn build(bench: &Bench, name: &str, source: &str, flags: &str) -> String {
    let link = format!("-Wl,-soname,{name},-rpath,'$ORIGIN',--no-as-needed -L.");
    bench.library(
        name,
        &format!("stack/{source}"),
        &format!("-g {link} {flags}"),
    )
}

/// A model of ROCm's stack whose register has these flags, a tool, and `script` to drive them.
pub fn rocm(register: &str) -> Bench {
    const LINKED: &str = "-l:librocprofiler-register.so.0";
    let bench = scripted();
    build(
        &bench,
        "librocprofiler-register.so.0",
        "register.c",
        register,
    );
    build(&bench, "librocprofiler-sdk.so", "sdk.c", "");
    build(&bench, "libamdhip64.so.6", "runtime.c", LINKED);
    build(
        &bench,
        "librocprofiler-sdk-roctx.so.1",
        "runtime.c",
        &format!("-DROCTX {LINKED}"),
    );
    build(&bench, "tool.so", "tool.c", "");
    bench
}

fn scripted() -> Bench {
    let bench = Bench::new();
    bench.program("script", "stack/script.c", "-Wl,-rpath,'$ORIGIN'");
    bench
}

/// The file names of the profilers that attached.
fn profilers(report: &Value) -> Vec<&str> {
    let paths = report["profilers"].as_array().unwrap().iter();
    paths
        .map(|path| text(path).rsplit('/').next().unwrap())
        .collect()
}

/// A report with neither a finding nor a warning.
#[track_caller]
fn quiet(bench: &Bench, line: &str) -> Value {
    let report = bench.clean(line);
    assert_eq!(report["warnings"], json!([]));
    report
}
