//! Processes that meet in files and in shared memory.

use super::*;

fn workers() -> Bench {
    let bench = Bench::new();
    bench.program("workers", "jobs/workers.c", "-g");
    bench
}

/// Of a search that must be complete: how many conflicts it had.
fn conflicts(bench: &Bench, mode: &str) -> u64 {
    let report = bench.clean(&format!("{HUNT} --complete -- ./workers {mode}"));
    let rows = report["coverage"]["libraries"].as_array().unwrap().iter();
    rows.map(|row| row["conflicts"].as_u64().unwrap()).sum()
}

#[test]
fn a_cache_that_is_written_in_place_is_forced_explained_and_replayed() {
    let bench = workers();
    let finding = bench.finding(&format!("{HUNT} -- ./workers in-place"), "exit");
    for phrase in [
        "`$REGTEST_TRIAL_DIR/cached`",
        "after main.1 created it",
        "before main.1 wrote it",
        "workers.c:",
    ] {
        assert_has(&finding["cause"], phrase);
    }
    bench.assert_replays(&finding);

    let file = text(&finding["replay"]);
    let export = bench.json(&format!("export '{file}' --trials 1"), 0);
    assert_has(&export["reproducer_missing"], "at a file");
    bench.write(
        "edited.toml",
        bench.read(file).replace("layer = \"processes\"", ""),
    );
    bench
        .run("replay edited.toml")
        .refuses("a `call` needs layer");
}

#[test]
fn a_cache_behind_a_rename_or_a_lock_is_searched_and_sound() {
    let bench = workers();
    assert!(conflicts(&bench, "renamed") > 0);
    assert!(conflicts(&bench, "locked") > 0);
}

#[test]
fn a_name_that_differs_from_run_to_run_is_still_held() {
    let bench = workers();
    let finding = bench.finding(&format!("{HUNT} -- ./workers unordered"), "exit");
    assert_has(&finding["schedule"], "`result.*`");
    assert_has(&finding["cause"], "`$REGTEST_TRIAL_DIR/result.");
    bench.assert_replays(&finding);
}

#[test]
fn a_pipe_or_a_wait_leaves_no_conflict() {
    let bench = workers();
    assert_eq!(
        [conflicts(&bench, "piped"), conflicts(&bench, "waited")],
        [0, 0]
    );
}

#[test]
fn a_wait_for_whichever_child_ends_orders_nothing() {
    let script = "cd $REGTEST_TRIAL_DIR; (echo 1 > made) & sleep 0.05; cat made && wait";
    let finding = Bench::new().finding(&format!("{HUNT} -- sh -c '{script}'"), "exit");
    assert_has(&finding["cause"], "/made`");
}

#[test]
fn a_cause_names_a_look_at_a_file_only_if_no_read_follows() {
    for (late, deed) in [("test -s a", "looked for"), ("test -e a; grep 1 a", "read")] {
        let script =
            format!("cd $REGTEST_TRIAL_DIR; : > a; echo 1 >> a & sleep 0.05; {late} && wait");
        let finding = Bench::new().finding(&format!("{HUNT} -- sh -c '{script}'"), "exit");
        assert_has(&finding["cause"], &format!("{deed} `$REGTEST_TRIAL_DIR/a`"));
    }
}

#[test]
fn a_lock_on_an_inherited_file_keeps_nobody_out() {
    let finding = workers().finding(&format!("{HUNT} -- ./workers inherited-lock"), "exit");
    assert_has(&finding["cause"], "/cached`");
}

#[test]
fn links_times_folders_and_sockets_are_data_too() {
    for (before, early, late, phrase) in [
        ("echo > a", "ln -s a b", "cat b", "/b`"),
        (": > a; ln a b", "echo 1 >> a", "grep 1 b", "wrote it"),
        (
            "touch -t 200001010000 a; touch -t 200101010000 b",
            "touch -c a",
            "test a -nt b",
            "changed it",
        ),
        (
            "mkdir a; echo > a/f",
            "mv a b",
            "cat b/f",
            "opened `$REGTEST_TRIAL_DIR/b/f` by way of `$REGTEST_TRIAL_DIR/b`",
        ),
    ] {
        let script =
            format!("cd $REGTEST_TRIAL_DIR; {before}; {early} & sleep 0.05; {late} && wait");
        let finding = Bench::new().finding(&format!("{HUNT} -- sh -c '{script}'"), "exit");
        assert_has(&finding["cause"], phrase);
    }
    let finding = workers().finding(&format!("{HUNT} -- ./workers socket"), "exit");
    assert_has(&finding["cause"], "/socket`");
}

#[test]
fn stores_into_a_file_that_another_process_reads_leave_the_search_partial() {
    let report = workers().json(&format!("{HUNT} --complete -- ./workers mapped"), 3);
    assert_has(&gaps(&report), "the stores into a mapping of mapped");
}

#[test]
fn a_cache_that_an_earlier_hunt_has_filled_is_no_pass() {
    let bench = workers();
    bench.write("cache/cached", "data");
    let line = |start: &str| {
        format!("{HUNT} --complete -- sh -c '{start} cd cache && exec ../workers kept'")
    };
    assert_has(
        &bench.json(&line("mkdir -p cache;"), 3)["notes"],
        "./cache/cached",
    );
    // With nothing that would make its folder, it is an input like any other.
    bench.clean(&line(""));
}

#[test]
fn a_listing_meets_each_name_in_its_folder() {
    let finding = workers().finding(&format!("{HUNT} -- ./workers listed"), "exit");
    assert_has(&finding["cause"], "main.2 listed `$REGTEST_TRIAL_DIR`");
    assert_has(
        &finding["cause"],
        "before main.1 created `$REGTEST_TRIAL_DIR/part`",
    );
}

#[test]
fn a_deadlock_of_file_locks_names_both_holders() {
    let finding = workers().finding(
        &format!("{HUNT} --timeout 1s -- ./workers crossed-locks"),
        "hang",
    );
    assert_has(
        &finding["cause"],
        "waits for the lock on `a`, held by main.1",
    );
    assert_has(
        &finding["cause"],
        "waits for the lock on `b`, held by main.2",
    );
}

#[test]
fn an_update_of_shared_memory_is_lost_only_without_its_lock() {
    let bench = workers();
    let finding = bench.finding(&format!("{HUNT} -- ./workers counted"), "exit");
    assert_has(&finding["cause"], "byte 40 of the shared memory");
    bench.assert_replays(&finding);
    assert!(conflicts(&bench, "counted-under-lock") > 0);
}

#[test]
fn a_cache_that_the_first_run_has_filled_is_no_pass() {
    let bench = workers();
    let report = bench.json(&format!("{HUNT} --complete -- ./workers kept"), 3);
    assert_has(&report["notes"], "an earlier run has left ./cached");
    assert_has(&gaps(&report), "first use of a cache");
    assert_eq!(bench.read("cached"), "data");
}

#[test]
fn empty_caches_bring_a_first_use_back_and_leave_the_users_alone() {
    let bench = workers();
    bench.write("cache/cached", "data");
    let line = |option: &str| {
        let script = r#"mkdir -p "$TRITON_CACHE_DIR" && cd "$TRITON_CACHE_DIR" && exec "$OLDPWD/workers" kept"#;
        let cache = bench.path("cache");
        format!(
            "TRITON_CACHE_DIR={} {HUNT} --complete {option} -- sh -c '{script}'",
            cache.display()
        )
    };
    assert_has(&bench.json(&line(""), 3)["notes"], "--empty-caches");
    bench.assert_replays(&bench.finding(&line("--empty-caches"), "exit"));
    assert_eq!(bench.read("cache/cached"), "data");
    bench.run("hunt --empty-caches").refuses("only a command");
}

#[test]
#[ignore = "needs Debian's make"]
fn debian_make_fails_only_where_a_dependency_is_missing() {
    let bench = Bench::new();
    let line =
        format!("{HUNT} --complete -- sh -c 'make -j2 -C $REGTEST_TRIAL_DIR -f $PWD/Makefile'");
    let rules = |needs: &str| {
        format!(
            "all: header object\nheader:\n\techo 1 > header\nobject: {needs}\n\tsleep 0.05; grep -q 1 header\n"
        )
    };
    bench.write("Makefile", rules(""));
    assert_has(&bench.finding(&line, "exit")["cause"], "/header`");
    bench.write("Makefile", rules("header"));
    bench.clean(&line);
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_a_multiprocessing_pool_is_sound() {
    Bench::new().clean(&format!(
        "hunt --trials 40 -- {PYTHON} {}",
        fixture("pool.py")
    ));
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_two_tasks_that_one_process_ran_are_given_to_two() {
    let line = |mode: &str| {
        format!(
            "{HUNT} --complete -- {PYTHON} {} {mode}",
            fixture("busy_pool.py")
        )
    };
    let bench = Bench::new();
    assert_has(
        &bench.finding(&line("in-place"), "exit")["cause"],
        "`$REGTEST_TRIAL_DIR/cache`",
    );
    bench.clean(&line("renamed"));
}
