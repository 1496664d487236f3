//! Properties of the file format.

use proptest::prelude::*;
use proptest::{collection, option, sample};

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
        Just(Expect::ANY)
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
        Just(Actor::Racer(0)),
        any::<u16>().prop_map(|index| Actor::Helper(index.into()))
    ];
    let hold = (actor, text(), text(), 0..1u64 << 40, 1..9u32).prop_map(
        |(thread, file, build_id, offset, occurrence)| Hold {
            thread,
            file,
            build_id,
            offset,
            occurrence,
        },
    );
    let turns = (time(), collection::vec(hold, 0..3)).prop_map(|(patience, holds)| Turns {
        first: 0,
        patience,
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
            kind: Kind::LostCall,
            summary,
            race: barriers,
            reproduced: 19,
            trials: 20,
            schedule: Schedule {
                barriers,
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

proptest! {
    #![proptest_config(crate::seeded_cases(300))]

    #[test]
    fn scenario_and_replay_files_survive_a_round_trip(scenario in scenario()) {
        prop_assert_eq!(Scenario::parse(&scenario.to_toml().unwrap()).unwrap(), scenario);
    }

    #[test]
    fn a_damaged_file_is_valid_or_refused_with_a_position(scenario in scenario(), at in any::<sample::Index>(), cut in 0..12usize, noise in r#"[-0-9é\[\]{}=",.\n ]{0,6}"#) {
        let mut text: Vec<char> = scenario.to_toml().unwrap().chars().collect();
        let start = at.index(text.len());
        text.splice(start..text.len().min(start + cut), noise.chars());
        match Scenario::parse(&String::from_iter(text)) {
            Ok(parsed) => {
                let schedule = parsed.replay.as_ref().map_or_else(|| Schedule::crossed(&parsed, parsed.threads), |replay| replay.schedule.clone());
                prop_assert!(!Plan::new(&parsed, &schedule).calls.is_empty());
            }
            Err(error) => prop_assert!(error.to_string().split(':').take(2).all(|number| number.parse::<usize>().is_ok()), "{error}"),
        }
    }

    #[test]
    fn arbitrary_text_is_refused(text in r"\PC*") {
        prop_assert!(Scenario::parse(&text).is_err());
    }

    #[test]
    fn a_plan_keeps_groups_in_order_and_stages_apart(scenario in scenario()) {
        let stage_of: Vec<u32> = scenario.groups.iter().flat_map(|group| group.steps.iter().map(|_| group.stage)).collect();
        let calls = Plan::new(&scenario, &Schedule::crossed(&scenario, 3)).calls;
        for (a, b) in itertools::iproduct!(&calls, &calls) {
            prop_assert!(stage_of[a.step] >= stage_of[b.step] || a.round < b.round);
        }
        prop_assert!(calls.windows(2).all(|pair| pair[0].thread != pair[1].thread || pair[0].round < pair[1].round));
    }
}
