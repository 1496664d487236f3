//! Decides when a command's parked threads go on.
//!
//! One at an entrance does when the thread before it has had its turn. One that is held does once
//! the other side of its conflict has happened, or cannot. Neither waits for longer than the
//! schedule's patience.

mod verdict;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::unistd::Pid;

use super::family::Family;
use super::observers::{Entrances, Held, Hit, Observer, Queue};
use super::patience::Patience;
use super::stacks::RawStack;
use super::{Manner, python};
use crate::elf::Purpose;
use crate::inspect::{self, Blocker, Outside, Wait};
use crate::scenario::Actor;
use crate::tracee::Stopped;
use verdict::{Bystander, Stance};

/// No time limit that a program sets is shorter than this.
const A_MOMENT: Duration = Duration::from_millis(2);
/// The share of the patience that a thread gets to finish in a brisk hold, or before its process ends.
const BRISK_SHARE: u32 = 32;
/// The share that a thread's turn may last. The patience is twice a whole run, and more.
const TURN_SHARE: u32 = 2;

/// A GPU runtime's own threads wait for ever, a tick at a time. They get this long to do more.
const HELPERS_TICK: Duration = Duration::from_millis(150);

type Seen = Vec<(Pid, Bystander)>;

/// The clock of one parked thread, which starts again when what it waits for changes.
struct Clock {
    since: Instant,
    patience: Patience,
}

pub struct Keeper {
    patience: Duration,
    manner: Manner,
    clocks: BTreeMap<Pid, Clock>,
    /// Threads that have waited through a whole hold, and are not waited for again.
    dozing: Vec<Pid>,
    /// The threads that a GPU runtime or a profiler has started.
    helpers: Vec<Pid>,
    /// A hold lasted for long enough to overrun a time limit.
    pub let_time_pass: bool,
    /// A thread slept or waited with a time limit meanwhile, or the hold was a long one.
    pub let_clocks_run: bool,
    /// The longest that a thread has waited at its entrance for another to come or be held.
    pub longest_wait: Option<(Duration, Actor)>,
    /// A thread that waited at its entrance for the others to come. That counts if it is then held.
    early_comer: Option<(Pid, Duration)>,
    latest_start: Instant,
}

impl Keeper {
    pub fn new(patience: Duration, manner: Manner) -> Self {
        Self {
            patience,
            manner,
            clocks: BTreeMap::new(),
            dozing: Vec::new(),
            helpers: Vec::new(),
            let_time_pass: false,
            let_clocks_run: false,
            longest_wait: None,
            early_comer: None,
            latest_start: Instant::now(),
        }
    }

    fn is_brisk(&self) -> bool {
        self.manner == Manner::Brisk
    }

    /// Whether some wait has only just begun.
    pub fn has_news(&self) -> bool {
        self.latest_start.elapsed() < 2 * A_MOMENT
    }

    pub fn renew_patience(&mut self) {
        self.clocks.clear();
    }

    /// Gives the threads of the queue whose turn has come.
    pub fn admit(&mut self, family: &mut Family, queue: &mut Queue, held: &[Held]) -> Vec<Pid> {
        let Some(&(next, arrived)) = queue.waiting.front() else {
            return Vec::new();
        };
        self.note_time(arrived);
        let (before, since) = queue.in_turn.unzip();
        if let Some(held) = held.iter().find(|held| Some(held.tid) == before) {
            self.note_wait(family, next, held.since.saturating_duration_since(arrived));
            return queue.admit(false);
        }
        if before.is_some_and(|tid| !family.threads.contains_key(&tid)) {
            return queue.admit(false);
        }
        // Until a thread has gone in, any may be the one that is to go first.
        let is_brisk = self.is_brisk();
        let is_over = |bystanders: &[Bystander]| match before {
            Some(_) => verdict::has_had_its_turn(bystanders),
            None => verdict::is_over(bystanders, false, is_brisk),
        };
        let Err(seen) = self.look_twice(family, next, before.as_slice(), is_over) else {
            if before.is_none() {
                self.early_comer = Some((next, arrived.elapsed()));
            }
            return queue.admit(false);
        };
        let since = since.map_or(arrived, |since| since.max(arrived));
        if self.has_lost_patience(family, next, since, self.patience / TURN_SHARE, &seen) {
            return queue.admit(true);
        }
        Vec::new()
    }

    /// Whether a thread may end its process: those that were released have had their turn.
    pub fn may_leave(&mut self, family: &mut Family, tid: Pid, since: Instant) -> bool {
        self.latest_start = self.latest_start.max(since);
        let Err(seen) = self.look_twice(family, tid, &[], verdict::has_had_its_turn) else {
            return true;
        };
        self.has_lost_patience(family, tid, since, self.patience / BRISK_SHARE, &seen)
    }

    pub fn is_due(&mut self, family: &mut Family, held: &Held, entrances: &Entrances) -> bool {
        self.note_time(held.since);
        if let Manner::Alone(length) = self.manner {
            return held.since.elapsed() > length;
        }
        let (has_met, is_brisk) = (held.met.is_some() && !held.has_successor, self.is_brisk());
        // One that enters and then sleeps may be trying a lock a number of times.
        let mut entered = entrances.passed_since(held.process, held.since).into_iter();
        if is_brisk && entered.any(|tid| family.wait_of(tid) == Wait::Sleep) {
            return true;
        }
        let is_over = |bystanders: &[Bystander]| verdict::is_over(bystanders, has_met, is_brisk);
        let Err(seen) = self.look_twice(family, held.tid, &held.partners, is_over) else {
            return true;
        };
        let limit = match held.met {
            Some(_) if is_brisk => self.patience / BRISK_SHARE,
            _ => self.patience,
        };
        let since = held.met.unwrap_or(held.since);
        self.has_lost_patience(family, held.tid, since, limit, &seen)
    }

    fn note_wait(&mut self, family: &Family, tid: Pid, wait: Duration) {
        let actor = family.lineage.actor(family.threads[&tid].id);
        self.longest_wait = self.longest_wait.take().max(Some((wait, actor)));
    }

    fn note_time(&mut self, since: Instant) {
        self.latest_start = self.latest_start.max(since);
        self.let_time_pass |= since.elapsed() > A_MOMENT;
        self.let_clocks_run |= since.elapsed() > self.patience / 4;
    }

    /// Gives what the others were seen to do, unless the wait of the `parked` thread is over.
    fn look_twice(
        &mut self,
        family: &mut Family,
        parked: Pid,
        partners: &[Pid],
        is_over: impl Fn(&[Bystander]) -> bool,
    ) -> Result<(), Seen> {
        let is_over = |seen: &Seen| is_over(&seen.iter().map(|&(_, other)| other).collect_vec());
        let mut seen = self.look(family, parked, partners);
        if is_over(&seen) {
            // One thread may have woken another, and gone to sleep, while we looked.
            seen = self.look(family, parked, partners);
            self.look_outside(family, &mut seen);
        }
        let is_timed = |stance: Stance| matches!(stance, Stance::Asleep | Stance::Waiting);
        if seen.iter().any(|(_, other)| is_timed(other.stance)) {
            (self.let_time_pass, self.let_clocks_run) = (true, true);
        }
        if is_over(&seen) { Ok(()) } else { Err(seen) }
    }

    fn has_lost_patience(
        &mut self,
        family: &Family,
        parked: Pid,
        since: Instant,
        limit: Duration,
        seen: &Seen,
    ) -> bool {
        let with = |stance: Stance| {
            let those = seen.iter().filter(|(_, other)| other.stance == stance);
            those.map(|&(tid, _)| tid).collect_vec()
        };
        let start = || Clock {
            since,
            patience: Patience::new(),
        };
        let clock = self.clocks.entry(parked).or_insert_with(start);
        if clock.since != since {
            *clock = start();
        }
        let processes = family.processes.keys().copied();
        let cpu = processes.map(inspect::cpu_time).sum();
        let running = with(Stance::Running);
        // Many busy threads use CPU time up faster than a late one's sleep passes.
        let is_used_up = clock.patience.is_used_up(limit, cpu, &running) && since.elapsed() > limit;
        let mut dozing = with(Stance::Waiting);
        if is_used_up {
            log::debug!("{parked} has waited in vain, while {running:?} ran");
        } else {
            dozing.retain(|tid| self.helpers.contains(tid) && since.elapsed() > HELPERS_TICK);
        }
        self.dozing.extend(dozing);
        is_used_up
    }

    /// A thread of any process may be what a partner waits for.
    fn look(&self, family: &mut Family, parked: Pid, partners: &[Pid]) -> Seen {
        let mut seen = Vec::new();
        for tid in family.moving().map(|(tid, _)| tid).collect_vec() {
            let stance = self.stance_of(family, tid, parked);
            let is_partner = partners.contains(&tid);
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

impl Observer for Keeper {
    fn on_held(&mut self, family: &mut Family, hit: &Hit) {
        if let Some((tid, wait)) = self.early_comer.take_if(|&mut (tid, _)| tid == hit.tid) {
            self.note_wait(family, tid, wait);
        }
    }

    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {
        let stack = RawStack::take(parent, family.space(parent.tid()));
        // The first may be the C++ library's, which starts threads for anybody.
        let mut starters = stack.tested_frames().take(2);
        if starters.any(|(module, _)| module.purpose() == Purpose::GpuStack) {
            self.helpers.push(child);
        }
    }
}
