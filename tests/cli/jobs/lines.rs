//! Holds between lines of Python, and its frames, in every version.

use super::*;

const CONDA_VERSIONS: [&str; 8] = [
    "3.8", "3.9", "3.10", "3.12", "3.13", "3.14", "3.13t", "3.14t",
];

fn conda(version: &str) -> String {
    package(&format!("python-{version}/bin/python3"))
}

fn with_example() -> Bench {
    let bench = Bench::new();
    bench.write(
        "app.py",
        std::fs::read(format!("{ROOT}/examples/lazy_config.py")).unwrap(),
    );
    bench
}

fn find_lazy_table(bench: &Bench, python: &str) -> Value {
    let finding = bench.finding(&format!("{HUNT} -- {python} app.py"), "exit");
    for phrase in [
        "read `settings` (setting, app.py:16)",
        "wrote it (setting, app.py:17)",
        "wrote it (setting, app.py:18)",
    ] {
        assert_has(&finding["cause"], phrase);
    }
    finding
}

fn hunt(python: &str, mode: &str) -> String {
    format!(
        "{HUNT} --complete -- {python} {} {mode}",
        fixture("lines.py")
    )
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_a_lazy_table_is_told_by_its_variable_and_its_replay_guards_the_fix() {
    let bench = with_example();
    let finding = find_lazy_table(&bench, PYTHON);
    bench.assert_replays(&finding);

    let (replay, source) = (
        format!("replay '{}'", text(&finding["replay"])),
        bench.read("app.py"),
    );
    bench.write("app.py", format!("\n\n{source}"));
    bench.run(&replay).exits(1);
    let fixed = source.replace("\"--fixed\" in sys.argv", "True");
    bench.write("app.py", &fixed);
    bench.run(&replay).exits(0);
    bench.clean(&format!("{HUNT} --complete -- {PYTHON} app.py"));
    bench.write("app.py", fixed.replace("settings", "table"));
    bench
        .run(&replay)
        .refuses("does not show that the fault is fixed");
}

#[test]
#[ignore = "needs conda-forge's Python"]
fn conda_every_python_has_the_lazy_table_found() {
    for version in CONDA_VERSIONS {
        println!("{version}");
        find_lazy_table(&with_example(), &conda(version));
    }
}

#[test]
#[ignore = "needs conda-forge's Python"]
fn conda_a_thread_is_held_only_where_its_interpreter_could_switch() {
    let bench = Bench::new();
    for version in ["3.9", "3.14t"] {
        assert_has(
            &bench.finding(&hunt(&conda(version), "adds"), "exit")["cause"],
            "`count`",
        );
    }
    for version in ["3.10", "3.13"] {
        bench.clean(&hunt(&conda(version), "adds"));
    }
}

#[test]
#[ignore = "needs conda-forge's Python"]
fn conda_a_hold_does_not_undo_another_threads_write_to_a_closure() {
    Bench::new().clean(&hunt(&conda("3.9"), "closure"));
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_lines_that_cannot_be_followed_leave_the_search_partial() {
    let bench = Bench::new();
    let partial = |python: &str, mode: &str| bench.json(&hunt(python, mode), 3);
    let busy = format!(
        "hunt --trials 30 -- {PYTHON} {} adds_for_long",
        fixture("lines.py")
    );
    assert_has(
        &gaps(&bench.clean(&busy)),
        "long-running function in lines.py",
    );
    assert_has(
        &gaps(&partial(PYTHON, "traces_itself")),
        "a debugger or a coverage tool",
    );
    assert_has(
        &partial(&format!("{PYTHON} -I"), "adds")["notes"],
        "leave out -I",
    );
    assert_has(
        &partial(PYTHON, "minds_tracing")["excused"],
        "when its lines are followed",
    );
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_generated_code_is_searched() {
    let bench = with_example();
    let script = "exec(compile(open(\"app.py\").read(), \"<generated>\", \"exec\"), {})";
    let finding = bench.finding(&format!("{HUNT} -- {PYTHON} -c '{script}'"), "exit");
    assert_has(&finding["cause"], "`settings` (setting, <generated>:16)");
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_code_that_a_package_generates_is_a_part_of_that_package() {
    let bench = with_example();
    bench.write(
        "site-packages/service/__init__.py",
        "exec(compile(open('app.py').read(), '<generated>', 'exec'))",
    );
    let line = |options: &str| {
        format!("PYTHONPATH=site-packages {HUNT} {options} -- {PYTHON} -c 'import service'")
    };
    let finding = bench.finding(&line("--in service"), "exit");
    assert_has(&finding["cause"], "`settings` (setting, <generated>:16)");
    bench.clean(&line("--complete --skip service"));
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_the_later_rounds_of_a_loop_are_said_to_be_left_out() {
    let notes = |mode: &str| {
        let line = format!(
            "hunt --strategy hold --trials 12 -- {PYTHON} {} {mode}",
            fixture("lines.py")
        );
        Bench::new().clean(&line)["notes"].to_string()
    };
    assert!(notes("adds_for_long").contains("only the first rounds of a loop"));
    assert!(!notes("adds").contains("rounds"));
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_packages_are_searched_too_and_can_be_left_out() {
    let bench = with_example();
    let source = bench.read("app.py").replace(
        "with ThreadPoolExecutor(2) as pool:",
        "def main():\n  with ThreadPoolExecutor(2) as pool:",
    );
    bench.write("site-packages/service/__init__.py", source);
    bench.write(
        "site-packages/sitecustomize.py",
        "import builtins\nbuiltins.customised = True\n",
    );
    bench.write(
        "app.py",
        "import service\nassert customised\nservice.main()\n",
    );
    let line =
        |options: &str| format!("PYTHONPATH=site-packages {HUNT} {options} -- {PYTHON} app.py");
    assert_has(
        &bench.finding(&line(""), "exit")["cause"],
        "`settings` (setting, __init__.py:16)",
    );
    bench.clean(&line("--complete --skip service"));
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_two_tasks_that_one_worker_ran_are_given_to_two() {
    let bench = Bench::new();
    let source = std::fs::read(fixture("spaced_tasks.py")).unwrap();
    bench.write("site-packages/service.py", source);
    let line = |mode: &str| {
        format!(
            "PYTHONPATH=site-packages {HUNT} --complete -- {PYTHON} -c 'import service; service.main()' {mode}"
        )
    };
    let cause = &bench.finding(&line("unguarded"), "exit")["cause"];
    assert_has(cause, "`table`");
    assert!(!text(cause).contains("regtest_lines"), "{cause}");
    bench.clean(&line("guarded"));
}

#[test]
#[ignore = "needs conda-forge's Python, and Debian's"]
fn conda_python_and_native_frames_are_in_their_true_order_and_none_that_matters_is_cut() {
    for python in CONDA_VERSIONS.map(conda).into_iter().chain([PYTHON.into()]) {
        let line = format!("doctor -- {python} {}", fixture("deep.py"));
        let run = Bench::new().run(&line).exits(1);
        let stack = &run.stdout[run.stdout.find("main: SIGABRT").unwrap()..];
        let frames = [
            "compare at deep.py:11",
            "[libc.so.6]",
            "sort_größe at deep.py:15",
            "encode at deep.py:20",
        ];
        let rest = frames
            .iter()
            .try_fold(stack, |rest, frame| Some(rest.split_once(frame)?.1));
        assert!(rest.is_some(), "{python}: {stack}");
    }
}
