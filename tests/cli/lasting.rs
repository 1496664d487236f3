//! A replay file as a regression test that a project commits.

use crate::support::*;

/// Hunts in the tracer, and gives the file's name in `races`.
fn record(bench: &Bench, flags: &str) -> String {
    bench.tracer(flags);
    let finding = bench.finding(
        &format!("hunt --strategy hold --time 3min --out races {TRACER}"),
        "wrong-result",
    );
    format!(
        "races/{}",
        text(&finding["replay"]).rsplit('/').next().unwrap()
    )
}

#[test]
fn it_fails_after_an_unrelated_change_and_passes_after_the_fix() {
    for flags in ["-g -O0", "-O2"] {
        let bench = Bench::new();
        let replay = format!("replay {} --trials 5", record(&bench, flags));
        assert_eq!(bench.json(&replay, 1)["found_again"], false);
        bench.tracer(&format!("{flags} {UNRELATED}"));
        let report = bench.json(&replay, 1);
        assert_eq!(report["found_again"], true);
        assert_has(&report["notes"], "found again");
        assert_has(&report["findings"][0]["cause"], "`session`");
        bench.tracer(&format!("{flags} -DFIXED"));
        bench
            .run(&replay)
            .exits(0)
            .prints("the schedule ran and passes");
    }
}

#[test]
fn a_slower_build_is_not_taken_for_a_fixed_one() {
    let bench = Bench::new();
    let replay = format!("replay {}", record(&bench, "-g -O0"));
    let slower = "sed 's/^int trace_event(void) {/& usleep(200000);/'";
    let build = "cc -g -shared -fPIC -include unistd.h -x c - -o t.so";
    bench
        .shell(&format!("{slower} {ROOT}/examples/tracer.c | {build}"))
        .exits(0);
    assert_eq!(bench.json(&replay, 1)["found_again"], true);
}

#[test]
fn a_stripped_library_is_known_by_the_shape_of_its_code() {
    let bench = Bench::new();
    let replay = format!("replay {}", record(&bench, "-s -O0"));
    bench.tracer(&format!("-s -O0 {UNRELATED}"));
    assert_eq!(bench.json(&replay, 1)["found_again"], true);
}

#[test]
fn a_place_that_is_gone_is_no_pass() {
    let bench = Bench::new();
    let replay = format!("replay {}", record(&bench, "-g -O0"));
    bench.write(
        "t.c",
        "static _Atomic long n; int trace_event(void) { n++; return 0; } \
        long trace_count(void) { return n; }",
    );
    bench.shell("cc -g -shared -fPIC t.c -o t.so").exits(0);
    bench.run(&replay).refuses("that place is gone");
}

#[test]
fn it_moves_with_its_project() {
    let bench = Bench::new();
    let file = record(&bench, "");
    let saved = bench.read(&file);
    assert!(!saved.contains(bench.path("").to_str().unwrap()), "{saved}");
    bench.shell("mkdir moved && mv races t.so moved").exits(0);
    bench.json(&format!("replay moved/{file}"), 1);
}

#[test]
fn a_commands_file_moves_and_outlasts_a_rebuild() {
    let bench = Bench::new();
    let build = |flags: &str| bench.program("one/late", "../../examples/late_thread.c", flags);
    build("-g");
    let hunt =
        "cd one && LD_LIBRARY_PATH=$PWD regtest hunt --strategy hold --time 3min -- $PWD/late";
    bench.shell(hunt).exits(1);
    build(&format!("-g {UNRELATED}"));
    let run = bench
        .shell("mv one two && ! grep /one two/*/*.toml && regtest replay two/*/*.toml --trials 3");
    run.exits(1).prints("found again");
}

#[test]
fn an_id_survives_the_rebuild_of_a_stripped_library() {
    let bench = Bench::new();
    let id = |flags: &str| {
        bench.library("r.so", "results.c", &format!("-s -O0 {flags}"));
        bench.finding("hunt --call r.so:crash_inside", "crash")["id"].clone()
    };
    assert_eq!(id(""), id(UNRELATED));
}
