//! Writes a command's schedule as a C file to preload, and a script that runs the command with that.

use std::fmt::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use regtest_fwd::Role;

use super::c::{fill, module_of, split_field, string, table};
use crate::environment::Environment;
use crate::finding::Kind;
use crate::scenario::{Actor, Place, Release, Replay, Scenario, Turns};
use crate::startup::History;
use crate::supervise::Outcome;

/// The schedule's own is measured in CPU time and sleep, and the C file's by the clock.
fn patience(turns: &Turns) -> Duration {
    turns.patience.min(Duration::from_secs(3600)) * 2
}

pub fn source(replay: &Replay, outcome: &Outcome) -> Result<String> {
    let unforced = Turns::new(0, Duration::ZERO);
    let (turns, history) = (
        replay.schedule.turns.as_ref().unwrap_or(&unforced),
        &outcome.record.history,
    );
    let mut text = String::new();
    if replay.kind == Kind::LostRegistration {
        let register = history
            .modules()
            .find(|module| module.elf.exports(Role::Register.first_call()));
        let register = register.context("rocprofiler-register was not seen to load")?;
        writeln!(text, "#define REGISTER_LIBRARY {}", string(&register.label))?;
    }
    writeln!(
        text,
        "enum {{ PATIENCE_MS = {}, RELEASES_NEWEST = {} }};\n",
        patience(turns).as_millis(),
        u8::from(turns.release == Release::Newest)
    )?;
    // With no list, the thread that is to be held goes first.
    let leader = turns
        .holds
        .first()
        .map(|hold| hold.thread.clone())
        .filter(|_| turns.order.is_empty());
    let order = turns.order.iter().cloned().chain(leader).collect_vec();
    writeln!(
        text,
        "static const char *const *listed = {};",
        thread_list(&order, history)
    )?;
    let tables = [text, holds(turns, history)?, places(turns)];
    Ok(fill(include_str!("preload.c"), &tables.join("\n")))
}

/// The C file knows only its own process, whose first thread it calls `main`.
fn name_in_process(thread: &Actor, history: &History) -> String {
    let name = thread.to_string();
    let mains = history
        .processes
        .iter()
        .filter_map(|process| Some(&process.own_events().first()?.thread));
    let rests = mains.filter_map(|main| name.strip_prefix(main.as_str()));
    let rest = rests
        .filter(|rest| rest.is_empty() || rest.starts_with('.'))
        .min_by_key(|rest| rest.len());
    string(&rest.map_or(name.clone(), |rest| format!("main{rest}")))
}

fn thread_list(threads: &[Actor], history: &History) -> String {
    let names = threads
        .iter()
        .map(|thread| name_in_process(thread, history) + ", ");
    format!("(const char *const[]){{{}NULL}}", names.format(""))
}

fn holds(turns: &Turns, history: &History) -> Result<String> {
    let mut rows = Vec::new();
    for hold in &turns.holds {
        let module = module_of(hold)?;
        rows.push(format!(
            ".thread = {}, .place = {}, .visit = {},\n     .then = {}{}",
            name_in_process(&hold.thread, history),
            string(&module.origin(hold.offset)),
            hold.occurrence,
            thread_list(&hold.then, history),
            split_field(hold, module)
        ));
    }
    rows.push(".thread = NULL".into());
    Ok(table("struct hold holds", rows))
}

fn places(turns: &Turns) -> String {
    let row = |kind: &str, hold: usize, build_id: &str, offset: u64| {
        format!(
            ".kind = {kind}, .hold = {hold}, .build_id = {}, .offset = {offset:#x}",
            string(build_id)
        )
    };
    let of_place =
        |kind: &str, hold: usize, place: &Place| row(kind, hold, &place.build_id, place.offset);
    let mut rows = Vec::from_iter(
        turns
            .entrances
            .iter()
            .map(|place| of_place("ENTRANCE", 0, place)),
    );
    for (index, hold) in turns.holds.iter().enumerate() {
        rows.push(row("HOLD", index, &hold.build_id, hold.offset));
        rows.extend(
            hold.until
                .iter()
                .map(|place| of_place("OTHER_SIDE", index, place)),
        );
    }
    rows.push(".build_id = NULL".into());
    table("struct place places", rows)
}

pub fn script(scenario: &Scenario, replay: &Replay, outcome: &Outcome) -> Result<String> {
    let waits = replay
        .schedule
        .turns
        .iter()
        .map(|turns| patience(turns) * (turns.holds.len() as u32 + 1));
    // A hang is known to come, so nobody need wait through the whole time-out for it.
    let stall = match replay.kind {
        Kind::Hang => outcome.suspicious_stall().min(scenario.timeout),
        _ => 10 * outcome.elapsed + scenario.timeout,
    };
    let seconds =
        (waits.sum::<Duration>() + outcome.elapsed.saturating_sub(outcome.stalled) + stall)
            .as_secs()
            + 2;
    let mut variables = Environment::of(scenario)?.variables;
    let preload = variables.remove("LD_PRELOAD").unwrap_or_default();
    let settings = variables
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect_vec();
    let words = settings
        .iter()
        .chain(&scenario.command)
        .map(|word| shlex::try_quote(word));
    let lines = [
        format!(
            "cd {} || exit 2",
            shlex::try_quote(scenario.directory.as_deref().unwrap_or("."))?
        ),
        format!(
            "set -- {}",
            words.process_results(|mut words| words.join(" \\\n    "))?
        ),
        format!("seconds={seconds}"),
        format!("preload={}", shlex::try_quote(&preload)?),
        format!(
            "check={}\n\n",
            shlex::try_quote(scenario.check_command.as_deref().unwrap_or_default())?
        ),
    ];
    Ok(include_str!("reproduce.sh").replacen("# SETTINGS\n", &lines.join("\n"), 1))
}
