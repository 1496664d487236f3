//! Runs a trial under `LD_DEBUG`, and reads what the loader says of it. That needs no ptrace.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Job, Outcome, Runner};
use crate::scenario::{Scenario, Schedule};

/// Of one run, in all its processes. Paths have their links resolved.
#[derive(Default)]
pub struct LoaderLog {
    pub suppliers: BTreeMap<String, BTreeSet<PathBuf>>,
    /// The file found for each name that was searched for.
    pub dependencies: BTreeMap<String, Option<PathBuf>>,
    pub constructors: Vec<PathBuf>,
    real_paths: BTreeMap<String, PathBuf>,
    last_tried: Option<String>,
}

impl LoaderLog {
    /// Leaves the runner with `scenario`. `topics` are those of `LD_DEBUG`.
    pub fn of(
        runner: &mut Runner,
        scenario: &Scenario,
        schedule: &Schedule,
        topics: &str,
    ) -> Result<(Self, Outcome)> {
        let folder = tempfile::tempdir().context("cannot create a folder for the loader's log")?;
        let mut logged = scenario.clone();
        let output = folder.path().join("log").display().to_string();
        logged.env.insert("LD_DEBUG".into(), topics.into());
        logged.env.insert("LD_DEBUG_OUTPUT".into(), output);
        runner.switch_to(&logged)?;
        let outcome = runner.run_despite_failure(Job::new(schedule))?;
        runner.switch_to(scenario)?;

        let mut files = BTreeSet::new();
        for entry in std::fs::read_dir(folder.path())? {
            files.insert(entry?.path());
        }
        let mut log = Self::default();
        for file in files {
            for line in BufReader::new(File::open(file)?).split(b'\n') {
                log.read(&String::from_utf8_lossy(&line?));
            }
        }
        Ok((log, outcome))
    }

    fn read(&mut self, line: &str) {
        let text = line.split_once('\t').map_or("", |(_, text)| text.trim());
        if let Some(supplier) = between(text, "] to ", " [")
            && let Some(symbol) = between(text, " symbol `", "'")
        {
            let supplier = self.real_path(supplier);
            self.suppliers
                .entry(symbol.into())
                .or_default()
                .insert(supplier);
        } else if let Some(name) = between(text, "find library=", " [") {
            self.dependencies.entry(name.into()).or_default();
        } else if let Some(path) = text.strip_prefix("trying file=") {
            self.last_tried = Some(path.to_owned());
        } else if text.ends_with("generating link map")
            && let Some(name) = between(text, "file=", " [")
            && self.dependencies.contains_key(name)
        {
            let found = self.last_tried.take().map(|path| self.real_path(&path));
            self.dependencies.insert(name.into(), found);
        } else if let Some(path) = text.strip_prefix("calling init: ") {
            let path = self.real_path(path);
            self.constructors.push(path);
        }
    }

    fn real_path(&mut self, path: &str) -> PathBuf {
        let resolve = || Path::new(path).canonicalize().unwrap_or(path.into());
        self.real_paths
            .entry(path.into())
            .or_insert_with(resolve)
            .clone()
    }

    /// The file behind a library as the user named it.
    pub fn file_of(&self, library: &str) -> Option<PathBuf> {
        if library.contains('/') {
            Path::new(library).canonicalize().ok()
        } else {
            self.dependencies.get(library).cloned()?
        }
    }

    pub fn has_loaded(&self, library: &str) -> bool {
        let file = self.file_of(library);
        file.is_some_and(|file| self.constructors.contains(&file))
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}
