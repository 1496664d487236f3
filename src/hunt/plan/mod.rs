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
mod learn;
mod memory;
mod obligations;
mod pairs;
mod pools;
mod postponed;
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

use super::profile::Profile;
use super::settings::Settings;
use super::trial::{Trial, Watch};
use crate::scenario::{Hold, Layer, Schedule};
use crate::startup::History;
use crate::supervise::{Location, Outcome, Recording, Scope, Site, Trace};
use attempt::{Attempt, HoldKind};
use obligations::{Obligations, Standing};
use pairs::Roles;
use postponed::Postponed;
use queue::{PlannedRecording, Queue, Work};
use tally::Tally;
use tree::Tree;

const MOST_HOLDS_IN_A_RUN: usize = 64;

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
    fewest_test_threads: usize,
    pub scope: Scope,
    /// The recording without holds, where there is one shape and that takes long to repeat.
    pub large_recording: Option<Arc<Outcome>>,
    settings: Settings,
    shares_runs: bool,
    obligations: Obligations,
    queue: Queue,
    postponed: Postponed,
    running: FnvHashMap<u64, Issued>,
    /// How many trials have been handed out, and recordings been planned.
    issued: u64,
    recordings: u64,
    /// The trials up to this one were recorded with a narrower scope than the next will be.
    widened_after: u64,
    /// The functions in which a hold that nobody could overtake has been recorded.
    recorded_waits: FnvHashSet<Site>,
    /// The meetings that have been recorded with more than the fewest threads, by where the held
    /// threads were and what they waited for.
    recorded_crowds: FnvHashSet<(Vec<Option<Site>>, Vec<Site>)>,
    /// How many holds of each kind have let nobody overtake.
    blocked: FnvHashMap<HoldKind, usize>,
    /// Where rocprofiler-register calls the profiler.
    hand_over_sites: Vec<Site>,
    /// Whether threads have met in files, in shared memory or between lines of Python.
    has_other_conflicts: bool,
    /// The shape of Python's lines, once following those has been shown to break the subject.
    abandoned: Option<usize>,
    /// Where a thread of Python asks for the GIL again.
    gil_request: Option<Site>,
    tally: Tally,
    pub memory: memory::SettledOrders,
}

impl Planner {
    /// `history` is that of a first run.
    pub fn new(profile: &Profile, scope: Scope, history: &History, settings: &Settings) -> Self {
        let shapes = shapes::all(profile).into_iter();
        let shapes = Vec::from_iter(shapes.map(|(schedule, weight)| Shape::new(schedule, weight)));
        let test_threads = shapes.iter().map(|shape| shape.schedule.lanes.len());
        let mut planner = Self {
            fewest_test_threads: test_threads.min().unwrap_or_default(),
            shapes,
            scope,
            large_recording: None,
            settings: settings.clone(),
            shares_runs: profile.is_slow_command(),
            obligations: Obligations::default(),
            queue: Queue::default(),
            postponed: Postponed::default(),
            running: FnvHashMap::default(),
            issued: 0,
            recordings: 0,
            widened_after: 0,
            recorded_waits: FnvHashSet::default(),
            recorded_crowds: FnvHashSet::default(),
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

    fn plan_recording(&mut self, shape: usize, under: Option<Attempt>, cost: f64) {
        self.recordings += 1;
        self.obligations.add(Obligation::Recording(self.recordings));
        self.queue.push(Work::Record(PlannedRecording {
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

    pub fn owe_new_processes(&mut self) {
        self.obligations.add(Obligation::NewProcesses);
    }

    /// Holds in these functions go first from now on. A delay anywhere may set a crash off, but the
    /// accesses that race are most likely near it, or in code that has just been changed.
    pub fn focus_on(&mut self, functions: Vec<Site>) {
        self.queue.focus_on(functions);
    }

    pub fn accept_failures(&mut self) {
        self.obligations.accept_failures();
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
        self.take_up_postponed();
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
        let mut trial = Trial {
            fresh: schedule.is_of_command() && work.distrusts_copies(),
            ..Trial::new(schedule.clone())
        };
        if is_recorded {
            trial.watch = Watch::Visits(Recording {
                scope: match work {
                    Work::Preview => self.scope.near(&[]),
                    _ if is_for_tree || self.postponed.is_due => self.scope.clone(),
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
        let is_untried = |attempt: &Attempt| self.tally.is_untried(attempt);
        let wishes: [&dyn Fn(&Attempt) -> bool; 3] =
            [&Attempt::is_cheap_to_try, &is_untried, &Attempt::is_free];
        wishes
            .into_iter()
            .find_map(|is_wanted| self.queue.pop_unlocked(is_wanted))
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
            Work::Record(PlannedRecording {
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
                        .fill_up(attempts, most, neighbours, self.settings.jobs, &self.tally);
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
}
