//! The options that say what to race, and how they become one validated [`Scenario`].

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, ValueEnum};
use itertools::Itertools;
use regtest_fwd::{OpenMode, Role, Search};

use super::call;
use crate::elf::Elf;
use crate::scenario::{
    During, Fault, Group, Library, MAX_RACES, MAX_THREADS, Scenario, Step, locate, stacks,
};

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Stack {
    /// ROCm if it is installed, else CUDA, else the built-in stack
    Auto,
    Rocm,
    Cuda,
    /// Stand-ins for HIP, HSA, ROCTx and rocprofiler-register
    Builtin,
}

#[derive(Debug, Args)]
pub struct Target {
    /// How many threads race [default: 4]
    #[arg(value_name = "N", allow_negative_numbers = true, value_parser = thread_count)]
    threads: Option<usize>,

    /// Which runtimes to race [default: auto]
    #[arg(long, help_heading = "Target", conflicts_with_all = ["call", "scenario"])]
    stack: Option<Stack>,
    /// Use this file for a role: hip, hsa, roctx, register, cuda or nvtx. Without --stack, only the named roles run
    #[arg(long, value_name = "ROLE=PATH", help_heading = "Target", conflicts_with = "call", value_parser = pair)]
    lib: Vec<(String, String)>,
    /// Race just these roles of the stack
    #[arg(
        long,
        value_name = "ROLE,...",
        value_delimiter = ',',
        help_heading = "Target",
        conflicts_with = "call"
    )]
    only: Vec<String>,
    /// Race any C function that returns an int. EXPECTED is 0 by default, and may be a list or `any`
    #[arg(long, value_name = "LIB:SYMBOL(ARGS)=EXPECTED", help_heading = "Target", conflicts_with = "scenario", value_parser = call::parse)]
    call: Vec<Step>,
    /// Read the race from a TOML file, which can run any code, like a script
    #[arg(long, value_name = "FILE", help_heading = "Target")]
    scenario: Option<PathBuf>,
    /// Switch on a known fault; implies --stack builtin
    #[arg(
        long,
        value_name = "NAME",
        help_heading = "Target",
        conflicts_with = "call"
    )]
    fault: Option<Fault>,
    /// Print the scenario in force as TOML, and run nothing
    #[arg(long, help_heading = "Target")]
    pub print_scenario: bool,

    /// Your profiler tool; it is an error if it never loads
    #[arg(long, value_name = "LIB", help_heading = "Process")]
    tool: Option<String>,
    /// Add a library to LD_PRELOAD; for `orders`, one of the libraries to permute
    #[arg(long, value_name = "LIB", help_heading = "Process")]
    pub preload: Vec<String>,
    /// Set a variable
    #[arg(long, value_name = "K=V", help_heading = "Process", value_parser = pair)]
    env: Vec<(String, String)>,
    /// How to open the libraries: local or global, then optionally ,now or ,lazy
    #[arg(long, value_name = "MODE", help_heading = "Process")]
    open_mode: Option<OpenMode>,
    /// What thread-0 does while the others race
    #[arg(long, help_heading = "Process")]
    during: Option<During>,
    /// Run K races, and shut down, close and reopen the libraries in between
    #[arg(long, value_name = "K", help_heading = "Process", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_RACES)))]
    reload: Option<u32>,
    /// Call it a hang after this long without progress [default: 30s]
    #[arg(long, value_name = "TIME", help_heading = "Process", value_parser = crate::scenario::parse_duration)]
    timeout: Option<Duration>,
    /// Run without the probe, which witnesses registrations and calls
    #[arg(long, help_heading = "Process")]
    no_probe: bool,
}

fn thread_count(text: &str) -> Result<usize> {
    let count = text
        .parse()
        .ok()
        .filter(|count| (1..=MAX_THREADS).contains(count));
    count.with_context(|| {
        format!("give a thread count from 1 to {MAX_THREADS}, or start with a command: hunt, replay, orders, doctor")
    })
}

pub fn pair(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("an = is missing")?;
    Ok((name.into(), value.into()))
}

impl Target {
    /// `command`, if there is one, runs in place of a race.
    pub fn scenario(&self, command: &[String]) -> Result<Scenario> {
        let mut scenario = match &self.scenario {
            _ if !command.is_empty() => self.command_scenario(command)?,
            Some(file) => self.file_scenario(file)?,
            None if self.call.is_empty() => self.stack_scenario()?,
            None => self.call_scenario()?,
        };
        scenario.threads = self.threads.unwrap_or(scenario.threads);
        scenario.timeout = self.timeout.unwrap_or(scenario.timeout);
        scenario.probe &= !self.no_probe;
        scenario.fault = self.fault.or(scenario.fault);
        scenario.during = self.during.or(scenario.during);
        scenario.reload = self.reload.or(scenario.reload);
        scenario.tool = self
            .tool
            .as_deref()
            .map(here)
            .transpose()?
            .or(scenario.tool);
        scenario.env.extend(self.env.clone());
        for library in &self.preload {
            scenario.preload.push(here(library)?);
        }
        for library in &mut scenario.libraries {
            library.open = self.open_mode.or(library.open);
        }
        scenario.validate()?;
        check_files(&scenario)?;
        Ok(scenario)
    }

    fn command_scenario(&self, command: &[String]) -> Result<Scenario> {
        let races = self.stack.is_some()
            || self.scenario.is_some()
            || self.fault.is_some()
            || self.open_mode.is_some();
        ensure!(
            !races && self.lib.is_empty() && self.call.is_empty() && self.only.is_empty(),
            "give either a target to race or a command after --, not both"
        );
        Ok(Scenario {
            name: "command".into(),
            command: command.into(),
            directory: Some(here("./")?),
            threads: 1,
            ..Scenario::default()
        })
    }

    fn file_scenario(&self, file: &Path) -> Result<Scenario> {
        let mut scenario = Scenario {
            replay: None,
            ..Scenario::read(file)?
        };
        for (name, path) in &self.lib {
            redirect(&mut scenario, name, path)?;
        }
        if let Some(unknown) = self
            .only
            .iter()
            .find(|&name| scenario.steps().all(|step| step.library != *name))
        {
            bail!(
                "no step of {} uses a library called `{unknown}`",
                file.display()
            );
        }
        scenario.groups.retain(|group| {
            self.only.is_empty()
                || group
                    .steps
                    .iter()
                    .any(|step| self.only.contains(&step.library))
        });
        Ok(scenario)
    }

    fn call_scenario(&self) -> Result<Scenario> {
        let mut scenario = Scenario::default();
        for step in &self.call {
            let path = Some(here(&step.library)?);
            let known = scenario
                .libraries
                .iter()
                .find(|library| library.path == path)
                .map(|library| library.name.clone());
            let name = known.unwrap_or_else(|| {
                scenario.add_library(Library {
                    path,
                    ..Library::default()
                })
            });
            scenario.groups.push(Group {
                steps: vec![Step {
                    library: name,
                    ..step.clone()
                }],
                ..Group::default()
            });
        }
        Ok(scenario)
    }

    fn stack_scenario(&self) -> Result<Scenario> {
        let role = |name: &String| name.trim().parse::<Role>().map_err(|error| anyhow!(error));
        let given: Vec<(Role, String)> = self
            .lib
            .iter()
            .map(|(name, path)| Ok::<_, anyhow::Error>((role(name)?, here(path)?)))
            .try_collect()?;
        let only: Vec<Role> = self.only.iter().map(role).try_collect()?;
        if let Some(twice) = given.iter().map(|(role, _)| role).duplicates().next() {
            bail!("--lib names two files for {twice}");
        }
        let named: Vec<Role> = given.iter().map(|&(role, _)| role).collect();
        let stack = match (self.stack, self.fault) {
            (Some(Stack::Rocm | Stack::Cuda), Some(_)) => {
                bail!("--fault is a fault of the built-in stack, and needs --stack builtin")
            }
            (_, Some(_)) => Some(Stack::Builtin),
            (None, _) if !given.is_empty() => None,
            (None | Some(Stack::Auto), _) => Some(self.detect(&named, &only)),
            (stack, _) => stack,
        };
        let (name, mut roles) = match stack {
            Some(Stack::Builtin) => (
                "builtin",
                vec![Role::Register, Role::Hip, Role::Hsa, Role::Roctx],
            ),
            Some(Stack::Cuda) => ("cuda", vec![Role::Cuda, Role::Nvtx]),
            Some(_) => ("rocm", vec![Role::Hip, Role::Hsa, Role::Roctx]),
            None if named.iter().all(|role| role.is_rocm()) => ("rocm", vec![]),
            None if named.iter().any(|role| role.is_rocm()) => ("custom", vec![]),
            None => ("cuda", vec![]),
        };
        roles.extend(
            named
                .iter()
                .filter(|role| stack.is_none() || role.is_rocm() == (name != "cuda")),
        );
        if let Some(stranger) = named.iter().chain(&only).find(|role| !roles.contains(role)) {
            bail!(
                "{stranger} is not among the roles in use, which are {}",
                roles.iter().unique().format(", ")
            );
        }
        roles.retain(|role| only.is_empty() || only.contains(role) || *role == Role::Register);
        ensure!(
            roles.iter().any(|&role| role != Role::Register),
            "the register library alone has no first call to race; add --stack builtin"
        );

        let library = |role: Role| {
            let path = given
                .iter()
                .find(|(known, _)| *known == role)
                .map(|(_, path)| path.clone());
            let builtin = path.is_none() && stack == Some(Stack::Builtin);
            Library {
                optional: path.is_none() && !builtin && only.is_empty(),
                builtin,
                path,
                ..stacks::library(role)
            }
        };
        Ok(stacks::scenario(
            name,
            roles.into_iter().unique().map(library).collect(),
        ))
    }

    /// Chooses for `auto` without loading anything, so a stack that is there but broken is chosen too.
    fn detect(&self, named: &[Role], only: &[Role]) -> Stack {
        let variable = |name: &str| {
            self.env
                .iter()
                .rfind(|(key, _)| key == name)
                .map(|(_, value)| value.into())
                .or_else(|| std::env::var_os(name))
        };
        let preloads: Vec<Elf> = self
            .preload
            .iter()
            .filter_map(|path| Elf::open(Path::new(path)).ok())
            .collect();
        let present = |role: &Role| {
            let preloaded = preloads
                .iter()
                .any(|elf| role.first_call_names().any(|name| elf.exports(name)));
            preloaded || Search::with_environment(*role, variable).finds_something()
        };
        match (named.first(), only.first()) {
            (Some(role), _) | (None, Some(role)) if !role.is_rocm() => Stack::Cuda,
            (Some(&role), _) if role != Role::Register => Stack::Rocm,
            _ if [Role::Hip, Role::Hsa, Role::Roctx].iter().any(present) => Stack::Rocm,
            (None, None) if [Role::Cuda, Role::Nvtx].iter().any(present) => Stack::Cuda,
            _ => Stack::Builtin,
        }
    }
}

/// Makes the library called `name` come from `path`.
pub fn redirect(scenario: &mut Scenario, name: &str, path: &str) -> Result<()> {
    let names = scenario
        .libraries
        .iter()
        .map(|library| &library.name)
        .join(", ");
    let library = scenario.libraries.iter_mut().find(|library| {
        library.name == name
            || library.path.as_deref() == Some(name)
            || library.role.is_some_and(|role| role.name() == name)
    });
    let library = library
        .with_context(|| format!("the file has no library called `{name}`; it has {names}"))?;
    (library.path, library.builtin) = (Some(here(path)?), false);
    Ok(())
}

/// Refuses, before anything runs, a file that is missing or no library.
pub fn check_files(scenario: &Scenario) -> Result<()> {
    let paths = scenario
        .libraries
        .iter()
        .filter_map(|library| library.path.as_ref())
        .chain(&scenario.preload)
        .chain(&scenario.tool);
    paths
        .filter(|path| path.contains('/'))
        .try_for_each(|path| Elf::open(Path::new(path)).map(drop))
}

fn here(path: &str) -> Result<String> {
    locate(path, Path::new("."))
}
