//! Events and their callers in words, for causes, warnings and timelines.

use std::fmt;

use nix::sys::signal::Signal;

use super::{Caller, Entry, Event, Load, Origin, Process, What};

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
                None => format!("{}+{offset:#x}", module.name()),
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

impl Process {
    /// ` by hipInit, called from …`: what set a runtime's start going, if that is known.
    pub fn prompted_by(&self, event: &Event) -> String {
        let is_first_call = |outer: &&Event| matches!(outer.what, What::Call { .. });
        let calls = std::iter::once(event).chain(self.calls_around(event));
        match calls.filter(is_first_call).last() {
            Some(call) => format!(" by {}{}", call.what, call.caller.after("from")),
            None => event.caller.after("by a call from"),
        }
    }
}

/// A line of a timeline, without the thread and the result.
impl fmt::Display for What {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            What::Exec => write!(f, "starts"),
            What::Fork { child, .. } => write!(f, "forks process {child}"),
            What::Exit(status) if libc::WIFSIGNALED(*status) => {
                match Signal::try_from(libc::WTERMSIG(*status)) {
                    Ok(signal) => write!(f, "dies of {signal}"),
                    Err(_) => write!(f, "dies of signal {}", libc::WTERMSIG(*status)),
                }
            }
            What::Exit(status) => write!(f, "exits with status {}", libc::WEXITSTATUS(*status)),
            What::Load(load) => write!(f, "loads {}", load.module.name()),
            What::Unload(module) => write!(f, "unloads {}", module.name()),
            What::Open {
                name,
                error: Some(error),
                ..
            } => write!(f, "cannot load {name}: {error}"),
            What::Open { name, .. } => write!(f, "opens {name}"),
            What::SetVariable {
                name,
                value: Some(value),
            } => write!(f, "sets {name}={value}"),
            What::SetVariable { name, .. } => write!(f, "unsets {name}"),
            What::Call { function, .. } => write!(f, "{function}"),
            What::Register { name, .. } => write!(f, "{name} registers"),
            What::Resend => write!(f, "register sends its tables again"),
            What::Deliver { name, profiler } => {
                write!(f, "{} gets the {name} table", profiler.name())
            }
            What::ForceConfigure { tool } => {
                write!(f, "rocprofiler_force_configure for {}", tool.name())
            }
            What::NvtxStart { copy } => write!(f, "NVTX starts in {}", copy.name()),
            What::Attach {
                entry:
                    Entry::NvtxInjection {
                        copy: Some(copy), ..
                    },
                tool,
            } => write!(f, "{} hooks the NVTX in {}", tool.name(), copy.name()),
            What::Attach { entry, tool } => write!(f, "{} for {}", entry.function(), tool.name()),
            What::Unsubscribe => write!(f, "cuptiUnsubscribe"),
            What::Initialize { tool } => write!(f, "initialize for {}", tool.name()),
            What::CreateContext => write!(f, "creates a context"),
            What::AddService { context, domain } => {
                write!(f, "context {context} asks for {domain}")
            }
            What::SwitchContext {
                context,
                is_on: true,
            } => write!(f, "starts context {context}"),
            What::SwitchContext { context, .. } => write!(f, "stops context {context}"),
            What::Intercept => write!(f, "asks for the tables themselves"),
            What::WriteFile { tool, path } => {
                write!(f, "{} writes {}", tool.name(), path.display())
            }
        }
    }
}
