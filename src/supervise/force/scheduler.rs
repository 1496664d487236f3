//! Who has the turn, and why each of the others waits. `choice.rs` decides who goes next.
//!
//! A thread runs freely until it *enters*: at a gate, an entrance or a hold. From then on it runs
//! only in its turns, and is parked wherever it is next seen without one.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::gates::Gates;
use super::holds::Holds;
use super::outcome::{EntranceWait, Forcing, HoldEnding, Milestone};
use super::scene::{Clock, Doing, Scene};
use crate::scenario::{Actor, Address, Crowd, Hold, Place, Turns};
use crate::supervise::lineage::ThreadId;
use crate::supervise::record::{Recording, What};

/// A failure that needs a thread to stall for a second is a watchdog's.
pub const WATCHDOG_STALL: Duration = Duration::from_millis(950);

/// Variations on a schedule, which tell a library's faults from those of our own making.
#[derive(Debug, Clone, PartialEq)]
pub enum Manner {
    AsScheduled,
    /// Nobody is kept waiting while a thread sleeps or waits for a time limit, if that thread has
    /// entered or is one of these. Any other may only be on its way.
    Brisk(Vec<Actor>),
    /// The same for all threads, but only once the last hold has got this far.
    BriskOnce(Milestone),
    /// Only this share of a run comes after its start-up, and so do all holds. A hold waits for
    /// idle helpers no longer than it would in a program without that start-up.
    AfterStartUp(f64),
    /// Nobody is kept waiting for a sleeping thread for longer than [`WATCHDOG_STALL`].
    Impatient,
    /// Every hold's breakpoint is there from start to end, and holds nobody.
    Sham,
    /// The last hold has its thread brought there as ever, and then lets it pass.
    LastHoldOpen,
    /// At the last hold all threads stop for this long, and then the held one goes first.
    Paused(Duration),
    /// All threads stop for the `pause` when one first sleeps or yields beside the last thread that
    /// the schedule keeps back. It then has one more round of its loop before that thread goes on.
    /// Any others stay `behind` for a while, so that none of them gains by the pause.
    PausedInLoop {
        pause: Duration,
        behind: Duration,
    },
}

/// Where threads enter.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reach {
    /// At the schedule's entrances, and they run freely again once it has been carried out.
    Schedule,
    /// At the schedule's entrances, for good.
    Entrances,
    /// At whichever site they are first seen, for good.
    Everywhere,
}

impl Reach {
    pub fn of(recording: Option<&Recording>) -> Self {
        match recording {
            Some(recording) if recording.orders_everything => Self::Everywhere,
            Some(_) => Self::Entrances,
            None => Self::Schedule,
        }
    }
}

/// Why a thread waits.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Parked {
    Entrance {
        is_first: bool,
    },
    Gate,
    /// It has woken, and another thread has the turn.
    Ready,
    /// It ran for too long without getting anywhere new.
    Cut,
    /// It is in a loop that only another thread can end, and none has run since this `progress`.
    Spinning {
        progress: u64,
    },
    Held,
    /// It came to where another thread is held, and would have closed that window.
    Sibling,
    /// It is about to end its process.
    Exit,
}

#[derive(Default)]
pub(super) struct Member {
    pub parked: Option<Parked>,
    pub has_entered: bool,
    /// The number of its latest turn; 0 before the first.
    pub last_turn: u64,
    /// Its turn has been taken away, and it has yet to stop.
    pub is_cut: bool,
    /// Tells the loop in which it last spun from others.
    last_spin: Option<u64>,
    was_sibling: bool,
    /// How it was blocked at the last look, unless it may have been woken since. Looking at each of
    /// many threads after each turn would take too long.
    pub blocked: Option<Doing>,
    /// It kept running through a whole slice, so the others no longer wait for quiet.
    pub is_restless: bool,
    /// It was waited for in vain once, and is not waited for again.
    pub is_given_up: bool,
}

/// What is to become of a thread that has come to a site.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Arrival {
    Passes,
    Parks,
    /// By the hold with this index.
    Held(usize),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Decision {
    Wait,
    Resume(ThreadId),
    Interrupt(ThreadId),
}

pub struct Scheduler<'a> {
    pub(super) turns: &'a Turns,
    pub(super) manner: Manner,
    pub(super) reach: Reach,
    pub(super) holds: Holds<'a>,
    pub(super) gates: Gates,
    pub(super) members: BTreeMap<ThreadId, Member>,
    pub(super) turn: Option<ThreadId>,
    pub(super) turns_given: u64,
    /// Who is to go next, and the thread that the first entry has come to mean.
    pub(super) list: VecDeque<Actor>,
    pub(super) listed: Option<ThreadId>,
    /// The first entry means only a thread at the first entrance.
    pub(super) needs_leader: bool,
    /// Counts the turns that may have changed something.
    pub(super) progress: u64,
    /// Threads that have not entered were at work at the last look.
    pub(super) were_others_active: bool,
    /// Taking turns has led nowhere or is over, so only gates and holds still stop a thread.
    pub(super) is_free: bool,
    pub(super) turns_since_spent: u32,
    /// Nobody is waited for any more, so what comes of the schedule means nothing.
    pub is_hurried: bool,
    /// How many threads have been woken, and have yet to show.
    pub(super) woken: u64,
    /// Since when threads have been kept waiting for one that sleeps.
    pub(super) idle_since: Option<u64>,
    /// The threads seen in a timed wait during a hold with no other side, and how often each had woken by then.
    pub(super) timed_waiters: BTreeMap<ThreadId, Option<u64>>,
    pub(super) forcing: Forcing,
    /// What it has done with threads, for the recorder.
    pub notices: Vec<(ThreadId, What)>,
}

impl<'a> Scheduler<'a> {
    pub fn new(turns: &'a Turns, manner: Manner, reach: Reach) -> Self {
        let needs_leader = turns.order.is_empty() && !turns.entrances.is_empty();
        let leader = (turns.holds.first())
            .map_or(Actor::AnyOf(Crowd::Everybody), |hold| hold.thread.clone());
        let mut holds = Holds::new(&turns.holds, turns.layer);
        match manner {
            Manner::Sham => holds.unset_all(),
            Manner::LastHoldOpen => holds.open_last(),
            _ => {}
        }
        Self {
            turns,
            manner,
            reach,
            holds,
            gates: Gates::default(),
            members: BTreeMap::new(),
            turn: None,
            turns_given: 0,
            list: if needs_leader {
                [leader].into()
            } else {
                turns.order.clone().into()
            },
            listed: None,
            needs_leader,
            progress: 0,
            were_others_active: false,
            is_free: false,
            turns_since_spent: 0,
            is_hurried: false,
            woken: 0,
            idle_since: None,
            timed_waiters: BTreeMap::new(),
            forcing: Forcing::default(),
            notices: Vec::new(),
        }
    }

    pub fn finish(self) -> Forcing {
        Forcing {
            holds: self.holds.outcomes,
            ..self.forcing
        }
    }

    pub(super) fn member(&mut self, thread: ThreadId) -> &mut Member {
        self.members.entry(thread).or_default()
    }

    pub(super) fn parked(&self, thread: ThreadId) -> Option<Parked> {
        self.members.get(&thread)?.parked
    }

    pub fn has_entered(&self, thread: ThreadId) -> bool {
        (self.members.get(&thread)).is_some_and(|member| member.has_entered)
    }

    /// Whether it is to be stopped at system calls, to see when it wakes.
    pub fn takes_turns(&self, thread: ThreadId) -> bool {
        self.has_entered(thread) && !self.is_free
    }

    pub fn has_turn(&self, thread: ThreadId) -> bool {
        self.turn == Some(thread)
    }

    /// Whether any thread waits that could go on.
    pub fn keeps_anybody(&self) -> bool {
        let mut reasons = self.members.values().filter_map(|member| member.parked);
        reasons.any(|reason| reason != Parked::Gate) || self.gates.can_open()
    }

    /// Whether one waits for the schedule's sake, and not only because two cannot run at once.
    pub fn holds_anybody_back(&self) -> bool {
        use Parked::{Entrance, Exit, Held, Sibling};
        let mut reasons = self.members.values().filter_map(|member| member.parked);
        reasons.any(|reason| matches!(reason, Entrance { .. } | Held | Sibling | Exit))
            || self.gates.can_open()
    }

    /// Gives the schedule up, if that keeps a thread waiting.
    pub fn hurry(&mut self) {
        if self.holds_anybody_back() {
            self.is_hurried = true;
            self.holds.unset_all();
        }
    }

    /// Where the scheduler must hear of a thread now.
    pub fn watched(&self) -> Vec<Address<'a>> {
        let mut watched = self.holds.watched();
        if self.manner == Manner::Sham {
            watched.extend(self.turns.holds.iter().map(Hold::address));
        }
        if !self.is_free {
            watched.extend(self.turns.entrances.iter().map(Place::address));
        }
        watched
    }

    /// A thread is about to run the instruction at a site. One that is parked comes here again.
    pub fn arrive(&mut self, thread: ThreadId, here: Address, scene: &mut impl Scene) -> Arrival {
        // One at a gate runs a signal handler, and has no turn that could be taken from it.
        if self.parked(thread) == Some(Parked::Gate) {
            return Arrival::Passes;
        }
        if self.waits_at_entrance(thread, here, scene) || self.parks_without_turn(thread) {
            return Arrival::Parks;
        }
        if self.holds.counts(thread, here, scene) {
            self.note_news(scene);
        }
        if let Some(index) = self.holds.catch(thread, here, scene) {
            self.park(thread, Parked::Held, scene);
            self.list = self.turns.holds[index].then.clone().into();
            (self.listed, self.needs_leader) = (None, false);
            return Arrival::Held(index);
        }
        if let Some(held) = self.holds.due_before(here) {
            self.park(thread, Parked::Ready, scene);
            (self.list, self.listed) = ([scene.actor(held)].into(), None);
            return Arrival::Parks;
        }
        let is_in_window =
            (self.holds.awaiting_partner()).is_some_and(|hold| hold.address() == here);
        if is_in_window && self.is_filling_in(thread) && !self.member(thread).was_sibling {
            self.member(thread).was_sibling = true;
            self.notices.push((thread, What::Cut));
            self.park(thread, Parked::Sibling, scene);
            return Arrival::Parks;
        }
        self.holds.note_passing(thread, here, scene);
        Arrival::Passes
    }

    fn waits_at_entrance(
        &mut self,
        thread: ThreadId,
        here: Address,
        scene: &mut impl Scene,
    ) -> bool {
        if self.is_free || self.has_entered(thread) {
            return false;
        }
        let mut entrances = self.turns.entrances.iter();
        let entrance = entrances.position(|place| place.address() == here);
        if entrance.is_none() && self.reach != Reach::Everywhere {
            return false;
        }
        self.forcing
            .entrance_waits
            .extend(entrance.map(|entrance| EntranceWait {
                thread: scene.actor(thread),
                entrance,
                since: scene.now(),
                until: None,
            }));
        let is_first = entrance == Some(0);
        self.park(thread, Parked::Entrance { is_first }, scene);
        true
    }

    /// A thread has stopped. Says whether it is to stay so.
    pub fn parks_without_turn(&mut self, thread: ThreadId) -> bool {
        // One at a gate may run a signal handler.
        if !self.takes_turns(thread) || self.has_turn(thread) || self.parked(thread).is_some() {
            return false;
        }
        let member = self.member(thread);
        let is_cut = std::mem::take(&mut member.is_cut);
        member.parked = Some(if is_cut { Parked::Cut } else { Parked::Ready });
        let has_woken = member.blocked.take().is_some();
        self.woken = self.woken.saturating_sub(has_woken.into());
        true
    }

    pub fn is_cut(&self, thread: ThreadId) -> bool {
        (self.members.get(&thread)).is_some_and(|member| member.is_cut)
    }

    /// Whether it has the turn only because the thread that is listed cannot go on.
    fn is_filling_in(&self, thread: ThreadId) -> bool {
        self.has_turn(thread) && self.listed != Some(thread) && !self.list.is_empty()
    }

    /// A thread has woken this many others, or started one. That may be the listed one, which is
    /// then to go first.
    pub fn on_waking(&mut self, thread: ThreadId, count: u64) {
        self.woken += count;
        if self.is_filling_in(thread) {
            self.end_turn(thread, What::Cut);
        }
    }

    /// The thread at the last hold or, if the schedule has none, one at an entrance.
    pub fn last_kept_back(&self) -> Option<ThreadId> {
        match self.turns.holds.is_empty() {
            true => self.longest_waiting(|reason| matches!(reason, Parked::Entrance { .. })),
            false => self.holds.thread_at_last(),
        }
    }

    /// This thread goes on at once, and nobody takes turns any more.
    pub fn end_with(&mut self, thread: ThreadId, scene: &mut impl Scene) -> Decision {
        self.is_free = true;
        if let Some(other) = self.turn {
            self.end_turn(other, What::Cut);
        }
        self.list.clear();
        (self.listed, self.needs_leader) = (None, false);
        self.let_go_on(thread, scene)
    }

    /// The thread with the turn was shown to spin. `fingerprint` is the same for the same loop.
    pub fn on_spin(&mut self, thread: ThreadId, fingerprint: u64) {
        let is_new = self.member(thread).last_spin.replace(fingerprint) != Some(fingerprint);
        self.progress += u64::from(is_new);
        self.turn = None;
        self.notices.push((thread, What::Blocked));
        let progress = self.progress;
        self.member(thread).parked = Some(Parked::Spinning { progress });
    }

    pub fn on_test_thread_gate(
        &mut self,
        thread: ThreadId,
        test_thread: usize,
        round: usize,
        scene: &mut impl Scene,
    ) {
        self.gates.on_test_thread(thread, test_thread, round);
        if self.has_entered(thread) {
            self.holds.note_finished_turn();
        }
        if self.listed == Some(thread) && !self.is_awaited(scene) {
            self.strike_off();
        }
        self.park(thread, Parked::Gate, scene);
    }

    pub fn on_main_gate(&mut self, thread: ThreadId, scene: &mut impl Scene) {
        self.gates.on_main(thread);
        self.park(thread, Parked::Gate, scene);
    }

    pub fn on_exit(&mut self, thread: ThreadId, scene: &mut impl Scene) {
        self.holds.note_finished_turn();
        self.park(thread, Parked::Exit, scene);
    }

    pub fn on_end(&mut self, thread: ThreadId, scene: &impl Scene) {
        if self.turn.take_if(|turn| *turn == thread).is_some() {
            self.holds.note_finished_turn();
        }
        self.progress += 1;
        self.holds
            .release(thread, HoldEnding::TimedOut, scene.now());
        self.gates.on_end(thread);
        self.members.remove(&thread);
        for member in self.members.values_mut() {
            member.blocked.take_if(|doing| *doing == Doing::Blocked);
        }
    }

    /// The trial has got somewhere new, so the time until now is not held against it.
    pub fn note_news(&mut self, scene: &mut impl Scene) {
        scene.restart(Clock::Turn);
        scene.restart(Clock::Schedule);
    }

    fn park(&mut self, thread: ThreadId, reason: Parked, scene: &mut impl Scene) {
        self.turn.take_if(|turn| *turn == thread);
        self.progress += 1;
        let member = self.member(thread);
        (member.parked, member.has_entered, member.is_cut) = (Some(reason), true, false);
        scene.restart(Clock::Schedule);
    }

    pub(super) fn end_turn(&mut self, thread: ThreadId, why: What) {
        self.turn = None;
        self.progress += 1;
        self.notices.push((thread, why));
    }

    /// The first entry of the list is done with.
    pub(super) fn strike_off(&mut self) {
        self.list.pop_front();
        (self.listed, self.needs_leader) = (None, false);
    }

    /// Whether the first entry stays until its thread has come to a hold, or to the other side of one.
    pub(super) fn is_awaited(&self, scene: &impl Scene) -> bool {
        let Some(entry) = self.list.front().filter(|_| self.list.len() == 1) else {
            return false;
        };
        let is_meant = |actor: &Actor| match self.listed {
            Some(thread) => scene.answers_to(thread, actor),
            None => actor == entry,
        };
        self.holds.awaiting_partner().is_some()
            || (self.holds).is_set_for(|hold| !hold.independent && is_meant(&hold.thread))
    }

    pub(super) fn give_turn(&mut self, thread: ThreadId, scene: &mut impl Scene) -> Decision {
        self.turns_given += 1;
        let number = self.turns_given;
        let member = self.member(thread);
        (member.last_turn, member.blocked) = (number, None);
        let reason = member.parked.take();
        self.turn = Some(thread).filter(|_| !self.is_free);
        self.idle_since = None;
        self.notices.push((thread, What::Turn));
        match reason {
            Some(Parked::Gate) => {
                let round = self.gates.open(thread);
                self.notices
                    .push((thread, round.map_or(What::Finish, What::Gate)));
            }
            Some(Parked::Entrance { .. }) => {
                let (actor, mut waits) =
                    (scene.actor(thread), self.forcing.entrance_waits.iter_mut());
                if let Some(wait) = waits.rfind(|wait| wait.thread == actor) {
                    wait.until = Some(scene.now());
                }
            }
            _ => {}
        }
        scene.restart(Clock::Turn);
        if !matches!(
            reason,
            Some(Parked::Ready | Parked::Cut | Parked::Spinning { .. })
        ) {
            scene.restart(Clock::Schedule);
        }
        Decision::Resume(thread)
    }
}
