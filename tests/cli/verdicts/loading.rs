//! What never loaded or could not run was not tested, and does not pass.

use super::*;

const COMMANDS: [&str; 3] = [
    "",
    "hunt --trials 4",
    "orders --runs 1 --preload a.so --preload b.so",
];

/// `v.so` and `app` load the tool in `load_tool`. `idle.so` never does.
fn bench() -> Bench {
    let bench = Bench::new();
    bench.library("tool.so", "verdicts/tool.c", "");
    bench.library("v.so", "verdicts/tool.c", "-DRUNTIME");
    bench.library("idle.so", "verdicts/staged.c", "");
    bench.library("a.so", "ordered.c", "");
    bench.library("b.so", "ordered.c", "");
    bench
}

#[test]
fn a_tool_must_load_in_a_race() {
    let bench = bench();
    for command in COMMANDS {
        for during in ["", "--during constructor", "--during fork", "--during exit"] {
            bench
                .run(&format!(
                    "{command} 2 {during} --tool ./tool.so --call idle.so:record"
                ))
                .refuses("tool.so never loaded");
        }
        // With one thread, only the forked child loads it.
        for threads in ["2", "1 --during constructor", "1 --during fork"] {
            bench.clean(&format!(
                "{command} {threads} --tool ./tool.so --call v.so:load_tool"
            ));
        }
    }
}

#[test]
fn a_tool_must_load_in_a_command() {
    let bench = bench();
    bench.program("app", "verdicts/tool.c", "-DRUNTIME");
    for command in &COMMANDS[1..] {
        bench
            .run(&format!("{command} --tool ./tool.so -- true"))
            .refuses("tool.so, given with --tool, never loaded");
        bench.clean(&format!("{command} --tool ./tool.so -- ./app"));
    }
}

#[test]
fn a_preload_must_load_in_a_command() {
    let bench = bench();
    bench.program("static", "ordered.c", "-static -DJUDGE=0");
    for command in ["hunt --trials 4", "orders --runs 1"] {
        let line = format!("{command} --preload a.so --preload b.so --");
        bench
            .run(&format!("{line} ./static"))
            .refuses("never loaded");
        bench.clean(&format!("{line} true"));
    }
}

#[test]
fn a_preload_must_load_in_a_race() {
    let bench = bench();
    // The loader only warns of such a preload, and goes on.
    bench.write("broken.so", "no library");
    for command in COMMANDS {
        for during in ["", "--during constructor", "--during fork", "--during exit"] {
            bench
                .run(&format!(
                    "{command} {during} --preload ./broken.so --call idle.so:record"
                ))
                .refuses("broken.so");
        }
    }
}

#[test]
fn holds_that_were_asked_for_need_ptrace() {
    let bench = Bench::new();
    bench.program("refuse", "refuse_ptrace.c", "");
    let hunt = |strategy: &str| {
        bench.shell(&format!(
            "./refuse '{REGTEST}' hunt --stack builtin --trials 5 --strategy {strategy}"
        ))
    };
    hunt("hold").refuses("--strategy hold needs ptrace");
    hunt("crossed").exits(0);
}

#[test]
fn a_second_tool_is_not_dropped_in_silence() {
    Bench::new()
        .run("--stack builtin --tool ./first.so --tool ./second.so")
        .refuses("one --tool");
}

#[test]
fn a_preload_that_is_given_as_a_variable_must_load_too() {
    let bench = Bench::new();
    let hunt = |library: &str| format!("hunt --trials 2 --env LD_PRELOAD={library} -- true");
    bench.run(&hunt("./missing.so")).refuses("missing.so");
    bench.clean(&hunt("libm.so.6"));
}
