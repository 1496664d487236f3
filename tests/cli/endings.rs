//! How a library can end a plain run, and the signals that it finds there.

use crate::support::*;

fn bench() -> Bench {
    let bench = Bench::new();
    bench.library("e.so", "endings.c", "");
    bench
}

#[test]
fn leaving_by_exec_daemon_or_syscall_is_no_pass() {
    let bench = bench();
    let cases = [
        ("by_execl", "replaced the process with true in by_execl"),
        ("by_execvp", "replaced the process with true in by_execvp"),
        ("by_daemon", "daemon() in by_daemon"),
        ("by_syscall(0)", "status 0 in by_syscall"),
    ];
    for (call, summary) in cases {
        let finding = bench.finding(&format!("--call 'e.so:{call}'"), "exit");
        assert_has(&finding["summary"], summary);
    }
}

#[test]
fn the_same_calls_are_left_alone_where_the_process_goes_on() {
    let bench = bench();
    let calls = "--call e.so:exec_in_child=10 --call e.so:syscall_in_child=5 \
                 --call e.so:failed_exec=-1 --call e.so:other_syscall";
    bench.clean(calls);
    bench.clean(&format!("hunt --trials 10 {calls}"));
}

#[test]
fn quick_exit_is_reported_with_its_status() {
    let bench = bench();
    for command in ["", "hunt"] {
        let finding = bench.finding(&format!("{command} --call 'e.so:quick(3)'"), "exit");
        assert_has(&finding["summary"], "status 3 in quick");
    }
}

#[test]
fn of_threads_that_exit_at_once_the_one_that_is_named_gave_the_status() {
    let bench = bench();
    for _ in 0..100 {
        let finding = bench.finding(r#"8 --call 'e.so:leave({thread="index"})'"#, "exit");
        let summary = text(&finding["summary"]);
        let (_, thread) = summary.rsplit_once("thread-").unwrap();
        assert_has(summary, &format!("status {thread} in leave"));
    }
}

#[test]
fn sigpipe_is_as_the_parent_left_it() {
    let bench = bench();
    for (trap, ignored) in [("", 0), ("trap '' PIPE;", 1)] {
        // With a variable to set, regtest executes itself again.
        for options in ["", "--env A=b"] {
            let calls = format!(
                "--call e.so:sigpipe_is_ignored={ignored} --call e.so:child_survives_sigpipe={ignored}"
            );
            bench
                .shell(&format!("{trap} regtest 1 {options} {calls}"))
                .exits(0);
        }
    }
}

#[test]
fn a_report_to_a_closed_pipe_is_quiet_and_keeps_its_status() {
    let bench = bench();
    for (call, status) in [("other_syscall", 0), ("failed_exec", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let run = Run::of(bench.regtest(&format!("--call e.so:{call}")).stdout(writer));
        assert_eq!(run.exits(status).stderr, "");
    }
}
