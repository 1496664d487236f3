//! Reads what a call is about from its thread: the arguments, the result, and who made it.

use nix::errno::Errno;

use super::hooks::{Detail, Hook, TracingService, hooks_in, is_go_between};
use crate::arch::nvtx;
use crate::elf::{Mapped, Module, Purpose};
use crate::environment::matters;
use crate::space::AddressSpace;
use crate::startup::{Caller, Domain, Entry, Happening, Runtime};
use crate::supervise::observers::Hit;
use crate::supervise::python;
use crate::supervise::stacks::RawStack;

/// A thread that is at a breakpoint, and the process around it.
pub struct StoppedCall<'a> {
    pub hit: &'a Hit,
    pub space: &'a AddressSpace,
}

impl StoppedCall<'_> {
    fn argument(&self, index: usize) -> u64 {
        self.hit.registers.argument(index)
    }

    pub fn text(&self, argument: usize) -> Option<String> {
        self.space.memory.text(self.argument(argument))
    }

    /// Only at the first instruction of a function.
    pub fn return_address(&self) -> Option<u64> {
        self.space.memory.word(self.hit.registers.stack_pointer())
    }

    /// At the first instruction of a function: a place in the call that has led here.
    pub fn calling_code(&self) -> Option<(&'static Module, u64)> {
        let address = self.return_address()? - 1;
        let Mapped { module, bias } = self.space.module_at(address)?;
        Some((module, address - bias))
    }

    fn module_at(&self, address: u64) -> Option<&'static Module> {
        Some(self.space.module_at(address)?.module)
    }

    /// What the call of this hook is about; `None` if it is of no interest.
    pub fn happening(&self, hook: Hook) -> Option<Happening> {
        let here = self.module_at(self.hit.registers.pc())?;
        Some(match hook {
            Hook::Register => Happening::Register {
                name: self.text(0)?,
                table: self.space.memory.word(self.argument(3)).unwrap_or(0),
                version: Some(self.argument(2) as u32),
            },
            Hook::Resend => Happening::Resend,
            Hook::Deliver => Happening::Deliver {
                name: self.text(0)?,
                profiler: here,
            },
            Hook::ForceConfigure => Happening::ForceConfigure {
                tool: self.owner_of_callback(0)?,
            },
            // Any plugin may have a function of this name.
            Hook::Tool(Entry::OnLoad) if !self.has_hsa_on_stack() => return None,
            Hook::Tool(entry) => Happening::Attach { entry, tool: here },
            Hook::NvtxTool => {
                let tables = self.argument(0);
                let copy = self.module_at(tables);
                Happening::Attach {
                    entry: Entry::NvtxInjection { copy, tables },
                    tool: here,
                }
            }
            Hook::Subscription(Entry::TracerCallback, index) if self.argument(index) == 0 => {
                return None;
            }
            Hook::Subscription(entry, index) => Happening::Attach {
                entry,
                tool: self.owner_of_callback(index)?,
            },
            Hook::Unsubscribe => Happening::Unsubscribe,
            Hook::Initialize => Happening::Initialize { tool: here },
            Hook::CreateContext => Happening::CreateContext,
            Hook::AddService(service) => Happening::AddService {
                context: self.argument(0),
                domain: match service {
                    TracingService::CallbackKind => {
                        Domain::of_callback_kind(self.argument(1) as u32)
                    }
                    TracingService::BufferKind => Domain::of_buffer_kind(self.argument(1) as u32),
                    TracingService::Always(domain) => domain,
                },
            },
            Hook::SwitchContext { is_on } => Happening::SwitchContext {
                context: self.argument(0),
                is_on,
            },
            Hook::Intercept => Happening::Intercept,
            Hook::OpenFile(index) => return self.file_to_empty(index),
            Hook::Api(runtime, function) => Happening::Call {
                runtime,
                library: here,
                function,
                is_first: true,
            },
            Hook::Open => return self.open(),
            Hook::SetVariable | Hook::PutVariable | Hook::UnsetVariable => {
                return self.write_to_variable(hook);
            }
            Hook::LoaderError | Hook::GetVariable | Hook::Exit | Hook::Connect => return None,
        })
    }

    /// The library with the function that is passed, or else the one that passes it.
    fn owner_of_callback(&self, argument: usize) -> Option<&'static Module> {
        let owner = self.module_at(self.argument(argument));
        owner.or_else(|| self.module_at(self.return_address()?))
    }

    fn has_hsa_on_stack(&self) -> bool {
        let stack = RawStack::unwind(self.hit.registers, self.space, &[]);
        let mut hooks = stack
            .tested_frames()
            .flat_map(|(module, _)| hooks_in(module));
        hooks.any(|(_, hook)| matches!(hook, Hook::Api(Runtime::Hsa, _)))
    }

    fn open(&self) -> Option<Happening> {
        let flags = self.argument(1) as i32;
        if flags & libc::RTLD_NOLOAD != 0 {
            return None;
        }
        Some(Happening::Open {
            name: self.text(0)?,
            is_global: flags & libc::RTLD_GLOBAL != 0,
            is_deep: flags & libc::RTLD_DEEPBIND != 0,
            error: None,
        })
    }

    /// With the library that opens it, which may be no tool.
    fn file_to_empty(&self, index: usize) -> Option<Happening> {
        (self.argument(index + 1) as i32 & libc::O_TRUNC != 0).then_some(())?;
        let folder = match self.argument(0) as i32 {
            descriptor @ 0.. if index > 0 => format!("fd/{descriptor}"),
            _ => "cwd".into(),
        };
        let folder = std::fs::read_link(format!("/proc/{}/{folder}", self.hit.tid)).ok()?;
        let (tool, _) = RawStack::unwind(self.hit.registers, self.space, &[])
            .own_frames()
            .next()?;
        let path = folder.join(self.text(index)?).components().collect();
        Some(Happening::WriteFile { tool, path })
    }

    /// At the return of `rocprofiler_configure`: the tool's `initialize`, which it need not export.
    pub fn initialize_function(&self) -> Option<u64> {
        self.space
            .memory
            .word(self.hit.registers.result().checked_add(8)?)
    }

    pub fn stack(&self) -> Vec<(&'static Module, u64)> {
        RawStack::unwind(self.hit.registers, self.space, &[])
            .tested_frames()
            .collect()
    }

    fn write_to_variable(&self, hook: Hook) -> Option<Happening> {
        let first = self.text(0)?;
        let (name, value) = match (hook, first.split_once('=')) {
            (Hook::SetVariable, _) => (first.clone(), Some(self.text(1)?)),
            (Hook::PutVariable, Some((name, value))) => (name.into(), Some(value.into())),
            _ => (first.clone(), None),
        };
        // regtest's own writes attach the probe, and are no part of the start-up.
        let is_ours = self
            .module_at(self.return_address()?)
            .is_some_and(|module| module.is_regtest);
        (matters(&name) && !is_ours).then_some(Happening::SetVariable { name, value })
    }

    /// At `setenv`: whether it leaves a variable alone that is set already.
    pub fn keeps_old_value(&self) -> bool {
        self.argument(2) as i32 == 0
    }

    /// At `rocprofiler_force_configure`: the tool's function, which it need not export.
    pub fn forced_function(&self) -> u64 {
        self.argument(0)
    }

    /// At `_dl_signal_exception`: the words that `dlerror` would give.
    pub fn loader_error(&self) -> Option<String> {
        let memory = &self.space.memory;
        let field = |offset: u64| memory.text(memory.word(self.argument(1) + offset)?);
        let mut parts = vec![field(0)?, field(8)?];
        if let number @ 1.. = self.argument(0) as i32 {
            parts.push(Errno::from_raw(number).desc().into());
        }
        parts.retain(|part| !part.is_empty());
        Some(parts.join(": "))
    }

    /// At `getenv`: if the caller is a copy of NVTX, its library and its static hook, which may be 0.
    pub fn nvtx_copy(&self) -> Option<(&'static Module, u64)> {
        let caller = self.return_address()?;
        let Mapped { module, bias } = self.space.module_at(caller)?;
        let constant_from = |offset: usize| {
            let bytes = module.bytes_at(offset as u64);
            (!bytes.is_empty()).then_some(bytes)
        };
        let pointer = nvtx::hook_pointer(constant_from, (caller - bias) as usize)?;
        Some((module, self.space.memory.word(bias + pointer as u64)?))
    }

    /// The result of the call that has just returned.
    pub fn result(&self, what: &Happening) -> i32 {
        let raw = self.hit.registers.result();
        match what {
            Happening::Attach {
                entry: Entry::TracerCallback,
                ..
            } => 0,
            Happening::Attach {
                entry: Entry::OnLoad,
                ..
            } => i32::from(raw as u8 != 0),
            Happening::Attach {
                entry: Entry::Configure,
                ..
            }
            | Happening::Open { .. } => i32::from(raw != 0),
            _ => raw as i32,
        }
    }

    /// Who is behind `what`, looking through the libraries that only pass its call on.
    pub fn caller(&self, what: &Happening, detail: Detail) -> Caller {
        let threads = match detail {
            Detail::Whole => python::threads(self.hit.process, self.space),
            Detail::HandOver => Vec::new(),
        };
        let stack = RawStack::unwind(self.hit.registers, self.space, &threads);
        let python = stack.python_line().map(String::from);
        let callee = self.module_at(self.hit.registers.pc());
        let is_skipped = |module: &'static Module| match what {
            Happening::Register { .. } => is_go_between(module),
            Happening::Call { library, .. } => module == *library,
            Happening::ForceConfigure { .. } | Happening::Attach { .. } => Some(module) == callee,
            Happening::SwitchContext { .. } => module.purpose() == Purpose::GpuStack,
            _ => false,
        };
        // Python's line says more than the interpreter's function, or that of ctypes.
        let is_told_by_python = |module: &Module| {
            let is_glue = module.name().starts_with("libffi");
            python.is_some() && (is_glue || module.purpose() == Purpose::Interpreter)
        };
        let code = stack
            .tested_frames()
            .find(|&(module, _)| !is_skipped(module))
            .filter(|&(module, _)| !is_told_by_python(module));
        Caller { code, python }
    }
}
