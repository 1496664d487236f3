//! Runs a baseline's fault again in this build, which is the only way to know that it is gone.

use anyhow::Result;

use crate::finding::Finding;
use crate::known::{demands_of, groups_of};
use crate::replay::{self, Fit};
use crate::report::FaultRow;
use crate::scenario::{Replay, Scenario, Schedule};
use crate::supervise::{Job, Runner, StallRules};

const TRIALS: usize = 5;

pub enum Recheck {
    Fails(Box<Finding>, Schedule),
    Passes,
    NotReached,
}

pub fn recheck(scenario: &Scenario, fault: &FaultRow) -> Result<Recheck> {
    let Some(schedule) = own_schedule(scenario, fault) else {
        return Ok(Recheck::NotReached);
    };
    let mut runner = Runner::new(scenario)?;
    if schedule.turns.is_some() && !runner.traced {
        return Ok(Recheck::NotReached);
    }
    let mut run = |schedule: &Schedule| {
        runner.run(Job {
            stall: StallRules {
                lifts_stages: false,
                ..StallRules::FIRST_RUN
            },
            ..Job::new(schedule)
        })
    };
    let mut outcome = run(&schedule)?;
    let (mut schedule, mut has_changed) = match replay::fit(&schedule, &outcome) {
        Fit::AsItIs => (schedule, false),
        Fit::Moved(choices) => (
            replay::choose(choices, fault.kind, &mut run)?.schedule,
            true,
        ),
        Fit::Gone(_) => return Ok(Recheck::NotReached),
    };
    if let Some(turns) = &mut schedule.turns
        && let Some(patience) = replay::patience_after_idling(turns.patience, &outcome)
    {
        turns.patience = patience;
        has_changed = true;
    }
    let mut passes = 0;
    for trial in 0..TRIALS {
        if has_changed || trial > 0 {
            outcome = run(&schedule)?;
        }
        if let Some(finding) = outcome.finding(&fault.id).or(outcome.findings.first()) {
            let finding = outcome.illustrated(finding, &schedule);
            return Ok(Recheck::Fails(Box::new(finding), schedule));
        }
        passes += usize::from(outcome.has_passed() && outcome.forcing.has_run());
    }
    let demands = demands_of(scenario);
    let is_as_strict = fault.demands.iter().all(|demand| demands.contains(demand));
    Ok(if passes == TRIALS && is_as_strict {
        Recheck::Passes
    } else {
        Recheck::NotReached
    })
}

/// The fault's schedule with this scenario's numbers for its groups, if it has them all.
fn own_schedule(scenario: &Scenario, fault: &FaultRow) -> Option<Schedule> {
    let (mut schedule, groups) = (fault.schedule.clone()?, groups_of(scenario));
    for group in schedule.lanes.iter_mut().flat_map(|lane| &mut lane.groups) {
        let calls = fault.groups.get(*group)?;
        if groups.get(*group) != Some(calls) {
            *group = groups.iter().position(|own| own == calls)?;
        }
    }
    // The baseline is a file, which anybody may have edited.
    let with_schedule = Scenario {
        replay: Some(Replay {
            kind: fault.kind,
            summary: String::new(),
            cause: None,
            race: fault.race,
            reproduced: 1,
            trials: 1,
            withheld: Vec::new(),
            holds: None,
            schedule: schedule.clone(),
        }),
        ..scenario.clone()
    };
    with_schedule.validate().ok().map(|()| schedule)
}
