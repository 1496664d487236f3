//! Finds what differs between a failing order and the nearest passing one, in the loader's own log.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::rules::differences;
use super::{Lab, Order, Rule};
use crate::elf::demangle;
use crate::report::Cause;
use crate::supervise::Job;

/// What `LD_DEBUG` told of one run, in all its processes. Paths have their links resolved.
#[derive(Default)]
struct Log {
    suppliers: BTreeMap<String, BTreeSet<PathBuf>>,
    /// The file found for each name that was searched for.
    dependencies: BTreeMap<String, Option<PathBuf>>,
    constructors: Vec<PathBuf>,
}

impl Log {
    fn of(lab: &Lab, order: &Order, topics: &str) -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot create a folder for the loader's log")?;
        let mut scenario = lab.setup.scenario_for(order, lab.via);
        scenario.env.extend([
            ("LD_DEBUG".into(), topics.into()),
            (
                "LD_DEBUG_OUTPUT".into(),
                folder.path().join("log").display().to_string(),
            ),
        ]);
        let mut runner = lab.runner()?;
        runner.switch_to(&scenario)?;
        // How it ends is known already.
        let _ = runner.run(Job::new(&lab.setup.schedule()));

        let mut log = Self::default();
        for file in std::fs::read_dir(folder.path())?
            .map_ok(|entry| entry.path())
            .collect::<Result<BTreeSet<PathBuf>, _>>()?
        {
            log.read(
                BufReader::new(File::open(file)?)
                    .split(b'\n')
                    .map_while(Result::ok)
                    .map(|line| String::from_utf8_lossy(&line).into_owned()),
            );
        }
        Ok(log)
    }

    fn read(&mut self, lines: impl Iterator<Item = String>) {
        let mut real_paths: BTreeMap<String, PathBuf> = BTreeMap::new();
        let mut real = |path: &str| {
            real_paths
                .entry(path.into())
                .or_insert_with(|| Path::new(path).canonicalize().unwrap_or(path.into()))
                .clone()
        };
        let mut last_tried = None;
        for line in lines {
            let text = line.split_once('\t').map_or("", |(_, text)| text.trim());
            if let Some((supplier, symbol)) =
                between(text, "] to ", " [").zip(between(text, " symbol `", "'"))
            {
                self.suppliers
                    .entry(symbol.into())
                    .or_default()
                    .insert(real(supplier));
            } else if let Some(name) = between(text, "find library=", " [") {
                self.dependencies.entry(name.into()).or_default();
            } else if let Some(path) = text.strip_prefix("trying file=") {
                last_tried = Some(path.to_owned());
            } else if let Some(name) =
                between(text, "file=", " [").filter(|_| text.ends_with("generating link map"))
            {
                self.dependencies
                    .entry(name.into())
                    .and_modify(|found| *found = last_tried.take().map(|path| real(&path)));
            } else if let Some(path) = text.strip_prefix("calling init: ") {
                self.constructors.push(real(path));
            }
        }
    }

    /// The file behind a library as the user named it.
    fn file_of(&self, library: &str) -> Option<PathBuf> {
        if library.contains('/') {
            Path::new(library).canonicalize().ok()
        } else {
            self.dependencies.get(library).cloned()?
        }
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// The loader never sees a static program's `LD_PRELOAD`, so every order of one would pass.
pub fn check_preloads_reach_command(lab: &Lab, order: &Order) -> Result<()> {
    let log = Log::of(lab, order, "libs")?;
    ensure!(
        !log.dependencies.is_empty(),
        "the command did not load the libraries: it is linked statically, or runs with other privileges"
    );
    Ok(())
}

pub fn causes(lab: &Lab, rule: &Rule) -> Result<Vec<Cause>> {
    let (passing, failing): (Vec<_>, Vec<_>) =
        lab.tallies().partition(|(_, tally)| tally.failures == 0);
    let pairs = failing
        .iter()
        .filter(|(order, _)| rule.holds(order))
        .take(32)
        .cartesian_product(&passing);
    let Some(((failing, _), (passing, _))) =
        pairs.min_by_key(|((failing, _), (passing, _))| differences(failing, passing).len())
    else {
        return Ok(Vec::new());
    };
    let (bad, good) = (
        Log::of(lab, failing, "files,libs,bindings")?,
        Log::of(lab, passing, "files,libs,bindings")?,
    );
    let suspects: Vec<PathBuf> = rule
        .libraries()
        .into_iter()
        .filter_map(|index| good.file_of(&lab.setup.libraries[index]))
        .collect();
    let text = |path: &PathBuf| path.display().to_string();

    let dependencies = bad.dependencies.iter().filter_map(|(name, found)| {
        let other = good
            .dependencies
            .get(name)?
            .as_ref()
            .filter(|&other| Some(other) != found.as_ref())?;
        Some(Cause::Dependency {
            name: name.clone(),
            failing: found.as_ref().map(text),
            passing: text(other),
        })
    });
    // A run that dies early binds less, so only a supplier that is replaced by another counts.
    let symbols = bad.suppliers.iter().filter_map(|(name, suppliers)| {
        let others = good.suppliers.get(name)?;
        let (failing, passing) = (
            suppliers.difference(others).next()?,
            others.difference(suppliers).next()?,
        );
        let cause = Cause::Symbol {
            name: demangle(name),
            failing: text(failing),
            passing: text(passing),
        };
        (suspects.contains(failing) || suspects.contains(passing))
            .then_some((name.starts_with('_'), cause))
    });
    let constructor = bad
        .constructors
        .last()
        .filter(|last| suspects.contains(last))
        .and_then(|last| {
            let mut earlier = good.constructors.iter().take_while(|&path| path != last);
            let missed =
                earlier.find(|path| suspects.contains(path) && !bad.constructors.contains(path))?;
            Some(Cause::Constructor {
                of: text(last),
                ran_before: text(missed),
            })
        });
    // C++ libraries share many weak symbols, which are rarely the cause; plain names go first.
    Ok(constructor
        .into_iter()
        .chain(dependencies)
        .chain(
            symbols
                .sorted_by_key(|&(is_mangled, _)| is_mangled)
                .map(|(_, cause)| cause),
        )
        .collect())
}
