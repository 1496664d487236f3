//! A library that cannot load, because the name of its dependency means an older file by then. The
//! loader takes the copy that it has, wherever a library's own search path would lead.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::Explanation;
use crate::elf::{Elf, demangle, file_name};
use crate::finding::{Finding, Kind};
use crate::note::Warning;
use crate::startup::{Happening, Origin, ProcessHistory};
use crate::supervise::Outcome;

/// What the loader did not find.
enum Need<'a> {
    Version(&'a str),
    Symbol(&'a str),
}

impl<'a> Need<'a> {
    /// From the loader's words, with the library that has the need.
    fn parse(error: &'a str) -> Option<(Self, &'a str)> {
        if let Some((_, rest)) = error.split_once(": version `") {
            let (version, rest) = rest.split_once("' not found (required by ")?;
            return Some((Self::Version(version), rest.strip_suffix(')')?));
        }
        let (library, rest) = error.split_once(": undefined symbol: ")?;
        Some((
            Self::Symbol(rest.split(',').next()?),
            library.rsplit(": ").next()?,
        ))
    }

    fn is_met_by(&self, library: &Elf) -> bool {
        match self {
            Self::Version(version) => library.defines_version(version),
            Self::Symbol(symbol) => library.exports(symbol),
        }
    }

    fn in_words(&self) -> String {
        match self {
            Self::Version(version) => format!("version {version}"),
            Self::Symbol(symbol) => demangle(symbol),
        }
    }
}

/// An error of the loader's that an older copy explains.
struct LoadFailure {
    error: String,
    explanation: Explanation,
}

/// For the loader's `error` at this time.
fn load_failure(process: &ProcessHistory, time: u64, error: &str) -> Option<LoadFailure> {
    let (need, path) = Need::parse(error)?;
    let library = Elf::open(Path::new(path)).ok()?;
    let list = process.variables.get("LD_LIBRARY_PATH");
    let folders = library.search_path(list.map_or("", String::as_str));
    library.needed().iter().find_map(|soname| {
        let (_, old) = process
            .loaded_at(time)
            .find(|(_, load)| load.module.answers_to(soname))?;
        let own = folders
            .iter()
            .find_map(|folder| Elf::open(&folder.join(soname)).ok())?;
        if !need.is_met_by(&own) || need.is_met_by(&old.module.elf) {
            return None;
        }
        let (name, own) = (file_name(path), own.path.components().collect::<PathBuf>());
        let advice = match old.origin {
            Origin::NeededBy(first) if !process.came_at_start(first) => {
                format!("Load {name} before {}, or preload", first.name())
            }
            _ => "Preload".into(),
        };
        let explanation = Explanation {
            cause: format!(
                "{name} needs {} of {soname}. That name already meant {}, which lacks it. \
                 So the loader passed over {}, which has it.",
                need.in_words(),
                old.in_words(),
                own.display()
            ),
            advice: Some(format!("{advice} {}.", own.display())),
        };
        Some(LoadFailure {
            error: error.into(),
            explanation,
        })
    })
}

fn load_failures(outcome: &Outcome) -> Vec<LoadFailure> {
    let mut found = Vec::new();
    let fatal = outcome.output.line_with(&["symbol lookup error"]);
    for process in &outcome.record.history.processes {
        for event in process.own_events() {
            let error = match &event.what {
                Happening::Open { error, .. } if event.result == Some(0) => error.as_ref(),
                // A lazy binding that fails ends the process.
                Happening::Exit(status) if libc::WEXITSTATUS(*status) == 127 => fatal.as_ref(),
                _ => None,
            };
            found.extend(error.and_then(|error| load_failure(process, event.started, error)));
        }
    }
    found
}

/// A program may well go on after a library has failed to load, so it must have told of that.
fn is_told(outcome: &Outcome, failure: &LoadFailure, finding: &Finding) -> bool {
    let words = [Some(&finding.summary), finding.cause.as_ref()];
    let is_in = |text: &String| text.contains(&failure.error);
    words.into_iter().flatten().any(is_in)
        || finding.kind == Kind::Exit && outcome.output.excerpt().iter().any(is_in)
}

pub(super) fn explain(outcome: &Outcome, finding: &Finding) -> Option<Explanation> {
    let failure = load_failures(outcome)
        .into_iter()
        .find(|failure| is_told(outcome, failure, finding))?;
    Some(failure.explanation)
}

/// All such failures to load, whatever came of them.
pub fn older_copies(outcome: &Outcome) -> Vec<Warning> {
    let causes = load_failures(outcome)
        .into_iter()
        .map(|failure| failure.explanation.cause);
    causes
        .unique()
        .map(|cause| Warning::OlderCopy { cause })
        .collect()
}
