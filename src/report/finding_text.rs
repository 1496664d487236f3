//! One finding as a person reads it.

use itertools::Itertools;

use super::elapsed;
use super::page::{BAD, PLAIN, Page};
use crate::finding::{Activity, Finding, Rate, Span, Stack};

pub fn render(page: &mut Page, finding: &Finding) {
    page.section(BAD, &format!("{}: {}", finding.kind, finding.summary));
    let mut facts: Vec<(&str, String)> = finding
        .rates
        .iter()
        .map(|seen| {
            (
                "seen",
                rate(seen.rate, &format!("{} trials", seen.strategy)),
            )
        })
        .collect();
    facts.extend(
        finding
            .schedule
            .clone()
            .map(|schedule| ("schedule", schedule)),
    );
    facts.extend(
        finding
            .replay_rate
            .map(|replayed| ("replayed", rate(replayed, "new processes"))),
    );
    facts.extend(
        finding
            .replay_command
            .clone()
            .map(|command| ("replay", command)),
    );
    page.table(
        2,
        facts
            .into_iter()
            .map(|(label, fact)| vec![label.into(), fact]),
    );

    timeline(page, &finding.timeline);
    // With many threads, most are stuck in the same place.
    for (_, alike) in &finding
        .stacks
        .iter()
        .chunk_by(|stack| (&stack.state, &stack.frames))
    {
        stack(page, &alike.collect_vec());
    }
    if !finding.output.is_empty() {
        page.section(PLAIN, "  last output");
        finding
            .output
            .iter()
            .for_each(|line| page.line(PLAIN, &format!("    | {line}")));
    }
}

fn rate(rate: Rate, noun: &str) -> String {
    let percent = |share: f64| {
        if share >= 0.1 || share == 0.0 {
            format!("{:.0}%", share * 100.0)
        } else {
            format!("{:.2}%", share * 100.0)
        }
    };
    format!(
        "{} of {} {noun} (95% interval {} to {})",
        rate.failed,
        rate.trials,
        percent(rate.low),
        percent(rate.high)
    )
}

fn stack(page: &mut Page, alike: &[&Stack]) {
    const SHOWN: usize = 14;
    let (names, Stack { state, frames, .. }) = (
        alike.iter().take(4).map(|stack| &stack.thread).join(", "),
        alike[0],
    );
    let more = if alike.len() > 4 {
        format!(" and {} more", alike.len() - 4)
    } else {
        String::new()
    };
    page.section(PLAIN, &format!("  {names}{more}: {state}"));
    for frame in frames.iter().take(SHOWN) {
        let source = frame
            .source
            .as_ref()
            .map_or(String::new(), |source| format!(" at {source}"));
        page.line(
            PLAIN,
            &format!("    {}{source} [{}]", frame.function, frame.library),
        );
    }
    if frames.len() > SHOWN {
        page.line(
            PLAIN,
            &format!(
                "    and {} more frames (--json has them)",
                frames.len() - SHOWN
            ),
        );
    }
}

/// A column for each thread and a row for each event, so that the interleaving shows at a glance.
fn timeline(page: &mut Page, spans: &[Span]) {
    const LANES: usize = 4;
    const ROWS: usize = 10;
    // Threads that were held, registered or never returned are the ones worth a column.
    let by_interest = spans.iter().sorted_by_key(|span| {
        (
            span.activity == Activity::Call && span.ended.is_some(),
            span.started,
        )
    });
    let lanes: Vec<&String> = by_interest
        .map(|span| &span.thread)
        .unique()
        .take(LANES)
        .sorted_by_key(|name| (name.len(), *name))
        .collect();
    let mut events: Vec<(u64, usize, String)> = Vec::new();
    for (index, span) in spans.iter().enumerate() {
        let Some(lane) = lanes.iter().position(|&name| *name == span.thread) else {
            continue;
        };
        let inside =
            |time: u64| span.started < time && span.ended.is_some_and(|ended| time < ended);
        let interrupted = spans.iter().enumerate().any(|(other, span)| {
            other != index
                && lanes.contains(&&span.thread)
                && (inside(span.started) || span.ended.is_some_and(inside))
        });
        let result = span
            .result
            .map_or("returns".into(), |result| format!("= {result}"));
        let (opening, closing) = match span.activity {
            Activity::Call if span.ended.is_none() => {
                (format!("{} (never returns)", span.name), None)
            }
            Activity::Call if interrupted => {
                (format!("{} ...", span.name), Some(format!("... {result}")))
            }
            Activity::Call => (format!("{} {result}", span.name), None),
            // The schedule above has the place in full.
            Activity::Hold => (
                if span.name.len() > 40 {
                    "  held".into()
                } else {
                    format!("  {}", span.name)
                },
                Some("  released".into()),
            ),
            _ => (format!("  {}", span.name), None),
        };
        events.push((span.started, lane, opening));
        events.extend(
            span.ended
                .zip(closing)
                .map(|(ended, text)| (ended, lane, text)),
        );
    }
    events.sort();
    let Some(&(origin, ..)) = events.first().filter(|_| lanes.len() > 1) else {
        return;
    };
    let heading = std::iter::once(String::new())
        .chain(lanes.iter().map(|name| name.to_string()))
        .collect();
    // The rows shown start just before the first thing out of the ordinary.
    let notable = |activity: Activity| {
        spans
            .iter()
            .filter(|span| span.activity == activity)
            .map(|span| span.started)
            .min()
    };
    let focus = notable(Activity::Hold)
        .or(notable(Activity::Registration))
        .unwrap_or(u64::MAX);
    let skipped = events
        .partition_point(|event| event.0 < focus)
        .saturating_sub(2)
        .min(events.len().saturating_sub(ROWS));
    let rows = events
        .iter()
        .skip(skipped)
        .take(ROWS)
        .map(|(time, lane, text)| {
            let mut row = vec![String::new(); lanes.len() + 1];
            (row[0], row[lane + 1]) = (format!("{:>8}", elapsed(time - origin)), text.clone());
            row
        });
    page.line(PLAIN, "");
    page.table(2, std::iter::once(heading).chain(rows));
    if events.len() > ROWS {
        page.line(
            PLAIN,
            &format!("  ({} more events are in --trace)", events.len() - ROWS),
        );
    }
}
