//! Where two threads were when rocprofiler-register refused one for the other.

use crate::checks;
use crate::finding::Stack;
use crate::startup::{Happening, ProcessHistory, StartupEvent, code, table_title};
use crate::supervise::Outcome;

pub(super) fn stacks(outcome: &Outcome) -> Vec<Stack> {
    let mut processes = outcome.record.history.processes.iter();
    processes.find_map(stacks_in).unwrap_or_default()
}

fn stacks_in(process: &ProcessHistory) -> Option<Vec<Stack>> {
    let mut events = process.own_events().iter();
    let refused = events.find(|event| {
        event.result == Some(code::OVERLAP) && checks::refusal_in_words(process, event).is_some()
    })?;
    let state = format!(
        "offered {}'s table, and was refused",
        table_title(refused.registers()?)
    );
    let mut stacks = vec![stack(refused, state)];
    // A thread's own outer registration is on that stack already.
    if let Some(rival) = checks::rival(process, refused).filter(|rival| rival.tid != refused.tid) {
        let is_inside = |event: &&StartupEvent| {
            matches!(event.what, Happening::Deliver { .. })
                && process
                    .calls_around(event)
                    .any(|call| std::ptr::eq(call, rival))
        };
        let deepest = process.events.iter().find(is_inside).unwrap_or(rival);
        let table = rival.registers().map_or("an earlier", table_title);
        stacks.push(stack(
            deepest,
            format!("was handing over the {table} table"),
        ));
    }
    Some(stacks)
}

fn stack(event: &StartupEvent, state: String) -> Stack {
    let frames = event
        .stack
        .iter()
        .flat_map(|(module, offset)| module.frames(*offset));
    Stack {
        thread: event.thread.clone(),
        state,
        frames: frames.collect(),
    }
}
