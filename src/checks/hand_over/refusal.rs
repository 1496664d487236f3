//! Registrations that rocprofiler-register refused.

use super::lost_table;
use crate::environment::obstacle_to_registration;
use crate::finding::Finding;
use crate::startup::{Happening, ProcessHistory, StartupEvent, code, table_title};

/// Tables that no profiler traces, and that most versions of register do not even know.
pub const UNTRACED: [&str; 2] = ["hip_tools", "rocattach"];

pub fn check(process: &ProcessHistory) -> Vec<Finding> {
    if !process.has_rocm_profiler() {
        return Vec::new();
    }
    let mut findings = Vec::new();
    for event in process.own_events() {
        // A table that register does not know is one that no profiler could have had.
        if let Some(name) = event.registers()
            && event.result != Some(code::UNKNOWN_NAME)
            && let Some(cause) = refusal_in_words(process, event)
        {
            let mut finding = lost_table(name).explained(cause, advice(process, event));
            finding.race = event.result == Some(code::OVERLAP)
                && rival(process, event).is_none_or(|rival| rival.tid != event.tid);
            findings.push(finding);
        }
    }
    findings
}

/// Why a registration was refused, unless it was not, or nothing was lost by that.
pub fn refusal_in_words(process: &ProcessHistory, event: &StartupEvent) -> Option<String> {
    let (name, result) = (event.registers()?, event.result?);
    let is_refused = ![code::DELIVERED, code::NO_TOOLS].contains(&result);
    if !is_refused || UNTRACED.contains(&name) || process.has_delivered(name) {
        return None;
    }
    let reason = match result {
        code::OVERLAP => overlap_in_words(process, event),
        code::BAD_TABLES => " because it offered no table".into(),
        code::UNKNOWN_NAME => " because this rocprofiler-register does not know that name".into(),
        code::INSECURE => {
            let variables = process.variables_at(event.started);
            match obstacle_to_registration(|name| variables.get(name).cloned()) {
                Some(obstacle) => format!(" for the name of its file: {obstacle}"),
                None => " for the name of its file".into(),
            }
        }
        code::PROFILER_ERROR => " because the profiler library rejected its table".into(),
        code::TOO_MANY => " because it had registered too often in this process".into(),
        _ => String::new(),
    };
    Some(format!(
        "{}'s registration on {} was refused (code {result}){reason}.",
        table_title(name),
        event.thread
    ))
}

/// What was under way during `refused`, in register's one critical section.
pub fn rival<'a>(process: &'a ProcessHistory, refused: &StartupEvent) -> Option<&'a StartupEvent> {
    let is_rival = |other: &&StartupEvent| {
        matches!(other.what, Happening::Register { .. } | Happening::Resend)
            && !std::ptr::eq(*other, refused)
            && other.overlaps(refused)
    };
    // The thread's own outer call is certain, and one that was let in tells more than another loser.
    let rivals = process.events.iter().filter(is_rival);
    rivals.min_by_key(|other| {
        (
            other.tid != refused.tid,
            other.result == Some(code::OVERLAP),
        )
    })
}

fn overlap_in_words(process: &ProcessHistory, refused: &StartupEvent) -> String {
    let Some(rival) = rival(process, refused) else {
        return String::new();
    };
    let other = match rival.registers() {
        Some(name) => format!("{}'s", table_title(name)),
        None => "a resending of the earlier tables".into(),
    };
    if rival.tid == refused.tid {
        let mut calls = process.calls_around(refused);
        let through = calls.find_map(|outer| match outer.what {
            Happening::Attach { tool, .. } => Some(tool),
            Happening::Deliver { profiler, .. } => Some(profiler),
            _ => None,
        });
        let culprit = match (refused.caller.in_words(), through) {
            (Some(caller), _) => format!(", from {caller}"),
            (None, Some(library)) => format!(", through {}", library.name()),
            (None, None) => String::new(),
        };
        return format!(" as a re-entry: it was called inside {other} on the same thread{culprit}");
    }
    let mut own = process.own_events().iter();
    if own.any(|event| std::ptr::eq(event, rival)) {
        format!(" because {other} was under way on {}", rival.thread)
    } else {
        format!(
            " because {other} was under way on {} when the process forked",
            rival.thread
        )
    }
}

fn advice(process: &ProcessHistory, refused: &StartupEvent) -> Option<String> {
    let advice = match refused.result? {
        code::OVERLAP if rival(process, refused)?.tid == refused.tid => {
            "Call no runtime from a profiler's start-up or from its table callback."
        }
        code::OVERLAP => {
            "Make one call into each runtime before threads start, or use a rocprofiler-register \
             that makes overlapping registrations wait."
        }
        code::INSECURE => "Unset ROCPROFILER_REGISTER_SECURE.",
        _ => return None,
    };
    Some(advice.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn causes(process: &ProcessHistory) -> Vec<String> {
        let findings = check(process).into_iter();
        findings.filter_map(|finding| finding.cause).collect()
    }

    #[test]
    fn an_overlap_names_the_winner_and_is_told_from_a_re_entry() {
        let mut process = ProcessHistory::default();
        process.example_registration("hsa", 2, 11..13, code::OVERLAP);
        process.example_registration("hip", 1, 10..20, code::DELIVERED);
        process.example_registration("roctx", 0, 12..13, code::OVERLAP);
        assert_eq!(
            causes(&process)[1],
            "ROCTx's registration on thread-0 was refused (code 2) because HIP's was under way on thread-1."
        );
        process.example_registration("rccl", 1, 14..15, code::OVERLAP);
        assert!(causes(&process)[2].contains("re-entry: it was called inside HIP's"));
    }

    #[test]
    fn a_refusal_loses_nothing_without_a_profiler_or_after_a_retry() {
        let mut process = ProcessHistory::default();
        process.example_registration("hip", 1, 10..20, code::NO_TOOLS);
        process.example_registration("roctx", 0, 12..13, code::OVERLAP);
        assert!(check(&process).is_empty());
        process.example_registration("hsa", 1, 30..31, code::DELIVERED);
        assert_eq!(check(&process).len(), 1);
        process.example_registration("roctx", 0, 40..41, code::DELIVERED);
        process.example_registration("hip_tools", 1, 40..41, code::OVERLAP);
        process.example_registration("rccl", 1, 50..51, code::UNKNOWN_NAME);
        assert!(check(&process).is_empty());
    }
}
