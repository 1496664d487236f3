//! The same answers on other C libraries, in containers and as an ordinary user, and never a pass
//! where regtest could not see.

mod containers;
mod core_set;
mod lapses;
mod leftovers;
mod processor;

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::Value;

use crate::support::*;

const HUNT: &str = "hunt --complete --time 2min";

/// `app`, whose `look_up` is in a library of its own unless the `flags` make it static.
fn build_app(bench: &Bench, flags: &str) {
    if flags.contains("-static") {
        let table = format!("{ROOT}/tests/fixtures/causes/lazy.c");
        bench.program("app", "machines/app.c", &format!("-g {flags} {table}"));
    } else {
        bench.library("libtable.so", "causes/lazy.c", &format!("-g {flags}"));
        let linked = format!("-g {flags} -L. -ltable -Wl,-rpath,'$ORIGIN'");
        bench.program("app", "machines/app.c", &linked);
    }
}

/// Opens the bench to an ordinary user, and gives the words that run a copy of regtest as one,
/// inside the `wrapper`.
fn as_ordinary_user(bench: &Bench, wrapper: &str) -> String {
    std::fs::copy(REGTEST, bench.path("regtest")).unwrap();
    std::fs::set_permissions(bench.path("."), PermissionsExt::from_mode(0o777)).unwrap();
    let is_root = bench.path(".").metadata().unwrap().uid() == 0;
    let drop = if is_root {
        "setpriv --reuid=65534 --regid=65534 --clear-groups"
    } else {
        ""
    };
    format!("{drop} {wrapper} ./regtest")
}

/// The report of `line`, for a regtest that is started by these words.
#[track_caller]
fn json_through(bench: &Bench, regtest: &str, line: &str, status: i32) -> Value {
    let (command, rest) = line.split_once(' ').unwrap();
    bench
        .shell(&format!("{regtest} {command} --json {rest}"))
        .exits(status)
        .json()
}
