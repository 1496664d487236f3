//! `regtest orders`.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

/// Builds libraries `0.so`, `1.so`, ..., where those named in `symbols` export that symbol, and a
/// judge that fails under `condition`. Gives the `--preload` options.
fn libraries(
    bench: &Bench,
    count: usize,
    symbols: &[(&str, [usize; 2])],
    condition: &str,
) -> String {
    bench.library("judge.so", "ordered.c", &format!("'-DJUDGE={condition}'"));
    bench.program("judge", "ordered.c", &format!("'-DJUDGE={condition}'"));
    let build = |id: usize| {
        let own = symbols
            .iter()
            .filter(|(_, owners)| owners.contains(&id))
            .zip(["FIRST", "SECOND"]);
        bench.library(
            &format!("{id}.so"),
            "ordered.c",
            &format!(
                "-DID={id} {}",
                own.map(|((name, _), slot)| format!("-D{slot}={name}"))
                    .join(" ")
            ),
        );
        format!("--preload {id}.so")
    };
    (0..count).map(build).join(" ")
}

fn rules(report: &Value) -> Value {
    column(&report["rules"], "before")
}

#[test]
fn two_clashing_libraries_among_five_are_named_with_their_symbol() {
    let bench = Bench::new();
    let preloads = libraries(&bench, 5, &[("clash", [1, 3])], r#"winner("clash") == 3"#);
    let report = bench.json(
        &format!("orders {preloads} --runs 2 --call judge.so:judge"),
        1,
    );
    assert_eq!(rules(&report), json!([[["3.so", "1.so"]]]));
    assert_eq!(
        column(&report["rules"][0]["causes"], "name"),
        json!(["clash"])
    );
    assert_eq!(
        (
            report["orders"].as_array().unwrap().len(),
            &report["exhaustive"]
        ),
        (120, &json!(true))
    );
    bench
        .shell(&format!("{} ./judge", text(&report["ld_preload"])))
        .exits(0);
}

#[test]
fn a_pasted_or_inherited_preload_is_permuted_and_a_certain_fault_says_so() {
    let bench = Bench::new();
    libraries(&bench, 2, &[("clash", [0, 1])], r#"winner("clash") == 1"#);
    let pasted = bench.json("orders --preload ./0.so:./1.so -- ./judge", 1);
    assert_eq!(rules(&pasted), json!([[["./1.so", "./0.so"]]]));
    let rate = &pasted["findings"][0]["rates"][0];
    assert!(
        rate["failed"].as_u64() > Some(0) && rate["failed"] == rate["trials"],
        "{rate}"
    );
    let inherited = bench.json("LD_PRELOAD=./0.so:./1.so orders -- ./judge", 1);
    assert_eq!(rules(&inherited), rules(&pasted));
}

#[test]
fn a_rule_may_need_three_libraries_and_there_may_be_several() {
    let bench = Bench::new();
    let preloads = libraries(
        &bench,
        4,
        &[("a", [2, 0]), ("b", [0, 3])],
        r#"winner("a") == 2 && winner("b") == 0"#,
    );
    assert_eq!(
        rules(&bench.json(&format!("orders {preloads} -- ./judge"), 1)),
        json!([[["0.so", "3.so"], ["2.so", "0.so"]]])
    );
    let preloads = libraries(
        &bench,
        4,
        &[("a", [0, 1]), ("b", [2, 3])],
        r#"winner("a") == 1 || winner("b") == 2"#,
    );
    assert_eq!(
        rules(&bench.json(&format!("orders {preloads} -- ./judge"), 1)),
        json!([[["1.so", "0.so"]], [["2.so", "3.so"]]])
    );
}

#[test]
fn ten_libraries_get_an_exact_rule_from_a_covering_set() {
    let bench = Bench::new();
    let preloads = libraries(
        &bench,
        10,
        &[("a", [7, 2]), ("b", [2, 5])],
        r#"winner("a") == 7 && winner("b") == 2"#,
    );
    for seed in 1..=3 {
        let report = bench.json(
            &format!("orders {preloads} --runs 1 --seed {seed} -- ./judge"),
            1,
        );
        assert_eq!(
            (rules(&report), &report["exhaustive"]),
            (json!([[["2.so", "5.so"], ["7.so", "2.so"]]]), &json!(false))
        );
    }
}

#[test]
fn the_way_of_loading_matters() {
    let bench = Bench::new();
    let preloads = libraries(&bench, 2, &[("clash", [0, 1])], r#"winner("clash") == 1"#);
    let report = bench.json(
        &format!("orders {preloads} --via all --call judge.so:judge"),
        1,
    );
    assert_eq!(
        column(&report["rules"], "via"),
        json!(["preload", "global"])
    );
    assert_has(
        &entry(&report["experiments"], "via", "local")["explanation"],
        "no difference",
    );
}

#[test]
fn failures_that_ignore_the_order_get_no_rule() {
    let bench = Bench::new();
    let preloads = libraries(&bench, 3, &[], "0");
    bench
        .run(&format!("orders {preloads} -- ./judge"))
        .exits(0)
        .prints("order makes no difference");
    for condition in ["1", "coin()"] {
        let preloads = libraries(&bench, 3, &[], condition);
        assert_eq!(
            rules(&bench.json(&format!("orders {preloads} --runs 6 -- ./judge"), 1)),
            json!([])
        );
    }
}

/// All 20 runs of the bad order pass, or all fail, twice in a million.
#[test]
fn a_flaky_order_is_told_from_a_broken_one() {
    let bench = Bench::new();
    let preloads = libraries(
        &bench,
        2,
        &[("clash", [0, 1])],
        r#"winner("clash") == 1 && coin()"#,
    );
    bench
        .run(&format!("orders {preloads} --runs 20 -- ./judge"))
        .exits(1)
        .prints("flaky exit")
        .prints("fails when 1.so comes before 0.so");
}

#[test]
fn a_failure_in_the_very_last_run_counts() {
    let bench = Bench::new();
    let orders = format!(
        "orders --jobs 1 {} -- sh count.sh",
        libraries(&bench, 2, &[], "0")
    );
    bench.write("count.sh", "echo >> runs");
    bench.clean(&orders);
    let last = 2 * bench.read("runs").len();
    bench.write(
        "count.sh",
        format!("echo >> runs; test $(wc -l < runs) != {last}"),
    );
    bench.finding(&orders, "exit");
}

#[test]
fn an_order_that_blinds_the_profiler_fails() {
    let bench = Bench::new();
    let register = bench.library("register.so", "runtimes.c", "-DREGISTER");
    bench.library(
        "librocprofiler-sdk-roctx.so.1",
        "runtimes.c",
        &format!("-DSDK_ROCTX {register}"),
    );
    bench.library("libroctx64.so.4", "runtimes.c", "-DLEGACY_ROCTX");
    let report = bench.json(
        "orders --only roctx --preload librocprofiler-sdk-roctx.so.1 --preload libroctx64.so.4",
        1,
    );
    assert_eq!(
        rules(&report),
        json!([[["libroctx64.so.4", "librocprofiler-sdk-roctx.so.1"]]])
    );
    assert_eq!(report["findings"][0]["kind"], "lost-registration");
}

#[test]
fn a_failure_to_load_is_a_finding_only_if_it_depends_on_the_order() {
    let bench = Bench::with_behaviours();
    bench.library("back.so", "races/double-init.c", "-DFIXED");
    bench.library("front.so", "front.c", "-Wl,-z,now");
    let report = bench.json(
        "orders --via global --preload front.so --preload back.so --call b.so:fine",
        1,
    );
    assert_eq!(
        (rules(&report), &report["findings"][0]["kind"]),
        (json!([[["front.so", "back.so"]]]), &json!("load-error"))
    );
    bench
        .run("orders --via global --preload front.so --preload b.so --call b.so:fine")
        .refuses("load in no order");
    bench
        .run("orders --preload libgone.so --preload b.so --call b.so:fine")
        .refuses("load in no order");
    bench
        .run("orders --preload libgone.so --preload b.so -- true")
        .refuses("load in no order");
    bench.program("static", "ordered.c", "-static -DJUDGE=0");
    bench
        .run("orders --preload back.so --preload b.so -- ./static")
        .refuses("statically");
}

#[test]
fn a_folder_with_a_space_works_and_gets_no_line_that_would_not() {
    let bench = Bench::new();
    libraries(&bench, 2, &[("clash", [0, 1])], r#"winner("clash") == 1"#);
    bench.shell("mkdir 'a b:c'; mv 1.so 'a b:c'").exits(0);
    let report = bench.json("orders --preload 0.so --preload 'a b:c/1.so' -- ./judge", 1);
    assert_eq!(
        (rules(&report), &report["ld_preload"]),
        (json!([[["a b:c/1.so", "0.so"]]]), &Value::Null)
    );
}

#[test]
fn shards_split_the_orders() {
    let bench = Bench::new();
    let preloads = libraries(&bench, 4, &[], "0");
    let orders = |shard: u32| {
        column(
            &bench.clean(&format!(
                "orders {preloads} --runs 1 --shard {shard}/5 -- ./judge"
            ))["orders"],
            "order",
        )
    };
    let all: Vec<String> = (0..5)
        .flat_map(|shard| {
            orders(shard)
                .as_array()
                .unwrap()
                .iter()
                .map(Value::to_string)
                .collect_vec()
        })
        .collect();
    assert!(all.len() == 24 && all.iter().all_unique());
}
