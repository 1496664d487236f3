//! What came of one supervised trial.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::unistd::Pid;

use super::force::Forcing;
use super::job::StallRules;
use super::observers::{ForkPoint, Waits};
use super::output::Output;
use super::record::{Location, Site, Trace};
use super::stacks::ThreadStack;
use crate::checks::{self, Evidence, Fate, ToolNeverLoaded};
use crate::elf::file_name;
use crate::finding::{Activity, Finding, Frame, Kind, Span, Stack};
use crate::journal::{Failure, Manifest, Record, Stage};
use crate::lapses::Lapse;
use crate::note::Note;
use crate::ranks;
use crate::scenario::{Actor, During, Scenario, Schedule, Subject};
use crate::startup::{Happening, History, signal_name};

/// The thread that crashed.
pub struct Victim {
    pub thread: Actor,
    /// Of a memory fault, and whether nothing at all was there.
    pub address: Option<u64>,
    pub is_unmapped: bool,
    /// What its stack and those of the others show.
    pub cause: Option<String>,
}

/// What the supervisor saw from outside.
pub struct Observed {
    pub fate: Fate,
    pub was_traced: bool,
    /// What went unseen of it.
    pub lapses: Vec<Lapse>,
    /// Of the thread that crashed or exited, or of all in a hang.
    pub stacks: Vec<ThreadStack>,
    pub forcing: Forcing,
    pub trace: Trace,
    /// Of all threads if the job counted them, and otherwise of those that took turns.
    pub waits: BTreeMap<Actor, Waits>,
    /// The variables of the environment that were looked up, if the job watched for that.
    pub variables: BTreeSet<String>,
    pub victim: Option<Victim>,
    /// Who waits for whom in a hang, as far as that is known.
    pub hang_cause: Option<String>,
    /// It timed out while it only waited for somebody to connect.
    pub was_idle_server: bool,
    /// With what the client printed. The outcome moves it into its findings.
    pub(super) client_failure: Option<(Finding, Output)>,
    /// If start-ups were watched. The outcome moves it into its record.
    pub(super) history: Option<History>,
    /// A process with threads got a signal that it ignores, which untraced it would not have.
    pub met_ignored_signal: bool,
    /// The latest, if the job looked for one.
    pub fork_point: Option<ForkPoint>,
    /// Whether any thread or process ran besides the test threads and the main thread.
    pub has_helpers: bool,
    /// Whether it was seen to start a process. Untraced, that could crash or stay behind unseen.
    pub has_children: bool,
    /// On a child whose death was taken for a test of the machine.
    pub feature_test: Option<Note>,
    /// On what would have crashed it under an older glibc.
    pub older_glibc_note: Option<Note>,
    /// The process that was left stopped for a debugger.
    pub stopped: Option<Pid>,
    pub started: u64,
    /// When its fate was met. Clearing up after it counts towards `elapsed` too.
    pub ended: u64,
    pub elapsed: Duration,
    /// If it timed out, how long it had been stuck.
    pub stalled: Duration,
    /// The longest that it went without progress.
    pub longest_quiet: Duration,
}

pub struct Outcome {
    /// The gravest first. They lack stacks and the like until they are [`Outcome::illustrated`].
    pub findings: Vec<Finding>,
    /// Why the trial says nothing: it could not load or start what it needs.
    pub failure: Option<Failure>,
    pub missing_tool: Option<ToolNeverLoaded>,
    pub manifest: Arc<Manifest>,
    pub record: Record,
    pub output: Output,
    /// It had hand-overs to a profiler that only a watcher outside can see.
    pub needs_watching: bool,
    /// A second run was made while it stood still.
    pub was_beside_copy: bool,
    /// Of a trial that was forked from a command, how long that had run by then.
    pub(super) skipped_start_up: Duration,
    during: Option<During>,
    /// When each call began that returned what it should not have.
    failed_calls: Vec<u64>,
    observed: Observed,
}

impl std::ops::Deref for Outcome {
    type Target = Observed;

    fn deref(&self) -> &Observed {
        &self.observed
    }
}

impl Outcome {
    pub(super) fn new(
        scenario: &Scenario,
        manifest: Arc<Manifest>,
        mut record: Record,
        output: Output,
        mut observed: Observed,
    ) -> Self {
        let (mut needs_watching, client_failure) = (false, observed.client_failure.take());
        if let Some(history) = observed.history.take() {
            needs_watching = tells_more(&history, &record.history);
            if observed.fate == Fate::Exited(0) {
                let folder = Path::new(scenario.directory.as_deref().unwrap_or("."));
                observed
                    .lapses
                    .extend(history.hand_off(&scenario.command, folder));
            }
            record.set_history(history);
        }
        // A sanitizer in a child process or a command reaches us only through what it prints.
        record.sanitizer = record.sanitizer.or_else(|| output.sanitizer_summary());
        let evidence = Evidence {
            scenario,
            manifest: &manifest,
            record: &record,
            fate: &observed.fate,
        };
        let missing_tool = evidence.tool_never_loaded();
        let mut findings = Vec::new();
        if observed.fate != Fate::CutOff {
            findings = checks::judge(evidence);
            if findings.is_empty() {
                findings.extend(missing_tool.as_ref().and_then(ToolNeverLoaded::as_finding));
            }
        }
        let mut failed_calls = Vec::new();
        if !findings.is_empty() {
            failed_calls = checks::failed_calls(scenario, &record)
                .map(|call| call.started)
                .collect();
        }
        let mut outcome = Self {
            findings,
            failure: loader_failure(evidence, &output),
            missing_tool,
            needs_watching,
            was_beside_copy: false,
            skipped_start_up: Duration::ZERO,
            during: scenario.during,
            failed_calls,
            manifest,
            record,
            output,
            observed,
        };
        // The server's own fault says more.
        if outcome.has_passed() {
            outcome.add_failure(client_failure);
        }
        outcome
    }

    /// A trial that ran in no process.
    #[cfg(test)]
    pub fn imagined(fate: Fate, forcing: Forcing, trace: Trace) -> Self {
        let observed = Observed {
            fate,
            was_traced: true,
            lapses: Vec::new(),
            stacks: Vec::new(),
            forcing,
            trace,
            waits: BTreeMap::new(),
            variables: BTreeSet::new(),
            victim: None,
            hang_cause: None,
            was_idle_server: false,
            client_failure: None,
            history: None,
            met_ignored_signal: false,
            fork_point: None,
            has_helpers: true,
            has_children: false,
            feature_test: None,
            older_glibc_note: None,
            stopped: None,
            started: 0,
            ended: 0,
            elapsed: Duration::ZERO,
            stalled: Duration::ZERO,
            longest_quiet: Duration::ZERO,
        };
        let scenario = Scenario {
            command: vec!["imagined".into()],
            ..Scenario::default()
        };
        Self::new(
            &scenario,
            Arc::default(),
            Record::default(),
            Output::default(),
            observed,
        )
    }

    /// One that has aborted, with the cause that its stacks show.
    #[cfg(test)]
    pub fn imagined_crash(cause: Option<&str>) -> Self {
        let fate = Fate::Killed(libc::SIGABRT, checks::CrashPlace::default());
        let mut outcome = Self::imagined(fate, Forcing::default(), Trace::default());
        outcome.observed.victim = Some(Victim {
            thread: Actor::TestThread(0),
            address: None,
            is_unmapped: false,
            cause: cause.map(String::from),
        });
        outcome
    }

    #[cfg(test)]
    pub fn lasting(mut self, elapsed: Duration) -> Self {
        self.observed.elapsed = elapsed;
        self
    }

    /// What is to be said of it whatever its verdict.
    pub fn notes(&self) -> impl Iterator<Item = Note> {
        let unseen = self.lapses.iter().cloned().map(Note::Unseen);
        unseen.chain(self.feature_test.clone())
    }

    /// Whether it took part in the MPI or PyTorch job that regtest itself is a rank of.
    pub(super) fn has_joined_outer_job(&self) -> bool {
        let mut processes = self.record.history.processes.iter();
        let (in_mpi, in_torch) = (ranks::is_in_mpi_job(), ranks::is_in_torch_job());
        processes.any(|process| {
            in_mpi && process.loads().any(|load| load.module.is_mpi())
                || in_torch && process.has_connected && process.has_loaded("libtorch_cpu.so")
        })
    }

    pub fn has_passed(&self) -> bool {
        self.fate == Fate::Exited(0) && self.findings.is_empty() && self.failure.is_none()
    }

    /// That of a shell command, with what it printed.
    pub(super) fn add_failure(&mut self, failure: Option<(Finding, Output)>) {
        let Some((finding, output)) = failure else {
            return;
        };
        self.findings.push(finding);
        if !output.excerpt().is_empty() {
            self.output = output;
        }
    }

    /// Fails if it ran a server that no client used, which tests nothing.
    pub fn require_use_of_server(&self, scenario: &Scenario) -> Result<()> {
        let timeout = humantime::format_duration(scenario.timeout);
        ensure!(
            !self.was_idle_server || scenario.client.is_some(),
            "the command has only waited for a connection for {timeout}, as a server does. Give it requests with \
             --client 'SHELL', and regtest ends it when that is done. If it should have ended by itself, it hangs"
        );
        ensure!(
            !self.was_idle_server,
            "the client has not ended within {timeout}, and the server only waits for a connection. \
             Raise --timeout, or check where the client connects"
        );
        ensure!(
            !self.findings.is_empty() || !self.lapses.contains(&Lapse::NoConnection),
            "the server had taken no connection when it or the client ended, so nothing was tested. Both start \
             together: let the client wait until the server answers, on a TCP or Unix socket"
        );
        Ok(())
    }

    /// A trial whose check did not finish has not passed.
    pub(super) fn cut_off(&mut self) {
        self.observed.fate = Fate::CutOff;
    }

    /// The kind of its gravest fault, of those that would show without tracing too.
    pub fn kind_seen_untraced(&self) -> Option<Kind> {
        let of_hand_overs = checks::hand_overs(&self.record.history);
        let is_unseen = |finding: &Finding| of_hand_overs.iter().any(|own| own.id == finding.id);
        let first = self.findings.iter().find(|finding| !is_unseen(finding));
        first.map(|finding| finding.kind)
    }

    /// Whether the finding is a table that was refused because another thread was registering.
    pub fn is_refused_overlap(&self, finding: &Finding) -> bool {
        finding.kind == Kind::LostRegistration
            && finding.race
            && self.record.history.has_refused_overlap()
    }

    /// Whether the profiler took a table while another thread was held at its call of the profiler.
    pub fn has_overtaken_hand_over(&self, schedule: &Schedule) -> bool {
        let deliveries = self
            .record
            .history
            .events()
            .filter(|event| matches!(event.what, Happening::Deliver { .. }));
        schedule
            .holds()
            .iter()
            .zip(&self.forcing.holds)
            .any(|(hold, outcome)| {
                let Some(held) = outcome
                    .catch()
                    .and_then(|catch| Some(catch.at..catch.released()?))
                else {
                    return false;
                };
                let mut meanwhile = deliveries
                    .clone()
                    .filter(|event| held.contains(&event.started));
                meanwhile.any(|event| {
                    event
                        .caller
                        .code
                        .and_then(Location::of_call)
                        .is_some_and(|call| Site::from(call).is_held_by(hold))
                })
            })
    }

    /// The functions under test that are on the stack of a thread that crashed.
    pub fn crashed_in(&self) -> Vec<Site> {
        let stacks = self.stacks.iter().filter(|_| self.victim.is_some());
        let frames = stacks.flat_map(|stack| stack.stack.tested_frames());
        frames
            .map(|(module, offset)| Location { module, offset }.function().into())
            .collect()
    }

    pub fn finding(&self, id: &str) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.id == id)
    }

    /// How long a trial like this one may stall before that is suspicious.
    pub fn suspicious_stall(&self) -> Duration {
        const SHORTEST: Duration = Duration::from_millis(250);
        let busy = match self.fate.is_timeout() {
            true => self.elapsed.saturating_sub(self.stalled),
            false => self.elapsed,
        };
        SHORTEST.max((self.skipped_start_up + busy) * 10)
    }

    /// For trials that repeat this one. If it hung, they need not wait as long to say so.
    pub fn stall_rules_after(&self) -> StallRules {
        let has_hung = matches!(self.fate, Fate::Hung(_));
        StallRules {
            shortened: has_hung.then(|| self.suspicious_stall()),
            may_be_slow: !has_hung,
            lifts_stages: false,
        }
    }

    /// The calls, registrations and holds. A command shows as one span.
    pub fn timeline(&self, schedule: &Schedule) -> Vec<Span> {
        let mut spans = self.record.timeline(&self.manifest);
        for span in spans.iter_mut().filter(|span| span.result.is_some()) {
            span.has_failed |= self.failed_calls.contains(&span.started);
        }
        spans.extend(self.lifecycle_span());
        for (hold, outcome) in schedule.holds().iter().zip(&self.forcing.holds) {
            let Some((catch, site)) = outcome.catch().zip(Site::of(hold)) else {
                continue;
            };
            spans.push(Span {
                thread: catch.thread.to_string(),
                activity: Activity::Hold,
                name: match site {
                    Site::Instruction(at) => format!("held at {}", at.module.place(at.offset)),
                    Site::Named(_) => format!("held {}", site.position()),
                },
                started: catch.at,
                ended: catch.released(),
                result: None,
                has_failed: false,
            });
            if let Some(partner) = &catch.partner {
                let name = "reaches the other side of the conflict";
                spans.push(moment(&partner.thread, name, partner.at));
            }
        }
        if schedule.is_of_command() && !spans.is_empty() {
            spans.extend(self.ending_span());
        }
        if spans.is_empty() {
            spans.push(Span {
                thread: "main".into(),
                activity: Activity::Trial,
                name: "trial".into(),
                started: self.started,
                ended: Some(self.started + self.elapsed.as_nanos() as u64),
                result: None,
                has_failed: false,
            });
        }
        spans
    }

    fn lifecycle_span(&self) -> Option<Span> {
        let name = match self.during? {
            During::Exit => "calls exit",
            During::Fork => "forks",
            During::Constructor => "enters a constructor",
        };
        let at = self.record.during_at;
        (at > 0).then(|| moment(&Actor::TestThread(0), name, at))
    }

    fn ending_span(&self) -> Option<Span> {
        let Fate::Killed(signal, _) = self.fate else {
            return None;
        };
        let victim = &self.victim.as_ref()?.thread;
        let name = format!("gets {}", signal_name(signal));
        Some(moment(victim, &name, self.ended))
    }

    /// A tail call leaves no frame of the step's function, so the journal supplies it.
    fn symbolise(&self, raw: &ThreadStack) -> Stack {
        let mut stack = raw.symbolise();
        let mut calls = self.record.unfinished_calls();
        if let Some(open) = calls.find(|open| Some(open.call.thread) == raw.test_thread)
            && let Some(Some(step)) = self.manifest.steps.get(open.call.step)
            && !stack
                .frames
                .iter()
                .any(|frame| frame.function.contains(&step.symbol))
        {
            stack.frames.push(Frame {
                function: format!("{} (no frame left)", step.symbol),
                library: file_name(&step.file),
                source: None,
                is_runtime: false,
                is_own: false,
            });
        }
        stack
    }

    /// As this trial shows it. Another trial of the same fault may have cast its threads otherwise.
    pub fn cause_of(&self, finding: &Finding) -> Option<String> {
        if finding.kind == Kind::Hang {
            return self.hang_cause.clone();
        }
        let victim = self.victim.as_ref().filter(|_| finding.kind == Kind::Crash);
        let own = self.finding(&finding.id).unwrap_or(finding).cause.clone();
        own.or_else(|| victim?.cause.clone())
    }

    /// One of this trial's findings, with the evidence that a report shows.
    pub fn illustrated(&self, finding: &Finding, schedule: &Schedule) -> Finding {
        let mut finding = finding.clone();
        if matches!(finding.kind, Kind::Crash | Kind::Hang | Kind::Exit) {
            finding.stacks = self
                .stacks
                .iter()
                .map(|stack| self.symbolise(stack))
                .collect();
        }
        finding.cause = self.cause_of(&finding);
        finding.output = self.output.excerpt();
        finding.timeline = self.timeline(schedule);
        finding
    }
}

/// Whether watching from `outside` showed a hand-over that the trial did not see from `inside`.
fn tells_more(outside: &History, inside: &History) -> bool {
    let offers = |history: &History| {
        let events = history.events();
        events.filter(|event| event.registers().is_some()).count()
    };
    let mut events = outside.events();
    offers(outside) > offers(inside)
        || events.any(|event| {
            event.attached().is_some() || matches!(event.what, Happening::ForceConfigure { .. })
        })
        || !checks::hand_overs(outside).is_empty()
}

fn moment(thread: &Actor, name: &str, at: u64) -> Span {
    Span {
        thread: thread.to_string(),
        activity: Activity::Lifecycle,
        name: name.into(),
        started: at,
        ended: Some(at),
        result: None,
        has_failed: false,
    }
}

/// The loader's refusals reach us only as text. They are failures to load, not faults of the calls.
fn loader_failure(evidence: Evidence, output: &Output) -> Option<Failure> {
    const REFUSALS: [&str; 3] = [
        "symbol lookup error",
        "error while loading shared libraries",
        "not found (required by",
    ];
    let scenario = evidence.scenario;
    // A call test checks its own preloads.
    let has_preloads = !scenario.preload.is_empty() || scenario.env.contains_key("LD_PRELOAD");
    let checks_preloads = scenario.subject() != Subject::CallTest && has_preloads;
    let is_early =
        matches!(evidence.fate, Fate::Exited(1 | 127)) && evidence.record.stage < Stage::Calling;
    let message = match output.line_with(&["cannot be preloaded"]) {
        Some(line) if checks_preloads => line,
        _ if is_early => output.line_with(&REFUSALS)?,
        _ => return None,
    };
    Some(Failure {
        is_load_error: true,
        message,
    })
}
