//! What is a hang, and what only looks like one.

use std::io::Write;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::*;

#[test]
fn an_alarm_ends_a_sigwait() {
    let bench = Bench::new();
    bench.program("app", "verdicts/sigwait.c", "");
    bench.run("doctor -- ./app").exits(0);
    bench.clean("hunt --trials 1 -- ./app");
}

#[test]
fn an_alarm_that_kills_is_a_crash_and_no_hang() {
    let line = "hunt 1 --time 1ms --call v.so:dies_of_its_alarm";
    let crash = bench_with("stalls").finding(line, "crash");
    assert_has(&crash["summary"], "SIGALRM");
}

#[test]
fn a_pipe_is_a_dead_end_only_without_a_writer_outside() {
    let bench = bench_with("stalls");
    let hunt = "regtest hunt 1 --trials 1 --json --call 'v.so:reads_a_byte(5)'";
    let mut regtest = bench
        .command("bash")
        .args(["-c", &format!("exec {hunt} 5<&0 </dev/null")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("the call reads", || bench.path("reading").exists());
    // Long enough for a false proof.
    sleep(Duration::from_millis(600));
    let mut pipe = regtest.stdin.take().unwrap();
    let written = pipe.write_all(&[0; 1000]);
    let run = Run::from(regtest.wait_with_output().unwrap()).exits(0);
    assert_eq!(run.json()["verdict"], "clean");
    written.unwrap();

    let hang = bench.finding("hunt 1 --trials 1 --call v.so:reads_its_own_pipe", "hang");
    assert_has(&hang["summary"], "blocked for good");
}

fn survives_suspension(command: &str) {
    let bench = bench_with("stalls");
    let regtest = bench
        .regtest(&format!(
            "{command} 1 --timeout 1500ms --json --call v.so:waits_for_go"
        ))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let pid = Pid::from_raw(regtest.id() as i32);
    eventually("the call begins", || bench.path("waiting").exists());
    kill(pid, Signal::SIGSTOP).unwrap();
    sleep(Duration::from_millis(1800));
    bench.write("go", "");
    kill(pid, Signal::SIGCONT).unwrap();
    let run = Run::from(regtest.wait_with_output().unwrap()).exits(0);
    assert_eq!(run.json()["verdict"], "clean");
}

#[test]
fn time_spent_suspended_does_not_count_in_a_plain_run() {
    survives_suspension("");
}

#[test]
fn time_spent_suspended_does_not_count_in_a_hunt() {
    survives_suspension("hunt --trials 1");
}

#[test]
fn an_exit_handler_may_outlast_the_timeout_while_it_writes() {
    let bench = bench_with("stalls");
    for command in ["", "hunt --trials 1"] {
        bench.write("trace.txt", "");
        bench.clean(&format!(
            "{command} 1 --timeout 500ms --call v.so:writes_at_exit"
        ));
        assert_has(&bench.read("trace.txt"), "event 79\nend\n");
    }
    let hang = bench.finding("--timeout 300ms --call v.so:dozes_at_exit", "hang");
    assert_has(&hang["summary"], "no progress for 300ms");
}

#[test]
fn a_hang_without_proof_is_followed_past_the_budget_and_replays() {
    let bench = bench_with("stalls");
    // The first run is always made, however short the budget.
    let line = "hunt 1 --time 1ms --timeout 400ms --call v.so:dozes_at_exit";
    bench.finding(line, "hang");

    // The time-out always outlasts the budget, which a busy machine may use up before the stall or its repeat.
    let hunt = |budget: u32| {
        let limits = format!("--time {budget}ms --timeout {}ms", budget + 200);
        bench.run(&format!(
            "hunt 2 --strategy hold {limits} --json --call v.so:loses_a_wakeup"
        ))
    };
    let mut runs = [500, 2000, 8000].into_iter().map(hunt);
    let run = runs
        .find(|run| run.json()["findings"][0]["replay"].is_string())
        .expect("no hang was found and repeated");
    let report = run.exits(1).json();
    let hang = &report["findings"][0];
    assert_has(&hang["summary"], "no progress for");
    assert_has(&report["notes"], "the whole --timeout once");
    bench.finding(&format!("replay '{}'", text(&hang["replay"])), "hang");
}

#[test]
fn a_turn_ends_beside_a_thread_that_loops_on_dlopen() {
    let bench = bench_with("stalls");
    bench.library("plugin.so", "verdicts/staged.c", "");
    clean_under_holds(&bench, 10, "2 --call v.so:keeps_reloading");
}
