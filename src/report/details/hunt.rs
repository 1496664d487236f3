//! What a hunt covered.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;
use serde::Serialize;

use crate::elf::file_name;
use crate::report::counted;
use crate::report::page::Page;

/// A table has this many rows at most, and one for the rest.
const MOST_ROWS: usize = 10;

#[derive(Debug, Default, Serialize)]
pub struct Coverage {
    /// By strategy.
    pub trials: BTreeMap<String, u64>,
    pub seconds: f64,
    pub seed: u64,
    pub holds: Option<HoldCoverage>,
    /// No obligation is open or unknown.
    pub complete: bool,
    /// Every order of the known conflicts with at most this many preemptions was tried.
    pub depth: Option<u32>,
    pub unsettled: Vec<Unsettled>,
    pub libraries: Vec<LibraryCoverage>,
    pub dropped_orders: Vec<DroppedOrder>,
}

/// Obligations of one kind that keep a search from being complete.
#[derive(Debug, Serialize)]
pub struct Unsettled {
    pub state: UnsettledState,
    pub what: String,
    pub count: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum UnsettledState {
    /// More time would settle it.
    Open,
    Unknown,
}

#[derive(Debug, Default, Serialize)]
pub struct LibraryCoverage {
    pub path: String,
    pub sites: usize,
    pub conflicts: usize,
    pub forced: usize,
    /// The conflicts on globals that are set up and then used without a lock, where most faults are.
    pub unlocked: usize,
    /// Those of them of which one order at least was forced, or shown to be impossible.
    pub unlocked_tried: usize,
    /// Why some of its code was not searched.
    pub left_out: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct HoldCoverage {
    pub sites_reached: usize,
    pub sites_held: usize,
    /// Trials with one hold, and with several.
    pub singles_held: u64,
    pub pairs_held: u64,
    /// Whether the planner had no schedule left.
    pub exhausted: bool,
}

/// An order of the calls that fails on one thread, and so is left out of the search.
#[derive(Debug, Clone, Serialize)]
pub struct DroppedOrder {
    pub calls: Vec<String>,
    pub reason: String,
}

/// Without the long tag that Python's extensions have.
fn short_name(path: &str) -> String {
    let name = file_name(path);
    name.split(".cpython-").next().unwrap_or_default().into()
}

impl LibraryCoverage {
    /// The `path` of the one row that all calls on files have.
    pub const FILES: &str = "calls on files";
}

impl HoldCoverage {
    fn in_words(&self) -> String {
        let mut words = format!(
            "{} of {} sites reached were held, in {} schedules of one hold and {} of several",
            self.sites_held, self.sites_reached, self.singles_held, self.pairs_held
        );
        if self.exhausted {
            words += "; no planned schedule was left";
        }
        words
    }
}

impl Coverage {
    fn conflicts(&self) -> (usize, String) {
        let conflicts: usize = self.libraries.iter().map(|library| library.conflicts).sum();
        let forced = self.libraries.iter().map(|library| library.forced).sum();
        (forced, counted(conflicts, "conflict"))
    }

    /// The last line of a hunt that found no fault in these `trials`.
    pub fn conclusion(&self, trials: &str) -> String {
        let lead = if self.conflicts().0 == 0 {
            "nothing was forced; "
        } else {
            ""
        };
        let caveat = if self.complete {
            ""
        } else {
            "; that does not prove that there is no race"
        };
        format!("{lead}no fault in {trials}; {}{caveat}", self.worth())
    }

    /// What a search without a fault is worth.
    pub fn worth(&self) -> String {
        let (forced, all) = self.conflicts();
        if self.complete {
            return format!("the search is complete, with {forced} of {all} forced both ways");
        }
        if self.holds.is_none() {
            return "the search is partial, since nothing was held".into();
        }
        let rest = match self.has_open() {
            true => "the rest needs more time",
            false => "more time would not complete it",
        };
        format!("the search is partial, with {forced} of {all} forced, and {rest}")
    }

    fn has_open(&self) -> bool {
        self.unsettled
            .iter()
            .any(|row| row.state == UnsettledState::Open)
    }

    /// What to run after a search that more time would take further.
    fn next_step(&self) -> Option<String> {
        let unfinished = self.libraries.iter().filter(|library| {
            library.forced < library.conflicts && library.path != LibraryCoverage::FILES
        });
        let most_left = unfinished.max_by_key(|library| library.conflicts - library.forced);
        let searched = self
            .libraries
            .iter()
            .filter(|library| library.conflicts > 0);
        let mut words = String::from("run the same hunt with --resume and a longer --time");
        // Most may be left in a library that has yet to be recorded.
        let are_all_counted = self.libraries.iter().all(|library| library.sites > 0);
        if let Some(library) = most_left.filter(|_| searched.count() > 1 && are_all_counted) {
            words += &format!(
                ", or with --skip {} to leave out where most is left",
                name_to_skip(&library.path)
            );
        }
        self.has_open().then_some(words)
    }

    fn library_rows(&self) -> Vec<Vec<String>> {
        let row = |name: String, libraries: &[&LibraryCoverage]| {
            let sum = |count: fn(&LibraryCoverage) -> usize| {
                libraries.iter().copied().map(count).sum::<usize>()
            };
            let conflicts = counted(sum(|library| library.conflicts), "conflict");
            let sites = counted(sum(|library| library.sites), "site");
            vec![
                name,
                format!(
                    "{} of {conflicts} forced both ways, at {sites}",
                    sum(|library| library.forced)
                ),
            ]
        };
        let all = self
            .libraries
            .iter()
            .sorted_by_key(|library| std::cmp::Reverse(library.conflicts))
            .collect_vec();
        let shown = all
            .iter()
            .take(MOST_ROWS)
            .take_while(|library| library.conflicts > 0)
            .count();
        let mut rows = all[..shown]
            .iter()
            .map(|&library| row(short_name(&library.path), &[library]))
            .collect_vec();
        if shown < all.len() {
            let files = counted(
                all.len() - shown,
                if shown == 0 { "file" } else { "more file" },
            );
            rows.push(row(files, &all[shown..]));
        }
        rows
    }

    fn unsettled_rows(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        for (state, name) in [
            (UnsettledState::Open, "open"),
            (UnsettledState::Unknown, "unknown"),
        ] {
            let alike = self.unsettled.iter().filter(|row| row.state == state);
            let alike = alike
                .sorted_by_key(|row| std::cmp::Reverse(row.count))
                .collect_vec();
            let (shown, rest) = alike.split_at(alike.len().min(MOST_ROWS / 2));
            rows.extend(
                shown
                    .iter()
                    .map(|row| vec![format!("{} {name}", row.count), row.what.clone()]),
            );
            if !rest.is_empty() {
                let count: usize = rest.iter().map(|row| row.count).sum();
                rows.push(vec![
                    format!("{count} {name}"),
                    "of other kinds, which --json lists".into(),
                ]);
            }
        }
        rows
    }

    /// For a search that is not complete.
    pub fn in_short(&self) -> String {
        let (forced, all) = self.conflicts();
        let trials = counted(self.trials.values().sum::<u64>(), "trial");
        format!("no fault in {trials}, with {forced} of {all} forced")
    }

    pub(super) fn render(&self, page: &mut Page, has_fault: bool) {
        let mut rows = Vec::new();
        if !self.trials.is_empty() {
            let counts = self
                .trials
                .iter()
                .map(|(strategy, count)| format!("{count} {strategy}"))
                .join(", ");
            let trials = format!("{counts}, in {:.1} s with seed {}", self.seconds, self.seed);
            rows.push(vec!["trials".into(), trials]);
        }
        if let Some(holds) = &self.holds {
            rows.push(vec!["holds".into(), holds.in_words()]);
        }
        if let Some(depth) = self.depth {
            rows.push(vec![
                "depth".into(),
                format!("every order with up to {}", counted(depth, "preemption")),
            ]);
        }
        rows.extend(self.library_rows());
        page.titled_table("Covered", rows);
        let next = self
            .next_step()
            .filter(|_| !has_fault)
            .map(|words| vec!["next".into(), words]);
        page.titled_table("Not covered", self.unsettled_rows().into_iter().chain(next));
        let dropped = self
            .dropped_orders
            .iter()
            .map(|order| vec![order.calls.join(", "), order.reason.clone()]);
        page.titled_table("Orders left out, because they fail on one thread", dropped);
    }
}

/// Many packages have Python files of the same name, so those go with their folder.
fn name_to_skip(path: &str) -> String {
    let folder = Path::new(path).parent().and_then(Path::file_name);
    let name = match folder.filter(|_| path.ends_with(".py")) {
        Some(folder) => format!("{}/{}", folder.display(), file_name(path)),
        None => file_name(path),
    };
    shlex::try_quote(&name).unwrap_or_default().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The advice after a search that forced this many of each library's five conflicts.
    fn next_step(forced: [usize; 2]) -> String {
        let library = |(path, forced): (&str, usize)| LibraryCoverage {
            path: path.into(),
            sites: 10,
            conflicts: 5,
            forced,
            ..LibraryCoverage::default()
        };
        let coverage = Coverage {
            libraries: ["a.so", "b.so"]
                .into_iter()
                .zip(forced)
                .map(library)
                .collect(),
            unsettled: vec![Unsettled {
                state: UnsettledState::Open,
                what: "a recording".into(),
                count: 1,
            }],
            ..Coverage::default()
        };
        coverage.next_step().unwrap()
    }

    #[test]
    fn the_name_to_skip_is_one_word_that_stands_for_one_file() {
        assert_eq!(name_to_skip("/site/retry/__init__.py"), "retry/__init__.py");
        assert_eq!(name_to_skip("app.py"), "app.py");
        assert_eq!(name_to_skip("/lib/my lib.so"), "'my lib.so'");
    }

    #[test]
    fn only_a_library_with_conflicts_left_is_worth_skipping() {
        assert!(next_step([1, 4]).contains("--skip a.so"));
        assert!(!next_step([5, 5]).contains("--skip"));
    }
}
