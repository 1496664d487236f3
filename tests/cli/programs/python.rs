//! Python's frames, and its GIL.

use super::*;

const PYTHON: &str = "/usr/bin/python3";

#[test]
#[ignore = "needs Debian's Python"]
fn debian_python_lines_are_in_the_cause_and_the_stack() {
    let bench = bench_with_runtime("");
    let line = format!("{HUNT} -- {PYTHON} {} releasing", fixture("threads.py"));
    let finding = bench.finding(&line, "crash");
    for phrase in ["`queue`", "first, threads.py:11", "second, threads.py:16"] {
        assert_has(&finding["cause"], phrase);
    }
    let frames = &finding["stacks"][0]["frames"];
    assert_has(&frames[0]["function"], "launch");
    assert_has(&entry(frames, "library", "Python")["source"], "threads.py");
    bench.assert_replays(&finding);
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_python_calls_that_keep_the_gil_do_not_race() {
    let script = fixture("threads.py");
    let line = format!("{HUNT} --complete -- {PYTHON} {script} keeping");
    bench_with_runtime("").clean(&line);
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_python_a_wait_for_the_gil_names_its_holder() {
    let script = fixture("gil_deadlock.py");
    let line = format!("hunt -- {PYTHON} {script}");
    let finding = bench_with_runtime("").finding(&line, "hang");
    assert!(
        !text(&finding["summary"]).contains("--timeout"),
        "{finding:#}"
    );
    for phrase in [
        "waits for the GIL, held by main",
        "waits for the mutex `starting`, held by main.1",
        "callback, gil_deadlock.py",
    ] {
        assert_has(&finding["cause"], phrase);
    }
}

#[test]
#[ignore = "needs conda-forge's ROCm, and Debian's Python"]
fn conda_hsa_633_races_under_python_threads() {
    let hsa = package("rocm-6.3.3/lib/libhsa-runtime64.so.1");
    let line = format!("{HUNT} -- {PYTHON} {} {hsa}", fixture("hsa.py"));
    let finding = Bench::new().finding(&line, "exit");
    assert_has(&finding["cause"], "bootstrap_lock");
}
