//! Parks a command's threads at a schedule's holds, and sees who gets to the other side meanwhile.
//!
//! Each process that starts a thread has the holds to itself. One run can try many independent
//! ones, since most are inside a lock and cost no more than a look at who waits for it.

use std::time::{Duration, Instant};

use fnv::FnvHashMap;
use nix::unistd::Pid;

use super::{Hit, Observer, Reaction};
use crate::journal::now;
use crate::scenario::{Hold, Turns};
use crate::space::{Change, Owner};
use crate::supervise::family::Family;
use crate::supervise::stacks::RawStack;
use crate::supervise::{Catch, HoldOutcome, Partner, python};
use crate::tracee::Stopped;

/// Code that is passed this often is warm, and is left alone until another thread starts.
const MOST_PASSES: u32 = 256;
const MOST_RENEWALS: u32 = 64;

/// A thread that is parked at a hold.
pub struct Held {
    pub tid: Pid,
    pub since: Instant,
    /// The threads that have come to the other side, and when the first did.
    pub partners: Vec<Pid>,
    pub met: Option<Instant>,
    /// The next hold of its chain is yet to catch a thread, or has one.
    pub has_successor: bool,
    pub process: Pid,
    index: usize,
    address: u64,
    /// Whether the hold's outcome tells of this catch, and not of one in another process.
    is_reported: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    /// The hold before it has caught nobody yet.
    #[default]
    Dormant,
    Set,
    Holding,
    Done,
}

/// One hold in one process.
#[derive(Clone, Default)]
struct Post {
    stage: Stage,
    /// `None` until its library is loaded.
    address: Option<u64>,
    visits: FnvHashMap<Pid, u32>,
    passes: u32,
    others: Vec<OtherSide>,
}

#[derive(Clone, Default)]
struct OtherSide {
    address: Option<u64>,
    passed_by: Vec<Pid>,
    passes: u32,
}

/// A process that has started a thread.
#[derive(Default)]
struct Watch {
    posts: Vec<Post>,
    renewals: u32,
    has_held: bool,
    has_met: bool,
    time_held: Duration,
    /// Threads that have been released, and will hit the same breakpoint once more.
    returning: Vec<(Pid, u64)>,
}

pub struct ProgramHolds<'a> {
    turns: &'a Turns,
    /// Set every breakpoint, and catch nobody.
    is_sham: bool,
    takes_stacks: bool,
    watches: FnvHashMap<Pid, Watch>,
    pub held: Vec<Held>,
    pub outcomes: Vec<HoldOutcome>,
}

impl Post {
    fn own_breakpoint(&self) -> Option<u64> {
        let is_wanted = self.stage == Stage::Set && self.passes < MOST_PASSES;
        self.address.filter(|_| is_wanted)
    }

    fn other_breakpoints(&self) -> impl Iterator<Item = u64> {
        let is_wanted = |other: &&OtherSide| match self.stage {
            Stage::Set => !other.is_past_for_all(),
            Stage::Holding => other.passes < MOST_PASSES / 16,
            Stage::Dormant | Stage::Done => false,
        };
        let wanted = self.others.iter().filter(is_wanted);
        wanted.filter_map(|other| other.address)
    }

    /// Whether other threads have made all the accesses that this one was to wait for.
    fn comes_too_late(&self, tid: Pid) -> bool {
        let is_past = |other: &OtherSide| other.passed_by.iter().any(|&passer| passer != tid);
        !self.others.is_empty() && self.others.iter().all(is_past)
    }
}

impl OtherSide {
    fn is_past_for_all(&self) -> bool {
        self.passed_by.len() > 1 || self.passes >= MOST_PASSES / 16
    }
}

impl Watch {
    fn set_breakpoints(&self, family: &mut Family, tid: Pid) {
        let space = family.space(tid);
        let posts = self.posts.iter();
        space.set(Owner::Hold, posts.clone().filter_map(Post::own_breakpoint));
        space.set(Owner::Partner, posts.flat_map(Post::other_breakpoints));
    }

    fn clear_if_unwanted(&self, family: &mut Family, tid: Pid, address: u64) {
        let space = family.space(tid);
        let mut own = self.posts.iter().filter_map(Post::own_breakpoint);
        if !own.any(|wanted| wanted == address) {
            space.clear(Owner::Hold, address);
        }
        let mut others = self.posts.iter().flat_map(Post::other_breakpoints);
        if !others.any(|wanted| wanted == address) {
            space.clear(Owner::Partner, address);
        }
    }
}

impl<'a> ProgramHolds<'a> {
    pub fn new(turns: &'a Turns, is_sham: bool, takes_stacks: bool) -> Self {
        let at_first = |(index, hold): (usize, &Hold)| {
            if index == 0 || hold.independent {
                HoldOutcome::Missing
            } else {
                HoldOutcome::NeverSet
            }
        };
        Self {
            turns,
            is_sham,
            takes_stacks,
            watches: FnvHashMap::default(),
            held: Vec::new(),
            outcomes: turns.holds.iter().enumerate().map(at_first).collect(),
        }
    }

    pub fn release(&mut self, tid: Pid) -> Option<()> {
        let position = self.held.iter().position(|held| held.tid == tid)?;
        let held = self.held.remove(position);
        if let HoldOutcome::Caught(catch) = &mut self.outcomes[held.index]
            && held.is_reported
        {
            catch.released = Some(now());
        }
        let watch = self.watches.get_mut(&held.process)?;
        watch.posts[held.index].stage = Stage::Done;
        watch.time_held += held.since.elapsed();
        watch.returning.push((tid, held.address));
        Some(())
    }

    fn new_watch(&self) -> Watch {
        let post = |(index, hold): (usize, &Hold)| Post {
            stage: if index == 0 || hold.independent || self.is_sham {
                Stage::Set
            } else {
                Stage::Dormant
            },
            others: vec![OtherSide::default(); hold.until.len()],
            ..Post::default()
        };
        Watch {
            posts: self.turns.holds.iter().enumerate().map(post).collect(),
            ..Watch::default()
        }
    }

    /// Finds the holds in the libraries that the thread's process has now.
    fn locate(&mut self, family: &mut Family, tid: Pid) {
        let mut watch = self.watches.get_mut(&family.threads[&tid].process);
        let space = family.space(tid);
        let find = |address: &mut Option<u64>, build_id: &str, offset: u64| {
            if address.is_none_or(|known| space.module_at(known).is_none()) {
                *address = space.site(build_id, offset);
            }
        };
        for (index, hold) in self.turns.holds.iter().enumerate() {
            let outcome = &mut self.outcomes[index];
            if matches!(outcome, HoldOutcome::Missing)
                && space.site(&hold.build_id, hold.offset).is_some()
            {
                *outcome = HoldOutcome::NotReached;
            }
            if let Some(watch) = &mut watch {
                let post = &mut watch.posts[index];
                find(&mut post.address, &hold.build_id, hold.offset);
                for (other, place) in post.others.iter_mut().zip(&hold.until) {
                    find(&mut other.address, &place.build_id, place.offset);
                }
            }
        }
        if let Some(watch) = watch {
            watch.set_breakpoints(family, tid);
        }
    }

    fn stack(&self, family: &mut Family, hit: &Hit) -> Option<RawStack> {
        self.takes_stacks.then(|| {
            let space = family.space(hit.tid);
            RawStack::unwind(hit.registers, space, &python::threads(hit.process, space))
        })
    }

    /// Counts the visit at every hold that is here, and gives the one that catches the thread.
    fn catcher(&mut self, family: &Family, hit: &Hit) -> Option<usize> {
        let watch = self.watches.get_mut(&hit.process)?;
        let actor = family.lineage.actor(hit.id);
        let is_busy = self.held.iter().any(|held| held.process == hit.process);
        let has_had_enough = watch.time_held > self.turns.patience * 2;
        let mut catcher = None;
        for (index, (post, hold)) in watch.posts.iter_mut().zip(&self.turns.holds).enumerate() {
            if post.own_breakpoint() != Some(hit.registers.pc()) {
                continue;
            }
            post.passes += 1;
            let visits = post.visits.entry(hit.tid).or_default();
            *visits += 1;
            if *visits < hold.occurrence || !hold.thread.includes(&actor, hit.tid == hit.process) {
                continue;
            }
            let is_pointless = has_had_enough || watch.has_held && post.comes_too_late(hit.tid);
            if catcher.is_none() && !(hold.independent && (is_busy || is_pointless)) {
                catcher = Some(index);
            } else {
                post.stage = Stage::Done;
                if !self.outcomes[index].is_caught() {
                    self.outcomes[index] = HoldOutcome::Skipped;
                }
            }
        }
        catcher
    }

    fn catch(&mut self, family: &mut Family, hit: &Hit, index: usize) -> Option<()> {
        let address = hit.registers.pc();
        let module = family.space(hit.tid).module_at(address)?.module;
        let mut catch = Catch::new(module, family.lineage.actor(hit.id));
        log::trace!("hold {index} catches {}", catch.thread);
        catch.stack = self.stack(family, hit).map(Box::new);
        let watch = self.watches.get_mut(&hit.process)?;
        catch.follows_a_meeting = watch.has_met;
        watch.has_held = true;
        watch.posts[index].stage = Stage::Holding;
        for other in &mut watch.posts[index].others {
            other.passes = 0;
        }
        let next = self.turns.holds.get(index + 1);
        let has_successor = next.is_some_and(|next| !next.independent);
        if has_successor {
            watch.posts[index + 1].stage = Stage::Set;
            if matches!(self.outcomes[index + 1], HoldOutcome::NeverSet) {
                self.outcomes[index + 1] = HoldOutcome::Missing;
            }
        }
        // A catch in another process may have come to nothing, as in a launcher.
        let known = self.outcomes[index].catch();
        let is_reported =
            known.is_none_or(|known| known.partner.is_none() && known.released.is_some());
        if is_reported {
            self.outcomes[index] = HoldOutcome::Caught(catch);
        }
        self.held.push(Held {
            tid: hit.tid,
            since: Instant::now(),
            partners: Vec::new(),
            met: None,
            has_successor,
            process: hit.process,
            index,
            address,
            is_reported,
        });
        self.locate(family, hit.tid);
        Some(())
    }

    /// The thread goes on past what may be the other side of some holds.
    fn note_passing(&mut self, family: &mut Family, hit: &Hit) -> Option<()> {
        let watch = self.watches.get_mut(&hit.process)?;
        let mut reported = None;
        for (index, post) in watch.posts.iter_mut().enumerate() {
            let is_here = |other: &&mut OtherSide| other.address == Some(hit.registers.pc());
            let Some(other) = post.others.iter_mut().find(is_here) else {
                continue;
            };
            other.passes += 1;
            if !other.passed_by.contains(&hit.tid) {
                other.passed_by.push(hit.tid);
            }
            let is_waiting = |held: &&mut Held| (held.process, held.index) == (hit.process, index);
            if let Some(held) = self.held.iter_mut().find(is_waiting) {
                watch.has_met = true;
                if let HoldOutcome::Caught(catch) = &mut self.outcomes[index]
                    && let Some(partner) = &mut catch.partner
                    && held.is_reported
                {
                    partner.came_again |= other.passes > 1 && held.partners.contains(&hit.tid);
                }
                held.partners.push(hit.tid);
                if held.met.is_none() {
                    held.met = Some(Instant::now());
                    reported = held.is_reported.then_some(index);
                }
            }
        }
        let index = reported?;
        let stack = self.stack(family, hit);
        let partner = Partner {
            thread: family.lineage.actor(hit.id),
            at: now(),
            came_again: false,
            python: stack.and_then(|stack| stack.python_line().map(String::from)),
        };
        if let HoldOutcome::Caught(catch) = &mut self.outcomes[index] {
            catch.partner = Some(partner);
        }
        Some(())
    }
}

impl Observer for ProgramHolds<'_> {
    fn on_exec(&mut self, _: &mut Family, process: Pid) {
        self.on_end(process);
    }

    fn on_thread(&mut self, family: &mut Family, parent: &Stopped, child: Pid) {
        let process = family.threads[&child].process;
        if !self.watches.contains_key(&process) {
            self.watches.insert(process, self.new_watch());
            self.locate(family, parent.tid());
        } else if let Some(watch) = self.watches.get_mut(&process)
            && watch.renewals < MOST_RENEWALS
            && watch.posts.iter().any(|post| post.passes >= MOST_PASSES)
        {
            watch.renewals += 1;
            for post in &mut watch.posts {
                post.passes = 0;
            }
            watch.set_breakpoints(family, parent.tid());
        }
    }

    fn on_end(&mut self, tid: Pid) {
        self.watches.remove(&tid);
        self.held
            .retain(|held| held.tid != tid && held.process != tid);
    }

    fn on_libraries(&mut self, family: &mut Family, thread: &Stopped, change: &Change) {
        if !change.added.is_empty() || !change.removed.is_empty() {
            self.locate(family, thread.tid());
        }
    }

    fn on_breakpoint(&mut self, family: &mut Family, hit: &Hit) -> Reaction {
        let is_ours = hit.owners.has(Owner::Hold) || hit.owners.has(Owner::Partner);
        if !is_ours || self.is_sham || !family.has_own_space(hit.process) {
            return Reaction::Pass;
        }
        let address = hit.registers.pc();
        let is_returning = self.watches.get_mut(&hit.process).is_some_and(|watch| {
            let own = watch.returning.extract_if(.., |(tid, _)| *tid == hit.tid);
            own.filter(|&(_, held_at)| held_at == address).count() > 0
        });
        let catcher = if is_returning {
            None
        } else {
            self.catcher(family, hit)
        };
        let is_caught = catcher.is_some_and(|index| self.catch(family, hit, index).is_some());
        if !is_caught {
            self.note_passing(family, hit);
        }
        match self.watches.get(&hit.process) {
            Some(watch) => watch.clear_if_unwanted(family, hit.tid, address),
            // A forked child has copies of the breakpoints, and no thread to race with yet.
            None => Watch::default().clear_if_unwanted(family, hit.tid, address),
        }
        if is_caught {
            Reaction::Hold { is_last: false }
        } else {
            Reaction::Pass
        }
    }
}
