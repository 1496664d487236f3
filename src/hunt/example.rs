//! A failure, with the schedule and the trial that show it.

use std::sync::Arc;

use crate::finding::{Finding, Kind, Rate};
use crate::report::{AuditPart, FaultRow};
use crate::scenario::{Scenario, Schedule};
use crate::supervise::Outcome;
use crate::{known, replay};

#[derive(Clone)]
pub struct Example {
    pub finding: Finding,
    pub schedule: Schedule,
    pub outcome: Arc<Outcome>,
    /// How often new processes repeated it; `None` until that has been measured.
    pub rate: Option<Rate>,
    pub cause: Option<Cause>,
}

#[derive(Clone)]
pub struct Cause {
    /// What the threads did to each other.
    pub accesses: Option<String>,
    /// In a command: which threads must be late for that, and by how much.
    pub delays: Option<String>,
    /// Where one writer has many victims, what tells that fault from others.
    pub signature: Option<String>,
    /// What they met in, by names that outlast a rebuild.
    pub data: Vec<String>,
    /// The failing trial that the words tell of. In others, the threads may have other parts.
    pub trial: Arc<Outcome>,
}

impl Cause {
    pub fn unknown(trial: Arc<Outcome>) -> Self {
        Self {
            accesses: None,
            delays: None,
            signature: None,
            data: Vec::new(),
            trial,
        }
    }

    pub fn text(&self) -> Option<String> {
        let sentences = self.accesses.iter().chain(&self.delays).cloned();
        sentences.reduce(|accesses, delays| format!("{accesses} {delays}"))
    }
}

impl Example {
    pub fn new(finding: Finding, schedule: Schedule, outcome: Arc<Outcome>) -> Self {
        Self {
            finding,
            schedule,
            outcome,
            rate: None,
            cause: None,
        }
    }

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

    pub fn is_race(&self) -> bool {
        match self.schedule.lanes.len() {
            _ if self.outcome.is_refused_overlap(&self.finding) => true,
            // Of a command with no hold, all that we know is whether it always fails.
            _ if self.schedule.is_free_command() => {
                self.rate.is_none_or(|rate| rate.failed < rate.trials)
            }
            threads => threads != 1 || !self.schedule.holds().is_empty(),
        }
    }

    /// Its finding, with all that tells it from other faults.
    pub fn identified(&self, finding: Finding) -> Finding {
        Finding {
            id: self.id(),
            race: self.is_race(),
            data: self
                .cause
                .iter()
                .flat_map(|cause| cause.data.clone())
                .collect(),
            ..finding
        }
    }

    /// As a baseline has it.
    pub fn row(&self, scenario: &Scenario) -> FaultRow {
        let is_forced = self.is_steady() && (self.is_forced() || !self.is_race());
        let schedule = is_forced.then(|| replay::anchored(&self.schedule));
        known::row(
            AuditPart::Hunt,
            scenario,
            &self.identified(self.finding.clone()),
            schedule,
        )
    }

    /// The trial to show: the latest, unless the cause tells of one whose threads had other parts.
    pub fn shown(&self) -> &Outcome {
        let parts_in = |outcome: &Outcome| {
            let catches = outcome.forcing.catches();
            let pairs = catches.map(|catch| {
                (
                    &catch.thread,
                    catch.partner.as_ref().map(|partner| &partner.thread),
                )
            });
            Vec::from_iter(pairs.map(|(held, partner)| (held.clone(), partner.cloned())))
        };
        match &self.cause {
            Some(cause) if parts_in(&cause.trial) != parts_in(&self.outcome) => &cause.trial,
            _ => &self.outcome,
        }
    }

    /// The same fault in another trial. Which threads get stuck, where a damaged heap gives way, and
    /// which runtime loses the race to register can vary from run to run, so there the kind is enough.
    pub fn again_in(&self, schedule: &Schedule, outcome: &Arc<Outcome>) -> Option<Self> {
        let kind = self.finding.kind;
        let may_vary = kind == Kind::Hang
            || kind == Kind::Crash && *schedule == self.schedule
            || self.is_overlap_in_command();
        let alike = outcome
            .findings
            .iter()
            .find(|other| may_vary && other.kind == kind);
        let finding = outcome.finding(&self.finding.id).or(alike)?;
        // A repeat is not waited for as long, so it shows less than the hang that it repeats.
        if outcome.fate.is_timeout() && *schedule == self.schedule && self.outcome.was_traced {
            return Some(Self {
                rate: None,
                ..self.clone()
            });
        }
        Some(Self {
            cause: self.cause.clone(),
            ..Self::new(finding.clone(), schedule.clone(), outcome.clone())
        })
    }

    /// Its schedule, with holds that last at least as long as they did in its trial. One that leaves the
    /// threads to themselves may have missed its other side there, and would otherwise end as that comes.
    pub fn lasting_schedule(&self) -> Schedule {
        let mut holds = self.schedule.holds().to_vec();
        for (hold, outcome) in holds.iter_mut().zip(&self.outcome.forcing.holds) {
            let has_missed = outcome.catch().is_some_and(|catch| catch.partner.is_none());
            if has_missed && hold.then.is_empty() && !hold.independent {
                hold.until.clear();
            }
        }
        self.schedule.with_holds(holds).with_more_patience()
    }

    /// Such a fault has its exact cause already, and one hold anywhere in the registration forces it.
    pub fn is_overlap_in_command(&self) -> bool {
        self.schedule.is_of_command() && self.outcome.is_refused_overlap(&self.finding)
    }

    /// Whether its trial shows the cause, so that no window of a hold need be found.
    pub fn explains_itself(&self) -> bool {
        let victim = self.outcome.victim.as_ref();
        self.is_overlap_in_command() || victim.is_some_and(|victim| victim.cause.is_some())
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
        self.is_confirmed()
            && self
                .rate
                .is_some_and(|rate| rate.failed * 10 >= rate.trials * 9)
    }

    /// A hold may only delay a thread until it races with another all by itself. That can come back
    /// every time, and tell nothing of why.
    pub fn is_explained(&self) -> bool {
        let has_no_window = self.schedule.holds().is_empty() && !self.schedule.is_of_command();
        has_no_window || self.outcome.cause_of(&self.finding).is_some() || self.names_accesses()
    }

    pub fn names_accesses(&self) -> bool {
        self.cause
            .as_ref()
            .is_some_and(|cause| cause.accesses.is_some())
    }

    pub fn quality(&self) -> f64 {
        let merits = [
            self.is_forced() && self.is_steady(),
            self.is_reliable(),
            // What experiments show of a failure that comes by luck may be luck too.
            self.explains_itself() || self.is_steady() && self.is_explained(),
        ];
        match self.rate {
            Some(rate) if rate.failed > 0 => rate.low + merits.map(f64::from).iter().sum::<f64>(),
            _ => 0.0,
        }
    }
}
