//! Events and their callers in words, for causes, warnings and timelines.

use std::fmt;

use nix::sys::signal::Signal;

use super::{Caller, Entry, Happening, Load, Origin, ProcessHistory, StartupEvent};

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Origin::Program => write!(f, "the program"),
            Origin::Preloaded => write!(f, "LD_PRELOAD"),
            Origin::NeededBy(module) => write!(f, "needed by {}", module.name()),
            Origin::OpenedBy(Some(module)) => write!(f, "opened by {}", module.name()),
            Origin::OpenedBy(None) => write!(f, "opened by the program"),
        }
    }
}

impl Load {
    /// `/opt/lib/libfoo.so (needed by app)`
    pub fn in_words(&self) -> String {
        format!("{} ({})", self.module.label, self.origin)
    }
}

impl Caller {
    /// `count_devices in libcount.so (main, app.py:2)`, or as much of that as is known.
    pub fn in_words(&self) -> Option<String> {
        let native = self
            .code
            .map(|(module, offset)| match module.name_at(offset) {
                Some(function) => format!("{function} in {}", module.name()),
                None => module.name_and_offset(offset),
            });
        match (native, &self.python) {
            (Some(native), Some(python)) => Some(format!("{native} ({python})")),
            (None, Some(python)) => Some(format!("Python ({python})")),
            (native, None) => native,
        }
    }

    /// The same after `preposition`, with a space in front; nothing if the caller is not known.
    pub fn after(&self, preposition: &str) -> String {
        self.in_words()
            .map_or(String::new(), |words| format!(" {preposition} {words}"))
    }
}

impl ProcessHistory {
    /// ` by hipInit from …`: what set a runtime's start going, if that is known.
    pub fn prompted_by(&self, event: &StartupEvent) -> String {
        let is_first_call = |outer: &&StartupEvent| matches!(outer.what, Happening::Call { .. });
        let calls = std::iter::once(event).chain(self.calls_around(event));
        match calls.filter(is_first_call).last() {
            Some(call) => format!(" by {}{}", call.what, call.caller.after("from")),
            None => event.caller.after("by a call from"),
        }
    }
}

pub fn signal_name(signal: i32) -> String {
    match Signal::try_from(signal) {
        Ok(known) => known.to_string(),
        Err(_) => format!("signal {signal}"),
    }
}

/// A line of a timeline, without the thread and the result.
impl fmt::Display for Happening {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Happening::Exec => write!(f, "starts"),
            Happening::Fork { child, .. } => write!(f, "forks process {child}"),
            Happening::Exit(status) if libc::WIFSIGNALED(*status) => {
                write!(f, "dies of {}", signal_name(libc::WTERMSIG(*status)))
            }
            Happening::Exit(status) => {
                write!(f, "exits with status {}", libc::WEXITSTATUS(*status))
            }
            Happening::Load(load) => write!(f, "loads {}", load.module.name()),
            Happening::Unload(module) => write!(f, "unloads {}", module.name()),
            Happening::Open {
                name,
                error: Some(error),
                ..
            } => write!(f, "cannot load {name}: {error}"),
            Happening::Open { name, .. } => write!(f, "opens {name}"),
            Happening::SetVariable {
                name,
                value: Some(value),
            } => write!(f, "sets {name}={value}"),
            Happening::SetVariable { name, .. } => write!(f, "unsets {name}"),
            Happening::Call { function, .. } => write!(f, "{function}"),
            Happening::Register { name, .. } => write!(f, "{name} registers"),
            Happening::Resend => write!(f, "register sends its tables again"),
            Happening::Deliver { name, profiler } => {
                write!(f, "{} gets the {name} table", profiler.name())
            }
            Happening::ForceConfigure { tool } => {
                write!(f, "rocprofiler_force_configure for {}", tool.name())
            }
            Happening::NvtxStart { copy } => write!(f, "NVTX starts in {}", copy.name()),
            Happening::Attach {
                entry:
                    Entry::NvtxInjection {
                        copy: Some(copy), ..
                    },
                tool,
            } => write!(f, "{} hooks the NVTX in {}", tool.name(), copy.name()),
            Happening::Attach { entry, tool } => {
                write!(f, "{} for {}", entry.function(), tool.name())
            }
            Happening::Unsubscribe => write!(f, "cuptiUnsubscribe"),
            Happening::Initialize { tool } => write!(f, "initialize for {}", tool.name()),
            Happening::CreateContext => write!(f, "creates a context"),
            Happening::AddService { context, domain } => {
                write!(f, "context {context} asks for {domain}")
            }
            Happening::SwitchContext {
                context,
                is_on: true,
            } => write!(f, "starts context {context}"),
            Happening::SwitchContext { context, .. } => write!(f, "stops context {context}"),
            Happening::Intercept => write!(f, "asks for the tables themselves"),
            Happening::WriteFile { tool, path } => {
                write!(f, "{} writes {}", tool.name(), path.display())
            }
        }
    }
}
