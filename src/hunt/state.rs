//! Keeps what a search has settled in a file, for `--resume`.
//!
//! Lines are only ever added, so a hunt that is killed loses one at most.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::plan::Extent;
use super::settings::StateFile;
use crate::finding::hash_in_hex;
use crate::note::Note;
use crate::scenario::Scenario;
use crate::supervise::Trace;

/// A hunt that is over sooner leaves no file, since it costs little to repeat.
const WORTH_KEEPING: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StateLine {
    File {
        path: String,
        version: String,
    },
    Order(u64, Extent),
    /// The same, from a forked copy of a command.
    OrderInCopy(u64, Extent),
    /// The orders so far do not count, and no further trial is to be forked.
    Anew,
}

/// How far the hunts before this one have got.
#[derive(Default)]
pub struct EarlierHunts {
    pub orders: BTreeMap<u64, Extent>,
    pub rests_on_copies: bool,
    pub has_begun_anew: bool,
    /// Of the libraries and Python files that they searched, by path.
    versions: BTreeMap<String, String>,
}

pub struct State {
    settings: StateFile,
    pub earlier: EarlierHunts,
    /// The paths whose versions this hunt has looked at.
    checked: BTreeSet<String>,
    unwritten: Vec<StateLine>,
    file: Option<File>,
    opened: Instant,
}

impl EarlierHunts {
    fn take_in(&mut self, line: StateLine) {
        match line {
            StateLine::File { path, version } => _ = self.versions.insert(path, version),
            StateLine::Order(order, extent) => _ = self.orders.insert(order, extent),
            StateLine::OrderInCopy(order, extent) => {
                self.orders.insert(order, extent);
                self.rests_on_copies = true;
            }
            StateLine::Anew => {
                self.orders.clear();
                (self.rests_on_copies, self.has_begun_anew) = (false, true);
            }
        }
    }
}

impl State {
    pub fn open(settings: &StateFile) -> Result<Self> {
        let mut state = Self {
            settings: settings.clone(),
            earlier: EarlierHunts::default(),
            checked: BTreeSet::new(),
            unwritten: Vec::new(),
            file: None,
            opened: Instant::now(),
        };
        let text = match settings.is_resumed.then(|| std::fs::read(&settings.path)) {
            None => Vec::new(),
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => Vec::new(),
            Some(read) => {
                read.with_context(|| format!("cannot resume from {}", settings.path.display()))?
            }
        };
        // What a damaged line told of is only done again.
        for line in text
            .split(|&byte| byte == b'\n')
            .flat_map(serde_json::from_slice)
        {
            state.earlier.take_in(line);
        }
        Ok(state)
    }

    /// Fails if a library or a Python file of the trial is not the one that the state is for.
    pub fn check_files(&mut self, trace: &Trace, scenario: &Scenario) -> Result<()> {
        for module in &trace.loaded {
            self.check_file(&module.label, || module.version())?;
        }
        let folder = Path::new(scenario.directory.as_deref().unwrap_or_default());
        for script in &trace.scripts {
            // A package's files have names that lead nowhere.
            let text = || std::fs::read(folder.join(script)).unwrap_or_default();
            self.check_file(script, || hash_in_hex(text()))?;
        }
        Ok(())
    }

    fn check_file(&mut self, path: &str, version: impl Fn() -> String) -> Result<()> {
        if !self.checked.insert(path.into()) {
            return Ok(());
        }
        let (path, version) = (path.to_owned(), version());
        let known = self.earlier.versions.get(&path);
        ensure!(
            known.is_none_or(|known| *known == version) || self.earlier.orders.is_empty(),
            "cannot resume: {path} is another build or version than the one that was searched; hunt without --resume"
        );
        self.unwritten.push(StateLine::File { path, version });
        Ok(())
    }

    pub fn begin_anew(&mut self) {
        self.unwritten.push(StateLine::Anew);
    }

    pub fn add(&mut self, orders: Vec<(u64, Extent)>, is_from_copy: bool) -> Result<()> {
        let line = |(order, extent)| match is_from_copy {
            true => StateLine::OrderInCopy(order, extent),
            false => StateLine::Order(order, extent),
        };
        self.unwritten.extend(orders.into_iter().map(line));
        if self.opened.elapsed() < WORTH_KEEPING && self.earlier.orders.is_empty() {
            return Ok(());
        }
        self.write()
            .with_context(|| format!("cannot write {}", self.settings.path.display()))
    }

    fn write(&mut self) -> Result<()> {
        let path = &self.settings.path;
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                std::fs::create_dir_all(path.parent().context("it has no folder")?)?;
                let goes_on = self.settings.is_resumed;
                let file = File::options()
                    .create(true)
                    .write(true)
                    .append(goes_on)
                    .truncate(!goes_on)
                    .open(path)?;
                self.file.insert(file)
            }
        };
        for line in self.unwritten.drain(..) {
            // The line before may have been cut short.
            file.write_all(format!("\n{}", serde_json::to_string(&line)?).as_bytes())?;
        }
        Ok(())
    }

    pub fn note(&self) -> Option<Note> {
        let orders = self.earlier.orders.len();
        self.settings.is_resumed.then_some(Note::Resumed { orders })
    }

    /// A file that is left behind only takes up room.
    pub fn close(self, has_work_left: bool) {
        if !has_work_left && std::fs::remove_file(&self.settings.path).is_ok() {
            // That fails if the folder has anything else in it.
            let _ = self.settings.path.parent().map(std::fs::remove_dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One that writes at once.
    fn resumed(folder: &Path) -> State {
        let settings = StateFile {
            path: folder.join("state"),
            is_resumed: true,
        };
        let mut state = State::open(&settings).unwrap();
        state.opened -= WORTH_KEEPING;
        state
    }

    #[test]
    fn orders_from_copies_count_until_the_search_begins_anew() {
        let folder = tempfile::tempdir().unwrap();
        resumed(folder.path())
            .add(vec![(1, Extent::Explored)], true)
            .unwrap();
        let mut second = resumed(folder.path());
        assert!(second.earlier.rests_on_copies && !second.earlier.has_begun_anew);
        second.begin_anew();
        second.add(vec![(2, Extent::Settled)], false).unwrap();
        let earlier = resumed(folder.path()).earlier;
        assert!(!earlier.rests_on_copies && earlier.has_begun_anew);
        assert_eq!(earlier.orders, [(2, Extent::Settled)].into());
    }

    #[test]
    fn a_python_file_must_not_have_changed() {
        let folder = tempfile::tempdir().unwrap();
        let script = folder.path().join("app.py");
        let trace = Trace {
            scripts: [script.display().to_string()].into(),
            ..Trace::default()
        };
        let hunt = |text: &str| {
            std::fs::write(&script, text).unwrap();
            let mut state = resumed(folder.path());
            state.check_files(&trace, &Scenario::default())?;
            state.add(vec![(1, Extent::Explored)], false)
        };
        assert!(hunt("one").is_ok() && hunt("one").is_ok());
        assert!(hunt("two").unwrap_err().to_string().contains("app.py"));
    }
}
