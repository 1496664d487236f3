//! Which variables a replay file carries.

use super::*;

#[test]
fn a_replay_file_has_what_was_read_and_no_secret() {
    let bench = Bench::new();
    bench.write(
        "app.c",
        "#include <stdlib.h>\nint main(void) { getenv(\"SERVICE_TOKEN\"); if (getenv(\"BREAKS\")) abort(); }",
    );
    bench.write("run.sh", "exec ./app $FLAVOUR");
    bench.shell("cc -w app.c -o app").exits(0);
    let variables = "BREAKS=1 FLAVOUR=x HSA_MODEL_LIB=m SERVICE_TOKEN=hunter2 UNRELATED=1";
    let finding = bench.finding(&format!("{variables} hunt -- sh run.sh"), "crash");
    let file = bench.read(text(&finding["replay"]));
    for kept in ["BREAKS =", "FLAVOUR =", "HSA_MODEL_LIB =", "directory ="] {
        assert_has(&file, kept);
    }
    for left_out in ["hunter2", "UNRELATED", "HOME"] {
        assert!(!file.contains(left_out), "{file}");
    }
    let report = bench.json(&format!("replay '{}'", text(&finding["replay"])), 1);
    assert_has(&report["notes"], "SERVICE_TOKEN");
}

#[test]
fn a_races_replay_file_has_what_its_libraries_read() {
    let bench = Bench::new();
    bench.write(
        "library.c",
        "#include <stdlib.h>\nint start(void) { return getenv(\"BREAKS\") != 0; }",
    );
    bench.shell("cc -shared -fPIC library.c -o l.so").exits(0);
    let finding = bench.finding("BREAKS=1 hunt --call l.so:start", "wrong-result");
    bench.assert_replays(&finding);
}

#[test]
fn a_variable_that_nobody_is_seen_to_read_is_found_by_leaving_it_out() {
    let bench = Bench::new();
    bench.write("run.sh", ". ./settings.sh");
    bench.write("settings.sh", "test -z \"$STRICT\"");
    let finding = bench.finding("STRICT=1 UNRELATED=1 hunt -- sh run.sh", "exit");
    assert!(!bench.read(text(&finding["replay"])).contains("UNRELATED"));
    bench.assert_replays(&finding);
}

#[test]
fn a_replay_that_lacks_a_secret_is_no_pass() {
    let bench = Bench::new();
    let line = "MY_TOKEN=x hunt -- sh -c 'test -z \"$MY_TOKEN\"'";
    let finding = bench.finding(line, "exit");
    bench
        .run(&format!("replay '{}'", text(&finding["replay"])))
        .refuses("MY_TOKEN");

    let report = bench.json("hunt -- env MY_TOKEN=x false", 1);
    assert_has(&report["notes"], "secret in its words");
}
