//! The options that say what to run, and how they become one validated [`Scenario`].

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;
use regtest_fwd::OpenMode;

use super::call;
use super::stack::StackChoice;
use crate::elf::Elf;
use crate::environment::preloads;
use crate::scenario::{
    BuiltinFault, During, Group, Library, MAX_CYCLES, MAX_THREADS, Scenario, Step, locate, stacks,
};

#[derive(Debug, Args)]
pub struct TargetOptions {
    /// How many threads make the calls [default: 4]
    #[arg(value_name = "N", allow_negative_numbers = true, value_parser = thread_count)]
    threads: Option<usize>,

    /// Which runtimes to call [default: auto]
    #[arg(long, help_heading = "Target", conflicts_with_all = ["call", "scenario"])]
    pub(super) stack: Option<StackChoice>,
    /// Use this file for a role: hip, hsa, roctx, register, cuda, nvtx, cudart or cupti.
    /// Without --stack, only the named roles run
    #[arg(
        long,
        value_name = "ROLE=PATH",
        help_heading = "Target",
        conflicts_with = "call"
    )]
    #[arg(value_parser = pair)]
    pub(super) lib: Vec<(String, String)>,
    /// Call just these roles of the stack; cudart and cupti run only if they are named
    #[arg(
        long,
        value_name = "ROLE,...",
        value_delimiter = ',',
        help_heading = "Target",
        conflicts_with = "call"
    )]
    pub(super) only: Vec<String>,
    /// Have each thread call this C function. EXPECTED is 0 by default, or a list, `any`, `nonzero`, or `same` for
    /// every thread. Unless it returns an int, put ->pointer, ->int64 or ->void before the =
    #[arg(
        long,
        value_name = "LIB:SYMBOL(ARGS)=EXPECTED",
        help_heading = "Target",
        conflicts_with = "scenario"
    )]
    #[arg(value_parser = call::parse)]
    call: Vec<Step>,
    /// Call this once after all threads have finished. EXPECTED may also be `serial`: what it gives
    /// when the same threads run one after another
    #[arg(
        long,
        value_name = "LIB:SYMBOL(ARGS)=EXPECTED",
        help_heading = "Target"
    )]
    #[arg(value_parser = call::parse)]
    check: Vec<Step>,
    /// Read the call test from a TOML file, which can run any code, like a script
    #[arg(long, value_name = "FILE", help_heading = "Target")]
    pub scenario: Option<PathBuf>,
    /// Switch on a known fault; implies --stack builtin
    #[arg(
        long,
        value_name = "NAME",
        help_heading = "Target",
        conflicts_with = "call"
    )]
    pub(super) fault: Option<BuiltinFault>,
    /// Print the scenario in force as TOML, and run nothing
    #[arg(long, help_heading = "Target")]
    pub print_scenario: bool,

    /// Your profiler tool; it is an error if it never loads
    #[arg(long, value_name = "LIB", help_heading = "Process")]
    tool: Vec<String>,
    /// Add a library, or a list such as a:b, to LD_PRELOAD; for `orders`, the libraries to permute
    #[arg(long, value_name = "LIB", help_heading = "Process")]
    preload: Vec<String>,
    /// Set a variable
    #[arg(long, value_name = "K=V", help_heading = "Process", value_parser = pair)]
    pub(super) env: Vec<(String, String)>,
    /// How to open the libraries: local or global, then optionally ,now or ,lazy
    #[arg(long, value_name = "MODE", help_heading = "Process")]
    open_mode: Option<OpenMode>,
    /// What thread-0 does while the others make their calls
    #[arg(long, help_heading = "Process")]
    during: Vec<During>,
    /// Make the calls K times, and shut down, close and reopen the libraries in between
    #[arg(long, value_name = "K", help_heading = "Process")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_CYCLES)))]
    reload: Option<u32>,
    /// Call it a hang after this long without progress [default: 30s]
    #[arg(long, value_name = "TIME", help_heading = "Process")]
    #[arg(value_parser = crate::scenario::parse_duration)]
    timeout: Option<Duration>,
    /// Run this shell command after each trial, which fails unless it exits 0. Both have a folder
    /// to themselves in $REGTEST_TRIAL_DIR
    #[arg(long, value_name = "SHELL", help_heading = "Process")]
    check_command: Vec<String>,
    /// The command is a server: run this shell command beside it, and when that ends, send the server
    /// SIGTERM. A trial fails unless both end well
    #[arg(long, value_name = "SHELL", help_heading = "Process")]
    client: Vec<String>,
    /// Give each trial of a command empty caches for compiled kernels, as of Triton, CuPy and MIOpen
    #[arg(long, help_heading = "Process")]
    empty_caches: bool,
    /// Run without the probe, which witnesses registrations and calls
    #[arg(long, help_heading = "Process")]
    no_probe: bool,
}

fn thread_count(text: &str) -> Result<usize> {
    match text.parse() {
        Ok(count @ 1..=MAX_THREADS) => Ok(count),
        _ => bail!(
            "give a thread count from 1 to {MAX_THREADS}, \
             or start with a command: hunt, replay, orders, doctor, audit, export, merge"
        ),
    }
}

pub fn pair(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("an = is missing")?;
    Ok((name.into(), value.into()))
}

impl TargetOptions {
    /// `command`, if there is one, runs in place of a call test.
    pub fn scenario(&self, command: &[String]) -> Result<Scenario> {
        ensure!(
            self.during.iter().all_equal(),
            "thread-0 can do only one thing while the others make their calls; run once for each --during"
        );
        ensure!(
            self.tool.iter().all_equal(),
            "a run takes one --tool; run once for each, or name the others with --env"
        );
        ensure!(
            self.check_command.iter().all_equal(),
            "a run takes one --check-command; join several with &&"
        );
        ensure!(
            self.client.iter().all_equal(),
            "a run takes one --client; start several from one script"
        );
        let mut scenario = match &self.scenario {
            _ if !command.is_empty() => self.command_scenario(command)?,
            Some(file) => self.file_scenario(file)?,
            None if self.call.is_empty() => self.stack_scenario()?,
            None => self.call_scenario()?,
        };
        for check in &self.check {
            let check = with_library(&mut scenario, check)?;
            scenario.checks.push(check);
        }
        scenario.threads = self.threads.unwrap_or(scenario.threads);
        scenario.timeout = self.timeout.unwrap_or(scenario.timeout);
        scenario.probe &= !self.no_probe;
        scenario.empty_caches |= self.empty_caches;
        scenario.fault = self.fault.or(scenario.fault);
        scenario.during = self.during.first().copied().or(scenario.during);
        if self.is_stack() && scenario.during == Some(During::Constructor) {
            stacks::add_fat_binary_call(&mut scenario);
        }
        scenario.reload = self.reload.or(scenario.reload);
        if let Some(tool) = self.tool.first() {
            scenario.tool = Some(locate_here(tool)?);
        }
        if let Some(check) = self.check_command.first() {
            scenario.check_command = Some(check.clone());
        }
        if let Some(client) = self.client.first() {
            scenario.client = Some(client.clone());
        }
        scenario.env.extend(self.env.clone());
        for library in self.preloads() {
            scenario.preload.push(locate_here(&library)?);
        }
        for library in &mut scenario.libraries {
            library.open = self.open_mode.or(library.open);
        }
        scenario.validate()?;
        check_files(&scenario)?;
        Ok(scenario)
    }

    /// The libraries of `--preload` as typed. What is not one file may be a pasted `LD_PRELOAD`.
    pub fn preloads(&self) -> Vec<String> {
        let mut libraries = Vec::new();
        for text in &self.preload {
            let list = text.strip_prefix("LD_PRELOAD=").unwrap_or(text);
            let mut entries = preloads(list).peekable();
            if entries.peek().is_none() || Path::new(text).exists() {
                libraries.push(text.clone());
            } else {
                libraries.extend(entries.map(String::from));
            }
        }
        libraries
    }

    /// Whether the calls are those that regtest knows for each role.
    pub fn is_stack(&self) -> bool {
        self.scenario.is_none() && self.call.is_empty()
    }

    /// Whether the options leave it to the machine which stack runs.
    pub(super) fn detects_stack(&self) -> bool {
        let is_stack = self.is_stack() && self.fault.is_none();
        match self.stack {
            Some(stack) => is_stack && stack == StackChoice::Auto,
            None => is_stack && self.lib.is_empty(),
        }
    }

    fn command_scenario(&self, command: &[String]) -> Result<Scenario> {
        const NOT_BOTH: &str = "give either libraries to call or a command after --, not both";
        let names_libraries = self.stack.is_some()
            || self.fault.is_some()
            || self.open_mode.is_some()
            || !self.lib.is_empty()
            || !self.call.is_empty()
            || !self.only.is_empty()
            || !self.check.is_empty();
        ensure!(!names_libraries, NOT_BOTH);
        let mut scenario = match &self.scenario {
            Some(file) => self.file_scenario(file)?,
            None => Scenario {
                name: "command".into(),
                threads: 1,
                ..Scenario::default()
            },
        };
        ensure!(scenario.groups.is_empty(), NOT_BOTH);
        set_command(&mut scenario, command)?;
        Ok(scenario)
    }

    fn file_scenario(&self, file: &Path) -> Result<Scenario> {
        let mut scenario = Scenario {
            replay: None,
            ..Scenario::read(file)?
        };
        for (name, path) in &self.lib {
            redirect(&mut scenario, name, path)?;
        }
        for name in &self.only {
            ensure!(
                scenario.steps().any(|step| step.library == *name),
                "no step of {} uses a library called `{name}`",
                file.display()
            );
        }
        if !self.only.is_empty() {
            let is_wanted = |step: &Step| self.only.contains(&step.library);
            scenario
                .groups
                .retain(|group| group.steps.iter().any(is_wanted));
        }
        Ok(scenario)
    }

    fn call_scenario(&self) -> Result<Scenario> {
        let mut scenario = Scenario::default();
        for step in &self.call {
            let step = with_library(&mut scenario, step)?;
            scenario.groups.push(Group {
                steps: vec![step],
                ..Group::default()
            });
        }
        Ok(scenario)
    }
}

/// The step with its library's name in place of the path as typed. A new library is added.
fn with_library(scenario: &mut Scenario, step: &Step) -> Result<Step> {
    let path = Some(locate_here(&step.library)?);
    let mut libraries = scenario.libraries.iter();
    let known = libraries.find(|library| {
        library.path == path || library.name == step.library && library.path.is_none()
    });
    let library = match known {
        Some(known) => known.name.clone(),
        None => scenario.add_library(Library {
            path,
            ..Library::default()
        }),
    };
    Ok(Step {
        library,
        ..step.clone()
    })
}

/// A command from the command line runs in the current folder, whatever a file says.
pub(super) fn set_command(scenario: &mut Scenario, command: &[String]) -> Result<()> {
    scenario.command = command.into();
    scenario.directory = Some(locate_here("./")?);
    Ok(())
}

/// Makes the library called `name` come from `path`.
pub(super) fn redirect(scenario: &mut Scenario, name: &str, path: &str) -> Result<()> {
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
    library.path = Some(locate_here(path)?);
    library.builtin = false;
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
    for path in paths {
        if path.contains('/') {
            Elf::open(Path::new(path))?;
        }
    }
    Ok(())
}

pub(super) fn locate_here(path: &str) -> Result<String> {
    locate(path, Path::new("."))
}
