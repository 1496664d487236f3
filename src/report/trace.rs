//! The timelines in Chrome's trace event format, which Perfetto opens.

use itertools::Itertools;
use serde_json::{Value, json};

use super::{CommandName, Report};
use crate::finding::Span;

/// Each finding's trial is a process, and each thread a lane. A clean report has the one trial.
pub fn render(report: &Report) -> String {
    let mut events = Vec::new();
    let illustrated = report
        .findings
        .iter()
        .filter(|finding| !finding.timeline.is_empty());
    if !matches!(report.command, CommandName::CallTest | CommandName::Doctor) {
        for (pid, finding) in (1..).zip(illustrated) {
            let name = format!("{}: {}", finding.kind, finding.summary);
            events.extend(process(pid, &name, &finding.timeline));
        }
    }
    if events.is_empty() {
        events = process(1, &format!("regtest {}", report.command), &report.timeline);
    }
    json!({ "traceEvents": events, "displayTimeUnit": "ns" }).to_string() + "\n"
}

fn process(pid: usize, name: &str, spans: &[Span]) -> Vec<Value> {
    let origin = spans.iter().map(|span| span.started).min().unwrap_or(0);
    // What never ended runs a little past everything else, so that it can be seen.
    let last = spans
        .iter()
        .map(|span| span.ended.unwrap_or(span.started))
        .max()
        .unwrap_or(0);
    let end = last + (last - origin) / 10 + 1000;
    let lanes: Vec<&String> = spans
        .iter()
        .map(|span| &span.thread)
        .unique()
        .sorted_by_key(|name| (name.len(), *name))
        .collect();
    let tid = |lane: usize| pid * 10_000 + lane;

    let mut events =
        vec![json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": name } })];
    for (lane, name) in lanes.iter().enumerate() {
        events.push(json!({
            "ph": "M",
            "name": "thread_name",
            "pid": pid,
            "tid": tid(lane),
            "args": { "name": name },
        }));
    }
    for span in spans.iter().sorted_by_key(|span| span.started) {
        let lane = lanes.iter().position(|&name| *name == span.thread);
        events.push(json!({
            "ph": "X",
            "name": span.name,
            "cat": span.activity,
            "pid": pid,
            "tid": lane.map(tid),
            "ts": (span.started - origin) as f64 / 1e3,
            "dur": span.ended.unwrap_or(end).saturating_sub(span.started) as f64 / 1e3,
            "args": { "result": span.result, "ended": span.ended.is_some() },
        }));
    }
    events
}
