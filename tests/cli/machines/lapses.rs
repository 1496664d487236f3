//! Each kind of read and write of a traced process fails in turn.

use super::*;

const FILES: [&str; 7] = ["read", "write", "mem", "maps", "syscall", "stat", "status"];
const REQUESTS: [u32; 10] = [
    libc::PTRACE_SEIZE,
    libc::PTRACE_CONT,
    libc::PTRACE_SYSCALL,
    libc::PTRACE_GETREGS,
    libc::PTRACE_SETREGS,
    libc::PTRACE_GETSIGMASK,
    libc::PTRACE_SETSIGMASK,
    libc::PTRACE_GETSIGINFO,
    libc::PTRACE_GETEVENTMSG,
    libc::PTRACE_TRACEME,
];

fn bench_that_fails() -> Bench {
    let bench = Bench::new();
    bench.library("failing.so", "machines/failing.c", "");
    build_app(&bench, "-DFIXED");
    bench
}

fn run_failing(bench: &Bench, kind: &str, spared: u32, line: &str) -> Run {
    let shim = bench.path("failing.so");
    let run = bench.run(&format!(
        "LD_PRELOAD={} FAILS={kind} SPARED={spared} {line}",
        shim.display()
    ));
    let has_failed = std::fs::remove_file(bench.path("has-failed")).is_ok();
    assert_eq!(has_failed, kind != "nothing", "{kind}, after {spared}");
    run
}

/// The program is sound, so a fault would be as wrong as a pass.
#[test]
fn none_that_fails_from_the_start_or_later_gives_a_verdict() {
    let (bench, line) = (
        bench_that_fails(),
        "hunt --complete --time 20s --trials 60 -- ./app race",
    );
    let requests = REQUESTS.map(|request| format!("ptrace-{request}"));
    for kind in FILES.into_iter().chain(requests.iter().map(String::as_str)) {
        let is_made_once = kind == "ptrace-0";
        for spared in [0, 4].into_iter().take(if is_made_once { 1 } else { 2 }) {
            let run = run_failing(&bench, kind, spared, line);
            assert!(
                [2, 3].contains(&run.status),
                "{kind}, after {spared}: {}{}",
                run.stdout,
                run.stderr
            );
        }
    }
    run_failing(&bench, "nothing", 0, &format!("{HUNT} -- ./app race")).exits(0);
}

#[test]
fn the_report_says_what_could_not_be_read_or_written() {
    let (bench, hunt) = (bench_that_fails(), "hunt --trials 20 -- ./app race");
    run_failing(&bench, "write", 0, hunt)
        .exits(0)
        .prints("may not write breakpoints here");
    run_failing(&bench, "write", 1, hunt).refuses("cannot write to its memory");
    run_failing(&bench, "syscall", 0, hunt)
        .exits(0)
        .prints("did not see the waits of app");
    run_failing(&bench, "maps", 0, "doctor -- ./app race")
        .exits(3)
        .prints("did not see the mappings of app");
    run_failing(&bench, "write", 0, "doctor -- ./app race").refuses("may not write breakpoints");
}

#[test]
fn a_stall_is_not_proved_in_a_process_whose_files_are_unknown() {
    let bench = bench_that_fails();
    bench.program("sound", "machines/sound.c", "");
    let line = "hunt --trials 1 --timeout 300ms -- ./sound stuck-lanes";
    run_failing(&bench, "fd", 0, line)
        .exits(1)
        .prints("no progress")
        .prints("did not see the open files");
}

#[test]
fn an_edited_hold_is_not_blamed_on_its_build() {
    let bench = Bench::new();
    build_app(&bench, "");
    let finding = bench.finding(&format!("{HUNT} -- ./app race"), "crash");
    let file = text(&finding["replay"]);
    bench
        .shell(&format!("sed -i -E 's/^offset = .*/offset = 1/' {file}"))
        .exits(0);
    bench
        .run(&format!("replay {file}"))
        .refuses("no thread can be held at its offset 0x1");
}

#[test]
fn a_baseline_of_another_format_is_refused() {
    let bench = Bench::new();
    bench.write(
        "known.json",
        r#"{"format": 2, "command": "audit", "faults": []}"#,
    );
    bench
        .run("audit --stack builtin --baseline known.json")
        .refuses("it has format 2");
}
