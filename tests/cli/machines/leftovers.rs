//! What a trial that is killed leaves behind.

use std::path::Path;

use super::*;

#[test]
fn the_shared_memory_that_a_killed_trial_made_goes_and_no_other() {
    let bench = Bench::new();
    bench.program("segments", "machines/segments.c", "");
    let older = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let name = older.path().file_name().unwrap().to_str().unwrap();
    let [own, unmapped] = ["own", "unmapped"].map(|end| format!("/dev/shm/{name}-{end}"));
    let command = format!("sh -c 'touch {unmapped}; ./segments /{name} /{name}-own'");
    bench.finding(&format!("doctor -- {command}"), "crash");
    let has_kept_unmapped = std::fs::remove_file(unmapped).is_ok();
    assert!(has_kept_unmapped && older.path().exists() && !Path::new(&own).exists());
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
