//! Replay files that are aimed at another build, and the caller's variables.

use crate::support::*;

/// Builds `app` and its `runtime.so` in a folder.
fn build(bench: &Bench, folder: &str, flags: &str) {
    let library = bench.library(
        &format!("{folder}/runtime.so"),
        "programs/runtime.c",
        &format!("-g -Wl,-soname,runtime.so {flags}"),
    );
    for (name, kind) in [("app", "enable"), ("pinned", "disable")] {
        let link = format!("{library} -Wl,-rpath,$ORIGIN,--{kind}-new-dtags");
        bench.program(&format!("{folder}/{name}"), "programs/linked.c", &link);
    }
}

/// With a racy build in `old` and `racy`, a sound one in `fixed`, and `race.toml` from a hunt in the first.
fn recorded(variables: &str, command: &str) -> Bench {
    let bench = Bench::new();
    for (folder, flags) in [("old", ""), ("racy", "-O1"), ("fixed", "-DFIXED")] {
        build(&bench, folder, flags);
    }
    let hunt = format!(
        "{variables} regtest hunt --strategy hold --time 3min --out . -- {command}; mv crash-*.toml race.toml"
    );
    bench.shell(&hunt).exits(0);
    bench
}

#[test]
fn a_command_or_a_library_with_a_hold_takes_the_files_place() {
    let bench = recorded("", "old/app");
    bench.finding("replay race.toml -- racy/app", "crash");
    assert_eq!(bench.clean("replay race.toml -- fixed/app")["trials"], 1);
    let early = bench.json("replay race.toml -- false", 1);
    assert_has(&early["notes"], "before any thread came to a hold");
    assert_eq!(early["findings"][0]["cause"], serde_json::Value::Null);
    let hunt = "hunt --scenario race.toml --strategy hold --complete --time 3min --out again";
    bench.finding(&format!("{hunt} -- racy/app"), "crash");
    bench.clean(&format!("{hunt} -- fixed/app"));

    bench.clean("replay race.toml --lib runtime.so=fixed/runtime.so");
    bench.shell("cp fixed/runtime.so mended.so").exits(0);
    bench.clean("replay race.toml --lib runtime.so=mended.so");
    bench.finding(
        "replay race.toml --lib runtime.so=racy/runtime.so -- fixed/app",
        "crash",
    );
    bench
        .run("replay race.toml --lib runtime.so=racy/runtime.so -- fixed/pinned")
        .refuses("through an RPATH");
    bench
        .run("replay race.toml --lib other.so=fixed/runtime.so")
        .refuses("it has holds in: runtime.so");
}

#[test]
fn the_callers_path_goes_before_the_files() {
    let bench = recorded("PATH=$PWD/old:$PATH", "app");
    let replay = |folder: &str| {
        bench.shell(&format!(
            "PATH=$PWD/{folder}:$PATH regtest replay race.toml"
        ))
    };
    replay("fixed").exits(0).prints("your PATH went before");
    assert!(!replay("old").exits(1).stdout.contains("your PATH"));
    replay("absent").exits(1);
    bench.shell("cp fixed/* old").exits(0);
    replay("racy").exits(1);
    bench.shell("mkdir other; cp /bin/false other/app").exits(0);
    replay("other").refuses("perhaps because your PATH");
}

#[test]
fn a_variable_of_the_file_never_wins_in_silence() {
    let bench = recorded(
        "ROCM_PATH=$PWD/old OMP_NUM_THREADS=2",
        "sh -c '$ROCM_PATH/app'",
    );
    let fixed = bench.path("fixed");
    let notes = |line: &str, status: i32| bench.json(line, status)["notes"].to_string();
    assert_has(
        &notes(
            &format!("ROCM_PATH={} replay race.toml", fixed.display()),
            0,
        ),
        "your ROCM_PATH",
    );
    bench.clean(&format!(
        "replay race.toml --env ROCM_PATH={}",
        fixed.display()
    ));
    assert_has(
        &notes("OMP_NUM_THREADS=3 replay race.toml", 1),
        "set aside for the file's: OMP_NUM_THREADS",
    );
    assert_eq!(
        notes(
            "OMP_NUM_THREADS=3 replay race.toml --env OMP_NUM_THREADS=3",
            1
        ),
        "[]"
    );
}
