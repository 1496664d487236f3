//! `--reports` and `regtest merge`.

use super::*;

fn doctor(bench: &Bench, rank: usize, job: u32, command: &str) -> Run {
    bench.run(&format!(
        "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID={job} doctor --reports all {command}"
    ))
}

#[test]
fn a_missing_rank_is_no_pass_and_neither_is_an_earlier_jobs_report() {
    let bench = Bench::new();
    for rank in [0, 2] {
        doctor(&bench, rank, 7, "-- true").exits(0);
    }
    assert_eq!(bench.json("merge all", 3)["missing"], json!([1]));
    bench
        .run("merge all --junit r.xml")
        .exits(3)
        .prints("no report from rank 1");
    assert_has(&bench.read("r.xml"), "<skipped");
    doctor(&bench, 1, 7, "-- true").exits(0);
    assert_eq!(bench.clean("merge all --junit r.xml")["missing"], json!([]));
    assert!(!bench.read("r.xml").contains("<skipped"));

    doctor(&bench, 1, 7, "-- ./absent").exits(2);
    assert_eq!(bench.json("merge all", 3)["missing"], json!([1]));
    doctor(&bench, 1, 8, "-- true").exits(0);
    bench.run("merge all").refuses("not of the same job");
}

#[test]
fn a_rank_that_lost_its_trace_is_named_with_what_sets_it_apart() {
    let bench = crate::traces::rocm("");
    let script = "-- ./script libamdhip64.so.6 hipInit";
    for rank in 0..3 {
        let tool = if rank == 1 {
            ""
        } else {
            "--env ROCP_TOOL_LIBRARIES=./tool.so"
        };
        doctor(&bench, rank, 7, &format!("{tool} {script}")).exits(0);
    }
    let report = bench.clean("merge all");
    assert_eq!(report["lost_trace"], json!([1]));
    assert_eq!(column(&report["groups"], "parts"), json!([[0, 2], [1]]));
    assert_has(
        &report["groups"][1]["differences"],
        "lacks ROCP_TOOL_LIBRARIES=./tool.so",
    );
    bench
        .run("merge all")
        .prints("no profiler got the whole trace of rank 1");
}

#[test]
fn a_fault_of_some_ranks_is_one_finding() {
    let bench = Bench::new();
    for rank in 0..3 {
        doctor(&bench, rank, 7, "-- sh -c 'test $SLURM_PROCID = 0'");
    }
    let report = bench.json("merge all", 1);
    assert_eq!(report["findings"].as_array().unwrap().len(), 1);
    assert_has(&report["findings"][0]["summary"], "(ranks 1-2)");
}

#[test]
fn shards_come_to_one_verdict_only_if_all_are_there_and_ran_the_same_build() {
    let bench = Bench::new();
    let shard = |index: u32, options: &str| {
        let line = format!(
            "hunt 2 --complete --time 3min --shard {index}/2 --reports all {options} {TRACER}"
        );
        bench.run(&line)
    };
    bench.tracer("-DFIXED");
    shard(0, "").exits(0);
    assert_eq!(bench.json("merge all", 3)["complete"], false);
    shard(1, "").exits(0);
    assert_eq!(bench.clean("merge all")["complete"], true);

    shard(1, "--seed 2").exits(0);
    bench
        .run("merge all")
        .refuses("not of the same job or hunt");
    bench.tracer(&format!("-DFIXED {UNRELATED}"));
    shard(1, "").exits(0);
    bench.run("merge all").exits(3).prints("different builds");
    bench.tracer("");
    [0, 1].into_iter().for_each(|index| _ = shard(index, ""));
    bench.finding("merge all", "wrong-result");
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_shards_of_two_versions_of_a_python_file_do_not_add_up() {
    let bench = Bench::new();
    let shard = |index: u32, value: u32| {
        bench.write(
            "app.py",
            format!("import threading\nthreading.Thread(target=lambda: abs({value})).start()\n"),
        );
        let line = format!("{HUNT} --complete --shard {index}/2 --reports all -- {PYTHON} app.py");
        bench
            .run(&line)
            .exits(0)
            .prints(&format!("the share of shard {index}/2"));
    };
    shard(0, 1);
    shard(1, 1);
    bench.clean("merge all");
    shard(1, 2);
    bench.run("merge all").exits(3).prints("different builds");
}

#[test]
fn what_is_no_report_of_a_part_is_refused() {
    let bench = Bench::new();
    bench
        .run("doctor --reports all -- true")
        .refuses("no launcher has given regtest a rank");
    bench.run("merge .").refuses("has no report");
    bench.run("merge absent").refuses("absent");
    bench
        .shell("regtest doctor --json -- true > whole.json")
        .exits(0);
    bench
        .run("merge whole.json")
        .refuses("no report of one rank or shard");

    doctor(&bench, 0, 7, "-- true").exits(0);
    bench
        .run("merge all all/rank-0.json")
        .refuses("both of rank 0");
    let report = bench.read("all/rank-0.json");
    bench.write(
        "all/rank-0.json",
        format!("\u{feff}{}", report.replace('\n', "\r\n")),
    );
    bench.run("merge all").exits(3);
    bench.write("all/rank-0.json", &report[..report.len() / 2]);
    bench.run("merge all").refuses("rank-0.json");
}
