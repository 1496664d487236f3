//! Turns a sanitizer's report into a finding. The report itself is in the libraries' output.

use crate::finding::{Finding, Kind};
use crate::journal::Record;

/// Its kind is `exit`, since a sanitizer that has reported makes the process exit with a failure.
pub fn sanitizer_report(record: &Record) -> Option<Finding> {
    let summary = record.sanitizer.as_deref()?;
    // Addresses and the size of a leak vary from run to run.
    let words = summary
        .split_whitespace()
        .filter(|word| !word.contains("0x") && word.parse::<u64>().is_err());
    let signature = itertools::join(words, " ");
    Some(Finding::new(Kind::Exit, &signature, summary.into()))
}
