//! The functions of a library whose calls are events of the start-up.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use crate::elf::Module;
use crate::startup::{Domain, Entry, Runtime};
use crate::workers::lock;

/// How much of a start-up is recorded.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    /// Loads, and each step from a runtime to a profiler. A run hardly notices that.
    HandOver,
    /// Also first calls, failed loads, writes to variables and what tools ask for, each with its caller.
    Whole,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Hook {
    Register,
    Resend,
    Deliver,
    ForceConfigure,
    /// A tool's own entry point.
    Tool(Entry),
    NvtxTool,
    /// A function to which a tool passes its callback, as the argument with this index.
    Subscription(Entry, usize),
    Unsubscribe,
    /// The function that a tool's `rocprofiler_configure` has named.
    Initialize,
    CreateContext,
    AddService(TracingService),
    SwitchContext {
        is_on: bool,
    },
    Intercept,
    /// `open` or `openat`, whose path is the argument with this index.
    OpenFile(usize),
    Api(Runtime, &'static str),
    Open,
    /// Where the loader gives up, with its reason.
    LoaderError,
    GetVariable,
    SetVariable,
    PutVariable,
    UnsetVariable,
    /// Where a process begins to run its exit handlers.
    Exit,
    Connect,
}

/// How a service of rocprofiler-sdk says what it is to hear of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TracingService {
    CallbackKind,
    BufferKind,
    Always(Domain),
}

impl TracingService {
    fn of(function: &str) -> Option<Self> {
        let name = function.strip_prefix("rocprofiler_configure_")?;
        Some(match name.strip_suffix("_service")? {
            "callback_tracing" => Self::CallbackKind,
            "buffer_tracing" => Self::BufferKind,
            "external_correlation_id_request" => Self::Always(Domain::Bookkeeping),
            name if name.contains("dispatch") => Self::Always(Domain::GpuWork),
            _ => Self::Always(Domain::Other),
        })
    }
}

const OF_CONTEXTS: [(&str, Hook); 4] = [
    ("rocprofiler_create_context", Hook::CreateContext),
    (
        "rocprofiler_start_context",
        Hook::SwitchContext { is_on: true },
    ),
    (
        "rocprofiler_stop_context",
        Hook::SwitchContext { is_on: false },
    ),
    (
        "rocprofiler_at_intercept_table_registration",
        Hook::Intercept,
    ),
];

/// libc's own, which are watched only once a tool is there.
pub const FILE_OPENERS: [(&str, Hook); 2] = [
    ("open64", Hook::OpenFile(0)),
    ("openat64", Hook::OpenFile(1)),
];

const HAND_OVERS: [(&str, Hook); 16] = [
    ("rocprofiler_register_library_api_table", Hook::Register),
    (
        "rocprofiler_register_invoke_all_registrations",
        Hook::Resend,
    ),
    (
        "rocprofiler_register_invoke_nonpropagated_registrations",
        Hook::Resend,
    ),
    ("rocprofiler_set_api_table", Hook::Deliver),
    ("rocprofiler_force_configure", Hook::ForceConfigure),
    ("rocprofiler_configure", Hook::Tool(Entry::Configure)),
    ("OnLoad", Hook::Tool(Entry::OnLoad)),
    ("InitializeInjection", Hook::Tool(Entry::CudaInjection)),
    ("InitializeInjectionNvtx2", Hook::NvtxTool),
    ("InitializeInjectionNvtx2Preinject", Hook::NvtxTool),
    (
        "cuptiSubscribe",
        Hook::Subscription(Entry::CuptiSubscribe, 1),
    ),
    (
        "cuptiSubscribe_v2",
        Hook::Subscription(Entry::CuptiSubscribe, 1),
    ),
    (
        "cuptiActivityRegisterCallbacks",
        Hook::Subscription(Entry::CuptiActivity, 1),
    ),
    ("cuptiUnsubscribe", Hook::Unsubscribe),
    (
        "hipRegisterTracerCallback",
        Hook::Subscription(Entry::TracerCallback, 0),
    ),
    (
        "roctxRegisterTracerCallback",
        Hook::Subscription(Entry::TracerCallback, 0),
    ),
];

/// Whatever stands in front of these ends up calling libc's or the loader's own.
const IN_C_RUNTIME: [(&str, Hook); 9] = [
    ("connect", Hook::Connect),
    ("dlopen", Hook::Open),
    ("_dl_signal_exception", Hook::LoaderError),
    ("getenv", Hook::GetVariable),
    ("setenv", Hook::SetVariable),
    ("putenv", Hook::PutVariable),
    ("unsetenv", Hook::UnsetVariable),
    ("exit", Hook::Exit),
    ("quick_exit", Hook::Exit),
];

impl Hook {
    pub fn is_part_of(self, detail: Detail) -> bool {
        match self {
            // Which of two ROCTx libraries is called decides whether ranges reach the profiler.
            Hook::Api(Runtime::Roctx, _) => true,
            Hook::Api(..)
            | Hook::CreateContext
            | Hook::AddService(_)
            | Hook::SwitchContext { .. }
            | Hook::Intercept
            | Hook::Open
            | Hook::LoaderError
            | Hook::GetVariable
            | Hook::SetVariable
            | Hook::PutVariable
            | Hook::UnsetVariable
            | Hook::Exit => detail == Detail::Whole,
            _ => true,
        }
    }
}

/// Each hook with its offset. A library is read once, for all trials.
pub fn hooks_in(module: &'static Module) -> &'static [(u64, Hook)] {
    type Known = HashMap<&'static Module, &'static [(u64, Hook)]>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    lock(&KNOWN)
        .entry(module)
        .or_insert_with(|| find_hooks(module).leak())
}

/// Whether the library is a runtime or rocprofiler-register, and so only passes a call on.
pub fn is_go_between(module: &'static Module) -> bool {
    let mut hooks = hooks_in(module).iter();
    hooks.any(|(_, hook)| matches!(hook, Hook::Api(..) | Hook::Register))
}

fn find_hooks(module: &'static Module) -> Vec<(u64, Hook)> {
    if module.is_regtest {
        return Vec::new();
    }
    let exports = module.exported_functions();
    let mut named = [&HAND_OVERS[..], &OF_CONTEXTS].concat();
    if module.is_c_library() {
        named.extend(IN_C_RUNTIME);
    }
    let mut hooks = Vec::new();
    for &(name, offset) in &exports {
        let found = named.iter().find(|(known, _)| *known == name);
        let hook = found
            .map(|&(_, hook)| hook)
            .or_else(|| TracingService::of(name).map(Hook::AddService));
        hooks.extend(hook.map(|hook| (offset, hook)));
    }

    let api = exports.iter().filter(|(name, _)| Runtime::may_own(name));
    let has_export = |wanted: &str| api.clone().any(|&(name, _)| name == wanted);
    for runtime in Runtime::all_in(module, has_export) {
        let functions = api.clone().filter(|(name, _)| runtime.is_started_by(name));
        hooks.extend(functions.map(|&(name, offset)| (offset, Hook::Api(runtime, name))));
    }
    hooks
}
