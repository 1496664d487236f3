//! What regtest itself has failed to see or do in a trial.
//!
//! A thread may be killed at any moment, so most reads and writes of a process give an `Option`. One
//! that fails although the process lives is noted here, and so never passes for an empty answer.
//! Tracees belong to one thread, which follows one trial at a time, so each thread has its own list.

use std::cell::RefCell;

use anyhow::{Result, bail};

/// A part of a trial that went unseen. What was seen of the rest still holds.
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Lapse {
    #[error("{part} of {program} ({error})")]
    Unreadable {
        program: String,
        part: ProcPart,
        error: String,
    },
    #[error("the library {0}, which could not be read")]
    Library(String),
    #[error("the libraries of {0}, whose loader is neither glibc's nor musl's")]
    UnknownLoader(String),
    #[error("the inside of a restartable sequence (rseq) in {0}, where no thread can be stopped")]
    Restartable(String),
    #[error("the later runs of an instruction in {0}, whose fault the program handles")]
    HandledFault(String),
    #[error("whatever {0} has a daemon run")]
    HandedOff(String),
    #[error("{0}, which the command names and did not run itself")]
    NeverRan(String),
    #[error("the server at work, since it or the client ended before it had taken a connection")]
    NoConnection,
}

/// What `/proc` tells of a process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error)]
pub enum ProcPart {
    #[error("the memory")]
    Memory,
    #[error("the mappings")]
    Mappings,
    #[error("the variables")]
    Variables,
    #[error("the open files")]
    Files,
    #[error("the waits")]
    Waits,
}

impl Lapse {
    /// Whether a load or a hand-over to a profiler may have been missed for it.
    pub fn hides_start_up(&self) -> bool {
        match self {
            Self::Unreadable { part, .. } => !matches!(part, ProcPart::Files | ProcPart::Waits),
            Self::Restartable(_) | Self::HandledFault(_) => false,
            _ => true,
        }
    }

    pub fn advice(&self) -> Option<String> {
        let inside = |launcher: &str, program: &str| {
            format!("put regtest inside, as in `{launcher} regtest doctor -- {program}`")
        };
        match self {
            Self::HandedOff(launcher) => Some(inside(launcher, "PROGRAM")),
            Self::NeverRan(program) => Some(format!(
                "if a daemon runs it, {}",
                inside("LAUNCHER", program)
            )),
            Self::NoConnection => {
                Some("let the client wait until the server answers, however long that takes".into())
            }
            _ => None,
        }
    }
}

#[derive(Default)]
struct Noted {
    lapses: Vec<Lapse>,
    breakdown: Option<String>,
}

thread_local! {
    static NOTED: RefCell<Noted> = RefCell::default();
}

pub fn note(lapse: Lapse) {
    NOTED.with_borrow_mut(|noted| {
        if !noted.lapses.contains(&lapse) {
            noted.lapses.push(lapse);
        }
    });
}

/// The trial no longer runs as it would without us, so that neither a pass nor a failure counts.
pub fn note_breakdown(why: String) {
    NOTED.with_borrow_mut(|noted| _ = noted.breakdown.get_or_insert(why));
}

/// Fails if the trial has broken down.
pub fn check() -> Result<()> {
    match NOTED.with_borrow(|noted| noted.breakdown.clone()) {
        Some(why) => bail!("lost control of a trial: {why}"),
        None => Ok(()),
    }
}

/// Gives those of the trial that has ended, and starts anew.
pub fn take() -> Vec<Lapse> {
    NOTED.take().lapses
}
