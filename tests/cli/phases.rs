//! GPU phases, on a HIP test double.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::support::*;

const SMALL: &str =
    "--launches 200 --matrix 300 --streams 8 --rounds 20 --dwell 2ms --elements 100003";

fn build_double(bench: &Bench, flags: &str) -> String {
    bench.library(
        "double.so",
        "hip_double.cpp",
        &format!("-std=c++17 -O1 -D__HIP_PLATFORM_AMD__ {flags}"),
    )
}

/// Compiling takes seconds, so the tests share one copy.
fn with_double() -> Bench {
    static DOUBLE: LazyLock<Vec<u8>> =
        LazyLock::new(|| std::fs::read(build_double(&Bench::new(), "")).unwrap());
    let bench = Bench::new();
    bench.write("double.so", &*DOUBLE);
    bench
}

fn line(settings: &str, options: &str) -> String {
    format!("{settings} --stack builtin --lib hip=double.so {SMALL} {options}")
}

fn verdicts(report: &Value) -> Value {
    column(&report["phases"], "verdict")
}

#[test]
fn without_a_gpu_phases_are_skipped_and_the_status_says_so() {
    let report = Bench::new().json("--stack builtin --phase all", 77);
    assert_eq!(
        (&report["verdict"], verdicts(&report)),
        (&json!("skipped"), json!(vec!["skipped"; 4]))
    );
    assert_has(&report["phases"][0]["summary"], "stand-in");
}

#[test]
#[ignore = "needs Debian's HIP headers"]
fn debian_all_phases_pass_and_free_what_they_took() {
    let bench = with_double();
    for (settings, memory) in [
        ("", "managed memory"),
        ("DOUBLE_MANAGED=0", "pinned memory"),
    ] {
        let run = bench
            .run(&line(settings, "--phase all --wait-limit 10s --json"))
            .exits(0)
            .complains(memory);
        assert_eq!(
            verdicts(&run.json()),
            json!(["clean", "observed", "clean", "clean"])
        );
        assert_eq!(entry(&run.json()["witness"], "role", "roctx")["calls"], 4);
        assert!(!run.stderr.contains("LEAK"));
    }
}

#[test]
#[ignore = "needs Debian's HIP headers"]
fn debian_the_probe_sees_every_launch_of_a_storm() {
    let bench = with_double();
    let figures = &bench.clean(&line(
        "",
        "7 --phase storm --launches 50000 --matrix 4 --spread",
    ))["phases"][0]["figures"];
    assert_eq!(
        [
            &figures["probe_saw"],
            &figures["ran"]["square"],
            &figures["threads"]
        ],
        [150_000, 50_000, 7]
    );
    assert_has(
        &bench.finding(&line("DOUBLE_UNTRACED=1", "--phase storm"), "lost-call")["summary"],
        "400 of 600",
    );
}

#[test]
#[ignore = "needs Debian's HIP headers"]
fn debian_each_kind_of_serialisation_is_told_apart() {
    let bench = with_double();
    // A wait that must finish gets a long limit, and one that must time out a short one.
    let cases = [
        ("none", "multistream --expect concurrent", None),
        (
            "none",
            "multistream --expect serialized",
            Some("wrong-result"),
        ),
        ("device", "multistream --expect serialized", None),
        (
            "device",
            "multistream --expect concurrent",
            Some("wrong-result"),
        ),
        (
            "device",
            "handshake --expect serialized --wait-limit 10s",
            None,
        ),
        ("process", "handshake --wait-limit 100ms", Some("hang")),
        (
            "none",
            "handshake --devices 0,0 --expect concurrent --wait-limit 10s",
            None,
        ),
        (
            "none",
            "handshake --devices 0,0 --expect serialized --wait-limit 10s",
            Some("wrong-result"),
        ),
        (
            "device",
            "handshake --devices 0,0 --expect serialized --wait-limit 100ms",
            None,
        ),
        (
            "device",
            "handshake --devices 0,0 --expect concurrent --wait-limit 100ms",
            Some("hang"),
        ),
    ];
    for (serialise, options, fault) in cases {
        let line = line(
            &format!("DOUBLE_SERIALIZE={serialise}"),
            &format!("--phase {options}"),
        );
        match fault {
            Some(kind) => drop(bench.finding(&line, kind)),
            None => assert_eq!(verdicts(&bench.clean(&line)), json!(["clean"])),
        }
    }
}

#[test]
#[ignore = "needs Debian's HIP headers"]
fn debian_wrong_results_and_failing_calls_are_faults() {
    let bench = with_double();
    let wrong = [
        ("square", "storm", "square of 5"),
        ("tock", "storm", "ran 0 times"),
        ("overlap", "multistream", "a sum"),
        ("grid_sum", "cooperative", "the sum is"),
    ];
    for (kernel, phase, summary) in wrong {
        assert_has(
            &bench.finding(
                &line(
                    &format!("DOUBLE_WRONG={kernel}"),
                    &format!("--phase {phase}"),
                ),
                "wrong-result",
            )["summary"],
            summary,
        );
    }
    for call in [
        "hipGetDeviceCount",
        "hipMalloc",
        "hipMemcpy",
        "hipModuleLaunchKernel",
        "hipStreamSynchronize",
        "hipStreamDestroy",
        "hipFree",
        "hipModuleUnload",
    ] {
        let finding = bench.finding(
            &line(&format!("DOUBLE_FAIL={call}"), "--phase storm"),
            "wrong-result",
        );
        assert_has(
            &finding["summary"],
            &format!("{call} returned 719 (hipErrorLaunchFailure)"),
        );
    }
    bench
        .run(&line("DOUBLE_FAIL=hiprtcCompileProgram", "--phase storm"))
        .refuses("the log");
}

#[test]
#[ignore = "needs Debian's HIP headers"]
fn debian_what_the_machine_lacks_is_skipped_with_the_reason() {
    let bench = with_double();
    let cases = [
        ("DEVICES=0", "storm", "no device"),
        ("DEVICES=1", "handshake", "no device 1"),
        ("COOPERATIVE=0", "cooperative", "no cooperative"),
        ("MEMORY=9999", "cooperative", "--elements"),
    ];
    for (setting, phase, reason) in cases {
        assert_has(
            &bench.json(
                &line(&format!("DOUBLE_{setting}"), &format!("--phase {phase}")),
                77,
            )["phases"][0]["summary"],
            reason,
        );
    }
    bench
        .run(&line("DOUBLE_DEVICES=1", "--phase storm,handshake"))
        .exits(0)
        .prints("skipped handshake");
}

#[test]
#[ignore = "needs Debian's HIP headers"]
fn debian_the_watchdog_tells_slow_from_stuck() {
    let bench = with_double();
    bench.clean(&line(
        "DOUBLE_SLOW_US=5000",
        "--phase storm --matrix 4 --timeout 2s",
    ));
    assert_has(
        &bench.finding(
            &line("DOUBLE_STUCK=square", "--phase storm --timeout 2s"),
            "hang",
        )["summary"],
        "storm phase",
    );
}

#[test]
#[ignore = "needs Debian's HIP headers"]
fn debian_the_queue_fills_unless_it_is_limited() {
    let bench = with_double();
    for (options, depth) in [("", 400), ("--in-flight 7", 7)] {
        let run = bench.run(&line("", &format!("--phase storm {options}")));
        run.exits(0)
            .complains(&format!("at most {depth} launches between two waits"));
    }
    let stuck = line("DOUBLE_STUCK=tock", "--phase storm --timeout 2s");
    assert_has(&bench.finding(&stuck, "hang")["summary"], "storm phase");
    let gave_up = line("DOUBLE_WRONG=grid_sync", "--phase cooperative");
    assert_has(
        &bench.finding(&gave_up, "hang")["summary"],
        "grid-wide sync",
    );
}

/// With the wrong rate, the wait would take 4 or 100 times as long, and the watchdog would end it.
fn assert_waits_keep_time(bench: &Bench) {
    let handshake =
        "--phase handshake --devices 0,0 --expect serialized --wait-limit 1s --timeout 3s";
    for clock in [
        "DOUBLE_CLOCK_KHZ=1000",
        "DOUBLE_ARCH=gfx908",
        "DOUBLE_ARCH=gfx942",
    ] {
        let report = bench.clean(&line(
            &format!("DOUBLE_SERIALIZE=device {clock}"),
            handshake,
        ));
        assert!(report["phases"][0]["figures"]["ns"].as_u64() >= Some(1_000_000_000));
    }
}

#[test]
#[ignore = "needs Debian's HIP headers"]
fn debian_waits_go_by_the_devices_own_clock() {
    assert_waits_keep_time(&with_double());
}

#[test]
#[ignore = "needs Debian's HIP headers, and newer ones from PyPI"]
fn debian_pypi_the_bindings_agree_with_the_newest_headers() {
    let bench = Bench::new();
    build_double(&bench, &format!("-I{}", package("hip-headers")));
    bench.clean(&line("", "--phase all --wait-limit 10s"));
    assert_waits_keep_time(&bench);
}

#[test]
#[ignore = "needs Debian's HIP headers"]
fn debian_hiprtc_is_found_beside_hip_without_a_version() {
    let bench = with_double();
    std::fs::rename(bench.path("double.so"), bench.path("libhiprtc.so")).unwrap();
    build_double(&bench, "-DhiprtcCreateProgram=hidden");
    bench.clean(&line("", "--phase storm"));
    std::fs::remove_file(bench.path("libhiprtc.so")).unwrap();
    bench.run(&line("", "--phase storm")).refuses("hiprtc");
}

fn real_hiprtc_compiles(link: &str, architectures: &[&str]) {
    let bench = Bench::new();
    build_double(
        &bench,
        &format!("-DREAL_HIPRTC -Wl,-Bsymbolic,--no-as-needed {link}"),
    );
    for architecture in architectures {
        bench.clean(&line(
            &format!("DOUBLE_ARCH={architecture}"),
            "--phase all --timeout 2min --wait-limit 10s",
        ));
    }
}

#[test]
#[ignore = "needs Debian's HIP"]
fn debian_hiprtc_compiles_the_kernels() {
    real_hiprtc_compiles("-l:libamdhip64.so.5", &["gfx90a", "gfx1030"]);
}

#[test]
#[ignore = "needs Debian's HIP headers and conda-forge's HIP"]
fn debian_conda_hiprtc_compiles_the_kernels_for_newer_gpus() {
    let folder = package("rocm-6.3.3/lib");
    real_hiprtc_compiles(
        &format!("{folder}/libhiprtc.so.6 -Wl,-rpath,{folder}"),
        &["gfx908", "gfx90a", "gfx1030", "gfx942", "gfx1100"],
    );
}

#[test]
#[ignore = "needs Debian's clang-16"]
fn debian_the_ptx_is_current() {
    Bench::new()
        .shell(&format!(
            "'{ROOT}/scripts/ptx' new.ptx && diff new.ptx '{ROOT}/kernels/kernels.ptx'"
        ))
        .exits(0);
}
