//! Tools without which the profiler started.

use crate::elf::Module;
use crate::environment::{FORCE_LOAD, REGISTER_LIBRARY, ROCP_TOOLS, is_off};
use crate::finding::{Finding, Kind};
use crate::startup::{Entry, Happening, History, ProcessHistory, StartupEvent};

/// Why a tool was not found, at the moment when tools were looked for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Missed {
    LoadedLater,
    EntryHidden,
    OutOfScope,
}

impl Missed {
    pub fn at(process: &ProcessHistory, tool: &Module, moment: &StartupEvent) -> Self {
        let load = process.load_of(tool);
        if load.is_none_or(|load| load.started > moment.started) {
            Missed::LoadedLater
        } else if tool.elf.exports(Entry::Configure.function()) {
            Missed::OutOfScope
        } else {
            Missed::EntryHidden
        }
    }

    pub fn in_words(self, tool: &Module) -> String {
        let tool = tool.name();
        match self {
            Missed::LoadedLater => format!("{tool} was loaded only after that."),
            Missed::EntryHidden => {
                format!("{tool} was loaded by then, but does not export rocprofiler_configure.")
            }
            Missed::OutOfScope => format!(
                "{tool} was loaded by then, but its rocprofiler_configure was not in the global scope."
            ),
        }
    }

    pub fn advice(self, tool: &Module) -> String {
        let tool = tool.name();
        match self {
            Missed::LoadedLater => {
                format!("Load {tool} before the first GPU call, or make that call later.")
            }
            Missed::EntryHidden => format!(
                "Export rocprofiler_configure from {tool}, or call rocprofiler_force_configure \
                 before the first GPU call."
            ),
            Missed::OutOfScope => {
                format!("Name {tool} in {ROCP_TOOLS}, or open it with RTLD_GLOBAL.")
            }
        }
    }
}

/// Tools that asked to be taken on when rocprofiler-sdk had chosen its tools without them.
pub fn check(history: &History, process: &ProcessHistory) -> Vec<Finding> {
    let mut findings = Vec::new();
    for event in process.own_events() {
        if let Happening::ForceConfigure { tool } = event.what
            && let Some(result) = event.result.filter(|&result| result != 0)
            && !process.has_asked(tool)
        {
            let refusal = format!(
                "Its rocprofiler_force_configure{} was refused (status {result}).",
                event.caller.after("from")
            );
            let mut finding = tool_left_out(history, process, tool);
            finding.cause = Some(match finding.cause {
                Some(cause) => format!("{cause} {refusal}"),
                None => refusal,
            });
            findings.push(finding);
        }
    }
    findings
}

/// The finding for a tool that rocprofiler-sdk never asked, with the reason if that is known.
pub fn tool_left_out(history: &History, process: &ProcessHistory, tool: &Module) -> Finding {
    let name = tool.name();
    let summary = format!("the profiler started without {name}, which therefore records nothing");
    let finding = Finding::new(Kind::LostRegistration, &name, summary).without_race();
    let Some(start) = process.profiler_start() else {
        return finding;
    };
    let missed = Missed::at(process, tool, start);
    let mut advice = missed.advice(tool);
    let mut reason = String::new();
    if let Some(variable) = inherited_reason(process) {
        let origin = match history.writer_of(process, variable) {
            Some((parent, write)) => format!(
                ", which process {} had set{}",
                parent.pid,
                write.caller.after("in")
            ),
            None => String::new(),
        };
        reason = format!(", because the process had inherited {variable}{origin}");
        advice = format!("Unset {variable} for this process. {advice}");
    }
    let occasion = match start.what {
        Happening::Attach { tool: other, .. } => format!(" for {}", other.name()),
        _ => process.prompted_by(start),
    };
    let cause = format!(
        "rocprofiler-sdk was started on {}{occasion}{reason}. {}",
        start.thread,
        missed.in_words(tool)
    );
    finding.explained(cause, Some(advice))
}

/// The variable that made register start the profiler, in a process where no tool did.
fn inherited_reason(process: &ProcessHistory) -> Option<&'static str> {
    if process
        .events
        .iter()
        .any(|event| event.configured().is_some())
    {
        return None;
    }
    [FORCE_LOAD, REGISTER_LIBRARY].into_iter().find(|&name| {
        let value = process.variables.get(name);
        value.is_some_and(|value| !value.is_empty() && !is_off(value))
    })
}
