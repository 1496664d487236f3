//! The manual's commands, and the help.

use crate::support::*;

/// The language and the contents of each fenced block in a page.
fn blocks(page: &str) -> Vec<(String, String)> {
    let text = std::fs::read_to_string(format!("{ROOT}/{page}")).unwrap();
    let blocks = text.split("```").skip(1).step_by(2);
    blocks
        .filter_map(|block| block.split_once('\n'))
        .map(|(language, contents)| (language.into(), contents.into()))
        .collect()
}

/// Each `$` line of a `console` block runs, in order, and exits 0 unless it ends in `# exits N`.
/// A `c` block is saved under the name in its first line. Gives the number of commands.
fn follow(page: &str, shell: impl Fn(&str) -> Run, bench: &Bench) -> usize {
    let mut commands = 0;
    for (language, contents) in blocks(page) {
        if language == "c" {
            let name = contents.lines().next().unwrap().strip_prefix("// ");
            bench.write(name.unwrap(), &contents);
        }
        let lines = contents.lines().filter(|_| language == "console");
        for command in lines.filter_map(|line| line.strip_prefix("$ ")) {
            println!("{page}: {command}");
            let status = command.split_once("# exits ");
            shell(command).exits(status.map_or(0, |(_, status)| status.parse().unwrap()));
            commands += 1;
        }
    }
    commands
}

const WALK_THROUGH: &str = "docs/guard.md";
const CLUSTERS: &str = "docs/clusters.md";

#[test]
fn the_walk_through_works_in_an_empty_folder() {
    let bench = Bench::new();
    assert!(follow(WALK_THROUGH, |command| bench.shell(command), &bench) > 5);
}

fn pages() -> impl Iterator<Item = String> {
    let files = ["docs", "docs/reference"].into_iter().flat_map(|folder| {
        let entries = std::fs::read_dir(format!("{ROOT}/{folder}")).unwrap();
        entries.map(move |entry| format!("{folder}/{}", entry.unwrap().file_name().display()))
    });
    files
        .filter(|file| file.ends_with(".md"))
        .chain(["README.md".into()])
}

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        words
            .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "")
            .replace(' ', "-")
    };
    for page in pages().map(|page| std::path::Path::new(ROOT).join(page)) {
        let text = std::fs::read_to_string(&page).unwrap();
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.starts_with("https:")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let target = std::fs::read_to_string(target).unwrap_or_default();
            let mut headings = target.lines().filter(|line| line.starts_with('#'));
            assert!(
                headings.any(|heading| wanted.is_empty() || anchor(heading) == wanted),
                "{}: {link}",
                page.display()
            );
        }
    }
}

fn with_examples() -> Bench {
    let bench = Bench::new();
    std::os::unix::fs::symlink(format!("{ROOT}/examples"), bench.path("examples")).unwrap();
    bench
}

#[test]
#[ignore = "needs Debian's Slurm and Open MPI"]
fn debian_the_commands_for_clusters_work_under_slurm() {
    let bench = with_examples();
    let shell = |command: &str| {
        let mut slurm = bench.command(&format!("{ROOT}/scripts/with-slurm"));
        // As any user, on any number of cores, and with no network.
        for (name, value) in [
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("OMPI_MCA_hwloc_base_binding_policy", "none"),
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
            ("OMPI_MCA_plm", "isolated"),
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self,vader"),
        ] {
            slurm.env(name, value);
        }
        Run::of(slurm.args(["bash", "-c", command]))
    };
    assert!(follow(CLUSTERS, shell, &bench) > 5);
}

#[test]
#[ignore = "needs Debian's ROCm and zlib"]
fn debian_the_manuals_commands_work() {
    let mut commands = 0;
    for page in pages().filter(|page| page != WALK_THROUGH && page != CLUSTERS) {
        let bench = with_examples();
        commands += follow(&page, |command| bench.shell(command), &bench);
    }
    assert!(commands > 15);
}

#[test]
#[ignore = "needs Debian's ROCm and CMake"]
fn debian_the_ctest_snippet_passes_the_race_and_skips_the_gpu_work() {
    let bench = Bench::new();
    let mut blocks = blocks("docs/ci.md").into_iter();
    let (_, snippet) = blocks.find(|(language, _)| language == "cmake").unwrap();
    bench.write(
        "CMakeLists.txt",
        format!(
            "cmake_minimum_required(VERSION 3.16)\nproject(p NONE)\nenable_testing()\n{snippet}"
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
        "merge",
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
