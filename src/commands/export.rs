//! `regtest export`: a bug report from a replay file, with a C file that needs no regtest.

use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::replay::{self, Replayed};
use crate::elf::{self, Purpose, file_name};
use crate::finding::{Finding, Rate};
use crate::report::{BugReport, CommandName, Details, Export, Report};
use crate::scenario::{Expect, Replay, Scenario};
use crate::startup::{Happening, table_title};
use crate::supervise::{Job, Outcome, Runner};
use crate::{checks, cli, export};

const REPORT: &str = "report.md";
const REPLAY: &str = "replay.toml";

pub fn run(options: &cli::ExportOptions) -> Result<Report> {
    let folder = std::path::absolute(&options.out)?;
    std::fs::create_dir_all(&folder)
        .with_context(|| format!("cannot create {}; choose another --out", folder.display()))?;
    let Replayed {
        mut report,
        scenario,
        outcome,
    } = replay::run(&replay::ReplaySettings {
        file: &options.file,
        aim: &options.aim,
        trials: Some(options.trials),
        stop: false,
        watches_loads: true,
    })?;
    let (finding, replay_rate) = recorded_fault(&mut report)?;
    let replay = scenario
        .replay
        .as_ref()
        .context("the replay has no schedule")?;
    let mut export = Export {
        files: vec![folder.join(REPORT), folder.join(REPLAY)],
        replay_rate,
        reproducer_rate: None,
        reproducer_missing: None,
    };
    scenario.write(&folder.join(REPLAY))?;

    let reproducer = export::reproducer(&with_serial_results(&scenario, replay)?, replay, &outcome);
    match &reproducer {
        Ok(reproducer) => {
            for (name, text) in &reproducer.files {
                write(&folder.join(name), text)?;
                export.files.push(folder.join(name));
            }
            match export::measure(reproducer, &folder, options.trials) {
                Ok(rate) => export.reproducer_rate = Some(rate),
                Err(error) => {
                    export.reproducer_missing = Some(format!("The C file has no rate: {error:#}."))
                }
            }
        }
        Err(error) => export.reproducer_missing = Some(format!("There is no C file: {error:#}.")),
    }
    let bug_report = BugReport {
        finding: &finding,
        libraries: libraries(replay, &outcome, &finding),
        machine: export::machine(),
        export: &export,
        versions: versions(&outcome),
        commands: reproducer
            .ok()
            .map(|found| found.build.into_iter().chain([found.run]).join(" && ")),
    };
    write(&folder.join(REPORT), &bug_report.to_markdown(REPLAY))?;

    report.command = CommandName::Export;
    report.headline = format!("export of {}", file_name(&options.file));
    report.details = Details::Export(export);
    Ok(report)
}

/// Takes the findings out, since an export that has worked is no failure.
fn recorded_fault(report: &mut Report) -> Result<(Finding, Rate)> {
    let findings = std::mem::take(&mut report.findings);
    let recorded = findings
        .into_iter()
        .find_map(|finding| Some((finding.replay_rate?, finding)));
    let (rate, finding) =
        recorded.context("the recorded fault does not come back, so there is nothing to report")?;
    Ok((finding, rate))
}

/// With what the checks that expect `serial` are to give.
fn with_serial_results(scenario: &Scenario, replay: &Replay) -> Result<Scenario> {
    let mut scenario = scenario.clone();
    if scenario.has_serial_check() {
        let results = Runner::new(&scenario)?.serial_results(&Job::new(&replay.schedule))?;
        for (check, result) in scenario
            .checks
            .iter_mut()
            .zip(results.context("interrupted")?)
        {
            if let Some(result) = result {
                check.expect = Some(Expect::One(result));
            }
        }
    }
    Ok(scenario)
}

/// What each runtime has told rocprofiler-register of itself.
fn versions(outcome: &Outcome) -> Vec<(String, u32)> {
    let versions = outcome
        .record
        .history
        .events()
        .filter_map(|event| match &event.what {
            Happening::Register { name, version, .. }
                if !checks::UNTRACED.contains(&name.as_str()) =>
            {
                Some((table_title(name).into(), (*version)?))
            }
            _ => None,
        });
    versions.unique().collect()
}

/// Those that were called, held or on a stack, and any GPU library.
fn libraries(replay: &Replay, outcome: &Outcome, finding: &Finding) -> Vec<(String, String)> {
    let called = outcome
        .manifest
        .libraries
        .iter()
        .filter_map(|library| library.path.as_ref().ok());
    let called = called.collect_vec();
    let frames = finding.stacks.iter().flat_map(|stack| &stack.frames);
    let on_stacks = frames.map(|frame| &frame.library).collect_vec();
    let mut modules = outcome.record.history.modules().collect_vec();
    modules.retain(|module| {
        !module.is_regtest
            && (called.contains(&&module.label)
                || on_stacks.contains(&&module.name())
                || module.purpose() == Purpose::GpuStack)
    });
    let holds = replay.schedule.holds().iter();
    modules.extend(holds.filter_map(|hold| elf::module_with_build_id(&hold.build_id)));
    let distinct = modules.into_iter().unique();
    distinct
        .map(|module| (module.label.clone(), module.build_id().into()))
        .collect()
}

fn write(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
