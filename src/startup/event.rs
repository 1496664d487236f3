//! One thing that happened while a process started up.

use std::ops::Range;
use std::path::PathBuf;

use super::{Domain, Runtime, code};
use crate::elf::Module;
use crate::finding::{Activity, Span};

#[derive(Debug, Clone)]
pub struct StartupEvent {
    pub what: Happening,
    pub tid: i32,
    pub thread: String,
    /// Nanoseconds of the monotonic clock.
    pub started: u64,
    /// `None` for a call that never returned.
    pub ended: Option<u64>,
    /// What a call returned. For a pointer or a `bool`, only whether it was null or false.
    pub result: Option<i32>,
    /// The position of the call that its thread was in.
    pub within: Option<usize>,
    pub caller: Caller,
    /// For a step of a hand-over in a whole start-up: its thread's frames, each a library and an offset.
    pub stack: Vec<(&'static Module, u64)>,
}

#[derive(Debug, Clone)]
pub enum Happening {
    Exec,
    Fork {
        child: i32,
        /// The parent's other threads, which a fork does not copy.
        left_behind: Vec<Sibling>,
    },
    /// With its wait status.
    Exit(i32),
    Load(Load),
    Unload(&'static Module),
    /// A `dlopen`, with the loader's reason if that failed.
    Open {
        name: String,
        is_global: bool,
        /// With `RTLD_DEEPBIND`, so that its own symbols come first.
        is_deep: bool,
        error: Option<String>,
    },
    /// A value of `None` unsets the variable.
    SetVariable {
        name: String,
        value: Option<String>,
    },
    /// A runtime's first call in a process. After a fork, also the first of each other function.
    Call {
        runtime: Runtime,
        library: &'static Module,
        function: &'static str,
        is_first: bool,
    },
    /// A runtime offers its table to rocprofiler-register.
    Register {
        name: String,
        table: u64,
        /// `None` where it was seen from inside.
        version: Option<u32>,
    },
    /// Register is asked to send the tables that it has again.
    Resend,
    /// Register hands a table to the profiler library.
    Deliver {
        name: String,
        profiler: &'static Module,
    },
    /// A tool asks rocprofiler-sdk to take it on.
    ForceConfigure {
        tool: &'static Module,
    },
    /// A copy of NVTX looks for its hook.
    NvtxStart {
        copy: &'static Module,
    },
    /// A tool is asked to attach, or asks to.
    Attach {
        entry: Entry,
        tool: &'static Module,
    },
    Unsubscribe,
    /// rocprofiler-sdk has a tool that it took on set itself up.
    Initialize {
        tool: &'static Module,
    },
    CreateContext,
    /// A context is to hear of a domain, whenever it has been started.
    AddService {
        context: u64,
        domain: Domain,
    },
    SwitchContext {
        context: u64,
        is_on: bool,
    },
    /// A tool asks for the tables themselves, for which it needs no context.
    Intercept,
    /// A tool opens a file, and empties it.
    WriteFile {
        tool: &'static Module,
        path: PathBuf,
    },
}

/// Another thread of the same process.
#[derive(Debug, Clone)]
pub struct Sibling {
    pub tid: i32,
    pub name: String,
    /// The library whose code started it, if that is known.
    pub starter: Option<&'static Module>,
}

/// The function through which a tool attaches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Entry {
    Configure,
    OnLoad,
    CudaInjection,
    /// Called by this copy of NVTX, which passes this function of its own.
    NvtxInjection {
        copy: Option<&'static Module>,
        tables: u64,
    },
    CuptiSubscribe,
    CuptiActivity,
    /// The hook that HIP and the legacy ROCTx have for roctracer.
    TracerCallback,
}

#[derive(Debug, Clone)]
pub struct Load {
    pub module: &'static Module,
    pub addresses: Range<u64>,
    pub origin: Origin,
    /// The `dlopen` that mapped it failed, so none of its code ran.
    pub has_failed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    /// It is the program.
    Program,
    Preloaded,
    NeededBy(&'static Module),
    /// With `dlopen`, from code in this module.
    OpenedBy(Option<&'static Module>),
}

/// Who made a call, as far as that is known.
#[derive(Debug, Clone, Default)]
pub struct Caller {
    /// A library, and an offset in it.
    pub code: Option<(&'static Module, u64)>,
    /// `work, app.py:3`
    pub python: Option<String>,
}

impl Entry {
    pub fn function(self) -> &'static str {
        match self {
            Entry::Configure => "rocprofiler_configure",
            Entry::OnLoad => "OnLoad",
            Entry::CudaInjection => "InitializeInjection",
            Entry::NvtxInjection { .. } => "InitializeInjectionNvtx2",
            Entry::CuptiSubscribe => "cuptiSubscribe",
            Entry::CuptiActivity => "cuptiActivityRegisterCallbacks",
            Entry::TracerCallback => "RegisterTracerCallback",
        }
    }

    fn is_success(self, result: i32) -> bool {
        match self {
            Entry::CuptiSubscribe | Entry::CuptiActivity => result == 0,
            Entry::TracerCallback => true,
            _ => result != 0,
        }
    }
}

impl StartupEvent {
    /// Something that takes no time, on a thread that has yet to be named.
    pub fn new(what: Happening, tid: i32, at: u64) -> Self {
        Self {
            what,
            tid,
            thread: String::new(),
            started: at,
            ended: Some(at),
            result: None,
            within: None,
            caller: Caller::default(),
            stack: Vec::new(),
        }
    }

    pub fn overlaps(&self, other: &StartupEvent) -> bool {
        self.started <= other.ended.unwrap_or(u64::MAX)
            && other.started <= self.ended.unwrap_or(u64::MAX)
    }

    pub fn span(&self) -> Span {
        let activity = match self.what {
            Happening::Exec | Happening::Fork { .. } | Happening::Exit(_) => Activity::Lifecycle,
            Happening::Load(_) | Happening::Unload(_) | Happening::Open { .. } => Activity::Load,
            Happening::SetVariable { .. } => Activity::Variable,
            Happening::Call { .. } | Happening::NvtxStart { .. } => Activity::Call,
            _ => Activity::Registration,
        };
        let is_refused =
            self.registers().is_some() && self.result.is_some_and(|result| result > code::NO_TOOLS);
        Span {
            thread: self.thread.clone(),
            activity,
            name: self.what.to_string(),
            started: self.started,
            ended: self.ended,
            result: self.result.map(i64::from),
            has_failed: is_refused,
        }
    }

    /// The library that was loaded, unless that failed.
    pub fn loaded(&self) -> Option<&Load> {
        match &self.what {
            Happening::Load(load) if !load.has_failed => Some(load),
            _ => None,
        }
    }

    /// The name under which a runtime offered its table.
    pub fn registers(&self) -> Option<&str> {
        match &self.what {
            Happening::Register { name, .. } => Some(name),
            _ => None,
        }
    }

    /// Whether it is a hand-over to a profiler or a tool, and that took it.
    pub fn has_succeeded(&self) -> bool {
        match (&self.what, self.result) {
            (Happening::Deliver { .. }, Some(result)) => result == 0,
            (Happening::Attach { entry, .. }, Some(result)) => entry.is_success(result),
            _ => false,
        }
    }

    /// The profiler or tool that attached by this event. regtest's own probe is none.
    pub fn attached(&self) -> Option<&'static Module> {
        let (Happening::Deliver {
            profiler: library, ..
        }
        | Happening::Attach { tool: library, .. }) = self.what
        else {
            return None;
        };
        (self.has_succeeded() && !library.is_probe()).then_some(library)
    }

    /// The tool that attached by this event, if that was through `function`.
    pub fn attached_by(&self, function: &str) -> Option<&'static Module> {
        match self.what {
            Happening::Attach { entry, .. } if entry.function() == function => self.attached(),
            _ => None,
        }
    }

    /// The tool that rocprofiler-sdk took on by this event.
    pub fn configured(&self) -> Option<&'static Module> {
        self.attached_by(Entry::Configure.function())
    }
}
