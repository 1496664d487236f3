//! Builds the probe and the stand-ins into real shared objects, for the binary to embed.

use std::env;
use std::process::Command;

const LIBRARIES: [&str; 6] = ["probe", "plugin", "register", "hip", "hsa", "roctx"];

/// Functions of the binary that libraries must be able to bind to.
const EXPORTS: &[&str] = &[
    "exit",
    "_exit",
    "_Exit",
    "quick_exit",
    "execve",
    "execv",
    "execl",
    "execle",
    "execvp",
    "execvpe",
    "execlp",
    "fexecve",
    "daemon",
    "syscall",
    "__sanitizer_report_error_summary",
    "__lsan_is_turned_off",
    "__tsan_on_report",
    "__tsan_default_suppressions",
    "regtest_in_constructor",
];

fn main() {
    println!("cargo::rerun-if-changed=src/embedded");
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    for symbol in EXPORTS {
        println!("cargo::rustc-link-arg-bins=-Wl,--export-dynamic-symbol={symbol}");
    }
    for name in LIBRARIES {
        let status = compiler(name).status().expect("cannot run rustc");
        assert!(
            status.success(),
            "cannot build the embedded library `{name}`"
        );
    }
}

fn compiler(name: &str) -> Command {
    let variable = |name: &str| env::var(name).expect("cargo sets this for build scripts");
    // Under `cargo clippy` the wrapper is clippy, so these crates are linted with the rest.
    let wrapper = env::var("RUSTC_WORKSPACE_WRAPPER")
        .ok()
        .filter(|wrapper| !wrapper.is_empty());
    let mut command = Command::new(wrapper.clone().unwrap_or_else(|| variable("RUSTC")));
    command
        .args(wrapper.map(|_| variable("RUSTC")))
        .arg(format!("src/embedded/libs/{name}.rs"))
        .args([
            "--edition=2024",
            "--crate-type=cdylib",
            "--target",
            &variable("TARGET"),
        ])
        .args([
            "-Copt-level=2",
            "-Clto=fat",
            "-Cpanic=abort",
            "-Dclippy::undocumented_unsafe_blocks",
        ])
        // Holds need unwind tables and a build id; reports need lines.
        .args([
            "-Cforce-unwind-tables=yes",
            "-Cdebuginfo=line-tables-only",
            "-Clink-arg=-Wl,--build-id=sha1",
        ])
        // The build id must not depend on the folder, or replay files would not travel.
        .arg(format!(
            "--remap-path-prefix={}=",
            variable("CARGO_MANIFEST_DIR")
        ))
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(["-o", &format!("{}/{name}.so", variable("OUT_DIR"))]);
    command
}
