//! Which file supplies each role.

use serde_json::json;

use crate::support::*;

#[test]
fn an_explicit_file_beats_the_process_which_beats_rocm_path() {
    let bench = Bench::new();
    let [installed, preloaded, explicit] = [
        "rocm/lib/libroctx64.so.4",
        "other/libroctx64.so.4",
        "mine.so",
    ]
    .map(|name| bench.library(name, "runtimes.c", "-DLEGACY_ROCTX"));
    let supplier = |line: &str| {
        bench.clean(&format!("ROCM_PATH=rocm {line} --stack rocm --only roctx"))["libraries"][0]["path"].clone()
    };
    assert_eq!(supplier(""), installed);
    assert_eq!(supplier(&format!("LD_PRELOAD={preloaded}")), preloaded);
    assert_eq!(
        supplier(&format!("LD_PRELOAD={preloaded} --lib roctx=mine.so")),
        explicit
    );
    let sdk = bench.library(
        "rocm/lib/librocprofiler-sdk-roctx.so",
        "runtimes.c",
        "-DLEGACY_ROCTX",
    );
    assert_eq!(supplier(""), sdk);
}

#[test]
fn an_interposer_reaches_the_real_library() {
    let bench = Bench::new();
    let real = bench.library("rocm/lib/libroctx64.so.4", "runtimes.c", "-DLEGACY_ROCTX");
    let shim = bench.library("shim.so", "runtimes.c", "-DINTERPOSER");
    let report = bench
        .run(&format!(
            "ROCM_PATH=rocm LD_PRELOAD={shim} --only roctx --json"
        ))
        .exits(0)
        .complains("interposed thread-3")
        .json();
    assert_eq!(report["libraries"][0]["path"], shim);
    assert_has(
        &report["notes"],
        &format!("roctxRangePop comes from {real}"),
    );
}

#[test]
fn a_broken_stack_is_never_replaced() {
    let bench = Bench::new();
    bench.write(
        "rocm/lib/libamdhip64.so.6",
        "not a library, but long enough to have been one ".repeat(9),
    );
    bench.run("ROCM_PATH=rocm").refuses("invalid ELF header");
    bench
        .run("--env ROCM_PATH=rocm")
        .refuses("invalid ELF header");
}

#[test]
fn a_missing_library_lists_what_was_tried() {
    let bench = Bench::new();
    bench.write("s.toml", "format = 1\nlibrary = [{ name = 'n', role = 'nvtx', open = 'noload' }]\ngroup = [{ step = [{ library = 'n', call = 'f' }] }]");
    bench
        .run("CUDA_PATH=/nowhere --scenario s.toml")
        .refuses("libnvtx3interop.so");
}

#[test]
fn the_mocks_of_rocprofiler_register_are_driven_by_their_own_signatures() {
    let bench = Bench::new();
    bench.library("m.so", "runtimes.c", "-DMOCKS");
    let report = bench
        .run("2 --lib hip=m.so --lib hsa=m.so --lib roctx=m.so --json")
        .exits(0)
        .complains("pop thread-1")
        .json();
    assert_eq!(
        column(&report["steps"], "name"),
        json!(["hip_init", "hsa_init", "roctxRangePush", "roctxRangePop"])
    );
    assert_eq!(
        column(&report["steps"], "results"),
        json!(vec![[(), ()]; 4])
    );
    assert_eq!(report["stand_in"], true);
    bench
        .run("ROCP_REG_TEST_OPEN_MODE=RTLD_GLOBAL,RTLD_NOW --lib hip=m.so -v")
        .exits(0)
        .complains("m.so (global,now)");
    bench
        .run("ROCP_REG_TEST_OPEN_MODE=RTLD_NOLOAD --lib hip=m.so")
        .refuses("not loaded yet");
}

#[test]
fn a_rocm_path_without_rocm_is_refused_or_noted() {
    let bench = Bench::new();
    bench.write("staged/lib/libother.so", "");
    for command in ["", "hunt --trials 2", "doctor"] {
        bench
            .run(&format!("ROCM_PATH=staged {command} --stack rocm"))
            .refuses("ROCM_PATH is staged");
        let report = bench.clean(&format!("ROCM_PATH=staged {command}"));
        assert_has(&report["notes"], "ROCM_PATH is staged");
    }
    bench
        .run("--env ROCM_PATH=staged --stack rocm")
        .refuses("ROCM_PATH is staged");
    bench.library("mine.so", "runtimes.c", "-DLEGACY_ROCTX");
    for unaffected in [
        "--stack builtin",
        "--stack rocm --only roctx --lib roctx=mine.so",
    ] {
        assert_eq!(
            bench.clean(&format!("1 --env ROCM_PATH=staged {unaffected}"))["notes"],
            json!([])
        );
    }
}

#[test]
fn rocm_path_may_keep_its_libraries_in_other_folders_than_lib() {
    for folder in ["lib64", "lib/x86_64-linux-gnu", "core/lib", "core-10.0/lib"] {
        let bench = Bench::new();
        let path = bench.library(
            &format!("rocm/{folder}/libroctx64.so.4"),
            "runtimes.c",
            "-DLEGACY_ROCTX",
        );
        let report = bench.clean("ROCM_PATH=rocm --stack rocm --only roctx");
        assert_eq!(report["libraries"][0]["path"], path);
        assert_eq!(report["notes"], json!([]));
    }
}

#[test]
fn a_cuda_toolkit_need_not_have_the_driver_and_is_noted_without_nvtx() {
    let bench = Bench::new();
    bench.write("f.c", "int cuInit(void) { return 0; } int nvtxRangePushA(void) { return 0; } int nvtxRangePop(void) { return 0; }");
    let source = bench.path("f.c").display().to_string();
    bench.library("driver/libcuda.so.1", &source, "");
    let line = "CUDA_HOME=toolkit LD_LIBRARY_PATH=driver --stack cuda";
    assert_has(&bench.clean(line)["notes"], "CUDA_HOME is toolkit");
    bench.library("toolkit/lib64/libnvToolsExt.so.1", &source, "");
    assert_eq!(bench.clean(line)["notes"], json!([]));
}
