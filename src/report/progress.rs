//! A progress bar on stderr, which shows only on a terminal.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const STEPS: u64 = 1000;
const SECONDS_BETWEEN_LINES: u64 = 10;

/// It clears itself when dropped.
pub struct Bar {
    bar: ProgressBar,
    lines_logged: AtomicU64,
}

impl Bar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{bar:30} {elapsed:>3} {wide_msg}")
            .expect("the template is valid");
        let bar = ProgressBar::new(STEPS)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Self {
            bar,
            lines_logged: AtomicU64::new(0),
        }
    }

    /// `share` runs from 0 to 1.
    pub fn show(&self, share: f64, message: String) {
        self.bar.set_position((share * STEPS as f64) as u64);
        self.bar.set_message(message);
    }

    /// For work with no time limit: a batch job's log gets a line now and then.
    pub fn show_or_log(&self, share: f64, message: String) {
        let due = self.bar.elapsed().as_secs() / SECONDS_BETWEEN_LINES;
        if self.bar.is_hidden() && self.lines_logged.fetch_max(due, Relaxed) < due {
            let _ = writeln!(std::io::stderr(), "regtest: {message}");
        }
        self.show(share, message);
    }
}
