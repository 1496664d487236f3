//! A forked child that waits for a thread of its parent. A fork copies only the thread that makes it.

use itertools::Itertools;

use super::{Explanation, UNPROVED};
use crate::report::first_few;
use crate::startup::{Happening, Sibling};
use crate::supervise::{Outcome, Waiting};

const MOST_NAMED: usize = 3;
const ADVICE: &str = "Start the child with exec (in Python, the \"spawn\" method), \
                      or fork before there are threads.";

pub(super) fn explain(outcome: &Outcome) -> Option<Explanation> {
    let waiters = outcome
        .stacks
        .iter()
        .filter_map(|thread| thread.waiting)
        .collect_vec();
    waiters.iter().find_map(|waiter| {
        let is_alone = waiters
            .iter()
            .all(|other| other.process != waiter.process || other.tid == waiter.tid);
        of_waiter(outcome, waiter, is_alone)
    })
}

fn of_waiter(outcome: &Outcome, waiter: &Waiting, is_alone: bool) -> Option<Explanation> {
    let history = &outcome.record.history;
    let child = history
        .process(waiter.process)
        .filter(|child| child.inherited.is_some())?;
    let mut parents = history.ancestors(child).next()?.own_events().iter();
    let (fork, left_behind) = parents.find_map(|event| match &event.what {
        Happening::Fork {
            child: pid,
            left_behind,
        } if *pid == child.pid => Some((event, left_behind)),
        _ => None,
    })?;
    let loss = match waiter.holder {
        Some(holder) => {
            let owner = left_behind.iter().find(|thread| thread.tid == holder)?;
            format!(
                "while {} had a lock. That thread is not in the child, so nobody there gives the lock back.",
                in_words(owner)
            )
        }
        None if is_alone && waiter.needs_sibling && !left_behind.is_empty() => {
            let names = first_few(left_behind.iter().map(in_words), MOST_NAMED);
            format!(
                "and left {names} behind. The child has no other thread, and waits for one to wake it. {UNPROVED}"
            )
        }
        None => return None,
    };
    let caller = fork.caller.after("from");
    Some(Explanation {
        cause: format!(
            "{} forked process {}{caller} {loss}",
            fork.thread, child.pid
        ),
        advice: Some(ADVICE.into()),
    })
}

fn in_words(thread: &Sibling) -> String {
    match thread.starter {
        Some(starter) => format!("{} (started by {})", thread.name, starter.name()),
        None => thread.name.clone(),
    }
}
