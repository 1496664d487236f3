//! A finding keeps its identity, is always printed, and replays.

use super::*;

const HUNT: &str = "hunt 2 --strategy hold --trials 500 --call v.so:rt_init";

fn bench_with_race(race: &str) -> Bench {
    let bench = Bench::new();
    bench.library("v.so", &format!("races/{race}.c"), "");
    bench
}

#[test]
fn a_finding_is_printed_though_its_file_cannot_be_written() {
    let bench = bench_with_race("early-publish");
    let file = bench.finding(HUNT, "crash")["replay"].clone();
    // Unlike a lack of permission, a folder in the file's place also stops root.
    std::fs::remove_file(bench.path(text(&file))).unwrap();
    std::fs::create_dir(bench.path(text(&file))).unwrap();
    bench
        .run(HUNT)
        .exits(1)
        .prints("SIGSEGV")
        .prints("there is no replay file");
}

#[test]
fn different_hangs_in_one_call_have_different_ids() {
    let bench = bench_with("stalls");
    let id = |variable: &str| {
        let line = format!("{variable} hunt 1 --trials 1 --call v.so:hangs_as_told");
        bench.finding(&line, "hang")["id"].clone()
    };
    assert_eq!(id(""), id("OTHER=1"));
    assert_ne!(id(""), id("DRIVER=1"));
}

#[test]
fn hunts_that_differ_only_in_a_variable_save_different_files() {
    let bench = Bench::with_behaviours();
    let file = |value: u32| {
        let line = format!("hunt --trials 1 --env MODE={value} --call b.so:crash");
        text(&bench.finding(&line, "crash")["replay"]).to_owned()
    };
    assert_eq!(file(1), file(1));
    assert_ne!(file(1), file(2));
}

#[test]
fn twice_verbose_logs_stops_and_turns() {
    let bench = bench_with_race("early-publish");
    let file = bench.finding(HUNT, "crash")["replay"].clone();
    let replay = |flag: &str| bench.run(&format!("replay '{}' {flag}", text(&file)));
    replay("-vv")
        .complains("stop: thread-0")
        .complains("turn: ");
    let once = replay("-v").stderr;
    assert!(
        !once.contains("stop: ") && !once.contains("turn: "),
        "{once}"
    );
}

#[test]
fn a_helper_is_named_by_its_birth_and_its_old_name_still_replays() {
    let bench = bench_with_race("eager-helper");
    let finding = bench.finding(HUNT, "wrong-result");
    assert_has(&finding["schedule"], "thread-0.1 held at");
    let saved = bench.read(text(&finding["replay"]));
    assert_has(&saved, r#""thread-0.1""#);
    bench.write(
        "regtest-findings/old.toml",
        saved.replace("thread-0.1", "helper-0"),
    );
    let report = bench.json("replay regtest-findings/old.toml --trials 10", 1);
    assert!(report["reproduced"].as_u64() >= Some(8), "{report:#}");
}

#[test]
fn replay_runs_as_many_trials_as_the_recorded_rate_calls_for() {
    let bench = Bench::new();
    let finding = bench.finding("hunt --trials 1 -- test -e cured", "exit");
    let saved = bench.read(text(&finding["replay"]));
    let replay = |reproduced: i64| {
        let mut file: toml::Table = saved.parse().unwrap();
        file["replay"]["reproduced"] = reproduced.into();
        file["replay"]["trials"] = 20.into();
        bench.write("regtest-findings/r.toml", file.to_string());
        "replay regtest-findings/r.toml"
    };
    bench.finding(replay(4), "exit");

    bench.write("cured", "");
    assert_eq!(bench.clean(replay(20))["trials"], 1);
    // A fault that comes one time in five escapes 20 trials more than once in a hundred times.
    let trials = bench.clean(replay(4))["trials"].as_u64().unwrap();
    assert!((21..200).contains(&trials), "{trials}");
}
