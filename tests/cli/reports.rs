//! JSON, JUnit, the trace, and the terminal.

use serde_json::Value;

use crate::support::*;

/// Each case's name, and the tag of its failure or skip.
fn cases(xml: &str) -> Vec<(String, String)> {
    let document = roxmltree::Document::parse(xml).unwrap();
    let cases = document
        .descendants()
        .filter(|node| node.has_tag_name("testcase"));
    cases
        .map(|case| {
            (
                case.attribute("name").unwrap().into(),
                case.first_element_child()
                    .map_or("", |child| child.tag_name().name())
                    .into(),
            )
        })
        .collect()
}

#[test]
fn every_command_writes_every_format() {
    let bench = Bench::with_behaviours();
    bench.library("c.so", "behaviours.c", "");
    let replay = format!(
        "replay '{}'",
        text(&bench.finding("hunt --call b.so:crash", "crash")["replay"])
    );
    let commands = [
        "--stack builtin",
        "hunt --stack builtin --trials 5",
        &replay,
        "orders --stack builtin --preload b.so --preload c.so",
        "doctor --stack builtin",
    ];
    for command in commands {
        let is_fault = command.starts_with("replay");
        let report = bench.json(
            &format!("{command} --junit r.xml --trace t.json"),
            is_fault.into(),
        );
        for key in [
            "format",
            "verdict",
            "stack",
            "stand_in",
            "threads",
            "trials",
            "libraries",
            "steps",
            "witness",
            "phases",
            "findings",
        ] {
            assert!(!report[key].is_null(), "{command} has no {key}");
        }
        assert_eq!(
            cases(&bench.read("r.xml"))[0].1,
            if is_fault { "failure" } else { "" }
        );
        assert_has(
            &serde_json::from_str::<Value>(&bench.read("t.json")).unwrap()["traceEvents"],
            "thread-0",
        );
    }
}

#[test]
fn skips_are_skips_in_junit() {
    let bench = Bench::new();
    bench
        .run("--stack builtin --only hip --no-probe --phase storm --junit r.xml")
        .exits(77);
    let expected = [
        ("race (stand-ins)", ""),
        ("hip witness (stand-ins)", "skipped"),
        ("storm (stand-ins)", "skipped"),
    ];
    assert_eq!(
        cases(&bench.read("r.xml")),
        expected.map(|(name, tag)| (name.to_owned(), tag.to_owned()))
    );
}

#[test]
fn the_trace_has_a_lane_for_each_thread_with_calls_registrations_and_holds() {
    let bench = Bench::new();
    bench
        .run("hunt --fault early-publish --strategy hold --time 60s --trace t.json")
        .exits(1)
        .prints("thread-1\n")
        .prints("released");
    let events = &serde_json::from_str::<Value>(&bench.read("t.json")).unwrap()["traceEvents"];
    let (hold, registration) = (
        entry(events, "cat", "hold"),
        entry(events, "cat", "registration"),
    );
    assert_eq!(hold["tid"], registration["tid"]);
    assert!(
        events
            .as_array()
            .unwrap()
            .iter()
            .any(|event| event["cat"] == "call"
                && event["tid"] != hold["tid"]
                && event["ts"].as_f64() > hold["ts"].as_f64())
    );
}

#[test]
fn names_and_output_of_any_bytes_stay_text() {
    let bench = Bench::new();
    bench.library("<&\"\x1b[2J$(touch x)é.so", "behaviours.c", "");
    let calls =
        "--call '<&\"\x1b[2J$(touch x)é.so:chatty' --call '<&\"\x1b[2J$(touch x)é.so:crash'";
    let printed = bench
        .run(&format!(
            "hunt {calls} --junit r.xml --trace t.json --out \"it's \\$(touch x)\""
        ))
        .exits(1)
        .prints("hello from \\u{1b}[31mthe\u{fffd}")
        .stdout;
    assert!(!printed.contains('\x1b'));
    assert_eq!(cases(&bench.read("r.xml"))[0].1, "failure");
    assert!(serde_json::from_str::<Value>(&bench.read("t.json")).is_ok());
    let command = printed
        .lines()
        .find_map(|line| line.trim().strip_prefix("replay "))
        .unwrap();
    bench.shell(command).exits(1);
    assert!(!bench.path("x").exists());
}

#[test]
fn with_json_the_libraries_print_to_stderr() {
    let bench = Bench::with_behaviours();
    for setup in ["", "--preload b.so"] {
        assert_eq!(
            bench
                .run(&format!("--call b.so:chatty {setup} --json"))
                .complains("hello from")
                .json()["verdict"],
            "clean"
        );
    }
}

#[test]
fn a_closed_pipe_ends_quietly_with_the_verdicts_status() {
    let bench = Bench::with_behaviours();
    for (line, status) in [
        ("--stack builtin", 0),
        ("hunt --call b.so:seven --json", 1),
        ("--print-scenario", 0),
        ("man", 0),
        ("completions bash", 0),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(
            Run::of(bench.regtest(line).stdout(writer))
                .exits(status)
                .stderr,
            ""
        );
    }
}

#[test]
fn colour_is_for_terminals() {
    let terminal = nix::pty::openpty(None, None).unwrap();
    Run::of(
        Bench::new()
            .regtest("TERM=xterm --stack builtin")
            .stdout(terminal.slave.try_clone().unwrap()),
    )
    .exits(0);
    let mut start = [0; 4];
    std::io::Read::read_exact(&mut std::fs::File::from(terminal.master), &mut start).unwrap();
    assert_eq!(&start, b"\x1b[1m");
}

#[test]
fn a_run_without_a_verdict_replaces_an_old_pass_with_an_error() {
    let bench = Bench::with_behaviours();
    let failures = [
        ("--call b.so:absent", 2, "no symbol absent"),
        ("--call ./gone.so:f", 2, "gone.so"),
        ("--no-such-flag", 2, "no-such-flag"),
        ("hunt --time never", 2, "never"),
        ("hunt --call b.so:absent", 2, "no symbol absent"),
        ("replay gone.toml", 2, "gone.toml"),
        ("orders --stack builtin", 2, "--preload"),
        ("doctor --scenario gone.toml", 2, "gone.toml"),
        (
            "--call b.so:crash",
            -libc::SIGSEGV,
            "before it had a report",
        ),
    ];
    for (line, status, cause) in failures {
        bench.run("--call b.so:fine --junit r.xml").exits(0);
        assert_eq!(cases(&bench.read("r.xml"))[0].1, "");
        bench
            .shell(&format!("ulimit -c 0; exec regtest {line} --junit r.xml"))
            .exits(status);
        assert_eq!(
            cases(&bench.read("r.xml")),
            [("regtest".into(), "error".into())]
        );
        assert_has(&bench.read("r.xml"), cause);
    }
}
