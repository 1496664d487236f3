//! `regtest N`.

use serde_json::json;

use crate::support::*;

#[test]
fn the_builtin_stack_is_witnessed_and_labelled_a_stand_in() {
    let bench = Bench::new();
    let report = bench.clean("8 --stack builtin");
    assert_eq!(
        [
            &report["format"],
            &report["stand_in"],
            &report["threads"],
            &report["trials"]
        ],
        [&json!(1), &json!(true), &json!(8), &json!(1)]
    );
    assert_eq!(
        column(&report["steps"], "name"),
        json!(["hipInit", "hsa_init", "roctxRangePushA", "roctxRangePop"])
    );
    assert_eq!(report["steps"][2]["results"], json!(vec![0; 8]));
    assert_eq!(
        column(&report["witness"], "registrations"),
        json!([1, 1, 1])
    );
    assert_eq!(entry(&report["witness"], "role", "roctx")["calls"], 8);

    let printed = bench
        .run("8 --stack builtin")
        .exits(0)
        .prints("8 of 8 pushes")
        .stdout;
    let parts: Vec<&str> = printed.split("\n\n").collect();
    assert!(printed.lines().count() <= 24 && !printed.contains('\x1b'));
    assert!(parts[0].contains("stand-ins") && parts[parts.len() - 1].contains("stand-ins"));
}

#[test]
fn the_sound_stack_raises_no_alarm() {
    let bench = Bench::new();
    for line in [
        "1",
        "1024",
        "8",
        "8 --crossed",
        "3 --crossed --open-mode global,now",
    ]
    .repeat(5)
    {
        bench.clean(&format!("{line} --stack builtin"));
    }
}

#[test]
fn it_leaves_nothing_behind_and_needs_no_writable_folder() {
    let bench = Bench::new();
    bench.clean("HOME=/nonexistent TMPDIR=/nonexistent --stack builtin");
    assert_eq!(bench.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn calls_get_their_arguments_and_are_judged_by_their_results() {
    let bench = Bench::with_behaviours();
    bench.clean(
        r#"--call 'b.so:sum(40, -1, "abc")=42' --call ./b.so:seven=0,7 --call b.so:only_once=any"#,
    );
    bench.clean(r#"--call 'b.so:is_my_name({thread="name"})' --call 'b.so:fill({buffer=4})'"#);
    assert_eq!(
        bench.clean(r#"3 --call 'b.so:echo({thread="index"})=any'"#)["steps"][0]["results"],
        json!([0, 1, 2])
    );
    let finding = bench.finding("--call b.so:seven", "wrong-result");
    assert_has(&finding["summary"], "seven returned 7");
    assert_eq!(finding["race"], false);
}

#[test]
fn no_device_is_clean_only_from_every_thread() {
    let bench = Bench::new();
    let hsa = |first: &str, later: &str| {
        format!(
            "--lib hsa={}",
            bench.library(
                "hsa.so",
                "runtimes.c",
                &format!("-DHSA -DFIRST={first} -DLATER={later}")
            )
        )
    };
    bench
        .run(&hsa("0x1008", "0x1008"))
        .exits(0)
        .prints("no device");
    assert_has(
        &bench.finding(&hsa("0", "0x1008"), "wrong-result")["summary"],
        "both succeeded and found no device",
    );
    assert_has(
        &bench.finding(&hsa("0x1000", "0x1000"), "wrong-result")["summary"],
        "returned 4096",
    );
}

#[test]
fn range_depths_must_balance() {
    let bench = Bench::new();
    bench.library("sound.so", "runtimes.c", "-DLEGACY_ROCTX");
    bench.library("leaky.so", "runtimes.c", "-DLEGACY_ROCTX -DLEAKY");
    bench.clean("--lib roctx=sound.so");
    assert_has(
        &bench.finding("--lib roctx=leaky.so", "wrong-result")["summary"],
        "do not balance",
    );
}

#[test]
fn a_library_that_exits_is_a_fault_even_with_status_zero() {
    let bench = Bench::with_behaviours();
    for call in ["exit_zero", "exit_abruptly"] {
        assert_has(
            &bench.finding(&format!("--call b.so:{call}"), "exit")["summary"],
            &format!("status 0 in {call}"),
        );
    }
    bench.clean("--call b.so:fork_a_worker");
    bench.library("quitter.so", "runtimes.c", "-DQUITTER");
    assert_has(
        &bench.finding("--call quitter.so:f", "exit")["summary"],
        "while loading",
    );
    bench.run("--stack builtin --junit r.xml").exits(0);
    bench
        .run("LD_PRELOAD=./quitter.so --stack builtin --junit r.xml")
        .refuses("before main");
    assert_has(&bench.read("r.xml"), "before main");
    bench
        .run("--stack builtin --preload quitter.so")
        .refuses("before main");
    assert_has(
        &bench.finding("hunt --stack builtin --preload quitter.so", "exit")["summary"],
        "status 0 before main",
    );
}

#[test]
fn a_fatal_signal_names_the_thread_and_step_and_kills_the_process() {
    let bench = Bench::with_behaviours();
    let run = |call: &str| {
        bench.shell(&format!(
            "ulimit -c 0; exec regtest 1 --call 'b.so:{call}' --json"
        ))
    };
    assert!(
        !run("crash")
            .exits(-libc::SIGSEGV)
            .complains("SIGSEGV on thread-0 during crash")
            .complains("regtest hunt")
            .stdout
            .contains('{')
    );
    run("overflow(0)")
        .exits(-libc::SIGSEGV)
        .complains("during overflow");
    assert_eq!(
        run("crash_at_exit")
            .exits(-libc::SIGABRT)
            .complains("at exit")
            .stdout,
        ""
    );
    run("survive_a_fault").exits(0);
}

#[test]
fn the_watchdog_names_the_stuck_threads_and_spares_the_slow() {
    let bench = Bench::with_behaviours();
    assert_has(
        &bench.finding("2 --call b.so:fine --call b.so:hang --timeout 2s", "hang")["summary"],
        "thread-0, thread-1 stuck in hang",
    );
    bench.clean(&format!("2 {} --timeout 2s", "--call b.so:nap ".repeat(8)));
}

#[test]
fn the_race_runs_in_this_very_process_with_its_variables_set() {
    let bench = Bench::with_behaviours();
    let run = bench.shell(
        "exec regtest --call libc.so.6:getpid=$$ --call b.so:has_variable --env 'GREETING=a b=c' --preload b.so --json",
    );
    assert_eq!(run.exits(0).json()["verdict"], "clean");
}

#[test]
fn logging_is_off_until_asked_for() {
    let bench = Bench::new();
    assert_eq!(bench.run("--stack builtin").stderr, "");
    bench
        .run("--stack builtin -v")
        .complains("hipInit comes from");
    bench
        .run("RUST_LOG=debug --stack builtin")
        .complains("hipInit comes from");
}

#[test]
fn a_c_function_with_the_name_of_a_mangled_type_keeps_its_name() {
    let bench = Bench::new();
    bench.write("b.c", "int b(void) { return *(volatile int *)8; }");
    for flags in ["", "-g"] {
        bench.library("b.so", &bench.path("b.c").display().to_string(), flags);
        let finding = bench.finding("hunt --call b.so:b", "crash");
        assert_has(&finding["summary"], "SIGSEGV in b ");
        assert!(
            !finding["stacks"].to_string().contains("bool"),
            "{finding:#}"
        );
    }
}
