//! Which visits of a trace conflict.

use super::machine::visit;
use super::program::Instruction::{self, Load, Lock, Store, Unlock};
use super::site;
use crate::hunt::model::Model;
use crate::scenario::Actor;
use crate::supervise::{Deed, Event, ThreadId, Trace, TracedThread, What};

const WRITE: Instruction = Store(0, 1);
const READ: Instruction = Load(0);

pub fn does(instruction: Instruction) -> What {
    What::Visit(visit(site(0), 1, instruction))
}

pub fn calls(function: &'static str) -> What {
    let mut call = visit(site(0), 1, Lock(0));
    call.call = Some(function);
    if function == "pthread_join" {
        (call.touches[0].deed, call.touches[0].addresses) = (Deed::Join, 1..2);
    }
    What::Visit(call)
}

/// Each event comes with the number of its thread, and each visit gets a site of its own.
pub fn trace_of<const N: usize>(events: [(usize, What); N]) -> Trace {
    let mut trace = Trace::default();
    for (position, (thread, mut what)) in events.into_iter().enumerate() {
        if let What::Visit(visit) | What::Held(visit) = &mut what {
            visit.site = site(1000 + position as u64);
        }
        let traced = TracedThread {
            actor: Actor::Descendant {
                of: crate::scenario::Ancestor::Main,
                births: vec![1; thread],
            },
            process: nix::unistd::Pid::from_raw(1),
            handle: Some(thread as u64),
        };
        trace.threads.insert(ThreadId(thread), traced);
        trace.events.push(Event {
            thread: ThreadId(thread),
            what,
        });
    }
    trace
}

/// The positions of each two events that conflict.
fn conflicts<const N: usize>(events: [(usize, What); N]) -> Vec<(usize, usize)> {
    let found = Model::of(&trace_of(events)).conflicts.into_iter();
    found
        .map(|conflict| (conflict.earlier, conflict.later))
        .collect()
}

#[test]
fn two_threads_conflict_on_one_variable_unless_both_read() {
    assert_eq!(conflicts([(0, does(WRITE)), (1, does(READ))]), [(0, 1)]);
    assert_eq!(conflicts([(0, does(READ)), (1, does(READ))]), []);
    assert_eq!(conflicts([(0, does(WRITE)), (1, does(Load(1)))]), []);
    assert_eq!(conflicts([(0, does(WRITE)), (0, does(READ))]), []);
}

#[test]
fn a_birth_and_a_join_order_what_is_outside_them() {
    let events = [
        (0, does(WRITE)),
        (0, What::Started(ThreadId(1))),
        (0, does(WRITE)),
        (1, does(READ)),
        (0, calls("pthread_join")),
        (1, What::Ended),
        (0, does(WRITE)),
    ];
    assert_eq!(conflicts(events), [(2, 3)]);
}

#[test]
fn accesses_under_one_lock_are_the_one_question_of_who_takes_it_first() {
    let under = |first: usize, second: usize| {
        conflicts([
            (0, does(Lock(first))),
            (0, does(WRITE)),
            (0, does(Unlock(first))),
            (1, does(Lock(second))),
            (1, does(READ)),
            (1, does(Unlock(second))),
        ])
    };
    assert_eq!(under(0, 0), [(0, 3)]);
    assert_eq!(under(0, 1), [(1, 4)]);
}

#[test]
fn a_conflict_is_found_behind_reads_and_behind_accesses_under_the_lock() {
    let behind_reads = [(0, does(READ)), (1, does(READ)), (1, does(WRITE))];
    assert_eq!(conflicts(behind_reads), [(0, 2)]);
    let behind_the_lock = [
        (0, does(Lock(0))),
        (0, does(WRITE)),
        (0, does(Unlock(0))),
        (1, does(Lock(0))),
        (1, does(READ)),
        (1, does(Unlock(0))),
        (1, does(READ)),
    ];
    assert_eq!(conflicts(behind_the_lock), [(0, 3), (1, 6)]);
}

#[test]
fn a_hand_over_orders_the_data_and_is_itself_a_conflict() {
    let handed = |take: &'static str| {
        conflicts([
            (0, does(WRITE)),
            (0, calls("sem_post")),
            (1, calls(take)),
            (1, does(READ)),
        ])
    };
    assert_eq!(handed("sem_wait"), [(1, 2)]);
    assert_eq!(handed("sem_trywait"), [(0, 3), (1, 2)]);
}

#[test]
fn a_sleep_orders_nothing() {
    let events = [
        (0, does(WRITE)),
        (1, What::Blocked),
        (1, What::Turn),
        (1, does(READ)),
    ];
    assert_eq!(conflicts(events), [(0, 3)]);
}
