//! Tracing must not change what a library does.

use super::*;

#[test]
fn a_librarys_use_of_sigtrap_is_kept() {
    let bench = bench_with("tracing");
    for call in [
        "handles_traps",
        "blocks_traps",
        "ignores_traps",
        "keeps_a_trap_pending",
    ] {
        bench.clean(&format!("--call v.so:{call}"));
        untroubled_by_holds(&bench, 40, &format!("2 --call v.so:{call}"));
    }
}

#[test]
fn a_trap_that_nothing_handles_is_a_crash() {
    let line = "hunt --trials 5 --call v.so:traps_unhandled";
    let crash = bench_with("tracing").finding(line, "crash");
    assert_has(&crash["summary"], "SIGTRAP");
}

#[test]
fn job_control_works() {
    let target = "2 --call v.so:stops_and_continues_a_child";
    untroubled_by_holds(&bench_with("tracing"), 30, target);
}

#[test]
fn code_that_checksums_itself_is_excused() {
    let line = "hunt 2 --strategy hold --trials 40 --call v.so:checks_itself";
    assert_has(
        &bench_with("tracing").clean(line)["excused"][0]["reason"],
        "breakpoint",
    );
}

#[test]
fn threads_that_a_preload_starts_are_no_test_threads() {
    let bench = Bench::new();
    bench.library("sampler.so", "verdicts/sampler.c", "");
    let target = "--preload ./sampler.so --call v.so:rt_init";
    bench.library("v.so", "races/early-publish.c", "-DFIXED");
    clean_under_holds(&bench, 30, target);

    bench.library("v.so", "races/early-publish.c", "");
    let line = format!("hunt --strategy hold --trials 500 {target}");
    let crash = bench.finding(&line, "crash");
    assert_has(&crash["schedule"], "thread-0 held at");
    assert_has(&crash["schedule"], "while thread-1 ran");
}

/// A bench with `v.so`, and the option that preloads the sanitizer's runtime.
fn sanitized(source: &str, sanitizer: &str, runtime: &str) -> (Bench, String) {
    let bench = Bench::new();
    bench.library("v.so", source, &format!("-O0 -g -fsanitize={sanitizer}"));
    let path = bench.shell(&format!("cc -print-file-name={runtime}"));
    (bench, format!("--preload {}", path.stdout.trim()))
}

/// Hunts a sound call, and then a faulty one whose report must have these phrases.
fn hunt_sanitized(sanitizer: &str, runtime: &str, faulty: &str, phrases: &[&str]) {
    let (bench, preload) = sanitized("sanitized.c", sanitizer, runtime);
    // Naming the frames takes a sanitizer far longer than the rest of a trial.
    let options = ["ASAN", "LSAN", "TSAN"].map(|name| format!("{name}_OPTIONS=symbolize=0"));
    let hunt = format!("{} hunt 2 --trials 8 {preload}", options.join(" "));
    let sound = r#"--call 'v.so:sound({thread="name"}, {buffer=64})'"#;
    assert_eq!(bench.clean(&format!("{hunt} {sound}"))["trials"], 8);

    let report = bench.json(&format!("{hunt} --call 'v.so:{faulty}'"), 1);
    for phrase in phrases {
        assert_has(&report["findings"][0]["output"], phrase);
    }
}

#[test]
fn asan_works_in_a_hunt() {
    let phrases = [
        "ERROR: AddressSanitizer: heap-buffer-overflow",
        "allocated by thread",
        "SUMMARY",
        "ABORTING",
    ];
    hunt_sanitized("address", "libasan.so", "overflow(8)", &phrases);
}

#[test]
fn lsan_works_in_a_hunt() {
    let phrases = ["ERROR: LeakSanitizer", "Direct leak", "SUMMARY"];
    hunt_sanitized("leak", "liblsan.so", "leak", &phrases);
}

#[test]
fn tsan_works_in_a_hunt() {
    let phrases = ["WARNING: ThreadSanitizer: data race", "Previous", "SUMMARY"];
    hunt_sanitized("thread", "libtsan.so", "unlocked", &phrases);
}

#[test]
fn tsan_knows_that_stages_are_ordered() {
    let (bench, preload) = sanitized("verdicts/staged.c", "thread", "libtsan.so");
    let fill = "call = 'fill_slot'\nargs = [{ thread = 'index' }]";
    write_scenario(
        &bench,
        &[&[fill], &["call = 'read_first_slot'\nexpect = 1"]],
    );
    bench.clean(&format!("3 {preload} --scenario s.toml"));
    bench.clean(&format!("hunt 3 --trials 12 {preload} --scenario s.toml"));
}
