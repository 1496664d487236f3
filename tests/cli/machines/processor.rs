//! Sound code that depends on more than its general registers.

use super::*;

fn bench() -> Bench {
    let bench = Bench::new();
    bench.program("sound", "machines/sound.c", "");
    bench
}

#[test]
fn a_restartable_sequence_stays_atomic_and_is_said_to_be_unseen() {
    let on_one_core = "taskset -c $(taskset -cp $$ | grep -o '[0-9]*$') regtest";
    let report = json_through(&bench(), on_one_core, &format!("{HUNT} -- ./sound rseq"), 3);
    assert_has(&report["coverage"]["unsettled"], "restartable sequence");
}

#[test]
fn a_loop_that_single_steps_keep_restarting_is_no_hang() {
    bench().clean("hunt --trials 4 --skip sound -- ./sound long-rseq");
}

#[test]
fn progress_in_the_upper_lanes_of_a_vector_counts() {
    let bench = bench();
    bench.clean("hunt --trials 2 -- ./sound lanes");
    let stuck = bench.finding("hunt --trials 2 -- ./sound stuck-lanes", "hang");
    assert_has(&stuck["summary"], "spins in a loop that nothing will end");
}

#[test]
fn an_instruction_whose_fault_is_handled_is_said_to_be_unseen_afterwards() {
    let report = bench().json(&format!("{HUNT} -- ./sound fault"), 3);
    assert_has(
        &report["coverage"]["unsettled"],
        "whose fault the program handles",
    );
}
