//! Checks how the process ended: a crash, a hang, or an exit that nobody asked for.

use std::time::Duration;

use itertools::Itertools;
use nix::sys::signal::Signal;

use super::{Evidence, symbol, thread_list};
use crate::elf::file_name;
use crate::finding::{Finding, Kind};
use crate::journal::Stage;
use crate::scenario::{Actor, During};

/// How a trial's process ended.
#[derive(Debug, Clone, PartialEq)]
pub enum Fate {
    Exited(i32),
    Killed(i32, Scene),
    /// No thread could ever have made progress, for the reason given.
    Stuck(String),
    TimedOut(Duration),
    /// regtest ended it, at the end of the budget or on Ctrl-C. That proves nothing.
    CutOff,
}

/// Where a signal struck, as far as that is known.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Scene {
    pub tid: i32,
    /// The innermost function of a library under test.
    pub function: Option<String>,
}

impl Fate {
    pub fn from_wait_status(status: i32, scene: Scene) -> Self {
        if libc::WIFSIGNALED(status) {
            Fate::Killed(libc::WTERMSIG(status), scene)
        } else {
            Fate::Exited(libc::WEXITSTATUS(status))
        }
    }
}

pub fn check(evidence: Evidence) -> Option<Finding> {
    let Evidence {
        scenario,
        record,
        fate,
        ..
    } = evidence;
    match fate {
        Fate::CutOff => None,
        Fate::Killed(signal, scene) => Some(crash(evidence, *signal, scene)),
        Fate::Stuck(reason) => Some(hang(evidence, reason)),
        Fate::TimedOut(time) => Some(hang(
            evidence,
            &format!(
                "no progress for {} (--timeout)",
                humantime::format_duration(*time)
            ),
        )),
        Fate::Exited(0) if scenario.is_command() => None,
        Fate::Exited(0) if record.stage == Stage::Exiting => forked_child(evidence),
        Fate::Exited(status) => Some(exit(evidence, *status, record.exit_tid)),
    }
}

/// The child of `during = "fork"` has a fate of its own.
fn forked_child(evidence: Evidence) -> Option<Finding> {
    let record = evidence.record;
    let scene = Scene {
        tid: record.child_pid,
        function: None,
    };
    match Fate::from_wait_status(record.child_status, scene) {
        _ if evidence.scenario.during != Some(During::Fork) => None,
        Fate::Killed(signal, scene) => Some(crash(evidence, signal, &scene)),
        Fate::Exited(status) if status != 0 || record.unfinished_calls().next().is_some() => {
            Some(exit(evidence, status, record.child_pid))
        }
        _ => None,
    }
}

/// Where thread `tid` was: in words without a thread number, and who it was.
fn whereabouts(evidence: Evidence, tid: i32) -> (String, String) {
    let Evidence {
        scenario,
        manifest,
        record,
        ..
    } = evidence;
    if let Some(program) = scenario.command.first() {
        return (format!("in {}", file_name(program)), String::new());
    }
    let racer = record.racer(tid);
    let mut calls = record
        .unfinished_calls()
        .filter(|record| racer.is_none_or(|thread| record.call.thread == thread));
    let place = calls.next().map_or(record.stage.to_string(), |record| {
        format!("in {}", symbol(manifest, record.call.step))
    });
    let who = match racer {
        Some(_) if tid == record.child_pid => " in the forked child".to_owned(),
        Some(thread) => format!(" on {}", Actor::Racer(thread)),
        None => String::new(),
    };
    (place, who)
}

fn crash(evidence: Evidence, signal: i32, scene: &Scene) -> Finding {
    let signal = Signal::try_from(signal)
        .map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string());
    let (place, who) = whereabouts(evidence, scene.tid);
    let (signature, summary) = match &scene.function {
        Some(function) if place != format!("in {function}") => (
            format!("in {function}"),
            format!("{signal} at {function}, {place}{who}"),
        ),
        _ => (place.clone(), format!("{signal} {place}{who}")),
    };
    Finding::new(Kind::Crash, &format!("{signal} {signature}"), summary)
}

fn exit(evidence: Evidence, status: i32, tid: i32) -> Finding {
    let (place, who) = whereabouts(evidence, tid);
    let summary = match evidence.scenario.command.first() {
        Some(program) => format!("{} exited with status {status}", file_name(program)),
        None => format!("a library exited with status {status} {place}{who}"),
    };
    Finding::new(Kind::Exit, &format!("{status} {place}"), summary)
}

fn hang(evidence: Evidence, reason: &str) -> Finding {
    let Evidence {
        manifest, record, ..
    } = evidence;
    let stuck = record
        .unfinished_calls()
        .map(|record| (symbol(manifest, record.call.step), record.call.thread))
        .into_group_map();
    if stuck.is_empty() {
        let (place, _) = whereabouts(evidence, 0);
        return Finding::new(Kind::Hang, &place, format!("stuck {place}: {reason}"));
    }
    let stuck: Vec<(&str, Vec<usize>)> = stuck.into_iter().sorted().collect();
    let signature = stuck.iter().map(|(step, _)| step).join(" ");
    let child = if record.child_pid != 0 && stuck.iter().any(|(_, threads)| threads.contains(&0)) {
        " (thread-0 is the forked child)"
    } else {
        ""
    };
    let who = stuck
        .into_iter()
        .map(|(step, threads)| format!("{} stuck in {step}", thread_list(threads)))
        .join(", ");
    Finding::new(Kind::Hang, &signature, format!("{who}{child}: {reason}"))
}
