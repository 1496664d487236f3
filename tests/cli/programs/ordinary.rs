//! Everyday threaded programs. None may raise an alarm.

use super::*;

/// `REGTEST_ORDINARY_BUDGET='--time 30s'` looks harder than a test run has time for.
fn stays_clean(set_up: &str, command: &str) {
    let budget = std::env::var("REGTEST_ORDINARY_BUDGET").unwrap_or("--trials 8".into());
    let bench = Bench::new();
    bench
        .shell(&format!("seq 200000 | rev > lines; {set_up}"))
        .exits(0);
    let report = bench.clean(&format!("hunt {budget} -- {command}"));
    let coverage = &report["coverage"];
    println!(
        "{command}: {} {} {}",
        coverage["trials"], coverage["holds"], report["notes"]
    );
    assert!(coverage["trials"]["hold"].as_u64() > Some(0), "{report:#}");
}

macro_rules! ordinary {
    ($($name:ident: $set_up:literal, $command:literal;)*) => {$(
        #[test]
        #[ignore = "needs Debian's programs"]
        fn $name() {
            let here = fixture("ordinary");
            stays_clean(&$set_up.replace("HERE", &here), &$command.replace("HERE", &here))
        }
    )*};
}

ordinary! {
    debian_sort: "sort lines > sorted", "sh -c 'sort --parallel=2 lines | cmp - sorted'";
    debian_xz: "", "sh -c 'xz -0 -T2 --block-size=300000 < lines | xz -d | cmp - lines'";
    debian_zstd: "", "sh -c 'zstd -q -T2 < lines | zstd -d | cmp - lines'";
    debian_pigz: "", "sh -c 'pigz -1 -p2 < lines | gzip -d | cmp - lines'";
    debian_git_grep: "git init -q && split -l 20000 lines && git add .", "git grep --threads 3 -c 123";
    debian_make: r"printf 'all: a b c\na b c: ; xz -0 -T2 < lines > $$REGTEST_TRIAL_DIR/$@\n' > Makefile", "make -j3";
    debian_go: "GOCACHE=$PWD/cache go build -o pool HERE/pool.go", "./pool";
    debian_java: "javac -d . HERE/Pool.java", "java -Xshare:auto Pool";
    debian_numpy: "", "/usr/bin/python3 HERE/arrays.py";
    debian_asyncio: "", "/usr/bin/python3 HERE/tasks.py";
    debian_process_pool: "", "/usr/bin/python3 HERE/processes.py";
}
