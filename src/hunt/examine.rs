//! Examines a failing trial while nothing else runs: is the fault the library's, how small a
//! schedule brings it about, and how well does that replay in new processes?

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::hold::Chart;
use super::ledger::{Example, Lead, Ruling};
use super::{Baseline, shrink};
use crate::checks::Fate;
use crate::finding::{Kind, Rate};
use crate::note::Note;
use crate::scenario::Schedule;
use crate::supervise::{HoldOutcome, Job, Manner, Outcome, Runner};
use crate::{interrupt, workers};

const REPLAYS: u64 = 20;
/// Where all those would take longer than this, fewer will do.
const LONGEST_MEASURING: Duration = Duration::from_secs(30);
const SLOW_REPLAYS: u64 = 5;
/// How often a control must come out the same way before it is believed.
const CONTROLS: usize = 3;

pub struct Examiner<'a> {
    pub runner: &'a mut Runner,
    pub baseline: &'a Baseline,
    /// Shrinking and measuring end then. Whether there is a fault at all is always settled.
    deadline: Instant,
    pub chart: Chart,
    /// How many trials may run side by side while it looks for a cause.
    pub width: usize,
}

impl<'a> Examiner<'a> {
    pub fn new(
        runner: &'a mut Runner,
        baseline: &'a Baseline,
        chart: Chart,
        deadline: Instant,
    ) -> Self {
        Self {
            runner,
            baseline,
            deadline,
            chart,
            width: 1,
        }
    }

    pub fn examine(&mut self, lead: Lead) -> Result<Ruling> {
        if lead.was_forked && self.forking_breaks_it()? {
            return Ok(Ruling::ForkingBreaksIt);
        }
        let first = &lead.example;
        let Some(example) = self.repeat(first, &first.schedule, Manner::AsScheduled, CONTROLS)?
        else {
            return self.rule_on_unrepeated(&lead);
        };
        // A command's trial has many holds, and a control means something only for those that matter.
        let is_of_command = example.schedule.is_of_command();
        if !is_of_command && let Some(note) = self.dismissal(&example, lead.reads_own_code)? {
            return Ok(Ruling::Dismissed(note));
        }
        let mut smallest = self.shrink_fully(example.clone())?;
        if (is_of_command || smallest.schedule != example.schedule)
            && let Some(note) = self.dismissal(&smallest, lead.reads_own_code)?
        {
            return Ok(Ruling::Dismissed(note));
        }
        if !smallest.is_forced() {
            return Ok(Ruling::Repeated(smallest));
        }
        log::debug!("looking for the cause");
        if smallest.schedule.holds().is_empty() {
            smallest = self.with_a_hold(smallest)?;
        }
        self.learn_variables(&smallest)?;
        if smallest.is_overlap_in_command() {
            return Ok(Ruling::Repeated(self.measure(smallest)?));
        }
        let mut explained = self.find_cause(&smallest)?;
        smallest.cause = explained.cause.clone();
        if smallest.schedule.moves_variables() {
            // How far a walk of the list gets depends on the variables, so the holds stay at its start.
            explained = smallest.clone();
        }
        let has_moved = explained.schedule != smallest.schedule;
        let mut best = self.measure(explained)?;
        let is_edge_steady = best.is_steady();
        if has_moved && !best.is_reliable() {
            // The very edge of a window may be the less steady place.
            let unmoved = self.measure(smallest)?;
            best = if unmoved.quality() > best.quality() {
                unmoved
            } else {
                best
            };
        }
        let is_sure = is_edge_steady || best.is_steady() && best.outcome.has_overtaking();
        if is_of_command && !is_sure {
            // Its failures may be luck, and then so are the edges of its window.
            best.cause = None;
        }
        if best.is_reliable() || example.schedule.turns.is_none() || is_of_command {
            return Ok(Ruling::Repeated(best));
        }
        // Shrinking may have gone too far, or a thread's turn may have been cut short.
        let mut patient = example;
        patient.cause = best.cause.clone();
        if let Some(turns) = &mut patient.schedule.turns {
            turns.patience *= 4;
        }
        let patient = self.measure(patient)?;
        let is_better = patient.quality() > best.quality() && !self.only_overruns(&best)?;
        Ok(Ruling::Repeated(if is_better { patient } else { best }))
    }

    /// Why a failure that comes back is of our own making, if it is.
    pub fn dismissal(&mut self, example: &Example, reads_own_code: bool) -> Result<Option<Note>> {
        // Where a library has threads of its own, even the stop at a breakpoint can expose a race.
        let is_timing_ruled_out = !example.outcome.has_helpers || reads_own_code;
        if is_timing_ruled_out && self.breakpoints_cause(example)? {
            let summary = example.finding.summary.clone();
            return Ok(Some(Note::BreakpointsChangeBehaviour { summary }));
        }
        Ok(self.only_overruns(example)?.then(|| overrun(example)))
    }

    fn rule_on_unrepeated(&mut self, lead: &Lead) -> Result<Ruling> {
        let example = &lead.example;
        if let Some(survey) = &lead.survey {
            let again = self.runner.run(Job {
                survey: Some(survey),
                stall: example.outcome.stall_rules_after(),
                ..Job::new(&example.schedule)
            })?;
            // Beside other runs of a command, it may as well have met their lock file.
            let may_have_collided = example.schedule.is_of_command() && !lead.was_alone;
            let may_be_too_slow = example.outcome.fate.may_be_giving_up() && !may_have_collided;
            if !again.findings.is_empty() || may_be_too_slow {
                return Ok(Ruling::Dismissed(Note::SurveyChangesBehaviour {
                    summary: example.finding.summary.clone(),
                }));
            }
        }
        if lead.was_alone && example.may_be_overrun() {
            return Ok(Ruling::Dismissed(overrun(example)));
        }
        Ok(Ruling::NotRepeated)
    }

    /// Whether the baseline fails in a forked trial, when it passed in a new process.
    fn forking_breaks_it(&mut self) -> Result<bool> {
        // Twice, because the first fork may leave something behind for the second.
        for _ in 0..2 {
            let job = Job {
                fresh: false,
                ..Job::new(&self.baseline.schedule)
            };
            if !self.runner.run(job)?.findings.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether it fails with the breakpoints alone, as code that reads itself does, and not without.
    fn breakpoints_cause(&mut self, known: &Example) -> Result<bool> {
        if known.schedule.holds().is_empty() || known.outcome.is_refused_overlap(&known.finding) {
            return Ok(false);
        }
        for _ in 0..CONTROLS {
            if self
                .repeat(known, &known.schedule, Manner::Sham, 1)?
                .is_none()
            {
                return Ok(false);
            }
        }
        let unheld = known.schedule.without_holds();
        Ok(self
            .repeat(known, &unheld, Manner::AsScheduled, CONTROLS)?
            .is_none())
    }

    /// A race needs the threads in some order. If it also needs one kept back for longer than the
    /// others take over their calls, it is a time limit that we have overrun.
    fn only_overruns(&mut self, known: &Example) -> Result<bool> {
        if !known.may_be_overrun() {
            return Ok(false);
        }
        let (mut failed, mut passed) = (0, 0);
        while failed < CONTROLS && passed < CONTROLS {
            match self.repeat(known, &known.schedule, Manner::Brisk, 1)? {
                Some(_) => failed += 1,
                None => passed += 1,
            }
        }
        log::debug!("with brisk holds, {failed} trials fail and {passed} pass");
        if passed == CONTROLS || !known.schedule.is_of_command() {
            return Ok(passed == CONTROLS);
        }
        Ok(self.delay_alone_will_do(known)? || self.any_delay_will_do(known)?)
    }

    /// Whether a command also fails when nobody overtakes, as one does that times itself.
    fn delay_alone_will_do(&mut self, known: &Example) -> Result<bool> {
        let catches = known.outcome.holds.iter().filter_map(HoldOutcome::catch);
        let lengths = catches.map(|catch| catch.released.unwrap_or(known.outcome.ended) - catch.at);
        let Some(longest) = lengths.max() else {
            return Ok(false);
        };
        let manner = Manner::Alone(Duration::from_nanos(longest));
        for _ in 0..2 {
            if self.repeat(known, &known.schedule, manner, 1)?.is_none() {
                return Ok(false);
            }
        }
        log::debug!("it fails with nobody overtaking");
        Ok(true)
    }

    pub(super) fn run(
        &mut self,
        known: &Example,
        schedule: &Schedule,
        manner: Manner,
    ) -> Result<Outcome> {
        self.runner.run(Job {
            manner,
            stall: known.outcome.stall_rules_after(),
            ..Job::new(schedule)
        })
    }

    /// The first of some tries in which the known fault comes back.
    fn repeat(
        &mut self,
        known: &Example,
        schedule: &Schedule,
        manner: Manner,
        tries: usize,
    ) -> Result<Option<Example>> {
        for _ in 0..tries {
            if let Some(again) = known.again_in(schedule, self.run(known, schedule, manner)?) {
                return Ok(Some(again));
            }
        }
        Ok(None)
    }

    pub(super) fn is_late(&self) -> bool {
        Instant::now() > self.deadline || interrupt::requested()
    }

    fn shrink_fully(&mut self, mut smallest: Example) -> Result<Example> {
        for _ in 0..CONTROLS {
            while let Some(smaller) = self.shrink(&smallest)? {
                smallest = smaller;
            }
            // Holds that only shared a run are seldom needed together. A trial passed by chance.
            if !smallest
                .schedule
                .holds()
                .iter()
                .any(|hold| hold.independent)
            {
                break;
            }
        }
        Ok(smallest)
    }

    fn shrink(&mut self, known: &Example) -> Result<Option<Example>> {
        // It may come by luck so often that it would seem to need no hold.
        if known.is_overlap_in_command() && known.schedule.holds().len() == 1 {
            return Ok(None);
        }
        let profile = &self.baseline.profile;
        let simpler = if known.schedule.is_of_command() {
            shrink::with_fewer_holds(&known.schedule, &known.outcome.holds)
        } else {
            shrink::simpler(profile, &known.schedule, self.runner.traced)
        };
        for schedule in simpler {
            if self.is_late() {
                break;
            }
            if self
                .repeat(known, &schedule, Manner::AsScheduled, 1)?
                .is_none()
            {
                continue;
            }
            // With calls taken away, it may fail for want of them.
            if schedule.lanes != known.schedule.lanes && !schedule.holds().is_empty() {
                let unheld = self.run(known, &schedule.without_holds(), Manner::AsScheduled)?;
                if !unheld.findings.is_empty() {
                    continue;
                }
            }
            if let Some(smaller) = self.repeat(known, &schedule, Manner::AsScheduled, 1)? {
                return Ok(Some(smaller));
            }
        }
        Ok(None)
    }

    /// A cause is found by moving a hold, so a command gets one in place of a wait at an entrance.
    fn with_a_hold(&mut self, known: Example) -> Result<Example> {
        for schedule in shrink::with_a_wait_as_hold(&known.schedule) {
            if self.is_late() {
                break;
            }
            if let Some(held) = self.repeat(&known, &schedule, Manner::AsScheduled, 1)?
                && held.outcome.has_overtaking()
            {
                return Ok(held);
            }
        }
        Ok(known)
    }

    /// Gives up early on a schedule that plainly does not force the fault.
    fn measure(&mut self, known: Example) -> Result<Example> {
        let (started, deadline) = (Instant::now(), self.deadline);
        let is_done = |rate: Rate| {
            let is_slow = rate.trials >= SLOW_REPLAYS && started.elapsed() > LONGEST_MEASURING;
            rate.trials >= REPLAYS
                || rate.trials - rate.failed > 2
                || is_slow
                || Instant::now() > deadline
        };
        replay(self.runner, known, &|_| interrupt::requested(), is_done)
    }
}

fn overrun(example: &Example) -> Note {
    Note::TimeLimitOverrun {
        summary: example.finding.summary.clone(),
    }
}

/// Measures a schedule that no hold improved on. Even after Ctrl-C it gets a moment, so that
/// what was found can be offered for replay.
pub fn measure_luck(runner: &mut Runner, known: &Example) -> Result<Example> {
    let started = Instant::now();
    let is_late = || started.elapsed().as_secs() >= if interrupt::requested() { 1 } else { 3 };
    let is_done = |rate: Rate| rate.trials >= REPLAYS && rate.failed > 0 || is_late();
    replay(
        runner,
        known.clone(),
        &|_| interrupt::requested() && is_late(),
        is_done,
    )
}

/// A command's luck differs with tracing, so its replays run in the way that fails more often.
/// What is shown is a traced run if there is one, since that has stacks.
pub fn measure_luck_both_ways(runner: &mut Runner, known: &Example) -> Result<Example> {
    let has_two_ways = runner.traced
        && known.schedule.is_free_command()
        && !known.outcome.has_children
        && !known.finding.kind.is_of_registration();
    if !has_two_ways {
        return measure_luck(runner, known);
    }
    let mut measure = |untraced: bool| {
        let schedule = Schedule::free(untraced);
        let known = known.clone();
        measure_luck(runner, &Example { schedule, ..known })
    };
    let traced = measure(false)?;
    if traced.is_steady() {
        return Ok(traced);
    }
    let untraced = measure(true)?;
    if untraced.quality() <= traced.quality() {
        return Ok(traced);
    }
    Ok(Example {
        schedule: untraced.schedule,
        rate: untraced.rate,
        ..traced
    })
}

/// Whether a crash that never comes alone comes again when `jobs` trials run side by side.
pub fn recurs_in_company(baseline: &Baseline, known: &Example, jobs: usize) -> Result<bool> {
    const LONGEST: Duration = Duration::from_secs(2);
    const MOST_RUNS: usize = 200;
    let started = Instant::now();
    let run = |runner: &mut Runner, &index: &usize| {
        if index >= 2 * jobs && started.elapsed() > LONGEST {
            return Ok(false);
        }
        let findings = runner.run(Job::new(&known.schedule))?.findings;
        Ok(findings.iter().any(|finding| finding.kind == Kind::Crash))
    };
    let runs: Vec<usize> = (0..MOST_RUNS.max(2 * jobs)).collect();
    Ok(workers::map(&runs, jobs, || baseline.runner(), run)?.contains(&true))
}

fn replay(
    runner: &mut Runner,
    mut known: Example,
    cut_off: &dyn Fn(Duration) -> bool,
    is_done: impl Fn(Rate) -> bool,
) -> Result<Example> {
    let mut rate = Rate::new(0, 0);
    while rate.trials == 0 || !is_done(rate) {
        let outcome = runner.run(Job {
            cut_off,
            stall: known.outcome.stall_rules_after(),
            ..Job::new(&known.schedule)
        })?;
        if outcome.fate == Fate::CutOff {
            break;
        }
        let again = known.again_in(&known.schedule, outcome);
        rate = Rate::new(rate.failed + u64::from(again.is_some()), rate.trials + 1);
        known = again.unwrap_or(known);
    }
    known.rate = (rate.trials > 0).then_some(rate);
    Ok(known)
}

impl Example {
    /// The same fault in another trial. Which threads get stuck, where a damaged heap gives way, and
    /// which runtime loses the race to register can vary from run to run, so there the kind is enough.
    pub(super) fn again_in(&self, schedule: &Schedule, outcome: Outcome) -> Option<Self> {
        let kind = self.finding.kind;
        let may_vary = kind == Kind::Hang
            || kind == Kind::Crash && *schedule == self.schedule
            || self.is_overlap_in_command();
        let alike = outcome
            .findings
            .iter()
            .find(|other| may_vary && other.kind == kind);
        Some(Self {
            finding: outcome.finding(&self.finding.id).or(alike)?.clone(),
            schedule: schedule.clone(),
            outcome: Arc::new(outcome),
            rate: None,
            cause: self.cause.clone(),
        })
    }

    /// Such a fault has its exact cause already, and one hold anywhere in the registration forces it.
    fn is_overlap_in_command(&self) -> bool {
        self.schedule.is_of_command() && self.outcome.is_refused_overlap(&self.finding)
    }

    fn may_be_overrun(&self) -> bool {
        // Two registrations that only a sleep keeps apart will overlap on some machine.
        let is_overlap = self.outcome.is_refused_overlap(&self.finding);
        self.outcome.let_time_pass && self.outcome.fate.may_be_giving_up() && !is_overlap
    }
}
