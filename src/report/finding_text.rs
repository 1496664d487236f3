//! One finding as a person reads it.

use itertools::Itertools;

use super::page::{BAD, PLAIN, Page};
use super::{first_few, timeline_text};
use crate::finding::{Finding, Frame, Rate, Stack};

pub fn render(page: &mut Page, finding: &Finding) {
    page.section(BAD, &format!("{}: {}", finding.kind, finding.summary));
    let mut facts = Vec::new();
    if let Some(excuse) = finding.excuse {
        facts.push(vec!["excused".into(), excuse.to_string()]);
    }
    if let Some(cause) = &finding.cause {
        facts.push(vec!["cause".into(), cause.clone()]);
    }
    if let Some(advice) = &finding.advice {
        facts.push(vec!["advice".into(), advice.clone()]);
    }
    for seen in &finding.rates {
        let mut noun = format!("{} trials", seen.strategy);
        if seen.is_of_failing_orders {
            noun += " in the orders that fail";
        }
        facts.push(vec!["seen".into(), rate(seen.rate, &noun)]);
    }
    if let Some(schedule) = &finding.schedule {
        facts.push(vec!["schedule".into(), schedule.clone()]);
    }
    if let Some(replayed) = finding.replay_rate {
        facts.push(vec!["replayed".into(), rate(replayed, "new processes")]);
    }
    page.table(2, facts);
    if let Some(command) = &finding.replay_command {
        page.verbatim(&format!("  replay    {command}"));
    }
    evidence(page, finding);
}

/// The timeline, the stacks and the last output.
pub fn evidence(page: &mut Page, finding: &Finding) {
    timeline_text::render(page, &finding.timeline);
    // With many threads, most are stuck in the same place.
    for alike in finding
        .stacks
        .chunk_by(|a, b| a.state == b.state && a.frames == b.frames)
    {
        stack(page, alike);
    }
    if !finding.output.is_empty() {
        page.section(PLAIN, "  last output");
    }
    for line in &finding.output {
        page.quote(4, line);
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

fn stack(page: &mut Page, alike: &[Stack]) {
    const THREADS: usize = 4;
    const FRAMES: usize = 14;
    const OWN_FRAMES: usize = 3;
    let Stack { state, frames, .. } = &alike[0];
    let names = first_few(alike.iter().map(|stack| &stack.thread), THREADS);
    page.section(PLAIN, &format!("  {names}: {state}"));
    // Each with its frame, unless it stands for several.
    let mut lines = Vec::new();
    for run in frames.chunk_by(|inner, outer| inner.is_runtime && outer.is_runtime) {
        // A call of `dlopen` is a dozen frames deep, and only the first and last of them tell anything.
        if let [first, folded @ .., last] = run
            && folded.len() > 1
        {
            let gap = format!("({} frames of the loader and the C runtime)", folded.len());
            lines.extend([
                (frame(first), Some(first)),
                (gap, None),
                (frame(last), Some(last)),
            ]);
        } else {
            lines.extend(run.iter().map(|one| (frame(one), Some(one))));
        }
    }
    // However deep a framework goes, each library's innermost frame stays, and a few of the user's own.
    let single = lines
        .iter()
        .enumerate()
        .filter_map(|(index, (_, one))| Some((index, (*one)?)));
    let by_library = single.into_group_map_by(|(_, one)| (&one.library, one.is_own));
    let telling = by_library.into_iter().flat_map(|((_, is_own), frames)| {
        frames
            .into_iter()
            .take(if is_own { OWN_FRAMES } else { 1 })
            .map(|(index, _)| index)
    });
    let telling = telling.collect_vec();
    let runs = lines
        .iter()
        .enumerate()
        .chunk_by(|(index, _)| *index < FRAMES || telling.contains(index));
    for (is_shown, run) in &runs {
        if is_shown {
            run.for_each(|(_, (line, _))| page.line(PLAIN, &format!("    {line}")));
        } else {
            page.line(
                PLAIN,
                &format!("    and {} more frames (--json has them)", run.count()),
            );
        }
    }
}

fn frame(frame: &Frame) -> String {
    match &frame.source {
        Some(source) => format!("{} at {source} [{}]", frame.function, frame.library),
        None => format!("{} [{}]", frame.function, frame.library),
    }
}
