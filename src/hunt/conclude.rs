//! Turns what the board has collected into the faults to report, the coverage and the notes.

use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use itertools::Itertools;

use super::board::Board;
use super::cause::Cause;
use super::examine::Examiner;
use super::hold::{Chart, Planner};
use super::ledger::{Entry, Standing};
use super::overlap::{self, Provoked};
use super::{Baseline, Fault, Settings, Strategy, examine};
use crate::finding::{Kind, Rate, Seen};
use crate::interrupt;
use crate::note::{Note, TrialNote};
use crate::report::Coverage;
use crate::scenario::Subject;

pub struct Conclusion {
    /// Those that replay best come first.
    pub faults: Vec<Fault>,
    pub coverage: Coverage,
    pub notes: Vec<Note>,
}

pub fn conclude(mut board: Board, baseline: &Baseline, settings: &Settings) -> Result<Conclusion> {
    let mut coverage = coverage(&board, baseline, settings);
    // A hold that only brought about a failure of our own making has tested nothing.
    let is_artefact = |note: &Note| matches!(note, Note::BreakpointsChangeBehaviour { .. });
    coverage.complete &= !board.ledger.dismissals.values().any(is_artefact);
    let mut notes = baseline.notes.clone();
    let entries = std::mem::take(&mut board.ledger.entries);
    let mut faults = Vec::new();
    for entry in choose(entries, baseline, settings, &mut notes)? {
        let rates = entry.seen.iter().map(|(&strategy, &count)| {
            let trials = strategy.map_or(1, |strategy| board.accounts[&strategy].finished);
            Seen {
                strategy: strategy.map_or("one-thread".into(), |strategy| name(strategy, baseline)),
                rate: Rate::new(count, trials),
                is_of_failing_orders: false,
            }
        });
        if entry.best.schedule.untraced {
            let id = entry.best.id();
            notes.push(Note::TracingHides { id });
        }
        faults.push(Fault {
            rates: rates.collect(),
            example: entry.best,
        });
    }
    for (id, note) in std::mem::take(&mut board.ledger.dismissals) {
        // What a survey brought about by accident, a hold may have forced properly.
        let is_superseded = faults.iter().any(|fault| fault.example.finding.id == id);
        if !is_superseded {
            notes.push(note);
        }
    }
    if let Some(hang) = faults
        .iter()
        .find(|fault| fault.example.outcome.fate.is_timeout())
    {
        notes.push(Note::HangShortened {
            stall: hang.example.outcome.suspicious_stall(),
        });
    }
    let mut has_overlapped = board.has_overlapped;
    if faults.is_empty() && !has_overlapped {
        match overlap::provoke(baseline, settings)? {
            Provoked::Nothing => {}
            Provoked::Overlap => has_overlapped = true,
            Provoked::Fault(fault) => faults.push(*fault),
        }
    }
    if has_overlapped {
        notes.push(TrialNote::RegistrationsOverlapped.into());
    }
    if let Some(planner) = board.planner.as_ref().filter(|_| faults.is_empty()) {
        notes.extend(planner.notes()?);
    }
    let is_race = baseline.profile.scenario.subject() == Subject::Race;
    if is_race && !board.may_fork && !baseline.needs_watching {
        notes.push(Note::ForkBreaksLibraries);
    }
    Ok(Conclusion {
        faults,
        coverage,
        notes,
    })
}

/// Settles the doubtful entries, and measures those that no schedule forces.
fn choose(
    entries: Vec<Entry>,
    baseline: &Baseline,
    settings: &Settings,
    notes: &mut Vec<Note>,
) -> Result<Vec<Entry>> {
    let (mut faults, mut doubts): (Vec<Entry>, Vec<Entry>) = entries
        .into_iter()
        .partition(|entry| entry.standing == Standing::Fault);
    if !settings.keep_going {
        // Later faults were kept only in case the first would not replay.
        if faults.first().is_some_and(|first| first.best.is_reliable()) {
            faults.truncate(1);
        }
        faults.sort_by(|a, b| b.best.quality().total_cmp(&a.best.quality()));
        faults = faults
            .into_iter()
            .unique_by(|entry| entry.best.finding.kind)
            .collect();
        doubts.truncate(usize::from(faults.is_empty()));
    }
    let mut runner = baseline.runner()?;
    let deadline = Instant::now() + settings.extra_time;
    let mut examiner = Examiner::new(&mut runner, baseline, Chart::default(), deadline);
    let mut measured = Vec::new();
    for mut entry in faults {
        if entry.best.is_confirmed() || measure(&mut examiner, &mut entry, notes)? {
            measured.push(entry);
        }
    }
    let mut faults = measured;
    for mut entry in doubts {
        let summary = entry.best.finding.summary.clone();
        if entry.standing == Standing::Unexamined {
            // Only Ctrl-C leaves one, and the failure may be of our own making.
            notes.push(Note::Unexamined { summary });
            continue;
        }
        if !measure(&mut examiner, &mut entry, notes)? {
            continue;
        }
        // A crash that comes neither alone nor in company is rare, and no collision.
        let is_rare_crash = entry.best.finding.kind == Kind::Crash
            && !entry.best.is_confirmed()
            && !interrupt::requested()
            && !examine::recurs_in_company(baseline, &entry.best, settings.jobs)?;
        if entry.best.is_confirmed() || is_rare_crash {
            faults.push(entry);
        } else {
            notes.push(Note::TrialsCollide { summary });
        }
    }
    let mut faults: Vec<Entry> = (faults.into_iter())
        .filter_map(|entry| unless_tracing_interrupts(entry, baseline, notes).transpose())
        .try_collect()?;
    faults.sort_by(|a, b| b.best.quality().total_cmp(&a.best.quality()));
    Ok(one_of_each(faults, notes))
}

/// Measuring may have shown two entries to be one fault, as may a cause that they share.
fn one_of_each(faults: Vec<Entry>, notes: &mut Vec<Note>) -> Vec<Entry> {
    let mut distinct: Vec<Entry> = Vec::new();
    for entry in faults {
        let id = entry.best.id();
        let kind = entry.best.finding.kind;
        // With no stack, nothing tells it from another crash or hang.
        let is_faceless =
            !entry.best.outcome.was_traced && matches!(kind, Kind::Crash | Kind::Hang);
        if is_faceless && distinct.iter().any(|kept| kept.best.finding.kind == kind) {
            continue;
        }
        let Some(kept) = distinct.iter().find(|kept| kept.best.id() == id) else {
            distinct.push(entry);
            continue;
        };
        if kept.best.finding.id != entry.best.finding.id
            && let Some(Cause { text: cause, .. }) = entry.best.cause
        {
            notes.push(Note::AnotherVictim { id, cause });
        }
    }
    distinct
}

/// A command that gives up now and then, after a signal that only tracing let through, must do so
/// untraced too.
fn unless_tracing_interrupts(
    entry: Entry,
    baseline: &Baseline,
    notes: &mut Vec<Note>,
) -> Result<Option<Entry>> {
    let best = &entry.best;
    let is_suspect = best.schedule.is_of_command()
        && !best.finding.kind.is_of_registration()
        && best.outcome.met_ignored_signal
        && best.outcome.fate.may_be_giving_up()
        && !best.is_steady();
    if !is_suspect {
        return Ok(Some(entry));
    }
    let (mut runner, mut unheld) = (baseline.runner()?, best.clone());
    runner.traced = false;
    unheld.schedule = best.schedule.without_holds();
    if examine::measure_luck(&mut runner, &unheld)?.is_confirmed() {
        return Ok(Some(entry));
    }
    let summary = entry.best.finding.summary;
    notes.push(Note::TracingInterrupts { summary });
    Ok(None)
}

/// Gives the entry its rate. False if it turns out to be of our own making.
fn measure(examiner: &mut Examiner, entry: &mut Entry, notes: &mut Vec<Note>) -> Result<bool> {
    entry.best = examine::measure_luck_both_ways(examiner.runner, &entry.best)?;
    examiner.learn_variables(&entry.best)?;
    // A schedule that did not come back when it was examined has been through no control.
    if entry.best.is_confirmed()
        && !interrupt::requested()
        && let Some(note) = examiner.dismissal(&entry.best, false)?
    {
        notes.push(note);
        return Ok(false);
    }
    Ok(true)
}

fn name(strategy: Strategy, baseline: &Baseline) -> String {
    let is_race = baseline.profile.scenario.subject() == Subject::Race;
    match strategy.to_possible_value() {
        Some(value) if is_race || strategy == Strategy::Hold => value.get_name().into(),
        _ => "repeated".into(),
    }
}

fn coverage(board: &Board, baseline: &Baseline, settings: &Settings) -> Coverage {
    let ran = board
        .accounts
        .iter()
        .filter(|(_, account)| account.finished > 0);
    let planner = board
        .planner
        .as_deref()
        .filter(|_| board.accounts.contains_key(&Strategy::Hold));
    let has_all_orders = !baseline
        .notes
        .iter()
        .any(|note| matches!(note, Note::OrdersUntried { .. }));
    Coverage {
        trials: ran
            .map(|(&strategy, account)| (name(strategy, baseline), account.finished))
            .collect(),
        seconds: baseline.started.elapsed().as_secs_f64(),
        seed: settings.seed,
        holds: planner.map(Planner::holds),
        complete: has_all_orders && planner.is_some_and(Planner::is_complete),
        libraries: planner.map(Planner::libraries).unwrap_or_default(),
        time_left: planner
            .and_then(Planner::time_left)
            .map(|time| time / board.jobs as u32),
        dropped_orders: baseline.dropped.clone(),
    }
}
