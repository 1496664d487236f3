//! The report as a person reads it.

use itertools::Itertools;
use regtest_fwd::Role;

use super::page::{BAD, BOLD, CAUTION, GOOD, PLAIN, Page};
use super::{CommandName, LibraryRow, Report, StepRow, Verdict, counted, elapsed, finding_text};
use crate::checks::Witness;

pub fn render(report: &Report) -> String {
    let mut page = Page::default();
    let stand_ins = if report.stand_in {
        " (stand-ins, not real GPU libraries)"
    } else {
        ""
    };
    let stack = if report.runs_command {
        String::new()
    } else {
        format!(", {} stack", report.stack)
    };
    page.line(
        BOLD,
        &format!("regtest: {}{stack}{stand_ins}", report.headline),
    );

    let skipped = report
        .skipped
        .iter()
        .map(|skip| vec![skip.role.clone(), format!("SKIPPED: {}", skip.reason)]);
    // The doctor has a fuller list of its own.
    let loaded = report
        .libraries
        .iter()
        .filter(|_| report.command != CommandName::Doctor);
    page.titled_table("Libraries", loaded.map(library).chain(skipped));
    let spread = report.start_spread_ns.map_or(String::new(), |spread| {
        format!(" (the threads started within {})", elapsed(spread))
    });
    page.titled_table(&format!("Steps{spread}"), report.steps.iter().map(step));
    let title = match report.command {
        CommandName::Hunt => "Probe, on one thread",
        CommandName::Orders => "Probe, in one order",
        _ => "Probe",
    };
    page.titled_table(title, report.witness.iter().map(witness));
    let phases = report.phases.iter().map(|phase| {
        vec![
            phase.name.clone(),
            word(phase.verdict).into(),
            phase.summary.clone(),
        ]
    });
    page.titled_table("Phases", phases);
    report.details.render(&mut page);

    for finding in &report.findings {
        finding_text::render(&mut page, finding);
    }
    if !report.notes.is_empty() {
        page.line(PLAIN, "");
    }
    for note in &report.notes {
        page.line(CAUTION, &format!("note: {note}"));
    }
    verdict(&mut page, report);
    page.text
}

fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Clean => "clean",
        Verdict::Fault => "FAULT",
        Verdict::Skipped => "SKIPPED",
        Verdict::Observed => "observed",
    }
}

fn library(row: &LibraryRow) -> Vec<String> {
    let unloaded = row.unloaded.map(|unloaded| {
        if unloaded {
            "unloaded when closed"
        } else {
            "stayed loaded when closed"
        }
    });
    let remarks = row
        .stand_in
        .then_some("stand-in")
        .into_iter()
        .chain(unloaded)
        .join(", ");
    vec![row.role.clone(), row.path.clone(), remarks]
}

fn step(row: &StepRow) -> Vec<String> {
    const SHOWN: usize = 6;
    let tally: Vec<(i32, usize)> = row
        .results
        .iter()
        .copied()
        .flatten()
        .counts()
        .into_iter()
        .sorted()
        .collect();
    let mut parts: Vec<String> = tally
        .iter()
        .take(SHOWN)
        .map(|(result, count)| format!("{count} × {result}"))
        .collect();
    parts.extend((tally.len() > SHOWN).then(|| format!("{} other values", tally.len() - SHOWN)));
    parts
        .extend((tally.is_empty() && row.returned > 0).then(|| format!("{} × void", row.returned)));
    parts.extend((row.unfinished > 0).then(|| format!("{} never returned", row.unfinished)));
    let results = if parts.is_empty() {
        "not reached".into()
    } else {
        parts.join(", ")
    };
    vec![
        row.name.clone(),
        results,
        if row.no_device {
            "no device".into()
        } else {
            String::new()
        },
    ]
}

fn witness(witness: &Witness) -> Vec<String> {
    let Witness {
        calls,
        calls_made,
        pops,
        pops_made,
        ..
    } = witness;
    let seen = match (&witness.reason, witness.role) {
        (Some(reason), _) => {
            return vec![witness.role.to_string(), format!("not witnessed: {reason}")];
        }
        (None, Role::Roctx | Role::Nvtx) if calls_made + pops_made > 0 => {
            format!(", {calls} of {calls_made} pushes, {pops} of {pops_made} pops")
        }
        (None, Role::Hip) if *calls_made > 0 => format!(", {calls} of {calls_made} calls"),
        (None, Role::Hsa) if *calls_made > 0 && witness.registrations > 0 => {
            format!(
                ", {} (those under way at registration are unseen by design)",
                counted(*calls, "call")
            )
        }
        _ => String::new(),
    };
    vec![
        witness.role.to_string(),
        counted(witness.registrations, "registration") + &seen,
    ]
}

fn verdict(page: &mut Page, report: &Report) {
    let (style, gist) = match report.verdict() {
        Verdict::Fault => (
            BAD,
            report
                .findings
                .iter()
                .map(|finding| finding.kind)
                .unique()
                .join(", "),
        ),
        Verdict::Skipped => (
            CAUTION,
            "the race was clean, but no GPU work could run".into(),
        ),
        Verdict::Clean | Verdict::Observed => (GOOD, report.conclusion.clone()),
    };
    let skipped_phases = report
        .phases
        .iter()
        .filter(|phase| phase.verdict == Verdict::Skipped)
        .map(|phase| &phase.name);
    let skipped = report
        .skipped
        .iter()
        .map(|skip| &skip.role)
        .chain(skipped_phases)
        .join(", ");
    let unseen = report
        .witness
        .iter()
        .filter(|witness| !witness.witnessed)
        .map(|witness| &witness.role)
        .join(", ");
    let remarks = [
        (true, gist),
        (
            report.steps.iter().any(|step| step.no_device),
            "no device".into(),
        ),
        (!skipped.is_empty(), format!("skipped {skipped}")),
        (!unseen.is_empty(), format!("{unseen} not witnessed")),
        (
            report.stand_in,
            "on stand-ins, which says nothing about real GPU libraries".into(),
        ),
    ];
    let remarks = remarks
        .iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, remark)| remark)
        .join("; ");
    page.section(style, &format!("{}: {remarks}", word(report.verdict())));
}
