//! Plays a schedule's turns and holds.
//!
//! Racing threads wait at gates. Whenever all that moves has finished, blocked or used up its
//! patience, the director makes one move: it opens a gate if it can, else releases the oldest
//! hold, else lets the process exit. Racers that wait for the released thread are set aside until
//! it has settled too. So a schedule runs the same way on one core as on many.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::unistd::Pid;

use super::breakpoints::{Breakpoints, Memory, Survey};
use super::patience::Patience;
use super::threads::{State, Thread, Threads};
use super::waiting::Wait;
use crate::arch::Registers;
use crate::elf::Module;
use crate::journal::now;
use crate::scenario::{Actor, Turns};

#[derive(Clone, Copy, Default)]
pub enum HoldOutcome {
    /// An earlier hold caught nobody.
    #[default]
    NeverSet,
    /// No library in the process has the hold's build id and a site at its offset.
    Missing,
    NotReached,
    Caught {
        module: &'static Module,
        at: u64,
        released: Option<u64>,
    },
}

pub struct Director<'a> {
    turns: &'a Turns,
    survey: Option<&'a Survey>,
    racers: usize,
    process: Pid,
    /// Absent until all racers are at their first gate, and in a trial with nothing to set.
    pub breakpoints: Option<Breakpoints<'a>>,
    has_begun: bool,
    pub holds: Vec<HoldOutcome>,
    /// The hold that is set: its index, its address, and the visits still to let pass.
    awaited: Option<(usize, Option<u64>, u32)>,
    parked: VecDeque<(Pid, usize)>,
    /// The racers that have been asked to stop for the next release, and since when.
    yielding: Option<(Vec<Pid>, Instant)>,
    /// The first two racers to have a turn under the survey; theirs are the sites that matter.
    surveyed: Vec<Actor>,
    /// Helpers that have slept through a whole wait, and are not waited for again.
    dozing: Vec<Pid>,
    patience: Patience,
}

impl<'a> Director<'a> {
    pub fn new(turns: &'a Turns, survey: Option<&'a Survey>, racers: usize, process: Pid) -> Self {
        Self {
            turns,
            survey,
            racers,
            process,
            breakpoints: None,
            has_begun: false,
            holds: vec![HoldOutcome::NeverSet; turns.holds.len()],
            awaited: None,
            parked: VecDeque::new(),
            yielding: None,
            surveyed: Vec::new(),
            dozing: Vec::new(),
            patience: Patience::new(process),
        }
    }

    /// Whether a thread is stopped that the director will let go. Until then, nothing is a hang.
    pub fn has_moves(&self, threads: &Threads) -> bool {
        self.next_move(threads).is_some()
    }

    fn next_move(&self, threads: &Threads) -> Option<Pid> {
        let racers = || threads.0.iter().filter(|(_, thread)| thread.is_racer());
        let main_waits = threads
            .0
            .get(&self.process)
            .is_some_and(|main| main.state == State::AtLastGate);
        let is_starting = |(_, thread): (&Pid, &Thread)| thread.round == 0;
        if !main_waits || racers().any(is_starting) {
            return None;
        }
        let round = racers().map(|(_, thread)| thread.round).min();
        let rank = |thread: &Thread| match thread.actor {
            Some(Actor::Racer(index)) => (index + self.racers - self.turns.first) % self.racers,
            _ => usize::MAX,
        };
        let at_gate = racers()
            .filter(|(_, thread)| thread.state == State::AtGate && Some(thread.round) == round)
            .min_by_key(|(_, thread)| rank(thread));
        let exiting = racers().find(|(_, thread)| thread.state == State::AtLastGate);
        let aside = racers()
            .filter(|(_, thread)| thread.state == State::SetAside && self.yielding.is_none());
        let held = self.parked.front().map(|(tid, _)| tid);
        at_gate
            .or(aside.min_by_key(|(_, thread)| rank(thread)))
            .map(|(tid, _)| tid)
            .or(held)
            .or(exiting.map(|(tid, _)| tid))
            .copied()
            .or(round.is_none().then_some(self.process))
    }

    /// Makes the next move if the time has come, and says whether it did.
    pub fn advance(&mut self, threads: &mut Threads) -> Result<bool> {
        let Some(tid) = self.next_move(threads) else {
            return Ok(false);
        };
        if !std::mem::replace(&mut self.has_begun, true) {
            if !self.turns.holds.is_empty() || self.survey.is_some() {
                self.breakpoints = Some(
                    Breakpoints::new(self.process)
                        .context("cannot set breakpoints in the trial")?,
                );
                self.set_hold(0);
            }
        } else if self.yielding.is_none() && !self.has_settled(threads) {
            return Ok(false);
        }
        if threads.0[&tid].state == State::Held && !self.clear_the_way(threads) {
            return Ok(false);
        }
        self.yielding = None;
        if let Some((_, hold)) = self.parked.pop_front_if(|(held, _)| *held == tid) {
            if let HoldOutcome::Caught { released, .. } = &mut self.holds[hold] {
                *released = Some(now());
            }
        } else if let (Some(breakpoints), Some(racer), None) =
            (&mut self.breakpoints, threads.0[&tid].actor, self.awaited)
        {
            if self.surveyed.len() < 2 && !self.surveyed.contains(&racer) {
                self.surveyed.push(racer);
            }
            if self.survey.is_some() && self.surveyed.contains(&racer) {
                breakpoints.renew_for(racer);
            }
        }
        threads.resume(tid);
        self.renew_patience();
        Ok(true)
    }

    /// Asks the waiting racers to stop, and says whether they have. Left alone, they would race
    /// with the released thread the moment that it woke them.
    fn clear_the_way(&mut self, threads: &Threads) -> bool {
        const LONGEST: Duration = Duration::from_millis(200);
        let (asked, since) = self.yielding.get_or_insert_with(|| {
            // These waits resume unnoticed; others might return an error.
            let can_yield = |tid: Pid| {
                matches!(
                    Wait::of(tid),
                    Wait::Futex { .. } | Wait::Running | Wait::Sleep
                )
            };
            let waiters = threads
                .moving()
                .filter(|&(tid, thread)| thread.is_racer() && can_yield(tid));
            (
                waiters
                    .map(|(tid, _)| tid)
                    .inspect(|&tid| threads.interrupt(tid))
                    .collect(),
                Instant::now(),
            )
        });
        threads.moving().all(|(tid, _)| !asked.contains(&tid)) || since.elapsed() > LONGEST
    }

    /// Whether a thread that has been interrupted is to stay stopped.
    pub fn sets_aside(&self, tid: Pid) -> bool {
        self.yielding
            .as_ref()
            .is_some_and(|(asked, _)| asked.contains(&tid))
    }

    fn renew_patience(&mut self) {
        self.patience = Patience::new(self.process);
    }

    fn has_settled(&mut self, threads: &Threads) -> bool {
        let look = |(tid, thread): (Pid, &Thread)| {
            let wait = if thread.state == State::Announced {
                Wait::Running
            } else {
                Wait::of(tid)
            };
            let is_active =
                wait == Wait::Running || !(wait.is_endless() || self.dozing.contains(&tid));
            is_active.then_some((tid, thread.is_racer(), wait))
        };
        let mut active: Vec<(Pid, bool, Wait)> = threads.moving().filter_map(look).collect();
        if active.is_empty() {
            // One thread may have woken another, and gone to sleep, while we looked.
            active = threads.moving().filter_map(look).collect();
        }
        let running: Vec<Pid> = active
            .iter()
            .filter(|&&(.., wait)| wait == Wait::Running)
            .map(|&(tid, ..)| tid)
            .collect();
        // With nobody held, a racer that is still at work is more likely slow than waiting.
        let is_unhindered =
            self.parked.is_empty() && active.iter().any(|&(_, is_racer, _)| is_racer);
        let patience = self
            .turns
            .patience
            .saturating_mul(if is_unhindered { 10 } else { 1 });
        let settled = active.is_empty() || self.patience.is_used_up(patience, &running);
        if settled {
            self.dozing.extend(
                active
                    .iter()
                    .filter(|&&(_, is_racer, wait)| !is_racer && wait != Wait::Running)
                    .map(|&(tid, ..)| tid),
            );
        }
        settled
    }

    /// Sets hold `index`; after the last one, starts the survey.
    fn set_hold(&mut self, index: usize) {
        let Some(breakpoints) = &mut self.breakpoints else {
            return;
        };
        let Some(hold) = self.turns.holds.get(index) else {
            self.awaited = None;
            return self
                .survey
                .into_iter()
                .for_each(|survey| breakpoints.start_survey(survey));
        };
        // A breakpoint inside an instruction would crash the library, so an edited offset is not trusted.
        let is_site = |module: &Module| {
            module
                .sites_around(hold.offset)
                .iter()
                .any(|site| site.address == hold.offset)
        };
        let library = breakpoints.modules().iter().find(|mapped| {
            !mapped.module.is_regtest
                && mapped.module.build_id() == hold.build_id
                && is_site(mapped.module)
        });
        let address = library.map(|mapped| mapped.bias + hold.offset);
        breakpoints.set(address.into_iter().collect());
        let to_pass = self
            .awaited
            .filter(|&(awaited, ..)| awaited == index)
            .map_or(hold.occurrence - 1, |(.., to_pass)| to_pass);
        self.awaited = Some((index, address, to_pass));
        if !matches!(self.holds[index], HoldOutcome::NotReached) {
            self.holds[index] = if address.is_some() {
                HoldOutcome::NotReached
            } else {
                HoldOutcome::Missing
            };
        }
    }

    /// Deals with a thread that hit a breakpoint. False if it is not one of ours.
    pub fn on_breakpoint(&mut self, tid: Pid, registers: Registers, threads: &mut Threads) -> bool {
        let address = registers.breakpoint_address();
        let (Some(breakpoints), Some(thread)) = (&mut self.breakpoints, threads.0.get_mut(&tid))
        else {
            return false;
        };
        let Some(original) = breakpoints.original(address) else {
            return false;
        };
        if breakpoints.loader_hook == Some(address) {
            breakpoints.refresh();
            self.awaited
                .into_iter()
                .for_each(|(index, ..)| self.set_hold(index));
            self.renew_patience();
            let _ = registers.return_at_once(tid);
            threads.resume(tid);
            return true;
        }
        let _ = registers.jump(tid, address);
        if thread.process != self.process {
            // A forked child has a copy of the breakpoints, and no part in the schedule.
            Memory::of(tid)
                .iter()
                .for_each(|memory| memory.write(address, &[original]));
            threads.resume(tid);
            return true;
        }
        let stays = match &mut self.awaited {
            Some((index, Some(awaited), to_pass)) if *awaited == address => {
                if thread.actor == Some(self.turns.holds[*index].thread) {
                    let Some(fewer) = to_pass.checked_sub(1) else {
                        let index = *index;
                        thread.state = State::Held;
                        self.park(tid, index, address);
                        return true;
                    };
                    *to_pass = fewer;
                }
                true
            }
            _ => breakpoints.visit(address, thread.actor, &registers),
        };
        breakpoints.clear(address);
        // A survey's stops cost time that is not the thread's; passing a hold meant for another is spinning.
        if self.awaited.is_none() {
            self.renew_patience();
        }
        thread.lifted = stays.then_some(address);
        if stays {
            threads.step(tid)
        } else {
            threads.resume(tid)
        }
        true
    }

    fn park(&mut self, tid: Pid, index: usize, address: u64) {
        let Some(breakpoints) = &mut self.breakpoints else {
            return;
        };
        breakpoints.clear(address);
        if let Some(mapped) = breakpoints
            .modules()
            .iter()
            .find(|mapped| mapped.contains(address))
        {
            self.holds[index] = HoldOutcome::Caught {
                module: mapped.module,
                at: now(),
                released: None,
            };
        }
        self.parked.push_back((tid, index));
        self.set_hold(index + 1);
        self.renew_patience();
    }

    /// Puts back the breakpoint that a thread has just stepped over.
    pub fn replace(&mut self, address: u64) {
        self.breakpoints
            .iter_mut()
            .for_each(|breakpoints| breakpoints.set(vec![address]));
    }

    pub fn forget(&mut self, tid: Pid) {
        self.parked.retain(|&(held, _)| held != tid);
    }
}
