//! What the recorder does about each event of a trial.

use std::os::unix::fs::MetadataExt;

use nix::unistd::Pid;

use super::visits::half;
use super::{RecordedProcess, Recorder, lines};
use crate::arch::Syscall;
use crate::elf::file_name;
use crate::scenario::Layer;
use crate::space::{Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::observer::{Hit, Observer, Reaction};
use crate::supervise::record::hidden::HiddenWrites;
use crate::supervise::record::sites::Sites;
use crate::supervise::record::{BlindSpot, Deed, What};
use crate::tracee::Stopped;

/// Start-up is the subject, and a program may start threads for ever.
const MOST_NEWCOMERS: usize = 64;

impl Observer for Recorder<'_> {
    fn on_begin(&mut self, family: &mut Family, process: Pid, starter: Option<&Stopped>) {
        let has_sites = match self.trace.layer {
            Layer::Native => true,
            Layer::Processes => {
                self.recording.scope.sharers.is_some() && !self.watches.contains_key(&process)
            }
            Layer::Python => false,
        };
        if !has_sites {
            return;
        }
        let sites =
            Sites::new(self.recording.scope.has_own_data && self.trace.layer == Layer::Native);
        // A forked copy of a command goes on from its start-up's count. The newest has yet to be announced.
        let births = starter.map_or(0, |starter| {
            let thread = family.threads[&starter.tid()].id;
            family.lineage.births_beside(thread) - 1
        });
        let (space, mut hidden_writes) = (family.space(process), HiddenWrites::default());
        for &library in space.modules() {
            hidden_writes.copy(space, library);
        }
        self.watches.insert(
            process,
            RecordedProcess {
                births,
                entered_by_main: Default::default(),
                sites,
                hidden_writes,
            },
        );
        self.attend(family, process);
        for tid in family.tids_in(process) {
            self.introduce(family, tid);
        }
        if let Some(starter) = starter {
            if let Some(registers) = starter.registers() {
                self.lending
                    .note(family.threads[&starter.tid()].id, &registers);
            }
            self.mark_stack(family, starter);
        }
    }

    fn on_exec(&mut self, family: &mut Family, process: Pid) {
        self.watches.remove(&process);
        self.processes.forget(process);
        let program = format!("/proc/{process}/exe");
        let is_privileged = std::fs::metadata(&program).map_or(true, |file| {
            file.mode() & (libc::S_ISUID | libc::S_ISGID) != 0
        });
        if is_privileged || family.processes[&process].scratch.is_none() {
            let name = std::fs::read_link(program)
                .map(file_name)
                .or_else(|_| std::fs::read_to_string(format!("/proc/{process}/comm")));
            self.note_blind_spot(BlindSpot::Closed(
                name.unwrap_or_default().trim_end().into(),
            ));
        }
    }

    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {
        let (id, process) = (family.threads[&child].id, family.threads[&child].process);
        if self.trace.layer != Layer::Native {
            self.introduce(family, child);
            self.push(family.threads[&parent.tid()].id, What::Started(id));
            self.note_interpreter(family, parent, id);
            return;
        }
        let Some(watch) = self.watches.get_mut(&process) else {
            return;
        };
        watch.births += 1;
        self.threads.entry(id).or_default().number = watch.births;
        let is_newcomer = watch.births <= MOST_NEWCOMERS;
        self.note_mpi_thread(family, parent, id);
        self.introduce(family, child);
        if is_newcomer {
            self.renew_for(family, child);
        }
        self.push(family.threads[&parent.tid()].id, What::Started(id));
        self.note_interpreter(family, parent, id);
        if self.attend(family, parent.tid()) == Some(true) {
            self.mark_stack(family, parent);
        }
    }

    fn on_first_stop(&mut self, family: &mut Family, thread: &Stopped) {
        let handle = thread
            .registers()
            .map(|registers| registers.thread_pointer());
        self.introduce(family, thread.tid()).handle = handle;
    }

    fn on_fork(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {
        if self.trace.layer == Layer::Processes {
            return self.on_new_process(family, parent.tid(), child);
        }
        if family.has_own_space(child) {
            self.push(family.threads[&parent.tid()].id, What::Forked);
        }
        self.note_layer(Layer::Processes);
    }

    fn on_syscall(&mut self, family: &mut Family, tid: Pid, call: Syscall, result: i64) {
        let thread = &family.threads[&tid];
        if !matches!(call, Syscall::Sleep | Syscall::Yield) {
            self.threads.entry(thread.id).or_default().repeats.clear();
        }
        if self.trace.layer != Layer::Native {
            let is_wait = call == Syscall::WaitForChild;
            return self.on_process_result(tid, thread.id, thread.process, result, is_wait);
        }
        let takes_turns = self
            .threads
            .get(&thread.id)
            .is_some_and(|recorded| recorded.takes_turns);
        if !takes_turns && !self.trace.is_small() {
            self.renew_for(family, tid);
        }
    }

    fn on_end(&mut self, family: &mut Family, tid: Pid, thread: ThreadId) {
        let is_command = self.recording.scope.is_of_command();
        let processes = &family.processes;
        self.has_leftover =
            is_command && !processes.contains_key(&family.root) && !processes.is_empty();
        self.watches.remove(&tid);
        self.processes.forget(tid);
        self.threads.remove(&thread);
        self.lending.forget(thread);
        self.push(thread, What::Ended);
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        for library in &change.added {
            if !self.trace.loaded.contains(&library.module) {
                self.trace.loaded.push(library.module);
            }
        }
        if self.trace.layer == Layer::Python {
            lines::watch_callbacks(family, thread.tid(), change);
        }
        if let Some(watch) = self.watches.get_mut(&family.threads[&thread.tid()].process) {
            for &gone in &change.removed {
                watch.sites.forget(gone);
                watch.hidden_writes.forget(gone);
            }
            self.attend(family, thread.tid());
        }
    }

    fn on_parked(&mut self, _: &mut Family, hit: &Hit) {
        if let Some(watch) = self.watches.get(&hit.process)
            && let Some(marked) = watch.sites.at(hit.registers.pc())
            && !self.serves_mpi(hit.id)
        {
            self.trace
                .first_waits
                .entry(hit.id)
                .or_insert(marked.site().into());
        }
    }

    fn on_held(&mut self, family: &mut Family, hit: &Hit, is_split: bool) {
        let (space, address) = (family.space(hit.tid), hit.registers.pc());
        let marked = (self.watches.get_mut(&hit.process)).zip(space.module_at(address));
        let marked = marked.and_then(|(watch, library)| {
            watch.sites.mark_function(space, library, address);
            watch.sites.renew_all(space);
            watch.sites.at(address)
        });
        if let Some(marked) = marked {
            let (mut visit, touched) = self.visit_at(family.space(hit.tid), &hit.registers, marked);
            let earlier = self.visit_counts.get(&(hit.id, marked.site()));
            visit.occurrence = earlier.map_or(0, |count| count.visits) + 1;
            if self.trace.layer == Layer::Processes {
                self.processes.sift(hit, &mut visit);
            }
            if is_split {
                self.push(hit.id, What::Visit(half(&visit, Deed::Read)));
            }
            if touched.can_be_split {
                visit = half(&visit, if is_split { Deed::Write } else { Deed::Read });
            }
            if !self.recording.stacks_at.is_empty() {
                self.take_stack(family, hit);
            }
            self.push(hit.id, What::Held(visit));
        }
        self.restart_counts();
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if !family.has_own_space(hit.process) {
            return Reaction::Pass;
        }
        self.lending.note(hit.id, &hit.registers);
        if hit.owners.has(Owner::Exit) {
            self.review_variables(family, hit.tid);
        }
        if hit.owners.has(Owner::PythonCallback) {
            self.on_callback(family, hit);
        }
        if hit.owners.has(Owner::Return) {
            self.on_return(
                family.space(hit.tid),
                hit.id,
                hit.registers.pc(),
                hit.registers.result(),
            );
        }
        let reaction = hit.owners.has(Owner::Site).then(|| {
            self.on_site(family, hit).unwrap_or_else(|| {
                family.space(hit.tid).clear(Owner::Site, hit.registers.pc());
                Reaction::Pass
            })
        });
        // A thread that has yet to enter must come to its first site.
        let may_go_on = reaction.map_or(hit.has_turn, |reaction| !reaction.parks());
        if may_go_on && self.is_large() && !hit.is_second_half {
            self.look_ahead(family, hit);
        }
        reaction.unwrap_or(Reaction::Pass)
    }
}
