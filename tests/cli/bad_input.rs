//! Each mistake exits 2 and names its cause.

use crate::support::*;

#[test]
fn bad_options_and_files_are_refused() {
    let bench = Bench::with_behaviours();
    bench.write("text.so", "hello");
    bench.write(
        "cut.so",
        &std::fs::read(bench.path("b.so")).unwrap()[..5000],
    );
    bench.shell("mkfifo pipe.so; cp b.so 'a b.so'").exits(0);
    let cases = [
        ("0", "1 to 1024"),
        ("abc", "1 to 1024"),
        ("-3", "1 to 1024"),
        ("99999999999999999999999", "1 to 1024"),
        ("--lib hip=./gone.so", "No such file"),
        ("--lib hip=libgone.so", "No such file"),
        ("--lib hip=text.so", "not a shared library"),
        ("--lib hip=cut.so", "truncated"),
        ("--lib hip=./pipe.so", "not a regular file"),
        ("--lib hip=b.so", "no symbol hipInit or hip_init"),
        ("--lib hop=b.so", "no role"),
        ("--lib hip", "an = is missing"),
        ("--lib register=b.so", "--stack builtin"),
        ("--stack cuda --only hip", "not among the roles"),
        ("--stack rocm --fault lock-order", "built-in stack"),
        ("--fault lock-order --lib register=b.so", "not in use"),
        ("--call b.so", "LIB:SYMBOL"),
        ("--call 'b.so:fine(1'", "parenthesis"),
        ("--call b.so:absent", "no symbol absent"),
        ("--call b.so:fine=9999999999", "does not fit"),
        ("--timeout soon", "such as 500ms"),
        ("--stack builtin --preload 'a b.so'", "space or a colon"),
        (
            "--stack builtin --junit no/such/folder/x.xml",
            "cannot write",
        ),
        (
            "--stack builtin --expect serialized --phase storm",
            "--expect needs",
        ),
        ("hunt --call b.so:absent", "no symbol absent"),
        ("hunt --stack builtin --out text.so/x", "--out"),
        ("hunt --shard 2/2", "I/N"),
        ("hunt --stack builtin -- true", "not both"),
        ("hunt -- ./no-such-program", "cannot run"),
        ("orders --preload b.so", "2 to 32"),
        ("orders --preload b.so --preload ./b.so", "twice"),
        ("replay gone.toml", "cannot read"),
    ];
    for (line, cause) in cases {
        println!("{line}");
        bench.run(line).refuses(cause);
    }
}

#[test]
fn a_refused_thread_is_an_error_and_no_hang() {
    for command in ["", "hunt --strategy lockstep"] {
        Bench::new()
            .shell(&format!(
                "ulimit -v 1500000; regtest {command} 1024 --stack builtin"
            ))
            .refuses("cannot start thread");
    }
}
