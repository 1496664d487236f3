//! A progress bar on stderr, which shows only on a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const STEPS: u64 = 1000;

/// It clears itself when dropped.
#[derive(Clone)]
pub struct Bar(ProgressBar);

impl Bar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{bar:30} {elapsed:>3} {wide_msg}").expect("the template is valid");
        Self(ProgressBar::new(STEPS).with_style(style).with_finish(ProgressFinish::AndClear))
    }

    /// `share` runs from 0 to 1.
    pub fn show(&self, share: f64, message: String) {
        self.0.set_position((share * STEPS as f64) as u64);
        self.0.set_message(message);
    }

    pub fn clear(&self) {
        self.0.finish_and_clear();
    }
}
