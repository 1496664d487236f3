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
    pub causes: Vec<OrderCause>,
}

/// Something that differs between a failing order and a passing one.
#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum OrderCause {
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

/// How the orders in one line of the table fared.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Fared {
    kind: Option<Kind>,
    is_flaky: bool,
}

impl Orders {
    pub(super) fn render(&self, page: &mut Page) {
        for experiment in &self.experiments {
            let via = experiment.via;
            let mut title = format!("Orders by {via}");
            if !self.exhaustive {
                title += ", a seeded set with every ordering of every three";
            }
            page.titled_table(&title, self.outcome_table(via));

            page.line(PLAIN, "");
            for rule in self.rules.iter().filter(|rule| rule.via == via) {
                let mut pairs = rule.before.iter().map(|[first, second]| {
                    format!("{} comes before {}", self.name(first), self.name(second))
                });
                page.line(BOLD, &format!("  fails when {}", pairs.join(" and ")));
                render_causes(page, &rule.causes);
            }
            page.line(PLAIN, &format!("  {}", experiment.explanation));
            if via == Via::Preload
                && let Some(line) = &self.ld_preload
            {
                page.verbatim(&format!("  works: {line}"));
            } else if let Some(order) = &experiment.working_order {
                page.line(PLAIN, &format!("  works: {}", self.names(order)));
            }
        }
    }

    fn outcome_table(&self, via: Via) -> Vec<Vec<String>> {
        let rows = self.orders.iter().filter(|row| row.via == via);
        let groups = rows.into_group_map_by(|row| Fared {
            kind: row.kind,
            is_flaky: row.failures > 0 && row.failures < row.runs,
        });
        let mut table = Vec::new();
        for (fared, rows) in groups.into_iter().sorted_by_key(|&(fared, _)| fared) {
            let failures: u64 = rows.iter().map(|row| row.failures).sum();
            let runs: u64 = rows.iter().map(|row| row.runs).sum();
            let outcome = match fared.kind {
                None => "pass".into(),
                Some(kind) if fared.is_flaky => format!("flaky {kind}"),
                Some(kind) => kind.to_string(),
            };
            let such_as = if rows.len() > 1 { "such as " } else { "" };
            table.push(vec![
                counted(rows.len(), "order"),
                outcome,
                format!("{failures} of {runs} runs failed"),
                format!("{such_as}{}", self.names(&rows[0].order)),
            ]);
        }
        table
    }

    /// File names are enough, unless two libraries share one.
    fn name(&self, path: &str) -> String {
        match self.orders.first() {
            Some(row) if row.order.iter().map(file_name).all_unique() => file_name(path),
            _ => path.to_owned(),
        }
    }

    fn names(&self, order: &[String]) -> String {
        order.iter().map(|path| self.name(path)).join(" ")
    }
}

fn render_causes(page: &mut Page, causes: &[OrderCause]) {
    const SHOWN: usize = 4;
    for cause in causes.iter().take(SHOWN) {
        let text = match cause {
            OrderCause::Symbol {
                name,
                failing,
                passing,
            } => {
                format!("{name} comes from {failing}, but in a passing order from {passing}")
            }
            OrderCause::Dependency {
                name,
                failing,
                passing,
            } => format!(
                "{name} is {}, but in a passing order it is {passing}",
                failing.as_deref().unwrap_or("not found")
            ),
            OrderCause::Constructor { of, ran_before } => {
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
