//! Libraries that get in each other's way, explained alike by every command.

use super::*;

/// What `doctor` and `hunt` each give as the cause.
#[track_caller]
fn causes(bench: &Bench, script: &str, kind: &str) -> [Value; 2] {
    ["doctor", "hunt --trials 4"].map(|command| {
        bench.finding(&format!("{command} -- ./script {script}"), kind)["cause"].clone()
    })
}

#[test]
fn a_crash_in_unloaded_code_names_the_library_and_who_closed_it() {
    let bench = scripted();
    build(&bench, "plugin.so", "clashes.c", "-DPLUGIN");
    build(&bench, "host.so", "clashes.c", "-DHOST");
    for cause in causes(
        &bench,
        "host.so open_plugin close_plugin call_back",
        "crash",
    ) {
        assert_has(&cause, "code of plugin.so (plugin_callback");
        assert_has(&cause, "unloaded that library from close_plugin in host.so");
    }
    let after = |next: &str| {
        causes(
            &bench,
            &format!("host.so open_plugin close_plugin {next}"),
            "crash",
        )
    };
    assert_eq!(after("abort"), [Value::Null, Value::Null]);
    for cause in after("map_over call_back") {
        assert_has(
            &cause,
            "Something else is mapped there now. That is the likely cause",
        );
    }
}

#[test]
fn a_hang_in_a_forked_child_names_the_thread_that_it_left_behind() {
    let bench = scripted();
    build(&bench, "pool.so", "clashes.c", "-DPOOL");
    for (call, loss) in [
        ("take_lock", "while main.1 (started by pool.so) had a lock"),
        ("await_pool", "left main.1 (started by pool.so) behind"),
    ] {
        let line = format!("doctor --timeout 2s -- ./script pool.so start_keeper fork {call}");
        assert_has(&bench.finding(&line, "hang")["cause"], loss);
    }
    let alone = bench.finding(
        "doctor --timeout 2s -- ./script pool.so fork await_pool",
        "hang",
    );
    assert!(!alone["cause"].to_string().contains("forked"));
}

#[test]
fn an_older_copy_that_came_first_is_named_with_the_one_that_was_passed_over() {
    let bench = scripted();
    let dependency = "-DDEPENDENCY -Wl,-soname,libdep.so.1";
    let old = bench.library("old/libdep.so.1", "stack/clashes.c", dependency);
    let new = bench.library(
        "new/libdep.so.1",
        "stack/clashes.c",
        &format!("{dependency} -DNEW"),
    );
    let user = |name: &str, call: &str, library: &str| {
        let folder = library.trim_end_matches("/libdep.so.1");
        bench.library(
            name,
            "stack/clashes.c",
            &format!("-DCALLS={call} {library} -Wl,-z,now,-rpath,{folder}"),
        );
    };
    user("first.so", "old_call", &old);
    user("second.so", "new_call", &new);
    let warned = bench.clean("doctor -- ./script local:first.so local:./second.so");
    assert_has(&warned["warnings"], "old/libdep.so.1 (needed by first.so)");
    assert_has(&warned["warnings"], &format!("passed over {new}"));
    quiet(&bench, "doctor -- ./script local:second.so local:first.so");

    let race = "--call ./first.so:work --call ./second.so:work";
    assert_has(
        &bench.finding(&format!("doctor {race}"), "load-error")["cause"],
        "passed over",
    );
    bench.run(&format!("hunt {race}")).refuses("passed over");
}

#[test]
fn own_symbols_that_bind_to_another_file_are_a_cause_only_where_the_stack_shows_it() {
    let bench = scripted();
    build(&bench, "core.so", "clashes.c", "-DDEVICES");
    build(&bench, "front.so", "clashes.c", "-DDEVICES -DFRONT");
    for cause in causes(&bench, "core.so local:front.so use_device", "crash") {
        assert_has(
            &cause,
            "front.so calls its own first_device, but the loader binds that to",
        );
    }
    let failed = bench.json(
        "doctor -- ./script core.so local:front.so count_devices!",
        1,
    );
    assert_eq!(failed["findings"][0]["cause"], Value::Null);
    assert_has(&failed["warnings"], "front.so calls its own find_devices");
    let apart = bench.json(
        "doctor -- ./script local:core.so local:front.so count_devices abort",
        1,
    );
    assert_eq!(apart["warnings"], json!([]));
}

#[test]
fn a_crash_in_one_of_two_copies_has_them_as_its_cause() {
    let bench = scripted();
    for version in [2, 3] {
        build(
            &bench,
            &format!("libamd_comgr.so.{version}"),
            "clashes.c",
            "-DCOMGR",
        );
    }
    let both = "libamd_comgr.so.2 libamd_comgr.so.3";
    let report = bench.json(&format!("doctor -- ./script {both} compile"), 1);
    assert_has(&report["findings"][0]["cause"], "Two copies of comgr");
    assert_eq!(report["warnings"], json!([]));
    let elsewhere = bench.json(&format!("doctor -- ./script {both} abort"), 1);
    assert_eq!(elsewhere["findings"][0]["cause"], Value::Null);
    assert_has(&elsewhere["warnings"], "two copies of comgr");
}

#[test]
fn a_deadlock_says_when_lazy_binding_took_the_loader_lock() {
    let bench = Bench::new();
    build(&bench, "dependency.so", "clashes.c", "-DDEPENDENCY");
    bench.write(
        "race.toml",
        r#"format = 1
        library = [{ name = "dependency", path = "./dependency.so", open = "global" }, { name = "marker", path = "./marker.so" }]
        group = [{ step = [{ library = "marker", call = "mark" }] }]"#,
    );
    let hunt =
        "hunt 2 --strategy hold --complete --time 2min --scenario race.toml --during constructor";
    build(&bench, "marker.so", "clashes.c", "-DLAZY -Wl,-z,lazy");
    let cause = &bench.finding(hunt, "hang")["cause"];
    assert_has(cause, "its first call of old_call is bound lazily");
    assert_has(cause, "(start, clashes.c:");
    build(&bench, "marker.so", "clashes.c", "-DLAZY -Wl,-z,now");
    bench.clean(hunt);
}
