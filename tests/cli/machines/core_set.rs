//! One fault of each kind, and its sound twin, on each kind of machine.

use super::*;

/// `regtest` is the words that start it, and `flags` build for the machine.
fn check_programs(bench: &Bench, regtest: &str, flags: &str) {
    let finding = |line: &str, kind: &str| {
        let report = json_through(bench, regtest, line, 1);
        assert_eq!(report["findings"][0]["kind"], kind, "{report:#}");
        report["findings"][0].clone()
    };
    build_app(bench, flags);
    let race = finding(&format!("{HUNT} -- ./app race"), "crash");
    assert_has(&race["cause"], "`announced`");
    assert_has(&race["cause"], "lazy.c:");
    json_through(
        bench,
        regtest,
        &format!("replay {} --trials 3", text(&race["replay"])),
        1,
    );
    assert_has(
        &finding(&format!("{HUNT} -- ./app hang"), "hang")["stacks"],
        "lock_both",
    );
    assert_has(
        &finding(&format!("{HUNT} -- ./app exit"), "crash")["cause"],
        "drop_buffer",
    );
    assert_has(
        &finding("doctor -- ./app abort", "crash")["summary"],
        "SIGABRT",
    );

    build_app(bench, &format!("{flags} -DFIXED"));
    for mode in ["race", "hang", "exit", "trap"] {
        let report = json_through(
            bench,
            regtest,
            &format!("hunt --strategy hold --trials 40 -- ./app {mode}"),
            0,
        );
        assert!(
            report["coverage"]["holds"]["sites_held"].as_u64() > Some(0),
            "{report:#}"
        );
    }
    let seen = json_through(bench, regtest, "doctor -- ./app abort", 0);
    assert_eq!(
        seen["events"].to_string().contains("libtable.so"),
        !flags.contains("-static")
    );
}

fn check_late_library(flags: &str) {
    let bench = Bench::new();
    let quirks = format!("{ROOT}/tests/fixtures/programs/loader_quirks.c");
    bench.program("app", "programs/app.c", &format!("{quirks} {flags}"));
    bench.library("runtime.so", "programs/runtime.c", flags);
    let finding = bench.finding(&format!("{HUNT} --complete -- ./app late"), "crash");
    assert_has(&finding["cause"], "`queue`");
}

/// A race of calls runs in regtest's own process, and so on its own C library.
fn check_race(bench: &Bench, regtest: &str) {
    let line = format!("{HUNT} 2 --strategy hold --call ./table.so:look_up");
    bench.library("table.so", "causes/lazy.c", "");
    let report = json_through(bench, regtest, &line, 1);
    assert_has(&report["findings"][0]["cause"], "`announced`");
    bench.library("table.so", "causes/lazy.c", "-DFIXED");
    json_through(bench, regtest, &line, 0);
}

/// The words that start regtest with glibc 2.41 in the place of the machine's own.
fn with_new_glibc() -> String {
    const FOLDER: &str = "/usr/lib/x86_64-linux-gnu";
    let new = package(&format!("glibc-2.41{FOLDER}"));
    let files = ["ld-linux-x86-64.so.2", "libc.so.6", "libm.so.6"];
    let mounts = files.map(|file| format!("--ro-bind {new}/{file} {FOLDER}/{file}"));
    format!("bwrap --dev-bind / / {} regtest", mounts.join(" "))
}

#[test]
fn on_this_machines_glibc() {
    let bench = Bench::new();
    check_programs(&bench, "regtest", "");
    check_race(&bench, "regtest");
    check_late_library("");
}

/// `scripts/build-portable` runs a race there, which takes another build of regtest.
#[test]
#[ignore = "needs conda-forge's glibc 2.28"]
fn conda_on_glibc_228() {
    let root = package("glibc-2.28/x86_64-conda-linux-gnu/sysroot");
    let flags = format!(
        "--sysroot={root} -B{root}/usr/lib64 -L{root}/usr/lib64 -L{root}/lib64 -isystem {root}/usr/include \
         -Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath,{root}/lib64"
    );
    check_programs(&Bench::new(), "regtest", &flags);
    check_late_library(&flags);
}

#[test]
#[ignore = "needs Debian 13's glibc"]
fn trixie_on_glibc_241() {
    let bench = Bench::new();
    check_programs(&bench, &with_new_glibc(), "");
    check_race(&bench, &with_new_glibc());
}

#[test]
#[ignore = "needs Debian 13's glibc"]
fn trixie_a_change_of_the_environment_is_said_to_crash_on_an_older_glibc() {
    let bench = Bench::new();
    let notes = |flags: &str, variables: &str| {
        bench.program("app", "causes/environment.c", flags);
        let line = format!("hunt --trials 200 {variables} -- ./app");
        json_through(&bench, &with_new_glibc(), &line, 0)["notes"].to_string()
    };
    let said = notes("-g", "");
    assert_has(&said, "would crash with a glibc before 2.41");
    assert_has(
        &said,
        "LOG_COLOUR to the environment (export_logging, environment.c:",
    );
    assert!(!notes("-g -DFIXED", "").contains("2.41"));
    assert!(!notes("-g", "--env LOG_COLOUR=0").contains("2.41"));
}

#[test]
#[ignore = "needs Debian's musl"]
fn debian_on_musl() {
    let flags = "-specs /usr/lib/x86_64-linux-musl/musl-gcc.specs";
    check_programs(&Bench::new(), "regtest", flags);
}

#[test]
fn in_a_static_program() {
    check_programs(&Bench::new(), "regtest", "-static");
}

#[test]
fn a_static_program_without_symbols_meets_its_exit_handlers_and_keeps_its_trap_handler() {
    let bench = Bench::new();
    build_app(&bench, "-static-pie -s");
    bench.finding(&format!("{HUNT} -- ./app exit"), "crash");
    let trapped = bench.clean("hunt --strategy hold --trials 40 -- ./app trap");
    assert!(trapped["coverage"]["holds"]["sites_held"].as_u64() > Some(0));
}

#[test]
fn a_static_programs_own_system_calls_may_race() {
    let source = r#"
        #include <pthread.h>
        #include <stdlib.h>
        #include <unistd.h>
        static void *look(void *unused) { usleep(20000); if (access("app", F_OK)) abort(); return unused; }
        int main(void) {
            pthread_t thread;
            char here[4096];
            getcwd(here, sizeof here);
            pthread_create(&thread, 0, look, 0);
            return chdir("/") | chdir(here) | pthread_join(thread, 0);
        }"#;
    let bench = Bench::new();
    bench.write("app.c", source);
    bench
        .shell("cc -w -O2 -static -pthread app.c -o app")
        .exits(0);
    bench.finding(&format!("{HUNT} -- ./app"), "crash");
}

#[test]
#[ignore = "needs Debian's bubblewrap"]
fn debian_inside_bubblewrap_as_an_ordinary_user() {
    let bench = Bench::new();
    let sandbox = r#"bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp --bind "$PWD" "$PWD""#;
    let regtest = as_ordinary_user(&bench, sandbox);
    check_programs(&bench, &regtest, "");
    check_race(&bench, &regtest);
}

#[test]
fn a_library_that_only_has_the_name_of_a_part_of_glibc_is_searched() {
    let bench = Bench::new();
    bench.program("opener", "machines/opener.c", "");
    bench.library("librt.so", "causes/lazy.c", "");
    bench.finding(&format!("{HUNT} -- ./opener ./librt.so"), "crash");
}
