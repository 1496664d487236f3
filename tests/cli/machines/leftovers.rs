//! What a trial that is killed leaves behind.

use std::process::Stdio;

use super::*;

#[test]
fn the_shared_memory_that_a_killed_trial_made_goes_and_no_other() {
    let bench = Bench::new();
    bench.program("segments", "machines/segments.c", "");
    let older = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let name = older.path().file_name().unwrap().to_str().unwrap();
    let [own, renamed, others] =
        ["own", "renamed", "others"].map(|end| format!("/dev/shm/{name}-{end}"));
    bench.write(
        "job",
        format!(
            "mv /dev/shm/{name} {renamed}; touch started; until [ -e {others} ]; do sleep 0.01; done
             exec ./segments /{name}-own /{name}-renamed /{name}-others"
        ),
    );
    let mut doctor = bench
        .regtest("doctor -- sh job")
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    eventually("the trial has started", || bench.path("started").exists());
    std::fs::write(&others, "another process's").unwrap();
    assert_eq!(doctor.wait().unwrap().code(), Some(1));
    let were_left = [own, renamed, others].map(|path| std::fs::remove_file(path).is_ok());
    assert_eq!(were_left, [false, true, true]);
}

#[test]
fn trial_folders_go_even_after_sigkill() {
    let bench = Bench::new();
    bench.write("temp/users-own", "");
    let entries = || bench.path("temp").read_dir().unwrap().count();
    let line = format!(
        "TMPDIR={} hunt --time 1min -- sh -c 'touch $REGTEST_TRIAL_DIR/made started; sleep 30'",
        bench.path("temp").display()
    );
    let mut hunt = bench.regtest(&line).spawn().unwrap();
    eventually("a trial has started", || bench.path("started").exists());
    assert!(entries() > 1);
    hunt.kill().and_then(|()| hunt.wait()).unwrap();
    eventually("only the user's file is left", || entries() == 1);
}
