//! The options that aim a replay file at another build, and what becomes of the caller's variables.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;

use super::target::{pair, redirect, set_command};
use crate::elf::{Elf, Module, file_name, stem_of};
use crate::environment::variable;
use crate::note::Note;
use crate::scenario::{Hold, Scenario, Subject};

/// These say where a build is, and the caller knows that better than the file.
const SEARCH_PATHS: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH"];
const INSTALLS: [&str; 3] = ["ROCM_PATH", "CUDA_PATH", "CUDA_HOME"];

#[derive(Debug, Args)]
pub struct Aim {
    /// Take a library from another path. NAME is its role, its name in the file, or that of a library with a hold
    #[arg(long, value_name = "NAME=PATH", value_parser = pair)]
    lib: Vec<(String, String)>,
    /// Set a variable, in place of the file's value
    #[arg(long, value_name = "K=V", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Run this in the current folder, in place of the file's command
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Default)]
pub struct Aimed {
    pub notes: Vec<Note>,
    /// The libraries that the loader is to take, each with the name of the one that it replaces.
    replacements: Vec<(String, PathBuf)>,
}

impl Aim {
    pub fn apply(&self, scenario: &mut Scenario, holds: &[Hold]) -> Result<Aimed> {
        if !self.command.is_empty() {
            ensure!(
                scenario.subject() != Subject::CallTest,
                "the file calls libraries, and has no command to replace; use --lib NAME=PATH"
            );
            set_command(scenario, &self.command)?;
        }
        let mut aimed = Aimed {
            notes: self.merge_callers_variables(scenario),
            ..Aimed::default()
        };
        scenario.env.extend(self.env.clone());
        for (name, path) in &self.lib {
            let Err(unknown) = redirect(scenario, name, path) else {
                continue;
            };
            let held = || {
                holds
                    .iter()
                    .filter(|hold| !hold.build_id.is_empty())
                    .map(|hold| &hold.file)
            };
            let Some(file) = held().find(|file| stem_of(file) == stem_of(name)) else {
                let names = held().unique().join(", ");
                ensure!(
                    scenario.subject() == Subject::CallTest,
                    "the file has no hold in `{name}`; it has holds in: {names}"
                );
                return Err(unknown);
            };
            let path = std::path::absolute(path)?;
            put_in_place(scenario, file, &path)?;
            aimed.replacements.push((file.clone(), path));
        }
        Ok(aimed)
    }

    /// Where the caller and the file both set a variable, it is said which has won.
    fn merge_callers_variables(&self, scenario: &mut Scenario) -> Vec<Note> {
        let (mut notes, mut set_aside) = (Vec::new(), Vec::new());
        let program = scenario
            .command
            .first()
            .filter(|program| !program.contains('/'));
        for (name, value) in &mut scenario.env {
            let is_given = self.env.iter().any(|(given, _)| given == name);
            let Some(own) = variable(name).filter(|own| own != value && !is_given) else {
                continue;
            };
            let recorded = value.clone();
            if SEARCH_PATHS.contains(&&**name) {
                *value = own.split(':').chain(recorded.split(':')).unique().join(":");
            } else if INSTALLS.contains(&&**name) {
                *value = own;
            } else {
                set_aside.push(name.clone());
                continue;
            }
            // No two machines have the same PATH.
            let is_same_program = program.is_none_or(|program| {
                find_program(program, value) == find_program(program, &recorded)
            });
            if name != "PATH" || !is_same_program {
                notes.push(Note::CallersVariable {
                    name: name.clone(),
                    recorded,
                });
            }
        }
        notes.extend(
            (!set_aside.is_empty()).then_some(Note::VariablesSetAside { names: set_aside }),
        );
        notes
    }
}

fn find_program(program: &str, search_path: &str) -> Option<PathBuf> {
    std::env::split_paths(search_path).find_map(|folder| folder.join(program).canonicalize().ok())
}

/// Has `path` taken for `file`, which the scenario does not open itself.
fn put_in_place(scenario: &mut Scenario, file: &str, path: &Path) -> Result<()> {
    let text = path.to_str().context("a path is not UTF-8")?.to_owned();
    if let Some(program) = scenario
        .command
        .first_mut()
        .filter(|program| file_name(program) == file)
    {
        *program = text;
        return Ok(());
    }
    Elf::open(path)?;
    if stem_of(&file_name(path)) != stem_of(file) {
        // The loader then takes it for its soname.
        scenario.preload.push(text);
        return Ok(());
    }
    let folder = path.parent().unwrap_or(path).display().to_string();
    let others = scenario
        .variable("LD_LIBRARY_PATH")
        .map(|list| list.to_string_lossy().into_owned());
    let list = [folder].into_iter().chain(others).join(":");
    scenario.env.insert("LD_LIBRARY_PATH".into(), list);
    Ok(())
}

impl Aimed {
    /// Fails if a trial has run another copy of a library than `--lib` named.
    pub fn check_loads(&self, modules: &[&Module]) -> Result<()> {
        for (file, path) in &self.replacements {
            let wanted = path.canonicalize()?;
            let other = modules
                .iter()
                .find(|module| module.stem() == stem_of(file) && module.elf.path != wanted);
            if let Some(other) = other {
                bail!(
                    "--lib names {}, but the run has loaded {}, by its path or through an RPATH; \
                     give a command that loads the new one after --, or try --env LD_PRELOAD={0}",
                    path.display(),
                    other.label
                );
            }
        }
        Ok(())
    }

    /// What is said of a variable of the caller's that has gone before the file's, if one has.
    pub fn callers_variable(&self) -> Option<&Note> {
        self.notes
            .iter()
            .find(|note| matches!(note, Note::CallersVariable { .. }))
    }
}
