//! Keeps what a search has settled in a file, for `--resume`.
//!
//! Lines are only ever added, so a hunt that is killed loses one at most.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::plan::Extent;
use super::settings::StateFile;
use crate::elf::Module;
use crate::note::Note;

/// A hunt that is over sooner leaves no file, since it costs little to repeat.
const WORTH_KEEPING: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StateLine {
    Library { path: String, build_id: String },
    Order(u64, Extent),
}

pub struct State {
    settings: StateFile,
    pub earlier: BTreeMap<u64, Extent>,
    /// By path.
    build_ids: BTreeMap<String, String>,
    unwritten: Vec<StateLine>,
    file: Option<File>,
    opened: Instant,
}

impl State {
    pub fn open(settings: &StateFile) -> Result<Self> {
        let mut state = Self {
            settings: settings.clone(),
            earlier: BTreeMap::new(),
            build_ids: BTreeMap::new(),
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
            match line {
                StateLine::Library { path, build_id } => _ = state.build_ids.insert(path, build_id),
                StateLine::Order(order, extent) => _ = state.earlier.insert(order, extent),
            }
        }
        Ok(state)
    }

    /// Fails if one of the libraries that a trial has loaded is another build than the state is for.
    pub fn add(&mut self, loaded: &[&'static Module], orders: Vec<(u64, Extent)>) -> Result<()> {
        for module in loaded {
            let (path, build_id) = (module.label.clone(), module.build_id().to_owned());
            match self.build_ids.insert(path.clone(), build_id.clone()) {
                None => self.unwritten.push(StateLine::Library { path, build_id }),
                Some(known) => ensure!(
                    known == build_id || self.earlier.is_empty(),
                    "cannot resume: {path} is another build than the one that was searched; hunt without --resume"
                ),
            }
        }
        self.unwritten.extend(
            orders
                .into_iter()
                .map(|(order, extent)| StateLine::Order(order, extent)),
        );
        if self.opened.elapsed() < WORTH_KEEPING && self.earlier.is_empty() {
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
        let orders = self.earlier.len();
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
