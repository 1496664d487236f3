//! One hold that is to settle some obligations, and what its trial says about them.

use std::sync::Arc;
use std::time::Duration;

use fnv::FnvHashSet;

use super::obligations::{Doubt, Obligation, Obstacle, Standing};
use crate::hunt::budget::Budget;
use crate::scenario::{Actor, Crowd, Hold, Schedule};
use crate::supervise::{
    Catch, HoldEnding, HoldOutcome, Location, Outcome, Site, Visit, WATCHDOG_STALL,
};

/// A thread may take another path than in the recording, or come later.
const TRIES: u32 = 4;
/// A second try is slower, and this many first ones could have been made instead.
const SECOND_TRIES_LATER: f64 = 16.0;

/// One that only confirms what a first try has shown waits for this many.
const CONFIRMATIONS_LATER: f64 = 100_000.0;

/// Even an overlap of hand-overs waits its turn once it takes this long.
const SLOW_HOLD: Duration = Duration::from_secs(3);

/// A hold's library, and the thread that is to overtake it.
pub type HoldKind = (&'static str, Option<Actor>);

#[derive(Clone)]
pub struct Attempt {
    pub shape: usize,
    /// What leads up to the hold, which may include other holds.
    pub lead_up: Arc<Schedule>,
    pub thread: Actor,
    pub site: Site,
    occurrence: u32,
    is_split: bool,
    /// Where it is in the recording that it was planned from, if it is to force a conflict.
    pub position: Option<usize>,
    /// The thread that is to overtake, and where it meets the held one.
    pub partner: Option<Actor>,
    pub until: Vec<Site>,
    /// Nothing, for a hold that only uses up spare time.
    pub settles: Vec<Obligation>,
    /// It settles nothing, and is likely enough to go among those that do.
    pub is_guess: bool,
    /// The variable that the held store sets up, if only the first caller was seen to run it.
    pub initialises: Option<Location>,
    /// A store that two threads have been seen to run under the holds before this one.
    pub repeated_store: Option<Site>,
    /// One thread may set that lock up while another uses it.
    pub is_at_unsteady_lock: bool,
    /// It forces a conflict on a global that is set up, and that one side uses without a lock.
    pub is_unlocked: bool,
    /// Its first try holds whichever of these threads comes, since bringing those of a large program
    /// into the recorded order is slow and seldom needed.
    pub begins_freely: Option<Crowd>,
    /// The cheapest goes first.
    pub cost: f64,
    misses: u32,
    time_outs: u32,
    /// How often other holds in its run have taken its chance away.
    crowdings: u32,
    /// How often that was although the run was arranged for it, or because the run failed.
    wasted_runs: u32,
    /// A later hold of its thread has timed out, so it would most likely spoil a shared run.
    may_time_out: bool,
}

impl Attempt {
    pub fn new(
        shape: usize,
        lead_up: Arc<Schedule>,
        thread: Actor,
        site: Site,
        occurrence: u32,
    ) -> Self {
        Self {
            shape,
            lead_up,
            thread,
            site,
            occurrence,
            is_split: false,
            position: None,
            partner: None,
            until: Vec::new(),
            settles: Vec::new(),
            is_guess: false,
            initialises: None,
            repeated_store: None,
            is_at_unsteady_lock: false,
            is_unlocked: false,
            begins_freely: None,
            cost: 0.0,
            misses: 0,
            time_outs: 0,
            crowdings: 0,
            wasted_runs: 0,
            may_time_out: false,
        }
    }

    pub fn at(shape: usize, lead_up: Arc<Schedule>, thread: Actor, visit: &Visit) -> Self {
        Self {
            is_split: visit.is_second_half,
            ..Self::new(shape, lead_up, thread, visit.site, visit.occurrence)
        }
    }

    pub fn is_blind(&self) -> bool {
        matches!(self.settles[..], [Obligation::BlindHold(..)])
    }

    pub fn is_free(&self) -> bool {
        self.begins_freely.is_some() && self.misses == 0
    }

    pub fn has_missed_twice(&self) -> bool {
        self.misses >= 2
    }

    /// In a pool, another thread may do in this run what one did in the recording.
    fn is_loose(&self) -> bool {
        self.is_free() || self.has_missed_twice() && self.lead_up.is_of_command()
    }

    pub fn hold(&self) -> Hold {
        let crowd = self.begins_freely.filter(|_| self.is_free());
        let anybody = Actor::AnyOf(crowd.unwrap_or(Crowd::Everybody));
        let name = |thread: &Actor| if self.is_loose() { &anybody } else { thread }.clone();
        Hold {
            split: self.is_split,
            then: self
                .partner
                .iter()
                .filter(|_| !self.is_free())
                .map(name)
                .collect(),
            until: self.until.iter().map(|site| site.place()).collect(),
            ..self.site.place().hold(name(&self.thread), self.occurrence)
        }
    }

    pub fn schedule(&self) -> Schedule {
        self.schedule_with(vec![self.hold()])
    }

    pub fn schedule_with(&self, holds: Vec<Hold>) -> Schedule {
        let mut schedule = Schedule::clone(&self.lead_up);
        if let Some(turns) = &mut schedule.turns {
            turns.patience = self.patience();
            // The turns that led there in the recording may be what keeps the thread away.
            if self.is_free() {
                turns.entrances.clear();
                turns.patience = turns.patience.min(WATCHDOG_STALL);
            }
            if self.misses + 1 == TRIES || self.is_free() {
                turns.list_after(turns.holds.len()).clear();
            }
            turns.holds.extend(holds);
        }
        schedule
    }

    fn is_overlap(&self) -> bool {
        matches!(
            self.settles[..],
            [Obligation::HandOver { .. } | Obligation::WayIn(..)]
        )
    }

    /// Whether it goes before all that is not, with these functions in focus.
    pub fn is_urgent(&self, functions: &FnvHashSet<Site>) -> bool {
        self.is_overlap() && self.patience() < SLOW_HOLD
            || !functions.is_empty()
                && self.lead_up.holds().is_empty()
                && functions.contains(&self.site.function())
    }

    fn patience(&self) -> Duration {
        let turns = self.lead_up.turns.as_ref();
        turns.map_or(Duration::ZERO, |turns| {
            turns.patience * 2u32.pow(self.time_outs)
        })
    }

    /// Whether it can join the run that is arranged for `other`. A hold seldom disturbs an earlier
    /// one, so one that has been crowded out gets only later ones for company.
    pub fn goes_with(&self, other: &Self) -> bool {
        let is_plain = |one: &Self| {
            one.misses <= 1
                && one.time_outs == 0
                && !one.until.is_empty()
                && one.lead_up.holds().is_empty()
        };
        let are_free = self.is_free() && other.is_free();
        (self.site.file(), self.misses) == (other.site.file(), other.misses)
            && (self.has_threads_of(other) || are_free && self.crowdings + other.crowdings == 0)
            && (self.may_time_out, self.is_unlocked) == (other.may_time_out, other.is_unlocked)
            && (other.crowdings == 0 || self.position > other.position)
            && is_plain(self)
            && is_plain(other)
            && (are_free || self.lead_up == other.lead_up)
    }

    /// Holds for the same two threads come in a known order, and so disturb each other least.
    pub fn has_threads_of(&self, other: &Self) -> bool {
        (&self.thread, &self.partner) == (&other.thread, &other.partner)
    }

    /// Whether it holds the same thread for the same partner as `other`, only sooner.
    pub fn comes_before(&self, other: &Self) -> bool {
        let is_single = |one: &Self| one.position.is_some() && one.lead_up.holds().is_empty();
        self.shape == other.shape
            && self.has_threads_of(other)
            && is_single(self)
            && is_single(other)
            && self.position < other.position
    }

    /// Holds of one kind tend to end alike.
    pub fn kind(&self) -> HoldKind {
        (self.site.file(), self.partner.clone())
    }

    /// How many holds its run may have in functions of their own, and how many more besides.
    /// `blocked` holds of its kind have let nobody overtake, and such holds disturb no others.
    pub fn company(&self, most: usize, blocked: usize) -> (usize, usize) {
        const MOST_NEIGHBOURS: usize = 512;
        let fewer = |count: usize| count >> (2 * self.wasted_runs).min(usize::BITS - 1);
        (
            fewer(most).max(1),
            fewer((4 * blocked).min(MOST_NEIGHBOURS)),
        )
    }

    /// It stays open.
    pub fn crowded_out(&mut self) -> Standing {
        self.crowdings += 1;
        self.cost += f64::from(self.crowdings);
        Standing::Open
    }

    /// Each time it gets less company, so that its turn does come.
    pub fn note_wasted_run(&mut self) {
        self.wasted_runs += 1;
    }

    /// Whether it has yet to be tried in the quickest way. One that is crowded out again and again is
    /// among holds that each need a run of their own, and those can wait.
    pub fn is_cheap_to_try(&self) -> bool {
        self.is_free() && self.crowdings < 2
    }

    /// Its trial has failed before the hold, which may have been bad luck.
    pub fn failed_too_soon(&mut self) -> Standing {
        self.misses += 1;
        match self.misses + self.time_outs < TRIES {
            true => Standing::Open,
            false => Standing::Unknown(Doubt::Failed),
        }
    }

    /// Goes on to the next way of bringing the thread to its hold, and after the last to the first.
    pub fn take_another_way(&mut self) {
        self.misses = (self.misses + 1) % TRIES;
    }

    pub fn expect_time_out(&mut self) {
        if !std::mem::replace(&mut self.may_time_out, true) {
            self.put_off();
        }
    }

    fn put_off(&mut self) {
        self.cost = (self.cost + SECOND_TRIES_LATER) * 2.0;
    }

    /// Whether the hold ended while the other thread waited with a limit that had yet to run out.
    fn has_cut_a_wait_short(&self, outcome: &Outcome, index: usize) -> bool {
        let catch = outcome
            .forcing
            .holds
            .get(index)
            .and_then(HoldOutcome::catch);
        let Some(released) = catch
            .filter(|catch| !catch.is_blocked())
            .and_then(Catch::released)
        else {
            return false;
        };
        if self.is_overlap() {
            return outcome.record.history.registrations_at(released) > 1;
        }
        let waits = self
            .partner
            .as_ref()
            .and_then(|partner| outcome.waits.get(partner));
        catch.and_then(Catch::ending) == Some(HoldEnding::TimedOut)
            && outcome.forcing.has_outwaited_idlers
            && waits.is_some_and(|waits| waits.expired.all == 0)
    }

    /// Goes on to a hold four times as long, if the hunt has the `time` to run that and judge what follows.
    fn wait_longer(&mut self, time: Option<Duration>) -> bool {
        // A lost table needs few experiments, since no time limit excuses it.
        let runs = if self.is_overlap() { 4 } else { 32 };
        let has_time = 4 * self.patience() * runs <= time.unwrap_or(Budget::WITHOUT_LIMIT);
        if has_time {
            self.time_outs += 2;
            self.put_off();
        }
        has_time
    }

    /// A blind hold is to show what the others do meanwhile. `None` if they got to the end of that.
    fn judge_unfinished(&mut self, outcome: &Outcome, time: Option<Duration>) -> Option<Standing> {
        if !outcome.findings.is_empty() {
            return Some(Standing::Unknown(Doubt::Failed));
        }
        // What a longer stall brought about would be put down to a watchdog.
        let is_too_short =
            outcome.forcing.was_outlasted_by_a_wait && 4 * self.patience() <= WATCHDOG_STALL;
        is_too_short.then(|| match self.wait_longer(time) {
            true => Standing::Open,
            false => Standing::Unknown(Doubt::LongWait),
        })
    }

    /// What the trial has shown, in which this was the hold with this index. `Open` asks for another.
    pub fn judge(&mut self, outcome: &Outcome, index: usize, time: Option<Duration>) -> Standing {
        if self.is_blind()
            && let Some(standing) = self.judge_unfinished(outcome, time)
        {
            return standing;
        }
        let holds = &outcome.forcing.holds;
        let has_cut_a_wait_short =
            outcome.findings.is_empty() && self.has_cut_a_wait_short(outcome, index);
        if has_cut_a_wait_short && self.wait_longer(time) {
            return Standing::Open;
        }
        let ending = match holds.get(index) {
            _ if has_cut_a_wait_short => Some(HoldEnding::TimedOut),
            // No thread makes so many hand-overs once it has company.
            Some(HoldOutcome::NotReached)
                if index == 0 && self.is_overlap() && self.misses > 0 && outcome.has_passed() =>
            {
                Some(HoldEnding::AllBlocked)
            }
            Some(HoldOutcome::Caught(catch)) => {
                Some(catch.ending().unwrap_or(HoldEnding::TimedOut))
            }
            // A hold with no other side follows one that was to let its thread come.
            _ if self.until.is_empty() && outcome.forcing.has_run() => Some(HoldEnding::AllBlocked),
            _ => None,
        };
        let doubt = match ending {
            Some(HoldEnding::Met) => return Standing::Forced,
            Some(HoldEnding::BlockedBy) => return Standing::Impossible(Obstacle::Lock),
            // The other thread may have taken another way, by coming sooner than in the recording.
            Some(HoldEnding::AllBlocked)
                if self.is_free()
                    && outcome.findings.is_empty()
                    && holds[index].has_kept_all_out() =>
            {
                self.misses += 1;
                self.cost += CONFIRMATIONS_LATER;
                return Standing::Open;
            }
            // Or it may only have come too soon.
            Some(HoldEnding::AllBlocked | HoldEnding::TimedOut) | None
                if self.is_free() && outcome.findings.is_empty() =>
            {
                self.misses += 1;
                self.put_off();
                return Standing::Open;
            }
            Some(HoldEnding::AllBlocked) => return Standing::Impossible(Obstacle::NobodyComes),
            _ if !outcome.findings.is_empty() => return Standing::Unknown(Doubt::Failed),
            // It was only to let the others run until they wait, which they have.
            Some(HoldEnding::TimedOut)
                if self.until.is_empty()
                    && self.partner.is_none()
                    && !self.is_overlap()
                    && outcome.forcing.has_outwaited_idlers =>
            {
                return Standing::Forced;
            }
            Some(HoldEnding::TimedOut) => {
                self.time_outs += 1;
                self.put_off();
                Doubt::TimedOut
            }
            None => {
                self.misses += 1;
                Doubt::NotReached
            }
        };
        if self.misses + self.time_outs < TRIES {
            Standing::Open
        } else {
            Standing::Unknown(doubt)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::Fate;
    use crate::hunt::tests::site;
    use crate::scenario::Turns;
    use crate::supervise::{Forcing, Trace};

    /// A first try in a large program, of a conflict between this thread and the first.
    fn free(thread: usize, position: usize) -> Attempt {
        let (held, here) = (Actor::TestThread(thread), site(position as u64));
        Attempt {
            position: Some(position),
            partner: Some(Actor::TestThread(0)),
            until: vec![here],
            begins_freely: Some(Crowd::Workers),
            ..Attempt::new(0, Arc::default(), held, here, 1)
        }
    }

    #[test]
    fn a_hold_that_was_crowded_out_is_joined_only_by_later_ones_of_its_threads() {
        let (mut first, others) = (free(1, 5), [free(1, 4), free(1, 6), free(2, 6)]);
        let joiners = |first: &Attempt| others.each_ref().map(|other| other.goes_with(first));
        assert_eq!(joiners(&first), [true; 3]);
        first.crowded_out();
        assert_eq!(joiners(&first), [false, true, false]);
    }

    #[test]
    fn a_blind_hold_that_a_wait_outlasts_is_made_longer_if_the_hunt_has_the_time() {
        let judge = |patience_ms: u64, time: u64| {
            let turns = Turns::new(0, Duration::from_millis(patience_ms));
            let (lead_up, thread) = (Schedule::default().with_turns(turns), Actor::TestThread(0));
            let mut attempt = Attempt::new(0, Arc::new(lead_up), thread.clone(), site(1), 1);
            attempt.settles = vec![Obligation::BlindHold(0, site(1))];
            let catch = Catch {
                thread,
                at: 0,
                release: Some((1, HoldEnding::TimedOut)),
                partner: None,
                was_first: false,
            };
            let forcing = Forcing {
                holds: vec![HoldOutcome::Caught(catch)],
                has_outwaited_idlers: true,
                was_outlasted_by_a_wait: true,
                ..Forcing::default()
            };
            let outcome = Outcome::imagined(Fate::Exited(0), forcing, Trace::default());
            attempt.judge(&outcome, 0, Some(Duration::from_secs(time)))
        };
        assert_eq!(judge(100, 60), Standing::Open);
        assert_eq!(judge(100, 5), Standing::Unknown(Doubt::LongWait));
        assert_eq!(judge(400, 60), Standing::Forced);
    }

    #[test]
    fn a_hold_whose_runs_are_wasted_ends_up_alone() {
        let mut first = free(1, 5);
        first.crowded_out();
        assert_eq!(first.company(64, 2), (64, 8));
        (0..5).for_each(|_| first.note_wasted_run());
        assert_eq!(first.company(64, 1000), (1, 0));
    }
}
