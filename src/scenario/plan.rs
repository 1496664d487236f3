//! Spells a schedule out as calls, the same way in the trial and in whoever reads its journal.

use itertools::Itertools;

use super::{Scenario, Schedule};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Call {
    pub thread: usize,
    /// An index into [`Scenario::steps`].
    pub step: usize,
    /// All threads meet before each round.
    pub round: usize,
}

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Thread by thread, each in running order. A call's position is its slot in the journal.
    pub calls: Vec<Call>,
    pub threads: usize,
    pub rounds: usize,
    /// The first round of each stage.
    pub stage_starts: Vec<usize>,
}

impl Plan {
    pub fn new(scenario: &Scenario, schedule: &Schedule) -> Self {
        // A barrier inside a constructor, a child or an exit would be a deadlock of our own making.
        let barriers = schedule.barriers && scenario.during.is_none();
        let mut steps_before = 0;
        let steps_of: Vec<std::ops::Range<usize>> = (scenario.groups.iter())
            .map(|group| {
                steps_before += group.steps.len();
                steps_before - group.steps.len()..steps_before
            })
            .collect();
        let mut plan = Self {
            threads: schedule.lanes.len(),
            ..Self::default()
        };
        for stage in scenario
            .groups
            .iter()
            .map(|group| group.stage)
            .sorted()
            .dedup()
        {
            let first_round = plan.rounds;
            plan.stage_starts.push(first_round);
            for (thread, lane) in schedule.lanes.iter().enumerate() {
                let groups = lane
                    .groups
                    .iter()
                    .filter(|&&group| scenario.groups[group].stage == stage);
                for (position, step) in groups
                    .flat_map(|&group| steps_of[group].clone())
                    .enumerate()
                {
                    let round = first_round + if barriers { position } else { 0 };
                    plan.calls.push(Call {
                        thread,
                        step,
                        round,
                    });
                    plan.rounds = plan.rounds.max(round + 1);
                }
            }
        }
        plan.calls.sort_by_key(|call| call.thread);
        plan
    }

    pub fn starts_stage(&self, round: usize) -> bool {
        self.stage_starts.contains(&round)
    }
}
