//! Programs with many sites, many libraries or many conflicts.

use std::process::Stdio;

use super::*;

/// A bench with `app`, whose two threads both run much of `libbulk.so` before they race in it.
fn bench_with_bulk(flags: &str) -> Bench {
    let bench = Bench::new();
    // It has over 2 MB of code, and its first 40,000 sites are on one thread's own memory.
    let store = r".rept 40000; movl $1, 8(%rdi); addq $4, %rdi; .endr";
    let bulk = format!(
        ".globl bulk\n.type bulk,@function\nbulk: .cfi_startproc\n{store}\nret\n.cfi_endproc\n"
    );
    bench.write(
        "bulk.s",
        bulk + ".fill 3000000, 1, 0xcc\n.section .note.GNU-stack",
    );
    let source = fixture("bulky.c");
    bench
        .shell(&format!(
            "cc -g -O1 {flags} -shared -fPIC -DLIBRARY {source} bulk.s -o libbulk.so"
        ))
        .exits(0);
    bench.program("app", "programs/bulky.c", "./libbulk.so");
    bench
}

#[test]
fn a_race_behind_many_sites_in_a_large_library_is_found() {
    let (bench, hunt) = (bench_with_bulk(""), format!("{HUNT} --complete -- ./app"));
    let finding = bench.finding(&hunt, "crash");
    assert_has(&finding["cause"], "`table`");
    bench.assert_replays(&finding);
    let report = bench_with_bulk("-DFIXED").clean(&hunt);
    assert!(
        report["coverage"]["libraries"][0]["sites"].as_u64() > Some(40_000),
        "{report:#}"
    );
    assert!(report["coverage"]["libraries"][0]["left_out"].is_null());
}

#[test]
fn a_large_library_whose_recording_has_not_ended_is_said_to_be_left_out() {
    let bench = bench_with_bulk("-DFIXED");
    let is_named = |trials: u32| {
        let report = bench.clean(&format!("{HUNT} --jobs 1 --trials {trials} -- ./app"));
        let (notes, libraries) = (&report["notes"], &report["coverage"]["libraries"]);
        notes.to_string().contains("was searched: libbulk.so")
            && libraries.to_string().contains("reached its limit")
    };
    assert!((3..6).any(is_named));
}

#[test]
fn a_large_library_that_the_main_thread_calls_beside_another_is_searched() {
    let (bench, hunt) = (Bench::new(), format!("{HUNT} --complete -- ./app"));
    bench.library("libread.so", "programs/main_alone.c", "-DLIBRARY");
    bench.program("app", "programs/main_alone.c", "./libread.so");
    assert_has(&bench.finding(&hunt, "crash")["summary"], "read_if_there");
    bench.program("app", "programs/main_alone.c", "-DFIXED ./libread.so");
    let libraries = bench.clean(&hunt)["coverage"]["libraries"].to_string();
    assert!(!libraries.contains("libread.so"), "{libraries}");
}

#[test]
fn in_a_large_program_such_a_library_is_named_until_it_is_searched() {
    let (bench, hunt) = (Bench::new(), format!("{HUNT} --complete -- ./app"));
    bench.library("libread.so", "programs/main_alone.c", "-DLIBRARY");
    bench.program("app", "programs/main_alone.c", "-DBUSY ./libread.so");
    assert_has(&bench.finding(&hunt, "crash")["summary"], "read_if_there");
    let is_named = |trials: u32| {
        let hunt = format!("hunt --strategy hold --jobs 1 --trials {trials} -- ./app");
        let unsettled = bench.clean(&hunt)["coverage"]["unsettled"].to_string();
        unsettled.contains("libread.so, a large library that only the main thread ran")
    };
    assert!(is_named(3));
    bench.program(
        "app",
        "programs/main_alone.c",
        "-DBUSY -DFIXED ./libread.so",
    );
    assert!(!is_named(3));
}

#[test]
fn a_race_in_a_large_library_that_only_a_hold_outside_leads_to_is_found() {
    let (bench, hunt) = (Bench::new(), format!("{HUNT} --complete -- ./app"));
    bench.library("libbox.so", "programs/behind_flag.c", "-DLIBRARY");
    bench.program("app", "programs/behind_flag.c", "./libbox.so");
    assert_has(&bench.finding(&hunt, "crash")["summary"], "look_into");
    bench.library("libbox.so", "programs/behind_flag.c", "-DLIBRARY -DFIXED");
    assert_eq!(bench.clean(&hunt)["coverage"]["complete"], true);
}

#[test]
fn a_loop_that_was_not_followed_to_its_end_is_in_the_last_line() {
    let is_said = |length: u32| {
        let bench = Bench::new();
        bench.program("app", "programs/walk.c", &format!("-DLENGTH={length}"));
        let run = bench.run(&format!("{HUNT} --complete -- ./app")).exits(0);
        let last_lines = run.stdout.rsplit("clean:").next().unwrap();
        last_lines.contains("rounds")
    };
    assert!(is_said(200) && !is_said(100));
}

#[test]
fn what_was_left_out_by_name_is_in_the_last_line_and_cannot_be_all() {
    let bench = bench_with_runtime("");
    let hunt = |names: &str| bench.run(&format!("{HUNT} --complete {names} -- ./app late"));
    let run = hunt("--skip runtime.so").exits(0);
    assert!(
        run.stdout
            .rsplit("clean:")
            .next()
            .unwrap()
            .contains("(--skip)")
    );
    hunt("--in runtime --skip runtime.so").refuses("leaves out all of runtime");
}

#[test]
fn a_name_that_leaves_out_several_files_says_so() {
    let bench = Bench::new();
    bench.write("l.c", "int uses;");
    bench.write("app.c", "int main(void) { return 0; }");
    let script = "set -e; for n in 1 2; do cc -shared -fPIC l.c -o libpart.so.$n; done
        cc app.c -Wl,--no-as-needed ./libpart.so.* -o app";
    bench.shell(script).exits(0);
    let hunt = |name: &str| bench.run(&format!("{HUNT} --complete --skip {name} -- ./app"));
    hunt("libpart").prints("left out the 2 files that go by libpart");
    hunt("libpart.so.1").prints("left out libpart.so.1");
}

#[test]
fn another_build_with_the_same_id_and_size_gets_its_own_cache() {
    let bench = Bench::new();
    for alignment in [16, 256] {
        let flags = format!(
            "-DLIBRARY -Wl,--build-id=0x1234 -falign-functions={alignment} -fno-toplevel-reorder"
        );
        bench.library("libread.so", "programs/main_alone.c", &flags);
        bench.shell("truncate -s 4000000 libread.so").exits(0);
        bench.program("app", "programs/main_alone.c", "-DFIXED ./libread.so");
        let cache = bench.path("cache");
        bench.clean(&format!(
            "XDG_CACHE_HOME={} {HUNT} --complete -- ./app",
            cache.display()
        ));
    }
    bench
        .shell("test $(ls cache/regtest/functions-1/1234-* | wc -l) = 2")
        .exits(0);
}

#[test]
fn code_that_runs_very_often_is_sampled_and_that_is_said() {
    let (bench, hunt) = (Bench::new(), format!("{HUNT} --complete -- ./app"));
    let build = |flags: &str| bench.program("app", "programs/repetitive.c", flags);
    let is_sampled = |flags: &str| {
        build(&format!("-DFIXED {flags}"));
        let report = bench.clean(&format!("{HUNT} --trials 4 -- ./app"));
        let unsettled = report["coverage"]["unsettled"].to_string();
        unsettled.contains("the later runs of code in app")
    };
    assert!(!is_sampled("-DVARIABLES=3 -DWORKERS=3"));
    assert!(is_sampled("-DVARIABLES=70 -DWORKERS=0"));
    assert!(is_sampled("-DVARIABLES=3 -DWORKERS=12"));
    build("-DVARIABLES=70 -DWORKERS=0");
    assert_has(&bench.finding(&hunt, "crash")["cause"], "`table`");
}

#[test]
fn the_cache_is_used_and_a_damaged_or_missing_one_changes_nothing() {
    let bench = bench_with_bulk("");
    let hunt = |cache: &str| {
        let folder = bench.path(cache);
        bench.finding(
            &format!("XDG_CACHE_HOME={} {HUNT} -- ./app", folder.display()),
            "crash",
        )["id"]
            .clone()
    };
    let id = hunt("cache");
    assert_eq!(hunt("cache"), id);
    bench
        .shell("set -e; for file in cache/regtest/*/*; do test -s $file; echo >> $file; done")
        .exits(0);
    assert_eq!(hunt("cache"), id);
    bench
        .shell("set -e; for file in cache/regtest/*/*; do rm $file; mkfifo $file; done")
        .exits(0);
    assert_eq!(hunt("cache"), id);
    assert_eq!(hunt("app/is-no-folder"), id);
}

#[test]
fn a_report_names_ten_libraries_and_says_what_to_run_next() {
    let bench = Bench::new();
    bench.write(
        "l.c",
        "static volatile int uses; void NAME(void) { uses++; }",
    );
    let script = r##"for n in $(seq 14); do cc -shared -fPIC -DNAME=f$n l.c -o l$n.so; calls+="void f$n(void); f$n();"; done
        echo "#include <pthread.h>
        static void *work(void *none) { $calls return none; }
        int main(void) { pthread_t t; pthread_create(&t, 0, work, 0); work(0); return pthread_join(t, 0); }" > app.c
        cc app.c ./l*.so -pthread -o app"##;
    bench.shell(script).exits(0);
    let run = bench
        .run("hunt --strategy hold --trials 4 -- ./app")
        .exits(0);
    assert_eq!(
        run.stdout.matches("forced both ways, at").count(),
        11,
        "{}",
        run.stdout
    );
    assert!(run.stdout.lines().count() < 40, "{}", run.stdout);
    run.prints("with --resume and a longer --time");
}

#[test]
fn a_killed_hunt_is_resumed_but_not_on_another_build() {
    let bench = bench_with_bulk("-DFIXED");
    let hunt = format!("{HUNT} --complete --jobs 1 --out out");
    let mut killed = bench
        .regtest(&format!("{hunt} -- ./app slowly"))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    eventually("an order has been settled", || {
        bench.shell("grep -q order out/.search-*").status == 0
    });
    killed.kill().unwrap();
    killed.wait().unwrap();
    bench.shell("cp -r out kept").exits(0);

    let report = bench.clean(&format!("{hunt} --resume -- ./app slowly"));
    assert_has(&report["notes"], "went on from an earlier one");
    assert!(!bench.path("out").exists());

    bench.shell("mv kept out").exits(0);
    std::fs::copy(
        bench_with_bulk("").path("libbulk.so"),
        bench.path("libbulk.so"),
    )
    .unwrap();
    bench
        .run(&format!("{hunt} --resume -- ./app slowly"))
        .refuses("another build");
}

/// A bench with `ranks`, which calls `runtime.so` from two threads, and the command that starts it.
fn bench_with_ranks(flags: &str) -> (Bench, String) {
    let (bench, source) = (bench_with_runtime(flags), fixture("beside/ranks.c"));
    bench
        .shell(&format!(
            "mpicc.openmpi -O2 -pthread {source} ./runtime.so -o ranks"
        ))
        .exits(0);
    (bench, format!("{} ./ranks", fixture("beside/mpirun")))
}

#[test]
#[ignore = "needs Debian's Open MPI"]
fn debian_own_code_beside_mpi_is_searched_first() {
    let (bench, command) = bench_with_ranks("");
    let finding = bench.finding(
        &format!("{HUNT} --jobs 2 --trials 30 -- {command}"),
        "crash",
    );
    assert_has(&finding["cause"], "`queue`");
    let (bench, command) = bench_with_ranks("-DFIXED");
    let report = bench.clean(&format!("{HUNT} --jobs 2 --trials 8 -- {command}"));
    assert_eq!(report["coverage"]["complete"], false);
}
