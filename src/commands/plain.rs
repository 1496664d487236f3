//! `regtest N`: one race in this very process, so that debuggers and profilers see an ordinary program.
//!
//! The report is printed by whoever ends the process: the last exit handler, the watchdog, or a
//! library's own call of `exit`.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::checks::{self, Evidence, Fate};
use crate::embedded::abi::OPS;
use crate::environment::{Environment, variable};
use crate::journal::{Failure, Journal, Manifest, Stage};
use crate::note::TrialNote;
use crate::phases::{self, Finished};
use crate::report::{CommandName, PhaseRow, Report, Sink, Verdict, counted};
use crate::scenario::{During, Plan, Scenario, Schedule};
use crate::trial::exits::{self, Moment};
use crate::trial::fatal;
use crate::workers::lock;
use crate::{cli, trial};

/// Tells the executed copy of regtest that its environment is set, and where the real stdout is.
const HANDOVER: &str = "REGTEST_STDOUT_FD";

/// About as long as a small profiler takes over a table, which is the window that real faults need.
const PROBE_DWELL_US: u32 = 1000;

struct Run {
    scenario: Scenario,
    plan: Plan,
    crossed: bool,
    journal: &'static Journal,
    /// The calls that the probe saw during the race, before phases made more.
    seen_in_race: OnceLock<[u64; OPS]>,
    phases: Mutex<Vec<Finished>>,
    /// Locked for good by whoever reports.
    sink: Mutex<Sink>,
}

static RUN: OnceLock<Run> = OnceLock::new();

pub fn run(scenario: Scenario, options: &cli::Race) -> Result<i32> {
    anyhow::ensure!(
        !scenario.is_command(),
        "this scenario runs a command; use it with hunt, orders or doctor"
    );
    options.phases.phases()?;
    let sink = prepare_process(&scenario, Sink::open(&options.output)?, options.output.json)?;
    let schedule = if options.crossed {
        Schedule::crossed
    } else {
        Schedule::lockstep
    }(&scenario, scenario.threads);
    let (journal, _file) = Journal::create()?;
    journal.counts.dwell_us.store(PROBE_DWELL_US, Relaxed);
    let plan = Plan::new(&scenario, &schedule);
    let run = RUN.get_or_init(|| Run {
        scenario,
        plan,
        crossed: options.crossed,
        journal,
        seen_in_race: OnceLock::new(),
        phases: Mutex::default(),
        sink: Mutex::new(sink),
    });

    exits::watch(on_exit);
    fatal::announce_signals(&run.scenario, &run.plan, journal);
    let watchdog = std::thread::Builder::new()
        .name("watchdog".into())
        .spawn(|| run.watch());
    watchdog.context("cannot start the watchdog thread; raise ulimit -u or -v")?;

    let mut loaded = trial::load(&run.scenario, journal);
    trial::race(&run.scenario, &schedule, &run.plan, &mut loaded, journal);
    run.seen_in_race
        .get_or_init(|| journal.record(&run.plan).seen);
    let keep = |finished: Finished| lock(&run.phases).push(finished);
    trial::or_abandon(
        phases::run(&options.phases, &run.scenario, &loaded, journal, keep),
        journal,
    );
    trial::finish(journal)
}

/// The loader reads its variables once, so a scenario that sets any makes regtest execute itself.
fn prepare_process(scenario: &Scenario, mut sink: Sink, json: bool) -> Result<Sink> {
    if let Some(descriptor) = variable(HANDOVER).and_then(|value| value.parse::<RawFd>().ok()) {
        trial::set_variable(HANDOVER, None);
        // SAFETY: the copy of regtest that executed this one left the descriptor open for us.
        sink.stdout = unsafe { File::from_raw_fd(descriptor) }.try_clone()?;
        return Ok(sink);
    }
    if json {
        nix::unistd::dup2_stdout(std::io::stderr())
            .context("cannot send the libraries' output to stderr")?;
    }
    let environment = Environment::of(scenario)?;
    if environment.variables.is_empty() {
        return Ok(sink);
    }
    let stdout = nix::unistd::dup(&sink.stdout)?.into_raw_fd();
    let mut again = Command::new(std::env::current_exe()?);
    Err(again
        .args(std::env::args_os().skip(1))
        .envs(&environment.variables)
        .env(HANDOVER, stdout.to_string())
        .exec())
    .context("cannot execute regtest again")
}

fn on_exit(moment: Moment, status: c_int) {
    let Some(run) = RUN.get() else { return };
    if moment != Moment::Begun || run.journal.stage() != Stage::Exiting {
        if moment == Moment::Last {
            run.linger();
            // SAFETY: null means every stream. libc would do this next, had we let it go on.
            unsafe { libc::fflush(std::ptr::null_mut()) };
        }
        run.journal
            .exit_tid
            .store(nix::unistd::gettid().as_raw(), Relaxed);
        run.conclude(Fate::Exited(status));
    }
}

impl Run {
    /// Counts ticks and not the clock, so that time spent stopped in a debugger is no hang.
    fn watch(&self) {
        let tick = (self.scenario.timeout / 10).min(Duration::from_millis(100));
        let (mut seen, mut idle) = (0, Duration::ZERO);
        while idle < self.scenario.timeout {
            std::thread::sleep(tick);
            let progress = self.journal.progress(&self.plan);
            idle = if progress == seen {
                idle + tick
            } else {
                Duration::ZERO
            };
            seen = progress;
        }
        self.conclude(Fate::TimedOut(self.scenario.timeout))
    }

    fn linger(&self) {
        if self.scenario.during == Some(During::Exit) {
            trial::linger(self.journal, &self.plan);
        }
    }

    fn conclude(&self, fate: Fate) -> ! {
        let sink = lock(&self.sink);
        exits::quit(super::status_of(
            self.report(&fate).and_then(|report| sink.emit(&report)),
        ))
    }

    fn report(&self, fate: &Fate) -> Result<Report> {
        let (scenario, journal) = (&self.scenario, self.journal);
        if let Some(failure) = journal.failure.read::<Failure>() {
            return Err(failure.into());
        }
        let (manifest, mut record) = (
            journal.manifest.read::<Manifest>().unwrap_or_default(),
            journal.record(&self.plan),
        );
        record.seen = self.seen_in_race.get().copied().unwrap_or(record.seen);
        let mut report = Report::new(CommandName::Race, scenario, &manifest);
        report.trials = 1;
        let manner = if self.crossed {
            "crossed"
        } else {
            "in lockstep"
        };
        report.headline = format!(
            "{} {manner}{}",
            counted(scenario.threads, "thread"),
            super::circumstances(scenario)
        );
        report.conclusion = format!("no fault in {}", counted(record.races + 1, "race"));
        report.add_steps(scenario, &manifest, &record);
        report.observe(scenario, &manifest, &record);
        report.findings = checks::judge(Evidence {
            scenario,
            manifest: &manifest,
            record: &record,
            fate,
        });
        if let Some(finding) = report
            .findings
            .iter_mut()
            .find(|finding| finding.race && !matches!(record.stage, Stage::Working(_)))
        {
            finding.timeline = report.timeline.clone();
            report.notes.push(TrialNote::HuntForDetails.into());
        }
        for Finished { row, finding, span } in lock(&self.phases).drain(..) {
            report.phases.push(row);
            report.findings.extend(finding);
            report.timeline.push(span);
        }
        if let Stage::Working(phase) = record.stage {
            let (name, summary) = (phase.name().into(), "it never finished".into());
            report.phases.push(PhaseRow {
                name,
                verdict: Verdict::Fault,
                summary,
                figures: Default::default(),
            });
        }
        Ok(report)
    }
}
