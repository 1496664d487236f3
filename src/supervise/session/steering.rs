//! What makes a command follow a schedule.

use itertools::Itertools;
use nix::unistd::Pid;

use crate::scenario::Turns;
use crate::supervise::family::Family;
use crate::supervise::keeper::Keeper;
use crate::supervise::observers::{Entrances, Exits, Observer, ProgramHolds};
use crate::supervise::{Job, Manner};

pub struct Steering<'a> {
    entrances: Entrances<'a>,
    pub holds: ProgramHolds<'a>,
    exits: Exits,
    pub keeper: Keeper,
    lets_nobody_overtake: bool,
}

impl<'a> Steering<'a> {
    pub fn new(turns: &'a Turns, job: &Job) -> Self {
        let takes_stacks = job.survey.is_some_and(|survey| survey.is_whole);
        let lets_nobody_overtake = matches!(job.manner, Manner::Alone(_));
        Self {
            entrances: Entrances::new(turns, lets_nobody_overtake),
            holds: ProgramHolds::new(turns, job.manner == Manner::Sham, takes_stacks),
            exits: Exits::default(),
            keeper: Keeper::new(turns.patience, job.manner),
            lets_nobody_overtake,
        }
    }

    pub fn observers(&mut self) -> [&mut dyn Observer; 4] {
        [
            &mut self.entrances,
            &mut self.holds,
            &mut self.exits,
            &mut self.keeper,
        ]
    }

    pub fn keeps_anybody(&self) -> bool {
        !self.holds.held.is_empty()
            || self.entrances.keeps_anybody()
            || !self.exits.leaving.is_empty()
    }

    /// Whether it is worth looking more often than usual. Most waits are over at once.
    pub fn is_eager(&self) -> bool {
        self.keeps_anybody() && self.keeper.has_news()
    }

    /// The threads that are to go on now: those at an entrance, else the oldest that is held, else
    /// one that ends its process. This order is part of the replay format.
    pub fn take_due(&mut self, family: &mut Family) -> Vec<Pid> {
        let mut busy = Vec::new();
        let is_closed = self.lets_nobody_overtake && !self.holds.held.is_empty();
        for (&process, queue) in &mut self.entrances.queues {
            if !queue.waiting.is_empty() && !is_closed {
                busy.push(process);
                let admitted = self.keeper.admit(family, queue, &self.holds.held);
                if !admitted.is_empty() {
                    return admitted;
                }
            }
        }
        let oldest = self.holds.held.iter().unique_by(|held| held.process);
        let mut free = oldest.filter(|held| !busy.contains(&held.process));
        let due = free.find(|held| self.keeper.is_due(family, held, &self.entrances));
        if let Some(tid) = due.map(|held| held.tid) {
            self.holds.release(tid);
            return vec![tid];
        }
        busy.extend(self.holds.held.iter().map(|held| held.process));
        let may_leave = |&mut (tid, since): &mut (Pid, _)| {
            !busy.contains(&family.threads[&tid].process)
                && self.keeper.may_leave(family, tid, since)
        };
        let leaving = self.exits.leaving.extract_if(.., may_leave);
        leaving.map(|(tid, _)| tid).collect()
    }
}
