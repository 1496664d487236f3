//! Reads what a Python process's threads are doing, from outside.

mod free_threaded;

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use nix::unistd::Pid;
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};

use super::calls::PYTHON_MODULE;
use crate::arch::Registers;
use crate::elf::{Module, file_name};
use crate::finding::Frame;
use crate::inspect::Wait;
use crate::space::AddressSpace;

/// The interpreter's one global, which has the GIL in it.
const RUNTIME: &str = "_PyRuntime";

/// The functions by which native code asks for the GIL.
pub const GIL_REQUESTS: [&str; 3] = [
    "PyGILState_Ensure",
    "PyEval_RestoreThread",
    "PyEval_AcquireThread",
];

pub struct PythonThread {
    /// What `pthread_self` gives it.
    pub pointer: u64,
    pub has_gil: bool,
    /// Innermost first. Each list has the frames that one call of the interpreter's loop runs.
    pub frames: Vec<Vec<Frame>>,
}

/// Whether it is in the module by which regtest follows lines.
pub fn is_of_regtest(frame: &Frame) -> bool {
    (frame.source.as_ref()).is_some_and(|source| source.starts_with(PYTHON_MODULE))
}

fn frame(function: String, path: &str, line: i32) -> Frame {
    let is_installed = ["/lib/python", "-packages/", "<frozen ", PYTHON_MODULE]
        .iter()
        .any(|part| path.contains(part));
    Frame {
        function,
        library: "Python".into(),
        source: Some(format!("{}:{line}", file_name(path))),
        is_runtime: false,
        is_own: !is_installed,
    }
}

/// Whether the frame at this offset is that of the loop in which Python runs its own frames.
pub fn is_interpreter_loop(module: &Module, offset: u64) -> bool {
    let start = module.export("_PyEval_EvalFrameDefault");
    start.is_some_and(|start| module.is_part_of(start, offset))
}

/// None unless the process is Python. Only a thread that is stopped has frames that stand still.
pub fn threads(process: Pid, space: &AddressSpace) -> Vec<PythonThread> {
    let mut cores = space
        .modules()
        .iter()
        .filter(|library| library.module.is_python());
    let Some(runtime) = cores.find_map(|core| core.export(RUNTIME)) else {
        return Vec::new();
    };
    if let Some(threads) = free_threaded::threads(&space.memory, runtime) {
        return threads;
    }
    let config = Config {
        // It would otherwise use ptrace, which is ours.
        blocking: LockingStrategy::NonBlocking,
        ..Config::default()
    };
    let traces = PythonSpy::new(process.as_raw(), &config).and_then(|mut spy| {
        // A thread that still runs may change its frames under the first reading.
        read_stacks(&mut spy).or_else(|_| read_stacks(&mut spy))
    });
    let traces = traces.inspect_err(|error| log::debug!("no Python frames: {error:#}"));
    let traces = traces.unwrap_or_default().into_iter();
    traces.map(PythonThread::from).collect()
}

/// py-spy trusts what it reads, and may panic on a frame that was half written.
fn read_stacks(spy: &mut PythonSpy) -> Result<Vec<py_spy::StackTrace>> {
    catch_unwind(AssertUnwindSafe(|| spy.get_stack_traces()))
        .map_err(|_| anyhow!("a frame changed while it was read"))?
}

pub fn find<'a>(threads: &'a [PythonThread], registers: &Registers) -> Option<&'a PythonThread> {
    let pointer = registers.thread_pointer();
    threads.iter().find(|thread| thread.pointer == pointer)
}

/// A thread that wants the GIL waits for it 5 ms at a time.
pub fn waits_for_gil(tid: Pid, wait: Wait, space: &AddressSpace) -> bool {
    let is_gil = |address: u64| {
        space.module_at(address).is_some_and(|library| {
            let offset = address - library.bias;
            library.module.is_python() && library.module.is_in_variable(offset, RUNTIME)
        })
    };
    wait == Wait::Gil || wait == Wait::Timed && Wait::object_of(tid).is_some_and(is_gil)
}

impl From<py_spy::StackTrace> for PythonThread {
    fn from(trace: py_spy::StackTrace) -> Self {
        let convert = |own: &py_spy::Frame| frame(own.name.clone(), &own.filename, own.line);
        let calls = trace
            .frames
            .split_inclusive(|own| own.is_entry || own.is_shim_entry);
        Self {
            pointer: trace.thread_id,
            has_gil: trace.owns_gil,
            frames: calls
                .map(|call| call.iter().map(convert).collect())
                .collect(),
        }
    }
}

impl PythonThread {
    /// `work, app.py:3`: the program's own line if there is one, and not a package's.
    pub fn own_line(&self) -> Option<String> {
        let mut frames = self
            .frames
            .iter()
            .flatten()
            .filter(|frame| !is_of_regtest(frame));
        let frame = frames
            .clone()
            .find(|frame| frame.is_own)
            .or(frames.next())?;
        Some(format!("{}, {}", frame.function, frame.source.as_ref()?))
    }
}
