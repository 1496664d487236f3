//! `hunt --baseline`.

use serde_json::json;

use crate::support::*;

const HUNT: &str = "hunt --strategy hold --complete --time 3min";

#[test]
fn a_known_race_is_passed_and_hides_no_other_that_ends_alike() {
    let bench = Bench::new();
    let build = |theirs: u32, ours: u32| {
        bench.program(
            "app",
            "two_races.c",
            &format!("-DTHEIRS={theirs} -DOURS={ours}"),
        )
    };
    let against = format!("{HUNT} --baseline known.json -- ./app");
    build(1, 0);
    bench.write(
        "known.json",
        bench.json(&format!("{HUNT} -- ./app"), 1).to_string(),
    );
    let same = bench.clean(&against);
    assert_eq!(column(&same["faults"], "status"), json!(["unchanged"]));

    build(1, 1);
    let both = bench.json(&against, 1);
    assert_has(&both["findings"][0]["cause"], "`ours_");
    assert_eq!(both["faults"][0]["status"], "new");
    bench.write("known.json", both.to_string());
    bench
        .run(&against)
        .exits(0)
        .prints("apart from 2 known faults");

    build(0, 0);
    assert_eq!(
        column(&bench.clean(&against)["faults"], "status"),
        json!(["not-reached", "not-reached"])
    );
}

/// With an argument, the command has a second race.
fn assert_only_second_race_is_new(bench: &Bench, command: &str, second: &str) {
    let first = bench.json(&format!("{HUNT} -- {command}"), 1);
    bench.write("known.json", first.to_string());
    let against = format!("{HUNT} --baseline known.json -- {command}");
    bench
        .run(&against)
        .exits(0)
        .prints("apart from 1 known fault");
    let both = bench.json(&format!("{against} second"), 1);
    assert_has(&both["findings"][0]["cause"], second);
}

#[test]
fn a_known_race_on_the_heap_hides_no_other_in_its_function() {
    let bench = Bench::new();
    bench.program("app", "two_heap_races.c", "-g");
    assert_only_second_race_is_new(&bench, "./app", "two_heap_races.c:21");
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_a_known_race_on_an_attribute_hides_none_of_another_class() {
    let command = format!("/usr/bin/python3 {ROOT}/tests/fixtures/jobs/two_classes.py");
    assert_only_second_race_is_new(&Bench::new(), &command, "Ours.look_up");
}

#[test]
fn a_known_fault_that_no_trial_gets_past_is_no_pass() {
    let bench = Bench::new();
    bench.write(
        "known.json",
        bench.json("hunt --trials 20 -- false", 1).to_string(),
    );
    let against = "hunt --trials 20 --baseline known.json";
    bench
        .run(&format!("{against} -- false"))
        .exits(3)
        .prints("no trial got past");
    bench.finding(&format!("{against} -- sh -c 'exit 2'"), "exit");
}

#[test]
fn a_baseline_must_list_its_faults() {
    let bench = Bench::new();
    bench.write(
        "old.json",
        r#"{"format": 1, "command": "hunt", "findings": []}"#,
    );
    bench
        .run("hunt --baseline old.json -- true")
        .refuses("no list of faults");
    bench
        .run("hunt --baseline absent.json -- true")
        .refuses("absent.json");
}
