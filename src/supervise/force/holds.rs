//! Which holds are set, whom they catch, and whether the other side has come.

use fnv::FnvHashMap;

use super::outcome::{Catch, HoldEnding, HoldOutcome, Milestone, Partner};
use super::passers::Passers;
use super::scene::Scene;
use crate::scenario::{Actor, Address, Hold, Layer, Place, Release};
use crate::supervise::lineage::ThreadId;

/// A hold that has a thread.
struct Holding {
    index: usize,
    thread: ThreadId,
    /// Another thread has finished a turn meanwhile.
    is_overtaken: bool,
    /// A later hold has caught a thread meanwhile.
    is_followed: bool,
    has_timed_out: bool,
    /// The indices of the other sides that the partner has passed.
    passed: Vec<usize>,
}

pub struct Holds<'a> {
    holds: &'a [Hold],
    layer: Layer,
    /// The holds that are set, each with how often each thread has come to it.
    set: Vec<(usize, FnvHashMap<ThreadId, u32>)>,
    /// The hold that is set like any other, and lets its thread pass.
    open: Option<usize>,
    /// The oldest first.
    holding: Vec<Holding>,
    passers: Passers<'a>,
    pub outcomes: Vec<HoldOutcome>,
}

fn other_sides(hold: &Hold) -> impl Iterator<Item = Address<'_>> {
    hold.until.iter().map(Place::address)
}

/// It takes whichever thread comes, and names none that is to overtake.
fn is_for_anybody(hold: &Hold) -> bool {
    matches!(hold.thread, Actor::AnyOf(_)) && hold.then.is_empty()
}

impl<'a> Holds<'a> {
    pub fn new(holds: &'a [Hold], layer: Layer) -> Self {
        let mut this = Self {
            holds,
            layer,
            set: Vec::new(),
            open: None,
            holding: Vec::new(),
            passers: Passers::default(),
            outcomes: vec![HoldOutcome::NeverSet; holds.len()],
        };
        for index in (0..holds.len()).filter(|&index| index == 0 || holds[index].independent) {
            this.set(index);
        }
        this
    }

    fn set(&mut self, index: usize) {
        self.set.push((index, FnvHashMap::default()));
        self.outcomes[index] = HoldOutcome::NotReached;
    }

    /// No more holds catch anybody.
    pub fn unset_all(&mut self) {
        self.set.clear();
    }

    pub fn open_last(&mut self) {
        self.open = self.holds.len().checked_sub(1);
    }

    pub fn is_spent(&self) -> bool {
        self.set.is_empty() && self.holding.is_empty()
    }

    /// Where it matters now that a thread passes.
    pub fn watched(&self) -> Vec<Address<'a>> {
        let holds = self.holds;
        let mut watched = Vec::from_iter(self.set.iter().map(|(index, _)| holds[*index].address()));
        watched.extend(
            self.sides_for_anybody()
                .filter(|&side| self.passers.is_worth_watching(side)),
        );
        if !self.holding.is_empty() {
            watched.extend(self.later_sides());
        }
        for holding in &self.holding {
            watched.push(holds[holding.index].address());
            watched.extend(other_sides(&holds[holding.index]));
        }
        watched
    }

    /// The thread of an independent hold whose other side has come.
    pub fn served(&self) -> Option<ThreadId> {
        let holding = self.holding.last()?;
        let has_met = self.outcomes[holding.index].ending() == Some(HoldEnding::Met);
        (has_met && self.holds[holding.index].independent).then_some(holding.thread)
    }

    fn sides_for_anybody(&self) -> impl Iterator<Item = Address<'a>> {
        let holds = self.holds;
        let set = self.set.iter().map(move |(index, _)| &holds[*index]);
        set.filter(|hold| is_for_anybody(hold))
            .flat_map(other_sides)
    }

    fn later_sides(&self) -> impl Iterator<Item = Address<'a>> {
        let holds = self.holds;
        let later = self.set.iter().map(move |(index, _)| &holds[*index]);
        later.filter(|hold| hold.independent).flat_map(other_sides)
    }

    /// The held thread that is to go on first, if passing here would use up the chance of another of its holds.
    pub fn due_before(&self, here: Address) -> Option<ThreadId> {
        self.served()
            .filter(|_| self.later_sides().any(|side| side == here))
    }

    /// Whether a hold that is set counts this thread's visits here.
    pub fn counts(&self, thread: ThreadId, here: Address, scene: &impl Scene) -> bool {
        self.set.iter().any(|(index, _)| {
            let hold = &self.holds[*index];
            hold.address() == here && scene.answers_to(thread, &hold.thread)
        })
    }

    /// Counts a visit, and gives the hold that catches the thread.
    pub fn catch(&mut self, thread: ThreadId, here: Address, scene: &impl Scene) -> Option<usize> {
        let holds = self.holds;
        let is_due = |(index, visits): &mut (usize, FnvHashMap<ThreadId, u32>)| {
            let hold = &holds[*index];
            hold.address() == here && scene.answers_to(thread, &hold.thread) && {
                let count = visits.entry(thread).or_default();
                *count += 1;
                *count >= hold.occurrence
            }
        };
        let mut due = Vec::from_iter(self.set.extract_if(.., is_due).map(|(index, _)| index));
        due.retain(|&index| Some(index) != self.open);
        let mut catcher = None;
        for index in due {
            if catcher.is_some() || holds[index].independent && self.skips_independent_holds() {
                self.outcomes[index] = HoldOutcome::Skipped;
            } else {
                catcher = Some(index);
            }
        }
        self.hold(catcher?, thread, scene);
        catcher
    }

    /// After one has timed out, each further one might take as long.
    fn skips_independent_holds(&self) -> bool {
        let mut endings = self.outcomes.iter().map(HoldOutcome::ending);
        !self.holding.is_empty() || endings.any(|ending| ending == Some(HoldEnding::TimedOut))
    }

    fn hold(&mut self, index: usize, thread: ThreadId, scene: &impl Scene) {
        for earlier in &mut self.holding {
            earlier.is_followed = true;
        }
        self.holding.push(Holding {
            index,
            thread,
            is_overtaken: false,
            is_followed: false,
            has_timed_out: false,
            passed: Vec::new(),
        });
        let hold = &self.holds[index];
        let is_preceded =
            other_sides(hold).any(|side| self.passers.may_include_others(side, thread));
        self.outcomes[index] = HoldOutcome::Caught(Catch {
            was_first: is_for_anybody(hold) && !is_preceded,
            thread: scene.actor(thread),
            at: scene.now(),
            release: None,
            partner: None,
        });
        if (self.holds.get(index + 1)).is_some_and(|next| !next.independent) {
            self.set(index + 1);
        }
    }

    /// The thread goes on past what may be the other side of some holds.
    pub fn note_passing(&mut self, thread: ThreadId, here: Address, scene: &impl Scene) {
        self.skip_spoilt(here);
        let side = self.sides_for_anybody().find(|&side| side == here);
        if let Some(side) = side {
            self.passers.note(side, thread);
        }
        let lineage = scene.lineage();
        for holding in &mut self.holding {
            // Another process runs the same code on data of its own.
            let shares_data = self.layer == Layer::Processes
                || lineage.main_of(thread) == lineage.main_of(holding.thread);
            if shares_data
                && let HoldOutcome::Caught(catch) = &mut self.outcomes[holding.index]
                && let Some(side) =
                    other_sides(&self.holds[holding.index]).position(|other| other == here)
            {
                let passer = scene.actor(thread);
                let partner = catch.partner.get_or_insert_with(|| Partner {
                    thread: passer.clone(),
                    at: scene.now(),
                    came_again: false,
                });
                if partner.thread != passer {
                    continue;
                }
                if holding.passed.contains(&side) {
                    partner.came_again = true;
                } else {
                    holding.passed.push(side);
                }
            }
        }
    }

    /// A thread that one hold lets run ahead has come too early for the independent ones yet to catch.
    fn skip_spoilt(&mut self, here: Address) {
        let (holds, is_ahead) = (self.holds, !self.holding.is_empty());
        let is_spoilt = |(index, _): &mut (usize, _)| {
            is_ahead
                && holds[*index].independent
                && other_sides(&holds[*index]).any(|side| side == here)
        };
        for (index, _) in self.set.extract_if(.., is_spoilt) {
            self.outcomes[index] = HoldOutcome::Skipped;
        }
    }

    pub fn note_finished_turn(&mut self) {
        for holding in &mut self.holding {
            holding.is_overtaken = true;
        }
    }

    pub fn note_time_out(&mut self) {
        for holding in &mut self.holding {
            holding.has_timed_out = true;
        }
    }

    /// Whether some hold that is set is for this thread.
    pub fn is_set_for(&self, is_meant: impl Fn(&Hold) -> bool) -> bool {
        self.set
            .iter()
            .any(|(index, _)| is_meant(&self.holds[*index]))
    }

    /// The latest hold, if it lists who is to come and that thread has yet to.
    pub fn awaiting_partner(&self) -> Option<&'a Hold> {
        let holding = self.holding.last()?;
        let hold = &self.holds[holding.index];
        let is_awaiting = !hold.then.is_empty() && self.outcomes[holding.index].ending().is_none();
        Some(hold).filter(|hold| is_awaiting && !hold.until.is_empty())
    }

    pub fn next_to_release(&self, order: Release) -> Option<ThreadId> {
        let next = match order {
            Release::Oldest => self.holding.first(),
            Release::Newest => self.holding.last(),
        };
        Some(next?.thread)
    }

    /// The thread that the schedule's last hold keeps now.
    pub fn thread_at_last(&self) -> Option<ThreadId> {
        let holding = self.holding.last()?;
        (holding.index + 1 == self.holds.len()).then_some(holding.thread)
    }

    pub fn has_last_reached(&self, milestone: Milestone) -> bool {
        self.outcomes.last().and_then(HoldOutcome::milestone) >= Some(milestone)
    }

    fn holding(&self, thread: ThreadId) -> Option<&Holding> {
        self.holding.iter().find(|holding| holding.thread == thread)
    }

    pub fn hold_of(&self, thread: ThreadId) -> Option<&'a Hold> {
        Some(&self.holds[self.holding(thread)?.index])
    }

    /// How the thread's hold ends, if that no longer depends on what the others do.
    pub fn settled_ending(&self, thread: ThreadId) -> Option<HoldEnding> {
        let holding = self.holding(thread)?;
        let hold = &self.holds[holding.index];
        let has_served = hold.until.is_empty() && !hold.then.is_empty() && holding.is_overtaken;
        if self.outcomes[holding.index].ending().is_some() {
            Some(HoldEnding::Met)
        } else if holding.has_timed_out {
            Some(HoldEnding::TimedOut)
        } else {
            (holding.is_followed || has_served).then_some(HoldEnding::Met)
        }
    }

    pub fn release(&mut self, thread: ThreadId, mut ending: HoldEnding, now: u64) {
        for holding in self.holding.extract_if(.., |held| held.thread == thread) {
            let hold = &self.holds[holding.index];
            // One that names no other side has met it once anybody has had a whole turn.
            let is_open_ended = hold.until.is_empty() && hold.then.is_empty();
            if is_open_ended && holding.is_overtaken && ending == HoldEnding::TimedOut {
                ending = HoldEnding::Met;
            }
            if let HoldOutcome::Caught(catch) = &mut self.outcomes[holding.index] {
                catch.release = Some((now, ending));
            }
        }
    }
}
