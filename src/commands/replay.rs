//! `regtest replay`: run the schedule that a hunt saved, and vary nothing.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use nix::unistd::Pid;

use crate::checks::Fate;
use crate::finding::{Finding, Rate};
use crate::hunt::schedule_in_words;
use crate::note::Note;
use crate::report::{CommandName, Details, Report, counted};
use crate::scenario::{Replay, Scenario};
use crate::supervise::{HoldOutcome, Job, Outcome, Runner, tracing_refused};
use crate::{cli, interrupt};

pub fn run(options: &cli::Replay) -> Result<Report> {
    let name = options.file.display();
    let mut scenario = Scenario::read(&options.file)?;
    let replay = scenario.replay.take().with_context(|| {
        format!("{name} is a scenario with no schedule; run it with --scenario, or hunt in it")
    })?;
    for (library, path) in &options.lib {
        cli::redirect(&mut scenario, library, path)?;
    }
    scenario.validate()?;
    cli::check_files(&scenario).context(
        "a file of the replay is not usable here (--lib NAME=PATH points a library elsewhere)",
    )?;
    if let Some(why) = tracing_refused().filter(|_| replay.schedule.turns.is_some() || options.stop)
    {
        bail!("this replay needs ptrace, which is refused here ({why})");
    }

    let mut runner = Runner::new(&scenario)?;
    let mut notes = Vec::new();
    if scenario.is_command() {
        notes.extend(runner.calibrate(&replay.schedule)?.1);
    }
    let (mut trials, mut reproduced, mut missed_holds) = (0, 0, 0);
    let mut shown: Option<Outcome> = None;
    let recorded = |outcome: &Outcome| {
        outcome
            .findings
            .iter()
            .find(|finding| finding.kind == replay.kind)
            .cloned()
    };
    while trials < options.trials
        && shown
            .as_ref()
            .is_none_or(|outcome| outcome.stopped.is_none())
    {
        let outcome = runner.run(Job {
            stop_at: options.stop.then_some(replay.kind),
            ..Job::new(&replay.schedule)
        })?;
        if outcome.fate == Fate::CutOff {
            break;
        }
        check_build(&replay, &outcome)?;
        trials += 1;
        reproduced += u64::from(recorded(&outcome).is_some());
        missed_holds += u64::from(
            outcome
                .holds
                .iter()
                .any(|hold| !matches!(hold, HoldOutcome::Caught { .. })),
        );
        notes.extend(
            outcome
                .findings
                .first()
                .filter(|_| recorded(&outcome).is_none())
                .map(|other| Note::OtherFault {
                    kind: other.kind,
                    summary: other.summary.clone(),
                }),
        );
        notes = notes.into_iter().unique().take(4).collect();
        if shown.is_none() || recorded(&outcome).is_some() {
            shown = Some(outcome);
        }
    }
    let outcome = shown.context("interrupted before the first trial ended")?;

    let mut report = Report::new(CommandName::Replay, &scenario, &outcome.manifest);
    report.observe(&scenario, &outcome.manifest, &outcome.record);
    report.timeline = outcome.timeline(&replay.schedule);
    (report.trials, report.threads) = (trials, replay.schedule.lanes.len().max(1));
    report.headline = format!(
        "replay of {}{}",
        crate::elf::file_name(&options.file),
        super::circumstances(&scenario)
    );
    report.conclusion = format!(
        "the {} did not come back in {}; it did in {} of {} when recorded",
        replay.kind,
        counted(trials, "trial"),
        replay.reproduced,
        replay.trials
    );
    report
        .findings
        .extend(recorded(&outcome).map(|finding| Finding {
            race: replay.race,
            replay: Some(options.file.clone()),
            replay_rate: Some(Rate::new(reproduced, trials)),
            schedule: schedule_in_words(&replay.schedule, &outcome),
            ..outcome.illustrated(&finding, &replay.schedule)
        }));
    report.notes.extend(notes);
    if missed_holds > 0 {
        report.notes.push(Note::HoldsMissed {
            trials: missed_holds,
        });
    }
    if let Some(pid) = outcome.stopped {
        report.notes.push(Note::LeftStopped { pid: pid.as_raw() });
    } else if options.stop && reproduced > 0 {
        report.notes.push(Note::EndedBeforeStop);
    }
    report.details = Details::Replay {
        reproduced,
        stopped_pid: outcome.stopped.map(Pid::as_raw),
    };
    Ok(report)
}

/// Holds are addresses in one build. Without them a pass would say nothing, least of all "fixed".
fn check_build(replay: &Replay, outcome: &Outcome) -> Result<()> {
    for (hold, outcome) in replay.schedule.holds().iter().zip(&outcome.holds) {
        ensure!(
            !matches!(outcome, HoldOutcome::Missing),
            "the holds no longer apply: they are for {} with build id {}, and no library in the process matches. \
             That does not show that the fault is fixed; hunt again, with this file as --scenario",
            hold.file,
            hold.build_id
        );
    }
    Ok(())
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
