//! The experiments behind a cause. `explain` puts what they show into words.

use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;

use super::experiment::{Margin, RECORDINGS};
use super::{Judge, JudgeMessage};
use crate::finding::Kind;
use crate::hunt::example::{Cause, Example};
use crate::hunt::explain::{self, Window};
use crate::scenario::{Actor, Crowd, Hold, Layer, Schedule, Turns};
use crate::supervise::{Catch, HoldOutcome, Outcome, Scope, Site};

const MOST_WAITS_AS_HOLDS: usize = 3;

impl Judge<'_> {
    /// `recalled` is the same fault before it was shrunk, and `head_start` what `find_accesses` gave, if it has run.
    pub(super) fn explain_and_measure(
        &self,
        smallest: &Example,
        recalled: &Example,
        head_start: Option<Example>,
    ) -> Result<Example> {
        if smallest.is_overlap_in_command() {
            return Ok(self.measure(smallest)?.0);
        }
        log::debug!("looking for the cause");
        // Otherwise some of them may have no part in the fault.
        let are_holds_needed = smallest.schedule.holds().len() < 2
            || !self.is_late() && !smallest.schedule.is_shared_run();
        let mut explained = head_start.map_or_else(|| self.find_accesses(smallest), Ok)?;
        if smallest.schedule.holds().is_empty() && !smallest.explains_itself() {
            explained = self.with_a_wait_as_hold(smallest)?.unwrap_or(explained);
        }
        if smallest.schedule.moves_variables() {
            // How far a walk of the list gets depends on the variables, so the holds stay at its start.
            explained.schedule = smallest.schedule.clone();
        }
        let needed_entrances = self.needed_entrances(&explained)?;
        if explained.is_explained() {
            (self.tell)(JudgeMessage::HasCause);
        }
        let (mut best, failures) = self.measure(&explained)?;
        // Otherwise its failures may be luck, and then so are the edges of its window.
        let mut cause = explained
            .cause
            .filter(|_| best.is_steady() || !best.schedule.is_of_command());
        if let Some(cause) = &mut cause
            && best.schedule.is_of_command()
            && are_holds_needed
        {
            cause.delays =
                explain::delays(&best.schedule, &needed_entrances, &failures, &cause.trial);
        }
        // The very edge of a window may be the less steady place, and shrinking may have gone too far.
        let others = [
            smallest.schedule.clone(),
            for_any_thread(&smallest.schedule),
            recalled.schedule.with_more_patience(),
        ];
        for schedule in others.into_iter().dedup() {
            if best.is_reliable() || self.is_over() {
                break;
            }
            if schedule != explained.schedule {
                let (other, _) = self.measure(&Example {
                    schedule,
                    ..smallest.clone()
                })?;
                if other.quality() > best.quality() && self.excuse(&other)?.is_none() {
                    best = other;
                }
            }
        }
        Ok(Example { cause, ..best })
    }

    /// Gives the example with what its threads did to each other, as far as either search can tell.
    pub(super) fn find_accesses(&self, known: &Example) -> Result<Example> {
        if known.explains_itself() {
            return Ok(known.clone());
        }
        if known.schedule.layer() != Layer::Native {
            return self.find_meetings(known);
        }
        let mut searches: [fn(&Judge, &Example) -> _; 2] = [
            |judge, known| judge.find_meetings(known),
            |judge, known| judge.find_early_read(known),
        ];
        // Moving a hold takes many rounds, and seldom shows more where it only keeps a thread out of a lock.
        if self.first_runs.profile.is_slow_command()
            && known.finding.kind != Kind::Hang
            && known.outcome.forcing.catches().all(Catch::is_blocked)
        {
            searches.reverse();
        }
        let [likelier, other] = searches;
        let (first, head_start) = self.with_head_start(
            || likelier(self, known),
            |found| !found.names_accesses(),
            |judge| other(judge, known),
        )?;
        if first.names_accesses() {
            return Ok(first);
        }
        let second = head_start.map_or_else(|| other(self, known), Ok)?;
        let says_more = second.names_accesses() || first.cause.is_none();
        Ok(if says_more { second } else { first })
    }

    /// Leaves each hold at the end of its window.
    fn find_meetings(&self, known: &Example) -> Result<Example> {
        let mut example = known.clone();
        let mut windows = Vec::new();
        if !known.schedule.is_shared_run() {
            for index in 0..known.schedule.holds().len() {
                windows.push(self.find_window(&mut example, index)?);
                // The hold may have moved on into another window, which needs none of the later holds.
                if has_caught_after(known, index) && !has_caught_after(&example, index) {
                    let holds = example.schedule.holds()[..=index].into();
                    example.schedule = example.schedule.with_holds(holds);
                    return self.find_meetings(&example);
                }
            }
        }
        let mut cause = Cause::unknown(example.outcome.clone());
        for scope in self.scopes_for(&example) {
            if cause.accesses.is_none()
                && let Some(trial) = self.failing_recording(&example, &scope, &windows)?
            {
                cause = explain::accesses(&self.first_runs.profile.scenario, trial, &windows);
            }
        }
        example.cause = Some(cause);
        Ok(example)
    }

    /// With stacks at the holds, at their other sides, and at all the sites that a cause would name.
    pub(super) fn failing_recording(
        &self,
        known: &Example,
        scope: &Scope,
        windows: &[Window],
    ) -> Result<Option<Arc<Outcome>>> {
        let mut sites = Site::around(known.schedule.holds()).unique().collect_vec();
        let mut failed = None;
        for _ in 0..RECORDINGS {
            if self.is_late() {
                break;
            }
            let trial = self.recording(known, &known.schedule, scope, sites.clone());
            let outcome = self.run_one(trial)?;
            if outcome
                .findings
                .iter()
                .any(|found| found.kind == known.finding.kind)
            {
                let known_sites = sites.len();
                sites = sites
                    .into_iter()
                    .chain(explain::sites(&outcome, windows))
                    .unique()
                    .collect();
                failed = Some(outcome);
                if sites.len() == known_sites {
                    break;
                }
            }
        }
        Ok(failed)
    }

    /// A command may fail by the order of its entrances alone. A cause is found by moving a hold,
    /// so a thread that had to wait enters first, and is held there.
    fn with_a_wait_as_hold(&self, known: &Example) -> Result<Option<Example>> {
        let Some(turns) = turns_of_command(known) else {
            return Ok(None);
        };
        let waits = known.outcome.forcing.entrance_waits.iter();
        let overtaken =
            waits.filter(|wait| turns.order.iter().any(|listed| *listed != wait.thread));
        let longest_first = overtaken.sorted_by_key(|wait| {
            (
                std::cmp::Reverse(wait.until.unwrap_or(u64::MAX)),
                wait.since,
            )
        });
        for wait in longest_first
            .unique_by(|wait| wait.entrance)
            .take(MOST_WAITS_AS_HOLDS)
        {
            let mut held = turns.clone();
            let others = std::mem::replace(&mut held.order, vec![wait.thread.clone()]);
            held.holds.push(Hold {
                then: others
                    .into_iter()
                    .filter(|listed| *listed != wait.thread)
                    .collect(),
                ..turns.entrances[wait.entrance]
                    .clone()
                    .hold(wait.thread.clone(), 1)
            });
            let trial = self.optional_trial(known, &known.schedule.with_turns(held));
            if let Some(failed) = self.test(known, &trial, Margin::Usual)?.failure() {
                let explained = self.find_accesses(&failed)?;
                if explained.names_accesses() {
                    return Ok(Some(explained));
                }
            }
        }
        Ok(None)
    }

    /// The entrances at which a thread waits for long, and without which the fault stays away.
    fn needed_entrances(&self, known: &Example) -> Result<Vec<usize>> {
        let mut needed = Vec::new();
        let Some(turns) = turns_of_command(known) else {
            return Ok(needed);
        };
        // One at which nobody has waited would only stand in for the one that is taken away.
        let waits = &known.outcome.forcing.entrance_waits;
        let mut kept = waits
            .iter()
            .map(|wait| wait.entrance)
            .sorted()
            .dedup()
            .collect_vec();
        for entrance in explain::long_waits(&known.outcome) {
            let others = kept
                .iter()
                .copied()
                .filter(|&other| other != entrance)
                .collect_vec();
            let without = Turns {
                entrances: others
                    .iter()
                    .filter_map(|&other| turns.entrances.get(other).cloned())
                    .collect(),
                ..turns.clone()
            };
            let trial = self.optional_trial(known, &known.schedule.with_turns(without));
            if self.test(known, &trial, Margin::Sure)?.is_needed() {
                needed.push(entrance);
            } else {
                kept = others;
            }
        }
        Ok(needed)
    }
}

/// Whether a hold after the one at `index` has caught its thread.
fn has_caught_after(example: &Example, index: usize) -> bool {
    let mut later = example.outcome.forcing.holds.iter().skip(index + 1);
    later.any(HoldOutcome::is_caught)
}

fn turns_of_command(known: &Example) -> Option<&Turns> {
    let turns = known.schedule.turns.as_ref();
    turns.filter(|_| known.schedule.is_of_command())
}

/// In a pool, any worker may get the task, so this holds whichever comes first.
fn for_any_thread(schedule: &Schedule) -> Schedule {
    let mut loose = schedule.clone();
    if let Some(turns) = loose
        .turns
        .as_mut()
        .filter(|turns| schedule.is_of_command() && !turns.holds.is_empty())
    {
        turns.order.clear();
        turns.entrances.clear();
        for hold in &mut turns.holds {
            hold.then.clear();
            if !hold.thread.is_main() {
                hold.thread = Actor::AnyOf(Crowd::Everybody);
            }
        }
    }
    loose
}
