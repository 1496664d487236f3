//! A finding as a bug report. Whatever came from a user or a library is inside a fence, and so stays text.

use itertools::Itertools;

use super::page::{PLAIN, Page};
use super::{Export, finding_text};
use crate::finding::{Finding, Rate};

pub struct BugReport<'a> {
    pub finding: &'a Finding,
    /// Each library's path and build id.
    pub libraries: Vec<(String, String)>,
    pub machine: Machine,
    pub export: &'a Export,
    /// The version under which each runtime registered.
    pub versions: Vec<(String, u32)>,
    /// How to run the C file beside the report, if there is one.
    pub commands: Option<String>,
}

/// Pairs of a label and a version.
pub struct Machine(pub Vec<(&'static str, String)>);

impl BugReport<'_> {
    pub fn to_markdown(&self, replay_file: &str) -> String {
        let finding = self.finding;
        let when = if finding.race {
            "when threads race"
        } else {
            "on one thread"
        };
        let mut text = format!("# Bug report: {} {when}\n\n", finding.kind);
        text += &prose(&finding.summary);
        text += "\n## Cause\n\n";
        text += &prose(finding.cause.as_deref().unwrap_or("It is not known."));
        text += &self.how_to_reproduce(replay_file);

        text += "\n## Schedule, timeline and stacks\n\n";
        let mut evidence = Page::default();
        if let Some(schedule) = &finding.schedule {
            evidence.line(PLAIN, schedule);
        }
        finding_text::evidence(&mut evidence, finding);
        text += &fenced(&evidence);

        text += "\n## Libraries\n\n";
        let mut libraries = Page::default();
        for (path, build_id) in &self.libraries {
            libraries.verbatim(path);
            libraries.verbatim(&format!("  build id {build_id}"));
        }
        for (runtime, version) in &self.versions {
            libraries.verbatim(&format!("{runtime} registered as version {version}"));
        }
        text += &fenced(&libraries);

        text += "\n## Machine\n\n";
        let mut machine = Page::default();
        let facts = self.machine.0.iter();
        machine.table(
            0,
            facts.map(|(label, value)| vec![label.to_string(), value.clone()]),
        );
        text + &fenced(&machine)
    }

    fn how_to_reproduce(&self, replay_file: &str) -> String {
        let runs = |Rate { failed, trials, .. }: Rate| format!("{failed} of {trials} runs");
        let mut text = String::from("\n## How to reproduce it\n\n");
        if let Some(commands) = &self.commands {
            text += &format!(
                "`reproducer.c` forces the same order of threads by itself. It exits with 0 if the fault \
                 does not show, and with 2 if a library is another build.\n\n\
                 ```sh\n{commands}\n```\n\n"
            );
        }
        if let Some(rate) = self.export.reproducer_rate {
            text += &format!("That showed the fault in {}.\n\n", runs(rate));
        }
        if let Some(reason) = &self.export.reproducer_missing {
            text += &(prose(reason) + "\n");
        }
        let rate = runs(self.export.replay_rate);
        text + &format!("`regtest replay {replay_file}` showed it in {rate}.\n")
    }
}

fn prose(text: &str) -> String {
    let mut page = Page::default();
    page.line(PLAIN, text);
    fenced(&page)
}

/// The fence is longer than any run of backticks inside it.
fn fenced(page: &Page) -> String {
    let text = anstream::adapter::strip_str(&page.text).join("");
    let longest = text.split(|c: char| c != '`').map(str::len).max();
    let fence = "`".repeat(longest.unwrap_or(0).max(2) + 1);
    format!("{fence}text\n{}\n{fence}\n", text.trim_matches('\n'))
}
