//! Properties of the file format.

use proptest::prelude::*;
use proptest::{collection, option, sample};

use super::schedule::Lane;
use super::*;

fn text() -> impl Strategy<Value = String> {
    "[^\0]{1,12}"
}

fn time() -> impl Strategy<Value = Duration> {
    (1..60_000_000_000u64).prop_map(Duration::from_nanos)
}

fn argument() -> impl Strategy<Value = Argument> {
    prop_oneof![
        any::<i64>().prop_map(Argument::Integer),
        text().prop_map(Argument::Text),
        (1..65_536usize).prop_map(|buffer| Argument::Buffer { buffer }),
        sample::select(&[ThreadFact::Name, ThreadFact::Index][..])
            .prop_map(|thread| Argument::Thread { thread }),
    ]
}

fn group() -> impl Strategy<Value = Group> {
    let result = || any::<i32>().prop_map(i64::from);
    let expect = prop_oneof![
        result().prop_map(Expect::One),
        collection::vec(result(), 1..4).prop_map(Expect::AnyOf),
        Just(Expect::Rule(Rule::Any))
    ];
    let range = option::of(sample::select(&[Range::Push, Range::Pop][..]));
    let step = (
        "[a-zA-Z_]{1,9}",
        collection::vec(argument(), 0..8),
        option::of(expect),
        collection::vec(any::<i32>(), 0..3),
        range,
    )
        .prop_map(|(call, args, expect, no_device, range)| Step {
            library: "main".into(),
            call,
            args,
            expect,
            no_device,
            range,
            ..Step::default()
        });
    (
        0..3u32,
        option::of(collection::vec(0..2usize, 1..3)),
        collection::vec(step, 1..4),
    )
        .prop_map(|(stage, threads, steps)| Group {
            stage,
            threads,
            steps,
        })
}

fn replay() -> impl Strategy<Value = Replay> {
    let actor = prop_oneof![
        Just(Actor::TestThread(0)),
        any::<u16>().prop_map(|index| Actor::Helper(index.into()))
    ];
    let hold = (actor, text(), text(), 0..1u64 << 40, 1..9u32).prop_map(
        |(thread, file, build_id, offset, occurrence)| Hold {
            anchor: None,
            call: None,
            line: None,
            split: occurrence == 2,
            then: vec![thread.clone(); occurrence as usize % 3],
            thread,
            file,
            build_id,
            offset,
            occurrence,
            independent: false,
            until: Vec::new(),
        },
    );
    let turns = (time(), collection::vec(hold, 0..3)).prop_map(|(patience, holds)| Turns {
        layer: Layer::Native,
        first: 0,
        release: Release::Newest,
        moves_variables: true,
        patience,
        order: vec![Actor::TestThread(0); holds.len()],
        entrances: Vec::new(),
        holds,
    });
    let lanes = collection::vec(
        time().prop_map(|delay| Lane {
            groups: vec![0],
            delay,
        }),
        1..4,
    );
    (text(), any::<bool>(), lanes, option::of(turns)).prop_map(
        |(summary, barriers, lanes, turns)| Replay {
            cause: None,
            kind: Kind::LostCall,
            summary,
            race: barriers,
            reproduced: 19,
            trials: 20,
            withheld: Vec::new(),
            holds: turns.as_ref().map(|turns| turns.holds.len()),
            schedule: Schedule {
                barriers,
                untraced: false,
                lanes,
                turns,
            },
        },
    )
}

fn scenario() -> impl Strategy<Value = Scenario> {
    let open = option::of(
        sample::select(&["local", "global,now", "noload"][..])
            .prop_map(|mode| mode.parse::<OpenMode>().unwrap()),
    );
    let library =
        (text(), option::of(sample::select(Role::ALL)), open).prop_map(|(path, role, open)| {
            Library {
                name: "main".into(),
                path: Some(path),
                role,
                open,
                ..Library::default()
            }
        });
    let process = (
        collection::btree_map("[^\0=]{1,8}", text(), 0..3),
        collection::vec(text(), 0..3),
        option::of(text()),
    );
    (
        text(),
        2..=MAX_THREADS,
        time(),
        process,
        library,
        collection::vec(group(), 1..4),
        option::of(replay()),
    )
        .prop_map(
            |(name, threads, timeout, (env, preload, tool), library, groups, replay)| Scenario {
                name,
                threads,
                timeout,
                env,
                preload,
                tool,
                libraries: vec![library],
                groups,
                replay,
                ..Scenario::default()
            },
        )
}

/// Errors start with `LINE:COLUMN: `.
fn line_of(error: &anyhow::Error) -> usize {
    let message = error.to_string();
    let mut numbers = message.split(':').map(str::parse::<usize>);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(line @ 1..)), Some(Ok(1..))) => line,
        _ => panic!("no position in: {message}"),
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases(300))]

    #[test]
    fn scenario_and_replay_files_survive_a_round_trip(scenario in scenario()) {
        prop_assert_eq!(Scenario::parse(&scenario.to_toml().unwrap()).unwrap(), scenario);
    }

    #[test]
    fn a_damaged_file_is_valid_or_refused_with_a_position(
        scenario in scenario(),
        at in any::<sample::Index>(),
        cut in 0..12usize,
        noise in r#"[-0-9é\[\]{}=",.\n ]{0,6}"#,
    ) {
        let mut text: Vec<char> = scenario.to_toml().unwrap().chars().collect();
        let start = at.index(text.len());
        text.splice(start..text.len().min(start + cut), noise.chars());
        let text = String::from_iter(text);
        match Scenario::parse(&text) {
            Ok(parsed) => {
                let schedule = match &parsed.replay {
                    Some(replay) => replay.schedule.clone(),
                    None => Schedule::crossed(&parsed, parsed.threads),
                };
                prop_assert!(!Plan::new(&parsed, &schedule).calls.is_empty());
            }
            Err(error) => prop_assert!(line_of(&error) <= text.split('\n').count(), "{error}"),
        }
    }

    /// The file is valid but for the stray line, so a parser that skipped that would accept it.
    #[test]
    fn a_stray_line_is_refused_where_it_stands(
        scenario in scenario(),
        stray in r"[^\p{C}\s#\[]\PC{0,20}",
    ) {
        let valid = scenario.to_toml().unwrap();
        let error = Scenario::parse(&format!("{valid}{stray}")).unwrap_err();
        prop_assert_eq!(line_of(&error), valid.split('\n').count(), "{}", error);
    }

    #[test]
    fn a_plan_keeps_groups_in_order_and_stages_apart(scenario in scenario()) {
        let mut stage_of = Vec::new();
        for group in &scenario.groups {
            stage_of.extend(group.steps.iter().map(|_| group.stage));
        }
        let calls = Plan::new(&scenario, &Schedule::crossed(&scenario, 3)).calls;
        for (a, b) in itertools::iproduct!(&calls, &calls) {
            prop_assert!(stage_of[a.step] >= stage_of[b.step] || a.round < b.round);
        }
        for pair in calls.windows(2) {
            prop_assert!(pair[0].thread != pair[1].thread || pair[0].round < pair[1].round);
        }
    }
}
