//! What a hunt has found, and how far each fault can be trusted.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::Strategy;
use super::cause::Cause;
use crate::finding::{Finding, Rate};
use crate::note::Note;
use crate::scenario::{Actor, Schedule};
use crate::supervise::{HoldOutcome, Outcome, Survey};

/// A library whose faults never look alike must not fill the memory.
const MOST_FAULTS: usize = 64;
/// Without `--keep-going`, further faults are of use only if one may replay better than the first.
const MOST_ALTERNATIVES: usize = 3;
/// A fault's cause may be beyond regtest, so the search for a schedule that shows it has an end.
const MOST_UNEXPLAINED: usize = 3;

/// A fault, a schedule that brings it about, and a trial in which that happened.
#[derive(Clone)]
pub struct Example {
    pub finding: Finding,
    pub schedule: Schedule,
    pub outcome: Arc<Outcome>,
    /// How often new processes repeated it; `None` until that has been measured.
    pub rate: Option<Rate>,
    pub cause: Option<Cause>,
}

impl Example {
    /// One writer of the environment has many victims, which are all one fault.
    pub fn id(&self) -> String {
        match self
            .cause
            .as_ref()
            .and_then(|cause| cause.signature.as_ref())
        {
            Some(signature) => Finding::new(self.finding.kind, signature, String::new()).id,
            None => self.finding.id.clone(),
        }
    }

    /// The trial to show: the latest, unless the cause tells of one whose threads had other parts.
    pub fn shown(&self) -> &Outcome {
        let cast = |outcome: &Outcome| -> Vec<Actor> {
            let catches = outcome.holds.iter().filter_map(HoldOutcome::catch);
            let held = catches.clone().map(|catch| &catch.thread);
            let partners = catches.filter_map(|catch| Some(&catch.partner.as_ref()?.thread));
            held.chain(partners).cloned().collect()
        };
        match self.cause.as_ref().and_then(|cause| cause.trial.as_ref()) {
            Some(told) if cast(told) != cast(&self.outcome) => told,
            _ => &self.outcome,
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.rate.is_some_and(|rate| rate.failed > 0)
    }

    /// Luck on this machine, however steady, is not reliable on the next.
    pub fn is_forced(&self) -> bool {
        self.schedule.turns.is_some() || self.schedule.lanes.len() == 1
    }

    pub fn is_reliable(&self) -> bool {
        let never_missed = self.rate.is_some_and(|rate| rate.failed == rate.trials);
        self.is_forced() && self.is_confirmed() && never_missed
    }

    /// Whether it came back nine times in ten.
    pub fn is_steady(&self) -> bool {
        self.rate
            .is_some_and(|rate| rate.failed * 10 >= rate.trials * 9)
    }

    /// In a command, a hold may only delay a thread until it races with another all by itself.
    /// That can come back every time, and tell nothing of why.
    fn is_explained(&self) -> bool {
        !self.schedule.is_of_command()
            || self.schedule.holds().is_empty()
            || self.outcome.cause_of(&self.finding).is_some()
            || (self.cause.as_ref()).is_some_and(|cause| cause.names_accesses)
    }

    pub fn quality(&self) -> f64 {
        let merits = [self.is_reliable(), self.is_steady() && self.is_explained()];
        match self.rate {
            Some(rate) if rate.failed > 0 => rate.low + merits.map(f64::from).iter().sum::<f64>(),
            _ => 0.0,
        }
    }
}

/// How a trial came to be run.
#[derive(Clone, Default)]
pub struct Circumstances {
    /// `None` for the baseline.
    pub strategy: Option<Strategy>,
    pub was_forked: bool,
    /// No other trial ran beside it.
    pub was_alone: bool,
    pub survey: Option<Survey>,
}

/// A failing trial that has yet to be examined.
pub struct Lead {
    pub example: Example,
    pub was_forked: bool,
    pub was_alone: bool,
    pub survey: Option<Survey>,
    /// A survey has seen the libraries read their own code.
    pub reads_own_code: bool,
}

/// What came of examining a lead.
#[expect(
    clippy::large_enum_variant,
    reason = "there is only ever one at a time"
)]
pub enum Ruling {
    /// It came back alone.
    Repeated(Example),
    NotRepeated,
    /// It is of regtest's own making.
    Dismissed(Note),
    ForkingBreaksIt,
}

pub struct Entry {
    /// The ids under which it has shown.
    ids: Vec<String>,
    pub best: Example,
    pub standing: Standing,
    pub seen: BTreeMap<Option<Strategy>, u64>,
    has_lead: bool,
    /// How many of its schedules have been reliable, and shown no cause.
    unexplained: usize,
}

impl Entry {
    /// Whether no better example is to be looked for.
    fn is_settled(&self) -> bool {
        let has_given_up = self.unexplained >= MOST_UNEXPLAINED;
        self.best.is_reliable() && (self.best.is_explained() || has_given_up)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Standing {
    Unexamined,
    /// Seen only beside other trials, with which it may have collided.
    Doubtful,
    Fault,
}

#[derive(Default)]
pub struct Ledger {
    keep_going: bool,
    pub entries: Vec<Entry>,
    leads: VecDeque<Lead>,
    /// Failures that only surveys have, which are not examined again.
    survey_artefacts: Vec<String>,
    /// Why each failure that is no fault was dismissed, by its id.
    pub dismissals: BTreeMap<String, Note>,
    pub reads_own_code: bool,
}

impl Ledger {
    pub fn new(keep_going: bool) -> Self {
        Self {
            keep_going,
            ..Self::default()
        }
    }

    fn fault_entries(&self) -> impl Iterator<Item = &Entry> {
        let entries = self.entries.iter();
        entries.filter(|entry| entry.standing == Standing::Fault)
    }

    pub fn faults(&self) -> impl Iterator<Item = &Example> {
        self.fault_entries().map(|entry| &entry.best)
    }

    pub fn has_settled_fault(&self) -> bool {
        self.fault_entries().any(Entry::is_settled)
    }

    pub fn has_unsettled_fault(&self) -> bool {
        !self.fault_entries().all(Entry::is_settled)
    }

    pub fn has_doubts(&self) -> bool {
        self.entries
            .iter()
            .any(|entry| entry.standing == Standing::Doubtful)
    }

    pub fn knows(&self, id: &str) -> bool {
        self.position(id).is_some()
    }

    fn position(&self, id: &str) -> Option<usize> {
        self.entries
            .iter()
            .position(|entry| entry.ids.iter().any(|known| known == id))
    }

    pub fn has_lead(&self) -> bool {
        !self.leads.is_empty()
    }

    pub fn next_lead(&mut self) -> Option<Lead> {
        self.leads.pop_front()
    }

    pub fn record(&mut self, schedule: &Schedule, outcome: &Arc<Outcome>, how: &Circumstances) {
        let mut is_news = !outcome
            .findings
            .iter()
            .any(|finding| self.knows(&finding.id));
        for finding in &outcome.findings {
            if how.survey.is_some() && self.survey_artefacts.contains(&finding.id) {
                continue;
            }
            let example = Example {
                finding: finding.clone(),
                schedule: schedule.clone(),
                outcome: outcome.clone(),
                rate: None,
                cause: None,
            };
            if !self.knows(&finding.id) && (is_news || self.keep_going) && self.has_room(schedule) {
                is_news = false;
                self.entries.push(Entry {
                    ids: vec![finding.id.clone()],
                    best: example.clone(),
                    standing: Standing::Unexamined,
                    seen: BTreeMap::new(),
                    has_lead: false,
                    unexplained: 0,
                });
            }
            if let Some(index) = self.position(&finding.id) {
                self.note_sighting(index, example, how);
            }
        }
    }

    fn has_room(&self, schedule: &Schedule) -> bool {
        let could_replace = schedule.turns.is_some()
            && self.faults().count() < MOST_ALTERNATIVES
            && !self.has_settled_fault();
        self.entries.len() < MOST_FAULTS
            && (self.keep_going || self.faults().next().is_none() || could_replace)
    }

    fn note_sighting(&mut self, index: usize, example: Example, how: &Circumstances) {
        let entry = &mut self.entries[index];
        *entry.seen.entry(how.strategy).or_default() += 1;
        let may_do_better = !entry.is_settled() && example.schedule.turns.is_some();
        if !entry.has_lead && (entry.standing != Standing::Fault || may_do_better) {
            entry.has_lead = true;
            self.leads.push_back(Lead {
                example,
                was_forked: how.was_forked && entry.standing == Standing::Unexamined,
                was_alone: how.was_alone,
                survey: how.survey.clone(),
                reads_own_code: self.reads_own_code,
            });
        }
    }

    /// Takes the ruling on a lead with this id. Gives the example if it is now its fault's best.
    pub fn rule(&mut self, id: &str, was_alone: bool, ruling: Ruling) -> Option<Example> {
        let index = self.position(id)?;
        let entry = &mut self.entries[index];
        entry.has_lead = false;
        match ruling {
            Ruling::Repeated(example) => {
                let is_best =
                    entry.standing != Standing::Fault || example.quality() > entry.best.quality();
                entry.standing = Standing::Fault;
                entry.ids.push(example.finding.id.clone());
                entry.ids.dedup();
                entry.unexplained += usize::from(example.is_reliable() && !example.is_explained());
                if is_best {
                    entry.best = example.clone();
                }
                if entry.is_settled() && !self.keep_going {
                    self.leads.clear();
                }
                return is_best.then_some(example);
            }
            Ruling::NotRepeated if was_alone => entry.standing = Standing::Fault,
            Ruling::NotRepeated if entry.standing == Standing::Fault => {}
            Ruling::NotRepeated => entry.standing = Standing::Doubtful,
            Ruling::Dismissed(note) => {
                if entry.standing == Standing::Unexamined {
                    self.entries.remove(index);
                }
                if matches!(note, Note::SurveyChangesBehaviour { .. }) {
                    self.survey_artefacts.push(id.into());
                    self.dismissals.entry(id.into()).or_insert(note);
                } else {
                    self.dismissals.insert(id.into(), note);
                }
            }
            Ruling::ForkingBreaksIt => *self = Self::new(self.keep_going),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::finding::Kind;
    use crate::supervise::{Deed, Visit};

    fn sight(ledger: &mut Ledger, was_alone: bool) -> Lead {
        let outcome = Arc::new(Outcome::example(Some(Kind::Crash)));
        let how = Circumstances {
            was_alone,
            ..Circumstances::default()
        };
        ledger.record(&Schedule::default(), &outcome, &how);
        ledger.next_lead().unwrap()
    }

    fn standing_after(ledger: &mut Ledger, was_alone: bool, ruling: Ruling) -> Option<Standing> {
        let lead = sight(ledger, was_alone);
        ledger.rule(&lead.example.finding.id, was_alone, ruling);
        ledger.entries.first().map(|entry| entry.standing)
    }

    #[test]
    fn a_failure_beside_other_trials_counts_only_once_it_has_come_alone() {
        let mut ledger = Ledger::new(false);
        let crowded = standing_after(&mut ledger, false, Ruling::NotRepeated);
        assert_eq!(
            (crowded, ledger.faults().count()),
            (Some(Standing::Doubtful), 0)
        );
        let alone = standing_after(&mut ledger, true, Ruling::NotRepeated);
        assert_eq!((alone, ledger.faults().count()), (Some(Standing::Fault), 1));
    }

    /// Rules that a command's fault came back every time under one hold.
    fn rule_reliable(ledger: &mut Ledger, names_accesses: bool) {
        let site = Visit::example(0, 1, Deed::Read, 0x100).hold();
        let schedule = Schedule::of_command(Duration::ZERO, Vec::new(), vec![site]);
        let outcome = Arc::new(Outcome::example(Some(Kind::Crash)));
        ledger.record(&schedule, &outcome, &Circumstances::default());
        let mut example = ledger.next_lead().unwrap().example;
        example.rate = Some(Rate::new(20, 20));
        example.cause = Some(Cause {
            text: String::new(),
            names_accesses,
            signature: None,
            trial: None,
        });
        ledger.rule(&example.id(), true, Ruling::Repeated(example));
    }

    #[test]
    fn a_schedule_that_only_delays_gives_way_to_one_that_shows_the_cause() {
        let mut ledger = Ledger::new(false);
        rule_reliable(&mut ledger, false);
        assert!(ledger.has_unsettled_fault());
        rule_reliable(&mut ledger, true);
        assert!(ledger.has_settled_fault() && ledger.faults().all(Example::is_explained));
    }

    #[test]
    fn the_search_for_a_cause_ends() {
        let mut ledger = Ledger::new(false);
        for _ in 0..MOST_UNEXPLAINED {
            assert!(!ledger.has_settled_fault());
            rule_reliable(&mut ledger, false);
        }
        assert!(ledger.has_settled_fault());
    }

    #[test]
    fn a_dismissed_failure_leaves_a_note_and_may_still_prove_real() {
        let mut ledger = Ledger::new(false);
        let dismissal = Ruling::Dismissed(Note::Interrupted);
        assert_eq!(standing_after(&mut ledger, true, dismissal), None);
        assert_eq!(ledger.dismissals.len(), 1);
        let lead = sight(&mut ledger, false);
        let id = lead.example.finding.id.clone();
        assert!(
            ledger
                .rule(&id, false, Ruling::Repeated(lead.example))
                .is_some()
        );
        assert_eq!(ledger.faults().count(), 1);
    }
}
