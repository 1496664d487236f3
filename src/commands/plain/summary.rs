//! Builds the report of a plain run from its journal.

use anyhow::{Result, bail};

use super::PlainRun;
use super::ending::PlainEnding;
use crate::checks::{self, Evidence, Fate};
use crate::commands::single;
use crate::elf::file_name;
use crate::finding::{Finding, Kind};
use crate::journal::{Failure, Manifest, Record, Stage};
use crate::note::TrialNote;
use crate::phases::Finished;
use crate::report::{PhaseRow, Report, Verdict};
use crate::scenario::Actor;
use crate::trial::departures::Departure;
use crate::workers::lock;

impl PlainRun {
    pub(super) fn report(&self, ending: &PlainEnding) -> Result<Report> {
        if let Some(failure) = self.journal.failure.read::<Failure>() {
            return Err(failure.into());
        }
        let scenario = &self.scenario;
        let manifest: Manifest = self.journal.manifest.read().unwrap_or_default();
        let mut record = self.journal.record(&self.plan);
        if let Some(seen) = self.seen_in_calls.get() {
            record.seen = *seen;
        }

        let mut report = single::new_report(scenario, self.is_crossed, &manifest, &record);
        report.notes.extend(self.notes.iter().cloned());
        report.add_steps(scenario, &manifest, &record);
        report.observe(scenario, &manifest, &record);
        report.findings = self.findings(ending, &manifest, &record)?;

        let is_in_phase = matches!(record.stage, Stage::Working(_));
        if !is_in_phase
            && let Some(finding) = report.findings.iter_mut().find(|finding| finding.race)
        {
            finding.timeline = report.timeline.clone();
            report.notes.push(TrialNote::HuntForDetails.into());
        }
        self.add_phases(&mut report, record.stage);
        Ok(report)
    }

    fn findings(
        &self,
        ending: &PlainEnding,
        manifest: &Manifest,
        record: &Record,
    ) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        let fate = match ending {
            PlainEnding::Fate(fate) => fate,
            PlainEnding::Departure(departure) => {
                findings.push(Finding {
                    race: self.plan.threads > 1,
                    ..departure_finding(departure, manifest, record)
                });
                &Fate::CutOff
            }
            PlainEnding::Sanitizer if record.sanitizer.is_none() => {
                bail!(
                    "a sanitizer ended the process without summing up a fault; its message says why"
                )
            }
            PlainEnding::Sanitizer => &Fate::CutOff,
        };
        let evidence = Evidence {
            scenario: &self.scenario,
            manifest,
            record,
            fate,
        };
        if let Some(never_loaded) = evidence.tool_never_loaded() {
            return Err(never_loaded.into());
        }
        findings.extend(checks::judge(evidence));
        Ok(findings)
    }

    fn add_phases(&self, report: &mut Report, stage: Stage) {
        for Finished { row, finding, span } in lock(&self.phases).drain(..) {
            report.phases.push(row);
            report.findings.extend(finding);
            report.timeline.push(span);
        }
        if let Stage::Working(phase) = stage {
            report.phases.retain(|row| row.name != phase.name());
            report.phases.push(PhaseRow {
                unwitnessed: None,
                name: phase.name().into(),
                verdict: Verdict::Fault,
                summary: "it never finished".into(),
                figures: Default::default(),
            });
        }
    }
}

fn departure_finding(departure: &Departure, manifest: &Manifest, record: &Record) -> Finding {
    let deed = match departure {
        Departure::Exec { program } => format!("replaced the process with {}", file_name(program)),
        Departure::Daemon => "left the process through daemon()".into(),
    };
    let test_thread = record.test_thread(record.exit_tid);
    let call = record
        .unfinished_calls()
        .find(|call| Some(call.call.thread) == test_thread);
    let place = match call.and_then(|call| manifest.steps[call.call.step].as_ref()) {
        Some(step) => format!("in {}", step.symbol),
        None => record.stage.to_string(),
    };
    let mut summary = format!("a library {deed} {place}");
    if let Some(thread) = test_thread {
        summary += &format!(" on {}", Actor::TestThread(thread));
    }
    Finding::new(Kind::Exit, &format!("{deed} {place}"), summary)
}
