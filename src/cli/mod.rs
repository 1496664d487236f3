//! The command line.

mod aim;
mod call;
mod installs;
mod stack;
mod target;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand, value_parser};

pub use aim::Aim;
pub use target::{TargetOptions, check_files};

use crate::hunt::Strategy;
use crate::report::OutputOptions;
use crate::scenario::parse_duration;
use crate::supervise::Choice;
use crate::workers::Shard;

const EXAMPLES: &str = "\
Examples:
  regtest 8                                    start the installed stack from 8 threads
  regtest 8 --crossed --fault refused-overlap  see a lost registration on any machine
  regtest 8 --stack cuda --phase all           then run GPU work in the same process

Exit status: 0 no fault, 1 a fault, 2 bad usage or regtest failed, 3 an incomplete hunt --complete,
77 skipped for lack of a GPU";

/// Reproduces and explains start-up races and load-order faults in GPU runtimes and their profilers.
///
/// Without a command, it runs one call test: N threads of this very process call the libraries at the same moment.
#[derive(Debug, Parser)]
#[command(name = "regtest", version, after_help = EXAMPLES, max_term_width = 110)]
#[command(args_conflicts_with_subcommands = true, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub call_test: CallTestOptions,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Search for a start-up race, explain it, and save a file that replays it
    #[command(after_help = "Examples:
  regtest hunt --fault early-publish
  regtest hunt --call ./libfoo.so:foo_init --time 1min
  regtest hunt --time 5min -- python train.py
  regtest hunt --time 5min --client ./requests.sh -- ./server
  regtest hunt --check-command 'test -s $REGTEST_TRIAL_DIR/trace' -- ./run.sh")]
    Hunt(HuntOptions),
    /// Run the schedule that a hunt saved; exits 1 if the fault comes back
    #[command(after_help = "Examples:
  regtest replay regtest-findings/crash-1f0c22aa-90b1.toml --trials 20
  regtest replay regtest-findings/crash-1f0c22aa-90b1.toml --stop
  regtest replay races/first-call.toml -- build/app")]
    Replay(ReplayOptions),
    /// Try the --preload libraries in each order, and find the rule that tells which orders fail
    #[command(after_help = "Examples:
  regtest orders --preload libamdhip64.so.6 --preload ./libplugin.so --via all
  regtest orders --preload ./libA.so --preload ./libB.so -- python -c 'import torch'")]
    Orders(OrdersOptions),
    /// Watch a run start up, and say which profiler attached or why its trace would be empty
    #[command(after_help = "Examples:
  regtest doctor --stack rocm
  regtest doctor -- python -c 'import torch'
  regtest doctor --show-output -- rocprofv3 --hip-trace -- ./app")]
    Doctor(DoctorOptions),
    /// Run a call test, a hunt, each --during and a reload, within one budget; a baseline excuses known faults
    #[command(after_help = "Examples:
  regtest audit --stack rocm --json > known.json
  regtest audit --stack rocm --baseline known.json --time 10min")]
    Audit(AuditOptions),
    /// Turn a replay file into a bug report, and a C file that shows the fault without regtest
    #[command(after_help = "Example:
  regtest export regtest-findings/crash-1f0c22aa-90b1.toml --out report")]
    Export(ExportOptions),
    /// Sum up the reports of a job's ranks, or of a hunt's shards; exits 3 if one is missing
    #[command(after_help = "Example:
  srun regtest doctor --reports reports -- ./app
  regtest merge reports")]
    Merge(MergeOptions),
    /// Print a completion script for a shell
    #[command(after_help = "Example:
  regtest completions bash > ~/.local/share/bash-completion/completions/regtest")]
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, or write one for each command into a folder
    #[command(after_help = "Examples:
  regtest man | man -l -
  regtest man ~/.local/share/man/man1")]
    Man { folder: Option<PathBuf> },
}

#[derive(Debug, Args)]
pub struct HuntOptions {
    /// How long the hunt may take; explaining a late failure adds up to a fifth [default: 10s, or no limit with --trials]
    #[arg(long, value_parser = parse_duration)]
    pub time: Option<Duration>,
    /// Stop after this many trials
    #[arg(long, value_name = "K", value_parser = value_parser!(u64).range(1..))]
    pub trials: Option<u64>,
    /// Search only this way; repeatable [default: all three]
    #[arg(long, value_delimiter = ',')]
    pub strategy: Vec<Strategy>,
    /// Use the whole budget, and collect every distinct fault
    #[arg(long)]
    pub keep_going: bool,
    /// Stop once every conflict has been forced, and exit 3 if the budget ends first
    #[arg(long)]
    pub complete: bool,
    /// Count a failure as a fault even where a time limit or a watchdog excuses it
    #[arg(long)]
    pub strict: bool,
    /// The --json report of an earlier hunt or audit. Go past its faults, and fail only on new ones
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Go on from where an earlier hunt with this --out got to
    #[arg(long)]
    pub resume: bool,
    /// Also write this --shard's report into a shared folder, for `regtest merge`
    #[arg(long, value_name = "DIR")]
    pub reports: Option<PathBuf>,
    #[command(flatten)]
    pub libraries: LibraryOptions,
    /// Where replay files go
    #[arg(long, value_name = "DIR", default_value = "regtest-findings")]
    pub out: PathBuf,
    #[command(flatten)]
    pub work: WorkOptions,
    #[command(flatten)]
    pub subject: SubjectOptions,
}

#[derive(Debug, Args)]
pub struct LibraryOptions {
    /// Search only this library or program, even an interpreter's core; repeatable
    #[arg(long = "in", value_name = "LIB", value_parser = NonEmptyStringValueParser::new())]
    pub within: Vec<String>,
    /// Leave this library or program out of the search; repeatable
    #[arg(long, value_name = "LIB", value_parser = NonEmptyStringValueParser::new())]
    pub skip: Vec<String>,
}

impl LibraryOptions {
    pub fn choice(&self) -> Choice {
        Choice {
            only: self.within.clone(),
            skipped: self.skip.clone(),
        }
    }
}

#[derive(Debug, Args)]
pub struct ReplayOptions {
    /// A replay file, which can run any code, like a script
    pub file: PathBuf,
    /// How many times to run it [default: until it fails, at most as often as the recorded rate calls for]
    #[arg(long, value_name = "K", value_parser = value_parser!(u64).range(1..))]
    pub trials: Option<u64>,
    #[command(flatten)]
    pub aim: Aim,
    /// Leave the failing process stopped for a debugger, until regtest ends
    #[arg(long)]
    pub stop: bool,
    #[command(flatten)]
    pub output: OutputOptions,
}

#[derive(Debug, Args)]
pub struct OrdersOptions {
    /// How the libraries are loaded; a command can only have them preloaded
    #[arg(long, value_delimiter = ',', default_value = "preload")]
    pub via: Vec<ViaChoice>,
    /// Runs of each order, to tell a flaky one from a broken one
    #[arg(long, visible_alias = "trials", value_name = "K", default_value_t = 3)]
    #[arg(value_parser = value_parser!(u64).range(1..=1000))]
    pub runs: u64,
    #[command(flatten)]
    pub work: WorkOptions,
    #[command(flatten)]
    pub subject: SubjectOptions,
}

#[derive(Debug, Args)]
pub struct AuditOptions {
    /// How long all parts may take together
    #[arg(long, value_parser = parse_duration, default_value = "2min")]
    pub time: Duration,
    /// The --json report of an earlier audit. Only faults that are not in it fail this one
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Also fail where the caller may be at fault, and for luck beside a known race
    #[arg(long)]
    pub strict: bool,
    #[command(flatten)]
    pub libraries: LibraryOptions,
    /// Where replay files go
    #[arg(long, value_name = "DIR", default_value = "regtest-findings")]
    pub out: PathBuf,
    #[command(flatten)]
    pub work: WorkOptions,
    #[command(flatten)]
    pub subject: SubjectOptions,
}

#[derive(Debug, Args)]
pub struct ExportOptions {
    /// A replay file, which can run any code, like a script
    pub file: PathBuf,
    /// The folder for report.md, replay.toml and reproducer.c
    #[arg(long, value_name = "DIR", default_value = "regtest-report")]
    pub out: PathBuf,
    /// How many times to run the replay, and the C file
    #[arg(long, value_name = "K", default_value_t = 20, value_parser = value_parser!(u64).range(1..))]
    pub trials: u64,
    #[command(flatten)]
    pub aim: Aim,
    #[command(flatten)]
    pub output: OutputOptions,
}

#[derive(Debug, Args)]
pub struct MergeOptions {
    /// The folder that was given to --reports, or single reports
    #[arg(required = true, value_name = "DIR")]
    pub reports: Vec<PathBuf>,
    #[command(flatten)]
    pub output: OutputOptions,
}

#[derive(Debug, Args)]
pub struct DoctorOptions {
    /// Under a launcher such as srun: also write this rank's report into a shared folder, for `regtest merge`
    #[arg(long, value_name = "DIR")]
    pub reports: Option<PathBuf>,
    /// Put what the run printed into the report
    #[arg(long)]
    pub show_output: bool,
    #[command(flatten)]
    pub subject: SubjectOptions,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum ViaChoice {
    /// LD_PRELOAD
    Preload,
    /// dlopen with RTLD_LOCAL
    Local,
    /// dlopen with RTLD_GLOBAL
    Global,
    All,
}

/// How trials are chosen and shared out.
#[derive(Debug, Args)]
pub struct WorkOptions {
    /// Decides every random choice
    #[arg(long, value_name = "S", default_value_t = 1)]
    pub seed: u64,
    /// How many trials run at once [default: one for each core]
    #[arg(long, value_name = "J", value_parser = value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// Do part I of N of the work, with I from 0
    #[arg(long, value_name = "I/N", default_value_t = Shard::WHOLE)]
    pub shard: Shard,
}

impl WorkOptions {
    /// More jobs than cores would run more trials and find less, as test threads would rarely run abreast.
    pub fn jobs(&self) -> usize {
        match self.jobs {
            Some(jobs) => jobs.into(),
            None => std::thread::available_parallelism().map_or(1, usize::from),
        }
    }
}

/// A call test or a command, and where its report goes.
#[derive(Debug, Args)]
pub struct SubjectOptions {
    #[command(flatten)]
    pub target: TargetOptions,
    /// Run this program in place of a call test
    #[arg(last = true, help_heading = "Target")]
    pub command: Vec<String>,
    #[command(flatten)]
    pub output: OutputOptions,
}

#[derive(Debug, Args)]
pub struct CallTestOptions {
    /// Start the threads in different runtimes at once
    #[arg(long)]
    pub crossed: bool,
    #[command(flatten)]
    pub target: TargetOptions,
    #[command(flatten)]
    pub output: OutputOptions,
    #[command(flatten)]
    pub phases: crate::phases::PhaseOptions,
}

/// The absolute path that `--junit` names, even on a command line that does not parse.
pub fn junit_path(arguments: impl Iterator<Item = OsString>) -> Option<PathBuf> {
    let mut path = None;
    let mut options = arguments.take_while(|argument| argument != "--").peekable();
    while let Some(option) = options.next() {
        if option == "--junit" {
            path = options.next_if(|value| !value.as_bytes().starts_with(b"-"));
        } else if let Some(value) = option.as_bytes().strip_prefix(b"--junit=") {
            path = Some(OsStr::from_bytes(value).into());
        }
    }
    std::path::absolute(path?).ok()
}
