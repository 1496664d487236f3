//! Runs a tiny program under the real scheduler, and writes the trace that the recorder would.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;

use super::program::{Ending, Instruction, Program, State};
use super::site;
use crate::checks::{Fate, Hang, Proof};
use crate::hunt::trial::{Lab, Trial};
use crate::supervise::{
    Arrival, Clock, Decision, Deed, Doing, Event, Forcing, Home, Lineage, Outcome, Reach, Scene,
    Scheduler, Site, ThreadId, Touch, Trace, TracedThread, Visit, What,
};

/// A program whose main thread starts the others, and fails if they end in this way.
pub struct Subject {
    pub program: Program,
    pub bad: Option<Ending>,
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Running,
    Parked,
    /// In its call of the lock with this number.
    Blocked(usize),
    Ended,
}

struct World {
    lineage: Lineage,
    state: State,
    statuses: Vec<Status>,
    now: u64,
    /// Nothing has moved for as long as any patience lasts.
    is_stalled: bool,
}

struct Machine<'a> {
    program: &'a Program,
    world: World,
    scheduler: Option<Scheduler<'a>>,
    is_recorded: bool,
    /// The threads that are past the site of their next instruction, and inside its call.
    in_call: Vec<bool>,
    visits: HashMap<Site, u32>,
    trace: Trace,
}

fn id(thread: usize) -> ThreadId {
    ThreadId(thread + 1)
}

impl Scene for World {
    fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    fn live_threads(&self) -> Vec<ThreadId> {
        let live =
            (0..self.statuses.len()).filter(|&thread| self.statuses[thread] != Status::Ended);
        live.map(id).chain([ThreadId::MAIN]).collect()
    }

    fn doing(&mut self, thread: ThreadId) -> Doing {
        let is_parked = |owner: usize| self.statuses[owner] == Status::Parked;
        match thread.0.checked_sub(1).map(|thread| self.statuses[thread]) {
            Some(Status::Blocked(lock)) if self.state.owners[lock].is_some_and(is_parked) => {
                Doing::Behind
            }
            Some(Status::Blocked(_)) | None => Doing::Blocked,
            Some(Status::Ended) => Doing::Ended,
            Some(Status::Running | Status::Parked) => Doing::Running,
        }
    }

    fn is_shut_in(&mut self, _: ThreadId) -> bool {
        true
    }

    fn wake_ups(&self, _: ThreadId) -> Option<u64> {
        None
    }

    fn now(&self) -> u64 {
        self.now
    }

    fn has_lasted(&mut self, _: Clock, _: Duration) -> bool {
        self.is_stalled
    }

    fn restart(&mut self, _: Clock) {
        self.is_stalled = false;
    }
}

impl<'a> Machine<'a> {
    fn new(program: &'a Program, trial: &'a Trial) -> Self {
        let threads = program.0.len();
        let (mut lineage, mut trace) = (Lineage::new(), Trace::default());
        for _ in 0..threads {
            trace.events.push(Event {
                thread: ThreadId::MAIN,
                what: What::Started(lineage.add(ThreadId::MAIN, true, false)),
            });
        }
        for thread in lineage.threads() {
            let traced = TracedThread {
                actor: lineage.actor(thread),
                process: nix::unistd::Pid::from_raw(1),
                handle: None,
            };
            trace.threads.insert(thread, traced);
        }
        let (turns, reach) = (trial.schedule.turns.as_ref(), Reach::of(trial.recording()));
        Self {
            program,
            world: World {
                lineage,
                state: program.start(),
                statuses: vec![Status::Running; threads],
                now: 0,
                is_stalled: false,
            },
            scheduler: turns.map(|turns| Scheduler::new(turns, trial.manner.clone(), reach)),
            is_recorded: trial.recording().is_some(),
            in_call: vec![false; threads],
            visits: HashMap::new(),
            trace,
        }
    }

    fn run(&mut self) {
        loop {
            self.world.now += 1000;
            if let Some(thread) = self
                .world
                .statuses
                .iter()
                .position(|&status| status == Status::Running)
            {
                self.step(thread);
                continue;
            }
            let Some(scheduler) = self
                .scheduler
                .as_mut()
                .filter(|scheduler| scheduler.keeps_anybody())
            else {
                return;
            };
            match scheduler.decide(&mut self.world) {
                Decision::Resume(thread) => self.world.statuses[thread.0 - 1] = Status::Running,
                _ if self.world.is_stalled => panic!("the scheduler waits for ever"),
                _ => self.world.is_stalled = true,
            }
            self.pass_notices_on();
        }
    }

    fn push(&mut self, thread: ThreadId, what: What) {
        self.trace.events.push(Event { thread, what });
    }

    fn pass_notices_on(&mut self) {
        let notices = self
            .scheduler
            .as_mut()
            .map(|scheduler| std::mem::take(&mut scheduler.notices));
        for (thread, notice) in notices.into_iter().flatten() {
            self.push(thread, notice);
        }
    }

    fn step(&mut self, thread: usize) {
        let Some(instruction) = self.program.next_of(&self.world.state, thread) else {
            self.world.statuses[thread] = Status::Ended;
            if let Some(scheduler) = &mut self.scheduler {
                scheduler.on_end(id(thread), &self.world);
            }
            return self.push(id(thread), What::Ended);
        };
        if !self.in_call[thread] && !self.passes_site(thread, instruction) {
            self.world.statuses[thread] = Status::Parked;
            return;
        }
        let after = self.program.step(&self.world.state, thread);
        self.in_call[thread] = after.is_none();
        match (after, instruction) {
            (Some(after), _) => self.world.state = after,
            (None, Instruction::Lock(lock)) => self.world.statuses[thread] = Status::Blocked(lock),
            (None, _) => unreachable!("only a lock blocks"),
        }
        if let Instruction::Unlock(lock) = instruction {
            self.wake(thread, lock);
        }
    }

    /// Both threads leave a system call, where one without the turn is parked.
    fn wake(&mut self, waker: usize, lock: usize) -> Option<()> {
        let statuses = &mut self.world.statuses;
        let woken = statuses
            .iter()
            .position(|&status| status == Status::Blocked(lock))?;
        statuses[woken] = Status::Running;
        let scheduler = self.scheduler.as_mut()?;
        scheduler.on_waking(id(waker), 1);
        for thread in [waker, woken] {
            if scheduler.parks_without_turn(id(thread)) {
                statuses[thread] = Status::Parked;
            }
        }
        self.pass_notices_on();
        Some(())
    }

    fn passes_site(&mut self, thread: usize, instruction: Instruction) -> bool {
        let site = site((1000 * (thread + 1) + self.world.state.next[thread]) as u64);
        let here = site.address();
        let arrival = match &mut self.scheduler {
            Some(scheduler) if self.is_recorded || scheduler.watched().contains(&here) => {
                scheduler.arrive(id(thread), here, &mut self.world)
            }
            _ => Arrival::Passes,
        };
        self.pass_notices_on();
        let visit = visit(
            site,
            self.visits.get(&site).map_or(1, |count| count + 1),
            instruction,
        );
        match arrival {
            Arrival::Parks => {}
            Arrival::Held(_) => {
                self.visits.clear();
                self.push(id(thread), What::Held(visit));
            }
            Arrival::Passes => {
                self.visits.insert(site, visit.occurrence);
                self.push(id(thread), What::Visit(visit));
            }
        }
        arrival == Arrival::Passes
    }
}

pub fn visit(site: Site, occurrence: u32, instruction: Instruction) -> Visit {
    const FIRST_LOCK: usize = 10;
    let (cell, deed, call) = match instruction {
        Instruction::Load(variable) => (variable, Deed::Read, None),
        Instruction::Store(variable, _) | Instruction::Initialise(variable, _) => {
            (variable, Deed::Write, None)
        }
        Instruction::Lock(lock) => (
            FIRST_LOCK + lock,
            Deed::Synchronise,
            Some("pthread_mutex_lock"),
        ),
        Instruction::Unlock(lock) => (
            FIRST_LOCK + lock,
            Deed::Synchronise,
            Some("pthread_mutex_unlock"),
        ),
    };
    let variable = super::location(8 * cell as u64);
    Visit {
        site,
        occurrence,
        call,
        touches: vec![Touch {
            addresses: variable.offset..variable.offset + 4,
            deed,
            home: Home::Global(variable),
        }],
        is_second_half: false,
        is_last_seen: false,
    }
}

impl Subject {
    pub fn run_one(&self, trial: &Trial) -> Outcome {
        let (fate, forcing, trace) = self.observe(trial);
        Outcome::imagined(fate, forcing, trace)
    }

    pub fn observe(&self, trial: &Trial) -> (Fate, Forcing, Trace) {
        let mut machine = Machine::new(&self.program, trial);
        machine.run();
        let fate = match self.program.ending(&machine.world.state) {
            Ending::Deadlock => Fate::Hung(Hang {
                proof: Proof::Cycle,
                places: Vec::new(),
                is_circle: false,
            }),
            ending => Fate::Exited((Some(ending) == self.bad).into()),
        };
        let trace = if machine.is_recorded {
            machine.trace
        } else {
            Trace::default()
        };
        let forcing = machine.scheduler.map(Scheduler::finish);
        (fate, forcing.unwrap_or_default(), trace)
    }
}

impl Lab for Subject {
    /// Wide enough for experiments to run side by side.
    fn width(&self) -> usize {
        16
    }

    fn run(&self, trials: Vec<Trial>) -> Result<Vec<Outcome>> {
        Ok(trials.iter().map(|trial| self.run_one(trial)).collect())
    }
}
