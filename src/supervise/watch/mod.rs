//! Follows one trial from its start to its fate: the loop over ptrace events and clock ticks.

mod ending;
mod hang;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use super::Job;
use super::director::Director;
use super::loads::Loads;
use super::outcome::Observed;
use super::process::{Event, Process, Ticker, next_event};
use super::stacks::RawStack;
use super::threads::{State, Thread, Threads};
use crate::arch::{Registers, Trap};
use crate::checks::{Fate, Scene};
use crate::journal::{Journal, Stage, now};
use crate::scenario::{Actor, Plan, Scenario};
use hang::Vigil;

const TICK: Duration = Duration::from_millis(4);
/// While the director waits to see a thread block, which no event announces.
const QUICK_TICK: Duration = Duration::from_micros(200);

pub struct Watch<'a> {
    process: &'a mut Process,
    job: &'a Job<'a>,
    scenario: &'a Scenario,
    plan: &'a Plan,
    journal: &'static Journal,
    /// Whether a trial that meets this fate is to be left stopped for a debugger.
    should_stop: &'a dyn Fn(&Fate) -> bool,

    /// The trial's process: `process` itself, or a fork of it. `None` while the fork is awaited.
    root: Option<Pid>,
    threads: Threads,
    /// Threads that reported before their parent announced them.
    early: Vec<Pid>,
    born: [usize; 2],
    awaits_exec: bool,
    director: Option<Director<'a>>,
    loads: Loads,
    vigil: Vigil,
    /// The last fatal signal or call of `exit`.
    incident: Option<(Scene, RawStack)>,
    stacks: Vec<RawStack>,
}

impl<'a> Watch<'a> {
    pub fn new(
        process: &'a mut Process,
        job: &'a Job<'a>,
        scenario: &'a Scenario,
        plan: &'a Plan,
        journal: &'static Journal,
        should_stop: &'a dyn Fn(&Fate) -> bool,
    ) -> Self {
        Self {
            awaits_exec: process.traced && !process.is_server,
            process,
            job,
            scenario,
            plan,
            journal,
            should_stop,
            root: None,
            threads: Threads::default(),
            early: Vec::new(),
            born: [0; 2],
            director: None,
            loads: Loads::default(),
            vigil: Vigil::new(),
            incident: None,
            stacks: Vec::new(),
        }
    }

    pub fn run(mut self, ticker: &mut Ticker) -> Result<Observed> {
        let (started, clock) = (now(), Instant::now());
        let pid = self.process.pid;
        self.threads
            .0
            .insert(pid, Thread::new(pid, None, State::Running));
        if self.process.is_server {
            self.threads.resume(pid)
        } else {
            self.adopt(pid)
        }

        let fate = self.follow(ticker);
        ticker.every(TICK);
        let stopped = fate.as_ref().ok().and_then(|fate| self.wrap_up(fate));
        if stopped.is_none() {
            self.kill_all();
        }
        let (holds, breakpoints) = self
            .director
            .map(|director| (director.holds, director.breakpoints))
            .unwrap_or_default();
        let (visits, left_out_large) = breakpoints
            .map(|breakpoints| (breakpoints.visits, breakpoints.left_out_large))
            .unwrap_or_default();
        let (elapsed, stalled) = (clock.elapsed(), self.vigil.idle());
        Ok(Observed {
            fate: fate?,
            stacks: self.stacks,
            holds,
            visits,
            left_out_large,
            loads: self.loads.0,
            stopped,
            started,
            elapsed,
            stalled,
        })
    }

    fn adopt(&mut self, root: Pid) {
        self.root = Some(root);
        let turns = self
            .job
            .schedule
            .turns
            .as_ref()
            .filter(|_| self.process.traced);
        self.director =
            turns.map(|turns| Director::new(turns, self.job.survey, self.plan.threads, root));
    }

    fn follow(&mut self, ticker: &mut Ticker) -> Result<Fate> {
        let mut next_tick = Instant::now() + TICK;
        loop {
            let is_directing = self
                .director
                .as_ref()
                .is_some_and(|director| director.has_moves(&self.threads));
            ticker.every(if is_directing { QUICK_TICK } else { TICK });
            let event = next_event().context("lost track of a trial")?;
            if let Some(fate) = event
                .map(|(tid, event)| self.on_event(tid, event))
                .transpose()?
                .flatten()
            {
                return Ok(fate);
            }
            // After a thread was merely waved on, there is no point in asking whether it has blocked.
            let was_waved_on = event.is_some_and(|(tid, _)| {
                self.threads
                    .0
                    .get(&tid)
                    .is_some_and(|thread| !thread.state.is_stopped())
            });
            let is_due = Instant::now() >= next_tick;
            if let Some(director) = self.director.as_mut().filter(|_| is_due || !was_waved_on)
                && director.advance(&mut self.threads)?
            {
                self.vigil.note_progress();
            }
            if is_due {
                next_tick = Instant::now() + TICK / 2;
                self.process.output.drain();
                if let Some(fate) = if (self.job.cut_off)() {
                    Some(Fate::CutOff)
                } else {
                    self.look_for_hang()
                } {
                    return Ok(fate);
                }
            }
        }
    }

    fn on_event(&mut self, tid: Pid, event: Event) -> Result<Option<Fate>> {
        if let Event::Ended(status) = event {
            return self.on_end(tid, status);
        }
        let Some(thread) = self.threads.0.get_mut(&tid) else {
            self.early.push(tid);
            return Ok(None);
        };
        let (process, was_stepping) = (
            thread.process,
            std::mem::replace(&mut thread.state, State::Stopped) == State::Stepping,
        );
        let lifted = thread.lifted.take();
        if let (Some(address), Some(director)) = (lifted, &mut self.director) {
            director.replace(address);
        }
        match event {
            Event::NewThread | Event::NewProcess => self.on_birth(tid, process, event),
            Event::Signal(libc::SIGTRAP) if std::mem::take(&mut self.awaits_exec) => {
                let follow = Options::PTRACE_O_TRACECLONE
                    | Options::PTRACE_O_TRACEFORK
                    | Options::PTRACE_O_TRACEVFORK
                    | Options::PTRACE_O_TRACEEXEC;
                ptrace::setoptions(tid, follow | Options::PTRACE_O_EXITKILL)
                    .context("cannot trace a trial")?;
                self.on_exec(tid);
            }
            Event::Exec => {
                // The thread that called `exec` has taken its leader's id, and its own will never report.
                let former =
                    ptrace::getevent(tid).map_or(tid, |former| Pid::from_raw(former as i32));
                self.threads
                    .0
                    .retain(|&other, _| other != former || other == tid);
                self.on_exec(tid);
            }
            Event::Signal(libc::SIGTRAP) => return Ok(self.on_trap(tid, process, was_stepping)),
            Event::Signal(libc::SIGSTOP)
                if self
                    .director
                    .as_ref()
                    .is_some_and(|director| director.sets_aside(tid)) =>
            {
                self.threads.set(tid, State::SetAside)
            }
            // Our own interruptions, and a new thread's first report. A trial is never left stopped by job control.
            Event::Signal(libc::SIGSTOP | libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU) => {
                return Ok(self.step_or_resume(tid));
            }
            Event::Signal(signal) => return Ok(self.on_signal(tid, process, signal)),
            Event::Ended(_) => unreachable!("handled above"),
        }
        Ok(None)
    }

    fn on_end(&mut self, tid: Pid, status: i32) -> Result<Option<Fate>> {
        self.threads.0.remove(&tid);
        self.early.retain(|&early| early != tid);
        self.director
            .iter_mut()
            .for_each(|director| director.forget(tid));
        self.vigil.stop_stepping();
        if tid == self.process.pid {
            self.process.is_ours = false;
            let was_server = std::mem::take(&mut self.process.is_server);
            ensure!(
                !was_server
                    || self
                        .journal
                        .failure
                        .read::<crate::journal::Failure>()
                        .is_some(),
                "the process that forks the trials has died"
            );
            if was_server {
                return Ok(Some(Fate::CutOff));
            }
        }
        let scene = self
            .incident
            .as_ref()
            .map(|(scene, _)| scene.clone())
            .unwrap_or_default();
        Ok((Some(tid) == self.root).then(|| Fate::from_wait_status(status, scene)))
    }

    fn on_birth(&mut self, parent: Pid, process: Pid, event: Event) {
        let Ok(child) = ptrace::getevent(parent).map(|child| Pid::from_raw(child as i32)) else {
            return;
        };
        let thread = if event == Event::NewProcess {
            self.loads.on_fork(process, child);
            Thread::new(child, None, State::Announced)
        } else {
            Thread::new(
                process,
                (Some(process) == self.root).then(|| self.next_actor(parent)),
                State::Announced,
            )
        };
        self.threads.0.insert(child, thread);
        if self.root.is_none() {
            // The server stays in its fork until the next trial.
            self.threads.0.remove(&parent);
            self.adopt(child);
        } else {
            self.threads.resume(parent);
        }
        if let Some(position) = self.early.iter().position(|&early| early == child) {
            self.threads.resume(self.early.swap_remove(position));
        }
    }

    /// During the race the main thread starts the racers, in order, and nothing else.
    fn next_actor(&mut self, parent: Pid) -> Actor {
        let is_racer = Some(parent) == self.root && self.journal.stage() == Stage::Racing;
        let count = &mut self.born[usize::from(is_racer)];
        *count += 1;
        if is_racer {
            Actor::Racer((*count - 1) % self.plan.threads)
        } else {
            Actor::Helper(*count - 1)
        }
    }

    fn on_exec(&mut self, tid: Pid) {
        if self.job.watch_loads {
            self.loads.on_exec(tid);
        }
        self.vigil.note_progress();
        self.threads.resume(tid);
    }

    fn on_trap(&mut self, tid: Pid, process: Pid, was_stepping: bool) -> Option<Fate> {
        let (code, registers) = (
            ptrace::getsiginfo(tid).ok()?.si_code,
            Registers::of(tid).ok()?,
        );
        if code != libc::SI_KERNEL {
            return if was_stepping && code > 0 {
                self.step_or_resume(tid)
            } else {
                self.on_signal(tid, process, libc::SIGTRAP)
            };
        }
        self.vigil.stop_stepping();
        match registers.trap().filter(|_| !self.scenario.is_command()) {
            Some(Trap::Gate { round, .. }) => {
                // Round 0 is kept for threads that have not reached a gate yet.
                self.threads.0.get_mut(&tid)?.round = round + 1;
                self.threads.set(tid, State::AtGate);
            }
            Some(Trap::LastGate) => self.threads.set(tid, State::AtLastGate),
            Some(Trap::Ready) => {
                (self.process.is_server, self.root, self.director) = (true, None, None);
                self.threads.resume(tid);
            }
            Some(Trap::Exit { status }) => {
                self.note_incident(tid, format!("called exit({status})"));
                if (self.should_stop)(&Fate::Exited(status)) {
                    return Some(Fate::Exited(status));
                }
                self.threads.resume(tid);
            }
            None if self.loads.on_breakpoint(tid, process, registers) => {
                self.vigil.note_progress();
                self.threads.resume(tid);
            }
            None if self.director.as_mut().is_some_and(|director| {
                director.on_breakpoint(tid, registers, &mut self.threads)
            }) =>
            {
                if self.job.survey.is_some() {
                    self.vigil.note_progress();
                }
            }
            None => return self.on_signal(tid, process, libc::SIGTRAP),
        }
        None
    }

    fn name_of(&self, tid: Pid) -> String {
        let forked_child = Pid::from_raw(self.journal.child_pid.load(Relaxed));
        let first_racer = self.journal.tids[..self.plan.threads]
            .iter()
            .position(|racer| racer.load(Relaxed) == tid.as_raw());
        match self.threads.0.get(&tid) {
            _ if tid == forked_child => "thread-0 (the forked child)".into(),
            Some(Thread {
                actor: Some(actor), ..
            }) => actor.to_string(),
            Some(_) if Some(tid) == self.root => "main".into(),
            Some(thread) if thread.process == tid => format!("process {tid}"),
            Some(thread) => format!("thread {tid} of process {}", thread.process),
            None => {
                first_racer.map_or_else(
                    || "a thread".into(),
                    |index| Actor::Racer(index).to_string(),
                ) + ", which has ended"
            }
        }
    }
}
