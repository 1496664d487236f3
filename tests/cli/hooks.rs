//! Libraries that hook a runtime themselves, and tools that load or do not.

use serde_json::Value;

use crate::support::*;

#[track_caller]
fn assert_not_witnessed(report: &Value, role: &str, reason: &str) {
    let witness = entry(&report["witness"], "role", role);
    assert_eq!(witness["witnessed"], false);
    assert_has(&witness["reason"], reason);
}

#[test]
#[ignore = "needs NVTX from PyPI"]
fn pypi_a_librarys_own_nvtx_hook_is_left_to_it() {
    let bench = Bench::new();
    bench.program("hook.o", "hooks.c", "-c -fPIC -DSTATIC_HOOK");
    for version in ["12.1.105", "12.9.79"] {
        let headers = package(&format!("nvtx-{version}/nvidia/nvtx/include"));
        for level in ["-O0", "-Os", "-O2", "-O3 -fno-plt -fcf-protection"] {
            let build = |flags: &str| {
                bench.library(
                    "n.so",
                    "hooks.c",
                    &format!("-s -I{headers} -DNVTX {level} {flags}"),
                )
            };
            for hook in ["-DIN_CONSTRUCTOR", "-DIN_CALL", "hook.o"] {
                println!("{version} {level} {hook}");
                build(hook);
                assert_not_witnessed(
                    &bench.clean("1 --call n.so:marks=1"),
                    "nvtx",
                    "a hook of its own",
                );
            }
            build("");
            assert_eq!(
                bench.clean("1 --call n.so:marks=0")["witness"][0]["registrations"],
                1
            );
        }
    }
}

#[test]
#[ignore = "needs NVTX from PyPI"]
fn pypi_an_nvtx_hook_in_a_dependency_is_left_to_it_in_a_hunt() {
    let bench = Bench::new();
    let headers = package("nvtx-12.9.79/nvidia/nvtx/include");
    let dependency = bench.library(
        "n.so",
        "hooks.c",
        &format!("-I{headers} -DNVTX -DIN_CONSTRUCTOR"),
    );
    bench.library(
        "top.so",
        "hooks.c",
        &format!("-Wl,--no-as-needed {dependency}"),
    );
    assert_not_witnessed(
        &bench.clean("hunt --trials 100 --call top.so:marks=1"),
        "nvtx",
        "a hook of its own",
    );
}

#[test]
fn a_library_may_name_its_own_tool_in_a_variable() {
    let bench = Bench::new();
    for variable in [
        "NVTX_INJECTION64_PATH",
        "CUDA_INJECTION64_PATH",
        "ROCPROFILER_REGISTER_LIBRARY",
    ] {
        let own = bench.library(
            "own.so",
            "hooks.c",
            &format!(r#"'-DVARIABLE="{variable}"'"#),
        );
        bench.library("top.so", "hooks.c", &format!("-Wl,--no-as-needed {own}"));
        bench.clean("--call own.so:is_displaced");
        bench.clean("--call top.so:is_displaced");
    }
}

#[test]
fn a_librarys_own_roctx_callback_is_left_to_it() {
    let bench = Bench::new();
    let roctx = bench.library("roctx.so", "runtimes.c", "-DLEGACY_ROCTX");
    bench.library("tracer.so", "hooks.c", &format!("-DROCTX_TRACER {roctx}"));
    bench.write(
        "s.toml",
        "format = 1
         library = [{ name = 'r', role = 'roctx', path = 'roctx.so' }, { name = 't', path = 'tracer.so' }]
         [[group]]
         step = [{ library = 'r', call = 'roctxRangePushA', args = ['x'] },
                 { library = 't', call = 'traced_calls', expect = 2 }]",
    );
    assert_not_witnessed(&bench.clean("--scenario s.toml"), "roctx", "your tracer");
}

fn with_tool() -> Bench {
    let bench = Bench::new();
    bench.library("tool.so", "hooks.c", "-DTOOL");
    bench.library("l.so", "hooks.c", "-DLOADER");
    bench
}

#[test]
fn a_tool_must_load_whatever_thread_0_does() {
    let bench = with_tool();
    for threads in [1, 4] {
        for during in ["constructor", "fork", "exit"] {
            let line = format!("{threads} --during {during} --tool tool.so --call l.so");
            assert_eq!(
                bench.clean(&format!("{line}:load_tool"))["notes"],
                Value::Array(vec![])
            );
            bench
                .run(&format!("{line}:ignore_tool"))
                .refuses("tool.so never loaded: no library asked");
        }
    }
    bench.clean("hunt 1 --trials 5 --during fork --tool tool.so --call l.so:load_tool");
}

#[test]
fn a_child_that_crashes_is_a_fault_and_says_nothing_of_the_tool() {
    let run = with_tool().shell(
        "ulimit -c 0; regtest 1 --during fork --tool tool.so --call l.so:crash_after_loading",
    );
    assert!(
        !run.exits(1)
            .prints("SIGABRT")
            .stdout
            .contains("never loaded")
    );
}

#[test]
fn a_tool_that_cannot_load_is_refused_in_the_loaders_words() {
    let bench = with_tool();
    let gone = bench.library("gone.so", "hooks.c", "");
    bench.library(
        "tool.so",
        "hooks.c",
        &format!("-DTOOL -Wl,--no-as-needed {gone}"),
    );
    std::fs::remove_file(gone).unwrap();
    bench
        .run("--tool tool.so --call l.so:ignore_tool")
        .refuses("gone.so: cannot open");
}
