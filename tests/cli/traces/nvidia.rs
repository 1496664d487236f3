//! The doctor's account of a start-up on CUDA.

use super::*;

const INJECTED: &str = "--env CUDA_INJECTION64_PATH=./first.so";

fn cuda() -> Bench {
    let bench = scripted();
    build(&bench, "libcuda.so.1", "drivers.c", "-DCUDA");
    build(&bench, "libcupti.so.12", "drivers.c", "-DCUPTI");
    build(&bench, "first.so", "tool.c", "-DCUDA");
    build(&bench, "second.so", "tool.c", "-DCUDA");
    bench
}

#[test]
fn a_second_subscriber_is_told_who_came_first() {
    let bench = cuda();
    let line = |between: &str| {
        format!(
            "doctor {INJECTED} -- ./script libcupti.so.12 libcuda.so.1 cuInit {between} local:second.so subscribe"
        )
    };
    let report = bench.clean(&line(""));
    assert_has(&report["warnings"], "refused (status 39) for second.so");
    assert_has(&report["warnings"], "because first.so");
    assert_eq!(profilers(&report), ["first.so"]);
    assert_eq!(
        profilers(&quiet(&bench, &line("cuptiUnsubscribe"))),
        ["first.so", "second.so"]
    );
}

#[test]
fn a_tool_that_nobody_asks_for_is_a_warning() {
    let bench = cuda();
    let idle = bench.clean(&format!("doctor {INJECTED} -- ./script libcuda.so.1"));
    assert_has(&idle["warnings"], "no runtime asked for it");
    let late = "doctor -- ./script libcuda.so.1 cuInit CUDA_INJECTION64_PATH=./first.so";
    assert_has(
        &bench.finding(late, "lost-registration")["cause"],
        "by cuInit",
    );
    let race = bench.clean("doctor --lib cuda=libcuda.so.1 --tool first.so");
    assert_eq!(race["witness"][0]["handed_to"], "first.so");
}

#[test]
fn a_plain_run_sees_the_driver_open_a_tool() {
    let bench = cuda();
    let race = "2 --lib cuda=libcuda.so.1";
    let report = bench.clean(&format!("{race} --tool first.so"));
    assert_eq!(report["witness"][0]["handed_to"], "first.so");
    let missing = bench.run(&format!("{race} --env CUDA_INJECTION64_PATH=./absent.so"));
    assert!(!missing.stdout.contains("reached your profiler"));
    assert_eq!(bench.clean(race)["witness"][0]["handed_to"], Value::Null);
}

#[test]
fn a_child_that_fails_in_its_parents_runtime_has_that_for_a_cause() {
    let bench = cuda();
    let line = |script: &str| format!("doctor -- ./script libcuda.so.1 {script}");
    let finding = bench.finding(&line("cuInit fork cuInit cuDeviceGet!"), "exit");
    assert_has(
        &finding["cause"],
        "CUDA had been started in the parent by cuInit from call",
    );
    assert_has(
        &finding["cause"],
        "cuDeviceGet from call in script then returned 3",
    );
    assert_has(
        &bench.clean(&line("cuInit fork cuDeviceGet"))["warnings"],
        "before the fork",
    );
    quiet(&bench, &line("fork cuInit cuDeviceGet!"));
    let crashed = bench.finding(&line("cuInit fork cuDeviceGet no_such_function"), "crash");
    assert_eq!(crashed["cause"], Value::Null);
    let unrelated = bench.finding(&line("cuInit fork exec false"), "exit");
    assert_eq!(unrelated["cause"], Value::Null);
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_a_first_call_has_its_python_line() {
    let bench = cuda();
    let code =
        "import ctypes\ndef has_gpu():\n    ctypes.CDLL('./libcuda.so.1').cuInit(0)\nhas_gpu()\n";
    bench.write("app.py", code);
    let report = quiet(&bench, "doctor -- /usr/bin/python3 app.py");
    assert_eq!(
        entry(&report["events"], "kind", "first-call")["python"],
        "has_gpu, app.py:3"
    );
}

#[test]
#[ignore = "needs NVIDIA's NVTX wheel"]
fn pypi_each_copy_of_nvtx_needs_the_hook() {
    let bench = scripted();
    let headers = format!("-s -I{}", package("nvtx-12.9.79/nvidia/nvtx/include"));
    build(
        &bench,
        "own.so",
        "nvtx.c",
        &format!("{headers} -DMARK=own -DHOOKED"),
    );
    build(
        &bench,
        "bare.so",
        "nvtx.c",
        &format!("{headers} -DMARK=bare"),
    );
    build(&bench, "tool.so", "nvtx.c", "-DTOOL");
    let line = |script: &str| format!("doctor -- ./script own.so bare.so {script}");
    let warnings = |script: &str| bench.clean(&line(script))["warnings"].clone();
    assert_has(
        &warnings("own bare"),
        "the one in bare.so did not call own.so",
    );
    assert_has(
        &warnings("bare NVTX_INJECTION64_PATH=./tool.so own"),
        "it started before",
    );
    assert!(profilers(&quiet(&bench, &line("bare"))).is_empty());
    let report = quiet(&bench, &line("NVTX_INJECTION64_PATH=./tool.so own bare"));
    let kinds = column(&report["events"], "kind");
    assert_eq!(kinds.to_string().matches("attach").count(), 2);
}

#[test]
#[ignore = "needs NVIDIA's NVTX wheel"]
fn pypi_nvtx_is_seen_in_a_program_that_is_no_pie() {
    let bench = Bench::new();
    build(&bench, "tool.so", "nvtx.c", "-DTOOL");
    let headers = package("nvtx-12.9.79/nvidia/nvtx/include");
    let flags = format!("-I{headers} -DMARK=main -fno-pie -no-pie");
    bench.program("app", "stack/nvtx.c", &flags);
    let report = quiet(
        &bench,
        "doctor --env NVTX_INJECTION64_PATH=./tool.so -- ./app",
    );
    assert_eq!(profilers(&report), ["tool.so"]);
    assert_eq!(
        entry(&report["events"], "kind", "first-call")["name"],
        "nvtx"
    );
}
