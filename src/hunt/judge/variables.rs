//! Learns which of the inherited variables a fault needs.

use anyhow::Result;

use super::Judge;
use super::experiment::Margin;
use crate::hunt::example::Example;
use crate::hunt::saved_variables;
use crate::hunt::trial::{Trial, Watch};

impl Judge<'_> {
    /// Watches a trial look variables up. A program may also walk its environment, as Python does,
    /// so a fault that holds force is then tried without the rest.
    pub(super) fn learn_variables(&self, known: &Example) -> Result<()> {
        let first_runs = self.first_runs;
        if !first_runs.traced || first_runs.variables.get().is_some() {
            return Ok(());
        }
        let outcome = self.run_one(Trial {
            watch: Watch::Variables,
            ..self.trial(known, &first_runs.schedule)
        })?;
        let mut needed = outcome.variables.clone();
        if known.schedule.is_of_command() && (known.is_forced() || known.is_steady()) {
            let others = saved_variables::unsaved_variables(&first_runs.profile.scenario, &needed);
            needed.extend(self.needed_among(known, &others)?);
        }
        first_runs.variables.get_or_init(|| needed);
        Ok(())
    }

    /// Those without which the fault does not come.
    fn needed_among(&self, known: &Example, names: &[String]) -> Result<Vec<String>> {
        if names.is_empty() || self.is_late() {
            return Ok(Vec::new());
        }
        let without = Trial {
            unset: names.into(),
            fresh: true,
            ..self.optional_trial(known, &known.schedule)
        };
        let margin = if names.len() == 1 {
            Margin::Sure
        } else {
            Margin::Hint
        };
        if self.test(known, &without, margin)?.failure().is_some() || self.is_late() {
            return Ok(Vec::new());
        }
        if let [name] = names {
            // The fault may only be flaky.
            let with = self.optional_trial(known, &known.schedule);
            return Ok(Vec::from_iter(
                self.test(known, &with, margin)?
                    .failure()
                    .map(|_| name.clone()),
            ));
        }
        let (front, back) = names.split_at(names.len() / 2);
        Ok([
            self.needed_among(known, front)?,
            self.needed_among(known, back)?,
        ]
        .concat())
    }
}
