//! Checks what the calls returned.

use itertools::Itertools;
use regtest_fwd::Role;

use super::thread_list;
use crate::finding::{Finding, Kind};
use crate::journal::{CallRecord, Manifest, Record};
use crate::scenario::{Actor, Range, Scenario, Step};

pub fn results(scenario: &Scenario, manifest: &Manifest, record: &Record) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (index, (step, bound)) in scenario.steps().zip(&manifest.steps).enumerate() {
        if let Some(bound) = bound.as_ref().filter(|bound| !bound.void) {
            let calls: Vec<&CallRecord> = record
                .finished_calls()
                .filter(|record| record.call.step == index)
                .collect();
            findings.extend(wrong_result(step, &bound.symbol, &calls));
        }
    }
    findings.extend(unbalanced_range(scenario, manifest, record));
    findings
        .into_iter()
        .unique_by(|finding| finding.id.clone())
        .collect()
}

/// Whether the results of a step say, with one voice, that there is no GPU.
pub fn no_device(step: &Step, results: impl IntoIterator<Item = i32>) -> bool {
    let mut results = results.into_iter().peekable();
    results.peek().is_some() && results.all(|result| step.no_device.contains(&result))
}

fn wrong_result(step: &Step, symbol: &str, calls: &[&CallRecord]) -> Option<Finding> {
    let (deviceless, others): (Vec<&CallRecord>, Vec<&CallRecord>) = calls
        .iter()
        .partition(|call| step.no_device.contains(&call.result));
    let wrong: Vec<&CallRecord> = others
        .iter()
        .copied()
        .filter(|call| !step.expected().allows(call.result))
        .collect();
    let told = |calls: &[&CallRecord]| {
        let values = calls
            .iter()
            .map(|call| call.result)
            .sorted()
            .dedup()
            .take(4)
            .join(" or ");
        format!(
            "{values} to {}",
            thread_list(calls.iter().map(|record| record.call.thread))
        )
    };
    // The value stays out of the signature: it may be a count or a part of an address.
    if !wrong.is_empty() {
        let finding = Finding::new(
            Kind::WrongResult,
            symbol,
            format!(
                "{symbol} returned {}; expected {}",
                told(&wrong),
                step.expected()
            ),
        );
        let same_for_all =
            wrong.len() == calls.len() && wrong.iter().map(|call| call.result).all_equal();
        return Some(if same_for_all {
            finding.without_race()
        } else {
            finding
        });
    }
    (!deviceless.is_empty() && !others.is_empty()).then(|| {
        let summary = format!(
            "{symbol} both succeeded and found no device: it returned {}, but {}",
            told(&others),
            told(&deviceless)
        );
        Finding::new(Kind::WrongResult, &format!("{symbol} disagrees"), summary)
    })
}

fn unbalanced_range(scenario: &Scenario, manifest: &Manifest, record: &Record) -> Option<Finding> {
    let steps: Vec<&Step> = scenario.steps().collect();
    let mut open: Vec<(usize, &str, i32)> = Vec::new();
    for record in record.finished_calls() {
        let (thread, step) = (record.call.thread, steps[record.call.step]);
        let Some(bound) = manifest.steps[record.call.step]
            .as_ref()
            .filter(|bound| !bound.void)
        else {
            continue;
        };
        let innermost = open
            .iter()
            .rposition(|&(owner, library, _)| owner == thread && library == step.library);
        match (step.range, innermost) {
            (Some(Range::Push), _) => open.push((thread, &step.library, record.result)),
            (Some(Range::Pop), Some(innermost)) => {
                let (pushed, popped) = (open.remove(innermost).2, record.result);
                // NVTX answers both calls with a negative number when no tool counts depths.
                if pushed != popped || (popped < 0 && scenario.role_of(step) == Some(Role::Roctx)) {
                    let (symbol, thread) = (&bound.symbol, Actor::Racer(thread));
                    let summary = format!(
                        "range depths do not balance on {thread}: the push returned {pushed}, and {symbol} {popped}"
                    );
                    return Some(Finding::new(
                        Kind::WrongResult,
                        &format!("{symbol} unbalanced"),
                        summary,
                    ));
                }
            }
            _ => {}
        }
    }
    None
}
