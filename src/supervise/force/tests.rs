//! The scheduler beside a thread that sleeps for as long as anybody waits for it.

use std::time::Duration;

use super::scene::{Clock, Doing, Scene};
use super::scheduler::{Arrival, Decision, Manner, Reach, Scheduler};
use crate::scenario::{Actor, Crowd, Place, Turns};
use crate::supervise::lineage::{Lineage, ThreadId};

struct Sleeper(Lineage);

impl Scene for Sleeper {
    fn lineage(&self) -> &Lineage {
        &self.0
    }

    fn live_threads(&self) -> Vec<ThreadId> {
        self.0.threads().collect()
    }

    fn doing(&mut self, _: ThreadId) -> Doing {
        Doing::Asleep
    }

    fn is_open_to_outside(&mut self, _: ThreadId) -> bool {
        false
    }

    fn now(&self) -> u64 {
        0
    }

    fn has_lasted(&mut self, _: Clock, _: Duration) -> bool {
        false
    }

    fn restart(&mut self, _: Clock) {}
}

#[test]
fn a_hurry_ends_a_hold_and_spoils_no_trial_without_one() {
    let mut scene = Sleeper(Lineage::new());
    let worker = scene.0.add(ThreadId::MAIN, true, false);
    let mut turns = Turns::new(0, Duration::MAX);
    let hold = Place::default().hold(Actor::AnyOf(Crowd::Workers), 1);
    turns.holds.push(hold);
    let mut scheduler = Scheduler::new(&turns, Manner::AsScheduled, Reach::Schedule);
    scheduler.hurry();
    assert!(!scheduler.is_hurried);

    let arrival = scheduler.arrive(worker, turns.holds[0].address(), &mut scene);
    assert_eq!(arrival, Arrival::Held(0));
    assert_eq!(scheduler.decide(&mut scene), Decision::Wait);
    scheduler.hurry();
    assert!(scheduler.is_hurried);
    assert_eq!(scheduler.decide(&mut scene), Decision::Resume(worker));
}
