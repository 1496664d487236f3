//! `regtest hunt`.

use serde_json::json;

use crate::support::*;

/// Generous, because it is only used up when a test is about to fail.
const TIME: &str = "--time 60s";

/// Finds a planted race in a stripped library, replays it, and leaves its sound twin alone.
fn planted(source: &str, kind: &str) {
    let bench = Bench::new();
    let code = std::fs::read_to_string(format!("{ROOT}/tests/fixtures/races/{source}")).unwrap();
    let symbols = code
        .lines()
        .next()
        .unwrap()
        .strip_prefix("// calls:")
        .unwrap()
        .split_whitespace();
    let calls: String = symbols
        .map(|symbol| format!(" --call case.so:{symbol}"))
        .collect();
    bench.library("case.so", &format!("races/{source}"), "-s");
    bench.assert_replays(&bench.finding(&format!("hunt {TIME}{calls}"), kind));

    bench.library("case.so", &format!("races/{source}"), "-s -DFIXED");
    let report = bench.clean(&format!("hunt --trials 200{calls}"));
    assert!(
        report["trials"] == 200 && report["coverage"]["holds"]["sites_held"].as_u64() > Some(0),
        "{report:#}"
    );
}

macro_rules! planted {
    ($($name:ident: $source:literal => $kind:literal,)*) => {
        $(#[test] fn $name() { planted($source, $kind) })*
    };
}

planted! {
    finds_a_double_init: "double-init.c" => "wrong-result",
    finds_an_early_publish: "early-publish.c" => "crash",
    finds_a_last_user_with_two_holds: "last-user.c" => "crash",
    finds_a_window_behind_spinning_waiters: "late-window.c" => "wrong-result",
    finds_a_lock_order_deadlock: "lock-order.c" => "hang",
    finds_a_deadlock_beside_a_sleeping_helper: "deadlock-beside-sleeper.c" => "hang",
    finds_a_window_in_a_loops_last_round: "last-slot.c" => "wrong-result",
    finds_a_lost_client: "lost-client.c" => "wrong-result",
    finds_a_missed_wakeup: "missed-wakeup.c" => "hang",
    finds_a_deadlock_of_spin_locks: "spin-deadlock.c" => "hang",
    finds_a_race_with_the_librarys_own_thread: "eager-helper.c" => "wrong-result",
    finds_a_hang_of_three_threads_beside_a_polling_helper: "signal-one.c" => "hang",
    finds_a_half_built_singleton: "lazy-singleton.cpp" => "crash",
}

#[test]
fn a_crash_comes_with_its_stack_schedule_rate_and_command() {
    let bench = Bench::new();
    bench.library("case.so", "races/lazy-singleton.cpp", "-g");
    let finding = bench.finding(
        &format!("hunt --strategy hold {TIME} --call case.so:rt_init"),
        "crash",
    );
    assert_has(
        &finding["stacks"][0]["frames"],
        "runtime::Registry::version_of(",
    );
    assert_has(&finding["stacks"][0]["frames"], "lazy-singleton.cpp:12");
    assert_has(&finding["output"], "std::out_of_range");
    assert_has(&finding["schedule"], "thread-0 held at `");
    assert_has(&finding["schedule"], "while thread-1 ran `rt_init`");
    assert_eq!(finding["race"], true);
    let rate = entry(&finding["rates"], "strategy", "hold");
    let [failed, trials, low, high] =
        ["failed", "trials", "low", "high"].map(|key| rate[key].as_f64().unwrap());
    // The survey passes, so some trials fail and some do not.
    assert!(1.0 <= failed && failed < trials, "{rate}");
    let share = failed / trials;
    assert!(
        0.0 < low && low < share && share < high && high < 1.0,
        "{rate}"
    );
    bench
        .shell(&format!("cd /; {}", text(&finding["replay_command"])))
        .exits(1);
}

#[test]
fn a_deadlock_names_who_holds_each_lock() {
    let finding = Bench::new().finding(&format!("hunt --fault lock-order {TIME}"), "hang");
    assert_has(
        &entry(&finding["stacks"], "thread", "thread-0")["state"],
        "held by thread-1",
    );
    assert_has(
        &entry(&finding["stacks"], "thread", "thread-1")["state"],
        "held by thread-0",
    );
    assert_has(
        entry(&finding["stacks"], "thread", "thread-1"),
        "rocprofiler_register_library_api_table",
    );
}

#[test]
fn every_builtin_fault_is_found_and_the_sound_stack_is_left_alone() {
    let bench = Bench::new();
    for (fault, kind) in [
        ("early-publish", "lost-call"),
        ("refused-overlap", "lost-registration"),
        ("double-registration", "double-registration"),
    ] {
        bench.assert_replays(&bench.finding(&format!("hunt --fault {fault} {TIME}"), kind));
    }
    bench
        .run("hunt --stack builtin --trials 500")
        .exits(0)
        .prints("sites reached were held")
        .prints("does not prove");
}

#[test]
fn holds_reach_dependencies_and_libraries_opened_during_the_call() {
    let bench = Bench::new();
    let back = bench.library("back.so", "races/double-init.c", "-s");
    for link in [back.clone(), format!("-DBACK='\"{back}\"'")] {
        bench.library("front.so", "front.c", &link);
        let finding = bench.finding(
            &format!("hunt --strategy hold {TIME} --call front.so:front_init"),
            "wrong-result",
        );
        assert_has(&finding["schedule"], "held at `rt_init+");
        bench.assert_replays(&finding);
    }
}

#[test]
fn what_fails_on_one_thread_is_no_race() {
    let bench = Bench::with_behaviours();
    let crash = bench.finding("hunt --call b.so:crash", "crash");
    assert_eq!(
        (&crash["race"], &crash["output"]),
        (&json!(false), &json!(["last words"]))
    );
    assert_has(&crash["stacks"], "behaviours.c:");
    let others = [
        ("exit_zero", "exit"),
        ("exit_abruptly", "exit"),
        ("crash_at_exit", "crash"),
        ("hang", "hang"),
        ("abort_into_a_hang", "hang"),
        ("only_once", "wrong-result"),
    ];
    for (call, kind) in others {
        assert_eq!(
            bench.finding(&format!("hunt {TIME} --call b.so:{call}"), kind)["race"],
            false,
            "{call}"
        );
    }
}

#[test]
fn a_stack_goes_on_through_a_signal_handler() {
    let finding = Bench::with_behaviours().finding("hunt --call b.so:abort_into_a_hang", "hang");
    assert_has(&finding["stacks"][0]["frames"], "abort_into_a_hang");
}

#[test]
fn a_stack_names_the_step_even_after_a_tail_call() {
    let bench = Bench::new();
    bench.library("case.so", "races/early-publish.c", "-g");
    let finding = bench.finding(&format!("hunt {TIME} --call case.so:rt_init"), "crash");
    assert_has(&finding["stacks"][0]["frames"], "rt_init");
    assert_has(&finding["schedule"], "(early-publish.c:21)");
}

#[test]
fn orders_that_fail_on_one_thread_are_dropped_and_listed() {
    let report =
        Bench::with_behaviours().clean("hunt --trials 200 --call b.so:open_it --call b.so:use_it");
    assert_eq!(
        column(&report["coverage"]["dropped_orders"], "calls"),
        json!([["use_it", "open_it"]])
    );
}

#[test]
fn slow_or_odd_but_sound_libraries_raise_no_alarm() {
    let bench = Bench::with_behaviours();
    for call in [
        "wait_for_alarm",
        "spin_for_helper",
        "poll_for_helper",
        "spin_on_clock",
    ] {
        bench.clean(&format!("hunt 2 --trials 4 --call b.so:{call}"));
    }
    for call in [
        "survive_a_fault",
        "fork_a_worker",
        "same_process",
        "sees_every_core",
    ] {
        assert_eq!(
            bench.clean(&format!("hunt --trials 60 --call b.so:{call}"))["trials"],
            60
        );
    }
    bench.library("slow.so", "races/slow-but-sound.c", "");
    assert_eq!(
        bench.clean("hunt --time 1ms --call slow.so:rt_init")["trials"],
        1
    );
}

#[test]
fn keep_going_collects_each_distinct_fault_once() {
    let bench = Bench::new();
    let report = bench.json(
        "hunt --fault early-publish --keep-going --strategy hold --trials 2000",
        1,
    );
    let findings = report["findings"].as_array().unwrap();
    assert_eq!(
        column(&report["findings"], "kind"),
        json!(["lost-call", "lost-call"])
    );
    assert!(
        findings[0]["id"] != findings[1]["id"]
            && findings
                .iter()
                .all(|finding| finding["rates"][0]["failed"].as_u64() > Some(1))
    );
}

#[test]
fn shards_split_the_holds_and_give_equal_faults_one_name() {
    let bench = Bench::new();
    bench.library("twin.so", "races/early-publish.c", "-DFIXED");
    let held = |shard: &str| {
        let report = bench.clean(&format!(
            "hunt 2 --strategy hold --trials 300 {TIME} --call twin.so:rt_init --shard {shard}"
        ));
        report["coverage"]["holds"]["sites_held"].as_u64().unwrap()
    };
    let halves = [held("0/2"), held("1/2")];
    let whole = held("0/1");
    // Both shards hold at the sites of a conflict that their own holds bring to light.
    assert!(halves[0] + halves[1] >= whole, "{halves:?} of {whole}");
    assert!(
        halves.iter().all(|&half| half < whole),
        "{halves:?} of {whole}"
    );

    let replay = |shard: u32| {
        bench.finding(
            &format!("hunt --fault early-publish --only hip {TIME} --shard {shard}/2"),
            "lost-call",
        )["replay"]
            .clone()
    };
    assert_eq!(replay(0), replay(1));
    assert_eq!(
        bench.path("regtest-findings").read_dir().unwrap().count(),
        1
    );
}

#[test]
fn without_ptrace_it_says_so_and_runs_the_rest() {
    let bench = Bench::with_behaviours();
    bench.program("refuse", "refuse_ptrace.c", "");
    let hunt = |options: &str| bench.shell(&format!("./refuse '{REGTEST}' hunt {options}"));
    hunt("--stack builtin --trials 20")
        .exits(0)
        .prints("holds and stacks are unavailable")
        .prints("crossed");
    hunt("--call b.so:crash").exits(1).prints("SIGSEGV");
}

#[test]
fn a_command_is_repeated_with_rates_stacks_and_a_replay_file() {
    let bench = Bench::new();
    bench.program(
        "flaky",
        "ordered.c",
        "-g '-DJUDGE=(coin() ? *(volatile int *)8 : 0)'",
    );
    let finding = bench.finding(&format!("hunt {TIME} -- ./flaky"), "crash");
    assert_has(&finding["stacks"][0]["frames"][0], "judge");
    // All 40 pass once in 2^40 runs.
    bench
        .shell(&format!(
            "cd /; {} --trials 40",
            text(&finding["replay_command"])
        ))
        .exits(1);

    assert_eq!(
        bench.clean("hunt --trials 5 -- sh -c 'sleep 0.1 | cat'")["trials"],
        5
    );
    assert_eq!(
        bench.finding("hunt -- sh -c 'exit 3'", "exit")["race"],
        false
    );
    bench.program(
        "stuck",
        "ordered.c",
        "-include unistd.h '-DJUDGE=pause() + 1'",
    );
    assert_has(
        &bench.finding("hunt --timeout 2s --time 1s -- ./stuck", "hang")["stacks"][0]["frames"],
        "pause",
    );
}
