//! A column for each thread and a row for each event, so that the interleaving shows at a glance.

use itertools::Itertools;

use super::elapsed;
use super::page::{PLAIN, Page};
use crate::finding::{Activity, Span};

const LANES: usize = 4;
const ROWS: usize = 10;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TimelineEvent {
    time: u64,
    lane: usize,
    text: String,
    /// It is shown however many rows there are.
    is_key: bool,
}

pub fn render(page: &mut Page, spans: &[Span]) {
    let lanes = lanes(spans);
    if lanes.len() < 2 {
        return;
    }
    let events = events(spans, &lanes);

    // The rows shown start just before the first thing out of the ordinary.
    let first = |activity: Activity| {
        let alike = spans.iter().filter(|span| span.activity == activity);
        alike.map(|span| span.started).min()
    };
    let focus = first(Activity::Hold)
        .or(first(Activity::Registration))
        .unwrap_or(u64::MAX);
    let skipped = events
        .partition_point(|event| event.time < focus)
        .saturating_sub(2)
        .min(events.len().saturating_sub(ROWS));

    let mut heading = vec![String::new()];
    heading.extend(lanes.iter().map(|name| name.to_string()));
    let mut rows = vec![heading];
    let mut keys = 0;
    for (position, event) in events.iter().enumerate() {
        let is_in_focus = (skipped..skipped + ROWS).contains(&position);
        keys += usize::from(event.is_key && !is_in_focus);
        if !is_in_focus && (!event.is_key || keys > LANES) {
            continue;
        }
        let mut row = vec![String::new(); lanes.len() + 1];
        row[0] = format!("{:>8}", elapsed(event.time - events[0].time));
        row[event.lane + 1] = event.text.clone();
        rows.push(row);
    }
    page.line(PLAIN, "");
    let more = events.len() - (rows.len() - 1);
    if Page::fits(2, &rows) {
        page.grid(2, rows);
    } else {
        page.table(2, rows[1..].iter().map(|row| in_one_lane(&rows[0], row)));
    }
    if more > 0 {
        page.line(PLAIN, &format!("  ({more} more events are in --trace)"));
    }
}

/// The time, the thread and the event, for a terminal that has no room for a column each.
fn in_one_lane(heading: &[String], row: &[String]) -> Vec<String> {
    let lane = row.iter().rposition(|cell| !cell.is_empty()).unwrap_or(0);
    vec![row[0].clone(), heading[lane].clone(), row[lane].clone()]
}

/// Threads that were held, registered, failed or never returned are the ones worth a column.
fn lanes(spans: &[Span]) -> Vec<&str> {
    let is_ordinary =
        |span: &Span| span.activity == Activity::Call && span.ended.is_some() && !span.has_failed;
    spans
        .iter()
        .sorted_by_key(|span| (is_ordinary(span), span.started))
        .map(|span| span.thread.as_str())
        .unique()
        .take(LANES)
        .sorted_by_key(|&name| (name.len(), name))
        .collect()
}

fn events(spans: &[Span], lanes: &[&str]) -> Vec<TimelineEvent> {
    let shown: Vec<&Span> = spans
        .iter()
        .filter(|span| lanes.contains(&span.thread.as_str()))
        .collect();
    let mut events = Vec::new();
    for (lane, &thread) in lanes.iter().enumerate() {
        for span in shown.iter().filter(|span| span.thread == thread) {
            let inside =
                |time: u64| span.started < time && span.ended.is_some_and(|end| time < end);
            let is_interrupted = shown
                .iter()
                .any(|other| inside(other.started) || other.ended.is_some_and(inside));
            let is_key =
                span.has_failed || span.ended.is_none() || span.activity == Activity::Lifecycle;
            let (opening, closing) = words(span, is_interrupted);
            events.push(TimelineEvent {
                time: span.started,
                lane,
                text: opening,
                is_key,
            });
            if let (Some(time), Some(text)) = (span.ended, closing) {
                events.push(TimelineEvent {
                    time,
                    lane,
                    text,
                    is_key,
                });
            }
        }
    }
    events.sort();
    events
}

/// What to show where the span starts, and where it ends if that needs a row of its own.
fn words(span: &Span, is_interrupted: bool) -> (String, Option<String>) {
    let name = &span.name;
    let result = match span.result {
        Some(result) => format!("= {result}"),
        None => "returns".into(),
    };
    match span.activity {
        Activity::Call if span.ended.is_none() => (format!("{name} (never returns)"), None),
        Activity::Call if is_interrupted => (format!("{name} ..."), Some(format!("... {result}"))),
        Activity::Call => (format!("{name} {result}"), None),
        // The schedule above has the place in full.
        Activity::Hold if name.len() > 40 => ("  held".into(), Some("  released".into())),
        Activity::Hold => (format!("  {name}"), Some("  released".into())),
        Activity::Registration if span.has_failed => (format!("  {name} {result}"), None),
        Activity::Registration if is_interrupted && span.result.is_some() => {
            (format!("  {name} ..."), Some("  ... done".into()))
        }
        _ => (format!("  {name}"), None),
    }
}
