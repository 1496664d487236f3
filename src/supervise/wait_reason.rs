//! Says what a blocked thread waits for, and who has it.

use nix::unistd::Pid;

use super::python;
use super::stacks::RawStack;
use crate::elf::{Mapped, Module, demangle, file_name};
use crate::inspect::{self, Wait};
use crate::space::AddressSpace;

const GUARD_CALL: &str = "__cxa_guard_acquire";
const ONCE_CALL: &str = "pthread_once";

/// A stopped thread of a hung trial.
pub struct Waiter<'a> {
    pub tid: Pid,
    pub wait: Wait,
    pub space: &'a AddressSpace,
    pub stack: &'a RawStack,
    pub gil_holder: Option<Pid>,
    /// What `pthread_self` gives each thread of its process.
    pub handles: &'a [(Pid, u64)],
    /// All those of the trial.
    pub processes: &'a [Pid],
}

pub struct WaitReason {
    /// "waits for the mutex `lock`, held by thread-1"
    pub text: String,
    /// Whether the text names a lock or a thread, and so can be part of a cause.
    pub is_named: bool,
    pub holder: Option<Pid>,
}

impl Waiter<'_> {
    fn waits_for_gil(&self) -> bool {
        python::waits_for_gil(self.tid, self.wait, self.space)
    }

    /// glibc's join waits on a word in the other thread's own record. Which word, and what it holds,
    /// depends on the version.
    fn joined(&self) -> Option<Pid> {
        const RECORD: u64 = 0x900;
        let Wait::Futex {
            address,
            is_shared: true,
            ..
        } = self.wait
        else {
            return None;
        };
        let mut handles = self.handles.iter();
        let (tid, _) = handles.find(|(_, handle)| address.wrapping_sub(*handle) < RECORD)?;
        Some(*tid)
    }

    pub fn is_blocked(&self) -> bool {
        self.wait.is_endless()
            || self.waits_for_gil()
            || matches!(self.wait, Wait::FileLock(_))
            || self.stack.mpi_call().is_some()
    }

    /// `others` are the stacks of its process, and `name` gives a thread's name if it is in the trial.
    pub fn reason(
        &self,
        others: &[(Pid, &RawStack)],
        name: impl Fn(Pid) -> Option<String>,
    ) -> WaitReason {
        let name = |tid: Pid| {
            if tid == self.tid {
                Some("itself".into())
            } else {
                name(tid)
            }
        };
        let named = |text: String, holder: Option<Pid>| WaitReason {
            text,
            is_named: true,
            holder,
        };
        if self.waits_for_gil() {
            let text = match self.gil_holder.and_then(name) {
                Some(holder) => format!("waits for the GIL, held by {holder}"),
                None => "waits for the GIL".into(),
            };
            return named(text, self.gil_holder);
        }
        if let Wait::FileLock(descriptor) = self.wait {
            let file = inspect::target_of(self.tid, descriptor).map(file_name);
            let holder = inspect::lock_holder(self.tid, descriptor, self.processes.iter().copied());
            let owner = holder
                .and_then(name)
                .unwrap_or_else(|| "a process outside the command".into());
            return named(
                format!(
                    "waits for the lock on `{}`, held by {owner}",
                    file.unwrap_or_default()
                ),
                holder,
            );
        }
        let mutex_owner = self.wait.mutex_owner(self.tid, &self.space.memory);
        if let Some((function, ..)) = self.stack.mpi_call().filter(|_| mutex_owner.is_none()) {
            return named(format!("waits in {function}"), None);
        }
        let Wait::Futex { address, .. } = self.wait else {
            return plain(self.wait);
        };
        let library = self.space.module_at(address);
        let variable = library.map(|Mapped { module, bias }| module.variable_name(address - bias));
        if let Some(name) = self.joined().and_then(name) {
            return named(format!("waits for {name} to end"), self.joined());
        }
        if let Some(owner) = mutex_owner {
            let lock = match variable {
                _ if library.is_some_and(|mapped| mapped.module.is_loader()) => {
                    "the loader lock".into()
                }
                Some(variable) => format!("the mutex {variable}"),
                None => format!("the mutex at {address:#x}"),
            };
            let holder = name(owner).unwrap_or_else(|| "a thread that has ended".into());
            let mut text = format!("waits for {lock}, held by {holder}");
            if let Some(function) = self.stack.lazy_call {
                text += &format!(
                    ", since its first call of {} is bound lazily (-z now avoids that)",
                    demangle(function)
                );
            }
            return named(text, Some(owner));
        }
        // The guard's own function is in libstdc++, one frame further in. A `pthread_once` that far
        // out is one whose routine is running.
        let mut calls = self.stack.tested_frames().map(import_called);
        let kind = match (calls.next().flatten(), calls.next().flatten()) {
            (Some(ONCE_CALL), _) => "a pthread_once",
            (Some(GUARD_CALL), _) | (_, Some(GUARD_CALL)) => "the guard of a C++ static",
            _ => return plain(self.wait),
        };
        let holder =
            library.and_then(|mapped| initialiser(mapped.module, address - mapped.bias, others));
        let mut text = format!("waits for {kind}");
        if let Some(variable) = variable {
            text += &format!(", {variable}");
        }
        if let Some(holder) = holder.and_then(name) {
            text += &format!(", held by {holder}");
        }
        named(text, holder)
    }
}

fn import_called((module, offset): (&'static Module, u64)) -> Option<&'static str> {
    module.import_called_at(offset)
}

/// Such a guard does not say who holds it. That is the one thread that is in a function which uses
/// the guard, and is not just waiting for it there.
fn initialiser(owner: &Module, guard: u64, stacks: &[(Pid, &RawStack)]) -> Option<Pid> {
    let is_inside = |stack: &RawStack| {
        stack
            .tested_frames()
            .enumerate()
            .any(|(depth, (module, offset))| {
                let is_waiting = match module.import_called_at(offset) {
                    Some(GUARD_CALL) => true,
                    Some(ONCE_CALL) => depth == 0,
                    _ => false,
                };
                module == owner && !is_waiting && module.function_mentions(offset, guard)
            })
    };
    let inside: Vec<Pid> = stacks
        .iter()
        .filter(|(_, stack)| is_inside(stack))
        .map(|&(tid, _)| tid)
        .collect();
    match inside[..] {
        [only] => Some(only),
        _ => None,
    }
}

fn plain(wait: Wait) -> WaitReason {
    let text = match wait {
        Wait::Futex { .. } => "waits to be woken",
        Wait::Running => "running",
        Wait::Sleep => "sleeping",
        Wait::Timed => "waits with a time limit",
        Wait::Input(_) => "waits for input",
        Wait::Child => "waits for a child",
        Wait::Pause | Wait::Signal => "waits for a signal",
        Wait::FileLock(_) => "waits for the lock on a file",
        Wait::Gil => "waits for the GIL",
        Wait::Other => "in a system call",
        Wait::Gone => "has ended",
    };
    WaitReason {
        text: text.into(),
        is_named: false,
        holder: None,
    }
}
