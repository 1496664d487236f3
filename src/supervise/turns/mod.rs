//! Gives the racers their turns.
//!
//! Whenever all that moves has finished, blocked or used up its patience, the director makes the
//! next of the [`moves`]. Racers that wait for a held thread are set aside until it has settled
//! too. So a schedule runs the same way on one core as on many.

mod moves;

use std::collections::BTreeMap;
use std::time::Duration;

use nix::unistd::Pid;

use super::Manner;
use super::family::Family;
use super::observers::{Hit, Observer, Reaction};
use super::patience::Patience;
use crate::inspect::{self, Wait};
use crate::journal::{Gate, Gates};
use crate::scenario::{Plan, Turns};
use crate::space::Owner;
use moves::{Board, Position};

pub use moves::Move;

pub struct Director<'a> {
    turns: &'a Turns,
    plan: &'a Plan,
    gates: &'a Gates,
    is_brisk: bool,
    positions: Vec<Position>,
    tids: Vec<Pid>,
    main_waits: bool,
    /// The thread that waits at the exit gate.
    exiting: Option<Pid>,
    /// The racers that are to be set aside, each with the address at which it would wake.
    yielding: BTreeMap<Pid, Option<u64>>,
    /// Helpers that have slept through a whole wait, and are not waited for again.
    dozing: Vec<Pid>,
    patience: Patience,
    /// A thread slept, spun or waited with a time limit while we kept another back.
    pub let_time_pass: bool,
}

/// A thread that may yet do something without our help.
struct Active {
    tid: Pid,
    is_racer: bool,
    is_running: bool,
}

impl<'a> Director<'a> {
    pub fn new(turns: &'a Turns, plan: &'a Plan, gates: &'a Gates, manner: Manner) -> Self {
        Self {
            turns,
            plan,
            gates,
            is_brisk: manner == Manner::Brisk,
            positions: vec![Position::Starting; plan.threads],
            tids: vec![Pid::from_raw(0); plan.threads],
            main_waits: false,
            exiting: None,
            yielding: BTreeMap::new(),
            dozing: Vec::new(),
            patience: Patience::new(),
            let_time_pass: false,
        }
    }

    pub fn on_arrival(&mut self, tid: Pid, gate: Gate, round: usize) {
        match gate {
            Gate::Racer(racer) => {
                self.tids[racer] = tid;
                self.positions[racer] = Position::AtGate(round);
                self.yielding.remove(&tid);
            }
            Gate::Main => self.main_waits = true,
            Gate::Exit => self.exiting = Some(tid),
        }
    }

    fn racer(&self, tid: Pid) -> Option<usize> {
        self.tids.iter().position(|&racer| racer == tid)
    }

    pub fn tid_of(&self, racer: usize) -> Pid {
        self.tids[racer]
    }

    pub fn is_at_gate(&self, tid: Pid, root: Pid) -> bool {
        match self.racer(tid).map(|racer| self.positions[racer]) {
            Some(Position::AtGate(_)) => true,
            _ => self.exiting == Some(tid) || self.main_waits && tid == root,
        }
    }

    pub fn next_move(&self, is_holding: bool) -> Option<Move> {
        let board = Board {
            racers: &self.positions,
            first: self.turns.first,
            is_holding,
            main_waits: self.main_waits,
            exit_waits: self.exiting.is_some(),
            stage_starts: &self.plan.stage_starts,
        };
        board.next_move()
    }

    pub fn renew_patience(&mut self) {
        self.patience = Patience::new();
    }

    /// Whether the time has come for the next move.
    pub fn has_settled(&mut self, family: &Family, is_holding: bool) -> bool {
        let mut active = self.active(family);
        if active.is_empty() {
            // One thread may have woken another, and gone to sleep, while we looked.
            active = self.active(family);
        }
        if active.is_empty() {
            return true;
        }
        let running: Vec<Pid> = (active.iter())
            .filter(|thread| thread.is_running)
            .map(|thread| thread.tid)
            .collect();
        let cpu: Duration = family
            .processes
            .keys()
            .copied()
            .map(inspect::cpu_time)
            .sum();
        let limit = if self.is_brisk {
            self.turns.patience / 2
        } else if !is_holding && active.iter().any(|thread| thread.is_racer) {
            // With nobody held, a racer that is still at work is more likely slow than waiting.
            self.turns.patience.saturating_mul(10)
        } else {
            self.turns.patience
        };
        if !self.patience.is_used_up(limit, cpu, &running) {
            return false;
        }
        self.let_time_pass = true;
        let sleepers = active
            .iter()
            .filter(|thread| !thread.is_racer && !thread.is_running);
        self.dozing.extend(sleepers.map(|thread| thread.tid));
        true
    }

    fn active(&mut self, family: &Family) -> Vec<Active> {
        let mut active = Vec::new();
        for (tid, _) in family.moving() {
            if self.is_at_gate(tid, family.root) {
                continue;
            }
            let wait = family.wait_of(tid);
            self.let_time_pass |= matches!(wait, Wait::Timed | Wait::Sleep);
            let is_blocked = wait.is_endless() || self.is_brisk && wait == Wait::Timed;
            if wait == Wait::Running || !is_blocked && !self.dozing.contains(&tid) {
                active.push(Active {
                    tid,
                    is_racer: self.racer(tid).is_some(),
                    is_running: wait == Wait::Running,
                });
            }
        }
        active
    }

    /// Makes a move. For a release, that only clears the way.
    pub fn make(&mut self, family: &mut Family, next: Move) {
        match next {
            Move::OpenGate(racer) | Move::Resume(racer) => {
                if let Position::AtGate(round) | Position::SetAside(round) = self.positions[racer] {
                    self.positions[racer] = Position::Calling(round);
                }
                if next == Move::OpenGate(racer) {
                    self.gates.open(Gate::Racer(racer));
                }
                family.unpark(self.tids[racer]);
            }
            Move::Release => self.clear_the_way(family),
            Move::LetExit => {
                self.exiting = None;
                self.gates.open(Gate::Exit);
            }
            Move::Finish => {
                self.main_waits = false;
                self.positions.fill(Position::Starting);
                self.gates.open(Gate::Main);
            }
        }
        self.renew_patience();
    }

    /// Left alone, the waiting racers would race with the released thread the moment it woke them.
    ///
    /// One that spins or sleeps is stopped now. One that waits on a futex is stopped only when it
    /// wakes, because interrupting it would make up for a wake-up that the library lost.
    fn clear_the_way(&mut self, family: &mut Family) {
        for (racer, &tid) in self.tids.iter().enumerate() {
            let is_moving = family
                .threads
                .get(&tid)
                .is_some_and(|thread| !thread.is_parked());
            if !is_moving || self.exiting == Some(tid) {
                continue;
            }
            match (self.positions[racer], family.wait_of(tid)) {
                (Position::Calling(_), Wait::Futex { resumes_at, .. }) => {
                    family.space(tid).set(Owner::Waking, [resumes_at]);
                    self.yielding.insert(tid, Some(resumes_at));
                }
                (Position::Calling(_), Wait::Running | Wait::Sleep) => {
                    family.interrupt(tid);
                    self.yielding.insert(tid, None);
                }
                _ => {}
            }
        }
    }

    /// A thread has stopped. Says whether it is to stay so; `pc` is its breakpoint, if it hit one.
    pub fn sets_aside(&mut self, tid: Pid, pc: Option<u64>) -> bool {
        if self.yielding.get(&tid) != Some(&pc) {
            return false;
        }
        self.yielding.remove(&tid);
        if let Some(racer) = self.racer(tid)
            && let Position::Calling(round) = self.positions[racer]
        {
            log::trace!("thread-{racer} is set aside");
            self.positions[racer] = Position::SetAside(round);
            return true;
        }
        false
    }
}

impl Observer for Director<'_> {
    fn on_end(&mut self, tid: Pid) {
        self.yielding.remove(&tid);
        if let Some(racer) = self.racer(tid) {
            self.positions[racer] = Position::Ended;
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if !hit.owners.has(Owner::Waking) {
            return Reaction::Pass;
        }
        let pc = hit.registers.pc();
        let is_set_aside = self.sets_aside(hit.tid, Some(pc));
        if !self.yielding.values().any(|&waking| waking == Some(pc)) {
            family.space(hit.tid).clear(Owner::Waking, pc);
        }
        if is_set_aside {
            Reaction::Park
        } else {
            Reaction::Pass
        }
    }
}
