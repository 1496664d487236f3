//! The outcomes of load orders, the rules and their causes.

use itertools::Itertools;
use serde::Serialize;

use crate::elf::file_name;
use crate::finding::Kind;
use crate::report::counted;
use crate::report::page::{BOLD, PLAIN, Page};

/// How the libraries get into the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Via {
    Preload,
    Local,
    Global,
}

impl std::fmt::Display for Via {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Orders {
    pub rules: Vec<RuleRow>,
    /// An assignment for the shell, with an order that passed.
    pub ld_preload: Option<String>,
    pub experiments: Vec<ViaRow>,
    /// Whether the plan had every order, or only every ordering of every three libraries.
    pub exhaustive: bool,
    pub orders: Vec<OrderRow>,
    /// Orders outside the plan, which were run to confirm a rule.
    pub further_orders: Vec<OrderRow>,
}

#[derive(Debug, Serialize)]
pub struct RuleRow {
    /// An order fails when, in every pair, the first comes before the second.
    pub before: Vec<[String; 2]>,
    pub via: Via,
    pub causes: Vec<Cause>,
}

/// Something that differs between a failing order and a passing one.
#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Cause {
    Symbol {
        name: String,
        failing: String,
        passing: String,
    },
    Dependency {
        name: String,
        failing: Option<String>,
        passing: String,
    },
    Constructor {
        of: String,
        ran_before: String,
    },
}

#[derive(Debug, Serialize)]
pub struct ViaRow {
    pub via: Via,
    pub explanation: String,
    pub working_order: Option<Vec<String>>,
}

#[derive(Debug, Serialize)]
pub struct OrderRow {
    pub via: Via,
    pub order: Vec<String>,
    pub runs: u64,
    pub failures: u64,
    pub kind: Option<Kind>,
}

impl Orders {
    pub(super) fn render(&self, page: &mut Page) {
        // File names are enough, unless two libraries share one.
        let is_short = self
            .orders
            .first()
            .is_some_and(|row| row.order.iter().map(file_name).all_unique());
        let name = |path: &String| {
            if is_short {
                file_name(path)
            } else {
                path.clone()
            }
        };
        for experiment in &self.experiments {
            let plan = if self.exhaustive {
                ""
            } else {
                ", a seeded set with every ordering of every three"
            };
            let rows = self.orders.iter().filter(|row| row.via == experiment.via);
            let groups = rows
                .into_group_map_by(|row| (row.kind, row.failures > 0 && row.failures < row.runs))
                .into_iter()
                .sorted_by_key(|&(outcome, _)| outcome);
            let table = groups.map(|((kind, is_flaky), rows)| {
                let (failures, runs) = rows.iter().fold((0, 0), |(failures, runs), row| {
                    (failures + row.failures, runs + row.runs)
                });
                let outcome = kind.map_or("pass".into(), |kind| {
                    if is_flaky {
                        format!("flaky {kind}")
                    } else {
                        kind.to_string()
                    }
                });
                let example = format!(
                    "{}{}",
                    if rows.len() > 1 { "such as " } else { "" },
                    rows[0].order.iter().map(name).join(" ")
                );
                vec![
                    counted(rows.len(), "order"),
                    outcome,
                    format!("{failures} of {runs} runs failed"),
                    example,
                ]
            });
            page.titled_table(&format!("Orders by {}{plan}", experiment.via), table);

            page.line(PLAIN, "");
            for rule in self.rules.iter().filter(|rule| rule.via == experiment.via) {
                let pairs = rule
                    .before
                    .iter()
                    .map(|[first, second]| format!("{} comes before {}", name(first), name(second)))
                    .join(" and ");
                page.line(BOLD, &format!("  fails when {pairs}"));
                render_causes(page, &rule.causes);
            }
            page.line(PLAIN, &format!("  {}", experiment.explanation));
            match (&self.ld_preload, &experiment.working_order) {
                (Some(line), _) if experiment.via == Via::Preload => {
                    page.line(PLAIN, &format!("  works: {line}"))
                }
                (_, Some(order)) => page.line(
                    PLAIN,
                    &format!("  works: {}", order.iter().map(name).join(" ")),
                ),
                _ => {}
            }
        }
    }
}

fn render_causes(page: &mut Page, causes: &[Cause]) {
    const SHOWN: usize = 4;
    for cause in causes.iter().take(SHOWN) {
        let text = match cause {
            Cause::Symbol {
                name,
                failing,
                passing,
            } => {
                format!("{name} comes from {failing}, but in a passing order from {passing}")
            }
            Cause::Dependency {
                name,
                failing,
                passing,
            } => format!(
                "{name} is {}, but in a passing order it is {passing}",
                failing.as_deref().unwrap_or("not found")
            ),
            Cause::Constructor { of, ran_before } => {
                format!(
                    "the run ends in the constructor of {of}, before that of {ran_before} has run"
                )
            }
        };
        page.line(PLAIN, &format!("    {text}"));
    }
    match causes.len() {
        0 => page.line(
            PLAIN,
            "    no symbol or dependency comes from another file than in a passing order",
        ),
        count if count > SHOWN => page.line(
            PLAIN,
            &format!("    and {} more (--json has them)", count - SHOWN),
        ),
        _ => {}
    }
}
