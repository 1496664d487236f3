//! Finds how far into its start-up a command can be forked, and stops it there.
//!
//! The candidates are the main thread's calls of `dlopen` and `pthread_create`, and its first call of
//! each function of the GPU stack. A program could call `fork` there itself. Imports make the first
//! kind of call most of the way through, and the last chance is just before a GPU runtime starts.

use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::{Hit, Observer, Reaction};
use crate::elf::{Mapped, Module, Purpose};
use crate::inspect::Outside;
use crate::scenario::{Actor, Ancestor, Hold, Layer, Schedule};
use crate::space::{Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::lineage::ThreadId;
use crate::supervise::stacks::RawStack;
use crate::tracee::Stopped;

const CALLS: [&str; 2] = ["dlopen", "pthread_create"];

#[derive(Debug, Clone, Copy)]
pub struct ForkPoint {
    /// Which of the candidates it is, from 1.
    call: u32,
    /// How long the run took to get there.
    pub after: Duration,
    /// A library has started threads by then. A copy lacks those, and what they did is not seen in it.
    pub has_pool: bool,
    /// How many threads and processes the main thread has started by then.
    children: usize,
}

impl ForkPoint {
    /// Whether the schedule has holds, and only for threads that begin after this point.
    pub fn precedes_holds(self, schedule: &Schedule) -> bool {
        let begins_later = |hold: &Hold| {
            matches!(&hold.thread, Actor::Descendant { of: Ancestor::Main, births }
                if births.first() > Some(&self.children))
        };
        !schedule.holds().is_empty() && schedule.holds().iter().all(begins_later)
    }

    /// Whether the schedule means the same in a copy as in a new process.
    pub fn serves(self, schedule: &Schedule) -> bool {
        // The other layers watch the start-up too.
        schedule.turns.is_some()
            && schedule.layer() == Layer::Native
            && !schedule.moves_variables()
            && (!self.has_pool || schedule.needs_only_workers())
    }
}

#[derive(Debug, Clone, Copy)]
pub enum ForkGoal {
    FindLatest,
    StopAt(ForkPoint),
}

pub struct ForkPoints {
    goal: ForkGoal,
    started: Instant,
    calls: u32,
    /// The program has started a thread of its own, which a copy would lack.
    is_past: bool,
    has_pool: bool,
    pub latest: Option<ForkPoint>,
    /// The main thread is parked at the goal.
    pub has_arrived: bool,
}

impl ForkPoints {
    pub fn new(goal: ForkGoal) -> Self {
        Self {
            goal,
            started: Instant::now(),
            calls: 0,
            is_past: false,
            has_pool: false,
            latest: None,
            has_arrived: false,
        }
    }
}

fn is_gpu_stack(module: &Module) -> bool {
    module.purpose() == Purpose::GpuStack
}

fn candidates_in(library: Mapped) -> Vec<u64> {
    if is_gpu_stack(library.module) {
        let functions = library.module.exported_functions().into_iter();
        functions.map(|(_, offset)| library.bias + offset).collect()
    } else if library.module.is_infrastructure() {
        // Before glibc 2.34 they are not libc's own.
        Vec::from_iter(CALLS.iter().filter_map(|name| library.export(name)))
    } else {
        Vec::new()
    }
}

/// Whether copies would share nothing with each other, and take a trap of ours without harm.
fn can_be_copied(family: &mut Family, hit: &Hit) -> bool {
    let root = family.root;
    // The loader's lock knows its owner by an id, and a GPU runtime notes in which process it began.
    let is_in_the_middle = |caller: &Module| caller.is_loader() || is_gpu_stack(caller);
    family.processes.len() == 1
        && family.processes[&root].trap_action.is_none()
        && family.threads[&root].trap_mask.is_none()
        && !RawStack::unwind(hit.registers, family.space(root), &[])
            .modules()
            .skip(1)
            .any(is_in_the_middle)
        && !Outside::has_own_files(root)
        && !Outside::writes_shared_memory(root)
}

impl Observer for ForkPoints {
    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        if thread.tid() != family.root || self.is_past {
            return;
        }
        for &library in &change.added {
            let space = family.space(thread.tid());
            space.set(Owner::ForkPoint, candidates_in(library));
        }
    }

    /// A library that starts threads as it loads, such as OpenBLAS, may stop them for a fork.
    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, _: Pid) {
        let is_in_root = family.threads[&parent.tid()].process == family.root;
        if is_in_root && !self.is_past {
            self.has_pool = true;
            let stack = RawStack::take(parent, family.space(parent.tid()));
            self.is_past = !stack.modules().any(Module::is_loader);
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        if !hit.owners.has(Owner::ForkPoint) {
            return Reaction::Pass;
        }
        let (space, address) = (family.space(hit.tid), hit.registers.pc());
        let library = space.module_at(address);
        if self.is_past || library.is_some_and(|library| is_gpu_stack(library.module)) {
            space.clear(Owner::ForkPoint, address);
        }
        if !self.is_past && hit.tid == family.root {
            self.calls += 1;
            match self.goal {
                ForkGoal::FindLatest if can_be_copied(family, hit) => {
                    self.latest = Some(ForkPoint {
                        call: self.calls,
                        after: self.started.elapsed(),
                        has_pool: self.has_pool,
                        children: family.lineage.children_of(ThreadId::MAIN),
                    });
                }
                ForkGoal::StopAt(point)
                    if point.call == self.calls && can_be_copied(family, hit) =>
                {
                    self.has_arrived = true;
                    return Reaction::Park;
                }
                _ => {}
            }
        }
        Reaction::Pass
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::{Place, Turns};

    #[test]
    fn only_threads_that_begin_after_the_start_up_are_held_after_it() {
        let point = ForkPoint {
            call: 1,
            after: Duration::ZERO,
            has_pool: true,
            children: 2,
        };
        let precedes = |births: &[usize]| {
            let (of, births) = (Ancestor::Main, births.into());
            let mut turns = Turns::new(0, Duration::ZERO);
            let hold = Place::default().hold(Actor::Descendant { of, births }, 1);
            turns.holds.push(hold);
            point.precedes_holds(&Schedule::default().with_turns(turns))
        };
        let threads: [&[usize]; 5] = [&[], &[2], &[2, 3], &[3], &[3, 1]];
        let expected = [false, false, false, true, true];
        assert_eq!(threads.map(precedes), expected);
    }
}
