//! Crashes that the start-up explains.

use crate::checks::Fate;
use crate::elf::Module;
use crate::environment::obstacle_to_registration;
use crate::finding::{Finding, Kind};
use crate::startup::{Event, Process, What, code, table_title};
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
        .or_else(|| in_registration(process, crash, scene.tid, *signal))?;
    (crash.cause, crash.advice) = (Some(explanation.cause), explanation.advice);
    Some(())
}

/// The address lies where a runtime was, whose table the profiler still has.
fn stale_table(process: &Process, address: u64) -> Option<Explanation> {
    process
        .events
        .iter()
        .enumerate()
        .find_map(|(position, event)| {
            let load = event
                .loaded()
                .filter(|load| load.addresses.contains(&address))?;
            let unload = process.unload_after(position)?;
            let name = process.events.iter().find_map(|offer| match &offer.what {
                What::Register { name, table }
                    if load.addresses.contains(table) && offer.result == Some(code::DELIVERED) =>
                {
                    (offer.started < unload.started).then_some(name)
                }
                _ => None,
            })?;
            let library = load.module.name();
            Some(Explanation {
                cause: format!(
                    "{} handed the profiler its table, and {} then unloaded {library}. \
                 The crash is at an address where that copy of the library was.",
                    table_title(name),
                    unload.thread
                ),
                advice: Some(format!(
                    "Keep {library} loaded, for example with RTLD_NODELETE."
                )),
            })
        })
}

/// The thread died before its runtime's registration had returned.
fn in_registration(
    process: &Process,
    crash: &Finding,
    tid: i32,
    signal: i32,
) -> Option<Explanation> {
    let is_open = |event: &&Event| event.tid == tid && event.ended.is_none();
    let mut open = process.own_events().iter().filter(is_open);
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
