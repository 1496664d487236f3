//! Takes the stacks of stopped threads. Naming the frames is slow, and waits until one is reported.

use fnv::FnvHashMap;

use super::python::{self, PythonThread};
use crate::arch::{self, Registers};
use crate::elf::{Mapped, Module, Purpose};
use crate::finding::{Frame, Stack};
use crate::space::AddressSpace;
use crate::tracee::Stopped;

#[derive(Clone, Copy)]
struct RawFrame {
    module: Option<&'static Module>,
    /// Into the module, or else a bare address.
    offset: u64,
}

#[derive(Clone, Default)]
pub struct RawStack {
    frames: Vec<RawFrame>,
    /// The first frame that is no signal handler's.
    interrupted: usize,
    /// The function whose first call has led into the loader, to be bound.
    pub lazy_call: Option<&'static str>,
    /// By call of the interpreter's loop.
    python: Vec<Vec<Frame>>,
    python_line: Option<String>,
}

/// A stack, with whose it is and what the thread was doing.
#[derive(Clone)]
pub struct ThreadStack {
    pub thread: String,
    /// Which test thread it is, or carries on as.
    pub test_thread: Option<usize>,
    pub state: String,
    pub stack: RawStack,
    /// In a hang.
    pub waiting: Option<Waiting>,
}

#[derive(Clone, Copy)]
pub struct Waiting {
    pub tid: i32,
    pub process: i32,
    /// Only another thread of its process could wake it.
    pub needs_sibling: bool,
    /// The thread that has the lock which it wants.
    pub holder: Option<i32>,
}

impl RawFrame {
    fn if_tested(&self) -> Option<(&'static Module, u64)> {
        let module = self.module.filter(|module| !module.is_infrastructure())?;
        Some((module, self.offset))
    }
}

fn lazy_call(frames: &[arch::UnwoundFrame], space: &AddressSpace) -> Option<&'static str> {
    let binding = frames.iter().find_map(|frame| frame.binding)?;
    let bias = space.memory.word(binding.link_map)?;
    let importer = space.modules().iter().find(|mapped| mapped.bias == bias)?;
    importer.module.lazy_import(binding.index as usize)
}

impl RawStack {
    pub fn take(thread: &Stopped, space: &AddressSpace) -> Self {
        Self::take_with(thread, space, &[])
    }

    /// With the thread's frames of Python, if it is one of these.
    pub fn take_with(thread: &Stopped, space: &AddressSpace, python: &[PythonThread]) -> Self {
        match thread.registers().filter(Registers::is_native) {
            Some(registers) => Self::unwind(registers, space, python),
            None => Self::default(),
        }
    }

    pub fn unwind(registers: Registers, space: &AddressSpace, python: &[PythonThread]) -> Self {
        let tables = space.modules().iter().map(Mapped::unwind_tables).collect();
        let mut unwound = arch::unwind(registers, tables, |address| space.memory.word(address));
        // Our own frames, and the thread start-up below them, are the same in every report.
        let is_ours = |frame: &arch::UnwoundFrame| {
            let mapped = space.module_at(frame.address);
            mapped.is_some_and(|mapped| mapped.module.is_regtest)
        };
        // The main thread's very last frame is the program's entry point, below libc's start-up.
        unwound.pop_if(|frame| is_ours(frame));
        unwound.truncate(unwound.iter().rposition(is_ours).unwrap_or(unwound.len()));

        let mut stack = Self {
            lazy_call: lazy_call(&unwound, space),
            ..Self::default()
        };
        for frame in unwound {
            if frame.was_interrupted {
                stack.interrupted = stack.frames.len();
            }
            if !is_ours(&frame) {
                let mapped = space.module_at(frame.address);
                stack.frames.push(RawFrame {
                    module: mapped.map(|mapped| mapped.module),
                    offset: frame.address - mapped.map_or(0, |mapped| mapped.bias),
                });
            }
        }
        if let Some(found) = python::find(python, &registers) {
            stack.python = found.frames.clone();
            stack.python_line = found.own_line();
        }
        stack
    }

    pub fn python_line(&self) -> Option<&str> {
        self.python_line.as_deref()
    }

    /// As a report shows it.
    pub fn shown(&self, thread: String, state: &str) -> Stack {
        let labelled = ThreadStack {
            thread,
            test_thread: None,
            state: state.into(),
            stack: self.clone(),
            waiting: None,
        };
        labelled.symbolise()
    }

    pub fn modules(&self) -> impl Iterator<Item = &'static Module> {
        self.frames.iter().filter_map(|frame| frame.module)
    }

    pub fn is_in_signal_handler(&self) -> bool {
        self.interrupted > 0
    }

    /// The frames under test, innermost first. A crash handler is not to blame for its crash.
    fn suspects(&self) -> impl Iterator<Item = (&'static Module, u64)> {
        let (handler, interrupted) = self.frames.split_at(self.interrupted);
        let frames = interrupted.iter().chain(handler);
        frames.filter_map(RawFrame::if_tested)
    }

    /// The innermost frame that is under test.
    fn culprit(&self) -> Option<(&'static Module, u64)> {
        self.suspects().next()
    }

    /// The culprit, or whoever had it log a fatal error. All failed checks in ROCm's profiling
    /// libraries end in the same function of glog, and would otherwise be one fault.
    fn blamed(&self) -> Option<(&'static Module, u64)> {
        let culprit = self.culprit()?;
        let suspects: Vec<_> = self.suspects().collect();
        // Other libraries' symbols are not worth reading for this.
        let mut own = (suspects.iter()).take_while(|(module, _)| *module == culprit.0);
        let logger = own.position(|(module, offset)| {
            module.function_name(*offset).contains("~LogMessageFatal")
        });
        let caller = logger.and_then(|position| suspects.get(position + 1));
        Some(caller.copied().unwrap_or(culprit))
    }

    /// Those of the libraries under test, innermost first.
    pub fn tested_frames(&self) -> impl Iterator<Item = (&'static Module, u64)> {
        self.frames.iter().filter_map(RawFrame::if_tested)
    }

    /// The same, without those of the C++ library, whose callers say more.
    pub fn own_frames(&self) -> impl Iterator<Item = (&'static Module, u64)> {
        self.tested_frames()
            .filter(|(module, _)| !module.is_cxx_library())
    }

    /// The outermost function of MPI that the thread is in, and the frame that has called it.
    pub fn mpi_call(&self) -> Option<(&'static str, &'static Module, u64)> {
        self.frames.iter().skip(1).rev().find_map(|frame| {
            let (module, offset) = frame.if_tested()?;
            let name = module.import_called_at(offset)?;
            let is_mpi = ["MPI_", "PMPI_", "mpi_"]
                .iter()
                .any(|start| name.starts_with(start));
            is_mpi.then_some((name, module, offset))
        })
    }

    /// The native code that has asked for the GIL, if the thread is in such a call.
    pub fn gil_request(&self) -> Option<(&'static Module, u64)> {
        self.tested_frames().find(|(module, offset)| {
            module
                .import_called_at(*offset)
                .is_some_and(|name| python::GIL_REQUESTS.contains(&name))
        })
    }

    /// Whether the thread is shutting Python down, or its process after that.
    pub fn is_exiting(&self) -> bool {
        const EXITS: [&str; 6] = [
            "Py_FinalizeEx",
            "_Py_Finalize",
            "Py_Exit",
            "exit",
            "_exit",
            "_Exit",
        ];
        self.frames.iter().any(|&RawFrame { module, offset }| {
            module.is_some_and(|module| {
                let function = module
                    .function_at(offset)
                    .map(|function| function.extent.start);
                let is_exported = EXITS
                    .iter()
                    .any(|name| function.is_some() && module.export(name) == function);
                is_exported
                    || module.is_python() && EXITS.contains(&module.function_name(offset).as_str())
            })
        })
    }

    /// Without the frames inside MPI, among which a thread that waits there moves all the time.
    pub fn outside_mpi(&self) -> Self {
        let mut outside = self.clone();
        if let Some((_, module, offset)) = self.mpi_call() {
            let is_inside = |frame: &&RawFrame| frame.if_tested() != Some((module, offset));
            outside
                .frames
                .drain(..self.frames.iter().take_while(is_inside).count());
            outside.interrupted = 0;
        }
        outside
    }

    /// Where the thread was stopped or interrupted, if no library is there.
    pub fn stray_address(&self) -> Option<u64> {
        let frame = self.frames.get(self.interrupted)?;
        frame.module.is_none().then_some(frame.offset)
    }

    /// Where it is, in the libraries under test and in Python.
    pub fn whereabouts(&self) -> Option<String> {
        let is_told_by_python = |module: &Module| {
            self.python_line.is_some() && module.purpose() == Purpose::Interpreter
        };
        let mut frames = self
            .suspects()
            .filter(|(module, _)| !is_told_by_python(module) && !module.is_cxx_library())
            .peekable();
        let stub = frames.next_if(|(module, offset)| module.stub_name(*offset).is_some());
        let native = stub
            .into_iter()
            .chain(frames.next())
            .map(|(module, offset)| module.origin(offset));
        let places = native.chain(self.python_line.clone());
        places.reduce(|native, python| format!("{native}, called from {python}"))
    }

    pub fn culprit_name(&self) -> Option<String> {
        let (module, offset) = self.blamed()?;
        Some(module.function_name(offset))
    }

    /// The same for an id, which must be the same in the next build.
    pub fn culprit_id(&self) -> Option<String> {
        let (module, offset) = self.blamed()?;
        Some(module.lasting_name(offset))
    }
}

impl ThreadStack {
    pub fn symbolise(&self) -> Stack {
        let mut frames = Vec::new();
        let mut python = self.stack.python.iter().cloned();
        let mut loops = FnvHashMap::default();
        for &RawFrame { module, offset } in &self.stack.frames {
            match module {
                // Python's frames say more than those of the interpreter that runs them.
                Some(module)
                    if !self.stack.python.is_empty()
                        && module.purpose() == Purpose::Interpreter =>
                {
                    let is_loop = loops.entry((module, offset));
                    if *is_loop.or_insert_with(|| python::is_interpreter_loop(module, offset)) {
                        frames.extend(python.next().into_iter().flatten());
                    }
                }
                Some(module) => frames.extend(module.frames(offset)),
                None => frames.push(Frame {
                    function: format!("{offset:#x}"),
                    library: "no library".into(),
                    source: None,
                    is_runtime: false,
                    is_own: false,
                }),
            }
        }
        frames.extend(python.flatten());
        // Above the function that sends regtest a message, there is only that call.
        let sender = frames
            .iter()
            .position(|frame| python::is_of_regtest(frame) && frame.function.starts_with("send"));
        frames.drain(..sender.unwrap_or(0));
        frames.retain(|frame| !python::is_of_regtest(frame));
        Stack {
            thread: self.thread.clone(),
            state: self.state.clone(),
            frames,
        }
    }
}
