//! Follows one trial from its start to its fate: the loop over stops and clock ticks.

mod calls;
mod describe;
mod ending;
mod observers;
mod server;
mod signals;
mod stalls;
mod stops;
mod turns;

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::unistd::Pid;

use super::Job;
use super::calls::Folders;
use super::family::Family;
use super::force::Driver;
use super::hang::HangDetector;
use super::observers::Detail;
use super::outcome::Observed;
use super::output::Capture;
use super::record::Recorder;
use super::shared_core::SharedCore;
use super::stacks::ThreadStack;
use crate::checks::Fate;
use crate::elf::Module;
use crate::inspect::Image;
use crate::journal::{Journal, now};
use crate::lapses;
use crate::scenario::{Layer, Plan};
use crate::tracee::{Stop, Stopped, TraceeEvent, Tracer};
use observers::Observers;
pub use server::Client;

const TICK: Duration = Duration::from_millis(4);
/// While the scheduler waits to see a thread block, which no event announces.
const QUICK_TICK: Duration = Duration::from_micros(100);
/// How long calls may take before it is worth a closer look, where the schedule does not say.
const UNHURRIED: Duration = Duration::from_millis(50);
/// The same for a single run whose timing is on show. A closer look would halve its speed.
const UNHURRIED_START_UP: Duration = Duration::from_secs(5);

/// What a call test has and a command lacks.
#[derive(Clone, Copy)]
pub struct CallTest<'a> {
    pub journal: &'a Journal,
    pub plan: &'a Plan,
}

/// What a session works with.
pub struct Setting<'a> {
    pub job: &'a Job<'a>,
    pub call_test: Option<CallTest<'a>>,
    pub client: Option<Client>,
    pub folders: &'a Folders,
    pub timeout: Duration,
    pub traced: bool,
    /// How much of the start-up is recorded, if any.
    pub detail: Option<Detail>,
    pub tracer: &'a mut Tracer,
    pub output: &'a mut Capture,
    /// Whether a trial that meets this fate is to be left stopped for a debugger.
    pub should_stop: &'a dyn Fn(&Fate) -> bool,
}

pub enum Ending {
    Trial(Box<Observed>),
    /// The process has loaded its libraries or come to its fork point, and is stopped for trials to be forked from it.
    Ready(Stopped, Box<Family>),
}

/// Why the loop ends.
enum End {
    Fate(Fate),
    Ready(Stopped),
}

pub struct Session<'a> {
    setting: Setting<'a>,
    family: Family,
    observers: Observers<'a>,
    detector: HangDetector,
    /// The processes in which threads can meet.
    begun: HashSet<Pid>,
    /// The last reading of whatever shows progress.
    progress: u64,
    /// Threads that reported before their parent announced them; `None` if they have ended.
    early: BTreeMap<Pid, Option<(Stopped, Stop)>>,
    /// What came while we waited for some threads to stop.
    postponed: Vec<TraceeEvent>,
    /// The libraries that have been loaded at some time. Loading one again is no progress.
    seen_libraries: HashSet<*const Module>,
    /// In an untraced command: the programs that ran at the last look.
    images: HashSet<Image>,
    incidents: signals::Incidents,
    stacks: Vec<ThreadStack>,
    hang_cause: Option<String>,
    was_idle_server: bool,
}

impl<'a> Session<'a> {
    pub fn new(setting: Setting<'a>, mut family: Family) -> Self {
        let job = setting.job;
        family.stops_at_syscalls =
            job.counts_waits || job.on_claim.is_some() || job.schedule.layer() == Layer::Processes;
        family.awaits_connection = setting.client.is_some();
        family.shared_core = (job
            .recording
            .filter(|_| job.schedule.layer() == Layer::Native))
        .and_then(|_| SharedCore::new());
        let takes_turns = setting.traced && setting.call_test.is_some();
        let turns = job.schedule.turns.as_ref().filter(|_| takes_turns);
        let usual = match turns {
            Some(turns) => turns.patience.saturating_mul(2),
            None if job.watch_start_up => UNHURRIED_START_UP,
            None => UNHURRIED,
        };
        let timeout = setting
            .timeout
            .min(job.stall.shortened.unwrap_or(Duration::MAX));
        Self {
            observers: Observers::new(&setting),
            detector: HangDetector::new(timeout, usual, setting.traced, job.stall.may_be_slow),
            setting,
            family,
            begun: HashSet::new(),
            progress: 0,
            early: BTreeMap::new(),
            postponed: Vec::new(),
            seen_libraries: HashSet::new(),
            images: HashSet::new(),
            incidents: signals::Incidents::default(),
            stacks: Vec::new(),
            hang_cause: None,
            was_idle_server: false,
        }
    }

    /// `first` is the root's first stop, if that has come already.
    pub fn run(mut self, first: Option<TraceeEvent>) -> Result<Ending> {
        let (started, clock, was_traced) = (now(), Instant::now(), self.setting.traced);
        lapses::take();
        // A copy of a command makes no `exec`, at which this is otherwise done.
        if let (Some(TraceeEvent::Stopped(copy, _)), None) = (&first, self.setting.call_test)
            && self.command_needs_breakpoints()
        {
            self.watch_libraries(copy);
        }
        let end = self
            .follow(first)
            .and_then(|end| lapses::check().map(|()| end));
        let lapses = lapses::take();
        let ended = now();
        self.family.shared_core = None;
        self.setting.tracer.tick_every(TICK);
        let driver = self.observers.driver.as_ref();
        let was_hurried = driver.is_some_and(|driver| driver.scheduler().is_hurried);
        let fate = match end {
            Ok(End::Ready(thread)) => return Ok(Ending::Ready(thread, Box::new(self.family))),
            Ok(End::Fate(_)) if was_hurried => Ok(Fate::CutOff),
            Ok(End::Fate(fate)) => Ok(self.final_fate(fate)),
            Err(error) => Err(error),
        };
        let stopped = match &fate {
            Ok(fate) if (self.setting.should_stop)(fate) => self.leave_for_debugger(),
            _ => None,
        };
        if stopped.is_none() {
            self.kill_all();
        }
        let client_failure = self
            .setting
            .client
            .take()
            .map(Client::failure)
            .transpose()?
            .flatten();
        let (observers, lineage) = (self.observers, &self.family.lineage);
        let waits = observers.waits.unwrap_or_default().waits.into_iter();
        Ok(Ending::Trial(Box::new(Observed {
            fate: fate?,
            was_traced,
            lapses,
            stacks: self.stacks,
            forcing: observers
                .driver
                .map(|driver| driver.finish(lineage))
                .unwrap_or_default(),
            trace: (observers.recorder)
                .map(|recorder| recorder.finish(lineage))
                .unwrap_or_default(),
            waits: waits
                .map(|(thread, waits)| (lineage.actor(thread), waits))
                .collect(),
            history: observers.start_ups.map(|observer| observer.history),
            variables: observers.variables.unwrap_or_default().0,
            fork_point: observers.fork_points.and_then(|observer| observer.latest),
            has_helpers: self.family.lineage.has_helpers(),
            has_children: self.family.lineage.has_other_processes(),
            met_ignored_signal: self.incidents.met_ignored_signal,
            victim: self.incidents.victim.take(),
            hang_cause: self.hang_cause,
            was_idle_server: self.was_idle_server,
            client_failure,
            feature_test: self.incidents.feature_test_note(),
            older_glibc_note: observers
                .moving_list
                .and_then(|observer| observer.older_glibc_note),
            stopped,
            started,
            ended,
            elapsed: clock.elapsed(),
            stalled: self.detector.stuck_for(),
            longest_quiet: self.detector.longest_quiet.max(self.detector.quiet()),
        })))
    }

    fn end_at_fork_point(&mut self) -> Option<End> {
        self.observers
            .fork_points
            .as_ref()
            .filter(|observer| observer.has_arrived)?;
        self.family.take_parked(self.family.root).map(End::Ready)
    }

    fn follow(&mut self, mut event: Option<TraceeEvent>) -> Result<End> {
        let mut next_tick = Instant::now() + TICK;
        loop {
            // After a thread was merely waved on, there is no point in asking whether it has blocked.
            let mut may_have_settled = event.is_none();
            let was_at_breakpoint =
                matches!(event, Some(TraceeEvent::Stopped(_, Stop::Breakpoint)));
            if let Some(event) = event {
                let (tid, is_arrival) = match &event {
                    TraceeEvent::Stopped(thread, stop) => {
                        (thread.tid(), matches!(stop, Stop::Request(_)))
                    }
                    TraceeEvent::Ended(tid, _) => (*tid, false),
                };
                if let Some(end) = self.on_event(event).or_else(|| self.end_at_fork_point()) {
                    return Ok(end);
                }
                let thread = self.family.threads.get(&tid);
                may_have_settled = is_arrival
                    || thread.is_none_or(|thread| thread.is_parked())
                    || (self.observers.driver.as_ref()).is_some_and(Driver::is_release_due);
            }
            lapses::check()?;
            let is_due = Instant::now() >= next_tick;
            if is_due || may_have_settled {
                self.give_turn();
            }
            if is_due {
                next_tick = Instant::now() + TICK / 2;
                if let Some(fate) = self.on_tick() {
                    return Ok(End::Fate(fate));
                }
            }
            // In a large recording the next stop is near, and a thread cannot block without one.
            let is_next_stop_near = was_at_breakpoint
                && !may_have_settled
                && self
                    .observers
                    .recorder
                    .as_ref()
                    .is_some_and(Recorder::is_large);
            let is_eager = !is_next_stop_near
                && (self.observers.driver.as_ref()).is_some_and(Driver::is_eager);
            let tick = if is_eager { QUICK_TICK } else { TICK };
            self.setting.tracer.tick_every(tick);
            event = if self.postponed.is_empty() {
                self.setting
                    .tracer
                    .next_event()
                    .context("lost track of a trial")?
            } else {
                Some(self.postponed.remove(0))
            };
        }
    }
}
