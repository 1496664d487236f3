//! The trials that are planned and not yet handed out.

use std::collections::BTreeMap;

use fnv::FnvHashSet;
use itertools::Itertools;

use super::attempt::Attempt;
use super::tally::Tally;
use super::tree::Question;
use crate::supervise::Site;

/// Keeps memory flat in a large library, where no budget would reach the rest anyway.
const MOST_SPARE: usize = 20_000;

/// How far down the queue to look for holds that can share a run.
const LONGEST_LOOK: usize = 4096;

/// A recording that is owed.
pub struct PlannedRecording {
    pub number: u64,
    pub shape: usize,
    pub under: Option<Attempt>,
    pub cost: f64,
    pub misses: u32,
}

/// What a trial is for.
pub enum Work {
    /// A recording of the user's own code.
    Preview,
    Record(PlannedRecording),
    /// One attempt, or several that share a run.
    Holds(Vec<Attempt>),
    /// With the number of the shape.
    Ask(usize, Question),
    Shuffle(usize),
}

/// Whether it is out of focus, its cost, and its number. The lowest goes first.
type Priority = (bool, u64, u64);

#[derive(Default)]
pub struct Queue {
    owed: BTreeMap<Priority, Work>,
    spare: BTreeMap<Priority, Work>,
    focus: FnvHashSet<Site>,
    pushed: u64,
    has_dropped: bool,
}

impl Work {
    /// The first of its attempts. In the queue it has no other.
    fn attempt(&self) -> Option<&Attempt> {
        match self {
            Work::Holds(attempts) => attempts.first(),
            _ => None,
        }
    }

    /// The same, if that is on unlocked data.
    pub fn on_unlocked(&self) -> Option<&Attempt> {
        self.attempt().filter(|first| first.is_unlocked)
    }

    /// A forked copy of a command may take another path than a new process, as after a look at its
    /// process id. So it is not what a search is planned from, nor a hold's last chance.
    pub fn distrusts_copies(&self) -> bool {
        match self {
            Work::Record(planned) => planned.under.is_none() || planned.misses > 0,
            Work::Holds(attempts) => attempts[0].has_missed_twice(),
            Work::Preview | Work::Ask(..) | Work::Shuffle(_) => false,
        }
    }

    pub fn shape(&self) -> usize {
        match self {
            Work::Preview => 0,
            Work::Record(planned) => planned.shape,
            Work::Holds(attempts) => attempts[0].shape,
            Work::Ask(shape, _) | Work::Shuffle(shape) => *shape,
        }
    }
}

impl Queue {
    pub fn push(&mut self, work: Work) {
        let (cost, is_owed) = match &work {
            Work::Preview => (0.0, true),
            Work::Record(planned) => (planned.cost, true),
            Work::Holds(attempts) => (
                attempts[0].cost,
                attempts[0].is_guess || !attempts[0].settles.is_empty(),
            ),
            Work::Ask(..) | Work::Shuffle(_) => (0.0, false),
        };
        self.pushed += 1;
        let is_in_focus = work
            .attempt()
            .is_some_and(|first| first.is_urgent(&self.focus));
        let list = if is_owed {
            &mut self.owed
        } else {
            &mut self.spare
        };
        list.insert((!is_in_focus, (cost * 1000.0) as u64, self.pushed), work);
        if self.spare.len() > MOST_SPARE {
            self.spare.pop_last();
            self.has_dropped = true;
        }
    }

    pub fn focus_on(&mut self, functions: Vec<Site>) {
        let known = self.focus.len();
        self.focus.extend(functions);
        if self.focus.len() > known {
            for work in std::mem::take(&mut self.owed).into_values() {
                self.push(work);
            }
        }
    }

    /// A partner that did not come in time may wait for something that the held thread does later.
    /// Holding that thread even sooner would then only take as long.
    pub fn put_off_those_before(&mut self, timed_out: &Attempt) {
        let is_before = |_: &Priority, work: &mut Work| {
            work.attempt()
                .is_some_and(|first| first.comes_before(timed_out))
        };
        for (_, mut work) in Vec::from_iter(self.owed.extract_if(.., is_before)) {
            if let Work::Holds(attempts) = &mut work {
                attempts[0].expect_time_out();
            }
            self.push(work);
        }
    }

    pub fn push_each(&mut self, attempts: Vec<Attempt>) {
        for attempt in attempts {
            self.push(Work::Holds(vec![attempt]));
        }
    }

    pub fn take_all_of(&mut self, shape: usize) -> Vec<Work> {
        let is_its = |_: &Priority, work: &mut Work| work.shape() == shape;
        let all = self
            .owed
            .extract_if(.., is_its)
            .chain(self.spare.extract_if(.., is_its));
        all.map(|(_, work)| work).collect()
    }

    pub fn pop_owed(&mut self) -> Option<Work> {
        Some(self.owed.pop_first()?.1)
    }

    /// The cheapest attempt on unlocked data that `is_wanted`, unless some work is in focus.
    pub fn pop_unlocked(&mut self, is_wanted: impl Fn(&Attempt) -> bool) -> Option<Work> {
        let is_due = |&(is_out_of_focus, ..): &Priority, work: &mut Work| {
            !is_out_of_focus || work.on_unlocked().is_some_and(&is_wanted)
        };
        Some(self.owed.extract_if(.., is_due).next()?.1)
    }

    pub fn pop_spare(&mut self) -> Option<Work> {
        Some(self.spare.pop_first()?.1)
    }

    /// Whether all that was ever planned has been handed out.
    pub fn is_exhausted(&self) -> bool {
        self.owed.is_empty() && self.spare.is_empty() && !self.has_dropped
    }

    /// Whether the next that is owed has one hold at most, and that at a known conflict.
    pub fn is_first_level_next(&self) -> bool {
        let is_single = |first: &Attempt| first.lead_up.holds().is_empty() && !first.is_blind();
        let next = self.owed.values().next();
        next.is_some_and(|work| work.attempt().is_none_or(is_single))
    }

    /// Adds attempts that can share the first one's run, the untried ones first, but leaves the other
    /// workers their share of all that is owed.
    ///
    /// Two holds in one function are most likely in one window, and would cut each other short. So
    /// only `neighbours` of them may be in a function that has one already.
    pub fn fill_up(
        &mut self,
        attempts: &mut Vec<Attempt>,
        most: usize,
        neighbours: usize,
        workers: usize,
        tally: &Tally,
    ) {
        let first = &attempts[0];
        let owed = self.owed.iter();
        let alike = owed.filter_map(|(&key, work)| Some((key, work.attempt()?)));
        let alike = alike.filter(|(_, other)| other.goes_with(first));
        let mut functions = FnvHashSet::from_iter([first.site.function()]);
        let (apart, near): (Vec<_>, Vec<_>) = alike
            .take(LONGEST_LOOK)
            .sorted_by_cached_key(|(_, other)| {
                (!tally.is_untried(other), !other.has_threads_of(first))
            })
            .partition(|(_, other)| functions.insert(other.site.function()));
        let share = self.owed.len().div_ceil(workers).min(most - 1);
        let near = near.iter().filter(|(_, other)| other.has_threads_of(first));
        let chosen = apart.iter().take(share).chain(near.take(neighbours));
        for key in Vec::from_iter(chosen.map(|&(key, _)| key)) {
            if let Some(Work::Holds(more)) = self.owed.remove(&key) {
                attempts.extend(more);
            }
        }
    }
}
