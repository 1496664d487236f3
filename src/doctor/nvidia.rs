//! CUPTI's one subscriber, and NVTX's many copies.

use itertools::Itertools;

use super::Conclusions;
use crate::elf::{Module, file_name};
use crate::environment::NVTX_INJECTION;
use crate::note::Warning;
use crate::startup::{Entry, Happening, ProcessHistory, StartupEvent};

const INVALID_PARAMETER: i32 = 1;

pub fn examine(process: &ProcessHistory, conclusions: &mut Conclusions) {
    conclusions.warnings.extend(refused_subscribers(process));
    conclusions.warnings.extend(unhooked_copies(process));
}

fn refused_subscribers(process: &ProcessHistory) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for (position, event) in process.own_positions() {
        let Some(tool) = subscriber(event) else {
            continue;
        };
        let Some(status @ 1..) = event.result else {
            continue;
        };
        let first = subscription_during(process, event);
        let mut later = process.events[position..].iter();
        let has_subscribed = first.and_then(subscriber) == Some(tool)
            || later.any(|retry| subscriber(retry) == Some(tool) && retry.has_succeeded());
        if !has_subscribed {
            warnings.push(Warning::SubscriberRefused {
                tool: in_words(event),
                status,
                first: first.filter(|_| status != INVALID_PARAMETER).map(in_words),
            });
        }
    }
    warnings
}

fn subscriber(event: &StartupEvent) -> Option<&'static Module> {
    match event.what {
        Happening::Attach {
            entry: Entry::CuptiSubscribe,
            tool,
        } => Some(tool),
        _ => None,
    }
}

/// The subscription that stood while `refused` was under way.
fn subscription_during<'a>(
    process: &'a ProcessHistory,
    refused: &StartupEvent,
) -> Option<&'a StartupEvent> {
    let mut standing = None;
    for event in &process.events {
        if subscriber(event).is_some()
            && event.has_succeeded()
            && Some(event.started) < refused.ended
        {
            standing = Some(event);
        } else if matches!(event.what, Happening::Unsubscribe)
            && event.result == Some(0)
            && event.ended.is_some_and(|ended| ended < refused.started)
        {
            standing = None;
        }
    }
    standing
}

fn in_words(subscription: &StartupEvent) -> String {
    let tool = subscriber(subscription)
        .map(Module::name)
        .unwrap_or_default();
    match subscription.caller.in_words() {
        Some(caller) => format!("{tool} (asked by {caller})"),
        None => tool,
    }
}

fn unhooked_copies(process: &ProcessHistory) -> Option<Warning> {
    let hooks = process.events.iter().filter_map(|event| match event.what {
        Happening::Attach {
            entry: Entry::NvtxInjection { copy, .. },
            tool,
        } => Some((copy?, tool, event)),
        _ => None,
    });
    let starts = process
        .own_events()
        .iter()
        .filter_map(|event| match event.what {
            Happening::NvtxStart { copy } => Some((copy, event)),
            _ => None,
        });
    let variable_at = |time: u64| process.variables_at(time).remove(NVTX_INJECTION);
    // A copy that had the variable and still has no hook is reported with the tool that it names.
    let unhooked = starts.filter(|&(copy, start)| {
        variable_at(start.started).is_none() && hooks.clone().all(|(other, ..)| other != copy)
    });
    let unhooked = unhooked.map(|(copy, _)| copy.name()).unique().collect_vec();

    let working = hooks.filter(|(.., event)| event.attached().is_some());
    let named = variable_at(u64::MAX);
    let tool = working.clone().next().map(|(_, tool, _)| tool.name());
    let tool = tool.or(named.as_ref().map(file_name))?;
    (!unhooked.is_empty()).then(|| Warning::NvtxUnhooked {
        unhooked,
        hooked: working.map(|(copy, ..)| copy.name()).unique().collect(),
        tool,
        has_started_early: named.is_some(),
    })
}
