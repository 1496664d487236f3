//! Trials that start from a copy of a program that has been through its start-up.

use serde_json::Value;

use super::*;

const TRIALS: usize = 10;

fn bench_with_app(flags: &str) -> Bench {
    let bench = Bench::new();
    bench.program("app", "programs/slow_start.c", flags);
    bench
}

fn bench_with_pool(library_flags: &str) -> Bench {
    let bench = Bench::new();
    let flags = format!("-DLIBRARY {library_flags}");
    bench.library("libpool.so", "programs/slow_start.c", &flags);
    bench.program(
        "app",
        "programs/slow_start.c",
        "-DFIXED -DPOOL -Wl,--no-as-needed ./libpool.so",
    );
    bench
}

/// How many of a clean hunt's runs began as new processes, and its report.
fn starts_in_hunt(bench: &Bench) -> (usize, Value) {
    let hunt = format!("hunt --jobs 1 --strategy hold --trials {TRIALS} -- ./app");
    let report = bench.json(&hunt, 0);
    (bench.read("starts").len(), report)
}

#[test]
fn a_slow_start_up_is_made_once_for_all_holds() {
    let (starts, report) = starts_in_hunt(&bench_with_app("-DFIXED"));
    // A traced run, an untraced one, two recordings, and the one that is copied.
    assert_eq!(
        (starts, &report["trials"]),
        (5, &TRIALS.into()),
        "{report:#}"
    );
    assert_has(
        &report["coverage"]["unsettled"],
        "the same search in new processes",
    );
}

#[test]
fn idle_workers_make_the_start_up_before_the_first_holds() {
    let bench = bench_with_app("-DFIXED -DSLEEP=1100000");
    let run = bench.run("hunt -v --jobs 6 --trials 7 -- ./app").exits(0);
    let is_warm_up =
        |line: &str| line.contains("forked") && line.contains(" 0 events, 0 findings, 0 holds");
    assert!(run.stderr.lines().any(is_warm_up), "{}", run.stderr);
}

#[test]
fn a_finding_from_a_copy_is_confirmed_in_new_processes() {
    let bench = bench_with_app("");
    let finding = bench.finding(&format!("{HUNT} -- ./app"), "crash");
    assert_has(&finding["cause"], "`ready`");
    assert_eq!(finding["replay_rate"]["failed"], 20);
    assert!(bench.read("starts").len() > 20);
}

#[test]
fn a_program_with_an_open_file_is_not_forked() {
    assert_eq!(starts_in_hunt(&bench_with_app("-DFIXED -DOPEN")).0, TRIALS);
}

#[test]
fn a_program_is_forked_just_before_it_starts_a_gpu_runtime() {
    let starts_with = |library: &str| {
        let bench = Bench::new();
        bench.library(library, "programs/slow_start.c", "-DLIBRARY -DDEVICE");
        let flags = format!("-DFIXED -DDEVICE ./{library}");
        bench.program("app", "programs/slow_start.c", &flags);
        starts_in_hunt(&bench).0
    };
    assert!(starts_with("libcudart.so") < TRIALS);
    assert_eq!(starts_with("libother.so"), TRIALS);
}

#[test]
fn a_start_up_that_fills_the_trials_folder_is_not_forked() {
    let (starts, report) = starts_in_hunt(&bench_with_app("-DFIXED -DFOLDER"));
    assert!(starts >= TRIALS, "{report:#}");
    assert_eq!(report["excused"], Value::Array(Vec::new()));
}

#[test]
fn a_librarys_threads_must_stop_for_the_fork() {
    assert!(starts_in_hunt(&bench_with_pool("-DSTOPS")).0 < TRIALS);
    assert!(starts_in_hunt(&bench_with_pool("")).0 >= TRIALS);
}

#[test]
fn a_race_that_no_copy_has_is_found_in_new_processes() {
    let bench = bench_with_app("-DGUARD");
    bench.finding(&format!("{HUNT} --complete -- ./app"), "crash");
}

#[test]
fn a_race_that_one_copy_hides_from_the_next_is_found_in_new_processes() {
    let bench = bench_with_app("-DIN_FILE -DSLEEP=300000");
    // The first hold that is tried is harmless, and makes the file.
    bench.finding(&format!("{HUNT} --complete --jobs 1 -- ./app"), "crash");
}

#[test]
fn a_hang_that_the_fork_brings_about_is_not_confirmed_by_a_slow_start_up() {
    let (_, report) = starts_in_hunt(&bench_with_app("-DFIXED -DTIMER"));
    assert_has(&report["excused"][0]["reason"], "do not survive a fork");
}

#[test]
fn a_failure_that_the_fork_brings_about_is_excused() {
    let (starts, report) = starts_in_hunt(&bench_with_app("-DFIXED -DPID"));
    assert_has(&report["excused"][0]["reason"], "do not survive a fork");
    assert_has(&report["notes"], "each trial was a new process");
    assert!(starts > TRIALS, "{report:#}");
}

#[test]
fn a_failure_that_only_a_copy_has_had_is_neither_a_fault_nor_a_pass() {
    let bench = bench_with_app("-DFIXED -DONCE -DSLEEP=300000");
    let run = bench.run(&format!("{HUNT} --jobs 1 -- ./app")).exits(3);
    run.prints("INCONCLUSIVE: a forked copy of the command failed");
}
