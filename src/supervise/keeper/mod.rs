//! Decides when a command's held threads go on: once the other side of the conflict has happened,
//! or cannot, or has not for as long as the schedule's patience.

mod verdict;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::family::Family;
use super::observers::Held;
use super::patience::Patience;
use super::{Manner, python};
use crate::inspect::{self, Blocker, Outside, Wait};
use verdict::{Bystander, Stance};

/// No time limit that a program sets is shorter than this.
const A_MOMENT: Duration = Duration::from_millis(2);
/// The share of the patience that a brisk hold gives a partner that spins.
const BRISK_SHARE: u32 = 32;

/// The clock of one held thread, which starts again when a partner comes.
struct Clock {
    since: Instant,
    patience: Patience,
}

pub struct Keeper {
    patience: Duration,
    is_brisk: bool,
    clocks: BTreeMap<Pid, Clock>,
    /// Threads that have waited through a whole hold, and are not waited for again.
    dozing: Vec<Pid>,
    /// A hold lasted for long enough to overrun a time limit.
    pub let_time_pass: bool,
    /// A thread slept or waited with a time limit meanwhile, or the hold was a long one.
    pub let_clocks_run: bool,
}

impl Keeper {
    pub fn new(patience: Duration, manner: Manner) -> Self {
        Self {
            patience,
            is_brisk: manner == Manner::Brisk,
            clocks: BTreeMap::new(),
            dozing: Vec::new(),
            let_time_pass: false,
            let_clocks_run: false,
        }
    }

    /// Whether it is worth looking more often than usual. Most holds are over at once.
    pub fn is_eager(held: &[Held]) -> bool {
        let latest = held.iter().map(|held| held.met.unwrap_or(held.since)).max();
        latest.is_some_and(|since| since.elapsed() < 2 * A_MOMENT)
    }

    pub fn renew_patience(&mut self) {
        self.clocks.clear();
    }

    pub fn is_due(&mut self, family: &mut Family, held: &Held) -> bool {
        self.let_time_pass |= held.since.elapsed() > A_MOMENT;
        self.let_clocks_run |= held.since.elapsed() > self.patience / 4;
        if held.is_relieved {
            return true;
        }
        let has_met = held.met.is_some() && !held.awaits_relief;
        let is_brisk = self.is_brisk;
        let is_over = |seen: &[(Pid, Bystander)]| {
            let bystanders: Vec<Bystander> = seen.iter().map(|&(_, other)| other).collect();
            verdict::is_over(&bystanders, has_met, is_brisk)
        };
        let mut seen = self.look(family, held);
        if is_over(&seen) {
            // One thread may have woken another, and gone to sleep, while we looked.
            seen = self.look(family, held);
            self.look_outside(family, &mut seen);
        }
        let is_timed = |stance: Stance| matches!(stance, Stance::Asleep | Stance::Waiting);
        if seen.iter().any(|(_, other)| is_timed(other.stance)) {
            (self.let_time_pass, self.let_clocks_run) = (true, true);
        }
        is_over(&seen) || self.has_lost_patience(family, held, &seen)
    }

    fn has_lost_patience(
        &mut self,
        family: &Family,
        held: &Held,
        seen: &[(Pid, Bystander)],
    ) -> bool {
        let with = |stance: Stance| -> Vec<Pid> {
            let those = seen.iter().filter(|(_, other)| other.stance == stance);
            those.map(|&(tid, _)| tid).collect()
        };
        let since = held.met.unwrap_or(held.since);
        let start = || Clock {
            since,
            patience: Patience::new(),
        };
        let clock = self.clocks.entry(held.tid).or_insert_with(start);
        if clock.since != since {
            *clock = start();
        }
        let limit = match held.met {
            Some(_) if self.is_brisk => self.patience / BRISK_SHARE,
            _ => self.patience,
        };
        let processes = family.processes.keys().copied();
        let cpu = processes.map(inspect::cpu_time).sum();
        // Many busy threads use CPU time up faster than a late one's sleep passes.
        let is_used_up = clock
            .patience
            .is_used_up(limit, cpu, &with(Stance::Running))
            && since.elapsed() > limit;
        if is_used_up {
            self.dozing.extend(with(Stance::Waiting));
        }
        is_used_up
    }

    /// A thread of any process may be what the partner waits for.
    fn look(&self, family: &mut Family, held: &Held) -> Vec<(Pid, Bystander)> {
        let tids: Vec<Pid> = family.moving().map(|(tid, _)| tid).collect();
        let mut seen = Vec::new();
        for tid in tids {
            let stance = self.stance_of(family, tid, held.tid);
            let is_partner = held.partners.contains(&tid);
            seen.push((tid, Bystander { stance, is_partner }));
            if stance == Stance::Running {
                break;
            }
        }
        seen
    }

    fn stance_of(&self, family: &mut Family, tid: Pid, held: Pid) -> Stance {
        let wait = family.wait_of(tid);
        let is_near = family.threads[&tid].process == family.threads[&held].process;
        let space = family.space(held);
        match wait {
            Wait::Running => Stance::Running,
            Wait::Sleep | Wait::Other => Stance::Asleep,
            Wait::Timed if is_near && python::waits_for_gil(tid, wait, space) => Stance::Behind,
            Wait::Timed if !self.dozing.contains(&tid) => Stance::Waiting,
            Wait::Futex { address, .. } if is_near => {
                let is_at_guard = wait.looks_like_guard() && space.module_at(address).is_some();
                if is_at_guard || wait.blocker(&space.memory) == Some(Blocker::MutexOwner(held)) {
                    Stance::Behind
                } else {
                    Stance::Blocked
                }
            }
            _ => Stance::Blocked,
        }
    }

    /// A timer or a socket may wake a thread that seems blocked. Finding that out takes long.
    fn look_outside(&self, family: &Family, seen: &mut [(Pid, Bystander)]) {
        let members: Vec<Pid> = family.processes.keys().copied().collect();
        let mut outsides = BTreeMap::new();
        for (tid, other) in seen {
            let wait = family.wait_of(*tid);
            let is_for_outside = matches!(wait, Wait::Input(_) | Wait::Pause | Wait::Signal);
            if is_for_outside && !self.dozing.contains(tid) {
                let outside = outsides
                    .entry(family.threads[tid].process)
                    .or_insert_with(|| Outside::of(*tid, &members));
                if outside.can_end(wait) {
                    other.stance = Stance::Waiting;
                }
            }
        }
    }
}
