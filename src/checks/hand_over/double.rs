//! Tables that were handed over more than once.

use itertools::Itertools;

use super::table_given_twice;
use crate::finding::Finding;
use crate::startup::{Entry, Happening, ProcessHistory, Runtime, StartupEvent, code, table_title};

/// Equal for two hand-overs of the same thing to the same profiler.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Identity<'a> {
    name: &'a str,
    table: u64,
    tool: Option<&'a str>,
    /// A library that is loaded again rightly registers again, perhaps at its old address.
    reloads: usize,
}

pub fn check(process: &ProcessHistory) -> Vec<Finding> {
    let mut hand_overs = Vec::new();
    for (position, event) in process.own_positions() {
        hand_overs.extend(identity(process, position).map(|identity| (identity, event)));
    }
    let mut findings = Vec::new();
    for identity in hand_overs.iter().map(|&(identity, _)| identity).unique() {
        let alike = hand_overs.iter().filter(|(other, _)| *other == identity);
        let events: Vec<&StartupEvent> = alike.map(|&(_, event)| event).collect();
        // HSA registers anew after each shutdown, so only two at once are a fault.
        let mut pairs = events.iter().tuple_windows();
        let is_hsa = identity.name == Runtime::Hsa.name();
        if let Some((first, second)) = pairs.find(|(one, other)| !is_hsa || one.overlaps(other)) {
            let cause = in_words(identity.name, first, second);
            findings.push(table_given_twice(identity.name, events.len()).explained(cause, None));
        }
    }
    findings
}

fn identity(process: &ProcessHistory, position: usize) -> Option<Identity<'_>> {
    let event = &process.events[position];
    let (name, table, tool) = match &event.what {
        Happening::Register { name, table, .. }
            if event.result == Some(code::DELIVERED) && !only_wraps(process, position, *table) =>
        {
            (name.as_str(), *table, None)
        }
        // A tool may pass the call on to another, or to another entry point of its own.
        Happening::Attach {
            entry: Entry::NvtxInjection { tables, .. },
            tool,
        } if event.result? != 0 && !is_passed_on(process, event) => {
            ("nvtx", *tables, Some(tool.label.as_str()))
        }
        _ => return None,
    };
    let earlier = process.events[..position]
        .iter()
        .filter_map(StartupEvent::loaded);
    let mut owners = earlier.filter(|load| load.addresses.contains(&table));
    let reloads = match owners.next() {
        Some(_) => owners.count(),
        // A table on the heap may come from any library.
        None => (process.events[..position].iter())
            .filter(|earlier| matches!(earlier.what, Happening::Unload(_)))
            .count(),
    };
    Some(Identity {
        name,
        table,
        tool,
        reloads,
    })
}

/// Whether the call at this position went to a wrapper of register's function, which called the real one.
fn only_wraps(process: &ProcessHistory, position: usize, table: u64) -> bool {
    let mut inner = process.events[position..]
        .iter()
        .filter(|event| event.within == Some(position));
    inner
        .any(|event| matches!(event.what, Happening::Register { table: same, .. } if same == table))
}

fn is_passed_on(process: &ProcessHistory, event: &StartupEvent) -> bool {
    let outer = process.calls_around(event).next();
    outer.is_some_and(|outer| {
        matches!(
            outer.what,
            Happening::Attach {
                entry: Entry::NvtxInjection { .. },
                ..
            }
        )
    })
}

fn in_words(name: &str, first: &StartupEvent, second: &StartupEvent) -> String {
    let action = match first.what {
        Happening::Attach {
            entry: Entry::NvtxInjection {
                copy: Some(copy), ..
            },
            tool,
        } => format!("The NVTX in {} started {}", copy.name(), tool.name()),
        _ => format!("{} registered its table", table_title(name)),
    };
    let when = if first.overlaps(second) {
        "while that was under way"
    } else {
        "afterwards"
    };
    format!(
        "{action} on {}, and again on {} {when}.",
        first.thread, second.thread
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_table_delivered_twice_is_a_fault() {
        let mut process = ProcessHistory::default();
        process.example_registration("hip", 0, 1..2, code::NO_TOOLS);
        process.example_registration("hip", 0, 3..6, code::DELIVERED);
        process.example_registration("hip_compiler", 0, 7..8, code::DELIVERED);
        assert!(check(&process).is_empty());
        process.example_registration("hip", 1, 4..9, code::DELIVERED);
        assert_eq!(
            check(&process)[0].cause.as_deref(),
            Some(
                "HIP registered its table on thread-0, and again on thread-1 while that was under way."
            )
        );
    }

    #[test]
    fn hsa_may_register_again_but_not_twice_at_once() {
        let mut process = ProcessHistory::default();
        process.example_registration("hsa", 0, 1..2, code::DELIVERED);
        process.example_registration("hsa", 0, 3..6, code::DELIVERED);
        assert!(check(&process).is_empty());
        process.example_registration("hsa", 1, 4..5, code::DELIVERED);
        assert_eq!(check(&process).len(), 1);
    }
}
