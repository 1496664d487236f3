//! Plans the holds in a race.
//!
//! For each *shape* (who calls what, and who starts) the planner surveys what the threads touch,
//! and forces each conflict both ways. It then *scouts*: it repeats the survey under each of those
//! holds, because only then do the other threads take the paths on which they wait, or fail to.
//! New conflicts get a further hold, until none appears. Sites with no known conflict come last.

mod expand;
mod ranking;
mod shapes;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

pub use shapes::turns;

use super::conflicts::Conflict;
use super::tally::Tally;
use super::{Assignment, Chart, Planner, survey};
use crate::checks::Fate;
use crate::hunt::Profile;
use crate::journal::Manifest;
use crate::note::Note;
use crate::report::{HoldCoverage, LibraryCoverage};
use crate::scenario::{Actor, Hold, Release, Schedule};
use crate::supervise::{HoldOutcome, Outcome, Site, Survey, Visit};
use crate::workers::Shard;

/// A thread may take another path than in the survey, so a hold that it misses is tried again.
const ATTEMPTS: u32 = 3;
/// For a hold that is all that stands between the search and its completeness.
const LAST_ATTEMPTS: u32 = 12;
/// Keeps memory flat in a large library, where no budget would reach the rest anyway.
const MOST_EXTRAS: usize = 20_000;

/// One place to hold a thread, as small as it can be kept.
#[derive(Clone)]
struct Stop {
    thread: Actor,
    site: Site,
    occurrence: u32,
    /// Where it came in the survey that found it.
    position: usize,
}

/// A trial that is yet to be run, and says what it was for when it comes back.
#[derive(Clone)]
struct Ticket {
    survey: Option<Survey>,
    shape: usize,
    stops: Vec<Stop>,
    release: Release,
    moves_variables: bool,
    /// The conflicts that the last hold forces.
    forces: Arc<[Conflict]>,
    /// The variable that the held store sets up for the first time.
    initialises: Option<Site>,
    /// A lock that more than one thread initialises, at which all the holds are.
    lock: Option<Site>,
    /// A complete search includes it.
    is_required: bool,
    /// Whether its holds are worth a survey under them.
    wants_scout: bool,
    /// The cheapest goes first.
    cost: f64,
    attempts: u32,
}

struct Shape {
    schedule: Schedule,
    /// Its share of the attention, up to 1.
    weight: f64,
    has_few_conflicts: bool,
    /// The visits to global variables in its survey without holds.
    first_visits: Arc<[Visit]>,
}

pub struct RacePlanner {
    shapes: Vec<Shape>,
    survey: Survey,
    seed: u64,
    shard: Shard,
    /// By whether a ticket is an extra, its cost in thousandths, and its number.
    queue: BTreeMap<(bool, u64, u64), Ticket>,
    queued: u64,
    running: HashMap<u64, Ticket>,
    /// The required tickets that are queued or running.
    required: usize,
    has_dropped_extras: bool,
    /// The conflicts that some required ticket forces, for each number of threads.
    claimed: HashSet<(usize, Conflict)>,
    tally: Tally,
}

impl Stop {
    fn of(visit: &Visit) -> Self {
        Self {
            thread: visit.thread.clone(),
            site: visit.site,
            occurrence: visit.occurrence,
            position: visit.position,
        }
    }

    fn hold(&self) -> Hold {
        self.site.hold(self.thread.clone(), self.occurrence)
    }
}

impl RacePlanner {
    pub fn new(profile: &Profile, manifest: &Manifest, seed: u64, shard: Shard) -> Self {
        let shape = |(schedule, weight)| Shape {
            schedule,
            weight,
            has_few_conflicts: false,
            first_visits: Arc::new([]),
        };
        let mut planner = Self {
            shapes: shapes::all(profile).into_iter().map(shape).collect(),
            survey: survey(manifest),
            seed,
            shard,
            queue: BTreeMap::new(),
            queued: 0,
            required: 0,
            running: HashMap::new(),
            has_dropped_extras: false,
            claimed: HashSet::new(),
            tally: Tally::default(),
        };
        for shape in 0..planner.shapes.len() {
            // Shapes of equal weight take turns with the holds of those before them.
            let cost = (1.0 + shape as f64) / planner.shapes[shape].weight;
            let mut ticket = Ticket {
                survey: None,
                shape,
                stops: Vec::new(),
                release: Release::Oldest,
                moves_variables: false,
                forces: Arc::new([]),
                initialises: None,
                lock: None,
                is_required: true,
                wants_scout: false,
                cost,
                attempts: 0,
            };
            if shard.owns(shape as u64) {
                planner.push(ticket.clone());
            }
            ticket.survey = Some(planner.survey(true));
            planner.push(ticket);
        }
        planner
    }

    fn survey(&self, follow_loops: bool) -> Survey {
        Survey {
            follow_loops,
            ..self.survey.clone()
        }
    }

    fn push(&mut self, ticket: Ticket) {
        self.required += usize::from(ticket.is_required);
        self.queued += 1;
        let key = (
            !ticket.is_required,
            (ticket.cost * 1000.0) as u64,
            self.queued,
        );
        self.queue.insert(key, ticket);
        if self.queue.len() > self.required + MOST_EXTRAS {
            self.queue.pop_last();
            self.has_dropped_extras = true;
        }
    }

    fn try_again(&mut self, mut ticket: Ticket) {
        ticket.attempts += 1;
        if !ticket.is_required {
            return;
        }
        if ticket.attempts < ATTEMPTS {
            self.push(ticket);
        } else if ticket.attempts < LAST_ATTEMPTS && !self.tally.has_forced(&ticket.forces) {
            ticket.cost *= 4.0;
            self.push(ticket);
        } else {
            log::debug!(
                "no thread comes to a hold that would force {} conflicts",
                ticket.forces.len()
            );
        }
    }

    fn note_held(&mut self, ticket: Ticket) {
        self.tally
            .held
            .extend(ticket.stops.iter().map(|stop| stop.site));
        self.tally.singles += u64::from(ticket.stops.len() == 1);
        self.tally.pairs += u64::from(ticket.stops.len() > 1);
        self.tally.note_conflicts(&ticket.forces, true);
        if ticket.wants_scout {
            self.push(Ticket {
                survey: Some(self.survey(false)),
                wants_scout: false,
                cost: ticket.cost * 1.5,
                attempts: 0,
                ..ticket
            });
        }
    }
}

impl Planner for RacePlanner {
    fn next(&mut self) -> Option<Assignment> {
        let ((.., number), ticket) = self.queue.pop_first()?;
        let holds = ticket.stops.iter().map(Stop::hold).collect();
        let mut schedule = self.shapes[ticket.shape].schedule.with_holds(holds);
        let turns = schedule.turns.as_mut()?;
        turns.release = ticket.release;
        turns.moves_variables = ticket.moves_variables;
        let survey = ticket.survey.clone();
        self.running.insert(number, ticket);
        Some(Assignment {
            number,
            schedule,
            survey,
        })
    }

    fn record(&mut self, number: u64, outcome: &Arc<Outcome>) {
        let Some(ticket) = self.running.remove(&number) else {
            return;
        };
        self.required -= usize::from(ticket.is_required);
        self.tally.note_outcome(outcome);
        if outcome.fate == Fate::CutOff {
            return self.push(ticket);
        }
        if !outcome.holds.iter().all(HoldOutcome::is_caught) {
            return self.try_again(ticket);
        }
        if ticket.survey.is_some() {
            self.tally.has_partial_survey |= ticket.is_required && !outcome.findings.is_empty();
            self.expand(&ticket, &outcome.trace);
        } else {
            self.note_held(ticket);
        }
    }

    fn is_spent(&self) -> bool {
        self.running.is_empty() && self.queue.is_empty()
    }

    fn has_done_its_duty(&self) -> bool {
        self.required == 0
    }

    fn is_complete(&self) -> bool {
        self.has_done_its_duty() && !self.tally.has_gaps()
    }

    fn time_left(&self) -> Option<Duration> {
        let required = self.queue.values().filter(|ticket| ticket.is_required);
        let trials = required.map(|ticket| 1 + u32::from(ticket.wants_scout));
        self.tally.time_for(trials.sum())
    }

    fn chart(&self) -> Chart {
        Chart {
            survey: self.survey.clone(),
            surveyed: None,
        }
    }

    fn notes(&self) -> anyhow::Result<Vec<Note>> {
        Ok(self.tally.notes())
    }

    fn holds(&self) -> HoldCoverage {
        self.tally
            .holds(self.is_spent() && !self.has_dropped_extras)
    }

    fn libraries(&self) -> Vec<LibraryCoverage> {
        self.tally.libraries()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervise::Deed::{Read, Write};

    /// Runs a planner on two threads and one lazily set variable. Gives each trial's holds, up to
    /// the one that completes the search.
    fn search(reaches_holds: bool) -> (RacePlanner, Vec<Vec<u64>>) {
        let mut profile = Profile::example();
        profile.scenario.groups.truncate(1);
        profile.scenario.threads = 2;
        profile.orders = vec![vec![0]];
        let mut planner = RacePlanner::new(&profile, &Manifest::default(), 1, Shard::WHOLE);
        let [check, private, store] = [(1, Read, 0x100), (2, Write, 0x200), (3, Write, 0x100)];
        let visit = |thread, (site, deed, address)| Visit::example(thread, site, deed, address);
        let mut trials = Vec::new();
        while !planner.has_done_its_duty() {
            let trial = planner.next().unwrap();
            let holds: Vec<u64> = trial
                .schedule
                .holds()
                .iter()
                .map(|hold| hold.offset)
                .collect();
            let visits = match (&trial.survey, &holds[..]) {
                (Some(_), []) => vec![
                    visit(0, check),
                    visit(0, private),
                    visit(0, store),
                    visit(1, check),
                ],
                (Some(_), [3]) => vec![visit(1, check), visit(1, store), visit(0, store)],
                _ => Vec::new(),
            };
            let caught = if reaches_holds { holds.len() } else { 0 };
            planner.record(
                trial.number,
                &Arc::new(Outcome::example_of_holds(visits, holds.len(), caught)),
            );
            trials.push(holds);
        }
        (planner, trials)
    }

    #[test]
    fn a_search_is_complete_once_every_conflict_is_forced_those_under_a_hold_too() {
        let (mut planner, trials) = search(true);
        assert!(
            trials.contains(&vec![3]) && trials.contains(&vec![3, 3]),
            "{trials:?}"
        );
        assert!(!trials.contains(&vec![2]) && planner.is_complete());
        assert_eq!(planner.notes().unwrap().len(), 1);
        let extras: Vec<_> = std::iter::from_fn(|| planner.next()).collect();
        assert!(
            extras
                .iter()
                .any(|trial| trial.schedule.holds()[0].offset == 2)
        );
    }

    #[test]
    fn a_conflict_whose_hold_is_never_reached_leaves_it_incomplete() {
        let (planner, _) = search(false);
        assert!(!planner.is_complete() && planner.notes().unwrap().is_empty());
        let library = &planner.libraries()[0];
        assert_eq!(
            (library.sites, library.conflicts, library.forced),
            (3, 1, 0)
        );
    }
}
