//! Writes a call test and its schedule as tables of C, into `reproducer.c`.

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use regtest_fwd::Scope;

use super::c::{fill, module_of, split_field, string, table};
use crate::checks;
use crate::elf::Module;
use crate::environment::Environment;
use crate::finding::Kind;
use crate::scenario::{
    Actor, Argument, Expect, Plan, Range, Release, Replay, Returns, Rule, Scenario, Step,
    ThreadFact,
};
use crate::startup::code;
use crate::supervise::Outcome;

/// A library that the C file opens.
struct Opened {
    module: &'static Module,
    flags: String,
}

pub fn source(scenario: &Scenario, replay: &Replay, outcome: &Outcome) -> Result<String> {
    let mut writer = Writer {
        outcome,
        libraries: Vec::new(),
    };
    for (library, loaded) in scenario.libraries.iter().zip(&outcome.manifest.libraries) {
        if let Ok(path) = &loaded.path {
            let mode = library.open.unwrap_or_default();
            let binding = if mode.now { "RTLD_NOW" } else { "RTLD_LAZY" };
            let scope = if mode.scope == Scope::Global {
                " | RTLD_GLOBAL"
            } else {
                ""
            };
            writer.open(writer.module_at(path)?, format!("{binding}{scope}"));
        }
    }
    let steps = writer.steps(scenario)?;
    let holds = writer.holds(replay)?;
    let parts = [
        settings(scenario, replay, outcome)?,
        writer.libraries(),
        steps,
        calls(scenario, replay, outcome),
        holds,
    ];
    Ok(fill(include_str!("call_test.c"), &parts.join("\n")))
}

struct Writer<'a> {
    outcome: &'a Outcome,
    libraries: Vec<Opened>,
}

impl Writer<'_> {
    fn module_at(&self, path: &str) -> Result<&'static Module> {
        let processes = self.outcome.record.history.processes.iter();
        let mut modules = processes
            .flat_map(|process| process.loads())
            .map(|load| load.module);
        let found =
            modules.find(|module| module.elf.path == Path::new(path) || module.answers_to(path));
        found.with_context(|| format!("{path} was not seen to load"))
    }

    /// Gives the library's index.
    fn open(&mut self, module: &'static Module, flags: String) -> usize {
        let known = self
            .libraries
            .iter()
            .position(|opened| opened.module == module);
        known.unwrap_or_else(|| {
            self.libraries.push(Opened { module, flags });
            self.libraries.len() - 1
        })
    }

    fn libraries(&self) -> String {
        let rows = self.libraries.iter().map(|Opened { module, flags }| {
            format!(
                "{},\n     {}, {flags}",
                string(&module.label),
                string(module.build_id())
            )
        });
        table("struct library libraries", rows)
    }

    /// The scenario's steps, and then its checks.
    fn steps(&mut self, scenario: &Scenario) -> Result<String> {
        let manifest = &self.outcome.manifest;
        let mut rows = Vec::new();
        for (step, bound) in scenario.steps().zip(&manifest.steps) {
            rows.push(match bound {
                Some(bound) => self.step(step, &bound.symbol, &bound.file)?,
                None => ".symbol = NULL".into(),
            });
        }
        for check in &scenario.checks {
            let library = manifest
                .libraries
                .iter()
                .find(|library| library.name == check.library);
            let path = library.and_then(|library| library.path.as_ref().ok());
            rows.push(self.step(check, &check.call, path.context("a check has no library")?)?);
        }
        Ok(table("struct step steps", rows))
    }

    fn step(&mut self, step: &Step, symbol: &str, file: &str) -> Result<String> {
        let library = self.open(self.module_at(file)?, "RTLD_LAZY".into());
        let mut row = format!(".library = {library}, .symbol = {}", string(symbol));
        if matches!(step.returns, Returns::Int64 | Returns::Pointer) {
            row += ", .is_wide = 1";
        }
        match (step.returns, step.expected()) {
            (Returns::Void, _) | (_, Expect::Rule(Rule::Any | Rule::Serial)) => {}
            (Returns::Pointer, Expect::Rule(Rule::Same)) => {
                row += ", .is_nonzero = 1, .is_same = 1"
            }
            (_, Expect::Rule(Rule::Same)) => row += ", .is_same = 1",
            (_, Expect::Rule(Rule::Nonzero)) => row += ", .is_nonzero = 1",
            (returns, expect) => {
                let values = expect.values().into_iter().flatten();
                let values = values.map(|&value| returns.narrow(value));
                write!(row, ", .expected = ONE_OF({})", values.format(", "))?;
            }
        }
        if !step.no_device.is_empty() {
            write!(
                row,
                ",\n     .no_device = ONE_OF({})",
                step.no_device.iter().format(", ")
            )?;
        }
        match step.range.filter(|_| step.returns != Returns::Void) {
            Some(Range::Push) => row += ", .range = PUSH",
            Some(Range::Pop) => row += ", .range = POP",
            None => {}
        }
        Ok(row)
    }

    fn holds(&mut self, replay: &Replay) -> Result<String> {
        let mut rows = Vec::new();
        for (hold, outcome) in replay
            .schedule
            .holds()
            .iter()
            .zip(&self.outcome.forcing.holds)
        {
            let module = module_of(hold)?;
            let thread = outcome.catch().map_or(&hold.thread, |catch| &catch.thread);
            rows.push(format!(
                ".thread = {}, .library = {}, .offset = {:#x}, .visit = {},\n     .place = {}, .then = {}{}",
                thread_number(thread),
                self.open(module, "RTLD_LAZY".into()),
                hold.offset,
                hold.occurrence,
                string(&module.origin(hold.offset)),
                thread_list(&hold.then),
                split_field(hold, module)
            ));
        }
        rows.push(".place = NULL".into());
        let order = replay.schedule.turns.as_ref().map(|turns| &turns.order[..]);
        Ok(format!(
            "static const int *listed = {};\n{}",
            thread_list(order.unwrap_or_default()),
            table("struct hold holds", rows)
        ))
    }
}

fn thread_number(thread: &Actor) -> String {
    match thread {
        Actor::TestThread(index) => index.to_string(),
        _ => "A_HELPER".into(),
    }
}

fn thread_list(threads: &[Actor]) -> String {
    let numbers = threads.iter().map(|thread| thread_number(thread) + ", ");
    format!("(const int[]){{{}NOBODY}}", numbers.format(""))
}

fn settings(scenario: &Scenario, replay: &Replay, outcome: &Outcome) -> Result<String> {
    const SHORTEST_STALL: Duration = Duration::from_secs(2);
    let turns = replay.schedule.turns.as_ref();
    let patience = turns.map_or(Duration::ZERO, |turns| turns.patience);
    // A hang is known to come, so nobody need wait through the whole time-out for it.
    let stall = match replay.kind {
        Kind::Hang => SHORTEST_STALL
            .max(outcome.suspicious_stall())
            .min(scenario.timeout),
        _ => scenario.timeout,
    };
    let constants = [
        ("THREADS", replay.schedule.lanes.len() as u64),
        ("TAKES_TURNS", turns.is_some().into()),
        ("FIRST_THREAD", turns.map_or(0, |turns| turns.first as u64)),
        (
            "RELEASES_NEWEST",
            turns
                .is_some_and(|turns| turns.release == Release::Newest)
                .into(),
        ),
        (
            "PATIENCE_MS",
            50 + 10 * patience.as_millis().min(100_000) as u64,
        ),
        ("HANG_SECONDS", stall.as_secs_f64().ceil().min(1e6) as u64),
    ];
    let mut text = String::new();
    if replay.schedule.moves_variables() {
        text += "#define MOVES_VARIABLES\n";
    }
    if replay.kind == Kind::LostRegistration {
        let offers = outcome
            .record
            .history
            .events()
            .filter(|event| matches!(event.result, Some(code::DELIVERED | code::OVERLAP)));
        let names = offers
            .filter_map(|event| event.registers())
            .filter(|name| !checks::UNTRACED.contains(name));
        writeln!(
            text,
            "#define EXPECTED_TABLES {{{}}}",
            names.unique().map(string).join(", ")
        )?;
    }
    text += "enum {\n";
    for (name, value) in constants {
        writeln!(text, "    {name} = {value},")?;
    }
    text += "};\n\nstatic const char *const variables[] = {\n";
    for (name, value) in &Environment::of(scenario)?.variables {
        writeln!(text, "    {}, {},", string(name), string(value))?;
    }
    Ok(text + "    NULL,\n};\n")
}

fn calls(scenario: &Scenario, replay: &Replay, outcome: &Outcome) -> String {
    let plan = Plan::new(scenario, &replay.schedule);
    let steps: Vec<&Step> = scenario.steps().collect();
    let mut rows = Vec::new();
    for call in plan
        .calls
        .iter()
        .filter(|call| outcome.manifest.steps[call.step].is_some())
    {
        let stage = plan
            .stage_starts
            .partition_point(|&start| start <= call.round);
        rows.push(format!(
            ".thread = {}, .stage = {stage}, .round = {}, .step = {}{}",
            call.thread,
            call.round,
            call.step,
            arguments(steps[call.step], call.thread)
        ));
    }
    for (index, check) in (steps.len()..).zip(&scenario.checks) {
        rows.push(format!(
            ".thread = AFTERWARDS, .step = {index}{}",
            arguments(check, 0)
        ));
    }
    format!(
        "enum {{ ROUNDS = {} }};\n{}",
        plan.rounds,
        table("struct call calls", rows)
    )
}

fn arguments(step: &Step, thread: usize) -> String {
    let word = |argument: &Argument| match argument {
        Argument::Integer(value) => value.to_string(),
        Argument::Text(text) => format!("TEXT({})", string(text)),
        Argument::Buffer { buffer } => format!("BUFFER({buffer})"),
        Argument::Thread { thread: fact } => match fact {
            ThreadFact::Name => format!("TEXT({})", string(&Actor::TestThread(thread).to_string())),
            ThreadFact::Index => thread.to_string(),
        },
    };
    if step.args.is_empty() {
        return String::new();
    }
    format!(
        ", .arguments = {{{}}}",
        step.args.iter().map(word).join(", ")
    )
}
