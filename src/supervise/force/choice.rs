//! Who goes next. The order of these choices is part of the replay format.
//!
//! A turn lasts until its thread blocks. Then the schedule's list says who is next. Where that has
//! run out or must wait, threads that are ready go first, and those that are held go last.

use std::collections::BTreeSet;
use std::time::Duration;

use super::outcome::HoldEnding;
use super::scene::{Clock, Doing, Scene};
use super::scheduler::{Decision, Manner, Parked, Reach, Scheduler, WATCHDOG_STALL};
use crate::scenario::Actor;
use crate::supervise::lineage::ThreadId;
use crate::supervise::record::What;

/// How long a thread that is not listed may keep the turn without getting anywhere new.
const SLICE: Duration = Duration::from_millis(20);
/// A fault shows soon after the last hold, and from then on taking turns only slows a program.
const TURNS_AFTER_SCHEDULE: u32 = 64;

/// The threads that regtest does not keep waiting, and what each does.
type FreeThreads = Vec<(ThreadId, Doing)>;

impl Scheduler<'_> {
    pub fn decide(&mut self, scene: &mut impl Scene) -> Decision {
        if !self.keeps_anybody() {
            return Decision::Wait;
        }
        if let Some(decision) = self.review_turn(scene) {
            return decision;
        }
        if self.is_free
            && let Some(thread) = self.longest_waiting(is_only_out_of_turn)
        {
            return self.give_turn(thread, scene);
        }
        loop {
            let entries = self.list.len();
            if let Some(decision) = self.follow_list(scene) {
                return decision;
            }
            if self.list.len() == entries
                && let Some(decision) = self.choose_by_default(scene)
            {
                return decision;
            }
        }
    }

    fn slice(&self) -> Duration {
        SLICE.min(self.turns.patience)
    }

    /// Whether to go on waiting for a thread that runs or sleeps.
    fn has_patience(&mut self, clock: Clock, doing: Doing, scene: &mut impl Scene) -> bool {
        if doing != Doing::Running {
            let since = *self.idle_since.get_or_insert(scene.now());
            let idling = Duration::from_nanos(scene.now() - since);
            self.forcing.longest_idling = self.forcing.longest_idling.max(idling);
            if self.manner == Manner::Impatient && self.forcing.longest_idling > WATCHDOG_STALL {
                return false;
            }
        }
        !self.is_hurried && !scene.has_lasted(clock, self.turns.patience)
    }

    fn has_patience_with_helpers(&self, scene: &mut impl Scene) -> bool {
        let Manner::AfterStartUp(share) = self.manner else {
            return true;
        };
        let limit = self.turns.patience.mul_f64(share).max(WATCHDOG_STALL);
        !scene.has_lasted(Clock::Schedule, limit)
    }

    /// `None` if nobody has the turn any more.
    fn review_turn(&mut self, scene: &mut impl Scene) -> Option<Decision> {
        let thread = self.turn?;
        let doing = scene.doing(thread);
        let is_brisk_sleep = doing == Doing::Asleep && self.is_brisk_with(thread, scene);
        if doing == Doing::Ended {
            // The event that says so is on its way, unless it is a leader that waits for the rest.
            self.holds.note_finished_turn();
        }
        if is_brisk_sleep || !matches!(doing, Doing::Running | Doing::Asleep) {
            self.end_turn(thread, What::Blocked);
            return None;
        }
        let is_listed = self.listed == Some(thread);
        let is_to_finish = is_listed || self.is_at_first_try(thread, scene);
        let may_go_on = if is_to_finish {
            self.has_patience(Clock::Turn, doing, scene)
        } else {
            !scene.has_lasted(Clock::Turn, self.slice())
        };
        if may_go_on {
            return Some(Decision::Wait);
        }
        self.forcing.has_unfinished_turn |= is_to_finish;
        if is_listed {
            self.give_up_on_entry();
        }
        self.end_turn(thread, What::Cut);
        self.is_free |= self.is_spent();
        self.member(thread).is_cut = doing == Doing::Running;
        (doing == Doing::Running).then_some(Decision::Interrupt(thread))
    }

    /// A test thread's first try at its call gets the whole patience, listed or not.
    fn is_at_first_try(&mut self, thread: ThreadId, scene: &impl Scene) -> bool {
        scene.lineage().test_thread(thread).is_some() && !self.member(thread).is_given_up
    }

    fn is_spent(&self) -> bool {
        let is_in_call_test = self.gates.are_all_there();
        self.reach == Reach::Schedule
            && !is_in_call_test
            && self.list.is_empty()
            && self.holds.is_spent()
    }

    fn give_up_on_entry(&mut self) {
        self.forcing.has_given_up = true;
        self.holds.note_time_out();
        self.strike_off();
    }

    /// `None` if the first entry was struck off, or others are to fill in for it.
    fn follow_list(&mut self, scene: &mut impl Scene) -> Option<Decision> {
        let entry = self.list.front()?.clone();
        let named = match self.listed {
            Some(thread) => vec![thread],
            None => {
                let all = scene.lineage().threads();
                all.filter(|&thread| scene.answers_to(thread, &entry))
                    .collect()
            }
        };
        let is_awaited = self.is_awaited(scene);
        let mut available = named.iter().copied();
        if let Some(thread) = available.find(|&thread| self.can_follow(thread, &entry, is_awaited))
        {
            self.listed = Some(thread);
            return Some(self.let_go_on(thread, scene));
        }
        let coming = self.on_their_way(&entry, &named, scene);
        if let Some(&(_, doing)) = coming.first() {
            if self.has_patience(Clock::Schedule, doing, scene) {
                return Some(Decision::Wait);
            }
            self.give_up_on(&coming);
            // A call of MPI that outlasts the patience waits for a rank that is kept back.
            if coming.iter().any(|&(_, doing)| doing != Doing::InMpi) {
                self.give_up_on_entry();
            }
        } else if !self.is_quiet(scene) {
            return Some(Decision::Wait);
        } else if !named.is_empty() {
            let live = scene.live_threads();
            if !is_awaited
                || !named.iter().any(|thread| live.contains(thread)) && self.listed.is_some()
            {
                self.strike_off();
            }
        }
        None
    }

    fn can_follow(&self, thread: ThreadId, entry: &Actor, is_awaited: bool) -> bool {
        match self.parked(thread) {
            None | Some(Parked::Exit) => false,
            Some(Parked::Entrance { is_first }) => is_first || !self.needs_leader,
            Some(Parked::Ready | Parked::Cut | Parked::Sibling) => true,
            Some(Parked::Spinning { progress }) => progress < self.progress,
            Some(Parked::Held) => !matches!(entry, Actor::AnyOf(_)),
            Some(Parked::Gate) => {
                self.gates.in_round().any(|due| due == thread)
                    || self.gates.finishing() == Some(thread)
                    || !is_awaited && self.gates.ahead().contains(&thread)
            }
        }
    }

    /// The threads that will, by themselves, bring one of those `named` to where it can have a turn.
    fn on_their_way(
        &mut self,
        entry: &Actor,
        named: &[ThreadId],
        scene: &mut impl Scene,
    ) -> FreeThreads {
        let mut coming = Vec::new();
        let mut is_blocked = false;
        for thread in self.moving(scene) {
            let is_named = named.contains(&thread);
            let may_start_it = named.is_empty() && scene.actor(thread).is_ancestor_of(entry);
            if !is_named && !may_start_it {
                continue;
            }
            let (doing, has_entered) = (scene.doing(thread), self.has_entered(thread));
            is_blocked |= doing == Doing::Blocked && !has_entered;
            let comes = match doing {
                Doing::Running => true,
                _ if self.is_brisk_with(thread, scene) => false,
                Doing::Asleep => true,
                Doing::Waiting | Doing::InMpi => is_named && !has_entered,
                Doing::Behind | Doing::Blocked | Doing::Ended => false,
            };
            coming.extend(comes.then_some((thread, doing)));
        }
        if is_blocked {
            // Whoever is to wake it may still be at work.
            let look = self.look(scene).into_iter();
            coming.extend(look.filter(|&(_, doing)| doing == Doing::Running));
        }
        coming.retain(|&(thread, _)| !self.member(thread).is_given_up);
        coming
    }

    /// `None` if it has struck an entry off, so that the list has a say again.
    fn choose_by_default(&mut self, scene: &mut impl Scene) -> Option<Decision> {
        if !self.is_quiet(scene) {
            return Some(Decision::Wait);
        }
        self.turns_since_spent += u32::from(self.is_spent() && self.next_ready(scene).is_some());
        self.is_free |= self.turns_since_spent > TURNS_AFTER_SCHEDULE;
        let is_overdue = scene.has_lasted(Clock::Schedule, self.turns.patience);
        let ready = self.next_ready(scene);
        let is_first_turn = ready.is_some_and(|thread| self.member(thread).last_turn == 0);
        if let Some(thread) = ready.filter(|_| is_first_turn || !is_overdue) {
            return Some(self.give_turn(thread, scene));
        }
        let test_thread = self.gates.in_round().next();
        if let Some(test_thread) = test_thread {
            return Some(self.after_sleepers(test_thread, scene));
        }
        if let Some(sibling) = self.longest_waiting(|reason| reason == Parked::Sibling) {
            return Some(self.give_turn(sibling, scene));
        }
        if !self.list.is_empty() && !self.is_awaited(scene) {
            self.strike_off();
            return None;
        }
        let cut = self.longest_waiting(|reason| reason == Parked::Cut);
        if let Some(held) = self.holds.next_to_release(self.turns.release) {
            let ending = self.holds.settled_ending(held);
            return Some(match (ending, cut) {
                (None, Some(cut)) if !is_overdue => self.retry(cut, scene),
                _ => match ending.or_else(|| self.ending_of(held, scene)) {
                    Some(ending) => self.release(held, ending, scene),
                    None => Decision::Wait,
                },
            });
        }
        Some(self.choose_at_last(cut, is_overdue, scene))
    }

    /// Nobody is ready, and nobody is held.
    fn choose_at_last(
        &mut self,
        cut: Option<ThreadId>,
        is_overdue: bool,
        scene: &mut impl Scene,
    ) -> Decision {
        if let Some(exiting) = self.longest_waiting(|reason| reason == Parked::Exit) {
            return self.let_exit(exiting, scene);
        }
        if let Some(cut) = cut.filter(|_| !is_overdue) {
            return self.retry(cut, scene);
        }
        if let Some(thread) = (self.gates.ahead().first().copied()).or(self.gates.finishing()) {
            return self.after_sleepers(thread, scene);
        }
        self.is_free |= is_overdue;
        // Something outside the trial may end a spin.
        match self.longest_waiting(is_only_out_of_turn) {
            Some(thread) if is_overdue || scene.has_lasted(Clock::Turn, self.slice()) => {
                self.give_turn(thread, scene)
            }
            _ => Decision::Wait,
        }
    }

    /// Gives a thread whose turn was cut another, though only a slice at a time.
    fn retry(&mut self, thread: ThreadId, scene: &mut impl Scene) -> Decision {
        self.member(thread).is_given_up = true;
        self.give_turn(thread, scene)
    }

    pub(super) fn longest_waiting(&self, is_wanted: impl Fn(Parked) -> bool) -> Option<ThreadId> {
        let wanted =
            (self.members.iter()).filter(|(_, member)| member.parked.is_some_and(&is_wanted));
        Some(*wanted.min_by_key(|(_, member)| member.last_turn)?.0)
    }

    /// One that is yet to start the listed thread comes before the others.
    fn next_ready(&self, scene: &impl Scene) -> Option<ThreadId> {
        let is_ready = |reason: Parked| match reason {
            Parked::Entrance { .. } | Parked::Ready => true,
            Parked::Spinning { progress } => progress < self.progress,
            _ => false,
        };
        let entry = self.list.front().filter(|_| self.listed.is_none());
        let parent = entry.and_then(|entry| {
            self.members.keys().copied().find(|&thread| {
                self.parked(thread).is_some_and(is_ready)
                    && scene.actor(thread).is_ancestor_of(entry)
            })
        });
        parent.or_else(|| self.longest_waiting(is_ready))
    }

    /// Opens a gate, once the threads that sleep in the calls before it have had their time.
    fn after_sleepers(&mut self, thread: ThreadId, scene: &mut impl Scene) -> Decision {
        let mut sleepers = self.look(scene);
        sleepers.retain(|&(other, doing)| self.is_worth_waiting_for(other, doing, scene));
        if !sleepers.is_empty() && self.has_patience(Clock::Schedule, Doing::Asleep, scene) {
            return Decision::Wait;
        }
        self.give_up_on(&sleepers);
        self.give_turn(thread, scene)
    }

    /// Whether nobody is kept waiting while this thread idles.
    fn is_brisk_with(&self, thread: ThreadId, scene: &impl Scene) -> bool {
        match &self.manner {
            Manner::Brisk(others) => {
                self.has_entered(thread) || others.contains(&scene.actor(thread))
            }
            Manner::BriskOnce(milestone) => self.holds.has_last_reached(*milestone),
            _ => false,
        }
    }

    fn is_worth_waiting_for(&mut self, thread: ThreadId, doing: Doing, scene: &impl Scene) -> bool {
        let goes_on = match doing {
            Doing::Running => true,
            Doing::Asleep | Doing::Waiting | Doing::InMpi => !self.is_brisk_with(thread, scene),
            Doing::Behind | Doing::Blocked | Doing::Ended => false,
        };
        goes_on && !self.member(thread).is_given_up
    }

    fn give_up_on(&mut self, look: &FreeThreads) {
        for &(thread, _) in look {
            self.member(thread).is_given_up = true;
        }
    }

    /// A recording that is to see every thread waits for those that have yet to show.
    fn let_exit(&mut self, exiting: ThreadId, scene: &mut impl Scene) -> Decision {
        if self.reach == Reach::Everywhere {
            let mut unseen = self.look(scene);
            unseen.retain(|&(thread, doing)| {
                matches!(doing, Doing::Running | Doing::Asleep | Doing::InMpi)
                    && !self.has_entered(thread)
            });
            if !unseen.is_empty() && self.has_patience(Clock::Schedule, Doing::Running, scene) {
                return Decision::Wait;
            }
            let sleepers = unseen.iter().filter(|&&(_, doing)| doing == Doing::Asleep);
            self.forcing
                .sleepers
                .extend(sleepers.map(|&(thread, _)| scene.actor(thread)));
        }
        self.give_turn(exiting, scene)
    }

    /// How a hold ends whose other side has not come; `None` if that may still happen.
    fn ending_of(&mut self, held: ThreadId, scene: &mut impl Scene) -> Option<HoldEnding> {
        // This comes first, so that the look sees whatever the outside has set going meanwhile.
        let mut shut_in = BTreeSet::from_iter(self.moving(scene));
        shut_in.retain(|&thread| scene.is_shut_in(thread));
        let (mut look, hold) = (self.look(scene), self.holds.hold_of(held)?);
        for (thread, doing) in &mut look {
            if *doing == Doing::Waiting && hold.until.is_empty() {
                (self.timed_waiters.entry(*thread)).or_insert_with(|| scene.wake_ups(*thread));
            } else if *doing == Doing::Blocked && !shut_in.contains(thread) {
                *doing = Doing::Waiting;
            }
        }
        let partners = &hold.then;
        let is_partner =
            |thread: ThreadId| partners.iter().any(|actor| scene.answers_to(thread, actor));
        let (of_partners, of_others): (FreeThreads, FreeThreads) =
            look.iter().partition(|(thread, _)| is_partner(*thread));
        let does =
            |look: &FreeThreads, wanted: Doing| look.iter().any(|&(_, doing)| doing == wanted);
        if does(&of_partners, Doing::Behind) {
            return Some(HoldEnding::BlockedBy);
        }
        let is_spinning = |reason: Parked| matches!(reason, Parked::Spinning { .. });
        let is_in_the_way =
            does(&look, Doing::Behind) || self.longest_waiting(is_spinning).is_some();
        // A hold that shares its run does not wait for idle helpers. It has a run to itself later.
        let skips_idlers = is_in_the_way
            || hold.independent && partners.is_empty() && self.turns.entrances.is_empty();
        let mut awaited = look.clone();
        awaited.retain(|&(thread, doing)| {
            !(skips_idlers && doing == Doing::Waiting)
                && self.is_worth_waiting_for(thread, doing, scene)
        });
        let are_idle_helpers = !does(&of_partners, Doing::Waiting)
            && awaited.iter().all(|&(_, doing)| doing == Doing::Waiting);
        if let Some(&(_, doing)) = awaited
            .iter()
            .min_by_key(|(_, doing)| *doing != Doing::Running)
            && self.has_patience(Clock::Schedule, doing, scene)
            && (!are_idle_helpers || self.has_patience_with_helpers(scene))
        {
            return None;
        }
        self.give_up_on(&awaited);
        // A helper that idles through the whole patience is not what keeps a known partner away.
        let may_come = if partners.is_empty() {
            &of_others
        } else {
            &of_partners
        };
        let is_ready = |reason: Parked| matches!(reason, Parked::Cut | Parked::Ready);
        let is_any_at_work = does(&look, Doing::Running)
            || does(&look, Doing::Asleep)
            || self.longest_waiting(is_ready).is_some();
        let could_go_on = is_any_at_work || does(may_come, Doing::Waiting) && !skips_idlers;
        self.forcing.has_outwaited_idlers |= could_go_on && !is_any_at_work;
        let ending = match (could_go_on, is_in_the_way) {
            (true, _) => HoldEnding::TimedOut,
            (false, true) => HoldEnding::BlockedBy,
            (false, false) => HoldEnding::AllBlocked,
        };
        self.forcing.has_counted_idlers_as_blocked |=
            ending == HoldEnding::AllBlocked && does(&look, Doing::Waiting);
        Some(ending)
    }

    /// Gives a thread the turn, which ends its hold if it has one.
    pub(super) fn let_go_on(&mut self, thread: ThreadId, scene: &mut impl Scene) -> Decision {
        if self.parked(thread) != Some(Parked::Held) {
            return self.give_turn(thread, scene);
        }
        let ending = self.holds.settled_ending(thread);
        self.release(thread, ending.unwrap_or(HoldEnding::AllBlocked), scene)
    }

    fn release(&mut self, held: ThreadId, ending: HoldEnding, scene: &mut impl Scene) -> Decision {
        let mut waiters = std::mem::take(&mut self.timed_waiters).into_iter();
        self.forcing.was_outlasted_by_a_wait |= ending == HoldEnding::TimedOut
            && waiters.any(|(thread, before)| before.is_some() && scene.wake_ups(thread) == before);
        self.holds.release(held, ending, scene.now());
        self.give_turn(held, scene)
    }

    fn moving(&self, scene: &impl Scene) -> Vec<ThreadId> {
        let mut threads = scene.live_threads();
        threads.retain(|&thread| self.parked(thread).is_none());
        threads
    }

    fn look(&mut self, scene: &mut impl Scene) -> FreeThreads {
        let mut look = || -> FreeThreads {
            let threads = self.moving(scene).into_iter();
            threads
                .map(|thread| (thread, scene.doing(thread)))
                .collect()
        };
        let first = look();
        if first.iter().any(|&(_, doing)| doing == Doing::Running) {
            return first;
        }
        // One thread may have woken another, and gone to sleep, while we looked.
        look()
    }

    /// Whether every thread that is on its way to a stop has got there. Choosing before that would
    /// make the order a matter of timing.
    fn is_quiet(&mut self, scene: &mut impl Scene) -> bool {
        let (mut running, mut are_others_active) = (Vec::new(), false);
        if std::mem::take(&mut self.woken) > 0 {
            self.members
                .values_mut()
                .for_each(|member| member.blocked = None);
        }
        for thread in self.moving(scene) {
            if self.member(thread).blocked.is_some() {
                continue;
            }
            let (doing, member) = (scene.doing(thread), self.member(thread));
            member.blocked = Some(doing).filter(|doing| {
                member.has_entered && matches!(doing, Doing::Blocked | Doing::Behind)
            });
            are_others_active |=
                !member.has_entered && matches!(doing, Doing::Running | Doing::Asleep);
            if doing == Doing::Running && !member.is_restless {
                running.push(thread);
                if !scene.has_lasted(Clock::Turn, self.slice()) {
                    self.were_others_active |= are_others_active;
                    return false;
                }
            }
        }
        // They may have ended a spin.
        self.progress += u64::from(self.were_others_active && !are_others_active);
        self.were_others_active = are_others_active;
        for thread in running {
            let member = self.member(thread);
            member.is_restless = !member.has_entered;
        }
        true
    }
}

fn is_only_out_of_turn(reason: Parked) -> bool {
    use Parked::{Cut, Entrance, Ready, Spinning};
    matches!(reason, Entrance { .. } | Ready | Cut | Spinning { .. })
}
