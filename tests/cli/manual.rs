//! The manual's commands, and the help.

use crate::support::*;

/// The contents of each block in a page that is fenced as `language`.
fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(format!("{ROOT}/{page}")).unwrap();
    text.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .map(str::to_owned)
        .collect()
}

/// Each `$` line of a `console` block runs, in order, and exits 0 unless it ends in `# exits N`.
#[test]
#[ignore = "needs Debian's ROCm and zlib"]
fn debian_the_manuals_commands_work() {
    let docs = std::fs::read_dir(format!("{ROOT}/docs"))
        .unwrap()
        .map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let mut commands = 0;
    for page in docs.chain(["README.md".into()]) {
        let bench = Bench::new();
        std::os::unix::fs::symlink(format!("{ROOT}/examples"), bench.path("examples")).unwrap();
        for command in blocks(&page, "console")
            .concat()
            .lines()
            .filter_map(|line| line.strip_prefix("$ "))
        {
            println!("{page}: {command}");
            bench.shell(command).exits(
                command
                    .split_once("# exits ")
                    .map_or(0, |(_, status)| status.parse().unwrap()),
            );
            commands += 1;
        }
    }
    assert!(commands > 15);
}

#[test]
#[ignore = "needs Debian's ROCm and CMake"]
fn debian_the_ctest_snippet_passes_the_race_and_skips_the_gpu_work() {
    let bench = Bench::new();
    bench.write(
        "CMakeLists.txt",
        format!(
            "cmake_minimum_required(VERSION 3.16)\nproject(p NONE)\nenable_testing()\n{}",
            blocks("docs/ci.md", "cmake").concat()
        ),
    );
    bench
        .shell("cmake -S . -B build && ctest --test-dir build --output-on-failure")
        .exits(0)
        .prints("Passed")
        .prints("Skipped");
}

#[test]
fn every_command_has_an_example_a_completion_and_a_manual_page() {
    let bench = Bench::new();
    bench.run("man pages").exits(0);
    bench.run("--help").exits(0).prints("Examples:");
    for command in [
        "hunt",
        "replay",
        "orders",
        "doctor",
        "audit",
        "export",
        "completions",
        "man",
    ] {
        bench
            .run(&format!("{command} --help"))
            .exits(0)
            .prints(&format!("  regtest {command} "));
        bench.run("completions bash").exits(0).prints(command);
        assert_has(
            &bench.read(&format!("pages/regtest-{command}.1")),
            ".SH SYNOPSIS",
        );
    }
}
