//! Which observers a job calls for.

use super::Setting;
use crate::supervise::force::{Driver, Reach};
use crate::supervise::observer::Observer;
use crate::supervise::observers::{
    Claims, ForkPoints, MovingList, Segments, StartUps, Variables, WaitCounter,
};
use crate::supervise::record::Recorder;

pub struct Observers<'a> {
    pub driver: Option<Driver<'a>>,
    pub recorder: Option<Recorder<'a>>,
    pub start_ups: Option<StartUps>,
    pub variables: Option<Variables>,
    pub waits: Option<WaitCounter>,
    pub fork_points: Option<ForkPoints>,
    pub segments: Option<Segments>,
    claims: Option<Claims<'a>>,
    pub moving_list: Option<MovingList>,
}

impl<'a> Observers<'a> {
    pub fn new(setting: &Setting<'a>) -> Self {
        let job = setting.job;
        let turns = job.schedule.turns.as_ref().filter(|_| setting.traced);
        let reach = Reach::of(job.recording);
        let call_test = setting
            .call_test
            .map(|call_test| (call_test.plan, &call_test.journal.gates));
        Self {
            driver: turns.map(|turns| Driver::new(turns, job.manner.clone(), reach, call_test)),
            recorder: (job.recording)
                .map(|recording| Recorder::new(recording, job.schedule.layer())),
            start_ups: setting.detail.map(StartUps::new),
            variables: job.watch_variables.then(Variables::default),
            // Threads that take turns stop at their system calls anyway.
            waits: (job.counts_waits || turns.is_some()).then(WaitCounter::default),
            fork_points: job.fork_goal.map(ForkPoints::new),
            segments: setting.call_test.is_none().then(Segments::default),
            claims: job.on_claim.map(Claims),
            moving_list: (job.schedule.moves_variables())
                .then(|| MovingList::new(job.schedule.holds().len())),
        }
    }

    /// Those that may park a thread come first, since the others must not see it pass.
    pub fn each(&mut self) -> impl Iterator<Item = &mut dyn Observer> {
        let all: [Option<&mut dyn Observer>; 9] = [
            self.fork_points.as_mut().map(|observer| observer as _),
            self.driver.as_mut().map(|observer| observer as _),
            self.recorder.as_mut().map(|observer| observer as _),
            self.start_ups.as_mut().map(|observer| observer as _),
            self.variables.as_mut().map(|observer| observer as _),
            self.waits.as_mut().map(|observer| observer as _),
            self.segments.as_mut().map(|observer| observer as _),
            self.claims.as_mut().map(|observer| observer as _),
            self.moving_list.as_mut().map(|observer| observer as _),
        ];
        all.into_iter().flatten()
    }
}
