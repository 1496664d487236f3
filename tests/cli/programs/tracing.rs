//! Commands that end differently when they are traced.

use super::*;

const IS_UNTRACED: &str = "grep -q 'TracerPid:.0$' /proc/self/status";

#[test]
fn a_command_that_tracing_breaks_runs_untraced() {
    let report = Bench::new().clean(&format!("hunt --trials 5 -- {IS_UNTRACED}"));
    assert_has(&report["notes"], "verdicts come from untraced runs");
}

#[test]
fn a_failure_that_one_core_brings_about_too_is_not_put_down_to_tracing() {
    let bench = Bench::new();
    bench.write("run.sh", format!("{IS_UNTRACED} && [ $(nproc) -gt 1 ]"));
    bench.finding("hunt --trials 5 -- sh run.sh", "exit");
}

#[test]
fn threads_that_wait_for_each_other_are_not_put_down_to_tracing() {
    let bench = Bench::new();
    bench.program("crossed", "programs/crossed_locks.c", "-g");
    bench.write("run.sh", format!("{IS_UNTRACED} || exec ./crossed"));
    let finding = bench.finding("hunt --trials 5 -- sh run.sh", "hang");
    assert_has(&finding["cause"], "waits for the mutex `locks`");

    bench.write("run.sh", format!("{IS_UNTRACED} || sleep 60"));
    let report = bench.clean("hunt --timeout 300ms --trials 2 -- sh run.sh");
    assert_has(&report["notes"], "verdicts come from untraced runs");
}

#[test]
fn a_race_that_tracing_hides_is_still_forced() {
    let bench = Bench::new();
    bench.program("racy", "programs/dispatch.c", "-g");
    bench.write("run.sh", format!("{IS_UNTRACED} && exit 1; exec ./racy"));
    let report = bench.json("hunt --time 3min -- sh run.sh", 1);
    assert_has(&report["findings"][0]["cause"], "`kernel`");
    assert!(!report["notes"].to_string().contains("untraced"));
}

#[test]
fn a_fault_that_comes_only_untraced_replays_untraced() {
    let bench = Bench::new();
    // It begins only after the first runs, which compare the two ways.
    let script = r"
        echo >> runs
        while read -r _; do runs=$((runs + 1)); done < runs
        while read -r key value; do [ $key = TracerPid: ] && tracer=$value; done < /proc/self/status
        [ $runs -lt 6 ] || [ $tracer != 0 ]";
    bench.write("run.sh", script);
    let report = bench.json("hunt --time 3min --jobs 1 -- sh run.sh", 1);
    assert_has(&report["notes"], "its replay runs untraced");
    let finding = &report["findings"][0];
    bench.assert_replays(finding);
    bench
        .run(&format!("replay --stop '{}'", text(&finding["replay"])))
        .refuses("recorded untraced");
}

#[test]
fn a_command_with_children_is_repeated_only_traced() {
    let bench = Bench::new();
    bench.write("run.sh", format!("{IS_UNTRACED} && echo >> untraced; true"));
    bench.write("untraced", "");
    bench.clean("hunt --trials 60 -- sh run.sh");
    // The first runs compare the two ways.
    assert!(bench.read("untraced").lines().count() <= 1);
}

#[test]
fn a_fault_that_comes_both_ways_replays_traced() {
    let bench = Bench::new();
    let finding = bench.finding("hunt --trials 5 -- false", "exit");
    assert!(!bench.read(text(&finding["replay"])).contains("untraced"));
}

#[test]
fn a_schedule_with_holds_cannot_run_untraced() {
    let bench = bench_with_runtime("");
    let finding = bench.finding(&format!("{HUNT} -- ./app late"), "crash");
    let file = text(&finding["replay"]);
    let table = "[replay.schedule]\n";
    let untraced = format!("{table}untraced = true\n");
    bench.write(file, bench.read(file).replace(table, &untraced));
    bench
        .run(&format!("replay '{file}'"))
        .refuses("only a command with no holds");
}

#[test]
fn a_crash_is_one_finding_whether_traced_or_not() {
    let bench = Bench::new();
    bench.write("run.sh", "kill -SEGV $$");
    let report = bench.json("hunt --keep-going --trials 20 -- sh run.sh", 1);
    assert_eq!(
        column(&report["findings"], "kind"),
        serde_json::json!(["crash"])
    );
    assert!(report["findings"][0]["stacks"][0].is_object());
}

#[test]
fn an_untraced_command_that_starts_program_after_program_is_not_hung() {
    let bench = Bench::new();
    bench.write("busy.sh", "for i in 1 2 3 4 5 6 7 8; do sleep 0.3; done");
    bench.clean("hunt --timeout 1500ms --trials 2 -- sh busy.sh");
    bench.write("stuck.sh", format!("{IS_UNTRACED} && sleep 60"));
    bench.finding("hunt --timeout 300ms --trials 2 -- sh stuck.sh", "hang");
}

#[test]
fn recorded_threads_see_the_cores_that_they_were_given() {
    let bench = Bench::new();
    bench.program("app", "programs/cores.c", "");
    let report = bench.clean(&format!("{HUNT} --complete -- ./app"));
    assert_eq!(report["excused"], serde_json::json!([]));
}

#[test]
fn a_command_is_looked_for_on_its_own_path_as_a_shell_would() {
    let bench = Bench::new();
    bench
        .shell(
            "mkdir closed open && echo 'exit 0' | tee closed/job > open/job && chmod +x open/job",
        )
        .exits(0);
    bench.clean("hunt --trials 3 --env PATH=missing:closed:open -- job");
    bench
        .run("hunt --env PATH=closed -- job")
        .refuses("Permission denied");
    bench
        .run("hunt --env PATH=missing -- job")
        .refuses("cannot run job");
}
