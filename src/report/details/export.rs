//! What an export wrote, and how well its C file works.

use std::path::PathBuf;

use serde::Serialize;

use crate::finding::Rate;
use crate::report::page::{CAUTION, PLAIN, Page};

#[derive(Debug, Serialize)]
pub struct Export {
    pub files: Vec<PathBuf>,
    /// How often the fault showed under regtest, and in the C file.
    pub replay_rate: Rate,
    pub reproducer_rate: Option<Rate>,
    /// Why there is no C file, or no rate for it.
    pub reproducer_missing: Option<String>,
}

impl Export {
    pub(super) fn render(&self, page: &mut Page) {
        page.line(PLAIN, "");
        for file in &self.files {
            page.verbatim(&format!("  wrote {}", file.display()));
        }
        let Rate { failed, trials, .. } = self.replay_rate;
        page.section(
            PLAIN,
            &format!("The fault showed in {failed} of {trials} replays."),
        );
        if let Some(Rate { failed, trials, .. }) = self.reproducer_rate {
            let style = if failed == 0 { CAUTION } else { PLAIN };
            page.line(
                style,
                &format!("It showed in {failed} of {trials} runs of the C file."),
            );
        }
        if let Some(reason) = &self.reproducer_missing {
            page.line(CAUTION, reason);
        }
    }
}
