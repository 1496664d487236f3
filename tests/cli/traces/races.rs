//! Races under a profiler that has the probe's place.

use super::*;

const STACK: &str = "--lib hip=libamdhip64.so.6 --lib roctx=librocprofiler-sdk-roctx.so.1";
const LAUNCHED: &str = "LD_PRELOAD=./librocprofiler-sdk.so:./tool.so";

#[test]
fn a_plain_run_catches_a_refusal() {
    let line = format!("{LAUNCHED} SDK_DELAY_US=1000000 8 --crossed {STACK}");
    let finding = rocm("").finding(&line, "lost-registration");
    assert_has(&finding["cause"], "was under way on thread-");
    let report = rocm("-DWAITS").clean(&line);
    assert_eq!(
        column(&report["witness"], "handed_to"),
        json!(vec!["your profiler"; 2])
    );
    assert_eq!(
        column(&report["witness"], "witnessed"),
        json!([false, false])
    );
}

#[test]
fn a_hunt_forces_it_and_names_the_profiler_where_it_is_clean() {
    let line = format!("hunt 2 --time 3min --preload librocprofiler-sdk.so --tool tool.so {STACK}");
    let bench = rocm("");
    let finding = bench.finding(&line, "lost-registration");
    assert_has(&finding["cause"], "was refused (code 2) because");
    bench.assert_replays(&finding);
    let report = rocm("-DWAITS").clean(&format!("{line} --trials 40"));
    assert_eq!(report["witness"][0]["handed_to"], "librocprofiler-sdk.so");
}

#[test]
fn a_hunt_has_the_note_on_overlapping_registrations() {
    let bench = rocm("-DCARELESS");
    let line = "hunt --trials 30 --stack builtin";
    let careless = bench.clean(&format!(
        "{line} --lib register=librocprofiler-register.so.0"
    ));
    assert_has(&careless["notes"], "two registrations ran at once");
    assert_eq!(bench.clean(line)["notes"], json!([]));
}

#[test]
fn a_profiler_that_comes_with_a_plugin_outranks_the_probe() {
    let bench = rocm("");
    build(
        &bench,
        "plugin.so",
        "tool.c",
        "-l:libamdhip64.so.6 -l:librocprofiler-sdk.so",
    );
    bench.write(
        "s.toml",
        r#"
        format = 1
        library = [{ name = "plugin", path = "plugin.so" }, { name = "hip", role = "hip", path = "libamdhip64.so.6" }]
        group = [{ step = [{ library = "hip", call = "hipInit", args = [0] }] }]
        "#,
    );
    for command in ["", "hunt --trials 20"] {
        let report = bench.clean(&format!("{command} --scenario s.toml"));
        assert!(report["witness"][0]["handed_to"].is_string(), "{report:#}");
    }
}

#[test]
fn a_table_that_register_sends_again_is_no_double_registration() {
    let bench = rocm("-DRESENDS");
    bench.write(
        "s.toml",
        r#"
        format = 1
        library = [
            { name = "register", role = "register", path = "librocprofiler-register.so.0" },
            { name = "hip", role = "hip", builtin = true },
        ]
        [[group]]
        step = [
            { library = "hip", call = "hipInit", args = [0] },
            { library = "register", call = "rocprofiler_register_invoke_all_registrations" },
        ]
        "#,
    );
    let run = bench
        .run("1 --scenario s.toml")
        .exits(0)
        .prints("2 registrations");
    run.prints("stand-ins for hip, so only the other libraries were tested");
}

#[test]
fn a_tool_loads_where_the_sdk_has_only_a_versioned_name() {
    let bench = rocm("");
    std::fs::remove_file(bench.path("librocprofiler-sdk.so")).unwrap();
    let line = format!("--tool tool.so {STACK}");
    bench.run(&line).refuses("librocprofiler-sdk.so");
    build(&bench, "librocprofiler-sdk.so.1", "sdk.c", "");
    bench.clean(&line);
}

#[test]
fn an_on_load_tool_goes_to_hsa() {
    let bench = scripted();
    build(&bench, "libhsa-runtime64.so.1", "drivers.c", "-DHSA");
    build(&bench, "old.so", "tool.c", "-DON_LOAD");
    let line = "--tool old.so --lib hsa=libhsa-runtime64.so.1";
    bench.clean(line);
    assert_eq!(
        profilers(&quiet(&bench, &format!("doctor {line}"))),
        ["old.so"]
    );
    bench
        .run("--tool old.so --stack builtin")
        .refuses("HSA opens such a tool only with a GPU");
    assert!(profilers(&quiet(&bench, "doctor -- ./script old.so OnLoad")).is_empty());
}

#[test]
fn under_an_sdk_nothing_of_ours_is_a_broken_link() {
    let bench = Bench::new();
    bench.library("sdk.so", "profilers.c", "-DSDK");
    bench.library("tool.so", "profilers.c", "-DTOOL");
    let run = bench
        .run("--stack builtin --preload sdk.so --tool tool.so")
        .exits(0);
    assert!(!run.stdout.contains("broken symbolic link"), "{run:?}");
    run.prints("builtin:hip").prints("calls through the table");
}

#[test]
fn a_constructor_registers_a_fat_binary() {
    let bench = Bench::new();
    let report = bench.clean("--during constructor --stack builtin");
    assert_eq!(report["steps"][0]["name"], "__hipRegisterFatBinary");
    let line = "hunt --during constructor --fault refused-overlap --only hip --time 3min";
    assert_has(
        &bench.finding(line, "lost-registration")["cause"],
        "hip_compiler",
    );
}

#[test]
fn an_order_of_the_calls_that_loses_a_table_on_one_thread_is_not_left_out() {
    let line = format!(
        "hunt 2 --trials 10 --strategy lockstep --strategy crossed --open-mode global \
         --env SDK_STARTS_HIP=1 --preload librocprofiler-sdk.so --tool tool.so {STACK}"
    );
    let report = rocm("").json(&line, 1);
    assert_eq!(report["findings"][0]["kind"], "lost-registration");
    assert_eq!(report["coverage"]["dropped_orders"], json!([]));
}
