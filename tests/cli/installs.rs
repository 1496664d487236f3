//! Finding ROCm and CUDA where people have them.

use crate::support::*;

fn hsa(bench: &Bench, folder: &str) -> String {
    let file = format!("{folder}/libhsa-runtime64.so.1");
    bench.library(&file, "runtimes.c", "-DHSA -DFIRST=0 -DLATER=0")
}

#[test]
fn each_place_outranks_the_next_and_the_others_are_named() {
    let bench = Bench::new();
    let site = "lib/python3.12/site-packages";
    let mut places = vec![
        ("ROCM_HOME", "home", hsa(&bench, "home/lib")),
        ("LD_LIBRARY_PATH", "path", hsa(&bench, "path")),
        (
            "VIRTUAL_ENV",
            "venv",
            hsa(&bench, &format!("venv/{site}/_rocm_sdk_core/lib")),
        ),
        ("CONDA_PREFIX", "conda", hsa(&bench, "conda/lib")),
    ];
    while let Some((_, _, best)) = places.first() {
        let variables = places
            .iter()
            .map(|(name, root, _)| format!("{name}={} ", bench.path(root).display()));
        let report = bench.clean(&format!("{}--only hsa", String::from_iter(variables)));
        assert_eq!(report["libraries"][0]["path"], **best);
        assert_eq!(
            entry(&report["installs"], "source", "CONDA_PREFIX")["taken"],
            places.len() == 1
        );
        places.remove(0);
    }
    let wheel = hsa(&bench, &format!("other/{site}/torch/lib"));
    let line = format!("CONDA_PREFIX={} --only hsa", bench.path("other").display());
    bench
        .run(&line)
        .exits(0)
        .prints(&wheel)
        .prints("(PyTorch's wheel)");
    bench
        .run("ROCM_HOME=/nowhere --stack rocm")
        .refuses("ROCM_HOME is /nowhere");
}

#[test]
fn an_unversioned_file_counts_and_a_broken_install_is_not_replaced() {
    let bench = Bench::new();
    let [first, second] =
        ["first", "second"].map(|folder| bench.path(folder).display().to_string());
    hsa(&bench, "second");
    let unversioned = format!("{first}/libhsa-runtime64.so");
    std::fs::rename(hsa(&bench, "first"), &unversioned).unwrap();
    let path = format!("LD_LIBRARY_PATH={first}:{second}");
    assert_eq!(
        bench.clean(&format!("{path} --only hsa"))["libraries"][0]["path"],
        unversioned
    );

    let line = format!(
        "{path} ROCM_PATH={} --stack rocm --only hsa",
        bench.path("root").display()
    );
    bench.write("root/lib/libamdhip64.so", "");
    bench.run(&line).refuses("ROCM_PATH is");
    std::os::unix::fs::symlink("gone", bench.path("root/lib/libhsa-runtime64.so.1")).unwrap();
    bench.run(&line).refuses("root/lib/libhsa-runtime64.so.1");
}

#[test]
#[ignore = "needs NVIDIA's NVTX wheel"]
fn pypi_nvtx_is_found_among_pips_packages() {
    let site = package("nvtx-12.9.79");
    let report = Bench::new().clean(&format!("PYTHONPATH={site} --stack cuda --only nvtx"));
    assert_eq!(entry(&report["installs"], "source", "pip")["taken"], true);
}

#[test]
fn a_wheel_may_be_under_lib64() {
    let bench = Bench::new();
    let wheel = hsa(
        &bench,
        "venv/lib64/python3.9/site-packages/_rocm_sdk_core/lib",
    );
    let line = format!("VIRTUAL_ENV={} --only hsa", bench.path("venv").display());
    assert_eq!(bench.clean(&line)["libraries"][0]["path"], wheel);
}
