//! `regtest export`.

use serde_json::Value;

use crate::support::*;

/// Exports a finding, and checks the rate of the C file.
#[track_caller]
pub fn assert_exports(bench: &Bench, finding: &Value, runs: u64) {
    let replay = text(&finding["replay"]);
    let report = bench.json(&format!("export '{replay}' --out out --trials {runs}"), 0);
    let failed = report["reproducer_rate"]["failed"].as_u64();
    assert!(failed >= Some(runs - 1), "{report:#}");
}

#[track_caller]
fn exported(bench: &Bench, hunt: &str, kind: &str, runs: u64) {
    assert_exports(bench, &bench.finding(hunt, kind), runs);
}

fn hunt(target: &str) -> String {
    format!("hunt --strategy hold --time 3min {target}")
}

#[test]
fn the_c_file_shows_the_fault_alone_and_refuses_another_build() {
    let bench = Bench::new();
    bench.tracer("-g");
    exported(&bench, &hunt(TRACER), "wrong-result", 20);
    let report = bench.read("out/report.md");
    for phrase in ["## Cause", "`session`", "build id", "glibc", "of 20 runs"] {
        assert_has(&report, phrase);
    }
    bench.json("replay out/replay.toml", 1);
    let compile = "cc -Wall -Werror out/reproducer.c -ldl -pthread";
    bench
        .shell(&format!("{compile} && ./a.out"))
        .exits(1)
        .complains("FAULT: trace_count");
    // Without its holds, it must pass.
    let unheld = "sed -i '/\\.offset = /,+1d' out/reproducer.c";
    bench
        .shell(&format!("{unheld} && {compile} -o unheld && ./unheld"))
        .exits(0);
    bench.tracer("-g -DFIXED");
    bench.shell("./a.out").exits(2).complains("another build");
    bench
        .run("export out/replay.toml --out again")
        .refuses("nothing to report");
}

#[test]
fn a_crash_and_a_lost_wake_up_show_too() {
    for (case, kind, runs) in [("early-publish", "crash", 10), ("missed-wakeup", "hang", 3)] {
        let bench = Bench::new();
        bench.library("case.so", &format!("races/{case}.c"), "-Wl,--build-id=none");
        exported(&bench, &hunt("--call case.so:rt_init"), kind, runs);
    }
}

#[test]
fn a_lost_add_and_a_schedule_of_several_switches_show_too() {
    let source = r#"
        static int count; static _Atomic int turn;
        int add(void) { __asm__ volatile("incl %0" : "+m"(count)); return 0; }
        int total(void) { return count; }
        int alternate(int thread) {
            if (thread) { turn = 1; if (turn == 2) turn = 3; return 0; }
            if (turn != 1) return 0;
            turn = 2;
            return turn == 3;
        }"#;
    let bench = Bench::new();
    bench.write("s.c", source);
    bench.shell("cc -O1 -shared -fPIC s.c -o s.so").exits(0);
    for calls in [
        "s.so:add --check s.so:total=serial",
        r#"'s.so:alternate({thread="index"})'"#,
    ] {
        exported(
            &bench,
            &hunt(&format!("2 --call {calls}")),
            "wrong-result",
            10,
        );
    }
}

#[test]
fn a_race_on_the_environment_shows_with_one_variable_more_or_less() {
    let bench = Bench::new();
    bench.library("c.so", "causes/environment.c", "-g");
    let calls = "2 --call c.so:start_marker --call c.so:start_runtime";
    exported(&bench, &hunt(calls), "crash", 5);
    bench.shell("cc out/reproducer.c -ldl -pthread").exits(0);
    for extra in ["", "ONE_MORE=1"] {
        bench
            .shell(&format!("{extra} ./a.out; exit $?"))
            .exits(128 + libc::SIGSEGV);
    }
}

#[test]
fn a_library_that_ends_the_process_with_status_zero_shows() {
    let bench = Bench::new();
    bench.write("e.c", "#include <unistd.h>\nint leave(void) { _exit(0); }");
    bench.shell("cc -shared -fPIC e.c -o e.so").exits(0);
    exported(&bench, &hunt("--call e.so:leave"), "exit", 3);
}

#[test]
fn users_text_stays_text() {
    let bench = Bench::new();
    bench.library("a`*\"??/```\n# b/r.so", "programs/runtime.c", "");
    let call = r#"--call 'a`*"??/```
# b/r.so:launch("\"); */ \\ \n")' --env 'ODD="); é'"#;
    exported(&bench, &hunt(call), "crash", 3);
    let report = bench.read("out/report.md");
    assert!(
        report.contains("````text") && !report.contains("\n# b"),
        "{report}"
    );
}

#[test]
fn where_no_c_file_can_show_the_fault_the_report_says_why() {
    let bench = Bench::new();
    let finding = bench.finding(&hunt("--fault early-publish"), "lost-call");
    let run = bench.run(&format!("export '{}'", text(&finding["replay"])));
    run.exits(0)
        .prints("There is no C file: the libraries are stand-ins");
    assert!(!bench.path("regtest-report/reproducer.c").exists());
}

#[test]
fn a_helper_that_blocks_every_signal_survives_the_breakpoints() {
    let source = r#"
        #include <pthread.h>
        #include <signal.h>
        static volatile int calls;
        __attribute__((noinline)) static void count(volatile int *counter) { int old = *counter; *counter = old + 1; }
        static void *helper(void *unused) { volatile int own = 0; count(&own); return unused; }
        int add(void) {
            sigset_t all, old;
            pthread_t thread;
            sigfillset(&all);
            pthread_sigmask(SIG_SETMASK, &all, &old);
            pthread_create(&thread, 0, helper, 0);
            pthread_sigmask(SIG_SETMASK, &old, 0);
            pthread_join(thread, 0);
            count(&calls);
            return 0;
        }
        int total(void) { return calls; }"#;
    let bench = Bench::new();
    bench.write("s.c", source);
    bench.shell("cc -O1 -shared -fPIC s.c -o s.so").exits(0);
    exported(
        &bench,
        &hunt("2 --call s.so:add --check s.so:total=serial"),
        "wrong-result",
        10,
    );
}

#[test]
fn a_program_fails_under_the_preloaded_c_file_and_passes_without_its_holds() {
    let bench = Bench::new();
    bench.library("runtime.so", "programs/runtime.c", "-g");
    bench.program("a $(b) 'app'", "programs/app.c", "");
    let command = r#"--env 'ODD=`x` "y"' -- sh -c '"$0" late; exit $?' "./a \$(b) 'app'""#;
    exported(&bench, &hunt(command), "crash", 10);
    bench
        .shell("cc -Wall -Werror -fsyntax-only out/reproducer.c")
        .exits(0);
    let unheld = r"sed -i '/\.kind = /d; /{\.thread = \x22/,+1d' out/reproducer.c";
    bench
        .shell(&format!("{unheld} && sh out/reproduce.sh"))
        .exits(0);
}

#[test]
fn the_script_sees_a_childs_crash_and_says_when_it_has_tested_nothing() {
    let bench = Bench::new();
    let source = std::fs::read_to_string(format!("{ROOT}/examples/late_thread.c")).unwrap();
    bench.write(
        "late.c",
        source.replace(
            "usleep(30000)",
            r#"usleep(atoi(getenv("LATE") ?: "30000"))"#,
        ),
    );
    bench.shell("cc -g -pthread late.c -o late").exits(0);
    exported(&bench, &hunt("-- sh -c './late; true'"), "crash", 5);
    bench
        .shell("LATE=5000000 sh out/reproduce.sh")
        .exits(2)
        .complains("a hold gave up");

    let displaced = bench.finding(&hunt("-- env LD_PRELOAD= ./late"), "crash");
    let report = bench.json(
        &format!(
            "export {} --out other --trials 2",
            text(&displaced["replay"])
        ),
        0,
    );
    assert_has(&report["reproducer_missing"], "sets LD_PRELOAD itself");
}
