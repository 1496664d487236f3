//! `regtest replay`: run the schedule that a hunt saved, fitted to this build and this machine.

mod tally;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::Pid;

use crate::embedded::Embedded;
use crate::environment::variable;
use crate::hunt::{self, Settings, Strategy};
use crate::note::Note;
use crate::replay::{Fit, Moved};
use crate::report::{Details, Report};
use crate::scenario::{Replay, Scenario, Schedule, Subject};
use crate::supervise::{Job, Outcome, Runner};
use crate::tracee::tracing_refused;
use crate::workers::Shard;
use crate::{cli, explain, interrupt};
use tally::{ReplayTally, check_build, has_missed_all_holds, stall_rules, trials_needed};

/// How to run a replay file.
pub struct ReplaySettings<'a> {
    pub file: &'a Path,
    pub aim: &'a cli::Aim,
    pub trials: Option<u64>,
    pub stop: bool,
    /// Record which libraries load, even where the fault does not call for it.
    pub watches_loads: bool,
}

pub struct Replayed {
    pub report: Report,
    /// As it ran: with the libraries that were given, and the holds where they are in those.
    pub scenario: Scenario,
    /// The trial that the report shows.
    pub outcome: Outcome,
}

pub fn run(options: &ReplaySettings) -> Result<Replayed> {
    let name = options.file.display();
    let mut scenario = Scenario::read(options.file)?;
    let mut replay = scenario.replay.take().with_context(|| {
        format!("{name} is a scenario with no schedule; run it with --scenario, or hunt in it")
    })?;
    let aimed = options.aim.apply(&mut scenario, replay.schedule.holds())?;
    scenario.validate()?;
    cli::check_files(&scenario).context(
        "a file of the replay is not usable here (--lib NAME=PATH points a library elsewhere)",
    )?;
    if let Some(why) = tracing_refused().filter(|_| replay.schedule.turns.is_some() || options.stop)
    {
        bail!("this replay needs ptrace, but {why}");
    }

    // Only a traced process can be left stopped.
    let is_traced_to_stop = options.stop && std::mem::take(&mut replay.schedule.untraced);
    let mut runner = Runner::new(&scenario)?;
    runner.traced &= !replay.schedule.untraced;
    let mut notes = aimed.notes.clone();
    let mut first = None;
    if crate::replay::has_anchors(&replay.schedule) {
        first = fit_to_build(&mut replay, &mut runner, options, &mut notes)?;
    } else if let Some(schedule) = schedule_for_our_stand_ins(&scenario, &replay, &mut runner)? {
        replay.schedule = schedule;
        notes.push(Note::StandInsRebuilt);
    }
    // A call test sees its own registrations, so it need not run otherwise than it did in the hunt.
    runner.watches_hand_overs = options.watches_loads
        || scenario.subject() != Subject::CallTest
        || replay.kind.is_of_registration();
    let has_moved = notes
        .iter()
        .any(|note| matches!(note, Note::HoldsFoundAgain { .. }));
    let mut tally = ReplayTally::new(&replay, has_moved);
    if let Some(outcome) = first {
        tally.add(outcome)?;
    }
    let wanted = options.trials.unwrap_or_else(|| trials_needed(&replay));
    let is_unset = |name: &&String| variable(name).is_none() && !scenario.env.contains_key(*name);
    let unset_secrets: Vec<String> = replay.withheld.iter().filter(is_unset).cloned().collect();
    if !unset_secrets.is_empty() {
        notes.push(Note::SecretsUnset {
            names: unset_secrets.clone(),
        });
    }
    // The hunt that found the holds has seen the command run under tracing, with its preloads.
    let is_unheld = replay.schedule.turns.is_none();
    if scenario.subject() != Subject::CallTest && is_unheld && !options.stop {
        let calibration = runner.calibrate(None)?;
        notes.extend(calibration.note);
        let mut runs = calibration.runs;
        if runs.iter().all(|run| run.findings.is_empty()) {
            runs.extend(runner.check_command_loads(&mut notes)?);
        }
        // A failure in any run counts, so those come first.
        runs.sort_by_key(|run| run.findings.is_empty());
        for run in runs.into_iter().take(wanted as usize) {
            tally.add(run)?;
        }
    }
    ensure!(
        runner.traced
            || scenario.subject() == Subject::CallTest
            || !replay.kind.is_of_registration(),
        "a {} in a command shows only under ptrace, which cannot be used here",
        replay.kind
    );
    tally.run(&mut runner, wanted, options)?;
    let (mut report, outcome) = tally.report(&scenario, options)?;
    aimed.check_loads(&Vec::from_iter(outcome.record.history.modules()))?;
    if !report.findings.is_empty() && has_missed_all_holds(&replay.schedule, &outcome) {
        if let Some(note) = aimed.callers_variable() {
            bail!(
                "the run failed before any thread came to a hold ({}), perhaps because {note}",
                report.findings[0].summary
            );
        }
        let folder = scenario.directory.clone();
        notes.push(Note::FailedBeforeHolds { folder });
    }
    ensure!(
        !report.findings.is_empty() || unset_secrets.is_empty(),
        "the fault did not come back, but that says nothing: {}",
        Note::SecretsUnset {
            names: unset_secrets
        }
    );
    ensure!(
        !report.findings.is_empty() || !is_traced_to_stop,
        "the fault did not come back, but that says nothing: it was recorded untraced, \
         and --stop traces the command"
    );
    if let Some(finding) = report.findings.first_mut().filter(|_| !options.stop)
        && explain::is_worth_watching(&outcome, finding)
    {
        notes.extend(explain::by_watching(
            &scenario,
            &replay.schedule,
            outcome.stall_rules_after(),
            finding,
        )?);
    }
    report.notes.extend(notes);
    scenario.replay = Some(replay);
    Ok(Replayed {
        report,
        scenario,
        outcome,
    })
}

/// Runs a trial to learn which builds load, and moves the holds if those are others. Gives the
/// trial, unless it has passed without running the schedule.
fn fit_to_build(
    replay: &mut Replay,
    runner: &mut Runner,
    options: &ReplaySettings,
    notes: &mut Vec<Note>,
) -> Result<Option<Outcome>> {
    let outcome = runner.run(Job {
        stop_at: options.stop.then_some(replay.kind),
        stall: stall_rules(replay),
        ..Job::new(&replay.schedule)
    })?;
    let has_failed = !outcome.findings.is_empty();
    match crate::replay::fit(&replay.schedule, &outcome) {
        Fit::AsItIs => return Ok(Some(outcome)),
        Fit::Moved(choices) => {
            let run = |schedule: &Schedule| {
                runner.run(Job {
                    stall: stall_rules(replay),
                    ..Job::new(schedule)
                })
            };
            let Moved { schedule, holds } = crate::replay::choose(choices, replay.kind, run)?;
            replay.schedule = schedule;
            notes.push(Note::HoldsFoundAgain { holds });
        }
        Fit::Gone(_) if has_failed => {}
        Fit::Gone(place) => bail!(
            "that place is gone: a hold was at {place}, and this build has nothing that is surely \
             the same. That does not show that the fault is fixed; hunt again, with this file as --scenario"
        ),
    }
    // It did not run as scheduled, but a failure in any run counts.
    Ok(has_failed.then_some(outcome))
}

/// The stand-ins' addresses change with each build of regtest. Their faults do not, so the holds of
/// a file that another build wrote are found again.
fn schedule_for_our_stand_ins(
    scenario: &Scenario,
    replay: &Replay,
    runner: &mut Runner,
) -> Result<Option<Schedule>> {
    const LONGEST: Duration = Duration::from_secs(60);
    let holds = replay.schedule.holds();
    let is_all_builtin = scenario.libraries.iter().all(|library| library.builtin);
    if !is_all_builtin || !holds.iter().any(|hold| Embedded::is_stand_in(&hold.file)) {
        return Ok(None);
    }
    let outcome = runner.run(Job::new(&replay.schedule))?;
    if check_build(replay, &outcome).is_ok() {
        return Ok(None);
    }
    // Most such files have one fault, which is soon found.
    for keep_going in [false, true] {
        let settings = Settings {
            time: Some(LONGEST),
            trials: None,
            is_strict: false,
            seed: 1,
            jobs: 1,
            strategies: vec![Strategy::Hold],
            keep_going,
            until_complete: true,
            shard: Shard::WHOLE,
            choice: Default::default(),
            known: Default::default(),
            earlier_holds: Vec::new(),
            state: None,
        };
        let (_, hunted) = hunt::hunt(scenario, &settings, |_| {})?;
        let mut examples = hunted.faults.into_iter().map(|fault| fault.example);
        if let Some(same) = examples.find(|example| example.finding.kind == replay.kind) {
            return Ok(Some(same.schedule));
        }
    }
    Ok(None)
}

/// Keeps a stopped process alive until Ctrl-C, or until a debugger has ended it.
pub fn wait_for_debugger(report: &Report) {
    let Details::Replay {
        stopped_pid: Some(pid),
        ..
    } = report.details
    else {
        return;
    };
    let is_alive = || {
        procfs::process::Process::new(pid)
            .and_then(|process| process.stat())
            .is_ok_and(|stat| stat.state != 'Z')
    };
    while !interrupt::requested() && is_alive() {
        std::thread::sleep(Duration::from_millis(50));
    }
    let pid = Pid::from_raw(pid);
    if nix::sys::signal::kill(pid, nix::sys::signal::Signal::SIGKILL).is_ok() {
        let _ = nix::sys::wait::waitpid(pid, Some(nix::sys::wait::WaitPidFlag::WNOHANG));
    }
}
