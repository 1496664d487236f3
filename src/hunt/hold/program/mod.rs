//! Plans the holds in a command.
//!
//! A census finds the libraries that a second thread enters, and a survey the conflicts in them.
//! A run may cost seconds, so one is given many holds. Those that another hold got in the way of
//! come back for a later run. As in a race, *scouts* repeat the survey under each hold.

mod candidates;
mod entrances;
mod expand;
mod hand_overs;
mod scope;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use itertools::Itertools;

pub use candidates::{lazy_windows, shorter_path};

use super::conflicts::Conflict;
use super::tally::Tally;
use super::{Assignment, Chart, Planner};
use crate::checks::Fate;
use crate::hunt::Settings;
use crate::note::Note;
use crate::report::{HoldCoverage, LibraryCoverage};
use crate::scenario::{Actor, Crowd, Hold, Schedule};
use crate::startup::History;
use crate::supervise::{Census, HoldOutcome, Outcome, Scope, Site, Survey, Trace, Visit};
use crate::workers::Shard;
use entrances::Order;

/// A thread may take another path than in the survey, so a hold that it misses is tried again.
const ATTEMPTS: u32 = 3;
/// A scout's holds have been reached before, so a miss is bad luck, of which a busy machine has much.
const SCOUT_ATTEMPTS: u32 = 24;
const MOST_HOLDS_IN_A_RUN: usize = 64;
/// The surveys that let other threads go first come after the most promising holds.
const RANK_OF_OTHER_ORDERS: u32 = 2;
/// A scout is slow, and comes this much later than its hold, unless that is at a first-time store.
const SCOUT_RANKS: u32 = 6;
/// Who does what may change from run to run, so a hunt with time to spare surveys again.
const EXTRA_SURVEYS: u32 = 3;

/// Holds that are yet to be tried. All but the last only lead up to it.
#[derive(Clone)]
struct Ticket {
    order: Order,
    holds: Vec<Hold>,
    moves_variables: bool,
    site: Site,
    forces: Vec<Conflict>,
    /// The variable that the held store sets up for the first time.
    initialises: Option<Site>,
    /// The lowest goes first.
    rank: u32,
    /// A complete search includes it.
    is_required: bool,
    wants_scout: bool,
    attempts: u32,
}

/// A survey of the libraries in scope, with a census of the others.
struct Tour {
    order: Order,
    /// Holds that let every other thread go before the main one.
    doors: Vec<Hold>,
    is_required: bool,
    attempts: u32,
}

enum Work {
    Survey(Tour),
    /// One ticket, or in a run several that have one hold each.
    Holds(Vec<Ticket>),
    Scout(Ticket),
}

pub struct ProgramPlanner {
    scope: Scope,
    patience: Duration,
    jobs: usize,
    shard: Shard,
    /// By whether it is an extra, its rank, and its number.
    queue: BTreeMap<(bool, u32, u64), Work>,
    running: HashMap<u64, Work>,
    numbers: u64,
    /// The conflicts that some required ticket forces, for each entrance that goes first.
    claimed: HashSet<(Option<Site>, Conflict)>,
    /// The writers and readers of the environment that have been set against each other.
    crossed: HashSet<Conflict>,
    leaders: HashSet<Site>,
    planned: HashSet<Site>,
    /// The functions in which a hold that nobody could overtake has had a scout.
    scouted: HashSet<Site>,
    has_few_conflicts: bool,
    /// What the censuses have seen.
    census: Census,
    has_planned_doors: bool,
    /// The latest survey without holds.
    surveyed: Option<Arc<Outcome>>,
    tally: Tally,
}

/// How a hold is to name the thread of one of these visits, which count from the last hold on.
pub fn whom<'a>(trace: &'a Trace, scope: &'a Scope) -> impl Fn(&Visit) -> Actor {
    let held = trace.visits.iter().rposition(|visit| visit.is_held);
    let namer = candidates::Namer::new(trace, scope, held.map_or(0, |position| position + 1));
    move |visit| namer.whom(visit)
}

impl Ticket {
    /// For a kind of fault that is common enough to be tried before any conflict.
    fn urgent(order: Order, holds: Vec<Hold>, site: Site) -> Self {
        Self {
            order,
            holds,
            moves_variables: false,
            site,
            forces: Vec::new(),
            initialises: None,
            rank: 0,
            is_required: true,
            wants_scout: false,
            attempts: 0,
        }
    }
}

impl Work {
    fn survey(order: Order, doors: Vec<Hold>, is_required: bool) -> Self {
        Work::Survey(Tour {
            order,
            doors,
            is_required,
            attempts: 0,
        })
    }

    fn free_survey(is_required: bool) -> Self {
        Self::survey(Order::default(), Vec::new(), is_required)
    }

    fn order(&self) -> &Order {
        match self {
            Work::Survey(tour) => &tour.order,
            Work::Holds(tickets) => &tickets[0].order,
            Work::Scout(ticket) => &ticket.order,
        }
    }

    fn is_required(&self) -> bool {
        match self {
            Work::Survey(tour) => tour.is_required,
            Work::Holds(tickets) => tickets[0].is_required,
            Work::Scout(_) => true,
        }
    }

    fn moves_variables(&self) -> bool {
        matches!(self, Work::Holds(tickets) if tickets[0].moves_variables)
    }

    fn is_one_hold(&self) -> bool {
        matches!(self, Work::Holds(tickets) if tickets[0].holds.len() == 1)
    }
}

impl ProgramPlanner {
    /// `usual` is how long the command takes. No thread comes much later than that.
    pub fn new(usual: Duration, history: &History, settings: &Settings) -> Self {
        let mut planner = Self {
            scope: Scope {
                only: settings.only.clone(),
                ..Scope::default()
            },
            patience: Duration::from_millis(100 + 2 * usual.as_millis() as u64),
            jobs: settings.jobs,
            shard: settings.shard,
            queue: BTreeMap::new(),
            running: HashMap::new(),
            numbers: 0,
            claimed: HashSet::new(),
            crossed: HashSet::new(),
            leaders: HashSet::new(),
            planned: HashSet::new(),
            scouted: HashSet::new(),
            has_few_conflicts: true,
            census: Census::default(),
            has_planned_doors: false,
            surveyed: None,
            tally: Tally::default(),
        };
        for (site, hold) in hand_overs::holds(history) {
            planner.push_holds(Ticket::urgent(Order::default(), vec![hold], site));
        }
        planner.push(0, Work::free_survey(true));
        for _ in 0..EXTRA_SURVEYS {
            planner.push(u32::MAX, Work::free_survey(false));
        }
        planner
    }

    fn push(&mut self, rank: u32, work: Work) {
        self.numbers += 1;
        self.queue
            .insert((!work.is_required(), rank, self.numbers), work);
    }

    fn push_holds(&mut self, ticket: Ticket) {
        self.push(ticket.rank, Work::Holds(vec![ticket]));
    }

    /// Adds tickets of the same rank, but leaves their share to the other workers.
    fn fill_up(&mut self, (is_extra, rank, _): (bool, u32, u64), tickets: &mut Vec<Ticket>) {
        let alike = self
            .queue
            .range((is_extra, rank, 0)..=(is_extra, rank, u64::MAX));
        let keys =
            alike.filter(|(_, work)| work.is_one_hold() && *work.order() == tickets[0].order);
        let keys = keys.map(|(&key, _)| key).collect_vec();
        let idle = self.jobs.saturating_sub(self.running.len()).max(1);
        // Extras have no other side, so nothing would tell which of several came too late.
        let wanted = if is_extra { 0 } else { keys.len() / idle };
        for key in keys.iter().take(wanted.min(MOST_HOLDS_IN_A_RUN - 1)) {
            if let Some(Work::Holds(more)) = self.queue.remove(key) {
                tickets.extend(more);
            }
        }
    }

    fn survey(&self, takes_census: bool) -> Survey {
        Survey {
            scope: Scope {
                takes_census,
                ..self.scope.clone()
            },
            ..Survey::default()
        }
    }

    fn after_survey(&mut self, mut tour: Tour, outcome: &Arc<Outcome>) {
        let Some(census) = &outcome.census else {
            return;
        };
        self.census.add(census);
        if tour.doors.is_empty() && tour.order.is_empty() {
            self.surveyed = Some(outcome.clone());
        }
        self.plan_first_holds(&tour.order, &outcome.trace);
        if tour.is_required && !outcome.findings.is_empty() {
            tour.attempts += 1;
            if tour.attempts < ATTEMPTS {
                self.push(SCOUT_RANKS, Work::Survey(tour));
            } else {
                self.tally.has_partial_survey = true;
            }
        }
        if scope::widen(&mut self.scope, &self.census.entrances) {
            self.push(0, Work::free_survey(true));
        } else if !std::mem::replace(&mut self.has_planned_doors, true) {
            let doors = scope::doors(&self.census.entrances);
            if !doors.is_empty() {
                self.push(
                    RANK_OF_OTHER_ORDERS,
                    Work::survey(Order::default(), doors, true),
                );
            }
        }
    }

    fn after_holds(&mut self, tickets: Vec<Ticket>, outcome: &Outcome) {
        let is_chain = tickets[0].holds.len() > 1;
        let is_disturbed = !is_chain && (outcome.has_overtaking() || !outcome.findings.is_empty());
        let has_caught = outcome.holds.iter().any(HoldOutcome::is_caught);
        if has_caught {
            self.tally.singles += u64::from(!is_chain);
            self.tally.pairs += u64::from(is_chain);
        }
        let skipped = outcome.holds.len() - tickets.len();
        let is_alone = tickets.len() == 1;
        for (mut ticket, held) in tickets.into_iter().zip(&outcome.holds[skipped..]) {
            match held {
                HoldOutcome::Caught(catch) if catch.partner.is_some() => {
                    self.note_held(ticket, true)
                }
                HoldOutcome::Caught(catch) if is_chain || !catch.follows_a_meeting => {
                    self.note_held(ticket, false);
                }
                HoldOutcome::Caught(_) | HoldOutcome::Skipped if !is_alone => {
                    self.push_holds(ticket);
                }
                _ if ticket.is_required && ticket.attempts + 1 < ATTEMPTS => {
                    // With nobody held yet, the run went as it does by itself.
                    if is_alone || !is_disturbed || !has_caught {
                        ticket.attempts += 1;
                        loosen(&mut ticket);
                    }
                    self.push_holds(ticket);
                }
                _ => log::debug!("no thread comes to {:?}", ticket.holds),
            }
        }
    }

    /// Without a partner, the other side of the conflict was seen to be unable to come first.
    fn note_held(&mut self, ticket: Ticket, has_met: bool) {
        self.tally.held.insert(ticket.site);
        self.tally.note_conflicts(&ticket.forces, true);
        let Site { module, offset } = ticket.site;
        let function = Site {
            module,
            offset: (module.function_at(offset)).map_or(offset, |found| found.extent.start),
        };
        if ticket.wants_scout && (has_met || self.scouted.insert(function)) {
            let is_promising = has_met && ticket.initialises.is_some();
            let rank = ticket.rank + if is_promising { 1 } else { SCOUT_RANKS };
            let scout = Ticket {
                rank,
                attempts: 0,
                ..ticket
            };
            self.push(rank, Work::Scout(scout));
        }
    }

    fn after_scout(&mut self, mut scout: Ticket, outcome: &Outcome) {
        scout.attempts += 1;
        if outcome.holds.iter().all(HoldOutcome::is_caught) {
            self.tally.has_partial_survey |= !outcome.findings.is_empty();
            self.plan_further_holds(&scout, &outcome.trace);
        } else if scout.attempts < SCOUT_ATTEMPTS {
            let delay = scout.attempts / ATTEMPTS * SCOUT_RANKS;
            self.push(scout.rank + delay, Work::Scout(scout));
        } else {
            self.tally.has_partial_survey = true;
        }
    }
}

/// Another thread may do in this run what one did in the survey.
fn loosen(ticket: &mut Ticket) {
    if let Some(hold) = ticket.holds.last_mut() {
        hold.thread = match hold.thread {
            Actor::AnyOf(_) => Actor::AnyOf(Crowd::Everybody),
            _ => Actor::AnyOf(Crowd::Workers),
        };
    }
}

impl Planner for ProgramPlanner {
    fn next(&mut self) -> Option<Assignment> {
        let (&key, _) = self.queue.first_key_value()?;
        let is_surveying = |work: &Work| matches!(work, Work::Survey(_));
        if key.0 && self.running.values().any(is_surveying) {
            // An extra would only slow down the survey that everything else waits for.
            return None;
        }
        let mut work = self.queue.remove(&key)?;
        let is_one_hold = work.is_one_hold();
        let (holds, survey) = match &mut work {
            Work::Survey(tour) => (tour.doors.clone(), Some(self.survey(true))),
            Work::Scout(ticket) => (ticket.holds.clone(), Some(self.survey(false))),
            Work::Holds(tickets) if is_one_hold => {
                self.fill_up(key, tickets);
                let independent = tickets.len() > 1;
                let holds = tickets.iter().map(|ticket| Hold {
                    independent,
                    ..ticket.holds[0].clone()
                });
                (holds.collect(), None)
            }
            Work::Holds(tickets) => (tickets[0].holds.clone(), None),
        };
        let entrances = work.order().iter().map(|site| site.place()).collect();
        let mut schedule = Schedule::of_command(self.patience, entrances, holds);
        if let Some(turns) = &mut schedule.turns {
            turns.moves_variables = work.moves_variables();
        }
        self.running.insert(key.2, work);
        Some(Assignment {
            number: key.2,
            schedule,
            survey,
        })
    }

    fn record(&mut self, number: u64, outcome: &Arc<Outcome>) {
        let Some(work) = self.running.remove(&number) else {
            return;
        };
        self.tally.note_outcome(outcome);
        match work {
            Work::Holds(tickets) if outcome.fate == Fate::CutOff => {
                for ticket in tickets {
                    self.push_holds(ticket);
                }
            }
            work if outcome.fate == Fate::CutOff => self.push(0, work),
            Work::Survey(tour) => self.after_survey(tour, outcome),
            Work::Holds(tickets) => self.after_holds(tickets, outcome),
            Work::Scout(scout) => self.after_scout(scout, outcome),
        }
    }

    fn is_spent(&self) -> bool {
        self.running.is_empty() && self.queue.is_empty()
    }

    fn has_done_its_duty(&self) -> bool {
        let first = self.queue.values().next();
        !first
            .into_iter()
            .chain(self.running.values())
            .any(Work::is_required)
    }

    fn is_complete(&self) -> bool {
        let mut modules = self.scope.libraries.iter();
        self.has_done_its_duty()
            && !self.tally.has_gaps()
            && self.census.closed.is_empty()
            && modules.all(|(module, _)| self.tally.has_begun_on(module))
    }

    fn time_left(&self) -> Option<Duration> {
        let required = self.queue.values().filter(|work| work.is_required());
        let (single, others): (Vec<&Work>, Vec<&Work>) =
            required.partition(|work| work.is_one_hold());
        let holds_a_run = (self.tally.held.len() / self.tally.singles.max(1) as usize).max(1);
        // Each run of holds leaves about one scout.
        let trials = 2 * single.len().div_ceil(holds_a_run) + others.len();
        self.tally.time_for(trials as u32)
    }

    fn chart(&self) -> Chart {
        Chart {
            survey: self.survey(false),
            surveyed: self.surveyed.clone(),
        }
    }

    fn notes(&self) -> Result<Vec<Note>> {
        let Census {
            entrances,
            loaded,
            interpreters,
            closed,
        } = &self.census;
        let is_loaded = |entry: &&String| loaded.iter().any(|module| module.is_meant_by(entry));
        if let Some(entry) = self.scope.only.iter().find(|entry| !is_loaded(entry))
            && self.surveyed.is_some()
        {
            bail!(
                "{entry}, given with --in, never loaded in the command, so nothing of it was \
                 searched; `regtest doctor -- COMMAND` lists what loads"
            );
        }
        let mut notes = self.tally.notes();
        if !closed.is_empty() {
            notes.push(Note::ProgramsClosed {
                programs: closed.clone(),
            });
        } else if self.has_done_its_duty() && entrances.iter().all(|found| found.thread == 0) {
            notes.push(Note::NoSecondThread);
        }
        if !self.scope.only.is_empty() {
            notes.push(Note::SearchNarrowed {
                libraries: self.scope.only.clone(),
            });
        } else if let Some(core) = interpreters.iter().find(|core| !core.is_extension()) {
            notes.push(Note::InterpreterLeftOut { core: core.name() });
        }
        Ok(notes)
    }

    fn holds(&self) -> HoldCoverage {
        self.tally.holds(self.is_spent())
    }

    fn libraries(&self) -> Vec<LibraryCoverage> {
        self.tally.libraries()
    }
}
