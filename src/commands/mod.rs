//! The commands. Each turns its options into a report, and the report into an exit status.

mod audit;
mod doctor;
mod export;
mod hunt;
mod manual;
mod orders;
mod plain;
mod replay;
mod single;

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Result, anyhow};
use clap::Parser;
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::cli::{self, Cli, Command, SubjectOptions, TargetOptions};
use crate::journal::Failure;
use crate::note::Note;
use crate::report::{self, JobPart, OutputOptions, PartFile, Report, Sink, printable, status};
use crate::scenario::{During, Scenario, Schedule};
use crate::supervise::StallRules;
use crate::{explain, merge};

/// Where an error goes as JUnit, if the command line asks for that.
static JUNIT: OnceLock<PathBuf> = OnceLock::new();

pub fn run() -> Result<i32> {
    crate::sigpipe::ignore()?;
    remember_junit_path(std::env::args_os());
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            if error.use_stderr() {
                save_error(&error.to_string());
            }
            error.exit()
        }
    };
    match &cli.command {
        None => with_scenario(
            &cli.call_test.target,
            &[],
            &cli.call_test.output,
            |scenario, notes| plain::run(scenario, notes, &cli.call_test),
        ),
        Some(Command::Hunt(options)) => {
            let part = JobPart::of_shard(options.work.shard);
            let file = options
                .reports
                .as_ref()
                .map(|folder| PartFile::claim(folder, &part));
            report_on_subject(&options.subject, file.transpose()?, |scenario| {
                hunt::run(scenario, options)
            })
        }
        Some(Command::Orders(options)) => report_on_subject(&options.subject, None, |scenario| {
            orders::run(scenario, options)
        }),
        Some(Command::Doctor(options)) => {
            let file = options
                .reports
                .as_deref()
                .map(doctor::claim_file)
                .transpose()?;
            report_on_subject(&options.subject, file, |scenario| {
                doctor::run(scenario, options.show_output)
            })
        }
        Some(Command::Merge(options)) => {
            start_logging(&options.output);
            Sink::open(&options.output)?.emit(&merge::merge(&options.reports)?)
        }
        Some(Command::Audit(options)) => report_on_subject(&options.subject, None, |scenario| {
            audit::run(scenario, options)
        }),
        Some(Command::Export(options)) => {
            start_logging(&options.output);
            report_on(&options.output, || export::run(options))
        }
        Some(Command::Completions { shell }) => manual::completions(*shell).map(|()| status::CLEAN),
        Some(Command::Man { folder }) => manual::pages(folder.as_deref()).map(|()| status::CLEAN),
        Some(Command::Replay(options)) => {
            start_logging(&options.output);
            report_on(&options.output, || {
                let options = replay::ReplaySettings {
                    file: &options.file,
                    aim: &options.aim,
                    trials: options.trials,
                    stop: options.stop,
                    watches_loads: false,
                };
                Ok(replay::run(&options)?.report)
            })
        }
    }
}

fn with_scenario(
    target: &TargetOptions,
    command: &[String],
    output: &OutputOptions,
    work: impl FnOnce(Scenario, Vec<Note>) -> Result<i32>,
) -> Result<i32> {
    start_logging(output);
    let scenario = target.scenario(command)?;
    if target.print_scenario {
        return report::print(&scenario.to_toml()?).map(|()| status::CLEAN);
    }
    scenario.check_memory(scenario.calls_of_all_threads())?;
    let notes = target.check_installs(&scenario)?;
    work(scenario, notes)
}

/// `file` takes a copy of the report, for `regtest merge`.
fn report_on_subject(
    subject: &SubjectOptions,
    file: Option<PartFile>,
    work: impl FnOnce(&Scenario) -> Result<Report>,
) -> Result<i32> {
    let run = |scenario: Scenario, notes: Vec<Note>| {
        report_on(&subject.output, || {
            let mut report = work(&scenario).map_err(|error| with_cause(error, &scenario))?;
            report.notes.extend(notes);
            if report.runs_command && !report.findings.is_empty() && has_input() {
                report.notes.push(Note::InputIgnored);
            }
            file.map(|file| file.write(&report)).transpose()?;
            Ok(report)
        })
    };
    with_scenario(&subject.target, &subject.command, &subject.output, run)
}

/// Adds why a library failed to load, if that is the error and the start-up shows why.
fn with_cause(error: anyhow::Error, scenario: &Scenario) -> anyhow::Error {
    let explained = error
        .downcast_ref()
        .and_then(Failure::as_finding)
        .and_then(|mut finding| {
            let schedule = Schedule::lockstep(scenario, scenario.threads);
            explain::by_watching(scenario, &schedule, StallRules::FIRST_RUN, &mut finding).ok()?;
            finding.cause.zip(finding.advice)
        });
    match explained {
        Some((cause, advice)) => anyhow!("{error:#}\n{cause} {advice}"),
        None => error,
    }
}

/// Whether stdin is a file or a pipe, which the user may have meant for the command.
fn has_input() -> bool {
    let kind = std::fs::metadata("/proc/self/fd/0").map(|input| input.file_type());
    kind.is_ok_and(|kind| kind.is_file() || kind.is_fifo())
}

/// For the commands whose trials run in children.
fn report_on(output: &OutputOptions, work: impl FnOnce() -> Result<Report>) -> Result<i32> {
    let sink = Sink::open(output)?;
    crate::interrupt::catch()?;
    // SAFETY: no handler is installed. Were it ignored, as a parent may leave it, no child could be waited for.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let report = work()?;
    let status = sink.emit(&report);
    replay::wait_for_debugger(&report);
    status
}

/// The exit status for a command's result. An error is printed, and saved as JUnit.
pub fn status_of(result: Result<i32>) -> i32 {
    result.unwrap_or_else(|error| {
        let message = format!("{error:#}")
            .lines()
            .map(printable)
            .collect::<Vec<String>>()
            .join("\n");
        // With stderr gone too, the status is all that is left to say it with.
        let _ = writeln!(std::io::stderr(), "regtest: error: {message}");
        save_error(&message);
        status::FAILED
    })
}

/// The exit status for a run whose preload has exited with this one.
pub fn fail_before_main(status: i32) -> i32 {
    // The standard library has not been given the arguments yet.
    let line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    let words = line.split(|&byte| byte == 0);
    remember_junit_path(words.map(|word| OsStr::from_bytes(word).into()));
    status_of(Err(anyhow!(
        "a preloaded library exited with status {status} before main; \
         `regtest hunt --preload` shows where"
    )))
}

fn remember_junit_path(arguments: impl Iterator<Item = std::ffi::OsString>) {
    if let Some(path) = cli::junit_path(arguments) {
        JUNIT.get_or_init(|| path);
    }
}

fn save_error(message: &str) {
    if let Some(path) = JUNIT.get() {
        // A path that cannot be written may be the very error that is being reported.
        let _ = report::save_junit_error(path, message);
    }
}

fn start_logging(output: &OutputOptions) {
    let mut logger =
        env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"));
    match output.verbose {
        0 => {}
        1 => _ = logger.filter_module("regtest", log::LevelFilter::Debug),
        _ => _ = logger.filter_module("regtest", log::LevelFilter::Trace),
    }
    let started = Instant::now();
    logger.format(move |line, record| {
        let seconds = started.elapsed().as_secs_f64();
        writeln!(line, "[{seconds:.3} {}] {}", record.level(), record.args())
    });
    logger.filter_module("py_spy", log::LevelFilter::Off).init();
}

/// What sets the scenario apart from an ordinary call test, for a headline.
fn circumstances(scenario: &Scenario) -> String {
    let mut words = String::from(match scenario.during {
        Some(During::Constructor) => ", thread-0 in a constructor",
        Some(During::Fork) => ", thread-0 in a forked child",
        Some(During::Exit) => ", thread-0 exiting",
        None => "",
    });
    if let Some(fault) = scenario
        .fault
        .as_ref()
        .and_then(clap::ValueEnum::to_possible_value)
    {
        words += &format!(", planted fault {}", fault.get_name());
    }
    words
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
    match std::env::current_exe() {
        Ok(path) if typed.contains('/') => path.display().to_string(),
        _ => typed,
    }
}
