//! The holds that force each conflict of a trace both ways, the likeliest to be a fault first.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::iter::successors;

use fnv::{FnvBuildHasher, FnvHashMap, FnvHashSet};
use itertools::Itertools;
use rand::Rng;
use rand::seq::SliceRandom;

use super::obligations::{Doubt, Obligation, Obligations, OrderKey, Side, Standing};
use crate::elf::{Module, Purpose};
use crate::hunt::model::{Conflict, Model, Primitive};
use crate::nearby::{NearbyMap, NearbySet};
use crate::scenario::{Actor, Layer};
use crate::supervise::{Deed, Home, Location, Site, ThreadId, Visit};

/// The other side of a conflict is named by this many sites at most.
const MOST_PARTNERS: usize = 4;
/// Forcing this many takes days, and planning more would hold up the first.
const MOST_CONFLICTS: usize = 200_000;

/// A hold at one visit, for one thread to overtake.
pub struct Pair {
    pub position: usize,
    pub partner: ThreadId,
    pub until: Vec<Site>,
    pub keys: Vec<OrderKey>,
    /// Those of them that are on a global which is set up, and which one side uses without a lock.
    pub unlocked: Vec<OrderKey>,
    /// The variable that the visit sets up, if no other thread was seen to run that store.
    pub initialises: Option<Location>,
    /// One thread may set that lock up while another uses it, which is never harmless.
    pub is_at_unsteady_lock: bool,
    /// The lowest is the likeliest to be a fault.
    pub rank: u32,
}

/// What tells one conflict from another at the same sites.
pub struct Circumstances<'a> {
    pub test_threads: usize,
    /// In a large program only the sites count, or its search would never end.
    pub is_small: bool,
    /// A store that two threads have run. All that follows it is worth another look.
    pub repeated_store: Option<(Site, usize)>,
    /// Where the one thread is held, if that is at a lock which another sets up again. It may be made
    /// to wait for that lock, so each such conflict is worth another look.
    pub held_at_lock: Option<Site>,
    pub roles: &'a Roles,
}

/// Threads that passed the same sites when they were first seen are taken to be alike, and only the
/// first and the last of them are told apart.
#[derive(Default)]
pub struct Roles(FnvHashMap<Actor, (u64, bool)>);

/// How likely a conflict is to be a fault, the likeliest first.
#[derive(Clone, Copy, PartialEq)]
enum Promise {
    /// A thread looks at a global and then sets it, as lazy initialisation does.
    CheckThenAct = 0,
    /// A global that is set once, and read without a lock.
    Published = 1,
    /// A plain store to a global or the environment, or a release of memory.
    Unguarded = 2,
    Guarded = 3,
    OnTheHeap = 4,
    /// A global that keeps changing, such as a counter.
    Busy = 6,
    /// One side only hands a pointer to the C runtime.
    Unsure = 8,
}

/// What the whole trace says about single sites and variables.
#[derive(Default)]
struct Usage {
    is_large: bool,
    lazy: FnvHashSet<Location>,
    /// How often each variable is changed.
    changes: NearbyMap<Location, u32>,
    /// The one thread that visits each site; `None` if several do.
    visitors: NearbyMap<Site, Option<ThreadId>>,
    /// By position, how often the thread had come to that site before.
    rounds: Vec<u32>,
}

impl Roles {
    pub fn learn(&mut self, model: &Model) {
        let trace = model.trace;
        if trace
            .threads
            .values()
            .all(|thread| self.0.contains_key(&thread.actor))
        {
            return;
        }
        let mut roles: BTreeMap<ThreadId, u64> = BTreeMap::new();
        let visits = trace
            .visits()
            .map(|(_, thread, visit)| (thread, visit.site));
        for (thread, site) in NearbySet::from_iter(visits) {
            *roles.entry(thread).or_default() ^= FnvBuildHasher::default().hash_one(site.address());
        }
        let lasts: FnvHashMap<u64, ThreadId> = roles
            .iter()
            .map(|(&thread, &role)| (role, thread))
            .collect();
        for (thread, role) in roles {
            let known = self.0.entry(trace.actor(thread).clone());
            known.or_insert((role, lasts[&role] == thread));
        }
    }
}

impl Usage {
    fn of(model: &Model) -> Self {
        let mut usage = Self {
            is_large: !model.trace.is_small(),
            rounds: vec![0; model.trace.events.len()],
            ..Self::default()
        };
        let (mut read, mut counts) = (NearbySet::default(), NearbyMap::default());
        for (position, visit) in model.visits() {
            let thread = model.trace.events[position].thread;
            usage
                .visitors
                .entry(visit.site)
                .or_insert(Some(thread))
                .take_if(|only| *only != thread);
            let count = counts
                .entry((thread, visit.site, visit.is_second_half))
                .or_insert(0);
            usage.rounds[position] = std::mem::replace(count, *count + 1);
            for (variable, deed) in visit.variables() {
                *usage.changes.entry(variable).or_default() += u32::from(deed != Deed::Read);
                if deed == Deed::Read {
                    read.insert((thread, variable));
                } else if deed == Deed::Write && read.contains(&(thread, variable)) {
                    usage.lazy.insert(variable);
                }
            }
        }
        usage
    }

    fn initialises(&self, visit: &Visit) -> Option<Location> {
        self.visitors[&visit.site]?;
        let (variable, _) = visit.variables().find(|&(_, deed)| deed == Deed::Write)?;
        // The C++ library fills its caches without a lock on purpose, with the same values each time.
        Some(variable).filter(|variable| !variable.module.is_cxx_library())
    }

    fn is_busy(&self, variable: Location) -> bool {
        /// Setting something up takes a few stores, and so does taking it down.
        const MOST_CHANGES: u32 = 8;
        self.is_large && self.changes[&variable] > MOST_CHANGES
    }

    fn promise(&self, own: &Visit, other: &Visit) -> Promise {
        let Some((own_touch, other_touch)) = own.conflict_with(other) else {
            return Promise::Unsure;
        };
        let either = |deed: Deed| own_touch.deed == deed || other_touch.deed == deed;
        match own_touch.home {
            Home::Global(variable) if self.is_busy(variable) => Promise::Busy,
            Home::Global(variable) if self.lazy.contains(&variable) => Promise::CheckThenAct,
            Home::Global(variable)
                if self.changes.get(&variable) == Some(&1) && either(Deed::Read) =>
            {
                Promise::Published
            }
            _ if either(Deed::Release) => Promise::Unguarded,
            Home::Elsewhere => Promise::OnTheHeap,
            Home::Loader => Promise::Unguarded,
            _ if either(Deed::Write) => Promise::Unguarded,
            _ => Promise::Guarded,
        }
    }

    /// All conflicts, or as many as can be planned for, with each library's likeliest among them.
    fn likeliest(&self, model: &Model) -> Vec<Conflict> {
        if model.conflicts.len() <= MOST_CONFLICTS {
            return model.conflicts.clone();
        }
        let rated = model.conflicts.iter().filter_map(|&conflict| {
            let (own, other) = model.sides(conflict)?;
            Some((self.promise(own, other) as u32, own.site.file(), conflict))
        });
        let mut counts = FnvHashMap::default();
        let placed = rated
            .sorted_by_key(|&(promise, ..)| promise)
            .map(|(_, module, conflict)| {
                (
                    *counts
                        .entry(module)
                        .and_modify(|count| *count += 1)
                        .or_insert(0),
                    conflict,
                )
            });
        placed
            .k_smallest(MOST_CONFLICTS)
            .map(|(_, conflict)| conflict)
            .sorted()
            .collect()
    }

    /// The lowest goes first.
    fn rank(&self, own: &Visit, promise: Promise, side: Side, round: u32) -> u32 {
        let module = own.site.module();
        let flaws = [
            (2, side == Side::JustAfter),
            (3, round > 0),
            (3, round > 2),
            (2, self.visitors[&own.site].is_none()),
            (1, module.map(Module::purpose) != Some(Purpose::GpuStack)),
            (2, module.is_some_and(Module::is_cxx_library)),
        ];
        let flaws = flaws.into_iter().filter(|&(_, applies)| applies);
        promise as u32 + flaws.map(|(cost, _)| cost).sum::<u32>()
    }
}

impl Circumstances<'_> {
    fn of(
        &self,
        model: &Model,
        conflict: Conflict,
        usage: &Usage,
        is_at_unsteady_lock: bool,
    ) -> u64 {
        let role = |position: usize| self.roles.0.get(model.trace.actor_at(position));
        let detail = (
            role(conflict.earlier),
            role(conflict.later).map(|role| role.0),
            usage.rounds[conflict.earlier],
            // One site stands for all the code that makes a call on a file, such as a check and a later use.
            model.trace.layer == Layer::Processes && usage.rounds[conflict.later] > 0,
        );
        let store = self
            .repeated_store
            .filter(|&(_, since)| since < conflict.earlier);
        FnvBuildHasher::default().hash_one((
            self.test_threads,
            store.map(|(store, _)| store.address()),
            self.held_at_lock
                .filter(|_| is_at_unsteady_lock)
                .map(Site::address),
            self.is_small.then_some(detail),
        ))
    }
}

/// The pairs that force what is not owed yet, and is from now on if `is_ours` says so of its key.
pub fn find(
    model: &Model,
    circumstances: &Circumstances,
    obligations: &mut Obligations,
    is_ours: impl Fn(&OrderKey) -> bool,
    random: &mut impl Rng,
) -> Vec<Pair> {
    let (usage, next_visits) = (Usage::of(model), model.next_visits());
    let conflicts = usage.likeliest(model);
    if conflicts.len() < model.conflicts.len() {
        obligations.set(
            Obligation::FurtherConflicts,
            Standing::Unknown(Doubt::NoTime),
        );
    }
    let mut pairs: BTreeMap<(usize, ThreadId), Pair> = BTreeMap::new();
    for (&conflict, side) in itertools::iproduct!(&conflicts, [Side::Before, Side::JustAfter]) {
        let Conflict { earlier, later } = conflict;
        let Some((own, other)) = model.sides(conflict) else {
            continue;
        };
        let position = match side {
            Side::Before => Some(earlier),
            // A function of libc may look into the environment before it returns.
            Side::JustAfter => successors(next_visits[end_of(model, earlier, other)], |&at| {
                next_visits[at]
            })
            .find(|&at| {
                own.call.is_none() || model.visit(at).is_some_and(|next| !next.site.is_in_libc())
            }),
        };
        // Otherwise the trace has the other thread come just after.
        let Some((position, held)) = position
            .filter(|&at| at < later)
            .and_then(|at| Some((at, model.visit(at)?)))
        else {
            continue;
        };
        let (round, is_at_unsteady_lock) = (usage.rounds[earlier], model.is_at_unsteady_lock(own));
        let key = OrderKey {
            own: own.site,
            other: other.site,
            side,
            variable: shared_variable(own, other),
            circumstances: circumstances.of(model, conflict, &usage, is_at_unsteady_lock),
        };
        // What setting a lock up does depends on how far the other thread is with it.
        let is_mirrored = !circumstances.is_small
            && !is_at_unsteady_lock
            && key.own != key.other
            && obligations.has(&Obligation::Order(mirror(key)));
        if is_mirrored || !is_ours(&key) || !obligations.add(Obligation::Order(key)) {
            continue;
        }
        let partner = model.trace.events[later].thread;
        let pair = pairs.entry((position, partner)).or_insert_with(|| Pair {
            position,
            partner,
            until: Vec::new(),
            keys: Vec::new(),
            unlocked: Vec::new(),
            initialises: usage.initialises(held),
            is_at_unsteady_lock: false,
            rank: u32::MAX,
        });
        let has_lock = |position: usize| model.sections.locks_at(position).next().is_some();
        // Then the two may well be kept apart by something that the trace does not show.
        let are_both_locked = has_lock(earlier) && has_lock(later) && !own.is_at_lock();
        let promise = usage.promise(own, other);
        pair.rank = pair
            .rank
            .min(usage.rank(own, promise, side, round) + 2 * u32::from(are_both_locked));
        pair.is_at_unsteady_lock |= is_at_unsteady_lock;
        pair.keys.push(key);
        let is_set_up = [Promise::CheckThenAct, Promise::Published].contains(&promise);
        let is_plain = !own.is_at_lock() && !other.is_at_lock();
        pair.unlocked
            .extend((is_set_up && is_plain && !are_both_locked).then_some(key));
        if pair.until.len() < MOST_PARTNERS && !pair.until.contains(&other.site) {
            pair.until.push(other.site);
        }
    }
    // What two threads have both set up may be a lock, and then no kind of data is safer than another.
    let is_ranked = circumstances.repeated_store.is_none();
    let tiers = pairs.into_values().into_group_map_by(|pair| {
        let promise = (usage.is_large && pair.unlocked.is_empty(), pair.rank);
        (!pair.is_at_unsteady_lock, is_ranked.then_some(promise))
    });
    let tiers = tiers.into_iter().sorted_by_key(|&(rank, _)| rank);
    tiers.flat_map(|(_, tier)| spread(tier, random)).collect()
}

/// A thread that wants the same lock can come only once that is given back.
fn end_of(model: &Model, position: usize, other: &Visit) -> usize {
    let release = model.sections.release_of(position);
    release
        .filter(|_| matches!(Primitive::of(other), Some(Primitive::Lock { .. })))
        .unwrap_or(position)
}

fn shared_variable(own: &Visit, other: &Visit) -> Option<Location> {
    match own.conflict_with(other)?.0.home {
        Home::Global(variable) => Some(variable),
        _ => None,
    }
}

/// The same order, brought about by holding the other thread.
fn mirror(key: OrderKey) -> OrderKey {
    OrderKey {
        own: key.other,
        other: key.own,
        side: match key.side {
            Side::Before => Side::JustAfter,
            Side::JustAfter => Side::Before,
        },
        ..key
    }
}

/// Takes items in turn from the end, from the start and at random. Narrow windows cluster where a
/// guard is left and entered; a wide one is hit sooner at random.
pub fn spread<T>(items: Vec<T>, random: &mut impl Rng) -> Vec<T> {
    let count = items.len();
    let mut shuffled = Vec::from_iter(0..count);
    shuffled.shuffle(random);
    let mut items = Vec::from_iter(items.into_iter().map(Some));
    let order = shuffled.into_iter().enumerate();
    let order = order.flat_map(|(index, anywhere)| [count - 1 - index, index, anywhere]);
    order.filter_map(|index| items[index].take()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hunt::settings::randomness;

    #[test]
    fn every_item_comes_once_and_the_ends_come_first() {
        let order = spread(Vec::from_iter(0..100), &mut randomness(1, 0));
        assert_eq!(order[..2], [99, 0]);
        assert!(order.into_iter().sorted().eq(0..100));
    }
}
