//! Waiting for a thread that regtest keeps back is no fault.

use super::*;

const ACQUIRE: &str = "call = 'acquire'";
const RELEASE: &str = "call = 'release'";

#[test]
fn a_worker_that_an_exit_handler_joins_is_released() {
    let bench = bench_with("waiting");
    untroubled_by_holds(&bench, 60, "2 --call v.so:joins_its_worker");
    let hang = bench.finding("hunt --trials 5 --call v.so:forgets_its_worker", "hang");
    assert_has(&hang["stacks"], "flush");
}

#[test]
fn threads_that_are_kept_back_answer_signals() {
    let bench = bench_with("waiting");
    for call in ["sets_its_group", "collects"] {
        bench.clean(&format!("--call v.so:{call}"));
        bench.clean(&format!("hunt --trials 20 --call v.so:{call}"));
        untroubled_by_holds(&bench, 30, &format!("3 --call v.so:{call}"));
    }
}

#[test]
fn a_thread_at_a_gate_may_take_its_time_over_a_signal() {
    let bench = Bench::new();
    bench.library("v.so", "verdicts/waiting.c", "-DSLOW_ANSWER");
    untroubled_by_holds(&bench, 10, "2 --call v.so:collects");
}

#[test]
fn one_step_may_lock_and_the_next_unlock() {
    let bench = bench_with("waiting");
    write_scenario(&bench, &[&[ACQUIRE, RELEASE]]);
    bench.clean("--scenario s.toml");
    bench.clean("hunt --trials 20 --scenario s.toml");

    write_scenario(&bench, &[&[ACQUIRE, "call = 'sets_its_group'"]]);
    let hang = bench.finding("--timeout 300ms --scenario s.toml", "hang");
    assert_has(&hang["summary"], "stuck in acquire");
    bench.finding("hunt --trials 20 --scenario s.toml", "hang");
}

#[test]
fn a_lock_that_is_kept_across_stages_gets_a_note() {
    let bench = bench_with("waiting");
    write_scenario(&bench, &[&[ACQUIRE], &[RELEASE]]);
    for command in ["", "hunt --trials 10"] {
        let report = bench.clean(&format!("{command} --timeout 1s --scenario s.toml"));
        assert_has(&report["notes"], "next stage");
    }
}

#[test]
fn a_hang_during_fork_names_its_process() {
    let bench = bench_with("waiting");
    for (thread, process) in [(0, "(in the forked child)"), (1, "(in the parent)")] {
        let call = format!(r#"--call 'v.so:sticks_on({thread}, {{thread="index"}})'"#);
        for command in ["", "hunt --trials 5"] {
            let line = format!("{command} 2 --during fork --timeout 300ms {call}");
            assert_has(&bench.finding(&line, "hang")["summary"], process);
        }
    }
}

#[test]
fn a_hold_ends_when_the_other_thread_waits_for_its_lock_with_a_time_limit() {
    untroubled_by_holds(&bench_with("waiting"), 8, "2 --call v.so:gives_up");
}

#[test]
fn a_scenario_that_needs_all_its_threads_keeps_them() {
    let bench = bench_with("staged");
    let expecting = |events: u32| {
        let count = format!("call = 'recorded'\nexpect = {events}");
        write_scenario(&bench, &[&["call = 'record'"; 2], &[&count]]);
        "hunt 4 --trials 40 --scenario s.toml"
    };
    assert_has(&bench.clean(expecting(8))["notes"], "every trial had all 4");
    bench.finding(expecting(9), "wrong-result");
}
