//! From a lost table to a fix: forcing it, telling a fix from half of one, and sending it on.

use super::*;
use crate::export::assert_exports;

const RACE: &str = "2 --lib hip=./libamdhip64.so.6 --lib roctx=./librocprofiler-sdk-roctx.so.1 \
                    --preload ./librocprofiler-sdk.so --tool ./tool.so";
const HUNT: &str = "hunt --strategy hold --complete --time 3min";
const LOST: &str = "lost-registration";

fn program() -> String {
    format!("{PROFILED} -- ./script {RUNTIMES} hipInit&roctxRangePushA")
}

#[test]
fn the_first_trials_of_a_race_overlap_its_hand_overs() {
    let bench = rocm("");
    let finding = bench.finding(
        &format!("hunt --strategy hold --jobs 1 --trials 4 {RACE}"),
        LOST,
    );
    bench.assert_replays(&finding);
    assert_has(&finding["stacks"], "was refused");
    assert_has(&finding["stacks"], "was handing over");
}

#[test]
fn a_wait_with_a_limit_is_run_out() {
    let bench = rocm("-DWAITS_MS=1000");
    let finding = bench.finding(&format!("hunt --strategy hold --time 1min {RACE}"), LOST);
    assert_has(&finding["cause"], "refused (code 2)");
    bench.json(
        &format!("replay '{}' --trials 1", text(&finding["replay"])),
        1,
    );
}

#[test]
fn a_look_before_the_count_is_no_fix_and_a_mutex_is_one() {
    let bench = rocm("-DLOOKS_FIRST");
    for target in [RACE.into(), program()] {
        bench.assert_replays(&bench.finding(&format!("{HUNT} {target}"), LOST));
    }
    build(
        &bench,
        "librocprofiler-register.so.0",
        "register.c",
        "-DWAITS",
    );
    let fixed = bench.clean(&format!("{HUNT} {RACE}"));
    assert_has(
        &fixed["notes"],
        "another build of librocprofiler-register.so.0",
    );
    assert_has(&fixed["notes"], "the functions that differ");
    let elsewhere = bench.clean(&format!("hunt --trials 2 --out other {RACE}"));
    assert!(!elsewhere["notes"].to_string().contains("another build"));
}

#[test]
fn the_c_file_loses_the_table_with_a_profiler_of_its_own() {
    let bench = rocm("");
    assert_exports(&bench, &bench.finding(&format!("{HUNT} {RACE}"), LOST), 10);
    let report = bench.read("out/report.md");
    for phrase in [
        "was refused",
        "was handing over",
        "register.c:",
        "registered as version 60400",
    ] {
        assert_has(&report, phrase);
    }
    let compile = "cc -Wall -Werror out/reproducer.c -rdynamic -ldl -pthread";
    bench
        .shell(&format!("{compile} && ./a.out"))
        .exits(1)
        .complains("never got the table");
    let unheld = "sed -i '/\\.offset = /,+1d' out/reproducer.c";
    bench
        .shell(&format!("{unheld} && {compile} && ./a.out"))
        .exits(0);
}

#[test]
fn a_command_loses_the_table_under_the_preloaded_c_file() {
    let bench = rocm("");
    assert_exports(
        &bench,
        &bench.finding(&format!("{HUNT} {}", program()), LOST),
        5,
    );
    bench
        .shell("sh out/reproduce.sh")
        .exits(1)
        .complains("a table was lost");
    build(
        &bench,
        "librocprofiler-register.so.0",
        "register.c",
        "-DWAITS",
    );
    bench
        .shell("sh out/reproduce.sh")
        .exits(2)
        .complains("nothing was tested");
}

#[test]
fn a_wrapper_that_passes_a_table_on_until_it_is_taken_is_a_fix() {
    let bench = rocm("");
    build(&bench, "retries.so", "clashes.c", "-DRETRIES");
    bench.clean(&format!(
        "hunt --trials 30 --preload ./retries.so {}",
        program()
    ));
}
