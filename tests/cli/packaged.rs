//! Real libraries, as Debian, conda-forge and PyPI ship them. None of this needs a GPU.

use serde_json::json;

use crate::export::assert_exports;
use crate::support::*;

const DEBIAN_HIP: &str = "/usr/lib/x86_64-linux-gnu/libamdhip64.so.5";
const DEBIAN_HSA: &str = "/usr/lib/x86_64-linux-gnu/libhsa-runtime64.so.1";

#[test]
#[ignore = "needs Debian's ROCm"]
fn debian_rocm_is_found_and_raced() {
    let report = Bench::new().clean("8");
    assert_eq!(
        (&report["stack"], &report["stand_in"]),
        (&json!("rocm"), &json!(false))
    );
    assert_has(
        &entry(&report["libraries"], "role", "hip")["path"],
        "libamdhip64.so",
    );
    assert_eq!(entry(&report["steps"], "name", "hsa_init")["returned"], 8);
    assert_has(
        &entry(&report["witness"], "role", "hip")["reason"],
        "without rocprofiler-register",
    );
}

#[test]
#[ignore = "needs Debian's glog"]
fn debian_a_fatal_log_message_is_named_after_its_writer() {
    let bench = Bench::new();
    bench.library("checks.so", "failed_checks.cpp", "-lglog");
    let ids = ["check_agents", "check_table", "log_and_abort"].map(|function| {
        let finding = bench.finding(&format!("hunt 1 --call checks.so:{function}"), "crash");
        assert_has(&finding["summary"], &format!("SIGABRT in {function}"));
        finding["id"].clone()
    });
    assert_ne!(ids[0], ids[1]);
}

#[test]
#[ignore = "needs Debian's ROCm and zlib"]
fn debian_the_examples_run() {
    let bench = Bench::new();
    let examples = std::fs::read_dir(format!("{ROOT}/examples"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for example in examples.filter(|path| path.extension().is_some_and(|end| end == "toml")) {
        bench.clean(&format!("--scenario '{}'", example.display()));
    }
}

#[test]
#[ignore = "needs conda-forge's ROCm"]
fn conda_hsa_633_has_a_false_success_even_on_one_core() {
    let (bench, hsa) = (
        Bench::new(),
        package("rocm-6.3.3/lib/libhsa-runtime64.so.1"),
    );
    bench.clean(&format!("1 --lib hsa={hsa}"));
    for cores in ["", "taskset -c 0"] {
        let report = bench
            .shell(&format!(
                "{cores} regtest hunt --time 2min --lib hsa={hsa} --json"
            ))
            .exits(1)
            .json();
        assert_has(
            &report["findings"][0]["summary"],
            "both succeeded and found no device",
        );
        bench.assert_replays(&report["findings"][0]);
        assert_exports(&bench, &report["findings"][0], 3);
    }
}

#[test]
#[ignore = "needs conda-forge's ROCm"]
fn conda_hip_610_has_two_no_device_codes_and_no_fault() {
    let (bench, hip) = (Bench::new(), package("rocm-6.1.0/lib/libamdhip64.so.6"));
    bench
        .run(&format!("16 --lib hip={hip}"))
        .exits(0)
        .prints("15 × 100, 1 × 101");
    bench.clean(&format!("hunt --trials 100 --lib hip={hip}"));
}

#[test]
#[ignore = "needs NVTX from PyPI"]
fn pypi_nvtx_is_witnessed_without_a_gpu() {
    for library in [
        "nvtx-12.1.105/nvidia/nvtx/lib/libnvToolsExt.so.1",
        "nvtx-12.9.79/nvidia/nvtx/lib/libnvtx3interop.so.1",
    ] {
        let witness =
            &Bench::new().clean(&format!("8 --lib nvtx={}", package(library)))["witness"][0];
        assert_eq!([&witness["registrations"], &witness["calls"]], [1, 8]);
    }
}

#[test]
#[ignore = "needs NVTX from PyPI"]
fn pypi_nvtx_121_headers_initialise_twice_and_129_do_not() {
    let bench = Bench::new();
    for (name, version) in [
        ("old.so", "12.1.105"),
        ("new.so", "12.9.79"),
        ("other.so", "12.9.79"),
    ] {
        bench.library(
            name,
            "nvtx_user.c",
            &format!(
                "-s -I{}",
                package(&format!("nvtx-{version}/nvidia/nvtx/include"))
            ),
        );
    }
    for cores in ["", "taskset -c 0"] {
        let report = bench
            .shell(&format!(
                "{cores} regtest hunt --time 60s --call old.so:work --json"
            ))
            .exits(1)
            .json();
        assert_eq!(report["findings"][0]["kind"], "double-registration");
        bench.assert_replays(&report["findings"][0]);
    }
    // Only the probe writes what a later caller reads, and that is a conflict all the same.
    let search = "hunt 2 --strategy hold --complete --time 2min --call old.so:work";
    bench.assert_replays(&bench.finding(search, "double-registration"));
    bench.clean(&search.replace("old.so", "new.so"));
    // Each library initialises once for itself, which is no double registration.
    assert_eq!(
        bench.clean("hunt --trials 400 --call new.so:work --call other.so:work")["witness"][0]["registrations"],
        2
    );
}

#[test]
#[ignore = "needs Debian's ROCm"]
fn debian_hip_before_a_plugin_that_starts_it_crashes() {
    let bench = Bench::new();
    bench.library("plugin.so", "runtimes.c", "-DPLUGIN");
    let report = bench.json(
        &format!("orders --preload plugin.so --preload {DEBIAN_HIP}"),
        1,
    );
    assert_eq!(
        report["rules"][0]["before"],
        json!([[DEBIAN_HIP, "plugin.so"]])
    );
    assert_eq!(
        [
            &report["findings"][0]["kind"],
            &report["rules"][0]["causes"][0]["kind"]
        ],
        ["crash", "constructor"]
    );
}

#[test]
#[ignore = "needs Debian's and conda-forge's ROCm"]
fn debian_conda_hip_5_opened_before_6_supplies_the_wrong_hsa() {
    let newer = package("rocm-6.1.0/lib/libamdhip64.so.6");
    let report = Bench::new().json(
        &format!("orders --via local --preload {newer} --preload {DEBIAN_HIP}"),
        1,
    );
    assert_eq!(
        (
            &report["rules"][0]["before"],
            &report["findings"][0]["kind"]
        ),
        (&json!([[DEBIAN_HIP, newer]]), &json!("load-error"))
    );
    assert_has(
        &entry(
            &report["rules"][0]["causes"],
            "name",
            "libhsa-runtime64.so.1",
        )["passing"],
        "rocm-6.1.0",
    );
}

#[test]
#[ignore = "needs Debian's and conda-forge's ROCm"]
fn debian_conda_doctor_names_both_copies_of_hsa_in_python() {
    let (bench, newer) = (
        Bench::new(),
        package("rocm-6.3.3/lib/libhsa-runtime64.so.1"),
    );
    let python = |libraries: &str| {
        format!(
            "doctor -- python3 -c 'import ctypes, sys; [ctypes.CDLL(path) for path in sys.argv[1:]]' {libraries}"
        )
    };
    let summary = &bench.finding(
        &python(&format!("{newer} {DEBIAN_HSA}")),
        "duplicate-library",
    )["summary"];
    assert_has(summary, DEBIAN_HSA);
    assert_has(summary, &newer);
    assert_eq!(
        column(&bench.clean(&python(&newer))["libraries"], "role"),
        json!(["hsa"])
    );
}

#[test]
#[ignore = "needs Debian's ROCm"]
fn debian_exit_crashes_hip_and_fork_hangs_hsa() {
    let bench = Bench::new();
    for (options, kind) in [
        (format!("exit --lib hip={DEBIAN_HIP}"), "crash"),
        (format!("fork --lib hsa={DEBIAN_HSA}"), "hang"),
    ] {
        let finding = bench.finding(&format!("hunt --time 2min --during {options}"), kind);
        assert_has(&finding["summary"], "the caller may be at fault");
    }
}
