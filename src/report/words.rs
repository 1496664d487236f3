//! Counts, lists and times as text.

use std::fmt::Display;
use std::time::Duration;

use itertools::Itertools;

/// `a, b and 3 more`, if `most` is 2.
pub fn first_few(items: impl ExactSizeIterator<Item: Display>, most: usize) -> String {
    let more = items.len().saturating_sub(most);
    let shown = items.take(most).join(", ");
    match more {
        0 => shown,
        _ => format!("{shown} and {more} more"),
    }
}

/// `1 trial`, `2 trials`
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

pub fn time_in_words(time: Duration) -> String {
    elapsed(time.as_nanos() as u64)
}

/// Nanoseconds, to about three digits.
pub fn elapsed(nanoseconds: u64) -> String {
    let (scale, unit) = match nanoseconds {
        1_000_000_000.. => (1e9, "s"),
        1_000_000.. => (1e6, "ms"),
        _ => (1e3, "µs"),
    };
    let value = nanoseconds as f64 / scale;
    let decimals = match value {
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {unit}")
}
