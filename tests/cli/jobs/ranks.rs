//! Jobs of Open MPI and MPICH, and of a launcher like torchrun.

use super::*;

const BARRIER: &str = "../../examples/missing_barrier.c";

/// A bench with `app`, and the words that start two ranks.
fn open_mpi(source: &str, flags: &str) -> (Bench, String) {
    let bench = Bench::new();
    let source = format!("{ROOT}/tests/fixtures/{source}");
    bench
        .shell(&format!("mpicc.openmpi -g {flags} {source} -o app"))
        .exits(0);
    (
        bench,
        format!("{ROOT}/tests/fixtures/programs/beside/mpirun"),
    )
}

fn mpich(source: &str, flags: &str) -> (Bench, String) {
    let (bench, prefix) = (Bench::new(), package("hpc"));
    let link = format!(
        "-I{prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib,--allow-shlib-undefined -lmpi"
    );
    bench.program("app", source, &format!("-g {flags} {link}"));
    (
        bench,
        format!("{prefix}/bin/mpiexec -launcher fork -hosts 127.0.0.1 -n 2"),
    )
}

#[test]
#[ignore = "needs conda-forge's MPICH"]
fn conda_a_missing_barrier_is_told_by_ranks_under_mpich() {
    let (bench, launcher) = mpich(BARRIER, "");
    let finding = bench.finding(&format!("{HUNT} --in app -- {launcher} ./app"), "crash");
    for phrase in ["rank 1 ", "`settings.", "before rank 0 "] {
        assert_has(&finding["cause"], phrase);
    }
}

#[test]
#[ignore = "needs Debian's Open MPI"]
fn debian_a_rank_that_spins_at_a_barrier_waits_for_the_held_one() {
    let (bench, launcher) = open_mpi(BARRIER, "-DFIXED");
    let report = bench.clean(&format!(
        "hunt --strategy hold --in app --trials 10 -- {launcher} ./app"
    ));
    let files = entry(&report["coverage"]["libraries"], "path", "calls on files");
    assert!(files["forced"].as_u64() > Some(0), "{report:#}");
}

#[test]
#[ignore = "needs Debian's Open MPI"]
fn debian_a_ring_is_sound_and_ranks_that_wait_for_each_other_get_a_cause() {
    let (bench, launcher) = open_mpi("jobs/ring.c", "");
    let report = bench.clean(&format!("hunt --trials 12 -- {launcher} ./app"));
    assert_has(
        &report["notes"],
        "threads that MPI starts for itself were left out",
    );
    let finding = bench.finding(
        &format!("doctor --timeout 2s -- {launcher} ./app deadlock"),
        "hang",
    );
    for phrase in ["rank 0 (", "rank 1 (", "ring.c:10) waits in MPI_Recv"] {
        assert_has(&finding["cause"], phrase);
    }
}

#[test]
#[ignore = "needs Debian's Open MPI"]
fn debian_a_hunt_inside_a_rank_is_refused_unless_its_command_stays_out_of_the_job() {
    let (bench, launcher) = open_mpi("jobs/ring.c", "");
    let run = bench.shell(&format!("{launcher} regtest hunt --trials 5 -- ./app"));
    run.refuses("Put the launcher inside");
    bench
        .shell(&format!("{launcher} regtest hunt --trials 5 -- true"))
        .exits(0);
    bench
        .shell(&format!("{launcher} regtest doctor --reports all -- ./app"))
        .exits(0);
    assert_eq!(bench.clean("merge all")["count"], 2);
}

#[test]
fn a_process_with_torchruns_variables_goes_by_its_rank() {
    let bench = Bench::new();
    bench.write("rank.sh", "cd $REGTEST_TRIAL_DIR\nif [ $RANK = 0 ]; then echo 1 > store; else sleep 0.05; read n < store; fi\n");
    bench.write(
        "launch.sh",
        "export WORLD_SIZE=2\nRANK=0 sh rank.sh &\nRANK=1 sh rank.sh && wait\n",
    );
    let finding = bench.finding(&format!("{HUNT} -- sh launch.sh"), "exit");
    assert_has(&finding["cause"], "rank 1 ");
    assert_has(&finding["cause"], "before rank 0 ");
    bench.assert_replays(&finding);
}
