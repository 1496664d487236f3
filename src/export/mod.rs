//! Turns a replay into something that runs without regtest.

mod c;
mod call_test;
mod command;
mod machine;
mod trial;

use anyhow::{Result, bail};

pub use machine::machine;
pub use trial::measure;

use crate::finding::Kind;
use crate::journal::Stage;
use crate::scenario::{Layer, Replay, Scenario, Subject};
use crate::supervise::Outcome;

const SOURCE: &str = "reproducer.c";
const SCRIPT: &str = "reproduce.sh";

/// Files that force a fault by themselves.
pub struct Reproducer {
    /// Each with its name.
    pub files: Vec<(&'static str, String)>,
    /// Shell commands for the folder with those files.
    pub build: Option<&'static str>,
    pub run: &'static str,
}

/// `outcome` is a trial of the replay, in which the start-up was watched. No check expects `serial`.
pub fn reproducer(scenario: &Scenario, replay: &Replay, outcome: &Outcome) -> Result<Reproducer> {
    if let Some(obstacle) = obstacle(scenario, replay, outcome) {
        bail!(obstacle);
    }
    Ok(match scenario.subject() {
        Subject::CallTest => Reproducer {
            files: vec![(SOURCE, call_test::source(scenario, replay, outcome)?)],
            build: Some("cc reproducer.c -rdynamic -ldl -pthread"),
            run: "./a.out",
        },
        Subject::Command(_) => Reproducer {
            files: vec![
                (SOURCE, command::source(replay, outcome)?),
                (SCRIPT, command::script(scenario, replay, outcome)?),
            ],
            build: None,
            run: "sh reproduce.sh",
        },
    })
}

/// Why no C file can show the fault, if none can.
fn obstacle(scenario: &Scenario, replay: &Replay, outcome: &Outcome) -> Option<&'static str> {
    let is_call_test = scenario.subject() == Subject::CallTest;
    let shows = match replay.kind {
        Kind::Crash | Kind::Hang | Kind::Exit | Kind::WrongResult => true,
        Kind::LostRegistration => outcome.record.history.has_refused_overlap(),
        _ => false,
    };
    if outcome
        .manifest
        .libraries
        .iter()
        .any(|library| library.stand_in)
    {
        Some("the libraries are stand-ins")
    } else if scenario.during.is_some() || scenario.reload.is_some() {
        Some("it cannot do what --during and --reload do")
    } else if is_call_test && scenario.check_command.is_some() {
        Some("it cannot run a check command after a call test")
    } else if is_call_test && outcome.record.stage < Stage::Calling {
        Some("the fault comes before the calls")
    } else if replay.schedule.layer() != Layer::Native {
        Some(
            "it cannot hold a process at a file or in shared memory, or a thread between lines of Python",
        )
    } else if scenario.client.is_some() {
        Some("it cannot run a client beside a server")
    } else if scenario.empty_caches {
        Some("it cannot give a program empty caches")
    } else if !is_call_test && replay.schedule.moves_variables() {
        Some("it cannot make a program's list of variables move")
    } else if !shows {
        Some("only a profiler can see this kind of fault")
    } else {
        None
    }
}
