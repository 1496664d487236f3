//! The report as a person reads it.

use itertools::Itertools;
use regtest_fwd::Role;

use super::installs::InstallRow;
use super::page::{BAD, BOLD, CAUTION, GOOD, PLAIN, Page};
use super::{
    CheckRow, CommandName, LibraryRow, PhaseRow, Report, StepRow, Verdict, counted, elapsed,
    finding_text,
};
use crate::checks::Witness;
use crate::note::Note;

pub fn render(report: &Report) -> String {
    let mut page = Page::default();
    page.line(BOLD, &headline(report));
    if report.command == CommandName::Export {
        details(&mut page, report);
        return page.text;
    }
    // A support engineer wants the conclusion first, and the evidence after it.
    let leads_with_findings = report.command == CommandName::Doctor;
    if leads_with_findings {
        verdict(&mut page, report);
        findings(&mut page, report);
        details(&mut page, report);
    }

    let mut libraries = Vec::new();
    // The doctor has a fuller list of its own.
    if report.command != CommandName::Doctor {
        libraries.extend(report.libraries.iter().map(library));
    }
    for skip in &report.skipped {
        libraries.push(vec![skip.role.clone(), format!("SKIPPED: {}", skip.reason)]);
    }
    page.titled_table("Libraries", libraries);
    if report.installs.iter().any(|install| install.path.is_some()) {
        page.titled_table("Installs", report.installs.iter().map(InstallRow::cells));
    }
    let title = match report.start_spread_ns {
        Some(spread) => format!("Steps (the threads started within {})", elapsed(spread)),
        None => "Steps".into(),
    };
    page.titled_table(&title, report.steps.iter().map(step));
    if report.command == CommandName::CallTest {
        page.titled_table("Checks", report.checks.iter().map(check));
    }
    let title = match report.command {
        CommandName::Hunt | CommandName::Audit => "Probe, on one thread",
        CommandName::Orders => "Probe, in one order",
        _ => "Probe",
    };
    page.titled_table(title, report.witness.iter().map(witness));
    page.titled_table("Phases", report.phases.iter().map(phase));
    if !leads_with_findings {
        details(&mut page, report);
        findings(&mut page, report);
    }
    for excused in &report.excused {
        page.section(CAUTION, &format!("excused: {}", excused.summary));
        let mut facts = vec![
            vec!["reason".into(), excused.reason.to_string()],
            vec!["evidence".into(), excused.evidence.clone()],
        ];
        facts.extend((excused.output.last()).map(|line| vec!["last line".into(), line.clone()]));
        page.table(2, facts);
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

fn details(page: &mut Page, report: &Report) {
    report.details.render(page, !report.findings.is_empty());
}

fn findings(page: &mut Page, report: &Report) {
    for finding in &report.findings {
        finding_text::render(page, finding);
    }
}

/// The roles that are stand-ins, if they run beside libraries that are not.
fn stand_ins_among_real(report: &Report) -> Option<String> {
    let (stand_ins, real): (Vec<&LibraryRow>, Vec<&LibraryRow>) = report
        .libraries
        .iter()
        .partition(|library| library.stand_in);
    let mut roles = stand_ins.iter().map(|library| &library.role);
    (!stand_ins.is_empty() && !real.is_empty()).then(|| roles.join(", "))
}

fn headline(report: &Report) -> String {
    let mut line = format!("regtest: {}", report.headline);
    if !report.runs_command {
        line += &format!(", {} stack", report.stack);
    }
    if let Some(roles) = stand_ins_among_real(report) {
        line += &format!(" (with stand-ins for {roles})");
    } else if report.stand_in {
        line += " (stand-ins, not real GPU libraries)";
    }
    line
}

fn phase(row: &PhaseRow) -> Vec<String> {
    vec![
        row.name.clone(),
        word(row.verdict).into(),
        row.summary.clone(),
    ]
}

pub(super) fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Clean => "clean",
        Verdict::Fault => "FAULT",
        Verdict::Skipped => "SKIPPED",
        Verdict::Inconclusive => "INCONCLUSIVE",
        Verdict::Observed => "observed",
    }
}

fn library(row: &LibraryRow) -> Vec<String> {
    let mut remarks = Vec::new();
    if row.stand_in {
        remarks.push("stand-in");
    }
    match row.unloaded {
        Some(true) => remarks.push("unloaded when closed"),
        Some(false) => remarks.push("stayed loaded when closed"),
        None => {}
    }
    vec![row.role.clone(), row.path.clone(), remarks.join(", ")]
}

fn step(row: &StepRow) -> Vec<String> {
    const SHOWN: usize = 6;
    let tally = row.results.iter().flatten().counts();
    let mut parts = Vec::new();
    for (result, count) in tally.iter().sorted().take(SHOWN) {
        parts.push(format!("{count} × {}", row.returns.show(**result)));
    }
    if tally.len() > SHOWN {
        parts.push(format!("{} other values", tally.len() - SHOWN));
    }
    if tally.is_empty() && row.returned > 0 {
        parts.push(format!("{} × void", row.returned));
    }
    if row.unfinished > 0 {
        parts.push(format!("{} never returned", row.unfinished));
    }
    if parts.is_empty() {
        parts.push("not reached".into());
    }
    let remark = match (row.no_device, row.device_denied) {
        (true, _) => "no device",
        (_, true) => "device denied",
        _ => "",
    };
    vec![row.name.clone(), parts.join(", "), remark.into()]
}

fn check(row: &CheckRow) -> Vec<String> {
    let words = match row.result {
        Some(result) => format!("{result} (expected: {})", row.expected),
        None if row.has_run => "void".into(),
        None => "not reached".into(),
    };
    vec![row.name.clone(), words]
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
            let words = match &witness.handed_to {
                Some(profiler) => format!("handed to {profiler}; its calls were not counted"),
                None => format!("not witnessed: {reason}"),
            };
            return vec![witness.role.to_string(), words];
        }
        (None, Role::Roctx | Role::Nvtx) if calls_made + pops_made > 0 => {
            format!(
                ", {calls} of {calls_made} pushes, {pops} of {pops_made} pops through the table"
            )
        }
        (None, Role::Hip) if *calls_made > 0 => {
            format!(", {calls} of {calls_made} calls through the table")
        }
        (None, Role::Hsa) if *calls_made > 0 && witness.registrations > 0 => {
            format!(
                ", {} through the table (those under way at registration are unseen by design)",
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
        Verdict::Fault => {
            let failing = report
                .findings
                .iter()
                .filter(|finding| finding.excuse.is_none());
            let kinds = failing.map(|finding| finding.kind);
            (BAD, kinds.unique().join(", "))
        }
        Verdict::Skipped => (
            CAUTION,
            "the call test was clean, but no GPU work could run".into(),
        ),
        Verdict::Inconclusive => (CAUTION, report.conclusion.clone()),
        Verdict::Clean | Verdict::Observed => (GOOD, report.conclusion.clone()),
    };
    let remarks = [gist].into_iter().chain(caveats(report)).join("; ");
    page.section(style, &format!("{}: {remarks}", word(report.verdict())));
}

/// What the verdict does not cover, for the last line.
fn caveats(report: &Report) -> Vec<String> {
    let mut skipped: Vec<&str> = report
        .skipped
        .iter()
        .map(|skip| skip.role.as_str())
        .collect();
    for phase in &report.phases {
        if phase.verdict == Verdict::Skipped {
            skipped.push(&phase.name);
        }
    }
    let unwitnessed = |is_handed_over: bool| {
        let witnesses = report.witness.iter().filter(|witness| {
            !witness.witnessed
                && !witness.is_unheard
                && witness.handed_to.is_some() == is_handed_over
        });
        witnesses.map(|witness| witness.role).join(", ")
    };
    let (uncounted, unseen) = (unwitnessed(true), unwitnessed(false));

    let mut remarks = Vec::new();
    if !report.excused.is_empty() {
        remarks.push(format!(
            "{} excused",
            counted(report.excused.len(), "failure")
        ));
    }
    if report.steps.iter().any(|step| step.no_device) {
        remarks.push("no device".into());
    }
    if report.steps.iter().any(|step| step.device_denied) {
        remarks.push("the GPU may not be opened".into());
    }
    if !skipped.is_empty() {
        remarks.push(format!("skipped {}", skipped.join(", ")));
    }
    if !uncounted.is_empty() {
        remarks.push(format!(
            "{uncounted} reached your profiler, with calls not counted"
        ));
    }
    let unheard = report.witness.iter().filter(|witness| witness.is_unheard);
    remarks
        .extend(unheard.map(|witness| format!("your profiler gets nothing of {}", witness.role)));
    remarks.extend(report.notes.iter().filter_map(Note::caveat).unique());
    if !unseen.is_empty() {
        remarks.push(format!("{unseen} not witnessed"));
    }
    if report
        .phases
        .iter()
        .any(|phase| phase.unwitnessed.is_some())
    {
        remarks.push("kernels not witnessed".into());
    }
    if let Some(roles) = stand_ins_among_real(report) {
        remarks.push(format!(
            "on stand-ins for {roles}, so only the other libraries were tested"
        ));
    } else if report.stand_in {
        remarks.push("on stand-ins: says nothing about real GPU libraries".into());
    }
    remarks
}
