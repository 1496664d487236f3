//! Reads what a Python process's threads are doing, from outside.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use nix::unistd::Pid;
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};

use crate::arch::Registers;
use crate::elf::{Mapped, Purpose, file_name};
use crate::finding::Frame;
use crate::inspect::Wait;
use crate::space::AddressSpace;

/// The interpreter's one global, which has the GIL in it.
const RUNTIME: &str = "_PyRuntime";

pub struct PythonThread {
    /// What `pthread_self` gives it.
    pointer: u64,
    pub has_gil: bool,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// The first of them that is in no installed package.
    own: Option<usize>,
}

fn is_python(library: &Mapped) -> bool {
    library.module.purpose() == Purpose::Interpreter && library.export(RUNTIME).is_some()
}

/// None unless the process is Python. Only a thread that is stopped has frames that stand still.
pub fn threads(process: Pid, space: &AddressSpace) -> Vec<PythonThread> {
    if !space.modules().iter().any(is_python) {
        return Vec::new();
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
            is_python(&library) && library.module.is_in_variable(offset, RUNTIME)
        })
    };
    wait == Wait::Timed && Wait::object_of(tid).is_some_and(is_gil)
}

impl From<py_spy::StackTrace> for PythonThread {
    fn from(trace: py_spy::StackTrace) -> Self {
        let is_own = |frame: &py_spy::Frame| !frame.filename.contains("/lib/python");
        let convert = |frame: &py_spy::Frame| Frame {
            function: frame.name.clone(),
            library: "Python".into(),
            source: Some(format!("{}:{}", file_name(&frame.filename), frame.line)),
            is_runtime: false,
        };
        Self {
            pointer: trace.thread_id,
            has_gil: trace.owns_gil,
            frames: trace.frames.iter().map(convert).collect(),
            own: trace.frames.iter().position(is_own),
        }
    }
}

impl PythonThread {
    /// `work, app.py:3`: the program's own line if there is one, and not a package's.
    pub fn own_line(&self) -> Option<String> {
        let frame = self.frames.get(self.own.unwrap_or(0))?;
        Some(format!("{}, {}", frame.function, frame.source.as_ref()?))
    }
}
