//! Trials that get in each other's way are no fault of the library.

use super::*;

#[test]
fn a_hunt_goes_on_with_one_job() {
    let bench = bench_with("exclusive");
    let hunt = "hunt 2 --strategy lockstep --trials 12 --call v.so:claim_device";
    let report = bench.clean(&format!("{hunt} --jobs 4"));
    assert_has(&report["excused"][0]["reason"], "one at a time");
    let report = bench.clean(&format!("{hunt} --jobs 1"));
    assert_eq!(report["excused"], Value::Array(vec![]));
}

#[test]
fn orders_goes_on_with_one_job() {
    let bench = bench_with("exclusive");
    bench.library("a.so", "ordered.c", "");
    bench.library("b.so", "ordered.c", "");
    let report =
        bench.clean("orders --jobs 4 --preload a.so --preload b.so --call v.so:claim_device");
    assert_has(&report["notes"], "one at a time");
}

#[test]
fn a_failure_that_also_comes_alone_is_a_finding() {
    let bench = bench_with("exclusive");
    let device = std::fs::File::create(bench.path("device.lock")).unwrap();
    device.lock().unwrap();
    bench.finding(
        "hunt --jobs 4 --trials 12 --call v.so:claim_device",
        "wrong-result",
    );
}

#[test]
fn a_command_that_meets_another_runs_lock_collides_too() {
    let bench = Bench::new();
    bench.write("run.sh", "mkdir lock || exit 1; sleep 0.2; rmdir lock");
    let report = bench.clean("hunt --jobs 4 --trials 12 -- sh run.sh");
    assert_has(&report["excused"][0]["reason"], "collided");
}
