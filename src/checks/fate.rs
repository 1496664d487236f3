//! Checks how the trial ended: a crash, a hang, or an exit that nobody asked for.

use itertools::Itertools;

use super::{Evidence, symbol, thread_list};
use crate::elf::file_name;
use crate::finding::{Finding, Kind};
use crate::journal::Stage;
use crate::scenario::{Actor, During, Subject};
use crate::startup::signal_name;

/// How a trial ended.
#[derive(Debug, Clone, PartialEq)]
pub enum Fate {
    Exited(i32),
    Killed(i32, CrashPlace),
    Hung(Hang),
    /// regtest ended it, at the end of the budget or on Ctrl-C. That proves nothing.
    CutOff,
}

/// Where a signal struck, as far as that is known.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CrashPlace {
    pub pid: i32,
    pub tid: i32,
    /// The innermost function of a library under test.
    pub function: Option<String>,
    /// The same, in a form that survives a rebuild.
    pub function_id: Option<String>,
    /// What the process that it struck was running, which a launcher may have replaced itself with.
    pub program: Option<String>,
    /// The program of the child process that it struck, if not the first process.
    pub child: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Hang {
    pub proof: Proof,
    /// The functions in which the stuck threads are blocked, which tell one hang from another.
    pub places: Vec<String>,
    /// Whether those are of threads that wait for each other in a circle. That is one deadlock,
    /// whichever calls led into it and whoever else is stuck behind it.
    pub is_circle: bool,
}

/// Why a stall is taken for a hang.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Proof {
    Cycle,
    AllBlocked,
    Spinning,
    /// There is no proof, but it has lasted.
    TimedOut,
}

impl Fate {
    pub fn from_wait_status(status: i32) -> Self {
        if libc::WIFSIGNALED(status) {
            Fate::Killed(libc::WTERMSIG(status), CrashPlace::default())
        } else {
            Fate::Exited(libc::WEXITSTATUS(status))
        }
    }

    pub fn is_timeout(&self) -> bool {
        matches!(self, Fate::Hung(hang) if hang.proof == Proof::TimedOut)
    }

    /// Whether it is how a program that has waited too long for something might end.
    pub fn may_be_giving_up(&self) -> bool {
        match self {
            Fate::Killed(libc::SIGSEGV | libc::SIGBUS | libc::SIGFPE, _) | Fate::Hung(_) => false,
            Fate::Killed(..) | Fate::Exited(_) | Fate::CutOff => true,
        }
    }
}

pub fn check(evidence: Evidence) -> Option<Finding> {
    let record = evidence.record;
    match (evidence.fate, evidence.scenario.subject()) {
        (Fate::CutOff, _) | (Fate::Exited(0), Subject::Command(_)) => None,
        (Fate::Killed(signal, struck), _) => Some(crash(evidence, *signal, struck)),
        (Fate::Hung(hang), _) => Some(stuck(evidence, hang)),
        (Fate::Exited(0), _) if record.stage == Stage::Exiting => forked_child(evidence),
        (Fate::Exited(status), _) => Some(exit(evidence, *status, record.exit_tid)),
    }
}

/// The child of `during = "fork"` has a fate of its own.
fn forked_child(evidence: Evidence) -> Option<Finding> {
    let record = evidence.record;
    if evidence.scenario.during != Some(During::Fork) {
        return None;
    }
    match Fate::from_wait_status(record.child_status) {
        Fate::Killed(signal, mut struck) => {
            struck.tid = record.child_pid;
            Some(crash(evidence, signal, &struck))
        }
        Fate::Exited(status) if status != 0 || record.unfinished_calls().next().is_some() => {
            Some(exit(evidence, status, record.child_pid))
        }
        _ => None,
    }
}

/// An id keeps the words that it was released with, since baselines have it.
fn finding(kind: Kind, signature: &str, summary: String) -> Finding {
    Finding::new(
        kind,
        &signature.replace("after the calls", "after the race"),
        summary,
    )
}

/// Where a thread was.
struct Whereabouts {
    /// Without a thread number, so that it can go into a signature.
    place: String,
    who: String,
}

fn whereabouts(evidence: Evidence, tid: i32) -> Whereabouts {
    let record = evidence.record;
    if let Subject::Command(words) = evidence.scenario.subject() {
        return Whereabouts {
            place: format!("in {}", file_name(&words[0])),
            who: String::new(),
        };
    }
    let test_thread = record.test_thread(tid);
    let mut calls = record.unfinished_calls();
    let place = match calls.find(|open| test_thread.is_none_or(|thread| open.call.thread == thread))
    {
        Some(open) => format!("in {}", symbol(evidence.manifest, open.call.step)),
        None if record.checks.last() == Some(&None) => {
            let check = &evidence.scenario.checks[record.checks.len() - 1];
            format!("in {}, after the calls", check.call)
        }
        None => record.stage.to_string(),
    };
    let who = match test_thread {
        Some(_) if tid == record.child_pid => " in the forked child".to_owned(),
        Some(thread) => format!(" on {}", Actor::TestThread(thread)),
        None => String::new(),
    };
    Whereabouts { place, who }
}

fn crash(evidence: Evidence, signal: i32, struck: &CrashPlace) -> Finding {
    let signal = signal_name(signal);
    let Whereabouts { mut place, mut who } = whereabouts(evidence, struck.tid);
    if let (Some(program), None) = (&struck.program, &struck.child)
        && evidence.scenario.subject() != Subject::CallTest
    {
        place = format!("in {program}");
    }
    if let (Some(program), None) = (&struck.child, evidence.record.test_thread(struck.tid)) {
        who = format!(", in its child process {program}");
    }
    match &struck.function {
        Some(function) if place != format!("in {function}") => {
            let summary = format!("{signal} at {function}, {place}{who}");
            let function = struck.function_id.as_ref().unwrap_or(function);
            finding(Kind::Crash, &format!("{signal} in {function}"), summary)
        }
        _ => {
            let signature = format!("{signal} {place}");
            finding(Kind::Crash, &signature, format!("{signature}{who}"))
        }
    }
}

fn exit(evidence: Evidence, status: i32, tid: i32) -> Finding {
    let Whereabouts { place, who } = whereabouts(evidence, tid);
    let summary = match evidence.scenario.subject() {
        Subject::Command(words) => format!("{} exited with status {status}", file_name(&words[0])),
        Subject::CallTest => format!("a library exited with status {status} {place}{who}"),
    };
    finding(Kind::Exit, &format!("{status} {place}"), summary)
}

fn stuck(evidence: Evidence, hang: &Hang) -> Finding {
    let record = evidence.record;
    let reason = match hang.proof {
        Proof::Cycle => "deadlock, each waits for what another holds".into(),
        Proof::AllBlocked => "every thread is blocked for good".into(),
        Proof::Spinning => {
            "every thread is blocked or spins in a loop that nothing will end".into()
        }
        Proof::TimedOut => format!(
            "no progress for {} (--timeout)",
            humantime::format_duration(evidence.scenario.timeout)
        ),
    };
    let by_step = record
        .unfinished_calls()
        .map(|open| (symbol(evidence.manifest, open.call.step), open.call.thread))
        .into_group_map();
    let by_step: Vec<(&str, Vec<usize>)> = by_step.into_iter().sorted().collect();
    let (mut signature, who) = if by_step.is_empty() {
        let place = whereabouts(evidence, 0).place;
        (place.clone(), format!("stuck {place}"))
    } else {
        let in_words = |(step, threads): &(&str, Vec<usize>)| {
            format!("{} stuck in {step}", thread_list(threads.iter().copied()))
        };
        let steps = by_step.iter().map(|(step, _)| step).join(" ");
        (steps, by_step.iter().map(in_words).join(", "))
    };
    if hang.is_circle {
        signature.clear();
    }
    for place in &hang.places {
        signature += &format!(" at {place}");
    }
    let process = stuck_process(evidence);
    finding(Kind::Hang, &signature, format!("{who}{process}: {reason}"))
}

/// Under `during = "fork"`, which of the two processes it is.
fn stuck_process(evidence: Evidence) -> &'static str {
    let record = evidence.record;
    if evidence.scenario.during != Some(During::Fork) || record.stage != Stage::Calling {
        return "";
    }
    let in_child = record.unfinished_calls().any(|open| open.call.thread == 0);
    let in_parent = record.unfinished_calls().any(|open| open.call.thread != 0);
    match (in_child, in_parent) {
        (true, true) => " (thread-0 in the forked child, the others in the parent)",
        (true, false) => " (in the forked child)",
        (false, true) => " (in the parent)",
        (false, false) => " (in fork itself, or in one of its handlers)",
    }
}

#[cfg(test)]
mod tests {
    use regtest_fwd::Role;

    use super::*;
    use crate::checks::example::SampleTrial;

    fn verdict(trial: &SampleTrial, fate: Fate) -> Option<Finding> {
        check(Evidence {
            scenario: &trial.scenario,
            manifest: &trial.manifest,
            record: &trial.record,
            fate: &fate,
        })
    }

    /// Two threads, of which this one has not returned.
    fn unfinished(thread: usize) -> SampleTrial {
        let mut trial = SampleTrial::of(Role::Hip, &[&[0], &[0]]);
        trial.record.stage = Stage::Calling;
        trial.record.calls[thread].ended = None;
        trial
    }

    fn hang(trial: &SampleTrial, place: &str) -> Finding {
        let hang = Hang {
            proof: Proof::AllBlocked,
            places: vec![place.into()],
            is_circle: false,
        };
        verdict(trial, Fate::Hung(hang)).unwrap()
    }

    #[test]
    fn only_regtests_own_exit_is_clean() {
        let mut trial = SampleTrial::of(Role::Hip, &[&[0]]);
        assert_eq!(verdict(&trial, Fate::Exited(0)).unwrap().kind, Kind::Exit);
        trial.record.stage = Stage::Exiting;
        assert!(verdict(&trial, Fate::Exited(0)).is_none());
        assert!(verdict(&unfinished(0), Fate::CutOff).is_none());
    }

    #[test]
    fn a_hang_is_known_by_its_place_and_not_by_its_thread() {
        assert_eq!(hang(&unfinished(0), "f").id, hang(&unfinished(1), "f").id);
        assert_ne!(hang(&unfinished(0), "f").id, hang(&unfinished(0), "g").id);
    }

    #[test]
    fn under_a_fork_a_hang_says_which_process_is_stuck() {
        for (thread, process) in [(0, "(in the forked child)"), (1, "(in the parent)")] {
            let mut trial = unfinished(thread);
            assert!(!hang(&trial, "f").summary.contains(process));
            trial.scenario.during = Some(During::Fork);
            assert!(hang(&trial, "f").summary.contains(process));
        }
    }
}
