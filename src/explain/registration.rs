//! Crashes of a thread whose runtime's registration had yet to return.

use super::{Crash, Explanation};
use crate::environment::obstacle_to_registration;
use crate::startup::{Happening, StartupEvent, table_title};

/// With the title of its table.
fn open_offer<'a>(crash: &Crash<'a>) -> Option<(&'a StartupEvent, &'a str)> {
    let mut open = crash.process.open_calls(crash.tid);
    open.find_map(|event| Some((event, table_title(event.registers()?))))
}

pub(super) fn fatal_setting(crash: &Crash) -> Option<Explanation> {
    let (offer, title) = open_offer(crash)?;
    let variables = crash.process.variables_at(offer.started);
    let obstacle = obstacle_to_registration(|name| variables.get(name).cloned())?;
    (obstacle.is_fatal() && crash.signal == libc::SIGABRT).then(|| Explanation {
        cause: format!("{obstacle}. It read that during {title}'s registration."),
        advice: Some(format!("Unset {}.", obstacle.name())),
    })
}

/// The stack has frames of the runtime on both sides of some other library's.
pub(super) fn re_entry(crash: &Crash) -> Option<Explanation> {
    let (offer, title) = open_offer(crash)?;
    let runtime = crash
        .process
        .calls_around(offer)
        .find_map(|call| match call.what {
            Happening::Call { library, .. } => Some(library),
            _ => None,
        })?;
    let mut frames = crash.thread.stack.tested_frames();
    frames.find(|&(module, _)| module == runtime)?;
    let (caller, offset) = frames.find(|&(module, _)| module != runtime)?;
    frames.find(|&(module, _)| module == runtime)?;
    Some(Explanation {
        cause: format!(
            "{title} was registering on {} when {} in {} called it again, from inside that registration.",
            offer.thread,
            caller.function_name(offset),
            caller.name()
        ),
        advice: Some(
            "Call no runtime from a profiler's start-up or from its table callback.".into(),
        ),
    })
}
