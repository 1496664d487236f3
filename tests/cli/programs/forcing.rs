//! Races that a hunt forces inside a program.

use super::*;

/// The race is found, named and replayed, and the search of the fixed twin is complete.
fn forces(command: &str) -> serde_json::Value {
    let bench = bench_with_runtime("");
    let finding = bench.finding(&format!("{HUNT} -- {command}"), "crash");
    assert_has(&finding["cause"], "`queue`");
    assert_eq!(finding["race"], true);
    bench.assert_replays(&finding);

    let fixed = bench_with_runtime("-DFIXED");
    let report = fixed.clean(&format!("{HUNT} --complete -- {command}"));
    assert_eq!(report["coverage"]["complete"], true);
    finding
}

#[test]
fn the_main_thread_is_held_until_a_late_one_comes() {
    let finding = forces("./app late");
    assert_has(&finding["cause"], "needs main to be delayed by about");
    assert_has(&finding["schedule"], "while main.1 overtook it");
}

#[test]
fn the_wait_at_an_entrance_counts_towards_the_delay() {
    let bench = Bench::new();
    let example = std::fs::read_to_string(format!("{ROOT}/examples/late_thread.c")).unwrap();
    bench.write("late.c", example.replace("usleep(30000)", "usleep(300000)"));
    bench.shell("cc -pthread late.c -o late").exits(0);
    let finding = bench.finding(&format!("{HUNT} -- ./late"), "crash");
    // The other thread overtakes in microseconds, once it has slept.
    let mut delays = text(&finding["cause"]).split("by about ").skip(1);
    assert!(delays.any(|delay| !delay.contains("µs")), "{finding:#}");
}

#[test]
fn the_delay_lasts_for_as_long_as_the_other_thread_kept_looking() {
    let bench = Bench::new();
    bench.program("app", "programs/heartbeat.c", "-g");
    let finding = bench.finding(&format!("{HUNT} -- ./app"), "crash");
    // The first look comes at once, and the fatal one 80 ms later. A range ends with the latter.
    let cause = finding["cause"].as_str().unwrap();
    let (longest, _) = cause.split_once(" ms (main, ").expect(cause);
    let longest: f64 = longest.rsplit(' ').next().unwrap().parse().unwrap();
    assert!(longest > 60.0, "{cause}");
}

#[test]
fn a_late_thread_is_found_in_code_that_has_gone_warm() {
    let bench = bench_with_runtime("");
    let finding = bench.finding(&format!("{HUNT} -- ./app warm"), "crash");
    assert_has(&finding["cause"], "`queue`");
    bench.assert_replays(&finding);
    bench_with_runtime("-DFIXED").clean(&format!("{HUNT} --trials 30 -- ./app warm"));
}

#[test]
fn a_race_in_a_pool_replays() {
    let bench = bench_with_runtime("");
    let finding = bench.finding(&format!("{HUNT} -- ./app pool"), "crash");
    bench.assert_replays(&finding);
}

#[test]
fn a_forked_worker_is_followed_behind_a_launcher() {
    let finding = forces("sh -c 'true && env ./app worker; exit 0'");
    assert_has(&finding["summary"], "child process app");
}

#[test]
fn the_executable_itself_is_searched() {
    let bench = Bench::new();
    let linked = format!("-rdynamic {}", fixture("runtime.c"));
    bench.program("app", "programs/app.c", &linked);
    let report = bench.json(&format!("{HUNT} -- ./app late"), 1);
    assert_has(&report["findings"][0]["cause"], "`queue` (launch, app+0x");
}

#[test]
fn in_narrows_the_search_and_refuses_what_never_loads() {
    let bench = bench_with_runtime("");
    bench.finding(&format!("{HUNT} --in runtime -- ./app late"), "crash");
    let report = bench.clean(&format!("{HUNT} --complete --in app -- ./app late"));
    assert_has(&report["notes"], "the search kept to app");
    bench
        .run(&format!("{HUNT} --in libnothing -- ./app late"))
        .refuses("never loaded");
}

#[test]
fn in_follows_a_link_and_skip_leaves_a_library_out() {
    let bench = bench_with_runtime("");
    bench.shell("ln -s runtime.so alias.so").exits(0);
    let report = bench.json(&format!("{HUNT} --in alias.so --in typo -- ./app late"), 1);
    assert_has(&report["notes"], "goes by typo");
    let report = bench.clean(&format!(
        "{HUNT} --complete --skip runtime --skip typo -- ./app late"
    ));
    assert_has(&report["notes"], "the search left out runtime and typo");
    assert_has(&report["notes"], "goes by typo");
}

#[test]
fn only_anchors_carry_a_schedule_into_a_fixed_build() {
    let bench = bench_with_runtime("");
    let finding = bench.finding(&format!("{HUNT} -- ./app late"), "crash");
    bench.library("runtime.so", "programs/runtime.c", "-DFIXED");
    let file = text(&finding["replay"]);
    let replay = format!("replay '{file}'");
    assert_eq!(bench.clean(&replay)["found_again"], true);
    bench.drop_anchors(file);
    bench.run(&replay).refuses("no longer apply");
}

#[test]
fn a_search_that_is_cut_short_is_no_pass() {
    let bench = bench_with_runtime("-DFIXED");
    let report = bench.json("hunt --complete --trials 3 -- ./app late", 3);
    assert_eq!(report["verdict"], "inconclusive");
}

#[test]
fn a_thread_is_held_through_exit_and_through_fork() {
    let bench = Bench::new();
    bench.program("racy", "programs/endings.c", "");
    bench.program("sound", "programs/endings.c", "-DFIXED");
    for (which, kind) in [("exit", "crash"), ("fork", "hang")] {
        bench.finding(&format!("{HUNT} --complete -- ./racy {which}"), kind);
        bench.clean(&format!("{HUNT} --complete -- ./sound {which}"));
    }
}

#[test]
fn a_static_program_is_searched_without_symbols() {
    let bench = Bench::new();
    bench.program("app", "../../examples/late_thread.c", "-static -s");
    bench.finding(&format!("{HUNT} --complete -- ./app"), "crash");
}

#[test]
fn a_late_threads_wrong_status_is_not_taken_for_a_watchdogs() {
    let bench = Bench::new();
    bench.program("racy", "programs/dispatch.c", "-g");
    let finding = bench.finding(&format!("{HUNT} -- ./racy"), "exit");
    assert_has(&finding["cause"], "`kernel`");
    bench.assert_replays(&finding);
}

#[test]
fn a_use_before_the_setting_up_has_its_cause() {
    let bench = Bench::new();
    for flags in ["-g", "-g -DLOGS"] {
        bench.program("racy", "programs/early_worker.c", flags);
        let finding = bench.finding(&format!("{HUNT} -- ./racy"), "exit");
        assert_has(&finding["cause"], "main.1 read `limit`");
        assert_has(&finding["cause"], "before main wrote it");
        bench.assert_replays(&finding);
    }
    bench.program("sound", "programs/early_worker.c", "-DFIXED");
    bench.clean(&format!("{HUNT} --complete -- ./sound"));
}

#[test]
fn a_command_whose_first_runs_fail_is_still_searched() {
    let bench = Bench::new();
    bench.write("unlucky.sh", "echo >> runs; test $(wc -l < runs) -gt 6");
    let report = bench.json("hunt --time 1min --jobs 1 -- sh unlucky.sh", 1);
    let holds = report["coverage"]["trials"]["hold"].as_u64();
    assert!(holds > Some(0), "{report:#}");
}
