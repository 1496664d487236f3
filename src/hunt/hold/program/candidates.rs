//! Which visits of a command's trace are worth a hold, for whom, and until what.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use itertools::Itertools;

use super::scope;
use crate::elf::Purpose;
use crate::hunt::hold::conflicts::{self, Conflict};
use crate::scenario::{Actor, Crowd, Hold};
use crate::supervise::{Deed, Home, Scope, Site, Touch, Trace, Visit};

/// The other side of a conflict is named by this many sites at most.
const MOST_PARTNERS: usize = 4;
/// A path with more visits than this is too long to try visit by visit.
const LONG_PATH: usize = 512;

/// How likely a conflict is to be a fault, the likeliest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    /// A thread looks at a global and then sets it, as lazy initialisation does.
    CheckThenAct,
    /// A plain store to a global or the environment, or a release of memory.
    Unguarded,
    /// A global lock or counter.
    Guarded,
    OnTheHeap,
    /// One side only hands a pointer to the C runtime.
    Unsure,
    /// No thread was seen to meet another there.
    None,
}

pub struct Candidate<'a> {
    pub visit: &'a Visit,
    pub forces: Vec<Conflict>,
    pub until: Vec<Site>,
    pub promise: Promise,
}

impl Candidate<'_> {
    /// GPU runtimes, markers and profilers come before others of equal promise.
    pub fn rank(&self) -> u32 {
        let is_other = self.visit.site.module.purpose() != Purpose::GpuStack;
        2 * self.promise as u32 + u32::from(is_other)
    }
}

/// For each visit, the later ones that could come first and conflict with it.
fn partners(trace: &Trace) -> Vec<Vec<usize>> {
    let can_overtake = |later: &Visit, held: &Visit| trace.can_overtake(later, held);
    let mut partners = conflicts::partners(&trace.visits, can_overtake);
    // The child of a fork has every lock as it was at that moment, and nobody to give it back.
    let forks = trace
        .visits
        .iter()
        .filter(|visit| visit.call == Some("fork"));
    for fork in forks.unique_by(|fork| (fork.site, &fork.thread)) {
        for lock in trace.visits.iter().filter(|visit| visit.is_at_lock()) {
            if can_overtake(fork, lock) {
                partners[lock.position].push(fork.position);
            }
        }
    }
    partners
}

/// The globals that a thread reads and later stores to, with no atomic or lock operation on them.
fn lazy_variables(visits: &[Visit]) -> HashSet<Site> {
    let (mut read, mut lazy, mut guarded) = (HashSet::new(), HashSet::new(), HashSet::new());
    for visit in visits {
        for (variable, deed) in visit.variables() {
            match deed {
                Deed::Read => _ = read.insert((&visit.thread, variable)),
                Deed::Write if read.contains(&(&visit.thread, variable)) => {
                    lazy.insert(variable);
                }
                Deed::Synchronise => _ = guarded.insert(variable),
                _ => {}
            }
        }
    }
    &lazy - &guarded
}

fn promise_of(own: &Visit, other: &Visit, lazy: &HashSet<Site>) -> Promise {
    let Some((own, other)) = own.conflict_with(other) else {
        return Promise::Unsure;
    };
    let either = |deed: Deed| [own, other].iter().any(|touch: &&Touch| touch.deed == deed);
    match own.home {
        Home::Global(variable) if lazy.contains(&variable) => Promise::CheckThenAct,
        _ if either(Deed::Release) => Promise::Unguarded,
        Home::Elsewhere => Promise::OnTheHeap,
        Home::Loader => Promise::Unguarded,
        _ if either(Deed::Write) => Promise::Unguarded,
        _ => Promise::Guarded,
    }
}

/// A hold just before each conflicting visit, and one just after it, in the order of the trace.
/// Visits that change things and conflict with nothing are there too.
pub fn candidates(trace: &Trace) -> Vec<Candidate<'_>> {
    let visits = &trace.visits[..];
    let (partners, lazy) = (partners(trace), lazy_variables(visits));
    let mut predecessors = conflicts::Predecessors::default();
    let mut found = Vec::new();
    for (index, visit) in visits
        .iter()
        .enumerate()
        .filter(|(_, visit)| !visit.is_held)
    {
        let mut candidate = Candidate {
            visit,
            forces: Vec::new(),
            until: Vec::new(),
            promise: Promise::None,
        };
        let mut others = BTreeMap::new();
        for own in predecessors.of(visit, index).into_iter().chain([index]) {
            for &later in &partners[own] {
                let (own, other) = (&visits[own], &visits[later]);
                let promise = promise_of(own, other, &lazy);
                candidate.promise = candidate.promise.min(promise);
                others.insert((promise, later), other.site);
                candidate.forces.push(if own.position == index {
                    (other.site, own.site)
                } else {
                    (own.site, other.site)
                });
            }
        }
        candidate.forces = candidate.forces.into_iter().unique().collect();
        candidate.until = others.into_values().unique().take(MOST_PARTNERS).collect();
        if !candidate.forces.is_empty() || visit.changes_things && visit.occurrence == 1 {
            found.push(candidate);
        }
    }
    found
}

/// Names threads as loosely as still catches the right one, since who does what may change.
pub struct Namer<'a> {
    trace: &'a Trace,
    scope: &'a Scope,
    /// The first visit to each site, by its occurrence and by whether a main thread made it.
    firsts: HashMap<(Site, u32, bool), usize>,
}

impl<'a> Namer<'a> {
    /// The visits count from the one at `start`.
    pub fn new(trace: &'a Trace, scope: &'a Scope, start: usize) -> Self {
        let mut firsts = HashMap::new();
        for visit in &trace.visits[start..] {
            let key = (visit.site, visit.occurrence, trace.is_main(&visit.thread));
            firsts.entry(key).or_insert(visit.position);
        }
        Self {
            trace,
            scope,
            firsts,
        }
    }

    pub fn whom(&self, visit: &Visit) -> Actor {
        let is_main = self.trace.is_main(&visit.thread);
        let is_first_among = |mains: bool| {
            let first = self.firsts.get(&(visit.site, visit.occurrence, mains));
            first.is_none_or(|&first| first >= visit.position)
        };
        let is_first = is_first_among(true) && is_first_among(false);
        if is_first && scope::is_surveyed_from_the_start(self.scope, visit.site.module) {
            Actor::AnyOf(Crowd::Everybody)
        } else if is_main {
            Actor::AnyOf(Crowd::Mains)
        } else if is_first_among(false) {
            Actor::AnyOf(Crowd::Workers)
        } else {
            visit.thread.clone()
        }
    }

    pub fn hold(&self, candidate: &Candidate) -> Hold {
        let visit = candidate.visit;
        Hold {
            until: candidate.until.iter().map(|site| site.place()).collect(),
            ..visit.site.hold(self.whom(visit), visit.occurrence)
        }
    }
}

/// The positions of the visits that are surely one side of a conflict.
pub fn conflicting(trace: &Trace) -> BTreeSet<usize> {
    let mut found = BTreeSet::new();
    for (visit, later) in trace.visits.iter().zip(partners(trace)) {
        for other in later {
            if visit.conflict_with(&trace.visits[other]).is_some() {
                found.extend([visit.position, other]);
            }
        }
    }
    found
}

/// Of a long path, only the visits at which a window can begin or end, and the one at `kept`.
pub fn shorter_path<'a>(trace: &Trace, mut path: Vec<&'a Visit>, kept: usize) -> Vec<&'a Visit> {
    if path.len() > LONG_PATH {
        let mut wanted = conflicting(trace);
        let pairs = path.iter().tuple_windows();
        let after = pairs.filter(|(visit, _)| wanted.contains(&visit.position));
        let after = after.map(|(_, next)| next.position).collect_vec();
        wanted.extend(after.into_iter().chain([kept, path[0].position]));
        path.retain(|visit| wanted.contains(&visit.position));
    }
    path
}

/// The places on one thread's `path` at which it looks at a global that another thread uses too,
/// before `inside`, and then stores to it. The narrowest come first.
pub fn lazy_windows(trace: &Trace, path: &[&Visit], inside: usize) -> Vec<(usize, usize)> {
    let others = (trace.visits.iter()).filter(|visit| visit.thread != path[inside].thread);
    let shared: HashSet<Site> = others
        .flat_map(Visit::variables)
        .map(|(variable, _)| variable)
        .collect();
    let lazy = &lazy_variables(&trace.visits) & &shared;
    let (mut looks, mut windows) = (HashMap::new(), Vec::new());
    for (index, visit) in path.iter().enumerate() {
        for (variable, deed) in visit
            .variables()
            .filter(|(variable, _)| lazy.contains(variable))
        {
            match deed {
                Deed::Read if index < inside => _ = looks.insert(variable, index),
                Deed::Write if index < inside => _ = looks.remove(&variable),
                Deed::Write => windows.extend(looks.remove(&variable).map(|look| (look, index))),
                _ => {}
            }
        }
    }
    windows.sort_by_key(|&(look, store)| store - look);
    windows
}

#[cfg(test)]
mod tests {
    use nix::unistd::Pid;

    use super::*;
    use crate::supervise::Arrival;
    use crate::supervise::Deed::{Read, Synchronise, Write};

    fn actor(thread: usize) -> Actor {
        let births = Vec::from_iter((thread > 0).then_some(thread));
        Actor::Descendant { of: None, births }
    }

    /// Thread 0 is the main thread, which starts the others after `start` visits.
    fn trace(start: usize, visits: &[(usize, u64, Deed, u64)]) -> Trace {
        let mut trace = Trace::default();
        for (position, &(thread, site, deed, address)) in visits.iter().enumerate() {
            let arrival = Arrival {
                process: Pid::from_raw(1),
                is_main: thread == 0,
                position: if thread == 0 { 0 } else { start },
            };
            trace.arrivals.insert(actor(thread), arrival);
            trace.visits.push(Visit {
                position,
                thread: actor(thread),
                ..Visit::example(thread, site, deed, address)
            });
        }
        trace
    }

    fn promises(trace: &Trace) -> Vec<(u64, Promise)> {
        let found = candidates(trace).into_iter();
        let found = found.filter(|found| !found.forces.is_empty());
        found
            .map(|found| (found.visit.site.offset, found.promise))
            .collect()
    }

    #[test]
    fn a_look_and_then_a_store_is_more_promising_than_a_lock() {
        let visits = [
            (1, 1, Synchronise, 0x300),
            (1, 2, Read, 0x100),
            (1, 3, Write, 0x100),
            (2, 1, Synchronise, 0x300),
            (2, 2, Read, 0x100),
        ];
        assert_eq!(
            promises(&trace(0, &visits)),
            [
                (1, Promise::Guarded),
                (2, Promise::Guarded),
                (3, Promise::CheckThenAct)
            ]
        );
    }

    #[test]
    fn what_a_thread_does_before_it_starts_another_is_no_conflict() {
        let visits = [(0, 1, Write, 0x100), (1, 2, Read, 0x100)];
        assert_eq!(promises(&trace(1, &visits)), []);
        assert_eq!(promises(&trace(0, &visits)), [(1, Promise::Unguarded)]);
    }

    #[test]
    fn a_lazy_window_runs_from_a_look_at_a_shared_global_to_the_store() {
        let visits = [
            (1, 1, Read, 0x100),
            (1, 2, Read, 0x200),
            (1, 3, Synchronise, 0x300),
            (1, 4, Write, 0x200),
            (1, 5, Write, 0x100),
            (2, 1, Read, 0x100),
        ];
        let trace = trace(0, &visits);
        let path = trace.visits[..5].iter().collect_vec();
        assert_eq!(lazy_windows(&trace, &path, 2), [(0, 4)]);
        assert_eq!(lazy_windows(&trace, &path, 0), []);
    }

    #[test]
    fn threads_of_two_processes_do_not_meet() {
        let mut trace = trace(0, &[(1, 1, Write, 0x100), (2, 2, Read, 0x100)]);
        trace.arrivals.get_mut(&actor(2)).unwrap().process = Pid::from_raw(2);
        assert_eq!(promises(&trace), []);
    }

    #[test]
    fn a_thread_is_named_only_where_another_would_be_caught_first() {
        let trace = trace(0, &[0, 1, 2].map(|thread| (thread, 1, Read, 0x100)));
        let scope = Scope::default();
        let namer = Namer::new(&trace, &scope, 0);
        let names = trace.visits.iter().map(|visit| namer.whom(visit));
        assert_eq!(names.format(" ").to_string(), "any any-worker main.2");
    }
}
