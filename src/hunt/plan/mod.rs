//! Decides which trials a search needs, and runs none.
//!
//! For each *shape* (who calls what, and who starts; a command has one for each layer) the planner records what the
//! threads touch, and forces each conflict both ways. It records again under each of those holds,
//! because only then do the other threads take the paths on which they wait, or fail to. New
//! conflicts get a further hold. In a small program it also tries every order with few preemptions.
//! Spare time goes to more preemptions, to random orders, and to sites with no known conflict.

mod attempt;
mod depth;
mod environment;
mod expand;
mod gil;
mod hand_overs;
mod layers;
mod lead_up;
mod memory;
mod obligations;
mod pairs;
mod pools;
mod preview;
mod queue;
mod shapes;
mod summary;
mod tally;
mod tree;

use std::sync::Arc;

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;

pub use lead_up::LeadUps;
pub use memory::Extent;
pub use obligations::{Doubt, Obligation};

use super::model::Model;
use super::profile::Profile;
use super::settings::Settings;
use super::trial::{Trial, Watch};
use crate::checks::Fate;

use crate::scenario::{Hold, Layer, Schedule};
use crate::startup::History;
use crate::supervise::{
    Catch, HoldEnding, HoldOutcome, Location, Outcome, Recording, Scope, Site, Trace,
};
use attempt::{Attempt, Kind};
use obligations::{Obligations, Standing};
use pairs::Roles;
use queue::{Queue, Scout, Work};
use tally::Tally;
use tree::Tree;

const MOST_HOLDS_IN_A_RUN: usize = 64;
/// Recording this many takes about as long as a quick run that is not recorded.
const EVENTS_IN_A_RUNS_TIME: usize = 256;

/// The smaller a subject is, the more finely its conflicts are told apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Size {
    /// Each hold's trial is recorded too.
    Small,
    /// Its loops are followed to their ends.
    Medium,
    Large,
}

impl Size {
    fn of(trace: &Trace) -> Self {
        const FEW_SITES: usize = 256;
        let sites = trace.visits().map(|(.., visit)| visit.site).unique();
        match trace.is_small() {
            true if trace.layer == Layer::Native && sites.count() <= FEW_SITES => Self::Small,
            true => Self::Medium,
            false => Self::Large,
        }
    }
}

struct Shape {
    schedule: Schedule,
    /// Its share of the attention, up to 1.
    weight: f64,
    /// That of its recording without holds; `None` before there is one.
    size: Option<Size>,
    events: usize,
    has_spare_holds: bool,
    entrances: Vec<Site>,
    /// The stores that only one thread was seen to run, with the variable that each sets up.
    first_time_stores: FnvHashMap<Site, Location>,
    roles: Roles,
    tree: Tree,
}

/// A trial that has been handed out.
struct Issued {
    work: Work,
    schedule: Schedule,
    /// It is recorded as fully as the run with which its shape's tree began.
    is_for_tree: bool,
}

impl Shape {
    fn new(schedule: Schedule, weight: f64) -> Self {
        Self {
            schedule,
            weight,
            size: None,
            events: 0,
            has_spare_holds: false,
            entrances: Vec::new(),
            first_time_stores: FnvHashMap::default(),
            roles: Roles::default(),
            tree: Tree::default(),
        }
    }

    /// Whether its tree learns from trials with holds. Those must see all that the first run saw.
    fn teaches_tree(&self) -> bool {
        self.size == Some(Size::Small) && self.tree.has_begun()
    }
}

pub struct Planner {
    shapes: Vec<Shape>,
    /// In any shape. A command has none.
    fewest_racers: usize,
    pub scope: Scope,
    /// The recording without holds, where there is one shape and that takes long to repeat.
    pub large_recording: Option<Arc<Outcome>>,
    settings: Settings,
    shares_runs: bool,
    obligations: Obligations,
    queue: Queue,
    running: FnvHashMap<u64, Issued>,
    /// How many trials have been handed out, and recordings been planned.
    issued: u64,
    recordings: u64,
    /// The trials up to this one were recorded with a narrower scope than the next will be.
    widened_after: u64,
    /// The functions in which a hold that nobody could overtake has been recorded.
    scouted: FnvHashSet<Site>,
    /// The meetings that have been recorded with more than the fewest threads, by where the held
    /// threads were and what they waited for.
    scouted_in_crowds: FnvHashSet<(Vec<Option<Site>>, Vec<Site>)>,
    /// How many holds of each kind have let nobody overtake.
    blocked: FnvHashMap<Kind, usize>,
    /// Where rocprofiler-register calls the profiler.
    hand_over_sites: Vec<Site>,
    /// Whether threads have met in files, in shared memory or between lines of Python.
    has_other_conflicts: bool,
    /// The shape of Python's lines, once following those has been shown to break the subject.
    abandoned: Option<usize>,
    /// Where a thread of Python asks for the GIL again.
    gil_request: Option<Site>,
    tally: Tally,
    pub memory: memory::Memory,
}

impl Planner {
    /// `history` is that of a first run.
    pub fn new(profile: &Profile, scope: Scope, history: &History, settings: &Settings) -> Self {
        let shapes = shapes::all(profile).into_iter();
        let shapes = Vec::from_iter(shapes.map(|(schedule, weight)| Shape::new(schedule, weight)));
        let racers = shapes.iter().map(|shape| shape.schedule.lanes.len());
        let mut planner = Self {
            fewest_racers: racers.min().unwrap_or_default(),
            shapes,
            scope,
            large_recording: None,
            settings: settings.clone(),
            shares_runs: profile.is_slow_command(),
            obligations: Obligations::default(),
            queue: Queue::default(),
            running: FnvHashMap::default(),
            issued: 0,
            recordings: 0,
            widened_after: 0,
            scouted: FnvHashSet::default(),
            scouted_in_crowds: FnvHashSet::default(),
            blocked: FnvHashMap::default(),
            hand_over_sites: Vec::new(),
            has_other_conflicts: false,
            abandoned: None,
            gil_request: gil::request_in(history),
            tally: Tally::default(),
            memory: Default::default(),
        };
        planner.plan_hand_overs(history);
        if profile.is_slow_command() && settings.choice.only.is_empty() {
            planner.queue.push(Work::Preview);
        }
        for shape in 0..planner.shapes.len() {
            // Shapes of equal weight take turns with the holds of those before them.
            planner.plan_recording(
                shape,
                None,
                (1.0 + shape as f64) / planner.shapes[shape].weight,
            );
        }
        if profile.is_slow_command() {
            // Its time may go into filling a cache.
            planner.add_layer(Layer::Processes);
        }
        planner
    }

    /// Plans to record again under a hold that has run. That is slow, and can wait unless a
    /// first-time store has been overtaken.
    fn plan_scout(&mut self, attempt: Attempt, has_met: bool) {
        let is_promising =
            has_met && (attempt.initialises.is_some() || attempt.is_at_unsteady_lock);
        // How many holds could be tried in the time that it takes.
        let lead = match (is_promising, self.is_sharing(attempt.shape)) {
            (true, _) => 0.0,
            (false, true) => MOST_HOLDS_IN_A_RUN as f64,
            (false, false) => (self.shapes[attempt.shape].events / EVENTS_IN_A_RUNS_TIME) as f64,
        };
        let cost = (attempt.cost + lead) * if is_promising { 1.5 } else { 4.0 };
        self.plan_recording(attempt.shape, Some(attempt), cost);
    }

    /// Whether a recording under this hold could show what none that is planned will.
    fn may_show_more(&mut self, attempt: &Attempt, schedule: &Schedule, has_met: bool) -> bool {
        if !has_met {
            // At a lock it shows how the other thread waits. A file or a line is no lock.
            return schedule.layer() == Layer::Native
                && self.scouted.insert(attempt.site.function());
        }
        // One more thread shows what a bystander does meanwhile. Further ones only do that again.
        let places = schedule.holds().iter().map(Site::of).collect();
        self.has_fewest_threads(attempt.shape)
            || self
                .scouted_in_crowds
                .insert((places, attempt.until.clone()))
    }

    fn plan_recording(&mut self, shape: usize, under: Option<Attempt>, cost: f64) {
        self.recordings += 1;
        self.obligations.add(Obligation::Recording(self.recordings));
        self.queue.push(Work::Record(Scout {
            number: self.recordings,
            shape,
            under,
            cost,
            misses: 0,
        }));
    }

    /// Something that the planner cannot see for itself keeps the search from being complete.
    pub fn note_gap(&mut self, obligation: Obligation, doubt: Doubt) {
        self.obligations.set(obligation, Standing::Unknown(doubt));
    }

    /// Holds in these functions go first from now on. A delay anywhere may set a crash off, but the
    /// accesses that race are most likely near it, or in code that has just been changed.
    pub fn focus_on(&mut self, functions: Vec<Site>) {
        self.queue.focus_on(functions);
    }

    pub fn accept_failures(&mut self) {
        self.obligations.accept_failures();
    }

    /// A known fault may strike any trial by luck, and the search is to go past it.
    fn expects_failures(&self) -> bool {
        !self.settings.known.faults.is_empty()
    }

    pub fn open_orders(&self) -> usize {
        self.obligations.open_orders()
    }

    pub fn has_open_obligations(&self) -> bool {
        self.obligations.has_open()
    }

    /// Gives the number by which the planner knows the trial when it comes back. `None` if nothing
    /// can be planned until some trial has.
    pub fn next(&mut self) -> Option<(u64, Trial)> {
        let (work, schedule) = self.next_owed().or_else(|| self.next_spare())?;
        let shape = &self.shapes[work.shape()];
        let is_small = shape.size != Some(Size::Large);
        let is_recorded = match &work {
            Work::Holds(attempts) => {
                shape.size == Some(Size::Small)
                    && attempts[0].partner.is_some()
                    && !schedule.moves_variables()
            }
            Work::Preview | Work::Record(_) | Work::Ask(..) => true,
            Work::Shuffle(_) => false,
        };
        let is_for_tree = shape.teaches_tree() || matches!(work, Work::Ask(..));
        let mut trial = Trial::new(schedule.clone());
        if is_recorded {
            trial.watch = Watch::Visits(Recording {
                scope: match work {
                    Work::Preview => self.scope.near(&[]),
                    _ if is_for_tree => self.scope.clone(),
                    _ => self.scope.around(schedule.holds()),
                },
                orders_everything: schedule.layer() == Layer::Native
                    && (is_small || schedule.holds().is_empty()),
                // A large recording would otherwise leave out a call that touches nothing.
                stacks_at: self.hand_over_sites.clone(),
            });
        }
        self.issued += 1;
        self.running.insert(
            self.issued,
            Issued {
                work,
                schedule,
                is_for_tree,
            },
        );
        Some((self.issued, trial))
    }

    /// Single holds find most faults, so the other orders take their turns only after those.
    fn next_owed(&mut self) -> Option<(Work, Schedule)> {
        if !self.queue.is_first_level_next()
            && self.issued.is_multiple_of(2)
            && let Some(question) = self.next_owed_question()
        {
            return Some(question);
        }
        if self.is_time_to_shuffle()
            && let Some(shuffle) = self.next_shuffle()
        {
            return Some(shuffle);
        }
        match self.next_unlocked().or_else(|| self.queue.pop_owed()) {
            Some(work) => Some(self.with_schedule(work)),
            None => self.next_owed_question(),
        }
    }

    /// In a large program, unlocked data gets three workers of four until all of it has had a try.
    fn next_unlocked(&mut self) -> Option<Work> {
        let running = self.running.values();
        let others = running.filter(|issued| issued.work.on_unlocked().is_none());
        if !self.is_sharing(0) || 4 * others.count() < self.settings.jobs {
            return None;
        }
        let is_untried = |attempt: &Attempt| self.tally.is_any_untried(&attempt.settles);
        (self.queue.pop_unlocked(Attempt::is_free)).or_else(|| self.queue.pop_unlocked(is_untried))
    }

    /// A quick command that is too large for all its orders gets random ones between its holds.
    fn is_time_to_shuffle(&self) -> bool {
        self.shapes[0].schedule.is_of_command()
            && !self.shares_runs
            && self.owed_depth().is_none()
            && self.issued % 4 == 3
    }

    fn next_spare(&mut self) -> Option<(Work, Schedule)> {
        // It would only slow down the recording that everything else waits for.
        if self
            .running
            .values()
            .any(|issued| matches!(issued.work, Work::Record(_)))
        {
            return None;
        }
        let sources = [
            Self::next_deeper_question,
            Self::next_shuffle,
            |planner: &mut Self| {
                let work = planner.queue.pop_spare()?;
                Some(planner.with_schedule(work))
            },
        ];
        let first = self.issued as usize;
        (first..first + sources.len()).find_map(|turn| sources[turn % sources.len()](self))
    }

    /// Whether several of the shape's holds are tried in one run.
    fn is_sharing(&self, shape: usize) -> bool {
        let Shape { schedule, size, .. } = &self.shapes[shape];
        self.shares_runs && schedule.layer() == Layer::Native && *size > Some(Size::Small)
    }

    fn with_schedule(&mut self, mut work: Work) -> (Work, Schedule) {
        let schedule = match &mut work {
            Work::Record(Scout {
                under: Some(attempt),
                ..
            }) => attempt.schedule(),
            Work::Holds(attempts) => {
                if self.is_sharing(attempts[0].shape) {
                    let blocked = self
                        .blocked
                        .get(&attempts[0].kind())
                        .map_or(0, |&count| count);
                    let (most, neighbours) = attempts[0].company(MOST_HOLDS_IN_A_RUN, blocked);
                    self.queue
                        .fill_up(attempts, most, neighbours, self.settings.jobs);
                }
                let independent = attempts.len() > 1;
                let holds = attempts.iter().map(|attempt| Hold {
                    independent,
                    ..attempt.hold()
                });
                attempts[0].schedule_with(holds.collect())
            }
            other => self.shapes[other.shape()].schedule.clone(),
        };
        (work, schedule)
    }

    pub fn record(&mut self, number: u64, outcome: &Arc<Outcome>) {
        let Some(Issued {
            work,
            schedule,
            is_for_tree,
        }) = self.running.remove(&number)
        else {
            return;
        };
        self.tally.note_trial(&schedule, outcome);
        if !matches!(work, Work::Preview) {
            self.note_blind_spots(outcome);
        }
        let is_outdated = self.widen(work.shape(), outcome);
        let model = Model::of(&outcome.trace);
        self.tally.note_loops(&model);
        self.has_other_conflicts |=
            schedule.layer() != Layer::Native && !model.conflicts.is_empty();
        let shape = &mut self.shapes[work.shape()];
        let is_current = number > self.widened_after && schedule.layer() == Layer::Native;
        let is_plain = matches!(work, Work::Record(Scout { under: None, .. }));
        if is_plain && outcome.fate != Fate::CutOff {
            shape.size = Some(Size::of(&outcome.trace));
            shape.events = outcome.trace.events.len();
        }
        // A question's run is learned with its answer.
        let teaches_tree =
            is_plain || is_for_tree && !matches!(work, Work::Ask(..) | Work::Preview);
        if teaches_tree && is_current && outcome.has_passed() && !outcome.trace.events.is_empty() {
            shape.tree.learn(&model);
        }
        match work {
            Work::Ask(..) if !is_current => {}
            Work::Ask(shape, question) => self.after_question(shape, question, outcome, &model),
            Work::Shuffle(_) => {}
            Work::Preview => self.after_preview(&model),
            Work::Holds(attempts) if outcome.fate == Fate::CutOff => self.queue.push_each(attempts),
            work if outcome.fate == Fate::CutOff => self.queue.push(work),
            Work::Record(scout) if is_outdated => {
                (self.obligations).set(Obligation::Recording(scout.number), Standing::Forced);
            }
            Work::Record(scout) => self.after_recording(scout, &schedule, outcome, &model),
            Work::Holds(attempts) => self.after_holds(attempts, &schedule, outcome, &model),
        }
        // A later hunt must come upon the failure too.
        if !outcome.findings.is_empty() {
            self.memory.news.clear();
        }
        self.drop_abandoned_work();
        self.review_depth();
    }

    pub fn note_lapses(&mut self, outcome: &Outcome) {
        for lapse in &outcome.lapses {
            self.note_gap(Obligation::Lapse(lapse.clone()), Doubt::Unseen);
        }
    }

    fn note_blind_spots(&mut self, outcome: &Outcome) {
        self.note_lapses(outcome);
        for blind_spot in &outcome.trace.blind_spots {
            self.note_gap(Obligation::Sight(blind_spot.clone()), Doubt::Unseen);
        }
        if !outcome.forcing.sleepers.is_empty() {
            self.note_gap(Obligation::Sleepers, Doubt::Unseen);
        }
    }

    fn after_recording(
        &mut self,
        mut scout: Scout,
        schedule: &Schedule,
        outcome: &Arc<Outcome>,
        model: &Model,
    ) {
        /// Its holds have been reached before, and a busy machine has much bad luck.
        const TRIES: u32 = 8;
        let obligation = Obligation::Recording(scout.number);
        let is_reached = outcome.forcing.holds.iter().all(HoldOutcome::is_caught);
        // No hold could be brought to what follows such a turn. If it comes twice, it is the subject's way.
        let is_disturbed = outcome.forcing.has_unfinished_turn && scout.misses == 0;
        if is_reached && !is_disturbed {
            self.expand(
                scout.shape,
                scout.under.as_ref(),
                scout.cost,
                schedule,
                model,
            );
        }
        let is_only_shape = schedule.layer() == Layer::Native
            && (schedule.is_of_command() || self.shapes.len() == 1);
        if scout.under.is_none() && is_only_shape && !outcome.trace.is_small() {
            self.large_recording = Some(outcome.clone());
        }
        scout.misses += 1;
        let has_failed = !outcome.findings.is_empty();
        let is_bad_luck = self.expects_failures()
            && (scout.under.is_none() || !is_reached)
            && scout.misses < TRIES;
        if has_failed && !is_bad_luck {
            self.note_gap(
                obligation,
                if scout.under.is_some() {
                    Doubt::Failed
                } else {
                    Doubt::FailedUnheld
                },
            );
        } else if is_reached && !is_disturbed && !has_failed {
            self.obligations.set(obligation, Standing::Forced);
        } else if scout.misses < TRIES {
            // Recording slows the thread, so that the way which took it there before may not.
            if let Some(attempt) = scout.under.as_mut().filter(|_| !is_reached) {
                attempt.take_another_way();
            }
            scout.cost *= 2.0;
            self.queue.push(Work::Record(scout));
        } else {
            self.note_gap(obligation, Doubt::NotReached);
        }
    }

    fn after_holds(
        &mut self,
        attempts: Vec<Attempt>,
        schedule: &Schedule,
        outcome: &Outcome,
        model: &Model,
    ) {
        let (holds, is_shared) = (&outcome.forcing.holds, attempts.len() > 1);
        let first = schedule.holds().len() - attempts.len();
        // Once a thread has overtaken, or a hold has given up, the run is no longer the recorded one.
        let upsets = outcome
            .forcing
            .catches()
            .filter(|catch| !catch.is_blocked());
        let upset = upsets.map(|catch| catch.at).min().filter(|_| is_shared);
        for (index, mut attempt) in (first..).zip(attempts) {
            let catch = holds.get(index).and_then(HoldOutcome::catch);
            let has_met = catch.is_some_and(|catch| catch.partner.is_some());

            let is_too_late = upset.is_some_and(|upset| catch.is_none_or(|catch| catch.at > upset));
            let standing = match holds.get(index) {
                Some(HoldOutcome::Skipped) => attempt.crowded_out(),
                // Another hold's fault may have ended the run before this one's could show.
                _ if is_shared && !outcome.findings.is_empty() => attempt.crowded_out(),
                _ if is_too_late && !has_met => attempt.crowded_out(),
                _ if !outcome.findings.is_empty() && catch.is_none() && self.expects_failures() => {
                    attempt.failed_too_soon()
                }
                _ => attempt.judge(outcome, index, self.settings.time),
            };
            if catch.and_then(Catch::ending) == Some(HoldEnding::TimedOut) && !is_too_late {
                self.queue.put_off_those_before(&attempt);
            }
            if catch.is_some_and(Catch::is_blocked) && !is_too_late {
                *self.blocked.entry(attempt.kind()).or_default() += 1;
            }
            let has_kept_all_out = holds.get(index).is_some_and(HoldOutcome::has_kept_all_out);
            if standing.is_settled() || has_kept_all_out && !is_too_late {
                self.tally.note_tried(&attempt.settles);
            }
            if let Some(catch) =
                catch.filter(|catch| catch.is_blocked() && outcome.forcing.was_gil_in_the_way)
            {
                self.plan_without_gil(&attempt, catch);
            }
            if attempt.settles.is_empty() {
                continue;
            }
            if standing == Standing::Open {
                self.queue.push(Work::Holds(vec![attempt]));
                continue;
            }
            for obligation in &attempt.settles {
                self.obligations.set(obligation.clone(), standing);
            }
            if !standing.is_settled() || attempt.until.is_empty() {
                continue;
            }
            self.memory.note(&attempt.settles, Extent::Settled);
            if !outcome.trace.events.is_empty() {
                self.expand(attempt.shape, Some(&attempt), attempt.cost, schedule, model);
            } else if self.may_show_more(&attempt, schedule, has_met) {
                self.plan_scout(attempt, has_met);
            } else {
                self.memory.note(&attempt.settles, Extent::Explored);
            }
        }
    }
}
