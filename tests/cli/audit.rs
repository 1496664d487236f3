//! `regtest audit`.

use serde_json::{Value, json};

use crate::support::*;

/// Each search ends as soon as it is complete.
const AUDIT: &str = "audit 2 --time 20min";

fn statuses(report: &Value) -> Vec<&str> {
    let faults = report["faults"].as_array().unwrap().iter();
    let own = faults.filter(|fault| fault["part"] == "hunt" || fault["part"] == "race");
    own.map(|fault| text(&fault["status"])).collect()
}

#[test]
fn a_baseline_tells_new_unchanged_gone_and_not_reached() {
    let bench = Bench::new();
    let line = format!("{AUDIT} {TRACER}");
    bench.tracer("-g -O0 -DFIXED");
    let sound = bench.clean(&line);
    let parts = [
        "race",
        "reload",
        "hunt",
        "during-constructor",
        "during-fork",
        "during-exit",
    ];
    assert_eq!(column(&sound["parts"], "name"), json!(parts));
    bench.write("sound.json", sound.to_string());

    bench.tracer("-g -O0");
    let broken = bench.json(&format!("{line} --baseline sound.json"), 1);
    assert_eq!(statuses(&broken), ["new"]);
    bench.write("broken.json", format!("\u{feff}{broken}"));

    let against_broken = format!("{line} --baseline broken.json --junit j.xml");
    bench.tracer(&format!("-g -O0 {UNRELATED}"));
    let same = bench.json(&against_broken, 0);
    assert_eq!(statuses(&same), ["unchanged"]);
    assert_has(&bench.read("j.xml"), "the baseline has it too");

    let unchecked = bench.clean(&format!(
        "{AUDIT} --call t.so:trace_event --baseline broken.json"
    ));
    assert_eq!(statuses(&unchecked), ["not-reached"]);

    bench.tracer("-g -O0 -DFIXED");
    assert_eq!(statuses(&bench.clean(&against_broken)), ["gone"]);
    let elsewhere = bench.clean(&format!(
        "{AUDIT} --call t.so:trace_count --baseline broken.json"
    ));
    assert_eq!(statuses(&elsewhere), ["not-reached"]);
}

#[test]
fn a_count_of_all_threads_is_no_fault_and_a_known_race_excuses_no_certain_one() {
    let bench = Bench::new();
    let line = format!("{AUDIT} --call t.so:trace_event --check t.so:trace_count=2");
    bench.tracer("-g -DFIXED");
    let parts = &bench.json(&line, 0)["parts"];
    assert_eq!(
        entry(parts, "name", "during-constructor")["verdict"],
        "clean"
    );

    bench.tracer("-g");
    bench.write("known.json", bench.json(&line, 1).to_string());
    bench.write(
        "t.c",
        "int trace_event(void) { return 0; } int trace_count(void) { return 0; }",
    );
    bench.shell("cc -shared -fPIC t.c -o t.so").exits(0);
    let report = bench.json(&format!("{line} --baseline known.json"), 1);
    assert_eq!(statuses(&report)[0], "new");
}

#[test]
fn the_callers_faults_fail_it_only_when_asked() {
    let bench = Bench::new();
    bench.library("r.so", "programs/runtime.c", "-DFIXED");
    let line = format!("{AUDIT} --call r.so:launch");
    let report = bench.json(&line, 0);
    assert_eq!(
        entry(&report["parts"], "name", "during-fork")["verdict"],
        "fault"
    );
    assert_eq!(report["findings"][0]["excuse"], "caller-may-be-at-fault");
    bench.finding(&format!("{line} --strict"), "hang");
}

#[test]
fn what_does_not_apply_is_skipped_and_a_bad_baseline_is_refused() {
    let bench = Bench::new();
    bench
        .run("audit -- true")
        .exits(0)
        .prints("skipped reload, during-constructor");
    bench
        .run("audit --stack builtin --during fork")
        .refuses("leave them out");
    bench.write("hunt.json", r#"{"command": "hunt"}"#);
    bench.write("empty.json", "");
    for file in ["hunt.json", "empty.json", "absent.json"] {
        bench
            .run(&format!("audit --stack builtin --baseline {file}"))
            .refuses("is no baseline");
    }
}

#[test]
fn in_narrows_an_audit() {
    let bench = Bench::new();
    bench.library("racy.so", "races/early-publish.c", "");
    bench.write(
        "front.c",
        "int rt_init(void); int start(void) { return rt_init(); }",
    );
    bench
        .shell("cc -shared -fPIC front.c $PWD/racy.so -o front.so")
        .exits(0);
    let audit = "audit 2 --time 20s --call front.so:start --in";
    assert_has(
        &bench.json(&format!("{audit} racy"), 1)["notes"],
        "the search kept to racy",
    );
    bench.run(&format!("{audit} typo")).refuses("never loaded");
}

#[test]
fn a_deadlock_is_listed_once_whoever_else_is_stuck_behind_it() {
    let report = Bench::new().json("audit 4 --fault lock-order --only hip,roctx --time 20s", 1);
    let faults = report["faults"].as_array().unwrap().iter();
    let deadlocks = faults.filter(|fault| text(&fault["summary"]).contains("deadlock"));
    assert_eq!(deadlocks.count(), 1, "{}", report["faults"]);
}
