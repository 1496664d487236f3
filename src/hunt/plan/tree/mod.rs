//! Tries every order of a small program's conflicts, those with the fewest preemptions first.
//!
//! The search walks through the steps that earlier runs have shown, and asks for a run only where
//! it comes to one that none has. A *preemption* is a switch away from a thread that could go on.

mod path;
mod random;
mod steps;

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use fnv::{FnvHashMap, FnvHashSet};
use rand::Rng;

use super::obligations::Doubt;
use crate::hunt::model::Model;
use crate::scenario::Turns;
use path::{Path, StepId};
use steps::{Knowledge, Move, Run, Start, ThreadIndex, TreeStep};

/// Keeps memory within bounds.
const MOST_NODES: usize = 1 << 20;
/// A run may stray from its path by bad luck, as when a busy machine cuts a turn short.
const TRIES: u32 = 3;

/// The end of a path.
#[derive(Clone, Copy)]
struct Node {
    /// The node before, and the step from there.
    origin: Option<(usize, StepId)>,
    /// The thread that it takes a preemption to switch away from.
    current: Option<ThreadIndex>,
}

/// A way to go on from a node.
#[derive(Clone, Copy)]
pub struct Branch {
    node: usize,
    /// The thread that preempts the current one. Without one, all ways that need no preemption.
    preemptor: Option<ThreadIndex>,
    preemptions: u32,
    tries: u32,
}

/// A run that the search needs.
pub struct Question {
    branch: Branch,
    subject: Unknown,
    /// The steps that lead there.
    path: Vec<StepId>,
    edition: u32,
}

#[derive(Clone, Copy)]
enum Unknown {
    /// What a thread's next step does.
    Step {
        thread: ThreadIndex,
        id: StepId,
        is_wake: bool,
    },
    /// How a run ends that gets to this state, from which no thread can go on.
    Ending(u64),
}

#[derive(Default)]
pub struct Tree {
    knowledge: Knowledge,
    /// The latest run.
    run: Option<Run>,
    /// What each step does; `None` for one that cannot be made.
    steps: FnvHashMap<StepId, Option<TreeStep>>,
    endings: FnvHashSet<u64>,
    nodes: Vec<Node>,
    /// The fewest preemptions with which each state has been reached.
    reached: FnvHashMap<(u64, Option<ThreadIndex>), u32>,
    /// By their preemptions.
    branches: BTreeMap<u32, Vec<Branch>>,
    /// The preemptions of each question that is out.
    asked: Vec<u32>,
    /// Counts how often the search has begun, which it does anew for each new conflict.
    edition: u32,
    /// The fewest preemptions at which something could not be learned, and why.
    gap: Option<(u32, Doubt)>,
    /// Even the run without holds depends on more than the order of its steps.
    is_inexact: bool,
    deepest: u32,
}

impl Tree {
    /// Takes in a run that passed. Gives the ids of its steps.
    pub fn learn(&mut self, model: &Model) -> FnvHashSet<StepId> {
        let is_first = !self.has_begun();
        if self.knowledge.learn(model) || is_first {
            self.begin();
        }
        let run = self.knowledge.read(model);
        self.is_inexact |= is_first && !run.is_exact;
        let mut ids = FnvHashSet::default();
        if !run.is_exact && !self.is_inexact {
            // It teaches nothing, so the orders that lead to such a run stay unknown.
            return ids;
        }
        if run.has_wide_spin {
            self.gap = Some((0, Doubt::WideSpin));
        } else if !self.is_inexact {
            let mut path = Path::new(&self.knowledge, &run.first);
            for one in &run.moves {
                let (thread, step) = match one {
                    Move::Step(step) => (step.thread, Some(step)),
                    Move::Blocked(thread) => (*thread, None),
                };
                let id = path.next_id(thread);
                match self.steps.entry(id) {
                    Entry::Vacant(entry) => _ = entry.insert(step.cloned()),
                    Entry::Occupied(entry) if entry.get().as_ref() == step => {}
                    Entry::Occupied(entry) => {
                        log::debug!("a step was {:x?}, and is now {step:x?}", entry.get());
                        self.gap = Some((0, Doubt::Diverged));
                    }
                }
                if let Some(step) = step {
                    path.push(step, id);
                    ids.insert(id);
                }
            }
            self.endings.insert(path.state());
        }
        self.run = Some(run);
        ids
    }

    pub fn has_begun(&self) -> bool {
        self.edition > 0
    }

    /// Later runs will show more than those so far, and would seem to contradict them.
    pub fn forget(&mut self) {
        *self = Self::default();
    }

    fn begin(&mut self) {
        let root = Node {
            origin: None,
            current: None,
        };
        *self = Self {
            knowledge: std::mem::take(&mut self.knowledge),
            nodes: vec![root],
            run: self.run.take(),
            edition: self.edition + 1,
            is_inexact: self.is_inexact,
            ..Self::default()
        };
        self.queue(0, None, 0);
    }

    /// How many threads have steps in the latest run, and how many of those begin with a conflict.
    /// `None` if the order of its steps is not all that decides what the subject does.
    pub fn size(&self) -> Option<(usize, usize)> {
        let run = self.run.as_ref().filter(|_| !self.is_inexact)?;
        let steps = run.moves.iter().filter_map(|one| match one {
            Move::Step(step) if matches!(step.start, Start::Access(_)) => Some(step.thread),
            _ => None,
        });
        Some((FnvHashSet::from_iter(steps.clone()).len(), steps.count()))
    }

    /// The fewest preemptions of an order that has yet to be tried; `None` if all have been.
    pub fn frontier(&self) -> Option<u32> {
        self.branches.keys().chain(&self.asked).min().copied()
    }

    /// Why not every order with this many preemptions will be tried.
    pub fn gap_within(&self, depth: u32) -> Option<Doubt> {
        self.gap
            .filter(|&(preemptions, _)| preemptions <= depth)
            .map(|(_, doubt)| doubt)
    }

    /// Every order with at most this many preemptions has been tried. `at_least` stands for the
    /// depth of a tree that has no orders left.
    pub fn depth(&self, at_least: u32) -> Option<u32> {
        self.size()?;
        let gap = self.gap.map(|(preemptions, _)| preemptions);
        match self.frontier().into_iter().chain(gap).min() {
            Some(untried) => untried.checked_sub(1),
            None => Some(self.deepest.max(at_least)),
        }
    }

    /// The next run that is needed for the orders of up to `depth` preemptions. Its path is
    /// written into `turns`.
    pub fn ask(&mut self, depth: u32, turns: &mut Turns) -> Option<Question> {
        let is_hopeless =
            self.is_inexact || matches!(self.gap, Some((0, Doubt::Diverged | Doubt::WideSpin)));
        while !is_hopeless && self.nodes.len() < MOST_NODES {
            let mut entry = self
                .branches
                .first_entry()
                .filter(|entry| *entry.key() <= depth)?;
            let branch = entry.get_mut().pop()?;
            if entry.get().is_empty() {
                entry.remove();
            }
            if let Some(subject) = self.follow(branch) {
                let last = match subject {
                    Unknown::Step { thread, .. } => Some(thread),
                    Unknown::Ending(_) => None,
                };
                self.path_to(branch.node)?.write(last, turns);
                self.asked.push(branch.preemptions);
                return Some(Question {
                    branch,
                    subject,
                    path: self.ids_to(branch.node),
                    edition: self.edition,
                });
            }
        }
        if let Some((preemptions, _)) = std::mem::take(&mut self.branches).pop_first() {
            self.note_gap(preemptions, Doubt::TooDeep);
        }
        None
    }

    /// `run` has the ids of the steps that were made, or says why there are none.
    pub fn answer(&mut self, question: Question, run: Result<&FnvHashSet<StepId>, Doubt>) {
        if question.edition != self.edition {
            return;
        }
        let mut branch = question.branch;
        if let Some(index) = self
            .asked
            .iter()
            .position(|&asked| asked == branch.preemptions)
        {
            self.asked.swap_remove(index);
        }
        let has_followed = run.is_ok_and(|ids| question.path.iter().all(|id| ids.contains(id)));
        let is_answered = match question.subject {
            Unknown::Step { id, .. } if self.steps.contains_key(&id) => true,
            // A thread that nobody has woken gets no turn, so its trace has nothing to show.
            Unknown::Step {
                id, is_wake: true, ..
            } if has_followed => self.steps.insert(id, None).is_none(),
            Unknown::Ending(state) if has_followed => {
                self.endings.insert(state);
                true
            }
            _ => false,
        };
        branch.tries = if is_answered { 0 } else { branch.tries + 1 };
        match run {
            Err(Doubt::Failed) => self.note_gap(branch.preemptions, Doubt::Failed),
            _ if branch.tries >= TRIES => {
                self.note_gap(branch.preemptions, run.err().unwrap_or(Doubt::Diverged))
            }
            _ => self
                .branches
                .entry(branch.preemptions)
                .or_default()
                .push(branch),
        }
    }

    fn note_gap(&mut self, preemptions: u32, doubt: Doubt) {
        if self.gap.is_none_or(|(known, _)| preemptions < known) {
            self.gap = Some((preemptions, doubt));
        }
    }

    /// Writes a random order of the latest run's steps into `turns`, unless all have been tried.
    pub fn shuffle(&self, random: &mut impl Rng, turns: &mut Turns) -> Option<()> {
        let is_exhausted = self.size().is_some() && self.frontier().is_none() && self.gap.is_none();
        random::write(
            &self.knowledge,
            self.run.as_ref().filter(|_| !is_exhausted)?,
            random,
            turns,
        )
    }

    fn ids_to(&self, node: usize) -> Vec<StepId> {
        let origins = std::iter::successors(self.nodes[node].origin, |&(before, _)| {
            self.nodes[before].origin
        });
        let mut ids = Vec::from_iter(origins.map(|(_, id)| id));
        ids.reverse();
        ids
    }

    fn path_to(&self, node: usize) -> Option<Path<'_>> {
        let mut path = Path::new(&self.knowledge, &self.run.as_ref()?.first);
        for id in self.ids_to(node) {
            path.push(self.steps.get(&id)?.as_ref()?, id);
        }
        Some(path)
    }

    fn queue(&mut self, node: usize, preemptor: Option<ThreadIndex>, preemptions: u32) {
        self.branches.entry(preemptions).or_default().push(Branch {
            node,
            preemptor,
            preemptions,
            tries: 0,
        });
    }

    /// Queues what comes after the branch, or says what must be learned first.
    fn follow(&mut self, branch: Branch) -> Option<Unknown> {
        let sequel = match self.sequel(branch, &self.path_to(branch.node)?) {
            Ok(sequel) => sequel,
            Err(unknown) => return Some(unknown),
        };
        for thread in sequel.preemptors {
            self.queue(branch.node, Some(thread), branch.preemptions + 1);
        }
        for (id, current) in sequel.steps.into_iter().rev() {
            let mut path = self.path_to(branch.node)?;
            path.push(self.steps.get(&id)?.as_ref()?, id);
            let fewest = self
                .reached
                .entry((path.state(), current))
                .or_insert(u32::MAX);
            if branch.preemptions < *fewest {
                *fewest = branch.preemptions;
                self.deepest = self.deepest.max(branch.preemptions);
                self.nodes.push(Node {
                    origin: Some((branch.node, id)),
                    current,
                });
                self.queue(self.nodes.len() - 1, None, branch.preemptions);
            }
        }
        None
    }

    fn sequel(&self, branch: Branch, path: &Path) -> Result<Continuation, Unknown> {
        let is_wake = |thread: ThreadIndex| matches!(path.next_of(thread), Some(Start::Wake(_)));
        let step_of = |thread: ThreadIndex| {
            let (id, is_wake) = (path.next_id(thread), is_wake(thread));
            let known = self.steps.get(&id).ok_or(Unknown::Step {
                thread,
                id,
                is_wake,
            })?;
            Ok(known.as_ref().map(|_| id))
        };
        let mut sequel = Continuation::default();
        if let Some(thread) = branch.preemptor {
            sequel
                .steps
                .extend(step_of(thread)?.map(|id| (id, Some(thread))));
            return Ok(sequel);
        }
        let (able, current) = (path.able_threads(), self.nodes[branch.node].current);
        // A step that begins with no conflict may as well come at once, and switches away from nobody.
        let is_harmless = |&thread: &ThreadIndex| {
            path.next_of(thread)
                .is_some_and(|next| next.access().is_none())
        };
        if let Some(thread) = able.iter().copied().find(is_harmless)
            && let Some(id) = step_of(thread)?
        {
            sequel.steps.push((id, current));
        } else if let Some(thread) = current.filter(|current| able.contains(current))
            && let Some(id) = step_of(thread)?
        {
            sequel.steps.push((id, current));
            sequel.preemptors.extend(
                able.iter()
                    .filter(|&&other| other != thread && !is_wake(thread)),
            );
        } else {
            for thread in able {
                sequel
                    .steps
                    .extend(step_of(thread)?.map(|id| (id, Some(thread))));
            }
        }
        if sequel.steps.is_empty() && !self.endings.contains(&path.state()) {
            return Err(Unknown::Ending(path.state()));
        }
        Ok(sequel)
    }
}

/// What can come after a branch.
#[derive(Default)]
struct Continuation {
    /// Each with the thread that is current after it.
    steps: Vec<(StepId, Option<ThreadIndex>)>,
    preemptors: Vec<ThreadIndex>,
}
