//! Libraries that are built with ASan, LSan or TSan, in a plain run.

use crate::support::*;

const SOUND: &str = r#"--call 's.so:sound({thread="name"}, {buffer=64})'"#;

/// A bench with `s.so`, and the option that preloads the sanitizer's runtime.
fn built_with(sanitizer: &str, runtime: &str) -> (Bench, String) {
    let bench = Bench::new();
    bench.library(
        "s.so",
        "sanitized.c",
        &format!("-O0 -g -fsanitize={sanitizer}"),
    );
    let path = bench
        .shell(&format!("cc -print-file-name={runtime}"))
        .stdout;
    (bench, format!("--preload {}", path.trim()))
}

#[track_caller]
fn assert_reported(bench: &Bench, line: &str, summary: &str, whole_report: &[&str]) {
    let run = bench.run(&format!("{line} --json")).exits(1);
    assert_has(&run.json()["findings"][0]["summary"], summary);
    for phrase in whole_report {
        assert_has(&run.stderr, phrase);
    }
}

#[test]
fn sound_code_is_clean_and_regtest_leaks_nothing_of_its_own() {
    for (sanitizer, runtime) in [
        ("address", "libasan.so"),
        ("leak", "liblsan.so"),
        ("thread", "libtsan.so"),
    ] {
        let (bench, preload) = built_with(sanitizer, runtime);
        let lines = [
            format!("8 {SOUND}"),
            format!("8 {SOUND} --reload 3"),
            format!("8 {SOUND} --during constructor"),
            format!("8 {SOUND} --during exit"),
            // With more threads, the child could inherit the library's lock held.
            format!("1 {SOUND} --during fork"),
            "8 --stack builtin --crossed".into(),
            "8 --stack builtin --reload 3".into(),
        ];
        for options in lines {
            let run = bench.run(&format!("{options} {preload} --json")).exits(0);
            assert_eq!(run.json()["verdict"], "clean");
            assert_eq!(run.stderr, "", "{sanitizer} {options}");
        }
    }
}

#[test]
fn an_overflow_is_a_finding_and_its_report_stays_whole() {
    let (bench, preload) = built_with("address", "libasan.so");
    let report = [
        "WRITE of size 1",
        "allocated by thread",
        "SUMMARY: AddressSanitizer",
        "ABORTING",
    ];
    assert_reported(
        &bench,
        &format!("{preload} --call 's.so:overflow(8)'"),
        "heap-buffer-overflow",
        &report,
    );
    bench.clean(&format!("{preload} --call 's.so:overflow(7)'"));
    bench
        .run("--call 's.so:overflow(7)'")
        .refuses("add --preload libasan");
}

#[test]
fn a_leak_is_a_finding() {
    for (sanitizer, runtime) in [("address", "libasan.so"), ("leak", "liblsan.so")] {
        let (bench, preload) = built_with(sanitizer, runtime);
        assert_reported(
            &bench,
            &format!("{preload} --call s.so:leak"),
            "leaked in",
            &["Direct leak", "in leak", "SUMMARY"],
        );
    }
}

#[test]
fn a_data_race_is_a_finding_though_the_process_goes_on() {
    let (bench, preload) = built_with("thread", "libtsan.so");
    let line = format!("8 {preload} --call s.so:unlocked");
    assert_reported(
        &bench,
        &line,
        "data race",
        &["Previous", "SUMMARY: ThreadSanitizer"],
    );
    assert_reported(
        &bench,
        &format!("TSAN_OPTIONS=print_summary=0 {line}"),
        "ThreadSanitizer",
        &["Previous"],
    );
}

#[test]
fn a_thread_that_the_library_never_joins_is_still_a_leak() {
    let (bench, preload) = built_with("thread", "libtsan.so");
    let line = format!("{preload} --call s.so:leak_thread");
    assert_reported(&bench, &line, "thread leak", &["leak_thread"]);
}
