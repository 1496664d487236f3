//! Turns what a search has collected into the faults to report, the excuses, the coverage and the notes.

use anyhow::Result;
use itertools::Itertools;

use super::example::{Cause, Example};
use super::failures::{FailureGroup, FailureStatus};
use super::judge::{Judge, Judgement};
use super::overlap::{self, Provoked};
use super::plan::{Doubt, Obligation, Planner};
use super::search::Search;
use super::settings::Strategy;
use super::strategies::Forking;
use super::trial::Lab;
use crate::finding::{Kind, Rate, Seen, Span};
use crate::interrupt::{self, Interrupted};
use crate::note::{Note, TrialNote};
use crate::report::{Coverage, Excused, FaultRow};

pub struct Fault {
    pub example: Example,
    pub rates: Vec<Seen>,
}

pub struct Conclusion {
    /// Those that replay best come first.
    pub faults: Vec<Fault>,
    /// Those of the baseline that have shown again.
    pub known: Vec<FaultRow>,
    pub excused: Vec<Excused>,
    /// The summary of a failure that only forked copies of a command have had, and that has no excuse.
    pub only_in_copies: Option<String>,
    pub coverage: Coverage,
    pub notes: Vec<Note>,
    /// The timeline of one trial that passed.
    pub sample: Option<Vec<Span>>,
}

pub fn conclude(mut search: Search, lab: &dyn Lab) -> Result<Conclusion> {
    let (first_runs, mut notes) = (search.first_runs, search.first_runs.notes.clone());
    search.strategies.end_search();
    if let Some(planner) = &mut search.strategies.planner {
        let is_known = |failure: &FailureGroup| {
            failure.standing == FailureStatus::Known && failure.excuses.is_empty()
        };
        if search.has_doubtful_failure || search.failures.has_unjudged_lookalike() {
            planner.note_gap(Obligation::Judgement, Doubt::NoTime);
        } else if !search.known.is_empty() && search.failures.all.iter().all(is_known) {
            planner.accept_failures();
        }
    }
    let all = std::mem::take(&mut search.failures.all);
    let mut excused = all
        .iter()
        .flat_map(|failure| failure.excuses.clone())
        .collect_vec();
    let judge = Judge {
        lab,
        first_runs,
        background: search.background,
        allowance: search.allowance(),
        is_strict: search.settings.is_strict,
        may_fork: false,
        call_off: &Default::default(),
        tell: &|_| {},
    };
    let mut measured = Vec::new();
    for mut failure in choose(all, search.settings.keep_going) {
        match settle(&judge, &failure)? {
            Some(Judgement::Excused(excuse)) => excused.push(excuse),
            Some(Judgement::Fault(example)) => {
                failure.standing = if example.is_confirmed() {
                    FailureStatus::Fault
                } else {
                    failure.standing
                };
                failure.best = *example;
                measured.push(failure);
            }
            _ => measured.push(failure),
        }
    }
    let only_in_copies = measured
        .extract_if(.., |failure| failure.is_only_in_copies())
        .last()
        .map(|failure| failure.best.finding.summary);
    if let (Some(planner), Some(_)) = (&mut search.strategies.planner, &only_in_copies) {
        planner.note_gap(Obligation::Confirmation, Doubt::NotRepeated);
    }
    measured.sort_by(|a, b| b.best.quality().total_cmp(&a.best.quality()));
    let distinct = one_of_each(measured, &mut notes).into_iter();
    let mut faults = distinct
        .map(|failure| fault(&search, failure, &mut notes))
        .collect_vec();

    if faults.is_empty() && !search.has_overlapped && !interrupt::requested() {
        match overlap::provoke(first_runs, search.settings)? {
            Provoked::Nothing => {}
            Provoked::Overlap => search.has_overlapped = true,
            Provoked::Fault(example, seen) => faults.push(Fault {
                example: *example,
                rates: vec![seen],
            }),
        }
    }
    if search.has_overlapped {
        notes.push(TrialNote::RegistrationsOverlapped.into());
    }
    if let Some(planner) = search
        .strategies
        .planner
        .as_ref()
        .filter(|_| faults.is_empty())
    {
        notes.extend(planner.notes()?);
    }
    notes.extend(
        search
            .strategies
            .planner
            .iter()
            .flat_map(Planner::notes_on_names),
    );
    if let Some(state) = search.state.take() {
        notes.extend(state.note());
        state.close(faults.is_empty() && search.strategies.has_open_obligations());
    }
    if search.has_doubtful_failure {
        notes.push(Note::MayBeKnown);
    }
    if search.strategies.forking == Forking::Harmful {
        notes.push(Note::ForkBreaksLibraries);
    }
    Ok(Conclusion {
        faults,
        excused,
        only_in_copies,
        coverage: coverage(&search),
        known: search.known,
        notes: notes.into_iter().unique().collect(),
        sample: search.sample,
    })
}

/// What was seen and not excused is a fault, whether or not there was time to judge it.
fn choose(mut all: Vec<FailureGroup>, keep_going: bool) -> Vec<FailureGroup> {
    all.retain(|failure| !failure.is_set_aside());
    if keep_going {
        return all;
    }
    if !all.iter().all(FailureGroup::is_only_in_copies) {
        all.retain(|failure| !failure.is_only_in_copies());
    }
    // Later faults were kept only in case the first would not replay.
    let first = all.first().map(|first| first.best.finding.kind);
    all.sort_by(|a, b| b.best.quality().total_cmp(&a.best.quality()));
    let best = all.first().map(|best| best.best.finding.kind);
    all.retain(|failure| {
        let kind = Some(failure.best.finding.kind);
        kind == best || kind == first && failure.standing == FailureStatus::Fault
    });
    all.into_iter()
        .unique_by(|failure| failure.best.finding.kind)
        .collect()
}

/// `None` if there is nothing more to learn, or no time for it.
fn settle(judge: &Judge, failure: &FailureGroup) -> Result<Option<Judgement>> {
    let best = &failure.best;
    if best.is_forced() && best.is_steady() || interrupt::requested() {
        return Ok(None);
    }
    match judge.settle(best) {
        Err(error) if error.is::<Interrupted>() => Ok(None),
        verdict => verdict.map(Some),
    }
}

/// Measuring may have shown two failures to be one fault, as may a cause that they share.
fn one_of_each(faults: Vec<FailureGroup>, notes: &mut Vec<Note>) -> Vec<FailureGroup> {
    let mut distinct: Vec<FailureGroup> = Vec::new();
    for failure in faults {
        let (id, kind) = (failure.best.id(), failure.best.finding.kind);
        // With no stack, nothing tells it from another crash or hang.
        let has_no_stack =
            !failure.best.outcome.was_traced && matches!(kind, Kind::Crash | Kind::Hang);
        if has_no_stack && distinct.iter().any(|kept| kept.best.finding.kind == kind) {
            continue;
        }
        let Some(kept) = distinct.iter().find(|kept| kept.best.id() == id) else {
            distinct.push(failure);
            continue;
        };
        if kept.best.finding.id != failure.best.finding.id
            && let Some(cause) = failure.best.cause.as_ref().and_then(Cause::text)
        {
            notes.push(Note::AnotherVictim { id, cause });
        }
    }
    distinct
}

fn fault(search: &Search, failure: FailureGroup, notes: &mut Vec<Note>) -> Fault {
    let (strategies, example) = (&search.strategies, failure.best);
    if example.schedule.untraced {
        notes.push(Note::TracingHides { id: example.id() });
    }
    if example.outcome.fate.is_timeout() {
        let stall = example.outcome.suspicious_stall();
        notes.push(Note::HangShortened { stall });
    }
    if failure.standing == FailureStatus::Unjudged {
        notes.push(Note::Unexamined { id: example.id() });
    } else if !example.is_confirmed() {
        notes.push(Note::NotReproduced { id: example.id() });
    }
    let rates = failure.seen.into_iter().map(|(strategy, count)| Seen {
        strategy: strategy.map_or("one-thread".into(), |strategy| strategies.name(strategy)),
        rate: Rate::new(
            count,
            strategy.map_or(1, |strategy| strategies.accounts[&strategy].finished),
        ),
        is_of_failing_orders: false,
    });
    Fault {
        rates: rates.collect(),
        example,
    }
}

fn coverage(search: &Search) -> Coverage {
    let strategies = &search.strategies;
    let ran = strategies
        .accounts
        .iter()
        .filter(|(_, account)| account.finished > 0);
    let mut coverage = Coverage {
        trials: ran
            .map(|(&strategy, account)| (strategies.name(strategy), account.finished))
            .collect(),
        seconds: search.budget.started.elapsed().as_secs_f64(),
        seed: search.settings.seed,
        dropped_orders: search.first_runs.dropped.clone(),
        ..Coverage::default()
    };
    if let Some(planner) = &strategies.planner
        && strategies.accounts.contains_key(&Strategy::Hold)
    {
        planner.describe(&mut coverage);
    }
    coverage
}
