//! What the first runs have shown of a scenario.

use std::time::Duration;

use crate::scenario::{Scenario, Schedule, Subject, Turns};

#[derive(Debug, Clone)]
pub struct Profile {
    pub scenario: Scenario,
    /// The orders of the groups that work on one thread, the given one first.
    pub orders: Vec<Vec<usize>>,
    /// How long a command takes, or a call test's calls on one thread.
    pub duration: Duration,
    /// The smallest number of threads to try.
    pub fewest_threads: usize,
    /// The scenario works only as it is written, with all its threads and calls.
    pub needs_all_threads: bool,
}

impl Profile {
    /// Runs are then too dear to give each hold its own, or to record more than is needed.
    pub fn is_slow_command(&self) -> bool {
        const SLOW_RUN: Duration = Duration::from_millis(100);
        self.scenario.subject() != Subject::CallTest && self.duration > SLOW_RUN
    }

    /// Turns without holds, with the patience that the subject needs. No thread of a command comes
    /// much later than a whole run takes.
    pub fn turns(&self, first: usize) -> Turns {
        let milliseconds = self.duration.as_micros().div_ceil(1000) as u64;
        let patience = match self.scenario.subject() {
            Subject::CallTest => 10 + 5 * milliseconds,
            Subject::Command(_) => 100 + 2 * milliseconds,
        };
        Turns::new(first, Duration::from_millis(patience))
    }

    /// A command whose threads take turns, with no hold so far.
    pub fn command_in_turns(&self) -> Schedule {
        Schedule::default().with_turns(self.turns(0))
    }

    /// The calls in this order, with no two at once.
    pub fn serial(&self, order: &[usize], can_take_turns: bool) -> Schedule {
        if !self.needs_all_threads {
            return Schedule::solo(order.into());
        }
        let mut schedule = Schedule::new(&self.scenario, self.scenario.threads, true, |_| order);
        schedule.turns = can_take_turns.then(|| self.turns(0));
        schedule
    }
}

#[cfg(test)]
impl Profile {
    /// The built-in stack's three groups, any rotation of which works.
    pub fn example() -> Self {
        use regtest_fwd::Role;
        let libraries = [Role::Hip, Role::Hsa, Role::Roctx].map(crate::scenario::stacks::library);
        let scenario = crate::scenario::stacks::scenario("rocm", libraries.into());
        Self {
            orders: (0..3)
                .map(|places| scenario.rotated_order(places))
                .collect(),
            scenario,
            duration: Duration::from_micros(100),
            fewest_threads: 2,
            needs_all_threads: false,
        }
    }
}
