//! Faults of real packages around the GIL.

use super::*;

fn hunt(wheel: &str, options: &str, script: &str) -> String {
    let variables = format!("OPENBLAS_NUM_THREADS=1 PYTHONPATH=.:{}", package(wheel));
    format!("{variables} hunt {options} -- {PYTHON} {}", fixture(script))
}

#[test]
#[ignore = "needs Debian's Python"]
fn debian_a_fork_under_a_python_lock_names_the_line_of_its_owner() {
    let (bench, script) = (Bench::new(), fixture("forks_beside_lock.py"));
    let finding = bench.finding(&format!("{HUNT} -- {PYTHON} {script}"), "hang");
    assert_has(
        &finding["cause"],
        "main forked while main.1 was at log, forks_beside_lock.py:1",
    );
    bench.clean(&format!("{HUNT} --complete -- {PYTHON} {script} --fixed"));
}

#[test]
#[ignore = "needs PyPI's h5py, and Debian's NumPy"]
fn pypi_h5py_hangs_a_child_that_is_forked_while_a_thread_has_its_lock() {
    let bench = Bench::new();
    let finding = bench.finding(
        &hunt("h5py-3.13.0", "--time 3min", "forks_beside_h5py.py"),
        "hang",
    );
    for phrase in ["main forked", "behind", "spawn"] {
        assert_has(
            &format!("{} {}", finding["cause"], finding["advice"]),
            phrase,
        );
    }
    bench.clean(&hunt(
        "h5py-3.13.0",
        "--trials 20",
        "forks_beside_h5py.py --fixed",
    ));
}

#[test]
#[ignore = "needs PyPI's pybind11, and Debian's NumPy"]
fn pypi_pybind11_211_deadlocks_its_static_with_the_gil_and_213_does_not() {
    let bench = Bench::new();
    let build = |wheel: &str| {
        let includes = format!(
            "-I{}/pybind11/include $(/usr/bin/python3-config --includes)",
            package(wheel)
        );
        let source = fixture("arrays.cpp");
        bench
            .shell(&format!(
                "c++ -shared -fPIC -fvisibility=hidden {includes} {source} -o arrays.so"
            ))
            .exits(0);
    };
    build("pybind11-2.11.1");
    let finding = bench.finding(
        &hunt("pybind11-2.11.1", "--time 3min", "late_arrays.py"),
        "hang",
    );
    for phrase in [
        "waits for the GIL, held by main.1",
        "npy_api",
        "late_arrays.py",
    ] {
        assert_has(&finding["cause"], phrase);
    }
    build("pybind11-2.13.6");
    bench.clean(&hunt("pybind11-2.13.6", "--trials 12", "late_arrays.py"));
}

#[test]
#[ignore = "needs PyPI's pyarrow, and Debian's Python"]
fn pypi_arrow_asks_for_the_gil_while_python_exits() {
    let bench = Bench::new();
    let table = "import pyarrow as a, pyarrow.parquet as p; p.write_table(a.table({'x': range(99)}), 'table.parquet')";
    bench
        .shell(&format!(
            "PYTHONPATH={} {PYTHON} -c \"{table}\"",
            package("pyarrow-24.0.0")
        ))
        .exits(0);
    let finding = bench.finding(
        &hunt("pyarrow-24.0.0", "--time 90s", "reads_parquet.py"),
        "crash",
    );
    for phrase in [
        "asked for the GIL",
        "libarrow_python",
        "shutting Python down",
    ] {
        assert_has(&finding["cause"], phrase);
    }
    bench.clean(&hunt(
        "pyarrow-24.0.0",
        "--trials 12",
        "reads_parquet.py --fixed",
    ));
}
