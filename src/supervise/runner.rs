//! Starts each trial, in a new process or as a fork of one that has loaded the libraries.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::calls::{Folders, PythonHooks};
use super::family::Family;
use super::folder::TrialFolder;
use super::lineage::Lineage;
use super::observers::{Detail, ForkGoal, ForkPoint};
use super::outcome::Observed;
use super::output::Capture;
use super::serial::SerialResults;
use super::session::{CallTest, Client, Ending, Session, Setting};
use super::snapshot::Snapshot;
use super::{Job, Outcome};
use crate::checks::{self, Evidence, Fate};
use crate::cores::{Cores, THIS_THREAD};
use crate::environment::Environment;
use crate::journal::{Failure, Manifest, SharedJournal};
use crate::scenario::{Layer, Plan, Scenario, Schedule, Subject};
use crate::tracee::{Child, Launch, Stop, Stopped, TraceeEvent, Tracer, tracing_refused};
use crate::{elf, inspect, trial};

/// Runs one trial at a time. It belongs to the thread that made it, as tracees and timers do.
pub struct Runner {
    pub traced: bool,
    /// Whether hand-overs to a profiler are watched from outside, which takes a new process each time.
    pub watches_hand_overs: bool,
    /// Where a command's trials start from that need not be new processes.
    pub fork_point: Option<ForkPoint>,
    snapshot: Option<Snapshot>,
    pub(super) scenario: Scenario,
    environment: Environment,
    journal: Rc<SharedJournal>,
    pub(super) tracer: Tracer,
    pub(super) folder: Option<TrialFolder>,
    folders: Folders,
    python_hooks: Option<PythonHooks>,
    /// The core that this thread and its fork server keep to, if any.
    own_core: Option<(Cores, usize)>,
    server: Option<ForkServer>,
    pub(super) serial: SerialResults,
}

/// A process that has loaded a call test's libraries and forks the trials. Between them it is stopped.
struct ForkServer {
    process: Started,
    thread: Stopped,
    manifest: Arc<Manifest>,
    /// The threads that loading started, so that later ones are named as in a new process.
    lineage: Lineage,
    scratch: Option<u64>,
}

struct Started {
    child: Child,
    output: Capture,
}

impl Runner {
    pub fn new(scenario: &Scenario) -> Result<Self> {
        ensure!(
            inspect::shows_our_ids(),
            "/proc is missing, or is that of another PID namespace; mount one, as with `unshare --mount-proc` or `bwrap --proc /proc`"
        );
        elf::note_start_of_trials();
        let mut runner = Self {
            traced: tracing_refused().is_none(),
            watches_hand_overs: true,
            fork_point: None,
            snapshot: None,
            scenario: Scenario::default(),
            environment: Environment::default(),
            journal: Rc::new(SharedJournal::create()?),
            tracer: Tracer::new()?,
            folder: None,
            folders: Folders::default(),
            python_hooks: None,
            own_core: None,
            server: None,
            serial: SerialResults::default(),
        };
        runner.switch_to(scenario)?;
        Ok(runner)
    }

    /// Keeps this thread, and the process that forks its trials, on one of `cores`.
    pub fn settle(&mut self, cores: Cores, position: usize) {
        cores.confine(THIS_THREAD, position);
        self.own_core = Some((cores, position));
    }

    pub fn switch_to(&mut self, scenario: &Scenario) -> Result<()> {
        self.retire_fork_server();
        self.environment = Environment::of(scenario)?;
        if scenario.subject() != Subject::CallTest || scenario.check_command.is_some() {
            let folder = self.folder.take().map_or_else(TrialFolder::new, Ok)?;
            folder.announce(&mut self.environment.variables);
            if scenario.empty_caches {
                folder.take_in_caches(&mut self.environment.variables);
            }
            let own = Path::new(scenario.directory.as_deref().unwrap_or("."));
            self.folders = Folders::new(own, folder.path());
            self.folder = Some(folder);
        }
        self.scenario = scenario.clone();
        self.serial = SerialResults::default();
        self.journal.scenario.post(scenario)
    }

    /// Fails with a [`Failure`] if the trial could not load what it needs.
    pub fn run(&mut self, job: Job) -> Result<Outcome> {
        let outcome = self.run_despite_failure(job)?;
        ensure!(
            !outcome.has_joined_outer_job(),
            "regtest runs inside one rank of a job, and the command joins that job, which it can do only once. \
             Put the launcher inside, as in `regtest hunt -- mpirun -n 2 PROGRAM`. To watch a single run of \
             each rank, use `regtest doctor --reports DIR`"
        );
        match outcome.failure.clone() {
            Some(failure) => Err(failure.into()),
            None => Ok(outcome),
        }
    }

    pub fn run_despite_failure(&mut self, job: Job) -> Result<Outcome> {
        self.empty_folder()?;
        let may_trace = self.traced;
        self.traced &= !job.schedule.untraced;
        let outcome = self.run_unchecked(job);
        self.traced = may_trace;
        let mut outcome = outcome?;
        self.check(&job, &mut outcome)?;
        self.compare_with_serial(&job, &mut outcome)?;
        Ok(outcome)
    }

    fn empty_folder(&self) -> Result<()> {
        self.folder.as_ref().map_or(Ok(()), TrialFolder::empty)
    }

    pub(super) fn run_unchecked(&mut self, job: Job) -> Result<Outcome> {
        if job.fresh {
            self.retire_fork_server();
        }
        let journal = self.journal.clone();
        let plan = Plan::new(&self.scenario, job.schedule);
        journal.clear(&plan);
        journal.schedule.post(job.schedule)?;
        match job.serial_order {
            Some(order) => journal.serial_order.post(&order)?,
            None => journal.serial_order.clear(),
        }
        journal.traced.store(self.traced, Relaxed);
        journal.counts.dwell_us.store(job.probe_dwell_us, Relaxed);
        let cannot_trace_itself = self.traced || tracing_refused().is_some();
        journal.skips_leak_check.store(cannot_trace_itself, Relaxed);
        journal.inspect_exit.store(job.stop_at.is_some(), Relaxed);

        let may_fork = self.traced && !job.fresh && !self.watches_hand_overs;
        if let Some(point) = self.fork_point.take_if(|_| may_fork) {
            match self.run_copy(point, &job, &plan)? {
                Some(outcome) => return Ok(outcome),
                None => self.empty_folder()?,
            }
        }
        if let Some(server) = self.server.take_if(|_| may_fork) {
            return self.run_forked(&job, &plan, server);
        }
        journal.may_fork.store(may_fork, Relaxed);
        journal.manifest.clear();
        let (process, ending) = self.follow_new_process(&job, &plan)?;
        match ending {
            Ending::Trial(observed) => self.conclude(&plan, process, *observed),
            Ending::Ready(thread, family) => {
                if let Some((cores, position)) = &self.own_core {
                    cores.confine(process.child.pid, *position);
                }
                let server = ForkServer {
                    process,
                    thread,
                    manifest: Arc::new(journal.manifest.read().unwrap_or_default()),
                    scratch: family.processes[&family.root].scratch,
                    lineage: family.lineage,
                };
                self.run_forked(&job, &plan, server)
            }
        }
    }

    /// `None` if the command cannot be forked. That is then not tried again.
    fn run_copy(&mut self, point: ForkPoint, job: &Job, plan: &Plan) -> Result<Option<Outcome>> {
        if self.snapshot.is_none() {
            let schedule = Schedule::default();
            let start_up = Job {
                fork_goal: Some(ForkGoal::StopAt(point)),
                cut_off: job.cut_off,
                ..Job::new(&schedule)
            };
            let (process, ending) = self.follow_new_process(&start_up, plan)?;
            match ending {
                Ending::Ready(main, family) => {
                    self.snapshot = Snapshot::new(process.child, process.output, main, *family);
                }
                Ending::Trial(observed) => {
                    let outcome = self.conclude(plan, process, *observed)?;
                    self.fork_point = Some(point).filter(|_| outcome.fate == Fate::CutOff);
                    return Ok(Some(outcome).filter(|outcome| !outcome.has_passed()));
                }
            }
        }
        // What the start-up has put into the trial's folder, only the first copy would find there.
        let has_left_nothing = self.folder.as_ref().is_none_or(TrialFolder::is_empty);
        let Some(mut snapshot) = self.snapshot.take().filter(|_| has_left_nothing) else {
            return Ok(None);
        };
        let Some((main, family)) = snapshot.copy(&mut self.tracer) else {
            log::debug!("the command cannot be forked");
            return Ok(None);
        };
        let first = Some(TraceeEvent::Stopped(main, Stop::Interrupted));
        let mut outcome = self.follow_fork(
            job,
            plan,
            family,
            first,
            &mut snapshot.output,
            Arc::default(),
        )?;
        outcome.skipped_start_up = point.after;
        (self.fork_point, self.snapshot) = (Some(point), Some(snapshot));
        Ok(Some(outcome))
    }

    fn follow_new_process(&mut self, job: &Job, plan: &Plan) -> Result<(Started, Ending)> {
        let mut process = self.start(job)?;
        let family = Family::new(process.child.pid, Lineage::new(), None);
        let ending = self.follow(job, plan, family, None, &mut process.output)?;
        Ok((process, ending))
    }

    fn follow_fork(
        &mut self,
        job: &Job,
        plan: &Plan,
        family: Family,
        first: Option<TraceeEvent>,
        output: &mut Capture,
        manifest: Arc<Manifest>,
    ) -> Result<Outcome> {
        let Ending::Trial(observed) = self.follow(job, plan, family, first, output)? else {
            bail!("a forked trial offered to fork trials itself");
        };
        Ok(self.judge(plan, manifest, output, *observed))
    }

    fn variables_for(&mut self, job: &Job) -> Result<BTreeMap<String, String>> {
        let mut variables = self.environment.variables.clone();
        if let Some(turns) =
            (job.schedule.turns.as_ref()).filter(|turns| turns.layer == Layer::Python)
        {
            let hooks = self.python_hooks.take().map_or_else(PythonHooks::new, Ok)?;
            variables.extend(hooks.variables(
                turns,
                job.recording,
                self.environment.get("PYTHONPATH"),
            ));
            self.python_hooks = Some(hooks);
        }
        Ok(variables)
    }

    fn start(&mut self, job: &Job) -> Result<Started> {
        let (variables, journal) = (self.variables_for(job)?, self.journal.clone());
        let (words, inherited) = match self.scenario.subject() {
            Subject::Command(words) => (words.iter().map(OsString::from).collect(), None),
            Subject::CallTest => {
                let number = journal.file.as_raw_fd().to_string();
                let program = std::env::current_exe()?.into();
                let words = vec![program, trial::child::ARGUMENT.into(), number.into()];
                (words, Some(journal.file.as_fd()))
            }
        };
        let directory = self.scenario.directory.clone();
        if let Some(directory) = &directory {
            ensure!(
                Path::new(directory).is_dir(),
                "the command's folder {directory} does not exist"
            );
        }
        let (output, pipe) = Capture::new(job.keep_output)?;
        let child = self.launch(&Launch {
            words,
            variables: &variables,
            unset: job.unset,
            directory: directory.as_deref(),
            output: pipe.as_fd(),
            inherited,
            traced: self.traced,
            debuggable: job.stop_at.is_some(),
        })?;
        Ok(Started { child, output })
    }

    pub(super) fn launch(&mut self, launch: &Launch) -> Result<Child> {
        self.tracer.tick_every(Duration::ZERO);
        // The child must not inherit the confinement.
        if let Some((cores, _)) = &self.own_core {
            cores.release();
        }
        let child = Child::start(launch);
        if let Some((cores, position)) = &self.own_core {
            cores.confine(THIS_THREAD, *position);
        }
        child
    }

    fn run_forked(&mut self, job: &Job, plan: &Plan, mut server: ForkServer) -> Result<Outcome> {
        let pid = server.process.child.pid;
        server.thread.resume(0);
        let mut first = None;
        let root;
        (server.thread, root) = loop {
            match self.tracer.next_event().context("lost track of a trial")? {
                Some(TraceeEvent::Stopped(thread, Stop::Birth(child, _)))
                    if thread.tid() == pid =>
                {
                    break (thread, child);
                }
                Some(TraceeEvent::Stopped(thread, stop)) if thread.tid() == pid => {
                    thread.resume(stop.signal());
                }
                Some(TraceeEvent::Ended(tid, _)) if tid == pid => {
                    server.process.child.is_ours = false;
                    return Err(self.death_of_server());
                }
                // The new trial may report before its parent does.
                Some(event @ TraceeEvent::Stopped(..)) => first = Some(event),
                // A handler of the libraries' may have locked the fork up.
                None if crate::interrupt::requested() => bail!(crate::interrupt::Interrupted),
                Some(TraceeEvent::Ended(..)) | None => {}
            }
        };
        let family = Family::new(root, server.lineage.clone(), server.scratch);
        let (output, manifest) = (&mut server.process.output, server.manifest.clone());
        let outcome = self.follow_fork(job, plan, family, first, output, manifest)?;
        self.server = Some(server);
        Ok(outcome)
    }

    pub fn has_fork_server(&self) -> bool {
        self.server.is_some()
    }

    /// Lets the fork server exit as any program would. Its libraries may have a lock file to remove.
    pub fn retire_fork_server(&mut self) {
        const LONGEST: Duration = Duration::from_secs(2);
        let Some(ForkServer {
            mut process,
            thread,
            ..
        }) = self.server.take()
        else {
            return;
        };
        self.journal.may_fork.store(false, Relaxed);
        thread.resume(0);
        let give_up = Instant::now() + LONGEST;
        while process.child.is_ours && Instant::now() < give_up {
            match self.tracer.next_event() {
                Ok(Some(TraceeEvent::Stopped(thread, stop))) => _ = thread.resume(stop.signal()),
                Ok(Some(TraceeEvent::Ended(tid, _))) => {
                    process.child.is_ours = tid != process.child.pid
                }
                Ok(None) => process.output.drain(),
                Err(_) => break,
            }
        }
    }

    fn death_of_server(&self) -> anyhow::Error {
        match self.journal.failure.read::<Failure>() {
            Some(failure) => failure.into(),
            None => anyhow::anyhow!("the process that forks the trials has died"),
        }
    }

    fn follow(
        &mut self,
        job: &Job,
        plan: &Plan,
        family: Family,
        first: Option<TraceeEvent>,
        output: &mut Capture,
    ) -> Result<Ending> {
        let client = self.scenario.client.clone();
        let client = client
            .map(|line| self.start_shell(&line, job))
            .transpose()?;
        let (scenario, journal) = (&self.scenario, &**self.journal);
        let should_stop = |fate: &Fate| {
            job.stop_at.is_some_and(|kind| {
                let findings = checks::judge(Evidence {
                    scenario,
                    manifest: &journal.manifest.read().unwrap_or_default(),
                    record: &journal.record(plan),
                    fate,
                });
                findings.iter().any(|finding| finding.kind == kind)
            })
        };
        let detail = if job.watch_start_up {
            Some(Detail::Whole)
        } else {
            self.watches_hand_overs.then_some(Detail::HandOver)
        };
        let setting = Setting {
            job,
            detail: detail.filter(|_| self.traced),
            call_test: (scenario.subject() == Subject::CallTest)
                .then_some(CallTest { journal, plan }),
            client: client.map(Client::new),
            folders: &self.folders,
            timeout: scenario.timeout,
            traced: self.traced,
            tracer: &mut self.tracer,
            output,
            should_stop: &should_stop,
        };
        Session::new(setting, family).run(first)
    }

    fn conclude(&self, plan: &Plan, mut process: Started, observed: Observed) -> Result<Outcome> {
        // One that outlives SIGKILL is stuck in a driver, and waiting for it would stall us too.
        process.child.is_ours = false;
        let manifest = Arc::new(self.journal.manifest.read().unwrap_or_default());
        let outcome = self.judge(plan, manifest, &mut process.output, observed);
        if outcome.stopped.is_some() {
            // Under a debugger it may print again, and must not find the pipe closed.
            std::mem::forget(process);
        }
        Ok(outcome)
    }

    fn judge(
        &self,
        plan: &Plan,
        manifest: Arc<Manifest>,
        output: &mut Capture,
        observed: Observed,
    ) -> Outcome {
        let record = self.journal.record(plan);
        let mut outcome = Outcome::new(&self.scenario, manifest, record, output.take(), observed);
        if let Some(failure) = self.journal.failure.read() {
            outcome.failure = Some(failure);
        }
        outcome
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.retire_fork_server();
    }
}
