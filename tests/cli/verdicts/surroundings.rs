//! What regtest itself adds to a process, or keeps from it, is no fault of the library.

use super::*;

fn bench_built_with(flags: &str) -> Bench {
    let bench = Bench::new();
    bench.library("v.so", "verdicts/surroundings.c", flags);
    bench
}

#[test]
fn the_process_that_forks_the_trials_gives_back_what_loading_took() {
    let bench = bench_built_with("-DLOCK_FOLDER");
    for jobs in [1, 3] {
        bench.clean(&format!(
            "hunt 2 --strategy lockstep --trials 8 --jobs {jobs} --call v.so:use_folder"
        ));
        assert!(!bench.path("claimed").exists());
    }
}

#[test]
fn the_watchdog_takes_no_signal() {
    bench_built_with("-DBLOCK_AT_LOAD").clean("--call v.so:await_message");
}

#[test]
fn a_library_that_uses_ptrace_is_hunted_untraced() {
    let bench = bench_built_with("");
    for command in ["hunt --trials 4", "doctor"] {
        let report = bench.clean(&format!("{command} --call v.so:trace_a_child"));
        assert_has(&report["notes"], "untraced");
    }
    bench
        .run("hunt --strategy hold --call v.so:trace_a_child")
        .refuses("ptrace");
}

#[test]
fn a_sanitizers_report_counts_from_a_child_too() {
    let bench = bench_built_with("-fsanitize=address");
    let runtime = bench.shell("cc -print-file-name=libasan.so").stdout;
    let line = format!(
        "hunt 1 --preload {} --call v.so:overflow_in_a_child",
        runtime.trim()
    );
    assert_has(
        &bench.finding(&line, "exit")["summary"],
        "heap-buffer-overflow",
    );
}

#[test]
fn doctor_sees_through_leak_sanitizers_refusal() {
    let bench = Bench::new();
    bench.program("app", "ordered.c", "-fsanitize=address -DJUDGE=0");
    assert_has(&bench.clean("doctor -- ./app")["notes"], "LeakSanitizer");
    bench.finding("doctor -- sh -c './app; exit 3'", "exit");
}

#[test]
fn a_preload_that_a_launcher_drops_is_no_pass() {
    let bench = bench_built_with("");
    let hunt = "hunt --trials 2 --preload v.so --";
    bench
        .run(&format!("{hunt} env -i /bin/true"))
        .refuses("never loaded");
    let report = bench.clean(&format!("{hunt} sh -c 'env -i /bin/true; :'"));
    assert_has(&report["notes"], "did not reach true");
    assert_eq!(
        bench.clean(&format!("{hunt} env /bin/true"))["notes"],
        Value::Array(vec![])
    );
}

#[test]
fn a_command_that_fails_without_its_input_gets_a_hint() {
    let bench = Bench::new();
    let doctor = |input: &str| {
        bench
            .shell(&format!("regtest doctor -- grep -q a < {input}"))
            .exits(1)
    };
    bench.write("input", "a");
    doctor("input").prints("input is empty");
    assert!(!doctor("/dev/null").stdout.contains("input is empty"));
}

#[test]
fn a_replay_that_never_reaches_its_hold_is_no_pass() {
    let bench = Bench::new();
    bench.library("v.so", "races/early-publish.c", "");
    let finding = bench.finding(
        "hunt --strategy hold --time 60s --call v.so:rt_init",
        "crash",
    );
    let file = bench.read(text(&finding["replay"]));
    bench.write(
        "regtest-findings/r.toml",
        file.replace("occurrence = 1", "occurrence = 9"),
    );
    bench
        .run("replay regtest-findings/r.toml")
        .refuses("never ran");
}
