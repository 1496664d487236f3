//! Turns the stops of one process into its events.

use nix::unistd::Pid;

use super::hooks::{Detail, Hook};
use super::loads;
use super::read::StoppedCall;
use super::watch::StartupWatch;
use crate::elf::Module;
use crate::environment::NVTX_INJECTION;
use crate::journal::now;
use crate::space::{Change, Owner};
use crate::startup::{
    Caller, Entry, Happening, Origin, ProcessHistory, Runtime, StartupEvent, code,
};
use crate::supervise::family::Family;
use crate::supervise::observers::Hit;
use crate::supervise::stacks::RawStack;
use crate::tracee::Stopped;

/// A program may load libraries or set variables for ever. Its hand-overs are kept all the same.
const MOST_EVENTS: usize = 20_000;

pub struct HistoryWriter<'a> {
    pub detail: Detail,
    pub process: &'a mut ProcessHistory,
    pub watch: &'a mut StartupWatch,
}

impl HistoryWriter<'_> {
    /// Adds an event, and gives its position.
    pub fn note(&mut self, family: &Family, tid: Pid, what: Happening) -> Option<usize> {
        let may_repeat = matches!(
            what,
            Happening::Load(_)
                | Happening::Unload(_)
                | Happening::Open { .. }
                | Happening::SetVariable { .. }
                | Happening::Fork { .. }
                | Happening::SwitchContext { .. }
                | Happening::WriteFile { .. }
        );
        if may_repeat && self.process.events.len() >= MOST_EVENTS {
            self.process.is_truncated = true;
            return None;
        }
        let thread = family.lineage.actor(family.threads.get(&tid)?.id);
        self.process.events.push(StartupEvent {
            thread: thread.to_string(),
            within: self.watch.calls_of(tid).next(),
            ..StartupEvent::new(what, tid.as_raw(), now())
        });
        Some(self.process.events.len() - 1)
    }

    /// Whose code has brought a thread into the C runtime, if the whole start-up is wanted.
    pub fn culprit(&self, family: &mut Family, thread: &Stopped) -> Option<(&'static Module, u64)> {
        (self.detail == Detail::Whole).then_some(())?;
        RawStack::take(thread, family.space(thread.tid()))
            .own_frames()
            .next()
    }

    pub fn note_with_caller(
        &mut self,
        family: &mut Family,
        thread: &Stopped,
        what: Happening,
    ) -> Option<()> {
        let position = self.note(family, thread.tid(), what)?;
        self.process.events[position].caller.code = self.culprit(family, thread);
        Some(())
    }

    pub fn note_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        let tid = thread.tid();
        for &gone in &change.removed {
            self.watch.remove_library(gone);
            self.note_with_caller(family, thread, Happening::Unload(gone.module));
        }
        if change.added.is_empty() {
            return;
        }
        let opener = self.culprit(family, thread).map(|(module, _)| module);
        let space = family.space(tid);
        self.watch.add_libraries(space, &change.added, self.detail);
        let loads = if self.watch.has_started {
            loads::explain(self.process, space, &change.added, opener)
        } else {
            let program = change
                .added
                .iter()
                .filter(|added| !added.module.is_loader());
            program
                .map(|&mapped| loads::load(mapped, Origin::Program))
                .collect()
        };
        self.watch.has_started = true;
        for load in loads {
            self.note(family, tid, Happening::Load(load));
        }
    }

    pub fn note_call(&mut self, family: &mut Family, hit: &Hit) -> Option<()> {
        let hook = self.watch.hook_at(hit.registers.pc())?;
        let space = family.space(hit.tid);
        self.watch.forget_abandoned_calls(space, hit.tid);
        let call = StoppedCall { hit, space };
        match hook {
            Hook::GetVariable => return self.note_lookup(family, hit),
            Hook::LoaderError => return self.note_loader_error(&call),
            Hook::Exit => self.process.ran_exit_handlers = true,
            // libc itself asks a daemon for the names of users.
            Hook::Connect
                if call
                    .calling_code()
                    .is_some_and(|(caller, _)| !caller.is_c_library()) =>
            {
                self.process.has_connected = true;
                family
                    .space(hit.tid)
                    .clear(Owner::StartUpCall, hit.registers.pc());
                return None;
            }
            _ => {}
        }
        let mut what = call.happening(hook)?;
        if self.changes_nothing(&call, hook, &what)
            || self.is_passed_on(hit.tid, &what)
            || self.is_no_tools_file(&what)
        {
            return None;
        }
        if let Happening::Call {
            library, is_first, ..
        } = &mut what
        {
            *is_first = self.is_first_call(hook, library);
        }
        let mut caller = Caller::default();
        if self.detail == Detail::Whole && has_telling_caller(&what) {
            caller = call.caller(&what, self.detail);
        } else if matches!(what, Happening::Deliver { .. }) {
            caller.code = call.calling_code();
        }
        let is_hand_over = matches!(what, Happening::Register { .. } | Happening::Deliver { .. });
        let stack = (is_hand_over && self.detail == Detail::Whole).then(|| call.stack());
        let forced = call.forced_function();
        match what {
            Happening::Attach { .. } if self.detail == Detail::Whole => {
                self.watch.watch_files(space)
            }
            // The first call that a trace would have is yet to come.
            Happening::Call { function, .. } if Runtime::only_steers(function) => {
                space.clear(Owner::StartUpCall, hit.registers.pc())
            }
            Happening::ForceConfigure { .. } => {
                self.watch
                    .add_hook(space, forced, Hook::Tool(Entry::Configure));
            }
            Happening::Call {
                runtime, library, ..
            } if !self.has_inherited(runtime) => self.watch.stop_watching(space, runtime, library),
            Happening::Call { .. } => space.clear(Owner::StartUpCall, hit.registers.pc()),
            _ => {}
        }

        let position = self.note(family, hit.tid, what)?;
        let event = &mut self.process.events[position];
        (event.caller, event.stack) = (caller, stack.unwrap_or_default());
        if !matches!(event.what, Happening::SetVariable { .. }) {
            event.ended = None;
            let frame = hit.registers.stack_pointer();
            self.watch
                .open_call(family.space(hit.tid), hit.tid, position, frame);
        }
        Some(())
    }

    fn changes_nothing(&self, call: &StoppedCall, hook: Hook, what: &Happening) -> bool {
        let Happening::SetVariable { name, value } = what else {
            return false;
        };
        let old = self.process.variables_at(u64::MAX).remove(name);
        old == *value || old.is_some() && hook == Hook::SetVariable && call.keeps_old_value()
    }

    fn is_no_tools_file(&self, what: &Happening) -> bool {
        let mut tools = self
            .process
            .events
            .iter()
            .filter_map(StartupEvent::attached);
        matches!(what, Happening::WriteFile { tool, .. } if !tools.any(|known| known == *tool))
    }

    /// `cuptiSubscribe` calls its own newer version.
    fn is_passed_on(&self, tid: Pid, what: &Happening) -> bool {
        let outer = self.watch.calls_of(tid).next();
        match (what, outer.map(|outer| &self.process.events[outer].what)) {
            (
                Happening::Attach { entry, tool },
                Some(Happening::Attach {
                    entry: outer,
                    tool: same,
                }),
            ) => *entry == Entry::CuptiSubscribe && entry == outer && tool == same,
            _ => false,
        }
    }

    /// Whether this process has yet to call the runtime that `hook` belongs to, since its library came.
    fn is_first_call(&self, hook: Hook, module: &Module) -> bool {
        for event in self.process.own_events().iter().rev() {
            match (&event.what, hook) {
                (Happening::Unload(gone), _) if *gone == module => break,
                (
                    Happening::Call {
                        runtime,
                        library,
                        function,
                        ..
                    },
                    Hook::Api(called, _),
                ) if *runtime == called
                    && *library == module
                    && !Runtime::only_steers(function) =>
                {
                    return false;
                }
                _ => {}
            }
        }
        true
    }

    /// Whether the runtime was started in the process that this one was forked from.
    fn has_inherited(&self, runtime: Runtime) -> bool {
        let parents = &self.process.events[..self.process.inherited.unwrap_or(0)];
        parents.iter().any(
            |event| matches!(event.what, Happening::Call { runtime: own, .. } if own == runtime),
        )
    }

    /// A copy of NVTX has no function that could be watched, but it starts by reading its variable.
    fn note_lookup(&mut self, family: &mut Family, hit: &Hit) -> Option<()> {
        let space = family.space(hit.tid);
        self.watch.count_lookup(space, hit.registers.pc());
        let call = StoppedCall { hit, space };
        if call.text(0)? != NVTX_INJECTION {
            return None;
        }
        let (copy, static_hook) = call.nvtx_copy()?;
        let what = Happening::NvtxStart { copy };
        let caller = call.caller(&what, self.detail);
        self.watch.add_hook(space, static_hook, Hook::NvtxTool);
        let position = self.note(family, hit.tid, what)?;
        self.process.events[position].caller = caller;
        Some(())
    }

    fn note_loader_error(&mut self, call: &StoppedCall) -> Option<()> {
        let innermost = self.watch.calls_of(call.hit.tid).next()?;
        if let Happening::Open { error, .. } = &mut self.process.events[innermost].what {
            *error = call.loader_error();
        }
        Some(())
    }

    pub fn note_return(&mut self, family: &mut Family, hit: &Hit) {
        let (space, address) = (family.space(hit.tid), hit.registers.pc());
        let stack_pointer = hit.registers.stack_pointer();
        for position in self.watch.close_calls(hit.tid, address, stack_pointer) {
            let call = StoppedCall { hit, space };
            let event = &mut self.process.events[position];
            let result = call.result(&event.what);
            (event.ended, event.result) = (Some(now()), Some(result));
            let has_failed = match &mut event.what {
                Happening::Register { .. } => result != code::DELIVERED,
                Happening::Call {
                    runtime,
                    function,
                    is_first: false,
                    ..
                } => runtime.has_failed(function, result),
                Happening::Open { error, .. } if result == 0 => {
                    error.get_or_insert_with(|| "the loader refused it".into());
                    true
                }
                // A constructor may have looked for a symbol in vain.
                Happening::Open { error, .. } => {
                    *error = None;
                    false
                }
                _ => false,
            };
            let initialize = event.configured().and_then(|_| call.initialize_function());
            if has_failed {
                // Programs try many libraries in vain, and reading Python's frames is slow.
                let is_open = matches!(event.what, Happening::Open { .. });
                let detail = if is_open {
                    Detail::HandOver
                } else {
                    self.detail
                };
                event.caller = call.caller(&event.what, detail);
                self.mark_failed_loads(position);
            }
            if let Some(function) = initialize.filter(|_| self.detail == Detail::Whole) {
                self.watch.add_hook(space, function, Hook::Initialize);
            }
        }
        if !self.watch.awaits_return_to(address) {
            space.clear(Owner::StartUpReturn, address);
        }
    }

    fn mark_failed_loads(&mut self, call: usize) {
        if !matches!(self.process.events[call].what, Happening::Open { .. }) {
            return;
        }
        for event in &mut self.process.events[call..] {
            if let Happening::Load(load) = &mut event.what {
                load.has_failed |= event.within == Some(call);
            }
        }
    }
}

/// For the other events the caller goes without saying, or matters only if they fail.
fn has_telling_caller(what: &Happening) -> bool {
    matches!(
        what,
        Happening::Call { is_first: true, .. }
            | Happening::SwitchContext { is_on: false, .. }
            | Happening::SetVariable { .. }
            | Happening::ForceConfigure { .. }
            | Happening::Attach {
                entry: Entry::CuptiSubscribe | Entry::CuptiActivity | Entry::TracerCallback,
                ..
            }
    )
}
