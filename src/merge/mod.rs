//! Sums up the reports of a job's ranks, or of a hunt's shards. A part that is missing is never a pass.

mod read;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use itertools::Itertools;

use crate::elf::file_name;
use crate::finding::Finding;
use crate::report::{
    CommandName, Details, GroupRow, Merged, PartKind, Report, Verdict, counted, in_ranges,
};
use read::PartReport;

impl PartReport {
    fn has_lost_trace(&self) -> bool {
        !self.losses.is_empty() || !self.findings.is_empty() || !self.has_listener
    }

    /// The same words for parts that fared alike.
    fn outcome(&self) -> String {
        let mut remarks = Vec::from_iter(self.findings.iter().map(|finding| finding.id.clone()));
        if self.verdict == Verdict::Inconclusive {
            remarks.push("inconclusive".into());
        }
        remarks.push(match &self.coverage {
            Some(coverage) if coverage.complete => "its search is complete".into(),
            Some(_) => "its search is partial".into(),
            None if self.profilers.is_empty() => "no profiler attached".into(),
            None => format!(
                "attached: {}",
                self.profilers.iter().map(file_name).join(", ")
            ),
        });
        if !self.profilers.is_empty() && !self.has_listener {
            remarks.push("but no runtime's table reached a tool".into());
        }
        remarks.extend(self.losses.iter().cloned());
        remarks.join("; ")
    }

    /// What a difference in its outcome may come from.
    fn circumstances(&self) -> BTreeSet<String> {
        let variables = self.processes.iter().flat_map(|process| &process.variables);
        let variables = variables.map(|(name, value)| format!("{name}={value}"));
        let libraries = self.libraries.iter().map(|library| library.path.clone());
        variables.chain(libraries).collect()
    }
}

/// What all of `these` have and none of `those`.
fn only_in(these: &[&PartReport], those: &[&PartReport]) -> BTreeSet<String> {
    let own = these.iter().map(|report| report.circumstances());
    let common = own.reduce(|one, other| &one & &other).unwrap_or_default();
    those
        .iter()
        .fold(common, |rest, other| &rest - &other.circumstances())
}

fn numbers(reports: &[&PartReport]) -> Vec<usize> {
    reports.iter().map(|report| report.part.index).collect()
}

/// The first is the largest of those that fared best.
fn groups(reports: &[PartReport]) -> Vec<GroupRow> {
    let alike = reports.iter().into_group_map_by(|report| report.outcome());
    let ordered = alike.into_iter().sorted_by_key(|(_, group)| {
        let first = group[0];
        (
            !first.findings.is_empty(),
            first.has_lost_trace(),
            Reverse(group.len()),
            first.part.index,
        )
    });
    let ordered = ordered.collect_vec();
    let row = |(outcome, group): &(String, Vec<&PartReport>)| {
        let usual = &ordered[0].1;
        let extra = only_in(group, usual)
            .into_iter()
            .map(|one| format!("has {one}"));
        let lacking = only_in(usual, group)
            .into_iter()
            .map(|one| format!("lacks {one}"));
        GroupRow {
            parts: numbers(group),
            hosts: group
                .iter()
                .map(|report| report.part.host.clone())
                .unique()
                .collect(),
            outcome: outcome.clone(),
            differences: extra.chain(lacking).collect(),
        }
    };
    ordered.iter().map(row).collect()
}

/// Each fault once, with the parts that had it.
fn findings(kind: PartKind, reports: &[PartReport]) -> Vec<Finding> {
    let all = reports.iter().flat_map(|report| &report.findings);
    let with_parts = |found: &read::FindingRow| {
        let has_it = |report: &&PartReport| report.findings.iter().any(|own| own.id == found.id);
        let parts = in_ranges(kind, &numbers(&reports.iter().filter(has_it).collect_vec()));
        Finding {
            id: found.id.clone(),
            cause: found.cause.clone(),
            advice: found.advice.clone(),
            race: found.race,
            replay: found.replay.clone(),
            replay_command: found.replay_command.clone(),
            ..Finding::new(found.kind, "", format!("{} ({parts})", found.summary))
        }
    };
    all.unique_by(|found| &found.id).map(with_parts).collect()
}

pub fn merge(paths: &[PathBuf]) -> Result<Report> {
    let reports = read::parts(paths)?;
    let (kind, count) = (reports[0].part.kind, reports[0].part.count);
    let present: BTreeSet<usize> = reports.iter().map(|report| report.part.index).collect();
    let missing = (0..count)
        .filter(|index| !present.contains(index))
        .collect_vec();
    let parts = || reports.iter().map(|report| &report.part);
    let has_one_build = parts().map(|part| &part.builds).all_equal()
        && parts().filter_map(|part| part.scripts.as_ref()).all_equal();
    let doubtful = reports
        .iter()
        .filter(|report| report.verdict == Verdict::Inconclusive)
        .collect_vec();
    let lost = reports
        .iter()
        .filter(|report| kind == PartKind::Rank && report.has_lost_trace());
    let lost_trace = numbers(&lost.collect_vec());
    let is_each_complete = reports
        .iter()
        .all(|report| report.coverage.as_ref().is_some_and(|own| own.complete));
    let complete = is_each_complete && missing.is_empty() && has_one_build;

    let mut remarks = vec![format!(
        "no fault in {} of {}",
        reports.len(),
        counted(count, &kind.to_string())
    )];
    for (parts, remark) in [
        (&missing, "no report from"),
        (&numbers(&doubtful), "no verdict from"),
        (&lost_trace, "no profiler got the whole trace of"),
    ] {
        remarks.extend((!parts.is_empty()).then(|| format!("{remark} {}", in_ranges(kind, parts))));
    }
    if !has_one_build {
        remarks.push("the shards ran different builds, so their shares do not add up".into());
    }
    if kind == PartKind::Shard {
        remarks.push(format!(
            "the search is {}",
            if complete { "complete" } else { "partial" }
        ));
    }
    Ok(Report {
        command: CommandName::Merge,
        stack: reports[0].stack.clone(),
        stand_in: reports.iter().any(|report| report.stand_in),
        trials: reports.iter().map(|report| report.trials).sum(),
        runs_command: true,
        headline: format!("merge of {}", counted(count, &kind.to_string())),
        conclusion: remarks.join("; "),
        is_incomplete: !missing.is_empty() || !doubtful.is_empty() || !has_one_build,
        findings: findings(kind, &reports),
        details: Details::Merge(Merged {
            kind,
            count,
            missing,
            lost_trace,
            complete: (kind == PartKind::Shard).then_some(complete),
            groups: groups(&reports),
        }),
        ..Report::default()
    })
}
