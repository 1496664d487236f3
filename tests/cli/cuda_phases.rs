//! Witnessing GPU work through CUPTI, on a CUDA test double.

use serde_json::json;

use crate::support::*;

fn with_doubles() -> Bench {
    let bench = Bench::new();
    let driver = bench.library(
        "lib/libcuda.so.1",
        "cuda_double.c",
        "-Wl,-soname,libcuda.so.1",
    );
    let linked = format!("-Wl,--no-as-needed {driver}");
    bench.library(
        "lib/libcupti.so.13",
        "cuda_double.c",
        &format!("-DCUPTI {linked}"),
    );
    std::os::unix::fs::symlink(driver, bench.path("lib/libcudart.so.13")).unwrap();
    bench
}

fn line(bench: &Bench, settings: &str, options: &str) -> String {
    let toolkit = bench.path("").display().to_string();
    format!("{settings} CUDA_HOME={toolkit} --stack cuda --launches 3000 --matrix 4 {options}")
}

#[test]
fn every_launch_has_a_record_or_is_lost() {
    let bench = with_doubles();
    let storm = |settings: &str| line(&bench, settings, "--only cuda --phase storm");
    let figures = &bench.clean(&storm(""))["phases"][0]["figures"];
    assert_eq!(
        [&figures["cupti_records"], &figures["cupti_dropped"]],
        [9000, 0]
    );
    let lost = bench.finding(&storm("DOUBLE_LOSE=1000"), "lost-call");
    assert_has(
        &lost["summary"],
        "recorded 8991 of 9000 launches, and says that it dropped 9",
    );
    bench.finding(&storm("DOUBLE_REPEAT=1000"), "wrong-result");
}

#[test]
fn a_kernel_inside_a_span_has_exactly_one_record() {
    let bench = with_doubles();
    let spans = |settings: &str| line(&bench, settings, "--only cuda --phase spans");
    let phase = &bench.clean(&spans(""))["phases"][0];
    assert!(
        phase["verdict"] == "clean" && phase["figures"]["inside"].as_u64() > Some(0),
        "{phase}"
    );
    assert_has(
        &bench.finding(&spans("DOUBLE_LOSE=2"), "lost-call")["summary"],
        "have no record",
    );
    assert_has(
        &bench.finding(&spans("DOUBLE_REPEAT=2"), "wrong-result")["summary"],
        "more than one",
    );
}

#[test]
fn work_that_cupti_cannot_witness_says_why() {
    let bench = with_doubles();
    let check = |settings: &str, reason: &str| {
        let report = bench.clean(&line(&bench, settings, "--only cuda --phase storm,spans"));
        assert_has(
            &report["phases"][0]["summary"],
            &format!("not witnessed: {reason}"),
        );
        assert_has(&report["phases"][0]["unwitnessed"], reason);
        assert_eq!(
            column(&report["phases"], "verdict"),
            json!(["clean", "skipped"])
        );
    };
    check("DOUBLE_SUBSCRIBED=1", "another tool has CUPTI");
    check("CUDA_INJECTION64_PATH=tool.so", "another tool has CUPTI");
    bench.write("lib/libcupti.so.13", "");
    check("", "cannot");
}

#[test]
fn the_further_roles_race_only_when_named() {
    let bench = with_doubles();
    let steps = |options: &str| column(&bench.clean(&line(&bench, "", options))["steps"], "name");
    assert_eq!(steps("--only cuda --phase storm"), json!(["cuInit"]));
    assert_eq!(
        steps("--only cuda,cudart,cupti --phase storm,spans"),
        json!([
            "cuInit",
            "cudaFree",
            "cuptiSubscribe",
            "cuptiActivityEnable"
        ])
    );
}

#[test]
fn a_race_of_the_further_roles_says_what_it_did_not_test() {
    let bench = with_doubles();
    let notes = |settings: &str| {
        bench.clean(&line(&bench, settings, "--only cuda,cupti --phase storm"))["notes"].to_string()
    };
    assert!(notes("DOUBLE_SUBSCRIBED=1").contains("no thread subscribed"));
    assert!(!notes("").contains("no thread subscribed"));

    bench.write("m.c", "int cuptiSubscribe() { return 0; } int cuptiActivityEnable() { return 0; } int cudaFree() { return 35; }");
    bench.shell("cc -shared -fPIC m.c -o m.so").exits(0);
    assert_has(
        &bench.finding("--only cupti --lib cupti=m.so", "wrong-result")["summary"],
        "only one subscriber",
    );
    assert_has(
        &bench.clean("--only cudart --lib cudart=m.so")["notes"],
        "older than",
    );
}

#[test]
fn a_busy_device_is_skipped() {
    let bench = with_doubles();
    let report = bench.json(
        &line(&bench, "DOUBLE_RETAIN=46", "--only cuda --phase storm"),
        77,
    );
    assert_has(&report["phases"][0]["summary"], "busy");
}

#[test]
fn the_stub_driver_is_no_fault() {
    let bench = with_doubles();
    let report = bench.json(
        &line(&bench, "DOUBLE_INIT=34", "--only cuda --phase storm"),
        77,
    );
    assert_has(&report["notes"], "stub");
    bench.finding(
        &line(&bench, "DOUBLE_INIT=999", "--only cuda --phase storm"),
        "wrong-result",
    );
}

#[test]
#[ignore = "needs CUPTI from PyPI"]
fn pypi_the_real_cupti_is_found_and_has_no_device() {
    let site = package("cupti-12.9.79");
    let report = Bench::new().clean(&format!("PYTHONPATH={site} 1 --only cupti"));
    assert_eq!(
        column(&report["steps"], "name"),
        json!(["cuptiSubscribe", "cuptiActivityEnable"])
    );
}
