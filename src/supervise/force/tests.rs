//! The scheduler beside a main thread that always does the same.

use std::time::Duration;

use super::scene::{Clock, Doing, Scene};
use super::scheduler::{Arrival, Decision, Manner, Reach, Scheduler};
use crate::scenario::{Actor, Crowd, Place, Turns};
use crate::supervise::lineage::{Lineage, ThreadId};

struct Beside {
    lineage: Lineage,
    doing: Doing,
    /// What both clocks show.
    elapsed: Duration,
}

const PATIENCE: Duration = Duration::from_secs(20);

fn scene_with_worker(doing: Doing) -> (Beside, ThreadId) {
    let mut lineage = Lineage::new();
    let worker = lineage.add(ThreadId::MAIN, true, false);
    let scene = Beside {
        lineage,
        doing,
        elapsed: Duration::ZERO,
    };
    (scene, worker)
}

fn turns_with_hold() -> Turns {
    let mut turns = Turns::new(0, PATIENCE);
    let hold = Place::default().hold(Actor::AnyOf(Crowd::Workers), 1);
    turns.holds.push(hold);
    turns
}

impl Scene for Beside {
    fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    fn live_threads(&self) -> Vec<ThreadId> {
        self.lineage.threads().collect()
    }

    fn doing(&mut self, _: ThreadId) -> Doing {
        self.doing
    }

    fn is_open_to_outside(&mut self, _: ThreadId) -> bool {
        false
    }

    fn now(&self) -> u64 {
        0
    }

    fn has_lasted(&mut self, _: Clock, limit: Duration) -> bool {
        self.elapsed > limit
    }

    fn restart(&mut self, _: Clock) {}
}

#[test]
fn a_hurry_ends_a_hold_and_spoils_no_trial_without_one() {
    let ((mut scene, worker), turns) = (scene_with_worker(Doing::Asleep), turns_with_hold());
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

#[test]
fn a_long_start_up_adds_nothing_to_the_wait_for_idle_helpers() {
    let is_released = |manner: Manner, doing: Doing| {
        let ((mut scene, worker), turns) = (scene_with_worker(doing), turns_with_hold());
        let mut scheduler = Scheduler::new(&turns, manner, Reach::Schedule);
        scheduler.arrive(worker, turns.holds[0].address(), &mut scene);
        scene.elapsed = PATIENCE / 2;
        scheduler.decide(&mut scene) == Decision::Resume(worker)
    };
    assert!(is_released(Manner::AfterStartUp(0.25), Doing::Waiting));
    assert!(!is_released(Manner::AfterStartUp(0.75), Doing::Waiting));
    assert!(!is_released(Manner::AfterStartUp(0.25), Doing::Asleep));
    assert!(!is_released(Manner::AsScheduled, Doing::Waiting));
}
