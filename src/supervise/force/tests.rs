//! The scheduler beside a main thread that always does the same.

use std::time::Duration;

use super::outcome::{HoldEnding, Milestone};
use super::scene::{Clock, Doing, Scene};
use super::scheduler::{Arrival, Decision, Manner, Reach, Scheduler};
use crate::scenario::{Actor, Crowd, Place, Turns};
use crate::supervise::lineage::{Lineage, ThreadId};

struct Beside {
    lineage: Lineage,
    doing: Doing,
    is_shut_in: bool,
    /// What both clocks show.
    elapsed: Duration,
    wake_ups: u64,
}

const PATIENCE: Duration = Duration::from_secs(20);

fn scene_with_worker(doing: Doing) -> (Beside, ThreadId) {
    let mut lineage = Lineage::new();
    let worker = lineage.add(ThreadId::MAIN, true, false);
    let scene = Beside {
        lineage,
        doing,
        is_shut_in: false,
        elapsed: Duration::ZERO,
        wake_ups: 0,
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

    fn is_shut_in(&mut self, _: ThreadId) -> bool {
        self.is_shut_in
    }

    fn wake_ups(&self, _: ThreadId) -> Option<u64> {
        Some(self.wake_ups)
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

#[test]
fn a_sleeper_ends_the_last_hold_only_once_that_has_got_far_enough() {
    let is_released = |milestone: Milestone| {
        let ((mut scene, worker), turns) = (scene_with_worker(Doing::Asleep), turns_with_hold());
        let mut scheduler = Scheduler::new(&turns, Manner::BriskOnce(milestone), Reach::Schedule);
        scheduler.arrive(worker, turns.holds[0].address(), &mut scene);
        scheduler.decide(&mut scene) == Decision::Resume(worker)
    };
    assert!(is_released(Milestone::Caught));
    assert!(!is_released(Milestone::Met));
}

#[test]
fn a_timed_wait_outlasts_a_hold_unless_its_thread_has_woken_meanwhile() {
    let has_outlasted = |doing: Doing, wake_ups: u64| {
        let ((mut scene, worker), turns) = (scene_with_worker(doing), turns_with_hold());
        let mut scheduler = Scheduler::new(&turns, Manner::AsScheduled, Reach::Schedule);
        scheduler.arrive(worker, turns.holds[0].address(), &mut scene);
        assert_eq!(scheduler.decide(&mut scene), Decision::Wait);
        (scene.elapsed, scene.wake_ups) = (2 * PATIENCE, wake_ups);
        assert_eq!(scheduler.decide(&mut scene), Decision::Resume(worker));
        scheduler.finish().was_outlasted_by_a_wait
    };
    assert!(has_outlasted(Doing::Waiting, 0));
    assert!(!has_outlasted(Doing::Waiting, 1));
    assert!(!has_outlasted(Doing::Asleep, 0));
}

#[test]
fn a_blocked_thread_ends_a_hold_at_once_only_if_it_was_seen_shut_in() {
    let is_released = |is_shut_in: bool| {
        let ((mut scene, worker), turns) = (scene_with_worker(Doing::Blocked), turns_with_hold());
        scene.is_shut_in = is_shut_in;
        let mut scheduler = Scheduler::new(&turns, Manner::AsScheduled, Reach::Schedule);
        scheduler.arrive(worker, turns.holds[0].address(), &mut scene);
        scheduler.decide(&mut scene) == Decision::Resume(worker)
    };
    assert!(is_released(true));
    assert!(!is_released(false));
}

#[test]
fn a_hold_whose_partner_never_started_says_whether_the_others_only_idled() {
    let has_counted_idlers = |is_shut_in: bool| {
        let ((mut scene, worker), mut turns) =
            (scene_with_worker(Doing::Blocked), turns_with_hold());
        turns.holds[0].then.push(Actor::TestThread(1));
        (scene.is_shut_in, scene.elapsed) = (is_shut_in, 2 * PATIENCE);
        let mut scheduler = Scheduler::new(&turns, Manner::AsScheduled, Reach::Schedule);
        scheduler.arrive(worker, turns.holds[0].address(), &mut scene);
        assert_eq!(scheduler.decide(&mut scene), Decision::Resume(worker));
        let forcing = scheduler.finish();
        assert_eq!(forcing.holds[0].ending(), Some(HoldEnding::AllBlocked));
        forcing.has_counted_idlers_as_blocked
    };
    assert!(has_counted_idlers(false));
    assert!(!has_counted_idlers(true));
}

#[test]
fn an_open_hold_has_its_thread_waited_for_until_that_has_passed() {
    let ((mut scene, worker), mut turns) = (scene_with_worker(Doing::Asleep), turns_with_hold());
    turns.order.push(turns.holds[0].thread.clone());
    let mut scheduler = Scheduler::new(&turns, Manner::LastHoldOpen, Reach::Schedule);
    assert!(scheduler.is_awaited(&scene));
    let arrival = scheduler.arrive(worker, turns.holds[0].address(), &mut scene);
    assert_eq!(arrival, Arrival::Passes);
    assert!(!scheduler.is_awaited(&scene));
}
