//! Runs trials in child processes, and watches them from outside.
//!
//! One ptrace supervisor serves holds, crash stacks and hang stacks. It sees the libraries' own
//! threads and changes no load order. A fault in the target is an [`Outcome`]; `Err` means that
//! regtest itself failed.

mod breakpoints;
mod director;
mod loads;
mod outcome;
mod output;
mod patience;
mod process;
mod spin;
mod stacks;
mod stall;
mod threads;
mod waiting;
mod watch;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

pub use breakpoints::{Survey, Visit};
pub use director::HoldOutcome;
pub use loads::{Load, Origin, ProcessLoads};
pub use outcome::Outcome;
pub use process::tracing_refused;

use crate::checks::{self, Evidence, Fate};
use crate::cores::{Cores, THIS_THREAD};
use crate::environment::Environment;
use crate::finding::Kind;
use crate::journal::{Failure, Journal, Manifest};
use crate::note::Note;
use crate::scenario::{Plan, Scenario, Schedule};
use process::{Process, Ticker};
use watch::Watch;

/// How to run one trial.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub schedule: &'a Schedule,
    /// Execute a new process, where otherwise the trial may be forked from a loaded one.
    pub fresh: bool,
    /// Record the sites that are reached once every hold has caught its thread.
    pub survey: Option<&'a Survey>,
    /// Record the libraries that each process loads, and take a failure to load as a finding.
    pub watch_loads: bool,
    /// Leave a process that has a fault of this kind stopped, for a debugger.
    pub stop_at: Option<Kind>,
    /// Asked often; true ends the trial without a verdict.
    pub cut_off: &'a dyn Fn() -> bool,
}

impl<'a> Job<'a> {
    /// A trial in a newly executed process, which only Ctrl-C cuts off.
    pub fn new(schedule: &'a Schedule) -> Self {
        Self {
            schedule,
            fresh: true,
            survey: None,
            watch_loads: false,
            stop_at: None,
            cut_off: &crate::interrupt::requested,
        }
    }
}

/// Runs one trial at a time. It belongs to the thread that made it, as tracees and timers do.
pub struct Runner {
    pub traced: bool,
    scenario: Scenario,
    environment: Environment,
    journal: &'static Journal,
    journal_file: File,
    ticker: Ticker,
    /// The core that this thread and its server keep to, if any.
    home: Option<(Cores, usize)>,
    /// A process that has loaded the libraries and forks the trials, and what it loaded.
    server: Option<(Process, Arc<Manifest>)>,
}

impl Runner {
    pub fn new(scenario: &Scenario) -> Result<Self> {
        let (journal, journal_file) = Journal::create()?;
        let (traced, ticker) = (tracing_refused().is_none(), Ticker::new()?);
        let mut runner = Self {
            traced,
            scenario: Scenario::default(),
            environment: Environment::default(),
            journal,
            journal_file,
            ticker,
            home: None,
            server: None,
        };
        runner.switch_to(scenario)?;
        Ok(runner)
    }

    /// Keeps this thread, and the process that forks its trials, on one of `cores`.
    pub fn settle(&mut self, cores: Cores, position: usize) {
        cores.confine(THIS_THREAD, position);
        self.home = Some((cores, position));
    }

    pub fn switch_to(&mut self, scenario: &Scenario) -> Result<()> {
        self.server = None;
        self.environment = Environment::of(scenario)?;
        self.scenario = scenario.clone();
        self.journal.scenario.post(scenario)
    }

    pub fn run(&mut self, job: Job) -> Result<Outcome> {
        let (scenario, journal) = (&self.scenario, self.journal);
        let plan = Plan::new(scenario, job.schedule);
        journal.clear(&plan);
        journal.schedule.post(job.schedule)?;
        journal.traced.store(self.traced, Relaxed);
        journal.inspect_exit.store(job.stop_at.is_some(), Relaxed);

        let may_fork = self.traced && !job.fresh && !scenario.is_command();
        let (mut process, known) = match self.server.take_if(|_| may_fork) {
            Some((process, manifest)) => (process, Some(manifest)),
            None => {
                journal.may_fork.store(may_fork, Relaxed);
                journal.manifest.clear();
                self.ticker.stop();
                // The child must not inherit the confinement.
                self.home.iter().for_each(|(cores, _)| cores.release());
                (
                    Process::spawn(
                        scenario,
                        &self.environment,
                        &self.journal_file,
                        self.traced,
                        job.stop_at.is_some(),
                    )?,
                    None,
                )
            }
        };
        if let Some((cores, position)) = self.home.as_ref().filter(|_| known.is_none()) {
            cores.confine(THIS_THREAD, *position);
        }
        let manifest = || {
            known
                .clone()
                .unwrap_or_else(|| Arc::new(journal.manifest.read().unwrap_or_default()))
        };
        let findings = |fate: &Fate| {
            checks::judge(Evidence {
                scenario,
                manifest: &manifest(),
                record: &journal.record(&plan),
                fate,
            })
        };
        let should_stop = |fate: &Fate| {
            job.stop_at
                .is_some_and(|kind| findings(fate).iter().any(|finding| finding.kind == kind))
        };

        let observed = Watch::new(&mut process, &job, scenario, &plan, journal, &should_stop)
            .run(&mut self.ticker)?;
        let mut outcome = Outcome::new(
            scenario,
            manifest(),
            journal.record(&plan),
            process.output.take(),
            observed,
        );
        let evidence = Evidence {
            scenario,
            manifest: &outcome.manifest,
            record: &outcome.record,
            fate: &outcome.fate,
        };
        let unloaded_tool = evidence
            .tool_never_loaded()
            .filter(|error| error.reason != checks::Unloaded::ExitCameFirst);
        if let Some(failure) = journal
            .failure
            .read::<Failure>()
            .or_else(|| outcome.loader_failure(scenario))
            .or(unloaded_tool.map(Failure::from))
        {
            // Whoever watches the loads wants to see them most when they fail.
            outcome.findings = vec![
                failure
                    .as_finding()
                    .filter(|_| job.watch_loads)
                    .ok_or(failure)?,
            ];
        }
        if process.is_server {
            if let Some((cores, position)) = self.home.as_ref().filter(|_| known.is_none()) {
                cores.confine(process.pid, *position);
            }
            self.server = Some((process, outcome.manifest.clone()));
        } else if outcome.stopped.is_some() {
            process.release();
        }
        Ok(outcome)
    }

    /// Stops tracing if that is what makes a command fail or pass, as it does under LeakSanitizer.
    /// Gives the untraced outcome, and a note if it stopped.
    pub fn calibrate(&mut self, schedule: &Schedule) -> Result<(Outcome, Option<Note>)> {
        const ROUNDS: u32 = 15;
        let can_trace = std::mem::replace(&mut self.traced, false);
        let baseline = self.run(Job::new(schedule))?;
        if !can_trace {
            return Ok((baseline, None));
        }
        let kind = |outcome: &Outcome| outcome.findings.first().map(|finding| finding.kind);
        // A flaky command differs now and then; tracing is to blame only if it differs every time.
        for round in 0..if baseline.elapsed.as_millis() < 300 {
            ROUNDS
        } else {
            ROUNDS / 3
        } {
            self.traced = round % 2 == 0;
            let outcome = self.run(Job::new(schedule))?;
            if outcome.fate == Fate::CutOff || (kind(&outcome) == kind(&baseline)) == self.traced {
                self.traced = true;
                return Ok((baseline, None));
            }
        }
        self.traced = false;
        Ok((baseline, Some(Note::TracingChangesCommand)))
    }
}
