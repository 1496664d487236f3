//! `regtest replay`.

use std::io::BufReader;
use std::process::Stdio;

use serde_json::Value;

use crate::support::*;

fn hunted() -> (Bench, String) {
    let bench = Bench::new();
    bench.library("case.so", "races/early-publish.c", "");
    let file = text(
        &bench.finding(
            "hunt --strategy hold --time 60s --call case.so:rt_init",
            "crash",
        )["replay"],
    )
    .to_owned();
    (bench, file)
}

#[test]
fn it_works_from_elsewhere_with_the_library_moved() {
    let (bench, file) = hunted();
    bench
        .shell(&format!(
            "mkdir 'é e'; mv case.so 'é e/renamed.so'; mv '{file}' 'é e/r.toml'"
        ))
        .exits(0);
    bench.run("replay 'é e/r.toml'").refuses("--lib");
    assert_eq!(
        bench.json(
            "replay 'é e/r.toml' --lib 'case.so=é e/renamed.so' --trials 3",
            1
        )["trials"],
        3
    );
}

#[test]
fn without_anchors_another_build_is_never_called_fixed() {
    let (bench, file) = hunted();
    bench.drop_anchors(&file);
    bench.library("case.so", "races/early-publish.c", "-DFIXED");
    bench
        .run(&format!("replay '{file}'"))
        .refuses("no longer apply");
    bench.clean(&format!("hunt --scenario '{file}' --trials 50"));
}

#[test]
fn a_fault_that_does_not_come_back_exits_zero() {
    let (bench, file) = hunted();
    let original = bench.read(&file).replace("holds = 1", "holds = 0");
    bench.write(
        &file,
        original
            .split("[[replay.schedule.turns.hold]]")
            .next()
            .unwrap(),
    );
    assert_eq!(
        bench.clean(&format!("replay '{file}' --trials 3"))["reproduced"],
        0
    );
}

#[test]
fn a_fault_of_another_kind_is_not_clean() {
    let (bench, file) = hunted();
    let as_a_hang = bench
        .read(&file)
        .replace("kind = \"crash\"", "kind = \"hang\"");
    bench.write(&file, as_a_hang);
    let report = bench.json(&format!("replay '{file}' --trials 3"), 1);
    assert_eq!(report["findings"][0]["kind"], "crash");
    assert_eq!(report["reproduced"], 0);
    assert_has(&report["notes"], "another kind");
}

#[test]
fn stop_leaves_the_process_for_a_debugger_until_regtest_ends() {
    let (bench, crash) = hunted();
    let others = [("early-publish", "lost-call"), ("lock-order", "hang")]
        .map(|(fault, kind)| bench.finding(&format!("hunt --time 60s --fault {fault}"), kind));
    for file in [
        &crash,
        text(&others[0]["replay"]),
        text(&others[1]["replay"]),
    ] {
        let mut regtest = bench
            .regtest(&format!("replay '{file}' --stop --trials 5 --json"))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut values =
            serde_json::Deserializer::from_reader(BufReader::new(regtest.stdout.take().unwrap()))
                .into_iter::<Value>();
        let pid = values.next().unwrap().unwrap()["stopped_pid"].to_string();
        eventually("the process is stopped, and free to be attached to", || {
            process_state(&pid) == Some('T')
        });
        regtest.kill().unwrap();
        regtest.wait().unwrap();
        eventually("the process ends with regtest", || {
            process_state(&pid).is_none()
        });
    }
}

#[test]
fn a_file_for_another_releases_stand_ins_still_replays() {
    let bench = Bench::new();
    let released = bench.read(&format!("{ROOT}/tests/compat/replay-builtin-1.toml"));
    // Whatever this compiler makes of the stand-in, it is not that build.
    bench.write(
        "r.toml",
        released.replace("build_id = \"", "build_id = \"00"),
    );
    let report = bench.json("replay r.toml --trials 5", 1);
    assert_eq!(report["findings"][0]["kind"], "double-registration");
    assert_has(&report["notes"], "found again");

    let hunt = "hunt --strategy hold --time 60s --fault double-registration";
    let own = bench.finding(hunt, "double-registration");
    let report = bench.json(&format!("replay '{}'", text(&own["replay"])), 1);
    assert_eq!(report["notes"].to_string().find("found again"), None);
}

/// The first release to hold threads in a program wrote these, and they never change.
#[test]
fn released_files_for_a_program_still_force_their_faults() {
    let bench = Bench::new();
    bench.program("program", "../compat/program.c", "-g -O1");
    bench.write("runs", "......");
    for (name, kind) in [
        ("until", "crash"),
        ("variables", "crash"),
        ("independent", "exit"),
        ("untraced", "exit"),
    ] {
        let released = bench.read(&format!("{ROOT}/tests/compat/replay-{name}-1.toml"));
        bench.write("r.toml", released);
        bench.finding("replay r.toml", kind);
    }
}
