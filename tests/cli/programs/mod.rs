//! `regtest hunt -- COMMAND`.

mod checks;
mod evidence;
mod forcing;
mod forking;
mod hidden;
mod large;
mod ordinary;
mod python;
mod quiet;
mod tracing;
mod variables;

use crate::support::*;

const HUNT: &str = "hunt --strategy hold --time 3min";

/// A bench with `app` and the `runtime.so` that it opens.
fn bench_with_runtime(flags: &str) -> Bench {
    let bench = Bench::new();
    bench.library("runtime.so", "programs/runtime.c", &format!("-g {flags}"));
    bench.program("app", "programs/app.c", "");
    bench
}

fn fixture(name: &str) -> String {
    format!("{ROOT}/tests/fixtures/programs/{name}")
}
