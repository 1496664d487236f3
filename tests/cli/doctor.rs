//! `regtest doctor`.

use serde_json::json;

use crate::support::*;

/// Builds a program that runs `code`, a C expression.
fn program(bench: &Bench, code: &str, link: &str) {
    bench.program(
        "app",
        "ordered.c",
        &format!("-include unistd.h '-DJUDGE={code}' -Wl,--no-as-needed {link}"),
    );
}

fn hsa(bench: &Bench, folder: &str) -> String {
    bench.library(
        &format!("{folder}/libhsa-runtime64.so.1"),
        "runtimes.c",
        "-DHSA -DFIRST=0 -DLATER=0 -Wl,-soname,libhsa-runtime64.so.1",
    )
}

#[test]
fn two_live_copies_are_a_fault_and_one_after_the_other_is_not() {
    let bench = Bench::new();
    let (first, second) = (hsa(&bench, "one"), hsa(&bench, "two"));
    program(
        &bench,
        &format!(r#"!dlopen("{second}", RTLD_NOW)"#),
        &format!("{first} -Wl,-rpath,'$ORIGIN/one'"),
    );
    let finding = bench.finding("doctor -- env -i sh -c './app; true'", "duplicate-library");
    assert_has(
        &finding["summary"],
        &format!("{first} (needed by app) and {second} (opened by app)"),
    );

    program(
        &bench,
        &format!(r#"dlclose(dlopen("{first}", RTLD_NOW)) || !dlopen("{second}", RTLD_NOW)"#),
        "",
    );
    assert_eq!(
        column(
            &bench.clean("doctor -- ./app")["processes"][0]["libraries"],
            "unloaded"
        ),
        json!([true, false])
    );
}

#[test]
fn it_still_reports_when_the_command_crashes_hangs_or_cannot_load() {
    let bench = Bench::new();
    let library = hsa(&bench, "one");
    for (code, kind) in [("*(volatile int *)8", "crash"), ("pause()", "hang")] {
        program(&bench, code, "");
        let report = bench.json(&format!("doctor --preload {library} -- ./app"), 1);
        assert_eq!(
            (
                &report["findings"][0]["kind"],
                &report["libraries"][0]["path"]
            ),
            (&json!(kind), &json!(library))
        );
        assert_eq!(
            report["processes"][0]["libraries"][0]["loaded_by"],
            "LD_PRELOAD"
        );
    }
    program(
        &bench,
        "0",
        &bench.library("gone.so", "runtimes.c", "-Wl,-soname,libgone.so"),
    );
    bench.finding("doctor -- ./app", "load-error");
}

#[test]
fn it_says_who_can_register_and_which_profiler_was_picked_up() {
    let bench = Bench::new();
    let (sdk, tool) = (
        bench.library("librocprofiler-sdk.so", "profilers.c", "-DSDK"),
        bench.library("tool.so", "profilers.c", "-DTOOL"),
    );
    hsa(&bench, "one");
    let report = bench.clean(
        "doctor --stack builtin --lib hsa=one/libhsa-runtime64.so.1 --preload librocprofiler-sdk.so --tool tool.so",
    );
    let libraries = &report["processes"][0]["libraries"];
    assert_eq!(
        [
            &entry(libraries, "role", "hip")["can_register"],
            &entry(libraries, "role", "hsa")["can_register"]
        ],
        [true, false]
    );
    assert_eq!(report["profilers"], json!([sdk, tool]));
    assert_has(&report["warnings"], "rocprofiler-sdk cannot trace it");
}

#[test]
fn silent_settings_get_a_warning_and_other_variables_stay_private() {
    let bench = Bench::new();
    let legacy = bench.library("libroctx64.so.4", "runtimes.c", "-DLEGACY_ROCTX");
    let sdk = bench.library(
        "librocprofiler-sdk-roctx.so.1",
        "runtimes.c",
        "-DLEGACY_ROCTX",
    );
    let warnings =
        |settings: &str| bench.clean(&format!("doctor {settings} -- true"))["warnings"].clone();
    assert_has(
        &warnings("--env ROCP_TOOL_LIBRARIES=a.so:b.so"),
        "drops b.so",
    );
    assert!(
        !warnings("--env ROCP_TOOL_LIBRARIES=a.so:b.so:")
            .to_string()
            .contains("drops")
    );
    assert_has(
        &warnings("--env ROCPROFILER_REGISTER_LIBRARY=old.so"),
        "inherited",
    );
    assert_has(
        &warnings("--env ROCPROFILER_REGISTER_ENABLED=off"),
        "ENABLED=off",
    );
    assert_has(
        &warnings(&format!("--preload {legacy} --preload {sdk}")),
        "shadows",
    );
    assert_eq!(
        warnings(&format!("--preload {sdk} --preload {legacy}")),
        json!([])
    );
    assert!(
        !bench
            .run("MY_TOKEN=secret ROCM_PATH=/r doctor -- true")
            .exits(0)
            .prints("ROCM_PATH=/r")
            .stdout
            .contains("secret")
    );
}
