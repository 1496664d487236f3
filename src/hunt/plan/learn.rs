//! Takes in a finished trial: settles what it has shown, and plans what follows from it.

use std::sync::Arc;

use super::attempt::Attempt;
use super::memory::Extent;
use super::obligations::{Doubt, Obligation, Standing};
use super::queue::{PlannedRecording, Work};
use super::{Issued, MOST_HOLDS_IN_A_RUN, Planner, Size};
use crate::checks::Fate;
use crate::hunt::model::Model;
use crate::scenario::{Layer, Schedule};
use crate::supervise::{Catch, HoldEnding, HoldOutcome, Outcome, Site};

/// Recording this many takes about as long as a quick run that is not recorded.
const EVENTS_IN_A_RUNS_TIME: usize = 256;

impl Planner {
    pub fn record(&mut self, number: u64, outcome: &Arc<Outcome>) {
        let Some(Issued {
            work,
            schedule,
            is_for_tree,
        }) = self.running.remove(&number)
        else {
            return;
        };
        self.tally.note_trial(&schedule, outcome);
        if !matches!(work, Work::Preview) {
            self.note_blind_spots(outcome);
        }
        let model = Model::of(&outcome.trace);
        let is_outdated = self.widen(work.shape(), outcome, &model);
        self.tally.note_loops(&model);
        self.has_other_conflicts |=
            schedule.layer() != Layer::Native && !model.conflicts.is_empty();
        let shape = &mut self.shapes[work.shape()];
        let is_current = number > self.widened_after && schedule.layer() == Layer::Native;
        let is_plain = matches!(work, Work::Record(PlannedRecording { under: None, .. }));
        if is_plain && outcome.fate != Fate::CutOff {
            shape.size = Some(Size::of(&outcome.trace));
            shape.events = outcome.trace.events.len();
            if is_current {
                self.obligations.note_libraries_recorded();
            }
        }
        // A question's run is learned with its answer.
        let teaches_tree =
            is_plain || is_for_tree && !matches!(work, Work::Ask(..) | Work::Preview);
        if teaches_tree && is_current && outcome.has_passed() && !outcome.trace.events.is_empty() {
            shape.tree.learn(&model);
        }
        match work {
            Work::Ask(..) if !is_current => {}
            Work::Ask(shape, question) => self.after_question(shape, question, outcome, &model),
            Work::Shuffle(_) => {}
            Work::Preview => self.after_preview(&model),
            Work::Holds(attempts) if outcome.fate == Fate::CutOff => self.queue.push_each(attempts),
            work if outcome.fate == Fate::CutOff => self.queue.push(work),
            Work::Record(planned) if is_outdated => {
                (self.obligations).set(Obligation::Recording(planned.number), Standing::Forced);
            }
            Work::Record(planned) => self.after_recording(planned, &schedule, outcome, &model),
            Work::Holds(attempts) => self.after_holds(attempts, &schedule, outcome, &model),
        }
        // A later hunt must come upon the failure too.
        if !outcome.findings.is_empty() {
            self.memory.news.clear();
        }
        self.drop_abandoned_work();
        self.review_depth();
    }

    pub fn note_lapses(&mut self, outcome: &Outcome) {
        for lapse in &outcome.lapses {
            self.note_gap(Obligation::Lapse(lapse.clone()), Doubt::Unseen);
        }
    }

    fn note_blind_spots(&mut self, outcome: &Outcome) {
        self.note_lapses(outcome);
        for blind_spot in &outcome.trace.blind_spots {
            self.note_gap(Obligation::Sight(blind_spot.clone()), Doubt::Unseen);
        }
        if !outcome.forcing.sleepers.is_empty() {
            self.note_gap(Obligation::Sleepers, Doubt::Unseen);
        }
    }

    fn after_recording(
        &mut self,
        mut planned: PlannedRecording,
        schedule: &Schedule,
        outcome: &Arc<Outcome>,
        model: &Model,
    ) {
        /// Its holds have been reached before, and a busy machine has much bad luck.
        const TRIES: u32 = 8;
        let obligation = Obligation::Recording(planned.number);
        let is_reached = outcome.forcing.holds.iter().all(HoldOutcome::is_caught);
        // No hold could be brought to what follows such a turn. If it comes twice, it is the subject's way.
        let is_disturbed = outcome.forcing.has_unfinished_turn && planned.misses == 0;
        if is_reached && !is_disturbed {
            self.expand(
                planned.shape,
                planned.under.as_ref(),
                planned.cost,
                schedule,
                model,
            );
        }
        let is_only_shape = schedule.layer() == Layer::Native
            && (schedule.is_of_command() || self.shapes.len() == 1);
        if planned.under.is_none() && is_only_shape && !outcome.trace.is_small() {
            self.large_recording = Some(outcome.clone());
        }
        planned.misses += 1;
        let has_failed = !outcome.findings.is_empty();
        let is_bad_luck = self.expects_failures()
            && (planned.under.is_none() || !is_reached)
            && planned.misses < TRIES;
        if has_failed && !is_bad_luck {
            self.note_gap(
                obligation,
                if planned.under.is_some() {
                    Doubt::Failed
                } else {
                    Doubt::FailedUnheld
                },
            );
        } else if is_reached && !is_disturbed && !has_failed {
            self.obligations.set(obligation, Standing::Forced);
        } else if planned.misses < TRIES {
            // Recording slows the thread, so that the way which took it there before may not.
            if let Some(attempt) = planned.under.as_mut().filter(|_| !is_reached) {
                attempt.take_another_way();
            }
            planned.cost *= 2.0;
            self.queue.push(Work::Record(planned));
        } else {
            self.note_gap(obligation, Doubt::NotReached);
        }
    }

    fn after_holds(
        &mut self,
        attempts: Vec<Attempt>,
        schedule: &Schedule,
        outcome: &Outcome,
        model: &Model,
    ) {
        let (holds, is_shared) = (&outcome.forcing.holds, attempts.len() > 1);
        let first = schedule.holds().len() - attempts.len();
        // Once a thread has overtaken, or a hold has given up, the run is no longer the recorded one.
        let upsets = outcome
            .forcing
            .catches()
            .filter(|catch| !catch.is_blocked());
        let upset = upsets.map(|catch| catch.at).min().filter(|_| is_shared);
        for (index, mut attempt) in (first..).zip(attempts) {
            let catch = holds.get(index).and_then(HoldOutcome::catch);
            let has_met = catch.is_some_and(|catch| catch.partner.is_some());

            let is_too_late = upset.is_some_and(|upset| catch.is_none_or(|catch| catch.at > upset));
            // Another hold's fault may have ended the run before this one's could show.
            let has_shared_failure = is_shared && !outcome.findings.is_empty();
            let is_crowded_out = matches!(holds.get(index), Some(HoldOutcome::Skipped))
                || has_shared_failure
                || is_too_late && !has_met;
            if is_crowded_out && (index == first || has_shared_failure) {
                attempt.note_wasted_run();
            }
            let standing = if is_crowded_out {
                attempt.crowded_out()
            } else if !outcome.findings.is_empty() && catch.is_none() && self.expects_failures() {
                attempt.failed_too_soon()
            } else {
                attempt.judge(outcome, index, self.settings.time)
            };
            if catch.and_then(Catch::ending) == Some(HoldEnding::TimedOut) && !is_too_late {
                self.queue.put_off_those_before(&attempt);
            }
            if catch.is_some_and(Catch::is_blocked) && !is_too_late {
                *self.blocked.entry(attempt.kind()).or_default() += 1;
            }
            self.tally.has_long_wait |= attempt.is_blind()
                && standing.is_settled()
                && outcome.forcing.was_outlasted_by_a_wait;
            let has_kept_all_out = holds.get(index).is_some_and(HoldOutcome::has_kept_all_out);
            // After an upset the other thread may be gone, unless it is seen to wait for the held one.
            let was_awaited = catch.and_then(Catch::ending) == Some(HoldEnding::BlockedBy);
            if standing.is_settled() || has_kept_all_out && (was_awaited || !is_too_late) {
                self.tally.note_tried(&attempt.settles);
            }
            if let Some(catch) =
                catch.filter(|catch| catch.is_blocked() && outcome.forcing.was_gil_in_the_way)
            {
                self.plan_without_gil(&attempt, catch);
            }
            if attempt.settles.is_empty() {
                continue;
            }
            if standing == Standing::Open {
                self.queue.push(Work::Holds(vec![attempt]));
                continue;
            }
            for obligation in &attempt.settles {
                self.obligations.set(obligation.clone(), standing);
            }
            if !standing.is_settled() || attempt.until.is_empty() {
                continue;
            }
            self.memory.note(&attempt.settles, Extent::Settled);
            if !outcome.trace.events.is_empty() {
                self.expand(attempt.shape, Some(&attempt), attempt.cost, schedule, model);
            } else if self.may_show_more(&attempt, schedule, has_met) {
                self.plan_recording_under(attempt, has_met);
            } else {
                self.memory.note(&attempt.settles, Extent::Explored);
            }
        }
    }

    /// Plans to record again under a hold that has run. That is slow, and can wait unless a
    /// first-time store has been overtaken.
    pub(super) fn plan_recording_under(&mut self, attempt: Attempt, has_met: bool) {
        let is_promising =
            has_met && (attempt.initialises.is_some() || attempt.is_at_unsteady_lock);
        // How many holds could be tried in the time that it takes.
        let lead = match (is_promising, self.is_sharing(attempt.shape)) {
            (true, _) => 0.0,
            (false, true) => MOST_HOLDS_IN_A_RUN as f64,
            (false, false) => (self.shapes[attempt.shape].events / EVENTS_IN_A_RUNS_TIME) as f64,
        };
        let cost = (attempt.cost + lead) * if is_promising { 1.5 } else { 4.0 };
        self.plan_recording(attempt.shape, Some(attempt), cost);
    }

    /// Whether a recording under this hold could show what none that is planned will.
    fn may_show_more(&mut self, attempt: &Attempt, schedule: &Schedule, has_met: bool) -> bool {
        if !has_met {
            // At a lock it shows how the other thread waits. A file or a line is no lock.
            return schedule.layer() == Layer::Native
                && self.recorded_waits.insert(attempt.site.function());
        }
        // One more thread shows what a bystander does meanwhile. Further ones only do that again.
        let places = schedule.holds().iter().map(Site::of).collect();
        self.has_fewest_threads(attempt.shape)
            || self.recorded_crowds.insert((places, attempt.until.clone()))
    }

    /// A known fault may strike any trial by luck, and the search is to go past it.
    fn expects_failures(&self) -> bool {
        !self.settings.known.is_empty()
    }
}
