//! The report as JUnit XML. What did not run, or was not witnessed, is a skipped case.

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::page::{Page, printable};
use super::{Details, Report, Verdict, finding_text};

pub fn render(report: &Report) -> anyhow::Result<String> {
    let stand_in = if report.stand_in { " (stand-ins)" } else { "" };
    let mut suite = TestSuite::new(printable(&format!(
        "regtest {} {}{stand_in}",
        report.command, report.stack
    )));
    suite.add_properties(
        report
            .libraries
            .iter()
            .map(|library| (printable(&library.role), printable(&library.path))),
    );
    suite.set_system_out(super::text::render(report));
    let mut add = |name: &str, status: TestCaseStatus| {
        let mut case = TestCase::new(printable(&format!("{name}{stand_in}")), status);
        case.set_classname(printable(&format!("regtest.{}", report.stack)));
        suite.add_test_case(case);
    };
    let skipped = |reason: &str| {
        let mut status = TestCaseStatus::skipped();
        status.set_message(printable(reason));
        status
    };

    if report.verdict() != Verdict::Fault {
        let status = match report.verdict() {
            Verdict::Inconclusive => skipped(&report.conclusion),
            _ => TestCaseStatus::success(),
        };
        add(&report.command.to_string(), status);
        if let Some(coverage) = report.partial_search() {
            add("complete search", skipped(&coverage.worth()));
        }
    }
    for finding in &report.findings {
        if let Some(excuse) = finding.excuse {
            add(
                &finding.id,
                skipped(&format!("{}: {excuse}", finding.summary)),
            );
            continue;
        }
        let mut page = Page::default();
        finding_text::render(&mut page, finding);
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
        status
            .set_type(finding.kind.to_string())
            .set_message(printable(&finding.summary))
            .set_description(page.text);
        add(&finding.id, status);
    }
    for excused in &report.excused {
        add(
            &format!("excused: {}", excused.summary),
            skipped(&format!("{}; {}", excused.reason, excused.evidence)),
        );
    }
    if let Details::Audit(audit) = &report.details {
        for part in &audit.parts {
            match part.verdict {
                Verdict::Clean => add(&part.name.to_string(), TestCaseStatus::success()),
                Verdict::Fault => {}
                _ => add(&part.name.to_string(), skipped(&part.summary)),
            }
        }
    }
    for skip in &report.skipped {
        add(&skip.role, skipped(&skip.reason));
    }
    for witness in &report.witness {
        if let Some(reason) = &witness.reason {
            add(&format!("{} witness", witness.role), skipped(reason));
        }
    }
    for phase in &report.phases {
        if let Some(reason) = &phase.unwitnessed {
            add(&format!("{} witness", phase.name), skipped(reason));
        }
        match phase.verdict {
            Verdict::Skipped | Verdict::Inconclusive => add(&phase.name, skipped(&phase.summary)),
            Verdict::Clean | Verdict::Observed => add(&phase.name, TestCaseStatus::success()),
            // Its finding is the case.
            Verdict::Fault => {}
        }
    }
    document(suite)
}

/// A run that has no verdict, as one case with an error.
pub fn render_error(message: &str) -> anyhow::Result<String> {
    let lines: Vec<String> = message.lines().map(printable).collect();
    let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
    status
        .set_message(lines.first().cloned().unwrap_or_default())
        .set_description(lines.join("\n"));
    let mut case = TestCase::new("regtest", status);
    case.set_classname("regtest");
    let mut suite = TestSuite::new("regtest");
    suite.add_test_case(case);
    document(suite)
}

fn document(suite: TestSuite) -> anyhow::Result<String> {
    let mut junit = quick_junit::Report::new("regtest");
    junit.add_test_suite(suite);
    Ok(junit.to_string()?)
}
