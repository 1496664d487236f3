//! The commands. Each turns its options into a report, and the report into an exit status.

mod doctor;
mod hunt;
mod manual;
mod orders;
mod plain;
mod replay;

use std::io::Write;

use anyhow::Result;
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::cli::{Cli, Command, Subject, Target};
use crate::report::{self, Output, Report, Sink, printable, status};
use crate::scenario::{During, Scenario};

pub fn run(cli: Cli) -> Result<i32> {
    match &cli.command {
        None => with_scenario(&cli.race.target, &[], &cli.race.output, |scenario| {
            plain::run(scenario, &cli.race)
        }),
        Some(Command::Hunt(options)) => {
            supervise(&options.subject, |scenario| hunt::run(scenario, options))
        }
        Some(Command::Orders(options)) => {
            supervise(&options.subject, |scenario| orders::run(scenario, options))
        }
        Some(Command::Doctor(subject)) => supervise(subject, doctor::run),
        Some(Command::Completions { shell }) => manual::completions(*shell).map(|()| status::CLEAN),
        Some(Command::Man { folder }) => manual::pages(folder.as_deref()).map(|()| status::CLEAN),
        Some(Command::Replay(options)) => {
            start_logging(&options.output);
            report_on(&options.output, || replay::run(options))
        }
    }
}

fn with_scenario(
    target: &Target,
    command: &[String],
    output: &Output,
    work: impl FnOnce(Scenario) -> Result<i32>,
) -> Result<i32> {
    start_logging(output);
    let scenario = target.scenario(command)?;
    if target.print_scenario {
        report::print(&scenario.to_toml()?).map(|()| status::CLEAN)
    } else {
        work(scenario)
    }
}

fn supervise(subject: &Subject, work: impl FnOnce(&Scenario) -> Result<Report>) -> Result<i32> {
    with_scenario(
        &subject.target,
        &subject.command,
        &subject.output,
        |scenario| report_on(&subject.output, || work(&scenario)),
    )
}

/// For the commands whose trials run in children.
fn report_on(output: &Output, work: impl FnOnce() -> Result<Report>) -> Result<i32> {
    let sink = Sink::open(output)?;
    crate::interrupt::catch()?;
    // SAFETY: no handler is installed. Were it ignored, as a parent may leave it, no child could be waited for.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let report = work()?;
    let status = sink.emit(&report);
    replay::wait_for_debugger(&report);
    status
}

/// The exit status for a command's result. An error is printed.
pub fn status_of(result: Result<i32>) -> i32 {
    result.unwrap_or_else(|error| {
        let message = format!("{error:#}")
            .lines()
            .map(printable)
            .collect::<Vec<String>>()
            .join("\n");
        // With stderr gone too, the status is all that is left to say it with.
        let _ = writeln!(std::io::stderr(), "regtest: error: {message}");
        status::FAILED
    })
}

fn start_logging(output: &Output) {
    let mut logger =
        env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"));
    if output.verbose > 0 {
        logger.filter_level(if output.verbose > 1 {
            log::LevelFilter::Trace
        } else {
            log::LevelFilter::Debug
        });
    }
    logger.init();
}

/// What sets the scenario apart from an ordinary race, for a headline.
fn circumstances(scenario: &Scenario) -> String {
    let during = scenario.during.map(|during| match during {
        During::Constructor => ", thread-0 in a constructor",
        During::Fork => ", thread-0 in a forked child",
        During::Exit => ", thread-0 exiting",
    });
    let fault = scenario
        .fault
        .and_then(|fault| clap::ValueEnum::to_possible_value(&fault))
        .map(|fault| format!(", planted fault {}", fault.get_name()));
    format!(
        "{}{}",
        during.unwrap_or_default(),
        fault.unwrap_or_default()
    )
}

/// A command line that a shell reads back as these very words.
fn shell_words(words: &[String]) -> String {
    shlex::Quoter::new()
        .allow_nul(true)
        .join(words.iter().map(String::as_str))
        .unwrap_or_default()
}

/// How to run regtest again, from any folder.
fn program() -> String {
    let typed = std::env::args_os()
        .next()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    std::env::current_exe()
        .ok()
        .filter(|_| typed.contains('/'))
        .map_or(typed, |path| path.display().to_string())
}
