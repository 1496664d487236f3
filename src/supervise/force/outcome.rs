//! What came of a schedule.

use std::time::Duration;

use crate::scenario::Actor;

#[derive(Debug, Clone, Default)]
pub struct Forcing {
    pub holds: Vec<HoldOutcome>,
    /// A thread that the schedule lists did not come, or did not finish its turn, within the patience.
    pub has_given_up: bool,
    /// A thread that was to finish its turn had not when the patience ran out. No schedule can
    /// stop it at that point again.
    pub has_unfinished_turn: bool,
    /// A hold gave up only on threads that waited for a time limit or for the world outside.
    pub has_outwaited_idlers: bool,
    /// A hold ended as if no thread could go on, though one of them only waited in that way.
    pub has_counted_idlers_as_blocked: bool,
    /// A thread was in one and the same timed wait for all of a hold that gave up.
    pub was_outlasted_by_a_wait: bool,
    /// The thread that was to overtake a held one was never started.
    pub lacks_partner: bool,
    /// A thread waited for the GIL while a parked one may have had it.
    pub was_gil_in_the_way: bool,
    pub entrance_waits: Vec<EntranceWait>,
    /// The longest that threads were kept waiting for one that slept.
    pub longest_idling: Duration,
    /// Threads that slept until their process ended, and had never had a turn.
    pub sleepers: Vec<Actor>,
}

#[derive(Debug, Clone)]
pub struct EntranceWait {
    pub thread: Actor,
    /// Its index among the schedule's entrances.
    pub entrance: usize,
    pub since: u64,
    /// `None` if the trial ended first.
    pub until: Option<u64>,
}

#[derive(Debug, Clone, Default)]
pub enum HoldOutcome {
    /// An earlier hold caught nobody.
    #[default]
    NeverSet,
    /// No library in the process has the hold's build id and a site at its offset.
    Missing,
    NotReached,
    /// It is independent, and its thread or its other side came while another hold had a thread.
    Skipped,
    Caught(Catch),
}

#[derive(Debug, Clone)]
pub struct Catch {
    pub thread: Actor,
    pub at: u64,
    /// When and why the thread went on; `None` if the trial ended first.
    pub release: Option<(u64, HoldEnding)>,
    /// The first thread that came to the other side of the conflict meanwhile.
    pub partner: Option<Partner>,
    /// It is known that no other thread had been there before.
    pub was_first: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum HoldEnding {
    /// The other side came.
    Met,
    /// The other side waits for a lock that the held thread has.
    BlockedBy,
    /// No other thread could go on.
    AllBlocked,
    /// The patience ran out, which proves nothing.
    TimedOut,
}

/// How far a hold has got.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Milestone {
    Caught,
    /// Its other side has come too.
    Met,
}

#[derive(Debug, Clone)]
pub struct Partner {
    pub thread: Actor,
    pub at: u64,
    /// It came by more than once, and may have counted how often.
    pub came_again: bool,
}

impl HoldOutcome {
    pub fn catch(&self) -> Option<&Catch> {
        match self {
            HoldOutcome::Caught(catch) => Some(catch),
            _ => None,
        }
    }

    pub fn is_caught(&self) -> bool {
        self.catch().is_some()
    }

    pub fn ending(&self) -> Option<HoldEnding> {
        self.catch()?.ending()
    }

    pub fn milestone(&self) -> Option<Milestone> {
        Some(match self.catch()?.partner {
            Some(_) => Milestone::Met,
            None => Milestone::Caught,
        })
    }

    /// Whether it caught its thread before the other side had come, which then could not.
    pub fn has_kept_all_out(&self) -> bool {
        self.catch()
            .is_some_and(|catch| catch.was_first && catch.is_blocked())
    }
}

impl Catch {
    /// Whether the other side was shown to be unable to come.
    pub fn is_blocked(&self) -> bool {
        matches!(
            self.ending(),
            Some(HoldEnding::BlockedBy | HoldEnding::AllBlocked)
        )
    }

    pub fn released(&self) -> Option<u64> {
        Some(self.release?.0)
    }

    pub fn ending(&self) -> Option<HoldEnding> {
        let met = self.partner.as_ref().map(|_| HoldEnding::Met);
        met.or(self.release.map(|(_, ending)| ending))
    }
}

impl Forcing {
    /// Whether each hold met its other side, or was shown unable to. A later hold may go unreached
    /// because an earlier one has kept its thread waiting, which is what a lock is for.
    pub fn has_run(&self) -> bool {
        if self.lacks_partner {
            return false;
        }
        let mut is_in_the_way = false;
        for hold in &self.holds {
            match hold {
                HoldOutcome::Caught(catch)
                    if matches!(catch.ending(), None | Some(HoldEnding::TimedOut)) =>
                {
                    return false;
                }
                HoldOutcome::Caught(catch) => is_in_the_way = catch.is_blocked(),
                _ => return is_in_the_way,
            }
        }
        !self.holds.is_empty() || !self.has_given_up
    }

    pub fn has_timed_out(&self) -> bool {
        !self.has_run()
            && (self.has_given_up
                || self
                    .catches()
                    .any(|catch| catch.ending() == Some(HoldEnding::TimedOut)))
    }

    pub fn catches(&self) -> impl Iterator<Item = &Catch> {
        self.holds.iter().filter_map(HoldOutcome::catch)
    }
}
