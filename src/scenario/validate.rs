//! The rules of a scenario that its types cannot express, and its limits.

use std::time::Duration;

use itertools::Itertools;
use regtest_fwd::{MAX_ARGUMENTS, Role};

use super::{
    Actor, Address, Ancestor, Argument, During, Expect, Layer, Returns, Rule, Scenario, Schedule,
    Step, Subject, ThreadFact, Turns,
};
use crate::embedded::Embedded;

pub const MAX_THREADS: usize = 1024;
pub const MAX_CYCLES: u32 = 500;
const MAX_STEPS: usize = 256;
pub const MAX_CALLS: usize = MAX_THREADS * MAX_STEPS;
pub const MAX_CHECKS: usize = 16;
pub const MAX_LIBRARIES: usize = 64;
const MAX_BUFFER: usize = 64 << 10;
/// What the arguments of all calls may take together.
const MAX_ARGUMENT_BYTES: u64 = 1 << 30;
const MAX_WAIT: Duration = Duration::from_secs(60);

/// A broken rule, and the dotted path of the key that breaks it, such as `group.0.step.1.call`.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Mistake {
    pub key: String,
    pub message: String,
}

macro_rules! require {
    ($condition:expr, $key:expr, $($message:tt)+) => {
        if !$condition {
            return Err(Mistake { key: format!($key), message: format!($($message)+) });
        }
    };
}

/// "; did you mean `x`?" for the one of `known` that `word` resembles most, if any.
pub fn suggestion<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> String {
    let word = word.to_lowercase();
    let best = known
        .map(|name| (strsim::jaro_winkler(&word, name), name))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match best {
        Some((likeness, name)) if likeness > 0.75 => format!("; did you mean `{name}`?"),
        _ => String::new(),
    }
}

impl Scenario {
    pub fn validate(&self) -> Result<(), Mistake> {
        let threads = self.threads;
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "threads",
            "the thread count must be 1 to {MAX_THREADS}, not {threads}"
        );
        require!(
            !self.timeout.is_zero(),
            "timeout",
            "the timeout must be longer than 0"
        );
        require!(
            self.reload
                .is_none_or(|cycles| (1..=MAX_CYCLES).contains(&cycles)),
            "reload",
            "reload must be 1 to {MAX_CYCLES}"
        );
        for (name, value) in &self.env {
            require!(
                !name.is_empty() && !name.contains(['=', '\0']),
                "env",
                "{name:?} cannot name a variable"
            );
            require!(
                !value.contains('\0'),
                "env.{name}",
                "the value of {name} contains a NUL"
            );
        }
        if self.subject() != Subject::CallTest {
            let alone = self.libraries.is_empty()
                && self.groups.is_empty()
                && self.checks.is_empty()
                && self.during.is_none()
                && self.reload.is_none();
            require!(
                alone,
                "command",
                "a command runs as it is, without libraries, steps, checks, `during` or `reload`"
            );
        } else {
            require!(
                self.directory.is_none(),
                "directory",
                "`directory` needs a `command`"
            );
            require!(
                !self.empty_caches,
                "empty_caches",
                "only a command can be given empty caches"
            );
            require!(
                self.client.is_none(),
                "client",
                "a client needs a server, as in `--client SHELL -- SERVER`"
            );
            self.validate_groups()?;
            self.validate_checks()?;
        }
        require!(
            (self.client.as_ref()).is_none_or(|client| !client.trim().is_empty()),
            "client",
            "the client is empty, and would send the server nothing"
        );
        require!(
            (self.check_command.as_ref()).is_none_or(|check| !check.trim().is_empty()),
            "check_command",
            "the check command is empty, and would pass every trial"
        );
        self.validate_libraries()?;
        let schedule = self.replay.as_ref().map(|replay| &replay.schedule);
        require!(
            schedule.is_none_or(|schedule| !schedule.untraced || schedule.is_free_command()),
            "replay.schedule.untraced",
            "only a command with no holds or entrances can be `untraced`"
        );
        if let Some(replay) = &self.replay
            && let Some(written) = replay.holds
        {
            let found = replay.schedule.holds().len();
            require!(
                found == written,
                "replay.holds",
                "`holds` is {written}, but the file has {found}, so it may have been cut short"
            );
        }
        match &self.replay {
            Some(replay) if self.subject() == Subject::CallTest => {
                self.validate_schedule(&replay.schedule)
            }
            Some(replay) => validate_holds_in_command(&replay.schedule),
            None => Ok(()),
        }
    }

    /// Refuses a call test whose `calls` would fill the memory, since each has arguments of its own that
    /// are never freed. This is no part of [`Self::validate`]: such a file still opens.
    pub fn check_memory<'a>(&self, calls: impl Iterator<Item = &'a Step>) -> anyhow::Result<()> {
        let mut bytes = 0;
        for argument in calls.flat_map(|step| &step.args) {
            bytes += match argument {
                Argument::Text(text) => text.len() as u64 + 1,
                Argument::Buffer { buffer } => *buffer as u64,
                Argument::Thread {
                    thread: ThreadFact::Name,
                } => "thread-1023\0".len() as u64,
                Argument::Thread {
                    thread: ThreadFact::Index,
                }
                | Argument::Integer(_) => 0,
            };
        }
        bytes *= u64::from(self.reload.unwrap_or(1));
        anyhow::ensure!(
            bytes <= MAX_ARGUMENT_BYTES,
            "the buffers and strings of all calls would take {} MiB, and the limit is {} MiB; \
             use fewer threads, steps or reloads, or smaller buffers",
            bytes.div_ceil(1 << 20),
            MAX_ARGUMENT_BYTES >> 20
        );
        Ok(())
    }

    /// The step of each call in a call test of all the threads.
    pub fn calls_of_all_threads(&self) -> impl Iterator<Item = &Step> {
        self.groups.iter().flat_map(|group| {
            let threads = (0..self.threads).filter(|&thread| group.runs_on(thread));
            threads.flat_map(|_| &group.steps)
        })
    }

    fn validate_libraries(&self) -> Result<(), Mistake> {
        require!(
            self.libraries.len() <= MAX_LIBRARIES,
            "library.{MAX_LIBRARIES}",
            "more than {MAX_LIBRARIES} libraries"
        );
        for (index, library) in self.libraries.iter().enumerate() {
            let (name, earlier) = (&library.name, &self.libraries[..index]);
            require!(
                earlier.iter().all(|other| other.name != *name),
                "library.{index}.name",
                "two libraries are called `{name}`"
            );
            require!(
                library.path.is_some() || library.role.is_some(),
                "library.{index}",
                "library `{name}` needs a `path` or a `role`"
            );
            require!(
                library.path.as_deref() != Some(""),
                "library.{index}.path",
                "the path of `{name}` is empty"
            );
            if let Some(role) = library.role {
                require!(
                    earlier.iter().all(|other| other.role != Some(role)),
                    "library.{index}.role",
                    "two libraries have the role {role}"
                );
            }
            if library.builtin {
                let exists =
                    library.role.and_then(Embedded::stand_in).is_some() && library.path.is_none();
                require!(
                    exists,
                    "library.{index}.builtin",
                    "a built-in library has no `path`, and the role hip, hsa, roctx or register"
                );
                let registers = self.libraries[..=index]
                    .iter()
                    .any(|other| other.role == Some(Role::Register));
                require!(
                    registers,
                    "library.{index}.builtin",
                    "the built-in `{name}` needs a library with the role register before it"
                );
            }
        }
        if let Some(fault) = self.fault {
            let hosted = self.libraries.iter().any(|library| {
                library.builtin
                    && library
                        .role
                        .is_some_and(|role| fault.hosts().contains(&role))
            });
            require!(
                hosted,
                "fault",
                "that fault lives in the built-in {}, which is not in use",
                fault.hosts().iter().format(" or ")
            );
        }
        Ok(())
    }

    fn validate_groups(&self) -> Result<(), Mistake> {
        let steps = self.steps().count();
        require!(
            steps > 0,
            "",
            "there is nothing to call: no [[group.step]] is given"
        );
        require!(
            steps <= MAX_STEPS,
            "group",
            "{steps} steps are more than the limit of {MAX_STEPS}"
        );
        if self.during.is_some() {
            require!(
                self.groups.iter().map(|group| group.stage).all_equal(),
                "during",
                "`during` cannot be combined with several stages"
            );
            require!(
                self.reload.is_none(),
                "during",
                "`during` cannot be combined with `reload`"
            );
        }
        for (index, group) in self.groups.iter().enumerate() {
            require!(
                !group.steps.is_empty(),
                "group.{index}",
                "this group has no steps"
            );
            if let Some(threads) = &group.threads {
                require!(
                    !threads.is_empty(),
                    "group.{index}.threads",
                    "this group runs on no thread"
                );
                let (last, count) = (threads.iter().max().unwrap_or(&0), self.threads);
                require!(
                    *last < count,
                    "group.{index}.threads",
                    "a group needs thread {last}, but {count} threads are numbered from 0"
                );
            }
            for (position, step) in group.steps.iter().enumerate() {
                let at = format!("group.{index}.step.{position}");
                self.validate_step(step, &at)?;
                require!(
                    *step.expected() != Expect::Rule(Rule::Serial),
                    "{at}.expect",
                    "only a check can expect `serial`, since each thread has its own result of {}",
                    step.call
                );
            }
        }
        Ok(())
    }

    fn validate_checks(&self) -> Result<(), Mistake> {
        require!(
            self.checks.len() <= MAX_CHECKS,
            "check.{MAX_CHECKS}",
            "more than {MAX_CHECKS} checks"
        );
        for (index, check) in self.checks.iter().enumerate() {
            let (at, call) = (format!("check.{index}"), &check.call);
            self.validate_step(check, &at)?;
            require!(
                self.during != Some(During::Exit),
                "{at}",
                "{call} would never run, since the process exits during the calls"
            );
            require!(
                *check.expected() != Expect::Rule(Rule::Same),
                "{at}.expect",
                "{call} runs once, so it has nothing to be the `same` as"
            );
            let is_plain = check.range.is_none()
                && check.no_device.is_empty()
                && !check
                    .args
                    .iter()
                    .any(|argument| matches!(argument, Argument::Thread { .. }));
            require!(
                is_plain,
                "{at}",
                "a check has no `range`, no `no_device`, and no thread for an argument"
            );
        }
        Ok(())
    }

    fn validate_step(&self, step: &Step, at: &str) -> Result<(), Mistake> {
        let mut names = self.libraries.iter().map(|library| library.name.as_str());
        let (library, call, hint) = (&step.library, &step.call, names.clone());
        require!(
            names.contains(library.as_str()),
            "{at}.library",
            "no library is called `{library}`{}",
            suggestion(library, hint)
        );
        let is_symbol = !call.is_empty()
            && call
                .chars()
                .all(|c| c.is_alphanumeric() || "_.$".contains(c));
        require!(is_symbol, "{at}.call", "{call:?} is no symbol name");
        require!(
            step.args.len() <= MAX_ARGUMENTS,
            "{at}.args",
            "{call} has more than {MAX_ARGUMENTS} arguments"
        );
        for (index, argument) in step.args.iter().enumerate() {
            match argument {
                Argument::Text(text) => {
                    require!(
                        !text.contains('\0'),
                        "{at}.args.{index}",
                        "a C string cannot contain a NUL"
                    )
                }
                Argument::Buffer { buffer } => {
                    require!(
                        (1..=MAX_BUFFER).contains(buffer),
                        "{at}.args.{index}",
                        "a buffer has 1 to {MAX_BUFFER} bytes"
                    )
                }
                Argument::Integer(_) | Argument::Thread { .. } => {}
            }
        }
        require!(
            step.returns != Returns::Void
                || step
                    .expect
                    .as_ref()
                    .is_none_or(|expect| *expect == Expect::Rule(Rule::Any)),
            "{at}.expect",
            "{call} returns void, so nothing can be expected of it"
        );
        if let Some(values) = step.expect.as_ref().and_then(|expect| expect.values()) {
            require!(
                !values.is_empty(),
                "{at}.expect",
                "no result of {call} would be right"
            );
            let fits = |value: &i64| (i64::from(i32::MIN)..=i64::from(u32::MAX)).contains(value);
            require!(
                step.returns != Returns::Int || values.iter().all(fits),
                "{at}.expect",
                "an expected result of {call} does not fit an int; say that it returns int64"
            );
        }
        Ok(())
    }

    fn validate_schedule(&self, schedule: &Schedule) -> Result<(), Mistake> {
        let (at, threads) = ("replay.schedule", schedule.lanes.len());
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "{at}",
            "a schedule has 1 to {MAX_THREADS} threads"
        );
        let mut calls = 0;
        for (index, lane) in schedule.lanes.iter().enumerate() {
            require!(
                lane.delay <= MAX_WAIT,
                "{at}.thread.{index}.delay",
                "a delay is at most {MAX_WAIT:?}"
            );
            for &group in &lane.groups {
                require!(
                    group < self.groups.len(),
                    "{at}.thread.{index}.groups",
                    "there is no group {group}"
                );
                calls += self.groups[group].steps.len();
            }
        }
        require!(
            (1..=MAX_CALLS).contains(&calls),
            "{at}",
            "a schedule makes 1 to {MAX_CALLS} calls"
        );
        let Some(turns) = &schedule.turns else {
            return Ok(());
        };
        require!(
            turns.first < threads,
            "{at}.turns.first",
            "there is no thread {}",
            turns.first
        );
        for (index, hold) in turns.holds.iter().enumerate() {
            let exists = hold
                .thread
                .test_thread()
                .is_none_or(|test_thread| test_thread < threads);
            require!(
                exists,
                "{at}.turns.hold.{index}.thread",
                "there is no {}",
                hold.thread
            );
        }
        for actor in turns.actors() {
            let exists = actor
                .test_thread()
                .is_none_or(|test_thread| test_thread < threads);
            require!(exists, "{at}.turns", "there is no {actor}");
        }
        validate_places(schedule)
    }
}

fn validate_holds_in_command(schedule: &Schedule) -> Result<(), Mistake> {
    require!(
        schedule.lanes.is_empty() && !schedule.barriers,
        "replay.schedule",
        "a command has no schedule but holds, since it starts its own threads"
    );
    for (index, hold) in schedule.holds().iter().enumerate() {
        require!(
            matches!(
                hold.thread,
                Actor::AnyOf(_)
                    | Actor::Descendant {
                        of: Ancestor::Main | Ancestor::Rank(_),
                        ..
                    }
            ),
            "replay.schedule.turns.hold.{index}.thread",
            "a command has no {}",
            hold.thread
        );
    }
    for actor in schedule.turns.iter().flat_map(Turns::actors) {
        require!(
            actor.test_thread().is_none(),
            "replay.schedule.turns",
            "a command has no {actor}"
        );
    }
    validate_places(schedule)
}

fn validate_places(schedule: &Schedule) -> Result<(), Mistake> {
    for address in schedule.turns.iter().flat_map(Turns::addresses) {
        let (fits, need) = match address {
            Address::Instruction(..) => continue,
            Address::Call(..) => (
                schedule.layer() == Layer::Processes,
                "a `call` needs layer = \"processes\"",
            ),
            Address::Line { .. } => (
                schedule.layer() == Layer::Python,
                "a `line` needs layer = \"python\"",
            ),
        };
        require!(fits, "replay.schedule.turns", "{need}");
    }
    for (index, hold) in schedule.holds().iter().enumerate() {
        require!(
            hold.occurrence > 0,
            "replay.schedule.turns.hold.{index}.occurrence",
            "occurrences count from 1"
        );
    }
    Ok(())
}
