//! `--client`.

use crate::support::*;

const SERVER: &str = "sh -c 'exec ./server $REGTEST_TRIAL_DIR/port'";

fn bench_with_server(flags: &str) -> Bench {
    let bench = Bench::new();
    let line = format!(
        "cc -g -pthread {flags} {ROOT}/examples/server.c -o server && cp {ROOT}/examples/client.sh ."
    );
    bench.shell(&line).exits(0);
    bench
}

#[test]
fn a_race_of_the_first_requests_is_forced_and_its_file_keeps_the_client() {
    let line = format!("hunt --complete --time 3min --client ./client.sh -- {SERVER}");
    let bench = bench_with_server("");
    let finding = bench.finding(&line, "wrong-result");
    assert_has(&finding["summary"], "the client exited with status 1");
    assert_has(&finding["cause"], "`is_loaded`");
    bench.assert_replays(&finding);
    let export = bench.json(
        &format!("export '{}' --trials 1", text(&finding["replay"])),
        0,
    );
    assert_has(&export["reproducer_missing"], "a client");
    bench_with_server("-DFIXED").clean(&line);
}

#[test]
fn the_shutdown_is_watched_also_behind_a_wrapper() {
    let bench = bench_with_server("-DFIXED");
    bench.library("shutdown.so", "shutdown.c", "");
    for wrapper in ["", "trap : EXIT;"] {
        let doctor = |on_term: &str| {
            let server = format!(
                "{wrapper} ON_TERM={on_term} LD_PRELOAD=./shutdown.so ./server $REGTEST_TRIAL_DIR/port; exit"
            );
            format!("doctor --timeout 3s --client ./client.sh -- bash -c '{server}'")
        };
        bench.clean(&doctor("0"));
        bench.clean(&doctor("143"));
        bench.finding(&doctor("3"), "exit");
        bench.finding(&doctor("crash"), "crash");
        assert_has(
            &bench.finding(&doctor("hang"), "hang")["cause"],
            "has not ended after SIGTERM",
        );
    }
}

#[test]
fn a_server_that_nobody_uses_is_neither_a_hang_nor_a_pass() {
    let bench = bench_with_server("-DFIXED");
    let hunt = |options: &str| bench.run(&format!("hunt --timeout 1s {options} -- {SERVER}"));
    hunt("").refuses("--client");
    hunt("--client true").refuses("let the client wait");
    hunt("--client false").refuses("let the client wait");
    hunt("--client 'sleep 100'").refuses("the client has not ended");
    hunt("--client ./absent").refuses("the client could not run");
    hunt("--client ' '").refuses("the client is empty");
    bench
        .run("hunt --client 'sleep 100' -- true")
        .refuses("had taken no connection");
    bench
        .run("hunt --client true")
        .refuses("a client needs a server");
    bench
        .run(&format!(
            "orders --timeout 500ms --preload libm.so.6 --preload libdl.so.2 -- {SERVER}"
        ))
        .refuses("--client");
    bench.finding("hunt --timeout 1s -- sleep 100", "hang");
}

#[test]
fn a_guard_waits_for_a_client_that_has_become_slower() {
    let bench = bench_with_server("");
    let line = format!("hunt --time 3min --client ./client.sh -- {SERVER}");
    let finding = bench.finding(&line, "wrong-result");
    let replay = format!("replay '{}'", text(&finding["replay"]));
    bench.write(
        "client.sh",
        bench.read("client.sh").replace("sleep 0.03", "sleep 1"),
    );
    bench.finding(&replay, "wrong-result");
    bench
        .shell(&format!(
            "cc -g -pthread -DFIXED {ROOT}/examples/server.c -o server"
        ))
        .exits(0);
    bench.clean(&replay);
}

#[test]
fn a_request_that_comes_while_many_threads_are_looked_at_is_waited_for() {
    let bench = bench_with_server("");
    bench.library("idlers.so", "idlers.c", "");
    let server = SERVER.replace("exec", "LD_PRELOAD=./idlers.so exec");
    let line = format!("hunt --time 3min --client ./client.sh -- {server}");
    let finding = bench.finding(&line, "wrong-result");
    assert_has(&finding["cause"], "`is_loaded`");
    bench.assert_replays(&finding);
}

#[test]
fn a_wrapper_that_dies_before_its_server_leaves_nothing_unsearched() {
    bench_with_server("-DFIXED").clean(
        "hunt --complete --time 3min --client ./client.sh -- sh -c './server $REGTEST_TRIAL_DIR/port; exit'",
    );
}

#[test]
fn a_server_may_end_by_itself_after_its_last_answer() {
    let bench = Bench::new();
    bench.program("once", "serves_once.c", "");
    bench.clean("hunt --trials 30 --client './once client' -- ./once");
}
