//! The doctor's warnings: what is likely to leave a trace empty, though nothing failed.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::environment::{BlockingSwitch, NVTX_INJECTION, Named, REGISTER_LIBRARY, ROCP_TOOLS};

/// Libraries and callers are in words already, as in "start in libfoo.so".
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Warning {
    ToolDropped {
        tool: String,
    },
    RegisterLibraryInherited {
        library: String,
    },
    Obstacle(BlockingSwitch),
    PreloadNeverLoaded(Named),
    ToolNeverLoaded {
        tool: Named,
        exists: bool,
    },
    ToolNeverAsked(Named),
    ToolDeclined {
        tool: String,
        function: &'static str,
    },
    /// It exports its entry point or hides it, and a runtime has registered without it.
    ToolUnseen {
        tool: String,
        runtime: String,
        is_hidden: bool,
    },
    ToolPassedOver {
        tool: String,
        profiler: String,
    },
    ProfilerWithoutTool {
        profiler: String,
    },
    LeftBehind {
        programs: Vec<String>,
    },
    VariablesDropped {
        launcher: String,
        program: String,
        names: Vec<String>,
    },
    /// A refusal that would lose a trace under a profiler, or loses only a minor one.
    Refused {
        cause: String,
        has_profiler: bool,
    },
    CompilerTableMissed {
        start: String,
    },
    CannotRegister {
        runtime: String,
        library: String,
    },
    SubscriberRefused {
        tool: String,
        status: i32,
        first: Option<String>,
    },
    NvtxUnhooked {
        unhooked: Vec<String>,
        hooked: Vec<String>,
        tool: String,
        has_started_early: bool,
    },
    FailedAfterFork {
        cause: String,
    },
    ExitHandlersSkipped {
        program: String,
        is_fork: bool,
        function: &'static str,
        tool: String,
    },
    LegacyRoctxShadows {
        legacy: String,
        sdk: String,
    },
    TwoCopies {
        name: String,
        copies: [String; 2],
    },
    ToolRecordsNothing {
        tool: String,
        why: WhyNoRecords,
    },
    InitializeFailed {
        tool: String,
        status: i32,
    },
    OutputShared {
        tool: String,
        path: String,
        processes: usize,
    },
    PreloadsCutShort {
        program: String,
        preloads: String,
    },
    CannotAttachLater {
        error: String,
    },
    OlderCopy {
        cause: String,
    },
    Misbound {
        binding: String,
        advice: String,
    },
}

/// Why a tool that rocprofiler-sdk has taken on hears of nothing.
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub enum WhyNoRecords {
    #[error("its initialize failed (status {0}) and started no context, which the SDK ignores")]
    InitializeFailed(i32),
    #[error("it made no context, and so asked for nothing")]
    NoContext,
    #[error("the context that it made was never started")]
    NeverStarted,
    #[error("it asked for {asked}, and the program used only {used}")]
    OtherDomains { asked: String, used: String },
    #[error(
        "its context was paused{by} before the first call that it would trace, and never resumed"
    )]
    Paused { by: String },
}

impl Warning {
    /// In a few words, what a profiler that was asked for is known not to get.
    pub fn loss(&self) -> Option<String> {
        match self {
            Warning::ToolDropped { tool }
            | Warning::ToolDeclined { tool, .. }
            | Warning::ToolRecordsNothing { tool, .. }
            | Warning::ToolNeverLoaded {
                tool: Named { entry: tool, .. },
                ..
            }
            | Warning::ToolNeverAsked(Named { entry: tool, .. }) => {
                Some(format!("{} records nothing", tool.rsplit('/').next()?))
            }
            Warning::OutputShared { .. } => Some("one process's trace overwrites another's".into()),
            _ => None,
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Warning::ToolDropped { tool } => write!(
                f,
                "rocprofiler-sdk drops {tool}, the last entry of {ROCP_TOOLS}; \
                 end the list with a colon"
            ),
            Warning::RegisterLibraryInherited { library } => write!(
                f,
                "{REGISTER_LIBRARY} is inherited, so the runtimes' tables go to {library} unless \
                 another profiler library is preloaded or linked; unset it unless you mean that"
            ),
            Warning::Obstacle(obstacle) => obstacle.fmt(f),
            Warning::PreloadNeverLoaded(Named { variable, entry }) => {
                write!(f, "{entry}, named in {variable}, never loaded")
            }
            Warning::ToolNeverLoaded { tool, exists } => write!(
                f,
                "{}, named in {}, never loaded, since no runtime asked for it{}",
                tool.entry,
                tool.variable,
                if *exists {
                    ""
                } else {
                    "; nor is there such a file"
                }
            ),
            Warning::ToolNeverAsked(Named { variable, entry }) => write!(
                f,
                "{entry}, named in {variable}, was loaded but never asked to attach, \
                 so it records nothing"
            ),
            Warning::ToolDeclined { tool, function } => write!(
                f,
                "{tool} was asked to attach, and its {function} declined, so it records nothing"
            ),
            Warning::ToolUnseen {
                tool,
                runtime,
                is_hidden: true,
            } => write!(
                f,
                "{tool} has a rocprofiler_configure but does not export it, \
                 so {runtime} registered without it; export it if that tool is meant to trace"
            ),
            Warning::ToolUnseen { tool, runtime, .. } => write!(
                f,
                "{tool} is a tool, and was never asked: {runtime} had registered before it was in \
                 the global scope; if it is meant to trace, name it in {ROCP_TOOLS}"
            ),
            Warning::ToolPassedOver { tool, profiler } => write!(
                f,
                "{tool} is a tool, but the tables went to {profiler}, which never asked it to attach"
            ),
            Warning::LeftBehind { programs } => write!(
                f,
                "the command ended while {} still ran in the background, and so did the watch; \
                 what that would have done is not known, so have the command wait for it",
                programs.join(" and ")
            ),
            Warning::ProfilerWithoutTool { profiler } => write!(
                f,
                "{profiler} got the runtimes' tables, but no tool attached to it, \
                 so nothing is recorded; name one in {ROCP_TOOLS}"
            ),
            Warning::VariablesDropped {
                launcher,
                program,
                names,
            } => write!(
                f,
                "{launcher} dropped {} when it started {program}, which then used a runtime with \
                 no profiler; have it pass them on, or put the profiler after it",
                names.join(" and ")
            ),
            Warning::Refused {
                cause,
                has_profiler: true,
            } => write!(f, "{cause} Its calls cannot be traced."),
            Warning::Refused { cause, .. } => write!(
                f,
                "{cause} No profiler was attached; under one, that would lose a trace."
            ),
            Warning::CompilerTableMissed { start } => write!(
                f,
                "HIP's compiler table was offered{start} before the tool was there, so calls such \
                 as __hipPushCallConfiguration are not traced; HIP's own API is another table"
            ),
            Warning::CannotRegister { runtime, library } => write!(
                f,
                "{runtime} was used from {library}, which is built without rocprofiler-register, \
                 so rocprofiler-sdk cannot trace it"
            ),
            Warning::SubscriberRefused {
                tool,
                status,
                first: Some(first),
            } => write!(
                f,
                "cuptiSubscribe was refused (status {status}) for {tool}, because {first} had \
                 subscribed first; CUPTI takes one subscriber, so run one profiler at a time"
            ),
            Warning::SubscriberRefused { tool, status, .. } => write!(
                f,
                "cuptiSubscribe failed (status {status}) for {tool}, so it gets no callbacks"
            ),
            Warning::NvtxUnhooked {
                unhooked,
                hooked,
                tool,
                has_started_early,
            } => {
                write!(f, "each library has its own copy of NVTX, and ")?;
                write!(
                    f,
                    "the one in {} did not call {tool}",
                    unhooked.join(" and ")
                )?;
                if !hooked.is_empty() {
                    write!(f, ", as that in {} did", hooked.join(" and "))?;
                }
                if *has_started_early {
                    write!(f, "; it started before {NVTX_INJECTION} was set, ")?;
                    write!(
                        f,
                        "so its ranges are lost; set that before the program starts"
                    )
                } else {
                    write!(f, ", so its ranges are lost; ")?;
                    write!(f, "a hook in {NVTX_INJECTION} reaches every copy")
                }
            }
            Warning::FailedAfterFork { cause } | Warning::OlderCopy { cause } => f.write_str(cause),
            Warning::ToolRecordsNothing { tool, why } => {
                write!(f, "{tool} attached, but records nothing: {why}")
            }
            Warning::InitializeFailed { tool, status } => write!(
                f,
                "the initialize of {tool} failed (status {status}), which the SDK ignores, so it may be only half set up"
            ),
            Warning::OutputShared {
                tool,
                path,
                processes,
            } => write!(
                f,
                "{tool} wrote {path} anew in each of {processes} processes, so one's trace overwrites another's; \
                 give each a file of its own (in rocprofv3, put %pid% into the name)"
            ),
            Warning::PreloadsCutShort { program, preloads } => write!(
                f,
                "{program} left by _exit, which skips the exit handlers of the preloaded {preloads}; \
                 a profiler that writes from one loses its output, so have it call exit"
            ),
            Warning::CannotAttachLater { error } => write!(
                f,
                "rocprofiler-register could not open the library through which a profiler attaches later: {error}"
            ),
            Warning::Misbound { binding, advice } => write!(
                f,
                "{binding} Each of the two has its own variables, which may be why the run failed. {advice}"
            ),
            Warning::ExitHandlersSkipped {
                program,
                is_fork,
                function,
                tool,
            } => write!(
                f,
                "{}{program} used a runtime under {tool} and then left by {function}, which skips \
                 exit handlers; a tool that writes from one, as rocprofv3 does, loses that \
                 process's trace, so have it call exit{}",
                if *is_fork { "a forked child of " } else { "" },
                if *is_fork {
                    " (in Python's multiprocessing, use the spawn method)"
                } else {
                    ""
                }
            ),
            Warning::LegacyRoctxShadows { legacy, sdk } => write!(
                f,
                "the legacy ROCTx {legacy} shadows the SDK's {sdk}, \
                 so ranges miss rocprofiler-sdk; preload the SDK's first"
            ),
            Warning::TwoCopies {
                name,
                copies: [one, other],
            } => write!(
                f,
                "two copies of {name} are loaded at once: {one} and {other}; \
                 that often works, but can clash"
            ),
        }
    }
}

/// A report's JSON gives a warning as its text.
impl Serialize for Warning {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
