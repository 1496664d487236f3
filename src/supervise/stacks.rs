//! Takes the stacks of stopped threads. Naming the frames is slow, and waits until one is reported.

use nix::unistd::Pid;

use super::waiting::Wait;
use crate::arch::{self, Registers};
use crate::elf::{Mapped, Module};
use crate::finding::{Frame, Stack};

#[derive(Clone)]
pub struct RawStack {
    pub thread: String,
    pub state: String,
    /// An offset into a module, or a bare address.
    frames: Vec<(Option<&'static Module>, u64)>,
}

impl RawStack {
    pub fn take(tid: Pid, modules: &[Mapped], thread: String, state: String) -> Self {
        let unwind = |registers: Registers| {
            arch::unwind(
                tid,
                registers,
                modules.iter().map(Mapped::unwind_tables).collect(),
            )
        };
        let locate = |address: u64| match modules.iter().find(|mapped| mapped.contains(address)) {
            Some(mapped) => (Some(mapped.module), address - mapped.bias),
            None => (None, address),
        };
        let mut frames: Vec<(Option<&Module>, u64)> = Registers::of(tid)
            .map(unwind)
            .unwrap_or_default()
            .into_iter()
            .map(locate)
            .collect();
        // Our own frames, and the thread start-up below them, are the same in every report.
        let is_ours =
            |frame: &(Option<&Module>, u64)| frame.0.is_some_and(|module| module.is_regtest);
        // The main thread's very last frame is the program's entry point, below libc's start-up.
        frames.pop_if(|frame| is_ours(frame));
        frames.truncate(frames.iter().rposition(is_ours).unwrap_or(frames.len()));
        frames.retain(|frame| !is_ours(frame));
        Self {
            thread,
            state,
            frames,
        }
    }

    /// The library and offset of the innermost frame that is under test.
    pub fn culprit(&self) -> Option<(&'static Module, u64)> {
        self.frames.iter().find_map(|&(module, offset)| {
            Some((module.filter(|module| !module.is_infrastructure())?, offset))
        })
    }

    pub fn symbolise(&self) -> Stack {
        let frames = self
            .frames
            .iter()
            .flat_map(|&(module, offset)| match module {
                Some(module) => module.frames(offset),
                None => vec![Frame {
                    function: format!("{offset:#x}"),
                    library: "no library".into(),
                    source: None,
                }],
            });
        Stack {
            thread: self.thread.clone(),
            state: self.state.clone(),
            frames: frames.collect(),
        }
    }
}

/// What a thread waits for, in words. `name` gives a thread's name, if it is in the trial.
pub fn describe(tid: Pid, wait: Wait, modules: &[Mapped], name: impl Fn(Pid) -> String) -> String {
    match (wait, wait.mutex_owner(tid)) {
        (Wait::Futex { address, .. }, Some(owner)) => {
            let lock = match modules.iter().find(|mapped| mapped.contains(address)) {
                Some(mapped) if mapped.loader_hook().is_some() => "the loader lock".into(),
                Some(mapped) => format!(
                    "the mutex at {}+{:#x}",
                    mapped.module.name(),
                    address - mapped.bias
                ),
                None => format!("the mutex at {address:#x}"),
            };
            format!(
                "waits for {lock}, held by {}",
                if owner == tid {
                    "itself".into()
                } else {
                    name(owner)
                }
            )
        }
        (Wait::Futex { .. }, None) => "waits to be woken".into(),
        (Wait::Running, _) => "running".into(),
        (Wait::Sleep, _) => "sleeping".into(),
        (Wait::Input, _) => "waits for input".into(),
        (Wait::ChildOrSignal, _) => "waits for a child or a signal".into(),
        (Wait::Other, _) => "in a system call".into(),
        (Wait::Gone, _) => "has ended".into(),
    }
}
