//! Which observers a job calls for.

use itertools::Itertools;
use nix::unistd::Pid;

use super::Setting;
use crate::supervise::family::Family;
use crate::supervise::keeper::Keeper;
use crate::supervise::observers::{
    CensusTaker, Entrances, Holds, Loads, Observer, ProgramHolds, ProgramSurveyor, Surveyor,
    Variables,
};
use crate::supervise::turns::Director;
use crate::supervise::{HoldOutcome, Manner, Trace};

/// What makes a command follow a schedule.
pub struct Steering<'a> {
    pub entrances: Entrances<'a>,
    pub holds: ProgramHolds<'a>,
    pub keeper: Keeper,
}

#[derive(Default)]
pub struct Observers<'a> {
    pub holds: Option<Holds<'a>>,
    pub director: Option<Director<'a>>,
    pub surveyor: Option<Surveyor<'a>>,
    pub steering: Option<Steering<'a>>,
    pub program_surveyor: Option<ProgramSurveyor<'a>>,
    pub census: Option<CensusTaker<'a>>,
    pub loads: Option<Loads>,
    pub variables: Option<Variables>,
}

impl Steering<'_> {
    fn keeps_anybody(&self) -> bool {
        !self.holds.held.is_empty() || self.entrances.keeps_anybody()
    }

    /// Whether it is worth looking more often than usual. Most waits are over at once.
    pub fn is_eager(&self) -> bool {
        self.keeps_anybody() && self.keeper.has_news()
    }

    /// The threads that are to go on now. Those at an entrance go before those that are held,
    /// and of those the oldest.
    pub fn take_due(&mut self, family: &mut Family) -> Vec<Pid> {
        let mut busy = Vec::new();
        for (&process, queue) in &mut self.entrances.queues {
            if !queue.waiting.is_empty() {
                busy.push(process);
                let admitted = self.keeper.admit(family, queue, &self.holds.held);
                if !admitted.is_empty() {
                    return admitted;
                }
            }
        }
        let oldest = self.holds.held.iter().unique_by(|held| held.process);
        let mut free = oldest.filter(|held| !busy.contains(&held.process));
        let due = free.find(|held| self.keeper.is_due(family, held));
        let Some(tid) = due.map(|held| held.tid) else {
            return Vec::new();
        };
        self.holds.release(tid);
        vec![tid]
    }
}

impl<'a> Observers<'a> {
    pub fn new(setting: &Setting<'a>) -> Self {
        let job = setting.job;
        let is_sham = job.manner == Manner::Sham;
        let mut observers = Self {
            loads: job.watch_loads.then(Loads::default),
            variables: job.watch_variables.then(Variables::default),
            ..Self::default()
        };
        if let Some(race) = setting.race {
            let turns = job.schedule.turns.as_ref().filter(|_| setting.traced);
            observers.director =
                turns.map(|turns| Director::new(turns, race.plan, &race.journal.gates, job.manner));
            observers.holds = Some(Holds::new(job.schedule.holds(), is_sham));
            observers.surveyor = job.survey.map(Surveyor::new);
            return observers;
        }
        if let Some(turns) = &job.schedule.turns {
            let takes_stacks = job.survey.is_some_and(|survey| survey.is_whole);
            observers.steering = Some(Steering {
                entrances: Entrances::new(turns),
                holds: ProgramHolds::new(turns, is_sham, takes_stacks),
                keeper: Keeper::new(turns.patience, job.manner),
            });
        }
        if let Some(survey) = job.survey {
            let scope = &survey.scope;
            observers.census = scope.takes_census.then(|| CensusTaker::new(scope));
            observers.program_surveyor = Some(ProgramSurveyor::new(survey));
        }
        observers
    }

    /// Those that may park a thread come first, since the others must not see it pass.
    pub fn each(&mut self) -> impl Iterator<Item = &mut dyn Observer> {
        let steering: [Option<&mut dyn Observer>; 3] = match &mut self.steering {
            Some(Steering {
                entrances,
                holds,
                keeper,
            }) => [Some(entrances), Some(holds), Some(keeper)],
            None => [None, None, None],
        };
        let others: [Option<&mut dyn Observer>; 7] = [
            self.holds.as_mut().map(|observer| observer as _),
            self.director.as_mut().map(|observer| observer as _),
            self.surveyor.as_mut().map(|observer| observer as _),
            self.program_surveyor.as_mut().map(|observer| observer as _),
            self.census.as_mut().map(|observer| observer as _),
            self.loads.as_mut().map(|observer| observer as _),
            self.variables.as_mut().map(|observer| observer as _),
        ];
        steering.into_iter().chain(others).flatten()
    }

    pub fn is_holding(&self) -> bool {
        self.holds.as_ref().is_some_and(Holds::is_holding)
            || self.steering.as_ref().is_some_and(Steering::keeps_anybody)
    }

    pub fn keeper(&self) -> Option<&Keeper> {
        Some(&self.steering.as_ref()?.keeper)
    }

    pub fn let_time_pass(&self) -> bool {
        let director = self.director.as_ref();
        director.is_some_and(|director| director.let_time_pass)
            || self.keeper().is_some_and(|keeper| keeper.let_time_pass)
    }

    pub fn take_hold_outcomes(&mut self) -> Vec<HoldOutcome> {
        let in_race = self.holds.take().map(|holds| holds.outcomes);
        let in_program = self.steering.take().map(|steering| steering.holds.outcomes);
        in_race.or(in_program).unwrap_or_default()
    }

    pub fn take_trace(&mut self) -> Trace {
        let of_race = self.surveyor.take().map(|found| found.recorder.trace);
        let of_program = self.program_surveyor.take();
        let of_program = of_program.map(|found| found.recorder.trace);
        of_race.or(of_program).unwrap_or_default()
    }
}
