//! Crashes that the start-up explains.

use crate::checks::Fate;
use crate::elf::Module;
use crate::environment::obstacle_to_registration;
use crate::finding::{Finding, Kind};
use crate::startup::{Event, Load, Process, What, code, table_title};
use crate::supervise::Outcome;

struct Explanation {
    cause: String,
    advice: Option<String>,
}

pub fn explain(outcome: &Outcome, findings: &mut [Finding]) -> Option<()> {
    let Fate::Killed(signal, scene) = &outcome.fate else {
        return None;
    };
    let crash = findings
        .iter_mut()
        .find(|finding| finding.kind == Kind::Crash)?;
    let mut processes = outcome.record.history.processes.iter().rev();
    let process = processes.find(|process| process.pid == scene.pid)?;
    let address = outcome.victim.as_ref().and_then(|&(_, address)| address);
    let explanation = address
        .and_then(|address| stale_table(process, address))
        .or_else(|| in_registration(process, crash, scene.tid, *signal))
        .or_else(|| second_table(process, scene.tid))?;
    (crash.cause, crash.advice) = (Some(explanation.cause), explanation.advice);
    Some(())
}

/// A runtime that was unloaded after the profiler had been given its table.
struct Departure<'a> {
    table: &'a str,
    load: &'a Load,
    unload: &'a Event,
}

impl Departure<'_> {
    fn explains(&self, crash: &str) -> Explanation {
        let library = self.load.module.name();
        Explanation {
            cause: format!(
                "{} handed the profiler its table, and {} then unloaded {library}. {crash}",
                table_title(self.table),
                self.unload.thread
            ),
            advice: Some(format!(
                "Keep {library} loaded, for example with RTLD_NODELETE."
            )),
        }
    }
}

fn departures(process: &Process) -> impl Iterator<Item = Departure<'_>> {
    let departure = |position: usize| {
        let load = process.events[position].loaded()?;
        let unload = process.unload_after(position)?;
        let table = process.events[position..].iter().find_map(|offer| {
            let What::Register { name, table } = &offer.what else {
                return None;
            };
            let is_its_own = load.addresses.contains(table) && offer.started < unload.started;
            (is_its_own && offer.result == Some(code::DELIVERED)).then_some(name)
        })?;
        Some(Departure {
            table,
            load,
            unload,
        })
    };
    (0..process.events.len()).filter_map(departure)
}

/// The address lies where a runtime was, whose table the profiler still has.
fn stale_table(process: &Process, address: u64) -> Option<Explanation> {
    let gone = departures(process).find(|gone| gone.load.addresses.contains(&address))?;
    Some(gone.explains("The crash is at an address where that copy of the library was."))
}

/// The thread died in the profiler, as that took the table of a runtime that had been reloaded.
fn second_table(process: &Process, tid: i32) -> Option<Explanation> {
    let (name, profiler) = open_calls(process, tid).find_map(|event| match &event.what {
        What::Deliver { name, profiler } => Some((name, profiler)),
        _ => None,
    })?;
    let gone = departures(process).find(|gone| gone.table == name)?;
    Some(gone.explains(&format!(
        "The crash came while {} took the table of a copy that was loaded later.",
        profiler.name()
    )))
}

/// The calls from which the thread never returned, outermost first.
fn open_calls(process: &Process, tid: i32) -> impl Iterator<Item = &Event> {
    let events = process.own_events().iter();
    events.filter(move |event| event.tid == tid && event.ended.is_none())
}

/// The thread died before its runtime's registration had returned.
fn in_registration(
    process: &Process,
    crash: &Finding,
    tid: i32,
    signal: i32,
) -> Option<Explanation> {
    let mut open = open_calls(process, tid);
    let (offer, name) = open.find_map(|event| Some((event, event.registers()?)))?;
    let title = table_title(name);
    let variables = process.variables_at(offer.started);
    if let Some(obstacle) = obstacle_to_registration(|name| variables.get(name).cloned())
        && obstacle.is_fatal()
        && signal == libc::SIGABRT
    {
        return Some(Explanation {
            cause: format!("{obstacle}. It read that during {title}'s registration."),
            advice: Some(format!("Unset {}.", obstacle.name())),
        });
    }
    let runtime = process
        .calls_around(offer)
        .find_map(|call| match call.what {
            What::Call { library, .. } => Some(library),
            _ => None,
        })?;
    let caller = re_entry(crash, runtime)?;
    Some(Explanation {
        cause: format!(
            "{title} was registering on {} when {caller} called it again, from inside that registration.",
            offer.thread
        ),
        advice: Some(
            "Call no runtime from a profiler's start-up or from its table callback.".into(),
        ),
    })
}

/// The function that called into `runtime`, if the stack has frames of it on both sides of that.
fn re_entry(crash: &Finding, runtime: &Module) -> Option<String> {
    let name = runtime.name();
    let frames = crash.stacks.first()?.frames.iter();
    let mut frames = frames.filter(|frame| !frame.is_runtime);
    frames.find(|frame| frame.library == name)?;
    let caller = frames.find(|frame| frame.library != name)?;
    frames.find(|frame| frame.library == name)?;
    Some(format!("{} in {}", caller.function, caller.library))
}
