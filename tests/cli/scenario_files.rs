//! Scenario files as people write them, and as earlier releases wrote them.

use serde_json::json;

use crate::support::*;

const SCENARIO: &str = r#"format = 1
threads = 3
preload = ["lib é/b.so"]

[[library]]
name = "behaviours"
path = "lib é/b.so"

[[group]]
threads = [1]
[[group.step]]
library = "behaviours"
call = "open_it"

[[group]]
stage = 1
[[group.step]]
library = "behaviours"
call = "use_it"

[[group]]
stage = 2
step = [{ library = "behaviours", call = "close_it", returns = "void" }]
"#;

#[test]
fn stages_order_the_threads_and_paths_are_relative_to_the_file() {
    let bench = Bench::new();
    bench.library("my files/lib é/b.so", "behaviours.c", "");
    for contents in [
        SCENARIO.to_owned(),
        format!("\u{feff}{}", SCENARIO.replace('\n', "\r\n")),
    ] {
        bench.write("my files/s.toml", contents);
        let report = bench.clean("--scenario 'my files/s.toml' --crossed");
        assert_eq!(
            column(&report["steps"], "results"),
            json!([[null, 0, null], [0, 0, 0], [null, null, null]])
        );
    }
    bench.clean("hunt --scenario 'my files/s.toml' --trials 100");
    bench.write(
        "my files/s.toml",
        SCENARIO.replace("stage = 2", "stage = 1"),
    );
    bench.finding(
        "hunt --scenario 'my files/s.toml' --time 60s",
        "wrong-result",
    );
}

#[test]
fn a_mistake_gets_its_line_its_column_and_the_likely_key() {
    let bench = Bench::new();
    let cases = [
        (
            "threads = 3",
            "treads = 3",
            "s.toml:2:1: unknown key `treads`",
            "did you mean `threads`?",
        ),
        (
            "call = \"use_it\"",
            "calls = \"use_it\"",
            "s.toml:19:1:",
            "did you mean `call`?",
        ),
        (
            "name = \"behaviours\"",
            "name = \"behaviors\"",
            "s.toml:12:11: no library",
            "did you mean `behaviors`?",
        ),
        (
            "\"void\"",
            "\"viod\"",
            "s.toml:23:64:",
            "did you mean `void`?",
        ),
        (
            "threads = [1]",
            "threads = [3]",
            "s.toml:10:11:",
            "numbered from 0",
        ),
        ("threads = 3", "threads = 5000", "s.toml:2:11:", "1 to 1024"),
        (
            "call = \"use_it\"",
            "call = \"use_it\"\nargs = [1.5]",
            "s.toml:20:",
            "an argument is",
        ),
        (
            "call = \"use_it\"",
            "call = use_it",
            "s.toml:19:8:",
            "quoted",
        ),
        (
            "format = 1",
            "format = 2\nnew_key = 1",
            "s.toml:1:10:",
            "reads format 1",
        ),
        ("threads = 3", "threads =\u{a0}3", "s.toml:2:10:", "U+00A0"),
        ("format = 1", "", "s.toml:1:1:", "format = 1"),
    ];
    for (right, wrong, place, advice) in cases {
        bench.write("s.toml", SCENARIO.replacen(right, wrong, 1));
        bench
            .run("--scenario s.toml")
            .complains(place)
            .refuses(advice);
    }
}

#[test]
fn files_past_the_limits_are_refused_at_once() {
    let bench = Bench::new();
    bench.run("--scenario /dev/zero").refuses("1 MiB");
    bench.write(
        "s.toml",
        SCENARIO.to_owned()
            + &"[[group]]\nstep = [{ library = 'behaviours', call = 'fine' }]\n".repeat(254),
    );
    bench.run("--scenario s.toml").refuses("limit of 256");
    bench.write("s.toml", [0xff, 0xfe, b'f', 0]);
    bench.run("--scenario s.toml").refuses("UTF-8");
}

#[test]
fn a_printed_scenario_is_the_same_race() {
    let bench = Bench::new();
    let printed = bench
        .run("5 --fault refused-overlap --env A=b --timeout 9s --print-scenario")
        .exits(0)
        .prints(r#"args = [{ thread = "name" }]"#)
        .stdout;
    bench.write("s.toml", &printed);
    assert_eq!(
        bench.run("--scenario s.toml --print-scenario").stdout,
        printed
    );
    assert_eq!(
        bench.clean("--scenario s.toml")["steps"],
        bench.clean("5 --stack builtin")["steps"]
    );
}

/// These files never change. Each has every key of its format, and must open, whole, for ever.
#[test]
fn files_of_format_1_still_open() {
    let bench = Bench::new();
    let open = |name: &str| {
        let original = std::fs::read_to_string(format!("{ROOT}/tests/compat/{name}")).unwrap();
        bench.write(name, &original);
        original.parse::<toml::Table>().unwrap()
    };
    let original = open("scenario-1.toml");
    assert_eq!(
        bench
            .run("--scenario scenario-1.toml --print-scenario")
            .exits(0)
            .stdout
            .parse::<toml::Table>()
            .unwrap(),
        original
    );

    open("replay-1.toml");
    bench.library("libcase.so", "races/last-user.c", "");
    bench
        .run("replay replay-1.toml")
        .refuses("libcase.so with build id 00112233445566778899aabbccddeeff00112233");
    open("replay-command-1.toml");
    assert_eq!(
        bench.json("replay replay-command-1.toml", 1)["reproduced"],
        1
    );
}

#[test]
fn a_file_at_all_limits_at_once_opens_but_does_not_run() {
    let bench = Bench::with_behaviours();
    let buffers = ["{ buffer = 65536 }"; 8].join(", ");
    let step = format!("[[group.step]]\nlibrary = 'b'\ncall = 'fine'\nargs = [{buffers}]\n");
    let head = "format = 1\nthreads = 1024\nlibrary = [{ name = 'b', path = 'b.so' }]\n[[group]]\n";
    bench.write("s.toml", head.to_owned() + &step.repeat(256));
    for command in ["", "hunt", "doctor"] {
        bench
            .run(&format!("{command} --scenario s.toml"))
            .refuses("131072 MiB");
    }
    bench
        .run("--scenario s.toml --print-scenario")
        .exits(0)
        .prints("threads = 1024");
    bench.clean("2 --scenario s.toml");
}
