//! Commands whose files or ids are not what they seem from outside.

use super::*;

/// The program is in `image`, and the container has that folder at `mount`.
const CONTAINER: &str = "bwrap --unshare-pid --dev-bind / / --bind image \"$PWD/mount\" mount/app";

fn build_image(bench: &Bench, folder: &str, flags: &str) {
    build_app(bench, flags);
    bench
        .shell(&format!("mkdir -p {folder} && mv app libtable.so {folder}"))
        .exits(0);
}

#[test]
#[ignore = "needs Debian's bubblewrap"]
fn debian_a_container_is_searched_by_its_own_files_and_not_by_ours_of_those_names() {
    let bench = Bench::new();
    let regtest = as_ordinary_user(&bench, "");
    let line = format!("{HUNT} -- {CONTAINER} race");
    build_image(&bench, "image", "");
    build_image(&bench, "mount", "-DFIXED");
    let cause = &json_through(&bench, &regtest, &line, 1)["findings"][0]["cause"];
    assert_has(cause, "`announced`");
    assert_has(cause, "lazy.c:");

    build_image(&bench, "image", "-DFIXED");
    build_image(&bench, "mount", "");
    json_through(
        &bench,
        &regtest,
        &format!("hunt --trials 40 -- {CONTAINER} race"),
        0,
    );
}

#[test]
#[ignore = "needs Debian's bubblewrap"]
fn debian_threads_in_a_pid_namespace_are_known_by_their_own_ids() {
    let bench = Bench::new();
    build_image(&bench, "image", "");
    bench.shell("mkdir mount").exits(0);
    let finding = |line: String| json_through(&bench, "regtest", &line, 1)["findings"][0].clone();
    let hang = finding(format!("{HUNT} -- {CONTAINER} hang"));
    assert_has(&hang["summary"], "deadlock");
    assert!(!text(&hang["cause"]).contains("has ended"), "{hang:#}");
    let hidden = format!("doctor -- sh -c '{CONTAINER} abort; true'");
    assert_has(&finding(hidden)["summary"], "SIGABRT");
}

#[test]
fn a_library_that_each_run_unpacks_under_a_new_name_is_one_library() {
    let bench = Bench::new();
    bench.program("opener", "machines/opener.c", "");
    bench.write(
        "bundle",
        "copy=$REGTEST_TRIAL_DIR/$$.so; cp table.so $copy && exec ./opener $copy",
    );
    bench.library("table.so", "causes/lazy.c", "-g");
    let finding = bench.finding(&format!("{HUNT} -- sh bundle"), "crash");
    assert_has(&finding["cause"], "`announced` (look_up, lazy.c:");
    bench.assert_replays(&finding);
    bench.library("table.so", "causes/lazy.c", "-DFIXED");
    bench.clean(&format!("{HUNT} -- sh bundle"));
}

#[test]
fn builds_that_take_turns_at_one_path_are_told_apart() {
    let bench = Bench::new();
    bench.program("opener", "machines/opener.c", "");
    bench.library("sound.so", "causes/lazy.c", "-DFIXED -O0");
    let script = "for build; do cp $build $REGTEST_TRIAL_DIR/one.so; ./opener $REGTEST_TRIAL_DIR/one.so || exit; done";
    bench.write("both", script);
    bench.library("other.so", "causes/lazy.c", "");
    assert_has(
        &bench.finding(&format!("{HUNT} -- sh both sound.so other.so"), "crash")["cause"],
        "`announced`",
    );
    bench.library("other.so", "causes/lazy.c", "-DFIXED");
    bench.clean("hunt --trials 40 -- sh both sound.so other.so");
}

#[test]
#[ignore = "needs Debian's bubblewrap"]
fn debian_the_proc_of_another_pid_namespace_is_refused() {
    let run = Bench::new().shell("bwrap --dev-bind / / --unshare-pid regtest hunt -- true");
    run.refuses("another PID namespace");
}

#[test]
fn a_launcher_that_leaves_the_program_to_a_daemon_is_no_pass() {
    let bench = Bench::new();
    build_app(&bench, "-DFIXED");
    bench
        .shell("cp /bin/true srun && cp /bin/true submit")
        .exits(0);
    bench.write(
        "client.c",
        "int connect(int, void *, int); int main(void) { connect(-1, 0, 0); }",
    );
    bench.shell("cc client.c -o client").exits(0);
    for (command, advice) in [
        (
            "./srun python3 train.py",
            "`srun regtest doctor -- PROGRAM`",
        ),
        ("./submit ./app race", "`LAUNCHER regtest doctor -- ./app`"),
        (
            "sh -c './submit ./app race'",
            "`LAUNCHER regtest doctor -- ./app`",
        ),
        ("./client app", "`client regtest doctor -- PROGRAM`"),
    ] {
        for regtest in [HUNT, "doctor"] {
            assert_has(
                &bench.json(&format!("{regtest} -- {command}"), 3)["notes"],
                advice,
            );
        }
    }
    bench.clean(&format!("{HUNT} -- env ./app race"));
    bench.clean("doctor -- ./submit ./libtable.so");
}

#[test]
fn a_program_that_closes_itself_to_an_ordinary_user_is_no_fault() {
    let bench = Bench::new();
    bench.program("sound", "machines/sound.c", "");
    let regtest = as_ordinary_user(&bench, "");
    let report = json_through(&bench, &regtest, "doctor -- ./sound closed", 0);
    assert_has(&report["events"], "libm.so.6");
    let hunt = json_through(&bench, &regtest, "hunt --trials 20 -- ./sound closed", 0);
    assert_eq!(hunt["coverage"]["complete"], false);
    assert_has(&hunt["notes"], "did not see the waits of sound");
    bench
        .shell(&format!("{regtest} doctor -- ./sound closed-fork"))
        .refuses("PR_SET_DUMPABLE");
}
