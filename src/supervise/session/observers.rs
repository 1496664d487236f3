//! Which observers a job calls for.

use super::{Setting, Steering};
use crate::supervise::keeper::Keeper;
use crate::supervise::observers::{
    CensusTaker, Holds, MovingList, Observer, ProgramSurveyor, StartUps, Surveyor, Variables,
};
use crate::supervise::turns::Director;
use crate::supervise::{HoldOutcome, Manner, Trace};

#[derive(Default)]
pub struct Observers<'a> {
    pub holds: Option<Holds<'a>>,
    pub director: Option<Director<'a>>,
    pub surveyor: Option<Surveyor<'a>>,
    pub steering: Option<Steering<'a>>,
    pub program_surveyor: Option<ProgramSurveyor<'a>>,
    pub census: Option<CensusTaker<'a>>,
    pub start_ups: Option<StartUps>,
    pub variables: Option<Variables>,
    moving_list: Option<MovingList>,
}

impl<'a> Observers<'a> {
    pub fn new(setting: &Setting<'a>) -> Self {
        let job = setting.job;
        let is_sham = job.manner == Manner::Sham;
        let mut observers = Self {
            start_ups: setting.detail.map(StartUps::new),
            variables: job.watch_variables.then(Variables::default),
            moving_list: (job.schedule.moves_variables())
                .then(|| MovingList::new(job.schedule.holds().len())),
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
        let turns = job.schedule.turns.as_ref();
        observers.steering = turns.map(|turns| Steering::new(turns, job));
        if let Some(survey) = job.survey {
            let scope = &survey.scope;
            observers.census = scope.takes_census.then(|| CensusTaker::new(scope));
            observers.program_surveyor = Some(ProgramSurveyor::new(survey));
        }
        observers
    }

    /// Those that may park a thread come first, since the others must not see it pass.
    pub fn each(&mut self) -> impl Iterator<Item = &mut dyn Observer> {
        let steering = self.steering.iter_mut().flat_map(Steering::observers);
        let others: [Option<&mut dyn Observer>; 8] = [
            self.holds.as_mut().map(|observer| observer as _),
            self.director.as_mut().map(|observer| observer as _),
            self.surveyor.as_mut().map(|observer| observer as _),
            self.program_surveyor.as_mut().map(|observer| observer as _),
            self.census.as_mut().map(|observer| observer as _),
            self.start_ups.as_mut().map(|observer| observer as _),
            self.variables.as_mut().map(|observer| observer as _),
            self.moving_list.as_mut().map(|observer| observer as _),
        ];
        steering.chain(others.into_iter().flatten())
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
