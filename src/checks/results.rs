//! Checks what the calls returned.

use std::collections::HashMap;

use itertools::Itertools;
use regtest_fwd::Role;

use super::{is_in_forked_child, thread_list};
use crate::finding::{Finding, Kind};
use crate::journal::{CallRecord, Manifest, Record};
use crate::scenario::{Actor, During, Expect, Range, Returns, Rule, Scenario, Step};

pub fn results(scenario: &Scenario, manifest: &Manifest, record: &Record) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (index, (step, bound)) in scenario.steps().zip(&manifest.steps).enumerate() {
        if let Some(bound) = bound
            && !bound.void
        {
            let calls: Vec<&CallRecord> = record
                .finished_calls()
                .filter(|record| record.call.step == index)
                .collect();
            let finding = wrong_result(step, &bound.symbol, &calls);
            findings.extend(finding.or_else(|| disagreement(scenario, step, &calls)));
            findings.extend(second_subscriber(scenario, step, &calls));
        }
    }
    for (check, result) in scenario.checks.iter().zip(&record.checks) {
        if let Some(result) = *result
            && check.returns != Returns::Void
            && !check.allows(result)
        {
            findings.push(failed_check(check, result, &expected_in_words(check)));
        }
    }
    findings.extend(unbalanced_range(scenario, manifest, record));
    findings
        .into_iter()
        .unique_by(|finding| finding.id.clone())
        .collect()
}

pub fn failed_check(check: &Step, result: i64, expected: &str) -> Finding {
    let (symbol, result) = (&check.call, check.returns.show(result));
    let summary = format!("after the calls, {symbol} returned {result}; expected {expected}");
    Finding::new(Kind::WrongResult, &format!("{symbol} afterwards"), summary)
}

fn expected_in_words(step: &Step) -> String {
    match step.expected() {
        Expect::Rule(Rule::Same) => "the same pointer for every thread, and not null".into(),
        expect => expect.to_string(),
    }
}

/// For a step whose threads are all to get the same.
fn disagreement(scenario: &Scenario, step: &Step, calls: &[&CallRecord]) -> Option<Finding> {
    if *step.expected() != Expect::Rule(Rule::Same) {
        return None;
    }
    // A forked child rightly has objects of its own.
    let mut calls = calls.to_vec();
    calls.retain(|call| {
        !is_in_forked_child(scenario, call.call) && !step.means_no_device(call.result)
    });
    let first = calls.first()?.result;
    let (alike, others): (Vec<&CallRecord>, Vec<&CallRecord>) =
        calls.iter().partition(|call| call.result == first);
    if others.is_empty() {
        return None;
    }
    let summary = format!(
        "{} returned {}, but {}; expected the same for every thread",
        step.call,
        who_got_what(step, &alike),
        who_got_what(step, &others)
    );
    Some(Finding::new(
        Kind::WrongResult,
        &format!("{} differs", step.call),
        summary,
    ))
}

/// CUPTI takes one subscriber. A scenario that unsubscribes, reloads or forks may have another.
fn second_subscriber(scenario: &Scenario, step: &Step, calls: &[&CallRecord]) -> Option<Finding> {
    let is_subscription =
        scenario.role_of(step) == Some(Role::Cupti) && step.call == Role::Cupti.first_call();
    let unsubscribes = || scenario.steps().any(|step| step.call == "cuptiUnsubscribe");
    if !is_subscription
        || unsubscribes()
        || scenario.reload.is_some()
        || scenario.during == Some(During::Fork)
    {
        return None;
    }
    let winners = calls
        .iter()
        .copied()
        .filter(|call| call.result == 0)
        .collect_vec();
    (winners.len() > 1).then(|| {
        let summary = format!(
            "{} returned {}, but CUPTI takes only one subscriber",
            step.call,
            who_got_what(step, &winners)
        );
        Finding::new(Kind::WrongResult, "second subscriber", summary)
    })
}

/// The calls that returned something other than their step expects.
pub fn failed_calls<'a>(
    scenario: &'a Scenario,
    record: &'a Record,
) -> impl Iterator<Item = &'a CallRecord> {
    let steps: Vec<&Step> = scenario.steps().collect();
    record
        .finished_calls()
        .filter(move |call| !steps[call.call.step].allows(call.result))
}

/// Whether the results of a step all say that there is no GPU.
pub fn no_device(step: &Step, results: impl IntoIterator<Item = i64>) -> bool {
    let mut results = results.into_iter().peekable();
    results.peek().is_some() && results.all(|result| step.means_no_device(result))
}

fn wrong_result(step: &Step, symbol: &str, calls: &[&CallRecord]) -> Option<Finding> {
    let (deviceless, others): (Vec<&CallRecord>, Vec<&CallRecord>) = calls
        .iter()
        .partition(|call| step.means_no_device(call.result));
    let wrong: Vec<&CallRecord> = others
        .iter()
        .copied()
        .filter(|call| !step.allows(call.result))
        .collect();
    if !wrong.is_empty() {
        let summary = format!(
            "{symbol} returned {}; expected {}",
            who_got_what(step, &wrong),
            expected_in_words(step)
        );
        // The value stays out of the signature: it may be a count or a part of an address.
        let mut finding = Finding::new(Kind::WrongResult, symbol, summary);
        let same_for_all =
            wrong.len() == calls.len() && wrong.iter().map(|call| call.result).all_equal();
        finding.race = !same_for_all;
        return Some(finding);
    }
    if deviceless.is_empty() || others.is_empty() {
        return None;
    }
    let summary = format!(
        "{symbol} both succeeded and found no device: it returned {}, but {}",
        who_got_what(step, &others),
        who_got_what(step, &deviceless)
    );
    Some(Finding::new(
        Kind::WrongResult,
        &format!("{symbol} disagrees"),
        summary,
    ))
}

/// `1 or 7 to thread-0, thread-2`
fn who_got_what(step: &Step, calls: &[&CallRecord]) -> String {
    let values = calls.iter().map(|call| call.result).sorted().dedup();
    let threads = thread_list(calls.iter().map(|call| call.call.thread));
    format!(
        "{} to {threads}",
        values
            .take(4)
            .map(|value| step.returns.show(value))
            .join(" or ")
    )
}

fn unbalanced_range(scenario: &Scenario, manifest: &Manifest, record: &Record) -> Option<Finding> {
    let steps: Vec<&Step> = scenario.steps().collect();
    // For each thread and library, what the pushes of the open ranges returned.
    let mut open: HashMap<(usize, &str), Vec<i64>> = HashMap::new();
    for CallRecord { call, result, .. } in record.finished_calls() {
        let step = steps[call.step];
        let (Some(range), Some(bound)) = (step.range, &manifest.steps[call.step]) else {
            continue;
        };
        if bound.void {
            continue;
        }
        let depths = open.entry((call.thread, &step.library)).or_default();
        if range == Range::Push {
            depths.push(*result);
            continue;
        }
        let Some(pushed) = depths.pop() else { continue };
        // NVTX answers both calls with a negative number when no tool counts depths.
        let is_error = *result < 0 && scenario.role_of(step) == Some(Role::Roctx);
        if pushed != *result || is_error {
            let symbol = &bound.symbol;
            let summary = format!(
                "range depths do not balance on {}: the push returned {pushed}, and {symbol} {result}",
                Actor::TestThread(call.thread)
            );
            return Some(Finding::new(
                Kind::WrongResult,
                &format!("{symbol} unbalanced"),
                summary,
            ));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::example::SampleTrial;

    fn check(trial: &SampleTrial) -> Vec<Finding> {
        results(&trial.scenario, &trial.manifest, &trial.record)
    }

    #[test]
    fn a_wrong_result_is_a_race_unless_every_thread_gets_it() {
        assert!(check(&SampleTrial::of(Role::Hip, &[&[0], &[0]])).is_empty());
        let some = &check(&SampleTrial::of(Role::Hip, &[&[0], &[3]]))[0];
        assert_eq!(some.summary, "hipInit returned 3 to thread-1; expected 0");
        let all = &check(&SampleTrial::of(Role::Hip, &[&[4], &[4]]))[0];
        assert!(some.race && !all.race);
        assert_eq!(some.id, all.id);
    }

    #[test]
    fn no_device_is_a_fault_only_beside_a_success() {
        assert!(check(&SampleTrial::of(Role::Hip, &[&[100], &[101]])).is_empty());
        let finding = &check(&SampleTrial::of(Role::Hip, &[&[0], &[100]]))[0];
        assert!(
            finding
                .summary
                .ends_with("0 to thread-0, but 100 to thread-1")
        );
    }

    #[test]
    fn void_and_unfinished_calls_have_no_result() {
        let mut unfinished = SampleTrial::of(Role::Hip, &[&[0], &[3]]);
        unfinished.record.calls[1].ended = None;
        assert!(check(&unfinished).is_empty());
        let mut void = SampleTrial::of(Role::Hip, &[&[0], &[3]]);
        void.manifest.steps[0].as_mut().unwrap().void = true;
        assert!(check(&void).is_empty());
    }

    #[test]
    fn a_pop_must_match_the_push_of_its_own_thread() {
        assert!(check(&SampleTrial::of(Role::Roctx, &[&[0, 0], &[2, 2]])).is_empty());
        let finding = &check(&SampleTrial::of(Role::Roctx, &[&[0, 0], &[2, 0]]))[0];
        assert!(
            finding
                .summary
                .contains("thread-1: the push returned 2, and roctxRangePop 0")
        );
    }

    #[test]
    fn a_negative_depth_is_an_error_for_roctx_only() {
        assert!(check(&SampleTrial::of(Role::Nvtx, &[&[-2, -2]])).is_empty());
        assert_eq!(check(&SampleTrial::of(Role::Roctx, &[&[-2, -2]])).len(), 1);
    }
}
