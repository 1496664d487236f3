//! Sound libraries and programs of many kinds. None may raise an alarm.

use crate::support::*;

const TRIALS: u64 = 30;

/// Hunts the `run` of a fixture, in lockstep and then with holds.
fn leaves_alone(bench: &Bench, source: &str, flags: &str) {
    bench.library("sound.so", &format!("sound/{source}"), flags);
    let hunt = |options: &str| {
        let report = bench.clean(&format!("hunt 3 {options} --call sound.so:run"));
        // Any other note would mean that a trial failed, and was excused.
        let mut notes = report["notes"].as_array().unwrap().iter();
        assert!(
            notes.all(|note| text(note).ends_with("whose fault the program handles")),
            "{report:#}"
        );
        report
    };
    assert_eq!(hunt("--strategy lockstep --trials 5")["trials"], 5);
    let report = hunt(&format!("--strategy hold --trials {TRIALS}"));
    let held = report["coverage"]["holds"]["sites_held"].as_u64();
    assert!(held > Some(0), "{report:#}");
}

macro_rules! sound {
    ($($name:ident: $source:literal,)*) => {
        $(#[test] fn $name() { leaves_alone(&Bench::new(), $source, "") })*
    };
}

sound! {
    a_seqlock: "seqlock.c",
    reclamation_by_epochs: "epochs.c",
    a_cache_behind_a_rwlock: "rwlock.c",
    a_ticket_lock_of_raw_futexes: "ticket_lock.c",
    a_robust_mutex_whose_owner_dies: "robust_mutex.c",
    a_thread_pool: "thread_pool.c",
    thread_keys_with_destructors: "thread_keys.c",
    a_cancelled_thread: "cancellation.c",
    an_event_loop: "event_loop.c",
    posix_spawn_and_vfork: "spawn.c",
    popen_and_system: "shell_out.c",
    a_server_behind_a_socket_pair: "socket_server.c",
    a_child_that_answers_in_shared_memory: "shared_memory.c",
    exceptions_static_guards_and_call_once: "exceptions.cpp",
    futures: "futures.cpp",
    generated_code: "jit.c",
    guard_pages: "guard_page.c",
    coroutines: "coroutines.c",
    a_signalfd: "signal_descriptor.c",
    a_sampling_timer: "sampling_timer.c",
    a_timer_that_calls_back_on_a_thread: "timer_thread.c",
}

#[test]
fn openmp() {
    leaves_alone(&Bench::new(), "openmp.c", "-fopenmp");
}

#[test]
fn a_plugin_that_each_call_opens_and_closes() {
    let bench = Bench::new();
    bench.library("plugin.so", "sound/jit.c", "");
    leaves_alone(&bench, "plugin_host.c", "");
}

fn leaves_script_alone(script: &str) {
    let bench = Bench::new();
    bench.write("script.sh", script);
    let report = bench.clean("hunt --trials 5 -- bash script.sh");
    assert_eq!(report["trials"], 5);
    // Any other note would mean that a trial failed, and was excused.
    for note in report["notes"].as_array().unwrap() {
        assert_has(note, "nothing to hold");
    }
}

#[test]
fn a_pipeline_whose_writer_dies_of_sigpipe() {
    leaves_script_alone("test $(yes | head -n 1000 | sort | uniq | wc -l) = 1");
}

#[test]
fn a_script_that_ends_its_own_background_job() {
    leaves_script_alone("sleep 600 & kill -KILL $!; wait $!; test $? = 137");
}
