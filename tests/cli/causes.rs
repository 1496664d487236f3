//! The search by conflict: what it names, what it finds its way into, and when it is complete.

use serde_json::Value;

use crate::export::assert_exports;
use crate::support::*;

const HUNT: &str = "hunt --strategy hold --time 2min";

fn bench_with(fixture: &str, flags: &str) -> Bench {
    let bench = Bench::new();
    bench.library("c.so", &format!("causes/{fixture}"), flags);
    bench
}

#[track_caller]
fn assert_cause(finding: &Value, phrases: &[&str]) {
    for phrase in phrases {
        assert_has(text(&finding["cause"]), phrase);
    }
}

#[test]
fn a_cause_names_the_data_both_accesses_and_their_order() {
    let finding =
        bench_with("lazy.c", "-g").finding(&format!("{HUNT} --call c.so:look_up"), "crash");
    assert_eq!(
        finding["cause"],
        "thread-1 read `announced` (look_up, lazy.c:22) after thread-0 wrote it (build_table, lazy.c:13), \
         and read `table` (look_up, lazy.c:23) before thread-0 wrote it (build_table, lazy.c:15)."
    );
}

#[test]
fn a_fault_that_is_no_race_has_no_cause_made_up() {
    let finding = Bench::with_behaviours().finding("hunt --call b.so:crash", "crash");
    assert_eq!(finding["cause"], Value::Null);
}

#[test]
fn a_crash_on_released_memory_names_the_destructor() {
    let line = format!("{HUNT} 2 --during exit --call c.so:read_page");
    let finding = bench_with("released.c", "-g").finding(&line, "crash");
    assert_cause(&finding, &["thread-0 had unmapped at exit", "drop_page"]);
}

#[test]
fn a_crash_in_the_environment_names_the_writer() {
    let bench = bench_with("released.c", "-g");
    let finding = bench.finding(&format!("{HUNT} 2 --call c.so:configure"), "crash");
    assert_cause(&finding, &["setenv", "export_settings", "getenv"]);
    bench.assert_replays(&finding);
}

/// The fault is found, and replays however many variables there are.
fn assert_found_in_any_environment(bench: &Bench, target: &str) {
    let finding = bench.finding(&format!("{HUNT} {target}"), "crash");
    assert_cause(
        &finding,
        &["walked the old list", "setenv", "export_logging"],
    );
    let file = text(&finding["replay"]);
    for count in [0, 1, 40, 41, 120, 300] {
        let variables: String = (0..count).map(|index| format!("MORE_{index}=1 ")).collect();
        bench.json(&format!("{variables} replay '{file}' --trials 5"), 1);
    }
}

#[test]
fn a_list_of_variables_that_moves_only_once_is_moved_in_a_program() {
    let bench = Bench::new();
    bench.program("racy", "causes/environment.c", "-g");
    assert_found_in_any_environment(&bench, "-- ./racy");
    bench.program("sound", "causes/environment.c", "-DFIXED");
    bench.clean(&format!("{HUNT} --complete -- ./sound"));
}

#[test]
fn a_list_of_variables_that_moves_only_once_is_moved_in_a_race() {
    let calls = "2 --call c.so:start_marker --call c.so:start_runtime";
    assert_found_in_any_environment(&bench_with("environment.c", "-g"), calls);
    bench_with("environment.c", "-DFIXED").clean(&format!("{HUNT} --complete {calls}"));
}

#[test]
fn a_change_to_the_environment_is_not_blamed_for_a_crash_on_something_else() {
    let bench = Bench::new();
    bench.program("racy", "causes/cleared.c", "-g");
    let finding = bench.finding(&format!("{HUNT} -- ./racy"), "crash");
    assert!(!text(&finding["cause"]).contains("old list"), "{finding:#}");
}

#[test]
fn one_writer_of_the_environment_is_one_fault_and_its_other_victims_are_noted() {
    let bench = Bench::new();
    bench.program("racy", "causes/environment.c", "-g");
    let report = bench.json(&format!("{HUNT} --keep-going --complete -- ./racy"), 1);
    assert_eq!(
        column(&report["findings"], "kind"),
        serde_json::json!(["crash"])
    );
    assert_has(&report["notes"], "has another victim");
    for walker in ["variables (getenv", "variables (parse_flags"] {
        assert_has(&report, walker);
    }
}

#[test]
fn a_hang_names_its_cycle_through_a_static_guard_and_a_once() {
    let line = format!("{HUNT} 2 --call c.so:first_half --call c.so:second_half");
    let finding = bench_with("guards.cpp", "-g").finding(&line, "hang");
    let phrases = [
        "first_state",
        "`second_once`",
        "held by thread-0",
        "held by thread-1",
    ];
    assert_cause(&finding, &phrases);
}

#[test]
fn a_silent_double_initialisation_is_a_note() {
    let notes = |flags: &str| {
        let line = format!("{HUNT} 2 --complete --call c.so:open_session");
        bench_with("lazy.c", flags).clean(&line)["notes"].to_string()
    };
    assert_has(&notes(""), "`session`");
    assert_eq!(notes("-DFIXED"), "[]");
}

#[test]
fn a_complete_search_ends_by_itself_and_a_partial_one_is_no_pass() {
    let bench = bench_with("lazy.c", "-DFIXED");
    let hunt = "hunt 2 --call c.so:look_up --junit r.xml";
    let coverage = &bench.clean(&format!("{hunt} --complete --time 1h"))["coverage"];
    let library = entry(
        &coverage["libraries"],
        "path",
        bench.path("c.so").to_str().unwrap(),
    );
    assert!(coverage["complete"] == true && library["conflicts"].as_u64() > Some(0));
    assert_eq!(library["forced"], library["conflicts"]);
    assert!(!bench.read("r.xml").contains("<skipped"));

    let report = bench.json(&format!("{hunt} --complete --trials 3"), 3);
    assert!(report["verdict"] == "inconclusive" && report["coverage"]["complete"] == false);
    bench
        .run(&format!("{hunt} --trials 3"))
        .exits(0)
        .prints("the search is partial");
    assert_has(&bench.read("r.xml"), "<skipped");
}

#[test]
fn code_is_searched_without_unwind_tables_or_section_headers() {
    let hunt = format!("{HUNT} --call c.so:look_up");
    let bench = bench_with("lazy.c", "-s -fno-asynchronous-unwind-tables");
    bench.assert_replays(&bench.finding(&hunt, "crash"));

    let bench = bench_with("lazy.c", "-s");
    let mut file = std::fs::read(bench.path("c.so")).unwrap();
    // e_shoff, and then e_shnum with e_shstrndx.
    file[40..48].fill(0);
    file[60..64].fill(0);
    bench.write("c.so", file);
    assert_cause(&bench.finding(&hunt, "crash"), &["thread-1 read c.so+0x"]);
}

#[test]
fn code_is_searched_whatever_became_of_its_file() {
    let bench = bench_with("hiding.c", "");
    bench.library("back.so", "causes/lazy.c", "");
    bench.assert_replays(&bench.finding(&format!("{HUNT} --call c.so:call_back_end"), "crash"));
}

#[test]
fn code_that_cannot_be_searched_is_named() {
    let line = format!("{HUNT} 2 --complete --call c.so:run_generated_code");
    let report = bench_with("hiding.c", "").json(&line, 3);
    assert_has(&report["coverage"]["libraries"], "generated code");
}

#[test]
#[ignore = "needs conda-forge's Level Zero"]
fn conda_level_zero_enters_one_init_from_two_calls() {
    let folder = package("level-zero/lib");
    let bench = bench_with(
        "level_zero.c",
        &format!("{folder}/libze_loader.so.1 -Wl,-rpath,{folder}"),
    );
    let report = bench.json(
        &format!("{HUNT} 2 --call c.so:init=any --call c.so:init_drivers=any"),
        1,
    );
    assert_cause(&report["findings"][0], &["libze_loader"]);
    assert_exports(&bench, &report["findings"][0], 3);
}

#[test]
#[ignore = "needs CUPTI from PyPI"]
fn pypi_cupti_129_initialises_a_mutex_that_has_a_waiter() {
    let (bench, cupti) = (
        Bench::new(),
        package("cupti-12.9.79/nvidia/cuda_cupti/lib/libcupti.so.12"),
    );
    let line = format!("{HUNT} 3 --call '{cupti}:cuptiGetTimestamp({{ buffer = 8 }})=any'");
    let finding = bench.finding(&line, "hang");
    assert_cause(&finding, &["pthread_mutex_init"]);
    bench.assert_replays(&finding);
    assert_exports(&bench, &finding, 3);
}

#[test]
#[ignore = "needs Debian's comgr"]
fn debian_comgr_52_starts_llvm_behind_an_unguarded_flag() {
    let bench = bench_with("comgr.c", "-l:libamd_comgr.so.2");
    let report = bench.json(
        "hunt 2 --strategy hold --time 5min --call c.so:disassemble",
        1,
    );
    assert_has(
        &report["findings"][0]["cause"].to_string().to_lowercase(),
        "llvm",
    );
}

#[test]
#[ignore = "needs conda-forge's libnuma"]
fn conda_libnuma_says_no_while_it_still_probes() {
    let (bench, numa) = (Bench::new(), package("hpc/lib/libnuma.so.1"));
    let call = format!("--call '{numa}:numa_has_preferred_many=same'");
    // A kernel that refuses the policy gives every thread the same answer.
    if bench.clean(&format!("1 {call}"))["steps"][0]["results"][0] == 0 {
        bench.clean(&format!("{HUNT} 2 --complete {call}"));
        return;
    }
    let finding = bench.finding(&format!("{HUNT} 2 {call}"), "wrong-result");
    assert_cause(&finding, &["thread-1 read `has_preferred_many`"]);
}

#[test]
#[ignore = "needs conda-forge's MPICH"]
fn conda_mpich_counts_its_tool_interface_without_a_lock() {
    let mpi = package("hpc/lib/libmpi.so.12");
    let calls = format!(
        "--call '{mpi}:MPI_T_init_thread(3, {{ buffer = 4 }})' --call '{mpi}:MPI_T_cvar_get_num({{ buffer = 4 }})'"
    );
    let line = format!("hunt 2 --strategy hold --time 5min {calls}");
    assert_cause(
        &Bench::new().finding(&line, "crash"),
        &["`MPIR_T_init_balance`"],
    );
}

#[test]
#[ignore = "needs conda-forge's rdma-core"]
fn conda_rdma_core_publishes_its_tree_unfilled() {
    let verbs = package("hpc/lib/libibverbs.so.1");
    let calls = format!(
        "--call {verbs}:ibv_fork_init --call '{verbs}:ibv_dontfork_range({{ buffer = 8192 }}, 4096)=any'"
    );
    let finding = Bench::new().finding(&format!("{HUNT} 2 {calls}"), "crash");
    assert_cause(&finding, &["`mm_root`"]);
}

#[test]
#[ignore = "needs Debian's PAPI"]
fn debian_papi_stores_a_tables_size_before_its_pointer() {
    let line = format!("{HUNT} 2 --call 'libpapi.so.7.0:PAPI_library_init(0x07000000)=any'");
    let finding = Bench::new().finding(&line, "crash");
    assert_cause(&finding, &["libpapi.so.7", "before thread-"]);
}

#[test]
#[ignore = "needs Debian's PAPI"]
fn debian_papi_reads_a_flag_twice_as_a_region_begins() {
    // Without counters, the first call gives -1 and later ones -14.
    let line = format!(r#"{HUNT} 2 --call 'libpapi.so.7.0:PAPI_hl_region_begin("x")=0,-1,-14'"#);
    let finding = Bench::new().finding(&line, "wrong-result");
    assert_has(&finding["summary"], "returned -16");
    assert_cause(&finding, &["libpapi.so.7"]);
}

#[test]
fn a_complete_search_covers_what_the_c_library_touches() {
    let bench = Bench::new();
    bench.library("racy.so", "causes/through_libc.c", "");
    bench.library("sound.so", "causes/through_libc.c", "-DFIXED");
    for call in ["scans", "splits", "tells_time"] {
        let hunt = "hunt 2 --strategy hold --complete --time 60s";
        bench.finding(&format!("{hunt} --call racy.so:{call}"), "wrong-result");
        bench.clean(&format!("{hunt} --call sound.so:{call}"));
    }
}

/// The stand-ins call `pthread_mutex_lock` through a register.
#[test]
fn a_lock_conflicts_however_its_function_is_called() {
    let finding = Bench::new().finding(&format!("{HUNT} 2 --complete --fault lock-order"), "hang");
    assert_cause(&finding, &["held by thread-0", "held by thread-1"]);
}

/// LLD has no unwind entry for the PLT, whose slots the loader fills in as the threads run.
#[test]
#[ignore = "needs Debian's LLD"]
fn debian_lazy_binding_in_a_library_from_lld_is_no_hidden_write() {
    let bench = bench_with("through_libc.c", "-DFIXED -fuse-ld=lld -Wl,-z,lazy");
    bench.write(
        "race.toml",
        r#"format = 1
        library = [{ name = "c", path = "./c.so" }]
        group = [{ step = [{ library = "c", call = "scans" }] }]"#,
    );
    let report = bench.clean(&format!("{HUNT} 2 --complete --scenario race.toml"));
    assert_eq!(report["coverage"]["complete"], true);
}
